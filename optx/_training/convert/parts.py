"""Split a state into the parts that its stages keep."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from optx._base.facts import facts_of
from optx._base.state_classes import Facts
from optx._base.trees import Path, Tree, names
from optx._core.protocol import Stage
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
    # The innermost stage that it belongs to and that stage's parameters, if those are known.
    stage: Stage | None = None
    params: Tree = None
    siblings: list["Part"] = dataclasses.field(default_factory=list)  # All parts of that stage.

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

    def field(self, name: str | None) -> dict[Place, Slot]:
        return {place: slot for place, slot in self.slots.items() if place[0][:1] == (name,)}


def parts(state: Any, params: Tree, staged: tuple[Stage, Any] | None = None) -> list[Part]:
    """`staged` is the transform's stage and its own part of `state`, which comes last in that."""
    found, of_leaf = dict[Path, Part](), []
    for slot in slots(state, params):
        node, depth = slot.owner
        path, field, facts = slot.path[:depth], names(slot.fields[depth:]), facts_of(node)
        part = found.setdefault(path, Part(node, path, slot.holders[:depth]))
        field = tuple(facts.renamed.get(name, name) for name in field)
        part.slots[COUNT if field == (facts.count,) else (field, slot.param)] = slot
        of_leaf += [part] * len(jax.tree.leaves(slot.node))
    if staged:
        structure = jax.tree.structure(staged[1])
        numbered = structure.unflatten(range(len(of_leaf) - structure.num_leaves, len(of_leaf)))
        for stage, numbers, own in with_params(staged[0], numbered, params):
            siblings = list(dict.fromkeys(of_leaf[i] for i in jax.tree.leaves(numbers)))
            for part in siblings:
                part.stage, part.params, part.siblings = stage, own, siblings
    return list(found.values())


def with_params(stage: Stage, state: Any, params: Tree) -> Iterator[tuple[Stage, Any, Tree]]:
    """As `Stage.walk_with`, with the parameters of each stage too."""
    yield stage, state, params
    held = zip(stage.inner_states(state), stage.inner_params(params), strict=True)
    for (_, child, own), its_params in held:
        yield from with_params(child, own, its_params)


def groups_in(node: Any, group: Group = ()) -> Iterator[tuple[Group, Any]]:
    """Every group of every partition in a state, with the state of that group."""
    is_split = lambda node: bool(facts_of(node).groups)
    for split in filter(is_split, jax.tree.leaves(node, is_split)):
        for label, own in getattr(split, str(facts_of(split).groups)).items():
            yield (*group, str(label)), own
            yield from groups_in(own, (*group, str(label)))
