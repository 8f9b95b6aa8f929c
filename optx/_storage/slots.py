"""List the arrays of anyone's optimizer state, each with its field and its parameter.

In `(ScaleByAdamState(count, mu={"v": x}, nu=...),)`, the array `x` lies in the field `mu` and
belongs to the parameter `v`. A state does not say where the fields end and the parameters' names
begin, so its class declares that. In a class that is unknown, the subtrees that mirror the
parameters are found by their structure.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import SequenceKey

from optx._base.boxes import contents, is_box, is_boxed_array, without_boxes
from optx._base.facts import facts_of
from optx._base.trees import Path, Tree, children, is_record, names
from optx._storage.moments import Stored

Key = tuple[str, ...]  # A parameter's path as names, without any box.


class Slot(NamedTuple):
    """One array of a state, or the two of a `BlockMoment`."""

    path: Path  # From the root of the state.
    holders: tuple[Any, ...]  # The containers on that path, down to any mirror of the parameters.
    param: Key | None  # None for what belongs to no parameter, such as a count.
    node: Any  # As it lies in the state, with any boxes.

    @property
    def fields(self) -> Path:
        """The part of the path that does not name a parameter."""
        return self.path[: len(self.holders)]

    @property
    def owner(self) -> tuple[Any, int]:
        """The state that this is a field of, and the length of the path to that.

        The state of a stage may also be a plain tree. Then None stands for it.
        """
        start = 0
        for depth, node in reversed(list(enumerate(self.holders))):
            if is_record(node) or (dataclasses.is_dataclass(node) and not is_box(node)):
                facts, (field,) = facts_of(node), names(self.path[depth : depth + 1])
                if field not in (*facts.inner, facts.groups):
                    return node, depth
                start = depth + 1 + (field == facts.groups)
                break
        # A plain state begins after the positions in the chains around it.
        while start < len(self.holders) and isinstance(self.path[start], SequenceKey):
            start += 1
        return None, start

    @property
    def stored(self) -> Stored:
        return without_boxes(self.node)

    @property
    def array(self) -> Any:
        """The array that has the value's shape, which for a `BlockMoment` is its codes."""
        return jax.tree.leaves(self.node)[0]


def slots(state: Any, params: Tree) -> list[Slot]:
    """Everything in `state`, in the order of its leaves."""
    shapes = {key: np.shape(x) for key, x in by_key(params).items()}

    def is_mirror(node: Any) -> bool:
        if _is_slot(node):
            array = jax.tree.leaves(node)[0]
            shape, is_count = np.shape(array), jnp.result_type(array) == jnp.int32
            # The parameters are one array, and a state may have a worker axis before its shape.
            return not is_count and shapes.get(()) in (shape, shape[1:] or shape)
        if not (type(node) is type(params) or all(isinstance(x, Mapping) for x in (node, params))):
            return False
        # Compare ranks too, since a dict of hyperparameters and a model may both have a "b1".
        arrays = by_key(node).items()
        return any(key in shapes and (np.ndim(x) or not shapes[key]) for key, x in arrays)

    def walk(node: Any, path: Path, holders: Any, mirrors: bool | None) -> Iterator[Slot]:
        """`mirrors` says whether `node` mirrors the parameters, or is None if nothing says."""
        facts = facts_of(node)
        if mirrors or (mirrors is None and (facts.is_array or not facts.kind) and is_mirror(node)):
            for rest, leaf in jax.tree.leaves_with_path(node, _is_slot):
                yield Slot((*path, *rest), holders, names(rest), leaf)
        elif _is_slot(node):
            yield Slot(path, holders, None, node)
        else:
            for key, child in (children(node) or {}).items():
                if facts.kind:
                    holds_states = key.name in (*facts.inner, facts.groups)
                    mirrors = None if holds_states else key.name in facts.averages + facts.mirrors
                yield from walk(child, (*path, key), (*holders, node), mirrors)

    return list(walk(state, (), (), None))


def with_nodes(state: Any, nodes: Iterable[Any]) -> Any:
    """`state` with `nodes` in its slots, in the order of `slots`."""
    return jax.tree.structure(state, _is_slot).unflatten(nodes)


def by_key(tree: Tree) -> dict[Key, Any]:
    """The array at each path of `tree`, out of its box."""
    nodes = jax.tree.leaves_with_path(tree, _is_slot)
    return {names(path): jax.tree.leaves(node)[0] for path, node in nodes}


def _is_slot(node: Any) -> bool:
    if is_box(node):  # Version 1 kept a whole `BlockMoment` in one box.
        return is_boxed_array(node) or facts_of(contents(node)).is_array
    return facts_of(node).is_array or jax.tree_util.all_leaves([node])
