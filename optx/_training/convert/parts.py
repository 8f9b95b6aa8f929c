"""Split an optimizer state into parts, one for each stage that keeps any arrays."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.tree_util import SequenceKey

from optx._base.conversion import Conversion, conversion_of
from optx._base.fields import fields_of, is_known
from optx._base.state_classes import OURS, Fields
from optx._base.trees import Path, Tree, names
from optx._core.chain import Chain
from optx._core.placement import applied_by
from optx._core.stage import Stage, children_with_states
from optx._core.traits import Applies
from optx._storage.slots import Key, Slot, slots

Group = tuple[str, ...]  # The labels of the partitions around a stage, from the outermost in.
# Identifies a slot within a part: the path of its field, and its parameter if it has one.
Place = tuple[tuple[str, ...], Key | None]

# The place of a stage's count of updates, whatever its class calls that field.
COUNT: Place = ("the count of updates",), None


@dataclasses.dataclass(eq=False)
class Part:
    """The state of one stage, without the states of any stages that it wraps.

    `stage` and `follows_rate` are set only in the new state, because the old state comes without
    its transform.

    Attributes:
        node: The stage's state, or None if that consists of plain tuples and dicts.
        path: The path to it from the root of the whole state.
        holders: The containers along that path.
        slots: Its arrays.
        stage: The innermost stage that it belongs to.
        follows_rate: Whether an earlier stage may apply a learning rate.
    """

    node: Any
    path: Path
    holders: tuple[Any, ...]
    slots: dict[Place, Slot] = dataclasses.field(default_factory=dict)
    stage: Stage | None = None
    follows_rate: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether the state's class is defined by optx."""
        return type(self.node) in OURS

    @property
    def is_known(self) -> bool:
        """Whether its class is ours or optax's, so that its fields have a declared meaning."""
        return is_known(self.node)

    @property
    def fields(self) -> Fields:
        return fields_of(self.node)

    @property
    def conversion(self) -> Conversion:
        return conversion_of(self.node)

    @property
    def kind(self) -> Hashable:
        """Only parts of the same kind are matched. An unknown class is a kind by itself."""
        cls = type(self.node)
        return self.conversion.kind or (cls.__name__ if self.is_known else cls)

    @property
    def name(self) -> str:
        """How an error message refers to this part."""
        return f"state{jax.tree_util.keystr(self.path)}"

    @property
    def group(self) -> Group:
        """The labels of the `partition` groups that contain this part."""
        steps = itertools.pairwise(zip(self.holders, names(self.path), strict=True))
        return tuple(label for (node, key), (_, label) in steps if key == fields_of(node).groups)

    @property
    def per_parameter(self) -> list[Place]:
        """The places of the slots that belong to a parameter, such as those of a moment."""
        return [place for place in self.slots if place[1] is not None]

    def is_square(self, place: Place) -> bool:
        """Whether the update is divided by this slot, as it is by Adam's second moment."""
        return bool(place[0]) and place[0][0] in self.fields.squares

    def runs_before(self, other: "Part") -> bool:
        """Whether a chain runs this part's stage before that of `other`."""
        for here, there in zip(self.path, other.path, strict=False):
            if here != there:
                return type(here) is type(there) is SequenceKey and here.idx < there.idx
        return False


def parts(state: Any, params: Tree) -> list[Part]:
    """The parts of `state`, in the order of its leaves."""
    found = dict[Path, Part]()
    for slot in slots(state, params):
        node, depth = slot.owner
        path, field = slot.path[:depth], names(slot.fields[depth:])
        part = found.setdefault(path, Part(node, path, slot.holders[:depth]))
        field = tuple(part.conversion.renamed.get(name, name) for name in field)
        part.slots[COUNT if field == (part.fields.count,) else (field, slot.param)] = slot
    return list(found.values())


def assign_stages(
    found: list[Part], state: Any, params: Tree, stage: Stage, stage_state: Any
) -> None:
    """Set `stage` and `follows_rate` in each of the parts `found` in `state`.

    `stage_state` is the state of `stage`, and its leaves are the last leaves of `state`. Each leaf
    is replaced by its index, so that walking the stages shows which leaves belong to which stage.
    """
    by_path = {slot.path: part for part in found for slot in part.slots.values()}
    part_of_leaf = [by_path[s.path] for s in slots(state, params) for _ in jax.tree.leaves(s.node)]

    def assign(stage: Stage, numbered: Any, earlier: list[Stage]) -> None:
        # An optimizer applies a learning rate itself, so a stage before it counts as a rate only if
        # it declares that it is one. Before any other stage, an unknown stage may be the rate too.
        least = Applies.RATE if stage.placement.applies >= Applies.RATE else Applies.UNKNOWN
        follows_rate = applied_by(earlier) >= least
        for i in jax.tree.leaves(numbered):
            part_of_leaf[i].stage, part_of_leaf[i].follows_rate = stage, follows_rate
        for _, child, numbers in children_with_states(stage, numbered):
            assign(child, numbers, earlier)
            earlier = [*earlier, child] if isinstance(stage, Chain) else earlier

    structure = jax.tree.structure(stage_state)
    positions = range(len(part_of_leaf) - structure.num_leaves, len(part_of_leaf))
    assign(stage, structure.unflatten(positions), [])


def groups_in(node: Any, group: Group = ()) -> Iterator[tuple[Group, Any]]:
    """Every group of every partition in a state, with the state of that group."""
    is_partition = lambda node: bool(fields_of(node).groups)
    for partition in filter(is_partition, jax.tree.leaves(node, is_partition)):
        for label, group_state in getattr(partition, str(fields_of(partition).groups)).items():
            yield (*group, str(label)), group_state
            yield from groups_in(group_state, (*group, str(label)))
