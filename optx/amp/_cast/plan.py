"""Choose a dtype for every op of a program, without running any.

A first pass, from the last op to the first, notes which values feed a sum or an op like exp. A
second pass, in program order, asks `choose` for each op's dtype and works out the `Kind` of its
results.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer

from optx.amp._cast.choice import choose, fits
from optx.amp._cast.policy import AMPLIFYING, ARITHMETIC, EXACT, FLOAT32, WHITE, Policy, names
from optx.amp._cast.program import (
    AnyJaxpr,
    Kind,
    Op,
    Program,
    Value,
    all_equations,
    castable,
    flatten,
)
from optx.amp._cast.scopes import marked_reason

# The primitives whose inner jaxprs, or bodies, are cast too, and the parameters that hold those.
BODIES = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}

# The ops to evaluate on constants: enough to know `1 / jnp.sqrt(64)` and `(1 - mask) * -1e9`.
_FOLDS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
}
_MOST_CONSTANTS = 8

# A result that is float32 for one of these reasons is not marked wide, so later ops may narrow it.
_NOT_BINDING = names("follows small constant")

# JAX caches a loop's compiled code by the identity of its body, so eager calls must reuse ours.
_planned_bodies: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()


def plan(
    jaxpr: AnyJaxpr,
    kinds: Sequence[Kind],
    policy: Policy,
    amplified: Sequence[bool] = (),
) -> Program:
    """Plan `jaxpr` for inputs of these kinds. `amplified` flags the outputs that will feed exp."""
    program = flatten(jaxpr)
    for value, kind in zip(program.inputs, kinds, strict=True):
        value.kind = kind
    weights = {value for op in program.ops if op.name in WHITE for value in op.inputs}
    for value, array in program.constants.items():
        value.kind = _closed_over(value, array, policy, is_weight=value in weights)
    for value in itertools.compress(program.outputs, amplified):
        value.amplified = True
    _look_ahead(program.ops)
    for op in program.ops:
        for value, kind in zip(op.outputs, _plan_op(op, policy), strict=True):
            value.kind = kind
    return program


def argument(aval: Any, dtype: np.dtype | None) -> Kind:
    """The kind of an input array, whose values are unknown while planning."""
    if dtype is None:
        return Kind(None)
    # A float32 scalar is marked wide: it may be an epsilon or a loss scale that float16 cannot
    # hold.
    wide = aval.ndim == 0 and dtype == FLOAT32
    return Kind(dtype, wide, origin="vector" if sum(n != 1 for n in aval.shape) < 2 else "argument")


def as_traced(value: Value) -> Kind:
    """The kind of a value that keeps its traced dtype. If that is float32, it is marked wide."""
    dtype = castable(value.aval)
    return Kind(dtype, wide=dtype == FLOAT32)


def _closed_over(value: Value, array: Any, policy: Policy, *, is_weight: bool) -> Kind:
    """The kind of a literal or a closed-over array, whose values can often be read now."""
    kind = argument(value.aval, value.kind.dtype)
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


def _look_ahead(ops: list[Op]) -> None:
    """Set `amplified` and `summed` on each value, from the ops that read it."""
    for op in reversed(ops):
        if op.name in EXACT or op.name in ARITHMETIC or op.name == "convert_element_type":
            amplified = any(value.amplified for value in op.outputs)
        else:
            amplified = any(eqn.primitive.name in AMPLIFYING for eqn in all_equations(op.eqn))
        for value in op.inputs:
            value.amplified |= amplified
            value.summed |= op.name == "reduce_sum"


def _plan_op(op: Op, policy: Policy) -> list[Kind]:
    """Record the choice for `op`, and return the kinds of its results."""
    if marked_reason(op.eqn):
        return [as_traced(value) for value in op.outputs]
    if op.name in BODIES and op.name not in policy.black:
        op.reason = "body"
        return _plan_bodies(op, policy)
    if op.name == "convert_element_type":
        op.reason = "unknown"
        return [_converted(op.inputs[0], op.outputs[0])]
    op.dtype, op.reason = choose(op, policy)
    return [_result(op, value) for value in op.outputs]


def _result(op: Op, value: Value) -> Kind:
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
    binding = op.reason not in _NOT_BINDING or (op.reason == "constant" and op.name not in EXACT)
    return Kind(op.dtype, wide=op.dtype == FLOAT32 and binding, origin=origin)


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
    return tuple(results) if len(results) <= _MOST_CONSTANTS else None


def _converted(source: Value, result: Value) -> Kind:
    """The kind of the result of a cast that the function itself makes, whose dtype is respected.

    An integer cast to float32 is marked wide, because half precision may lack the digits for it.
    """
    dtype = result.kind.dtype
    if dtype is None:
        return Kind(None)
    if source.aval.dtype == result.aval.dtype:  # Only the weak type or the sharding changes.
        return source.kind
    if source.aval.dtype == np.bool_:
        return Kind(dtype, constant=(0.0, 1.0))
    if source.kind.constant is not None:
        return Kind(dtype, constant=source.kind.constant)
    return as_traced(result)


def _plan_bodies(op: Op, policy: Policy) -> list[Kind]:
    """Plan the bodies of `op` into `op.bodies`, and return the kinds of its results."""
    params = op.eqn.params
    kinds = [value.kind for value in op.inputs]
    amplified = tuple(value.amplified for value in op.outputs)
    traced = [as_traced(value) for value in op.outputs]

    def body(jaxpr: Any, kinds: Sequence[Kind], amplified: tuple[bool, ...] = amplified) -> Program:
        cache = _planned_bodies.setdefault(jaxpr, {})
        if (key := (policy, tuple(kinds), amplified)) not in cache:
            cache[key] = plan(jaxpr, kinds, policy, amplified)
        op.bodies.append(cache[key])
        return cache[key]

    if op.name == "cond":
        branches = [body(jaxpr, kinds[1:]).outputs for jaxpr in params["branches"]]
        return [_merged(values) for values in zip(*branches, strict=True)]
    if op.name == "while":
        tests, steps = params["cond_nconsts"], params["body_nconsts"]
        body(params["cond_jaxpr"], kinds[:tests] + traced, ())
        body(params["body_jaxpr"], kinds[tests : tests + steps] + traced)
        return traced
    if op.name == "scan":
        # Only the stacked inputs and outputs have one more axis outside the body than inside.
        jaxpr = params["jaxpr"]
        stacked = _count_stacked(op.inputs, jaxpr.in_avals)
        carries = len(op.outputs) - _count_stacked(op.outputs, jaxpr.out_avals)
        fixed = len(kinds) - stacked - carries
        # The inputs that every step reads keep their traced dtype, because the gradient of each is
        # a sum over the steps.
        shared = [v.kind._replace(dtype=castable(v.aval)) for v in op.inputs[:fixed]]
        slices = [
            kind._replace(origin=argument(aval, kind.dtype).origin)
            if kind.origin == "argument"
            else kind
            for kind, aval in list(zip(kinds, jaxpr.in_avals, strict=True))[fixed + carries :]
        ]
        outputs = body(jaxpr, shared + traced[:carries] + slices).outputs
        return traced[:carries] + [value.kind for value in outputs[carries:]]
    return [value.kind for value in body(params[BODIES[op.name][0]], kinds).outputs]


def _count_stacked(outside: list[Value], inside: Sequence[Any]) -> int:
    ranks = zip(outside, inside, strict=True)
    return sum(getattr(v.aval, "ndim", 0) != getattr(aval, "ndim", 0) for v, aval in ranks)


def _merged(values: Sequence[Value]) -> Kind:
    """The kind of one result of a conditional, from its kind in each branch."""
    dtypes = {value.kind.dtype for value in values}
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
    wide = any(value.kind.wide or value.kind.constant is not None for value in values)
    return Kind(dtype, wide=wide and dtype == FLOAT32)
