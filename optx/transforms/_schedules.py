"""Schedules: functions from the number of updates so far to a learning rate."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optx._base.checks import NON_NEGATIVE, Check, Scalar, Schedule
from optx._base.numerics import cast


def piecewise_constant(boundaries: Sequence[int], values: Sequence[Scalar]) -> Schedule:
    """A learning rate that jumps to a new value at each boundary.

    Args:
        boundaries: The counts at which the learning rate changes, in increasing order.
        values: The learning rate before the first boundary, and then from each boundary on. They
            are the rates themselves, as in Paddle's `PiecewiseDecay`, and not factors as in optax.

    Returns:
        A function from the number of updates so far to the learning rate.

    Examples:
        >>> schedule = optx.piecewise_constant([2], [1.0, 0.5])
        >>> [float(schedule(count)) for count in range(4)]
        [1.0, 1.0, 0.5, 0.5]
    """
    check = Check("piecewise_constant")
    edges = [check.integer(f"boundaries[{i}]", b, 0, 1000) for i, b in enumerate(boundaries)]
    rates = [check.scalar(f"values[{i}]", v, NON_NEGATIVE, 1e-3) for i, v in enumerate(values)]
    if any(a >= b for a, b in itertools.pairwise(edges)):
        raise ValueError(check.fault("boundaries", "increasing", edges, sorted(set(edges))))
    if len(rates) != len(edges) + 1:
        wanted = f"{len(edges) + 1} rates, one more than the boundaries"
        raise ValueError(check.fault("values", wanted, rates, "one for each interval"))

    def schedule(count: ArrayLike) -> jax.Array:
        rate = jnp.full(jnp.shape(count), cast(rates[0], float))
        for edge, later in zip(edges, rates[1:], strict=True):
            rate = jnp.where(jnp.asarray(count) >= edge, cast(later, float), rate)
        return rate

    return schedule


def warmup_cosine(peak: Scalar, warmup_steps: int, total_steps: int, end: Scalar = 0.0) -> Schedule:
    """Rise linearly from 0 to `peak`, fall along half a cosine to `end`, and stay there.

    At a negative count the rate is 0, so `schedule(count - 500)` starts 500 updates late.

    Args:
        peak: The learning rate at count `warmup_steps`.
        warmup_steps: The length of the rise. With 0 the first update runs at `peak`.
        total_steps: The count at which `end` is reached, warm-up included.
        end: The final learning rate.

    Returns:
        A function from the number of updates so far to the learning rate.

    Examples:
        >>> schedule = optx.warmup_cosine(1.0, warmup_steps=2, total_steps=4)
        >>> [round(float(schedule(count)), 3) for count in range(6)]
        [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    check = Check("warmup_cosine")
    peak = check.scalar("peak", peak, NON_NEGATIVE, 1e-3)
    end = check.scalar("end", end, NON_NEGATIVE, 0.0)
    warmup = check.integer("warmup_steps", warmup_steps, 0, 100)
    total = check.integer("total_steps", total_steps, 1, 1000)
    if total <= warmup:
        wanted = f"more than warmup_steps={warmup}, which it includes"
        raise ValueError(check.fault("total_steps", wanted, total, warmup + total))

    def schedule(count: ArrayLike) -> jax.Array:
        t, top, bottom = cast(count, float), cast(peak, float), cast(end, float)
        left = jnp.clip((total - t) / (total - warmup), 0, 1)
        # Write (1 + cos) / 2 as a squared sine, which keeps its precision as it nears zero.
        falling = bottom + (top - bottom) * jnp.square(jnp.sin(jnp.pi / 2 * left))
        return jnp.where(t < warmup, top * jnp.maximum(t, 0) / max(warmup, 1), falling)

    return schedule


def warmup_stable_decay(
    peak: Scalar, warmup_steps: int, total_steps: int, decay_steps: int, end: Scalar = 0.0
) -> Schedule:
    """Rise linearly from 0 to `peak`, stay there, and fall linearly to `end` in the last steps.

    Until the decay begins, the rate does not depend on `total_steps`. So you can make a run longer
    by going on from a checkpoint before its decay. At a negative count the rate is 0.

    Args:
        peak: The learning rate between the warm-up and the decay.
        warmup_steps: The length of the rise. With 0, the first update runs at `peak`.
        total_steps: The count from which the rate is `end`. It includes the warm-up and the decay.
        decay_steps: The length of the fall. With 0, the rate is `peak` until `total_steps`.
        end: The final learning rate.

    Returns:
        A function from the number of updates so far to the learning rate.

    Examples:
        >>> schedule = optx.warmup_stable_decay(1.0, warmup_steps=2, total_steps=6, decay_steps=2)
        >>> [float(schedule(count)) for count in range(8)]
        [0.0, 0.5, 1.0, 1.0, 1.0, 0.5, 0.0, 0.0]
    """
    check = Check("warmup_stable_decay")
    peak = check.scalar("peak", peak, NON_NEGATIVE, 1e-3)
    end = check.scalar("end", end, NON_NEGATIVE, 0.0)
    warmup = check.integer("warmup_steps", warmup_steps, 0, 100)
    total = check.integer("total_steps", total_steps, 1, 1000)
    decay = check.integer("decay_steps", decay_steps, 0, 200)
    if total < warmup + decay:
        wanted = f"at least warmup_steps + decay_steps = {warmup + decay}, which it includes"
        raise ValueError(check.fault("total_steps", wanted, total, warmup + decay + total))

    def schedule(count: ArrayLike) -> jax.Array:
        t, top, bottom = cast(count, float), cast(peak, float), cast(end, float)
        left = jnp.clip((total - t) / max(decay, 1), 0, 1)
        falling = top * left + bottom * (1 - left)
        return jnp.where(t < warmup, top * jnp.maximum(t, 0) / max(warmup, 1), falling)

    return schedule
