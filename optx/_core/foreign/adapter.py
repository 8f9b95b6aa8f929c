"""Run someone else's `init` and `update` as a stage, under the rules that ours follow."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from optx._base.fields import all_states, holds_ours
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
from optx._core.arguments import per_example_error
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.foreign import hidden
from optx._core.foreign.behaviour import is_line_search
from optx._core.foreign.faults import Faults
from optx._core.foreign.select_first import Program, Verdict
from optx._core.record import GuardState
from optx._core.stage import Stage
from optx._core.state_check import remembered_init
from optx._core.traits import Applies, Placement
from optx._core.windows import accumulators_in

Step = Callable[[Flow, Any, Context], tuple[Flow, Any]]


class Foreign(Stage):
    """Another library's stage. It cannot be told the verdict, so selects are added around it."""

    state_type, placement = object, Placement(applies=Applies.UNKNOWN)
    is_bounded = False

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
        self.reads = tuple(p.name for p in rest)

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        return remembered_init(self, self._init, jax.tree.map(widen, params))

    def _init(self, params: Tree) -> Any:
        state = self.their_init(params)
        hidden.check_no_gate_in(self.name, state)
        # Copy every leaf, since a state that holds the parameters themselves cannot be donated.
        return jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype, copy=True), state)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        # This is used only under `check_updates=False`, with which the user says that the stage is
        # safe.
        return jnp.zeros_like(size)

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        update, args, program = self._prepared(flow, state, ctx)
        if ctx.ok is None:
            updates, new = update(*args)
        elif _is_known_to_skip(program, ctx.ok):
            updates, new = args[0], state
        else:
            updates, new = _guarded_update(update, args, program, Verdict(ctx.ok))
        return Flow(updates), new

    def trial_step(
        self, flow: Flow, state: Any, ctx: Context, faults: Faults
    ) -> tuple[Flow, Any, Step | None]:
        """The stage's run in a trial: its updates, its new state, and a step that repeats them.

        That step is None if repeating the stage would be costly, or would have side effects.
        """
        assert ctx.ok is not None
        update, args, program = self._prepared(flow, state, ctx)
        if _is_known_to_skip(program, ctx.ok):
            return Flow(args[0]), state, None
        updates, new = program.run(args, ctx.ok) if program else update(*args)
        # A chain inside this stage has a second guard. If that one skips, the whole step must.
        for after, before in zip(find(new, GuardState), find(state, GuardState), strict=True):
            skipped = after.record.consecutive_skipped > before.record.consecutive_skipped
            faults.veto(ctx.ok & skipped.any())
        # The trial's state is thrown away. It needs a select only if it holds an `accumulate`,
        # since the guard reads from it which windows have closed.
        new = keep(ctx.ok, new, state) if accumulators_in(state) else new

        def repeated(flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
            assert ctx.ok is not None
            verdict = Verdict(ctx.ok, after_trial=True)
            updates, new = _guarded_update(update, _arguments(flow, state, ctx), program, verdict)
            return Flow(jax.tree.map(_finite_part, updates)), new

        return Flow(updates), new, repeated if program and program.is_repeatable else None

    def _prepared(self, flow: Flow, state: Any, ctx: Context) -> tuple[Any, Any, Program | None]:
        """The stage's `update`, its arguments, and its `Program`, which may be None."""
        update, args = functools.partial(self._checked_update, ctx), _arguments(flow, state, ctx)
        if holds_ours(state):
            hidden.check_no_gate_in(self.name, state)
            hidden.check_no_masters_in(self.name, state, ctx)
        return update, args, None if ctx.ok is None else Program.of(ctx.ok, update, *args)

    def _checked_update(
        self, ctx: Context, grads: Tree, state: Any, params: Tree | None
    ) -> tuple[Tree, Any]:
        """Call their `update` with the extra arguments that it takes, and check its results."""
        # A line search passes the extra arguments on to its loss, and refuses any that the loss
        # does not take. So it does not get those that are meant for our stages, such as a gate's.
        searches = any(map(is_line_search, all_states(state)))
        withheld = ctx.our_extras if searches else ()
        is_wanted = lambda name: name in self.reads or (self.takes_any and name not in withheld)
        extra = {name: x for name, x in ctx.extra.items() if is_wanted(name)}
        if searches and len(paths(extra.get("grad", grads))) > len(paths(grads)):
            raise ValueError(
                f"{self.name} has a line search, which needs all the parameters that value_fn and "
                "grad are for, but it steps only some. Take it out of the partition."
            )
        with hidden.hiding(ctx) if holds_ours(state) else contextlib.nullcontext():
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
        return updates, jax.tree.map_with_path(self._in_old_dtype, new, state)

    def _in_old_dtype(self, path: Path, new: Any, old: Any) -> jax.Array:
        """An array of the new state, in the dtype that it had in the old one."""
        dtype = jnp.asarray(old).dtype
        if is_trainable(new) and not is_trainable(old):
            raise TypeError(
                f"{self.name} turned {leaf_name(path)} of its state from {dtype} into a float. "
                "State must keep its dtype, so start it as a float."
            )
        return cast(new, dtype)


def _arguments(flow: Flow, state: Any, ctx: Context) -> tuple[Tree, Any, Tree]:
    """What a foreign `update` gets: unscaled gradients and parameters, in float32 or wider."""
    return flow.values(), state, jax.tree.map(widen, ctx.params)


def _is_known_to_skip(program: Program | None, ok: jax.Array) -> bool:
    """Whether the verdict is a concrete false, as it can be outside `jit`. Then nothing runs."""
    return not (program or isinstance(ok, Tracer) or ok)


def _guarded_update(
    update: Callable[..., Any], args: Any, program: Program | None, verdict: Verdict
) -> tuple[Tree, Any]:
    """The updates, and the new state or the old one, as `verdict` chooses."""
    old = args[1]
    if program:
        return program.guarded(args, old, verdict)
    updates, new = update(*args)
    return updates, jax.tree.map(verdict.choose, new, old)


@jax.jit
def _finite_part(update: jax.Array) -> jax.Array:
    """`update`, with -0.0 in place of any inf or NaN.

    The trial found the update finite, but the second run may round differently.
    """
    return jnp.where(jnp.isfinite(update), update, -0.0)
