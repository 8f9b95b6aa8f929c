"""Put the skip record into words, for a person."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.boxes import without_boxes
from optx._base.facts import having
from optx._base.meshes import fetched
from optx._base.trees import Path, Tree, find, leaf_name, printable, trainable
from optx._core.gate import Diagnosis, is_stuck
from optx._core.local_state import LocalState, local_state
from optx._core.record import SETTINGS, Fault, GuardState, SkipRecord
from optx._core.report import guard_state

Leaves = list[tuple[Path, Any]]

_LISTED = 8
_MISSED = (
    "In those it skipped every step, its parameters turned non-finite, or outer could not take the "
    "step. If it alone keeps missing on good data, its own state is not finite, and "
    "convert_state(state, init, params) replaces that. If all workers do, check outer's schedules."
)

_CHECK_THE_MODEL = (
    "look for NaN in the batch, and for log(0) or 0/0 in the model. If the forward pass overflows "
    "float16, as a large activation can, no loss scale can cure it: run that part under "
    "optx.amp.full_precision(), or use bfloat16."
)
_CHECK_THE_STAGES = "check the schedules, and any stage that divides or takes a root."
# Any other fault comes from a gate, and the gate's own `explain_skip` puts it into words.
_DIAGNOSES = {
    Fault.OVERFLOW: Diagnosis(
        ("the gradients held an inf, or were too large to square",), _CHECK_THE_MODEL
    ),
    Fault.NAN: Diagnosis(("the gradients held a NaN",), _CHECK_THE_MODEL),
    Fault.UPDATE: Diagnosis(
        ("a stage made a non-finite update from finite gradients",), _CHECK_THE_STAGES
    ),
    Fault.STATE: Diagnosis(
        ("a stage turned its state non-finite on finite gradients",), _CHECK_THE_STAGES
    ),
    Fault.TOO_LARGE: Diagnosis(
        ("the gradients times the rates and factors of the stages were too large",),
        "lower the learning rate, or the factor of a scale.",
    ),
    Fault.EXTRA: Diagnosis(
        ("an extra argument of update, batch_weight, was negative or not finite",),
        "check how that argument is computed.",
    ),
    Fault.EMPTY: Diagnosis(
        ("the batch was empty, with batch_weight=0",),
        "leave empty batches out. Under accumulate, dividing the loss by max(tokens, 1) does too.",
    ),
} | {
    Fault.SETTING + i: Diagnosis(
        (f"a stage's {name} was not {allowed.text}",),
        f"correct {name}. A schedule stays at that value, as a skip does not advance it.",
    )
    for i, (name, allowed) in enumerate(SETTINGS.items())
}
_LEAF_CAUSES = {Fault.OVERFLOW: "inf or too large", Fault.NAN: "NaN", Fault.UPDATE: "bad update"}


def explain(state: Any, params: Tree) -> str:
    """Say when the last skip was, which leaves caused it, whether the run is stuck, what to try.

    Args:
        state: As for `report`, but outside `jit`. Under `local_steps`, it covers each worker.
        params: The parameters, which give the leaves their names.

    Examples:
        >>> tx, params = optx.chain(optx.sgd(0.1)), {"b": jnp.ones(2), "w": jnp.ones(2)}
        >>> _, state = tx.update({**params, "w": jnp.array([1, jnp.nan])}, tx.init(params))
        >>> print(optx.explain(state, params))  # doctest: +ELLIPSIS
        0 steps taken, 1 skipped.
        The last skip was call 1, the latest: the gradients held a NaN.
          ['w']: NaN
        If it goes on, look for NaN in the batch, ...
    """
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(state)):
        raise TypeError("explain: the state is being traced. Call it outside jit, or use report.")
    leaves = jax.tree.leaves_with_path(trainable(params))
    if local := local_state(state):
        lines = _on_rounds(local, leaves)
    else:
        guard = guard_state("explain", state)
        lines = _on_steps(guard, leaves, having(guard, "progress"))
    if broken := [leaf_name(path) for path, p in leaves if not jnp.isfinite(p).all()]:
        lines.append(
            "These parameters are not finite. Restore a checkpoint, and lower the learning rate:"
        )
        lines += _listed(broken)
    return "\n".join(map(printable, lines))


def _on_rounds(state: LocalState, leaves: Leaves) -> list[str]:
    """The lines for a run of local steps: on each worker that has skipped, and then on `outer`."""
    guard = guard_state("explain", state.inner)
    windows = having(guard, "progress")
    # Only what is small is fetched, since the other workers may be at the end of a slow link.
    small = guard._replace(inner=having(guard.inner, "explain_skip"))
    small, took_part, missed = jax.tree.map(fetched, (small, state.took_part, state.missed))
    skipped, calls = small.record.skipped, "micro-batches" if windows else "steps"
    total = f"{small.record.steps.sum()} {calls} taken, {skipped.sum() or 'none'} skipped"
    lines = [f"{len(missed)} workers: {total}."]
    troubled = sorted(np.flatnonzero(skipped + missed), key=lambda i: (-missed[i], -skipped[i]))
    for i in troubled[:_LISTED]:
        own = jax.tree.map(operator.itemgetter(i), small)
        first, *rest = _on_steps(own, leaves, [], calls=calls)
        if missed[i]:
            latest = "" if took_part[i] else ", the latest included"
            rest.append(f"Rounds that it missed: {missed[i]}{latest}. {_MISSED}")
        lines += [f"Worker {i}: {first}", *(f"  {line}" for line in rest)]
    if len(troubled) > _LISTED:
        lines.append(f"{len(troubled) - _LISTED} more workers have skipped.")
    for outer in find(state.outer, GuardState):
        first, *rest = _on_steps(guard_state("explain", outer), None, [], calls="rounds")
        lines += [f"Outer optimizer: {first}", *(f"  {line}" for line in rest)]
    return lines


def _on_steps(
    guard: GuardState, leaves: Leaves | None, windows: list[Any], calls: str | None = None
) -> list[str]:
    """The lines for one skip record. Without `leaves`, none of them is named."""
    record, scale, _ = guard
    leaves = [] if leaves is None else _fitting(record, leaves)
    record = SkipRecord(*jax.device_get(record))
    steps, skipped = int(record.steps), int(record.skipped)
    calls = calls or ("micro-batches" if windows else "steps")
    lines = [f"{steps} {calls} taken, {skipped or 'none'} skipped."]
    if len(windows) == 1:
        lines[0] += f" {without_boxes(windows[0]).progress()}"
    if scale is not None:
        lines[0] += f" The loss scale is {float(scale.scale):.10g}."
    if skipped:
        since = steps - int(record.steps_at_skip)
        one = calls.removesuffix("es").removesuffix("s")
        when = f"{since} good {calls if since > 1 else one} ago" if since else "the latest"
        call = int(record.steps_at_skip) + skipped
        diagnosis = _diagnosis(guard, record)
        lines.append(f"The last skip was call {call}, {when}: {'; '.join(diagnosis.causes)}.")
        faults = zip(leaves, record.leaf_faults, strict=False)
        lines += _listed([f"{leaf_name(p)}: {_LEAF_CAUSES[Fault(f)]}" for (p, _), f in faults if f])
        lines.append(_advice(record, diagnosis))
    return lines


def _diagnosis(guard: GuardState, record: SkipRecord) -> Diagnosis:
    diagnosis = _DIAGNOSES.get(int(record.fault), Diagnosis((), "check the gates."))
    for state in having(guard, "explain_skip"):
        diagnosis = without_boxes(state).explain_skip(record, diagnosis)
    # The gate may be gone, if the state was converted to another transform since.
    return diagnosis._replace(causes=diagnosis.causes or ("a gate vetoed it",))


def _advice(record: SkipRecord, diagnosis: Diagnosis) -> str:
    streak, remedy = int(record.consecutive_skipped), diagnosis.remedy
    if streak == 0:
        if record.skipped > 20 and record.skipped > record.steps // 10:
            return f"The run goes on, but skips often. To find out why, {remedy}"
        return "The run has recovered. A rare skip is harmless."
    if diagnosis.outlook:
        return diagnosis.outlook
    if is_stuck(record):
        return f"The run is stuck: {streak} skipped in a row. To free it, {remedy}"
    return f"If it goes on, {remedy}"


def _listed(items: list[str]) -> list[str]:
    more = [f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return [f"  {item}" for item in items[:_LISTED] + more]


def _fitting(record: SkipRecord, leaves: Leaves) -> Leaves:
    """The leaves that `record` has a fault for. It raises if those are not the ones given."""
    if len(leaves) > np.size(record.leaf_faults):
        # A whole Equinox model also has Python floats, such as dropout rates, which `init` lacked.
        leaves = [(path, x) for path, x in leaves if not isinstance(x, float)] or leaves
    if np.ndim(record.steps):
        raise ValueError(
            f"explain: this is a batch of states, of shape {np.shape(record.steps)}. "
            "Pick one with jax.tree.map(lambda x: x[i], state)."
        )
    if len(record.leaf_faults) != max(len(leaves), 1):
        raise ValueError(
            f"explain: params has {len(leaves)} floating leaves, but the state was made for "
            f"{len(record.leaf_faults)}. Pass the tree that was given to init."
        )
    return leaves
