"""Round half-precision weights stochastically, so that they can learn without master weights.

Rounded to nearest, a bfloat16 weight of 1 ignores any update below 0.002. So the final update is
replaced by one that moves the weight exactly to one of the two bfloat16 or float16 values around
the true sum. The choice is random, such that the mean of the new update is the true one.
"""

from typing import Any

import jax

from optx._base.boxes import leaf_key
from optx._base.fields import update_counts
from optx._base.numerics import narrow_leaves, zero_count
from optx._base.trees import drop, find, leaf_name, overlay, paths
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.record import GuardState
from optx._core.stage import Stage
from optx._storage.masters import MasterState, step_at_random
from optx._storage.noise import seeds


def rounded_at_random(flow: Flow, stage: Stage, state: Any, ctx: Context) -> Flow:
    """`flow`, with such an update for each half-precision leaf that has no master weight."""
    half = narrow_leaves(drop(ctx.given if ctx.params is None else ctx.params, ctx.frozen))
    mastered = {leaf_key(p) for node in find(state, MasterState) for p in paths(node.master)}
    half = drop(half, {path for path in paths(half) if leaf_key(path) in mastered})
    if not paths(half):
        return flow
    if ctx.params is None:
        raise ValueError(
            f"{stage.name}: the gradient of {leaf_name(paths(half)[0])} is in half precision, and "
            "update got params=None. Such a weight would lose its small updates unless they are "
            "rounded for it. Call tx.update(grads, state, params)."
        )
    # Any count that changes from one update to the next can seed the noise.
    count = (
        state.record.steps
        if isinstance(state, GuardState)
        else sum(update_counts(state), zero_count())
    )
    updates, noise = flow.values(), seeds(half, count, 3, ctx.shards.number)
    chosen = drop(updates, set(paths(updates)) - set(paths(half)))
    return Flow(overlay(updates, jax.tree.map(step_at_random, half, chosen, noise)), live=flow.live)
