"""Fill a new transform's state with the values of an old one."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.boxes import boxed_like
from optx._base.checks import Check
from optx._base.meshes import on_host, placed
from optx._base.trees import Tree, is_record, leaf_name, trainable
from optx._core.entry import as_stage
from optx._exchange.workers import per_worker
from optx._storage import masters
from optx._storage.moments import Stored, load, nearest
from optx._storage.slots import Key, Slot, by_key, slots, with_nodes
from optx._training.convert.parts import COUNT, Matching, Part, Place
from optx._training.convert.rounds import carried_in_rounds

# For each state that collects micro-batches, the field that is 0 while it has none.
_WINDOWS = {"AccumulateState": "weight", "MultiStepsState": "mini_step"}
_NOT_MOMENTS = "MasterState", "NormsState", *_WINDOWS


def convert_state(state: Any, tx: Any, params: Tree, *, discard: bool = False) -> Any:
    """A state for `tx` that goes on from `state`, which belongs to another transform.

    Moments, master weights and residuals are carried by the path of their parameter, and rounded to
    the new format. Counts, the loss scale, the gates' statistics and the skip record are carried
    too. Whatever is new starts as `tx.init` makes it. A value that could come from several places
    is an error. So is the loss of a moment or of waiting gradients, unless `discard` allows it.

    Call it outside `jit`. `state` is left as it is, and shares no buffer with the result.

    Args:
        state: Any state of ours or of optax's, in the classes that its own `init` returned. The
            states of optax's Adam and momentum match ours.
        tx: The new transform. For another number of workers, pass the `init` that `data_parallel`
            or `local_steps` returned instead. Each worker then starts from the mean of the old
            residuals, and under `local_steps` from the inner state of one old worker. Like `state`,
            it may also be a Flax `TrainState` or `nnx.Optimizer`.
        params: The parameters as they are now, and as `tx.init` would get them.
        discard: Go on even if moments, waiting micro-batches or residuals are lost, or if new
            leaves join a running Adam with no moments of their own.

    Examples:
        >>> params, old = jnp.ones((64, 64)), optx.adam()
        >>> _, state = old.update(params, old.init(params))
        >>> state = optx.convert_state(state, optx.adam(state_dtype="int8"), params)
        >>> int(state.count), state.mu.codes.dtype.name
        (1, 'int8')
    """
    state = getattr(state, "opt_state", state)
    if any(isinstance(x, Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves((state, params))):
        raise TypeError("convert_state: it needs real arrays, so call it outside jit.")
    is_init = getattr(tx, "__name__", None) == "init"
    if is_init or hasattr(tx, "opt_state"):
        fresh = tx(params) if is_init else tx.opt_state
    else:
        as_stage("convert_state", "tx", tx)
        fresh = tx.init(params)
    params, lost = trainable(params), []

    def carried(old: Any, new: Any) -> Any:
        matching = Matching(old, new, params)
        _check_readable(old, matching)
        values = _Values(matching, old, new, params, keeps_workers=not is_init)
        nodes = {s.path: values.node(p, at) for p in matching.new for at, s in p.slots.items()}
        lost.extend(_losses(matching, set(by_key(params))))
        return with_nodes(new, [nodes[slot.path] for slot in slots(new, params)])

    result = carried_in_rounds(carried, state, fresh, params, lost)
    if not Check("convert_state").flag("discard", discard) and lost:
        listed = "".join(f"\n  {message}" for message in dict.fromkeys(lost))
        raise ValueError(
            f"convert_state: the new state would not go on whole from the old one.{listed}\n"
            "To go on all the same, pass discard=True."
        )
    return result


class _Values:
    """Computes each slot of the new state, once it is known where it comes from."""

    def __init__(
        self, matching: Matching, old: Any, new: Any, params: Tree, keeps_workers: bool
    ) -> None:
        self.matching, self.params = matching, by_key(params)
        self.own_in_old, self.own_in_new = _own_paths(old, params), _own_paths(new, params)
        old_slots = (slot for part in matching.old for slot in part.slots.values())
        sizes = {self._workers(slot) for slot in old_slots if slot.path in self.own_in_old}
        # `tx.init` gives one worker's state, so the old number of workers is kept for it.
        self.added_axis = max(sizes, default=()) if keeps_workers else ()

    def _workers(self, slot: Slot) -> tuple[int, ...]:
        """The shape of the worker axis that a worker's own slot has: (n,) or ()."""
        shape = np.shape(slot.array)
        rank = np.ndim(self.params[slot.param]) if slot.param in self.params else 0
        return shape[:1] if len(shape) == rank + 1 else ()

    def node(self, part: Part, place: Place) -> Any:
        slot = part.slots[place]
        added = self.added_axis if slot.path in self.own_in_new else ()
        value = self._value(part, place, added)
        if value is None and not added:
            return slot.node
        if value is None:
            value = _repeated(slot.stored, added)
        return boxed_like(slot.node, jax.tree.map(placed, value, slot.stored))

    def _value(self, part: Part, place: Place, added: tuple[int, ...]) -> Stored | None:
        """The new value of a slot, or None if it starts fresh."""
        slot, source, field = part.slots[place], self.matching.sources.get((part, place)), place[0]
        if source is None:
            counted = self.matching.sources.get((part, COUNT))
            if field == ("mu_product",) and counted and counted.slots[COUNT].array > 0:
                # Adam keeps no such product. It halves on each step, so it is soon as good as 0.
                return jnp.zeros_like(slot.array)
            return None
        old = source.slots[place]
        stored = jax.tree.map(on_host, old.stored)
        if part.kind == "LossScaleState":
            return _loss_scale(part, field[0], stored)
        if field == ("leaf_faults",) and np.shape(stored) != np.shape(slot.array):
            return None

        before = self._workers(old) if old.path in self.own_in_old else ()
        after = added or (self._workers(slot) if slot.path in self.own_in_new else ())
        shape = np.shape(slot.array)[0 if added else len(after) :]
        if np.shape(old.array)[len(before) :] != shape:
            raise ValueError(
                f"convert_state: state{leaf_name(old.path)} has shape {np.shape(old.array)}, but "
                f"the new state needs {shape} there. If a parameter has changed its shape, give "
                "it another name, and it starts fresh."
            )
        is_setting = not shape and place[1] is None  # A user may have set it to any kind of number.
        if before == after and (_dtype(stored) == _dtype(slot.stored) or is_setting):
            return stored
        if part.kind == "MasterState" and place[1] is not None:
            param = on_host(self.params[place[1]])
            return masters.stored_for(param, masters.current(param, stored), _dtype(slot.stored))
        encode = lambda value: nearest(value, _dtype(slot.stored))
        value = jax.vmap(load)(stored) if before else load(stored)
        if before == after:
            return jax.vmap(encode)(value) if after else encode(value)
        # The update is the workers' mean, so what they still owe it together stays the same.
        return _repeated(encode(value.mean(0) if before else value), after)


def _own_paths(state: Any, params: Tree) -> set[Any]:
    """The paths of the slots that each worker has its own value of."""
    marks = iter(jax.tree.leaves(per_worker(state)))
    found = slots(state, params)
    return {s.path for s in found if any([next(marks) for _ in jax.tree.leaves(s.node)])}


def _loss_scale(part: Part, field: str, old: Any) -> Any:
    """The scale and its counters go on, within the new bounds. The settings are the new ones."""
    new = {place[0][0]: slot.array for place, slot in part.slots.items()}
    if not new["dynamic"] or field not in ("scale", "good_steps", "bad_steps"):
        return None
    low, high = float(new["min_scale"]), float(new["max_scale"])
    return np.clip(old, low, high) if field == "scale" else old


def _dtype(stored: Stored) -> Any:
    return jax.dtypes.result_type(jax.tree.leaves(stored)[0])


def _repeated(stored: Stored, axis: tuple[int, ...]) -> Stored:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*axis, *x.shape)), stored)


def _check_readable(state: Any, matching: Matching) -> None:
    """Refuse a state in which nothing can be found, rather than start afresh without a word."""
    old_kinds, new_kinds = ({part.kind for part in side} for side in (matching.old, matching.new))
    has_classes = any(map(is_record, jax.tree.leaves(state, is_record)))
    if old_kinds == {""} and "" not in new_kinds and not has_classes:
        raise TypeError(
            f"convert_state: state is a {type(state).__name__} that holds none of an optimizer's "
            "classes. The order is convert_state(state, tx, params). Restore a checkpoint into "
            "the structure that the old transform's init(params) returns, and then convert it."
        )
    for kind in sorted(old_kinds & {part.kind for part in matching.new if part.per_parameter}):
        olds = [part for part in matching.old if part.kind == kind]
        arrays = [slot for part in olds for slot in part.slots.values() if np.ndim(slot.array)]
        if arrays and not any(part.per_parameter for part in olds):
            raise ValueError(
                f"convert_state: the state has state{leaf_name(arrays[0].path)}, but no path in "
                "it is one of params. Pass the parameters in the tree that the state was made for."
            )


def _losses(matching: Matching, keys: set[Key]) -> Iterator[str]:
    """A sentence for each part of the old state that is lost. A frozen leaf's state needs none."""
    used = {(source, place) for (_, place), source in matching.sources.items()}
    fresh = {
        (part, place)
        for part in matching.new
        for place in part.per_parameter
        if (part, place) not in matching.sources and part.kind not in _NOT_MOMENTS
    }
    restarted = {place[1] for _, place in fresh}
    for part in matching.old:
        for place in part.per_parameter:
            slot = part.slots[place]
            if (part, place) not in used and (reason := _why_missed(part, place, restarted, keys)):
                yield f"state{leaf_name(slot.path)} has no place in the new state, {reason}"
                break
    for part in matching.new:
        counted = matching.sources.get((part, COUNT))
        late = [p for p in part.per_parameter if p[0] == ("nu",) and (part, p) in fresh]
        if late and counted and counted.slots[COUNT].array > 0:
            yield (
                f"state{leaf_name(part.slots[late[0]].path)} starts at zero, but shares the count "
                "of older leaves. Without bias correction its first steps can be several times "
                "too long. Give the new leaves a group of their own in a partition."
            )


def _why_missed(part: Part, place: Place, restarted: set[Any], keys: set[Key]) -> str | None:
    """Why it matters that a slot is dropped. None if its leaf is frozen, or needs no state now."""
    field, param = place
    if part.kind in _WINDOWS:
        held = next(s.array for own, s in part.slots.items() if own[0] == (_WINDOWS[part.kind],))
        if param in keys and jnp.any(held):
            return "so its micro-batches are lost. Convert right after an update instead."
    is_residual = part.kind == "DGCState" and field == ("v",)
    if is_residual and param in keys and jnp.any(part.slots[place].array):
        return "so the gradients that were not sent yet are lost."
    if part.kind in _NOT_MOMENTS or not restarted:
        return None
    if param not in keys:
        return "as params has no such leaf. Other leaves start fresh, so check for a renamed one."
    if param in restarted:
        return (
            "which has another kind of moment for that leaf. That one starts fresh, and so do a "
            "new Adam's count and schedule."
        )
    return None
