"""What `train_step`, `data_parallel` and `local_steps` share: the call, and one guarded step.

They differ only in where the arrays lie, and in how workers exchange.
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
from optx._inspect.diagnose import diagnose
from optx._inspect.explain import explain
from optx._training.models import (
    Blueprint,
    check_only_parameters,
    taken_apart,
    with_static,
    without_static,
)
from optx._training.objective import Carry, Objective, Setting
from optx._training.runs import Runs, each_used_once

Result = tuple[Carry, jax.Array, Tree]  # What a step has made, its loss and its aux.


class Trainer(BuiltStep):
    """A subclass writes `first_state`, `shardings`, `arranged` and `traced_step`.

    Attributes:
        steps_per_call: How many steps of `tx` one call takes.
    """

    steps_per_call = 1

    def __init__(self, objective: Objective, tx: Transform, donate: bool, patience: Any) -> None:
        super().__init__(objective.call, tx)
        self.objective, check = objective, Check(self.call)
        self.donate = check.flag("donate", donate)
        self.patience = None if patience is None else check.integer("patience", patience, 1, 100)
        self._runs = Runs(self.patience)
        self._compiled = functools.cache(self._compile)

    def functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        return self.init, self.step_with_state if self.objective.has_state else self.step

    def first_state(self, params: Tree) -> Any:
        """The state for `params`, in its place on the devices."""
        raise NotImplementedError

    def arranged(self, carry: Carry, batch: Tree) -> tuple[Carry, Tree, Hashable, Any]:
        """The arguments in their places, a plan for `traced_step`, and the carry's shardings.

        The shardings are a tuple with an entry for each leaf, or None to leave them to XLA.
        """
        raise NotImplementedError

    def traced_step(
        self, plan: Any, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> Result:
        raise NotImplementedError

    def is_stuck(self, state: Any, patience: int) -> bool:
        return bool(guard_state(self.call, state).record.consecutive_skipped >= patience)

    def init(self, params: Any) -> Any:
        params = taken_apart(params).params
        check_only_parameters(self.call, params)
        return self.first_state(params)

    def step(self, params: Any, state: Any, batch: Tree, **extra: Any) -> tuple[Any, Any, Any]:
        params, _, state, loss = self.step_with_state(params, None, state, batch, **extra)
        return params, state, loss

    def step_with_state(
        self, params: Any, model_state: Tree, state: Any, batch: Tree, **extra: Any
    ) -> tuple[Any, Tree, Any, Any]:
        parts = taken_apart(params)
        state = self.checked_state(state, parts.params)
        carry = Carry(parts.params, (parts.variables, with_static(model_state)), state)
        carry, batch, plan, shardings = self.arranged(carry, with_static(batch))
        extra = with_static(extra)
        (leaves, structure), inputs = jax.tree.flatten(carry), jax.tree.leaves((batch, extra))
        is_traced = any(isinstance(x, Tracer) for x in leaves + inputs)
        donates, call = self.donate and not is_traced, (plan, parts.blueprint, carry, batch, extra)
        if not is_traced:
            self._check_not_donated(leaves)
            is_known = self._runs.knows(leaves)
            if self._runs.is_due(leaves, self.steps_per_call):
                self._stop_if_stuck(*call)
            leaves = each_used_once(leaves, inputs, not is_known) if donates else leaves
        compiled = self._compiled(donates, shardings)
        leaves, loss, aux = compiled(plan, parts.blueprint, structure, leaves, batch, extra)

        if not isinstance(loss, Tracer):
            self._runs.note(leaves)
        params, (variables, model_state), state = structure.unflatten(leaves)
        if donates and not isinstance(loss, Tracer):  # The old modules would hold deleted arrays.
            model = parts.overwritten(params, variables)
        else:
            model, _ = parts.blueprint.assembled(params, variables)
        loss = (loss, aux) if self.objective.has_aux else loss
        return model, without_static(model_state), state, loss

    def setting(self, blueprint: Blueprint, params: Tree, **rest: Any) -> Setting:
        frozen = self.stage.frozen(floats := trainable(params))
        if frozen and len(frozen) == len(jax.tree.leaves(floats)):
            raise ValueError(
                f"{self.call}: the transform freezes every parameter, so nothing would train. "
                "Check its labels. A function that gives them sees NNX parameters as plain arrays."
            )
        return Setting(blueprint, frozen, **rest)

    def exchanged(self, setting: Setting, grads: Tree, state: Any) -> Tree:
        """The gradients as `update` should get them."""
        return grads

    def one_step(self, setting: Setting, carry: Carry, batch: Tree, extra: Any) -> Result:
        """The gradient, the guarded update and the model's state, on one worker."""
        params, old, state = carry
        grads, aux, loss, new, weight = self.objective.evaluate(setting, carry, batch)
        offered = {
            "loss": loss,
            "value": loss,
            **({} if weight is None else {"batch_weight": weight}),
        }
        grads, extra = self.exchanged(setting, grads, state), offered | without_static(extra)
        updates, state = self.transform_for(state).update(grads, state, params, **extra)
        return Carry(apply_updates(params, updates), rollback(state, new, old), state), loss, aux

    def _compile(self, donates: bool, shardings: Any) -> Callable[..., Any]:
        def step(plan: Any, blueprint: Blueprint, structure: Any, leaves: Any, *rest: Any) -> Any:
            carry, (batch, extra) = structure.unflatten(leaves), rest
            check_only_parameters(self.call, carry.params)
            self._check_extras(extra)
            carry, loss, aux = self.traced_step(plan, blueprint, carry, batch, extra)
            return tuple(jax.tree.leaves(carry)), loss, aux

        options: dict[str, Any] = {"out_shardings": (shardings, None, None)} if shardings else {}
        return jax.jit(step, static_argnums=(0, 1, 2), donate_argnums=(3,) * donates, **options)

    def _check_extras(self, extra: dict[str, Any]) -> None:
        stages = list(self.stage.walk())
        named = {"loss", "batch_weight"}.union(*(held.named_extras() for held in stages))
        if not any(held.takes_any for held in stages) and (unread := sorted(extra.keys() - named)):
            raise TypeError(
                f"{self.call}: step got {unread[0]}, which no stage of tx reads. Extra arguments "
                "go to update. What loss_fn needs belongs in the batch."
            )

    def _check_not_donated(self, leaves: list[Any]) -> None:
        ends = (x for x in (*leaves[:1], *leaves[-1:]) if isinstance(x, jax.Array))
        if any(x.is_deleted() for x in ends):
            raise ValueError(
                f"{self.call}: these parameters or this state were donated to an earlier step, and "
                "are gone. Go on with what the step returned, or pass donate=False to keep them."
            )

    def _stop_if_stuck(
        self, plan: Any, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> None:
        if not (self.patience and self.is_stuck(carry.state, self.patience)):
            return

        def again(params: Tree, variables: Tree, model_state: Tree, state: Any, batch: Tree) -> Any:
            carry = Carry(params, (variables, model_state), state)
            return self.traced_step(plan, blueprint, carry, batch, extra)

        causes = [explain(carry.state, carry.params)]
        # The stop must be reported even for a program that `diagnose` cannot follow.
        with contextlib.suppress(*REFUSALS):
            if not (
                found := diagnose(again, carry.params, *carry.model_states, carry.state, batch)
            ).finite:
                causes.append(str(found))
        raise RuntimeError(
            f"{self.call}: the last {self.patience} steps were all skipped, so the run is stuck. "
            "The arguments of this call are untouched. To go on through long runs of skips, raise "
            "patience or pass patience=None.\n\n" + "\n\n".join(causes)
        )
