"""All the rules on where a stage may stand. A stage only declares facts, in its `Placement`.

Most rules are checked when a transform is built. Those on another library's stage are checked
later, since only its state shows what it does. `foreign.hidden` checks what such a stage holds.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from optx._base.fields import windows_in
from optx._base.numerics import varying_axes
from optx._base.trees import Tree, paths, replace
from optx._core.gate import Gate, LossScaleGate
from optx._core.stage import Stage, walk
from optx._core.traits import Applies, Passes
from optx._exchange.workers import Workers, workers_differ


def check(stage: Stage) -> None:
    """Refuse a new wrapper that breaks a rule. Its children were checked when they were built."""
    if stage.placement.passes is Passes.ALL:
        _check_gates_lead(stage)
        _check_nothing_follows_a_last_stage(stage)
        _check_average_is_inside(stage)
        _check_single_exchange(stage)
        check_stateless_before_exchange(stage)
    elif stage.children:
        _check_no_gate_inside(stage)
    if stage.placement.passes is Passes.SOME_LEAVES:
        _check_no_exchange_inside(stage)
    _check_unique(stage)
    _check_workers_are_not_shards(stage)


def _flattened(stage: Stage) -> list[Stage]:
    """The stages that run one after another in `stage`, with nested chains flattened."""
    if stage.placement.passes is not Passes.ALL:
        return [stage]
    return [held for child in stage.children for held in _flattened(child)]


def _without_observers(stages: Iterable[Stage]) -> list[Stage]:
    """`stages`, without those that only record values and so may stand nearly anywhere."""
    return [stage for stage in stages if not stage.placement.observes]


def _check_nothing_follows_a_last_stage(wrapper: Stage) -> None:
    for before, after in itertools.pairwise(_without_observers(wrapper.children)):
        for held in walk(before):
            if reason := held.placement.last:
                raise ValueError(
                    f"{wrapper.name}: {after.name} cannot follow {held.name}: {reason}"
                )


def _average_in(stage: Stage) -> Stage | None:
    return next((held for held in walk(stage) if held.placement.follows_weights), None)


def _check_average_is_inside(wrapper: Stage) -> None:
    """Refuse an average that would see rounded weights, or each micro-batch as an update."""
    for before, after in itertools.combinations(wrapper.children, 2):
        last = next((held for held in walk(after) if held.placement.last), None)
        if last and (average := _average_in(before)):
            raise ValueError(
                f"{wrapper.name}: {average.name} must see the full weights once for each update, "
                f"which it cannot do outside {last.name}. Move it inside: "
                f"{last.name}(chain(optimizer, {average.name}()), ...)."
            )


def check_no_window_beside_an_average(wrapper: Stage, states: Sequence[Any]) -> None:
    """Refuse an average beside a foreign stage whose state shows that it collects micro-batches."""
    for (child, _), (other, state) in itertools.permutations(
        zip(wrapper.children, states, strict=True), 2
    ):
        if (average := _average_in(child)) and windows_in(state):
            raise ValueError(
                f"{other.name} collects micro-batches, so the {average.name} beside it would move "
                f"between updates too. Use optx.accumulate(chain(optimizer, {average.name}()), "
                "every)."
            )


def _check_unique(wrapper: Stage) -> None:
    """Refuse a wrapper that provides something which a stage inside it provides too."""
    what = wrapper.placement.unique
    if what and sum(held.placement.unique == what for held in walk(wrapper)) > 1:
        raise ValueError(f"{wrapper.name}: inner has {what} already. Keep only one.")


# The result of a transform is either the final update, or a gradient for a later stage outside it.


def applied_by(stages: Iterable[Stage]) -> Applies:
    """The highest `Applies` among `stages` and all the stages that they hold."""
    found = (held.placement.applies for stage in stages for held in walk(stage))
    return max(found, default=Applies.NOTHING)


def gives_update(stage: Stage, is_guarded: bool) -> bool:
    """Whether the result of this outermost stage is what the user adds to the parameters."""
    return applied_by([stage]) >= (Applies.FACTOR if is_guarded else Applies.OPTIMIZER)


def check_decay_is_subtracted(
    stage: Stage, is_update: bool, before: Sequence[Stage] = (), after: Sequence[Stage] = ()
) -> None:
    """Refuse a weight decay that no learning rate follows, since it would make the weights grow.

    `is_update` says whether the transform's result is the final update. `before` and `after` are
    the stages that run before and after `stage`.
    """
    if stage.placement.decays:
        later = applied_by(after)
        follows_the_rate = applied_by(before) >= Applies.RATE > later
        if follows_the_rate or (is_update and later < Applies.UNKNOWN):
            raise ValueError(
                f"{stage.name}: no learning rate follows it in this transform, so the decay would "
                "be added to the weights, and they would grow. Put it before the optimizer. For "
                f"decoupled decay, use adamw, or chain(scale_by_adam(), {stage.name}(...), "
                "scale_by_learning_rate(...))."
            )
    row = () if stage.placement.passes is Passes.SOME_LEAVES else stage.children
    for i, child in enumerate(stage.children):
        check_decay_is_subtracted(child, is_update, (*before, *row[:i]), (*row[i + 1 :], *after))


# Gates stand at the head of the outermost chain, and the loss scale is the first of them.


def _is_gate(stage: Stage) -> bool:
    return isinstance(stage, Gate)


def _gate_in(stage: Stage) -> Stage | None:
    return next(filter(_is_gate, walk(stage)), None)


def _noun(gate: Stage) -> str:
    return "loss scale" if isinstance(gate, LossScaleGate) else "gate"


def _check_gates_lead(wrapper: Stage) -> None:
    """Refuse a gate that follows an ordinary stage, and a loss scale that is not first."""
    gates = [held for held in _flattened(wrapper) if _is_gate(held) and _noun(held) == "gate"]
    for gate in (gate for gate in gates if gates.count(gate) > 1):
        raise ValueError(f"{wrapper.name}: the very same {gate.name} is given twice. Keep one.")
    for before, after in itertools.pairwise(_flattened(wrapper)):
        if isinstance(after, LossScaleGate):
            twice = isinstance(before, LossScaleGate)
            remedy = "Keep one." if twice else "Earlier ones would see scaled values."
            raise ValueError(
                f"{wrapper.name}: the loss scale must be the first stage and the only one, but "
                f"{after.name} comes after {before.name}. {remedy}"
            )
    for before, after in itertools.pairwise(_without_observers(_flattened(wrapper))):
        if _is_gate(after) and not _is_gate(before):
            raise ValueError(
                f"{wrapper.name}: {after.name} comes after {before.name}, but it is a gate, and "
                "judges the gradients before any stage has changed them. Put it at the head of the "
                "chain, after the loss scale if there is one."
            )


def _check_no_gate_inside(wrapper: Stage) -> None:
    if gate := _gate_in(wrapper):
        raise ValueError(
            f"{wrapper.name}: a {_noun(gate)} cannot go inside {wrapper.name}, since it must see "
            f"every gradient of every step. Put it before: chain({gate.name}(...), "
            f"{wrapper.name}(...))."
        )


def check_unguarded(stage: Stage) -> None:
    """Refuse to step a gate that no chain holds, since nothing would then be skipped."""
    if gate := _gate_in(stage):
        raise ValueError(
            f"{stage.name}: no optx.chain holds this {_noun(gate)}, so no step would be skipped. "
            f"Put it at the head of one: optx.chain({gate.name}(...), ...)."
        )


# Before an exchange the gradients differ among the workers, and after it they are all the same.


def exchange_in(stage: Stage) -> Stage | None:
    """The stage here that exchanges gradients across an axis of workers."""
    return next((held for held in walk(stage) if held.placement.axis_name is not None), None)


def _check_single_exchange(wrapper: Stage) -> None:
    count = sum(held.placement.exchanges for held in walk(wrapper))
    if count > 1 and (exchange := exchange_in(wrapper)):
        raise ValueError(
            f"{wrapper.name}: with an axis_name, {exchange.name} must appear once, but appears "
            f"{count} times. After the first, all workers hold the same gradients."
        )


def _check_no_exchange_inside(wrapper: Stage) -> None:
    if exchange := exchange_in(wrapper):
        raise ValueError(
            f"{wrapper.name}: {exchange.name} with an axis_name cannot go inside {wrapper.name}, "
            "since the other groups would step on each worker's own gradient. Put it before: "
            f"chain({exchange.name}(...), {wrapper.name}(...))."
        )


def _has_shared_state(stage: Stage) -> bool:
    """Whether all workers give this stage the same state, even where their gradients differ."""
    return isinstance(stage, Gate) or stage.placement.observes or stage.placement.counts


def _declares_state(stage: Stage) -> bool:
    """Whether one of our stages within `stage` has state that would differ between workers."""
    leaves = (held for held in walk(stage) if not held.children and not _has_shared_state(held))
    return any(getattr(held.state_type, "_fields", ()) for held in leaves)


def check_stateless_before_exchange(wrapper: Stage, states: Sequence[Any] | None = None) -> None:
    """Refuse a stage with state before the exchange, where each worker's state would differ.

    Our stages declare whether they have state. Another library's shows that only in `states`.
    """
    stateful = None
    for i, child in enumerate(wrapper.children):
        if stateful and (exchange := exchange_in(child)):
            raise ValueError(
                f"{wrapper.name}: {stateful.name} keeps state, so it cannot come before "
                f"{exchange.name}(axis_name={exchange.placement.axis_name!r}), where each worker "
                f"has its own gradient. Move it after {exchange.name}. Only the loss scale, gates "
                "and stages that keep at most a step count go before, such as clips and decay."
            )
        agreed = tuple(held.state_type for held in walk(child) if _has_shared_state(held))
        rest = paths(replace(states[i], agreed, itertools.repeat(None))) if states else []
        has_arrays = any(path[-1:] != (GetAttrKey("count"),) for path in rest)
        if not stateful and (has_arrays or _declares_state(child)):
            stateful = child


def check_axis(call: str, stage: Stage, axis_name: str) -> None:
    """Refuse an exchange among other workers than those along `axis_name`."""
    for held in walk(stage):
        if held.placement.exchanges and held.placement.axis_name != axis_name:
            raise ValueError(
                f"{call}: {held.name} has axis_name={held.placement.axis_name!r}, but the "
                f"workers' axis is {axis_name!r}. Use {held.name}(axis_name={axis_name!r})."
            )
    _check_no_shard_axes(call, stage)


def check_single_worker(call: str, stage: Stage) -> None:
    """Refuse an exchange in a step whose devices all work on one gradient."""
    if exchange := exchange_in(stage):
        raise ValueError(
            f"{call}: {exchange.name} has an axis_name, but here no worker has a gradient of its "
            "own to compress. Use optx.data_parallel."
        )
    _check_no_shard_axes(call, stage)


def check_no_exchange_in_inner(call: str, stage: Stage) -> None:
    """Refuse an exchange in the transform that each worker steps by itself."""
    if exchange := exchange_in(stage):
        raise ValueError(
            f"{call}: inner has a {exchange.name} with an axis_name, but the workers exchange "
            "nothing within a round. Put it in outer."
        )
    _check_no_shard_axes(call, stage)


def _check_no_shard_axes(call: str, stage: Stage) -> None:
    if axes := shard_axes_in(stage):
        raise ValueError(
            f"{call}: the chain has shard_axes={axes}, which is for a shard_map of your own. Leave "
            "it out, since sums cover all shards here already."
        )


def hides_exchange(stage: Stage, state: Any) -> bool:
    """Whether `state` differs between workers, though no visible stage exchanges gradients.

    The exchange is then inside another library's wrapper.
    """
    return workers_differ(state) and not exchange_in(stage)


def check_visible_exchange(stage: Stage, state: Any) -> None:
    """Refuse a guarded state that belongs to several workers, if the guard knows of no workers."""
    if hides_exchange(stage, state):
        raise ValueError(
            f"{stage.name}: another library's stage hides a dgc with an axis_name, so each worker "
            "would decide alone what to skip. Make dgc a stage of this optx.chain."
        )


def shard_axes_in(stage: Stage) -> tuple[str, ...]:
    """The axes that any chain here says the parameters are split over."""
    return tuple(axis for held in walk(stage) for axis in held.placement.shard_axes or ())


def check_devices_are_named(stage: Stage, grads: Tree, losses: Tree) -> None:
    """Refuse gradients that may differ along a `shard_map` axis that no stage has declared.

    The devices along it could be shards, workers or separate runs. Each case needs a different norm
    and verdict, so the user must say which it is.
    """
    declared = [held.placement.shard_axes for held in walk(stage)]
    named = {*shard_axes_in(stage), *(held.placement.axis_name for held in walk(stage))}
    mesh = jax.sharding.get_abstract_mesh()
    for axis in mesh.manual_axes:
        if () in declared or axis in named or mesh.shape[axis] == 1:
            continue
        if Workers.along(stage.name, axis).typed:
            given = {"gradients": grads, "losses": losses}
            differ = (
                k for k in given for x in jax.tree.leaves(given[k]) if axis in varying_axes(x)
            )
            which = next(differ, None)
            fault = which and f"the {which} differ along the axis {axis!r} of a shard_map"
        else:
            fault = not any(declared) and (
                "under pmap or check_vma=False, JAX does not say whether the gradients differ "
                f"along the axis {axis!r}"
            )
        if fault:
            raise ValueError(
                f"{stage.name}: {fault}. If the devices hold shards of one model, give the "
                f"outermost optx.chain shard_axes={axis!r}. If they are workers, average the "
                "gradients and any loss with jax.lax.pmean first. If that is done, or if they are "
                "independent runs, give it shard_axes=()."
            )


def _check_workers_are_not_shards(wrapper: Stage) -> None:
    exchange = exchange_in(wrapper)
    if exchange and (axis := exchange.placement.axis_name) in shard_axes_in(wrapper):
        raise ValueError(
            f"{wrapper.name}: {axis!r} is in shard_axes, and is also the axis_name of "
            f"{exchange.name}. Workers hold the same parameters and shards hold different ones, so "
            "give each an axis of its own."
        )
