"""The state of a run of local steps, in which each worker steps a separate optimizer."""

from typing import Any, NamedTuple

import jax

from optx._base.state_classes import state_class
from optx._base.trees import Tree, find
from optx._exchange.workers import PerWorkerState, per_worker, tree_of


@PerWorkerState.register
@state_class(inner=("inner", "outer"))
class LocalState(NamedTuple):
    """The state of `local_steps`. All but `outer` have a first axis for the workers."""

    inner: Any
    outer: Any
    took_part: jax.Array  # Whether the worker's steps went into the last round's mean.
    missed: jax.Array  # The number of rounds in which they did not.

    def per_worker_leaves(self) -> "LocalState":
        return tree_of(True, self)._replace(outer=per_worker(self.outer))


def local_state(state: Tree) -> LocalState | None:
    """The state of `local_steps` within `state`, or None unless there is exactly one."""
    found = find(state, LocalState)
    return found[0] if len(found) == 1 else None
