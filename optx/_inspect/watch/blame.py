"""Follow each inf or NaN through a program, from where it began to a result.

To read every value would take several times as long to compile as the program. So a first run
reads only a few, such as the results of matmuls. That leaves some values near the fault in doubt,
and the next run reads those, until nothing is in doubt. Two runs nearly always do.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optx._base.jaxprs import words
from optx._core.record import VERDICT
from optx._inspect.watch.readings import Kind, kind, kinds, peak_of_scalar
from optx._inspect.watch.subject import Subject, carries, is_readable, operands, steps
from optx._inspect.watch.watcher import Watcher
from optx.amp._cast.bodies import LOOPS
from optx.amp._cast.policy import EXACT, WHITE
from optx.amp._cast.program import Op, Program, Value

_SUMS = WHITE | words("reduce_sum reduce_window_sum cumsum psum psum_invariant reduce_scatter")
# These never turn a -inf, as of a mask, into an inf. If they return an inf, they have overflowed.
_KEEP_SIGN = EXACT | words("select_n add add_any max min convert_element_type reduce_sum exp exp2")
# A NaN in any operand of these is in their result too. Any other op may leave it behind.
_KEEP_NAN = _SUMS | words("""
    add add_any sub mul div neg abs square integer_pow sqrt rsqrt exp log log1p tanh logistic erf
    sin cos convert_element_type reduce_precision
""")

Turns = tuple[tuple[Op, int], ...]  # Each op whose body this is in, and its turn.


class Origin(NamedTuple):
    """Where an inf or a NaN began: at an op, in an argument, or else as a constant."""

    time: float
    value: Value
    peak: int
    op: Op | None = None  # For a constant, the first op to read it.
    turns: Turns = ()
    inputs: tuple[int | None, ...] = ()  # The peaks of the op's inputs, where they are known.
    constant: "Origin | None" = None  # The constant that the op did harm with, if any.

    @property
    def is_constant(self) -> bool:
        return self.time == math.inf


class Blame(NamedTuple):
    """What is known of the worst elements of a value that is not finite."""

    origin: Origin
    kind: Kind
    # It has only been passed along so far, as a mask is. No sum took it in, and it kept its kind.
    idle: bool
    doubts: frozenset[Value] = frozenset()  # The values to read in order to be sure.


class Seen(NamedTuple):
    peak: int | None = None
    blame: Blame | None = None


def culprit(subject: Subject) -> Origin | None:
    """The origin of the earliest inf or NaN that reaches a result, or makes a guard skip.

    If only constants do so, it is that of the worst of them.
    """
    watched = set(subject.program.outputs)
    for op in subject.ops:
        if op.name in WHITE or op.name in ("reduce_sum", "while", "cond"):
            watched.update(op.outputs)
        if op.name in LOOPS:
            span, body = carries(op), op.bodies[-1]
            watched.update(body.inputs[span.start : span.stop], body.outputs[: len(span)])
        if _is_verdict(op):
            watched.add(op.inputs[0])
    watched, finite, doubted = set(filter(is_readable, watched)), set(), set()
    is_step = any(map(_is_verdict, subject.ops))
    while True:
        trail = _Trail(Watcher(subject, watched), finite)
        blames = trail.results()
        faults = [blame for blame in blames if not _is_meant(blame, is_step)]
        first = min(faults, key=lambda blame: (blame.idle, blame.origin.time), default=None)
        doubts = {value for blame in ([first] if first else blames) for value in blame.doubts}
        doubts = set(filter(is_readable, doubts - subject.copies))
        if doubts <= watched | doubted:
            worst = first or _merged([Seen(None, b) for b in blames if b.origin.is_constant]).blame
            return worst and worst.origin
        # What was finite needs no reading again, and XLA then drops the code that only it needs.
        doubted |= doubts
        finite |= watched - trail.bad
        watched = doubted | (watched & trail.bad)


def _is_meant(blame: Blame, is_step: bool) -> bool:
    """Whether it is a constant, or an inf that a step only hands back, such as a mask."""
    handed_back = blame.idle and blame.kind != Kind.NAN and blame.origin.op is None
    return blame.origin.is_constant or (is_step and handed_back)


def _is_verdict(op: Op) -> bool:
    return op.name == "ne" and VERDICT in str(op.name_stack)


class _Trail:
    """One run, and the walk through its log. The values in `finite` are known to be so."""

    def __init__(self, watcher: Watcher, finite: set[Value]) -> None:
        self.watcher, self.subject, self.finite = watcher, watcher.subject, finite
        self.clock, self.verdicts = itertools.count(), []
        self.bad: set[Value] = set()

    def results(self) -> list[Blame]:
        program = self.subject.program
        outputs = self._run(program, self.watcher.log(), [Seen()] * len(program.inputs), ())
        skips = [seen.blame._replace(idle=False) for seen in self.verdicts if seen.blame]
        return [seen.blame for seen in outputs if seen.blame] + skips

    def _run(self, program: Program, log: Any, inputs: Sequence[Seen], turns: Turns) -> list[Seen]:
        held = dict(zip(program.inputs, inputs, strict=True))
        for value, x in program.constants.items():
            is_number = not value.aval.shape and is_readable(value)
            held[value] = self._entered(value, peak_of_scalar(x)) if is_number else Seen()
        for value, peak in zip(self.watcher.entries(program), log, strict=False):
            if turns and value not in program.constants:
                held[value] = self._checked(
                    turns[-1][0], value, int(peak), [held[value]], [], turns
                )
            else:
                held[value] = self._entered(value, int(peak))
        for op, records, peaks in self.watcher.parts(program, log):
            given = [_read_by(op, held[value], turns) for value in op.inputs]
            if _is_verdict(op):
                self.verdicts.append(given[0])
            if peaks and op.name == "select_n":
                taken = [
                    x if kind(peak) else Seen() for x, peak in zip(given[1:], peaks, strict=True)
                ]
                held[op.outputs[0]] = self._checked(
                    op, op.outputs[0], max(peaks), taken, given, turns
                )
                continue
            inner = self._call(op, records, given, turns) if op.bodies else None
            read = dict(zip(self.watcher.peaks(op), peaks, strict=True))
            for i, value in enumerate(op.outputs):
                own = [inner[i]] if inner else given if operands(op, i) is op.inputs else [given[i]]
                if value in read:
                    held[value] = self._checked(op, value, read[value], own, given, turns)
                else:
                    held[value] = self._unchecked(op, value, own)
        return [held[value] for value in program.outputs]

    def _call(self, op: Op, records: list[Any], given: list[Seen], turns: Turns) -> list[Seen]:
        """What the bodies of `op` return."""
        body = op.bodies[-1]
        given = given[len(given) - len(body.inputs) :]
        if op.name not in LOOPS:  # The devices of a `shard_map` may have taken different branches.
            ran = [(b, row[1:]) for b, (row,) in zip(steps(op), records, strict=True) if row[0]]
            each = [self._run(b, log, given, (*turns, (op, 0))) for b, log in ran]
            return [_merged(results) for results in zip(*each, strict=True)]
        span, rows = carries(op), records[0]
        rows = np.unique(rows[:-1], axis=0) if op.name == "while" else rows  # This sorts by turn.
        rows = rows[:: -1 if op.eqn.params.get("reverse") else 1]
        sliced = zip(body.inputs[span.stop :], given[span.stop :], strict=True)
        xs = [self._unchecked(op, value, [x]) for value, x in sliced]
        shared, carry = given[: span.start], given[span.start : span.stop]
        stacked = [Seen()] * (len(op.outputs) - len(span))
        rows = rows[rows[:, 0] > 0]
        # A turn in which no value changed its kind tells nothing new.
        is_news = np.r_[True, np.diff(kinds(rows), axis=0).any(axis=1)][: len(rows)]
        for row in rows[is_news]:
            inputs = [*shared, *(Seen(None, x.blame) for x in carry), *xs]
            outputs = self._run(body, row[1:], inputs, (*turns, (op, int(row[0]) - 1)))
            carry = outputs[: len(span)]
            stacked = list(map(_merged, zip(stacked, outputs[len(span) :], strict=True)))
        return [*carry, *stacked]

    def _entered(self, value: Value, peak: int) -> Seen:
        """An argument or a constant."""
        if not kind(peak):
            return Seen(peak)
        self.bad.add(value)
        time = -1 if value in self.subject.names else math.inf
        return Seen(peak, Blame(Origin(time, value, peak), kind(peak), idle=True))

    def _unchecked(self, op: Op, value: Value, given: list[Seen]) -> Seen:
        """A value that this run did not read."""
        if value in self.finite or not self.subject.holds_floats(value):
            return Seen()
        peak, blame = _merged(given)
        if value in self.subject.copies:
            return Seen(peak, blame)
        if blame and not (blame.kind == Kind.NAN and op.name in _KEEP_NAN):
            blame = blame._replace(doubts=blame.doubts | {value})
        return Seen(None, blame and blame._replace(idle=blame.idle and op.name not in _SUMS))

    def _checked(
        self, op: Op, value: Value, peak: int, own: list[Seen], given: list[Seen], turns: Turns
    ) -> Seen:
        """A value that was read. `own` is what may have passed an inf or a NaN on to it."""
        if not (now := kind(peak)):
            return Seen(peak)
        self.bad.add(value)
        fits = lambda then: (
            then == now or (then != Kind.NAN and (now == Kind.NAN or op.name not in _KEEP_SIGN))
        )
        blame = _merged([x for x in own if x.blame and fits(x.blame.kind)]).blame
        if blame and not blame.idle:
            return Seen(peak, blame._replace(kind=now))
        is_known = lambda source: source in self.finite or source in self.watcher.watched
        doubts = frozenset(self.subject.upstream([value], is_known))
        if blame:
            idle, origin = blame.kind == now and op.name not in _SUMS, blame.origin
            # A NaN in an array that the function closes over is bad data, and no mask.
            is_data = now == Kind.NAN and origin.value.aval.ndim
            if not origin.is_constant or (idle and not is_data):
                return Seen(peak, Blame(origin, now, idle, doubts | blame.doubts))
            doubts |= blame.doubts
        inputs = tuple(x.peak for x in given)
        origin = Origin(next(self.clock), value, peak, op, turns, inputs, blame and blame.origin)
        return Seen(peak, Blame(origin, now, now == Kind.MINUS_INF and not blame, doubts))


def _read_by(op: Op, seen: Seen, turns: Turns) -> Seen:
    """`seen`, with `op` noted as the place of a constant that no op has read yet."""
    if not (seen.blame and seen.blame.origin.is_constant and seen.blame.origin.op is None):
        return seen
    return Seen(
        seen.peak, seen.blame._replace(origin=seen.blame.origin._replace(op=op, turns=turns))
    )


def _merged(several: Sequence[Seen]) -> Seen:
    """What holds of a value that has the elements of all of these."""
    peaks, blames = [x.peak for x in several], [x.blame for x in several if x.blame]
    rank = lambda b: (b.origin.is_constant, -b.kind, b.idle, b.origin.time)
    peak = None if None in peaks else max(filter(None, peaks), default=0)
    return Seen(peak, min(blames, key=rank, default=None))
