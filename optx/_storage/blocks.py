"""Divide an array into small blocks along one axis, in a way that suits sharded arrays.

An int8 moment stores one float32 scale for each block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optx._base.meshes import layout_from, shard_count

MIN_SIZE = 4096  # Smaller leaves stay in float32, since blocks would save little.
# An axis is not halved into parts shorter than the first size. No block is longer than the second.
_SHORTEST, _LONGEST = 64, 128


class Blocks(NamedTuple):
    """How one axis of a leaf is divided into blocks. The entries of a block share a scale.

    The axis is split into `parts` equal parts, and each part into `cuts` blocks of `length`
    entries. The last block of a part may be shorter. For example, an axis of 600 gives 8 parts of
    75, with one block each.

    `parts` is a power of two. So if the number of shards is a power of two as well, either a shard
    holds whole parts or a part holds whole shards. Checkpoints depend on this layout, so it must
    not change.
    """

    shape: tuple[int, ...]
    axis: int
    parts: int
    cuts: int
    length: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Blocks":
        """The blocks for a shape: along its last axis, or its longest if the last is too short."""
        axis = len(shape) - 1 if shape[-1] >= _SHORTEST else shape.index(max(shape))
        parts, part = 1, shape[axis]
        while part % 2 == 0 and part >= 2 * _SHORTEST:
            parts, part = 2 * parts, part // 2
        cuts = -(-part // _LONGEST)
        return cls(shape, axis, parts, cuts, -(-part // cuts))

    def shard_evenly(self, x: jax.Array) -> bool:
        """Whether every shard of `x` along the block axis will hold the same number of blocks.

        The number of shards is known only on an explicit mesh. Elsewhere the result is true only if
        this holds for every number of shards that the devices and the length of the axis allow.
        """
        length, sharding = self.shape[self.axis], jax.typeof(x).sharding
        if sharding.mesh.explicit_axes:
            counts = [self._shards(x)]
        else:
            counts = [n for n in range(2, jax.device_count() + 1) if length % n == 0]
        return all(self.parts * self.cuts % n == 0 for n in counts)

    def reduce(self, fn: Callable[[jax.Array, int], jax.Array], x: jax.Array) -> jax.Array:
        """Reduce each block of `x` to one value with `fn(blocks, axis)`, padding with zeros."""

        def reduced(x: jax.Array) -> jax.Array:
            x = x.reshape(self._shape_with(self.parts, -1))
            padding = [(0, 0)] * x.ndim
            padding[self.axis + 1] = (0, self.cuts * self.length - x.shape[self.axis + 1])
            x = jnp.pad(x, padding) if any(padding[self.axis + 1]) else x
            return fn(x.reshape(self._shape_with(-1, self.length)), self.axis + 1)

        return self._sharded_like(x, reduced, self.parts)(x)

    def spread(self, values: jax.Array, like: jax.Array) -> jax.Array:
        """Repeat each block's value for all of its entries. The result is sharded like `like`."""

        def repeated(x: jax.Array) -> jax.Array:
            x = jnp.broadcast_to(
                jnp.expand_dims(x, self.axis + 1), self._shape_with(blocks, self.length)
            )
            x = x.reshape(self._shape_with(self.parts, -1))
            return jax.lax.slice_in_dim(x, 0, part, axis=self.axis + 1).reshape(self.shape)

        blocks, part = self.parts * self.cuts, self.shape[self.axis] // self.parts
        return self._sharded_like(like, repeated, self.shape[self.axis])(values)

    def _shape_with(self, *sizes: int) -> tuple[int, ...]:
        """The leaf's shape, with `sizes` in place of the block axis."""
        return (*self.shape[: self.axis], *sizes, *self.shape[self.axis + 1 :])

    def _shards(self, x: jax.Array) -> int:
        """The number of shards along the block axis of `x`, which is on an explicit mesh."""
        # Under jax 0.10, `shard_shape` raises inside a `shard_map` that leaves some axes explicit.
        sharding = jax.typeof(x).sharding
        return shard_count(sharding.mesh, layout_from(sharding.spec, x.ndim)[self.axis])

    def _sharded_like(self, x: jax.Array, fn: Any, size: int) -> Any:
        """Wrap `fn` so that, on an explicit mesh, its result is sharded like `x`.

        XLA chooses the shardings of the reshapes inside `fn`. The block axis of the result is
        replicated if the number of shards along it does not divide `size`.
        """
        sharding = jax.typeof(x).sharding
        if not sharding.mesh.explicit_axes:
            return fn
        spec = list(sharding.spec)
        if size % self._shards(x):
            spec[self.axis] = None
        out = sharding.update(spec=PartitionSpec(*spec))
        return jax.sharding.auto_axes(fn, axes=sharding.mesh.explicit_axes, out_sharding=out)
