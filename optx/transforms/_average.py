"""A running average of the weights, for evaluation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optx._base.boxes import leaf_key, shared_like, without_boxes
from optx._base.checks import FRACTION, Check, Rate, Setting, rate_at
from optx._base.fields import outer_states
from optx._base.meshes import on_device, split_like
from optx._base.numerics import (
    all_of,
    cast,
    increment,
    keep,
    scalar_dtype,
    straight_through,
    widen,
    zero_count,
)
from optx._base.state_classes import BY_NAME, state_class
from optx._base.trees import Path, Tree, check_alike, drop, find, is_none, leaf_name
from optx._core.context import Context
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.local_state import LocalState
from optx._core.protocol import GradientTransformation
from optx._core.record import GuardState
from optx._core.stage import Stage
from optx._core.traits import Placement
from optx._storage.masters import MasterState, current
from optx._storage.noise import noise, seeds, uniform


@state_class(mirrors=("average",))
class WeightAverageState(NamedTuple):
    """The state of `average_weights`.

    The result of the latest update is not in `average` yet, since the user may still change it.
    """

    # The number of updates seen. It is lower than the run's if the stage was added in mid-run.
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    # The share of the average that the latest weights will get. It is stored as 0 before the first
    # update, and `_latest_share` then gives 1.
    share: jax.Array
    average: Tree  # None at frozen leaves.


def _from_version_3(count: Any, average: Tree) -> WeightAverageState:
    """Convert an `AverageState`, the earlier class, whose average included the latest weights.

    Those weights must not be added again, so `share` is 0. A fresh state has 0 there too, which NNX
    leaves in place when it loads an old state.
    """
    share = jax.tree.map(lambda count: (0 * count).astype(scalar_dtype(average)), count)
    return WeightAverageState(count, share, average)  # In NNX, the count lies in a box.


BY_NAME["AverageState"] = _from_version_3  # pyright: ignore[reportArgumentType]


def average_weights(decay: Rate = 0.999, *, warm_up: bool = True) -> GradientTransformation:
    """Keep a running average of the weights, for evaluation. Read it with `averaged_params`.

    Put it anywhere in the optimizer's chain, and pass the parameters to `update`. It does not
    change the updates. The average starts from the first weights, ignores skipped steps, and uses
    the master weights if there are any.

    You may clip or project the weights between steps. The result of an update joins the average
    only when you pass it to the next `update` or to `averaged_params`, so your change is included.

    If you use `accumulate` or `master_weights`, this stage must be inside them. Under
    `local_steps`, it belongs in `outer`.

    Args:
        decay: The share of the old average that an update keeps, in [0, 1), or a schedule of that.
        warm_up: Whether to lower the decay at first, so that the first weights soon fade. Update n,
            counted from 1, then keeps at most (1 + n) / (10 + n) of the old average.

    Returns:
        A transform that passes the updates on, and holds the average in its state.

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
    """Read the average of the weights that `average_weights` keeps.

    Args:
        state: The state of one transform with `average_weights` in it, or a pytree that holds it.
        params: The present parameters. They join the average as its latest weights.

    Returns:
        A tree like `params`, with each leaf's average in float32 or wider. Frozen leaves are
        returned as they are. The tree shares no array with `state`.

    Examples:
        >>> w = jnp.ones(2, jnp.bfloat16)
        >>> optx.averaged_params(optx.chain(optx.adam(), optx.average_weights()).init(w), w)
        Array([1., 1.], dtype=float32)
    """
    state = [local.outer for local in find(state, LocalState)] or state
    by_key = lambda tree: {leaf_key(p): on_device(x) for p, x in jax.tree.leaves_with_path(tree)}
    masters = {k: x for node in find(state, MasterState) for k, x in by_key(node.master).items()}
    averages = {}
    for node in _averages_in(state):
        for key, average in by_key(node.average).items():
            if key in averages:
                raise ValueError(
                    f"averaged_params: this state has two averages of {'/'.join(key) or 'params'}. "
                    "Pass the state of the average_weights that you want. For stage i of a chain, "
                    "that is state.inner[i]."
                )
            averages[key] = average, _latest_share(*map(on_device, node[:2]))

    def averaged(path: Path, param: Any) -> Any:
        if (key := leaf_key(path)) not in averages:
            return param
        average, share = averages.pop(key)
        check_alike(f"averaged_params at {leaf_name(path)}", ("params", "state"), param, average)
        param = split_like(on_device(param), average)
        return _blended(average, current(param, masters[key]) if key in masters else param, share)

    result = jax.tree.map_with_path(averaged, params)
    for key in averages:
        raise ValueError(
            f"averaged_params: the state has an average for {'/'.join(key)!r}, but params has no "
            "such leaf. Pass the tree that was given to init."
        )
    return shared_like(params, result)


def _averages_in(state: Any) -> list[WeightAverageState]:
    if len(chains := [node for node in outer_states(state) if find(node, GuardState)]) > 1:
        raise ValueError(
            f"averaged_params: this tree holds the states of {len(chains)} chains, so it cannot "
            "tell which of them params belongs to. Pass the state of that one."
        )
    if not (nodes := find(state, WeightAverageState)):
        raise ValueError(
            "averaged_params: this state holds no average. The order is averaged_params(state, "
            "params), for a transform with average_weights() in it, or in outer under local_steps."
        )
    return [without_boxes(node) for node in nodes]


class _Average(Stage):
    name, state_type = "average_weights", WeightAverageState
    placement = Placement(follows_weights=True)

    def __init__(self, decay: Rate, warm_up: bool) -> None:
        self.decay, self.warm_up = decay, warm_up
        self.settings = {"decay": Setting(decay, FRACTION)}

    def init(self, params: Tree, frozen: frozenset[Path]) -> WeightAverageState:
        copy = lambda param: jnp.copy(widen(param))  # One buffer could not be donated twice.
        average = jax.tree.map(copy, drop(params, frozen))
        return WeightAverageState(zero_count(), jnp.zeros((), scalar_dtype(average)), average)

    def step(self, flow: Flow, state: WeightAverageState, ctx: Context) -> tuple[Flow, Any]:
        dtype, count = state.share.dtype, increment(state.count)
        # A plain decay is subtracted before it is rounded, since 1 - 0.9999 would lose digits.
        rest = lambda count: 1 - (self.decay(count) if callable(self.decay) else self.decay)
        share = rate_at(self.name, rest, state.count, dtype)
        if self.warm_up:
            share = jnp.maximum(share, 9 / (10 + cast(count, dtype)))
        params, pending = ctx.require_params(self.name), _latest_share(state.count, state.share)
        noise_seeds = seeds(params, state.count, stream=4, shard_of=ctx.shards.number)
        blend = lambda old, p, seed: None if old is None else _blended(old, p, pending, seed)
        average = jax.tree.map(blend, state.average, params, noise_seeds, is_leaf=is_none)
        return flow, keep(all_of(ctx.ok, flow.live), type(state)(count, share, average), state)


def _latest_share(count: jax.Array, stored: jax.Array) -> jax.Array:
    """The share that the latest weights get. Before the first update, they are the average."""
    return jnp.where(count == 0, 1, stored)


@jax.jit
def _blended(average: jax.Array, weights: jax.Array, share: Any, seed: Any = None) -> jax.Array:
    """The average with `share` of the weights in it, rounded stochastically if there is a seed."""
    weights, share = cast(weights, average.dtype), cast(share, average.dtype)
    share = jnp.expand_dims(share, range(share.ndim, average.ndim))  # It has axes under `vmap`.
    step = share * (weights - average)
    total = average + step
    if seed is not None:
        draws = uniform(noise(average.shape, seed)[0])
        total = straight_through(_stochastic_sum(*lax.stop_gradient((average, step)), draws), total)
    # An infinite parameter, as in an attention mask, is kept as it is.
    return jnp.where(jnp.isfinite(total) & (share != 1), total, weights)


def _stochastic_sum(old: jax.Array, step: jax.Array, draws: jax.Array) -> jax.Array:
    """`old + step`, rounded without bias.

    Rounded to nearest, a float32 average with a decay of 0.9999 would stop 0.06% from the weights.
    """
    if jnp.iscomplexobj(old):
        parts = (_stochastic_sum(part(old), part(step), draws) for part in (jnp.real, jnp.imag))
        return lax.complex(*parts)
    total = old + step
    lost = step - (total - old)
    neighbour = jnp.nextafter(total, jnp.copysign(jnp.inf, lost))
    is_further = cast(draws, old.dtype) * jnp.abs(neighbour - total) < jnp.abs(lost)
    return jnp.where(is_further, neighbour, total)
