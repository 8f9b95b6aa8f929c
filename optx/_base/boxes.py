"""See through the boxes in which Flax keeps an array with its metadata, without importing Flax.

Linen's box is `Partitioned` and NNX's is `Variable`. Each is a pytree node with one child, and may
carry a sharding annotation: the name of a mesh axis, or None, for each axis of the array.
"""

from typing import Any, TypeVar

import jax

from optx._base.trees import Path, Tree, names

T = TypeVar("T")


def is_nnx_box(node: Any) -> bool:
    return hasattr(node, "get_value") and hasattr(node, "get_metadata")


def is_box(node: Any) -> bool:
    return is_nnx_box(node) or hasattr(node, "replace_boxed")


def contents(box: Any) -> Any:
    (inside,) = jax.tree.leaves(box, lambda node: node is not box)
    return inside


def is_boxed_array(node: Any) -> bool:
    """Whether `node` is a box around one array.

    A box may also hold a whole tree, or None where `partition` gave the array to another group.
    """
    return is_box(node) and jax.tree_util.all_leaves([contents(node)])


def without_nnx_boxes(tree: Tree) -> Tree:
    """`tree` with each NNX box replaced by its value.

    `nnx.Optimizer` passes boxes to `init` but not to `update`, and both must see the same tree.
    """
    return jax.tree.map(lambda x: x.get_value() if is_nnx_box(x) else x, tree, is_leaf=is_nnx_box)


def without_boxes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: contents(x) if is_box(x) else x, tree, is_leaf=is_box)


def unboxed(node: T) -> T:
    """A NamedTuple of arrays, with any box around a field removed."""
    return type(node)(*jax.tree.leaves(node))


def boxed_like(model: Tree, bare: Tree) -> Tree:
    """The arrays of `bare` in the structure of `model`, which differs from it only by boxes."""
    return jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(bare))


def leaf_key(path: Path) -> tuple[str, ...]:
    """A leaf's path as names, the same whether the leaf is in a box or not."""
    return names(path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path)


def replicated_along(box: Any, axis: int) -> Any:
    """A copy of `box` whose sharding annotation leaves `axis` unsharded."""
    cleared = lambda spec: tuple(None if i == axis else name for i, name in enumerate(spec))
    if not is_nnx_box(box):
        return box.replace(names=cleared(box.names)) if hasattr(box, "names") else box
    box = boxed_like(box, box)
    for key in ("out_sharding", "optimizer_sharding"):
        spec = box.get_metadata().get(key)
        if isinstance(spec, jax.NamedSharding):
            box.set_metadata(key, spec.update(spec=jax.P(*cleared(spec.spec))))
        elif spec:
            box.set_metadata(key, cleared(spec))
    return box
