"""Find where each value of a program goes, in one pass from the last op to the first.

A need passes from the results of an op to its inputs. It stops at a matmul, which reads half
precision anyway. So in `softmax(norm(x) @ w + b)`, only the matmul's result and the addition are
kept from rounding.
"""

import collections
import functools
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optx._base.jaxprs import AnyJaxpr, opened
from optx.amp._cast import distances
from optx.amp._cast.bodies import ENTERED, LOOPS, bodies_of, carried, input_positions
from optx.amp._cast.matmuls import is_short_angle
from optx.amp._cast.policy import ANGLES, CHOICES, EXPONENTIALS, HALVES, LOGARITHMS, WHITE
from optx.amp._cast.program import (
    LITERALS,
    Need,
    Op,
    Program,
    Squares,
    Value,
    castable,
    flatten,
    is_vector,
)

Needs = tuple[Need, ...]
OUTPUT = Need.RETURNED | Need.KEPT

_of_bodies: weakref.WeakKeyDictionary[Any, dict[Any, Needs]] = weakref.WeakKeyDictionary()


def look_ahead(program: Program, needs: Sequence[Need], squares: Sequence[Squares]) -> None:
    """Set `needs` and `summed` on each value.

    `needs` are those of the first outputs, and `squares` says which inputs are made of squares.
    """
    distances.mark_squares(program, squares)
    for value, need in zip(program.outputs, needs, strict=False):
        value.needs |= need
    makers = {value: op.name for op in program.ops for value in op.outputs}
    readers = collections.Counter(value for op in program.ops for value in set(op.inputs))
    for op in reversed(program.ops):
        if op.name in ENTERED:
            wanted = _through_bodies(op)
        else:
            need = _raised_by(op, program, makers) | _passed_on(op, makers, readers)
            wanted = [need | distances.needs_of_inputs(op)] * len(op.inputs)
        is_cast = op.name == "convert_element_type"
        for value, need in zip(op.inputs, wanted, strict=True):
            if castable(value.aval) is not None or _is_complex(value):
                value.needs |= need
                value.summed |= op.name == "reduce_sum" or (is_cast and op.outputs[0].summed)
    distances.mark_derivatives(program)


def of_results(op: Op) -> Needs:
    """The needs of the outputs of an op's body. A loop's carry also serves the next step."""
    needs = [value.needs for value in op.outputs]
    if op.name not in LOOPS:
        return tuple(needs)
    count, results = len(positions := carried(op.eqn)), opened(bodies_of(op.eqn)[-1]).outvars
    # A carry is a hidden state, so returning it does not make each step's matmul give float32.
    is_carry = lambda atom: any(atom is carry for carry in results[:count])
    needs = [n & ~Need.RETURNED if is_carry(x) else n for n, x in zip(needs, results, strict=True)]
    while True:
        inputs = _of_inputs(op, tuple(needs))
        carries = [needs[i] | inputs[at] & ~Need.RETURNED for i, at in enumerate(positions)]
        if carries == needs[:count]:
            return tuple(needs)
        needs[:count] = carries


def _raised_by(op: Op, program: Program, makers: Mapping[Value, str]) -> Need:
    """What an op needs from its inputs for its own sake. `makers` names each value's op."""
    if op.name in ANGLES or (op.name in EXPONENTIALS and _is_complex(op.outputs[0])):
        return Need.AMPLIFIED | Need.ANGLE
    if op.name in EXPONENTIALS:
        is_softmax = op.outputs[0].summed or op.name == "cumlogsumexp"
        return Need.AMPLIFIED | (Need.SOFTMAX if is_softmax else Need.NOTHING)
    # Rounding keeps a number's sign, so a comparison with zero, as in a leaky ReLU, is no choice.
    # But `a - b > 0` is one.
    is_zero = lambda v: isinstance(x := program.constants.get(v), LITERALS) and not np.any(x)
    chooses = op.name in CHOICES and (
        "sub" in map(makers.get, op.inputs)
        or not any(is_zero(v) for v in op.inputs if not v.aval.ndim)
    )
    truncates = op.name == "convert_element_type" and jnp.issubdtype(
        op.outputs[0].aval.dtype, np.integer
    )
    if chooses or truncates or op.name in LOGARITHMS:
        return Need.AMPLIFIED
    return Need.KEPT if op.eqn.effects else Need.NOTHING  # It may write to a mutable array.


def _passed_on(op: Op, makers: Mapping[Value, str], readers: Mapping[Value, int]) -> Need:
    """The needs of an op's results that hold for its inputs too."""
    needs = _union(value.needs for value in op.outputs) & ~Need.CANCELS  # See `distances`.
    if op.name in WHITE:
        return Need.AMPLIFIED if is_short_angle(op) else Need.NOTHING
    if not needs:
        return needs
    result = op.outputs[0].aval
    if op.name.startswith("reduce") or castable(result) in HALVES:
        return needs & ~OUTPUT
    large = {
        value
        for value in op.inputs
        if castable(value.aval) is not None and value.aval.shape == result.shape
        if makers.get(value) != "broadcast_in_dim" and not is_vector(value.aval)
    }
    # In `x + layer(x)`, x has a second reader. To follow it would widen every layer's result.
    is_residual = len(large) > 1 and any(readers[value] > 1 for value in large)
    return needs & ~Need.RETURNED if is_residual else needs


def _is_complex(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), np.complexfloating)


def _through_bodies(op: Op) -> list[Need]:
    results = of_results(op)
    inputs = _of_inputs(op, results)
    if op.name in LOOPS:  # A carry is returned as it came in if the loop takes no step.
        for i, at in enumerate(carried(op.eqn)):
            inputs[at] |= results[i] & Need.KEPT
    return inputs


def _of_inputs(op: Op, results: Needs) -> list[Need]:
    """The needs of the inputs of an op that has bodies, after one run of those."""
    bodies, inputs = bodies_of(op.eqn), [Need.NOTHING] * len(op.inputs)
    for body in bodies:
        is_test = op.name == "while" and body is bodies[0]
        found = _of_body(body, () if is_test else results, distances.given_to(op, body))
        for at, need in zip(input_positions(op.eqn, body), found, strict=True):
            inputs[at] |= need
    return inputs


def _of_body(body: AnyJaxpr, results: Needs, squares: distances.Marks) -> Needs:
    cache = _of_bodies.setdefault(body, {})
    if (key := (results, squares)) not in cache:
        look_ahead(program := flatten(body), results, squares)
        cache[key] = tuple(value.needs for value in program.inputs)
    return cache[key]


def _union(needs: Iterable[Need]) -> Need:
    return functools.reduce(operator.or_, needs, Need.NOTHING)
