"""Follow each inf or NaN through the log of one run, from where it began to a result.

A value that is not finite inherits the blame of an input that can explain it. If no input can, the
op that made the value is an origin. Where the run did not read enough values to be sure of that,
the blame lists the values that the next run should read.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optx._base.jaxprs import words
from optx._inspect.watch.readings import Kind, kind, kinds, peak_of_scalar
from optx._inspect.watch.subject import carries, is_readable, operands, result_bodies
from optx._inspect.watch.watcher import Watcher
from optx.amp._cast.bodies import LOOPS
from optx.amp._cast.policy import EXACT, WHITE
from optx.amp._cast.program import Op, Program, Value

_SUMS = WHITE | words("reduce_sum reduce_window_sum cumsum psum psum_invariant reduce_scatter")
# These ops never turn a -inf, such as a mask's, into an inf. If one returns an inf, it overflowed.
_KEEP_SIGN = EXACT | words("select_n add add_any max min convert_element_type reduce_sum exp exp2")
# A NaN in any operand of these ops is in their result too. Any other op may drop a NaN.
_KEEP_NAN = _SUMS | words("""
    add add_any sub mul div neg abs square integer_pow sqrt rsqrt exp log log1p tanh logistic erf
    sin cos convert_element_type reduce_precision
""")

# The ops whose bodies enclose a place, outermost first. A loop comes with the number of its turn.
Turns = tuple[tuple[Op, int], ...]


class Origin(NamedTuple):
    """Where an inf or a NaN began: at an op, in an argument, or else as a constant."""

    time: float  # Orders the origins. It is -1 for an argument, and inf for a constant.
    value: Value
    peak: int
    op: Op | None = None  # For a constant, this is the first op that reads the constant.
    turns: Turns = ()
    inputs: tuple[int | None, ...] = ()  # The peaks of the op's inputs, where they are known.
    constant: "Origin | None" = None  # The non-finite constant that the op took in, if any.

    @property
    def is_constant(self) -> bool:
        return self.time == math.inf


class Blame(NamedTuple):
    """What is known of the worst elements of a value that is not finite."""

    origin: Origin
    kind: Kind
    # Whether those elements have only been passed along so far, as the -inf of a mask is. No sum
    # has taken them in, and they have kept their kind.
    is_passive: bool
    doubts: frozenset[Value] = frozenset()  # The values to read in order to be sure of the origin.


class Known(NamedTuple):
    """What a run shows of one value. The peak is None if the value was not read."""

    peak: int | None = None
    blame: Blame | None = None


class Trail:
    """One run of a `Watcher`, and the walk through its log.

    Args:
        watcher: The run.
        finite: The values that earlier runs found to be finite.
        earlier: The peaks that earlier runs read of values that are not finite.

    Attributes:
        peaks: The peak of each value that this walk found not to be finite.
        has_skipped: Whether a chain has skipped a step.
        has_failed_value_test: Whether the cause of a skip is among `Marks.value_tests`.
    """

    def __init__(self, watcher: Watcher, finite: set[Value], earlier: Mapping[Value, int]) -> None:
        self.watcher, self.subject, self.marks = watcher, watcher.subject, watcher.subject.marks
        self.finite, self.earlier = finite, earlier
        self.peaks: dict[Value, int] = {}
        self.has_skipped = self.has_failed_value_test = False
        self.clock = itertools.count()
        self.causes_of_skips: list[Blame] = []
        # A value that the guard tests is to blame only if the verdict says that such a test failed.
        # For example, a stage's update means nothing while an accumulation window is still open.
        self.awaiting_verdict: list[Blame] = []

    def blames(self, unread: set[Value]) -> list[Blame]:
        """The blames of the causes of skips, and of the bad results other than those `unread`."""
        program = self.subject.program
        outputs = self._walk(program, self.watcher.log(), [Known()] * len(program.inputs), ())
        results = (
            x for value, x in zip(program.outputs, outputs, strict=True) if value not in unread
        )
        return self.causes_of_skips + [result.blame for result in results if result.blame]

    def _walk(
        self, program: Program, log: Any, inputs: Sequence[Known], turns: Turns
    ) -> list[Known]:
        """What is known of the outputs of `program`, given its part of the log."""
        known = dict(zip(program.inputs, inputs, strict=True))
        for value, x in program.constants.items():
            is_number = not value.aval.shape and is_readable(value)
            known[value] = self._given(value, peak_of_scalar(x)) if is_number else Known()
        for value, peak in zip(self.watcher.watched_inputs(program), log, strict=False):
            if turns and value not in program.constants:
                known[value] = self._read(turns[-1][0], value, int(peak), [known[value]], [], turns)
            else:
                known[value] = self._given(value, int(peak))
        for op, records, peaks in self.watcher.parts(program, log):
            given = [_with_first_reader(known[value], op, turns) for value in op.inputs]
            self._note_tests(op, dict(zip(op.inputs, given, strict=True)), program)
            outputs = self._outputs(op, records, peaks, given, turns)
            known.update(zip(op.outputs, outputs, strict=True))
        return [known[value] for value in program.outputs]

    def _outputs(
        self, op: Op, records: list[Any], peaks: list[int], given: list[Known], turns: Turns
    ) -> list[Known]:
        """What is known of the outputs of `op`."""
        if op in self.marks.verdicts:
            self._note_verdict(op, peaks[0] if peaks else self.earlier.get(op.outputs[0], 0))
            return [Known()]
        if self.watcher.reads_each_case(op):
            taken = [x if kind(peak) else Known() for x, peak in zip(given[1:], peaks, strict=True)]
            return [self._read(op, op.outputs[0], max(peaks), taken, given, turns)]
        from_bodies = self._walk_bodies(op, records, given, turns) if op.bodies else None
        read = dict(zip(self.watcher.read_at(op), peaks, strict=True))
        outputs = []
        for i, value in enumerate(op.outputs):
            if from_bodies:
                sources = [from_bodies[i]]
            else:
                sources = given if operands(op, i) is op.inputs else [given[i]]
            if (peak := read.get(value, self.earlier.get(value))) is None:
                outputs.append(self._unread(op, value, sources))
                continue
            output = self._read(op, value, peak, sources, given, turns)
            # A rough reading of a `where` does not say which of its operands was bad.
            outputs.append(_doubting(output, value) if op.name == "select_n" else output)
        return outputs

    def _note_tests(self, op: Op, given: dict[Value, Known], program: Program) -> None:
        """Remember the blames of the values that `op` tests for the guard."""
        if op in self.marks.gradient_tests and (blame := given[op.inputs[0]].blame):
            self.causes_of_skips.append(blame._replace(is_passive=False))
        for value in filter(self._has_reading, self.marks.value_tests.get(op, ())):
            # A constant that only the test reads is a part of the test, like the inf of `x < inf`.
            if (blame := given[value].blame) and not (
                value in program.constants and blame.kind != Kind.NAN
            ):
                self.awaiting_verdict.append(blame)

    def _note_verdict(self, op: Op, reading: int) -> None:
        if not kind(reading):
            return
        self.peaks[op.outputs[0]] = reading
        self.has_skipped = True
        if kind(reading) == Kind.NAN:
            self.has_failed_value_test = True
            self.causes_of_skips += map(self._as_cause_of_skip, self.awaiting_verdict)

    def _as_cause_of_skip(self, blame: Blame) -> Blame:
        """A constant that causes a skip is a fault, and the line that writes it is its origin."""
        if not blame.origin.is_constant:
            return blame
        origin = blame.origin._replace(time=next(self.clock), constant=blame.origin)
        return blame._replace(origin=origin, is_passive=blame.kind != Kind.NAN)

    def _walk_bodies(
        self, op: Op, records: list[Any], given: list[Known], turns: Turns
    ) -> list[Known]:
        """What is known of the values that the bodies of `op` return."""
        body = op.bodies[-1]
        given = given[len(given) - len(body.inputs) :]
        if op.name not in LOOPS:  # The devices of a `shard_map` may have taken different branches.
            logs = zip(result_bodies(op), records, strict=True)
            ran = [(branch, row[1:]) for branch, (row,) in logs if row[0]]
            each = [self._walk(branch, log, given, (*turns, (op, 0))) for branch, log in ran]
            return [_merged(results) for results in zip(*each, strict=True)]
        span, rows = carries(op), records[0]
        rows = np.unique(rows[:-1], axis=0) if op.name == "while" else rows  # This sorts by turn.
        rows = rows[:: -1 if op.eqn.params.get("reverse") else 1]
        sliced = zip(body.inputs[span.stop :], given[span.stop :], strict=True)
        slices = [self._unread(op, value, [x]) for value, x in sliced]
        shared, carry = given[: span.start], given[span.start : span.stop]
        stacked = [Known()] * (len(op.outputs) - len(span))
        rows = rows[rows[:, 0] > 0]
        # A turn in which no value changed its kind tells nothing new.
        has_changed = np.r_[True, np.diff(kinds(rows), axis=0).any(axis=1)][: len(rows)]
        for row in rows[has_changed]:
            before = len(self.awaiting_verdict)
            inputs = [*shared, *(Known(None, x.blame) for x in carry), *slices]
            outputs = self._walk(body, row[1:], inputs, (*turns, (op, int(row[0]) - 1)))
            del self.awaiting_verdict[before:]  # A later verdict says nothing of this turn's tests.
            carry = outputs[: len(span)]
            stacked = list(map(_merged, zip(stacked, outputs[len(span) :], strict=True)))
        return [*carry, *stacked]

    def _given(self, value: Value, peak: int) -> Known:
        """An argument or a constant that was read."""
        if not kind(peak):
            return Known(peak)
        self.peaks[value] = peak
        time = -1 if value in self.subject.names else math.inf
        return Known(peak, Blame(Origin(time, value, peak), kind(peak), is_passive=True))

    def _unread(self, op: Op, value: Value, sources: list[Known]) -> Known:
        """A value that was not read. Until it is, it is assumed to keep its sources' blame."""
        if value in self.finite or not self.subject.holds_floats(value):
            return Known()
        peak, blame = _merged(sources)
        if value in self.subject.copies:
            return Known(peak, blame)
        if not blame:
            return Known()
        blame = blame._replace(is_passive=blame.is_passive and op.name not in _SUMS)
        is_certain = blame.kind == Kind.NAN and op.name in _KEEP_NAN
        return Known(None, blame) if is_certain else _doubting(Known(None, blame), value)

    def _read(
        self,
        op: Op,
        value: Value,
        peak: int,
        sources: list[Known],
        given: list[Known],
        turns: Turns,
    ) -> Known:
        """A value that was read. `sources` are those inputs that can pass an inf or a NaN to it."""
        if not (now := kind(peak)):
            return Known(peak)
        self.peaks[value] = peak

        def can_explain(before: Kind) -> bool:
            can_change = before != Kind.NAN and (now == Kind.NAN or op.name not in _KEEP_SIGN)
            return before == now or can_change

        blame = worst_of([x.blame for x in sources if x.blame and can_explain(x.blame.kind)])
        if blame and not blame.is_passive:
            return Known(peak, blame._replace(kind=now))
        doubts = frozenset(self.subject.upstream([value], self._has_reading))
        if blame:
            is_passive, origin = blame.kind == now and op.name not in _SUMS, blame.origin
            doubts |= blame.doubts
            # A NaN in an array that the function closes over is bad data, and is not a mask.
            is_data = now == Kind.NAN and origin.value.aval.ndim
            if not origin.is_constant or (is_passive and not is_data):
                return Known(peak, Blame(origin, now, is_passive, doubts))
        inputs = tuple(x.peak for x in given)
        origin = Origin(next(self.clock), value, peak, op, turns, inputs, blame and blame.origin)
        # A new -inf may be a mask, as the logarithm of a zero probability is.
        return Known(peak, Blame(origin, now, now == Kind.MINUS_INF and not blame, doubts))

    def _has_reading(self, value: Value) -> bool:
        return value in self.finite or value in self.earlier or value in self.watcher.watched


def worst_of(blames: Sequence[Blame]) -> Blame | None:
    """The blame that best explains a value which holds the elements of several values."""
    rank = lambda b: (b.origin.is_constant, -b.kind, b.is_passive, b.origin.time)
    return min(blames, key=rank, default=None)


def _merged(several: Sequence[Known]) -> Known:
    """What is known of a value that holds the elements of all of these values."""
    peaks = [x.peak for x in several]
    peak = None if None in peaks else max(filter(None, peaks), default=0)
    return Known(peak, worst_of([x.blame for x in several if x.blame]))


def _doubting(known: Known, value: Value) -> Known:
    """`known`, with a request to read `value` in detail if it is not finite."""
    blame = known.blame
    return known._replace(blame=blame and blame._replace(doubts=blame.doubts | {value}))


def _with_first_reader(known: Known, op: Op, turns: Turns) -> Known:
    """`known`. If it is a constant that no op has read yet, `op` becomes the constant's place."""
    blame = known.blame
    if not (blame and blame.origin.is_constant and blame.origin.op is None):
        return known
    return known._replace(blame=blame._replace(origin=blame.origin._replace(op=op, turns=turns)))
