"""The public `init` and `update` of a stage, and the way back from them to the stage."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from optx._base import xla
from optx._base.meshes import explicit_axes, split_like
from optx._base.numerics import narrow_leaves
from optx._base.trees import Path, Tree, drop, is_none, leaf_name, overlay, paths, trainable
from optx._core import placement
from optx._core.arguments import (
    check_extras,
    floating_gradients,
    no_update_in_float8,
    paired_gradients,
    without_gradient,
)
from optx._core.chain import Chain, WholeStep
from optx._core.forecast import check_first_step
from optx._core.foreign.adapter import Foreign
from optx._core.gate import LossScaleGate
from optx._core.guard import Guard
from optx._core.loss_gate import losses_in
from optx._core.protocol import Context, Flow, GradientTransformation, Stage, Transform
from optx._core.record import GuardState, with_record
from optx._core.rounding import rounded_at_random
from optx._core.state_check import state_error
from optx._exchange.shards import Shards
from optx._storage.slots import by_key, slots


def transformation(stage: Stage) -> GradientTransformation:
    """The public transform of a new stage, once that has passed the rules of placement."""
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
    """Whether the state of this outermost stage lies in a `GuardState`.

    A bare loss scale cannot step, but its state serves `scale_loss` and `state_dict`.
    """
    return any(isinstance(held, Chain | WholeStep | LossScaleGate) for held in stage.walk())


class _Entry:
    """Does what only the outermost transform must do. A wrapper calls the stage directly."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.has_chain = any(isinstance(held, Chain) for held in stage.walk())
        self.body = Guard(stage) if is_guarded(stage) else stage
        self.gives_update = placement.gives_update(stage, is_guarded(stage))

    def init(self, params: Tree) -> Any:
        check_first_step(self.stage)
        # Only the state's shapes matter to a caller who passes shapes, so zeros stand in for them.
        array = lambda x: jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x
        params = jax.tree.map(array, trainable(params))
        return _on_mesh_of(params, self.first_state(params))

    def first_state(self, params: Tree, version_1: bool = False) -> Any:
        # In version 1, a stage was not told what the others freeze, and kept state for those too.
        return self.body.init(params, frozenset() if version_1 else self.stage.frozen(params))

    def update(
        self, updates: Tree, state: Any, params: Tree | None = None, **extra: Any
    ) -> tuple[Tree, Any]:
        call = self.stage.name
        if not self.has_chain:
            placement.check_unguarded(self.stage)
        if type(updates) in {GuardState, self.stage.state_type} - {tuple, object}:
            raise TypeError(
                f"{call}: got a state in place of the gradients. "
                "The order is tx.update(grads, state, params)."
            )
        check_extras(self.stage, extra, is_outermost=self.has_chain and not placement.is_hidden())
        if self.body is not self.stage and not self.has_chain and not isinstance(state, GuardState):
            # This is the state of a whole step from before it had a guard.
            state = with_record(state, trainable(updates))
        if params is None:
            given = grads = floating_gradients(call, updates)
            constants = frozenset()
            if error := state_error(call, self, state, grads, from_gradients=True):
                raise error
        else:
            grads = paired_gradients(call, updates, params)
            grads, given, constants = self._trained(grads, state, trainable(params))
            params = overlay(given, xla.pinned(narrow_leaves(given)))

        grads, params = _split_like_state(state, given, (grads, params))
        shards = Shards.along(placement.shard_axes_in(self.stage))
        frozen = self.stage.frozen(given) | constants
        claimed = frozenset({"loss", *(name for held in self.stage.walk() for name in held.reads)})
        ctx = Context(params, given, extra, frozen, claimed=claimed, shards=shards)
        placement.check_hidden_call(self.stage, ctx)
        placement.check_decay_is_subtracted(
            self.stage, self.gives_update and not placement.is_hidden()
        )
        needs_shards = self.body is not self.stage or any(
            held.placement.takes_norms for held in self.stage.walk()
        )
        if needs_shards and not Shards.are_known():
            placement.check_devices_are_named(self.stage, drop(grads, frozen), losses_in(extra))
        with shards.in_force() if needs_shards else contextlib.nullcontext():
            flow, new = self.body.run(Flow(xla.pinned(grads)).zeroed(ctx.frozen), state, ctx)
        if self.gives_update:
            flow = rounded_at_random(flow, self.stage, state, ctx)
        frozen = drop(given, set(paths(given)) - ctx.frozen)
        results = overlay(flow.materialize(), jax.tree.map(no_update_in_float8, frozen))
        return overlay(updates, drop(results, constants)), new

    def _trained(self, grads: Tree, state: Any, params: Tree) -> tuple[Tree, Tree, frozenset[Path]]:
        """The gradients and the parameters that the state is for, and the constants among them.

        A parameter whose gradient is None does not train, and as a rule `init` has not seen it. But
        if `init` got a whole Equinox model, the state has room for numbers such as a dropout rate.
        """
        idle = without_gradient(grads, params)
        trained = drop(params, idle)
        if not (error := state_error(self.stage.name, self, state, trained)):
            return grads, trained, frozenset()
        if not idle or state_error(self.stage.name, self, state, params):
            raise error
        for path, param in idle.items():
            if not jax.typeof(param).weak_type:
                raise ValueError(
                    f"{self.stage.name}: the gradient of {leaf_name(path)} is None, but the state "
                    "was made to train it. Leave it out of the parameters that init gets, or send "
                    "it to freeze() with partition."
                )
        filled = lambda g, p: jnp.zeros_like(p) if g is None and p is not None else g
        return jax.tree.map(filled, grads, params, is_leaf=is_none), params, frozenset(idle)


def _split_like_state(state: Any, given: Tree, trees: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
    """The trees, with each leaf split as finely as its state is on an explicit mesh.

    Each device then steps only the slice that it has the state for. On an automatic mesh, XLA
    works that out by itself.
    """
    if not any(map(explicit_axes, jax.tree.leaves(state))):
        return trees
    arrays = by_key(given)
    for slot in slots(state, given):
        key = slot.param
        if key is not None and key in arrays and np.shape(arrays[key]) == np.shape(slot.array):
            arrays[key] = max(arrays[key], slot.array, key=lambda x: len(explicit_axes(x)))
    finest = jax.tree.structure(given).unflatten(arrays.values())
    grads, params = (None if t is None else jax.tree.map(split_like, t, finest) for t in trees)
    return grads, params


def _on_mesh_of(params: Tree, state: Any) -> Any:
    """Replicate counters and the like over the parameters' mesh, where a step would put them."""
    concrete = lambda x: isinstance(x, jax.Array) and not isinstance(x, Tracer)
    on_mesh = lambda x: concrete(x) and isinstance(x.sharding, NamedSharding)
    meshes = {x.sharding.mesh for x in jax.tree.leaves(params) if on_mesh(x)}
    if len(meshes) != 1:
        return state
    replicated = NamedSharding(meshes.pop(), PartitionSpec())
    place = lambda x: jax.device_put(x, replicated) if concrete(x) and not on_mesh(x) else x
    return jax.tree.map(place, state)
