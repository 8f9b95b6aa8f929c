"""The one verdict on a step, and the record that it leaves."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._norms import leaf_squares
from optx._numerics import all_of, cast, increment, keep, safe_sqrt, scalar_dtype, zero_count
from optx._protocol import Context, Flow, Stage, wrong_state
from optx._trees import Path, Tree, is_trainable, paths
from optx._workers import Workers, workers_differ


class Fault(enum.IntEnum):
    """Why a step was skipped. The numbers are stored in checkpoints."""

    NONE = 0
    OVERFLOW = 1  # An inf, or a sum of squares that is one.
    NAN = 2
    EXTRA = 3  # An extra argument of `update` that a stage cannot take.
    UPDATE = 4
    STATE = 5


class SkipRecord(NamedTuple):
    steps: jax.Array
    skipped: jax.Array
    consecutive_skipped: jax.Array
    grad_norm: jax.Array
    steps_at_skip: jax.Array  # This and the next two are of the last skip.
    fault: jax.Array
    leaf_faults: jax.Array  # A `Fault` for each trainable leaf, in tree order; at least one slot.


class GuardState(NamedTuple):
    """The state of a transform that holds a chain. Only `inner` stands still on a bad step."""

    record: SkipRecord
    loss_scale: Any  # None without one.
    inner: Any


class Guard:
    """Runs a stage that holds a chain, or skips it whole."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.scaler = next((held.scaler for held in stage.walk() if held.scaler), None)
        self.by_blocks = any(held.reads_blocks for held in stage.walk())
        self.checks_updates = any(held.checks_updates for held in stage.walk())
        self.exchange = stage.across_workers() or stage

    def init(self, params: Tree) -> GuardState:
        record = SkipRecord(
            steps=zero_count(),
            skipped=zero_count(),
            consecutive_skipped=zero_count(),
            grad_norm=jnp.zeros((), scalar_dtype(params)),
            steps_at_skip=zero_count(),
            fault=jnp.zeros((), jnp.int8),
            leaf_faults=jnp.zeros(max(len(jax.tree.leaves(params)), 1), jnp.int8),
        )
        inner = self.stage.init(params)
        if self.exchange.axis_name is None and workers_differ(inner):
            raise ValueError(
                f"{self.stage.name}: another library's stage hides a dgc with an axis_name, so "
                "each worker would decide alone what to skip. Make dgc a stage of this optx.chain."
            )
        return GuardState(record, self.scaler and self.scaler.init(), inner)

    def run(self, flow: Flow, state: GuardState, ctx: Context) -> tuple[Flow, GuardState]:
        self._check_state(state, flow.tree)
        if self.scaler:
            flow = self.scaler.unscale(flow.tree, state.loss_scale)
        workers = Workers.along(self.exchange.name, self.exchange.axis_name)
        own, norm, fault, leaf_faults = self._judge(
            flow, ctx, state.record.grad_norm.dtype, workers
        )

        watcher = _Watcher(paths(flow.tree)) if self.checks_updates else None
        ctx = ctx._replace(ok=fault == 0, watch=watcher and watcher.watch)
        flow, inner = self.stage.run(flow._replace(norm=own), state.inner, ctx)
        if watcher:
            fault, leaf_faults = keep(
                ctx.ok, watcher.judge(inner, state.inner, workers), (fault, leaf_faults)
            )
            inner = keep(fault == 0, inner, state.inner)

        ok = fault == 0
        loss_scale = self.scaler and self.scaler.advance(state.loss_scale, ok)
        record = _recorded(state.record, norm, fault, leaf_faults)
        return flow._replace(live=all_of(ok, flow.live)), GuardState(record, loss_scale, inner)

    def _judge(
        self, flow: Flow, ctx: Context, dtype: Any, workers: Workers
    ) -> tuple[jax.Array, ...]:
        """The true gradients' norm here and over all workers, the step's fault, and each leaf's."""
        leaves = [None if p in ctx.frozen else g for p, g in jax.tree.leaves_with_path(flow.tree)]
        squares = leaf_squares(leaves or [None], self.by_blocks).astype(dtype)
        total = jnp.sum(squares)
        own = norm = safe_sqrt(total) * (1 if flow.factor is None else flow.factor.astype(dtype))
        admitted = all_of(*(stage.admits(ctx.extra) for stage in self.stage.walk()))
        if workers.axis is not None:  # One worker's inf or NaN survives a mean.
            refused = cast(admitted is not None and ~admitted, dtype)
            means = workers.mean(jnp.append(squares, jnp.stack([total, own * own, refused])))
            squares, (total, square, refused) = means[:-3], means[-3:]
            norm, admitted = safe_sqrt(square), refused == 0
        fault = jnp.maximum(_fault_of(total), _fault_of(norm * norm))
        if admitted is not None:
            fault = jnp.where(admitted, fault, _code(Fault.EXTRA))
        return own, norm, fault, _fault_of(squares)

    def _check_state(self, state: GuardState, grads: Tree) -> None:
        name = self.stage.name
        if not isinstance(state, GuardState):
            raise wrong_state(name, state)
        if (state.loss_scale is None) != (self.scaler is None):
            has, lacks = ("transform", "state") if self.scaler else ("state", "transform")
            raise ValueError(
                f"{name}: the {has} has a loss scale but the {lacks} has none. "
                "Use the state that this transform's init(params) returned."
            )
        leaves, slots = len(jax.tree.leaves(grads)), state.record.leaf_faults.shape
        if (max(leaves, 1),) != slots:
            raise ValueError(
                f"{name}: the gradients have {leaves} floating leaves, but the state was made for "
                f"{slots[-1]}. Pass the same tree to init and update; with params as the third "
                "argument, the error names the leaf."
            )


class _Watcher:
    """Gathers what `check_updates` looks at while the stages run."""

    def __init__(self, leaves: list[Path]) -> None:
        self.bad = dict.fromkeys(leaves or [()], jnp.asarray(False))

    def watch(self, updates: Tree, live: jax.Array | None) -> None:
        for path, update in jax.tree.leaves_with_path(updates):
            self.bad[path] |= keep(live, ~jnp.isfinite(update).all(), False)

    def judge(self, new: Any, old: Any, workers: Workers) -> tuple[jax.Array, jax.Array]:
        # A value that was never finite is no fault: a best loss may well start at inf.
        pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
        spoilt = [(jnp.isfinite(o) & ~jnp.isfinite(n)).any() for n, o in pairs if is_trainable(n)]
        bad = workers.any(jnp.stack([*self.bad.values(), jnp.array(spoilt, bool).any()]))
        leaf_faults = _code(Fault.UPDATE) * bad[:-1].astype(jnp.int8)
        state_fault = _code(Fault.STATE) * bad[-1].astype(jnp.int8)
        return jnp.where(leaf_faults.any(), _code(Fault.UPDATE), state_fault), leaf_faults


def _code(fault: Fault) -> jax.Array:
    return cast(int(fault), jnp.int8)


def _fault_of(squares: jax.Array) -> jax.Array:
    overflow = jnp.where(jnp.isinf(squares), _code(Fault.OVERFLOW), _code(Fault.NONE))
    return jnp.where(jnp.isnan(squares), _code(Fault.NAN), overflow)


def _recorded(
    old: SkipRecord, norm: jax.Array, fault: jax.Array, leaf_faults: jax.Array
) -> SkipRecord:
    taken = old._replace(steps=increment(old.steps), consecutive_skipped=zero_count())
    skipped = old._replace(
        skipped=increment(old.skipped),
        consecutive_skipped=increment(old.consecutive_skipped),
        steps_at_skip=old.steps,
        fault=fault,
        leaf_faults=leaf_faults,
    )
    # The old norm is read, to no effect, because jit drops an unread input. Its donated buffer
    # would be missing, each later scalar would be paired with another's, and all would be copied.
    norm = jnp.where(old.steps < 0, old.grad_norm, norm)
    return keep(fault == 0, taken, skipped)._replace(grad_norm=norm)
