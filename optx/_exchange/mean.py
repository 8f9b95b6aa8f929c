"""The workers' mean of many leaves, in one collective."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base.numerics import (
    straight_through,
    take,
    varying_along,
    varying_axes,
    wide_dtype,
    without_derivative,
)
from optx._base.trees import Path
from optx._exchange.sparse import MAX_SIZE, SparseGrad
from optx._exchange.wire import Wire
from optx._exchange.workers import Workers

ROW = 32  # A bucket's vector is stored as rows of this many entries.
_NO_DERIVATIVE = (
    "dgc: a derivative cannot pass through the workers' messages, which are integers. Leave dgc "
    "out of a step that you differentiate, or put jax.lax.stop_gradient around its gradients."
)


class Bucket(NamedTuple):
    """Leaves of one dtype, laid end to end as one vector. Each leaf is padded to whole rows."""

    dtype: np.dtype
    paths: tuple[Path, ...]
    sizes: tuple[int, ...]  # The sizes ascend, so that leaves of one size are neighbours.

    @property
    def starts(self) -> list[int]:
        """The position in the vector at which each leaf begins."""
        return [0, *itertools.accumulate(map(_padded, self.sizes[:-1]))]

    @property
    def size(self) -> int:
        """The length of the vector, with the padding."""
        return sum(map(_padded, self.sizes))

    @property
    def rows(self) -> int:
        return self.size // ROW

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of rows of each leaf."""
        return tuple(_padded(size) // ROW for size in self.sizes)


def buckets(leaves: Mapping[Path, Any]) -> list[Bucket]:
    """Group the leaves by dtype, starting a new bucket whenever int32 indices would overflow."""
    found: list[Bucket] = []
    total = 0
    for path, x in sorted(
        leaves.items(), key=lambda item: (wide_dtype(item[1]).name, item[1].size)
    ):
        total += _padded(x.size)
        if not found or found[-1].dtype != wide_dtype(x) or total > MAX_SIZE:
            found.append(Bucket(wide_dtype(x), (), ()))
            total = _padded(x.size)
        dtype, paths, sizes = found[-1]
        found[-1] = Bucket(dtype, (*paths, path), (*sizes, x.size))
    return found


class Table(NamedTuple):
    """A bucket's vector, stored so that row i is `rows[slots[i]]`.

    All rows of the vector that are zero can thus share one stored row. XLA fuses the lookup into
    the op that reads a leaf, so a sparse mean is never written out in full.
    """

    slots: jax.Array
    rows: jax.Array

    @classmethod
    def zeros(cls, bucket: Bucket, rows: int, spare: bool) -> "Table":
        """A vector of zeros, with memory for `rows` rows. Every slot points at the first row.

        With `spare`, the other rows are left uninitialized, which saves a GPU from writing them. A
        CPU clears them anyway.
        """
        slots, shape = jnp.zeros(bucket.rows, jnp.int32), (rows, ROW)
        if not spare:
            return cls(slots, jnp.zeros(shape, bucket.dtype))
        # Under jax 0.10, vmap would treat a plain `lax.empty` as different on each worker.
        empty = jax.custom_batching.sequential_vmap(lambda: lax.empty(shape, bucket.dtype))
        return cls(slots, empty().at[0].set(0))

    def filled(self, leaves: Sequence[jax.Array]) -> "Table":
        """The vector of a bucket's `leaves`, written over this table, which must fit all rows."""
        rows, start = varying_along(self.rows, varying_axes(leaves[0])), 0
        for x in leaves:
            leaf_rows = jnp.pad(x.ravel(), (0, -x.size % ROW)).reshape(-1, ROW)
            rows = lax.dynamic_update_slice(rows, leaf_rows, (start, 0))
            start += len(leaf_rows)
        return Table(jnp.arange(len(rows), dtype=jnp.int32), rows)

    def mean(self, workers: Workers) -> "Table":
        """The workers' mean, by a dense all-reduce. All workers must have the same `slots`."""
        return self._replace(rows=workers.mean(self.rows))

    def leaf(self, start: int, shape: tuple[int, ...]) -> jax.Array:
        """The leaf of this shape that begins at position `start` of the vector."""
        size = math.prod(shape)
        return _looked_up(self.rows, self.slots[start // ROW : _padded(start + size) // ROW], shape)


@jax.jit(static_argnums=2)
def _looked_up(rows: jax.Array, slots: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return take(rows, slots).ravel()[: math.prod(shape)].reshape(shape)


def rows_needed(bucket: Bucket, entries: int) -> int:
    """How many rows a `Table` needs to hold the sum of this many sparse entries.

    Each entry may fall in a different row, and one more row stands for all rows of zeros.
    """
    return min(entries + 1, bucket.rows)


@jax.jit(static_argnums=(0, 2, 4, 5))
def sparse_mean(
    bucket: Bucket,
    to_send: SparseGrad,
    ks: tuple[int, ...],
    out: Table,
    wire: Wire,
    workers: Workers,
) -> Table:
    """Gather the entries that each worker sends, and return their mean, written over `out`.

    `to_send` has this worker's entries of the bucket's vector, and `ks` says how many of them come
    from each leaf.
    """
    length = rows_needed(bucket, sum(ks) * workers.size)
    if workers.axis is not None:
        to_send = to_send._replace(values=without_derivative(to_send.values, _NO_DERIVATIVE))
    messages = workers.gather(wire.encode(to_send, ks, bucket.size))

    def decode(message: jax.Array) -> SparseGrad:
        indices, values = wire.decode(message, ks, bucket.size, bucket.dtype)
        # With a single worker, the message holds `to_send`, so the derivative can pass around it.
        alone = workers.axis is None
        return SparseGrad(indices, straight_through(values, to_send.values) if alone else values)

    row_of = lambda indices: lax.div(indices, np.int32(ROW))
    slots = jnp.arange(bucket.rows, dtype=jnp.int32)
    # Number the entries from 1, and store each row at the number of the last entry that falls in
    # it. Rows with no entry keep slot 0, which stays zero.
    if shares_zero_rows := length < bucket.rows:
        messages = jax.vmap(decode)(messages)
        numbers = jnp.arange(1, length, dtype=jnp.int32)
        slots = jnp.zeros_like(slots).at[row_of(messages.indices).ravel()].max(numbers)

    # The entries of one worker are added at a time. A GPU adds to a repeated index in any order, so
    # a single scatter could round differently on each worker, and their parameters would drift
    # apart.
    def add(rows: jax.Array, message: Any) -> tuple[jax.Array, None]:
        indices, values = message if shares_zero_rows else decode(message)
        row = take(slots, row_of(indices)) if shares_zero_rows else row_of(indices)
        places = rows.at[row, indices & (ROW - 1)]
        return places.add(values / workers.size, unique_indices=True), None

    zeros = lax.dynamic_update_slice(out.rows, jnp.zeros_like(out.rows[:length]), (0, 0))
    axes = varying_axes(jax.tree.leaves(messages)[0])
    rows, _ = lax.scan(add, varying_along(zeros, axes), messages)
    return Table(slots, rows)


def packed_mean(leaves: Sequence[jax.Array], workers: Workers) -> list[jax.Array]:
    """The workers' mean of leaves that are not compressed, in one collective for each dtype."""
    if workers.axis is None:
        return list(leaves)
    parts = {}
    for dtype in dict.fromkeys(x.dtype for x in leaves):
        alike = [x.ravel() for x in leaves if x.dtype == dtype]
        mean = workers.mean(jnp.concatenate(alike))
        parts[dtype] = iter(lax.split(mean, [x.size for x in alike]))
    return [next(parts[x.dtype]).reshape(x.shape) for x in leaves]


def _padded(size: int) -> int:
    """`size`, rounded up to whole rows."""
    return size + -size % ROW
