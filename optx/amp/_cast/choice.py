"""Choose the dtype of one op, from the table in `policy` and what is known about its inputs."""

import math
import re
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np

from optx.amp._cast import float8, matmuls
from optx.amp._cast.bodies import all_equations, bodies_of
from optx.amp._cast.policy import ARITHMETIC, BLACK, EXACT, FLOAT32, HALVES, WHITE, Policy
from optx.amp._cast.program import Need, Op, Value, castable
from optx.amp._cast.scopes import marked_reason
from optx.amp._cast.written import has_float32

# The dtype to run an op in, or None to run it as traced, and the reason, as a key of `REASONS`.
Choice = tuple[np.dtype | None, str]
# A float32 matmul or convolution, in the text of a function from `jax.export`.
_LOWERED_MATMUL = re.compile(r"stablehlo\.(dot_general|convolution).*: \(tensor<[^>]*f32>")


def choose(op: Op, policy: Policy) -> Choice:
    """Choose the dtype of an op whose bodies, if any, are not entered.

    The rules are tried in order, and the first that applies decides.
    """
    name = op.name
    if name == "mul" and op.inputs[0] is op.inputs[1] and name not in policy.black:
        name = "square"
    floats = [value for value in op.inputs if value.kind.dtype is not None]
    if name not in policy.black | policy.white and _hides_a_matmul(op):
        return None, "unreached"
    if not floats or any(map(_is_other_float, op.inputs + op.outputs)):
        return None, "other_dtype"
    sets_precision = (
        matmuls.sets_precision(op.eqn) if name in WHITE else op.eqn.params.get("out_dtype")
    )
    if sets_precision:
        return None, "precision"
    if name in policy.black:
        listed = any(name in table for table in (WHITE, BLACK, ARITHMETIC, EXACT))
        return (FLOAT32 if listed else None), "custom_black"
    if name in WHITE:
        return _choose_for_matmul(op, floats, policy)
    if name in policy.white:
        return _choose_for_custom_white(op, floats, policy)
    if name in BLACK:
        return FLOAT32, "black"
    if name in ARITHMETIC or name in EXACT:
        return _choose_for_arithmetic(op, floats, policy)
    return None, "unknown"


def needs_float32_result(op: Op, policy: Policy) -> bool:
    """Whether a matmul of half-precision operands must give its result in float32."""
    needed = op.outputs[0].needs & (Need.AMPLIFIED | Need.RETURNED)
    return bool(needed) or matmuls.widens(op.eqn) or _asks_for_float32(op, policy)


def fits(numbers: Iterable[float], low: np.dtype) -> bool:
    """Whether the dtype `low` can stand for each of the numbers.

    A number does not fit if it overflows, underflows, or is rounded to 1 as 0.9999 would be.
    """
    info = jnp.finfo(low)
    smallest, largest = float(info.tiny), float(info.max)
    return all(
        x in (0, 1) or not math.isfinite(x) or (smallest <= x <= largest and low.type(x) != 1)
        for x in map(abs, numbers)
    )


def _choose_for_matmul(op: Op, floats: list[Value], policy: Policy) -> Choice:
    """The choice for a matmul or a convolution."""
    is_custom_white = op.name in policy.white
    if len(floats) < 2:
        return None, "other_dtype"
    if op.name == "dot_general":
        if matmuls.terms(op.eqn) == 1:
            return None, "outer"
        if op.outputs[0].aval.ndim == matmuls.batch_axes(op.eqn) and not is_custom_white:
            return FLOAT32, "inner"
    if _has_unfit_constant(floats, policy):
        return FLOAT32, "unfit"
    if matmuls.is_short_angle(op) and not is_custom_white:
        return FLOAT32, "angle"
    cancels = Need.CANCELS in op.outputs[0].needs or policy.in_distance
    if cancels and not (is_custom_white or matmuls.widens(op.eqn)):
        return FLOAT32, "distance"
    if is_custom_white:
        reason = "custom_white"
    else:
        reason = "unrounded" if needs_float32_result(op, policy) else "white"
    if policy.min_float8_dim is not None:
        reason = _float8_reason(op, policy, policy.min_float8_dim)
    if reason != "float8" and matmuls.widens(op.eqn):
        return None, "precision"
    if op.written and _asks_for_float32(op, policy) and not is_custom_white:
        reads_float32 = any(castable(atom.aval) is FLOAT32 for atom in op.written.invars)
        if reads_float32 or reason != "float8":
            return None, "asked"
    return policy.low, reason


def _float8_reason(op: Op, policy: Policy, min_dim: int) -> str:
    """ "float8" if this matmul can run in float8, or else the key of the reason why it cannot."""
    if op.name != "dot_general":
        return "float8_other"
    specs = [value.aval.sharding.spec for value in op.inputs + op.outputs]
    if any(spec.reduced or spec.unreduced for spec in specs):
        return "float8_reduced"
    if matmuls.batch_axes(op.eqn):
        return "float8_batched"
    if Need.SOFTMAX in op.outputs[0].needs:
        return "float8_softmax"
    if matmuls.smallest_size(op.eqn) < min_dim:
        return "float8_small"
    if policy.in_rule:
        return "float8_rule"
    return "float8" if float8.is_supported() else "float8_device"


def _choose_for_custom_white(op: Op, floats: list[Value], policy: Policy) -> Choice:
    """The choice for an op other than a matmul that the user has put in `custom_white_list`."""
    if bodies_of(op.eqn):
        raise ValueError(
            f"auto_cast: custom_white_list has {op.name!r}, whose dtypes are fixed when it is "
            "traced. Take it off the list, and cast its inputs with astype."
        )
    if _has_unfit_constant(floats, policy):
        return FLOAT32, "unfit"
    return policy.low, "custom_white"


def _choose_for_arithmetic(op: Op, floats: list[Value], policy: Policy) -> Choice:
    """The choice for an op in `ARITHMETIC` or `EXACT`."""
    arrays = [value.kind for value in floats if value.kind.constant is None]
    if not arrays:
        return _widest(value.kind.dtype for value in floats), "constant"
    widest = _widest(kind.dtype for kind in arrays)
    if any(kind.wide for kind in arrays):
        return FLOAT32, "wide"
    if _has_unfit_constant(floats, policy, widest):
        return FLOAT32, "unfit"
    if _asks_for_float32(op, policy):
        return FLOAT32, "asked"
    if op.name in EXACT:
        return widest, "follows"

    result = op.outputs[0]
    if op.name == "mul" and result.summed:
        return FLOAT32, "product"
    if op.name == "div" and op.inputs[1].kind.constant is None:
        # The derivative squares the divisor, which could leave the range of half precision.
        return FLOAT32, "quotient"
    if Need.AMPLIFIED in result.needs:
        return FLOAT32, "amplified"
    if Need.RETURNED in result.needs:
        return FLOAT32, "returned"
    if op.name == "add" and {kind.origin for kind in arrays} == {"matmul", "vector"}:
        return policy.low, "bias"
    if policy.level == "O1" or widest == policy.low or Need.KEPT in result.needs:
        return widest, "follows"
    if all(kind.dtype != policy.low for kind in arrays):
        # All inputs are float32 and in memory already. To narrow them would lose digits, and would
        # save no memory traffic.
        return widest, "no_half"
    return policy.low, "level"


def _widest(dtypes: Iterable[np.dtype | None]) -> np.dtype | None:
    """The dtype that all share, or float32 if they differ."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else FLOAT32


def _has_unfit_constant(floats: list[Value], policy: Policy, dtype: np.dtype | None = None) -> bool:
    """Whether an input is a constant that half precision cannot hold.

    The dtype that is tested is `dtype` if that is a half-precision dtype, and otherwise
    `policy.low`.
    """
    low = dtype if dtype is not None and dtype in HALVES else policy.low
    return any(not fits(value.kind.constant or (), low) for value in floats)


def _is_other_float(value: Value) -> bool:
    """Whether `value` is float64, complex, an 8-bit float, or a mutable reference to floats."""
    dtype = getattr(value.aval, "dtype", np.bool_)
    return castable(value.aval) is None and jnp.issubdtype(dtype, jnp.inexact)


def _asks_for_float32(op: Op, policy: Policy) -> bool:
    """Whether the function was written for half precision, and yet runs `op` in float32."""
    return policy.written_for_half and has_float32(op.written)


def _hides_a_matmul(op: Op) -> bool:
    """Whether a body of `op` has a float32 matmul that would be narrowed if it stood outside."""
    if op.name == "call_exported":  # The body is StableHLO, not a jaxpr.
        return bool(_LOWERED_MATMUL.search(op.eqn.params["exported"].mlir_module()))
    return any(
        eqn.primitive.name in WHITE
        and any(castable(atom.aval) is FLOAT32 for atom in eqn.invars)
        and not (matmuls.sets_precision(eqn) or marked_reason(eqn.source_info.name_stack))
        for eqn in list(all_equations(op.eqn))[1:]
    )
