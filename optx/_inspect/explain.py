"""Put the skip record into words, for a person."""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.boxes import parameters_in, without_boxes
from optx._base.fields import fields_of, is_known, update_counts
from optx._base.meshes import fetched
from optx._base.trees import (
    Path,
    Tree,
    children,
    find,
    is_trainable,
    leaf_name,
    printable,
    trainable,
)
from optx._core.gate import Account, GateState, is_stuck
from optx._core.local_state import LocalState, local_state
from optx._core.record import NAMED_SETTINGS, Fault, GuardState, SkipRecord
from optx._core.report import guard_state
from optx._core.windows import accumulators_in

Leaves = list[tuple[Path, Any]]

_LISTED = 8
_MISSED = (
    "In those it skipped every step, its parameters turned non-finite, or outer could not take the "
    "step. If it alone keeps missing on good data, its own state is not finite, and "
    "convert_state(state, init, params) replaces that. If all workers do, check outer's schedules."
)

_CHECK_THE_MODEL = (
    "call optx.diagnose(step, params, state, batch) with a batch that is skipped. It names the "
    "argument or the line where the inf or NaN begins, which the leaves do not, since it spreads."
)
_FLOAT16 = (
    " If the forward pass overflows float16, no loss scale can cure it: run that part under "
    "optx.amp.full_precision(), or use bfloat16."
)
_RECOVERED = (
    "The run has recovered. A rare skip does no harm. In a step that you wrote by hand, any state "
    "of the model's own, such as BatchNorm statistics, must go through optx.rollback."
)
_VETOES = (
    "A gate cannot tell a corrupt batch from a rare class or task, so it may be dropping real "
    "data. Look at the batches of the skipped calls, or use a global clip in its place."
)
_HUGE_NORM = 1e8
_CHECK_THE_STAGES = "check the schedules, and any stage that divides or takes a root."
# Any other fault comes from a gate, and the gate's own `explain_skip` puts it into words.
_ACCOUNTS = {
    Fault.OVERFLOW: Account(
        ("the gradients held an inf, or were too large to square",), _CHECK_THE_MODEL
    ),
    Fault.NAN: Account(("the gradients held a NaN",), _CHECK_THE_MODEL),
    Fault.LOSS: Account(("the loss was not finite",), _CHECK_THE_MODEL),
    Fault.UPDATE: Account(
        ("a stage made a non-finite update from finite gradients",), _CHECK_THE_STAGES
    ),
    Fault.STATE: Account(
        ("a stage turned its state non-finite on finite gradients",), _CHECK_THE_STAGES
    ),
    Fault.TOO_LARGE: Account(
        ("the gradients times the rates and factors of the stages were too large",),
        "lower the learning rate, or the factor of a scale.",
    ),
    Fault.EXTRA: Account(
        ("an extra argument of update, batch_weight, was negative or not finite",),
        "check how that argument is computed.",
    ),
    Fault.OTHER_SETTING: Account(
        ("a setting of a stage, given as a JAX scalar or a schedule, was out of its range",),
        "correct that setting. A schedule stays at that value, as a skip does not advance it.",
    ),
    Fault.EMPTY: Account(
        ("the batch was empty, with batch_weight=0",),
        "leave empty batches out. Under accumulate, dividing the loss by max(tokens, 1) does too.",
    ),
} | {
    Fault.SETTING + i: Account(
        (f"a stage's {name} was not {allowed.text}",),
        f"correct {name}. A schedule stays at that value, as a skip does not advance it.",
    )
    for i, (name, allowed) in enumerate(NAMED_SETTINGS.items())
}
_LEAF_CAUSES = {Fault.OVERFLOW: "inf or too large", Fault.NAN: "NaN", Fault.UPDATE: "bad update"}


def explain(state: Any, params: Tree) -> str:
    """Say when the last skip was and why, what else looks wrong, and what to try.

    It reads only the state, and runs nothing. To find where an inf or NaN began, use `diagnose`.

    Args:
        state: As for `report`, but outside `jit`. Under `local_steps`, it covers each worker.
        params: The parameters, which give the leaves their names. With a whole NNX model, or all of
            a Linen model's variables, it also checks the model's own state. So it does for any
            arrays that lie beside the optimizer's state in `state`, as in a `TrainState`.

    Examples:
        >>> tx, params = optx.chain(optx.sgd(0.1)), {"b": jnp.ones(2), "w": jnp.ones(2)}
        >>> _, state = tx.update({**params, "w": jnp.array([1, jnp.nan])}, tx.init(params))
        >>> print(optx.explain(state, params))  # doctest: +ELLIPSIS
        0 steps taken, 1 skipped.
        The last skip was call 1, the latest: the gradients held a NaN.
          ['w']: NaN
        If it goes on, call optx.diagnose(step, params, state, batch) ...
    """
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(state)):
        raise TypeError("explain: the state is being traced. Call it outside jit, or use report.")
    local = local_state(state)
    guard = guard_state("explain", local.inner if local else state)
    floats = lambda tree: jax.tree.leaves_with_path(trainable(tree))
    leaves = given = floats(params)
    if len(given) != np.shape(guard.record.leaf_faults)[-1]:
        leaves = floats(parameters_in(params))
    beside = jax.tree.leaves_with_path(state, lambda node: is_known(node))
    trained = {id(x) for _, x in leaves}
    others = [(path, x) for path, x in given + beside if is_trainable(x) and id(x) not in trained]
    outside = list(_averages_outside(state))
    broken = [
        *_not_finite(leaves, "These parameters are not finite. Restore a checkpoint:"),
        *_not_finite(
            others,
            "The model's own state is not finite, and no skip protects that. Restore a checkpoint, "
            "and from then on pass it through optx.rollback in each step:",
        ),
        *_not_finite(
            outside,
            "The state of a stage outside the chain is not finite, and no skip protects that. One "
            "bad micro-batch does this to the sum in optax.MultiSteps, for good. Restore a "
            "checkpoint, and make optx.chain the outermost transform, with optx.accumulate in it:",
        ),
    ]
    if local:
        lines = _on_rounds(local, guard, leaves, not broken)
    else:
        lines = _on_steps(guard, leaves, accumulators_in(guard), not broken)
    return "\n".join(map(printable, lines + broken))


def _not_finite(leaves: Leaves, heading: str) -> list[str]:
    names = [leaf_name(path) for path, x in leaves if not jnp.isfinite(x).all()]
    return [heading, *_listed(names)] if names else []


def _averages_outside(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The running sums and moments of the stages that lie around the chain, or beside it."""
    if isinstance(node, GuardState | LocalState):
        return
    for key, child in (children(node) or {}).items():
        if getattr(key, "name", None) in fields_of(node).averages:
            leaves = jax.tree.leaves_with_path(trainable(child))
            yield from (((*path, key, *rest), x) for rest, x in leaves)
        else:
            yield from _averages_outside(child, (*path, key))


def _on_rounds(state: LocalState, guard: GuardState, leaves: Leaves, is_sound: bool) -> list[str]:
    """The lines for a run of local steps: on each worker that has skipped, and then on `outer`."""
    windows = accumulators_in(guard)
    # Only what is small is fetched, since the other workers may be at the end of a slow link.
    small = guard._replace(inner=find(guard.inner, GateState))
    small, took_part, missed = jax.tree.map(fetched, (small, state.took_part, state.missed))
    skipped, calls = small.record.skipped, "micro-batches" if windows else "steps"
    total = f"{small.record.steps.sum()} {calls} taken, {skipped.sum() or 'none'} skipped"
    lines = [f"{len(missed)} workers: {total}."]
    each = [jax.tree.map(operator.itemgetter(i), small) for i in range(len(missed))]
    troubled = [i for i, own in enumerate(each) if skipped[i] or missed[i] or _concerns(own)]
    troubled.sort(key=lambda i: (-missed[i], -skipped[i]))
    for i in troubled[:_LISTED]:
        first, *rest = _on_steps(each[i], leaves, [], is_sound, calls)
        if missed[i]:
            latest = "" if took_part[i] else ", the latest included"
            rest.append(f"Rounds that it missed: {missed[i]}{latest}. {_MISSED}")
        lines += [f"Worker {i}: {first}", *(f"  {line}" for line in rest)]
    if len(troubled) > _LISTED:
        lines.append(f"{len(troubled) - _LISTED} more workers have skipped or are in trouble.")
    for outer in find(state.outer, GuardState):
        first, *rest = _on_steps(guard_state("explain", outer), None, [], is_sound, "rounds")
        lines += [f"Outer optimizer: {first}", *(f"  {line}" for line in rest)]
    return lines


def _on_steps(
    guard: GuardState, leaves: Leaves | None, windows: list[Any], is_sound: bool, calls: str = ""
) -> list[str]:
    """The lines for one skip record. Without `leaves`, none of them is named.

    `is_sound` says that the model's arrays are all finite. If they are not, that is the cause
    of the skips, and any other advice would mislead.
    """
    record, scale, _ = guard
    leaves = [] if leaves is None else _fitting(record, leaves)
    record = SkipRecord(*jax.device_get(record))
    steps, skipped = int(record.steps), int(record.skipped)
    # A run that gained its `accumulate` on the way has more updates than its windows could make.
    in_windows = windows and 2 * max(map(int, update_counts(windows)), default=0) <= steps
    calls = calls or ("micro-batches" if in_windows else "steps")
    concerns = _concerns(guard._replace(record=record))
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
        account = _account(guard, record, leaves)
        lines.append(f"The last skip was call {call}, {when}: {'; '.join(account.causes)}.")
        faults = zip(leaves, record.leaf_faults, strict=False)
        lines += _listed([f"{leaf_name(p)}: {_LEAF_CAUSES[Fault(f)]}" for (p, _), f in faults if f])
        if is_sound and ((advice := _advice(record, account)) or not concerns):
            lines.append(advice or _RECOVERED)
    return lines + concerns


def _concerns(guard: GuardState) -> list[str]:
    """What speaks against a run although it takes its steps."""
    record, scale, _ = guard
    gates = map(without_boxes, find(guard, GateState))
    found = [text for gate in gates if (text := gate.concern(record))]
    if record.consecutive_skipped or not record.steps:
        return found
    if record.grad_norm == 0:
        remedy = "a higher loss scale" if scale else "optx.amp.dynamic_loss_scale() in the chain"
        found.append(
            "The last gradients were all zero. If the model computes in float16, they have "
            f"underflowed, and it needs {remedy}; optx.amp.ranges shows where. Otherwise, check "
            "that the loss depends on the parameters."
        )
    elif record.grad_norm > _HUGE_NORM:
        found.append(
            f"The last gradient norm was {float(record.grad_norm):.3g}. Unless the loss is meant "
            "to be that steep, the run is diverging, or its loss is scaled and nothing unscales it."
        )
    return found


def _account(guard: GuardState, record: SkipRecord, leaves: Leaves) -> Account:
    account = _ACCOUNTS.get(int(record.fault), Account((), "check the gates."))
    if record.fault == Fault.LOSS and (worst := record.leaf_faults.max()):
        account = account._replace(causes=account.causes + _ACCOUNTS[int(worst)].causes)
    dtypes = {jnp.result_type(x).name for _, x in leaves}
    in_float16 = "float16" in dtypes or (guard.loss_scale and "bfloat16" not in dtypes)
    if record.fault in (Fault.OVERFLOW, Fault.NAN, Fault.LOSS) and in_float16:
        account = account._replace(remedy=_CHECK_THE_MODEL + _FLOAT16)
    for state in find(guard, GateState):
        account = without_boxes(state).explain_skip(record, account)
    # The gate may be gone, if the state was converted to another transform since.
    return account._replace(causes=account.causes or ("a gate vetoed it",))


def _advice(record: SkipRecord, account: Account) -> str | None:
    streak, remedy = int(record.consecutive_skipped), account.remedy
    if streak == 0:
        is_often = record.skipped > 20 and record.skipped > record.steps // 10
        if is_often:
            return f"The run goes on, but skips often. To find out why, {remedy}"
        return _VETOES if record.fault == Fault.VETO else None
    if account.outlook:
        return account.outlook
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
