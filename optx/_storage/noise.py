"""Noise for stochastic rounding.

The noise is a hash of the step, the leaf and the position within the leaf, so an optimizer state
needs no random key.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.trees import Tree


def seeds(
    tree: Tree, count: jax.Array, stream: int, shard_of: Callable[[Any], jax.Array | None]
) -> Tree:
    """A pair `(step seed, leaf seed)` for each leaf of `tree`, to pass to `noise`.

    `count` is the number of the step. Callers that round different things in one step pass
    different values of `stream`, so that their noise is independent.

    Inside a `shard_map`, positions start from 0 in every shard, so all shards would get the same
    noise. The seed therefore also depends on `shard_of(leaf)`, which is the index of the shard, or
    None for a leaf that is not split.
    """
    step = _mix(jnp.asarray(count).astype(jnp.uint32) * np.uint32(0x9E3779B1) + np.uint32(stream))
    leaves, structure = jax.tree.flatten(tree)
    offsets = [np.uint32(i * 0x85EBCA77 % 2**32) for i in range(len(leaves))]
    step, offsets = xla.hide_constant((step, offsets), count)

    def step_seed(leaf: Any) -> jax.Array:
        shard = shard_of(leaf)
        return step if shard is None else _mix(step ^ _mix(shard.astype(jnp.uint32)))

    return structure.unflatten(zip(map(step_seed, leaves), offsets, strict=True))


def noise(shape: tuple[int, ...], seed: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Two independent uint32 arrays, uniform on [0, 2**16)."""
    # The flat position is built from one iota for each axis. That needs no reshape, so each device
    # can compute the noise for just the shard that it holds.
    x = jnp.asarray(seed[0] + seed[1])
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) * 0x9E3779B1 % 2**32)
        x += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    # One round of hashing is enough here, because the seed is already hashed, and the large strides
    # spread the position over all 32 bits.
    x = (x ^ (x >> 15)) * np.uint32(0x85EBCA6B)
    return x >> 16, (x ^ (x >> 16)) & 0xFFFF


def uniform(bits: jax.Array) -> jax.Array:
    """Convert 16 bits from `noise` to a float32 that is strictly between 0 and 1."""
    return (bits.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-16


def _mix(x: jax.Array) -> jax.Array:
    """Two rounds of xorshift and multiply, with the constants of MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
