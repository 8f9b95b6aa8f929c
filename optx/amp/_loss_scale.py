"""Loss scales: the gate that unscales the gradients, and adapts the scale to overflows.

The plain rule is that of Paddle and torch: lower the scale after an overflow, and raise it after
many good steps in a row.

A bad batch, such as one with a NaN in its data, looks like an overflow, but no lower scale cures
it. Under the plain rule, frequent bad batches push the scale down until the gradients underflow.
The "rebound" undoes that: the scale doubles on each good step until the scaled gradients are large
again. It keeps two numbers, which together are called its memory:

- `debt` measures how far overflows have lowered the scale, in eighths of a halving. A rebound
  starts when it reaches a limit.
- `tries` is the number of overflows that it takes to end the rebound, and 0 if none is under way.
  Overflows in a row count as one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import Check, Range
from optx._base.conversion import Conversion
from optx._base.numerics import cast, increment, keep, scalar_dtype
from optx._base.state_classes import state_class
from optx._base.trees import Tree
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.gate import Account, Evidence, GateState, LossScaleGate, is_stuck
from optx._core.protocol import GradientTransformation
from optx._core.record import Fault, SkipRecord

# Outside this range, the scale or its inverse is subnormal in float32, and is flushed to zero.
SCALE = Range("in [2**-126, 2**126]", lambda x: 2.0**-126 <= x <= 2.0**126)
GROWTH = Range("finite and > 1", lambda x: 1 < x < 2.0**127 and np.float32(x) > 1)
BACKOFF = Range("in (0, 1)", lambda x: 0 < x < 1 and np.float32(x) < 1)

# `bench loss_scale` measures the constants below, on bad batches, on good batches with unusually
# large gradients, and on real overflows.
#
# These two are norms of the scaled gradients. Below the first, the gradients may be in danger of
# underflow. A rebound ends when the norm reaches the second.
_SMALL_NORM, _LARGE_NORM = 2.0**11, 2.0**14

# A rebound starts when the debt reaches `_DEBT_LIMIT`, which is ten halvings. By then even a good
# batch with gradients 500 times the usual size has stopped overflowing. While the norm is not
# small, the debt is cut back to `_SAFE_DEBT`, which is four halvings. Six more halvings are then
# needed, so the norm is below 64 when a rebound starts. For the same reason, a run that keeps
# meeting bad batches needs only six halvings to start its next rebound.
_HALVING, _SAFE_DEBT, _DEBT_LIMIT, _MAX_DEBT = 8, 32, 80, 2**11 - 1

# An overflow that comes after at least one good step, but fewer than `_SOON`, is taken to mean that
# the scale is really too high, and adds no debt. After `_CALM` good steps in a row, the scale is
# taken to be right, and the debt is reset to zero.
_SOON, _CALM = 16, 1500

# How many values the rebound's memory and the count of overflows can take. Both are stored in
# `bad_steps`, so the product must fit in an int32.
MEMORIES, _COUNTS = 4 * (_MAX_DEBT + 1), 2**18

# `explain` warns if the scale is at most `_LOW_SCALE` after at least `_MANY_SKIPS` skipped steps.
_LOW_SCALE, _MANY_SKIPS = 128, 6


def _within_new_limits(converted: "LossScaleState", fresh: "LossScaleState") -> "LossScaleState":
    """After `convert_state`, a dynamic scale is clipped to its new bounds. A static one is new."""
    scale = jnp.clip(converted.scale, converted.min_scale, converted.max_scale)
    return converted._replace(scale=scale) if converted.dynamic else fresh


@GateState.register
@state_class(
    Conversion(
        settings=(
            *("growth_factor", "backoff_factor", "growth_interval", "backoff_interval"),
            *("min_scale", "max_scale", "dynamic"),
        ),
        finish=_within_new_limits,
    )
)
class LossScaleState(NamedTuple):
    """A loss scale with its counters and settings, as float32, int32 and bool scalars.

    Attributes:
        scale: The factor that the next loss is multiplied by.
        good_steps: The number of good steps since the last overflow or growth.
        bad_steps: The number of overflows since the last good step or backoff. The rebound of
            `dynamic_loss_scale` also stores its memory here, and the value is then negative. Use
            `state_dict` to read the plain count.
        dynamic: False for a static scale, which never changes.

    The other fields are the arguments of `dynamic_loss_scale`.
    """

    scale: jax.Array
    good_steps: jax.Array
    bad_steps: jax.Array
    growth_factor: jax.Array
    backoff_factor: jax.Array
    growth_interval: jax.Array
    backoff_interval: jax.Array
    min_scale: jax.Array
    max_scale: jax.Array
    dynamic: jax.Array

    noun = "loss scale"

    def has_vetoed(self) -> bool:
        return False

    def explain_skip(self, record: SkipRecord, so_far: Account) -> Account:
        if int(record.fault) not in (Fault.OVERFLOW, Fault.NAN):
            return so_far
        streak, remedy = f"{int(record.consecutive_skipped)} skipped in a row", so_far.remedy
        if not self.dynamic:
            lower = "try a lower static scale, or dynamic_loss_scale()."
            return so_far._replace(remedy=f"{lower} Then {remedy}")
        if self.scale > self.min_scale:
            return so_far._replace(
                outlook=f"{streak}, and the loss scale is backing off. If the skips go on down to "
                f"min_scale={float(self.min_scale):g}, {remedy}"
            )
        stuck = f"The run is stuck: {streak}, with the loss scale at min_scale. To free it, "
        return so_far._replace(outlook=stuck + remedy if is_stuck(record) else None)

    def concern(self, record: SkipRecord) -> str | None:
        scale, skips = float(self.scale), int(record.skipped)
        if not self.dynamic or is_stuck(record) or scale > _LOW_SCALE or skips < _MANY_SKIPS:
            return None
        return (
            f"The loss scale is down to {scale:g}, so float16 gradients below {2**-25 / scale:.0e} "
            "underflow to zero. Each skip for an inf or a NaN lowers it, even if a bad batch was "
            "the cause. Pass loss=loss to update, so that such batches leave it alone. If the "
            "overflows are real, optx.amp.ranges shows where."
        )


def unpack_bad_steps(bad_steps: Any) -> tuple[jax.Array, jax.Array]:
    """Split `bad_steps` into the count of overflows and the memory, which is `4 * debt + tries`."""
    memory, count = jnp.divmod(jnp.maximum(-bad_steps, 0), _COUNTS)
    return jnp.maximum(count, bad_steps), memory


def pack_bad_steps(count: Any, memory: Any) -> jax.Array:
    """Store the count of overflows and the rebound's memory in one integer, for `bad_steps`.

    They share a field because old checkpoints would not open if the state gained one. The result is
    the plain count if there is no memory, and is negative otherwise.
    """
    return jnp.where((memory > 0) & (count < _COUNTS), -(memory * _COUNTS + count), count)


def dynamic_loss_scale(
    init_scale: float = 2.0**16,
    *,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    backoff_interval: int = 1,
    min_scale: float = 1.0,
    max_scale: float = 2.0**24,
    rebound: bool = True,
) -> GradientTransformation:
    """Unscale the gradients, and adapt the loss scale to overflows. Put it first in a chain.

    Small gradients underflow in float16, so the loss is multiplied by a large scale before it is
    differentiated. Use `value_and_grad` or `scale_loss` for that, and pass the scaled gradients to
    `update`. This stage divides them by the scale again.

    An overflow is a step whose gradients are not finite. Such a step is skipped, and the scale is
    lowered. After a long run of good steps, the scale is raised. Steps are counted as in Paddle. A
    step that is skipped for any other cause leaves the scale and its counters as they are.

    Args:
        init_scale: The first scale, between `min_scale` and `max_scale`.
        growth_factor: The factor by which the scale is raised.
        backoff_factor: The factor by which the scale is lowered.
        growth_interval: The number of good steps in a row after which the scale is raised.
        backoff_interval: The number of overflows in a row after which the scale is lowered. Every
            step that overflows is skipped, whatever this number is.
        min_scale: The scale is never lowered below this. It must be at least 2**-126.
        max_scale: If raising the scale would take it above this, the scale stays as it is. It must
            be at most 2**126.
        rebound: Whether to protect the scale from bad batches, such as those with a NaN in the
            data, which look like overflows. If true, there are two more rules. First, if you pass
            `loss=` to `update` and the loss is not finite, the scale is left alone. Second, once
            overflows have halved the scale ten times and the norm of the scaled gradients is below
            64, the scale doubles on each good step, until that norm reaches 16384 or the gradients
            overflow again. False gives the rule of Paddle and torch, bit for bit, under which all
            gradients that are not finite lower the scale.

    Returns:
        A `GradientTransformation`, to be the first stage of a `chain`.

    Examples:
        >>> tx = optx.chain(optx.amp.dynamic_loss_scale(1024), optx.sgd(1.0))
        >>> _, state = tx.update(jnp.array(jnp.inf), tx.init(0.0))
        >>> float(optx.report(state).loss_scale)
        512.0
    """
    check = Check("dynamic_loss_scale")
    scale = check.plain("init_scale", init_scale, SCALE, "2.0**16")
    low = check.plain("min_scale", min_scale, SCALE, 1.0)
    high = check.plain("max_scale", max_scale, SCALE, "2.0**24")
    if low > high:
        raise ValueError(check.fault("min_scale", f"at most max_scale={high}", low, min(high, 1.0)))
    if not low <= scale <= high:
        wanted = f"between min_scale={low} and max_scale={high}"
        raise ValueError(check.fault("init_scale", wanted, scale, "wider bounds"))
    settings = (
        check.plain("growth_factor", growth_factor, GROWTH, 2.0),
        check.plain("backoff_factor", backoff_factor, BACKOFF, 0.5),
        check.integer("growth_interval", growth_interval, 1, 2000),
        check.integer("backoff_interval", backoff_interval, 1, 1),
    )
    fields = (scale, 0, 0, *settings, low, high, True)
    return transformation(_LossScale(check.call, fields, check.flag("rebound", rebound)))


def static_loss_scale(scale: float) -> GradientTransformation:
    """Unscale the gradients by a fixed loss scale. Put it first in a chain.

    Get the scaled gradients from `value_and_grad` or `scale_loss`. A step whose gradients are not
    finite is skipped, as with `dynamic_loss_scale`, but the scale never changes.

    Args:
        scale: The factor that the loss is multiplied by, from 2**-126 to 2**126.

    Returns:
        A `GradientTransformation`, to be the first stage of a `chain`.

    Examples:
        >>> tx = optx.chain(optx.amp.static_loss_scale(128), optx.sgd(1.0))
        >>> float(tx.update(jnp.array(256.0), tx.init(0.0))[0])
        -2.0
    """
    scale = Check("static_loss_scale").plain("scale", scale, SCALE, 1024)
    # A static scale does not use the other settings or the bounds. They matter only if
    # `load_state_dict` later loads a dynamic scale into this state.
    fields = (scale, 0, 0, 2.0, 0.5, 2000, 1, min(scale, 1.0), max(scale, 2.0**24), False)
    return transformation(_LossScale("static_loss_scale", fields))


def inverse_scale(state: LossScaleState, tree: Tree) -> jax.Array:
    """The factor that unscales the gradients in `tree`, in a dtype that is wide enough for them."""
    return 1 / cast(state.scale, scalar_dtype(tree))


class _LossScale(LossScaleGate):
    """The gate behind both loss scales. The field `dynamic` of its state tells them apart."""

    def __init__(self, name: str, fields: tuple[Any, ...], rebound: bool = True) -> None:
        self.name, self.start = name, LossScaleState(*fields)
        self.rebound = rebound
        self.reads = ("loss",) if rebound and self.start.dynamic else ()

    def first_state(self) -> LossScaleState:
        dtypes = {float: jnp.float32, int: jnp.int32, bool: jnp.bool}
        return jax.tree.map(lambda x: jnp.array(x, dtypes[type(x)]), self.start)

    def unscale(self, grads: Tree, state: LossScaleState) -> Flow:
        return Flow(grads, inverse_scale(state, grads))

    def advance(
        self,
        state: LossScaleState,
        evidence: Evidence,
        judged: jax.Array,
        final: jax.Array,
    ) -> LossScaleState:
        """The state after one step.

        `judged` is the fault that this gate found, and `final` is the one that the guard recorded
        for the step. Each is 0 if there was none.
        """
        # Under the plain rule, bad gradients lower the scale even if the loss was bad too.
        fault = final if self.rebound else jnp.where(final == Fault.LOSS.value, judged, final)
        ok, overflowed = (
            final == 0,
            (fault == Fault.OVERFLOW.value) | (fault == Fault.NAN.value),
        )
        bad, memory = unpack_bad_steps(state.bad_steps)
        good = jnp.where(ok, increment(state.good_steps), 0)
        bad = jnp.where(ok, 0, increment(bad))
        is_rebounding = self.rebound and memory % 4 > 0
        grow = (good >= state.growth_interval) & jnp.logical_not(is_rebounding)
        shrink = bad >= state.backoff_interval
        grown = state.scale * state.growth_factor
        shrunk = jnp.maximum(state.scale * state.backoff_factor, state.min_scale)
        scale = jnp.where(grow & (grown <= state.max_scale), grown, state.scale)
        scale = jnp.where(shrink, shrunk, scale)
        if self.rebound:
            norm = cast(evidence.norm, jnp.float32) * state.scale
            good_step = _after_good_step(state, scale, memory, norm)
            scale, memory = keep(ok, good_step, _after_overflow(state, scale, memory, shrink))
        bad_steps = pack_bad_steps(jnp.where(shrink, 0, bad), memory if self.rebound else 0)
        advanced = scale, jnp.where(grow, 0, good), bad_steps
        # A step that was skipped for another cause says nothing about the scale.
        scale, good, bad = keep(state.dynamic & (ok | overflowed), advanced, state[:3])
        return state._replace(scale=scale, good_steps=good, bad_steps=bad)


def _after_good_step(
    old: LossScaleState, scale: jax.Array, memory: jax.Array, norm: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale and the rebound's memory after a good step.

    `scale` is what the plain rule chose, and `norm` is the norm of the scaled gradients.
    """
    debt, tries = jnp.divmod(memory, 4)
    # The gradients are safe from underflow if their norm is large enough. Outside a rebound, only
    # the first step after an overflow is checked, or any single large batch would cut the debt.
    is_safe = (old.good_steps == 0) & (norm >= _SMALL_NORM)
    is_safe |= (tries > 0) & (norm >= _LARGE_NORM)
    # Each rise under the plain rule takes one halving off the debt. The rebound's doubling takes
    # nothing off, so after a rebound that ends at `max_scale` the next overflow starts another.
    debt = jnp.where(scale > old.scale, jnp.maximum(debt - _HALVING, 0), debt)
    debt = jnp.where(is_safe, jnp.minimum(debt, _SAFE_DEBT), debt)
    debt = jnp.where(old.good_steps >= _CALM, 0, debt)
    climbs = (tries > 0) & ~is_safe & (scale < old.max_scale)
    scale = jnp.where(climbs, jnp.minimum(2 * scale, old.max_scale), scale)
    return scale, 4 * debt + jnp.where(climbs, tries, 0)


def _after_overflow(
    old: LossScaleState, scale: jax.Array, memory: jax.Array, shrink: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale and the rebound's memory after an overflow.

    `scale` is what the plain rule chose, and `shrink` says whether that rule lowered it.
    """
    debt, tries = jnp.divmod(memory, 4)
    in_a_row = old.good_steps == 0
    debt_per_backoff = jnp.clip(
        jnp.round(-_HALVING * jnp.log2(old.backoff_factor)), 1, 2 * _HALVING
    )
    adds_debt = shrink & (in_a_row | (old.good_steps >= _SOON))
    debt = jnp.minimum(
        debt + jnp.where(adds_debt, cast(debt_per_backoff, jnp.int32), 0), _DEBT_LIMIT
    )
    # If the bad batches came in a row, more of them may follow. So a rebound that starts then gets
    # a second try, and survives one more overflow.
    starts, fails = (tries == 0) & (debt == _DEBT_LIMIT), (tries > 0) & ~in_a_row
    tries = jnp.where(starts, 1 + cast(in_a_row, jnp.int32), tries - cast(fails, jnp.int32))
    # A rebound tries each scale for only one step, so a scale that overflows then is far too high.
    # It is divided by a further 4, since each single halving would cost a skipped step.
    ends = fails & (tries == 0)
    scale = jnp.where(ends, jnp.maximum(scale / 4, old.min_scale), scale)
    return scale, 4 * jnp.where(ends, 2 * _HALVING, debt) + tries
