"""Read the skip record as arrays, for use in a program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.boxes import unboxed
from optx._base.numerics import INT32_MAX
from optx._base.trees import find
from optx._core.local_state import local_state
from optx._core.record import GuardState


class Report(NamedTuple):
    """What a chain has done so far. Counts stop at 2**31 - 1.

    Attributes:
        steps: Calls that were not skipped.
        skipped: Calls that were skipped.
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
    """Read how many steps a chain has taken and skipped, its gradient norm and its loss scale.

    This works under `jit`. For `local_steps`, the result covers all workers. It has the sums of
    their steps and skips, their longest run of skips, whether all are finite, the root mean square
    of their norms, and their lowest scale.

    Args:
        state: The state of a transform that holds a chain, or any pytree that holds such a state,
            such as a Flax `TrainState` or `nnx.Optimizer`.

    Returns:
        A `Report` of arrays, which stay valid after `state` is donated.

    Examples:
        >>> tx, grads = optx.chain(optx.sgd(0.1)), jnp.array([3.0, 4.0])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> float(optx.report(state).grad_norm)
        5.0
    """
    if local := local_state(state):
        return _over_workers(report(local.inner))
    record, scale, _ = guard_state("report", state)
    result = Report(
        steps=record.steps,
        skipped=record.skipped,
        consecutive_skipped=record.consecutive_skipped,
        finite=record.consecutive_skipped == 0,
        grad_norm=record.grad_norm,
        loss_scale=jnp.ones_like(record.steps, jnp.float32) if scale is None else scale.scale,
    )
    return jax.tree.map(jnp.copy, result)  # The copies outlive a donated state.


def _over_workers(each: Report) -> Report:
    total = lambda counts: jnp.minimum(counts, INT32_MAX // counts.size).sum(dtype=jnp.int32)
    return Report(
        steps=total(each.steps),
        skipped=total(each.skipped),
        consecutive_skipped=each.consecutive_skipped.max(),
        finite=each.finite.all(),
        grad_norm=jnp.sqrt(jnp.square(each.grad_norm).mean()),
        loss_scale=each.loss_scale.min(),
    )


def guard_state(call: str, state: Any) -> GuardState:
    """The one guard's state within `state`. Its record and its loss scale are unboxed."""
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
    record, scale, inner = found[0]
    return GuardState(unboxed(record), scale and unboxed(scale), inner)
