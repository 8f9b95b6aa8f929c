"""Gathers and scatters at indices that are known to be in range, shaped for XLA's fusion."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def take(x: jax.Array, indices: jax.Array | np.ndarray) -> jax.Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(x: jax.Array, indices: jax.Array, values: jax.Array | float) -> jax.Array:
    """`x` with `values` at flat `indices`, which ascend."""
    # In the array's own shape. Through a reshape, XLA would not update a state in place.
    inner = []
    for length in map(np.int32, x.shape[:0:-1]):
        inner.insert(0, lax.rem(indices, length))
        indices = lax.div(indices, length)
    slots = jnp.atleast_1d(x).at[(indices, *inner)]
    return slots.set(
        values,
        indices_are_sorted=True,
        unique_indices=True,
        mode="promise_in_bounds",
        wrap_negative_indices=False,
    ).reshape(x.shape)


def stored(x: jax.Array) -> jax.Array:
    """`x`, computed once. XLA would repeat all its arithmetic in every gather that it indexes.

    A scatter is never fused into its readers. `optimization_barrier` does not hold on a CPU.
    """
    everywhere = jnp.arange(x.size, dtype=jnp.int32)
    return put(jnp.zeros(x.size, x.dtype), everywhere, x.ravel()).reshape(x.shape)
