"""How to name an op to a user: by its source line, its dtype and its pass."""

import itertools
import os
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from optx.amp._cast.program import JAX_FOLDER, Op, Program, Value, all_ops

_INSTALLED = "-packages" + os.sep
_FRAMEWORKS = tuple(f"{_INSTALLED}{name}{os.sep}" for name in ("flax", "equinox", "haiku"))
_OWN_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_RECOMPUTED = "rematted_computation"  # JAX's name scope for what a checkpoint runs again.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _lines(op: Op) -> Iterator[str]:
    """The lines that led to `op`, innermost first, apart from JAX's and Python's own."""
    for traceback in filter(None, (op.traceback, *op.callers)):
        for frame in traceback.frames:
            path = frame.file_name
            is_python = path.startswith((_STANDARD_LIBRARY, "<frozen")) and _INSTALLED not in path
            if not (is_python or path.startswith(JAX_FOLDER)):
                yield f"{path}:{frame.line_num}"


def _in_model(line: str) -> bool:
    return not line.startswith(_OWN_FOLDER) and not any(name in line for name in _FRAMEWORKS)


def innermost_line(op: Op) -> str:
    return next(_lines(op), "unknown")


def model_line(op: Op) -> str:
    """The innermost line outside optx and the libraries that models are built with."""
    return next(filter(_in_model, _lines(op)), "unknown")


def user_line(op: Op) -> str:
    """The innermost line outside all installed packages, or else the nearest thing to one."""
    own = (line for line in _lines(op) if _in_model(line) and _INSTALLED not in line)
    return next(itertools.chain(own, filter(_in_model, _lines(op))), None) or innermost_line(op)


def is_inexact(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.inexact)


def widest_float(values: Iterable[Value]) -> np.dtype | None:
    dtypes: list[Any] = [value.aval.dtype for value in values if is_inexact(value)]
    # Of the two float8 formats in a backward matmul, this names the cotangent's.
    return max(dtypes, key=lambda dtype: (dtype.itemsize, dtype.name), default=None)


def is_transposed(op: Op) -> bool:
    """Whether `op` is a step of backpropagation, whose values the loss scale multiplies."""
    return "transpose(" in str(op.name_stack).rpartition(_RECOMPUTED)[2]


def forward_ops(program: Program) -> set[Op]:
    """The ops that compute the function itself, and not its derivative.

    JAX marks the transposed ops. It computes the slopes that they multiply by, such as that of a
    square root, along with the function. Those are the ops whose results only transposed ops use.
    """
    forward: set[Op] = set()
    _mark(program, [True] * len(program.outputs), forward)
    # A checkpoint runs some of these again during the backward pass.
    again = [op for op, _ in all_ops(program) if _RECOMPUTED in str(op.name_stack)]
    known = {(op.name, innermost_line(op)) for op in forward} if again else ()
    return forward | {op for op in again if (op.name, innermost_line(op)) in known}


def _mark(program: Program, wanted: list[bool], forward: set[Op]) -> list[bool]:
    """Add to `forward`, given which outputs are the function's. Returns the same for the inputs."""
    is_forward = dict(zip(program.outputs, wanted, strict=False))
    is_forward |= dict.fromkeys(itertools.compress(program.outputs, wanted), True)
    for op in reversed(program.ops):
        results = [is_forward.get(value, True) for value in op.outputs]  # Nothing reads a loss.
        operands = [any(results) and "transpose(" not in str(op.name_stack)] * len(op.inputs)
        if any(operands):
            forward.add(op)
            inner = [_mark(body, results, forward) for body in op.bodies]
            if len(inner) == 1 and len(inner[0]) == len(operands):
                operands = inner[0]
        for value, flag in zip(op.inputs, operands, strict=True):
            is_forward[value] = is_forward.get(value, False) or flag
    return [is_forward.get(value, False) for value in program.inputs]
