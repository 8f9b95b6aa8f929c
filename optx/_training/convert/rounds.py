"""Convert to or from the state of `local_steps`, one worker's inner state at a time."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.facts import all_having, is_open
from optx._base.meshes import fetched, placed
from optx._base.numerics import as_numbers, is_key
from optx._base.trees import Tree, find, names, replace
from optx._core.built_step import built_step_of
from optx._core.local_state import LocalState
from optx._storage.masters import MasterState
from optx._storage.slots import Slot, slots


class Target(NamedTuple):
    """The fresh state that is to be filled."""

    state: Any
    tx: Any = None  # The transform or the trainer's `init` that it belongs to, if that is known.

    def part(self, name: str, state: Any) -> "Target":
        """A state of the transform that `local_steps` holds under this name."""
        return Target(state, getattr(built_step_of(self.tx), name, None))


Carry = Callable[[Any, Target], Any]


def carried_in_rounds(carried: Carry, was: Any, new: Target, params: Tree, lost: list[str]) -> Any:
    """`carried(was, new)`, where either may belong to `local_steps`. Losses go into `lost`.

    A new worker takes over one old worker's inner state whole, since a mean of states need not be a
    valid state. The state of a plain transform stands for one worker's.
    """
    now = new.state
    was_local, is_local = isinstance(was, LocalState), isinstance(now, LocalState)
    if not (was_local or is_local):
        return carried(was, new)
    workers = len(now.missed) if is_local else 1
    inner = jax.tree.map(_fetched, was.inner) if was_local else None
    took_part = fetched(was.took_part) if was_local else np.zeros(0, bool)
    order = _successors(inner, took_part, workers, params) if was_local else [0]
    rows = {i: _row(inner, i) for i in order} if was_local else {0: was}
    for i in np.flatnonzero(took_part).tolist():
        if i not in order and any(map(is_open, all_having(_row(inner, i), "window"))):
            lost.append(
                f"worker {i} has no successor, so its micro-batches are lost. Convert after a "
                "round that ends with an update instead."
            )
    if not is_local:
        if any(names(slot.fields)[-1:] != ("master",) for slot in _per_param(was.outer, params)):
            lost.append("the outer optimizer's momentum or residual has no place in the new state.")
        return _with_masters(carried, was.outer, carried(rows[order[0]], new))

    fresh = new.part("tx", _row(jax.tree.map(_fetched, now.inner), 0))
    done = {i: jax.device_get(carried(row, fresh)) for i, row in rows.items()}
    stacked = lambda like, *own: placed((jnp if is_key(like) else np).stack(own), like)
    each = (done[i] for i in np.resize(order, workers))
    now = now._replace(inner=jax.tree.map(stacked, now.inner, *each))
    if not was_local:
        return now._replace(outer=_with_masters(carried, was, now.outer))
    return now._replace(
        outer=carried(was.outer, new.part("outer", now.outer)),
        took_part=placed(took_part[order], now.took_part),
        missed=placed(fetched(was.missed)[order], now.missed),
    )


def _successors(inner: Any, took_part: np.ndarray, workers: int, params: Tree) -> list[int]:
    """The old worker that each new one goes on from.

    If their number stays, each goes on from itself, unless its state is what made it miss the last
    round. Otherwise they share out those that took part.
    """
    good = np.flatnonzero(took_part) if took_part.any() else np.arange(len(took_part))
    if workers != len(took_part):
        return np.resize(good, workers).tolist()
    arrays = lambda i: jax.tree.leaves([slot.node for slot in _per_param(_row(inner, i), params)])
    is_sound = lambda i: took_part[i] or all(np.isfinite(x).all() for x in arrays(i))
    return [i if is_sound(i) else int(good[0]) for i in range(workers)]


def _with_masters(carried: Carry, old: Any, new: Any) -> Any:
    """`new` with the master weights of `old`. In rounds, the shared ones are those of `outer`."""
    olds, news = ([own._replace(inner=None) for own in find(s, MasterState)] for s in (old, new))
    if not (olds and news):
        return new
    pairs = zip(find(new, MasterState), carried(olds, Target(news)), strict=True)
    return replace(new, MasterState, [own._replace(master=done.master) for own, done in pairs])


def _fetched(x: Any) -> Any:
    if is_key(x):  # NumPy cannot hold a key.
        data = jnp.asarray(fetched(as_numbers(x)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return fetched(x)


def _per_param(state: Any, params: Tree) -> list[Slot]:
    return [slot for slot in slots(state, params) if slot.param is not None]


def _row(inner: Any, worker: int) -> Any:
    return jax.tree.map(operator.itemgetter(worker), inner)
