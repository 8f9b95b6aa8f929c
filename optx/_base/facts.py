"""Look up what the classes in a state have declared."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from optx._base.optax_states import optax_facts
from optx._base.state_classes import OURS, Facts
from optx._base.trees import Tree, is_record

_UNKNOWN = Facts()


def facts_of(node: Any) -> Facts:
    return _of_class(type(node))


@functools.lru_cache(maxsize=1024)
def _of_class(cls: type) -> Facts:
    return OURS.get(cls) or optax_facts(cls) or _UNKNOWN


def having(tree: Tree, fact: str) -> list[Any]:
    """The outermost nodes of `tree` whose class declares `fact`."""
    declares = lambda node: bool(getattr(facts_of(node), fact))
    return list(filter(declares, jax.tree.leaves(tree, declares)))


def all_having(tree: Tree, fact: str) -> Iterator[Any]:
    """As `having`, with the nodes that lie within those."""
    for node in having(tree, "kind"):
        if getattr(facts_of(node), fact):
            yield node
        yield from all_having(tuple(node), fact)


def map_having(fn: Callable[..., Any], fact: str, tree: Tree, *rest: Tree) -> Tree:
    """`tree`, with each node of `having` replaced by `fn` of it and of its peers in `rest`."""
    declares = lambda node: bool(getattr(facts_of(node), fact))
    each = lambda node, *peers: fn(node, *peers) if declares(node) else node
    return jax.tree.map(each, tree, *rest, is_leaf=declares)


def update_counts(tree: Tree) -> list[Any]:
    return [getattr(node, str(facts_of(node).count)) for node in all_having(tree, "count")]


def is_open(node: Any) -> bool:
    """Whether micro-batches wait in a state whose class declares a `window`."""
    return any(np.any(x) for x in jax.tree.leaves(getattr(node, str(facts_of(node).window))))


def is_stateless(group: Tree) -> bool:
    """Whether the state of a group is that of one stage which keeps nothing, as `freeze` does."""
    nodes = jax.tree.leaves(group, lambda node: is_record(node) and not node)
    return len(nodes) == 1 and bool(facts_of(nodes[0]).kind)


def holds_ours(tree: Tree) -> bool:
    return any(type(node) in OURS for node in all_having(tree, "kind"))
