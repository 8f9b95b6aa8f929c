"""Fill a new transform's state with the values of an old one."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.boxes import boxed_like, without_boxes
from optx._base.checks import Check
from optx._base.facts import having, map_having
from optx._base.meshes import on_host, placed
from optx._base.trees import Tree, is_record, leaf_name, trainable
from optx._core.entry import as_stage
from optx._exchange.workers import per_worker
from optx._storage import masters
from optx._storage.moments import Stored, load, nearest
from optx._storage.slots import Slot, by_key, slots, with_nodes
from optx._training.convert.matching import Matching
from optx._training.convert.meanings import values
from optx._training.convert.parts import COUNT, Part, Place, with_params
from optx._training.convert.rehearsal import overfills_window
from optx._training.convert.rounds import Run, carried_in_rounds
from optx._training.trainer import staged, state_in, trainer_of

_CALL = "convert_state"


def convert_state(
    state: Any, tx: Any, params: Tree, *, old_tx: Any = None, discard: bool = False
) -> Any:
    """A state for `tx` that goes on from `state`, which belongs to another transform.

    Moments, master weights and residuals are carried by the path of their parameter, and rounded to
    the new format. Counts, the loss scale, the gates' statistics and the skip record are carried
    too. Whatever is new starts as `tx.init` makes it. A value that could come from several places
    is an error. So is the loss of a moment or of waiting gradients, unless `discard` allows it.

    Call it outside `jit`. `state` is left as it is, and shares no buffer with the result. To learn
    what another library's stage keeps in its state, it may step that stage on a tiny tree.

    Args:
        state: Any state of ours or of optax's, in the classes that its own `init` returned, or a
            Flax `TrainState` or `nnx.Optimizer` that holds it.
        tx: The new transform, or a fresh `TrainState` or `nnx.Optimizer`. For another number of
            workers, pass the `init` that `data_parallel` or `local_steps` returned instead. Each
            worker then starts from the mean of the old residuals, and under `local_steps` from the
            inner state of one old worker.
        params: The parameters as they are now, and as `tx.init` would get them.
        old_tx: The transform or the `init` that made `state`. It is needed only where the state
            does not show which rule made it, and an error then asks for it.
        discard: Go on even if moments, waiting micro-batches, residuals or a schedule's count are
            lost. What cannot be carried then starts afresh.

    Examples:
        >>> params, old = jnp.ones((64, 64)), optx.adam()
        >>> _, state = old.update(params, old.init(params))
        >>> state = optx.convert_state(state, optx.adam(state_dtype="int8"), params)
        >>> int(state.count), state.mu.codes.dtype.name
        (1, 'int8')
    """
    discard, faults = Check(_CALL).flag("discard", discard), []
    old = Run(state_in(state), getattr(state, "tx", None) if old_tx is None else old_tx)
    if any(
        isinstance(x, Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves((old.state, params))
    ):
        raise TypeError("convert_state: it needs real arrays, so call it outside jit.")
    if trainer_of(tx):
        new = Run(tx(params), tx)
    elif hasattr(tx, "tx"):
        new = Run(tx.opt_state, tx.tx)
    else:
        as_stage(_CALL, "tx", tx)
        new = Run(tx.init(params), tx)
    params = trainable(params)

    def carried(old: Run, new: Run) -> Any:
        stages = lambda name, run: run.tx and staged(_CALL, name, run.tx, run.state)
        matching = Matching(old.state, new.state, params, stages("old_tx", old), stages("tx", new))
        _check_readable(old.state, matching)
        values = _Values(matching, old.state, new.state, keeps_workers=not trainer_of(tx))
        nodes = {s.path: values.node(p, at) for p in matching.new for at, s in p.slots.items()}
        result = with_nodes(new.state, [nodes[slot.path] for slot in slots(new.state, params)])
        faults.extend(matching.faults)
        if new.tx and having(result, "window"):
            for stage, own, its_params in with_params(*staged(_CALL, "tx", new.tx, result), params):
                if not stage.children and overfills_window(stage, its_params, own):
                    faults.append(
                        f"{stage.name} may close its windows earlier than the open one is long, "
                        "and would lose those micro-batches. Convert right after an update instead."
                    )
        return map_having(_settled, "settled", result, new.state)

    result = carried_in_rounds(carried, old, new, params, faults)
    if faults and not discard:
        listed = "".join(f"\n  {message}" for message in dict.fromkeys(faults))
        raise ValueError(
            f"convert_state: the new state would not go on whole from the old one.{listed}\n"
            "To go on all the same, pass discard=True."
        )
    return result


def _settled(node: Any, fresh: Any) -> Any:
    done = without_boxes(node).settled(without_boxes(fresh))
    same_or_placed = lambda new, old: new if new is old else placed(new, old)
    return jax.tree.map(same_or_placed, boxed_like(node, done), node)


class _Values:
    """Computes each slot of the new state, once it is known where it comes from."""

    def __init__(self, matching: Matching, old: Any, new: Any, keeps_workers: bool) -> None:
        self.matching, self.params = matching, by_key(params := matching.params)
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
        slot, old = part.slots[place], self.matching.sources.get((part, place))
        if old is None and place in part.field(part.facts.squares):
            return self._first_square(part, place)
        if old is None:
            return self.matching.counts.get(part) if place == COUNT else None
        stored = jax.tree.map(on_host, old.stored)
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
        encode = lambda value: nearest(value, jax.tree.map(_like, slot.stored))
        value = jax.vmap(load)(stored) if before else load(stored)
        if before == after:
            return jax.vmap(encode)(value) if after else encode(value)
        # The update is the workers' mean, so what they still owe it together stays the same.
        return _repeated(encode(value.mean(0) if before else value), after)

    def _first_square(self, part: Part, place: Place) -> Stored | None:
        """The second moment of a leaf that joins in mid-run, or None at the start of one.

        The bias correction is then past, so from zero its first steps would be several times too
        long. It starts from the largest mean among the old leaves, or from the gradient's norm.
        """
        slot, counted = part.slots[place], self.matching.sources.get((part, COUNT))
        count = on_host(counted.array) if counted else self.matching.counts.get(part, 0)
        if not np.any(count):
            return None
        square = self._largest_square
        if not square:
            decay = getattr(part.stage, "settings", {}).get("b2", 0)
            square = self._mean_square(place) * (1 - float(decay) ** int(np.max(count)))
        if not 0 < square < math.inf:
            self.matching.faults.append(
                f"{part.name} would go on from update {count} with no second moment, so its first "
                "steps could be several times too long. Use chain(scale_by_adam(), "
                "scale_by_learning_rate(schedule)), which has a count for each."
            )
            return None
        return nearest(jnp.full(np.shape(slot.array), square), jax.tree.map(_like, slot.stored))

    @functools.cached_property
    def _largest_square(self) -> float:
        olds = (old for old in self.matching.old if old not in self.matching.misfits)
        squares = (x for old in olds for x in values(old, old.facts.squares) if x.size)
        return max((float(abs(x).mean()) for x in squares), default=0.0)

    def _mean_square(self, place: Place) -> float:
        """An estimate for the gradients of a leaf, from the skip record or from a momentum."""
        for old in self.matching.old:
            if old.kind == "SkipRecord" and np.isfinite(norm := without_boxes(old.node).grad_norm):
                return float(norm) ** 2 / sum(map(np.size, self.params.values()))
        olds = ((old, ((f,), place[1])) for old in self.matching.old for f in old.facts.averages)
        found = (old.slots[at].stored for old, at in olds if at in old.slots)
        return max((float((abs(load(x)) ** 2).mean()) for x in found), default=0.0)


def _own_paths(state: Any, params: Tree) -> set[Any]:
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


def _check_readable(state: Any, matching: Matching) -> None:
    """Refuse a state in which nothing can be found, rather than start afresh without a word."""
    old_kinds, new_kinds = ({part.kind for part in side} for side in (matching.old, matching.new))
    has_classes = any(map(is_record, jax.tree.leaves(state, is_record)))
    if old_kinds == {type(None)} and not old_kinds & new_kinds and not has_classes:
        raise TypeError(
            f"convert_state: state is a {type(state).__name__} that holds none of an optimizer's "
            "classes. The order is convert_state(state, tx, params). Restore a checkpoint into "
            "the structure that the old transform's init(params) returns, and then convert it."
        )
    old_keys = {key for part in matching.old for _, key in part.slots if key}
    beginnings = {key[:n] for key in old_keys for n in range(len(key) + 1)}
    if old_keys and beginnings.isdisjoint(by_key(matching.params)):
        raise ValueError(
            f"convert_state: the state has arrays for {'/'.join(min(old_keys))}, but no path in it "
            "is one of params. Pass the parameters in the tree that the state was made for."
        )
