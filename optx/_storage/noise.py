"""Noise for stochastic rounding.

It is a hash of the step, the leaf and the position, so the state needs no PRNG key.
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
    """A `(step seed, leaf seed)` pair for each leaf. Each `stream` has noise of its own.

    Inside a `shard_map`, positions start from 0 in every shard. So the seed also depends on
    `shard_of(leaf)`, which is the number of the shard, or None for a whole leaf.
    """
    step = _mix(jnp.asarray(count).astype(jnp.uint32) * np.uint32(0x9E3779B1) + np.uint32(stream))
    leaves, structure = jax.tree.flatten(tree)
    offsets = [np.uint32(i * 0x85EBCA77 % 2**32) for i in range(len(leaves))]
    step, offsets = xla.unknown((step, offsets), count)
    own = lambda shard: step if shard is None else _mix(step ^ _mix(shard.astype(jnp.uint32)))
    return structure.unflatten(zip((own(shard_of(x)) for x in leaves), offsets, strict=True))


def noise(shape: tuple[int, ...], seed: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Two independent uint32 arrays, uniform on [0, 2**16)."""
    # Build the flat position from one iota per axis. With no reshape, each device can compute the
    # noise of its own shard.
    x = jnp.asarray(seed[0] + seed[1])
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) * 0x9E3779B1 % 2**32)
        x += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    # The seed is mixed already and the strides spread the position, so one more round is enough.
    x = (x ^ (x >> 15)) * np.uint32(0x85EBCA6B)
    return x >> 16, (x ^ (x >> 16)) & 0xFFFF


def uniform(bits: jax.Array) -> jax.Array:
    """16 bits of `noise` as a float32 strictly between 0 and 1."""
    return (bits.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-16


def _mix(x: jax.Array) -> jax.Array:
    """Two rounds of xorshift and multiply, with the constants of MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
