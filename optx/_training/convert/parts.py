"""Split a state into the parts that its stages keep."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.boxes import leaf_key
from optx._base.facts import facts_of
from optx._base.state_classes import Facts
from optx._base.trees import Path, Tree, names, paths
from optx._core.protocol import Stage
from optx._storage.slots import Key, Slot, by_key, slots
from optx._training.convert.rehearsal import Rehearsal

Group = tuple[str, ...]  # The labels of the partitions around a stage, from the outermost in.
Place = tuple[tuple[str, ...], Key | None]  # A field within a part, and a parameter.

COUNT: Place = ("the count of updates",), None


@dataclasses.dataclass(eq=False)
class Site:
    """A stage at its place in a transform."""

    stage: Stage
    params: Tree
    earlier: list["Site"]  # Those around it and before it, in any group.
    parts: list["Part"]

    @functools.cached_property
    def rehearsal(self) -> Rehearsal | None:
        return Rehearsal.of(self.stage, self.params)

    @functools.cached_property
    def frozen(self) -> set[Key]:
        """The leaves that it gives no update, as `freeze` and `optax.set_to_zero` do."""
        if not (run := self.rehearsal):
            return set(map(leaf_key, self.stage.frozen(self.params)))
        updates, _ = run.until_changed(run.updates, run.first)
        still = {key for key, x in zip(by_key(self.params), updates, strict=True) if not jnp.any(x)}
        # A leaf may only be waiting for its schedule to start. So none is frozen if every group has
        # state, or if a stage with state moves nothing. Nor is one that the stage has a moment for.
        whole = [run.first] if len(still) == len(updates) else []
        holders = [own for _, own in groups_in(run.first)] or whole
        if holders and all(map(jax.tree.leaves, holders)):
            return set()
        moving = (part for part in self.parts if part.facts.averages and not part.facts.window)
        return still - {key for part in moving for _, key in part.slots}


@dataclasses.dataclass(eq=False)
class Part:
    """The state of one stage, without that of the stages that it holds."""

    root: Any  # The whole state.
    node: Any  # None for a state of plain tuples and dicts.
    path: Path
    around: tuple[Any, ...]  # The containers on that path.
    slots: dict[Place, Slot] = dataclasses.field(default_factory=dict)
    site: Site | None = None  # That of the innermost stage that it belongs to, if that is known.

    @property
    def stage(self) -> Stage | None:
        return self.site and self.site.stage

    def rehearsed(self) -> "tuple[Rehearsal, Part] | None":
        """Its stage's rehearsal, and the same part in the first state of that."""
        if not (self.site and (run := self.site.rehearsal)):
            return None
        found, ours = parts(run.first, run.params), self.site.parts
        return (run, found[ours.index(self)]) if len(found) == len(ours) else None

    def positions(self, *fields: str) -> list[int]:
        """Where the arrays of some fields, or else of all, are among the leaves of the state."""
        starts = {slot.path for slot in (self.field(*fields) if fields else self.slots).values()}
        within = lambda path: any(path[:n] in starts for n in range(len(path) + 1))
        return [i for i, path in enumerate(paths(self.root)) if within(path)]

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

    def field(self, *fields: str) -> dict[Place, Slot]:
        return {at: slot for at, slot in self.slots.items() if at[0] and at[0][0] in fields}


def parts(state: Any, params: Tree) -> list[Part]:
    found = dict[Path, Part]()
    for slot in slots(state, params):
        node, depth = slot.owner
        path, field, facts = slot.path[:depth], names(slot.fields[depth:]), facts_of(node)
        part = found.setdefault(path, Part(state, node, path, slot.holders[:depth]))
        field = tuple(facts.renamed.get(name, name) for name in field)
        part.slots[COUNT if field == (facts.count,) else (field, slot.param)] = slot
    return list(found.values())


def sites(state: Any, params: Tree, found: list[Part], stage: Stage, own: Any) -> list[Site]:
    """Give each part of `state` its site. `own` is the stage's state, which comes last in that."""
    by_path = {slot.path: part for part in found for slot in part.slots.values()}
    of_leaf = [by_path[s.path] for s in slots(state, params) for _ in jax.tree.leaves(s.node)]
    structure, result = jax.tree.structure(own), []
    numbered = structure.unflatten(range(len(of_leaf) - structure.num_leaves, len(of_leaf)))
    for held, numbers, its_params in with_params(stage, numbered, params):
        its_parts = list(dict.fromkeys(of_leaf[i] for i in jax.tree.leaves(numbers)))
        result.append(Site(held, its_params, result.copy(), its_parts))
        for part in its_parts:
            part.site = result[-1]
    return result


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
