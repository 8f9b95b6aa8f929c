"""The formats of a moment: float32 or wider, bfloat16, or 8 bits with a scale for each block.

To add a format, subclass `Format` and list it in `FORMATS`.
"""

import functools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.boxes import boxed_like, is_boxed_array, replicated_along, unboxed
from optx._base.checks import Check
from optx._base.fields import fields_of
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

_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)
# The smallest code for a positive entry of a second moment, which stands for 6e-8 of the block's
# scale. The codes below it are so far apart that rounding down to one could make an update, which
# divides by the moment, far too large. Rounding up only makes the update too small, which is safe.
_FLOORS = {np.dtype("uint8"): 4, np.dtype("int8"): 2}
# The middle of the range of the noise. Passed in place of noise, it rounds a value to nearest.
_NEAREST = np.uint32(2**15)
_NO_DERIVATIVE = (
    "optx: a derivative cannot pass from one step to the next through int8 state, since integers "
    "have none. Store the state in bfloat16, or put jax.lax.stop_gradient around it."
)


@state_class(is_array=True)
class BlockMoment(NamedTuple):
    """One leaf of a moment in 8 bits. An entry stands for `scale * sign(code) * (code / top)^4`.

    `top` is 127 for int8 codes, and 255 for the uint8 codes of Adam's second moment.

    Attributes:
        codes: One 8-bit integer for each entry of the parameter.
        scale: One float32 for each block, which is at least the largest magnitude in that block.
    """

    codes: jax.Array
    scale: jax.Array


Stored = jax.Array | BlockMoment


class Format:
    """The base class of the formats. By itself, it stores a moment in float32 or wider."""

    name = "float32"
    min_size = 0  # A smaller leaf stays in float32.

    def holds(self, stored: Stored) -> bool:
        """Whether `stored` is in this format."""
        return True

    def zeros(self, param: Any, signed: bool) -> Stored:
        """A moment of zeros for `param`. `signed` is false for one that is never negative."""
        return jnp.zeros_like(param, wide_dtype(param) if signed else real_dtype(param))

    def in_boxes(self, node: Any, stored: Any) -> Any:
        """`stored`, in the same Flax box as the parameter `node`, with its sharding annotation."""
        return boxed_like(node, stored)

    def load(self, stored: Any) -> jax.Array:
        """Decode `stored` to float32 or wider."""
        return stored.astype(wide_dtype(stored))

    def store(self, value: jax.Array, old: Any, noise: Any, ok: Any, bound: Any = None) -> Stored:
        """Encode `value`, rounded stochastically with `noise`. If `ok` is false, return `old`.

        A caller that already knows the result of `bound` for the new value can pass it in, which
        saves a pass over `value`.
        """
        return keep(ok, value, old)

    def nearest(self, value: jax.Array, like: Any) -> Stored:
        """Encode `value` with the dtype of `like`, rounded to nearest."""
        return value.astype(like.dtype)

    def bound(self, stored: Any) -> jax.Array | None:
        """An upper bound on the magnitudes in each block, or None if the format has no blocks."""
        return None


class _BFloat16(Format):
    """Stores a moment in bfloat16. Rounding is stochastic, or a slow average would stall."""

    name = "bfloat16"

    def holds(self, stored: Stored) -> bool:
        return getattr(stored, "dtype", None) == jnp.bfloat16

    def zeros(self, param: Any, signed: bool) -> Stored:
        return jnp.zeros_like(param, jnp.bfloat16)

    def store(self, value: jax.Array, old: Any, noise: Any, ok: Any, bound: Any = None) -> Stored:
        stored = _to_bfloat16(value, noise, ok, old)
        return straight_through(stored, keep(ok, value, old.astype(value.dtype)))


class _Int8(Format):
    """Stores a moment as a `BlockMoment`."""

    name, min_size = "int8", MIN_SIZE

    def holds(self, stored: Stored) -> bool:
        return isinstance(stored, BlockMoment)

    def zeros(self, param: Any, signed: bool) -> Stored:
        codes = jnp.zeros_like(param, jnp.int8 if signed else jnp.uint8)
        return BlockMoment(codes, peaks(xla.unfolded(codes)))

    def in_boxes(self, node: Any, stored: BlockMoment) -> Any:
        # Each of the two arrays gets a separate box. NNX cannot keep a NamedTuple in a box, and one
        # sharding annotation may not fit both shapes.
        blocks, scale = Blocks.of(stored.codes.shape), boxed_like(node, stored.scale)
        if is_boxed_array(node) and not blocks.shard_evenly(stored.codes):
            scale = replicated_along(scale, blocks.axis)
        return BlockMoment(boxed_like(node, stored.codes), scale)

    def load(self, stored: BlockMoment) -> jax.Array:
        codes, scale = stored.codes, without_derivative(stored.scale, _NO_DERIVATIVE)
        level = codes.astype(jnp.float32) * (1 / jnp.iinfo(codes.dtype).max)
        square = level * (jnp.abs(level) if codes.dtype == jnp.int8 else level)
        return Blocks.of(codes.shape).spread(scale, codes) * (square * jnp.square(level))

    def store(self, value: jax.Array, old: Any, noise: Any, ok: Any, bound: Any = None) -> Stored:
        return keep(ok, _to_blocks(value, bound, old.codes.dtype, noise), old)

    def nearest(self, value: jax.Array, like: BlockMoment) -> Stored:
        return _to_blocks(xla.unfolded(value.astype(jnp.float32)), None, like.codes.dtype, _NEAREST)

    def bound(self, stored: BlockMoment) -> jax.Array:
        return stored.scale


FORMATS = {fmt.name: fmt for fmt in (Format(), _BFloat16(), _Int8())}
WIDE, *COMPACT = FORMATS.values()


def format_named(call: str, argument: str, value: Any, allowed: Collection[Format]) -> Format:
    """The format that a user named by a dtype or a string. None stands for float32.

    It raises if the format is not in `allowed`, and names `argument` of `call` in the error.
    """
    try:
        found = FORMATS.get(value) or (
            WIDE if value is None else FORMATS.get(jnp.dtype(value).name)
        )
    except TypeError:
        found = None
    if found is None or found not in allowed:
        wanted = " or ".join(repr(fmt.name) for fmt in allowed)
        raise ValueError(Check(call).fault(argument, wanted, value, "'bfloat16'"))
    return found


def format_for(asked: Format, shape: tuple[int, ...]) -> Format:
    """The format for a leaf of this shape: `asked`, or float32 if the leaf is too small for it."""
    return WIDE if math.prod(shape) < asked.min_size else asked


def format_of(stored: Stored) -> Format:
    return next((fmt for fmt in COMPACT if fmt.holds(stored)), WIDE)


def zeros(asked: Format, params: Tree, signed: bool) -> Tree:
    """A moment of zeros for each parameter, in the format `asked` where its size allows that."""

    def for_leaf(node: Any) -> Any:
        (param,) = jax.tree.leaves(node)
        chosen = format_for(asked, np.shape(param))
        return chosen.in_boxes(node, chosen.zeros(param, signed))

    return jax.tree.map(for_leaf, params, is_leaf=is_boxed_array)


def stored_leaves(moment: Tree) -> list[Stored]:
    """The array or `BlockMoment` of each parameter, with Flax's boxes removed."""
    is_composite = lambda node: fields_of(node).is_array
    return [unboxed(x) if is_composite(x) else x for x in jax.tree.leaves(moment, is_composite)]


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
    """Like `_largest`, but written so that XLA on a CPU makes no float32 copy of `x`."""
    x = x.reshape(*x.shape[:axis], -1, 8, *x.shape[axis + 1 :]).astype(jnp.float32)
    return _largest(xla.fused_reduction(jnp.maximum, x, axis), axis)


@jax.jit
def load(stored: Stored) -> jax.Array:
    """Decode one leaf of a moment to float32 or wider."""
    return format_of(stored).load(stored)


@jax.jit
def nearest(value: jax.Array, like: Stored) -> Stored:
    """Encode `value` in the format of `like`, rounded to nearest."""
    return format_of(like).nearest(value, like)


def _to_bfloat16(x: jax.Array, noise: Any, ok: jax.Array | None, old: jax.Array) -> jax.Array:
    """Round `x` stochastically to bfloat16, or keep `old` if `ok` is false.

    Uniform noise is added to the low 16 bits, which are then cut off. The addition carries into the
    high bits with a probability proportional to the low bits, so the rounding has no bias.
    """
    clipped = jnp.where(jnp.isinf(x), x, jnp.clip(x, -_BFLOAT16_MAX, _BFLOAT16_MAX))
    bits = lax.bitcast_convert_type(clipped, jnp.uint32)
    bits = jnp.where(jnp.isnan(x), 0x7FC0, (bits + noise) >> 16)
    new = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    return xla.materialized_on_cpu(xla.keep_bfloat16(ok, new, old))


def _to_blocks(x: jax.Array, scale: jax.Array | None, dtype: Any, noise: Any) -> BlockMoment:
    """Encode `x` in 8 bits, rounding each entry stochastically to one of the two nearest codes.

    `scale` must be at least the largest magnitude in each block. If it is None, it is computed from
    `x`. It is then not known whether `x` is a second moment, so every block without a negative
    entry is treated as part of one, and gets the floor in `_FLOORS`.
    """
    blocks, top, floor = Blocks.of(x.shape), jnp.iinfo(dtype).max, _FLOORS[np.dtype(dtype)]
    if scale is None:
        highest, lowest = (blocks.reduce(fn, x) for fn in (jnp.max, jnp.min))
        scale = jnp.maximum(highest, -lowest)
        floor = blocks.spread(jnp.where(lowest < 0, 0, np.float32(floor)), x)
    elif dtype == jnp.int8:
        floor = None
    ratio = jnp.abs(x) / blocks.spread(jnp.maximum(scale, np.finfo(np.float32).tiny), x)
    power = ratio * float(top**4)  # The fourth power of the code, before rounding.
    low = jnp.floor(jnp.sqrt(jnp.sqrt(power)))
    below, above = (jnp.square(jnp.square(code)) for code in (low, low + 1))
    code = jnp.where(uniform(noise) * (above - below) < power - below, low + 1, low)
    code = jnp.minimum(code, top)
    if floor is not None:
        code = jnp.maximum(code, jnp.where(x > 0, floor, 0))
    if dtype == jnp.int8:
        code = jnp.where(x < 0, -code, code)
    return BlockMoment(code.astype(dtype), scale)
