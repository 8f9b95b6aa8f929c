"""Fill a new transform's state with the values of an old one."""

from typing import Any

import jax
from jax.core import Tracer

from optx._base.boxes import boxed_like, leaf_key, without_boxes
from optx._base.checks import Check
from optx._base.facts import map_having
from optx._base.labels import masked_out
from optx._base.meshes import placed
from optx._base.trees import Tree, is_record, paths, trainable
from optx._core.built_step import built_step_of, stage_and_state, state_in
from optx._core.entry import as_stage
from optx._storage.slots import by_key, slots, with_nodes
from optx._training.convert.matching import Matching
from optx._training.convert.rounds import Target, carried_in_rounds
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
    """A state for `tx` that goes on from `state`, which belongs to another transform.

    Moments, master weights and residuals are carried by the path of their parameter, and rounded to
    the new format. Counts, the loss scale, the gates' statistics and the skip record are carried
    too. Whatever is new starts as `tx.init` makes it. A value that could come from several places
    is an error. So is the loss of a moment or of waiting gradients, unless `discard` allows it.
    A leaf cannot join an Adam that is running, since all its leaves share one bias correction.
    Give that leaf its own group of a `partition`.

    Call it outside `jit`. `state` is left as it is, and shares no buffer with the result. An array
    that lay on the parameters' devices keeps its sharding and its kind of memory. It calls
    `tx.init`, and never steps a transform.

    Args:
        state: Any state of ours or of optax's, in the classes that its own `init` returned, or a
            Flax `TrainState` or `nnx.Optimizer` that holds it.
        tx: The new transform, or a fresh `TrainState` or `nnx.Optimizer`. For another number of
            workers, pass the `init` that `data_parallel` or `local_steps` returned instead. Each
            worker then starts from the mean of the old residuals, and under `local_steps` from the
            inner state of one old worker.
        params: The parameters as they are now, and as `tx.init` would get them.
        same_rule: Pass True to confirm that each old moment means the same in the new transform.
            This is needed if the old or the new stage is another library's or your own, since
            their states do not show the rule. In optax, for example, Adam, Adamax and ADOPT
            share a class, and a momentum may come before or after the learning rate.
        discard: Go on even if moments, waiting micro-batches, residuals or a schedule's count are
            lost. What cannot be carried then starts afresh, and a new Adam counts from 0.
        grow: The leaves that may have gained entries at the end of an axis, as a vocabulary does:
            True for all, a tree of bools, or a function from `params` to one. Old entries keep
            their state. The second moment of a new entry starts from the largest old one along
            that axis, so it damps the same gradients at least as much as any old row would.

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
    grown, params = set(map(leaf_key, set(paths(params)) - fixed)), trainable(params)

    faults, refusals = list[str](), list[str]()

    def carried(old: Any, new: Target) -> Any:
        stages = new.tx and stage_and_state(_CALL, "tx", new.tx, new.state)
        matching = Matching(old, new.state, params, stages, same_rule)
        _check_readable(old, matching)
        faults.extend(matching.faults)
        refusals.extend(matching.refusals)
        values = Values(matching, old, new.state, grown, keeps_workers=not built_step_of(tx))
        nodes = {s.path: values.node(p, at) for p in matching.new for at, s in p.slots.items()}
        result = with_nodes(new.state, [nodes[slot.path] for slot in slots(new.state, params)])
        return map_having(_settled, "settled", result, new.state)

    result = carried_in_rounds(carried, state, new, params, faults)
    if messages := refusals if discard else faults + refusals:
        listed = "".join(f"\n  {message}" for message in dict.fromkeys(messages))
        way_out = "" if refusals else "\nTo start those parts afresh instead, pass discard=True."
        raise ValueError(
            f"convert_state: the new state would not go on whole from the old one.{listed}{way_out}"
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
