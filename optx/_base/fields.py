"""Look up what the fields in a state hold, whether its classes are ours or optax's."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optx._base.optax_states import OPTAX_FIELDS
from optx._base.state_classes import OURS, Fields
from optx._base.trees import Tree, is_record, optax_class_name

_UNKNOWN = Fields()


def fields_of(node: Any) -> Fields:
    """What the class of `node` has declared. An unknown class has declared nothing."""
    return OURS.get(type(node)) or OPTAX_FIELDS.get(optax_class_name(node), _UNKNOWN)


def is_known(node: Any) -> bool:
    """Whether `node` is a state of one of our classes or one of optax's."""
    return fields_of(node) is not _UNKNOWN


def outer_states(tree: Tree) -> list[Any]:
    """The nodes of `tree` whose class is known, without those that lie inside another."""
    return list(filter(is_known, jax.tree.leaves(tree, is_known)))


def all_states(tree: Tree) -> Iterator[Any]:
    """Every node of `tree` whose class is known. A wrapper's state comes before those it holds."""
    for node in outer_states(tree):
        yield node
        yield from all_states(tuple(node))


def update_counts(tree: Tree) -> list[Any]:
    """The count of updates of each stage that keeps one."""
    return [getattr(node, name) for node in all_states(tree) if (name := fields_of(node).count)]


def windows_in(tree: Tree) -> list[Any]:
    """The states in `tree` that collect micro-batches, such as that of `optax.MultiSteps`."""
    return [node for node in all_states(tree) if fields_of(node).window]


def is_open(window: Any) -> bool:
    """Whether micro-batches are waiting in a state that collects them."""
    waiting = getattr(window, str(fields_of(window).window))
    return any(np.any(x) for x in jax.tree.leaves(waiting))


def is_stateless(group: Tree) -> bool:
    """Whether the state of a group is that of one stage which keeps nothing, as `freeze` does."""
    nodes = jax.tree.leaves(group, lambda node: is_record(node) and not node)
    return len(nodes) == 1 and is_known(nodes[0])


def holds_ours(tree: Tree) -> bool:
    """Whether `tree` holds the state of any of our stages."""
    return any(type(node) in OURS for node in all_states(tree))
