"""The public `init` and `update` of a stage, and the way back from them to the stage."""

from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from optx._foreign import Foreign
from optx._guard import Guard, GuardState
from optx._numerics import cast, wide_dtype
from optx._protocol import Context, Flow, GradientTransformation, Stage, Transform
from optx._trees import (
    Tree,
    check_alike,
    check_pairs,
    is_float0,
    is_trainable,
    leaf_name,
    overlay,
    trainable,
)


def transformation(stage: Stage) -> GradientTransformation:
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


class _Entry:
    """The work of the outermost transform alone. A holder calls the stage, and bypasses this."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.guarded = any(held.guards for held in stage.walk())
        self.scaled = any(held.scaler for held in stage.walk())
        self.body = Guard(stage) if self.guarded or self.scaled else stage

    def init(self, params: Tree) -> Any:
        return _on_mesh_of(params, self.body.init(trainable(params)))

    def update(
        self, updates: Tree, state: Any, params: Tree | None = None, **extra: Any
    ) -> tuple[Tree, Any]:
        if self.scaled and not self.guarded:
            raise ValueError(
                f"{self.stage.name}: no optx.chain holds this loss scale, so an overflow would not "
                "be skipped. Make it the first stage of one: optx.chain(loss_scale, ...)."
            )
        grads, params = self._checked(updates, params)
        given = grads if params is None else params
        ctx = Context(params, given, extra, self.stage.frozen(given))
        flow, state = self.body.run(Flow(grads).zeroed(ctx.frozen), state, ctx)
        return overlay(updates, flow.settle()), state

    def _checked(self, updates: Tree, params: Tree | None) -> tuple[Tree, Tree | None]:
        """The floating leaves of the gradients and parameters, once they are known to fit."""
        call = self.stage.name
        if type(updates) in {GuardState, self.stage.state_type} - {tuple, object}:
            raise TypeError(
                f"{call}: got a state in place of the gradients. "
                "The order is tx.update(grads, state, params)."
            )
        if params is not None:
            check_pairs(call, "gradients", updates, params)
            grads, params = trainable(updates), trainable(params)
            check_alike(call, ("gradients", "parameters"), grads, params)
            return jax.tree.map(_fitted, grads, params), params
        for path, g in jax.tree.leaves_with_path(updates):
            if not is_trainable(g) and not is_float0(g):
                raise ValueError(
                    f"{call}: the gradient of {leaf_name(path)} must be floating, float0 or None, "
                    f"got {getattr(g, 'dtype', type(g).__name__)}. "
                    "The order is tx.update(grads, state, params)."
                )
        return trainable(updates), None


def _fitted(grad: Any, param: Any) -> Any:
    """A gradient in the precision of its parameter's state, so the guard judges what is stored."""
    return grad if wide_dtype(grad) == wide_dtype(param) else cast(grad, wide_dtype(param))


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
