"""Training in rounds, where the workers step alone and then share how far they have moved."""

from collections.abc import Callable
from typing import Any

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
from optx._training.trainer import StepResult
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
    """Train in rounds, with one exchange among the workers for `every` steps.

    In a round, each worker takes `every` steps of `inner` from the shared parameters, with its own
    state, skips and loss scale, and with no traffic. Then `outer` steps the shared parameters. Its
    gradient is the shared parameters minus the worker's, which is exchanged by a `dgc` in `outer`,
    or else averaged densely.

    A worker misses a round if it skipped every step, or if its parameters did not stay finite. Its
    gradient then counts as zero. If all workers miss a round, `outer` does not step. `outer` is
    guarded too. If it holds no `chain` to record that it skipped, all workers miss that round.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss, or `(loss, aux)` with `has_aux`.
        inner: Any transform. If it holds no `chain`, it is put in one, so that bad steps are
            skipped. Its schedules count a worker's steps. The leaves that it freezes are not sent.
        outer: Any transform without a loss scale. Its schedules count rounds. If `inner` has
            master weights, it needs them too. Another library's stage must not wrap its `dgc`.
        mesh: A mesh of any number of axes.
        every: The number of steps in a round.
        axis_name: The workers' axis, if the mesh has several. A worker is then a group of devices,
            and the parameters keep their sharding over the other axes.
        has_aux: Whether `loss_fn` also returns auxiliary output.
        has_state: As for `train_step`. Each worker's model state moves step by step, and is rolled
            back on a skip. After a round it is averaged over the workers that took part, and
            integers and keys are those of the first of them. The same holds for the state
            inside an NNX module.
        donate: As for `train_step`.
        patience: As for `train_step`, in steps. A run is stuck if all its workers are, or `outer`.

    Returns:
        `init(params) -> state` and `step(params, state, batches) -> (params, state, losses)`, which
        runs one round. Each leaf of `batches` has the shape `(every, rows, ...)`, and the rows are
        dealt out among the workers. A scalar is shared, and a single key is split. `losses` has
        each step's mean over the workers whose loss is finite, or NaN if none is. With `has_aux` it
        is `(losses, aux)`, and the leaves of `aux` have the shape `(every, workers, ...)`. The
        model may be of any kind that `train_step` takes. With `has_state`, `step` takes and returns
        `model_state` after `params`.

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
    placement.check_alone(_CALL, stage)
    placement.check_axis(_CALL, as_stage(_CALL, "outer", outer), worker_mesh.axis)
    every = Check(_CALL).integer("every", every, 1, 15)
    return Rounds(objective, inner, donate, patience, worker_mesh, outer, every).functions()


class Rounds(OnWorkers):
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
        else:  # It has no record. If it skips, all workers miss the round, however well they did.
            missed_latest = not fetched(state.took_part).any() and not skips.any()
            outer_fails = missed_latest and fetched(state.missed).min() >= rounds
        return bool(outer_fails or skips.min() >= patience)

    def selects_in_shards(self, state: LocalState) -> bool:
        return workers_differ(state.outer)

    def worker_state(self, params: Tree) -> LocalState:
        inner, outer = self.tx.init(params), self.outer_init(self._moving(params))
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
        self, workers: Workers, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> StepResult:
        params, before, state = carry
        shared, start = self._moving(params), carry._replace(state=state.inner)
        (local, after, inner), (losses, aux) = self._alone(workers, blueprint, start, batch, extra)
        full = lambda own, p: master_params(own, p) if _has_masters(own) else p
        start, end = full(state.inner, shared), full(inner, local)
        # An infinite parameter, as in an attention mask, has not moved.
        grads = jax.tree.map(lambda a, b: jnp.where(a == b, 0, widen(a) - widen(b)), start, end)

        is_finite = jnp.array([jnp.isfinite(abs_square(g).sum()) for g in jax.tree.leaves(grads)])
        took_part = is_finite.all() & (inner.record.consecutive_skipped < self.steps_per_call)
        grads = jax.tree.map(lambda g: jnp.where(took_part, g, 0), grads)
        anyone, losses = _agreed(workers, took_part, losses)
        if not workers_differ(state.outer):
            grads = jax.tree.map(workers.mean, grads)
        extra = dict.fromkeys(("loss", "value"), jnp.nanmean(losses))
        if is_guarded(self.outer_stage):
            updates, outer = self.outer_step.update(grads, state.outer, shared, **extra)
            after = rollback(outer, after, before)
        else:
            # The guard's record lasts for this round only. Its count seeds the rounding.
            outer, calls = (
                with_record(state.outer, shared),
                inner.record.steps + inner.record.skipped,
            )
            outer = outer._replace(record=outer.record._replace(steps=calls))
            updates, (record, _, outer) = self.outer_step.update(grads, outer, shared, **extra)
            took_part &= record.skipped == 0
        shared, outer = keep(anyone, (apply_updates(shared, updates), outer), (shared, state.outer))
        missed = keep(took_part, state.missed, increment(state.missed))
        model_states = _merged_over(workers, took_part, before, after)
        state = LocalState(inner, outer, took_part, missed)
        return Carry(overlay(params, shared), model_states, state), losses, aux

    def _alone(
        self, workers: Workers, blueprint: Blueprint, start: Carry, batches: Tree, extra: Any
    ) -> tuple[Carry, Any]:
        """This worker's moving parameters and states after its steps, and its losses and aux."""
        # The setting's workers are left at one alone, so nothing is averaged.
        setup = self.loss_setup(blueprint, start.params, worker=workers.number())

        def step(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
            number, rows = inputs
            batch = overlay(rows, with_folded_keys(shared_leaves(batches), number))
            carry = carry._replace(params=overlay(start.params, carry.params))
            carry, loss, aux = self.one_step(setup, carry, batch, extra)
            return carry._replace(params=self._moving(carry.params)), (loss, aux)

        inputs = jnp.arange(self.steps_per_call), row_leaves(batches)
        return lax.scan(step, start._replace(params=self._moving(start.params)), inputs)

    def _moving(self, params: Tree) -> Tree:
        """The leaves that `inner` trains, and None in place of the others."""
        floats = trainable(params)
        return drop(floats, self.stage.frozen(floats))


def _merged_over(workers: Workers, took_part: jax.Array, old: Tree, new: Tree) -> Tree:
    """The model state of the workers that took part, as one. If none did, only keys move on."""
    flags = workers.gather(took_part)
    share = took_part.astype(float) / jnp.maximum(flags.mean(dtype=float), 1 / len(flags))
    kept = lambda is_random, old, new: new if is_random else keep(took_part, new, old)
    new = jax.tree.map(kept, random_state(old), old, new)
    return jax.tree.map(lambda old, new: merged(workers, share, old, new), old, new)


def _has_masters(state: Any) -> bool:
    return any(paths(own.master) for own in find(state, MasterState))


def _agreed(
    workers: Workers, took_part: jax.Array, losses: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether any worker took part, and each step's mean finite loss, in one collective."""
    finite = jnp.isfinite(losses)
    flags = jnp.append(finite, took_part).astype(losses.dtype)
    means = workers.mean(jnp.append(jnp.where(finite, losses, 0), flags))
    return means[-1] > 0, means[: len(losses)] / means[len(losses) : -1]
