"""The scalars that are read off an array. Each is a uint32, and the maximum merges two of them.

The main reading is the peak. For a finite array, the peak is the bits of the largest magnitude, as
a float32. For any other array, the peak's top bit is set, the next two bits give the worst `Kind`
of element, and the other bits give the position of the first element of that kind.
"""

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.jaxprs import bind, words
from optx._base.numerics import widen
from optx._base.trees import is_trainable
from optx._core.record import Fault
from optx.amp._cast.policy import WHITE
from optx.amp._cast.program import Op

_INDEX_BITS = 29
_LAST = 2**_INDEX_BITS - 1
_TOP = float(np.finfo(np.float32).max)
_EXPONENTIALS = words("exp exp2 logistic")
_PRODUCTS = WHITE | words("mul div square integer_pow")
CAN_UNDERFLOW = _PRODUCTS | _EXPONENTIALS | words("convert_element_type reduce_precision")


class Kind(enum.IntEnum):
    """The kinds of element, from the best to the worst."""

    FINITE = 0
    MINUS_INF = 1
    INF = 2
    NAN = 3

    def __str__(self) -> str:
        return ("finite", "-inf", "inf", "NaN")[self]


@jax.jit
def peak(x: jax.Array) -> jax.Array:
    """The peak of `x`, as this module's docstring defines it."""
    if jnp.iscomplexobj(x):
        return jnp.maximum(peak(x.real), peak(x.imag))
    # The array may be a constant, as the zeros in one branch of a `where` are.
    x, shape, index = xla.unfolded(widen(x)), _indexed(x.shape), np.uint32(_LAST)
    for axis, length in enumerate(shape):
        along = [length if i == axis else 1 for i in range(x.ndim)]
        stride = np.uint32(math.prod(shape[axis + 1 :]))
        index = index - stride * lax.broadcasted_iota(np.uint32, along, axis)
    inf, minus_inf, nan = (np.uint32(_code(k)) for k in (Kind.INF, Kind.MINUS_INF, Kind.NAN))
    size = jnp.abs(x)
    code = jnp.where(x > 0, inf, jnp.where(x < 0, minus_inf, nan)) + index
    code = jnp.where(size < np.inf, np.uint32(0), code)
    size = size if x.dtype == np.float32 else jnp.minimum(size, _TOP).astype(np.float32)
    return _highest(lax.bitcast_convert_type(size, np.uint32), code)


class RoughPeak(NamedTuple):
    """A peak without a position, in a form that `as_peaks` still has to convert."""

    rank: jax.Array


def rough_peak(x: jax.Array) -> RoughPeak | jax.Array:
    """A reading of `x` that gives no position, and so compiles much faster than `peak`."""
    fits_float32 = jax.typeof(x).dtype.itemsize <= 4
    return RoughPeak(_highest_rank(x)) if fits_float32 else peak(x)


@jax.jit
def _highest_rank(x: jax.Array) -> jax.Array:
    # With the inverted sign moved to the lowest bit, floats are ordered by their magnitude. The
    # ranks of -inf, inf and the NaNs follow in that order, which is the order of `Kind`.
    bits = lax.bitcast_convert_type(widen(x), np.uint32)
    one = xla.unfolded(jnp.uint32(1))  # `x` may be a constant.
    rank = (bits << one) | (~bits >> 31)
    return _highest(rank, rank)


def _highest(first: jax.Array, second: jax.Array) -> jax.Array:
    """The largest element of two arrays of uint32.

    A reduction of two arrays at once is one kernel, and writes neither of them to memory. A CPU
    would write the operand of a plain `max` to memory, and reduce it in several kernels.
    """
    zeros, merge = (np.uint32(0), np.uint32(0)), lambda a, b: tuple(map(lax.max, a, b))
    return lax.max(*lax.reduce((first, second), zeros, merge, range(first.ndim)))


def as_peaks(ranks: jax.Array) -> jax.Array:
    """The peaks for a vector of the ranks of `RoughPeak`s. One kernel converts them all."""
    minus_inf = np.float32(np.inf).view(np.uint32) << np.uint32(1)
    worst = jnp.minimum(ranks - minus_inf, 2) + np.uint32(4 + Kind.MINUS_INF)
    return jnp.where(ranks < minus_inf, ranks >> 1, worst << _INDEX_BITS)


def of_verdict(fault: jax.Array) -> jax.Array:
    """A reading of a step's `Fault`, which has the form of a peak.

    Its kind is finite for a step that is taken. It is NaN if the step is skipped for the loss, an
    extra argument, a setting or a stage, whose values may hold the inf or NaN that is looked for.
    It is inf for any other skip.
    """
    others = Fault.OVERFLOW, Fault.NAN, Fault.EMPTY, Fault.VETO, Fault.TOO_LARGE
    is_other = functools.reduce(operator.or_, (fault == np.int8(other) for other in others))
    code = jnp.where(is_other, np.uint32(_code(Kind.INF)), np.uint32(_code(Kind.NAN)))
    return jnp.where(fault == 0, np.uint32(0), code).max(initial=0)


def peak_of_scalar(x: Any) -> int:
    """`peak`, on the host."""
    if np.isfinite(x := complex(x)):
        return int(np.float32(min(abs(x), _TOP)).view(np.uint32))
    return _code(Kind.NAN if np.isnan(x) else Kind.MINUS_INF if x.real < 0 else Kind.INF) + _LAST


def _code(kind: Kind) -> int:
    return (4 + kind) << _INDEX_BITS


def _indexed(shape: Sequence[int]) -> Sequence[int]:
    """The leading axes of `shape`, as many as a peak has room to index."""
    return shape if math.prod(shape) <= _LAST else _indexed(shape[:-1])


def kinds(log: Any) -> Any:
    """The `Kind` of each reading of an array. Any reading that is no peak counts as finite."""
    return (log >> _INDEX_BITS).clip(4) - 4


def kind(reading: int) -> Kind:
    return Kind(max((reading >> _INDEX_BITS) - 4, 0))


def first_element(reading: int, shape: Sequence[int]) -> list[int]:
    """The index of the first element of the worst kind, from the peak of an array of `shape`."""
    return list(map(int, np.unravel_index(_LAST - (reading & _LAST), _indexed(shape))))


def largest(reading: int) -> float:
    """The largest magnitude, from a peak."""
    finite = float(np.uint32(reading).view(np.float32))
    return (finite, math.inf, math.inf, math.nan)[kind(reading)]


def underflow(op: Op, inputs: Sequence[Any], result: Any) -> jax.Array:
    """The share of an op's non-zero results that became zero, and how many should be non-zero.

    Both are the bits of a float32. The count is the share's weight when devices pool their shares.
    """
    first, *rest = map(jnp.asarray, inputs)
    exact = jnp.isfinite(first) if op.name in _EXPONENTIALS else first != 0
    if op.name in _PRODUCTS:
        # Run the op again in float32 and scaled up, which also shows what float32 loses.
        rest = [widen(x) if is_trainable(x) else x for x in rest]
        wide = dict.fromkeys(op.eqn.params.keys() & {"preferred_element_type", "out_dtype"})
        gain = 1.0 if op.eqn.params.get("y", 1) < 0 else 2.0**60
        exact = jnp.abs(bind(op.eqn, [widen(first) * gain, *rest], **wide)[0]) > 0
    lost, count = (flags.sum(dtype=np.float32) for flags in (exact & (result == 0), exact))
    return lax.bitcast_convert_type(jnp.stack([lost / jnp.maximum(count, 1), count]), np.uint32)


def pooled(log: jax.Array, shares: np.ndarray, axes: tuple[str, ...]) -> jax.Array:
    """One log for all devices along `axes`. The readings of `underflow` start at `shares`."""
    merged = lax.pmax(log, axes)
    if not shares.size:
        return merged
    share, count = (lax.bitcast_convert_type(log[at], np.float32) for at in (shares, shares + 1))
    lost, count = lax.psum((share * count, count), axes)
    figures = lax.bitcast_convert_type(jnp.stack([lost / jnp.maximum(count, 1), count]), np.uint32)
    return merged.at[np.stack([shares, shares + 1])].set(figures)
