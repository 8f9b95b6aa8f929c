"""List the arrays of any library's optimizer state, each with its field and its parameter.

For example, in `(ScaleByAdamState(count, mu={"v": x}, nu=...),)`, the array `x` is in the field
`mu` and belongs to the parameter `v`. A subtree such as `mu`, which has the structure of the
parameters, is said to mirror them. A path alone does not show where the fields end and the
parameter's name begins, so each known state class declares which of its fields are mirrors. In an
unknown class, the mirrors are recognized by their structure.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import SequenceKey

from optx._base.boxes import contents, is_box, is_boxed_array, without_boxes
from optx._base.fields import fields_of, is_known
from optx._base.trees import Path, Tree, children, is_record, names
from optx._storage.moments import Stored

Key = tuple[str, ...]  # The path of a parameter as strings, without the key that a box adds.


class Slot(NamedTuple):
    """One array of a state. The two arrays of a `BlockMoment` count as one slot.

    Attributes:
        path: The path from the root of the state.
        holders: The containers along that path. For an array in a mirror of the parameters, they
            end just above the mirror.
        param: The parameter that the array belongs to. None if there is none, as for a count.
        node: The array as it appears in the state, in its Flax box if it has one.
    """

    path: Path
    holders: tuple[Any, ...]
    param: Key | None
    node: Any

    @property
    def fields(self) -> Path:
        """The start of the path, up to where the name of the parameter begins."""
        return self.path[: len(self.holders)]

    @property
    def owner(self) -> tuple[Any, int]:
        """The state of the stage that this slot belongs to, and the length of the path to it.

        If that state is a plain tree and not an instance of a class, None is returned in its place.
        """
        start = 0
        for depth, node in reversed(list(enumerate(self.holders))):
            if is_record(node) or (dataclasses.is_dataclass(node) and not is_box(node)):
                declared, (field,) = fields_of(node), names(self.path[depth : depth + 1])
                if field not in (*declared.inner, declared.groups):
                    return node, depth
                start = depth + 1 + (field == declared.groups)
                break
        # The indices of the enclosing chains are not part of a plain state, so skip them.
        while start < len(self.holders) and isinstance(self.path[start], SequenceKey):
            start += 1
        return None, start

    @property
    def stored(self) -> Stored:
        """The array or `BlockMoment`, without Flax's boxes."""
        return without_boxes(self.node)

    @property
    def array(self) -> Any:
        """The array with the shape of the stored value. For a `BlockMoment`, that is its codes."""
        return jax.tree.leaves(self.node)[0]


def slots(state: Any, params: Tree) -> list[Slot]:
    """All slots of `state`, in the order of its leaves."""
    shapes = {key: np.shape(x) for key, x in by_key(params).items()}

    def is_mirror(node: Any) -> bool:
        """Whether a subtree that no class describes has the structure of the parameters."""
        if _is_slot(node):
            array = jax.tree.leaves(node)[0]
            shape, is_count = np.shape(array), jnp.result_type(array) == jnp.int32
            # A single array is a mirror only if the parameters are a single array of the same
            # shape. The state's array may have a leading axis for the workers.
            return not is_count and shapes.get(()) in (shape, shape[1:] or shape)
        if not (type(node) is type(params) or all(isinstance(x, Mapping) for x in (node, params))):
            return False
        # Equal keys are not enough: a dict of hyperparameters and a model may both have a "b1". So
        # a scalar matches only a parameter that is a scalar too.
        arrays = by_key(node).items()
        return any(key in shapes and (np.ndim(x) or not shapes[key]) for key, x in arrays)

    def walk(node: Any, path: Path, holders: Any, mirrors: bool | None) -> Iterator[Slot]:
        """The slots under `node`. `mirrors` is whether it is a mirror, or None if undeclared."""
        declared = fields_of(node)
        may_mirror = mirrors is None and (declared.is_array or not is_known(node))
        if mirrors or (may_mirror and is_mirror(node)):
            for rest, leaf in jax.tree.leaves_with_path(node, _is_slot):
                yield Slot((*path, *rest), holders, names(rest), leaf)
        elif _is_slot(node):
            yield Slot(path, holders, None, node)
        else:
            for key, child in (children(node) or {}).items():
                if is_known(node):
                    holds_states = key.name in (*declared.inner, declared.groups)
                    mirrors = (
                        None if holds_states else key.name in declared.averages + declared.mirrors
                    )
                yield from walk(child, (*path, key), (*holders, node), mirrors)

    return list(walk(state, (), (), None))


def with_nodes(state: Any, nodes: Iterable[Any]) -> Any:
    """`state`, with its slots replaced by `nodes`, which are in the order of `slots`."""
    return jax.tree.structure(state, _is_slot).unflatten(nodes)


def by_key(tree: Tree) -> dict[Key, Any]:
    """The array at each path of `tree`, without its box. A `BlockMoment` gives its codes."""
    nodes = jax.tree.leaves_with_path(tree, _is_slot)
    return {names(path): jax.tree.leaves(node)[0] for path, node in nodes}


def _is_slot(node: Any) -> bool:
    if is_box(node):  # A state of release 0.1 has a whole `BlockMoment` in one box.
        return is_boxed_array(node) or fields_of(contents(node)).is_array
    return fields_of(node).is_array or jax.tree_util.all_leaves([node])
