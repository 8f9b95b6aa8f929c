"""Run a program on the device, and collect the peaks of some of its values into a vector, the log.

A program's log has the peaks of its inputs and constants, and then a part for each op. That part
has a record for each time that a body of the op may run, and then the op's own readings. A record
is a number and the body's log. The number is 0 if the body did not run, and else 1 plus the turn.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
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
from optx._inspect.watch.subject import Subject, carries, steps
from optx.amp._cast.policy import HALVES
from optx.amp._cast.program import Op, Program, Value

# A `while` loop may take any number of turns. It keeps so many records of the latest turns in which
# some value changed its kind, as many in which one was worse than ever, and the maximum of all.
_KEPT_TURNS = 16


class Watcher:
    """Reads the values in `watched`, and with `underflow` also what their ops flush to zero."""

    def __init__(
        self, subject: Subject, watched: Collection[Value], underflow: bool = False
    ) -> None:
        self.subject, self.watched, self.underflow = subject, watched, underflow
        self.size = functools.cache(self._size)

    def jitted(self) -> Any:
        """The program as a function of the subject's arrays, which returns only the log."""
        program, arrays = self.subject.program, self.subject.arrays
        return jax.jit(
            lambda *xs: _joined(self._run(program, dict(zip(arrays, xs, strict=True)))[1])
        )

    def log(self) -> np.ndarray:
        return fetched(self.jitted()(*self.subject.arrays.values()))

    def entries(self, program: Program) -> list[Value]:
        return [v for v in (*program.inputs, *program.constants) if v in self.watched]

    def peaks(self, op: Op) -> list[Value]:
        """The values whose peaks `op` logs. A `where` logs what it takes from each operand."""
        results = [value for value in op.outputs if value in self.watched]
        return op.inputs[1:] if results and op.name == "select_n" else results

    def parts(self, program: Program, log: np.ndarray) -> Iterator[tuple[Op, list[Any], list[int]]]:
        """Each op, with a matrix of records for each of its bodies, and its own readings."""
        end = len(self.entries(program))
        for op in program.ops:
            records = []
            for body in steps(op):
                shape = _turns(op), 1 + self.size(body)
                records.append(log[end : (end := end + shape[0] * shape[1])].reshape(shape))
            yield op, records, log[end : (end := end + self._count(op))].tolist()

    def _logs_underflow(self, op: Op) -> bool:
        return self.underflow and op.name in readings.CAN_UNDERFLOW and bool(self.peaks(op))

    def _count(self, op: Op) -> int:
        return len(self.peaks(op)) + 2 * self._logs_underflow(op)

    def _shares(self, program: Program, positions: np.ndarray) -> Iterator[int]:
        """Where each share of underflow lies, given the positions of the program's whole log."""
        for op, records, of_op in self.parts(program, positions):
            for body, matrix in zip(steps(op), records, strict=True):
                for record in matrix:
                    yield from self._shares(body, record[1:])
            if self._logs_underflow(op):
                yield of_op[-2]

    def _size(self, program: Program) -> int:
        inner = lambda op: _turns(op) * sum(1 + self.size(body) for body in steps(op))
        return len(self.entries(program)) + sum(self._count(op) + inner(op) for op in program.ops)

    def _run(self, program: Program, given: dict[Value, Any]) -> tuple[list[Any], list[Any]]:
        held = program.constants | given
        log = [readings.peak(held[value]) for value in self.entries(program)]
        for op in program.ops:
            inputs = [held[value] for value in op.inputs]
            with op.eqn.ctx.manager:
                outputs, records = (
                    self._call(op, inputs) if op.bodies else (bind(op.eqn, inputs), [])
                )
                for value, y in zip(op.outputs, outputs, strict=True):
                    held[value] = _rounded(y) if value in self.watched else y
                seen = [held[value] for value in self.peaks(op)]
                if seen and op.name == "select_n":
                    seen = _each_alone(inputs[0], seen)
                log += [*records, *map(readings.peak, seen)]
                if self._logs_underflow(op):
                    log.append(readings.underflow(op, inputs, seen[0]))
        return [held[value] for value in program.outputs], log

    def _record(self, body: Program, inputs: Sequence[Any], turn: Any = 0) -> tuple[list[Any], Any]:
        outputs, log = self._run(body, dict(zip(body.inputs, inputs, strict=True)))
        return outputs, _joined([jnp.asarray(turn + 1, np.uint32), *log])

    def _blank(self, body: Program) -> jax.Array:
        return _joined([jnp.zeros(1 + self.size(body), np.uint32)])

    def _call(self, op: Op, inputs: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        """The results of an op that has bodies, and its records."""
        params = op.eqn.params
        special = {"scan": self._scan, "while": self._while, "cond": self._cond}
        if run := (special | {"shard_map": self._shard_map}).get(op.name):
            return run(op, inputs)
        if params.get("differentiated") and params.get("prevent_cse"):
            inputs = xla.unhoisted(inputs, jnp.zeros(()))  # A checkpoint must still save memory.
        outputs, record = self._record(op.bodies[0], _placed(inputs, params.get("in_shardings")))
        return _placed(outputs, params.get("out_shardings")), [record]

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
        goes_on = lambda carry: self._record(test, [*inputs[:split], *carry])[0][0]

        def step(state: Any) -> Any:
            carry, kept, merged = state
            new, record = self._record(body, [*inputs[split:start], *carry], merged[0])
            if test.outputs[0].aval.ndim:  # Under `vmap`, some lanes may have finished.
                lanes = goes_on(carry)
                along = lambda x: lax.broadcast_in_dim(lanes, x.shape, range(lanes.ndim))
                new = [lax.select(along(y), y, x) for y, x in zip(new, carry, strict=True)]
            now, is_first = readings.kinds(record), merged[0] == 0
            news = now != readings.kinds(kept[0][-1]), now > readings.kinds(merged)
            kept = [
                jnp.where(is_first | flags.any(), jnp.vstack([rows[1:], record]), rows)
                for flags, rows in zip(news, kept, strict=True)
            ]
            return new, kept, jnp.maximum(merged, record)

        blank = self._blank(body)
        first = inputs[start:], [jnp.tile(blank, (_KEPT_TURNS, 1))] * 2, blank
        outputs, kept, merged = lax.while_loop(lambda s: jnp.any(goes_on(s[0])), step, first)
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


def _each_alone(which: Any, cases: list[Any]) -> list[jax.Array]:
    """For each case of a `where`, the result if all the other cases were zero."""
    only = lambda i: [x if j == i else jnp.zeros_like(x) for j, x in enumerate(cases)]
    return [lax.select_n(which, *only(i)) for i in range(len(cases))]


def _turns(op: Op) -> int:
    return {"scan": op.eqn.params.get("length", 0), "while": 2 * _KEPT_TURNS + 1}.get(op.name, 1)


def _joined(log: list[Any]) -> jax.Array:
    """One vector, which has the same type wherever it is made in a `shard_map`."""
    vector = jnp.concatenate([x.ravel() for x in log] or [np.zeros(0, np.uint32)])
    return varying_along(vector, jax.sharding.get_abstract_mesh().manual_axes)


def _placed(arrays: list[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """The arrays, with the shardings that a `jit` asked for."""
    place = lambda x, s: jax.device_put(x, s) if isinstance(s, jax.sharding.Sharding) else x
    return list(map(place, arrays, shardings)) if shardings else arrays
