"""Gradient accumulation over micro-batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.checks import Check, Rate, Schedule, is_one_bool, rate_at
from optx._base.conversion import Conversion
from optx._base.fields import all_states, update_counts
from optx._base.numerics import all_of, cast, increment, keep, scalar_dtype, wide_zeros, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, drop, overlay
from optx._core.arguments import LOSS_EXTRAS
from optx._core.context import Context
from optx._core.entry import as_stage, transformation
from optx._core.flow import Flow
from optx._core.foreign.withheld import Withheld
from optx._core.placement import exchange_in
from optx._core.protocol import GradientTransformation, Transform
from optx._core.stage import Stage, Wrapper
from optx._core.traits import Passes, Placement
from optx._core.weight_gate import batch_weight
from optx._core.windows import Accumulator, without_closed_windows
from optx._exchange.workers import PerWorkerState, Workers, per_worker, tree_of, workers_differ


@Accumulator.register
@PerWorkerState.register
@state_class(averages=("mean",), inner=("inner",), window="weight")
class AccumulateState(NamedTuple):
    """The state of `accumulate`."""

    pending: jax.Array  # Good micro-batches since the last update.
    # Their total weight. It is -0.0 after a window that had no examples, and so made no update.
    weight: jax.Array
    # Their mean gradient, unscaled. It is out of date while `weight` is 0, and is None at the
    # leaves that `inner` freezes.
    mean: Tree
    inner: Any

    def per_worker_leaves(self) -> "AccumulateState | None":
        """If `inner` exchanges gradients, as `dgc` does, each worker has a separate window."""
        if not workers_differ(self.inner):
            return None
        weight, mean = tree_of(True, (self.weight, self.mean))
        return AccumulateState(tree_of(False, self.pending), weight, mean, per_worker(self.inner))

    def emptied(self, after: "AccumulateState", flag: jax.Array) -> "AccumulateState":
        cleared = lambda x: jnp.where(flag & (after.pending == 0), 0, x)
        inner = without_closed_windows(self.inner, after.inner, flag)
        return AccumulateState(cleared(self.pending), cleared(self.weight), self.mean, inner)

    def has_closed(self) -> jax.Array:
        """Whether the last good micro-batch closed a window and made an update."""
        return (self.pending == 0) & ~jnp.signbit(self.weight)

    def progress(self) -> str:
        *_, innermost = (x for x in all_states(self) if isinstance(x, AccumulateState))
        made = max(map(int, update_counts(innermost.inner)), default=None)
        waiting = f"{int(self.pending)} waiting for the next"
        if made is None:
            return f"{waiting} update."
        return f"{made} update{'s' * (made != 1)} made, {waiting}."


@state_class(
    Conversion(only_schedules_count=True, is_schedule=True), inner=("inner",), count="count"
)
class CountedState(NamedTuple):
    """What `AccumulateState.inner` holds if `every` is a schedule, which needs the update count."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    inner: Any


def accumulate(inner: Transform, every: int | Schedule) -> GradientTransformation:
    """Average the gradients of several micro-batches, and step `inner` once on their mean.

    Call `update` once for each micro-batch. The micro-batches of one update are called a window.
    The call that fills the window returns the update of `inner`, and the other calls return -0.0. A
    later stage would take those zeros for gradients, so only `record_norms` may follow
    `accumulate`.

    Inside a `chain`, a micro-batch that is skipped does not count, and the window keeps the others.
    `report` and the loss scale count micro-batches, while the schedules in `inner` count updates.

    `update` takes three optional extra arguments:

    - `batch_weight=tokens` weights the mean, for micro-batches of unequal size. A chain skips a
      micro-batch whose weight is negative or not finite. A window whose weights are all 0 makes no
      update. A micro-batch of weight 0 whose gradient is NaN is skipped without lowering the loss
      scale.
    - `flush=True` closes the window with this micro-batch even if it is not full, as at the end of
      an epoch. The flag may be traced. The window stays open if this micro-batch is skipped, or if
      all the window's weights are 0.
    - `per_window={"value": mean_loss}` gives `inner` extra arguments that describe the whole
      window. The values from the call that closes the window are used. You need this if a stage in
      `inner` uses `loss`, or optax's `value`, `grad` or `value_fn`. Passed directly, those describe
      only one micro-batch, and using them raises an error.

    Args:
        inner: The transform to step on the mean gradient.
        every: The number of micro-batches in a window, as an integer or a schedule of the update
            count. A schedule's value is rounded to the nearest integer, and counts as at least 1.

    Returns:
        A transform that makes one update for each window.

    Examples:
        >>> tx = optx.accumulate(optx.sgd(1.0), every=2)
        >>> first, state = tx.update(jnp.array(1.0), tx.init(0.0), batch_weight=1)
        >>> second, state = tx.update(jnp.array(3.0), state, batch_weight=3)
        >>> float(first), float(second)
        (-0.0, -2.5)
    """
    stage = as_stage("accumulate", "inner", inner)
    check = Check("accumulate")
    if callable(every):
        return transformation(_Accumulate(_Counted(stage), check.rate("every", every, 4)))
    return transformation(_Accumulate(stage, check.integer("every", every, 1, 4)))


class _Counted(Wrapper):
    """Counts the updates of `inner`, for a schedule of `every` to read."""

    name = "accumulate"
    state_type = CountedState

    def __init__(self, inner: Stage) -> None:
        self.children = (inner,)

    def init(self, params: Tree, frozen: frozenset[Path]) -> CountedState:
        return CountedState(zero_count(), self.inner.init(params, frozen))

    def step(self, flow: Flow, state: CountedState, ctx: Context) -> tuple[Flow, CountedState]:
        flow, inner = self.inner.run(flow, state.inner, ctx)
        return flow, CountedState(keep(ctx.ok, increment(state.count), state.count), inner)


class _Accumulate(Wrapper):
    name = "accumulate"
    state_type = AccumulateState
    reads = ("batch_weight", "flush", "per_window")
    placement = Placement(
        Passes.SOME_STEPS,
        last="it returns -0.0 between updates, which a later stage would take for a gradient. "
        "Move the later stages inside: accumulate(chain(...), every).",
    )

    def __init__(self, inner: Stage, every: Rate) -> None:
        self.children, self.every = (inner,), every

    def init(self, params: Tree, frozen: frozenset[Path]) -> AccumulateState:
        mean = wide_zeros(drop(params, self.frozen(params)))
        weight = jnp.zeros((), scalar_dtype(params))
        return AccumulateState(zero_count(), weight, mean, self.inner.init(params, frozen))

    def step(self, flow: Flow, state: AccumulateState, ctx: Context) -> tuple[Flow, Any]:
        grads = drop(flow.values(), self.frozen(ctx.given))
        weight = batch_weight(self.name, ctx.extra, state.weight.dtype)
        weight = weight if ctx.window_weight is None else cast(ctx.window_weight, weight.dtype)
        total = state.weight + weight
        share, fresh = weight / jnp.where(total > 0, total, 1), state.weight == 0
        mean = jax.tree.map(
            lambda g, m: _updated_mean(g, m, share, fresh, ctx.ok), grads, state.mean
        )

        has_examples = self._has_examples(ctx.extra, total)
        full = self._is_full(state) | (self._is_flushed(ctx.extra) & has_examples)
        due = all_of(ctx.ok, full & has_examples)
        extra = self._for_inner(ctx.extra)
        if extra.get("batch_weight") is not None:
            extra = {**extra, "batch_weight": total}
        elif extra.get("flush") is not None or callable(self.every):
            # Windows can differ in size here. An `accumulate` inside this one gets each window as
            # one micro-batch, and must weight it by its size.
            size = total if callable(self.every) else total / self.every
            ctx = ctx._replace(window_weight=size)
        inside = ctx._replace(ok=due, is_rarely_ok=True, extra=extra)
        flow, inner = self.inner.run(Flow(overlay(flow.tree, mean)), state.inner, inside)
        closed = jnp.where(has_examples, 0.0, -0.0)
        counts = jnp.where(full, 0, state.pending + 1), jnp.where(full, closed, total)
        pending, total = keep(ctx.ok, counts, (state.pending, state.weight))
        live = all_of(due, flow.live)
        return flow._replace(live=live), AccumulateState(pending, total, mean, inner)

    def _for_inner(self, extra: Mapping[str, Any]) -> Mapping[str, Any]:
        """The extra arguments, with those of the window in place of those of this micro-batch."""
        given = {} if extra.get("per_window") is None else extra["per_window"]
        if not isinstance(given, Mapping):
            example = "per_window={'value': mean_loss}"
            raise TypeError(Check(self.name).fault("per_window", "a dict", given, example))
        withheld = {
            name: Withheld(
                f"accumulate: a stage in inner uses {name}, which describes only one micro-batch "
                f"of the window. Pass that of the whole window: update(..., per_window={{{name!r}: "
                "...}). Or use train_step with micro_batches, which passes the mean loss."
            )
            for name in LOSS_EXTRAS
            if extra.get(name) is not None and self.every != 1
        }
        return {**extra, **withheld, **given}

    def _is_full(self, state: AccumulateState) -> jax.Array:
        """Whether the micro-batch that comes next fills the window."""
        if not callable(self.every):
            return state.pending + 1 >= self.every
        every = jnp.round(rate_at(self.name, self.every, state.inner.count, jnp.float32))
        return ~(cast(state.pending + 1, jnp.float32) < every)  # Even a NaN closes the window.

    def _is_flushed(self, extra: Mapping[str, Any]) -> Any:
        flush = False if extra.get("flush") is None else extra["flush"]
        if not is_one_bool(flush):
            raise TypeError(Check(self.name).fault("flush", "one bool", flush, "flush=i == last"))
        return flush

    def _has_examples(self, extra: Mapping[str, Any], total: jax.Array) -> Any:
        """Whether the window holds any weight, on any worker."""
        if extra.get("batch_weight") is None:
            return True
        exchange = exchange_in(self) or self
        return Workers.along(exchange.name, exchange.placement.axis_name).any(total > 0)


@jax.jit
def _updated_mean(
    grad: jax.Array, mean: jax.Array, share: jax.Array, fresh: jax.Array, ok: jax.Array | None
) -> jax.Array:
    # Keep a running mean, because a weighted sum could overflow. The old mean is cleared here, on
    # the first micro-batch after an update, so that `inner` can read the finished mean straight
    # from the state's buffer.
    start = jnp.where(fresh, 0, mean)
    return keep(ok, start + cast(share, mean.dtype) * (cast(grad, mean.dtype) - start), mean)
