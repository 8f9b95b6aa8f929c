"""Fill a new transform's state with the values of an old one."""

from typing import Any

import jax
from jax.core import Tracer

from optx._base.boxes import boxed_like, leaf_key, without_boxes
from optx._base.checks import Check
from optx._base.facts import having, map_having
from optx._base.labels import masked_out
from optx._base.meshes import placed
from optx._base.trees import Tree, is_record, paths, trainable
from optx._core.entry import as_stage
from optx._storage.slots import by_key, slots, with_nodes
from optx._training.convert.matching import Matching
from optx._training.convert.parts import with_params
from optx._training.convert.rehearsal import overfills_window
from optx._training.convert.rounds import Run, carried_in_rounds
from optx._training.convert.values import Values
from optx._training.trainer import staged, state_in, trainer_of

_CALL = "convert_state"


def convert_state(
    state: Any,
    tx: Any,
    params: Tree,
    *,
    old_tx: Any = None,
    discard: bool = False,
    grow: Any = None,
) -> Any:
    """A state for `tx` that goes on from `state`, which belongs to another transform.

    Moments, master weights and residuals are carried by the path of their parameter, and rounded to
    the new format. Counts, the loss scale, the gates' statistics and the skip record are carried
    too. Whatever is new starts as `tx.init` makes it. A value that could come from several places
    is an error. So is the loss of a moment or of waiting gradients, unless `discard` allows it.

    Call it outside `jit`. `state` is left as it is, and shares no buffer with the result. An array
    that lay on the parameters' devices keeps its sharding and its kind of memory. To learn what
    another library's stage keeps in its state, it may step that stage on a tiny tree.

    Args:
        state: Any state of ours or of optax's, in the classes that its own `init` returned, or a
            Flax `TrainState` or `nnx.Optimizer` that holds it.
        tx: The new transform, or a fresh `TrainState` or `nnx.Optimizer`. For another number of
            workers, pass the `init` that `data_parallel` or `local_steps` returned instead. Each
            worker then starts from the mean of the old residuals, and under `local_steps` from the
            inner state of one old worker.
        params: The parameters as they are now, and as `tx.init` would get them.
        old_tx: The transform or the `init` that made `state`. Pass it whenever you have it, since
            several rules may share a class of state. Without it, the most common rule is assumed,
            and an error asks for it if the state does not fit that rule.
        discard: Go on even if moments, waiting micro-batches, residuals or a schedule's count are
            lost. What cannot be carried then starts afresh.
        grow: The leaves that may have gained entries at the end of an axis, as a vocabulary does:
            True for all, a tree of bools, or a function from `params` to one. Old entries keep
            their state, and new ones take no longer steps than those. If the change raises the
            gradients, `skip_spikes` skips a few steps before it gives in.

    Returns:
        What `tx.init` would return. For a `TrainState` or an `nnx.Optimizer`, that is its
        `opt_state`, and Flax's own `step` is yours to copy. So in NNX, make a fresh optimizer `new`
        and write `new.opt_state = convert_state(old, new, nnx.state(model, nnx.Param))`.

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
    fixed = set(paths(params)) if grow is None else masked_out(_CALL, grow, params, "grow")
    grown, params = set(map(leaf_key, set(paths(params)) - fixed)), trainable(params)

    def carried(old: Run, new: Run) -> Any:
        stages = lambda name, run: run.tx and staged(_CALL, name, run.tx, run.state)
        matching = Matching(old.state, new.state, params, stages("old_tx", old), stages("tx", new))
        _check_readable(old.state, matching)
        values = Values(matching, old.state, new.state, grown, keeps_workers=not trainer_of(tx))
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
