"""Say for each slot of a new state which slot of the old one it goes on from."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import leaf_key, without_boxes
from optx._base.facts import is_open, is_stateless
from optx._base.meshes import on_host
from optx._base.numerics import as_numbers, is_key
from optx._base.trees import Tree, leaf_name
from optx._core.protocol import Stage
from optx._core.record import SkipRecord
from optx._storage.slots import Key, Slot, by_key
from optx._training.convert.parts import COUNT, Part, Place, assign_stages, groups_in, parts
from optx.transforms._partition import Freeze

_SAME_RATES = "with the same decay rates"
# What a caller must check before passing `same_rule=True`, by the kind of the moment.
_TO_CHECK = {
    "AdamState": f"Check that both are the same optimizer, {_SAME_RATES}: in optax, Adam, Adamax "
    "and ADOPT keep different things in one class.",
    "TraceState": "Check that the momentum comes before the learning rate in both, as in sgd, or "
    "after it in both, as in optax's lars and rmsprop.",
}
_IN_GENERAL = (
    f"Check that both are the same stage, {_SAME_RATES}, and that both come before the learning "
    "rate or both after it."
)
_COUNT_FOR_EACH = (
    "chain(scale_by_adam(), scale_by_learning_rate(schedule)), in which Adam counts from 0 and "
    "the schedule goes on"
)


class Matching:
    """Matches the parts of two states.

    Attributes:
        sources: The old slot for each new one that goes on from it.
        counts: The count for each new part that takes it from a part of another kind.
        faults: A sentence on each thing that would be lost, which `discard=True` allows.
        refusals: A sentence on each thing that would go wrong even with `discard=True`.
    """

    def __init__(
        self, old: Any, new: Any, params: Tree, staged: tuple[Stage, Any] | None, same_rule: bool
    ) -> None:
        self.old, self.new = parts(old, params), parts(new, params)
        self.params, self.same_rule = params, same_rule
        if staged:
            assign_stages(self.new, new, params, *staged)
        self.frozen = set(map(leaf_key, staged[0].frozen(params) if staged else ()))
        self.can_freeze = bool(staged) and any(isinstance(s, Freeze) for s in staged[0].walk())
        self.old_groups, self.new_groups = dict(groups_in(old)), dict(groups_in(new))
        self.sources: dict[tuple[Part, Place], Slot] = {}
        self.counts: dict[Part, Any] = {}
        self.faults: list[str] = []
        self.unconfirmed: set[Part] = set()  # The old parts that only `same_rule=True` would carry.
        self._agree = functools.cache(self._means_the_same)
        partners = self._match_arrays()
        for part in self.new:
            self._match_the_rest(part, list(partners[part]) or self._counterpart(part))
        self.faults += [*self._losses(), *self._rewinds()]
        self.refusals = list(self._late_joiners())

    def _means_the_same(self, old: Part, new: Part) -> bool:
        """Whether `new` may go on from `old`. If only the caller can know, a fault asks."""
        has_moments = any(_is_precious(old, place) for place in old.slots)
        if self.same_rule or not has_moments or _is_open_foreign_window(old):
            return True  # Such a window hands on only its count, whatever the caller says.
        if not (old.is_ours and new.is_ours):
            foreign = new if old.is_ours else old
            holder = "a plain tree" if foreign.node is None else type(foreign.node).__name__
            reason = f"{holder} is no class of optx's, and does not show its rule"
        elif old.kind == "TraceState" and self._may_cross_the_rate(old, new):
            reason = "one of them may come after a learning rate"
        else:
            return True
        if _is_like_new(old, new):
            return True
        self.unconfirmed.add(old)
        self.faults.append(
            f"{old.name} may not mean the same in {new.name} of the new state, since {reason}. "
            f"{_TO_CHECK.get(old.facts.kind, _IN_GENERAL)} If so, pass same_rule=True."
        )
        return False

    def _may_cross_the_rate(self, old: Part, new: Part) -> bool:
        """Whether there is a sign that either of two momenta comes after a learning rate.

        Such a momentum holds updates, whose sign is not that of the gradients. The old state shows
        an earlier rate only by the count that an optimizer or a schedule keeps.
        """
        follows_count = lambda part, side: any(
            COUNT in other.slots and other.runs_before(part) for other in side
        )
        return new.follows_rate or follows_count(old, self.old) > follows_count(new, self.new)

    def _match_arrays(self) -> dict[Part, dict[Part, None]]:
        """Match by kind, field and parameter, and by order where several stages have all three."""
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
                if self._agree(source, target):
                    partners[target][source] = None
                    if not _is_open_foreign_window(source):
                        self.sources[target, place] = source.slots[place]
        return partners

    def _unfrozen(self, old: Part) -> set[Key | None]:
        """The leaves that start to train, although an old stage already has moments for them.

        A partition before that stage may have frozen them. Their second moment is then exactly 0,
        and they must start as new leaves do. The group that held them kept no state. Either it is
        gone, or it is a `freeze` whose leaves have other labels now.
        """
        stateless = lambda groups: {group for group, state in groups.items() if is_stateless(state)}
        suspects = stateless(self.old_groups)
        if not self.can_freeze:
            suspects -= stateless(self.new_groups)
        if not (old.facts.squares and any(x[: len(old.group)] == old.group for x in suspects)):
            return set()
        squares = list(filter(old.is_square, old.per_parameter))
        trained = {at[1] for at in squares if np.any(on_host(old.slots[at].array))}
        return {key for _, key in squares} - trained - self.frozen

    def _counterpart(self, part: Part) -> list[Part]:
        """The old parts like `part` that keep nothing for each parameter, such as a schedule's."""
        if part.facts.squares and part.per_parameter:
            return []  # Its moments are all new, so its bias correction starts from the beginning.
        alike = lambda other: other.kind == part.kind and _layout(other) == _layout(part)
        olds = [old for old in self._near(part) if alike(old) and not old.per_parameter]
        olds = [old for old in olds if old.group == part.group] or olds
        news = [new for new in self.new if alike(new) and new.group == part.group]
        if len(olds) == len(news) or COUNT not in part.slots:
            olds = olds[news.index(part) :][:1]
        return [old for old in olds if self._agree(old, part)]

    def _near(self, part: Part) -> list[Part]:
        """The old parts in the group of `part`, around it or within it. For a new label, all."""
        within = lambda a, b: a[: len(b)] == b
        if not any(within(group, part.group) for group in self.old_groups):
            return self.old
        return [p for p in self.old if within(p.group, part.group) or within(part.group, p.group)]

    def _match_the_rest(self, part: Part, partners: list[Part]) -> None:
        """Match counts and the like. They come from the parts that gave this one its arrays."""
        for place, slot in part.slots.items():
            candidates = [old for old in partners if place[1] is None and place in old.slots]
            if candidates and _goes_on(part, place, candidates[0]):
                if place[0][:1] and place[0][0] not in part.facts.spare:
                    _check_agree(slot, place, candidates)
                self.sources[part, place] = candidates[0].slots[place]
        for old in partners if (rule := part.facts.defines_rule) else ():
            ours, theirs = (
                np.float32(getattr(without_boxes(p.node), str(rule))) for p in (part, old)
            )
            if not np.array_equal(ours, theirs):
                self.faults.append(
                    f"{old.name} has {rule} of {theirs.round(4).tolist()}, and {part.name} would "
                    f"go on with {ours.round(4).tolist()}, which is another rule."
                )
        is_read = _has_schedule(part)
        wants_count = is_read or part.facts.only_schedules_count
        if COUNT not in part.slots or (part, COUNT) in self.sources or not wants_count:
            return
        count = self._count(part)
        if count is not None and part.facts.squares and np.any(count):
            self.faults.append(
                f"{part.name} starts with new moments, so its count must start from 0. Its "
                f"schedule reads that count too, and would fall back from update {count}. Use "
                f"{_COUNT_FOR_EACH}."
            )
        elif count is not None:
            self.counts[part] = count
        elif is_read:
            self.faults.append(
                f"{part.name} has a schedule, which would start again, as the old state does not "
                "know the number of updates. Add that number to the count inside the schedule."
            )

    def _count(self, part: Part) -> Any:
        """The number of updates that the leaves of a new part have had, if anything knows it."""
        if part.group in self.old_groups and is_stateless(self.old_groups[part.group]):
            return 0  # The group kept no count, as under `freeze`, so its schedules are new.
        counters = [old for old in self._near(part) if COUNT in old.slots]
        schedules = [old for old in counters if old.facts.is_schedule and not old.facts.inner]
        if counters := schedules or counters:
            _check_agree(part.slots[COUNT], COUNT, counters)
            return on_host(counters[0].slots[COUNT].array)
        records = [without_boxes(old.node) for old in self.old if type(old.node) is SkipRecord]
        # The record counts calls, which are more than the updates if there was a window.
        has_window = any(old.facts.window for old in self.old)
        return on_host(records[0].steps) if records and not has_window else None

    def _late_joiners(self) -> Iterator[str]:
        """A sentence for each running stage with a leaf whose moments would start from nothing.

        The stage has one count for all its leaves, so it would not correct that leaf's bias.
        """
        for part in self.new:
            needed = [at for at in part.per_parameter if part.is_square(at) or not part.facts.kind]
            joining = dict.fromkeys(at[1] for at in needed if (part, at) not in self.sources)
            if joining and self._is_running(part):
                first, *others = ("/".join(key or ()) for key in joining)
                subject = f"The leaf {first}" + f" and {len(others)} more" * bool(others)
                yield (
                    f"{subject} would join {part.name} in mid-run with no moments. That stage has "
                    "one bias correction for all its leaves, so the first steps could be several "
                    "times too long. Give what joins its own group of a partition. For optx's "
                    f"Adam with a schedule, make that group {_COUNT_FOR_EACH}."
                )

    def _is_running(self, part: Part) -> bool:
        """Whether the stage of a new part goes on from a count above 0."""
        if part.facts.kind:
            counts = [(part, COUNT)]
        else:  # In an unknown class any number may be a count. A plain tuple makes several parts.
            unknown = (p for p in self.new if p.stage is part.stage and not p.facts.kind)
            counts = [(p, at) for p in unknown for at in p.slots if at[1] is None]
        arrays = (self.sources[count].array for count in counts if count in self.sources)
        return any(not is_key(x) and np.any(on_host(x)) for x in arrays)

    def _losses(self) -> Iterator[str]:
        """A sentence for each old part that holds something of value with no place to go."""
        used, keys = {slot.path for slot in self.sources.values()}, by_key(self.params).keys()
        restarts = any(
            (part, place) not in self.sources and _is_precious(part, place)
            for part in self.new
            for place in part.per_parameter
        )
        for part in (old for old in self.old if old not in self.unconfirmed):
            for place, slot in part.slots.items():
                if slot.path in used or not _is_precious(part, place):
                    continue
                if not (part.facts.window or jnp.any(as_numbers(slot.array))):
                    continue
                key = place[1] or ()
                # One leaf may have several arrays, as in SM3.
                leaf = next((key[:n] for n in range(len(key) + 1) if key[:n] in keys), None)
                is_gone = key and leaf is None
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
                elif part.facts.window:
                    reason = "so its micro-batches are lost. Convert right after an update instead."
                else:
                    reason = "so what it has gathered from the gradients is lost."
                    if leaf is not None and any(map(is_stateless, self.new_groups.values())):
                        reason += " If the leaf is now frozen, say so with optx.freeze()."
                yield f"state{leaf_name(slot.path)} has no place in the new state, {reason}"
                break

    def _rewinds(self) -> Iterator[str]:
        """A sentence for each old schedule that a new stage may take over at another count."""
        used = {slot.path for slot in self.sources.values()}
        has_new_schedule = any(map(_has_schedule, self.new))
        for part in self.new:
            fresh = (
                slot.array for at, slot in part.slots.items() if (part, at) not in self.sources
            )
            if (part, COUNT) in self.sources and _has_schedule(part):
                count = self.sources[part, COUNT].array
            elif not (part.facts.kind or has_new_schedule) and any(map(_is_integer, fresh)):
                count = 0  # In a class that is unknown, any integer may be a schedule's count.
            else:
                continue
            for old in (old for old in self._near(part) if old.facts.is_schedule):
                slot = old.slots[COUNT]
                if slot.path not in used and np.any(on_host(slot.array) != on_host(count)):
                    yield (
                        f"The schedule in {old.name} is at update {slot.array}, but any in "
                        f"{part.name} would go on from update {count}. Keep it in a stage of its "
                        "own, such as scale_by_learning_rate(schedule)."
                    )


def _is_integer(x: Any) -> bool:
    return not np.ndim(x) and jnp.issubdtype(jax.typeof(x).dtype, jnp.integer)


def _is_open_foreign_window(part: Part) -> bool:
    return bool(part.facts.window) and not part.is_ours and is_open(part.node)


def _is_like_new(old: Part, new: Part) -> bool:
    """Whether `old` holds just what `new` starts from, so that its meaning cannot matter."""

    def is_same(place: Place) -> bool:
        x, y = (as_numbers(on_host(part.slots[place].array)) for part in (old, new))
        return np.array_equal(x, y) or not (np.any(x) or np.any(y))

    return all(is_same(place) for place in old.slots if place in new.slots)


def _goes_on(part: Part, place: Place, old: Part) -> bool:
    """Whether to carry a slot that belongs to no parameter."""
    facts, field = part.facts, place[0][0] if place[0] else ""
    if field in facts.spare:
        return np.shape(part.slots[place].array) == np.shape(old.slots[place].array)
    if field in facts.settings:  # A setting is the new transform's, unless a schedule wrote it.
        return place[0][-1] in getattr(part.node, facts.schedules or "", ())
    return not (field == facts.window and _is_open_foreign_window(old))


def _has_schedule(part: Part) -> bool:
    if part.stage and (part.per_parameter or part.facts.only_schedules_count):
        return part.facts.is_schedule or any(map(callable, part.stage.settings.values()))
    return part.facts.is_schedule


def _is_precious(part: Part, place: Place) -> bool:
    """Whether a run would miss a slot. Of an unknown class, any may be missed."""
    facts = part.facts
    if facts.window and not is_open(part.node):
        return False
    return not facts.kind or (place[1] is not None and place[0][0] not in facts.spare)


def _layout(part: Part) -> dict[Place, tuple[int, ...]]:
    is_fixed = lambda field, key: key is None and not set(field[:1]) & set(part.facts.spare)
    return {at: np.shape(slot.array) for at, slot in part.slots.items() if is_fixed(*at)}


def _check_agree(slot: Slot, place: Place, candidates: list[Part]) -> None:
    if len(candidates) == 1:
        return
    values = {old.name: np.asarray(old.slots[place].array).tolist() for old in candidates}
    if len(set(map(str, values.values()))) > 1:
        raise ValueError(
            f"convert_state: state{leaf_name(slot.path)} of the new state would go on from stages "
            f"that differ in it: {values}. Keep their leaves in separate groups of a partition, "
            "under the old labels."
        )
