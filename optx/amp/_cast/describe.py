"""`describe`, which shows the dtype of each op in a traced program, and the reason for it."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from optx._base.jaxprs import words
from optx.amp._cast import matmuls
from optx.amp._cast.bodies import high_level
from optx.amp._cast.policy import EXACT, REASONS, WHITE
from optx.amp._cast.program import Op, all_ops, unfold
from optx.amp._cast.scopes import marked_reason
from optx.amp._cast.sites import model_line, widest_float
from optx.amp._cast.table import Table
from optx.amp._cast.tracing import Call, trace

# The table leaves these ops out, because they only cast, move or compare values.
_HIDDEN = EXACT | words("convert_element_type reduce_precision iota optimization_barrier")
_OUTSIDE = "outside auto_cast"


class Row(NamedTuple):
    """The ops of one source line that share a dtype and a reason."""

    source: str
    dtype: str
    why: str
    flops: int  # The FLOPs of the matmuls and convolutions among these ops.
    ops: dict[str, int]  # How often each primitive appears.


class Description(Table):
    """What `describe` returns. It shows as a table, in a terminal or a notebook.

    Attributes:
        rows: One `Row(source, dtype, why, flops, ops)` for each line of the table.
        low_share: The share of matmul and convolution FLOPs that run in half precision or in
            float8, or 0 if there are none.
        float8_share: The share that runs in float8.
    """

    _header = "source", "dtype", "why", "FLOPs", "ops"

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self._flops = sum(row.flops for row in rows)
        self.low_share = self._share("float16", "bfloat16", "float8")
        self.float8_share = self._share("float8")

    def _share(self, *dtypes: str) -> float:
        chosen = sum(row.flops for row in self.rows if row.dtype.startswith(dtypes))
        return chosen / self._flops if self._flops else 0.0

    def _cells(self) -> Iterator[tuple[str, ...]]:
        for source, dtype, why, flops, ops in self.rows:
            share = f"{flops / self._flops:.1%}" if flops else ""
            counts = ", ".join(op if n == 1 else f"{op} x{n}" for op, n in ops.items())
            yield source, dtype, why, share, counts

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
    """Show the dtype of each op of `fn(*args)`, the reason for it, and the op's source line.

    The function is only traced, and nothing is run. Ops that come from the same source line share a
    row, so repeated layers add no rows. Casts, and ops that only move or compare values, are left
    out. To see the backward pass too, call `describe(jax.grad(auto_cast(f)), ...)`.

    Args:
        fn: A function from `auto_cast`, or any function that calls one.
        *args: The arguments of `fn`. A `jax.ShapeDtypeStruct` can stand in for an array.

    Returns:
        A table to print. Its attribute `rows` has the rows as NamedTuples. `low_share` is the share
        of matmul and convolution FLOPs that run in half precision or float8, and `float8_share` is
        the share in float8. FLOPs are counted for every step of a `scan`, every branch of a `cond`,
        and one step of a `while_loop`.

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
    # For each source line, and each dtype and reason on it: the counts of the ops, and their FLOPs.
    lines: dict[str, dict[tuple[str, str], tuple[Counter[str], list[int]]]] = {}
    for op, around in all_ops(unfold(trace(Call(fn, args, {})).jaxpr)):
        name, dtype, reason = op.name, widest_float(op.inputs), marked_reason(op.name_stack)
        in_custom_list = (
            reason in ("custom_white", "custom_black") and name != "convert_element_type"
        )
        if (
            op.bodies
            or dtype is None
            or reason == "constant"
            or (name in _HIDDEN and not in_custom_list)
        ):
            continue
        if reason == "float8" and name not in WHITE:  # The quantization is part of the matmul.
            continue
        key = dtype.name, _OUTSIDE if reason is None else REASONS[reason]
        source = os.path.basename(model_line(op))
        ops, flops = lines.setdefault(source, {}).setdefault(key, (Counter(), []))
        ops[name] += 1
        flops.append(math.prod(map(_repeats, around)) * matmuls.flops(op.eqn))
    return Description(
        [
            Row(source, dtype, why, sum(flops), dict(ops))
            for source, groups in lines.items()
            for (dtype, why), (ops, flops) in groups.items()
        ]
    )


def _repeats(op: Op) -> int:
    """How often the body of `op` runs, over all devices."""
    params = op.eqn.params
    if op.name == "shard_map":
        return math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
    if op.name == "Scan3":
        return high_level(op.eqn).length
    return params["length"] if op.name == "scan" else 1
