"""The transform behind a step that `train_step`, `data_parallel` or `local_steps` has built.

`metrics` and `convert_state` accept the `init` of such a step in place of a transform. This module
leads from that function back to the transform and its stages.
"""

import inspect
from typing import Any

from optx._base.trees import Tree, trainable
from optx._core.chain import Chain, WholeStep
from optx._core.entry import as_stage, is_guarded, transformation
from optx._core.foreign.behaviour import injects_hyperparams
from optx._core.protocol import EmptyState, Transform
from optx._core.record import GuardState, with_record
from optx._core.stage import Stage, children_with_states
from optx._core.step_parts import DryRun


class BuiltStep:
    """The base class of the objects whose methods are the `init` and `step` that users get.

    Attributes:
        given: The user's transform.
        stage: The stage behind that transform.
        tx: The same transform under a guard, which is added if it had none.
        outer: The transform that `local_steps` applies between rounds. None for other steps.
        mesh: The mesh of the workers. None for `train_step`, which has a single worker.
    """

    outer: Transform | None = None
    mesh: Any = None

    def __init__(self, call: str, tx: Transform) -> None:
        self.call, self.given, self.stage = call, tx, as_stage(call, "tx", tx)
        self.tx = whole_step(_in_chain(self.stage))

    def checked_state(self, state: Any, params: Tree) -> Any:
        """`state`, with a new skip record if it is the state of an unguarded `tx`."""
        if is_guarded(self.stage) or isinstance(state, GuardState) or _injects_into_a_chain(state):
            return state
        return with_record((state,), trainable(params))

    def guarded_state(self, params: Tree) -> Any:
        """The initial state of the transform for one worker, with a skip record."""
        if not is_guarded(self.stage) and _injects_into_a_chain(state := self.given.init(params)):
            return state
        return self.tx.init(params)

    def transform_for(self, state: Any) -> Transform:
        """The transform that steps `state`."""
        return self.given if _injects_into_a_chain(state) else self.tx

    def shardings(self, params: Tree, spread_over: str | None) -> Any:
        """What `state_shardings` returns."""
        raise NotImplementedError

    def dry_run(self, call: str, args: tuple[Any, ...], extra: dict[str, Any]) -> DryRun:
        """Prepare `step(*args, **extra)` without making the call. `call` is named in errors."""
        raise NotImplementedError


def built_step_of(function: Any) -> BuiltStep | None:
    """The object that has `function` as its `init` or its `step`, if there is one."""
    owner = getattr(inspect.unwrap(function), "__self__", None)  # It may have been jitted.
    return owner if isinstance(owner, BuiltStep) else None


def whole_step(stage: Stage) -> Transform:
    """A guarded transform that runs `stage`, and treats its result as the final update."""
    return transformation(WholeStep(stage))


def state_in(holder: Any) -> Any:
    """The optimizer's state within a Flax `TrainState` or `nnx.Optimizer`, or else `holder`."""
    return holder.opt_state if hasattr(holder, "tx") else holder


def stage_and_state(call: str, name: str, tx: Any, state: Any) -> tuple[Stage, Any]:
    """The stage behind a transform or a built step's `init`, and that stage's part of `state`.

    It raises if `state` does not belong to `tx`, which is the argument `name` of `call`.
    """
    built = built_step_of(tx)
    stage = as_stage(call, name, built.transform_for(state) if built else tx)
    if isinstance(state, GuardState):  # `data_parallel` or `decorate` may have added the guard.
        stage, state = _in_chain(stage) if type(state.inner) is tuple else stage, state.inner

    def check(stage: Stage, state: Any) -> None:
        fits = stage.state_type is EmptyState or isinstance(state, stage.state_type)
        try:
            held = list(children_with_states(stage, state)) if fits else None
        except (KeyError, ValueError):  # The state has other groups, or another number of stages.
            held = None
        if held is None:
            raise TypeError(
                f"{call}: this is not the state of {name}, since it has a {type(state).__name__} "
                f"that does not fit {stage.name}. Check the order of the arguments."
            )
        for _, child, child_state in held:
            check(child, child_state)

    check(stage, state)
    return stage, state


def _in_chain(stage: Stage) -> Stage:
    return stage if is_guarded(stage) else Chain((stage,))


def _injects_into_a_chain(state: Any) -> bool:
    """Whether this is the state of `optax.inject_hyperparams` around a chain.

    That chain has a guard already, so the step needs no other.
    """
    return injects_hyperparams(state) and isinstance(state.inner_state, GuardState)
