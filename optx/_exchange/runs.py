"""Vectors that hold a part for each leaf, where neighbouring leaves often have one length.

Such a run of leaves is treated as one matrix, so the program grows with the number of lengths.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def in_runs(x: jax.Array, counts: Sequence[int]) -> list[jax.Array]:
    """`x` cut into a row of each of `counts` entries, as a matrix for each run of equal counts."""
    shapes = _shapes(counts)
    parts = lax.split(x, [rows * count for rows, count in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def repeated(x: jax.Array, counts: Sequence[int]) -> jax.Array:
    """`jnp.repeat(x, counts)`, without an index for each entry of the result."""
    shapes = _shapes(counts)
    pairs = zip(lax.split(x, [rows for rows, _ in shapes]), shapes, strict=True)
    return jnp.concatenate([jnp.broadcast_to(own[:, None], shape).ravel() for own, shape in pairs])


def _shapes(counts: Sequence[int]) -> list[tuple[int, int]]:
    return [(len(list(run)), count) for count, run in itertools.groupby(counts)]
