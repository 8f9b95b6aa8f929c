"""Describe an op to a user: its source line, its dtype, and which pass it belongs to."""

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
_OPTX_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_RECOMPUTED = "rematted_computation"  # JAX's name scope for what a checkpoint runs again.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _lines(op: Op) -> Iterator[str]:
    """The source lines that led to `op`, innermost first, without those of JAX and of Python."""
    for traceback in filter(None, (op.traceback, *op.callers)):
        for frame in traceback.frames:
            path = frame.file_name
            is_python = path.startswith((_STANDARD_LIBRARY, "<frozen")) and _INSTALLED not in path
            if not (is_python or path.startswith(JAX_FOLDER)):
                yield f"{path}:{frame.line_num}"


def _in_model(line: str) -> bool:
    """Whether a source line lies outside optx, Flax, Equinox and Haiku."""
    return not line.startswith(_OPTX_FOLDER) and not any(name in line for name in _FRAMEWORKS)


def innermost_line(op: Op) -> str:
    return next(_lines(op), "unknown")


def model_line(op: Op) -> str:
    """The innermost line outside optx and the libraries that models are built with."""
    return next(filter(_in_model, _lines(op)), "unknown")


def user_line(op: Op) -> str:
    """The innermost line outside all installed packages.

    If there is none, fall back on `model_line`, and then on `innermost_line`.
    """
    not_installed = (line for line in _lines(op) if _in_model(line) and _INSTALLED not in line)
    return next(
        itertools.chain(not_installed, filter(_in_model, _lines(op))), None
    ) or innermost_line(op)


def optimizer_line(op: Op) -> str | None:
    """The line of the stage or the schedule that `op` belongs to. None for an op of the model.

    The user's line that called `update` is the same for all stages, so it is not given.
    """
    lines = list(_lines(op))
    if not any(line.startswith(f"{_OPTX_FOLDER}_core{os.sep}") for line in lines):
        return None
    inner = list(itertools.takewhile(lambda line: not line.startswith(_OPTX_FOLDER), lines))
    return next(itertools.chain((line for line in inner if _INSTALLED not in line), lines))


def is_inexact(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.inexact)


def widest_float(values: Iterable[Value]) -> np.dtype | None:
    dtypes: list[Any] = [value.aval.dtype for value in values if is_inexact(value)]
    # A backward matmul reads two float8 formats. Comparing names picks e5m2, that of the cotangent.
    return max(dtypes, key=lambda dtype: (dtype.itemsize, dtype.name), default=None)


def is_transposed(op: Op) -> bool:
    """Whether `op` is a step of backpropagation, whose values the loss scale multiplies."""
    return "transpose(" in str(op.name_stack).rpartition(_RECOMPUTED)[2]


def forward_ops(program: Program) -> set[Op]:
    """The ops that compute the function itself, and not its derivative.

    JAX marks the ops of the backward pass as transposed. But the local derivatives that those ops
    multiply by, such as that of a square root, are computed along with the function and have no
    mark. They are recognized here as the ops whose results only transposed ops use.
    """
    forward: set[Op] = set()
    _mark_forward(program, [True] * len(program.outputs), forward)
    # A checkpoint runs some forward ops again during the backward pass. Those count too.
    recomputed = [op for op, _ in all_ops(program) if _RECOMPUTED in str(op.name_stack)]
    known = {(op.name, innermost_line(op)) for op in forward} if recomputed else ()
    return forward | {op for op in recomputed if (op.name, innermost_line(op)) in known}


def _mark_forward(program: Program, wanted: list[bool], forward: set[Op]) -> list[bool]:
    """Add the forward ops of `program` to the set `forward`.

    `wanted` says which outputs belong to the forward pass. The result says the same of the inputs.
    """
    is_forward = dict(zip(program.outputs, wanted, strict=False))
    is_forward |= dict.fromkeys(itertools.compress(program.outputs, wanted), True)
    for op in reversed(program.ops):
        # A result that no op reads, such as the loss under `jax.grad`, belongs to the forward pass.
        results = [is_forward.get(value, True) for value in op.outputs]
        operands = [any(results) and "transpose(" not in str(op.name_stack)] * len(op.inputs)
        if any(operands):
            forward.add(op)
            inner = [_mark_forward(body, results, forward) for body in op.bodies]
            if len(inner) == 1 and len(inner[0]) == len(operands):
                operands = inner[0]
        for value, flag in zip(op.inputs, operands, strict=True):
            is_forward[value] = is_forward.get(value, False) or flag
    return [is_forward.get(value, False) for value in program.inputs]
