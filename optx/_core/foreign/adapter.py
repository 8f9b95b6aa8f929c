"""Run someone else's `init` and `update` as a stage, under the rules that ours follow."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from optx._base.facts import all_having, holds_ours
from optx._base.numerics import cast, keep, widen
from optx._base.trees import (
    Path,
    Tree,
    check_alike,
    find,
    is_trainable,
    leaf_name,
    paths,
)
from optx._core import placement
from optx._core.arguments import per_example_error
from optx._core.foreign.select_first import Program, Verdict
from optx._core.foreign.trial import has_window
from optx._core.protocol import Applies, Context, Flow, Placement, Stage, Step
from optx._core.record import GuardState
from optx._core.state_check import remembering


class Foreign(Stage):
    """Such a stage does not know the verdict. It always runs, with selects added to its program."""

    state_type, placement = object, Placement(applies=Applies.UNKNOWN)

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

    def named_extras(self) -> set[str]:
        return self.takes

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        return remembering(self, self._init, jax.tree.map(widen, params))

    def _init(self, params: Tree) -> Any:
        state = self.their_init(params)
        placement.check_hidden_state(self.name, state, None)
        # Copy every leaf, since a state that holds the parameters themselves cannot be donated.
        return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype, copy=True), state)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return jnp.zeros_like(size)  # It had no trial, so it is trusted.

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        return ctx.once(lambda: self._first(flow, state, ctx), flow, state)

    def _first(self, flow: Flow, state: Any, ctx: Context) -> tuple[tuple[Flow, Any], Step | None]:
        update = functools.partial(self._checked_update, ctx)
        arguments = lambda flow, state, ctx: (flow.values(), state, jax.tree.map(widen, ctx.params))
        args = arguments(flow, state, ctx)
        if holds_ours(state):
            placement.check_hidden_state(self.name, state, ctx)
        program = None if ctx.ok is None else Program.of(ctx.ok, update, *args)
        if not (program or ctx.ok is None or isinstance(ctx.ok, Tracer) or ctx.ok):
            return (Flow(args[0]), state), None  # Outside jit, the step is known not to count.

        def guarded(args: Any, verdict: Verdict) -> tuple[Tree, Any]:
            if program:
                return program.guarded(args, args[1], verdict)
            updates, new = update(*args)
            return updates, jax.tree.map(verdict.choose, new, args[1])

        def repeated(flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
            assert ctx.ok is not None
            updates, new = guarded(arguments(flow, state, ctx), Verdict(ctx.ok, after_trial=True))
            return Flow(jax.tree.map(_finite_part, updates)), new

        if ctx.ok is None or not ctx.trial:
            updates, new = update(*args) if ctx.ok is None else guarded(args, Verdict(ctx.ok))
            return (Flow(updates), new), None
        updates, new = program.run(args, ctx.ok) if program else update(*args)
        # A chain inside this stage has a guard of its own. If that skips, the whole step must.
        for after, before in zip(find(new, GuardState), find(state, GuardState), strict=True):
            skipped = after.record.consecutive_skipped > before.record.consecutive_skipped
            ctx.trial.veto(ctx.ok & skipped.any())
        # The trial does not wait for the verdict, except to tell which windows it has closed.
        new = keep(ctx.ok, new, state) if has_window(state) else new
        return (Flow(updates), new), repeated if program and program.is_repeatable else None

    def _checked_update(
        self, ctx: Context, grads: Tree, state: Any, params: Tree | None
    ) -> tuple[Tree, Any]:
        # A line search refuses what its loss does not take, such as the argument of a gate.
        withheld = ctx.claimed if (searches := any(all_having(state, "is_strict"))) else ()
        is_wanted = lambda name: name in self.takes or (self.takes_any and name not in withheld)
        extra = {name: x for name, x in ctx.extra.items() if is_wanted(name)}
        if searches and len(paths(extra.get("grad", grads))) > len(paths(grads)):
            raise ValueError(
                f"{self.name} has a line search, which needs all the parameters that value_fn and "
                "grad are for, but it steps only some. Take it out of the partition."
            )
        with placement.hiding(ctx) if holds_ours(state) else contextlib.nullcontext():
            result = self.their_update(grads, state, params, **extra)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"{self.name} must return (updates, state), got a {type(result).__name__}."
            )
        updates, new = result
        if error := per_example_error(self.name, grads, updates):
            raise ValueError(error)
        check_alike(self.name, ("updates it returned", "gradients"), updates, grads)
        check_alike(self.name, ("state it returned", "state it was given"), new, state)
        return updates, jax.tree.map_with_path(self._as_before, new, state)

    def _as_before(self, path: Path, new: Any, old: Any) -> jax.Array:
        dtype = jnp.asarray(old).dtype
        if is_trainable(new) and not is_trainable(old):
            raise TypeError(
                f"{self.name} turned {leaf_name(path)} of its state from {dtype} into a float. "
                "State must keep its dtype, so start it as a float."
            )
        return cast(new, dtype)


@jax.jit
def _finite_part(update: jax.Array) -> jax.Array:
    """`update`, without any element that the trial found finite and this run does not."""
    return jnp.where(jnp.isfinite(update), update, -0.0)
