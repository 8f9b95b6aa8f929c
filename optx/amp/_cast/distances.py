"""Recognize distances that are written as x² + y² − 2 x·y, from the structure of the program.

For nearby points those terms almost cancel, and so do their derivatives. Rounding the operands of
x·y to half precision would leave an error that is larger than the distance itself.

So a matmul stays in float32 if its result is added to a sum of squares, or if the square root of
its result is taken. The ops in between may only move, scale or add values. A norm layer matches
neither pattern: it squares a matmul's result before it takes a root, and it divides by its sum of
squares instead of adding it.

A forward pass, `mark_squares`, finds the sums of squares. The backward pass of `needs` then calls
`needs_of_inputs` to follow each such sum back to its matmul.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optx._base.jaxprs import AnyJaxpr, words
from optx.amp._cast import matmuls
from optx.amp._cast.bodies import ENTERED, bodies_of, input_positions
from optx.amp._cast.policy import EXACT, WHITE
from optx.amp._cast.program import LITERALS, Need, Op, Program, Squares, Value, castable, flatten
from optx.amp._cast.sites import is_transposed

_ADDITIONS = words("add add_any sub scatter-add")
# These ops copy entries of their inputs, and change at most the sign and the dtype.
_MOVES = EXACT | words("neg abs convert_element_type max min clamp select_n")
# These ops return their first input, in another shape or dtype.
_VIEWS = words("transpose reshape squeeze broadcast_in_dim convert_element_type stop_gradient copy")
# These ops can turn squares into a sum of squares. A gather is among them because the diagonal of
# `x @ x.T` holds the squared lengths of the rows of x.
_SUMS = words("reduce_sum reduce_window_sum psum psum_invariant gather")

Marks = tuple[Squares, ...]
_body_cache: weakref.WeakKeyDictionary[Any, dict[Marks, Marks]] = weakref.WeakKeyDictionary()


def mark_squares(program: Program, given: Sequence[Squares]) -> None:
    """Set the field `squares` of each value in `program`. `given` has the marks of its inputs."""
    for value, squares in zip(program.inputs, given, strict=False):
        value.squares = squares
    # Maps a view or a multiple of a value to that value, so that `x @ x.T` is seen to be a square.
    originals: dict[Value, Value] = {}
    for op in program.ops:
        if op.name in ENTERED:
            # The first body of a `while` is its condition, which gives none of its results.
            bodies = bodies_of(op.eqn)[1:] if op.name == "while" else bodies_of(op.eqn)
            results = [_marks_of_body(body, body_input_marks(op, body)) for body in bodies]
            for value, *in_branches in zip(op.outputs, *results, strict=False):
                value.squares = max(in_branches, default=Squares.NONE)
            continue
        if (source := op.inputs[0] if op.name in _VIEWS else _scaled_operand(op)) is not None:
            originals[op.outputs[0]] = originals.get(source, source)
        for value in op.outputs:
            if castable(value.aval) is not None:  # A comparison or an index holds no squares.
                value.squares = _mark_of_results(op, program, originals)


def body_input_marks(op: Op, body: AnyJaxpr) -> Marks:
    """The marks of the inputs of one of the bodies of `op`."""
    return tuple(op.inputs[at].squares for at in input_positions(op.eqn, body))


def needs_of_inputs(op: Op) -> Need:
    """The needs that an op without a body gives its inputs if it may be part of a distance."""
    adds_squares = op.name in _ADDITIONS and any(v.squares is Squares.SUM for v in op.inputs)
    if adds_squares or op.name in ("sqrt", "rsqrt"):
        return Need.CANCELS
    if not any(Need.CANCELS in value.needs for value in op.outputs):
        return Need.NOTHING
    if op.name in WHITE:
        return Need.POINT | Need.AMPLIFIED
    is_linear = op.name in _ADDITIONS or op.name in _MOVES or _scaled_operand(op) is not None
    return Need.CANCELS if is_linear else Need.NOTHING


def mark_derivatives(program: Program) -> None:
    """Keep the backward matmuls of a distance in float32 too.

    This is for a function that calls `jax.grad` itself, so that its trace contains a backward pass.
    """
    products = [op for op in program.ops if op.name in WHITE]
    points = {v for op in products if Need.CANCELS in op.outputs[0].needs for v in op.inputs}
    for op in products:
        if not points.isdisjoint(op.inputs) and is_transposed(op):
            op.outputs[0].needs |= Need.CANCELS


def _mark_of_results(op: Op, program: Program, originals: Mapping[Value, Value]) -> Squares:
    """The mark of the results of an op without a body."""
    if op.name in ("mul", "dot_general") and len({originals.get(v, v) for v in op.inputs}) == 1:
        is_inner = op.name != "mul" and op.outputs[0].aval.ndim == matmuls.batch_axes(op.eqn)
        return Squares.SUM if is_inner else Squares.TERMS
    if _is_square(op, program):
        return Squares.SUM if op.inputs[0].squares is Squares.LENGTH else Squares.TERMS
    strongest = max((value.squares for value in op.inputs), default=Squares.NONE)
    if op.name in _SUMS and strongest is Squares.TERMS:
        return Squares.SUM
    if op.name == "sqrt" and strongest is Squares.SUM:
        return Squares.LENGTH
    if op.name in _ADDITIONS and strongest is Squares.TERMS:
        # `a**2 + b**2` is a sum of squares. `h + tanh(h)**2` in a residual stream is not.
        arrays = [value.squares for value in op.inputs if value.aval.ndim]
        return Squares.SUM if arrays == [strongest, strongest] else min(arrays, default=strongest)
    if op.name == "div":
        return op.inputs[0].squares
    keeps_mark = op.name == "mul" or any(op.name in names for names in (_ADDITIONS, _MOVES, _SUMS))
    return strongest if keeps_mark else Squares.NONE


def _is_square(op: Op, program: Program) -> bool:
    """Whether `op` raises its input to the power of 2."""
    if op.name == "pow":
        exponent = program.constants.get(op.inputs[1])
        return isinstance(exponent, LITERALS) and bool(np.all(exponent == 2))
    return op.name == "square" or (op.name == "integer_pow" and op.eqn.params["y"] == 2)


def _scaled_operand(op: Op) -> Value | None:
    """The array that `op` multiplies or divides by a factor with fewer axes, if there is one."""
    if op.name not in ("mul", "div"):
        return None
    left, right = (sum(n != 1 for n in value.aval.shape) for value in op.inputs)
    if left > right:
        return op.inputs[0]
    return op.inputs[1] if op.name == "mul" and right > left else None


def _marks_of_body(body: AnyJaxpr, given: Marks) -> Marks:
    """The marks of the outputs of `body`, if its inputs have the marks `given`."""
    cache = _body_cache.setdefault(body, {})
    if given not in cache:
        mark_squares(program := flatten(body), given)
        cache[given] = tuple(value.squares for value in program.outputs)
    return cache[given]
