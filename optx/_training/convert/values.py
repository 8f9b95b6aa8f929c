"""Compute the arrays of a converted state: in its format, for its workers, and at its size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import boxed_like
from optx._base.meshes import fitted, on_device, on_host, placed
from optx._base.numerics import widen
from optx._base.trees import Tree, leaf_name
from optx._exchange.workers import per_worker
from optx._storage import masters
from optx._storage.moments import Stored, load, nearest
from optx._storage.slots import Key, Slot, by_key, slots
from optx._training.convert.matching import Matching
from optx._training.convert.parts import COUNT, Part, Place


class Values:
    """Computes each slot of the new state, once it is known where it comes from."""

    def __init__(
        self, matching: Matching, old: Any, new: Any, grown: set[Key], keeps_workers: bool
    ) -> None:
        self.grown = grown
        self.matching, self.params = matching, by_key(params := matching.params)
        self.homes = {_devices(x) for x in self.params.values() if isinstance(x, jax.Array)}
        self.per_worker_in_old, self.per_worker_in_new = (
            _per_worker_paths(old, params),
            _per_worker_paths(new, params),
        )
        old_slots = (slot for part in matching.old for slot in part.slots.values())
        sizes = {self._workers(slot) for slot in old_slots if slot.path in self.per_worker_in_old}
        # `tx.init` gives one worker's state, so the old number of workers is kept for it.
        self.added_axis = max(sizes, default=()) if keeps_workers else ()

    def _workers(self, slot: Slot) -> tuple[int, ...]:
        """The shape of the worker axis that a worker's own slot has: (n,) or ()."""
        shape = np.shape(slot.array)
        rank = np.ndim(self.params[slot.param]) if slot.param in self.params else 0
        return shape[:1] if len(shape) == rank + 1 else ()

    def node(self, part: Part, place: Place) -> Any:
        slot = part.slots[place]
        added = self.added_axis if slot.path in self.per_worker_in_new else ()
        value = self._value(part, place, added)
        if value is None and not added:
            return slot.node
        if value is None:
            value = _repeated(slot.stored, added)
        old = self.matching.sources.get((part, place))
        home = old and np.ndim(old.array) == np.ndim(jax.tree.leaves(value)[0]) and self._home(old)
        at_home = lambda x, like: jax.device_put(
            jnp.array(on_device(x), _dtype(like)), fitted(home, np.shape(x))
        )
        return boxed_like(slot.node, jax.tree.map(at_home if home else placed, value, slot.stored))

    def _home(self, old: Slot) -> Any:
        """The sharding of an old array, if it was placed on the devices of the parameters."""
        if not getattr(old.array, "committed", False):
            return None
        return old.array.sharding if _devices(old.array) in self.homes else None

    def _value(self, part: Part, place: Place, added: tuple[int, ...]) -> Stored | None:
        """The new value of a slot, or None if it starts fresh."""
        slot, old = part.slots[place], self.matching.sources.get((part, place))
        if old is None:
            return self.matching.counts.get(part) if place == COUNT else None
        stored = jax.tree.map(on_host, old.stored)
        before = self._workers(old) if old.path in self.per_worker_in_old else ()
        after = added or (self._workers(slot) if slot.path in self.per_worker_in_new else ())
        shape = np.shape(slot.array)[0 if added else len(after) :]
        had = np.shape(old.array)[len(before) :]
        is_longer = len(had) == len(shape) and bool(np.less_equal(had, shape).all())
        key = place[1]  # One leaf may have several arrays, as in SM3.
        may_grow = key is not None and any(key[:n] in self.grown for n in range(len(key) + 1))
        if had != shape and not (is_longer and may_grow):
            remedy = "If it has gained entries at the end of an axis, name it in grow. " * is_longer
            raise ValueError(
                f"convert_state: state{leaf_name(old.path)} has shape {np.shape(old.array)}, but "
                f"the new state needs {shape} there. {remedy}If a parameter has changed its shape "
                "in any other way, give it another name and its own group of a partition, and it "
                "starts fresh."
            )
        is_setting = not shape and place[1] is None  # A user may have set it to any kind of number.
        if (before, had) == (after, shape) and (
            _dtype(stored) == _dtype(slot.stored) or is_setting
        ):
            return stored
        old_entries = tuple(map(slice, had))
        if type(part.node) is masters.MasterState and place[1] is not None:
            param = on_host(self.params[place[1]])
            value = widen(param).at[old_entries].set(masters.current(param[old_entries], stored))
            return masters.stored_for(param, value, _dtype(slot.stored))
        encode = lambda value: nearest(value, jax.tree.map(_like, slot.stored))
        value = jax.vmap(load)(stored) if before else load(stored)
        if had != shape:
            start = self._new_entries(part, place, value, shape)
            value = jnp.broadcast_to(start, before + shape).at[..., *old_entries].set(value)
        if before == after:
            return jax.vmap(encode)(value) if after else encode(value)
        # The update is the workers' mean, so what they still owe it together stays the same.
        return _repeated(encode(value.mean(0) if before else value), after)

    def _new_entries(self, part: Part, place: Place, old: jax.Array, shape: Any) -> jax.Array:
        """What the entries that a leaf has gained start from, which as a rule is what `init` says.

        The bias correction of a running Adam is over, so from zero their steps would be several
        times too long. A second moment therefore starts from the largest old entry along the axis
        that grew. On the same gradients, a new row then divides by no less than any old row.
        A step size, as in rprop, starts from the smallest for the same reason.
        """
        is_step_size = place[0][:1] == (part.facts.step_sizes,)
        if (part.is_square(place) or is_step_size) and old.size:
            gained = np.subtract(shape, old.shape[-len(shape) :])
            widths = [(0, 0)] * (old.ndim - len(shape)) + [(0, int(n)) for n in gained]
            return jnp.pad(old, widths, "minimum" if is_step_size else "maximum")
        fresh = jax.tree.map(on_host, part.slots[place].stored)
        has_workers = np.ndim(part.slots[place].array) > len(shape)
        fresh = jax.tree.map(lambda x: x[0], fresh) if has_workers else fresh
        return load(fresh).astype(old.dtype)


def _devices(x: jax.Array) -> Any:
    return getattr(x.sharding, "mesh", None) or frozenset(x.sharding.device_set)


def _per_worker_paths(state: Any, params: Tree) -> set[Any]:
    """The paths of the slots that each worker has its own value of."""
    marks = iter(jax.tree.leaves(per_worker(state)))
    found = slots(state, params)
    return {s.path for s in found if any([next(marks) for _ in jax.tree.leaves(s.node)])}


def _like(x: Any) -> np.ndarray:
    return np.zeros((), jax.dtypes.result_type(x))


def _dtype(stored: Stored) -> Any:
    return jax.dtypes.result_type(jax.tree.leaves(stored)[0])


def _repeated(stored: Stored, axis: tuple[int, ...]) -> Stored:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*axis, *x.shape)), stored)
