"""The base class of `train_step`, `data_parallel` and `local_steps`.

`Trainer` handles a call on the host, and defines one guarded optimizer step. Its subclasses differ
only in how the arrays are sharded, and in how workers exchange gradients.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.core import Tracer

from optx._base.checks import REFUSALS, Check
from optx._base.trees import Tree, trainable
from optx._core.apply import apply_updates
from optx._core.built_step import BuiltStep
from optx._core.protocol import Transform
from optx._core.report import guard_state
from optx._core.rollback import rollback
from optx._core.stage import walk
from optx._core.step_parts import Gradient
from optx._inspect.diagnose import diagnose
from optx._inspect.explain import explain
from optx._training.dry_run import PlacedCall, compile_parts
from optx._training.models import (
    Blueprint,
    Parts,
    check_only_parameters,
    taken_apart,
    with_static,
    without_static,
)
from optx._training.objective import Carry, LossSetup, Objective
from optx._training.runs import Runs, copy_aliased_arrays

# The new parameters and states, the loss, and the auxiliary output of the loss function.
StepResult = tuple[Carry, jax.Array, Tree]
# What one worker does in a step. It has the signature of `Trainer.one_step`.
StepBody = Callable[[LossSetup, Carry, Tree, Any], tuple[Carry, Any, Tree]]


class Trainer(BuiltStep):
    """Holds a loss and a transform. Its methods are the `init` and `step` that the user gets.

    A subclass implements `initial_state`, `shardings`, `place_arguments` and `traced_step`.

    Attributes:
        steps_per_call: How many optimizer steps one call of `step` takes.
    """

    steps_per_call = 1

    def __init__(self, objective: Objective, tx: Transform, donate: bool, patience: Any) -> None:
        super().__init__(objective.call, tx)
        self.objective, check = objective, Check(self.call)
        self.donate = check.flag("donate", donate)
        self.patience = None if patience is None else check.integer("patience", patience, 1, 100)
        self._runs = Runs(self.patience)
        self._compiled = functools.cache(self._compile)
        self.compiled_part = compile_parts(self)

    def functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The pair `(init, step)` for the user."""
        return self.init, self.step_with_state if self.objective.has_state else self.step

    def initial_state(self, params: Tree) -> Any:
        """The initial optimizer state for `params`, already placed on the devices."""
        raise NotImplementedError

    def place_arguments(self, carry: Carry, batch: Tree) -> tuple[Carry, Tree, Hashable, Any]:
        """Move the arguments of a step to the devices on which the compiled step expects them.

        Returns:
            The carry, the batch, a plan, and the shardings of the new carry. The plan is a hashable
            description of the placement, which `traced_step` receives as a static argument. The
            shardings are a tuple with one entry for each leaf, or None to let XLA choose.
        """
        raise NotImplementedError

    def traced_step(
        self, plan: Any, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any, body: StepBody
    ) -> StepResult:
        """The part of a call that runs under `jit`. It calls `body` once or several times.

        `body` is `one_step`, except in a dry run.
        """
        raise NotImplementedError

    def is_stuck(self, state: Any, patience: int) -> bool:
        """Whether the last `patience` steps were all skipped. This waits for the device."""
        return bool(guard_state(self.call, state).record.consecutive_skipped >= patience)

    def init(self, params: Any) -> Any:
        """The optimizer state for a model: a tree of arrays, an Equinox or an NNX module."""
        params = taken_apart(params).params
        check_only_parameters(self.call, params)
        return self.initial_state(params)

    def step(self, params: Any, state: Any, batch: Tree, **extra: Any) -> tuple[Any, Any, Any]:
        """Train on one batch, and return the new model, the new optimizer state and the loss."""
        params, _, state, loss = self.step_with_state(params, None, state, batch, **extra)
        return params, state, loss

    def step_with_state(
        self, params: Any, model_state: Tree, state: Any, batch: Tree, **extra: Any
    ) -> tuple[Any, Tree, Any, Any]:
        """Like `step`, but it also takes and returns the model's state, after the model."""
        parts = taken_apart(params)
        carry = self._carry(parts, model_state, state)
        carry, batch, plan, shardings = self.place_arguments(carry, with_static(batch))
        extra = with_static(extra)
        leaves, structure = jax.tree.flatten(carry)
        inputs = jax.tree.leaves((batch, extra))

        # Under an outer jit, scan or vmap, the host can neither read nor donate the arrays.
        is_traced = any(isinstance(x, Tracer) for x in leaves + inputs)
        donates = self.donate and not is_traced
        if not is_traced:
            self._check_not_donated(leaves)
            is_known_run = self._runs.knows(leaves)
            if self._runs.is_check_due(leaves, self.steps_per_call):
                self._stop_if_stuck(plan, parts.blueprint, carry, batch, extra)
            if donates:
                leaves = copy_aliased_arrays(leaves, inputs, by_address=not is_known_run)
        compiled = self._compiled(donates, shardings)
        leaves, loss, aux = compiled(plan, parts.blueprint, structure, leaves, batch, extra)

        if not isinstance(loss, Tracer):
            self._runs.remember(leaves)
        params, (variables, model_state), state = structure.unflatten(leaves)
        if donates and not isinstance(loss, Tracer):
            # The arrays of the caller's NNX modules were donated, so the modules get the new ones.
            model = parts.updated_in_place(params, variables)
        else:
            model, _ = parts.blueprint.assembled(params, variables)
        loss = (loss, aux) if self.objective.has_aux else loss
        return model, without_static(model_state), state, loss

    def dry_run(self, call: str, args: tuple[Any, ...], extra: dict[str, Any]) -> PlacedCall:
        names = "model", *["model_state"] * self.objective.has_state, "state", "batch"
        if len(args) != len(names):
            raise TypeError(
                f"{call}: the step takes {len(names)} arguments, but got {len(args)}. The order is "
                f"{call}(step, {', '.join(names)})."
            )
        model, *model_state, state, batch = args
        parts = taken_apart(model)
        carry = self._carry(parts, model_state[0] if model_state else None, state)
        if any(isinstance(x, Tracer) for x in jax.tree.leaves((carry, batch, extra))):
            raise TypeError(f"{call}: the arguments are being traced. Call it outside jit.")
        self._check_not_donated(jax.tree.leaves(carry))
        carry, batch, plan, _ = self.place_arguments(carry, with_static(batch))
        return PlacedCall(self, plan, parts.blueprint, carry, batch, with_static(extra))

    def _carry(self, parts: Parts, model_state: Tree, state: Any) -> Carry:
        state = self.checked_state(state, parts.params)
        return Carry(parts.params, (parts.variables, with_static(model_state)), state)

    def loss_setup(self, blueprint: Blueprint, params: Tree, **rest: Any) -> LossSetup:
        """The `LossSetup` for this transform. It refuses one that freezes every parameter."""
        floats = trainable(params)
        frozen = self.stage.frozen(floats)
        if frozen and len(frozen) == len(jax.tree.leaves(floats)):
            raise ValueError(
                f"{self.call}: the transform freezes every parameter, so nothing would train. "
                "Check its labels. A function that gives them sees NNX parameters as plain arrays."
            )
        return LossSetup(blueprint, frozen, **rest)

    def exchange_gradients(self, setup: LossSetup, grads: Tree, state: Any) -> Tree:
        """Turn one worker's gradients into those that `update` gets, for example by averaging."""
        return grads

    def one_step(self, setup: LossSetup, carry: Carry, batch: Tree, extra: Any) -> StepResult:
        """One optimizer step on one worker: differentiate the loss, update, and apply the updates.

        If the step is skipped, the model's state is rolled back to its value before the step.
        """
        params, old_model_states, state = carry
        grads, aux, loss, model_states, weight, _ = self.objective.evaluate(setup, carry, batch)
        grads = self.exchange_gradients(setup, grads, state)
        updates, state = self.update(Gradient(grads, loss, weight), state, params, extra)
        params = apply_updates(params, updates)
        return Carry(params, rollback(state, model_states, old_model_states), state), loss, aux

    def update(self, gradient: Gradient, state: Any, params: Tree, extra: Any) -> tuple[Tree, Any]:
        """Call the transform's `update`, with the loss and the batch's weight as extras."""
        # optax's stages call the loss `value`. The caller's extra arguments take precedence.
        defaults = {"loss": gradient.loss, "value": gradient.loss}
        if gradient.weight is not None:
            defaults["batch_weight"] = gradient.weight
        extra = defaults | without_static(extra)
        return self.transform_for(state).update(gradient.grads, state, params, **extra)

    def _compile(self, donates: bool, shardings: Any) -> Callable[..., Any]:
        """The jitted step. It takes the carry as a flat list, so that its leaves can be donated."""

        def step(plan: Any, blueprint: Blueprint, structure: Any, leaves: Any, *rest: Any) -> Any:
            carry, (batch, extra) = structure.unflatten(leaves), rest
            self.check_arguments(carry, extra)
            carry, loss, aux = self.traced_step(plan, blueprint, carry, batch, extra, self.one_step)
            return tuple(jax.tree.leaves(carry)), loss, aux

        options: dict[str, Any] = {"out_shardings": (shardings, None, None)} if shardings else {}
        donated = (3,) if donates else ()
        return jax.jit(step, static_argnums=(0, 1, 2), donate_argnums=donated, **options)

    def named_extras(self) -> set[str]:
        """The extra arguments that the guard or some stage reads by name."""
        named = (stage.reads for stage in walk(self.stage))
        return {"loss", "batch_weight"}.union(*named)

    def check_arguments(self, carry: Carry, extra: dict[str, Any]) -> None:
        """Refuse model state among the parameters, and an extra argument that would be ignored."""
        check_only_parameters(self.call, carry.params)
        unread = sorted(extra.keys() - self.named_extras())
        if unread and not any(stage.takes_any for stage in walk(self.stage)):
            raise TypeError(
                f"{self.call}: step got {unread[0]}, which no stage of tx reads. Extra arguments "
                "go to update. What loss_fn needs belongs in the batch."
            )

    def _check_not_donated(self, leaves: list[Any]) -> None:
        """Refuse arrays that an earlier step has donated.

        To keep the check cheap, only two leaves are read: the first of the parameters and the last
        of the optimizer state.
        """
        ends = (x for x in (*leaves[:1], *leaves[-1:]) if isinstance(x, jax.Array))
        if any(x.is_deleted() for x in ends):
            raise ValueError(
                f"{self.call}: these parameters or this state were donated to an earlier step, and "
                "are gone. Go on with what the step returned, or pass donate=False to keep them."
            )

    def _stop_if_stuck(
        self, plan: Any, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> None:
        """If the run is stuck, raise an error that holds what `explain` and `diagnose` find."""
        if not (self.patience and self.is_stuck(carry.state, self.patience)):
            return

        def rerun(params: Tree, variables: Tree, model_state: Tree, state: Any, batch: Tree) -> Any:
            carry = Carry(params, (variables, model_state), state)
            return self.traced_step(plan, blueprint, carry, batch, extra, self.one_step)

        causes = [explain(carry.state, carry.params)]
        # The stop must be reported even for a program that `diagnose` cannot follow.
        with contextlib.suppress(*REFUSALS):
            found = diagnose(rerun, carry.params, *carry.model_states, carry.state, batch)
            if not found.finite:
                causes.append(str(found))
        raise RuntimeError(
            f"{self.call}: the last {self.patience} steps were all skipped, so the run is stuck. "
            "The arguments of this call are untouched. To go on through long runs of skips, raise "
            "patience or pass patience=None.\n\n" + "\n\n".join(causes)
        )
