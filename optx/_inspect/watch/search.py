"""Find where an inf or a NaN began, in as few runs and readings as possible.

Every reading adds a kernel to the program, so reading all values would take several times as long
to compile as the program itself. The first run therefore takes rough readings of a few values, such
as the results of matmuls. That narrows the fault down to the values between two readings, and the
next run reads those in detail. XLA drops all the code that comes after them, so that run compiles
faster. Two runs are enough for most faults, and three for a fault that a stage makes.
"""

from typing import NamedTuple

from optx._inspect.watch.blame import Blame, Origin, Trail, worst_of
from optx._inspect.watch.readings import Kind, kind
from optx._inspect.watch.subject import Subject, carries, is_readable
from optx._inspect.watch.watcher import Watcher
from optx.amp._cast.bodies import LOOPS
from optx.amp._cast.policy import WHITE
from optx.amp._cast.program import Op, Value, all_ops


class Finding(NamedTuple):
    """The result of the search."""

    # The origin of the earliest inf or NaN that reaches a result or causes a skip. If only
    # constants reach the results, this is the worst of those constants.
    origin: Origin | None
    has_skipped: bool  # Whether a chain has skipped a step, for any reason.


def search(subject: Subject) -> Finding:
    """Run `subject` until the origin of its inf or NaN is certain."""
    plan, reusable = _plan(subject), _outside_loops(subject)
    rough, detailed, finite = set(plan.first), set[Value](), set[Value]()
    earlier: dict[Value, int] = {}  # The peaks of bad values, which later runs need not read again.
    while True:
        watcher = Watcher(subject, detailed, rough=rough - detailed - finite - earlier.keys())
        trail = Trail(watcher, finite, earlier)
        blames = trail.blames(unread=plan.stepped - rough)
        if any(kind(earlier[x]) != kind(trail.peaks.get(x, 0)) for x in earlier.keys() & detailed):
            # This run has rounded differently, so readings from two runs would not fit together.
            earlier, reusable = {}, set()
            continue
        finite |= watcher.watched - trail.peaks.keys()
        earlier |= {value: peak for value, peak in trail.peaks.items() if value in reusable}
        faults = [blame for blame in blames if not _is_harmless(blame, subject)]
        first = min(faults, key=lambda blame: (blame.is_passive, blame.origin.time), default=None)
        doubts = _doubts(subject, first, blames)
        if trail.has_failed_value_test and not faults and not plan.tested <= rough:
            rough |= plan.tested
        elif not faults and not plan.stepped <= rough:
            rough |= plan.stepped
        elif doubts <= detailed:
            worst = first or worst_of([blame for blame in blames if blame.origin.is_constant])
            return Finding(worst and worst.origin, trail.has_skipped)
        detailed |= doubts


class _Plan(NamedTuple):
    """The values to read roughly.

    A step has several of `tested` and `stepped` for each parameter. To read those would double the
    compile time, and most skips are explained without them, so they are left for later runs.
    """

    first: set[Value]  # Enough values to narrow down a fault in the loss or the gradients.
    tested: set[Value]  # The updates and new state of the stages that the guard tests.
    stepped: set[Value]  # The results that depend on the guard, such as the new parameters.


def _plan(subject: Subject) -> _Plan:
    marks, values = subject.marks, set[Value]()
    for op in subject.ops:
        if op.name in WHITE or op.name in ("while", "cond") or _is_real_sum(op):
            values.update(op.outputs)
        if op.name in LOOPS:
            span, body = carries(op), op.bodies[-1]
            values.update(body.inputs[span.start : span.stop], body.outputs[: len(span)])
    norms, results = {op.inputs[0] for op in marks.gradient_tests}, set(subject.program.outputs)
    stepped = results & subject.downstream(norms)
    tested = set[Value]().union(*marks.value_tests.values())
    # A bad argument shows in the value that a stage computes from it, and is found from there.
    arguments = {value for value in tested if value.aval.ndim and value in subject.names}
    tested -= arguments
    values |= norms | (results - stepped) | {value for value in tested if not value.aval.ndim}
    first, *later = (set(filter(is_readable, group)) for group in (values, tested, stepped))
    return _Plan(first | {op.outputs[0] for op in marks.verdicts}, *later)


def _is_real_sum(op: Op) -> bool:
    """Whether `op` is a sum of several elements. Derivatives have many over axes of length 1."""
    return op.name == "reduce_sum" and op.inputs[0].aval.size != op.outputs[0].aval.size


def _outside_loops(subject: Subject) -> set[Value]:
    """The results of the ops that run at most once, and so have a single reading."""
    ops = all_ops(subject.program)
    once = (op for op, around in ops if not any(outer.name in LOOPS for outer in around))
    return {value for op in once for value in op.outputs}


def _doubts(subject: Subject, first: Blame | None, blames: list[Blame]) -> set[Value]:
    """The values to read in detail, to be sure of the `first` fault or that there is none."""
    doubts = {value for blame in ([first] if first else blames) for value in blame.doubts}
    doubts -= subject.copies
    if first:
        doubts.add(first.origin.value)  # Only a detailed reading says which element is bad.
    return set(filter(is_readable, doubts))


def _is_harmless(blame: Blame, subject: Subject) -> bool:
    """Whether this is a constant, or an inf that a step gets and returns, such as a mask."""
    is_returned = blame.is_passive and blame.kind != Kind.NAN and blame.origin.op is None
    return blame.origin.is_constant or (is_returned and bool(subject.marks.verdicts))
