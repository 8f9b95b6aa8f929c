"""A table of how much of its dtype's range each op uses."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optx._inspect.watch.readings import largest
from optx._inspect.watch.subject import Subject, is_readable, result_bodies
from optx._inspect.watch.watcher import Watcher
from optx.amp._cast.bodies import LOOPS
from optx.amp._cast.policy import EXACT
from optx.amp._cast.program import Program
from optx.amp._cast.sites import is_transposed, user_line
from optx.amp._cast.table import Table

_MOST_TURNS = 256  # A longer scan gets one row for all its turns, as a `while` loop does.
_FLOAT16_TOP = float(jnp.finfo(jnp.float16).max)


class Row(NamedTuple):
    """The results of one op, in one turn of the loops around it."""

    source: str
    backward: bool
    iterations: tuple[int | None, ...]  # None stands for the worst of all turns of a loop.
    dtype: str
    largest: float
    underflow: float
    primitive: str


class Ranges(Table):
    """What `ranges` returns. It shows as a table, with the worst figures of each source line.

    Attributes:
        rows: A `Row(source, backward, iterations, dtype, largest, underflow, primitive)` for each
            op, in the order that they ran. `largest` is the greatest magnitude among its results,
            and `underflow` is the share of its non-zero results that became zero. `backward` marks
            the values that a loss scale multiplies, and so not the slopes of the activations.
    """

    _header = "source", "pass", "dtype", "largest", "underflow"

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def _cells(self) -> Iterator[tuple[str, ...]]:
        lines: dict[str, dict[tuple[bool, str], list[Row]]] = {}
        for row in self.rows:
            lines.setdefault(row.source, {}).setdefault((row.backward, row.dtype), []).append(row)
        for source, groups in lines.items():
            for (backward, dtype), rows in groups.items():
                top, lost = _largest(rows), max(row.underflow for row in rows)
                cells = "backward" if backward else "forward", dtype, f"{top.largest:.3g}"
                yield os.path.basename(source), *cells, f"{100 * lost:.3g}%" if lost else ""

    def _summary(self) -> str:
        # If some ops are in less than float32, the others were left in float32 on purpose, and
        # their range is of no interest.
        narrow = [row for row in self.rows if jnp.dtype(row.dtype).itemsize < 4]
        rows, which = narrow or self.rows, " below float32" * bool(narrow)
        sentences = []
        for backward, name in enumerate(("forward", "backward")):
            if of_pass := [row for row in rows if row.backward == backward]:
                top = _largest(of_pass)
                sentences.append(
                    f"The {name} pass{which} reaches {top.largest:.3g}, at {_place(top)}"
                    f"{_room(top.largest, bool(backward))}."
                )
        if (worst := max(rows, key=lambda row: row.underflow, default=None)) and worst.underflow:
            share = f"{100 * worst.underflow:.3g}%"
            sentences.append(f"At worst {share} of an op's results underflow, at {_place(worst)}.")
        return " ".join(sentences) or "No op computes a float."


def _largest(rows: list[Row]) -> Row:
    """The row with the largest value, or else the first that is not finite."""
    return max(rows, key=lambda row: math.inf if math.isnan(row.largest) else row.largest)


def _place(row: Row) -> str:
    turns = ", ".join(str(turn) for turn in row.iterations if turn is not None)
    return os.path.basename(row.source) + f" in turn {turns}" * bool(turns)


def _room(size: float, backward: bool) -> str:
    """The end of a sentence, which says how a pass's largest value compares with float16's."""
    if not 0 < size < math.inf:
        return ", and optx.diagnose finds where that began" * (size != 0)
    doublings = math.floor(math.log2(_FLOAT16_TOP / size))
    if backward:
        return f", so float16 has room for 2**{doublings} times this loss scale"
    return ", which is too large for float16" if doublings < 0 else ", which float16 can hold"


def ranges(fn: Callable[..., Any], *args: Any) -> Ranges:
    """Run `fn(*args)`, and show each op's largest value and the share of its values that underflow.

    Ops that only move values are left out. All others are read, so this takes several times as long
    to compile as `fn` does.

    Args:
        fn: A function that JAX can trace. Give the gradient of a function from `auto_cast`, or a
            whole step, to see both passes in the dtypes of training.
        *args: Its arguments, as for `diagnose`.

    Returns:
        A table to print, with the attribute `rows`.

    Examples:
        >>> x = jnp.array([200.0, 1e-4], jnp.float16)
        >>> (row,) = optx.amp.ranges(lambda x: x * x, x).rows
        >>> row.dtype, row.largest, row.underflow
        ('float16', 40000.0, 0.5)
    """
    subject = Subject("ranges", fn, args)
    ops = [op for op in subject.ops if not (op.bodies or op.name in EXACT or op.name == "select_n")]
    watched = {value for op in ops for value in op.outputs if is_readable(value)} - subject.copies
    watcher = Watcher(subject, watched, underflow=True)
    sites = {op: (user_line(op), is_transposed(op)) for op in ops}

    def rows(program: Program, log: np.ndarray, turns: tuple[int | None, ...]) -> Iterator[Row]:
        for op, records, readings in watcher.parts(program, log):
            for body, matrix in zip(result_bodies(op), records, strict=True):
                merges = op.name == "while" or len(matrix) > _MOST_TURNS
                order = -1 if op.eqn.params.get("reverse") else 1
                for record in [matrix.max(axis=0)] if merges else matrix[::order]:
                    turn = (None if merges else int(record[0]) - 1,) * (op.name in LOOPS)
                    yield from rows(body, record[1:], turns + turn) if record[0] else ()
            if values := watcher.read_at(op):
                lost = readings[len(values)] if len(readings) > len(values) else 0
                figures = largest(max(readings[: len(values)])), largest(lost)
                site = *sites[op], turns, values[0].aval.dtype.name
                yield Row(*site, *figures, op.name)

    return Ranges(list(rows(subject.program, watcher.log(), ())))
