"""Check those of our stages that a foreign wrapper hides, such as `optax.inject_hyperparams`.

Such a wrapper calls our public `init` and `update`, as a user would, so the stages outside it
cannot see the stages inside it. A stage that works only if it is seen is refused there.
"""

import contextlib
from typing import Any

import jax

from optx._base.numerics import narrow_leaves
from optx._base.trees import drop, find, is_none, leaf_name, paths
from optx._core.context import Context
from optx._core.gate import GateState
from optx._core.stage import Stage, children_with_states
from optx._core.traits import Passes
from optx._core.windows import accumulators_in
from optx._storage.masters import MasterState

# A hidden gate, `accumulate` or `master_weights` can be found in the state of the wrapper.


def check_no_gate_in(wrapper: str, state: Any) -> None:
    """Refuse a gate inside the foreign stage `wrapper`, whose state is `state`."""
    for gate in find(state, GateState):
        raise ValueError(
            f"{wrapper} hides a {gate.noun}, whose state would be rolled back with every "
            "skipped step. Put it at the head of the outermost optx.chain."
        )


def check_nothing_follows_a_window(stage: Stage, state: Any, follower: str | None = None) -> None:
    """Refuse a stage after a hidden `accumulate`. `follower` names the stage after this one."""
    if follower and not stage.children and accumulators_in(state):
        raise ValueError(
            f"{stage.name} hides accumulate, which {follower} cannot follow, as it would take the "
            "zeros between updates for gradients. Put accumulate around both."
        )
    row = stage.children if stage.placement.passes is Passes.ALL else ()
    for i, (_, child, child_state) in enumerate(children_with_states(stage, state)):
        later = (other.name for other in row[i + 1 :] if not other.placement.observes)
        check_nothing_follows_a_window(child, child_state, next(later, follower))


def check_no_masters_in(wrapper: str, state: Any, ctx: Context) -> None:
    """Refuse a hidden `master_weights` that is meant for a half-precision parameter."""
    ours = set(paths(ctx.params))
    for node in find(state, MasterState):
        theirs = {path for path, _ in jax.tree.leaves_with_path(node.master, is_none)}
        # A wrapper may pass on only some leaves. If it renames them too, any may be among them.
        others = ours - theirs if theirs & ours else set()
        half = narrow_leaves(drop(ctx.params, others | ctx.frozen))
        for path, param in jax.tree.leaves_with_path(half):
            raise ValueError(
                f"{wrapper} hides master_weights. Another library's stage is given float32 "
                f"parameters, so {leaf_name(path)}, which is {param.dtype}, would get no master "
                "and lose its small updates. Put it outermost: master_weights(optx.chain(...))."
            )


# The other mistakes do not show in a state. To find them, a hidden transform is told the frozen
# leaves, the shards and the extra arguments outside it, through a context that jit's cache knows
# of.
_KNOWN_OUTSIDE = jax.make_user_context(default_value=None)


def hiding(ctx: Context) -> contextlib.AbstractContextManager[Any]:
    """The context in which to call a foreign wrapper that holds a transform of ours."""
    given = {name for name, x in ctx.extra.items() if x is not None}
    given |= set() if ctx.window_weight is None else {"batch_weight"}
    return _KNOWN_OUTSIDE((ctx.frozen, None if ctx.ok is None else ctx.shards, frozenset(given)))


def is_hidden() -> bool:
    """Whether the present call of `update` comes from a foreign wrapper inside our transform."""
    return _KNOWN_OUTSIDE.value is not None


def check_call(call: str, ours: list[Stage], inside: Context) -> None:
    """Refuse a hidden transform whose shards, frozen leaves or arguments differ from outside.

    `ours` has its stages that are not foreign themselves.
    """
    if not is_hidden():
        return
    (frozen, shards, given), wrapper = _KNOWN_OUTSIDE.value, f"{call}: another library's wrapper"
    if shards is not None and inside.shards != shards:
        raise ValueError(
            f"{wrapper} hides shard_axes, so each shard would decide alone what to skip. Give "
            f"shard_axes={inside.shards.axes} to the outermost optx.chain."
        )
    for name in sorted(map(leaf_name, inside.frozen - frozen)):
        raise ValueError(
            f"{wrapper} hides a freeze, so everything outside it would treat {name} as trained: "
            "its gradient would count in norms, and could skip a step. Put optx.partition around "
            "the wrapper instead of inside it."
        )
    for held in ours:
        for name in (name for name in held.reads if name in given):
            if inside.extra.get(name) is None:
                raise ValueError(
                    f"{wrapper} hides {held.name}, and does not pass {name} on. Put {held.name} "
                    "around the wrapper instead of inside it."
                )
