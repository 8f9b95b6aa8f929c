"""The one verdict on a step, and the record that it leaves."""

import enum
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._late_faults import LateFaults, without_closed_windows
from optx._norms import leaf_squares, norm_from
from optx._numerics import (
    all_of,
    cast,
    distinct,
    increment,
    keep,
    safe_sqrt,
    scalar_dtype,
    zero_count,
)
from optx._protocol import Context, Flow, Stage
from optx._trees import Tree, paths
from optx._workers import Workers, workers_differ


class Fault(enum.IntEnum):
    """Why a step was skipped. The numbers are stored in checkpoints."""

    NONE = 0
    OVERFLOW = 1  # An inf, or a sum of squares that is one.
    NAN = 2
    EXTRA = 3  # An extra argument of `update` that a stage cannot take.
    UPDATE = 4
    STATE = 5
    EMPTY = 6  # Non-finite gradients from a micro-batch of weight 0, such as a mean over no tokens.


class SkipRecord(NamedTuple):
    steps: jax.Array
    skipped: jax.Array
    consecutive_skipped: jax.Array
    grad_norm: jax.Array
    steps_at_skip: jax.Array  # This and the next two are of the last skip.
    fault: jax.Array
    leaf_faults: jax.Array  # A `Fault` for each trainable leaf, in tree order; at least one slot.

    set_by = MappingProxyType({"leaf_faults": "number of floating leaves"})


class GuardState(NamedTuple):
    """The state of a transform that holds a chain. Only `inner` stands still on a bad step."""

    record: SkipRecord
    loss_scale: Any  # None without one.
    inner: Any

    set_by = MappingProxyType({"loss_scale": "loss scale"})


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
        if self.scaler:
            flow = self.scaler.unscale(flow.tree, state.loss_scale)
        workers = Workers.along(self.exchange.name, self.exchange.axis_name)
        own, norm, fault, leaf_faults = self._judge(
            flow, ctx, state.record.grad_norm.dtype, workers
        )
        overflowed = (fault == Fault.OVERFLOW.value) | (fault == Fault.NAN.value)

        late = LateFaults(paths(flow.tree), self.checks_updates)
        grads, ctx = flow._replace(norm=own), ctx._replace(ok=fault == 0)
        flow, inner = self.stage.run(grads, state.inner, ctx._replace(late=late))
        if late.possible:
            updates, vetoed, bad_state, blamed = late.agreed(inner, state.inner, workers)
            found = _code_if(bad_state, Fault.STATE)
            found = jnp.where(updates.any() | vetoed, _code(Fault.UPDATE), found)
            fault, leaf_faults = keep(
                ctx.ok, (found, _code_if(updates, Fault.UPDATE)), (fault, leaf_faults)
            )
            # That run was only a trial. Selecting between its state and the old one would hold both
            # in memory, with the updates. A second run that knows the verdict works in place.
            grads, old, params = distinct((grads, state.inner, ctx.params))
            ctx = ctx._replace(params=params, ok=fault == 0, trial_results=iter(late.results))
            trial = inner
            flow, inner = self.stage.run(grads, old, ctx)
            inner = without_closed_windows(inner, trial, blamed)

        ok = fault == 0
        loss_scale = self.scaler and self.scaler.advance(state.loss_scale, ok, overflowed)
        record = _recorded(state.record, norm, fault, leaf_faults)
        return flow._replace(live=all_of(ok, flow.live)), GuardState(record, loss_scale, inner)

    def _judge(
        self, flow: Flow, ctx: Context, dtype: Any, workers: Workers
    ) -> tuple[jax.Array, ...]:
        """The true gradients' norm here and over all workers, the step's fault, and each leaf's."""
        leaves = [None if p in ctx.frozen else g for p, g in jax.tree.leaves_with_path(flow.tree)]
        squares = leaf_squares(leaves or [None], flow.factor, self.by_blocks).astype(dtype)
        own = norm = norm_from(jnp.sum(squares), flow.factor)

        weights = (stage.batch_weight(ctx.extra) for stage in self.stage.walk())
        weight = next((w for w in weights if w is not None), None)
        square = counted = own * own
        refused = jnp.zeros((), dtype)
        if weight is not None:
            counted = jnp.where(weight == 0, 0, square)
            refused = cast(~(jnp.isfinite(weight) & (weight >= 0)), dtype)
        if workers.axis is not None:  # One worker's inf or NaN survives a mean.
            means = workers.mean(jnp.append(squares, jnp.stack([square, counted, refused])))
            squares, (square, counted, refused) = means[:-3], means[-3:]
            norm = safe_sqrt(square)
        fault = _fault_of(counted)
        if weight is not None:
            fault = jnp.where(fault == 0, _code_if(~jnp.isfinite(square), Fault.EMPTY), fault)
            fault = jnp.where(refused == 0, fault, _code(Fault.EXTRA))
        return own, norm, fault, _fault_of(squares)


def _code(fault: Fault) -> jax.Array:
    return cast(int(fault), jnp.int8)


def _code_if(flag: jax.Array, fault: Fault) -> jax.Array:
    return jnp.where(flag, _code(fault), _code(Fault.NONE))


def _fault_of(squares: jax.Array) -> jax.Array:
    overflow = _code_if(jnp.isinf(squares), Fault.OVERFLOW)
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
