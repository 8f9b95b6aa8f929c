"""A table of the dtypes in a traced program."""

import html
import math
import os
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from optx._base.jaxprs import opened, words
from optx._base.trees import printable
from optx.amp._cast import matmuls
from optx.amp._cast.bodies import bodies_of, name_of
from optx.amp._cast.policy import EXACT, REASONS, WHITE
from optx.amp._cast.program import is_jax_function
from optx.amp._cast.scopes import marked_reason
from optx.amp._cast.tracing import Call, trace

_HIDDEN = EXACT | words("convert_element_type reduce_precision iota optimization_barrier")
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("jax", "flax", "equinox", "haiku"))
_OWN_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_HEADER = ("source", "dtype", "why", "FLOPs", "ops")
_OUTSIDE = "outside auto_cast"


class Row(NamedTuple):
    """The ops of one source line that share a dtype and a reason."""

    source: str
    dtype: str
    why: str
    flops: int  # Of its matmuls and convolutions.
    ops: dict[str, int]  # How often each primitive appears.


class Description:
    """What `describe` returns. It shows as a table, in a terminal or a notebook.

    Attributes:
        rows: One `Row(source, dtype, why, flops, ops)` for each line of the table.
        low_share: The share of matmul and convolution FLOPs that run in half precision or in
            float8, or 0 if there are none.
        float8_share: The share that runs in float8.
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self._flops = sum(row.flops for row in rows)
        self.low_share = self._share("float16", "bfloat16", "float8")
        self.float8_share = self._share("float8")

    def _share(self, *dtypes: str) -> float:
        chosen = sum(row.flops for row in self.rows if row.dtype.startswith(dtypes))
        return chosen / self._flops if self._flops else 0.0

    def __repr__(self) -> str:
        table = [_HEADER, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, "", self._summary()])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            start = f'<{tag} style="text-align: left">'
            return "<tr>" + "".join(f"{start}{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "".join(line("td", cells) for cells in self._cells())
        table = f"<table><thead>{line('th', _HEADER)}</thead><tbody>{body}</tbody></table>"
        return f"{table}<p>{html.escape(self._summary())}</p>"

    def _cells(self) -> Iterator[tuple[str, ...]]:
        previous = None
        for source, dtype, why, flops, ops in self.rows:
            share = f"{flops / self._flops:.1%}" if flops else ""
            counts = ", ".join(op if n == 1 else f"{op} x{n}" for op, n in ops.items())
            yield "" if source == previous else printable(source), dtype, why, share, counts
            previous = source

    def _summary(self) -> str:
        text = "No matmuls or convolutions."
        if self._flops:
            # Rounded down, so that 100% means all of them.
            percent = lambda share: f"{math.floor(share * 1000) / 1000:.1%}"
            text = (
                f"{percent(self.low_share)} of {self._flops:,} matmul FLOPs run in half precision"
            )
            text += (
                f" or less, and {percent(self.float8_share)} in float8."
                if self.float8_share
                else "."
            )
        if self.rows and all(row.why == _OUTSIDE for row in self.rows):
            text += " Nothing here is under auto_cast: try describe(auto_cast(fn), ...)."
        return text


def describe(fn: Callable[..., Any], *args: Any) -> Description:
    """Show which ops of `fn(*args)` run in which dtype, why, and from which source line.

    It reads the traced program and runs nothing. `fn` is a function from `auto_cast`, or anything
    that calls one, so `describe(jax.grad(auto_cast(f)), ...)` includes the backward pass. Ops from
    the same line share a row, so repeated layers add no rows. Casts, and ops that only move or
    compare values, are left out.

    Args:
        fn: The function to trace.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand in for an array.

    Returns:
        A table to print, with the attributes `rows`, `low_share` and `float8_share`. FLOPs count
        every step of a `scan`, every branch of a `cond`, and one step of a `while_loop`.

    Examples:
        >>> loss = lambda w, x: jnp.exp(x @ w).sum()
        >>> table = optx.amp.describe(optx.amp.auto_cast(loss), jnp.ones((4, 2)), jnp.ones((8, 4)))
        >>> for row in table.rows:
        ...     print(row.dtype, row.why, row.ops)
        bfloat16 white list, float32 result {'dot_general': 1}
        float32 black list {'exp': 1, 'reduce_sum': 1}
        >>> table.low_share
        1.0
    """
    if not callable(fn):
        raise TypeError(f"describe: fn must be a function, got {fn!r}. Try describe(fn, *args).")
    lines: dict[str, dict[tuple[str, str], tuple[Counter[str], list[int]]]] = {}
    for eqn, reason, traceback, repeats in _walk(trace(Call(fn, args, {})).jaxpr.jaxpr):
        name, dtype = name_of(eqn), _dtype(eqn)
        listed = reason in ("custom_white", "custom_black") and name != "convert_element_type"
        if dtype is None or reason == "constant" or (name in _HIDDEN and not listed):
            continue
        if reason == "float8" and name not in WHITE:  # The quantization is part of the matmul.
            continue
        key = dtype, _OUTSIDE if reason is None else REASONS[reason]
        ops, flops = lines.setdefault(_source(traceback), {}).setdefault(key, (Counter(), []))
        ops[name] += 1
        flops.append(repeats * matmuls.flops(eqn))
    return Description(
        [
            Row(source, dtype, why, sum(flops), dict(ops))
            for source, groups in lines.items()
            for (dtype, why), (ops, flops) in groups.items()
        ]
    )


def _walk(
    jaxpr: Jaxpr, inherited: str | None = None, caller: Any = None, repeats: int = 1
) -> Iterator[tuple[JaxprEqn, str | None, Any, int]]:
    """Each equation that is not a call, with its reason, its traceback and how often it runs."""
    for eqn in jaxpr.eqns:
        reason = marked_reason(eqn) or inherited
        traceback = caller or eqn.source_info.traceback
        name, params = name_of(eqn), eqn.params
        bodies = list(map(opened, bodies_of(eqn)))
        # Look into a solver or a kernel too, but not into the combiner of a scatter.
        if not bodies or name.startswith(("scatter", "reduce", "select")):
            yield eqn, reason, traceback, repeats
            continue
        times = params["length"] if name == "scan" else 1
        if name == "shard_map":
            times = math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        for body in bodies:
            site = traceback if name == "jit" and is_jax_function(body) else caller
            yield from _walk(body, reason, site, repeats * times)


def _dtype(eqn: JaxprEqn) -> str | None:
    """The widest float dtype among an equation's inputs."""
    dtypes: list[Any] = [getattr(atom.aval, "dtype", bool) for atom in eqn.invars]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    # Of the two float8 formats in a backward matmul, this names the cotangent's.
    return max(floats, key=lambda x: (x.itemsize, x.name)).name if floats else None


def _source(traceback: Any) -> str:
    """The innermost frame of the user's own code."""
    for frame in traceback.frames if traceback else ():
        path = frame.file_name
        installed = "-packages" + os.sep in path
        if installed and any("-packages" + library in path for library in _LIBRARIES):
            continue
        if path.startswith(_OWN_FOLDER) or (path.startswith(_STANDARD_LIBRARY) and not installed):
            continue
        return f"{os.path.basename(path)}:{frame.line_num}"
    return "unknown"
