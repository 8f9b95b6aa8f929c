"""Multiply the updates by a factor or a learning rate."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.checks import FINITE, Check, Rate, Setting, rate_at
from optx._base.conversion import Conversion
from optx._base.numerics import derivative_if, increment, keep, scalar_dtype, zero_count
from optx._base.optax_habits import refusing_optax_arguments
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.context import Context
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.protocol import EmptyState, GradientTransformation
from optx._core.stage import Stage
from optx._core.traits import Applies, Placement

# The range of a rate during a run. It may be negative, since a schedule's rounding can make it so.
RUNNING_RATE = FINITE


@state_class(Conversion(only_schedules_count=True, is_schedule=True), count="count")
class ScheduleState(NamedTuple):
    """The count of updates, for a stage that needs it only to evaluate a schedule."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]


@refusing_optax_arguments("step_size")
def scale(factor: Rate) -> GradientTransformation:
    """Multiply the updates by a factor.

    Args:
        factor: A number of either sign, a JAX scalar or a schedule.

    Returns:
        A transform. Its only state is the count of updates, if `factor` is a schedule.

    Examples:
        >>> tx, grads = optx.scale(-2), jnp.array([1.0, 2.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-2.0, -4.0]
    """
    factor = Check("scale").rate("factor", factor, 1.0, FINITE)
    applies = Applies.FACTOR if isinstance(factor, float) and factor > 0 else Applies.UNKNOWN
    return transformation(_Scale("scale", factor, applies=applies))


@refusing_optax_arguments("flip_sign")
def scale_by_learning_rate(learning_rate: Rate) -> GradientTransformation:
    """Multiply the updates by minus the learning rate, so that adding them lowers the loss.

    Args:
        learning_rate: A number that is not negative, a JAX scalar or a schedule.

    Returns:
        A transform. Its only state is the count of updates, if `learning_rate` is a schedule.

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

    argument = "rate"  # The name that the user knows the coefficient by.

    def __init__(self, name: str, rate: Rate, **placement: Any) -> None:
        self.name, self.rate = name, rate
        self.settings = {self.argument: Setting(rate, RUNNING_RATE)}
        self.placement = Placement(counts=True, **placement)
        self.state_type = ScheduleState if callable(rate) else EmptyState

    def apply(self, flow: Flow, rate: jax.Array, ctx: Context) -> Flow:
        """The stage's result, given the present value of its coefficient."""
        raise NotImplementedError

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
        return flow.multiplied(rate, self.rate, ctx.ok is not None)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return size * jnp.abs(values[self.argument])


class _LearningRate(_Scale):
    argument = "learning_rate"

    def apply(self, flow: Flow, rate: jax.Array, ctx: Context) -> Flow:
        return flow.multiplied(-rate, self.rate, ctx.ok is not None)
