"""Find each optimizer's state in a tree, and the parameters that belong to it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import parameters_in
from optx._base.trees import Path, Tree, children, leaf_name, trainable
from optx._core.local_state import LocalState
from optx._core.record import GuardState
from optx._core.report import guard_state

Leaves = list[tuple[Path, Any]]
Index = tuple[int, ...]  # The position of one run in a batch of runs. It is () without a batch.


class Holder(NamedTuple):
    """One optimizer's state."""

    path: Path  # The shortest path that tells this state from the others in the tree.
    state: GuardState | LocalState
    guard: GuardState  # For `local_steps`, this is the workers' guard.
    leaves: Leaves | None  # The parameters that it trains. None if they could not be found.

    @property
    def batch(self) -> Index:
        """The shape of the axes that `vmap` or `pmap` has put in front of each array."""
        shape = np.shape(self.guard.record.steps)
        return shape[:-1] if isinstance(self.state, LocalState) else shape

    @property
    def names(self) -> list[str]:
        if self.leaves is None:
            return [f"leaf {i}" for i in range(_leaf_count(self.guard))]
        return [leaf_name(path) for path, _ in self.leaves]

    @property
    def dtypes(self) -> set[str]:
        return {jnp.result_type(x).name for _, x in self.leaves or ()}


def holders_in(state: Tree, params: Tree) -> list[Holder]:
    """The optimizers in `state`. If there are several, `params` should have the same keys."""
    is_holder = lambda node: isinstance(node, GuardState | LocalState)
    found = [pair for pair in jax.tree.leaves_with_path(state, is_holder) if is_holder(pair[1])]
    if not found:
        guard_state("explain", state)  # This raises the error that `report` gives.
    holders = []
    for path, node in found:
        guard = guard_state("explain", node.inner if isinstance(node, LocalState) else node)
        _check_batch(guard)
        shared = [_common_length(path, other) for other, _ in found if other != path]
        path = path[: 1 + max(shared, default=-1)]
        leaves = _fitting_leaves(guard, _subtree(params, path))
        if len(found) > 1:
            leaves = leaves or None
        elif leaves is None:
            raise ValueError(
                f"explain: params has {len(float_leaves(params))} floating leaves, but the state "
                f"was made for {_leaf_count(guard)}. Pass the tree that was given to init."
            )
        holders.append(Holder(path, node, guard, leaves))
    return holders


def float_leaves(tree: Tree) -> Leaves:
    return jax.tree.leaves_with_path(trainable(tree))


def run_name(index: Index) -> str:
    return str(index[0] if len(index) == 1 else index)


def _leaf_count(guard: GuardState) -> int:
    return np.shape(guard.record.leaf_faults)[-1]


def _check_batch(guard: GuardState) -> None:
    batch, shape = np.shape(guard.record.steps), np.shape(guard.record.leaf_faults)
    if shape[:-1] != batch:
        raise ValueError(
            f"explain: this is a batch of states, of shape {batch}, but not all its arrays start "
            "with those axes. Give vmap or pmap out_axes=0, or pick one state from the batch."
        )


def _common_length(first: Path, second: Path) -> int:
    return next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)


def _subtree(tree: Tree, path: Path) -> Tree | None:
    """The node of `tree` at `path`, or None. A dict's key matches an attribute of the same name."""
    spelled = lambda key: jax.tree_util.keystr((key,), simple=True)
    for key in path:
        tree = {spelled(k): child for k, child in (children(tree) or {}).items()}.get(spelled(key))
    return tree


def _fitting_leaves(guard: GuardState, params: Tree) -> Leaves | None:
    """The leaves of `params` that `guard` has a fault for. None if their number is another."""
    count, leaves = _leaf_count(guard), float_leaves(params)
    if len(leaves) != count:  # A whole model has other variables too, such as running statistics.
        leaves = float_leaves(parameters_in(params))
    if len(leaves) > count:
        # A whole Equinox model also has Python floats, such as dropout rates, which `init` lacked.
        leaves = [(path, x) for path, x in leaves if not isinstance(x, float)] or leaves
    # A record has one slot even if there are no parameters.
    return leaves if max(len(leaves), 1) == count else None
