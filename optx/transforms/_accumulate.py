"""Gradient accumulation over micro-batches."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._entry import as_stage, transformation
from optx._numerics import all_of, cast, keep, scalar_dtype, wide_zeros, zero_count
from optx._protocol import (
    Context,
    Flow,
    GradientTransformation,
    Stage,
    Transform,
    refuse_loss_scale,
)
from optx._settings import NON_NEGATIVE, Check
from optx._trees import Tree, drop, overlay
from optx._workers import per_worker, workers_differ


class AccumulateState(NamedTuple):
    pending: jax.Array  # Good micro-batches since the last update.
    weight: jax.Array  # Their total weight.
    mean: Tree  # Their mean, unscaled; stale while `weight` is 0. None for leaves `inner` freezes.
    inner: Any

    def worker_marks(self) -> "AccumulateState":
        """For `per_worker`. Around an exchange, each worker accumulates its own gradients."""
        own = workers_differ(self.inner)
        weight, mean = jax.tree.map(lambda _: own, (self.weight, self.mean))
        return AccumulateState(per_worker(self.pending), weight, mean, per_worker(self.inner))

    def emptied_if_closed(self, after: "AccumulateState", flag: jax.Array) -> "AccumulateState":
        """This state with no micro-batches, if `flag` and the step to `after` used them up."""
        cleared = lambda x: jnp.where(flag & (after.pending == 0), 0, x)
        return self._replace(pending=cleared(self.pending), weight=cleared(self.weight))


def accumulate(inner: Transform, every: int) -> GradientTransformation:
    """Step `inner` on the mean gradient of `every` good micro-batches.

    Between updates it returns -0.0, so no stage may follow it. Under a chain a skipped
    micro-batch does not count, and the others are kept. `report` and the loss scale count
    micro-batches, while schedules in `inner` count updates.

    `update(..., batch_weight=tokens)` weights the mean, for micro-batches of unequal size. A chain
    skips a micro-batch whose weight is negative or not finite. If all weights are 0, the mean is 0.
    A micro-batch of weight 0 whose gradient is NaN is skipped without lowering the loss scale.

    Examples:
        >>> tx = optx.accumulate(optx.sgd(1.0), every=2)
        >>> first, state = tx.update(jnp.array(1.0), tx.init(0.0), batch_weight=1)
        >>> second, state = tx.update(jnp.array(3.0), state, batch_weight=3)
        >>> float(first), float(second)
        (-0.0, -2.5)
    """
    stage = as_stage("accumulate", "inner", inner)
    return transformation(_Accumulate(stage, Check("accumulate").integer("every", every, 1, 4)))


class _Accumulate(Stage):
    name = "accumulate"
    state_type = AccumulateState
    checked_extras = ("batch_weight",)
    final = (
        "it returns -0.0 between updates, which a later stage would take for a gradient. "
        "Move the later stages inside: accumulate(chain(...), every)."
    )

    def __init__(self, inner: Stage, every: int) -> None:
        self.inner, self.every, self.children = inner, every, (inner,)
        refuse_loss_scale(self.name, inner)

    def batch_weight(self, extra: Mapping[str, Any]) -> jax.Array | None:
        return None if extra.get("batch_weight") is None else self._weight(extra, jnp.float32)

    def _weight(self, extra: Mapping[str, Any], dtype: Any) -> jax.Array:
        weight = extra.get("batch_weight")
        weight = 1 if weight is None else weight
        return cast(Check(self.name).scalar("batch_weight", weight, NON_NEGATIVE, 1), dtype)

    def init(self, params: Tree) -> AccumulateState:
        mean = wide_zeros(drop(params, self.frozen(params)))
        weight = jnp.zeros((), scalar_dtype(params))
        return AccumulateState(zero_count(), weight, mean, self.inner.init(params))

    def step(self, flow: Flow, state: AccumulateState, ctx: Context) -> tuple[Flow, Any]:
        grads = drop(flow.values(), self.frozen(ctx.given))
        weight = self._weight(ctx.extra, state.weight.dtype)
        total = state.weight + weight
        share, fresh = weight / jnp.where(total > 0, total, 1), state.weight == 0
        mean = jax.tree.map(lambda g, m: _blend(g, m, share, fresh, ctx.ok), grads, state.mean)

        full = state.pending + 1 >= self.every
        due = all_of(ctx.ok, full)
        extra = {**ctx.extra, "batch_weight": total} if "batch_weight" in ctx.extra else ctx.extra
        flow, inner = self.inner.run(
            Flow(overlay(flow.tree, mean)), state.inner, ctx._replace(ok=due, extra=extra)
        )
        counts = jnp.where(full, 0, state.pending + 1), jnp.where(full, 0, total)
        pending, total = keep(ctx.ok, counts, (state.pending, state.weight))
        live = all_of(due, flow.live)
        return flow._replace(live=live), AccumulateState(pending, total, mean, inner)


@jax.jit
def _blend(
    grad: jax.Array, mean: jax.Array, share: jax.Array, fresh: jax.Array, ok: jax.Array | None
) -> jax.Array:
    # A running mean cannot overflow as a weighted sum can. It is cleared when next written, not
    # when used, so that `inner` reads it straight from the state's buffer.
    start = jnp.where(fresh, 0, mean)
    return keep(ok, start + cast(share, mean.dtype) * (cast(grad, mean.dtype) - start), mean)
