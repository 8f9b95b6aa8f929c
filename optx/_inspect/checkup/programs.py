"""What a jaxpr shows: which inputs a scan slices, and which inputs an output is computed from."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn, Var

from optx._base.jaxprs import CALLS, AnyJaxpr, opened, words
from optx.amp._cast.bodies import ENTERED, LOOPS, all_equations, bodies_of, input_positions, name_of
from optx.amp._cast.scopes import marked_reason

Mark = TypeVar("Mark")
# For a value that is a rearranged input: that input's position, and the axes that the value has.
View = tuple[int, tuple[int | None, ...]] | None

_SCANS = words("scan Scan3")
# The outputs of these are those of a body. A custom rule is left out, since its derivative need not
# follow its body.
_CALLS = CALLS | words("remat2 cond shard_map")
# Output i of these is input i, or a part of it, with its axes in the same order.
_KEEP_AXES = words(
    "convert_element_type reduce_precision copy copy_p name stop_gradient optimization_barrier "
    "sharding_constraint reshard device_put pvary slice rev"
)


def stack_axes(jaxpr: AnyJaxpr, count: int) -> tuple[int | None, ...]:
    """For each of the first `count` inputs, the axis along which a scan slices it, or None."""
    found: dict[int, int | None] = {}

    def through(eqn: JaxprEqn, views: list[View]) -> Sequence[View]:
        name, first = name_of(eqn), views[0]
        if name in _KEEP_AXES:
            return views
        if name == "transpose" and first:
            return [(first[0], tuple(first[1][axis] for axis in eqn.params["permutation"]))]
        if name == "reshape" and first and _splits_first_axis(eqn):  # As for blocks of layers.
            return [(first[0], (*first[1][:1], *[None] * (_rank(eqn.outvars[0]) - 1)))]
        results: Sequence[View] = []
        for body in bodies_of(eqn) if name in ENTERED | _CALLS else ():
            inputs = [views[i] for i in input_positions(eqn, body)]
            for i, (view, var) in enumerate(zip(inputs, opened(body).invars, strict=False)):
                if view and len(view[1]) != _rank(var):
                    inputs[i] = None
                    if name in _SCANS:
                        found.setdefault(view[0], view[1][0])
            results = _propagated(body, inputs, through, None)
        return [] if name in LOOPS | _SCANS else results

    inputs = enumerate(opened(jaxpr).invars[:count])
    _propagated(jaxpr, [(i, tuple(range(_rank(var)))) for i, var in inputs], through, None)
    return tuple(map(found.get, range(count)))


def sources(jaxpr: AnyJaxpr, count: int) -> list[int]:
    """For each output, which of the first `count` inputs flow into it, as the bits of an integer.

    Nothing flows through a comparison or a `stop_gradient`. Where the flow is not known exactly, as
    through a loop, an output gets all the inputs that it may come from.
    """
    union = lambda marks: functools.reduce(operator.or_, marks, 0)

    def through(eqn: JaxprEqn, marks: list[int]) -> Sequence[int]:
        name, outputs = name_of(eqn), len(eqn.outvars)
        if name == "stop_gradient":
            return []
        if name == "optimization_barrier":
            return marks
        if name in _SCANS | _CALLS:
            inside = [
                _propagated(body, [marks[i] for i in input_positions(eqn, body)], through, 0)
                for body in bodies_of(eqn)
            ]
            results = list(map(union, zip(*inside, strict=True)))
            return [union(results)] * outputs if name in _SCANS else results
        is_flag = lambda var: getattr(var.aval, "dtype", None) == bool  # noqa: E721
        return [0 if is_flag(var) else union(marks) for var in eqn.outvars]

    return _propagated(jaxpr, [1 << i for i in range(count)], through, 0)


def has_auto_cast(jaxpr: AnyJaxpr) -> bool:
    marks = (marked_reason(eqn.source_info.name_stack) for eqn in _equations(jaxpr))
    return any(mark not in (None, "disabled", "full_precision") for mark in marks)


def has_float16(jaxpr: AnyJaxpr) -> bool:
    avals = (var.aval for eqn in _equations(jaxpr) for var in eqn.outvars)
    return any(str(getattr(aval, "dtype", None)) == "float16" for aval in avals)


def _propagated(
    jaxpr: AnyJaxpr,
    inputs: Sequence[Mark],
    through: Callable[[JaxprEqn, list[Mark]], Sequence[Mark]],
    blank: Mark,
) -> list[Mark]:
    """The marks of the outputs, where `through` gives an equation's from those of its operands.

    A value has the mark `blank` unless `inputs` or `through` give it another.
    """
    jaxpr = opened(jaxpr)
    marks = dict(zip(jaxpr.invars, inputs, strict=False))

    def read(atom: Any) -> Mark:
        return marks.get(atom, blank) if isinstance(atom, Var) else blank

    for eqn in jaxpr.eqns:
        if any(operands := [read(atom) for atom in eqn.invars]):
            marks.update(zip(eqn.outvars, through(eqn, operands), strict=False))
    return list(map(read, jaxpr.outvars))


def _equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    return (inner for eqn in opened(jaxpr).eqns for inner in all_equations(eqn))


def _rank(atom: Any) -> int:
    return getattr(atom.aval, "ndim", 0)


def _splits_first_axis(eqn: Any) -> bool:
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    return len(after) == len(before) + 1 > 1 and after[2:] == before[1:]
