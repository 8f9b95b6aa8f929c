"""The guard, which reaches the one verdict on a step: whether it is taken or skipped."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.facts import having
from optx._base.numerics import all_of, cast, keep, safe_sqrt
from optx._base.trees import Path, Tree, find, overlay, paths, replace
from optx._core import placement
from optx._core.arguments import with_unscaled_grad
from optx._core.chain import Chain
from optx._core.forecast import forecast
from optx._core.foreign.adapter import Foreign
from optx._core.foreign.trial import Trial, has_window, without_closed_windows
from optx._core.gate import Evidence, Gate, LossScaleGate
from optx._core.loss_gate import LossGate, losses_in
from optx._core.norms import leaf_squares, norm_from
from optx._core.protocol import Context, EmptyState, Flow, Stage
from optx._core.record import VERDICT, Fault, GuardState, empty_record, fault_of, recorded
from optx._core.weight_gate import WeightGate
from optx._exchange.workers import Workers


class Guard:
    """Runs a stage that holds a chain, or skips it whole."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.gates = [held for held in stage.walk() if isinstance(held, Gate)]
        self.scale = next((gate for gate in self.gates if isinstance(gate, LossScaleGate)), None)
        # The gates whose states lie in `GuardState.inner`. There they come in this order.
        self.stateful = [gate for gate in self.gates if gate.state_type is not EmptyState]
        self.state_types = tuple(gate.state_type for gate in self.stateful)
        self.tried = set(_untrusted(stage, False))
        if any(isinstance(held, Chain) and held.check_updates for held in stage.walk()):
            acts = lambda held: not (held.children or held.placement.observes or held in self.gates)
            self.tried = set(filter(acts, stage.walk()))

    def init(self, params: Tree, frozen: frozenset[Path]) -> GuardState:
        inner = self.stage.init(params, frozen)
        placement.check_visible_exchange(self.stage, inner)
        return GuardState(empty_record(params), self.scale and self.scale.first_state(), inner)

    def run(self, flow: Flow, state: GuardState, ctx: Context) -> tuple[Flow, GuardState]:
        # If several gates object, the last one's fault is recorded.
        gates = [*self.gates, *([LossGate()] if losses_in(ctx.extra) else [])]
        gates += WeightGate.for_step(ctx.extra, has_window(state.inner))
        states: dict[Gate, Any] = dict.fromkeys(gates, EmptyState())
        states |= zip(self.stateful, find(state.inner, self.state_types), strict=True)
        if self.scale:
            states[self.scale] = state.loss_scale
            flow = self.scale.unscale(flow.tree, state.loss_scale)
            ctx = ctx._replace(extra=with_unscaled_grad(ctx.extra, flow, ctx.frozen))

        exchange = placement.exchange_in(self.stage) or self.stage
        workers = Workers.along(exchange.name, exchange.placement.axis_name)
        ctx = ctx._replace(workers=workers)
        squares = _leaf_squares(flow, state, ctx)
        own_norm = norm_from(jnp.sum(squares), flow.factor)
        squares, shared, evidence = _evidence(gates, squares, own_norm, ctx)

        fault, leaf_faults = shared.fault, fault_of(squares)
        judged = {gate: gate.judge(states[gate], evidence[gate]) for gate in gates}
        for code in judged.values():
            fault = jnp.where(code == shared.fault, fault, code)
        ctx = ctx._replace(grad_norms=(shared.norm, norm_from(squares, flow.factor)))
        flow, inner, ok, fault, leaf_faults = self._run_stages(
            flow._replace(norm=own_norm), state.inner, ctx, shared.norm, fault, leaf_faults
        )

        advanced = [g.advance(states[g], evidence[g], judged[g], fault) for g in gates]
        record = recorded(state.record, shared.norm, fault, leaf_faults)
        record, advanced = _batched((record, advanced), (state.record, list(states.values())))
        states = dict(zip(gates, advanced, strict=True))
        inner = replace(inner, self.state_types, [states[gate] for gate in self.stateful])
        new = GuardState(record, self.scale and states[self.scale], inner)
        return flow._replace(live=all_of(ok, flow.live)), new

    def _run_stages(
        self,
        grads: Flow,
        old: Any,
        ctx: Context,
        norm: jax.Array,
        fault: jax.Array,
        leaf_faults: jax.Array,
    ) -> tuple[Flow, Any, jax.Array, jax.Array, jax.Array]:
        """The updates, the stages' new state, the verdict, and the faults with the stages' own."""
        # A chain inside another library's stage has a guard of its own, whose verdict must count.
        hides_guard = lambda stage, state: isinstance(stage, Foreign) and find(state, GuardState)
        tried = [
            s for s, own in self.stage.walk_with(old) if s in self.tried or hides_guard(s, own)
        ]
        trial, new, blamed = Trial(paths(grads.tree), tried), None, jnp.zeros((), bool)
        if tried:
            _, new = self.stage.run(grads, old, ctx._replace(ok=fault == 0, trial=trial))
        sizes = (cast(size, norm.dtype) for size in trial.sizes)
        setting, too_large = forecast(
            self.stage, old, norm, lambda stage: next(sizes) if stage in tried else None
        )
        found, bad_leaves = Fault.TOO_LARGE.code_if(too_large), leaf_faults
        if tried:
            found, bad_leaves, blamed = trial.agreed(too_large, ctx.anywhere)
        # A setting that is out of range is the cause of whatever else went wrong.
        late = keep(setting == 0, (found, bad_leaves), (setting, leaf_faults))
        fault, leaf_faults = keep(fault == 0, late, (fault, leaf_faults))
        ok = xla.computed_once(fault == 0, len(trial.leaves))
        if not tried:
            return *self.stage.run(grads, old, ctx._replace(ok=ok)), ok, fault, leaf_faults

        grads, old, params = xla.unmerged((grads, old, ctx.params))
        ctx = ctx._replace(params=params, ok=ok, replays=iter(trial.replays))
        flow, kept = self.stage.run(grads, old, ctx)
        return flow, without_closed_windows(kept, new, blamed), ok, fault, leaf_faults


def _untrusted(stage: Stage, trusted: bool) -> Iterator[Stage]:
    """The other libraries' stages, except for those in a chain with `check_updates=False`."""
    trusted |= isinstance(stage, Chain) and stage.check_updates is False
    if isinstance(stage, Foreign) and not trusted:
        yield stage
    for child in stage.children:
        yield from _untrusted(child, trusted)


def _evidence(
    gates: list[Gate], squares: jax.Array, norm: jax.Array, ctx: Context
) -> tuple[jax.Array, Evidence, dict[Gate, Evidence]]:
    """What all workers agree on: each leaf's squares, the gradients' evidence, each gate's."""
    extra, workers, shards = ctx.extra, ctx.workers, ctx.shards
    square, measured = norm * norm, [gate.measure(norm, extra) for gate in gates]
    if shards.axes:  # An extra argument, such as the loss, may differ between shards.
        measured = jax.tree.map(lambda x: shards.mean(cast(x, squares.dtype)), measured)
    if workers.axis is not None:
        # One collective serves all, and one worker's inf or NaN survives the mean.
        scalars, structure = jax.tree.flatten((square, measured))
        stacked = jnp.stack([cast(x, squares.dtype) for x in scalars])
        squares, means = jnp.split(workers.mean(jnp.append(squares, stacked)), [len(squares)])
        square, measured = structure.unflatten(jnp.unstack(means))
        norm = safe_sqrt(square)
    with jax.named_scope(VERDICT):
        fault = fault_of(square)
    shared = Evidence(norm, fault, {}, extra, ctx.anywhere)
    each = (shared._replace(measured=own) for own in measured)
    return squares, shared, dict(zip(gates, each, strict=True))


def _leaf_squares(grads: Flow, state: GuardState, ctx: Context) -> jax.Array:
    """Each leaf's sum of squares. This is the guard's only read of the gradients."""
    pairs = jax.tree.leaves_with_path(grads.tree)
    leaves = [None if path in ctx.frozen else g for path, g in pairs] or [None]
    by_blocks = bool(having(state.inner, "by_blocks"))
    squares = leaf_squares(leaves, grads.factor, ctx.shards, by_blocks)
    return squares.astype(state.record.grad_norm.dtype)


def _batched(new: Tree, old: Tree) -> Tree:
    """`new`, with all the scalars that differ from `old` computed together."""
    changed = jax.tree.map(lambda n, o: None if n is o else n, new, old)
    return overlay(new, xla.in_one_kernel(changed))
