"""A training step over a mesh of workers."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from optx._base.facts import facts_of
from optx._base.numerics import widen
from optx._base.trees import Tree, trainable
from optx._core import placement
from optx._core.apply import apply_updates
from optx._core.entry import as_stage, is_guarded
from optx._core.protocol import Stage, Transform
from optx._core.record import GuardState, with_record
from optx._core.rollback import rollback
from optx._exchange.workers import Workers, workers_differ
from optx._training.gradients import Objective
from optx._training.team import Team
from optx._training.trainer import Trainer, in_chain, named_extras, whole_step

_CALL = "data_parallel"


def data_parallel(
    loss_fn: Callable[..., Any],
    tx: Transform,
    mesh: Mesh,
    *,
    has_aux: bool = False,
    axis_name: str | None = None,
    has_state: bool = False,
    micro_batches: int = 1,
    batch_weight: Callable[[Tree], Any] | None = None,
) -> tuple[Callable[[Tree], Any], Callable[..., tuple[Any, ...]]]:
    """Train on the workers along one axis of `mesh`, in one process or in several.

    Each worker differentiates `loss_fn` on its part of the batch, under the loss scale if `tx` has
    one. The gradients are exchanged once a step, by a `dgc` in `tx` or else densely. If a stage of
    `tx` names `loss`, as a gate may, then `update` gets the mean loss under that name.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss, or `(loss, aux)` with `has_aux`.
        tx: Any transform. If it holds no `chain`, it is put in one, so that bad steps are skipped.
        mesh: A mesh of any number of axes.
        has_aux: Whether `loss_fn` also returns auxiliary output.
        axis_name: The workers' axis, if the mesh has several. A worker is then a group of devices,
            and the parameters keep their sharding over the other axes.
        has_state: Whether the model has state, such as BatchNorm statistics. Then
            `loss_fn(params, model_state, batch)` returns `(loss, model_state)`, or
            `(loss, (model_state, aux))`. It is averaged over the workers and the micro-batches,
            and goes through `rollback`.
        micro_batches: Into how many parts each worker splits its rows, to run one at a time.
        batch_weight: A function from a micro-batch to the number that its loss is a mean over, such
            as its tokens. The step then equals one on the whole batch. By default all weigh alike.
            `update` gets the whole batch's as `batch_weight`, and skips a batch of weight 0.

    Returns:
        `init(params) -> state`, where the leaves that `per_worker` marks have a leading worker
        axis, and `step(params, state, batch, **extra) -> (params, state, loss)`. With `has_state`,
        `step` takes and returns `model_state` after `params`. Every leaf of the batch, PRNG keys
        included, is split on its first axis, and `extra` goes to `update`. With `has_aux` the loss
        is `(loss, aux)`, and `aux` has a row for each micro-batch of each worker. `step` is
        compiled, and donates nothing unless you wrap it in `jax.jit(step, donate_argnums=(0, 1))`.

    Examples:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], ("workers",))
        >>> tx = optx.chain(optx.dgc(axis_name="workers"), optx.sgd(0.5))
        >>> init, step = optx.data_parallel(lambda w, x: jnp.mean(w * x), tx, mesh)
        >>> w = jnp.ones(())
        >>> w, state, loss = step(w, init(w), jnp.array([1.0, 3.0]))
        >>> float(w), float(loss)
        (0.0, 2.0)
    """
    objective = Objective(_CALL, loss_fn, has_aux, has_state, micro_batches, batch_weight)
    objective = objective.checked("loss_fn, tx, mesh")
    team, stage = Team(_CALL, mesh, axis_name), as_stage(_CALL, "tx", tx)
    placement.check_axis(_CALL, stage, team.axis)
    trainer = _EveryStep(objective, tx, stage, team)
    return trainer.init, trainer.step_with_state if has_state else trainer.step


class _EveryStep(Trainer):
    def __init__(self, objective: Objective, tx: Transform, stage: Stage, team: Team) -> None:
        super().__init__(objective, whole_step(in_chain(stage)), team)
        self.given, self.named = tx, named_extras(stage)
        self.adds_guard = not is_guarded(stage)
        self.takes_any = any(held.takes_any for held in stage.walk())

    def step(self, params: Tree, state: Any, batch: Tree, **extra: Any) -> tuple[Tree, Any, Any]:
        params, _, state, loss = self.step_with_state(params, None, state, batch, **extra)
        return params, state, loss

    def step_with_state(
        self, params: Tree, model_state: Tree, state: Any, batch: Tree, **extra: Any
    ) -> tuple[Tree, Tree, Any, Any]:
        if not self.takes_any and (unread := sorted(extra.keys() - self.named)):
            raise TypeError(
                f"data_parallel: step got {unread[0]}, which no stage of tx reads. Extra arguments "
                "go to update. What loss_fn needs belongs in the batch."
            )
        if self.adds_guard and not (isinstance(state, GuardState) or _injects_into_a_chain(state)):
            state = with_record((state,), trainable(params))  # It is the state of `tx` itself.
        params, model_state, state, loss, aux = self.run(params, model_state, state, batch, extra)
        return params, model_state, state, (loss, aux) if self.objective.has_aux else loss

    def first_state(self, params: Tree) -> Any:
        state = self.given.init(params)
        return state if _injects_into_a_chain(state) else self.tx.init(params)

    def transform_for(self, state: Any) -> Transform:
        return self.given if _injects_into_a_chain(state) else self.tx

    def on_worker(
        self, workers: Workers, params: Tree, model_state: Tree, state: Any, batch: Tree, extra: Any
    ) -> tuple[Tree, Tree, Any, Any, Tree]:
        grads, aux, loss, new, weight = self.objective.evaluate(
            workers, params, model_state, state, batch
        )
        if not workers_differ(state):
            grads = jax.tree.map(lambda g: workers.mean(widen(g)), grads)
        offered = {"loss": loss, "batch_weight": weight}
        offered = {name: x for name, x in offered.items() if x is not None}
        updates, state = self.transform_for(state).update(grads, state, params, **offered | extra)
        if self.objective.has_state:
            new = rollback(state, new, model_state)
        return apply_updates(params, updates), new, state, loss, aux


def _injects_into_a_chain(state: Any) -> bool:
    """Whether this is `optax.inject_hyperparams` around a chain, which guards all that it does."""
    return bool(facts_of(state).schedules) and isinstance(state.inner_state, GuardState)
