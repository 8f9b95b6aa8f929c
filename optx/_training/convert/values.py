"""Compute the arrays of a converted state, adapting their format, worker axis and size."""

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
    """Computes each slot of the new state from the old slot that `Matching` has found for it.

    Attributes:
        grown: The parameters that may have gained entries.
        param_devices: The meshes or sets of devices that hold the parameters.
        added_axis: The shape of the worker axis to add to the new slots that differ by worker, or
            `()` to add none.
    """

    def __init__(
        self, matching: Matching, old: Any, new: Any, grown: set[Key], keeps_workers: bool
    ) -> None:
        self.grown = grown
        params = matching.params
        self.matching, self.params = matching, by_key(params)
        self.param_devices = {_devices(x) for x in self.params.values() if isinstance(x, jax.Array)}
        self.per_worker_in_old = _per_worker_paths(old, params)
        self.per_worker_in_new = _per_worker_paths(new, params)
        old_slots = (slot for part in matching.old for slot in part.slots.values())
        sizes = {
            self._worker_axis(slot) for slot in old_slots if slot.path in self.per_worker_in_old
        }
        # A plain `tx.init` makes the state of one worker, without a worker axis. In that case the
        # result keeps the old number of workers.
        self.added_axis = max(sizes, default=()) if keeps_workers else ()

    def _worker_axis(self, slot: Slot) -> tuple[int, ...]:
        """The shape of a slot's leading worker axis: `(n,)`, or `()` if it has none."""
        shape = np.shape(slot.array)
        rank = np.ndim(self.params[slot.param]) if slot.param in self.params else 0
        return shape[:1] if len(shape) == rank + 1 else ()

    def node(self, part: Part, place: Place) -> Any:
        """The new contents of a slot, on the right devices and in the slot's Flax boxes."""
        slot = part.slots[place]
        added = self.added_axis if slot.path in self.per_worker_in_new else ()
        value = self._value(part, place, added)
        if value is None and not added:
            return slot.node
        if value is None:
            value = _repeated(slot.stored, added)
        old = self.matching.sources.get((part, place))
        same_rank = old and np.ndim(old.array) == np.ndim(jax.tree.leaves(value)[0])
        sharding = self._kept_sharding(old) if old and same_rank else None

        def put(x: Any, like: Any) -> jax.Array:
            if not sharding:
                return placed(x, like)
            x = jnp.array(on_device(x), _dtype(like))
            return jax.device_put(x, fitted(sharding, np.shape(x)))

        return boxed_like(slot.node, jax.tree.map(put, value, slot.stored))

    def _kept_sharding(self, old: Slot) -> Any:
        """The sharding of an old array if it is on the parameters' devices, and otherwise None."""
        if not getattr(old.array, "committed", False):
            return None
        return old.array.sharding if _devices(old.array) in self.param_devices else None

    def _value(self, part: Part, place: Place, added: tuple[int, ...]) -> Stored | None:
        """The new value of a slot, or None if it keeps the value that `init` gave it."""
        slot, old = part.slots[place], self.matching.sources.get((part, place))
        if old is None:
            return self.matching.counts.get(part) if place == COUNT else None
        stored = jax.tree.map(on_host, old.stored)
        old_workers = self._worker_axis(old) if old.path in self.per_worker_in_old else ()
        new_workers = added
        if not added and slot.path in self.per_worker_in_new:
            new_workers = self._worker_axis(slot)
        shape = np.shape(slot.array)[0 if added else len(new_workers) :]
        old_shape = np.shape(old.array)[len(old_workers) :]
        is_longer = len(old_shape) == len(shape) and bool(np.less_equal(old_shape, shape).all())
        key = place[1]  # One leaf may have several arrays, as in SM3.
        may_grow = key is not None and any(key[:n] in self.grown for n in range(len(key) + 1))
        if old_shape != shape and not (is_longer and may_grow):
            remedy = "If it has gained entries at the end of an axis, name it in grow. " * is_longer
            raise ValueError(
                f"convert_state: state{leaf_name(old.path)} has shape {np.shape(old.array)}, but "
                f"the new state needs {shape} there. {remedy}If a parameter has changed its shape "
                "in any other way, give it another name and its own group of a partition, and it "
                "starts fresh."
            )
        # A scalar such as a hyperparameter is copied whatever its dtype, since the user may have
        # set it to any kind of number.
        is_setting = not shape and place[1] is None
        is_same_format = _dtype(stored) == _dtype(slot.stored) or is_setting
        if (old_workers, old_shape) == (new_workers, shape) and is_same_format:
            return stored
        old_entries = tuple(map(slice, old_shape))
        if type(part.node) is masters.MasterState and place[1] is not None:
            param = on_host(self.params[place[1]])
            value = widen(param).at[old_entries].set(masters.current(param[old_entries], stored))
            return masters.stored_for(param, value, _dtype(slot.stored))
        encode = lambda value: nearest(value, jax.tree.map(_scalar_like, slot.stored))
        value = jax.vmap(load)(stored) if old_workers else load(stored)
        if old_shape != shape:
            start = self._new_entries(part, place, value, shape)
            value = jnp.broadcast_to(start, old_workers + shape).at[..., *old_entries].set(value)
        if old_workers == new_workers:
            return jax.vmap(encode)(value) if new_workers else encode(value)
        # Every new worker gets the mean of the old residuals. The update is a mean over the
        # workers, so the total that has yet to be applied stays the same.
        return _repeated(encode(value.mean(0) if old_workers else value), new_workers)

    def _new_entries(self, part: Part, place: Place, old: jax.Array, shape: Any) -> jax.Array:
        """The starting values for the entries that a parameter has gained.

        Usually these are the values from `init`. But a running Adam has little bias correction
        left, so with a second moment of zero, the first steps of the new entries would be several
        times too long. A second moment therefore starts from the largest old entry along the axis
        that grew. On the same gradients, a new row is then divided by at least as much as any old
        row. For the same reason, a stored step size, as in Rprop, starts from the smallest old
        entry.
        """
        is_step_size = place[0][:1] == (part.conversion.step_sizes,)
        if (part.is_square(place) or is_step_size) and old.size:
            gained = np.subtract(shape, old.shape[-len(shape) :])
            widths = [(0, 0)] * (old.ndim - len(shape)) + [(0, int(n)) for n in gained]
            return jnp.pad(old, widths, "minimum" if is_step_size else "maximum")
        fresh = jax.tree.map(on_host, part.slots[place].stored)
        has_workers = np.ndim(part.slots[place].array) > len(shape)
        fresh = jax.tree.map(lambda x: x[0], fresh) if has_workers else fresh
        return load(fresh).astype(old.dtype)


def _devices(x: jax.Array) -> Any:
    """The mesh of `x`, or the set of its devices if it is on no mesh."""
    return getattr(x.sharding, "mesh", None) or frozenset(x.sharding.device_set)


def _per_worker_paths(state: Any, params: Tree) -> set[Any]:
    """The paths of the slots whose value differs between the workers."""
    marks = iter(jax.tree.leaves(per_worker(state)))
    found = slots(state, params)
    # The list makes `any` consume one mark for every leaf of the slot, even after a true one.
    return {s.path for s in found if any([next(marks) for _ in jax.tree.leaves(s.node)])}


def _scalar_like(x: Any) -> np.ndarray:
    """A scalar with the dtype of `x`. It tells `nearest` the format, without a large array."""
    return np.zeros((), jax.dtypes.result_type(x))


def _dtype(stored: Stored) -> Any:
    return jax.dtypes.result_type(jax.tree.leaves(stored)[0])


def _repeated(stored: Stored, axis: tuple[int, ...]) -> Stored:
    """`stored`, repeated along a new leading axis of the shape `axis`, which may be `()`."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*axis, *x.shape)), stored)
