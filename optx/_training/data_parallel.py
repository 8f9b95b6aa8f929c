"""A training step over a mesh of workers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.core import Tracer
from jax.sharding import Mesh

from optx._base.checks import Check
from optx._base.numerics import widen
from optx._base.trees import Tree, find, overlay, paths
from optx._core import placement
from optx._core.apply import apply_updates
from optx._core.entry import as_stage
from optx._core.protocol import Stage, Transform
from optx._core.record import GuardState
from optx._core.rollback import rollback
from optx._exchange.by_shard import known_layouts
from optx._exchange.workers import Workers, per_worker, workers_differ
from optx._training.gradients import Objective
from optx._training.team import Layouts, Team, with_worker_axis, without_worker_axis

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
        tx: Any transform.
        mesh: A mesh of any number of axes.
        has_aux: Whether `loss_fn` also returns auxiliary output.
        axis_name: The workers' axis, if the mesh has several. A worker is then a group of devices,
            and the parameters keep their sharding over the other axes.
        has_state: Whether the model has state, such as BatchNorm statistics. Then
            `loss_fn(params, model_state, batch)` returns `(loss, model_state)`, or
            `(loss, (model_state, aux))`. It is averaged over the workers and the micro-batches,
            and rolled back on a skipped step.
        micro_batches: Into how many parts each worker splits its rows, to run one at a time.
        batch_weight: A function from a micro-batch to the number that its loss is a mean over, such
            as its tokens. The step then equals one on the whole batch. By default all weigh alike.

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
    check = Check(_CALL)
    if not callable(loss_fn):
        raise TypeError(
            f"data_parallel: loss_fn must be a function, got a {type(loss_fn).__name__}. "
            "The order is data_parallel(loss_fn, tx, mesh)."
        )
    if not (batch_weight is None or callable(batch_weight)):
        example = "lambda batch: batch['mask'].sum()"
        raise TypeError(check.fault("batch_weight", "a function or None", batch_weight, example))
    team, stage = Team(_CALL, mesh, axis_name), as_stage(_CALL, "tx", tx)
    placement.check_axis(_CALL, stage, team.axis)
    flags = check.flag("has_aux", has_aux), check.flag("has_state", has_state)
    parts = check.integer("micro_batches", micro_batches, 1, 4)
    trainer = _Trainer(Objective(_CALL, loss_fn, *flags, parts, batch_weight), tx, stage, team)
    return trainer.init, trainer.step_with_state if has_state else trainer.step


class _Trainer:
    def __init__(self, objective: Objective, tx: Transform, stage: Stage, team: Team) -> None:
        self.objective, self.tx, self.team = objective, tx, team
        self.named = {name for held in stage.walk() for name in held.named_extras()}
        self.takes_any = any(held.takes_any for held in stage.walk())
        self.compiled_init = jax.jit(self._init, static_argnums=0)
        self.compiled_step = jax.jit(self._step, static_argnums=(0, 1))

    def init(self, params: Tree) -> Any:
        team, layouts = self.team, self.team.layouts(params)
        return self.compiled_init(
            layouts, team.placed(params, lambda: team.param_shardings(params, layouts))
        )

    def step(self, params: Tree, state: Any, batch: Tree, **extra: Any) -> tuple[Tree, Any, Any]:
        params, _, state, loss = self.step_with_state(params, None, state, batch, **extra)
        return params, state, loss

    def step_with_state(
        self, params: Tree, model_state: Tree, state: Any, batch: Tree, **extra: Any
    ) -> tuple[Tree, Tree, Any, Any]:
        team, layouts = self.team, self.team.layouts(params)
        team.check_batch(batch, self.objective.micro_batches)
        team.check_state(state)
        if layouts is None and workers_differ(state):
            raise ValueError(
                "data_parallel: dgc selects in each shard, but under jit an automatic mesh does "
                "not show how the parameters are sharded. First call init(params) or "
                "optx.state_shardings(init, params) outside jit."
            )
        if not self.takes_any and (unread := sorted(extra.keys() - self.named)):
            raise TypeError(
                f"data_parallel: step got {unread[0]}, which no stage of tx reads. Extra arguments "
                "go to update. What loss_fn needs belongs in the batch."
            )
        params = team.placed(params, lambda: team.param_shardings(params, layouts))
        model_state = team.placed(model_state, lambda: team.param_shardings(model_state, None))
        state = team.placed(state, lambda: team.state_shardings(state, params, layouts))
        # jit moves the rest of the batch by itself, but refuses what is committed to other devices.
        is_committed = lambda x: not isinstance(x, Tracer) and getattr(x, "committed", False)
        stuck = jax.tree.map(lambda x: x if is_committed(x) else None, batch)
        batch = overlay(batch, team.placed(stuck, lambda: team.batch_shardings(stuck, 1)))
        # A string or a function among the extra arguments cannot be traced.
        leaves, structure = jax.tree.flatten(extra)
        is_array = lambda x: hasattr(x, "dtype") or isinstance(x, int | float | complex)
        static = structure, tuple(None if is_array(x) else x for x in leaves)
        arrays = [x if is_array(x) else None for x in leaves]
        return self.compiled_step(layouts, static, params, model_state, state, batch, arrays)

    def _init(self, layouts: Layouts | None, params: Tree) -> Any:
        team, marks = self.team, per_worker(jax.eval_shape(self.tx.init, params))
        local = lambda params: with_worker_axis(marks, self.tx.init(params))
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
    ) -> tuple[Tree, Tree, Any, Any]:
        team, marks = self.team, per_worker(state)
        homes = team.param_shardings(params, layouts), team.state_shardings(state, params, layouts)
        params, state = team.typed((params, state), homes)
        model_state, arrays = team.typed(
            shared := (model_state, arrays), team.own_shardings(shared)
        )
        batch = team.typed(batch, team.batch_shardings(batch, self.objective.micro_batches))
        ins, outs = (False, False, marks, True, False), (False, False, marks, False, True)
        local, args = (
            functools.partial(self._local, static),
            (params, model_state, state, batch, arrays),
        )
        with known_layouts(dict(zip(paths(params), layouts or (), strict=False))):
            try:
                params, model_state, state, loss, aux = team.mapped(local, ins, outs)(*args)
            except TypeError as error:
                # JAX's check of which values differ between workers refuses a loop that starts
                # from constants, as every RNN does. Such a loss is right without the check.
                if "jax.lax.pcast" not in str(error):
                    raise
                params, model_state, state, loss, aux = team.mapped(local, ins, outs, False)(*args)
        if layouts:
            params, state = team.constrained((params, state), homes)
        return params, model_state, state, (loss, aux) if self.objective.has_aux else loss

    def _local(
        self,
        static: Any,
        params: Tree,
        model_state: Tree,
        state: Any,
        batch: Tree,
        arrays: list[Any],
    ) -> tuple[Any, ...]:
        workers, marks = Workers.along(_CALL, self.team.axis), per_worker(state)
        state = without_worker_axis(marks, state)
        grads, aux, loss, new, weight = self.objective.evaluate(
            workers, params, model_state, state, batch
        )
        if not workers_differ(state):
            grads = jax.tree.map(lambda g: workers.mean(widen(g)), grads)
        structure, fixed = static
        offered = {"loss": loss, "batch_weight": weight}
        extra = {name: x for name, x in offered.items() if name in self.named and x is not None}
        extra |= structure.unflatten(
            b if a is None else a for a, b in zip(arrays, fixed, strict=True)
        )
        updates, state = self.tx.update(grads, state, params, **extra)
        if self.objective.has_state and find(state, GuardState):
            new = rollback(state, new, model_state)
        return apply_updates(params, updates), new, with_worker_axis(marks, state), loss, aux
