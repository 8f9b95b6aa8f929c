"""Keep updates that are too small for a half-precision parameter to represent.

There are two ways. `step_at_random` rounds the new parameter stochastically, so that it is right on
average. Or the state holds a master weight, which is a more precise value of the parameter.

A master weight is stored either as a float32 copy or as an integer remainder. A remainder holds
only the digits that the half-precision parameter `p` lacks. A remainder `r` of `b` bits stands for
the master `p + r * gap / 2**b`, where `gap` is the distance from `p` to the next value of its
dtype, in the direction of the sign of `r`. This module calls `gap / 2**b` a unit.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.conversion import Conversion
from optx._base.numerics import cast, keep, saturated, straight_through, widen
from optx._base.state_classes import state_class
from optx._base.trees import Tree
from optx._storage.noise import noise, uniform

# The dtype in which a master is stored, for each value of the argument `extra_bits`.
DTYPES = {None: np.dtype("float32"), 16: np.dtype("int16"), 8: np.dtype("int8")}


@state_class(
    Conversion(spare=("moves", "master")),
    mirrors=("master",),
    inner=("inner",),
    set_by={"master": "extra_bits"},
)
class MasterState(NamedTuple):
    """The state of `amp.master_weights`.

    Attributes:
        moves: The number of updates so far, which seeds the rounding noise for `extra_bits=8`.
        master: For each parameter, a float32 copy or an integer remainder. It is None for a
            parameter that is already float32 or wider, or that the wrapped transform freezes.
        inner: The state of the wrapped transform.
    """

    moves: jax.Array
    master: Tree
    inner: Any


@jax.jit(static_argnums=2)
def stored_for(param: jax.Array, value: jax.Array, dtype: np.dtype) -> jax.Array:
    """Encode the master weight `value` of `param` in `dtype`.

    Where `value` does not round to `param`, the master is set to `param` instead.
    """
    value = _master_or_param(param, cast(value, jnp.float32))
    if dtype == jnp.float32:
        return value
    return _remainder(value, xla.rounded(value, param.dtype), param.dtype, dtype)


@jax.jit
def current(param: jax.Array, stored: jax.Array) -> jax.Array:
    """Decode a stored master weight to float32."""
    if stored.dtype == jnp.float32:
        return _master_or_param(param, stored)
    return widen(param) + _offset(param, stored)


@jax.jit
def move(
    param: jax.Array, stored: jax.Array, update: jax.Array, seed: Any, ok: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Add `update` to a master weight.

    Returns:
        The update for `param`, and the new stored master, which is `stored` itself if `ok` is
        false. That update takes `param` exactly to the rounded master. The sum is therefore exact
        in half precision, and stays right if the GPU compiler deletes its cast, as it may between
        two steps of one program.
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
    # `gap` is the distance between the two half-precision values around the sum. It is a power of
    # two, so it is built from the exponent bits of the sum. `gaps` is the sum divided by it.
    exponent = (lax.bitcast_convert_type(total, jnp.int32) >> 23) & 0xFF
    exponent = jnp.maximum(jnp.maximum(exponent, info.minexp + 127) - info.nmant, 1)
    gap = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    gaps = total * lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
    up = uniform(noise(param.shape, seed)[0]) < gaps - jnp.floor(gaps)
    step = (jnp.floor(gaps) + up.astype(jnp.float32)) * gap - base
    return straight_through(jnp.where(jnp.isfinite(total) & (update != 0), step, update), update)


def _master_or_param(param: jax.Array, master: jax.Array) -> jax.Array:
    """`master` where it still rounds to `param`, and `param` where the user has changed that."""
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
    """The master weight minus the parameter, decoded from a remainder."""
    units = stored.astype(jnp.float32)
    return units * _unit(widen(param), units, param.dtype, stored.dtype)


def _rounded_at_random(master: jax.Array, half: Any, draws: jax.Array) -> jax.Array:
    """Round `master` stochastically to a value that a parameter and 8 extra bits can represent.

    Two neighbouring half-precision values are 256 units apart, and an int8 remainder reaches 127
    units from each, so the midpoint at 128 cannot be stored. A master beyond 127 units is therefore
    rounded either to 127 or to 129, which is -127 from the neighbour. If it were simply clipped to
    127, a weight whose updates are below one unit could never cross the midpoint.
    """
    near = xla.rounded(master, half)
    offset = master - near
    unit = _unit(near, offset, half, jnp.int8)
    units = jnp.abs(offset) / unit
    low = jnp.minimum(jnp.floor(units), 127)
    # The distance to the next storable value is 2 at 127, and 1 elsewhere. `where(low == 127, 2,
    # 1)` would be replicated on an explicit mesh, which would gather `low`.
    gap = 1 + (low == 127).astype(jnp.float32)
    units = jnp.where(gap * draws < units - low, low + gap, low)
    has_units = (unit > 0) & jnp.isfinite(near)
    return jnp.where(has_units, near + units * jnp.copysign(unit, offset), master)


def _remainder(master: jax.Array, param: jax.Array, half: Any, dtype: Any) -> jax.Array:
    """Encode `master - param` as a whole number of units, rounded to nearest."""
    offset = master - param
    unit = _unit(param, offset, half, dtype)
    units = jnp.round(jnp.where((unit > 0) & jnp.isfinite(param), offset / unit, 0))
    limit = jnp.iinfo(dtype).max
    return jnp.clip(units, -limit, limit).astype(dtype)
