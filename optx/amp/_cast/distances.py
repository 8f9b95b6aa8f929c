"""Recognize distances that are written as x² + y² − 2 x·y, from the structure of the program.

For nearby points those terms almost cancel, and so do their derivatives. Rounding the operands of
x·y to half precision would leave an error that is larger than the distance itself.

So a matmul stays in float32 if its result is added to a sum of squares, or has its root taken, with
nothing on the way that does more than move, scale or add values. A norm layer does neither: it
squares a matmul's result first, and it divides by its sum of squares.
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
# Each entry of their result is an entry of an input, apart from its sign and its dtype.
_MOVES = EXACT | words("neg abs convert_element_type max min clamp select_n")
# Their result is their first input, in another shape or dtype.
_VIEWS = words("transpose reshape squeeze broadcast_in_dim convert_element_type stop_gradient copy")
# A gather is among these because the diagonal of `x @ x.T` holds the squared lengths.
_SUMS = words("reduce_sum reduce_window_sum psum psum_invariant gather")

Marks = tuple[Squares, ...]
_of_bodies: weakref.WeakKeyDictionary[Any, dict[Marks, Marks]] = weakref.WeakKeyDictionary()


def mark_squares(program: Program, given: Sequence[Squares]) -> None:
    """Set `squares` on each value, given that of the inputs."""
    for value, squares in zip(program.inputs, given, strict=False):
        value.squares = squares
    originals: dict[Value, Value] = {}  # For a view or a multiple of a value, that value.
    for op in program.ops:
        if op.name in ENTERED:
            bodies = bodies_of(op.eqn)[op.name == "while" :]
            results = [_of_body(body, given_to(op, body)) for body in bodies]
            for value, *in_branches in zip(op.outputs, *results, strict=False):
                value.squares = max(in_branches, default=Squares.NONE)
            continue
        if (source := op.inputs[0] if op.name in _VIEWS else _scaled(op)) is not None:
            originals[op.outputs[0]] = originals.get(source, source)
        for value in op.outputs:
            if castable(value.aval) is not None:  # A comparison or an index holds no squares.
                value.squares = _squares(op, program, originals)


def given_to(op: Op, body: AnyJaxpr) -> Marks:
    """The marks of the inputs of one of the bodies of `op`."""
    return tuple(op.inputs[at].squares for at in input_positions(op.eqn, body))


def needs_of_inputs(op: Op) -> Need:
    """What an op without a body needs from its inputs for the sake of a distance."""
    adds_squares = op.name in _ADDITIONS and any(v.squares is Squares.SUM for v in op.inputs)
    if adds_squares or op.name in ("sqrt", "rsqrt"):
        return Need.CANCELS
    if not any(Need.CANCELS in value.needs for value in op.outputs):
        return Need.NOTHING
    if op.name in WHITE:
        return Need.POINT | Need.AMPLIFIED
    is_linear = op.name in _ADDITIONS or op.name in _MOVES or _scaled(op) is not None
    return Need.CANCELS if is_linear else Need.NOTHING


def mark_derivatives(program: Program) -> None:
    """Mark the backward matmuls of a distance too, in a function that takes a gradient itself."""
    products = [op for op in program.ops if op.name in WHITE]
    points = {v for op in products if Need.CANCELS in op.outputs[0].needs for v in op.inputs}
    for op in products:
        if not points.isdisjoint(op.inputs) and is_transposed(op):
            op.outputs[0].needs |= Need.CANCELS


def _squares(op: Op, program: Program, originals: Mapping[Value, Value]) -> Squares:
    """The mark of the results of an op without a body."""
    if op.name in ("mul", "dot_general") and len({originals.get(v, v) for v in op.inputs}) == 1:
        is_inner = op.name != "mul" and op.outputs[0].aval.ndim == matmuls.batch_axes(op.eqn)
        return Squares.SUM if is_inner else Squares.TERMS
    if _is_square(op, program):
        return Squares.SUM if op.inputs[0].squares is Squares.LENGTH else Squares.TERMS
    held = max((value.squares for value in op.inputs), default=Squares.NONE)
    if op.name in _SUMS and held is Squares.TERMS:
        return Squares.SUM
    if op.name == "sqrt" and held is Squares.SUM:
        return Squares.LENGTH
    if op.name in _ADDITIONS and held is Squares.TERMS:
        # `a**2 + b**2` is a sum of squares. `h + tanh(h)**2` in a residual stream is not.
        arrays = [value.squares for value in op.inputs if value.aval.ndim]
        return Squares.SUM if arrays == [held, held] else min(arrays, default=held)
    if op.name == "div":
        return op.inputs[0].squares
    keeps = op.name == "mul" or any(op.name in names for names in (_ADDITIONS, _MOVES, _SUMS))
    return held if keeps else Squares.NONE


def _is_square(op: Op, program: Program) -> bool:
    if op.name == "pow":
        exponent = program.constants.get(op.inputs[1])
        return isinstance(exponent, LITERALS) and bool(np.all(exponent == 2))
    return op.name == "square" or (op.name == "integer_pow" and op.eqn.params["y"] == 2)


def _scaled(op: Op) -> Value | None:
    """The array that `op` multiplies or divides by a factor with fewer axes, if there is one."""
    if op.name not in ("mul", "div"):
        return None
    left, right = (sum(n != 1 for n in value.aval.shape) for value in op.inputs)
    if left > right:
        return op.inputs[0]
    return op.inputs[1] if op.name == "mul" and right > left else None


def _of_body(body: AnyJaxpr, given: Marks) -> Marks:
    cache = _of_bodies.setdefault(body, {})
    if given not in cache:
        mark_squares(program := flatten(body), given)
        cache[given] = tuple(value.squares for value in program.outputs)
    return cache[given]
