"""The largest update that the guard lets through. Adding it cannot overflow a finite weight."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The eight bits after the sign bit in the largest update. In float32 they are the exponent field,
# and stand for 2**100.
LARGEST_EXPONENT = 227


def largest_update(dtype: Any) -> jax.Array:
    """The largest safe magnitude of an update in `dtype`."""
    return with_exponent(np.uint8(LARGEST_EXPONENT), dtype)


@jax.jit
def bounded(update: jax.Array) -> jax.Array:
    """`update`, with each entry clipped to `largest_update`."""
    if jnp.iscomplexobj(update):
        return lax.complex(bounded(update.real), bounded(update.imag))
    top = largest_update(update.dtype)
    return jnp.clip(update, -top, top)


def with_exponent(code: Any, dtype: Any) -> jax.Array:
    """The smallest number of `dtype` whose first eight bits after the sign are `code`."""
    bits = 8 * np.dtype(dtype).itemsize
    return lax.bitcast_convert_type(jnp.asarray(code, f"uint{bits}") << (bits - 9), dtype)
