"""The guard, which reaches the one verdict on a step: whether it is taken or skipped."""

from typing import Any

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.numerics import all_of, cast, keep, safe_sqrt
from optx._base.trees import Path, Tree, find, overlay, paths, replace
from optx._core import placement
from optx._core.chain import Chain
from optx._core.gate import Evidence, Gate, LossScaleGate
from optx._core.late_faults import LateFaults, without_closed_windows
from optx._core.norms import leaf_squares, norm_from
from optx._core.protocol import Context, EmptyState, Flow, Stage
from optx._core.record import Fault, GuardState, empty_record, fault_of, recorded
from optx._exchange.workers import Workers
from optx._storage.moments import BlockMoment


class Guard:
    """Runs a stage that holds a chain, or skips it whole."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.gates = [held for held in stage.walk() if isinstance(held, Gate)]
        self.scale = next((gate for gate in self.gates if isinstance(gate, LossScaleGate)), None)
        # The gates whose states lie in `GuardState.inner`. There they come in this order.
        self.stateful = [gate for gate in self.gates if gate.state_type is not EmptyState]
        self.state_types = tuple(gate.state_type for gate in self.stateful)
        chains = (held for held in stage.walk() if isinstance(held, Chain))
        self.checks_updates = any(chain.checks_updates for chain in chains)

    def init(self, params: Tree, frozen: frozenset[Path]) -> GuardState:
        inner = self.stage.init(params, frozen)
        placement.check_visible_exchange(self.stage, inner)
        return GuardState(empty_record(params), self.scale and self.scale.first_state(), inner)

    def run(self, flow: Flow, state: GuardState, ctx: Context) -> tuple[Flow, GuardState]:
        states: dict[Gate, Any] = dict.fromkeys(self.gates, EmptyState())
        states |= zip(self.stateful, find(state.inner, self.state_types), strict=True)
        if self.scale:
            states[self.scale] = state.loss_scale
            flow = self.scale.unscale(flow.tree, state.loss_scale)

        exchange = placement.exchange_in(self.stage) or self.stage
        workers = Workers.along(exchange.name, exchange.placement.axis_name)
        ctx = ctx._replace(workers=workers)
        squares = _leaf_squares(flow, state, ctx)
        own_norm = norm_from(jnp.sum(squares), flow.factor)
        squares, shared, evidence = self._evidence(squares, own_norm, ctx)

        fault, leaf_faults = shared.fault, fault_of(squares)
        judged = {gate: gate.judge(states[gate], evidence[gate]) for gate in self.gates}
        for own in judged.values():
            fault = jnp.where(own == shared.fault, fault, own)
        ctx = ctx._replace(grad_norms=(shared.norm, norm_from(squares, flow.factor)))
        flow, inner, fault, leaf_faults = self._run_stages(
            flow._replace(norm=own_norm), state.inner, ctx, fault, leaf_faults
        )

        advanced = [g.advance(states[g], evidence[g], judged[g], fault) for g in self.gates]
        record = recorded(state.record, shared.norm, fault, leaf_faults)
        record, advanced = _batched((record, advanced), (state.record, list(states.values())))
        states = dict(zip(self.gates, advanced, strict=True))
        inner = replace(inner, self.state_types, [states[gate] for gate in self.stateful])
        new = GuardState(record, self.scale and states[self.scale], inner)
        return flow._replace(live=all_of(fault == 0, flow.live)), new

    def _evidence(
        self, squares: jax.Array, norm: jax.Array, ctx: Context
    ) -> tuple[jax.Array, Evidence, dict[Gate, Evidence]]:
        """What all workers agree on: each leaf's squares, the gradients' evidence, each gate's."""
        extra, workers, shards = ctx.extra, ctx.workers, ctx.shards
        square, measured = norm * norm, [gate.measure(norm, extra) for gate in self.gates]
        if shards.axes:  # An extra argument, such as the loss, may differ between shards.
            measured = jax.tree.map(lambda x: shards.mean(cast(x, squares.dtype)), measured)
        if workers.axis is not None:
            # One collective serves all, and one worker's inf or NaN survives the mean.
            scalars, structure = jax.tree.flatten((square, measured))
            stacked = jnp.stack([cast(x, squares.dtype) for x in scalars])
            squares, means = jnp.split(workers.mean(jnp.append(squares, stacked)), [len(squares)])
            square, measured = structure.unflatten(jnp.unstack(means))
            norm = safe_sqrt(square)
        shared = Evidence(norm, fault_of(square), {}, extra, ctx.anywhere)
        each = (shared._replace(measured=own) for own in measured)
        return squares, shared, dict(zip(self.gates, each, strict=True))

    def _run_stages(
        self, grads: Flow, old: Any, ctx: Context, fault: jax.Array, leaf_faults: jax.Array
    ) -> tuple[Flow, Any, jax.Array, jax.Array]:
        """The updates, the stages' new state, and the faults with those that the stages add."""
        late, ok = LateFaults(paths(grads.tree), self.checks_updates), fault == 0
        flow, new = self.stage.run(grads, old, ctx._replace(ok=ok, late=late))
        if not late.possible:
            return flow, new, fault, leaf_faults

        bad_updates, vetoed, bad_state, blamed = late.agreed(new, old, ctx.anywhere)
        found = Fault.STATE.code_if(bad_state)
        found = jnp.where(bad_updates.any() | vetoed, Fault.UPDATE.code, found)
        late_faults = found, Fault.UPDATE.code_if(bad_updates)
        fault, leaf_faults = keep(ok, late_faults, (fault, leaf_faults))
        # That run was only a trial. Selecting between its state and the old one would hold both in
        # memory, along with the updates. A second run that knows the verdict works in place.
        grads, old, params = xla.unmerged((grads, old, ctx.params))
        ctx = ctx._replace(params=params, ok=fault == 0, trial_results=iter(late.results))
        flow, kept = self.stage.run(grads, old, ctx)
        return flow, without_closed_windows(kept, new, blamed), fault, leaf_faults


def _leaf_squares(grads: Flow, state: GuardState, ctx: Context) -> jax.Array:
    """Each leaf's sum of squares. This is the guard's only read of the gradients."""
    pairs = jax.tree.leaves_with_path(grads.tree)
    leaves = [None if path in ctx.frozen else g for path, g in pairs] or [None]
    by_blocks = bool(find(state.inner, BlockMoment))
    squares = leaf_squares(leaves, grads.factor, ctx.shards, by_blocks)
    return squares.astype(state.record.grad_norm.dtype)


def _batched(new: Tree, old: Tree) -> Tree:
    """`new`, with all the scalars that differ from `old` computed together."""
    changed = jax.tree.map(lambda n, o: None if n is o else n, new, old)
    return overlay(new, xla.in_one_kernel(changed))
