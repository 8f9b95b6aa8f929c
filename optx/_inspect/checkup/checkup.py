"""The public call, and its result."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from optx._base.by_path import path_strings
from optx._base.trees import paths
from optx._core.built_step import built_step_of
from optx._inspect.checkup import gradients, updates, wording
from optx._inspect.checkup.finding import Finding
from optx._inspect.checkup.measure import Meter


class Row(NamedTuple):
    """One line of the table. `Checkup` describes the fields."""

    path: str
    layer: int | None
    weight: float
    gradient: float
    update: float
    ratio: float
    findings: tuple[str, ...]
    frozen: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Checkup:
    """What `checkup` returns. It prints as its `summary`, and then its `rows` as a table.

    Attributes:
        findings: A dict from each kind of fault that was found to a list of the leaves that it
            concerns, such as "blocks/up/kernel", spelled as for `by_path`. It is empty for a
            healthy run.
        rows: A named tuple for each floating leaf, and for each layer of a leaf that a `scan`
            slices. It has the leaf's `path`; the `layer` or None; the Euclidean norms `weight`,
            `gradient` and `update`; their `ratio`, the update over the weight; the kinds of the
            `findings` on this row; and whether it is `frozen`. The gradient is unscaled and not
            yet clipped.
        skipped: Whether the step would be skipped. If so, nothing was judged.
        summary: The findings in words, each with its evidence and a remedy.
    """

    findings: dict[str, list[str]]
    rows: tuple[Row, ...]
    skipped: bool
    summary: str

    def __repr__(self) -> str:
        return f"{self.summary}\n\n{wording.table(self.rows)}"


def checkup(step: Callable[..., Any], /, *args: Any, **extra: Any) -> Checkup:
    """Look at the step that `step(*args, **extra)` would take, and say what is wrong with it.

    Use it before training, and whenever the loss does not fall. It computes the step's gradient and
    calls `update` a few times with altered arguments, so it works for any optimizer. No argument is
    changed or donated. A callback in the loss or in a stage is called each time.

    | Kind | What was found |
    |---|---|
    | `no_gradient` | A leaf or a layer that should train has a gradient of exactly zero. |
    | `not_moving` | There is a gradient, but the rate is 0 or the update is lost in rounding. |
    | `uphill` | The update has the wrong sign. |
    | `too_long` | The update is a large part of the weights, and the loss after it is far higher. |
    | `eps` | Adam's `eps` is larger than the root of most of its second moment. |
    | `decay` | The weight decay takes more than 2% of the weights in each step. |
    | `precision` | The gradient in mixed precision is far from the gradient in float32. |

    Args:
        step: The step that `train_step` or `data_parallel` returned. If you wrote your step by
            hand, make one with `train_step` from the same loss and chain, and pass the same state.
        *args: The arguments of the step: the model, any model state, the state and a batch.
        **extra: The step's extra arguments, if it has any.

    Returns:
        A `Checkup`. A second checkup of the same step reuses the programs that the first compiled.

    Examples:
        >>> loss_fn = lambda p, x: jnp.mean((x @ p["w"] + jax.lax.stop_gradient(p["b"])) ** 2)
        >>> init, step = optx.train_step(loss_fn, optx.adamw(1e-3))
        >>> params = {"w": jnp.ones((4, 2)), "b": jnp.ones(())}
        >>> optx.checkup(step, params, init(params), jnp.ones((8, 4))).findings
        {'no_gradient': ['b']}
    """
    built = built_step_of(step)
    if built is None or inspect.unwrap(step).__name__ == "init":
        raise TypeError(
            f"checkup: step must be the step that train_step or data_parallel returned, got "
            f"{step!r}. For a step of your own, make one from the same loss and chain with "
            "_, step = optx.train_step(loss_fn, tx), and pass the same state."
        )
    call = built.dry_run("checkup", args, extra)
    meter = Meter(call)
    update = meter.update
    # Another library's way to freeze a leaf is a stage that returns zeros for any gradient.
    is_frozen = update.ignores_gradient & (update.norms == 0)
    findings = [] if update.fault else _findings(meter, ~is_frozen)

    names = path_strings(call.params)
    kinds = [(wording.CAUSES[finding.cause].kind, finding.rows) for finding in findings]
    rows, by_path = [], {path: [] for path in paths(call.params)}
    for i, (leaf, layer) in enumerate(zip(meter.leaves, meter.layers, strict=True)):
        weight, length = float(update.weights[i]), float(update.norms[i])
        ratio = length / weight if weight else math.inf if length else 0.0
        row_kinds = tuple(dict.fromkeys(kind for kind, chosen in kinds if kind and chosen[i]))
        numbers = weight, float(meter.here.step_norms[i]), length, ratio
        rows.append(Row(names[meter.paths[leaf]], layer, *numbers, row_kinds, bool(is_frozen[i])))
        by_path[meter.paths[leaf]].append(rows[-1])
    for path, weight in meter.frozen_norms().items():
        by_path[path].append(Row(names[path], None, weight, 0.0, 0.0, 0.0, (), True))

    concerned = lambda kind: list(dict.fromkeys(row.path for row in rows if kind in row.findings))
    if update.fault:
        summary = wording.skipped(update.fault, meter.loss, meter.loss_scale)
    else:
        summary = wording.summary(meter.loss, findings, rows)
    return Checkup(
        {kind: concerned(kind) for kind, _ in kinds if kind},
        tuple(row for layers in by_path.values() for row in layers),
        bool(update.fault),
        summary,
    )


def _findings(meter: Meter, trains: np.ndarray) -> list[Finding]:
    # Whatever else could be said of a spoiled gradient would only be a symptom.
    if spoiled := list(gradients.precision(meter, trains)):
        return spoiled
    findings = [*gradients.no_gradient(meter, trains), *updates.judged(meter, trains)]
    if meter.reference_error:
        findings.append(Finding("no_reference", trains, {"error": meter.reference_error}))
    return findings
