"""Put the findings and the table of a checkup into words, for a person."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from optx._base.trees import printable
from optx._core.record import Fault
from optx._inspect.checkup.finding import Finding

_LISTED, _WIDTH = 8, 100


class Cause(NamedTuple):
    kind: str | None  # None for a remark, which does not speak against the run.
    text: str


_FREEZE = "If they are meant to be constant, send them to optx.freeze() with optx.partition."

CAUSES = {
    "cut_off": Cause(
        "no_gradient",
        "No gradient can reach these weights. The loss does not read them, or only through a "
        "stop_gradient or a comparison. Any weight decay still shrinks them. Check that the model "
        f"uses them, and where its stop_gradient stands. {_FREEZE}",
    ),
    "stuck": Cause(
        "no_gradient",
        "The gradient of these weights is exactly zero, and stays so after a step. With other "
        "values they do get one. Look for a layer whose units are all dead or saturated, or for "
        "two factors that both start at zero, and initialize it anew. If it died during the run, "
        "lower the learning rate.",
    ),
    "blocked": Cause(
        "no_gradient",
        "The gradient of these weights is exactly zero, though changing them changes the loss. "
        "Look between them and the loss for a stop_gradient, or for an op whose derivative is "
        f"zero, such as round, sign or argmax. {_FREEZE}",
    ),
    "zero_rate": Cause(
        "not_moving",
        "These weights have a gradient, but their update is exactly zero, now and at later "
        "counts. So their learning rate is 0. A schedule counts updates, not epochs, so check its "
        f"length and its end value. {_FREEZE}",
    ),
    "rounded_update": Cause(
        "not_moving",
        "The update is {size:.1e} of these weights, so it is lost in rounding when it is added. "
        "Raise the learning rate, and check that the loss is not tiny and that no stage applies a "
        "rate for a second time.",
    ),
    "uphill": Cause(
        "uphill",
        "The update follows the gradient instead of opposing it, which raises the loss by about "
        "{slope:.2g} in this step. Exactly one stage must flip the sign. An optimizer such as "
        "adamw does that itself, so no scale_by_learning_rate may follow it, and a scale_by_adam "
        "needs one after it.",
    ),
    "too_long": Cause(
        "too_long",
        "The update is {size:.2g} times as large as these weights, and takes the loss on this "
        "batch from {before:.4g} to {after:.4g}. Lower the learning rate until an update is about "
        "a hundredth of the weights or less, or add a warm-up.",
    ),
    "eps": Cause(
        "eps",
        "The optimizer's eps is larger than the root of the second moment of these weights, whose "
        "gradients are about {gradient:.1e}. So their steps are shorter than the learning rate "
        "says, and shrink with the gradient. Lower eps to well below that figure, or scale the "
        "loss up.",
    ),
    "decay": Cause(
        "decay",
        "The weight decay takes {share:.1%} of these weights in each step. That share is the "
        "learning rate times weight_decay, and is usually below 0.1%. Lower weight_decay.",
    ),
    "underflow": Cause(
        "precision",
        "In float16 and at a loss scale of {scale:g}, the gradient of these weights is {error:.0%} "
        "off. The usual cause is that small gradients underflow to zero. Raise the loss scale, use "
        "optx.amp.dynamic_loss_scale(), or use bfloat16. optx.amp.ranges shows which values do "
        "not fit.",
    ),
    "rounded_gradient": Cause(
        "precision",
        "Under auto_cast, the gradient of these weights is {error:.0%} off that in float32. Look "
        "for a difference of large, nearly equal numbers, and compute it under "
        "optx.amp.full_precision(). optx.amp.describe shows the dtype of each op.",
    ),
    "wakes": Cause(None, "These weights have no gradient yet. They get one once the others move."),
    "unused": Cause(
        None,
        "These weights have no gradient on this batch. That is normal for an expert or a task "
        "that the batch does not use, and for a bias that cancels. If it holds on every batch, "
        "they never train.",
    ),
    "zero_loss": Cause(
        None,
        "The loss is 0 or nearly so, and these weights have no gradient. Unless the batch is "
        "fitted that well, check whether a mask leaves out all of it.",
    ),
    "starts_later": Cause(
        None,
        "These weights do not move on this step, but will later, as in a warm-up. To judge the "
        "full learning rate, run another checkup when the warm-up ends.",
    ),
    "has_ended": Cause(None, "The schedule of these weights has just ended, so they move no more."),
    "some_ascend": Cause(
        None,
        "These weights move up the gradient while others move down. Unless they are meant to "
        "maximize the loss, check the sign of their group's optimizer.",
    ),
    "no_reference": Cause(
        None, "The precision of these gradients was not checked, since float32 failed with {error}"
    ),
    "irregular": Cause(
        None,
        "A stage of the transform treats some calls differently from others, so not_moving and "
        "uphill were not checked for these weights.",
    ),
}


def summary(loss: float, findings: Sequence[Finding], rows: Sequence[Any]) -> str:
    """The faults and then the remarks. `rows` are those that the findings' masks stand for."""
    kinds = dict.fromkeys(filter(None, (CAUSES[finding.cause].kind for finding in findings)))
    verdict = f"Found: {', '.join(kinds)}." if kinds else "The checkup found nothing wrong."
    paragraphs = [f"The loss is {loss:.4g}. {verdict}"]
    for finding in sorted(findings, key=lambda finding: not CAUSES[finding.cause].kind):
        kind, text = CAUSES[finding.cause]
        lines = textwrap.wrap(f"{kind or 'Note'}: {text.format(**finding.figures)}", _WIDTH)
        names = _names(itertools.compress(rows, finding.rows))
        if len(names) > 1 and finding.rows.all():
            names = ["every leaf that trains"]
        more = [f"and {len(names) - _LISTED} more"] if len(names) > _LISTED else []
        paragraphs.append("\n".join(lines + [f"  {name}" for name in names[:_LISTED] + more]))
    return "\n\n".join(paragraphs)


def skipped(fault: int, loss: float, loss_scale: float | None) -> str:
    """What to say in place of any findings, if the step would not be taken."""
    diagnose = "To find where that begins, call optx.diagnose with the same step and arguments."
    if fault == Fault.LOSS:
        cause = f"the loss is {loss}. {diagnose}"
    elif fault in (Fault.OVERFLOW, Fault.NAN):
        cause = f"the gradients hold an inf or a NaN. {diagnose}"
        if loss_scale:
            cause += (
                f" The loss scale is {loss_scale:g}. A dynamic scale starts high and backs off "
                "over the first steps, so run the checkup again once a step has been taken."
            )
    elif fault in (Fault.VETO, Fault.EMPTY, Fault.EXTRA):
        cause = "a gate or the batch's weight rules it out. After the step, optx.explain says why."
    else:
        cause = f"a stage has a setting or a result that is out of range. {diagnose}"
    return textwrap.fill(f"This step would be skipped, so nothing was judged: {cause}", _WIDTH)


def table(rows: Sequence[Any]) -> str:
    header = "Leaf", "Layer", "Weight", "Gradient", "Update", "Update/weight", ""
    lines = [header, *map(_cells, rows)]
    has_layers = any(row.layer is not None for row in rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def aligned(cells: Sequence[str]) -> str:
        numbers = [cell.rjust(width) for cell, width in zip(cells[1:-1], widths[1:], strict=False)]
        return "  ".join([cells[0].ljust(widths[0]), *numbers[not has_layers :], cells[-1]])

    return "\n".join(aligned(cells).rstrip() for cells in lines)


def _cells(row: Any) -> tuple[str, ...]:
    numbers = (f"{x:.2e}" if x else "0" for x in (row.weight, row.gradient, row.update, row.ratio))
    remark = "frozen" if row.frozen else ", ".join(row.findings)
    return _name(row.path), "" if row.layer is None else str(row.layer), *numbers, remark


def _name(path: str) -> str:
    return printable(path) or "the root leaf"


def _names(rows: Iterable[Any]) -> list[str]:
    """One name for each leaf, such as "layers 0-3, 17 of blocks/kernel"."""
    names = []
    for path, group in itertools.groupby(rows, lambda row: row.path):
        layers = [row.layer for row in group if row.layer is not None]
        runs = [list(run) for _, run in itertools.groupby(enumerate(layers), lambda x: x[1] - x[0])]
        spans = (f"{run[0][1]}" + f"-{run[-1][1]}" * (len(run) > 1) for run in runs)
        prefix = f"layer{'s' * (len(layers) > 1)} {', '.join(spans)} of " if layers else ""
        names.append(prefix + _name(path))
    return names
