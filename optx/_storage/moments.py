"""How a moment is stored: as it is, in bfloat16, or in 8 bits with a scale for each block."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.boxes import boxed_like, is_boxed_array, replicated_along, unboxed
from optx._base.checks import Check
from optx._base.numerics import may_be_sharded, real_dtype, wide_dtype
from optx._base.state_classes import state_class
from optx._base.trees import Tree
from optx._storage.blocks import MIN_SIZE, Blocks
from optx._storage.noise import uniform

_NAMES = ("float32", "bfloat16", "int8")
_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)
# A positive second moment is never stored below this code. The levels under it are so far apart
# that rounding down to one would blow up the update, which divides by the root of this moment.
# Rounding up to the floor makes the update too small instead, which is safe.
_FLOOR = 4


@state_class()
class BlockMoment(NamedTuple):
    """One leaf of a moment in 8 bits, which stand for `scale * sign(code) * (code / top)^4`.

    `top` is 127 for the first moment's int8, and 255 for the second moment's uint8.
    """

    codes: jax.Array
    scale: jax.Array  # float32, one for each block: a bound on the magnitudes in it.


Stored = jax.Array | BlockMoment


def format_name(call: str, state_dtype: Any) -> str:
    try:
        name = "float32" if state_dtype is None else jnp.dtype(state_dtype).name
    except TypeError:
        name = None
    if name not in _NAMES:
        wanted = "None, 'float32', 'bfloat16' or 'int8'"
        raise ValueError(Check(call).fault("state_dtype", wanted, state_dtype, "'bfloat16'"))
    return name


def format_of(stored: Stored) -> str:
    if isinstance(stored, BlockMoment):
        return "int8"
    return "float32" if stored.dtype.itemsize >= 4 else stored.dtype.name


def zeros(name: str, params: Tree, signed: bool) -> Tree:
    """A fresh moment in the format `name`, for each parameter."""

    def for_leaf(node: Any) -> Any:
        (param,) = jax.tree.leaves(node)
        if name == "int8" and np.size(param) >= MIN_SIZE:
            return _zero_blocks(node, jnp.zeros_like(param, jnp.int8 if signed else jnp.uint8))
        wide = wide_dtype(param) if signed else real_dtype(param)
        return boxed_like(node, jnp.zeros_like(param, jnp.bfloat16 if name == "bfloat16" else wide))

    return jax.tree.map(for_leaf, params, is_leaf=is_boxed_array)


def _zero_blocks(node: Any, codes: jax.Array) -> BlockMoment:
    """A zero `BlockMoment`. If the parameter `node` is in a Flax box, each field gets its own.

    One box around both would not do: NNX cannot keep a NamedTuple in a box, and one sharding
    annotation may not fit both shapes.
    """
    blocks, scale = Blocks.of(codes.shape), boxed_like(node, peaks(codes))
    if is_boxed_array(node) and not blocks.shard_evenly(codes):
        scale = replicated_along(scale, blocks.axis)
    return BlockMoment(boxed_like(node, codes), scale)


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


def load(stored: Stored) -> jax.Array:
    """Decode one leaf of a moment to float32 or wider."""
    if not isinstance(stored, BlockMoment):
        return stored.astype(wide_dtype(stored))
    codes, scale = stored
    level = codes.astype(jnp.float32) * (1 / jnp.iinfo(codes.dtype).max)
    return Blocks.of(codes.shape).spread(scale, codes) * _expand(level)


def to_bfloat16(x: jax.Array, noise: jax.Array, ok: jax.Array | None, old: jax.Array) -> jax.Array:
    """Round `x` stochastically to bfloat16, or keep `old` if `ok` is false.

    Uniform noise is added to the 16 bits that are cut off. It carries into the other bits with the
    probability that leaves no bias.
    """
    bits = lax.bitcast_convert_type(jnp.clip(x, -_BFLOAT16_MAX, _BFLOAT16_MAX), jnp.uint32)
    bits = jnp.where(jnp.isnan(x), 0x7FC0, (bits + noise) >> 16)
    new = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    return xla.materialized_on_cpu(xla.keep_bfloat16(ok, new, old))


def to_blocks(x: jax.Array, scale: jax.Array, dtype: Any, noise: jax.Array) -> BlockMoment:
    """Round `x` stochastically to one of the two nearest levels, without bias.

    `scale` must be at least the largest magnitude in each block.
    """
    signed, top = dtype == jnp.int8, jnp.iinfo(dtype).max
    inverse = 1 / jnp.maximum(scale, np.finfo(np.float32).tiny)
    share = jnp.abs(x) * Blocks.of(x.shape).spread(inverse, x)
    low = jnp.floor(top * jnp.sqrt(jnp.sqrt(share)))
    below, above = (_expand(code * (1 / top)) for code in (low, low + 1))
    code = jnp.minimum(
        jnp.where(uniform(noise) * (above - below) < share - below, low + 1, low), top
    )
    if signed:
        code = jnp.where(x < 0, -code, code)
    else:
        code = jnp.where(x > 0, jnp.maximum(code, _FLOOR), 0)
    return BlockMoment(code.astype(dtype), scale)


def _expand(level: jax.Array) -> jax.Array:
    """`sign(level) * level**4`: the fraction of its block's scale that `code / top` stands for."""
    return level * jnp.abs(level) * jnp.square(level)
