"""Split a state into the parts that its stages keep."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.tree_util import SequenceKey

from optx._base.facts import facts_of
from optx._base.state_classes import OURS, Facts
from optx._base.trees import Path, Tree, names
from optx._core.chain import Chain
from optx._core.placement import applied_by
from optx._core.protocol import Applies, Stage
from optx._storage.slots import Key, Slot, slots

Group = tuple[str, ...]  # The labels of the partitions around a stage, from the outermost in.
Place = tuple[tuple[str, ...], Key | None]  # A field within a part, and a parameter.

COUNT: Place = ("the count of updates",), None


@dataclasses.dataclass(eq=False)
class Part:
    """The state of one stage, without that of the stages that it holds."""

    node: Any  # None for a state of plain tuples and dicts.
    path: Path
    around: tuple[Any, ...]  # The containers on that path.
    slots: dict[Place, Slot] = dataclasses.field(default_factory=dict)
    # The next two are known only in the new state, since the old one comes without its transform.
    stage: Stage | None = None  # The innermost stage that it belongs to.
    follows_rate: bool = False  # Whether an earlier stage may apply a learning rate.

    @property
    def is_ours(self) -> bool:
        return type(self.node) in OURS

    @property
    def facts(self) -> Facts:
        return facts_of(self.node)

    @property
    def kind(self) -> Hashable:
        return self.facts.kind or type(self.node)

    @property
    def name(self) -> str:
        return f"state{jax.tree_util.keystr(self.path)}"

    @property
    def group(self) -> Group:
        steps = itertools.pairwise(zip(self.around, names(self.path), strict=True))
        return tuple(label for (node, key), (_, label) in steps if key == facts_of(node).groups)

    @property
    def per_parameter(self) -> list[Place]:
        return [place for place in self.slots if place[1] is not None]

    def is_square(self, place: Place) -> bool:
        """Whether a slot divides a step, as Adam's second moment does."""
        return bool(place[0]) and place[0][0] in self.facts.squares

    def runs_before(self, other: "Part") -> bool:
        """Whether a chain runs this part's stage before that of `other`."""
        for here, there in zip(self.path, other.path, strict=False):
            if here != there:
                return type(here) is type(there) is SequenceKey and here.idx < there.idx
        return False


def parts(state: Any, params: Tree) -> list[Part]:
    found = dict[Path, Part]()
    for slot in slots(state, params):
        node, depth = slot.owner
        path, field, facts = slot.path[:depth], names(slot.fields[depth:]), facts_of(node)
        part = found.setdefault(path, Part(node, path, slot.holders[:depth]))
        field = tuple(facts.renamed.get(name, name) for name in field)
        part.slots[COUNT if field == (facts.count,) else (field, slot.param)] = slot
    return list(found.values())


def assign_stages(
    found: list[Part], state: Any, params: Tree, stage: Stage, stage_state: Any
) -> None:
    """Tell each part of `state` its stage. The leaves of `stage_state` come last in `state`."""
    by_path = {slot.path: part for part in found for slot in part.slots.values()}
    of_leaf = [by_path[s.path] for s in slots(state, params) for _ in jax.tree.leaves(s.node)]

    def assign(stage: Stage, numbered: Any, earlier: list[Stage]) -> None:
        # A stage before an optimizer is taken for a learning rate only if it declares itself one,
        # since the optimizer has a rate of its own. Elsewhere any unknown stage may be the rate.
        least = Applies.RATE if stage.placement.applies >= Applies.RATE else Applies.UNKNOWN
        follows_rate = applied_by(earlier) >= least
        for i in jax.tree.leaves(numbered):
            of_leaf[i].stage, of_leaf[i].follows_rate = stage, follows_rate
        for _, child, numbers in stage.inner_states(numbered):
            assign(child, numbers, earlier)
            earlier = [*earlier, child] if isinstance(stage, Chain) else earlier

    structure = jax.tree.structure(stage_state)
    positions = range(len(of_leaf) - structure.num_leaves, len(of_leaf))
    assign(stage, structure.unflatten(positions), [])


def groups_in(node: Any, group: Group = ()) -> Iterator[tuple[Group, Any]]:
    """Every group of every partition in a state, with the state of that group."""
    is_split = lambda node: bool(facts_of(node).groups)
    for split in filter(is_split, jax.tree.leaves(node, is_split)):
        for label, group_state in getattr(split, str(facts_of(split).groups)).items():
            yield (*group, str(label)), group_state
            yield from groups_in(group_state, (*group, str(label)))
