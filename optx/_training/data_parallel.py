"""`data_parallel`: a training step in which each worker computes a separate gradient."""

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
from optx._training.trainer import StepBody, StepResult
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
    """Build a training step in which each worker along a mesh axis computes a separate gradient.

    Use it if `tx` compresses the gradients with `dgc`, or if the loss calls collectives such as
    `jax.lax.pmean`. For ordinary data parallelism, `train_step` with a sharded batch is enough.

    The rows of the batch are divided among the workers. Each worker differentiates `loss_fn` on its
    rows, and draws different random numbers from the others. The gradients are exchanged once in
    each step: by the `dgc` in `tx` if there is one, and otherwise as a plain mean. After a step,
    floating-point model state is the mean over the workers, while integers and random keys are
    taken from the first worker. In all other ways the step behaves like that of `train_step`.

    Args:
        loss_fn: `loss_fn(model, batch)` returns the mean loss over one worker's rows, as for
            `train_step`. It may use collectives over `axis_name`.
        tx: Any transform. If it contains no `optx.chain`, it is wrapped in one, so that bad steps
            are skipped.
        mesh: A `jax.sharding.Mesh` with any number of axes, in one process or in several.
        has_aux: Whether `loss_fn` also returns auxiliary output.
        axis_name: The mesh axis along which the workers lie. It is needed only if the mesh has
            several axes. A worker is then a group of devices, and the parameters keep their
            sharding over the other axes.
        has_state: Whether the model's state is a separate argument, as for `train_step`.
        micro_batches: The number of parts into which each worker splits its rows. They run one at a
            time.
        batch_weight: A function from a micro-batch to the number of items that its loss averages
            over, as for `train_step`. The workers are weighted by it too.
        donate: Whether the step reuses the memory of its arguments, as for `train_step`.
        patience: After this many skipped steps in a row, the step raises a `RuntimeError`, as for
            `train_step`.

    Returns:
        A pair of functions `init` and `step`, which are called like those of `train_step`. The
        leaves of the state that `per_worker` marks have a leading axis for the workers. Each leaf
        of `aux` has a row for each micro-batch of each worker.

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
    """The trainer of `data_parallel`, whose workers exchange their gradients in every step."""

    def on_worker(
        self,
        workers: Workers,
        blueprint: Blueprint,
        carry: Carry,
        batch: Tree,
        extra: Any,
        body: StepBody,
    ) -> StepResult:
        setup = self.loss_setup(blueprint, carry.params, workers=workers, worker=workers.number())
        return body(setup, carry, batch, extra)

    def exchange_gradients(self, setup: LossSetup, grads: Tree, state: Any) -> Tree:
        if workers_differ(state):  # A `dgc` in the transform does the exchange.
            return grads
        return jax.tree.map(lambda g: setup.workers.mean(widen(g)), grads)
