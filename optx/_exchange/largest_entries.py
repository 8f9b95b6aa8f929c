"""The compressor that sends the largest entries of each leaf."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx._base import xla
from optx._base.numerics import take
from optx._exchange import bits
from optx._exchange.bit_search import search_in_place
from optx._exchange.mean import ROW, Bucket, Table, rows_needed, sparse_mean
from optx._exchange.runs import repeated
from optx._exchange.sparse import SparseGrad
from optx._exchange.top_k import largest
from optx._exchange.wire import Wire
from optx._exchange.workers import Workers

FAST_BY_INDEX = 0.125  # Up to this density, `largest` saves time by working in blocks.
LEAN_BY_INDEX = 0.01  # Up to this one, its scratch memory is about a byte a parameter or less.


class Kept(NamedTuple):
    """What stays with a worker of one leaf."""

    residual: jax.Array  # The leaf minus what was sent of it.
    cleared: Callable[[jax.Array], jax.Array]  # Zeroes an array at the positions that were sent.


class Marks(NamedTuple):
    """The entries of a bucket that were sent, with a bit for each."""

    words: jax.Array
    levels: jax.Array | None  # What the wire rounded them to, with a column for each leaf.

    @classmethod
    def none(cls, bucket: Bucket, wire: Wire) -> "Marks":
        ones = (1,) * len(bucket.sizes)
        levels = jax.eval_shape(lambda: wire.levels(jnp.zeros((len(ones), 1), bucket.dtype), ones))
        return cls(jnp.zeros(bucket.rows, jnp.uint32), jax.tree.map(jnp.zeros_like, levels))

    def kept(self, bucket: Bucket, leaves: list[jax.Array], wire: Wire) -> list[Kept]:
        columns = _columns(self.levels, len(leaves))
        kept = []
        for x, own, levels in zip(
            leaves, lax.split(self.words, bucket.widths), columns, strict=True
        ):
            mask, rest = _unmarked(x, own, levels, wire)
            kept.append(Kept(rest, functools.partial(jnp.where, mask, 0)))
        return kept


class LargestEntries(NamedTuple):
    sparsity: float
    wire: Wire
    # Whether to select with a mask, within the memory of the mean. That is slower than by index for
    # few entries, but takes no more memory for many, and the phases of a ramp can share its code.
    by_mask: bool = False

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
        """The number of rows that it needs in the `room` that the mean is written over."""
        if self.by_mask or not self.gathered_bytes(bucket, workers):
            return bucket.rows
        return rows_needed(bucket, sum(self.ks(bucket)) * workers)

    def gathers(self, bucket: Bucket, workers: int) -> bool:
        return workers > 1 and bool(self.gathered_bytes(bucket, workers))

    def by_index(
        self, bucket: Bucket, leaves: list[jax.Array], room: Table, workers: Workers
    ) -> tuple[Table, list[Kept]]:
        """The workers' mean and what this one keeps. It touches only the chosen entries."""
        ks = self.ks(bucket)
        # Leaves of one size have the same k, so they are selected from as one group.
        groups = [list(run) for _, run in itertools.groupby(map(jnp.ravel, leaves), jnp.size)]
        k_of = dict(zip(bucket.sizes, ks, strict=True))
        chosen = largest(groups, tuple(k_of[group[0].size] for group in groups))
        indices = [row for matrix in chosen for row in jnp.unstack(matrix)]
        levels = _columns(_levels(leaves, indices, ks, self.wire), len(leaves))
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

    def marked(
        self, bucket: Bucket, leaves: list[jax.Array], k: jax.Array, room: Table, workers: Workers
    ) -> tuple[Table, Marks]:
        """The workers' mean and what this one sent. Unless it `gathers`, `k` may be any phase's."""
        ks, widths, table = self.ks(bucket), bucket.widths, room.filled(leaves)
        words = search_in_place(table.rows, widths, k)
        levels = self.wire.levels(table.rows, widths, words)
        spread = lambda counts: jax.tree.map(jax.vmap(lambda x: repeated(x, counts)), levels)
        if self.gathers(bucket, workers.size):
            row, column = bits.set_bits(words, bits.counts_before(words), sum(ks))
            sent = self.wire.rounded(table.rows[row, column], spread(ks))
            table = sparse_mean(
                bucket, SparseGrad(row * ROW + column, sent), ks, room, self.wire, workers
            )
            return table, Marks(words, levels)
        sent = self.wire.rounded(table.rows, jax.tree.map(lambda x: x[..., None], spread(widths)))
        sent = jnp.where(bits.unpacked(words, bucket.size).reshape(-1, ROW), sent, 0)
        return table._replace(rows=sent).mean(workers), Marks(words, levels)


def _columns(levels: jax.Array | None, count: int) -> Sequence[jax.Array | None]:
    return [None] * count if levels is None else jnp.unstack(levels, axis=1)


@jax.jit(static_argnums=3)
def _unmarked(x: jax.Array, words: jax.Array, levels: Any, wire: Wire) -> tuple[jax.Array, ...]:
    """A leaf's mask, and the leaf without what was sent of it."""
    mask = bits.unpacked(words, x.size).reshape(x.shape)
    return mask, jnp.where(mask, _rounding_error(x, wire.rounded(x, levels)), x)


@jax.jit(static_argnums=(2, 3))
def _levels(
    leaves: list[jax.Array], indices: list[jax.Array], ks: tuple[int, ...], wire: Wire
) -> Any:
    values = jnp.concatenate([take(x.ravel(), own) for x, own in zip(leaves, indices, strict=True)])
    return wire.levels(values[:, None], ks)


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
