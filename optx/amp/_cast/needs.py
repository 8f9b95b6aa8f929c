"""Find the needs of each value: which later ops would suffer if the value were rounded.

One pass goes from the last op to the first. A need passes from the results of an op to its inputs.
It stops at a matmul, which reads half precision anyway. So in `softmax(norm(x) @ w + b)`, only the
matmul's result and the addition are kept from rounding.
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
OUTPUT = Need.RETURNED | Need.KEPT  # The needs of a float32 output of the function.

_body_cache: weakref.WeakKeyDictionary[Any, dict[Any, Needs]] = weakref.WeakKeyDictionary()


def mark_needs(program: Program, needs: Sequence[Need], squares: Sequence[Squares]) -> None:
    """Set the fields `needs` and `summed` of each value in `program`.

    `needs` has the needs of the program's first outputs, and `squares` has the marks of its inputs.
    """
    distances.mark_squares(program, squares)
    for value, need in zip(program.outputs, needs, strict=False):
        value.needs |= need
    producers = {value: op.name for op in program.ops for value in op.outputs}
    reader_counts = collections.Counter(value for op in program.ops for value in set(op.inputs))
    for op in reversed(program.ops):
        if op.name in ENTERED:
            wanted = _needs_through_bodies(op)
        else:
            need = _needs_created(op, program, producers) | _needs_passed_on(
                op, producers, reader_counts
            )
            wanted = [need | distances.needs_of_inputs(op)] * len(op.inputs)
        is_cast = op.name == "convert_element_type"
        for value, need in zip(op.inputs, wanted, strict=True):
            if castable(value.aval) is not None or _is_complex(value):
                value.needs |= need
                value.summed |= op.name == "reduce_sum" or (is_cast and op.outputs[0].summed)
    distances.mark_derivatives(program)


def needs_of_body_outputs(op: Op) -> Needs:
    """The needs of the outputs of an op's body.

    In a loop, a carry is also an input of the next step, and so takes on the needs of that input.
    Those are added until nothing changes.
    """
    needs = [value.needs for value in op.outputs]
    if op.name not in LOOPS:
        return tuple(needs)
    count, results = len(positions := carried(op.eqn)), opened(bodies_of(op.eqn)[-1]).outvars
    # A carry is a hidden state. Even if the function returns the last one, the matmul of each step
    # should not give float32 for that reason.
    is_carry = lambda atom: any(atom is carry for carry in results[:count])
    needs = [n & ~Need.RETURNED if is_carry(x) else n for n, x in zip(needs, results, strict=True)]
    while True:
        inputs = _needs_after_one_run(op, tuple(needs))
        carries = [needs[i] | inputs[at] & ~Need.RETURNED for i, at in enumerate(positions)]
        if carries == needs[:count]:
            return tuple(needs)
        needs[:count] = carries


def _needs_created(op: Op, program: Program, producers: Mapping[Value, str]) -> Need:
    """The needs that `op` itself gives its inputs, whatever happens to its results.

    `producers` has the name of the op that computes each value.
    """
    if op.name in ANGLES or (op.name in EXPONENTIALS and _is_complex(op.outputs[0])):
        return Need.AMPLIFIED | Need.ANGLE
    if op.name in EXPONENTIALS:
        is_softmax = op.outputs[0].summed or op.name == "cumlogsumexp"
        return Need.AMPLIFIED | (Need.SOFTMAX if is_softmax else Need.NOTHING)
    # Rounding keeps a number's sign, so it cannot change a comparison with zero, as in a leaky
    # ReLU. But it can change `a - b > 0`, which really compares a with b.
    is_zero = lambda v: isinstance(x := program.constants.get(v), LITERALS) and not np.any(x)
    chooses = op.name in CHOICES and (
        "sub" in map(producers.get, op.inputs)
        or not any(is_zero(v) for v in op.inputs if not v.aval.ndim)
    )
    truncates = op.name == "convert_element_type" and jnp.issubdtype(
        op.outputs[0].aval.dtype, np.integer
    )
    if chooses or truncates or op.name in LOGARITHMS:
        return Need.AMPLIFIED
    # An op with effects may write its input to a mutable array, which is like returning it.
    return Need.KEPT if op.eqn.effects else Need.NOTHING


def _needs_passed_on(
    op: Op, producers: Mapping[Value, str], reader_counts: Mapping[Value, int]
) -> Need:
    """The needs of an op's results that hold for its inputs too."""
    # `distances` decides how far `CANCELS` is passed on.
    needs = _union(value.needs for value in op.outputs) & ~Need.CANCELS
    if op.name in WHITE:
        return Need.AMPLIFIED if is_short_angle(op) else Need.NOTHING
    if not needs:
        return needs
    result = op.outputs[0].aval
    if op.name.startswith("reduce") or castable(result) in HALVES:
        return needs & ~OUTPUT
    full_size_inputs = {
        value
        for value in op.inputs
        if castable(value.aval) is not None and value.aval.shape == result.shape
        if producers.get(value) != "broadcast_in_dim" and not is_vector(value.aval)
    }
    # A residual connection, `x + layer(x)`, is recognized by x having a second reader. If
    # `RETURNED` passed through it, the result of every layer would be float32.
    is_residual = len(full_size_inputs) > 1 and any(
        reader_counts[value] > 1 for value in full_size_inputs
    )
    return needs & ~Need.RETURNED if is_residual else needs


def _is_complex(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), np.complexfloating)


def _needs_through_bodies(op: Op) -> list[Need]:
    """The needs of the inputs of an op that has bodies."""
    results = needs_of_body_outputs(op)
    inputs = _needs_after_one_run(op, results)
    if op.name in LOOPS:  # A carry is returned as it came in if the loop takes no step.
        for i, at in enumerate(carried(op.eqn)):
            inputs[at] |= results[i] & Need.KEPT
    return inputs


def _needs_after_one_run(op: Op, results: Needs) -> list[Need]:
    """The needs of the inputs of `op`, if each body ran once and its outputs needed `results`."""
    bodies, inputs = bodies_of(op.eqn), [Need.NOTHING] * len(op.inputs)
    for body in bodies:
        is_condition = op.name == "while" and body is bodies[0]
        found = _needs_of_body_inputs(
            body, () if is_condition else results, distances.body_input_marks(op, body)
        )
        for at, need in zip(input_positions(op.eqn, body), found, strict=True):
            inputs[at] |= need
    return inputs


def _needs_of_body_inputs(body: AnyJaxpr, results: Needs, squares: distances.Marks) -> Needs:
    """The needs of the inputs of `body`, if its outputs have the needs `results`."""
    cache = _body_cache.setdefault(body, {})
    if (key := (results, squares)) not in cache:
        mark_needs(program := flatten(body), results, squares)
        cache[key] = tuple(value.needs for value in program.inputs)
    return cache[key]


def _union(needs: Iterable[Need]) -> Need:
    return functools.reduce(operator.or_, needs, Need.NOTHING)
