"""Run someone else's `init` and `update` as a stage, under the rules that ours follow."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optx._arguments import per_example_error
from optx._guard import GuardState
from optx._hidden import checking_hidden_calls
from optx._numerics import cast, keep, widen
from optx._protocol import Context, Flow, Stage
from optx._state_check import remembering
from optx._trees import Path, Tree, check_alike, find, is_trainable, leaf_name


class Foreign(Stage):
    """It knows nothing of the verdict, so it always runs, and its state is selected afterwards."""

    state_type = object
    runs_once = True

    def __init__(self, name: str, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        self.name, self.their_init, self.their_update = name, init, update
        signature = inspect.signature(update)
        try:
            named = signature.bind_partial("updates", "state", "params").arguments
        except TypeError:
            raise TypeError(
                f"{name} has update{signature}, but must take (updates, state, params=None)."
            ) from None
        rest = [p for p in signature.parameters.values() if p.name not in named]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in rest)
        self.takes = {p.name for p in rest}

    def init(self, params: Tree) -> Any:
        return remembering(self, self._init, jax.tree.map(widen, params))

    def _init(self, params: Tree) -> Any:
        state = self.their_init(params)
        if any(held.loss_scale is not None for held in find(state, GuardState)):
            raise ValueError(
                f"{self.name} hides a loss scale, whose every backoff would be rolled back with "
                "the skipped step. Make the loss scale the first stage of the outermost optx.chain."
            )
        # Copies, since a state that holds the parameters themselves could not be donated.
        return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype, copy=True), state)

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        extra = {k: v for k, v in ctx.extra.items() if self.takes_any or k in self.takes}
        params = jax.tree.map(widen, ctx.params)
        with checking_hidden_calls(self.name, ctx):
            result = self.their_update(flow.values(), state, params, **extra)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"{self.name} must return (updates, state), got a {type(result).__name__}."
            )
        updates, new = result
        if error := per_example_error(self.name, flow.tree, updates):
            raise ValueError(error)
        check_alike(self.name, ("updates it returned", "gradients"), updates, flow.tree)
        check_alike(self.name, ("state it returned", "state it was given"), new, state)
        if ctx.late:
            # A chain in there has a guard of its own. If that skips, the whole step must.
            for after, before in zip(find(new, GuardState), find(state, GuardState), strict=True):
                skipped = after.record.consecutive_skipped > before.record.consecutive_skipped
                ctx.late.veto(keep(ctx.ok, skipped.any(), False))
        return Flow(updates), keep(
            ctx.ok, jax.tree.map_with_path(self._as_before, new, state), state
        )

    def _as_before(self, path: Path, new: Any, old: Any) -> jax.Array:
        dtype = jnp.asarray(old).dtype
        if is_trainable(new) and not is_trainable(old):
            raise TypeError(
                f"{self.name} turned {leaf_name(path)} of its state from {dtype} into a float. "
                "State must keep its dtype, so start it as a float."
            )
        return cast(new, dtype)
