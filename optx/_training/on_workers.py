"""The base class of `data_parallel` and `local_steps`, which run a step on each worker.

The step is a `shard_map` over the workers' axis of the mesh. Outside it, a leaf of the state that
differs between the workers has a leading axis with one row for each. Inside it, that axis is
removed, so the transform sees an ordinary state.
"""

from typing import Any

import jax
from jax.core import Tracer

from optx._base.trees import Tree, overlay, paths
from optx._core.protocol import Transform
from optx._exchange.by_shard import known_layouts
from optx._exchange.shards import Shards
from optx._exchange.workers import Workers, per_worker, workers_differ
from optx._training.batches import check_rows, row_leaves, shared_leaves
from optx._training.models import Blueprint
from optx._training.objective import Carry, Objective
from optx._training.trainer import StepBody, StepResult, Trainer
from optx._training.worker_mesh import Layouts, WorkerMesh, with_worker_axis, without_worker_axis


class OnWorkers(Trainer):
    """A trainer whose step runs once on each worker of a mesh.

    A subclass implements `on_worker`. It overrides `worker_state` if a worker holds more than the
    state of the transform.

    Attributes:
        row_axis: The axis of the batch that is divided among the workers.
    """

    row_axis = 0

    def __init__(
        self,
        objective: Objective,
        tx: Transform,
        donate: bool,
        patience: Any,
        worker_mesh: WorkerMesh,
    ) -> None:
        super().__init__(objective, tx, donate, patience)
        self.worker_mesh, self.mesh = worker_mesh, worker_mesh.mesh
        self._compiled_init = jax.jit(self._init, static_argnums=0)

    def worker_state(self, params: Tree) -> Any:
        """The initial state of one worker, without a worker axis."""
        return self.guarded_state(params)

    def on_worker(
        self,
        workers: Workers,
        blueprint: Blueprint,
        carry: Carry,
        batch: Tree,
        extra: Any,
        body: StepBody,
    ) -> StepResult:
        """The step of one worker. All workers must return the same loss, but not the same aux."""
        raise NotImplementedError

    def selects_in_shards(self, state: Any) -> bool:
        """Whether the step has a `dgc`, which selects entries in each shard of a parameter."""
        return workers_differ(state)

    def initial_state(self, params: Tree) -> Any:
        mesh = self.worker_mesh
        layouts = mesh.layouts(params)
        params = mesh.placed(params, lambda: mesh.param_shardings(params, layouts))
        return self._compiled_init(layouts, params)

    def shardings(self, params: Tree, spread_over: str | None) -> Any:
        if spread_over is not None:
            raise ValueError(
                f"state_shardings: under {self.call} each worker updates the whole state, so it "
                "cannot be spread. Leave spread_over out, or use train_step."
            )
        layouts = self.worker_mesh.layouts(params)
        state = jax.eval_shape(self.initial_state, params)
        return self.worker_mesh.state_shardings(state, params, layouts)

    def place_arguments(
        self, carry: Carry, batch: Tree
    ) -> tuple[Carry, Tree, Layouts | None, None]:
        params, model_states, state = carry
        mesh = self.worker_mesh
        layouts = mesh.layouts(params)
        check_rows(self.call, batch, mesh.size, self.objective.micro_batches, self.row_axis)
        mesh.check_state(state)
        if layouts is None and self.selects_in_shards(state):
            raise ValueError(
                f"{self.call}: dgc selects in each shard, but under jit an automatic mesh does "
                "not show how the parameters are sharded. First call init(params) or "
                "optx.state_shardings(init, params) outside jit."
            )
        params = mesh.placed(params, lambda: mesh.param_shardings(params, layouts))
        model_states = mesh.placed(model_states, lambda: mesh.param_shardings(model_states, None))
        state = mesh.placed(state, lambda: mesh.state_shardings(state, params, layouts))
        # jit moves an uncommitted batch by itself, but refuses one that is committed to other
        # devices. So only the committed leaves of the batch are moved here.
        is_committed = lambda x: not isinstance(x, Tracer) and getattr(x, "committed", False)
        committed = lambda tree: jax.tree.map(lambda x: x if is_committed(x) else None, tree)
        rows, shared = committed(row_leaves(batch)), committed(shared_leaves(batch))
        rows = mesh.placed(rows, lambda: mesh.batch_shardings(rows, 1, self.row_axis))
        batch = overlay(batch, rows)
        batch = overlay(batch, mesh.placed(shared, lambda: mesh.replicated_shardings(shared)))
        return Carry(params, model_states, state), batch, layouts, None

    def traced_step(
        self,
        plan: Layouts | None,
        blueprint: Blueprint,
        carry: Carry,
        batch: Tree,
        extra: Any,
        body: StepBody,
    ) -> StepResult:
        params, model_states, state = carry
        mesh, layouts = self.worker_mesh, plan
        is_per_worker = per_worker(state)

        def local(carry: Carry, rows: Tree, shared: Tree, extra: Any) -> StepResult:
            carry = carry._replace(state=without_worker_axis(is_per_worker, carry.state))
            # JAX shards the work within a worker, so a sum over a leaf needs no `psum`.
            with Shards().declared_to_inner_transforms():
                workers = Workers.along(self.call, mesh.axis)
                carry, loss, aux = self.on_worker(
                    workers, blueprint, carry, overlay(rows, shared), extra, body
                )
            return carry._replace(state=with_worker_axis(is_per_worker, carry.state)), loss, aux

        shardings = (
            mesh.param_shardings(params, layouts),
            mesh.state_shardings(state, params, layouts),
        )
        params, state = mesh.typed((params, state), shardings)
        same_on_all = model_states, shared_leaves(batch), extra
        replicated = mesh.replicated_shardings(same_on_all)
        model_states, shared, extra = mesh.typed(same_on_all, replicated)
        rows, parts = row_leaves(batch), self.objective.micro_batches
        rows = mesh.typed(rows, mesh.batch_shardings(rows, parts, self.row_axis))
        # In these specs, True means one row for each worker, and False the same value on all.
        row_spec = jax.P(*[None] * self.row_axis, mesh.axis)
        carry_specs = Carry(False, (False, False), is_per_worker)
        in_specs = carry_specs, row_spec, False, False
        step = mesh.mapped(local, in_specs, (carry_specs, False, row_spec))
        with known_layouts(tuple(zip(paths(params), layouts or (), strict=False))):
            carry, loss, aux = step(Carry(params, model_states, state), rows, shared, extra)
        if layouts:
            params, state = mesh.constrained((carry.params, carry.state), shardings)
            carry = carry._replace(params=params, state=state)
        return carry, loss, aux

    def _init(self, layouts: Layouts | None, params: Tree) -> Any:
        """Make the initial state on each worker. This runs under `jit`."""
        mesh = self.worker_mesh
        is_per_worker = per_worker(jax.eval_shape(self.worker_state, params))
        local = lambda params: with_worker_axis(is_per_worker, self.worker_state(params))
        params = mesh.typed(params, mesh.param_shardings(params, layouts))
        state = mesh.mapped(local, (False,), is_per_worker)(params)
        if not layouts:
            return state
        return mesh.constrained(state, mesh.state_shardings(state, params, layouts))
