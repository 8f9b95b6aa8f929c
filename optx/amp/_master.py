"""Float32 master weights behind half-precision parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._entry import as_stage, transformation
from optx._numerics import all_of, cast, keep, wide_dtype, widen
from optx._protocol import Context, Flow, GradientTransformation, Stage, Transform
from optx._trees import (
    Path,
    Tree,
    check_alike,
    drop,
    find,
    is_trainable,
    leaf_name,
    overlay,
    paths,
    unboxed_path,
    unzip,
)


class MasterState(NamedTuple):
    master: Tree  # None for leaves that are float32 or wider already, or that `inner` freezes.
    inner: Any


def master_weights(inner: Transform) -> GradientTransformation:
    """Run `inner` on float32 copies of the half-precision parameters, so small updates add up.

    After `apply_updates` each parameter is its master, rounded. If you change a parameter between
    steps, your value wins and the master restarts from it. Leaves that are float32 or wider get
    no copy. Wrap the whole chain in it, or make it the last stage; `update` needs `params`.

    Example:
        >>> tx, w = optx.amp.master_weights(optx.sgd(1e-3)), jnp.ones((), jnp.bfloat16)
        >>> updates, state = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> w = optx.apply_updates(w, updates)
        >>> float(w), round(float(optx.amp.master_params(state, w)), 6)
        (1.0, 0.999)
    """
    return transformation(_Master(as_stage("master_weights", "inner", inner)))


def master_params(state: Any, params: Tree) -> Tree:
    """The parameters at full precision: a leaf's master, or else the leaf in float32 or wider.

    The arrays are new, so they outlive a `state` and `params` that are donated.

    Example:
        >>> w = jnp.ones(2, jnp.float16)
        >>> optx.amp.master_params(optx.amp.master_weights(optx.adam()).init(w), w)
        Array([1., 1.], dtype=float32)
    """
    holders = find(state, MasterState)
    if not holders:
        raise ValueError(
            f"master_params: this {type(state).__name__} holds no master weights. The order is "
            "master_params(state, params), for a transform that has master_weights(...) in it."
        )
    masters = {
        unboxed_path(path): master
        for holder in holders
        for path, master in jax.tree.leaves_with_path(holder.master)
    }

    def full(path: Path, param: Any) -> Any:
        master = masters.pop(unboxed_path(path), None)
        if master is None:
            return jnp.copy(widen(param)) if is_trainable(param) else param
        check_alike(f"master_params at {leaf_name(path)}", ("params", "state"), param, master)
        return _current(param, master)

    result = jax.tree.map_with_path(full, params)
    if masters:
        raise ValueError(
            f"master_params: the state has a master for {leaf_name(next(iter(masters)))}, but "
            "params has no such leaf. Pass the tree that was given to init."
        )
    return result


class _Master(Stage):
    name = "master_weights"
    state_type = MasterState
    final = (
        "it returns the exact step from each parameter to its master, which no stage may change. "
        "Move the later stages inside: master_weights(chain(...))."
    )

    def __init__(self, inner: Stage) -> None:
        self.inner, self.children = inner, (inner,)
        if any(stage.name == self.name for stage in inner.walk()):
            raise ValueError("master_weights: inner has master weights already. Keep only one.")

    def flatten(self) -> tuple[Stage, ...]:
        return self.inner.flatten()

    def _half(self, params: Tree) -> Tree:
        """The leaves that have a master."""
        half = lambda p: p if jnp.result_type(p) != wide_dtype(p) else None
        return jax.tree.map(half, drop(params, self.frozen(params)))

    def init(self, params: Tree) -> MasterState:
        return MasterState(jax.tree.map(widen, self._half(params)), self.inner.init(params))

    def step(self, flow: Flow, state: MasterState, ctx: Context) -> tuple[Flow, MasterState]:
        params = ctx.require_params(self.name)
        half = self._half(params)
        check_alike(self.name, ("half-precision parameters", "masters"), half, state.master)
        masters = jax.tree.map(_current, half, state.master)
        flow, inner = self.inner.run(
            flow, state.inner, ctx._replace(params=overlay(params, masters))
        )

        updates, ok = flow.values(), all_of(ctx.ok, flow.live)
        own = drop(updates, set(paths(updates)) - set(paths(half)))
        moved = jax.tree.map(lambda *xs: _move(*xs, ok), half, masters, state.master, own)
        steps, masters = unzip(half, moved, 2)
        return Flow(overlay(updates, steps), live=flow.live), MasterState(masters, inner)


@jax.jit
def _current(param: jax.Array, master: jax.Array) -> jax.Array:
    """The master, or the parameter if someone changed it."""
    # Compared in the half dtype: the GPU compiler deletes a cast down that is cast back up.
    return jnp.where(master.astype(param.dtype) == param, master, widen(param))


@jax.jit
def _move(
    param: jax.Array, current: jax.Array, stored: jax.Array, update: jax.Array, ok: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The update that takes `param` to the new master, and that master."""
    base = widen(param)
    # The master is the very sum that `apply_updates` will round, so the two cannot part.
    master = keep(ok, base + (current - base + cast(update, base.dtype)), stored)
    return master - base, master
