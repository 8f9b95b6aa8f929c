"""Read the skip record: as arrays for a program, and as text for a person."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._boxes import unboxed
from optx._guard import Fault, GuardState, SkipRecord
from optx._trees import Tree, find, leaf_name, trainable

_STUCK = 3  # Skips in a row, with no backoff left to try, that count as a stuck run.
_LISTED = 8

_CAUSES = {
    Fault.OVERFLOW: "the gradients held an inf, or were too large to square",
    Fault.NAN: "the gradients held a NaN",
    Fault.EXTRA: "an extra argument of update, such as batch_weight, was negative or not finite",
    Fault.EMPTY: "the micro-batch had batch_weight=0, and gradients that were not finite",
    Fault.UPDATE: "a stage made a non-finite update from finite gradients",
    Fault.STATE: "a stage turned its state non-finite on finite gradients",
}
_LEAF_CAUSES = {Fault.OVERFLOW: "inf or too large", Fault.NAN: "NaN", Fault.UPDATE: "bad update"}
_FORWARD = (
    "look for NaN in the batch, and for log(0) or 0/0 in the model. If the forward pass overflows "
    "float16, as attention logits can, no loss scale can cure it: run that part under "
    "optx.amp.full_precision(), or use bfloat16."
)


class Report(NamedTuple):
    """What a chain has done so far. Counts stop at 2**31 - 1.

    Attributes:
        steps: Calls that were not skipped.
        skipped: Calls that were.
        consecutive_skipped: Skips since the last good step.
        finite: Whether the last call was a good step. True before the first.
        grad_norm: The last call's global norm, unscaled and before clipping. May be inf or NaN.
        loss_scale: The scale for the next loss, or 1 without a loss scale.
    """

    steps: jax.Array
    skipped: jax.Array
    consecutive_skipped: jax.Array
    finite: jax.Array
    grad_norm: jax.Array
    loss_scale: jax.Array


def report(state: Any) -> Report:
    """The counts of good and skipped steps, as arrays. Works under `jit`.

    Args:
        state: The state of a transform that holds a chain, or any pytree around it, such as a
            Flax `TrainState` or `nnx.Optimizer`.

    Examples:
        >>> tx, grads = optx.chain(optx.sgd(0.1)), jnp.array([3.0, 4.0])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> float(optx.report(state).grad_norm)
        5.0
    """
    record, scale = _read("report", state)
    result = Report(
        steps=record.steps,
        skipped=record.skipped,
        consecutive_skipped=record.consecutive_skipped,
        finite=record.consecutive_skipped == 0,
        grad_norm=record.grad_norm,
        loss_scale=jnp.ones_like(record.steps, jnp.float32) if scale is None else scale.scale,
    )
    return jax.tree.map(jnp.copy, result)  # So that it outlives a state that is donated.


def explain(state: Any, params: Tree) -> str:
    """Say when the last skip was, which leaves caused it, whether the run is stuck, what to try.

    Args:
        state: As for `report`, but outside `jit`.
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
    record, scale = _read("explain", state)
    leaves = jax.tree.leaves_with_path(trainable(params))
    if len(leaves) > np.size(record.leaf_faults):  # A whole Equinox model, with its dropout rates.
        leaves = [(path, x) for path, x in leaves if not isinstance(x, float)] or leaves
    _check_readable(record, len(leaves))
    record, scale = jax.device_get((record, scale))
    steps, skipped = int(record.steps), int(record.skipped)
    lines = [f"{steps} steps taken, {skipped or 'none'} skipped."]
    if scale is not None:
        lines[0] += f" The loss scale is {scale.scale:.10g}."
    if skipped:
        since = steps - int(record.steps_at_skip)
        when = f"{since} good step{'s' * (since > 1)} ago" if since else "the latest"
        call = int(record.steps_at_skip) + skipped
        cause = _CAUSES[Fault(int(record.fault))]
        lines.append(f"The last skip was call {call}, {when}: {cause}.")
        faults = zip(leaves, record.leaf_faults, strict=False)
        lines += _listed([f"{leaf_name(p)}: {_LEAF_CAUSES[Fault(f)]}" for (p, _), f in faults if f])
        lines.append(_advice(record, scale))
    if broken := [leaf_name(path) for path, p in leaves if not jnp.isfinite(p).all()]:
        lines.append("These parameters are not finite. Restore a checkpoint, and lower the rate:")
        lines += _listed(broken)
    return "\n".join(lines)


def _advice(record: SkipRecord, scale: Any) -> str:
    streak, fault = int(record.consecutive_skipped), Fault(int(record.fault))
    if fault == Fault.EXTRA:
        remedy = "check how that argument is computed."
    elif fault == Fault.EMPTY:
        remedy = "leave empty micro-batches out, or divide the loss by max(tokens, 1)."
    elif fault in (Fault.UPDATE, Fault.STATE):
        remedy = "check the schedules, and any stage that divides or takes a root."
    else:
        remedy = _FORWARD
    if streak == 0:
        if record.skipped > 20 and record.skipped > record.steps // 10:
            return f"The run goes on, but skips often. To find out why, {remedy}"
        return "The run has recovered. A rare skip is harmless, and normal under a dynamic scale."
    can_back_off = scale is not None and scale.dynamic and scale.scale > scale.min_scale
    if scale is not None and can_back_off and remedy is _FORWARD:
        return (
            f"{streak} skipped in a row, and the loss scale is backing off. If the skips go on "
            f"down to min_scale={scale.min_scale:g}, {remedy}"
        )
    if scale is not None and not scale.dynamic and remedy is _FORWARD:
        remedy = f"try a lower static scale, or dynamic_loss_scale(). Then {remedy}"
    if streak < _STUCK:
        return f"If it goes on, {remedy}"
    floor = ", with the loss scale at min_scale" if scale and scale.scale <= scale.min_scale else ""
    return f"The run is stuck: {streak} skipped in a row{floor}. To free it, {remedy}"


def _listed(items: list[str]) -> list[str]:
    more = [f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return [f"  {item}" for item in items[:_LISTED] + more]


def _read(call: str, state: Any) -> tuple[SkipRecord, Any]:
    found = find(state, GuardState)
    if not found:
        raise ValueError(
            f"{call}: this {type(state).__name__} holds no skip record. The first argument is the "
            "optimizer's state, and a bare optimizer is unguarded: wrap it in optx.chain(...)."
        )
    if len(found) > 1:
        raise ValueError(
            f"{call}: found {len(found)} skip records. Pass the state of one chain, or put "
            "optx.chain(...) around the whole transform."
        )
    record, scale, _ = found[0]
    return unboxed(record), scale and unboxed(scale)


def _check_readable(record: SkipRecord, leaves: int) -> None:
    if isinstance(record.steps, Tracer):
        raise TypeError("explain: the state is being traced. Call it outside jit, or use report.")
    if np.ndim(record.steps):
        raise ValueError(
            f"explain: this is a batch of states, of shape {np.shape(record.steps)}. "
            "Pick one with jax.tree.map(lambda x: x[i], state)."
        )
    if len(record.leaf_faults) != max(leaves, 1):
        raise ValueError(
            f"explain: params has {leaves} floating leaves, but the state was made for "
            f"{len(record.leaf_faults)}. Pass the tree that was given to init."
        )
