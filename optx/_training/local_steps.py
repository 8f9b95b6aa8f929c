"""Training in rounds, where the workers step alone and then share how far they have moved."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from optx._base.checks import Check
from optx._base.numerics import abs_square, increment, keep, widen, zero_count
from optx._base.trees import Tree, drop, find, leaf_name, overlay, paths, trainable
from optx._core import placement
from optx._core.apply import apply_updates
from optx._core.entry import as_stage, is_guarded
from optx._core.local_state import LocalState
from optx._core.protocol import Stage, Transform
from optx._core.record import with_record
from optx._core.rollback import rollback
from optx._exchange.workers import Workers, workers_differ
from optx._storage.masters import MasterState
from optx._training.gradients import Objective, merged
from optx._training.team import Team
from optx._training.trainer import Trainer, in_chain, named_extras, whole_step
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
        has_state: Whether `loss_fn` takes and returns model state, as for `data_parallel`. Each
            worker's moves step by step, and is rolled back on a skip. After a round it is averaged
            over the workers that took part, and integers and keys are those of the first of them.

    Returns:
        `init(params) -> state` and `step(params, state, batches) -> (params, state, losses)`, which
        runs one round. Each leaf of `batches` has the shape `(every, rows, ...)`, and the rows are
        dealt out among the workers. `losses` has each step's mean over the workers whose loss is
        finite, or NaN if none is. With `has_aux` it is `(losses, aux)`, and the leaves of `aux`
        have the shape `(every, workers, ...)`. `step` is compiled, and donates nothing unless you
        wrap it in `jax.jit(step, donate_argnums=(0, 1))`. With `has_state`, it takes and returns
        `model_state` after `params`, so there are three arguments to donate.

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
    team, stage = Team(_CALL, mesh, axis_name), as_stage(_CALL, "inner", inner)
    placement.check_alone(_CALL, stage)
    placement.check_axis(_CALL, as_stage(_CALL, "outer", outer), team.axis)
    every = Check(_CALL).integer("every", every, 1, 15)
    rounds = Rounds(objective, whole_step(in_chain(stage)), outer, every, team)
    return rounds.init, rounds.step_with_state if has_state else rounds.step


class Rounds(Trainer):
    # Within a round every value differs between the workers. If JAX checked that, the user would
    # have to mark the constants in each loop and conditional as varying.
    row_axis, checks_types = 1, False

    def __init__(
        self, objective: Objective, inner: Transform, outer: Transform, every: int, team: Team
    ) -> None:
        super().__init__(objective, inner, team)
        self.outer, self.every = outer, every
        self.inner_stage = as_stage(_CALL, "inner", inner)
        self.outer_stage = as_stage(_CALL, "outer", outer)
        self.outer_step = whole_step(self.outer_stage)

    def step(self, params: Tree, state: Any, batches: Tree) -> tuple[Tree, Any, Any]:
        params, _, state, losses = self.step_with_state(params, None, state, batches)
        return params, state, losses

    def step_with_state(
        self, params: Tree, model_state: Tree, state: Any, batches: Tree
    ) -> tuple[Tree, Tree, Any, Any]:
        if not isinstance(state, LocalState):
            raise TypeError(
                f"local_steps: got a {type(state).__name__} as the state. The order is "
                f"step(params, {'model_state, ' * self.objective.has_state}state, batches), with "
                "the state from this init. To go on from another, call "
                "optx.convert_state(state, init, params)."
            )
        for path, x in jax.tree.leaves_with_path(batches):
            if np.ndim(x) < 2 or len(x) != self.every:
                raise ValueError(
                    f"local_steps: {leaf_name(path)} of the batches has shape {np.shape(x)}, but a "
                    f"round takes (every, rows, ...), and every is {self.every}. Stack that many "
                    "batches on a new first axis."
                )
        params, model_state, state, losses, aux = self.run(params, model_state, state, batches, {})
        return params, model_state, state, (losses, aux) if self.objective.has_aux else losses

    def selects_in_shards(self, state: LocalState) -> bool:
        return workers_differ(state.outer)

    def first_state(self, params: Tree) -> LocalState:
        inner, outer = self.tx.init(params), self.outer.init(self._moving(params))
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
        params: Tree,
        model_state: Tree,
        state: LocalState,
        batch: Tree,
        extra: Any,
    ) -> tuple[Tree, Tree, LocalState, jax.Array, Tree]:
        shared = self._moving(params)
        (local, own, inner), (losses, aux) = self._alone(params, model_state, state.inner, batch)
        full = lambda own, p: master_params(own, p) if _has_masters(own) else p
        start, end = full(state.inner, shared), full(inner, local)
        # An infinite parameter, as in an attention mask, has not moved.
        grads = jax.tree.map(lambda a, b: jnp.where(a == b, 0, widen(a) - widen(b)), start, end)

        is_finite = jnp.array([jnp.isfinite(abs_square(g).sum()) for g in jax.tree.leaves(grads)])
        took_part = is_finite.all() & (inner.record.consecutive_skipped < self.every)
        grads = jax.tree.map(lambda g: jnp.where(took_part, g, 0), grads)
        anyone, losses = _agreed(workers, took_part, losses)
        if not workers_differ(state.outer):
            grads = jax.tree.map(workers.mean, grads)
        extra = _loss_for(self.outer_stage, jnp.nanmean(losses))
        if is_guarded(self.outer_stage):
            updates, outer = self.outer_step.update(grads, state.outer, shared, **extra)
            own = rollback(outer, own, model_state) if self.objective.has_state else own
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
        if self.objective.has_state:
            model_state = _merged_over(workers, took_part, model_state, own)
        state = LocalState(inner, outer, took_part, missed)
        return overlay(params, shared), model_state, state, losses, aux

    def _alone(self, params: Tree, model_state: Tree, state: Any, batches: Tree) -> tuple[Any, Any]:
        """This worker's moving parameters and states after its steps, and its losses and aux."""

        def step(carry: Any, batch: Tree) -> tuple[Any, Any]:
            local, (old, state) = overlay(params, carry[0]), carry[1:]
            # `Workers()` is one worker alone, so nothing is averaged.
            grads, aux, loss, new, _ = self.objective.evaluate(Workers(), local, old, state, batch)
            extra = _loss_for(self.inner_stage, loss)
            updates, state = self.tx.update(grads, state, local, **extra)
            new = rollback(state, new, old) if self.objective.has_state else new
            return (self._moving(apply_updates(local, updates)), new, state), (loss, aux)

        return lax.scan(step, (self._moving(params), model_state, state), batches, self.every)

    def _moving(self, params: Tree) -> Tree:
        """The leaves that `inner` trains, and None in place of the others."""
        floats = trainable(params)
        return drop(floats, self.inner_stage.frozen(floats))


def _merged_over(workers: Workers, took_part: jax.Array, old: Tree, own: Tree) -> Tree:
    """The model state of the workers that took part, as one. It is `old` if none did."""
    flags = workers.gather(took_part)
    share = (took_part.astype(float) / jnp.maximum(flags.mean(dtype=float), 1 / len(flags)))[None]
    leaf = lambda old, new: merged(workers, share, old, new[None], flags.argmax())
    return jax.tree.map(leaf, old, keep(took_part, own, old))


def _has_masters(state: Any) -> bool:
    return any(paths(own.master) for own in find(state, MasterState))


def _loss_for(stage: Stage, loss: jax.Array) -> dict[str, jax.Array]:
    return {"loss": loss} if "loss" in named_extras(stage) else {}


def _agreed(
    workers: Workers, took_part: jax.Array, losses: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether any worker took part, and each step's mean finite loss, in one collective."""
    finite = jnp.isfinite(losses)
    flags = jnp.append(finite, took_part).astype(losses.dtype)
    means = workers.mean(jnp.append(jnp.where(finite, losses, 0), flags))
    return means[-1] > 0, means[: len(losses)] / means[len(losses) : -1]
