"""Convert to or from the state of `local_steps`, one worker's inner state at a time."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optx._base.meshes import fetched, placed
from optx._base.trees import Tree
from optx._core.local_state import LocalState
from optx._storage.slots import slots


def carried_in_rounds(
    carried: Callable[[Any, Any], Any], old: Any, new: Any, params: Tree, lost: list[str]
) -> Any:
    """`carried(old, new)`, where either may belong to `local_steps`. Warnings go into `lost`.

    A new worker takes over one old worker's inner state whole, since a mean of states need not be a
    valid state. The state of a plain transform stands for one worker's.
    """
    was_local, is_local = isinstance(old, LocalState), isinstance(new, LocalState)
    if not (was_local or is_local):
        return carried(old, new)
    workers = len(new.missed) if is_local else 1
    order = _successors(old, workers) if was_local else [0] * workers
    rows = _rows(old.inner, order) if was_local else {0: old}
    if not is_local:
        if any(slot.param is not None for slot in slots(old.outer, params)):
            lost.append("the outer optimizer's momentum or residual has no place in the new state.")
        return carried(rows[order[0]], new)

    fresh = _rows(new.inner, [0])[0]
    done = {i: jax.device_get(carried(row, fresh)) for i, row in rows.items()}
    stacked = lambda like, *own: placed(np.stack(own), like)
    new = new._replace(inner=jax.tree.map(stacked, new.inner, *(done[i] for i in order)))
    if not was_local:
        return new
    return new._replace(
        outer=carried(old.outer, new.outer),
        took_part=placed(fetched(old.took_part)[order], new.took_part),
        missed=placed(fetched(old.missed)[order], new.missed),
    )


def _successors(old: LocalState, workers: int) -> list[int]:
    """The old worker that each new one goes on from. One that missed the last round is avoided."""
    took_part = fetched(old.took_part)
    if workers == len(took_part):
        return list(range(workers))
    healthy = np.flatnonzero(took_part) if took_part.any() else np.arange(len(took_part))
    return np.resize(healthy, workers).tolist()


def _rows(inner: Any, wanted: list[int]) -> dict[int, Any]:
    inner = jax.tree.map(fetched, inner)
    return {i: jax.tree.map(operator.itemgetter(i), inner) for i in wanted}
