"""How one leaf's master is stored: as a float32 copy, or as the remainder the parameter lacks.

A remainder `r` of `b` bits stands for the master `p + r * gap / 2**b`, where `gap` is the distance
from `p` to the next value of its dtype on the side of `r`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import cast, keep, widen
from optx._storage.noise import noise, uniform

DTYPES = {None: np.dtype("float32"), 16: np.dtype("int16"), 8: np.dtype("int8")}  # By extra_bits.


@jax.jit(static_argnums=2)
def stored_for(param: jax.Array, value: jax.Array, dtype: np.dtype) -> jax.Array:
    """What to store for a master of `value`, or of `param` where `value` does not round to it."""
    value = _if_unchanged(param, cast(value, jnp.float32))
    if dtype == jnp.float32:
        return value
    return _remainder(value, xla.rounded(value, param.dtype), param.dtype, dtype)


@jax.jit
def current(param: jax.Array, stored: jax.Array) -> jax.Array:
    """The master in float32."""
    if stored.dtype == jnp.float32:
        return _if_unchanged(param, stored)
    return widen(param) + _offset(param, stored)


@jax.jit
def move(
    param: jax.Array, stored: jax.Array, update: jax.Array, seed: Any, ok: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Add `update` to the master. Returns the update for `param`, and what to store.

    The update leads to the rounded master, so the sum is exact in the half dtype. Then it does no
    harm if the GPU compiler deletes the cast of that sum, as it may between two steps of a program.
    """
    base, update = widen(param), cast(update, jnp.float32)
    finite = jnp.isfinite(base)  # An infinite parameter, as in an attention mask, stays as it is.
    if stored.dtype == jnp.float32:
        # A sum with the parameter, so that it has no bits that `apply_updates` could not reach.
        master = jnp.where(finite, base + (current(param, stored) - base + update), base)
        master = keep(ok, master, stored)
        return jnp.where(finite, xla.rounded(master, param.dtype) - base, 0), master
    master, odds = base + (_offset(param, stored) + update), None
    if stored.dtype == jnp.int8:
        # Rounded to nearest, 8 bits would lose any update below 2**-16 of a bfloat16 weight.
        odds = uniform(noise(param.shape, seed)[0])
        master = _over_the_midpoint(master, param.dtype, odds)
    master = xla.materialized_on_cpu(master)
    landed = xla.rounded(master, param.dtype)
    remainder = _remainder(master, landed, param.dtype, stored.dtype, odds)
    return jnp.where(finite, landed - base, 0), keep(ok, remainder, stored)


def _if_unchanged(param: jax.Array, master: jax.Array) -> jax.Array:
    # Compared in the half dtype: the GPU compiler deletes a cast down that is cast back up.
    return jnp.where(master.astype(param.dtype) == param, master, widen(param))


def _unit(value: jax.Array, side: jax.Array, half: Any, dtype: Any) -> jax.Array:
    """What 1 in a remainder is worth on this side of `value`. 0 if float32 cannot hold that."""
    info, bits = jnp.finfo(half), lax.bitcast_convert_type(value, jnp.int32)
    inward = (value != 0) & ((side < 0) != (bits < 0))  # The gap halves below a power of two.
    exponent = (jnp.where(inward, bits - 1, bits) >> 23) & 0xFF
    exponent = jnp.maximum(exponent, info.minexp + 127) - info.nmant - jnp.iinfo(dtype).bits
    return lax.bitcast_convert_type(jnp.maximum(exponent, 0) << 23, jnp.float32)


def _offset(param: jax.Array, stored: jax.Array) -> jax.Array:
    units = stored.astype(jnp.float32)
    return units * _unit(widen(param), units, param.dtype, stored.dtype)


def _over_the_midpoint(master: jax.Array, half: Any, odds: jax.Array) -> jax.Array:
    """Round stochastically across the tie between two parameters, which 8 bits cannot express.

    127 units from one parameter, the next value is 129, or -127 from its neighbour. Saturating
    alone would stop a weight there for good, if its updates are below one unit.
    """
    near = xla.rounded(master, half)
    offset = master - near
    unit = _unit(near, offset, half, jnp.int8)
    crosses = (unit > 0) & (jnp.abs(offset) - 127 * unit > 2 * odds * unit)
    return jnp.where(crosses, near + 129 * jnp.copysign(unit, offset), master)


def _remainder(
    master: jax.Array, param: jax.Array, half: Any, dtype: Any, odds: jax.Array | None = None
) -> jax.Array:
    offset = master - param
    unit = _unit(param, offset, half, dtype)
    units = jnp.where((unit > 0) & jnp.isfinite(param), offset / unit, 0)
    if odds is None:
        units = jnp.round(units)
    else:
        low = jnp.floor(units)
        units = jnp.where(odds < units - low, low + 1, low)
    limit = jnp.iinfo(dtype).max
    return jnp.clip(units, -limit, limit).astype(dtype)
