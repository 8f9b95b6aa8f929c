"""Vectors that hold one part for each leaf, where neighbouring parts often have the same length.

A run of parts with the same length is treated as one matrix. So the size of the program grows with
the number of different lengths, and not with the number of leaves.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def in_runs(x: jax.Array, counts: Sequence[int]) -> list[jax.Array]:
    """Cut `x` into parts of lengths `counts`, and stack each run of equal length as a matrix."""
    shapes = _shapes(counts)
    parts = lax.split(x, [rows * count for rows, count in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def repeated(x: jax.Array, counts: Sequence[int]) -> jax.Array:
    """`jnp.repeat(x, counts)`, computed without an index for each entry of the result."""
    shapes = _shapes(counts)
    pairs = zip(lax.split(x, [rows for rows, _ in shapes]), shapes, strict=True)
    return jnp.concatenate([jnp.broadcast_to(run[:, None], shape).ravel() for run, shape in pairs])


def _shapes(counts: Sequence[int]) -> list[tuple[int, int]]:
    """For each run of equal counts, the number of parts in it and the length of each part."""
    return [(len(list(run)), count) for count, run in itertools.groupby(counts)]
