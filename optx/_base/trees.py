"""Pytree helpers, whose errors name the leaf at fault."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any
Path = tuple[Any, ...]
T = TypeVar("T")


def is_none(x: Any) -> bool:
    return x is None


def is_record(node: Any) -> bool:
    """Whether `node` is a NamedTuple."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def optax_class_name(node: Any) -> str:
    """The name of the class of `node` if optax defines it, and else "". optax is not imported."""
    cls = type(node)
    return cls.__name__ if cls.__module__.startswith("optax.") else ""


def children(node: Any) -> dict[Any, Any] | None:
    """A container's children by their keys. None for a leaf."""
    if node is None:
        return {}
    pairs = jax.tree.leaves_with_path(node, lambda x: x is not node)
    return None if pairs and not pairs[0][0] else {path[0]: child for path, child in pairs}


def leaf_name(path: Path) -> str:
    """What an error calls the leaf at `path`."""
    return printable(jax.tree_util.keystr(path)) or "the root leaf"


def printable(text: str) -> str:
    """`text`, with an escape for each character that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def paths(tree: Tree) -> list[Path]:
    return [path for path, _ in jax.tree.leaves_with_path(tree)]


def is_trainable(x: Any) -> bool:
    """Whether `x` is floating or complex. Stages never see any other leaf."""
    dtype = getattr(x, "dtype", None)
    if dtype is None:
        return isinstance(x, float | complex)
    return jnp.issubdtype(dtype, jnp.inexact)


def is_float0(x: Any) -> bool:
    return getattr(x, "dtype", None) == jax.dtypes.float0


def trainable(tree: Tree) -> Tree:
    """`tree` with None at every leaf that is not floating or complex."""
    return jax.tree.map(lambda x: x if is_trainable(x) else None, tree)


def drop(tree: Tree, dropped: Collection[Path]) -> Tree:
    """`tree` with None at the given paths."""
    if not dropped:
        return tree
    return jax.tree.map_with_path(lambda path, x: None if path in dropped else x, tree)


def overlay(base: Tree, top: Tree) -> Tree:
    """The leaves of `top`, and those of `base` where `top` has None."""
    return jax.tree.map(lambda b, t: b if t is None else t, base, top, is_leaf=is_none)


def map_together(fn: Callable[[list[Any]], Any], is_chosen: Callable[[Any], Any], tree: T) -> T:
    """`tree` with its chosen leaves replaced by what one call of `fn` gives for all of them."""
    leaves, structure = jax.tree.flatten(tree)
    chosen = list(filter(is_chosen, leaves))
    done = iter(fn(chosen) if chosen else ())
    return structure.unflatten([next(done) if is_chosen(x) else x for x in leaves])


def unzip(like: Tree, tuples: Tree, length: int) -> list[Tree]:
    """Turn a tree shaped as `like`, with a tuple at each leaf, into one tree per position."""
    structure = jax.tree.structure(like)
    rows = structure.flatten_up_to(tuples)
    return [structure.unflatten([row[i] for row in rows]) for i in range(length)]


def find(tree: Tree, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    is_kind = lambda node: isinstance(node, kind)
    return [node for node in jax.tree.leaves(tree, is_leaf=is_kind) if is_kind(node)]


def map_found(fn: Callable[..., Any], kind: type, tree: Tree, *rest: Tree) -> Tree:
    """`tree`, with each node that `find` returns replaced by `fn(node, *its peers in rest)`."""
    is_kind = lambda node: isinstance(node, kind)
    each = lambda node, *peers: fn(node, *peers) if is_kind(node) else node
    return jax.tree.map(each, tree, *rest, is_leaf=is_kind)


def replace(tree: Tree, kind: type | tuple[type, ...], nodes: Iterable[Any]) -> Tree:
    """`tree` with `nodes` in place of those that `find` returns, in the same order."""
    is_kind, remaining = lambda node: isinstance(node, kind), iter(nodes)
    return jax.tree.map(lambda x: next(remaining) if is_kind(x) else x, tree, is_leaf=is_kind)


def names(path: Path) -> tuple[str, ...]:
    """The keys of a path as strings, so that a dict can match a FrozenDict or a module."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def check_alike(
    call: str,
    roles: tuple[str, str],
    first: Tree,
    second: Tree,
    is_leaf: Callable[[Any], bool] | None = None,
) -> None:
    """Raise if the trees differ in structure or shapes. A wrong shape could broadcast silently."""
    (a, a_structure), (b, b_structure) = (
        jax.tree.flatten_with_path(tree, is_leaf) for tree in (first, second)
    )
    if a_structure != b_structure:
        for has, lacks, (name, other) in ((a, b, roles), (b, a, roles[::-1])):
            known = {path for path, _ in lacks}
            for path, _ in has:
                if path not in known:
                    raise ValueError(
                        f"{call}: {leaf_name(path)} is in the {name} but not in the {other}. "
                        "Both must be the same tree; check the order of the arguments too."
                    )
        raise ValueError(
            f"{call}: the {roles[0]} and the {roles[1]} must be the same tree, "
            f"got {a_structure} and {b_structure}."
        )
    for (path, x), (_, y) in zip(a, b, strict=True):
        if x is not None and y is not None and np.shape(x) != np.shape(y):
            raise ValueError(
                f"{call}: {leaf_name(path)} has shape {np.shape(x)} in the {roles[0]} but "
                f"{np.shape(y)} in the {roles[1]}. The shapes must be equal."
            )


def check_pairs(call: str, name: str, grads: Tree, params: Tree) -> None:
    """Refuse gradients or updates that do not fit `params`, leaf for leaf. None fits any leaf."""
    check_alike(call, (name, "parameters"), grads, params, is_none)
    leaves = jax.tree.leaves_with_path(grads, is_none)
    for (path, g), p in zip(leaves, jax.tree.leaves(params, is_none), strict=True):
        if g is None:
            continue
        if not is_trainable(p) and not is_float0(g):
            remedy = "Only floating parameters train: give it None or float0, or make it a float."
        elif is_trainable(p) and not is_trainable(g):
            remedy = "A floating parameter needs a floating value."
        elif jnp.iscomplexobj(g) and not jnp.iscomplexobj(p):
            remedy = "A real parameter needs a real value."
        else:
            continue
        raise ValueError(
            f"{call}: {leaf_name(path)} is {_kind(p)} in the parameters but {_kind(g)} in the "
            f"{name}. {remedy}"
        )


def refuse_complex(call: str, tree: Tree) -> None:
    for path, x in jax.tree.leaves_with_path(tree):
        if jnp.iscomplexobj(x):
            raise ValueError(
                f"{call}: {leaf_name(path)} is complex, for which this has no meaning. "
                "Send complex leaves to another group with partition."
            )


def _kind(x: Any) -> str:
    return "None" if x is None else str(getattr(x, "dtype", type(x).__name__))
