"""Run a program on the device, and collect the peaks of some of its values into a vector, the log.

A program's log starts with the peaks of its inputs and constants, and then has a part for each op.
That part has a record for each time that a body of the op may run, and then the readings of the
op's results. A record is a number and the body's log. The number is 0 if the body did not run, and
otherwise 1 plus the turn of the loop.
"""

import functools
from collections.abc import Iterator, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.jaxprs import as_body, bind
from optx._base.meshes import fetched
from optx._base.numerics import varying_along
from optx._inspect.watch import readings
from optx._inspect.watch.subject import Subject, carries, result_bodies
from optx.amp._cast.policy import HALVES
from optx.amp._cast.program import Op, Program, Value

# A `while` loop may take any number of turns, so its log cannot have a record for each. The log
# keeps this many of the latest turns in which some value changed its kind, this many of the latest
# turns in which some value was worse than ever before, and the maximum over all turns.
_KEPT_TURNS = 16


class Watcher:
    """One run of a subject, which reads some of its values.

    Args:
        subject: The program and its arguments.
        detailed: The values whose peaks are read.
        rough: The values whose peaks are read without a position, which compiles faster.
        underflow: Whether to also read the share of each watched result that underflows.
    """

    def __init__(
        self,
        subject: Subject,
        detailed: Set[Value],
        *,
        rough: Set[Value] = frozenset(),
        underflow: bool = False,
    ) -> None:
        self.subject, self.detailed, self.underflow = subject, detailed, underflow
        self.watched = detailed | rough
        self.size = functools.cache(self._size)

    def jitted(self) -> Any:
        """The program as a function of the subject's arrays, which returns only the log."""
        program, arrays = self.subject.program, self.subject.arrays
        return jax.jit(
            lambda *xs: _joined(self._run(program, dict(zip(arrays, xs, strict=True)))[1])
        )

    def log(self) -> np.ndarray:
        return fetched(self.jitted()(*self.subject.arrays.values()))

    def watched_inputs(self, program: Program) -> list[Value]:
        """The inputs and constants whose peaks start the log of `program`."""
        return [v for v in (*program.inputs, *program.constants) if v in self.watched]

    def read_at(self, op: Op) -> list[Value]:
        """The values whose peaks are logged at `op`."""
        if self.reads_each_case(op):
            return op.inputs[1:]
        return [value for value in op.outputs if value in self.watched]

    def reads_each_case(self, op: Op) -> bool:
        """Whether `op` is a `where` that logs the peak of what it takes from each operand."""
        return op.name == "select_n" and op.outputs[0] in self.detailed

    def parts(self, program: Program, log: np.ndarray) -> Iterator[tuple[Op, list[Any], list[int]]]:
        """Each op, with a matrix of records for each of its bodies, and its results' readings."""
        end = len(self.watched_inputs(program))
        for op in program.ops:
            records = []
            for body in result_bodies(op):
                shape = _turns(op), 1 + self.size(body)
                records.append(log[end : (end := end + shape[0] * shape[1])].reshape(shape))
            yield op, records, log[end : (end := end + self._count(op))].tolist()

    def _logs_underflow(self, op: Op) -> bool:
        return self.underflow and op.name in readings.CAN_UNDERFLOW and bool(self.read_at(op))

    def _count(self, op: Op) -> int:
        return len(self.read_at(op)) + 2 * self._logs_underflow(op)

    def _shares(self, program: Program, positions: np.ndarray) -> Iterator[int]:
        """Where each share of underflow lies, given the positions of the program's whole log."""
        for op, records, of_op in self.parts(program, positions):
            for body, matrix in zip(result_bodies(op), records, strict=True):
                for record in matrix:
                    yield from self._shares(body, record[1:])
            if self._logs_underflow(op):
                yield of_op[-2]

    def _size(self, program: Program) -> int:
        inner = lambda op: _turns(op) * sum(1 + self.size(body) for body in result_bodies(op))
        return len(self.watched_inputs(program)) + sum(
            self._count(op) + inner(op) for op in program.ops
        )

    def _run(self, program: Program, given: dict[Value, Any]) -> tuple[list[Any], list[Any]]:
        """The outputs of `program`, and the pieces of its log."""
        held = program.constants | given
        log = [self._peak(value, held[value]) for value in self.watched_inputs(program)]
        for op in program.ops:
            inputs = [held[value] for value in op.inputs]
            with op.eqn.ctx.manager:
                outputs, records = (
                    self._call(op, inputs) if op.bodies else (bind(op.eqn, inputs), [])
                )
                for value, y in zip(op.outputs, outputs, strict=True):
                    held[value] = _rounded(y) if value in self.watched else y
                log += [*records, *self._readings(op, inputs, held)]
        return [held[value] for value in program.outputs], log

    def _readings(self, op: Op, inputs: list[Any], held: dict[Value, Any]) -> list[Any]:
        if op in self.subject.marks.verdicts:
            return [readings.of_verdict(inputs[0]) for _ in self.read_at(op)]
        if self.reads_each_case(op):
            return list(map(readings.peak, _each_case_alone(inputs[0], inputs[1:])))
        peaks = [self._peak(value, held[value]) for value in self.read_at(op)]
        if self._logs_underflow(op):
            peaks.append(readings.underflow(op, inputs, held[op.outputs[0]]))
        return peaks

    def _peak(self, value: Value, x: Any) -> Any:
        return readings.peak(x) if value in self.detailed else readings.rough_peak(x)

    def _record(self, body: Program, inputs: Sequence[Any], turn: Any = 0) -> tuple[list[Any], Any]:
        outputs, log = self._run(body, dict(zip(body.inputs, inputs, strict=True)))
        return outputs, _joined([jnp.asarray(turn + 1, np.uint32), *log])

    def _blank(self, body: Program) -> jax.Array:
        """The record of a body that did not run."""
        return _joined([jnp.zeros(1 + self.size(body), np.uint32)])

    def _call(self, op: Op, inputs: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        """The results of an op that has bodies, and its records."""
        params = op.eqn.params
        special = {"scan": self._scan, "while": self._while, "cond": self._cond}
        if run := (special | {"shard_map": self._shard_map}).get(op.name):
            return run(op, inputs)
        if params.get("differentiated") and params.get("prevent_cse"):
            inputs = xla.unhoisted(inputs, jnp.zeros(()))  # A checkpoint must still save memory.
        outputs, record = self._record(
            op.bodies[0], _with_shardings(inputs, params.get("in_shardings"))
        )
        return _with_shardings(outputs, params.get("out_shardings")), [record]

    def _scan(self, op: Op, inputs: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        span = carries(op)
        shared, first = inputs[: span.start], inputs[span.start : span.stop]

        def step(carry: list[Any], xs: Any) -> Any:
            outputs, record = self._record(op.bodies[0], [*shared, *carry, *xs[0]], xs[1])
            return outputs[: len(span)], (outputs[len(span) :], record)

        xs = inputs[span.stop :], jnp.arange(_turns(op), dtype=np.uint32)
        carry, (stacked, records) = lax.scan(step, first, xs, reverse=op.eqn.params["reverse"])
        return [*carry, *stacked], [records]

    def _while(self, op: Op, inputs: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        test, body = op.bodies
        split, start = len(inputs) - len(body.inputs), len(inputs) - len(op.outputs)
        continues = lambda carry: self._record(test, [*inputs[:split], *carry])[0][0]

        def step(state: Any) -> Any:
            carry, kept, merged = state
            new, record = self._record(body, [*inputs[split:start], *carry], merged[0])
            if test.outputs[0].aval.ndim:  # Under `vmap`, some runs may have finished.
                running = continues(carry)
                along = lambda x: lax.broadcast_in_dim(running, x.shape, range(running.ndim))
                new = [lax.select(along(y), y, x) for y, x in zip(new, carry, strict=True)]
            now, is_first = readings.kinds(record), merged[0] == 0
            reasons_to_keep = now != readings.kinds(kept[0][-1]), now > readings.kinds(merged)
            kept = [
                jnp.where(is_first | flags.any(), jnp.vstack([rows[1:], record]), rows)
                for flags, rows in zip(reasons_to_keep, kept, strict=True)
            ]
            return new, kept, jnp.maximum(merged, record)

        blank = self._blank(body)
        first = inputs[start:], [jnp.tile(blank, (_KEPT_TURNS, 1))] * 2, blank
        outputs, kept, merged = lax.while_loop(lambda s: jnp.any(continues(s[0])), step, first)
        return outputs, [*kept, merged]

    def _cond(self, op: Op, inputs: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        def branch(taken: Program, *xs: Any) -> list[Any]:
            outputs, record = self._record(taken, xs)
            return [
                *outputs,
                _joined([record if b is taken else self._blank(b) for b in op.bodies]),
            ]

        avals = [value.aval for value in op.bodies[0].inputs]
        branches = tuple(as_body(functools.partial(branch, body), avals) for body in op.bodies)
        *outputs, records = bind(op.eqn, inputs, branches=branches)
        return outputs, [records]

    def _shard_map(self, op: Op, inputs: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        params = op.eqn.params
        axes, specs = params["newly_manual_axes"], (*params["out_specs"], jax.P())

        def on_device(*xs: Any) -> tuple[Any, ...]:
            outputs, record = self._record(op.bodies[0], xs)
            found = self._shares(op.bodies[0], np.arange(1, len(record))) if self.underflow else ()
            return *outputs, readings.pooled(record, np.fromiter(found, int), tuple(sorted(axes)))

        same = {name: params[name] for name in ("mesh", "in_specs", "check_vma")}
        *outputs, record = jax.shard_map(on_device, out_specs=specs, axis_names=axes, **same)(
            *inputs
        )
        return outputs, [record]


def _rounded(x: Any) -> Any:
    """`x`, such that XLA cannot skip its rounding for one reader and keep it for another."""
    dtype = jax.typeof(x).dtype
    return xla.pinned(x) if dtype in HALVES else xla.unmerged(x) if dtype.itemsize == 1 else x


def _each_case_alone(which: Any, cases: list[Any]) -> list[jax.Array]:
    """For each case of a `where`, the result if all the other cases were zero."""
    only = lambda i: [x if j == i else jnp.zeros_like(x) for j, x in enumerate(cases)]
    return [lax.select_n(which, *only(i)) for i in range(len(cases))]


def _turns(op: Op) -> int:
    """How many records the log has for each body of `op`."""
    return {"scan": op.eqn.params.get("length", 0), "while": 2 * _KEPT_TURNS + 1}.get(op.name, 1)


def _joined(log: list[Any]) -> jax.Array:
    """The pieces of a log as one vector, whose type is the same anywhere in a `shard_map`."""
    is_rough = [isinstance(x, readings.RoughPeak) for x in log]
    pieces = [(x.rank if rough else x).ravel() for x, rough in zip(log, is_rough, strict=True)]
    vector = jnp.concatenate(pieces or [np.zeros(0, np.uint32)])
    if any(is_rough):
        mask = np.repeat(is_rough, [piece.size for piece in pieces])
        vector = jnp.where(mask, readings.as_peaks(vector), vector)
    return varying_along(vector, jax.sharding.get_abstract_mesh().manual_axes)


def _with_shardings(arrays: list[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """The arrays, with the shardings that a `jit` asked for."""
    place = lambda x, s: jax.device_put(x, s) if isinstance(s, jax.sharding.Sharding) else x
    return list(map(place, arrays, shardings)) if shardings else arrays
