"""The workers' mean of many leaves, in one collective."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base.numerics import take, varying_along, varying_axes, wide_dtype
from optx._base.trees import Path
from optx._exchange.sparse import MAX_SIZE, SparseGrad
from optx._exchange.wire import Wire
from optx._exchange.workers import Workers

ROW = 32  # A bucket's vector is stored as rows of this many entries.


class Bucket(NamedTuple):
    """Leaves of one dtype, laid end to end as one vector. Each is padded to whole rows."""

    dtype: np.dtype
    paths: tuple[Path, ...]
    sizes: tuple[int, ...]  # Ascending, so that leaves of one size are neighbours.

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(_padded, self.sizes[:-1]))]

    @property
    def size(self) -> int:
        return sum(map(_padded, self.sizes))

    def message_bytes(self, k: int, wire: Wire) -> int:
        return 4 * wire.words(k, self.size, self.dtype)

    def gathers(self, k: int, wire: Wire, workers: int) -> bool:
        """Whether gathering `k` entries per worker moves fewer bytes than a dense all-reduce.

        On a ring of N workers, each receives N - 1 messages in the first case, and 2 (N - 1) / N
        times the vector in the second.
        """
        return workers * self.message_bytes(k, wire) < 2 * self.size * self.dtype.itemsize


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
    """A bucket's vector, stored as `rows[slots]` so that its all-zero rows can share one row.

    XLA fuses the lookup into whatever reads a leaf, so a sparse mean is never written out in full.
    """

    slots: jax.Array
    rows: jax.Array

    @classmethod
    def of(cls, rows: jax.Array) -> "Table":
        return cls(jnp.arange(len(rows), dtype=jnp.int32), rows)

    @classmethod
    def zeros(cls, bucket: Bucket, rows: int) -> "Table":
        return cls(jnp.zeros(bucket.size // ROW, jnp.int32), jnp.zeros((rows, ROW), bucket.dtype))

    def within(self, room: "Table") -> "Table":
        """The same vector, with `rows` padded to the length that they have in `room`.

        Each sparsity is a branch of a conditional, and all branches must return the same shapes.
        """
        return self._replace(rows=lax.dynamic_update_slice(room.rows, self.rows, (0, 0)))

    def leaf(self, start: int, shape: tuple[int, ...]) -> jax.Array:
        """The leaf of this shape that begins at position `start` of the vector."""
        size = math.prod(shape)
        return _looked_up(self.rows, self.slots[start // ROW : _padded(start + size) // ROW], shape)


@jax.jit(static_argnums=2)
def _looked_up(rows: jax.Array, slots: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return take(rows, slots).ravel()[: math.prod(shape)].reshape(shape)


def rows_needed(bucket: Bucket, k: int | None, wire: Wire, workers: int) -> int:
    """How many rows a `Table` needs for the mean of `k` entries per worker. None means dense."""
    whole = bucket.size // ROW
    return min(k * workers + 1, whole) if k and bucket.gathers(k, wire, workers) else whole


@jax.jit(static_argnums=(0, 2, 3))
def sparse_mean(bucket: Bucket, own: SparseGrad, wire: Wire, workers: Workers) -> Table:
    """The mean of the workers' entries, by the exchange that moves fewer bytes."""
    k = own.indices.size
    if not bucket.gathers(k, wire, workers.size):
        return Table.of(workers.mean(own.to_dense((bucket.size // ROW, ROW))))
    messages = workers.gather(wire.encode(own, bucket.size))
    indices, values = jax.vmap(lambda message: wire.decode(message, k, bucket.dtype))(messages)

    whole, length = bucket.size // ROW, rows_needed(bucket, k, wire, workers.size)
    touched, columns = lax.div(indices, np.int32(ROW)), indices & (ROW - 1)
    slots = jnp.arange(whole, dtype=jnp.int32)
    # Number the entries from 1, and store each row at the number of the last entry that falls in
    # it. Rows with no entry keep slot 0, which stays zero.
    if length < whole:
        numbers = jnp.arange(1, length, dtype=jnp.int32)
        slots = jnp.zeros_like(slots).at[touched.ravel()].max(numbers)
        touched = take(slots, touched)

    # Add one worker's entries at a time. A GPU adds to a repeated index in any order, so one
    # scatter could round differently on each worker, and their parameters would drift apart.
    def add(rows: jax.Array, entries: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        row, column, value = entries
        return rows.at[row, column].add(value / workers.size, unique_indices=True), None

    zeros = varying_along(jnp.zeros((length, ROW), bucket.dtype), varying_axes(values))
    rows, _ = lax.scan(add, zeros, (touched, columns, values))
    return Table(slots, rows)


def dense_mean(leaves: Sequence[jax.Array], workers: Workers) -> Table:
    """The workers' mean of a bucket's leaves, with every entry sent."""
    padded = [jnp.pad(x.ravel(), (0, -x.size % ROW)).reshape(-1, ROW) for x in leaves]
    return Table.of(workers.mean(jnp.concatenate(padded)))


def packed_mean(leaves: Sequence[jax.Array], workers: Workers) -> list[jax.Array]:
    """The mean of small leaves, in one collective for each dtype."""
    if workers.axis is None:
        return list(leaves)
    parts = {}
    for dtype in dict.fromkeys(x.dtype for x in leaves):
        alike = [x.ravel() for x in leaves if x.dtype == dtype]
        mean = workers.mean(jnp.concatenate(alike))
        parts[dtype] = iter(lax.split(mean, [x.size for x in alike]))
    return [next(parts[x.dtype]).reshape(x.shape) for x in leaves]


def _padded(size: int) -> int:
    return size + -size % ROW
