"""The compressor that sends the largest entries of each leaf."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx._base import xla
from optx._base.numerics import take
from optx._exchange import bits
from optx._exchange.bit_search import search_in_place
from optx._exchange.mean import ROW, Bucket, Table, rows_needed, sparse_mean
from optx._exchange.runs import in_runs, repeated
from optx._exchange.sparse import SparseGrad
from optx._exchange.top_k import largest
from optx._exchange.wire import Wire
from optx._exchange.workers import Workers

_FAST_BY_INDEX = 0.125  # Up to this density, `largest` saves time by working in blocks.
_LEAN_BY_INDEX = 0.01  # Up to this one, its scratch memory is about a byte a parameter or less.


class Kept(NamedTuple):
    """What stays with a worker of one leaf."""

    residual: jax.Array  # The leaf minus what was sent of it.
    cleared: Callable[[jax.Array], jax.Array]  # Zeroes an array at the positions that were sent.


class LargestEntries(NamedTuple):
    sparsity: float
    wire: Wire
    # Whether to save memory rather than time, as a phase of a ramp should. A compiled step reserves
    # that memory for good.
    frugal: bool = False

    def ks(self, bucket: Bucket) -> tuple[int, ...]:
        """The number k of entries that are sent from each leaf."""
        return tuple(max(1, round(size * (1 - self.sparsity))) for size in bucket.sizes)

    def gathered_bytes(self, bucket: Bucket, workers: int) -> int | None:
        """The size of a worker's message. None if a dense all-reduce would move fewer bytes.

        On a ring of N workers, each receives N - 1 messages in a gather, and 2 (N - 1) / N times
        the vector in an all-reduce.
        """
        size = 4 * self.wire.words(self.ks(bucket), bucket.size, bucket.dtype)
        return size if workers * size < 2 * bucket.size * bucket.dtype.itemsize else None

    def rows(self, bucket: Bucket, workers: int) -> int:
        """The number of rows that `exchange` needs in its `room`."""
        if not self.gathered_bytes(bucket, workers):
            return bucket.rows
        return rows_needed(bucket, sum(self.ks(bucket)) * workers)

    def exchange(
        self, bucket: Bucket, leaves: list[jax.Array], room: Table, workers: Workers
    ) -> tuple[Table, list[Kept]]:
        """The workers' mean of what they send, written over `room`, and what this one keeps."""
        limit = _LEAN_BY_INDEX if self.frugal else _FAST_BY_INDEX
        in_place = len(room.rows) == bucket.rows and 1 - self.sparsity > limit
        return (self._by_mask if in_place else self._by_index)(bucket, leaves, room, workers)

    def _by_index(
        self, bucket: Bucket, leaves: list[jax.Array], room: Table, workers: Workers
    ) -> tuple[Table, list[Kept]]:
        """Touch only the chosen entries. The scratch memory grows with their number."""
        ks = self.ks(bucket)
        # Leaves of one size have the same k, so they are selected from as one group.
        groups = [list(run) for _, run in itertools.groupby(map(jnp.ravel, leaves), jnp.size)]
        k_of = dict(zip(bucket.sizes, ks, strict=True))
        chosen = largest(groups, tuple(k_of[group[0].size] for group in groups))
        indices = [row for matrix in chosen for row in jnp.unstack(matrix)]
        levels = [x for pair in zip(groups, chosen, strict=True) for x in _levels(*pair, self.wire)]
        taken = [taken_out(*args, self.wire) for args in zip(leaves, indices, levels, strict=True)]
        own = SparseGrad(
            jnp.concatenate([i + start for i, start in zip(indices, bucket.starts, strict=True)]),
            jnp.concatenate([sent for _, sent in taken]),
        )
        kept = [
            Kept(rest, functools.partial(_cleared, indices=i))
            for (rest, _), i in zip(taken, indices, strict=True)
        ]
        if self.gathered_bytes(bucket, workers.size):
            return sparse_mean(bucket, own, ks, room, self.wire, workers), kept
        return room.filled([own.to_dense(bucket.size)]).mean(workers), kept

    def _by_mask(
        self, bucket: Bucket, leaves: list[jax.Array], room: Table, workers: Workers
    ) -> tuple[Table, list[Kept]]:
        """Select within the table's own memory, and hold only a bit for each entry beside it."""
        ks, widths, table = self.ks(bucket), bucket.widths, room.filled(leaves)
        words = search_in_place(table.rows, widths, ks)
        # The compiler drops this list of the entries unless a message or the levels need it.
        row, column = bits.set_bits(words, bits.counts_before(words), sum(ks))
        values = table.rows[row, column]
        each = [jax.vmap(self.wire.levels)(own) for own in in_runs(values, ks)]
        levels = jax.tree.map(lambda *parts: jnp.concatenate(parts).T, *each)
        spread = lambda counts: jax.tree.map(jax.vmap(lambda x: repeated(x, counts)), levels)

        kept = []
        for i, (x, own) in enumerate(zip(leaves, lax.split(words, widths), strict=True)):
            mask = bits.unpacked(own, x.size).reshape(x.shape)
            sent = self.wire.rounded(x, None if levels is None else levels[:, i])
            rest = jnp.where(mask, _rounding_error(x, sent), x)
            kept.append(Kept(rest, functools.partial(jnp.where, mask, 0)))
        if workers.size > 1 and self.gathered_bytes(bucket, workers.size):
            own = SparseGrad(row * ROW + column, self.wire.rounded(values, spread(ks)))
            return sparse_mean(bucket, own, ks, room, self.wire, workers), kept
        sent = self.wire.rounded(table.rows, jax.tree.map(lambda x: x[..., None], spread(widths)))
        sent = jnp.where(bits.unpacked(words, bucket.size).reshape(-1, ROW), sent, 0)
        return table._replace(rows=sent).mean(workers), kept


@jax.jit(static_argnums=2)
def _levels(group: list[jax.Array], chosen: jax.Array, wire: Wire) -> list[jax.Array | None]:
    values = jnp.stack([take(*pair) for pair in zip(group, jnp.unstack(chosen), strict=True)])
    levels = jax.vmap(wire.levels)(values)
    return [None] * len(group) if levels is None else list(jnp.unstack(levels))


@jax.jit(static_argnums=3)
def taken_out(
    leaf: jax.Array, indices: jax.Array, levels: jax.Array | None, wire: Wire
) -> tuple[jax.Array, jax.Array]:
    """`leaf` without its entries at `indices`, and the values to send for them."""
    values = take(leaf.ravel(), indices)
    sent = wire.rounded(values, levels)
    # Compute the rest from `values` even for the exact format, where it is zero. The write to the
    # leaf then depends on the read, so XLA need not copy the leaf.
    return xla.set_in_place(leaf, indices, _rounding_error(values, sent)), sent


@jax.jit
def _cleared(x: jax.Array, indices: jax.Array) -> jax.Array:
    return xla.set_in_place(x, indices, 0.0)


def _rounding_error(values: jax.Array, sent: jax.Array) -> jax.Array:
    """What the wire format rounds off, which stays to be sent later. An inf or a NaN does not."""
    return jnp.where(jnp.isfinite(values - sent), values - sent, 0)
