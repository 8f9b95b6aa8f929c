"""Describe one skip record: the counts, the latest skip, and anything else that looks wrong.

Every statement here must follow from the record. In particular, the record cannot show that a run
is healthy, or that a skip did no harm, since it holds neither the loss nor the batches.
"""

from typing import NamedTuple

from optx._base.trees import find
from optx._core.gate import Account, GateState, is_stuck
from optx._core.record import Fault, GuardState, SkipRecord
from optx._inspect.records.causes import LEAF_CAUSES, account_of

MOST_LISTED = 8  # Longer lists of leaves, runs or workers are cut.
_HUGE_NORM = 1e8


class Wording(NamedTuple):
    """What the description of a record needs besides the record."""

    leaves: list[str]  # The name of each leaf that the record has a fault for. It may be empty.
    dtypes: set[str]  # The names of the parameters' dtypes.
    calls: str  # What a call of `update` is, in the plural: "steps", "micro-batches" or "rounds".
    # If one of the model's arrays is not finite, that is the cause of the skips, and any other
    # advice would mislead.
    gives_advice: bool = True


def describe_run(guard: GuardState, wording: Wording, progress: str = "") -> list[str]:
    """The lines for a guard's state, which is on the host. `progress` joins the first line."""
    record, scale, _ = guard
    first = [counts(int(record.steps), int(record.skipped), wording.calls), progress]
    if scale is not None:
        first.append(f"The loss scale is {float(scale.scale):.10g}.")
    lines = [" ".join(filter(None, first))]
    if record.skipped:
        account = account_of(guard, wording.dtypes)
        lines += _last_skip(record, account, wording)
        if wording.gives_advice and (advice := _advice(record, account, wording.calls)):
            lines.append(advice)
        lines += _vetoes(guard, wording.calls)
    return lines + concerns(guard)


def counts(steps: int, skipped: int, calls: str) -> str:
    return f"{steps} {calls} taken, {skipped or 'none'} skipped."


def concerns(guard: GuardState) -> list[str]:
    """The signs of trouble in a run that takes its steps."""
    record = guard.record
    found = [text for gate in find(guard, GateState) if (text := gate.concern(record))]
    if record.consecutive_skipped or not record.steps:
        return found
    if record.grad_norm == 0:
        # Without the loss, a fit that has converged cannot be told from gradients that were lost.
        found.append(
            "The last gradients were all zero. That is expected if the loss has reached its "
            "minimum. If it has not, optx.checkup finds out why."
        )
    elif record.grad_norm > _HUGE_NORM:
        found.append(
            f"The last gradient norm was {float(record.grad_norm):.3g}. Unless the loss is meant "
            "to be that steep, the run is diverging, or its loss is scaled and nothing unscales it."
        )
    return found


def listed(items: list[str]) -> list[str]:
    """The first of `items` as indented lines, and the number of the others."""
    more = [f"and {len(items) - MOST_LISTED} more"] if len(items) > MOST_LISTED else []
    return [f"  {item}" for item in items[:MOST_LISTED] + more]


def _last_skip(record: SkipRecord, account: Account, wording: Wording) -> list[str]:
    since, calls = int(record.steps) - int(record.steps_at_skip), wording.calls
    singular = calls.removesuffix("es").removesuffix("s")
    when = f"{since} good {calls if since > 1 else singular} ago" if since else "the latest"
    call = int(record.steps_at_skip) + int(record.skipped)
    faults = zip(wording.leaves, record.leaf_faults, strict=False)
    return [
        f"The last skip was call {call}, {when}: {'; '.join(account.causes)}.",
        *listed([f"{name}: {LEAF_CAUSES[Fault(fault)]}" for name, fault in faults if fault]),
    ]


def _advice(record: SkipRecord, account: Account, calls: str) -> str | None:
    streak, skipped, remedy = int(record.consecutive_skipped), int(record.skipped), account.remedy
    if streak and account.outlook:
        return account.outlook
    if is_stuck(record):
        return f"The run is stuck: {streak} skipped in a row. To free it, {remedy}"
    if streak:
        return f"If it goes on, {remedy}"
    if record.fault == Fault.VETO:
        return None  # `_vetoes` gives the share and the advice.
    share = _share(skipped, record, calls)
    if skipped > 20 and skipped > record.steps // 10:
        return f"The run goes on, but skips often: {share}. To find out why, {remedy}"
    return (
        f"The run goes on, and skips have cost it {share}. In a step that you wrote by hand, a "
        "skip protects the model's state, such as BatchNorm statistics, only if you pass that "
        "through optx.rollback."
    )


def _vetoes(guard: GuardState, calls: str) -> list[str]:
    """A warning with the share of the steps that the gates have dropped, if they dropped any."""
    record = guard.record
    last_was_veto = record.fault == Fault.VETO
    if not (last_was_veto or any(gate.has_vetoed() for gate in find(guard, GateState))):
        return []
    most = int(record.skipped) - (not last_was_veto)
    if not most:  # The gate has come from another run, with a state that `convert_state` carried.
        return []
    share = _share(most, record, calls)
    if most > 1:
        share = f"up to {share}, as the state counts the skips of all causes together"
    return [
        f"A gate has dropped {share}. A gate cannot tell a corrupt batch from a rare class or "
        "task, so it may be dropping real data. Look at the batches of the skipped calls, or use a "
        "global clip in the gate's place."
    ]


def _share(count: int, record: SkipRecord, calls: str) -> str:
    total = int(record.steps) + int(record.skipped)
    return f"{count} of {total} {calls} ({100 * count / total:.3g}%)"
