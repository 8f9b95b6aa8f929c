"""How a moment is stored: as it is, in bfloat16, or in 8 bits with a scale for each block."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.boxes import boxed_like, is_boxed_array, replicated_along, unboxed
from optx._base.checks import Check
from optx._base.numerics import (
    keep,
    may_be_sharded,
    real_dtype,
    straight_through,
    wide_dtype,
    without_derivative,
)
from optx._base.state_classes import state_class
from optx._base.trees import Tree
from optx._storage.blocks import MIN_SIZE, Blocks
from optx._storage.noise import uniform

_NAMES = ("float32", "bfloat16", "int8")
_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)
# A moment that cannot be negative is never stored between zero and this code, which stands for 6e-8
# of its block's scale. The levels under it are so far apart that rounding down to one would blow up
# an update that divides by the moment. Rounding up makes the update too small, which is safe.
_FLOORS = {np.dtype("uint8"): 4, np.dtype("int8"): 2}
_NEAREST = np.uint32(2**15)  # With this in place of noise, a value is rounded to nearest.
_NO_DERIVATIVE = (
    "optx: a derivative cannot pass from one step to the next through int8 state, since integers "
    "have none. Store the state in bfloat16, or put jax.lax.stop_gradient around it."
)


@state_class()
class BlockMoment(NamedTuple):
    """One leaf of a moment in 8 bits, which stand for `scale * sign(code) * (code / top)^4`.

    `top` is 127 for int8 codes, and 255 for the uint8 codes of Adam's second moment.
    """

    codes: jax.Array
    scale: jax.Array  # float32, one for each block: a bound on the magnitudes in it.


Stored = jax.Array | BlockMoment


def format_name(call: str, argument: str, value: Any, allowed: tuple[str, ...] = _NAMES) -> str:
    """The name of the format that a user gave as a dtype or a string. None stands for float32."""
    try:
        name = "float32" if value is None else jnp.dtype(value).name
    except TypeError:
        name = None
    if name not in allowed:
        wanted = " or ".join(map(repr, allowed))
        raise ValueError(Check(call).fault(argument, wanted, value, "'bfloat16'"))
    return name


def format_for(name: str, shape: tuple[int, ...]) -> str:
    """The format that a leaf of this shape gets, if `name` is asked for."""
    return "float32" if name == "int8" and math.prod(shape) < MIN_SIZE else name


def format_of(stored: Stored) -> str:
    if isinstance(stored, BlockMoment):
        return "int8"
    return "float32" if stored.dtype.itemsize >= 4 else stored.dtype.name


def zeros(name: str, params: Tree, signed: bool) -> Tree:
    """A fresh moment in the format `name`, for each parameter."""

    def for_leaf(node: Any) -> Any:
        (param,) = jax.tree.leaves(node)
        if format_for(name, np.shape(param)) == "int8":
            codes = jnp.zeros_like(param, jnp.int8 if signed else jnp.uint8)
            return in_boxes(node, BlockMoment(codes, peaks(xla.unfolded(codes))))
        wide = wide_dtype(param) if signed else real_dtype(param)
        return boxed_like(node, jnp.zeros_like(param, jnp.bfloat16 if name == "bfloat16" else wide))

    return jax.tree.map(for_leaf, params, is_leaf=is_boxed_array)


def in_boxes(node: Any, stored: Stored) -> Any:
    """`stored` in place of the array `node`. If that is in a Flax box, each array gets its own.

    One box around a `BlockMoment` would not do: NNX cannot keep a NamedTuple in a box, and one
    sharding annotation may not fit both shapes.
    """
    if not isinstance(stored, BlockMoment):
        return boxed_like(node, stored)
    blocks, scale = Blocks.of(stored.codes.shape), boxed_like(node, stored.scale)
    if is_boxed_array(node) and not blocks.shard_evenly(stored.codes):
        scale = replicated_along(scale, blocks.axis)
    return BlockMoment(boxed_like(node, stored.codes), scale)


def stored_leaves(moment: Tree) -> list[Stored]:
    """The array or `BlockMoment` of each parameter, with Flax's boxes removed."""
    in_blocks = lambda node: isinstance(node, BlockMoment)
    return [unboxed(x) if in_blocks(x) else x for x in jax.tree.leaves(moment, in_blocks)]


@jax.jit
def peaks(x: jax.Array) -> jax.Array:
    """The largest magnitude in each block, in float32."""
    blocks = Blocks.of(x.shape)
    plain, folded = (functools.partial(blocks.reduce, fn) for fn in (_largest, _largest_folded))
    if x.dtype.itemsize != 2 or blocks.length % 8 or may_be_sharded(x):
        return plain(x)
    return lax.platform_dependent(x, cpu=folded, default=plain)


def _largest(x: jax.Array, axis: int) -> jax.Array:
    return jnp.abs(x.astype(jnp.float32)).max(axis)


def _largest_folded(x: jax.Array, axis: int) -> jax.Array:
    """`_largest` on a CPU, without a float32 copy of `x` in memory."""
    x = x.reshape(*x.shape[:axis], -1, 8, *x.shape[axis + 1 :]).astype(jnp.float32)
    return _largest(xla.fused_reduction(jnp.maximum, x, axis), axis)


@jax.jit
def load(stored: Stored) -> jax.Array:
    """Decode one leaf of a moment to float32 or wider."""
    if not isinstance(stored, BlockMoment):
        return stored.astype(wide_dtype(stored))
    codes, scale = stored.codes, without_derivative(stored.scale, _NO_DERIVATIVE)
    level = codes.astype(jnp.float32) * (1 / jnp.iinfo(codes.dtype).max)
    square = level * (jnp.abs(level) if codes.dtype == jnp.int8 else level)
    return Blocks.of(codes.shape).spread(scale, codes) * (square * jnp.square(level))


def store(
    value: jax.Array, old: Stored, noise: Any, ok: jax.Array | None, bound: jax.Array | None = None
) -> Stored:
    """`value` in the format of `old`, rounded without bias. If `ok` is false, `old` itself.

    A caller who knows a `bound` on the magnitudes in each block saves a pass over `value`.
    """
    if isinstance(old, BlockMoment):
        return keep(ok, _to_blocks(value, bound, old.codes.dtype, noise), old)
    if old.dtype == jnp.bfloat16:
        stored = _to_bfloat16(value, noise, ok, old)
        return straight_through(stored, keep(ok, value, old.astype(value.dtype)))
    return keep(ok, value, old)


@jax.jit(static_argnums=1)
def nearest(value: jax.Array, dtype: Any) -> Stored:
    """`value` rounded once, to nearest. An 8-bit `dtype` is that of a `BlockMoment`'s codes."""
    if np.dtype(dtype) in _FLOORS:
        return _to_blocks(xla.unfolded(value.astype(jnp.float32)), None, dtype, _NEAREST)
    return value.astype(dtype)


def _to_bfloat16(x: jax.Array, noise: Any, ok: jax.Array | None, old: jax.Array) -> jax.Array:
    """Round `x` stochastically to bfloat16, or keep `old` if `ok` is false.

    Uniform noise is added to the 16 bits that are cut off. It carries into the other bits with the
    probability that leaves no bias.
    """
    within = jnp.where(jnp.isinf(x), x, jnp.clip(x, -_BFLOAT16_MAX, _BFLOAT16_MAX))
    bits = lax.bitcast_convert_type(within, jnp.uint32)
    bits = jnp.where(jnp.isnan(x), 0x7FC0, (bits + noise) >> 16)
    new = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    return xla.materialized_on_cpu(xla.keep_bfloat16(ok, new, old))


def _to_blocks(x: jax.Array, scale: jax.Array | None, dtype: Any, noise: Any) -> BlockMoment:
    """Round `x` stochastically to one of the two nearest levels, without bias.

    `scale` must be at least the largest magnitude in each block. Without it, nothing is known of
    the moment, and a block that has no negative value is taken to be part of a second moment.
    """
    blocks, top, floor = Blocks.of(x.shape), jnp.iinfo(dtype).max, _FLOORS[np.dtype(dtype)]
    if scale is None:
        highest, lowest = (blocks.reduce(fn, x) for fn in (jnp.max, jnp.min))
        scale = jnp.maximum(highest, -lowest)
        floor = blocks.spread(jnp.where(lowest < 0, 0, np.float32(floor)), x)
    elif dtype == jnp.int8:
        floor = None
    share = jnp.abs(x) / blocks.spread(jnp.maximum(scale, np.finfo(np.float32).tiny), x)
    power = share * float(top**4)  # The fourth power of the exact code.
    low = jnp.floor(jnp.sqrt(jnp.sqrt(power)))
    below, above = (jnp.square(jnp.square(code)) for code in (low, low + 1))
    code = jnp.where(uniform(noise) * (above - below) < power - below, low + 1, low)
    code = jnp.minimum(code, top)
    if floor is not None:
        code = jnp.maximum(code, jnp.where(x > 0, floor, 0))
    if dtype == jnp.int8:
        code = jnp.where(x < 0, -code, code)
    return BlockMoment(code.astype(dtype), scale)
