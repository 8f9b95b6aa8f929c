"""Split a state into its stages' parts, and match the parts of an old state to a new one's."""

import collections
import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from jax.tree_util import SequenceKey

from optx._base.boxes import is_box
from optx._base.state_classes import BY_NAME
from optx._base.trees import Path, Tree, is_record, leaf_name, names
from optx._storage.slots import Key, Slot, slots

Group = tuple[str, ...]  # The labels of the partitions around a stage, from the outermost in.
Place = tuple[tuple[str, ...], Key | None]  # A field within a part, and a parameter.

COUNT: Place = ("count",), None

# Classes whose fields of the same name mean the same. Any other class matches only itself.
_KINDS = {
    "ScaleByAdamState": "AdamState",
    "ScaleByAmsgradState": "AdamState",
    "NAdamState": "AdamState",
    "ScaleByScheduleState": "ScheduleState",
    "DGCWorkerState": "DGCState",
}
_FIELDS = {
    ("ScaleByAmsgradState", "nu_max"): "corrected nu_max",  # Ours is taken before bias correction.
    ("MultiStepsState", "gradient_step"): "count",
}
# These keep nothing for a parameter, though an array of theirs may have the shape of one.
_GLOBAL = "SkipRecord", "LossScaleState", "SpikeState", "SkipIfState"
# The count in these is that of the updates, and only a schedule reads it.
_SCHEDULED = (
    "ScheduleState",
    "TraceState",
    "CountedState",
    "MultiStepsState",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "WrappedScheduleState",
)


@dataclasses.dataclass(eq=False)
class Part:
    """The state of one stage, without that of the stages that it holds."""

    kind: str  # From the name of its class. It is "" for a state of plain tuples and dicts.
    path: Path
    slots: dict[Place, Slot] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"state{jax.tree_util.keystr(self.path)}"

    @property
    def group(self) -> Group:
        return _group(self.path)

    @property
    def per_parameter(self) -> list[Place]:
        return [place for place in self.slots if place[1] is not None]


def parts(state: Any, params: Tree) -> list[Part]:
    found: dict[Path, Part] = {}
    for slot in slots(state, params):
        kind, depth = _owner(slot)
        path, field = slot.path[:depth], names(slot.fields[depth:])
        field = tuple(_FIELDS.get((kind, name), name) for name in field)
        part = found.setdefault(path, Part(_KINDS.get(kind, kind), path))
        part.slots[field, None if kind in _GLOBAL else slot.param] = slot
    return list(found.values())


def _owner(slot: Slot) -> tuple[str, int]:
    """The class of the state that a slot is a field of, and the length of the path to that."""
    for depth, node in reversed(list(enumerate(slot.holders))):
        if is_record(node) or (dataclasses.is_dataclass(node) and not is_box(node)):
            name, field = type(node).__name__, names(slot.path)[depth]
            if BY_NAME.get(name) is not type(node) or field not in ("inner", "groups"):
                return name, depth
            start = depth + 1 + (field == "groups")
            break
    else:
        start = 0
    # A plain state begins after the positions in the chains around it.
    while start < len(slot.fields) and isinstance(slot.fields[start], SequenceKey):
        start += 1
    return "", start


def _group(path: Path) -> Group:
    """The labels on a path, of our partitions and of optax's."""
    return tuple(b for a, b in itertools.pairwise(names(path)) if a in ("groups", "inner_states"))


class Matching:
    """Says for each slot of the new state which slot of the old one it goes on from, if any."""

    def __init__(self, old: Any, new: Any, params: Tree) -> None:
        self.old, self.new = parts(old, params), parts(new, params)
        # A frozen group holds no array, only an empty NamedTuple.
        nodes = jax.tree.leaves_with_path(old, lambda node: is_record(node) and not node)
        self.old_groups = {_group(path) for path, _ in nodes}
        self.sources: dict[tuple[Part, Place], Part] = {}
        self._match_arrays()
        for part in self.new:
            self._match_the_rest(part)

    def _match_arrays(self) -> None:
        """Match by kind, field and parameter, and by order where several stages have all three."""
        olds, news = (collections.defaultdict(list) for _ in range(2))
        for index, side in ((olds, self.old), (news, self.new)):
            for part in side:
                for place in part.per_parameter:
                    index[part.kind, place].append(part)
        for (kind, place), targets in news.items():
            sources = olds.get((kind, place), [])
            if sources and len(sources) != len(targets):
                what = ".".join(place[0]) or "an array"
                raise ValueError(
                    f"convert_state: {what} for {'/'.join(place[1]) or 'the parameters'} is in "
                    f"{[p.name for p in sources]} of the old state, and in "
                    f"{[p.name for p in targets]} of the new, so it cannot tell which goes on from "
                    "which. Convert first to a transform without the stages that differ."
                )
            self.sources |= {(t, place): s for t, s in zip(targets, sources, strict=False)}

    def _match_the_rest(self, part: Part) -> None:
        """Match counts and the like. They come from the parts that gave this one its arrays."""
        carried = [self.sources[part, p] for p in part.per_parameter if (part, p) in self.sources]
        partners = list(dict.fromkeys(carried)) or self._counterpart(part)
        for place, slot in part.slots.items():
            if place[1] is not None:
                continue
            candidates = [old for old in partners if place in old.slots]
            if place == COUNT and not candidates and (carried or part.kind in _SCHEDULED):
                candidates = self._counters(part)
            if candidates:
                _check_agree(slot, place, candidates)
                self.sources[part, place] = candidates[0]

    def _near(self, part: Part) -> list[Part]:
        """The old parts in the group of `part`, around it or within it. For a new label, all."""
        within = lambda a, b: a[: len(b)] == b
        if not any(within(group, part.group) for group in self.old_groups):
            return self.old
        return [p for p in self.old if within(p.group, part.group) or within(part.group, p.group)]

    def _counterpart(self, part: Part) -> list[Part]:
        """The old parts like `part` that keep nothing for each parameter, such as a schedule's."""
        alike = lambda other: other.kind == part.kind and _layout(other) == _layout(part)
        olds = [old for old in self._near(part) if alike(old) and not old.per_parameter]
        olds = [old for old in olds if old.group == part.group] or olds
        news = [new for new in self.new if alike(new) and new.group == part.group]
        if len(olds) == len(news) or COUNT not in part.slots:
            return olds[news.index(part) :][:1]
        return olds

    def _counters(self, part: Part) -> list[Part]:
        """The old parts that know the update count, for a schedule that has none of its own."""
        # Another count may be a position in a window, unless it goes with moments.
        counts_updates = lambda old: old.kind in _SCHEDULED or old.per_parameter
        counters = [old for old in self._near(part) if COUNT in old.slots and counts_updates(old)]
        schedules = [old for old in counters if old.kind == "ScheduleState"]
        # `dgc` counts from the start of its ramp, which may have come later.
        return schedules or [old for old in counters if old.kind != "DGCState"] or counters


def _layout(part: Part) -> dict[Place, tuple[int, ...]]:
    own = {place: np.shape(slot.array) for place, slot in part.slots.items() if place[1] is None}
    return {place: shape for place, shape in own.items() if place[0] != ("leaf_faults",)}


def _check_agree(slot: Slot, place: Place, candidates: list[Part]) -> None:
    if len(candidates) == 1 or place[0] in (("moves",), ("roundings",)):  # Those only seed noise.
        return
    values = {old.name: np.asarray(old.slots[place].array).tolist() for old in candidates}
    if len(set(map(str, values.values()))) > 1:
        raise ValueError(
            f"convert_state: state{leaf_name(slot.path)} of the new state would go on from stages "
            f"that differ in it: {values}. Keep their leaves in separate groups of a partition, "
            "under the old labels."
        )
