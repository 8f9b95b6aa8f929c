"""Convert to or from the state of `local_steps`, which holds an inner state for each worker."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.fields import is_open, windows_in
from optx._base.meshes import fetched, placed
from optx._base.numerics import as_numbers, is_key
from optx._base.trees import Tree, find, names, replace
from optx._core.built_step import built_step_of
from optx._core.local_state import LocalState
from optx._storage.masters import MasterState
from optx._storage.slots import Slot, slots


class Target(NamedTuple):
    """The fresh state that a conversion fills.

    Attributes:
        state: The state, as `init` returned it.
        tx: The transform, or the `init` of a built step, that made it. None if that is not known.
    """

    state: Any
    tx: Any = None

    def part(self, name: str, state: Any) -> "Target":
        """The target for one transform of `local_steps`: "tx" for the inner one, or "outer"."""
        return Target(state, getattr(built_step_of(self.tx), name, None))


# A function that fills a target from an old state, where neither belongs to `local_steps`.
Convert = Callable[[Any, Target], Any]


def convert_with_workers(
    convert: Convert, old: Any, new: Target, params: Tree, faults: list[str]
) -> Any:
    """Like `convert(old, new)`, but either state may belong to `local_steps`.

    Each new worker takes over the whole inner state of one old worker, because a mean of states
    need not be a valid state. The state of a plain transform is treated as that of a single worker.
    A message about anything that would be lost is appended to `faults`.
    """
    result = new.state
    was_local, is_local = isinstance(old, LocalState), isinstance(result, LocalState)
    if not (was_local or is_local):
        return convert(old, new)
    workers = len(result.missed) if is_local else 1
    inner = jax.tree.map(_fetched, old.inner) if was_local else None
    took_part = fetched(old.took_part) if was_local else np.zeros(0, bool)
    order = _source_workers(inner, took_part, workers, params) if was_local else [0]
    rows = {i: _of_worker(inner, i) for i in order} if was_local else {0: old}
    for i in np.flatnonzero(took_part).tolist():
        if i not in order and any(map(is_open, windows_in(_of_worker(inner, i)))):
            faults.append(
                f"worker {i} has no successor, so its micro-batches are lost. Convert after a "
                "round that ends with an update instead."
            )
    if not is_local:
        if any(names(slot.fields)[-1:] != ("master",) for slot in _per_param(old.outer, params)):
            faults.append(
                "the outer optimizer's momentum or residual has no place in the new state."
            )
        return _with_masters(convert, old.outer, convert(rows[order[0]], new))

    fresh = new.part("tx", _of_worker(jax.tree.map(_fetched, result.inner), 0))
    done = {i: jax.device_get(convert(row, fresh)) for i, row in rows.items()}
    stacked = lambda like, *rows: placed((jnp if is_key(like) else np).stack(rows), like)
    each = (done[i] for i in np.resize(order, workers))
    result = result._replace(inner=jax.tree.map(stacked, result.inner, *each))
    if not was_local:
        return result._replace(outer=_with_masters(convert, old, result.outer))
    return result._replace(
        outer=convert(old.outer, new.part("outer", result.outer)),
        took_part=placed(took_part[order], result.took_part),
        missed=placed(fetched(old.missed)[order], result.missed),
    )


def _source_workers(inner: Any, took_part: np.ndarray, workers: int, params: Tree) -> list[int]:
    """For each new worker, the index of the old worker whose state it takes over.

    If the number of workers is unchanged, each keeps its state. The exception is a worker that
    missed the last round and whose state is not finite, which gets the state of the first worker
    that took part. If the number changes, the workers that took part are assigned in turn.
    """
    good = np.flatnonzero(took_part) if took_part.any() else np.arange(len(took_part))
    if workers != len(took_part):
        return np.resize(good, workers).tolist()

    def is_usable(i: int) -> bool:
        nodes = [slot.node for slot in _per_param(_of_worker(inner, i), params)]
        return took_part[i] or all(np.isfinite(x).all() for x in jax.tree.leaves(nodes))

    return [i if is_usable(i) else int(good[0]) for i in range(workers)]


def _with_masters(convert: Convert, old: Any, new: Any) -> Any:
    """`new` with the master weights of `old`.

    Under `local_steps`, the masters of the shared parameters are in the state of `outer`.
    """
    olds, news = ([node._replace(inner=None) for node in find(s, MasterState)] for s in (old, new))
    if not (olds and news):
        return new
    pairs = zip(find(new, MasterState), convert(olds, Target(news)), strict=True)
    return replace(new, MasterState, [node._replace(master=done.master) for node, done in pairs])


def _fetched(x: Any) -> Any:
    """`fetched`, extended to typed random keys."""
    if is_key(x):  # NumPy cannot hold a key.
        data = jnp.asarray(fetched(as_numbers(x)))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return fetched(x)


def _per_param(state: Any, params: Tree) -> list[Slot]:
    return [slot for slot in slots(state, params) if slot.param is not None]


def _of_worker(inner: Any, worker: int) -> Any:
    """One worker's state, out of the stacked states of all workers."""
    return jax.tree.map(operator.itemgetter(worker), inner)
