"""`convert_state`: fill a new transform's state with the values of an old one."""

from typing import Any

import jax
from jax.core import Tracer

from optx._base.boxes import boxed_like, leaf_key, without_boxes
from optx._base.checks import Check
from optx._base.conversion import conversion_of
from optx._base.labels import masked_out
from optx._base.meshes import placed
from optx._base.trees import Tree, is_record, paths, trainable
from optx._core.built_step import built_step_of, stage_and_state, state_in
from optx._core.entry import as_stage
from optx._storage.slots import by_key, slots, with_nodes
from optx._training.convert.matching import Matching
from optx._training.convert.rounds import Target, convert_with_workers
from optx._training.convert.values import Values
from optx._training.models import taken_apart

_CALL = "convert_state"


def convert_state(
    state: Any,
    tx: Any,
    params: Tree,
    *,
    same_rule: bool = False,
    discard: bool = False,
    grow: Any = None,
) -> Any:
    """Convert an optimizer state, so that a run can continue under a different transform.

    Use it to add or remove a stage in the middle of a run, to store the moments in another dtype,
    to move from optax to optx, or to change the number of workers.

    Moments, master weights and `dgc`'s residuals are matched by the path of their parameter, and
    rounded to the new format. Step counts, the loss scale, the statistics of gates such as
    `skip_spikes`, and the record of skips are carried over too. Anything that the old state lacks
    starts as `tx.init` makes it.

    The function raises an error rather than guess or lose data. That happens if a new value could
    come from several old ones, or if a moment or accumulated gradients would be lost and `discard`
    is not set. A new parameter also cannot join an Adam that has already taken steps, because all
    parameters of an Adam share one bias correction. Put that parameter in a separate group of a
    `partition`.

    Call it outside `jit`. It calls `tx.init`, but never `update`. `state` is not changed, and
    shares no buffer with the result. An array that was on the parameters' devices keeps its
    sharding and its kind of memory.

    Args:
        state: The old state, from optx or optax, or a Flax `TrainState` or `nnx.Optimizer` that
            holds it. It must consist of the classes that the old transform's `init` returned, and
            not of the plain dicts of a raw checkpoint.
        tx: The new transform, or a fresh `TrainState` or `nnx.Optimizer`. To change the number of
            workers, pass the `init` function from `data_parallel` or `local_steps` instead. Each
            worker then starts from the mean of the old residuals, and under `local_steps` from the
            inner state of one old worker.
        params: The current parameters, in the form that `tx.init` takes.
        same_rule: Pass True to confirm that each old moment has the same meaning in the new
            transform. This is needed if the old or the new stage comes from another library or from
            your own code, because its state does not show its update rule. In optax, for example,
            Adam, Adamax and ADOPT share one state class, and a momentum may come before or after
            the learning rate.
        discard: Pass True to continue even if moments, accumulated micro-batches, residuals or a
            schedule's count are lost. Whatever cannot be carried over then starts afresh, and a new
            Adam counts from 0.
        grow: The parameters that may have gained entries at the end of an axis, as an embedding
            does when its vocabulary grows. Pass True for all, a tree of bools, or a function from
            `params` to such a tree. The old entries keep their state. The second moment of a new
            entry starts from the largest old one along that axis, so that a gradient is scaled down
            there at least as much as in any old row.

    Returns:
        A state with the structure that `tx.init` returns. For a `TrainState` or an `nnx.Optimizer`,
        it is the new `opt_state`, and you must copy Flax's `step` yourself. So in NNX, make a fresh
        optimizer `new`, and write `new.opt_state = convert_state(old, new, nnx.state(model,
        nnx.Param))`.

    Examples:
        >>> params, old = jnp.ones((64, 64)), optx.adam()
        >>> _, state = old.update(params, old.init(params))
        >>> state = optx.convert_state(state, optx.adam(state_dtype="int8"), params)
        >>> int(state.count), state.mu.codes.dtype.name
        (1, 'int8')
    """
    check, state = Check(_CALL), state_in(state)
    same_rule, discard = check.flag("same_rule", same_rule), check.flag("discard", discard)
    if any(isinstance(x, Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves((state, params))):
        raise TypeError("convert_state: it needs real arrays, so call it outside jit.")
    if built_step_of(tx):
        new, params = Target(tx(params), tx), taken_apart(params).params
    elif hasattr(tx, "tx"):
        new = Target(tx.opt_state, tx.tx)
    else:
        as_stage(_CALL, "tx", tx)
        new = Target(tx.init(params), tx)
    fixed = set(paths(params)) if grow is None else masked_out(_CALL, grow, params, "grow")
    grown = set(map(leaf_key, set(paths(params)) - fixed))
    params = trainable(params)

    # Problems are collected, so that one error lists them all. `discard` waives only the faults.
    faults, refusals = list[str](), list[str]()

    def convert(old: Any, new: Target) -> Any:
        """Fill one fresh state from one old state. Neither is a state of `local_steps`."""
        stages = new.tx and stage_and_state(_CALL, "tx", new.tx, new.state)
        stages = stages and (stages[0], _unpacked(stages[1]))
        old, fresh = _unpacked(old), _unpacked(new.state)
        matching = Matching(old, fresh, params, stages, same_rule)
        _check_readable(old, matching)
        faults.extend(matching.faults)
        refusals.extend(matching.refusals)
        values = Values(matching, old, fresh, grown, keeps_workers=not built_step_of(tx))
        nodes = {s.path: values.node(p, at) for p in matching.new for at, s in p.slots.items()}
        result = with_nodes(fresh, [nodes[slot.path] for slot in slots(fresh, params)])
        has_last_step = lambda node: bool(conversion_of(node).finish or conversion_of(node).pack)
        return jax.tree.map(_finished, result, new.state, is_leaf=has_last_step)

    result = convert_with_workers(convert, state, new, params, faults)
    if messages := refusals if discard else faults + refusals:
        listed = "".join(f"\n  {message}" for message in dict.fromkeys(messages))
        remedy = "" if refusals else "\nTo start those parts afresh instead, pass discard=True."
        raise ValueError(
            f"convert_state: the new state would not go on whole from the old one.{listed}{remedy}"
        )
    return result


def _unpacked(state: Any) -> Any:
    """`state`, with a separate array for each parameter wherever a class stacks several."""
    unpack = lambda node: (conversion_of(node).unpack or (lambda same: same))(node)
    return jax.tree.map(unpack, state, is_leaf=lambda node: bool(conversion_of(node).unpack))


def _finished(node: Any, fresh: Any) -> Any:
    """Let a converted state make its fields consistent, and keep their dtypes and shardings."""
    if pack := conversion_of(node).pack:
        return pack(node, fresh)
    if not (finish := conversion_of(node).finish):
        return node
    done = finish(without_boxes(node), without_boxes(fresh))
    same_or_placed = lambda new, old: new if new is old else placed(new, old)
    return jax.tree.map(same_or_placed, boxed_like(node, done), node)


def _check_readable(state: Any, matching: Matching) -> None:
    """Refuse an old state from which nothing can be carried over, so no run restarts silently."""
    old_kinds, new_kinds = ({part.kind for part in side} for side in (matching.old, matching.new))
    has_classes = any(map(is_record, jax.tree.leaves(state, is_record)))
    if old_kinds == {type(None)} and not old_kinds & new_kinds and not has_classes:
        raise TypeError(
            f"convert_state: state is a {type(state).__name__} that holds none of an optimizer's "
            "classes. The order is convert_state(state, tx, params). Restore a checkpoint into "
            "the structure that the old transform's init(params) returns, and then convert it."
        )
    old_keys = {key for part in matching.old for _, key in part.slots if key}
    prefixes = {key[:n] for key in old_keys for n in range(len(key) + 1)}
    if old_keys and prefixes.isdisjoint(by_key(matching.params)):
        raise ValueError(
            f"convert_state: the state has arrays for {'/'.join(min(old_keys))}, but no path in it "
            "is one of params. Pass the parameters in the tree that the state was made for."
        )
