"""Match labels and masks to the leaves of the parameters."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from optx._base.boxes import without_nnx_boxes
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
    """Each leaf's entry in `spec`: a tree like `params`, a prefix of it, or a function of it."""
    tree = spec
    if is_function(spec):
        remedy = " For a function f(path, leaf), pass functools.partial(jax.tree.map_with_path, f)."
        tree = Check(call).function(name, spec, "params", remedy=remedy)(without_nnx_boxes(params))
    entries = {names(path): (path, entry) for path, entry in jax.tree.leaves_with_path(tree)}
    found = {}
    for path in paths(params):
        owner = next((prefix for prefix in _prefixes(path) if prefix in entries), None)
        if owner is None:
            raise ValueError(
                f"{call}: {name} has no entry for {leaf_name(path)}. Give a tree like the "
                "parameters, a prefix of one, or a function from the parameters to either."
            )
        found[path] = entries[owner][1]

    # Refuse entries that match no parameter. Entries under a None are allowed, because `partition`
    # puts None in place of the subtrees that belong to other groups.
    nodes = jax.tree.leaves_with_path(params, is_none)
    known = {prefix for path, _ in nodes for prefix in _prefixes(path)}
    holes = {names(path) for path, node in nodes if node is None}
    for key, (path, _) in entries.items():
        if nodes and key not in known and holes.isdisjoint(_prefixes(path)):
            raise ValueError(
                f"{call}: {name} has an entry for {leaf_name(path)}, but the parameters have no "
                "such leaf. Remove it, or check its spelling."
            )
    return found


def masked_out(call: str, mask: Any, params: Tree, name: str = "mask") -> set[Path]:
    """The leaves for which `mask` is false."""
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

    The first is `path` plus "value". A spec built from NNX's boxed parameters has that extra key,
    while the parameters that reach `update` do not.
    """
    full = (*names(path), "value")
    return [full[:length] for length in range(len(full), -1, -1)]
