"""What `data_parallel` and `local_steps` share: a state on the mesh, and a step on each worker."""

import contextlib
import inspect
from typing import Any

import jax
from jax.core import Tracer

from optx._base.trees import Tree, overlay, paths
from optx._core.chain import Chain, WholeStep
from optx._core.entry import as_stage, is_guarded, transformation
from optx._core.protocol import EmptyState, Stage, Transform
from optx._core.record import GuardState
from optx._exchange.by_shard import known_layouts
from optx._exchange.shards import Shards
from optx._exchange.workers import Workers, per_worker, workers_differ
from optx._training.gradients import Objective
from optx._training.team import Layouts, Team, with_worker_axis, without_worker_axis


class Trainer:
    """A subclass writes `first_state` and `on_worker`, both for one worker, and a `step`.

    Attributes:
        tx: The transform that gets the gradients of the loss.
        row_axis: The axis of the batch that is dealt out among the workers.
        checks_types: Whether JAX tracks which values differ between the workers.
    """

    row_axis, checks_types = 0, True

    def __init__(self, objective: Objective, tx: Transform, team: Team) -> None:
        self.objective, self.tx, self.team = objective, tx, team
        self.compiled_init = jax.jit(self._init, static_argnums=0)
        self.compiled_step = jax.jit(self._step, static_argnums=(0, 1))

    def first_state(self, params: Tree) -> Any:
        raise NotImplementedError

    def on_worker(
        self, workers: Workers, params: Tree, model_state: Tree, state: Any, batch: Tree, extra: Any
    ) -> tuple[Tree, Tree, Any, Any, Tree]:
        """The new parameters, model state and state, the shared loss, and this worker's own aux."""
        raise NotImplementedError

    def transform_for(self, state: Any) -> Transform:
        """The transform that steps `state`."""
        return self.tx

    def selects_in_shards(self, state: Any) -> bool:
        """Whether the step holds a `dgc`, which must know how the parameters are sharded."""
        return workers_differ(state)

    def init(self, params: Tree) -> Any:
        team, layouts = self.team, self.team.layouts(params)
        return self.compiled_init(
            layouts, team.placed(params, lambda: team.param_shardings(params, layouts))
        )

    def run(
        self, params: Tree, model_state: Tree, state: Any, batch: Tree, extra: dict[str, Any]
    ) -> tuple[Tree, Tree, Any, Any, Tree]:
        """`on_worker` on every worker, once the arguments are checked and on the mesh."""
        team, layouts = self.team, self.team.layouts(params)
        team.check_batch(batch, self.objective.micro_batches, self.row_axis)
        team.check_state(state)
        if layouts is None and self.selects_in_shards(state):
            raise ValueError(
                f"{team.call}: dgc selects in each shard, but under jit an automatic mesh does "
                "not show how the parameters are sharded. First call init(params) or "
                "optx.state_shardings(init, params) outside jit."
            )
        params = team.placed(params, lambda: team.param_shardings(params, layouts))
        model_state = team.placed(model_state, lambda: team.param_shardings(model_state, None))
        state = team.placed(state, lambda: team.state_shardings(state, params, layouts))
        # jit moves the rest of the batch by itself, but refuses what is committed to other devices.
        is_committed = lambda x: not isinstance(x, Tracer) and getattr(x, "committed", False)
        stuck = jax.tree.map(lambda x: x if is_committed(x) else None, batch)
        moved = team.placed(stuck, lambda: team.batch_shardings(stuck, 1, self.row_axis))
        # A string or a function among the extra arguments cannot be traced.
        leaves, structure = jax.tree.flatten(extra)
        is_array = lambda x: hasattr(x, "dtype") or isinstance(x, int | float | complex)
        static = structure, tuple(None if is_array(x) else x for x in leaves)
        arrays = [x if is_array(x) else None for x in leaves]
        batch = overlay(batch, moved)
        return self.compiled_step(layouts, static, params, model_state, state, batch, arrays)

    def _init(self, layouts: Layouts | None, params: Tree) -> Any:
        team, marks = self.team, per_worker(jax.eval_shape(self.first_state, params))
        local = lambda params: with_worker_axis(marks, self.first_state(params))
        params = team.typed(params, team.param_shardings(params, layouts))
        state = team.mapped(local, (False,), marks)(params)
        if not layouts:
            return state
        return team.constrained(state, team.state_shardings(state, params, layouts))

    def _step(
        self,
        layouts: Layouts | None,
        static: Any,
        params: Tree,
        model_state: Tree,
        state: Any,
        batch: Tree,
        arrays: list[Any],
    ) -> tuple[Tree, Tree, Any, Any, Tree]:
        team, marks, (structure, fixed) = self.team, per_worker(state), static

        def local(params: Tree, model_state: Tree, state: Any, batch: Tree, arrays: Any) -> Any:
            leaves = (b if a is None else a for a, b in zip(arrays, fixed, strict=True))
            own, extra = without_worker_axis(marks, state), structure.unflatten(leaves)
            workers = Workers.along(team.call, team.axis)
            with Shards().in_force():  # A worker has whole leaves, as far as sums are concerned.
                params, model_state, own, *rest = self.on_worker(
                    workers, params, model_state, own, batch, extra
                )
            return params, model_state, with_worker_axis(marks, own), *rest

        homes = team.param_shardings(params, layouts), team.state_shardings(state, params, layouts)
        params, state = team.typed((params, state), homes)
        model_state, arrays = team.typed(
            shared := (model_state, arrays), team.own_shardings(shared)
        )
        batch = team.typed(
            batch, team.batch_shardings(batch, self.objective.micro_batches, self.row_axis)
        )
        rows = jax.P(*[None] * self.row_axis, team.axis)
        ins, outs = (False, False, marks, rows, False), (False, False, marks, False, rows)
        args = params, model_state, state, batch, arrays
        with known_layouts(tuple(zip(paths(params), layouts or (), strict=False))):
            results = None
            # JAX's check of which values differ between workers refuses a loop that starts from
            # constants, as every RNN does. Such a loss is right without the check. A TypeError
            # that the check did not cause is raised again by the second trace.
            with contextlib.suppress(TypeError):
                results = self.checks_types and team.mapped(local, ins, outs)(*args)
            results = results or team.mapped(local, ins, outs, typed=False)(*args)
        params, model_state, state, loss, aux = results
        if layouts:
            params, state = team.constrained((params, state), homes)
        return params, model_state, state, loss, aux


def trainer_of(function: Any) -> Trainer | None:
    """The trainer that returned `function` as its `init` or its `step`, if any did."""
    owner = getattr(inspect.unwrap(function), "__self__", None)  # It may have been jitted.
    return owner if isinstance(owner, Trainer) else None


def state_in(holder: Any) -> Any:
    """The optimizer's state within a Flax `TrainState` or `nnx.Optimizer`, or else `holder`."""
    return holder.opt_state if hasattr(holder, "tx") else holder


def staged(call: str, name: str, tx: Any, state: Any) -> tuple[Stage, Any]:
    """The stage behind a transform or a trainer's `init`, and its part of a `state` that fits."""
    trainer = trainer_of(tx)
    stage = as_stage(call, name, trainer.transform_for(state) if trainer else tx)
    if isinstance(state, GuardState):  # `data_parallel` or `decorate` may have added the guard.
        stage, state = in_chain(stage) if type(state.inner) is tuple else stage, state.inner

    def check(stage: Stage, state: Any) -> None:
        fits = stage.state_type is EmptyState or isinstance(state, stage.state_type)
        try:
            held = list(stage.inner_states(state)) if fits else None
        except (KeyError, ValueError):  # The state has other groups, or another number of stages.
            held = None
        if held is None:
            raise TypeError(
                f"{call}: this is not the state of {name}, since it has a {type(state).__name__} "
                f"that does not fit {stage.name}. Check the order of the arguments."
            )
        for _, child, own in held:
            check(child, own)

    check(stage, state)
    return stage, state


def in_chain(stage: Stage) -> Stage:
    return stage if is_guarded(stage) else Chain((stage,))


def whole_step(stage: Stage) -> Transform:
    return transformation(WholeStep(stage))


def named_extras(stage: Stage) -> set[str]:
    """The extra arguments that `stage`, or a stage in it, asks for by name."""
    return {name for held in stage.walk() for name in held.named_extras()}
