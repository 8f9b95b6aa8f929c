"""A training step over a mesh of workers."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from optx._base.numerics import widen
from optx._base.trees import Tree
from optx._core import placement
from optx._core.protocol import Transform
from optx._exchange.workers import Workers, workers_differ
from optx._training.models import Blueprint
from optx._training.objective import Carry, LossSetup, Objective
from optx._training.on_workers import OnWorkers
from optx._training.trainer import StepResult
from optx._training.worker_mesh import WorkerMesh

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
    donate: bool = False,
    patience: int | None = 100,
) -> tuple[Callable[[Tree], Any], Callable[..., tuple[Any, ...]]]:
    """Like `train_step`, but each worker along one axis of `mesh` has a gradient of its own.

    Use it to exchange gradients by a `dgc`, or if the loss has collectives. Each worker
    differentiates `loss_fn` on its part of the batch, and draws its own random numbers. The
    gradients are exchanged once a step, by a `dgc` in `tx` or else densely. After a step, floating
    model state is the workers' mean, and integers and keys are the first worker's.

    Args:
        loss_fn: As for `train_step`. It may use collectives over `axis_name`.
        tx: Any transform. If it holds no `chain`, it is put in one, so that bad steps are skipped.
        mesh: A mesh of any number of axes, in one process or in several.
        has_aux: As for `train_step`.
        axis_name: The workers' axis, if the mesh has several. A worker is then a group of devices,
            and the parameters keep their sharding over the other axes.
        has_state: As for `train_step`.
        micro_batches: Into how many parts each worker splits its rows, to run one at a time.
        batch_weight: As for `train_step`. It weighs the workers too.
        donate: As for `train_step`.
        patience: As for `train_step`.

    Returns:
        `init` and `step`, as for `train_step`. The leaves of the state that `per_worker` marks have
        a leading worker axis, and `aux` has a row for each micro-batch of each worker.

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
    trainer = _EveryStep(objective, tx, donate, patience, WorkerMesh(_CALL, mesh, axis_name))
    placement.check_axis(_CALL, trainer.stage, trainer.worker_mesh.axis)
    return trainer.functions()


class _EveryStep(OnWorkers):
    def on_worker(
        self, workers: Workers, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> StepResult:
        setup = self.loss_setup(blueprint, carry.params, workers=workers, worker=workers.number())
        return self.one_step(setup, carry, batch, extra)

    def exchange_gradients(self, setup: LossSetup, grads: Tree, state: Any) -> Tree:
        if workers_differ(state):  # A `dgc` in the transform does the exchange.
            return grads
        return jax.tree.map(lambda g: setup.workers.mean(widen(g)), grads)
