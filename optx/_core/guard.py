"""The guard, which decides once for each step whether it is taken or skipped."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.numerics import all_of, cast, keep
from optx._base.trees import Path, Tree, find
from optx._core import placement
from optx._core.arguments import with_unscaled_grad
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.forecast import forecast
from optx._core.foreign.trial import Trial, stages_to_try
from optx._core.gate import LossScaleGate
from optx._core.gate_panel import GatePanel
from optx._core.norms import leaf_squares, norm_from
from optx._core.record import Fault, GuardState, empty_record, fault_of, recorded
from optx._core.stage import Stage, walk
from optx._exchange.workers import Workers
from optx._storage.moments import BlockMoment


class _Verdict(NamedTuple):
    """The `Fault` of the step, which is 0 if the step is taken, and that of each leaf."""

    fault: jax.Array
    leaf_faults: jax.Array


class Guard:
    """Runs the outermost stage, and on a bad step leaves the state of every stage unchanged."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.scale = next((held for held in walk(stage) if isinstance(held, LossScaleGate)), None)

    def init(self, params: Tree, frozen: frozenset[Path]) -> GuardState:
        inner = self.stage.init(params, frozen)
        placement.check_visible_exchange(self.stage, inner)
        return GuardState(empty_record(params), self.scale and self.scale.first_state(), inner)

    def run(self, grads: Flow, state: GuardState, ctx: Context) -> tuple[Flow, GuardState]:
        # 1. Remove the loss scale. That only sets the flow's pending factor.
        if self.scale:
            grads = self.scale.unscale(grads.tree, state.loss_scale)
            ctx = ctx._replace(extra=with_unscaled_grad(ctx.extra, grads, ctx.frozen))

        # 2. Take the norm of the gradients, and let the gates judge it.
        exchange = placement.exchange_in(self.stage) or self.stage
        ctx = ctx._replace(workers=Workers.along(exchange.name, exchange.placement.axis_name))
        squares = _leaf_squares(grads, state, ctx)
        grads = grads._replace(norm=norm_from(jnp.sum(squares), grads.factor))
        gates = GatePanel(self.stage, state, squares, grads.norm, ctx)
        verdict = _Verdict(gates.fault, fault_of(gates.leaf_squares))
        ctx = ctx._replace(grad_norms=(gates.norm, norm_from(gates.leaf_squares, grads.factor)))

        # 3. Find out whether a stage would overflow, and run the stages under the final verdict.
        updates, inner, verdict = self._run_stages(grads, state.inner, ctx, gates.norm, verdict)

        # 4. Tell the gates the verdict, and record it.
        record = recorded(state.record, gates.norm, *verdict)
        return updates, gates.advanced(state._replace(record=record, inner=inner), verdict.fault)

    def _run_stages(
        self, grads: Flow, state: Any, ctx: Context, norm: jax.Array, so_far: _Verdict
    ) -> tuple[Flow, Any, _Verdict]:
        """The updates, the stages' new state, and the final verdict."""
        trial = None
        if tried := stages_to_try(self.stage, state):
            trial = Trial(self.stage, tried, grads, state, ctx._replace(ok=so_far.fault == 0))
        verdict, blames_window = self._final_verdict(so_far, trial, state, norm, ctx)
        ok = xla.computed_once(verdict.fault == 0, len(verdict.leaf_faults))
        if trial:
            flow, new = trial.finish(grads, state, ctx._replace(ok=ok), blames_window)
        else:
            flow, new = self.stage.run(grads, state, ctx._replace(ok=ok))
        return flow._replace(live=all_of(ok, flow.live)), new, verdict

    def _final_verdict(
        self, so_far: _Verdict, trial: Trial | None, state: Any, norm: jax.Array, ctx: Context
    ) -> tuple[_Verdict, jax.Array]:
        """Add the stages' faults to the verdict `so_far`.

        The second result says whether the mean gradient of an accumulation window caused the fault.
        """
        sizes = (cast(size, norm.dtype) for size in (trial.sizes if trial else ()))
        measured = lambda stage: next(sizes) if trial and stage in trial.tried else None
        bad_setting, too_large = forecast(self.stage, state, norm, measured)
        if trial:
            fault, leaf_faults, blames_window = trial.faults.agreed(too_large, ctx.anywhere)
        else:
            fault, leaf_faults = Fault.TOO_LARGE.code_if(too_large), so_far.leaf_faults
            blames_window = jnp.zeros((), bool)
        # The first cause is recorded: bad gradients, or else a setting, or else a stage's results.
        of_stages = keep(
            bad_setting == 0, _Verdict(fault, leaf_faults), so_far._replace(fault=bad_setting)
        )
        return keep(so_far.fault == 0, of_stages, so_far), blames_window


def _leaf_squares(grads: Flow, state: GuardState, ctx: Context) -> jax.Array:
    """Each leaf's sum of squares. This is the guard's only read of the gradients."""
    pairs = jax.tree.leaves_with_path(grads.tree)
    leaves = [None if path in ctx.frozen else g for path, g in pairs] or [None]
    by_blocks = bool(find(state.inner, BlockMoment))
    squares = leaf_squares(leaves, grads.factor, ctx.shards, by_blocks)
    return squares.astype(state.record.grad_norm.dtype)
