"""Run someone else's `init` and `update` as a stage, under the rules that ours follow."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.numerics import all_of, cast, keep, widen
from optx._base.trees import Path, Tree, check_alike, find, is_trainable, leaf_name
from optx._core import placement
from optx._core.arguments import per_example_error
from optx._core.protocol import Context, Flow, Stage, Step
from optx._core.record import GuardState
from optx._core.select_first import Program, Verdict
from optx._core.state_check import remembering
from optx._core.trial import has_window

_CALLS: ContextVar[list[tuple[Stage, Context | None]] | None] = ContextVar("optx", default=None)


def is_hidden() -> bool:
    """Whether a `Foreign` stage is running, so that the caller is another library's wrapper."""
    return _CALLS.get() is not None


def note_call(stage: Stage, ctx: Context | None) -> None:
    """Tell the `Foreign` stage that is running, if any, of a call to a transform of ours.

    Only so can it learn what it wraps. The context is that of `update`, and None for `init`.
    """
    if (calls := _CALLS.get()) is not None:
        calls.append((stage, ctx))


@contextlib.contextmanager
def _noting_calls() -> Iterator[list[tuple[Stage, Context | None]]]:
    token = _CALLS.set(calls := [])
    try:
        yield calls
    finally:
        _CALLS.reset(token)
    for call in calls:
        note_call(*call)  # Wrappers nest, and an outer one hides all that an inner one does.


class Foreign(Stage):
    """Such a stage does not know the verdict. It always runs, with selects added to its program."""

    state_type = object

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
        with _noting_calls() as calls:
            state = self.their_init(params)
        for stage, _ in calls:
            placement.check_hidden_gates(self.name, stage, state)
        # Copy every leaf, since a state that holds the parameters themselves cannot be donated.
        return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype, copy=True), state)

    def learning_rate(self, state: Any) -> jax.Array | None:
        """The rate that `optax.inject_hyperparams` keeps in the state. No other can be seen."""
        settings = lambda node: getattr(node, "hyperparams", {})
        # The rate of one group of `optax.partition` would not be that of the whole stage.
        is_leaf = lambda node: "learning_rate" in settings(node) or hasattr(node, "inner_states")
        rates = [settings(node).get("learning_rate") for node in jax.tree.leaves(state, is_leaf)]
        rates = [rate for rate in rates if rate is not None]
        return cast(rates[0], jnp.float32) if len(rates) == 1 else None

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return jnp.zeros_like(size)  # It had no trial, so it is trusted.

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        return ctx.once(lambda: self._first(flow, state, ctx), flow, state)

    def _first(self, flow: Flow, state: Any, ctx: Context) -> tuple[tuple[Flow, Any], Step | None]:
        update = lambda *args: self._checked_update(*args, ctx)
        arguments = lambda flow, state, ctx: (flow.values(), state, jax.tree.map(widen, ctx.params))
        args = arguments(flow, state, ctx)
        program = None if ctx.ok is None else Program.of(update, *args)

        def guarded(args: Any, verdict: Verdict) -> tuple[Tree, Any]:
            if program:
                return program.run(args, args[1], verdict)
            updates, new = update(*args)
            return updates, jax.tree.map(verdict.choose, new, args[1])

        def repeated(flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
            updates, new = guarded(arguments(flow, state, ctx), Verdict(ctx.ok, after_trial=True))
            return Flow(jax.tree.map(_finite_part, updates)), new

        if not ctx.trial:
            updates, new = update(*args) if ctx.ok is None else guarded(args, Verdict(ctx.ok))
            return (Flow(updates), new), None
        updates, new = program.run(args) if program else update(*args)
        # A chain inside this stage has a guard of its own. If that skips, the whole step must.
        for after, before in zip(find(new, GuardState), find(state, GuardState), strict=True):
            skipped = after.record.consecutive_skipped > before.record.consecutive_skipped
            ctx.trial.veto(all_of(ctx.ok, skipped.any()))
        # The trial does not wait for the verdict, except to tell which windows it has closed.
        new = keep(ctx.ok, new, state) if has_window(state) else new
        return (Flow(updates), new), repeated if program and program.is_repeatable else None

    def _checked_update(
        self, grads: Tree, state: Any, params: Tree | None, ctx: Context
    ) -> tuple[Tree, Any]:
        extra = {k: v for k, v in ctx.extra.items() if self.takes_any or k in self.takes}
        with _noting_calls() as calls:
            result = self.their_update(grads, state, params, **extra)
        for stage, inside in calls:
            placement.check_hidden_gates(self.name, stage, state)
            if inside:
                placement.check_hidden_update(self.name, stage, inside, ctx)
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
    return jnp.where(jnp.isfinite(update), update, 0)
