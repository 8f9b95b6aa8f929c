"""For each slot of a new state, find the slot of the old state from which it continues.

Arrays that belong to a parameter are matched first, by the kind of their stage, their field and
their parameter. Counts and other scalars then come from the stages that supplied those arrays.
Finally, the result is checked for anything that would be lost or would go wrong.
"""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import leaf_key, without_boxes
from optx._base.fields import is_open, is_stateless
from optx._base.meshes import on_host
from optx._base.numerics import as_numbers, is_key
from optx._base.trees import Tree, leaf_name
from optx._core.record import SkipRecord
from optx._core.stage import Stage, walk
from optx._storage.slots import Key, Slot, by_key
from optx._training.convert.parts import COUNT, Part, Place, assign_stages, groups_in, parts
from optx.transforms._partition import Freeze

_SAME_RATES = "with the same decay rates"
# What a caller must check before passing `same_rule=True`, by the kind of the moment.
_ADVICE_BY_KIND = {
    "AdamState": f"Check that both are the same optimizer, {_SAME_RATES}: in optax, Adam, Adamax "
    "and ADOPT keep different things in one class.",
    "TraceState": "Check that the momentum comes before the learning rate in both, as in sgd, or "
    "after it in both, as in optax's lars and rmsprop.",
}
_GENERAL_ADVICE = (
    f"Check that both are the same stage, {_SAME_RATES}, and that both come before the learning "
    "rate or both after it."
)
_SEPARATE_COUNTS = (
    "chain(scale_by_adam(), scale_by_learning_rate(schedule)), in which Adam counts from 0 and "
    "the schedule goes on"
)


class Matching:
    """Matches the parts of an old state to those of a new one.

    Attributes:
        old: The parts of the old state.
        new: The parts of the new state.
        sources: For each new slot that continues from an old one, that old slot.
        counts: The count for each new part that takes it from an old part of another kind.
        faults: An error message for each thing that would be lost. `discard=True` waives these.
        refusals: An error message for each thing that would go wrong even with `discard=True`.
        unconfirmed: The old parts that would be carried over only with `same_rule=True`.
    """

    def __init__(
        self,
        old: Any,
        new: Any,
        params: Tree,
        stage_and_state: tuple[Stage, Any] | None,
        same_rule: bool,
    ) -> None:
        self.old, self.new = parts(old, params), parts(new, params)
        self.params, self.same_rule = params, same_rule
        if stage_and_state:
            assign_stages(self.new, new, params, *stage_and_state)
        stage = stage_and_state[0] if stage_and_state else None
        self.frozen = set(map(leaf_key, stage.frozen(params) if stage else ()))
        self.can_freeze = stage is not None and any(isinstance(s, Freeze) for s in walk(stage))
        self.old_groups, self.new_groups = dict(groups_in(old)), dict(groups_in(new))
        self.sources: dict[tuple[Part, Place], Slot] = {}
        self.counts: dict[Part, Any] = {}
        self.faults: list[str] = []
        self.unconfirmed: set[Part] = set()
        self._can_continue = functools.cache(self._has_same_meaning)
        partners = self._match_arrays()
        for part in self.new:
            self._match_scalars(part, list(partners[part]) or self._scalar_only_sources(part))
        self.faults += [*self._lost_data_errors(), *self._schedule_jump_errors()]
        self.refusals = list(self._joining_leaf_errors())

    def _has_same_meaning(self, old: Part, new: Part) -> bool:
        """Whether the moments of `old` are known to have the same meaning in `new`.

        If only the caller can know that, this adds a fault that asks for `same_rule=True`.
        """
        has_moments = any(_must_be_carried(old, place) for place in old.slots)
        if self.same_rule or not has_moments or _is_open_foreign_window(old):
            # Of another library's open accumulation window, only the count is ever carried over.
            return True
        if not (old.is_ours and new.is_ours):
            foreign = new if old.is_ours else old
            holder = "a plain tree" if foreign.node is None else type(foreign.node).__name__
            reason = f"{holder} is no class of optx's, and does not show its rule"
        elif old.kind == "TraceState" and self._may_follow_a_rate(old, new):
            reason = "one of them may come after a learning rate"
        else:
            return True
        if _equals_initial(old, new):
            return True
        self.unconfirmed.add(old)
        self.faults.append(
            f"{old.name} may not mean the same in {new.name} of the new state, since {reason}. "
            f"{_ADVICE_BY_KIND.get(str(old.kind), _GENERAL_ADVICE)} If so, pass same_rule=True."
        )
        return False

    def _may_follow_a_rate(self, old: Part, new: Part) -> bool:
        """Whether there is a sign that either of two momenta comes after a learning rate.

        Such a momentum holds updates, whose sign is opposite to that of the gradients. The old
        state comes without its transform, so its only sign of an earlier rate is the count that an
        optimizer or a schedule keeps.
        """
        follows_count = lambda part, side: any(
            COUNT in other.slots and other.runs_before(part) for other in side
        )
        return new.follows_rate or follows_count(old, self.old) > follows_count(new, self.new)

    def _match_arrays(self) -> dict[Part, dict[Part, None]]:
        """Match the slots that belong to a parameter, by kind, field and parameter.

        If several stages agree in all three, they are matched in order.

        Returns:
            For each new part, the old parts that supplied its arrays, as the keys of a dict.
        """
        olds, news = (collections.defaultdict(list) for _ in range(2))
        for index, side in ((olds, self.old), (news, self.new)):
            for part in side:
                unfrozen = self._unfrozen(part) if side is self.old else set()
                for place in part.per_parameter:
                    if place[1] not in unfrozen:
                        index[part.kind, place].append(part)
        partners = collections.defaultdict(dict)
        for (kind, place), targets in news.items():
            sources = olds.get((kind, place), [])
            if sources and len(sources) != len(targets):
                raise ValueError(
                    f"convert_state: {'.'.join(place[0]) or 'an array'} for "
                    f"{'/'.join(place[1]) or 'the parameters'} is in {[p.name for p in sources]} "
                    f"of the old state, and in {[p.name for p in targets]} of the new, so it "
                    "cannot tell which goes on from which. Convert first to a transform without "
                    "the stages that differ."
                )
            for target, source in zip(targets, sources, strict=False):
                if self._can_continue(source, target):
                    partners[target][source] = None
                    if not _is_open_foreign_window(source):
                        self.sources[target, place] = source.slots[place]
        return partners

    def _unfrozen(self, old: Part) -> set[Key | None]:
        """The parameters that were frozen and now train, although `old` has moments for them.

        That happens if a `partition` before the stage of `old` froze them. Their second moment is
        then exactly 0, and they must be treated like new parameters. The group that froze them had
        no state. In the new transform, that group is either gone, or is a `freeze` that no longer
        holds these parameters.
        """
        stateless = lambda groups: {group for group, state in groups.items() if is_stateless(state)}
        maybe_frozen = stateless(self.old_groups)
        if not self.can_freeze:
            maybe_frozen -= stateless(self.new_groups)
        if not (old.fields.squares and any(x[: len(old.group)] == old.group for x in maybe_frozen)):
            return set()
        squares = list(filter(old.is_square, old.per_parameter))
        trained = {at[1] for at in squares if np.any(on_host(old.slots[at].array))}
        return {key for _, key in squares} - trained - self.frozen

    def _scalar_only_sources(self, part: Part) -> list[Part]:
        """The old parts from which `part` continues if no old part supplied arrays to it.

        These are parts of the same kind that keep nothing for each parameter, such as a schedule's.
        """
        if part.fields.squares and part.per_parameter:
            return []  # All moments of `part` are new, so its bias correction must start again.
        alike = lambda other: (
            other.kind == part.kind and _scalar_shapes(other) == _scalar_shapes(part)
        )
        olds = [
            old for old in self._related_old_parts(part) if alike(old) and not old.per_parameter
        ]
        olds = [old for old in olds if old.group == part.group] or olds
        news = [new for new in self.new if alike(new) and new.group == part.group]
        if len(olds) == len(news) or COUNT not in part.slots:
            olds = olds[news.index(part) :][:1]
        return [old for old in olds if self._can_continue(old, part)]

    def _related_old_parts(self, part: Part) -> list[Part]:
        """The old parts whose `partition` group is that of `part`, contains it, or lies within it.

        If the old state has no such group as that of `part`, all old parts are returned.
        """
        is_inside = lambda a, b: a[: len(b)] == b
        if not any(is_inside(group, part.group) for group in self.old_groups):
            return self.old
        return [
            p for p in self.old if is_inside(p.group, part.group) or is_inside(part.group, p.group)
        ]

    def _match_scalars(self, part: Part, partners: list[Part]) -> None:
        """Match the slots of `part` that belong to no parameter, such as its count.

        They come from `partners`, which are the old parts that `part` continues from.
        """
        for place, slot in part.slots.items():
            candidates = [old for old in partners if place[1] is None and place in old.slots]
            if candidates and _carries_scalar(part, place, candidates[0]):
                if place[0][:1] and place[0][0] not in part.conversion.spare:
                    _check_all_equal(slot, place, candidates)
                self.sources[part, place] = candidates[0].slots[place]
        for old in partners if (rule := part.conversion.defines_rule) else ():
            now, was = (np.float32(getattr(without_boxes(p.node), str(rule))) for p in (part, old))
            if not np.array_equal(now, was):
                self.faults.append(
                    f"{old.name} has {rule} of {was.round(4).tolist()}, and {part.name} would "
                    f"go on with {now.round(4).tolist()}, which is another rule."
                )
        # If no partner has supplied a count, a schedule takes it from a stage of another kind.
        has_schedule = _has_schedule(part)
        wants_count = has_schedule or part.conversion.only_schedules_count
        if COUNT not in part.slots or (part, COUNT) in self.sources or not wants_count:
            return
        count = self._updates_so_far(part)
        if count is not None and part.fields.squares and np.any(count):
            self.faults.append(
                f"{part.name} starts with new moments, so its count must start from 0. Its "
                f"schedule reads that count too, and would fall back from update {count}. Use "
                f"{_SEPARATE_COUNTS}."
            )
        elif count is not None:
            self.counts[part] = count
        elif has_schedule:
            self.faults.append(
                f"{part.name} has a schedule, which would start again, as the old state does not "
                "know the number of updates. Add that number to the count inside the schedule."
            )

    def _updates_so_far(self, part: Part) -> Any:
        """The number of updates that a new part's parameters have had, or None if unknown."""
        if part.group in self.old_groups and is_stateless(self.old_groups[part.group]):
            return 0  # The group kept no count, as under `freeze`, so its schedules are new.
        counters = [old for old in self._related_old_parts(part) if COUNT in old.slots]
        schedules = [old for old in counters if old.conversion.is_schedule and not old.fields.inner]
        if counters := schedules or counters:
            _check_all_equal(part.slots[COUNT], COUNT, counters)
            return on_host(counters[0].slots[COUNT].array)
        records = [without_boxes(old.node) for old in self.old if type(old.node) is SkipRecord]
        # The record of skips counts calls. Under accumulation there are more calls than updates.
        has_window = any(old.fields.window for old in self.old)
        return on_host(records[0].steps) if records and not has_window else None

    def _joining_leaf_errors(self) -> Iterator[str]:
        """A message for each running stage in which some parameter would start without moments.

        The stage has one count for all its parameters, so it would not correct the bias of that
        one.
        """
        for part in self.new:
            needed = [at for at in part.per_parameter if part.is_square(at) or not part.is_known]
            joining = dict.fromkeys(at[1] for at in needed if (part, at) not in self.sources)
            if joining and self._is_running(part):
                first, *others = ("/".join(key or ()) for key in joining)
                subject = f"The leaf {first}" + f" and {len(others)} more" * bool(others)
                yield (
                    f"{subject} would join {part.name} in mid-run with no moments. That stage has "
                    "one bias correction for all its leaves, so the first steps could be several "
                    "times too long. Give what joins its own group of a partition. For optx's "
                    f"Adam with a schedule, make that group {_SEPARATE_COUNTS}."
                )

    def _is_running(self, part: Part) -> bool:
        """Whether the stage of a new part continues from a count above 0."""
        if part.is_known:
            counts = [(part, COUNT)]
        else:
            # In an unknown class, any scalar may be a count. A state that is a plain tuple is split
            # into several parts, so all unknown parts of the stage are searched.
            unknown = (p for p in self.new if p.stage is part.stage and not p.is_known)
            counts = [(p, at) for p in unknown for at in p.slots if at[1] is None]
        arrays = (self.sources[count].array for count in counts if count in self.sources)
        return any(not is_key(x) and np.any(on_host(x)) for x in arrays)

    def _lost_data_errors(self) -> Iterator[str]:
        """A message for each old part whose data is needed but has no place in the new state."""
        used, keys = {slot.path for slot in self.sources.values()}, by_key(self.params).keys()
        restarts = any(
            (part, place) not in self.sources and _must_be_carried(part, place)
            for part in self.new
            for place in part.per_parameter
        )
        for part in (old for old in self.old if old not in self.unconfirmed):
            for place, slot in part.slots.items():
                if slot.path in used or not _must_be_carried(part, place):
                    continue
                if not (part.fields.window or jnp.any(as_numbers(slot.array))):
                    continue
                key = place[1] or ()
                # One leaf may have several arrays, as in SM3.
                leaf = next((key[:n] for n in range(len(key) + 1) if key[:n] in keys), None)
                is_gone = key and leaf is None
                # The state of a removed or frozen parameter may be dropped. But if others start
                # afresh at the same time, the parameter may only have been renamed.
                if (is_gone and not restarts) or leaf in self.frozen:
                    continue
                if is_gone:
                    reason = (
                        "as params has no such leaf, and others are new: check for a renamed one."
                    )
                elif _is_open_foreign_window(part):
                    reason = (
                        "as an open window of optax's does not show its length, or whether it "
                        "holds a mean or a sum. So its micro-batches are lost. Convert right after "
                        "an update instead."
                    )
                elif part.fields.window:
                    reason = "so its micro-batches are lost. Convert right after an update instead."
                else:
                    reason = "so what it has gathered from the gradients is lost."
                    if leaf is not None and any(map(is_stateless, self.new_groups.values())):
                        reason += " If the leaf is now frozen, say so with optx.freeze()."
                yield f"state{leaf_name(slot.path)} has no place in the new state, {reason}"
                break

    def _schedule_jump_errors(self) -> Iterator[str]:
        """A message for each old schedule that a new stage may continue from a different count."""
        used = {slot.path for slot in self.sources.values()}
        has_new_schedule = any(map(_has_schedule, self.new))
        for part in self.new:
            fresh = (
                slot.array for at, slot in part.slots.items() if (part, at) not in self.sources
            )
            if (part, COUNT) in self.sources and _has_schedule(part):
                count = self.sources[part, COUNT].array
            elif not (part.is_known or has_new_schedule) and any(map(_is_integer, fresh)):
                count = 0  # In a class that is unknown, any integer may be a schedule's count.
            else:
                continue
            for old in (old for old in self._related_old_parts(part) if old.conversion.is_schedule):
                slot = old.slots[COUNT]
                if slot.path not in used and np.any(on_host(slot.array) != on_host(count)):
                    yield (
                        f"The schedule in {old.name} is at update {slot.array}, but any in "
                        f"{part.name} would go on from update {count}. Keep it in a stage of its "
                        "own, such as scale_by_learning_rate(schedule)."
                    )


def _is_integer(x: Any) -> bool:
    """Whether `x` is an integer scalar."""
    return not np.ndim(x) and jnp.issubdtype(jax.typeof(x).dtype, jnp.integer)


def _is_open_foreign_window(part: Part) -> bool:
    """Whether `part` is another library's accumulator, with micro-batches waiting in it."""
    return bool(part.fields.window) and not part.is_ours and is_open(part.node)


def _equals_initial(old: Part, new: Part) -> bool:
    """Whether `old` holds only the initial values of `new`, so that its meaning cannot matter."""

    def is_same(place: Place) -> bool:
        x, y = (as_numbers(on_host(part.slots[place].array)) for part in (old, new))
        return np.array_equal(x, y) or not (np.any(x) or np.any(y))

    return all(is_same(place) for place in old.slots if place in new.slots)


def _carries_scalar(part: Part, place: Place, old: Part) -> bool:
    """Whether a slot of `part` that belongs to no parameter takes its value from `old`."""
    rules, field = part.conversion, place[0][0] if place[0] else ""
    if field in rules.spare:
        return np.shape(part.slots[place].array) == np.shape(old.slots[place].array)
    if field in rules.settings:
        # A hyperparameter keeps the new transform's value, unless a schedule computes it.
        return place[0][-1] in getattr(part.node, rules.schedules or "", ())
    return not (field == part.fields.window and _is_open_foreign_window(old))


def _has_schedule(part: Part) -> bool:
    """Whether a schedule reads the count of `part`."""
    if part.stage and (part.per_parameter or part.conversion.only_schedules_count):
        is_scheduled = any(callable(setting.value) for setting in part.stage.settings.values())
        return part.conversion.is_schedule or is_scheduled
    return part.conversion.is_schedule


def _must_be_carried(part: Part, place: Place) -> bool:
    """Whether the run would lose information without this slot.

    That holds for arrays that belong to a parameter, except those that their class declares spare
    and those of an empty accumulator. It holds for every slot of an unknown class.
    """
    if part.fields.window and not is_open(part.node):
        return False
    return not part.is_known or (place[1] is not None and place[0][0] not in part.conversion.spare)


def _scalar_shapes(part: Part) -> dict[Place, tuple[int, ...]]:
    """The shapes of the slots that belong to no parameter, except those declared spare."""
    is_fixed = lambda field, key: key is None and not set(field[:1]) & set(part.conversion.spare)
    return {at: np.shape(slot.array) for at, slot in part.slots.items() if is_fixed(*at)}


def _check_all_equal(slot: Slot, place: Place, candidates: list[Part]) -> None:
    """Refuse a slot that could continue from several old parts whose values differ."""
    if len(candidates) == 1:
        return
    values = {old.name: np.asarray(old.slots[place].array).tolist() for old in candidates}
    if len(set(map(str, values.values()))) > 1:
        raise ValueError(
            f"convert_state: state{leaf_name(slot.path)} of the new state would go on from stages "
            f"that differ in it: {values}. Keep their leaves in separate groups of a partition, "
            "under the old labels."
        )
