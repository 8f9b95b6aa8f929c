"""Run one op that has no body: cast its inputs, and bind its primitive again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from optx._base.jaxprs import bind
from optx.amp._cast import float8, picks
from optx.amp._cast.bodies import high_level
from optx.amp._cast.policy import ARITHMETIC, BFLOAT16, FLOAT32, HALVES, REPEATING, WHITE
from optx.amp._cast.program import Op, Value, castable


@dataclass
class Arrays:
    """The arrays of a running program, and the copies of them that several ops share."""

    held: dict[Value, Any]
    narrowed: dict[Value, Any] = field(default_factory=dict)
    widened: dict[Value, Any] = field(default_factory=dict)  # It lasts for one stretch of ops.
    quantized: dict[Value, float8.Quantized] = field(default_factory=dict)
    views: dict[Value, Op] = field(default_factory=dict)  # The transposes and reshapes, by result.
    readers: dict[Value, list[Op]] = field(default_factory=dict)  # The float8 matmuls, by operand.


def cast(x: Any, dtype: np.dtype | None) -> Any:
    """`x` in `dtype`, or as it is for None."""
    if dtype is None or jax.typeof(x).dtype == dtype:
        return x
    if not isinstance(x, jax.Array) and np.ndim(x) == 0:
        return np.asarray(x).astype(dtype)  # A literal stays a literal.
    return lax.convert_element_type(x, dtype)


def run_op(op: Op, arrays: Arrays) -> Sequence[Any]:
    """The results of `op`, in their planned dtypes."""
    if op.dtype is None:
        return _run_as_traced(op, [arrays.held[value] for value in op.inputs])
    if op.name in WHITE:
        outputs = [_run_matmul(op, op.dtype, arrays)]
    else:
        outputs = _run_cast(op, op.dtype, arrays)
    return [cast(y, value.kind.dtype) for y, value in zip(outputs, op.outputs, strict=True)]


def _run_as_traced(op: Op, inputs: list[Any]) -> Sequence[Any]:
    if op.name == "convert_element_type" and (dtype := op.outputs[0].kind.dtype) is not None:
        return bind(op.eqn, inputs, new_dtype=dtype)
    return bind(op.eqn, list(map(cast, inputs, (castable(atom.aval) for atom in op.eqn.invars))))


def _run_cast(op: Op, dtype: np.dtype, arrays: Arrays) -> Sequence[Any]:
    result = op.outputs[0].aval
    # The backward pass of an op that repeats values is a sum, so such an op works in float32.
    repeats = op.name in REPEATING and op.inputs[0].kind.constant is None
    if op.name == "broadcast_in_dim":
        repeats = repeats and result.shape != () and result.size != op.inputs[0].aval.size

    def prepare(value: Value) -> Any:
        x = arrays.held[value]
        if value.kind.dtype is None:
            return x
        broadcasts = op.name in ARITHMETIC and value.aval.shape != result.shape
        if broadcasts and dtype in HALVES and value.kind.constant is None:
            # Broadcast before narrowing, so that a bias's gradient is summed in float32.
            axes = tuple(range(value.aval.ndim))
            return cast(lax.broadcast_in_dim(cast(x, FLOAT32), result.shape, axes), dtype)
        if repeats or dtype == FLOAT32:
            # Neighbouring readers share one float32 copy. Their cotangents are then added before
            # they are rounded, which is more exact, and lets a GPU do it all in one kernel.
            if value not in arrays.widened:
                arrays.widened[value] = cast(x, FLOAT32)
            return arrays.widened[value]
        return cast(x, dtype)

    inputs = list(map(prepare, op.inputs))
    if op.name == "all_gather" and dtype in HALVES:
        # This repeats values too, but only the sum in its backward pass needs to send float32.
        gather = lambda x: bind(op.eqn, [x])[0]
        return [_with_slope(gather, lambda x: cast(gather(cast(x, FLOAT32)), dtype))(*inputs)]
    if op.name == "gather" and (axis := picks.picked_axis(op)) is not None:
        pick = lambda *xs: bind(op.eqn, xs)[0]
        return [_with_slope(pick, functools.partial(picks.masked_sum, op, axis))(*inputs)]
    if op.name == "name" and (primitive := high_level(op.eqn)):
        # This form of the primitive holds the traced dtype, so it cannot be bound to another.
        return [checkpoint_name(inputs[0], primitive.name)]
    return bind(op.eqn, inputs)


def _run_matmul(op: Op, dtype: np.dtype, arrays: Arrays) -> Any:
    values, result = op.inputs[:2], op.outputs[0].kind.dtype or dtype
    if op.reason == "float8":
        if op.outputs[0] not in arrays.held:
            _run_float8(op, arrays)
        return arrays.held[op.outputs[0]]

    operands = [_operand(value, dtype, arrays) for value in values]
    operands += [arrays.held[value] for value in op.inputs[2:]]
    product = lambda into, *xs: bind(op.eqn, xs, preferred_element_type=into)[0]
    if result == dtype:
        return product(dtype, *operands)
    # JAX would multiply the float32 cotangent of a float32 result as it is, which is slow.
    rounded = lambda *xs: cast(product(dtype, *xs), result)
    return _with_slope(lambda *xs: product(result, *xs), rounded)(*operands)


def _run_float8(op: Op, arrays: Arrays) -> None:
    """Run `op`, and with it each later float8 matmul of the same activation that is ready."""

    def is_ready(value: Value) -> bool:
        view = arrays.views.get(value)
        if value not in arrays.held and view and view.inputs[0] in arrays.held:
            (arrays.held[value],) = run_op(view, arrays)
        return value in arrays.held

    def weight(op: Op) -> int:
        """The right operand is taken for the weight, unless only the left one is an argument."""
        return int([value.kind.origin == "argument" for value in op.inputs] != [True, False])

    readers = arrays.readers[op.inputs[1 - weight(op)]]
    ops = [
        own
        for own in readers
        if own.outputs[0] not in arrays.held and all(map(is_ready, own.inputs))
    ]
    values = list(dict.fromkeys(value for own in ops for value in own.inputs))
    specs = [
        float8.Matmul(
            tuple(map(values.index, own.inputs)),
            own.eqn.params["dimension_numbers"][0],
            weight(own),
            own.eqn.params["out_sharding"],
            own.outputs[0].kind.dtype or BFLOAT16,
            own.traceback,
        )
        for own in ops
    ]
    # A weight goes straight to float8, with no copy in half precision.
    operands = [arrays.held[v] if v.kind.origin else _operand(v, BFLOAT16, arrays) for v in values]
    results = float8.matmuls(specs, operands, [_quantized(value, arrays) for value in values])
    arrays.held.update((own.outputs[0], y) for own, y in zip(ops, results, strict=True))


def _operand(value: Value, dtype: np.dtype, arrays: Arrays) -> Any:
    """A matmul's operand in `dtype`.

    Matmuls that read one activation, as in attention, share a half-precision copy of it. A weight
    is cast for each use, so that the gradients of its uses are summed in float32.
    """
    if dtype not in HALVES or (value.kind.origin and value not in arrays.narrowed):
        return cast(arrays.held[value], dtype)
    if value not in arrays.narrowed:
        arrays.narrowed[value] = cast(arrays.held[value], dtype)
    return arrays.narrowed[value]


def _quantized(value: Value, arrays: Arrays) -> float8.Quantized:
    """`value` in float8, quantized once for all the matmuls that read it or its transpose."""
    if value not in arrays.quantized:
        view = arrays.views.get(value)
        if view and view.inputs[0] in arrays.held and value not in arrays.narrowed:
            values, scale = _quantized(view.inputs[0], arrays)
            arrays.quantized[value] = float8.Quantized(bind(view.eqn, [values])[0], scale)
        else:
            x = arrays.narrowed.get(value, arrays.held[value])
            arrays.quantized[value] = float8.quantize(x, value.kind.origin == "argument")
    return arrays.quantized[value]


def _with_slope(fn: Callable[..., Any], linear: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with the derivative of `linear`, which is linear in each of its float arguments."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        slopes = [
            linear(*primals[:i], tangent, *primals[i + 1 :])
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and castable(jax.typeof(tangent)) is not None
        ]
        return function(*primals), sum(slopes[1:], slopes[0])

    function = jax.custom_jvp(fn)
    function.defjvp(jvp, symbolic_zeros=True)
    return function
