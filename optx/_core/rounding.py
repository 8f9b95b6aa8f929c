"""Make half-precision weights learn without master weights, by rounding their sums at random.

Rounded to nearest, a bfloat16 weight of 1 ignores any update below 0.002. The guard therefore
returns the step to one of the two values around the sum, chosen so that its mean is the update.
"""

import jax

from optx._base.boxes import leaf_key
from optx._base.facts import all_having
from optx._base.numerics import narrow_leaves
from optx._base.trees import drop, find, leaf_name, overlay, paths
from optx._core.chain import WholeStep
from optx._core.protocol import Context, Flow, Stage
from optx._core.record import GuardState
from optx._storage.masters import MasterState, step_at_random
from optx._storage.noise import seeds


def rounded_at_random(flow: Flow, stage: Stage, state: GuardState, ctx: Context) -> Flow:
    """The result of `stage`, with such steps for the leaves that need them."""
    half = narrow_leaves(drop(ctx.given if ctx.params is None else ctx.params, ctx.frozen))
    mastered = {leaf_key(p) for node in find(state, MasterState) for p in paths(node.master)}
    half = drop(half, {path for path in paths(half) if leaf_key(path) in mastered})
    # Without a learning rate, the result may be a gradient that a stage outside goes on with.
    is_added = (
        isinstance(held, WholeStep) or held.rate_after(None, own) is not None
        for held, own in stage.walk_with(state.inner)
    )
    if not (paths(half) and (any(is_added) or _has_injected_rate(state))):
        return flow
    if ctx.params is None:
        raise ValueError(
            f"{stage.name}: the gradient of {leaf_name(paths(half)[0])} is in half precision, and "
            "update got params=None. Such a weight would lose its small updates unless they are "
            "rounded for it. Call tx.update(grads, state, params)."
        )
    updates, noise = flow.values(), seeds(half, state.record.steps, 3, ctx.shards.number)
    chosen = drop(updates, set(paths(updates)) - set(paths(half)))
    return Flow(overlay(updates, jax.tree.map(step_at_random, half, chosen, noise)), live=flow.live)


def _has_injected_rate(state: GuardState) -> bool:
    """Whether optax applies a rate under `inject_hyperparams`."""
    return any("learning_rate" in node.hyperparams for node in all_having(state.inner, "schedules"))
