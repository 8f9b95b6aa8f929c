"""`local_steps`: workers take several steps alone, and then combine their changes."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from optx._base.boxes import random_state
from optx._base.checks import Check
from optx._base.meshes import fetched
from optx._base.numerics import abs_square, increment, keep, widen, zero_count
from optx._base.trees import Tree, drop, find, leaf_name, overlay, paths, trainable
from optx._core import placement
from optx._core.apply import apply_updates
from optx._core.built_step import whole_step
from optx._core.entry import as_stage, is_guarded
from optx._core.local_state import LocalState
from optx._core.protocol import Transform
from optx._core.record import with_record
from optx._core.report import guard_state
from optx._core.rollback import rollback
from optx._exchange.workers import Workers, workers_differ
from optx._storage.masters import MasterState
from optx._training.batches import row_leaves, shared_leaves, with_folded_keys
from optx._training.model_state import merged
from optx._training.models import Blueprint
from optx._training.objective import Carry, Objective
from optx._training.on_workers import OnWorkers
from optx._training.trainer import StepBody, StepResult
from optx._training.worker_mesh import WorkerMesh
from optx.amp._loss_scale import LossScaleState
from optx.amp._master import master_params

_CALL = "local_steps"


def local_steps(
    loss_fn: Callable[..., Any],
    inner: Transform,
    outer: Transform,
    mesh: Mesh,
    *,
    every: int,
    axis_name: str | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    donate: bool = False,
    patience: int | None = 100,
) -> tuple[Callable[[Tree], Any], Callable[..., Any]]:
    """Build a training step whose workers communicate only once in `every` optimizer steps.

    Training proceeds in rounds, and each call of `step` runs one round. All workers start it from
    the same shared parameters. Each worker takes `every` steps of `inner` on its part of the data,
    without communicating, and keeps a separate optimizer state, loss scale and record of skips.
    Then `outer` updates the shared parameters. The gradient that it gets from a worker is the
    shared parameters minus that worker's parameters. These gradients are exchanged by the `dgc` in
    `outer` if there is one, and otherwise as a plain mean.

    A worker misses a round if it skipped all of its steps, or if its parameters did not stay
    finite. Its gradient then counts as zero. If all workers miss a round, `outer` takes no step. A
    bad step of `outer` is skipped too. If `outer` contains no `optx.chain`, it has no record of
    skips, so the round is instead recorded as missed by all workers.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss, or `(loss, aux)` with `has_aux`.
        inner: The transform of each worker. If it contains no `optx.chain`, it is wrapped in one,
            so that bad steps are skipped. Its schedules count a worker's steps. The parameters that
            it freezes are not exchanged.
        outer: The transform of the shared parameters. Its schedules count rounds. It must not have
            a loss scale, and it must have master weights if `inner` has them. If it has a `dgc`,
            that must not be wrapped in another library's transform.
        mesh: A `jax.sharding.Mesh` with any number of axes.
        every: The number of steps of `inner` in a round.
        axis_name: The mesh axis along which the workers lie. It is needed only if the mesh has
            several axes. A worker is then a group of devices, and the parameters keep their
            sharding over the other axes.
        has_aux: Whether `loss_fn` also returns auxiliary output.
        has_state: Whether the model's state is a separate argument, as for `train_step`. Each
            worker updates its copy of that state in every step, and rolls it back on a skip. After
            a round, floating-point state is averaged over the workers that took part, while
            integers and random keys are taken from the first of those workers. The state inside an
            NNX module is treated in the same way.
        donate: Whether the step reuses the memory of its arguments, as for `train_step`.
        patience: As for `train_step`, counted in steps of `inner`. The step raises a `RuntimeError`
            if all workers, or `outer`, have skipped for that long.

    Returns:
        A pair of functions, `init(params) -> state` and `step(params, state, batches) -> (params,
        state, losses)`. `params` can be any kind of model that `train_step` takes. With
        `has_state`, `step` takes and returns `model_state` after `params`.

        Each array in `batches` has the shape `(every, rows, ...)`, and its rows are divided among
        the workers. A scalar goes to all steps and workers, and a single random key is split into
        one key for each.

        `losses` has one entry for each step: the mean over the workers whose loss is finite, or NaN
        if there are none. With `has_aux`, `(losses, aux)` takes its place, and the leaves of `aux`
        have the shape `(every, workers, ...)`.

    Examples:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], ("workers",))
        >>> loss_fn = lambda w, x: jnp.mean(w * x)
        >>> init, step = optx.local_steps(loss_fn, optx.sgd(0.5), optx.sgd(1.0), mesh, every=2)
        >>> w = jnp.zeros(())
        >>> w, state, losses = step(w, init(w), jnp.array([[1.0, 3.0], [1.0, 3.0]]))
        >>> float(w), losses.tolist()
        (-2.0, [0.0, -2.5])

    Reference:
        DiLoCo, by Douillard et al. (2023), https://arxiv.org/abs/2311.08105, has Nesterov momentum
        as `outer`. SparseLoCo, by Sarfi et al. (2025), https://arxiv.org/abs/2508.15706, has a
        `dgc` without momentum before plain `sgd`.
    """
    order = "loss_fn, inner, outer, mesh, every=..."
    objective = Objective(_CALL, loss_fn, has_aux, has_state).checked(order)
    worker_mesh, stage = WorkerMesh(_CALL, mesh, axis_name), as_stage(_CALL, "inner", inner)
    placement.check_no_exchange_in_inner(_CALL, stage)
    placement.check_axis(_CALL, as_stage(_CALL, "outer", outer), worker_mesh.axis)
    every = Check(_CALL).integer("every", every, 1, 15)
    return Rounds(objective, inner, donate, patience, worker_mesh, outer, every).functions()


class Rounds(OnWorkers):
    """The trainer of `local_steps`. One call runs one round.

    The base class holds `inner` as its transform. The batches have a leading axis for the steps, so
    their rows are on axis 1.
    """

    row_axis = 1

    def __init__(
        self,
        objective: Objective,
        inner: Transform,
        donate: bool,
        patience: Any,
        worker_mesh: WorkerMesh,
        outer: Transform,
        every: int,
    ) -> None:
        super().__init__(objective, inner, donate, patience, worker_mesh)
        self.outer, self.outer_init, self.steps_per_call = outer, outer.init, every
        self.outer_stage = as_stage(_CALL, "outer", outer)
        self.outer_step = whole_step(self.outer_stage)

    def checked_state(self, state: Any, params: Tree) -> LocalState:
        if not isinstance(state, LocalState):
            raise TypeError(
                f"local_steps: got a {type(state).__name__} as the state. The order is "
                f"step(params, {'model_state, ' * self.objective.has_state}state, batches), with "
                "the state from this init. To go on from another, call "
                "optx.convert_state(state, init, params)."
            )
        return state

    def dry_run(self, call: str, args: tuple[Any, ...], extra: dict[str, Any]) -> NoReturn:
        raise TypeError(
            f"{call}: a call of local_steps is a whole round, in which the workers take different "
            "steps. To look at one such step, build it with init, step = optx.train_step(loss_fn, "
            f"inner), and call {call}(step, params, init(params), batch) with one batch."
        )

    def place_arguments(self, carry: Carry, batch: Tree) -> Any:
        for path, x in jax.tree.leaves_with_path(row_leaves(batch)):
            if np.ndim(x) < 2 or len(x) != self.steps_per_call:
                raise ValueError(
                    f"local_steps: {leaf_name(path)} of the batches has shape {np.shape(x)}, but a "
                    f"round takes (every, rows, ...), and every is {self.steps_per_call}. Stack "
                    "that many batches on a new first axis."
                )
        return super().place_arguments(carry, batch)

    def is_stuck(self, state: LocalState, patience: int) -> bool:
        rounds = -(-patience // self.steps_per_call)
        skips = fetched(guard_state(_CALL, state.inner).record.consecutive_skipped)
        if is_guarded(self.outer_stage):
            outer_fails = super().is_stuck(state.outer, rounds)
        else:
            # An unguarded `outer` has no record. Its skip shows as a round that all workers missed
            # although none of them skipped a step.
            missed_latest = not fetched(state.took_part).any() and not skips.any()
            outer_fails = missed_latest and fetched(state.missed).min() >= rounds
        return bool(outer_fails or skips.min() >= patience)

    def selects_in_shards(self, state: LocalState) -> bool:
        return workers_differ(state.outer)

    def worker_state(self, params: Tree) -> LocalState:
        inner, outer = self.tx.init(params), self.outer_init(self._trained(params))
        if placement.hides_exchange(self.outer_stage, outer):
            raise ValueError(
                "local_steps: in outer, another library's stage hides a dgc with an axis_name, so "
                "the workers could come to differ unseen. Use optx.chain(dgc(...), ...), with the "
                "other stages after dgc."
            )
        if find(outer, LossScaleState):
            raise ValueError(
                "local_steps: outer has a loss scale, but its gradient is a difference of "
                "parameters, which nothing has scaled. Put the loss scale in inner."
            )
        if _has_masters(inner) and not find(outer, MasterState):
            raise ValueError(
                "local_steps: inner has master weights and outer has none, so each round would "
                "round them off. Wrap outer in optx.amp.master_weights(...) too."
            )
        return LocalState(inner, outer, jnp.ones((), bool), zero_count())

    def on_worker(
        self,
        workers: Workers,
        blueprint: Blueprint,
        carry: Carry,
        batch: Tree,
        extra: Any,
        body: StepBody,
    ) -> StepResult:
        params, before, state = carry
        shared, start = self._trained(params), carry._replace(state=state.inner)
        (local, after, inner), (losses, aux) = self._inner_steps(
            workers, blueprint, start, batch, extra, body
        )
        # The distance is measured between the master weights, where there are any.
        precise = lambda state, p: master_params(state, p) if _has_masters(state) else p
        start, end = precise(state.inner, shared), precise(inner, local)
        # Equal values give 0, so that an infinite parameter, as in a mask, does not give NaN.
        grads = jax.tree.map(lambda a, b: jnp.where(a == b, 0, widen(a) - widen(b)), start, end)

        is_finite = jnp.array([jnp.isfinite(abs_square(g).sum()) for g in jax.tree.leaves(grads)])
        took_part = is_finite.all() & (inner.record.consecutive_skipped < self.steps_per_call)
        grads = jax.tree.map(lambda g: jnp.where(took_part, g, 0), grads)
        any_took_part, losses = _round_summary(workers, took_part, losses)
        if not workers_differ(state.outer):
            grads = jax.tree.map(workers.mean, grads)
        extra = dict.fromkeys(("loss", "value"), jnp.nanmean(losses))
        if is_guarded(self.outer_stage):
            updates, outer = self.outer_step.update(grads, state.outer, shared, **extra)
            after = rollback(outer, after, before)
        else:
            # `outer` gets a temporary record of skips for this round. The step count in that record
            # seeds stochastic rounding, so it is set to a number that grows from round to round.
            outer = with_record(state.outer, shared)
            calls = inner.record.steps + inner.record.skipped
            outer = outer._replace(record=outer.record._replace(steps=calls))
            updates, (record, _, outer) = self.outer_step.update(grads, outer, shared, **extra)
            took_part &= record.skipped == 0
        stepped = apply_updates(shared, updates), outer
        shared, outer = keep(any_took_part, stepped, (shared, state.outer))
        missed = keep(took_part, state.missed, increment(state.missed))
        model_states = _merged_model_states(workers, took_part, before, after)
        state = LocalState(inner, outer, took_part, missed)
        return Carry(overlay(params, shared), model_states, state), losses, aux

    def _inner_steps(
        self,
        workers: Workers,
        blueprint: Blueprint,
        start: Carry,
        batches: Tree,
        extra: Any,
        body: StepBody,
    ) -> tuple[Carry, Any]:
        """Run one worker's steps of a round.

        Returns:
            The final carry, which holds only the trained parameters, and the pair `(losses, aux)`,
            stacked by step.
        """
        # `workers` is not passed on, so the loss and the model's state are not averaged over them.
        setup = self.loss_setup(blueprint, start.params, worker=workers.number())

        def step(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
            number, rows = inputs
            batch = overlay(rows, with_folded_keys(shared_leaves(batches), number))
            carry = carry._replace(params=overlay(start.params, carry.params))
            carry, loss, aux = body(setup, carry, batch, extra)
            return carry._replace(params=self._trained(carry.params)), (loss, aux)

        inputs = jnp.arange(self.steps_per_call), row_leaves(batches)
        return lax.scan(step, start._replace(params=self._trained(start.params)), inputs)

    def _trained(self, params: Tree) -> Tree:
        """The parameters that `inner` trains, with None in place of the others."""
        floats = trainable(params)
        return drop(floats, self.stage.frozen(floats))


def _merged_model_states(workers: Workers, took_part: jax.Array, old: Tree, new: Tree) -> Tree:
    """Merge the model states of the workers that took part in a round.

    If no worker took part, the result is `old`, except that its random state advances.
    """
    flags = workers.gather(took_part)
    share = took_part.astype(float) / jnp.maximum(flags.mean(dtype=float), 1 / len(flags))
    kept = lambda is_random, old, new: new if is_random else keep(took_part, new, old)
    new = jax.tree.map(kept, random_state(old), old, new)
    return jax.tree.map(lambda old, new: merged(workers, share, old, new), old, new)


def _has_masters(state: Any) -> bool:
    return any(paths(node.master) for node in find(state, MasterState))


def _round_summary(
    workers: Workers, took_part: jax.Array, losses: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether any worker took part, and the mean of the finite losses of each step.

    The losses and the flags are packed into one array, so that one collective gives both.
    """
    finite = jnp.isfinite(losses)
    flags = jnp.append(finite, took_part).astype(losses.dtype)
    means = workers.mean(jnp.append(jnp.where(finite, losses, 0), flags))
    return means[-1] > 0, means[: len(losses)] / means[len(losses) : -1]
