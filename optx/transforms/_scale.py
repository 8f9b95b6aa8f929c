"""Multiply the updates by a factor or a learning rate."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.checks import FINITE, Check, Rate, last_rate, rate_at
from optx._base.numerics import derivative_if, increment, keep, scalar_dtype, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.entry import transformation
from optx._core.protocol import (
    Applies,
    Context,
    EmptyState,
    Flow,
    GradientTransformation,
    Placement,
    Stage,
)


@state_class(count="count", only_schedules_count=True, is_schedule=True)
class ScheduleState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]


def scale(factor: Rate) -> GradientTransformation:
    """Multiply the updates by `factor`: a number of either sign, a JAX scalar or a schedule.

    Examples:
        >>> tx, grads = optx.scale(-2), jnp.array([1.0, 2.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-2.0, -4.0]
    """
    factor = Check("scale").rate("factor", factor, 1.0, FINITE)
    applies = Applies.FACTOR if isinstance(factor, float) and factor > 0 else Applies.UNKNOWN
    return transformation(_Scale("scale", factor, applies=applies))


def scale_by_learning_rate(learning_rate: Rate) -> GradientTransformation:
    """Multiply the updates by minus `learning_rate`, which turns a direction into a descent.

    Examples:
        >>> tx, grads = optx.scale_by_learning_rate(0.5), jnp.array([1.0, 2.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-0.5, -1.0]
    """
    check = Check("scale_by_learning_rate")
    rate = check.rate("learning_rate", learning_rate, 1e-3)
    return transformation(_LearningRate(check.call, rate, applies=Applies.RATE))


class Rated(Stage):
    """A stage with one coefficient, `rate`. If that is a schedule, the state is its count."""

    argument = "rate"

    def __init__(self, name: str, rate: Rate, **placement: Any) -> None:
        self.name, self.rate, self.settings = name, rate, {self.argument: rate}
        self.placement = Placement(counts=True, **placement)
        self.state_type = ScheduleState if callable(rate) else EmptyState

    def apply(self, flow: Flow, rate: jax.Array, ctx: Context) -> Flow:
        raise NotImplementedError

    def last(self, state: Any) -> jax.Array:
        return last_rate(self.name, self.rate, state.count if callable(self.rate) else 0)

    def init(self, params: Tree, frozen: frozenset[Path]) -> ScheduleState | EmptyState:
        return ScheduleState(zero_count()) if callable(self.rate) else EmptyState()

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        count = state.count if callable(self.rate) else None
        rate = rate_at(self.name, self.rate, count, scalar_dtype(flow.tree))
        flow = self.apply(flow, derivative_if(ctx.ok, rate), ctx)
        return flow, keep(ctx.ok, jax.tree.map(increment, state), state)


class _Scale(Rated):
    argument = "factor"

    def apply(self, flow: Flow, rate: jax.Array, ctx: Context) -> Flow:
        return flow.multiplied(rate, self.rate, ctx)

    def rate_after(self, rate: jax.Array | None, state: Any) -> jax.Array | None:
        return rate if rate is None else rate * self.last(state)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return size * jnp.abs(values[self.argument])


class _LearningRate(_Scale):
    argument = "learning_rate"

    def apply(self, flow: Flow, rate: jax.Array, ctx: Context) -> Flow:
        return flow.multiplied(-rate, self.rate, ctx)

    def rate_after(self, rate: jax.Array | None, state: Any) -> jax.Array:
        return self.last(state) * (1 if rate is None else rate)
