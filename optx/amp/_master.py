"""Master weights: precise copies of half-precision parameters, in which small updates add up."""

from typing import Any

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.boxes import leaf_key, shared_like
from optx._base.checks import Check
from optx._base.meshes import on_device, split_like
from optx._base.numerics import all_of, increment, keep, narrow_leaves, widen, zero_count
from optx._base.trees import (
    Path,
    Tree,
    check_alike,
    drop,
    find,
    is_trainable,
    leaf_name,
    overlay,
    paths,
    unzip,
)
from optx._core.context import Context
from optx._core.entry import as_stage, transformation
from optx._core.flow import Flow
from optx._core.protocol import GradientTransformation, Transform
from optx._core.stage import Stage, Wrapper
from optx._core.traits import Passes, Placement
from optx._storage.masters import DTYPES, MasterState, current, move, stored_for
from optx._storage.noise import seeds


def master_weights(inner: Transform, *, extra_bits: int | None = None) -> GradientTransformation:
    """Run `inner` on float32 copies of the half-precision parameters, so small updates add up.

    An update that is much smaller than a half-precision parameter is lost when it is added. This
    wrapper adds it to a float32 copy, the master, instead. After `apply_updates` each parameter
    equals its master, rounded. So the update of a half-precision parameter is zero until its master
    has moved far enough. Leaves that are float32 or wider get no copy.

    Wrap the whole chain in `master_weights`, or make it the last stage, and pass `params` to
    `update`. If you change a parameter between steps, its master restarts from your value.

    Args:
        inner: The transform to run. It is given the masters as its parameters.
        extra_bits: 16 or 8 saves memory. Instead of a 32-bit copy, only the digits that the
            parameter lacks are stored, as an integer of that many bits. If you then change a
            parameter, the old digits stay, and shift your value by at most half a unit in its last
            place.

    Returns:
        A `GradientTransformation`. Use `master_params` to read the masters from its state.

    Examples:
        >>> tx, w = optx.amp.master_weights(optx.sgd(1e-3)), jnp.ones((), jnp.bfloat16)
        >>> updates, state = tx.update(jnp.ones_like(w), tx.init(w), w)
        >>> w = optx.apply_updates(w, updates)
        >>> float(w), round(float(optx.amp.master_params(state, w)), 6)
        (1.0, 0.999)
    """
    dtype = master_dtype("master_weights", extra_bits)
    return transformation(Master(as_stage("master_weights", "inner", inner), dtype))


def master_dtype(call: str, extra_bits: int | None) -> Any:
    """The dtype in which masters are stored for this `extra_bits`. Raise if it is not valid."""
    if extra_bits not in tuple(DTYPES):
        raise ValueError(Check(call).fault("extra_bits", "None, 16 or 8", extra_bits, 16))
    return DTYPES[extra_bits]


def master_params(state: Any, params: Tree) -> Tree:
    """The parameters at full precision, such as for evaluation or export.

    Args:
        state: The state of a transform that contains `master_weights`.
        params: The current parameters.

    Returns:
        A tree like `params`. A leaf that has a master is replaced by it, and any other floating
        array is in float32 or wider. These arrays are copies, so they stay valid after `state` and
        `params` are donated to a jitted step.

    Examples:
        >>> w = jnp.ones(2, jnp.float16)
        >>> optx.amp.master_params(optx.amp.master_weights(optx.adam()).init(w), w)
        Array([1., 1.], dtype=float32)
    """
    master_states = find(state, MasterState)
    if not master_states:
        raise ValueError(
            f"master_params: this {type(state).__name__} holds no master weights. The order is "
            "master_params(state, params), for a transform that has master_weights(...) in it."
        )
    masters = {
        leaf_key(path): (path, master)
        for master_state in master_states
        for path, master in jax.tree.leaves_with_path(master_state.master)
    }

    def at_full_precision(path: Path, param: Any) -> Any:
        _, master = masters.pop(leaf_key(path), (None, None))
        if master is None:
            is_array = is_trainable(param) and hasattr(param, "dtype")
            return jnp.copy(widen(param)) if is_array else param
        check_alike(f"master_params at {leaf_name(path)}", ("params", "state"), param, master)
        return current(split_like(param, master), on_device(master))

    result = jax.tree.map_with_path(at_full_precision, xla.pinned(jax.tree.map(on_device, params)))
    for path, _ in masters.values():  # Each master that matched a leaf has been popped.
        raise ValueError(
            f"master_params: the state has a master for {leaf_name(path)}, but "
            "params has no such leaf. Pass the tree that was given to init."
        )
    return shared_like(params, result)


class Master(Wrapper):
    """The stage of `master_weights`. `dtype` is the dtype in which the masters are stored."""

    name = "master_weights"
    state_type = MasterState
    placement = Placement(
        Passes.ALL,
        last="it returns the exact step from each parameter to its master, which no stage may "
        "change. Move the later stages inside: master_weights(chain(...)).",
        unique="master weights",
    )

    def __init__(self, inner: Stage, dtype: Any) -> None:
        self.children, self.dtype = (inner,), dtype

    def _mastered_leaves(self, params: Tree) -> Tree:
        """The leaves that have a master: those in half precision that are not frozen."""
        return narrow_leaves(drop(params, self.frozen(params)))

    def init(self, params: Tree, frozen: frozenset[Path]) -> MasterState:
        masters = jax.tree.map(
            lambda p: stored_for(p, p, self.dtype), self._mastered_leaves(params)
        )
        return MasterState(zero_count(), masters, self.inner.init(params, frozen))

    def step(self, flow: Flow, state: MasterState, ctx: Context) -> tuple[Flow, MasterState]:
        params = ctx.require_params(self.name)
        half = self._mastered_leaves(params)
        full = overlay(params, jax.tree.map(current, half, state.master))
        flow, inner = self.inner.run(flow, state.inner, ctx._replace(params=full))

        updates, ok = flow.values(), all_of(ctx.ok, flow.live)
        half_updates = drop(updates, set(paths(updates)) - set(paths(half)))
        noise = seeds(half, state.moves, stream=1, shard_of=ctx.shards.number)
        moved = jax.tree.map(lambda *xs: move(*xs, ok), half, state.master, half_updates, noise)
        steps, masters = unzip(half, moved, 2)
        moves = keep(ok, increment(state.moves), state.moves)
        return Flow(overlay(updates, steps), live=flow.live), MasterState(moves, masters, inner)
