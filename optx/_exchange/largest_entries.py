"""The compressor that sends the largest entries of each leaf.

It can select the entries in two ways, with the same result. Selection by index lists their
positions, and is fast if they are few. Selection by mask marks them with one bit for each entry of
the leaf, and needs less memory if they are many.
"""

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

# The density is the fraction of entries that are sent. Up to this density, `largest` saves time by
# working in blocks.
FAST_BY_INDEX = 0.125
# Up to this density, `largest` needs at most about one byte of scratch memory for each parameter.
LEAN_BY_INDEX = 0.01


class Kept(NamedTuple):
    """What a worker keeps of one leaf after it has sent the largest entries."""

    residual: jax.Array  # The leaf minus what was sent of it.
    cleared: Callable[[jax.Array], jax.Array]  # Zeroes an array at the positions that were sent.


class Marks(NamedTuple):
    """Which entries of a bucket were sent, as a packed mask."""

    words: jax.Array
    # The magnitudes that the wire format rounded the entries to, with a column for each leaf. None
    # if the format has no such levels.
    levels: jax.Array | None

    @classmethod
    def none(cls, bucket: Bucket, wire: Wire) -> "Marks":
        """Marks for a step that sends nothing. They have the same shapes as those of any step."""
        ones = (1,) * len(bucket.sizes)
        levels = jax.eval_shape(lambda: wire.levels(jnp.zeros((len(ones), 1), bucket.dtype), ones))
        return cls(jnp.zeros(bucket.rows, jnp.uint32), jax.tree.map(jnp.zeros_like, levels))

    def kept(self, bucket: Bucket, leaves: list[jax.Array], wire: Wire) -> list[Kept]:
        """What the worker keeps of each of the bucket's `leaves`, once the marked entries go."""
        columns = _columns(self.levels, len(leaves))
        kept = []
        leaf_words = lax.split(self.words, bucket.widths)
        for x, words, levels in zip(leaves, leaf_words, columns, strict=True):
            mask, rest = _without_marked(x, words, levels, wire)
            kept.append(Kept(rest, functools.partial(jnp.where, mask, 0)))
        return kept


class LargestEntries(NamedTuple):
    """The compressor for one phase of the sparsity ramp.

    Attributes:
        sparsity: The fraction of each leaf's entries that are not sent.
        wire: The format of the messages.
        by_mask: Whether to select by mask, which works inside the memory that the mean needs
            anyway. For few entries that is slower than selection by index. But it takes no more
            memory for many entries, and the phases of a ramp can share its compiled code.
    """

    sparsity: float
    wire: Wire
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
        """The number of rows that this compressor needs in the `Table` for the mean."""
        if self.by_mask or not self.gathered_bytes(bucket, workers):
            return bucket.rows
        return rows_needed(bucket, sum(self.ks(bucket)) * workers)

    def gathers(self, bucket: Bucket, workers: int) -> bool:
        """Whether several workers gather sparse messages, instead of a dense all-reduce."""
        return workers > 1 and bool(self.gathered_bytes(bucket, workers))

    def by_index(
        self, bucket: Bucket, leaves: list[jax.Array], out: Table, workers: Workers
    ) -> tuple[Table, list[Kept]]:
        """Select by index, and return the workers' mean and what this worker keeps.

        The mean is written over `out`. Only the chosen entries of the leaves are changed.
        """
        ks = self.ks(bucket)
        # Leaves of one size have the same k, so they are selected from as one group.
        groups = [list(run) for _, run in itertools.groupby(map(jnp.ravel, leaves), jnp.size)]
        k_of = dict(zip(bucket.sizes, ks, strict=True))
        chosen = largest(groups, tuple(k_of[group[0].size] for group in groups))
        indices = [row for matrix in chosen for row in jnp.unstack(matrix)]
        levels = _columns(_levels(leaves, indices, ks, self.wire), len(leaves))
        taken = [taken_out(*args, self.wire) for args in zip(leaves, indices, levels, strict=True)]
        to_send = SparseGrad(
            jnp.concatenate([i + start for i, start in zip(indices, bucket.starts, strict=True)]),
            jnp.concatenate([sent for _, sent in taken]),
        )
        kept = [
            Kept(rest, functools.partial(_cleared, indices=i))
            for (rest, _), i in zip(taken, indices, strict=True)
        ]
        if self.gathered_bytes(bucket, workers.size):
            return sparse_mean(bucket, to_send, ks, out, self.wire, workers), kept
        return out.filled([to_send.to_dense(bucket.size)]).mean(workers), kept

    def marked(
        self, bucket: Bucket, leaves: list[jax.Array], k: jax.Array, out: Table, workers: Workers
    ) -> tuple[Table, Marks]:
        """Select by mask, and return the workers' mean and the marks of what this worker sent.

        The mean is written over `out`. `k` has the number of entries to send from each leaf. If
        this compressor `gathers`, `k` must equal `self.ks(bucket)`, which fixes the size of a
        message. Otherwise it may be that of another phase, so that phases can share this code.
        """
        ks, widths, table = self.ks(bucket), bucket.widths, out.filled(leaves)
        words = search_in_place(table.rows, widths, k)
        levels = self.wire.levels(table.rows, widths, words)
        spread = lambda counts: jax.tree.map(jax.vmap(lambda x: repeated(x, counts)), levels)
        if self.gathers(bucket, workers.size):
            row, column = bits.set_bits(words, bits.counts_before(words), sum(ks))
            sent = self.wire.rounded(table.rows[row, column], spread(ks))
            table = sparse_mean(
                bucket, SparseGrad(row * ROW + column, sent), ks, out, self.wire, workers
            )
            return table, Marks(words, levels)
        sent = self.wire.rounded(table.rows, jax.tree.map(lambda x: x[..., None], spread(widths)))
        sent = jnp.where(bits.unpacked(words, bucket.size).reshape(-1, ROW), sent, 0)
        return table._replace(rows=sent).mean(workers), Marks(words, levels)


def _columns(levels: jax.Array | None, count: int) -> Sequence[jax.Array | None]:
    """The levels of each of `count` leaves."""
    return [None] * count if levels is None else jnp.unstack(levels, axis=1)


@jax.jit(static_argnums=3)
def _without_marked(
    x: jax.Array, words: jax.Array, levels: Any, wire: Wire
) -> tuple[jax.Array, ...]:
    """A leaf's mask as booleans, and the leaf minus what was sent of it."""
    mask = bits.unpacked(words, x.size).reshape(x.shape)
    return mask, jnp.where(mask, _rounding_error(x, wire.rounded(x, levels)), x)


@jax.jit(static_argnums=(2, 3))
def _levels(
    leaves: list[jax.Array], indices: list[jax.Array], ks: tuple[int, ...], wire: Wire
) -> Any:
    """The wire format's levels for the entries of each leaf at its `indices`."""
    values = jnp.concatenate([take(x.ravel(), at) for x, at in zip(leaves, indices, strict=True)])
    return wire.levels(values[:, None], ks)


@jax.jit(static_argnums=3)
def taken_out(
    leaf: jax.Array, indices: jax.Array, levels: jax.Array | None, wire: Wire
) -> tuple[jax.Array, jax.Array]:
    """`leaf` without its entries at `indices`, and the values to send for them."""
    values = take(leaf.ravel(), indices)
    sent = wire.rounded(values, levels)
    # The rounding error is computed from `values` even for the exact format, where it is zero. The
    # write to the leaf then depends on the read, so XLA need not copy the leaf.
    return xla.set_in_place(leaf, indices, _rounding_error(values, sent)), sent


@jax.jit
def _cleared(x: jax.Array, indices: jax.Array) -> jax.Array:
    return xla.set_in_place(x, indices, 0.0)


def _rounding_error(values: jax.Array, sent: jax.Array) -> jax.Array:
    """The part of `values` that the wire format rounds off, which is kept to be sent later.

    An inf or a NaN is replaced by zero, so that it does not stay in the residual for ever.
    """
    return jnp.where(jnp.isfinite(values - sent), values - sent, 0)
