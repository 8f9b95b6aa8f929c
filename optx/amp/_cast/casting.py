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
    """The arrays of a running program, and the copies of them that several ops share.

    Attributes:
        computed: The array of each value that is known so far.
        narrowed: Half-precision copies, which matmuls share.
        widened: float32 copies. They are dropped after each stretch of ops; see `recompute`.
        quantized: float8 copies.
        views: For the result of each transpose and reshape, the op that computes it.
        float8_readers: For each value, the float8 matmuls that read it.
    """

    computed: dict[Value, Any]
    narrowed: dict[Value, Any] = field(default_factory=dict)
    widened: dict[Value, Any] = field(default_factory=dict)
    quantized: dict[Value, float8.Quantized] = field(default_factory=dict)
    views: dict[Value, Op] = field(default_factory=dict)
    float8_readers: dict[Value, list[Op]] = field(default_factory=dict)


def cast(x: Any, dtype: np.dtype | None) -> Any:
    """`x` in `dtype`. If `dtype` is None, `x` is returned unchanged."""
    if dtype is None or jax.typeof(x).dtype == dtype:
        return x
    if not isinstance(x, jax.Array) and np.ndim(x) == 0:
        # A scalar is cast on the host, so that it is still a literal in the jaxpr.
        return np.asarray(x).astype(dtype)
    return lax.convert_element_type(x, dtype)


def run_op(op: Op, arrays: Arrays) -> Sequence[Any]:
    """The results of `op`, in their planned dtypes."""
    if op.dtype is None:
        return _run_as_traced(op, [arrays.computed[value] for value in op.inputs])
    if op.name in WHITE:
        outputs = [_run_matmul(op, op.dtype, arrays)]
    else:
        outputs = _run_cast(op, op.dtype, arrays)
    return [cast(y, value.kind.dtype) for y, value in zip(outputs, op.outputs, strict=True)]


def _run_as_traced(op: Op, inputs: list[Any]) -> Sequence[Any]:
    """Run an op for which the plan chose no dtype, on inputs in the dtypes of the trace."""
    if op.name == "convert_element_type" and (dtype := op.outputs[0].kind.dtype) is not None:
        return bind(op.eqn, inputs, new_dtype=dtype)
    return bind(op.eqn, list(map(cast, inputs, (castable(atom.aval) for atom in op.eqn.invars))))


def _run_cast(op: Op, dtype: np.dtype, arrays: Arrays) -> Sequence[Any]:
    """Run an op other than a matmul in `dtype`."""
    result = op.outputs[0].aval
    # The backward pass of an op that repeats values is a sum, so such an op works in float32.
    repeats = op.name in REPEATING and op.inputs[0].kind.constant is None
    if op.name == "broadcast_in_dim":
        repeats = repeats and result.shape != () and result.size != op.inputs[0].aval.size

    def prepare(value: Value) -> Any:
        x = arrays.computed[value]
        if value.kind.dtype is None:
            return x
        broadcasts = op.name in ARITHMETIC and value.aval.shape != result.shape
        if broadcasts and dtype in HALVES and value.kind.constant is None:
            # Broadcast before narrowing, so that a bias's gradient is summed in float32.
            axes = tuple(range(value.aval.ndim))
            return cast(lax.broadcast_in_dim(cast(x, FLOAT32), result.shape, axes), dtype)
        if repeats or dtype == FLOAT32:
            # Neighbouring ops that read this value share one float32 copy. Their cotangents are
            # then added before they are rounded, which is more exact and takes only one kernel on a
            # GPU.
            if value not in arrays.widened:
                arrays.widened[value] = cast(x, FLOAT32)
            return arrays.widened[value]
        return cast(x, dtype)

    inputs = list(map(prepare, op.inputs))
    if op.name == "all_gather" and dtype in HALVES:
        # An all-gather repeats values too, so its backward pass is a sum. Only that sum sends
        # float32, and the forward pass sends half precision.
        gather = lambda x: bind(op.eqn, [x])[0]
        return [_with_derivative(gather, lambda x: cast(gather(cast(x, FLOAT32)), dtype))(*inputs)]
    if op.name == "gather" and (axis := picks.picked_axis(op)) is not None:
        pick = lambda *xs: bind(op.eqn, xs)[0]
        return [_with_derivative(pick, functools.partial(picks.masked_sum, op, axis))(*inputs)]
    if op.name == "name" and (primitive := high_level(op.eqn)):
        # The high-level primitive stores the traced dtype, so it cannot be bound to another dtype.
        return [checkpoint_name(inputs[0], primitive.name)]
    return bind(op.eqn, inputs)


def _run_matmul(op: Op, dtype: np.dtype, arrays: Arrays) -> Any:
    """Run a matmul or a convolution on operands in `dtype`. Its result may be float32."""
    values, result_dtype = op.inputs[:2], op.outputs[0].kind.dtype or dtype
    if op.reason == "float8":
        if op.outputs[0] not in arrays.computed:
            _run_float8(op, arrays)
        return arrays.computed[op.outputs[0]]

    operands = [_operand(value, dtype, arrays) for value in values]
    operands += [arrays.computed[value] for value in op.inputs[2:]]
    product = lambda out_dtype, *xs: bind(op.eqn, xs, preferred_element_type=out_dtype)[0]
    if result_dtype == dtype:
        return product(dtype, *operands)
    # The result is float32, and so is its cotangent. JAX would run the backward matmuls on that
    # float32 cotangent, which is slow. So the derivative is that of a half-precision result.
    rounded = lambda *xs: cast(product(dtype, *xs), result_dtype)
    return _with_derivative(lambda *xs: product(result_dtype, *xs), rounded)(*operands)


def _run_float8(op: Op, arrays: Arrays) -> None:
    """Run the float8 matmul `op`, and store its result in `arrays`.

    Later float8 matmuls that read the same activation run now too, if their operands are ready.
    Their backward passes can then share a scale and an all-reduce; see `float8._sum_of`.
    """

    def is_ready(value: Value) -> bool:
        """Whether `value` is known. A transpose or reshape of a known value is computed here."""
        view = arrays.views.get(value)
        if value not in arrays.computed and view and view.inputs[0] in arrays.computed:
            (arrays.computed[value],) = run_op(view, arrays)
        return value in arrays.computed

    def weight_side(op: Op) -> int:
        """Which operand is the weight: the right (1), unless only the left (0) is an argument."""
        return int([value.kind.origin == "argument" for value in op.inputs] != [True, False])

    readers = arrays.float8_readers[op.inputs[1 - weight_side(op)]]
    ops = [
        matmul
        for matmul in readers
        if matmul.outputs[0] not in arrays.computed and all(map(is_ready, matmul.inputs))
    ]
    values = list(dict.fromkeys(value for matmul in ops for value in matmul.inputs))
    specs = [
        float8.Matmul(
            tuple(map(values.index, matmul.inputs)),
            matmul.eqn.params["dimension_numbers"][0],
            weight_side(matmul),
            matmul.eqn.params["out_sharding"],
            matmul.outputs[0].kind.dtype or BFLOAT16,
            matmul.traceback,
        )
        for matmul in ops
    ]
    # A weight goes straight to float8, with no copy in half precision.
    operands = [
        arrays.computed[v] if v.kind.origin else _operand(v, BFLOAT16, arrays) for v in values
    ]
    results = float8.matmuls(specs, operands, [_quantized(value, arrays) for value in values])
    arrays.computed.update((matmul.outputs[0], y) for matmul, y in zip(ops, results, strict=True))


def _operand(value: Value, dtype: np.dtype, arrays: Arrays) -> Any:
    """A matmul's operand in `dtype`.

    Matmuls that read the same activation, as in attention, share a half-precision copy of it. A
    weight is cast anew for each use, so that the gradients of its uses are summed in float32.
    """
    if dtype not in HALVES or (value.kind.origin and value not in arrays.narrowed):
        return cast(arrays.computed[value], dtype)
    if value not in arrays.narrowed:
        arrays.narrowed[value] = cast(arrays.computed[value], dtype)
    return arrays.narrowed[value]


def _quantized(value: Value, arrays: Arrays) -> float8.Quantized:
    """`value` in float8, quantized once for all the matmuls that read it or its transpose."""
    if value not in arrays.quantized:
        view = arrays.views.get(value)
        if view and view.inputs[0] in arrays.computed and value not in arrays.narrowed:
            values, scale = _quantized(view.inputs[0], arrays)
            arrays.quantized[value] = float8.Quantized(bind(view.eqn, [values])[0], scale)
        else:
            x = arrays.narrowed.get(value, arrays.computed[value])
            arrays.quantized[value] = float8.quantize(x, value.kind.origin == "argument")
    return arrays.quantized[value]


def _with_derivative(fn: Callable[..., Any], linear: Callable[..., Any]) -> Callable[..., Any]:
    """A function that computes `fn`, but is differentiated as if it were `linear`.

    `linear` must be linear in each of its floating arguments.
    """

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        terms = [
            linear(*primals[:i], tangent, *primals[i + 1 :])
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and castable(jax.typeof(tangent)) is not None
        ]
        return function(*primals), sum(terms[1:], terms[0])

    function = jax.custom_jvp(fn)
    function.defjvp(jvp, symbolic_zeros=True)
    return function
