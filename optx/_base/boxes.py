"""Handle the boxes in which Flax keeps an array with its metadata, without importing Flax.

Linen's box is `Partitioned` and NNX's is `Variable`. Each is a pytree node with one child. It may
carry a sharding annotation, which gives the name of a mesh axis, or None, for each axis of the
array.
"""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from optx._base.numerics import is_any_key
from optx._base.trees import Path, Tree, names, paths

T = TypeVar("T")


class _NotLoaded(Exception):
    """A placeholder for a class of a library that is not imported. It has no instances."""


def loaded(module: str, name: str) -> Any:
    """A class of another library, for `isinstance` or `except`, without importing that library.

    If the program has not imported it either, no instance can exist, so a placeholder is returned.
    """
    return getattr(sys.modules.get(module), name, _NotLoaded)


def is_nnx_box(node: Any) -> bool:
    return isinstance(node, loaded("flax.nnx", "Variable"))


def is_nnx_module(node: Any) -> bool:
    return isinstance(node, loaded("flax.nnx", "Pytree"))


def random_state(tree: Tree, only_streams: bool = False) -> Tree:
    """A bool for each leaf: whether it is a random key, or the key or count of an NNX stream.

    With `only_streams`, a key outside an NNX stream gives False.
    """
    in_stream = lambda node: isinstance(node, loaded("flax.nnx", "RngState"))
    is_random = lambda x: in_stream(x) or (not only_streams and is_any_key(x))
    mark = lambda node: jax.tree.map(lambda _: bool(is_random(node)), node)
    return jax.tree.map(mark, tree, is_leaf=in_stream)


def is_box(node: Any) -> bool:
    """Whether `node` is a box of either NNX or Linen."""
    return is_nnx_box(node) or isinstance(node, loaded("flax.core.meta", "AxisMetadata"))


def _is_param(node: Any) -> bool:
    return isinstance(node, loaded("flax.nnx", "Param"))


def contents(box: Any) -> Any:
    """The one child of a box."""
    (inside,) = jax.tree.leaves(box, lambda node: node is not box)
    return inside


def is_boxed_array(node: Any) -> bool:
    """Whether `node` is a box around a single array.

    A box may instead hold a whole tree, or None if `partition` gave its array to another group.
    """
    return is_box(node) and jax.tree_util.all_leaves([contents(node)])


def without_nnx_boxes(tree: Tree) -> Tree:
    """`tree` with each NNX box replaced by its value.

    `nnx.Optimizer` passes boxes to `init` but not to `update`, and both must see the same tree.
    """
    return jax.tree.map(lambda x: x.get_value() if is_nnx_box(x) else x, tree, is_leaf=is_nnx_box)


def without_boxes(tree: Tree) -> Tree:
    """`tree` with each box, of NNX or Linen, replaced by its contents."""
    return jax.tree.map(lambda x: contents(x) if is_box(x) else x, tree, is_leaf=is_box)


def parameters_in(model: Tree) -> Tree:
    """The parameters among the variables of a Flax model. Any other tree is returned as it is."""
    if isinstance(model, Mapping) and "params" in model:
        return model["params"]
    if is_nnx_module(model):  # `nnx.state` lists a shared parameter once, unlike `jax.tree`.
        return sys.modules["flax.nnx"].state(model, loaded("flax.nnx", "Param"))
    kept = lambda node: None if is_nnx_box(node) and not _is_param(node) else node
    return jax.tree.map(kept, model, is_leaf=is_nnx_box)


def unboxed(node: T) -> T:
    """A NamedTuple of arrays, with the box around each field removed."""
    return type(node)(*jax.tree.leaves(node))


def boxed_like(model: Tree, bare: Tree) -> Tree:
    """The arrays of `bare`, put into the boxes of `model`. The trees must differ only by boxes."""
    return jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(bare))


def leaf_key(path: Path) -> tuple[str, ...]:
    """A leaf's path as a tuple of strings, which is the same with or without a box around it."""
    return names(path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path)


def replicated_along(box: Any, axis: int) -> Any:
    """A copy of `box` whose sharding annotation leaves `axis` unsharded."""
    cleared = lambda spec: tuple(None if i == axis else name for i, name in enumerate(spec))

    def changes(metadata: Mapping[str, Any]) -> dict[str, Any]:
        specs = {key: metadata.get(key) for key in ("out_sharding", "optimizer_sharding")}
        # An annotation is either a `NamedSharding` or a plain tuple of axis names.
        is_named = lambda spec: isinstance(spec, jax.NamedSharding)
        new = lambda x: x.update(spec=jax.P(*cleared(x.spec))) if is_named(x) else cleared(x)
        return {key: new(spec) for key, spec in specs.items() if spec}

    if is_nnx_box(box):
        box = boxed_like(box, box)  # This makes a copy, since `set_metadata` works in place.
        for pair in changes(box.get_metadata()).items():
            box.set_metadata(*pair)
        return box
    if isinstance(box, loaded("flax.nnx.bridge", "NNXMeta")):  # An NNX layer within a Linen model.
        return box.replace(metadata={**box.metadata, **changes(box.metadata)})
    return box.replace(names=cleared(box.names)) if hasattr(box, "names") else box


def non_parameters(model: Tree) -> set[Path]:
    """The paths of the leaves that Flax marks as something other than parameters.

    In NNX these are the leaves outside any `Param`. In Linen they are the leaves of all collections
    other than "params".
    """
    if isinstance(model, Mapping) and isinstance(model.get("params"), Mapping):
        return {path for path in paths(model) if path[0].key != "params"}
    if _is_param(model) or jax.tree_util.all_leaves([model]):
        return set()
    if is_nnx_box(model) or isinstance(model, loaded("flax.nnx", "Module")):
        return {path for path, x in jax.tree.leaves_with_path(model, _is_param) if not _is_param(x)}
    children = jax.tree.leaves_with_path(model, lambda node: node is not model)
    return {start + path for start, child in children for path in non_parameters(child)}


def with_aliases(tree: Tree, chosen: set[Path]) -> set[Path]:
    """The paths in `chosen`, and all other paths in `tree` that lead to the same NNX variables."""
    nodes = jax.tree.leaves_with_path(tree, is_nnx_box)
    inside = [(id(x), {at + path for path in paths(x)}) for at, x in nodes if is_nnx_box(x)]
    reached = {box for box, box_paths in inside if box_paths & chosen}
    return chosen.union(*(box_paths for box, box_paths in inside if box in reached))


def shared_like(model: Tree, copy: Tree) -> Tree:
    """Restore the sharing of NNX variables and modules in `copy`, a `jax.tree.map` of `model`.

    If one object appears at several places in `model`, `jax.tree.map` makes a separate copy for
    each. In the result, those places hold one object again.
    """
    # The values are pairs of an old node and its copy. The old node is kept alive so that Python
    # cannot reuse its `id`.
    made: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def visit(old: Any, new: Any) -> Any:
        if is_nnx_box(old) or jax.tree_util.all_leaves([old]):
            return made.setdefault((id(old),), (old, new))[1] if is_nnx_box(old) else new
        olds, structure = jax.tree.flatten(old, lambda node: node is not old)
        children = list(map(visit, olds, jax.tree.leaves(new, lambda node: node is not new)))
        key = id(old), *map(id, children)
        return made.setdefault(key, (old, structure.unflatten(children)))[1]

    return visit(model, copy)
