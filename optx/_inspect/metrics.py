"""Read what a logger wants from a transform and its state."""

import collections
import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import without_boxes
from optx._base.checks import Setting, last_rate
from optx._base.fields import all_states, fields_of, is_known, outer_states, update_counts
from optx._base.labels import is_function
from optx._base.numerics import cast
from optx._base.state_classes import OURS
from optx._base.trees import find, names
from optx._core.built_step import BuiltStep, built_step_of, stage_and_state, state_in
from optx._core.foreign.adapter import Foreign
from optx._core.foreign.behaviour import holds_updates_back, injects_hyperparams, last_factor
from optx._core.local_state import LocalState, local_state
from optx._core.record import GuardState
from optx._core.report import report
from optx._core.stage import Stage, children_with_states, walk
from optx._core.traits import Applies
from optx.transforms._accumulate import AccumulateState
from optx.transforms._partition import Freeze, Partition
from optx.transforms._record_norms import NormsState

# For each partition around a stage, outermost first: its `labels`, and the stage's label in it.
Group = tuple[tuple[Any, str], ...]
# Whether a stage made an update on the last call. It is a plain bool if all calls are alike in
# that, and None if the state does not show it.
Updated = bool | jax.Array | None


def metrics(tx: Any, state: Any) -> dict[str, jax.Array]:
    """A flat dict of scalars for a logger. Works under `jit`.

    The keys depend only on the transform, and so are the same on every step. No value is estimated:
    if the state does not show a value, its key is left out.

    | Key | Value |
    |---|---|
    | The fields of `report` | As there, if `tx` holds a chain |
    | `updated` | Whether the last call made an update, and did not skip or only accumulate |
    | `learning_rate` | The rate of optx's optimizer in the last update, or else in the first one |
    | `learning_rate/<group>` | The same, for a group of a `partition` |
    | `hyperparams/<name>` | A scalar setting under `optax.inject_hyperparams`, as it is stored |
    | `hyperparams/<group>/<name>` | The same, for a group of our `partition` or of optax's |
    | The name of a `record_norms` | Its norm. With `per_leaf`, also `<name>/<path of a leaf>`. |

    `updated` is true even if the update was zero, as under a rate of 0. It is left out if:

    - a stage may hold updates back without showing it. Such stages are optax's `MultiSteps`,
      `apply_every`, `apply_if_finite`, `sam` and `conditionally_` wrappers, and any stage with a
      state class of your own;
    - the transform has no chain and keeps no count; or
    - only some groups of a `partition` accumulate, and a group may have no leaves.

    `learning_rate` is multiplied by the rates and factors of later optx stages, and by the factor
    of optax's `reduce_on_plateau`. A factor inside a group counts only for that group's key. If any
    other stage from another library follows, the key is left out, since it may change the rate.

    If several settings would have one key, each gets its number in the order of the stages, as in
    `hyperparams/learning_rate/0`.

    Under `local_steps`, rates and norms are those of `inner`, as means over the workers. There are
    also `missed_rounds`, summed over the workers, and each key of `outer` as `outer/<key>`.

    Args:
        tx: The transform, or the `init` of `train_step`, `data_parallel` or `local_steps`.
        state: Its state, or a Flax `TrainState` or `nnx.Optimizer` that holds it.

    Returns:
        A dict from those keys to scalar arrays, which share no buffer with the state.

    Examples:
        >>> tx = optx.chain(optx.accumulate(optx.sgd(0.5), every=2))
        >>> found = optx.metrics(tx, tx.update(1.0, tx.init(0.0))[1])
        >>> int(found["steps"]), bool(found["updated"]), float(found["learning_rate"])
        (1, False, 0.5)
    """
    built, local = built_step_of(tx), local_state(state)
    if local and built and built.outer:
        # On an explicit mesh, a schedule's constants can be batched only within that mesh.
        with jax.sharding.use_abstract_mesh(built.mesh.abstract_mesh):
            return _local_steps_metrics(built, local)
    if local:
        raise TypeError(
            "metrics: this state is from local_steps, which has two transforms. Pass the init that "
            "it returned: metrics(init, state)."
        )
    state = without_boxes(state_in(state))
    stage, inner = stage_and_state("metrics", "tx", tx, state)
    found = report(state)._asdict() if len(find(state, GuardState)) == 1 else {}
    counts = [found["steps"]] if found else update_counts(state)
    if any(map(np.ndim, counts)):
        raise ValueError(
            f"metrics: this is a batch of states, of shape {np.shape(counts[0])}. Call metrics "
            "under the same vmap as update, or pick one with jax.tree.map(lambda x: x[i], state)."
        )
    if counts and (updated := _updated(stage, inner)) is not None:
        waiting = [node.pending for node in all_states(state) if isinstance(node, AccumulateState)]
        has_started = jnp.array([count > 0 for count in counts + waiting]).any()
        found["updated"] = has_started & found.get("finite", True) & updated
    found |= _rates(stage, inner) | _hyperparams(inner)
    for key, norm in _norms(state):
        if key in found:
            raise ValueError(
                f"metrics: two values have the key {key!r}. Give each record_norms its own name."
            )
        found[key] = norm
    return jax.tree.map(jnp.copy, found)  # The copies outlive a donated state.


@jax.jit(static_argnums=0)
def _local_steps_metrics(rounds: BuiltStep, state: LocalState) -> dict[str, jax.Array]:
    """`metrics` for `local_steps`, which has a state for each worker and one for `outer`."""
    each = jax.vmap(functools.partial(metrics, rounds.tx))(state.inner)
    each.pop("updated", None)  # Only `outer` moves the shared parameters.
    found = {key: x.mean() for key, x in each.items()} | report(state)._asdict()
    outer = metrics(rounds.outer, state.outer)
    outer.pop("updated", None)
    outer_state = without_boxes(state.outer)
    if (
        updated := _updated(*stage_and_state("metrics", "outer", rounds.outer, outer_state))
    ) is not None:
        has_taken_part = state.took_part.any() & (found["steps"] > 0)
        found["updated"] = has_taken_part & outer.get("finite", True) & updated
    found["missed_rounds"] = state.missed.sum(dtype=jnp.int32)
    return found | {f"outer/{key}": x for key, x in outer.items()}


def _rates(root: Stage, root_state: Any) -> dict[str, jax.Array]:
    """The rate of each group in which it is known, by its key."""
    changers = [
        (group, stage, state)
        for group, stage, state in _walk_with_groups(root, root_state, ())
        if isinstance(stage, Foreign) or _multiplier(stage)
    ]
    by_key = collections.defaultdict(list)
    for group, _, _ in changers:
        by_key["/".join(["learning_rate", *(label for _, label in group)])].append(group)
    # Two partitions may use one label for different leaves, and then the key has no single value.
    is_single = lambda groups: all(group == groups[0] for group in groups)
    found = {key: _rate_of(x[0], changers) for key, x in by_key.items() if is_single(x)}
    return {key: rate for key, rate in found.items() if rate is not None}


def _rate_of(group: Group, changers: list[tuple[Group, Stage, Any]]) -> jax.Array | None:
    """The learning rate of a group after all of `changers`, or None if it is not known.

    `changers` has each stage that may change a rate, in order, with its group and its state.
    """
    rate = None
    for place, stage, state in changers:
        forks = [(a[0], b[0]) for a, b in zip(place, group, strict=False) if a != b]
        # The stage is in another group of a partition with the same labels, so it has other leaves.
        is_sibling = forks and forks[0][0] == forks[0][1]
        if is_sibling or (not forks and len(place) > len(group)):
            continue
        if not isinstance(stage, Foreign):
            rate = _rate_after(stage, rate, state)
        elif rate is not None:
            if (factor := last_factor(state)) is None:
                return None
            rate = rate * cast(factor, jnp.float32)
        if forks and rate is not None:
            return None  # A partition with other labels may change it for some of these leaves.
    return rate


def _multiplier(stage: Stage) -> Setting | None:
    """The learning rate or the factor by which one of our stages multiplies, if it has one."""
    if stage.placement.applies is Applies.NOTHING:
        return None
    return stage.settings.get(
        "learning_rate" if stage.placement.applies >= Applies.RATE else "factor"
    )


def _rate_after(stage: Stage, rate: jax.Array | None, state: Any) -> jax.Array | None:
    """The rate of the last update after `stage`. A factor counts only if a rate came before it."""
    setting = _multiplier(stage)
    if setting is None or (rate is None and stage.placement.applies < Applies.RATE):
        return rate
    last = last_rate(stage.name, setting.value, state.count if callable(setting.value) else 0)
    return last if rate is None else rate * last


def _walk_with_groups(stage: Stage, state: Any, group: Group) -> Iterator[tuple[Group, Stage, Any]]:
    yield group, stage, state
    for label, child, child_state in children_with_states(stage, state):
        step = ((stage.labels, str(label)),) if isinstance(stage, Partition) else ()
        yield from _walk_with_groups(child, child_state, group + step)


def _hyperparams(state: Any) -> dict[str, jax.Array]:
    """The injected settings by their keys. Settings that would share a key are numbered."""
    values, found = collections.defaultdict(list), {}
    for key, value in _injected_settings(state, "hyperparams"):
        values[key].append(value)
    for key, same in values.items():
        found |= {f"{key}/{i}" if len(same) > 1 else key: x for i, x in enumerate(same)}
    return found


def _injected_settings(state: Any, prefix: str) -> Iterator[tuple[str, jax.Array]]:
    """Each scalar setting under an `inject_hyperparams`, with a key that names its group."""
    for node in outer_states(state):
        fields = fields_of(node)
        if fields.groups:
            for label, group_state in getattr(node, fields.groups).items():
                yield from _injected_settings(group_state, f"{prefix}/{label}")
            continue
        for name, value in node.hyperparams.items() if injects_hyperparams(node) else ():
            if not np.ndim(value):
                yield f"{prefix}/{name}", jnp.asarray(value)
        yield from _injected_settings(
            [getattr(node, field, None) for field in fields.inner], prefix
        )


def _updated(stage: Stage, state: Any) -> Updated:
    """Whether this stage made an update on the last call, supposing that call was not skipped."""
    if isinstance(stage, Foreign):
        return _updated_by_classes(state)
    if isinstance(stage, Partition):
        return _updated_in_any_group(stage, state)
    inside = (
        _updated(child, child_state) for _, child, child_state in children_with_states(stage, state)
    )
    return _all_or_unknown([not isinstance(stage, Freeze), _has_closed(state), *inside])


def _updated_in_any_group(stage: Partition, state: Any) -> Updated:
    groups = {label: held for label, *held in children_with_states(stage, state)}
    if not is_function(stage.labels):
        used = set(jax.tree.leaves(stage.labels))
        groups = {str(label): groups[str(label)] for label in stage.groups if label in used}
    flags = {label: _updated(*held) for label, held in groups.items()}
    if all(isinstance(flag, bool) for flag in flags.values()):
        return any(flags.values())
    # The groups update on different calls, so it matters which of them really train leaves.
    for label, (child, child_state) in groups.items():
        is_ours = not any(isinstance(held, Foreign) for held in walk(child))
        trains = _has_moments(child_state) or (is_ours and not is_function(stage.labels))
        if flags[label] is None or not (trains or flags[label] is False):
            return None
    return functools.reduce(operator.or_, flags.values())


def _updated_by_classes(state: Any) -> Updated:
    """`_updated` for another library's stage, of which only the classes in the state are known."""
    fields = fields_of(state)
    # `optax.chain` keeps its stages' states in a tuple, and `optax.named_chain` in an OrderedDict.
    is_named = issubclass(type(state), collections.OrderedDict)
    row = tuple(state.values()) if is_named else state
    if type(row) is tuple and row:
        *earlier, last = map(_updated_by_classes, row)
        # A later stage may make an update out of the zeros that an earlier one returns.
        return last if all(flag is True for flag in earlier) else None
    if not is_known(state) or holds_updates_back(state):
        return None
    if injects_hyperparams(state):
        return _updated_by_classes(state.inner_state)
    if type(state) in OURS and fields.inner:
        is_good = report(state).finite if isinstance(state, GuardState) else True
        return _all_or_unknown([is_good, _has_closed(state), _updated_by_classes(state.inner)])
    # Any other wrapper is known only if the stages in it update on every call.
    groups = getattr(state, fields.groups).values() if fields.groups else ()
    held = [*groups, *(getattr(state, field) for field in fields.inner)]
    return all(_updated_by_classes(inner) is True for inner in held) or None


def _has_closed(state: Any) -> Updated:
    """Whether the last call closed the window of an `accumulate`. True for any other state."""
    return state.has_closed().all() if isinstance(state, AccumulateState) else True


def _has_moments(state: Any) -> bool:
    nodes = all_states(state)
    return any(jax.tree.leaves(getattr(x, name)) for x in nodes for name in fields_of(x).averages)


def _all_or_unknown(flags: list[Any]) -> Updated:
    return None if any(flag is None for flag in flags) else functools.reduce(operator.and_, flags)


def _norms(state: Any) -> Iterator[tuple[str, jax.Array]]:
    """The key and the value of each norm that a `record_norms` holds."""
    for noted in find(state, NormsState):
        ((name, total),) = noted.total.items()
        yield name, total
        for path, norm in jax.tree.leaves_with_path(noted.leaves):
            if path:  # If the parameters are one array, its norm is the total.
                yield "/".join((name, *names(path))), norm
