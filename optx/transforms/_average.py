"""A running average of the weights, for evaluation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.boxes import leaf_key, without_boxes
from optx._base.checks import FRACTION, Check, Rate, rate_at
from optx._base.meshes import on_device, split_like
from optx._base.numerics import all_of, cast, increment, keep, scalar_dtype, widen, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, check_alike, drop, find, is_none, leaf_name
from optx._core.entry import transformation
from optx._core.local_state import LocalState
from optx._core.protocol import Context, Flow, GradientTransformation, Placement, Stage
from optx._storage.masters import MasterState, current


@state_class(mirrors=("average",))
class AverageState(NamedTuple):
    # Its own updates, which are fewer than the run's if it joined late.
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    average: Tree  # None at frozen leaves.


def average_weights(decay: Rate = 0.999, *, warm_up: bool = True) -> GradientTransformation:
    """Keep a running average of the weights, which `averaged_params` reads. It changes no update.

    Put it right after the optimizer, and inside any `accumulate` or `master_weights`. Under
    `local_steps` it belongs in `outer`. The average is of the master weights, starts from them, and
    moves once for each update, so a skipped step leaves it as it was.

    Args:
        decay: The share of the old average that an update keeps, in [0, 1), or a schedule of that.
        warm_up: Let update n, from 1, keep at most (1 + n) / (10 + n), so the start soon fades.

    Examples:
        >>> tx, w = optx.chain(optx.sgd(1.0), optx.average_weights(0.75, warm_up=False)), 4.0
        >>> updates, state = tx.update(4.0, tx.init(w), w)
        >>> float(optx.averaged_params(state, w + updates))
        3.0
    """
    check = Check("average_weights")
    if callable(decay):
        decay = check.rate("decay", decay, 0.999)
    else:
        decay = check.precise("decay", decay, FRACTION, 0.999)
    return transformation(_Average(decay, check.flag("warm_up", warm_up)))


def averaged_params(state: Any, params: Tree) -> Tree:
    """`params`, with a copy of each leaf's average in float32 or wider. Frozen leaves stay as is.

    `state` is that of a transform with `average_weights` in it, or any pytree around that.

    Examples:
        >>> w = jnp.ones(2, jnp.bfloat16)
        >>> optx.averaged_params(optx.chain(optx.adam(), optx.average_weights()).init(w), w)
        Array([1., 1.], dtype=float32)
    """
    state = [own.outer for own in find(state, LocalState)] or state
    nodes = [without_boxes(node) for node in find(state, AverageState)]
    if not nodes:
        raise ValueError(
            "averaged_params: this state holds no average. The order is averaged_params(state, "
            "params), for a transform with average_weights() in it, or in outer under local_steps."
        )
    by_key = lambda tree: {leaf_key(p): on_device(x) for p, x in jax.tree.leaves_with_path(tree)}
    averages = {k: (node.count, x) for node in nodes for k, x in by_key(node.average).items()}
    masters = {k: x for node in find(state, MasterState) for k, x in by_key(node.master).items()}

    def averaged(path: Path, param: Any) -> Any:
        if (key := leaf_key(path)) not in averages:
            return param
        count, average = averages.pop(key)
        check_alike(f"averaged_params at {leaf_name(path)}", ("params", "state"), param, average)
        param = split_like(on_device(param), average)
        start = current(param, masters[key]) if key in masters else param
        return jnp.where(on_device(count) == 0, cast(start, average.dtype), average)

    result = jax.tree.map_with_path(averaged, params)
    for key in averages:
        raise ValueError(
            f"averaged_params: the state has an average for {'/'.join(key)!r}, but params has no "
            "such leaf. Pass the tree that was given to init."
        )
    return result


class _Average(Stage):
    name, state_type = "average_weights", AverageState
    placement = Placement(last="it must see the finished update. Move it after the optimizer.")

    def __init__(self, decay: Rate, warm_up: bool) -> None:
        self.decay, self.warm_up, self.settings = decay, warm_up, {"decay": decay}

    def init(self, params: Tree, frozen: frozenset[Path]) -> AverageState:
        copy = lambda param: jnp.copy(widen(param))  # One buffer could not be donated twice.
        return AverageState(zero_count(), jax.tree.map(copy, drop(params, frozen)))

    def step(self, flow: Flow, state: AverageState, ctx: Context) -> tuple[Flow, AverageState]:
        dtype, count = scalar_dtype(state.average), increment(state.count)
        # A plain decay is subtracted before it is rounded, since 1 - 0.9999 would lose digits.
        rest = lambda count: 1 - (self.decay(count) if callable(self.decay) else self.decay)
        share = rate_at(self.name, rest, state.count, dtype)
        if self.warm_up:
            share = jnp.maximum(share, 9 / (10 + cast(count, dtype)))
        ok, trees = all_of(ctx.ok, flow.live), (ctx.require_params(self.name), flow.values())
        move = lambda old, *xs: None if old is None else _moved(old, *xs, share, state.count, ok)
        average = jax.tree.map(move, state.average, *trees, is_leaf=is_none)
        return flow, AverageState(keep(ok, count, state.count), average)


@jax.jit
def _moved(stored: Any, param: Any, update: Any, share: Any, count: Any, ok: Any) -> jax.Array:
    param = cast(param, stored.dtype)
    # `init` saw rounded parameters, and only an update sees the master weights.
    old, new = jnp.where(count == 0, param, stored), param + cast(update, stored.dtype)
    average = old + cast(share, stored.dtype) * (new - old)
    # An infinite parameter, as in an attention mask, is its own average.
    return keep(ok, jnp.where(jnp.isfinite(average), average, new), stored)
