"""Turn a stage into a public `init` and `update`, and find the stage behind such a pair."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.trees import Tree, drop, overlay, paths, trainable
from optx._core import placement
from optx._core.arguments import (
    check_extras,
    no_update_in_float8,
)
from optx._core.chain import Chain, WholeStep
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.forecast import check_first_step
from optx._core.foreign import hidden
from optx._core.foreign.adapter import Foreign
from optx._core.gate import LossScaleGate
from optx._core.guard import Guard
from optx._core.inputs import Inputs, checked_inputs
from optx._core.loss_gate import losses_in
from optx._core.protocol import GradientTransformation, Transform
from optx._core.record import GuardState, with_record
from optx._core.rounding import rounded_at_random
from optx._core.stage import Stage, walk
from optx._core.state_sharding import on_mesh_of
from optx._exchange.shards import Shards


def transformation(stage: Stage) -> GradientTransformation:
    """Check that the stages in `stage` are in a valid order, and make its public transform."""
    placement.check(stage)
    entry = _Entry(stage)
    return GradientTransformation(entry.init, entry.update)


def as_stage(call: str, name: str, tx: Transform) -> Stage:
    """The stage behind one of our transforms, or an adapter around anyone else's."""
    init, update = getattr(tx, "init", None), getattr(tx, "update", None)
    if isinstance(tx, type) or not (callable(init) and callable(update)):
        if callable(tx):
            factory = getattr(tx, "__name__", "factory")
            remedy = f"If it is a factory, call it: {factory}(...)."
        elif isinstance(tx, list | tuple):
            remedy = "To run several in a row, use chain(*stages)."
        else:
            remedy = "Try optx.adam(1e-3), or GradientTransformation(init, update)."
        raise TypeError(f"{call}: {name} must have init and update, got {tx!r}. {remedy}")
    entry = getattr(update, "__self__", None)
    if isinstance(entry, _Entry) and init == entry.init:
        return entry.stage
    return Foreign(f"{call}: {name}", init, update)


def is_guarded(stage: Stage) -> bool:
    """Whether the state of this outermost stage is wrapped in a `GuardState`.

    That is also so for a loss scale without a chain. Its `update` is refused, but `scale_loss` and
    `state_dict` can use its state.
    """
    return any(isinstance(held, Chain | WholeStep | LossScaleGate) for held in walk(stage))


class _Entry:
    """The public `init` and `update` of a stage.

    Only the outermost transform is called through these. A wrapper of ours calls its stages
    directly, so the arguments are checked once and there is one guard.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage, self.is_guarded = stage, is_guarded(stage)
        self.has_chain = any(isinstance(held, Chain) for held in walk(stage))
        self.ours = [held for held in walk(stage) if not isinstance(held, Foreign)]
        self.body = Guard(stage) if self.is_guarded else stage
        self.gives_update = placement.gives_update(stage, self.is_guarded)

    def init(self, params: Tree) -> Any:
        check_first_step(self.stage)
        # Only the state's shapes matter to a caller who passes shapes, so zeros stand in for them.
        array = lambda x: jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x
        params = jax.tree.map(array, trainable(params))
        return on_mesh_of(params, self.first_state(params))

    def first_state(self, params: Tree, version_1: bool = False) -> Any:
        # In release 0.1, a stage kept state even for the leaves that another stage freezes.
        # `version_1` gives that layout, so that the state check accepts old checkpoints.
        return self.body.init(params, frozenset() if version_1 else self.stage.frozen(params))

    def update(
        self, updates: Tree, state: Any, params: Tree | None = None, **extra: Any
    ) -> tuple[Tree, Any]:
        self._check_call(updates, extra)
        state = self._with_record_if_missing(state, updates)
        inputs = checked_inputs(self.stage.name, self, updates, state, params)
        ctx = self._context(inputs, extra)
        self._check_placement(state, ctx)
        with self._on_shards(inputs.grads, ctx):
            flow, new = self.body.run(Flow(xla.pinned(inputs.grads)).zeroed(ctx.frozen), state, ctx)
        if self.gives_update:
            flow = rounded_at_random(flow, self.stage, state, ctx)
        return overlay(updates, drop(_finished_updates(flow, ctx), inputs.constants)), new

    def _check_call(self, updates: Tree, extra: Mapping[str, Any]) -> None:
        if not self.has_chain:
            placement.check_unguarded(self.stage)
        if type(updates) in {GuardState, self.stage.state_type} - {tuple, object}:
            raise TypeError(
                f"{self.stage.name}: got a state in place of the gradients. "
                "The order is tx.update(grads, state, params)."
            )
        check_extras(self.stage, extra, is_outermost=self.has_chain and not hidden.is_hidden())

    def _with_record_if_missing(self, state: Any, grads: Tree) -> Any:
        """Add a skip record to a `WholeStep`'s state that was saved by a release without one."""
        if self.is_guarded and not self.has_chain and not isinstance(state, GuardState):
            return with_record(state, trainable(grads))
        return state

    def _context(self, inputs: Inputs, extra: Mapping[str, Any]) -> Context:
        return Context(
            inputs.params,
            inputs.given,
            extra,
            self.stage.frozen(inputs.given) | inputs.constants,
            our_extras=frozenset({"loss", *(name for held in self.ours for name in held.reads)}),
            shards=Shards.along(placement.shard_axes_in(self.stage)),
        )

    def _check_placement(self, state: Any, ctx: Context) -> None:
        """Apply the rules of placement that depend on who calls, or on a foreign stage's state."""
        hidden.check_call(self.stage.name, self.ours, ctx)
        is_update = self.gives_update and not hidden.is_hidden()
        placement.check_decay_is_subtracted(self.stage, is_update)
        hidden.check_nothing_follows_a_window(self.stage, state.inner if self.is_guarded else state)

    def _on_shards(self, grads: Tree, ctx: Context) -> contextlib.AbstractContextManager[Any]:
        """The context for the stages, which declares the shard axes if any stage takes norms."""
        if not (self.is_guarded or any(held.placement.takes_norms for held in walk(self.stage))):
            return contextlib.nullcontext()
        if not Shards.are_known():
            trained = drop(grads, ctx.frozen)
            placement.check_devices_are_named(self.stage, trained, losses_in(ctx.extra))
        return ctx.shards.declared_to_inner_transforms()


def _finished_updates(flow: Flow, ctx: Context) -> Tree:
    """The finished updates, in a form that can be added to each parameter."""
    frozen = drop(ctx.given, set(paths(ctx.given)) - ctx.frozen)
    return overlay(flow.materialize(), jax.tree.map(no_update_in_float8, frozen))
