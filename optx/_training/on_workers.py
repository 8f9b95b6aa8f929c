"""What `data_parallel` and `local_steps` share: a state on the mesh, and a step on each worker."""

from typing import Any

import jax
from jax.core import Tracer

from optx._base.trees import Tree, overlay, paths
from optx._core.protocol import Transform
from optx._exchange.by_shard import known_layouts
from optx._exchange.shards import Shards
from optx._exchange.workers import Workers, per_worker, workers_differ
from optx._training.batches import check_rows, rows_of, shared_of
from optx._training.models import Blueprint
from optx._training.objective import Carry, Objective
from optx._training.team import Layouts, Team, with_worker_axis, without_worker_axis
from optx._training.trainer import Result, Trainer


class OnWorkers(Trainer):
    """A subclass writes `on_worker`, and `worker_state` if that is not the transform's.

    Attributes:
        row_axis: The axis of the batch that is dealt out among the workers.
    """

    row_axis = 0

    def __init__(
        self, objective: Objective, tx: Transform, donate: bool, patience: Any, team: Team
    ) -> None:
        super().__init__(objective, tx, donate, patience)
        self.team, self.mesh = team, team.mesh
        self._compiled_init = jax.jit(self._init, static_argnums=0)

    def worker_state(self, params: Tree) -> Any:
        return self.guarded_state(params)

    def on_worker(
        self, workers: Workers, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> Result:
        """The step of one worker. Its loss is the same on all, and its aux is its own."""
        raise NotImplementedError

    def selects_in_shards(self, state: Any) -> bool:
        """Whether the step holds a `dgc`, which must know how the parameters are sharded."""
        return workers_differ(state)

    def first_state(self, params: Tree) -> Any:
        team, layouts = self.team, self.team.layouts(params)
        return self._compiled_init(
            layouts, team.placed(params, lambda: team.param_shardings(params, layouts))
        )

    def shardings(self, params: Tree, spread_over: str | None) -> Any:
        if spread_over is not None:
            raise ValueError(
                f"state_shardings: under {self.call} each worker updates the whole state, so it "
                "cannot be spread. Leave spread_over out, or use train_step."
            )
        layouts = self.team.layouts(params)
        return self.team.state_shardings(jax.eval_shape(self.first_state, params), params, layouts)

    def arranged(self, carry: Carry, batch: Tree) -> tuple[Carry, Tree, Layouts | None, None]:
        (params, model_states, state), team = carry, self.team
        layouts = team.layouts(params)
        check_rows(self.call, batch, team.size, self.objective.micro_batches, self.row_axis)
        team.check_state(state)
        if layouts is None and self.selects_in_shards(state):
            raise ValueError(
                f"{self.call}: dgc selects in each shard, but under jit an automatic mesh does "
                "not show how the parameters are sharded. First call init(params) or "
                "optx.state_shardings(init, params) outside jit."
            )
        params = team.placed(params, lambda: team.param_shardings(params, layouts))
        model_states = team.placed(model_states, lambda: team.param_shardings(model_states, None))
        state = team.placed(state, lambda: team.state_shardings(state, params, layouts))
        # jit moves the rest of the batch by itself, but refuses what is committed to other devices.
        is_committed = lambda x: not isinstance(x, Tracer) and getattr(x, "committed", False)
        committed = lambda tree: jax.tree.map(lambda x: x if is_committed(x) else None, tree)
        rows, shared = committed(rows_of(batch)), committed(shared_of(batch))
        batch = overlay(
            batch, team.placed(rows, lambda: team.batch_shardings(rows, 1, self.row_axis))
        )
        batch = overlay(batch, team.placed(shared, lambda: team.own_shardings(shared)))
        return Carry(params, model_states, state), batch, layouts, None

    def traced_step(
        self, plan: Layouts | None, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> Result:
        (params, model_states, state), team, layouts = carry, self.team, plan
        marks = per_worker(state)

        def local(carry: Carry, rows: Tree, shared: Tree, extra: Any) -> Result:
            carry = carry._replace(state=without_worker_axis(marks, carry.state))
            with Shards().in_force():  # A worker has whole leaves, as far as sums are concerned.
                workers = Workers.along(self.call, team.axis)
                carry, loss, aux = self.on_worker(
                    workers, blueprint, carry, overlay(rows, shared), extra
                )
            return carry._replace(state=with_worker_axis(marks, carry.state)), loss, aux

        homes = team.param_shardings(params, layouts), team.state_shardings(state, params, layouts)
        params, state = team.typed((params, state), homes)
        alike = model_states, shared_of(batch), extra
        model_states, shared, extra = team.typed(alike, team.own_shardings(alike))
        rows, parts = rows_of(batch), self.objective.micro_batches
        rows = team.typed(rows, team.batch_shardings(rows, parts, self.row_axis))
        by_rows, of_carry = (
            jax.P(*[None] * self.row_axis, team.axis),
            Carry(False, (False, False), marks),
        )
        step = team.mapped(local, (of_carry, by_rows, False, False), (of_carry, False, by_rows))
        with known_layouts(tuple(zip(paths(params), layouts or (), strict=False))):
            carry, loss, aux = step(Carry(params, model_states, state), rows, shared, extra)
        if layouts:
            params, state = team.constrained((carry.params, carry.state), homes)
            carry = carry._replace(params=params, state=state)
        return carry, loss, aux

    def _init(self, layouts: Layouts | None, params: Tree) -> Any:
        team, marks = self.team, per_worker(jax.eval_shape(self.worker_state, params))
        local = lambda params: with_worker_axis(marks, self.worker_state(params))
        params = team.typed(params, team.param_shardings(params, layouts))
        state = team.mapped(local, (False,), marks)(params)
        if not layouts:
            return state
        return team.constrained(state, team.state_shardings(state, params, layouts))
