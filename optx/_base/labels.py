"""Match labels and masks to the leaves of the parameters.

The user gives such a choice for each leaf as a "spec": a tree like the parameters, a prefix of that
tree, or a function from the parameters to either.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from optx._base.boxes import without_nnx_boxes
from optx._base.by_path import ByPath
from optx._base.checks import Check
from optx._base.trees import Path, Tree, is_none, leaf_name, names, paths


def is_function(spec: Any) -> bool:
    """Whether `spec` is a function to call on the parameters, rather than a tree of entries.

    `callable` is not enough, because an Equinox module of labels is a tree and is callable too.
    """
    if isinstance(spec, jax.tree_util.Partial):
        return True
    return callable(spec) and jax.tree_util.all_leaves([spec])


def resolve(call: str, name: str, spec: Any, params: Tree) -> dict[Path, Any]:
    """The entry of `spec` that applies to each leaf of `params`, by the path of the leaf.

    It raises if a leaf has no entry, or if an entry matches no leaf. The error names `spec` as the
    argument `name` of the public function `call`.
    """
    if isinstance(spec, ByPath):
        return spec.values(call, name, params)
    tree = spec
    if is_function(spec):
        remedy = " For a function f(path, leaf), pass functools.partial(jax.tree.map_with_path, f)."
        tree = Check(call).function(name, spec, "params", remedy=remedy)(without_nnx_boxes(params))
    entries = {names(path): (path, entry) for path, entry in jax.tree.leaves_with_path(tree)}
    found = {}
    for path in paths(params):
        nearest = next((prefix for prefix in _prefixes(path) if prefix in entries), None)
        if nearest is None:
            raise ValueError(
                f"{call}: {name} has no entry for {leaf_name(path)}. Give a tree like the "
                "parameters, a prefix of one, or a function from the parameters to either."
            )
        found[path] = entries[nearest][1]

    # Refuse entries that match no parameter. Entries under a None are allowed, because `partition`
    # puts None in place of the subtrees that belong to other groups.
    nodes = jax.tree.leaves_with_path(params, is_none)
    known = {prefix for path, _ in nodes for prefix in _prefixes(path)}
    none_paths = {names(path) for path, node in nodes if node is None}
    for key, (path, _) in entries.items():
        if nodes and key not in known and none_paths.isdisjoint(_prefixes(path)):
            raise ValueError(
                f"{call}: {name} has an entry for {leaf_name(path)}, but the parameters have no "
                "such leaf. Remove it, or check its spelling."
            )
    return found


def chosen_for_each_leaf(
    call: str, name: str, spec: Any, params: Tree, is_wanted: Callable[[Path, Any], bool]
) -> dict[Path, Any]:
    """The entry of each wanted leaf, for an argument whose entries may be tuples.

    `spec` is one entry for all leaves, a `by_path`, or a function of a leaf's path and the leaf.
    """
    bare = zip(paths(params), jax.tree.leaves_with_path(without_nnx_boxes(params)), strict=True)
    wanted = {path: arguments for path, arguments in bare if is_wanted(path, arguments[1])}
    if isinstance(spec, ByPath):
        return {path: x for path, x in spec.values(call, name, params).items() if path in wanted}
    return {path: spec(*x) if callable(spec) else spec for path, x in wanted.items()}


def masked_out(call: str, mask: Any, params: Tree, name: str = "mask") -> set[Path]:
    """The paths of the leaves for which `mask` is false. A mask of None excludes no leaf."""
    if mask is None:
        return set()
    entries = resolve(call, name, mask, params)
    for path, entry in entries.items():
        if isinstance(entry, Tracer) or np.ndim(entry) or np.asarray(entry).dtype != bool:
            raise TypeError(
                f"{call}: {name} must hold one plain bool for each leaf, but has {entry!r} for "
                f"{leaf_name(path)}. Try jax.tree.map(lambda x: x.ndim > 1, params)."
            )
    return {path for path, entry in entries.items() if not entry}


def _prefixes(path: Path) -> list[tuple[str, ...]]:
    """The paths in a spec whose entry would apply to the leaf at `path`, longest first.

    The longest is `path` followed by "value". A spec that was built from NNX's boxed parameters has
    that extra key, while the parameters that reach `update` do not.
    """
    full = (*names(path), "value")
    return [full[:length] for length in range(len(full), -1, -1)]
