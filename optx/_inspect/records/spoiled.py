"""Find the arrays that hold an inf or a NaN, which no skip can repair."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.fields import fields_of, is_known
from optx._base.meshes import fetched
from optx._base.trees import Path, Tree, children, is_trainable, leaf_name, trainable
from optx._core.local_state import LocalState
from optx._core.record import GuardState
from optx._inspect.records.holders import Holder, Index, Leaves, float_leaves, run_name
from optx._inspect.records.one_run import MOST_LISTED, listed

_PARAMETERS = "These parameters are not finite. Restore a checkpoint:"
_MODEL_STATE = (
    "The model's state is not finite, and no skip protects that. Restore a checkpoint, and from "
    "then on pass the model's state through optx.rollback in each step:"
)
_OUTSIDE = (
    "The state of a stage outside the chain is not finite, and no skip protects that. One bad "
    "micro-batch does this to the sum in optax.MultiSteps, for good. Restore a checkpoint, and "
    "make optx.chain the outermost transform, with optx.accumulate in it:"
)


class Spoiled:
    """The arrays of `params`, and those beside the optimizers in `state`, that are not finite.

    Attributes:
        lines: What `explain` says of them. It is empty if all arrays are finite.
    """

    def __init__(self, state: Tree, params: Tree, holders: list[Holder]) -> None:
        given = float_leaves(params)
        trained = {id(x) for holder in holders for _, x in holder.leaves or ()}
        if any(holder.leaves is None for holder in holders):
            trained = {id(x) for _, x in given}
        beside = [
            pair for pair in jax.tree.leaves_with_path(state, is_known) if is_trainable(pair[1])
        ]
        groups = {
            _PARAMETERS: [(path, x) for path, x in given if id(x) in trained],
            _MODEL_STATE: [(path, x) for path, x in given + beside if id(x) not in trained],
            _OUTSIDE: list(_averages_outside(state)),
        }
        batch, *other_batches = {holder.batch for holder in holders}
        self._runs = np.zeros(() if other_batches else batch, bool)
        self.lines: list[str] = []
        for heading, leaves in groups.items():
            if names := list(self._find(leaves)):
                self.lines += [heading, *listed(names)]

    def affects(self, run: Index) -> bool:
        """Whether any array of this run is not finite."""
        return bool(self._runs[run] if self._runs.ndim else self._runs)

    def _find(self, leaves: Leaves) -> Iterator[str]:
        """Name each of `leaves` that is not finite, and note the runs that it affects."""
        batch = self._runs.shape
        # All runs may share one set of parameters, which then lacks the axes of the batch.
        is_batched = batch and all(np.shape(x)[: len(batch)] == batch for _, x in leaves)
        for path, x in leaves:
            if jnp.isfinite(x).all():
                continue
            if not is_batched:
                self._runs |= True
                yield leaf_name(path)
                continue
            is_bad = ~fetched(jnp.isfinite(x).all(tuple(range(len(batch), np.ndim(x)))))
            self._runs |= is_bad
            runs = [run_name(tuple(index)) for index in np.argwhere(is_bad).tolist()]
            shown = ", ".join(runs[:MOST_LISTED]) + ", ..." * (len(runs) > MOST_LISTED)
            yield f"{leaf_name(path)}, in run{'s' * (len(runs) > 1)} {shown}"


def _averages_outside(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The running sums and moments of the stages that lie around the chain, or beside it."""
    if isinstance(node, GuardState | LocalState):
        return
    for key, child in (children(node) or {}).items():
        if getattr(key, "name", None) in fields_of(node).averages:
            leaves = jax.tree.leaves_with_path(trainable(child))
            yield from (((*path, key, *rest), x) for rest, x in leaves)
        else:
            yield from _averages_outside(child, (*path, key))
