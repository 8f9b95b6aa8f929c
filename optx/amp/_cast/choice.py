"""Choose the dtype of one op, from the table in `policy` and what is known about its inputs."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx.amp._cast.policy import ARITHMETIC, BLACK, EXACT, FLOAT32, HALVES, WHITE, Policy
from optx.amp._cast.program import Op, Value, all_equations, castable

Choice = tuple[np.dtype | None, str]  # A dtype, or None for "as traced", and a key of REASONS.


def choose(op: Op, policy: Policy) -> Choice:
    """The dtype of an op without an inner jaxpr to cast. The first rule that applies wins."""
    name = op.name
    if name == "mul" and op.inputs[0] is op.inputs[1] and name not in policy.black:
        name = "square"
    floats = [value for value in op.inputs if value.kind.dtype is not None]
    if not floats or any(map(_is_other_float, op.inputs + op.outputs)):
        return None, "other_dtype"
    if _sets_precision(op):
        return None, "precision"
    if name in policy.black:
        listed = any(name in table for table in (WHITE, BLACK, ARITHMETIC, EXACT))
        return (FLOAT32 if listed else None), "custom_black"
    if name in policy.white or name in WHITE:
        return _white(op, floats, policy, custom=name in policy.white)
    if name in BLACK:
        return FLOAT32, "black"
    if name in ARITHMETIC or name in EXACT:
        return _other(op, floats, policy)
    return None, "unknown"


def fits(numbers: Iterable[float], low: np.dtype) -> bool:
    """Whether the dtype `low` holds each number without overflow, underflow or rounding it to 1."""
    info = jnp.finfo(low)
    smallest, largest = float(info.tiny), float(info.max)
    return all(
        x in (0, 1) or not math.isfinite(x) or (smallest <= x <= largest and low.type(x) != 1)
        for x in map(abs, numbers)
    )


def contracted_size(dimension_numbers: Any, lhs_shape: tuple[int, ...]) -> int:
    """How many products a `dot_general` adds up for each entry of its result."""
    (axes, _), _ = dimension_numbers
    return math.prod(lhs_shape[axis] for axis in axes)


def _white(op: Op, floats: list[Value], policy: Policy, *, custom: bool) -> Choice:
    """The choice for an op on the white list, whether built in or custom."""
    if op.name in WHITE and len(floats) < 2:
        return None, "other_dtype"
    if op.name == "dot_general":
        _, (batch, _) = numbers = op.eqn.params["dimension_numbers"]
        if contracted_size(numbers, op.inputs[0].aval.shape) == 1:
            return None, "outer"
        if op.outputs[0].aval.ndim == len(batch) and not custom:
            return FLOAT32, "inner"
    if len(list(all_equations(op.eqn))) > 1:
        raise ValueError(
            f"auto_cast: custom_white_list has {op.name!r}, whose dtypes are fixed when it is "
            "traced. Take it off the list, and cast its inputs with astype."
        )
    if _has_unfit_constant(floats, policy):
        return FLOAT32, "unfit"
    return policy.low, "custom_white" if custom else "white"


def _other(op: Op, floats: list[Value], policy: Policy) -> Choice:
    """The choice for an op in `ARITHMETIC` or `EXACT`."""
    arrays = [value.kind for value in floats if value.kind.constant is None]
    if not arrays:
        return _widest(value.kind.dtype for value in floats), "constant"
    widest = _widest(kind.dtype for kind in arrays)
    if any(kind.wide for kind in arrays):
        return FLOAT32, "wide"
    if _has_unfit_constant(floats, policy, widest):
        return FLOAT32, "unfit"
    if op.name in EXACT:
        return widest, "follows"

    result = op.outputs[0]
    if op.name == "mul" and result.summed:
        return FLOAT32, "product"
    if op.name == "div" and op.inputs[1].kind.constant is None:
        # The derivative squares the divisor, which could leave the range of half precision.
        return FLOAT32, "quotient"
    # On the way to exp, sin or cos, do not narrow a float32 input: it may be a mask of -1e9. Widen
    # a subtraction too, because exp would magnify the rounding of softmax's `x - max(x)`.
    if result.amplified and (widest == FLOAT32 or op.name == "sub"):
        return FLOAT32, "amplified"
    if op.name == "add" and {kind.origin for kind in arrays} == {"matmul", "vector"}:
        return policy.low, "bias"
    if policy.level == "O1" or widest == policy.low:
        return widest, "follows"
    if result.aval.ndim < 2 and all(kind.dtype != policy.low for kind in arrays):
        # Narrowing a scalar or a vector saves little memory, and would harm running statistics.
        return widest, "small"
    return policy.low, "level"


def _widest(dtypes: Iterable[np.dtype | None]) -> np.dtype | None:
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else FLOAT32


def _has_unfit_constant(floats: list[Value], policy: Policy, held: np.dtype | None = None) -> bool:
    """Whether a constant does not fit `held` if that is half precision, or else `policy.low`."""
    low = held if held is not None and held in HALVES else policy.low
    return any(not fits(value.kind.constant or (), low) for value in floats)


def _is_other_float(value: Value) -> bool:
    """Whether `value` is float64, complex, an 8-bit float, or a mutable reference to floats."""
    dtype = getattr(value.aval, "dtype", np.bool_)
    return castable(value.aval) is None and jnp.issubdtype(dtype, jnp.inexact)


def _sets_precision(op: Op) -> bool:
    """Whether the author asked for a precision, an algorithm or a wider accumulator."""
    if op.name not in WHITE:
        return op.eqn.params.get("out_dtype") is not None
    precision = op.eqn.params["precision"]
    default = (None, jax.lax.Precision.DEFAULT, jax.lax.DotAlgorithmPreset.DEFAULT)
    if any(p not in default for p in (precision if type(precision) is tuple else [precision])):
        return True
    operands = [value.aval.dtype for value in op.inputs[:2]]
    return op.outputs[0].aval.dtype == FLOAT32 and all(dtype in HALVES for dtype in operands)
