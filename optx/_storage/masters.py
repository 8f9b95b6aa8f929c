"""How a half-precision leaf keeps small updates: in a master weight, or by stochastic rounding.

A master weight is stored as a float32 copy, or as an integer remainder.

A remainder holds only the digits that the half-precision parameter `p` lacks. A remainder `r` of
`b` bits stands for the master `p + r * gap / 2**b`, where `gap` is the distance from `p` to the
next value of its dtype on the side of `r`. Below, `gap / 2**b` is called a unit.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import cast, keep, saturated, straight_through, widen
from optx._base.state_classes import state_class
from optx._base.trees import Tree
from optx._storage.noise import noise, uniform

DTYPES = {None: np.dtype("float32"), 16: np.dtype("int16"), 8: np.dtype("int8")}  # By extra_bits.


@state_class(
    mirrors=("master",),
    inner=("inner",),
    spare=("moves", "master"),
    set_by={"master": "extra_bits"},
)
class MasterState(NamedTuple):
    moves: jax.Array  # The number of updates so far, which seeds the noise for `extra_bits=8`.
    # A float32 copy or an integer remainder. None for leaves that are float32 or wider already,
    # or that `inner` freezes.
    master: Tree
    inner: Any


@jax.jit(static_argnums=2)
def stored_for(param: jax.Array, value: jax.Array, dtype: np.dtype) -> jax.Array:
    """The stored form of the master `value`. Where that does not round to `param`, `param` wins."""
    value = _master_or_param(param, cast(value, jnp.float32))
    if dtype == jnp.float32:
        return value
    return _remainder(value, xla.rounded(value, param.dtype), param.dtype, dtype)


@jax.jit
def current(param: jax.Array, stored: jax.Array) -> jax.Array:
    """The master in float32, decoded from what is stored."""
    if stored.dtype == jnp.float32:
        return _master_or_param(param, stored)
    return widen(param) + _offset(param, stored)


@jax.jit
def move(
    param: jax.Array, stored: jax.Array, update: jax.Array, seed: Any, ok: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Add `update` to the master. Returns the update for `param`, and what to store.

    The returned update takes `param` to the rounded master, so their sum is exact in half
    precision. It then does no harm if the GPU compiler deletes the cast of that sum, as it may
    between two steps in one program.
    """
    base, update = widen(param), cast(update, jnp.float32)
    finite = jnp.isfinite(base)  # An infinite parameter, as in an attention mask, stays as it is.
    if stored.dtype == jnp.float32:
        # Compute the master as the parameter plus a step, as `apply_updates` will. Otherwise it
        # could round to a value that no float32 step from the parameter reaches.
        master = saturated(base + (current(param, stored) - base + update), param.dtype)
        master = keep(ok, jnp.where(finite, master, base), stored)
        return jnp.where(finite, xla.rounded(master, param.dtype) - base, 0), master
    master = saturated(base + (_offset(param, stored) + update), param.dtype)
    if stored.dtype == jnp.int8:
        # Rounding 8 bits to nearest would lose any update below about 2**-16 of a bfloat16 weight.
        master = _rounded_at_random(master, param.dtype, uniform(noise(param.shape, seed)[0]))
    master = xla.materialized_on_cpu(master)
    new_param = xla.rounded(master, param.dtype)
    remainder = _remainder(master, new_param, param.dtype, stored.dtype)
    return jnp.where(finite, new_param - base, 0), keep(ok, remainder, stored)


@jax.jit
def step_at_random(param: jax.Array, update: jax.Array, seed: Any) -> jax.Array:
    """The update that takes `param` to `param + update`, rounded to its dtype without bias."""
    base, info = widen(param), jnp.finfo(param.dtype)
    total = saturated(base + update, param.dtype)
    # The gap between the two values around the sum is a power of two, built from its exponent.
    exponent = (lax.bitcast_convert_type(total, jnp.int32) >> 23) & 0xFF
    exponent = jnp.maximum(jnp.maximum(exponent, info.minexp + 127) - info.nmant, 1)
    gap = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    gaps = total * lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
    up = uniform(noise(param.shape, seed)[0]) < gaps - jnp.floor(gaps)
    step = (jnp.floor(gaps) + up.astype(jnp.float32)) * gap - base
    return straight_through(jnp.where(jnp.isfinite(total) & (update != 0), step, update), update)


def _master_or_param(param: jax.Array, master: jax.Array) -> jax.Array:
    """`master` where it still rounds to `param`. Elsewhere the user changed `param`, which wins."""
    # Compare in half precision, because the GPU compiler deletes a cast down that is cast back up.
    return jnp.where(master.astype(param.dtype) == param, master, widen(param))


def _unit(value: jax.Array, side: jax.Array, half: Any, dtype: Any) -> jax.Array:
    """The size of a remainder's unit next to `value`, in the direction of the sign of `side`.

    It is a power of two, built from the exponent bits, or 0 if it is too small for a normal
    float32.
    """
    info, bits = jnp.finfo(half), lax.bitcast_convert_type(value, jnp.int32)
    # From a power of two, the gap towards zero is half as wide as the gap away from it.
    inward = (value != 0) & ((side < 0) != (bits < 0))
    exponent = (jnp.where(inward, bits - 1, bits) >> 23) & 0xFF
    exponent = jnp.maximum(exponent, info.minexp + 127) - info.nmant - jnp.iinfo(dtype).bits
    return lax.bitcast_convert_type(jnp.maximum(exponent, 0) << 23, jnp.float32)


def _offset(param: jax.Array, stored: jax.Array) -> jax.Array:
    """The master minus the parameter, decoded from a remainder."""
    units = stored.astype(jnp.float32)
    return units * _unit(widen(param), units, param.dtype, stored.dtype)


def _rounded_at_random(master: jax.Array, half: Any, draws: jax.Array) -> jax.Array:
    """`master` rounded, without bias, to a value that a parameter and 8 extra bits can hold.

    Two half-precision values are 256 units apart, and an int8 remainder reaches 127 units from
    each, so the midpoint at 128 cannot be stored. A master beyond 127 units is therefore rounded to
    127 or to 129, which is -127 from the neighbour. If it were only clipped to 127, a weight whose
    updates are below one unit would never get across.
    """
    near = xla.rounded(master, half)
    offset = master - near
    unit = _unit(near, offset, half, jnp.int8)
    units = jnp.abs(offset) / unit
    low = jnp.minimum(jnp.floor(units), 127)
    # On an explicit mesh, a `where` between two scalars would be replicated, and so gathered.
    gap = 1 + (low == 127).astype(jnp.float32)
    units = jnp.where(gap * draws < units - low, low + gap, low)
    has_units = (unit > 0) & jnp.isfinite(near)
    return jnp.where(has_units, near + units * jnp.copysign(unit, offset), master)


def _remainder(master: jax.Array, param: jax.Array, half: Any, dtype: Any) -> jax.Array:
    """`master - param` in units, rounded to nearest."""
    offset = master - param
    unit = _unit(param, offset, half, dtype)
    units = jnp.round(jnp.where((unit > 0) & jnp.isfinite(param), offset / unit, 0))
    limit = jnp.iinfo(dtype).max
    return jnp.clip(units, -limit, limit).astype(dtype)
