"""Choose a dtype for every op of a program, without running any.

First `needs` finds the values that must not be rounded. Then a pass in program order asks `choose`
for the dtype of each op, and works out the `Kind` of the op's results.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer

from optx._base.jaxprs import AnyJaxpr, opened, words
from optx.amp._cast import distances
from optx.amp._cast.bodies import CUSTOM_RULES, ENTERED, LOOPS, bodies_of, carried
from optx.amp._cast.choice import choose, fits, needs_float32_result
from optx.amp._cast.needs import mark_needs, needs_of_body_outputs
from optx.amp._cast.policy import EXACT, FLOAT16, FLOAT32, HALVES, KERNELS, WHITE, Policy
from optx.amp._cast.program import (
    Kind,
    Need,
    Op,
    Program,
    Squares,
    Value,
    castable,
    flatten,
    is_jax_function,
    is_vector,
)
from optx.amp._cast.scopes import marked_reason
from optx.amp._cast.written import has_kernel, pair_with_written, use_written_equation

# The plan evaluates these ops on constants, to check that their results fit in half precision. They
# are enough to know the values of `1 / jnp.sqrt(64)` and `(1 - mask) * -1e9`.
_FOLDS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
}
_MAX_CONSTANTS = 8  # A value that can hold more different numbers than this counts as unknown.

# A result that is float32 for one of these reasons is not marked wide, so later ops may narrow it.
_MAY_NARROW_LATER = words("follows no_half constant")

# JAX caches a loop's compiled code by the identity of its body. Planned bodies are cached too, or
# each call outside jit would compile the loop again.
_planned_bodies: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()


def plan(
    jaxpr: AnyJaxpr,
    kinds: Sequence[Kind],
    policy: Policy,
    needs: Sequence[Need] = (),
    written: AnyJaxpr | None = None,
    squares: Sequence[Squares] = (),
    *,
    is_outermost: bool = False,
) -> Program:
    """Flatten `jaxpr`, and choose a dtype for each of its ops.

    Args:
        jaxpr: The trace to plan.
        kinds: The kind of each input.
        policy: The settings of the `auto_cast`.
        needs: The needs of the first outputs. Any further outputs have none.
        written: The same function traced on its arguments' real dtypes, if that matters; see the
            module `written`.
        squares: How each input is made of squares; see `distances`.
        is_outermost: Whether this is the whole function and not a body. If so, a half-precision
            input may be planned as float32, and the caller must then cast it.
    """
    program = flatten(jaxpr)
    if written is not None:
        pair_with_written(program, written)
    for value, kind in zip(program.inputs, kinds, strict=True):
        value.kind = kind
    weights = {value for op in program.ops if op.name in WHITE for value in op.inputs}
    for value, array in program.constants.items():
        value.kind = _constant_kind(value, array, policy, is_weight=value in weights)
    mark_needs(program, needs, squares)
    for value in program.inputs:
        if is_outermost and _must_widen(value, value.kind.dtype, policy):
            value.kind = argument_kind(value.aval, FLOAT32)
    for op in program.ops:
        for value, kind in zip(op.outputs, _plan_op(op, policy), strict=True):
            value.kind = kind
    return program


def argument_kind(aval: Any, dtype: np.dtype | None) -> Kind:
    """The kind of an input array, whose values are unknown while planning."""
    if dtype is None:
        return Kind(None)
    # A float32 scalar is marked wide: it may be an epsilon or a loss scale that float16 cannot
    # hold.
    wide = aval.ndim == 0 and dtype == FLOAT32
    return Kind(dtype, wide, origin="vector" if is_vector(aval) else "argument")


def _must_widen(value: Value, dtype: np.dtype | None, policy: Policy) -> bool:
    """Whether an argument or a carry that the function has in `dtype` must be held in float32.

    There are two such cases. The value is a point of a distance: its cotangents nearly cancel, so
    they must be added before they are rounded. Or the value is float16 under a bfloat16 policy:
    there is no loss scale then, so its cotangent would underflow.
    """
    is_point = dtype is not None and Need.POINT in value.needs
    return is_point or (dtype is not None and dtype == FLOAT16 and policy.low != FLOAT16)


def as_traced(value: Value) -> Kind:
    """The kind of a value that keeps its traced dtype. If that is float32, it is marked wide."""
    dtype = castable(value.aval)
    return Kind(dtype, wide=dtype == FLOAT32)


def _constant_kind(value: Value, array: Any, policy: Policy, *, is_weight: bool) -> Kind:
    """The kind of a literal or a closed-over array, whose values can often be read now."""
    kind = argument_kind(value.aval, value.kind.dtype)
    if isinstance(array, Tracer) or not getattr(array, "is_fully_addressable", True):
        return kind
    if not isinstance(value.aval, ShapedArray):
        return kind
    if value.aval.ndim == 0 and (kind.dtype is not None or _is_real(value)):
        return Kind(kind.dtype, constant=(float(np.asarray(array)),))
    # Reading an array may copy it from a device, so do it only where it could change a choice.
    at_risk = policy.level == "O2" or kind.origin == "vector"
    if kind.dtype == FLOAT32 and at_risk and not is_weight:
        sizes = np.abs(np.asarray(array))
        peak = float(sizes.max(initial=0, where=np.isfinite(sizes)))
        # `fits` rejects a number that rounds to 1, but that is harmless in an array's maximum.
        return kind._replace(wide=not 0.5 < peak < 2 and not fits([peak], policy.low))
    return kind


def _is_real(value: Value) -> bool:
    return any(jnp.issubdtype(value.aval.dtype, t) for t in (np.integer, np.floating))


def _plan_op(op: Op, policy: Policy) -> list[Kind]:
    """Record the choice for `op`, and return the kinds of its results."""
    if marked_reason(op.eqn.source_info.name_stack):
        return [as_traced(value) for value in op.outputs]
    if op.name == "convert_element_type":
        op.reason = "unknown"
        return [_cast_result_kind(op.inputs[0], op.outputs[0], policy)]
    if _stays_as_written(op, policy):
        use_written_equation(op)
        op.reason = "unreached" if choose(op, policy)[1] == "unreached" else "written"
    elif op.name in ENTERED and op.name not in policy.black:
        op.reason = "body"
        return _plan_bodies(op, policy)
    else:
        op.dtype, op.reason = choose(op, policy)
        if op.dtype is None and op.reason == "asked":
            use_written_equation(op)
        if op.name in WHITE and op.dtype in HALVES and needs_float32_result(op, policy):
            return [Kind(FLOAT32, wide=True)]
    return [_result_kind(op, value) for value in op.outputs]


def _stays_as_written(op: Op, policy: Policy) -> bool:
    """Whether `op` must keep the dtypes that it would have without `auto_cast`.

    That holds for one of `KERNELS`, and for a function with a custom derivative rule that contains
    a kernel or was written for half precision.
    """
    if op.written is None or op.name not in CUSTOM_RULES:
        return op.written is not None and op.name in KERNELS
    is_plain = op.name == "custom_jvp_call" and is_jax_function(opened(bodies_of(op.eqn)[0]))
    is_half = not any(castable(atom.aval) is FLOAT32 for atom in op.written.invars)
    return has_kernel(op.eqn) or (policy.written_for_half and is_half and not is_plain)


def _result_kind(op: Op, value: Value) -> Kind:
    """The kind of the result `value` of an op whose dtype has been chosen."""
    if op.dtype is None or value.kind.dtype is None:
        return as_traced(value)
    if (constant := _fold(op)) is not None:
        return Kind(op.dtype, constant=constant)
    inputs = [v.kind for v in op.inputs if v.kind.dtype is not None]
    origins = {kind.origin for kind in inputs}
    if op.name in WHITE and op.dtype != FLOAT32:
        origin = "matmul"
    elif (op.name in EXACT and len(inputs) == 1) or (op.name == "add" and origins == {"matmul"}):
        origin = inputs[0].origin
    else:
        origin = None
    must_stay = op.reason not in _MAY_NARROW_LATER or (
        op.reason == "constant" and op.name not in EXACT
    )
    return Kind(op.dtype, wide=op.dtype == FLOAT32 and must_stay, origin=origin)


def _fold(op: Op) -> tuple[float, ...] | None:
    """Every number that the result of `op` can hold, or None if they are not known."""
    inputs = [v.kind.constant for v in op.inputs if v.kind.dtype is not None]
    known = [numbers for numbers in inputs if numbers is not None]
    if len(known) < len(inputs) or op.reason == "custom_black":
        return None
    if op.name in EXACT or op.name in ("select_n", "max", "min", "clamp"):
        return tuple(dict.fromkeys(itertools.chain(*known)))
    if op.name not in _FOLDS:
        return None
    with np.errstate(all="ignore"):
        results = dict.fromkeys(float(_FOLDS[op.name](*xs)) for xs in itertools.product(*known))
    return tuple(results) if len(results) <= _MAX_CONSTANTS else None


def _cast_result_kind(source: Value, result: Value, policy: Policy) -> Kind:
    """The kind of the result of a cast that the function itself makes. Its dtype is respected.

    An integer that is cast to float32 is marked wide, because half precision may have too few
    digits for it.
    """
    dtype = result.kind.dtype
    if dtype is None:
        return Kind(None)
    if source.aval.dtype == result.aval.dtype:  # Only the weak type or the sharding changes.
        return source.kind
    if policy.traced_in_half and dtype in HALVES and source.kind.dtype is not None:
        # This cast exists only because the function was traced in half precision, so it is dropped.
        return source.kind
    if source.aval.dtype == np.bool_:
        return Kind(dtype, constant=(0.0, 1.0))
    if source.kind.constant is not None:
        return Kind(dtype, constant=source.kind.constant)
    return as_traced(result)


def _plan_bodies(op: Op, policy: Policy) -> list[Kind]:
    """Plan the bodies of `op` into `op.bodies`, and return the kinds of its results."""
    bodies, results = bodies_of(op.eqn), needs_of_body_outputs(op)
    written_bodies = bodies_of(op.written) if op.written else [None] * len(bodies)
    policy = policy._replace(in_rule=policy.in_rule or op.name in CUSTOM_RULES)
    kinds = [value.kind for value in op.inputs]

    def plan_body(i: int, kinds: Sequence[Kind], needs: Sequence[Need] = results) -> list[Value]:
        """Plan body number `i`, append it to `op.bodies`, and return its outputs."""
        cache = _planned_bodies.setdefault(bodies[i], {})
        squares = distances.body_input_marks(op, bodies[i])
        key = (
            policy,
            tuple(kinds),
            needs,
            squares,
            written_bodies[i] and weakref.ref(written_bodies[i]),
        )
        if key not in cache:
            cache[key] = plan(bodies[i], kinds, policy, needs, written_bodies[i], squares)
        op.bodies.append(cache[key])
        return cache[key].outputs

    if op.name == "cond":
        branches = [plan_body(i, kinds[1:]) for i in range(len(bodies))]
        return [_merged_kind(values) for values in zip(*branches, strict=True)]
    if op.name not in LOOPS:
        return [value.kind for value in plan_body(0, kinds)]

    positions = carried(op.eqn)
    carries = [_carry_kind(op, i, policy) for i in range(len(positions))]
    if op.name == "while":
        n_condition_consts = op.eqn.params["cond_nconsts"]
        plan_body(0, kinds[:n_condition_consts] + carries, ())
        plan_body(1, kinds[n_condition_consts : positions.start] + carries)
        return carries
    # The inputs that every step of a scan reads keep their traced dtype. The exception is a
    # function that was written for half precision: it would store no float32 copy of them, so its
    # body narrows them at once.
    shared = kinds[: positions.start]
    if not policy.written_for_half:
        shared = [
            kind._replace(dtype=_traced_dtype(v, policy))
            for kind, v in zip(shared, op.inputs, strict=False)
        ]
    # One slice of a stacked argument may be a vector, such as the bias of one layer.
    slices = [
        kind._replace(origin=argument_kind(aval, kind.dtype).origin)
        if kind.origin == "argument"
        else kind
        for kind, aval in list(zip(kinds, bodies[0].in_avals, strict=True))[positions.stop :]
    ]
    return carries + [
        value.kind for value in plan_body(0, shared + carries + slices)[len(carries) :]
    ]


def _carry_kind(op: Op, output: int, policy: Policy) -> Kind:
    """The kind of a loop's carry, which keeps the dtype that the function gives it."""
    dtype = _traced_dtype(op.outputs[output], policy)
    # A scalar, such as a total of losses, stays in float32, since it takes almost no memory.
    if (
        op.written
        and policy.written_for_half
        and dtype is not None
        and op.outputs[output].aval.ndim
    ):
        dtype = castable(op.written.outvars[output].aval)
        dtype = FLOAT32 if _must_widen(op.outputs[output], dtype, policy) else dtype
    return Kind(dtype, wide=dtype is FLOAT32)


def _traced_dtype(value: Value, policy: Policy) -> np.dtype | None:
    """The traced dtype of `value`, or float32 in its place if `policy.traced_in_half`."""
    dtype = castable(value.aval)
    return FLOAT32 if policy.traced_in_half and dtype is not None else dtype


def _merged_kind(values: Sequence[Value]) -> Kind:
    """The kind of one result of a conditional, from its kind in each branch."""
    dtypes = {value.kind.dtype for value in values}
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
    wide = any(value.kind.wide or value.kind.constant is not None for value in values)
    return Kind(dtype, wide=wide and dtype == FLOAT32)
