"""Say for each slot of a new state which slot of the old one it goes on from."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import without_boxes
from optx._base.facts import is_open, is_stateless
from optx._base.meshes import on_host
from optx._base.numerics import as_numbers
from optx._base.trees import Tree, leaf_name
from optx._core.protocol import Stage
from optx._core.record import SkipRecord
from optx._storage.slots import Key, Slot, by_key
from optx._training.convert import meanings
from optx._training.convert.parts import COUNT, Part, Place, Site, groups_in, parts, sites

Staged = tuple[Stage, Any] | None


class Matching:
    def __init__(self, old: Any, new: Any, params: Tree, old_tx: Staged, new_tx: Staged) -> None:
        self.old, self.new = parts(old, params), parts(new, params)
        self.old_sites = sites(old, params, self.old, *old_tx) if old_tx else []
        self.new_sites = sites(new, params, self.new, *new_tx) if new_tx else []
        self.params = params
        self.old_groups = dict(groups_in(old))
        self.sources: dict[tuple[Part, Place], Slot] = {}
        self.counts: dict[Part, Any] = {}  # Those that no part of the same kind hands on.
        self.faults: list[str] = []  # A sentence on each thing that would not go on whole.
        self.misfits: set[Part] = set()  # The old parts that may mean something else than the new.
        self._meanings = functools.cache(meanings.meanings)
        self._agree = functools.cache(self._means_the_same)
        partners = self._match_arrays()
        for part in self.new:
            self._match_the_rest(part, list(partners[part]) or self._counterpart(part))
        self.faults += [*self._losses(), *self._rewinds()]

    def _means_the_same(self, old: Part, new: Part) -> bool:
        is_clear = not (meanings.is_ambiguous(old) or meanings.is_ambiguous(new))
        is_blank = old.node is not None and not is_clear and not meanings.has_moved(old)
        if is_clear or is_blank or self._meanings(old) & self._meanings(new):
            return True
        self.misfits.add(old)
        return False

    def _match_arrays(self) -> dict[Part, dict[Part, None]]:
        """Match by kind, field and parameter, and by order where several stages have all three."""
        olds, news = (collections.defaultdict(list) for _ in range(2))
        for index, side in ((olds, self.old), (news, self.new)):
            for part in side:
                for place in part.per_parameter:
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
                    self.sources[target, place] = source.slots[place]
                    partners[target][source] = None
        return partners

    def _counterpart(self, part: Part) -> list[Part]:
        """The old parts like `part` that keep nothing for each parameter, such as a schedule's."""
        alike = lambda other: other.kind == part.kind and _layout(other) == _layout(part)
        olds = [old for old in self._near(part) if alike(old) and not old.per_parameter]
        olds = [old for old in olds if old.group == part.group] or olds
        news = [new for new in self.new if alike(new) and new.group == part.group]
        if len(olds) == len(news) or COUNT not in part.slots:
            olds = olds[news.index(part) :][:1]
        return [old for old in olds if part.node is not None or self._agree(old, part)]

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
            if candidates and self._goes_on(part, place, candidates[0]):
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
        if (count := self._count(part)) is not None:
            self.counts[part] = count
        elif is_read:
            self.faults.append(
                f"{part.name} has a schedule, which would start again, as the old state does not "
                "know the number of updates. Add that number to the count inside the schedule."
            )

    def _goes_on(self, part: Part, place: Place, old: Part) -> bool:
        """Whether to carry a slot. A setting is as the new transform was written."""
        field, facts = place[0], part.facts
        if field[:1] and field[0] in facts.spare:
            return np.shape(part.slots[place].array) == np.shape(old.slots[place].array)
        if not field or field[0] not in facts.settings:
            return True
        if field[-1] in getattr(part.node, facts.schedules or "", ()):
            return True
        # If both transforms were written alike, the user has set it by hand since.
        _, written = old.rehearsed() or (None, None)
        return bool(written and np.array_equal(written.slots[place].array, part.slots[place].array))

    def _count(self, part: Part) -> Any:
        """The number of updates that the leaves of a new part have had, if anything knows it."""
        if part.group in self.old_groups and is_stateless(self.old_groups[part.group]):
            # Such a group was frozen, unless `old_tx` shows that it trained without a state.
            own = by_key(part.site.params if part.site else None).keys()
            if not self.old_sites or not own or own & _frozen(self.old_sites):
                return 0
        counters = [old for old in self._near(part) if COUNT in old.slots]
        schedules = [old for old in counters if old.facts.is_schedule and not old.facts.inner]
        if counters := schedules or counters:
            _check_agree(part.slots[COUNT], COUNT, counters)
            return on_host(counters[0].slots[COUNT].array)
        records = [without_boxes(old.node) for old in self.old if type(old.node) is SkipRecord]
        windows = [old for old in self.old if old.facts.window]
        if not (records and windows):
            return on_host(records[0].steps) if records else None
        every = getattr(windows[0].stage, "every", None)
        if len(windows) > 1 or not isinstance(every, int):
            return None
        count, rest = divmod(int(records[0].steps - without_boxes(windows[0].node).pending), every)
        return None if rest else count

    def _losses(self) -> Iterator[str]:
        """A sentence for each old part that holds something of value with no place to go."""
        used, keys = {slot.path for slot in self.sources.values()}, by_key(self.params).keys()
        frozen = functools.cache(lambda: _frozen(self.new_sites))
        restarts = any(
            (part, place) not in self.sources and _is_precious(part, place)
            for part in self.new
            for place in part.per_parameter
        )
        for part in self.old:
            for place, slot in part.slots.items():
                if slot.path in used or not _is_precious(part, place):
                    continue
                if not jnp.any(as_numbers(slot.array)):
                    continue
                key = place[1] or ()
                # One leaf may have several arrays, as in SM3.
                leaf = next((key[:n] for n in range(len(key) + 1) if key[:n] in keys), None)
                is_gone = key and leaf is None
                if (is_gone and not restarts) or (leaf is not None and leaf in frozen()):
                    continue
                if part in self.misfits:
                    advice = "" if part.stage else " If it does, pass old_tx to show that."
                    reason = meanings.RULES[part.facts.ambiguous]
                    reason = f"since it may not mean the same there: {reason}.{advice}"
                elif is_gone:
                    reason = (
                        "as params has no such leaf, and others are new: check for a renamed one."
                    )
                elif part.facts.window:
                    reason = "so its micro-batches are lost. Convert right after an update instead."
                else:
                    reason = "so what it has gathered from the gradients is lost."
                yield f"state{leaf_name(slot.path)} has no place in the new state, {reason}"
                break

    def _rewinds(self) -> Iterator[str]:
        """A sentence for each old schedule that a new stage may take over at another count."""
        used = {slot.path for slot in self.sources.values()}
        has_heir = any(map(_has_schedule, self.new))
        for part in self.new:
            fresh = (
                slot.array for at, slot in part.slots.items() if (part, at) not in self.sources
            )
            if (part, COUNT) in self.sources and _has_schedule(part):
                count = self.sources[part, COUNT].array
            elif not (part.facts.kind or has_heir) and any(map(_is_integer, fresh)):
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


def _frozen(sites: list[Site]) -> set[Key]:
    """The leaves that a transform does not train."""
    return set().union(*(site.frozen for site in sites))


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
