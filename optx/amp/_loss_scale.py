"""Loss scales: the gate that unscales the gradients, and adapts the scale to overflows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import Check, Range
from optx._base.numerics import cast, increment, keep, scalar_dtype
from optx._base.state_classes import state_class
from optx._base.trees import Tree
from optx._core.entry import transformation
from optx._core.gate import Account, Evidence, LossScaleGate, is_stuck
from optx._core.protocol import Flow, GradientTransformation
from optx._core.record import Fault, SkipRecord

# Past these, the scale or its inverse is subnormal in float32, and flushes to zero.
SCALE = Range("in [2**-126, 2**126]", lambda x: 2.0**-126 <= x <= 2.0**126)
GROWTH = Range("finite and > 1", lambda x: 1 < x < 2.0**127 and np.float32(x) > 1)
BACKOFF = Range("in (0, 1)", lambda x: 0 < x < 1 and np.float32(x) < 1)

# A bad batch, such as one with a NaN in its data, looks like an overflow, but no lower scale cures
# it. So if overflows go on while the gradients are small enough to be in danger of underflow, the
# scale rebounds: it doubles on each good step, until the scaled gradients are large again.
# `bench loss_scale` measures the numbers below, on bad batches, heavy batches and real overflows.
_SMALL_NORM, _LARGE_NORM = 2.0**11, 2.0**14  # These are norms of the scaled gradients.
# The debt says how far overflows have lowered the scale, in eighths of a halving. A rebound starts
# at ten halvings. By then a good batch with gradients 500 times the usual has stopped overflowing.
# While the norm is not small, the debt stays at four halvings or less. So the norm is below 64 when
# a rebound starts, and a run that keeps meeting bad batches needs only six more for the next.
_HALVING, _SAFE_DEBT, _DEBT_LIMIT, _MAX_DEBT = 8, 32, 80, 2**11 - 1
# An overflow within `_SOON` good steps of the last is taken to be real, and adds no debt. After
# `_CALM` good steps in a row, the scale is taken to be right, and the debt is dropped.
_SOON, _CALM = 16, 1500
MEMORIES, _COUNTS = 4 * (_MAX_DEBT + 1), 2**18  # Their product fits an int32.
_LOW_SCALE, _MANY_SKIPS = 128, 6  # `explain` warns of a scale that so many skips have left so low.


@state_class(
    gate="loss scale",
    settings=(
        *("growth_factor", "backoff_factor", "growth_interval", "backoff_interval"),
        *("min_scale", "max_scale", "dynamic"),
    ),
)
class LossScaleState(NamedTuple):
    """A loss scale with its settings, as float32, int32 and bool scalars.

    Attributes:
        scale: What the next loss is multiplied by.
        good_steps: Good steps since the last overflow or growth.
        bad_steps: Overflows since the last good step or backoff. While the rebound has something to
            remember, this is negative and holds that too. `state_dict` gives the plain count.
        dynamic: False for a static scale, which never moves.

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

    def settled(self, fresh: "LossScaleState") -> "LossScaleState":
        """A dynamic scale goes on within its new bounds. A static one is the new one."""
        scale = jnp.clip(self.scale, self.min_scale, self.max_scale)
        return self._replace(scale=scale) if self.dynamic else fresh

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


def unpacked(bad_steps: Any) -> tuple[jax.Array, jax.Array]:
    """The count of overflows, and the rebound's memory, which is `4 * debt + tries`."""
    memory, count = jnp.divmod(jnp.maximum(-bad_steps, 0), _COUNTS)
    return jnp.maximum(count, bad_steps), memory


def packed(count: Any, memory: Any) -> jax.Array:
    """Both as one `bad_steps`. The state cannot gain a field, or old checkpoints would not open."""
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
    """The first stage of a chain: unscale the gradients, and adapt the scale to overflows.

    Get the scaled gradients from `value_and_grad` or `scale_loss`. The counters are Paddle's. An
    overflow is a step whose gradients are not finite. A step that is skipped for any other cause
    leaves the scale and its counters as they are.

    Args:
        init_scale: The first scale, within the two bounds.
        growth_factor: Multiplies the scale after `growth_interval` good steps in a row.
        backoff_factor: Multiplies the scale after `backoff_interval` overflows in a row.
        growth_interval: See `growth_factor`.
        backoff_interval: See `backoff_factor`. Every bad step is skipped, whatever this is.
        min_scale: Backoff stops here. At least 2**-126.
        max_scale: Growth that would pass this keeps the scale instead. At most 2**126.
        rebound: Win back what bad batches cost the scale. If overflows go on through ten halvings,
            and until the norm of the scaled gradients is below 64, the scale doubles on each good
            step, until that norm is 16384 or it overflows again. A step whose `loss=`, an optional
            argument of `update`, is not finite leaves the scale alone. False is the rule of Paddle
            and torch, bit for bit, under which any gradients that are not finite lower the scale.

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
    """The first stage of a chain: unscale by a fixed `scale`. Bad steps are still skipped.

    Examples:
        >>> tx = optx.chain(optx.amp.static_loss_scale(128), optx.sgd(1.0))
        >>> float(tx.update(jnp.array(256.0), tx.init(0.0))[0])
        -2.0
    """
    scale = Check("static_loss_scale").plain("scale", scale, SCALE, 1024)
    # The default settings and bounds matter only if a dynamic scale is loaded over this one.
    fields = (scale, 0, 0, 2.0, 0.5, 2000, 1, min(scale, 1.0), max(scale, 2.0**24), False)
    return transformation(_LossScale("static_loss_scale", fields))


def inverse(state: LossScaleState, tree: Tree) -> jax.Array:
    return 1 / cast(state.scale, scalar_dtype(tree))


class _LossScale(LossScaleGate):
    def __init__(self, name: str, fields: tuple[Any, ...], rebound: bool = True) -> None:
        self.name, self.start = name, LossScaleState(*fields)
        self.rebound, self.reads = rebound, ("loss",) if rebound and self.start.dynamic else ()

    def first_state(self) -> LossScaleState:
        dtypes = {float: jnp.float32, int: jnp.int32, bool: jnp.bool}
        return jax.tree.map(lambda x: jnp.array(x, dtypes[type(x)]), self.start)

    def unscale(self, grads: Tree, state: LossScaleState) -> Flow:
        return Flow(grads, inverse(state, grads))

    def advance(
        self, state: LossScaleState, evidence: Evidence, own: jax.Array, final: jax.Array
    ) -> LossScaleState:
        fault = final if self.rebound else jnp.where(final == Fault.LOSS.value, own, final)
        ok, overflowed = final == 0, (fault == Fault.OVERFLOW.value) | (fault == Fault.NAN.value)
        bad, memory = unpacked(state.bad_steps)
        good, bad = jnp.where(ok, increment(state.good_steps), 0), jnp.where(ok, 0, increment(bad))
        climbing = self.rebound and memory % 4 > 0
        grow = (good >= state.growth_interval) & jnp.logical_not(climbing)
        shrink = bad >= state.backoff_interval
        grown = state.scale * state.growth_factor
        shrunk = jnp.maximum(state.scale * state.backoff_factor, state.min_scale)
        scale = jnp.where(grow & (grown <= state.max_scale), grown, state.scale)
        scale = jnp.where(shrink, shrunk, scale)
        if self.rebound:
            norm = cast(evidence.norm, jnp.float32) * state.scale
            good_step = _after_good_step(state, scale, memory, norm)
            scale, memory = keep(ok, good_step, _after_overflow(state, scale, memory, shrink))
        bad_steps = packed(jnp.where(shrink, 0, bad), memory if self.rebound else 0)
        moved = scale, jnp.where(grow, 0, good), bad_steps
        # A step that was skipped for another cause says nothing about the scale.
        scale, good, bad = keep(state.dynamic & (ok | overflowed), moved, state[:3])
        return state._replace(scale=scale, good_steps=good, bad_steps=bad)


# Both functions return the rebound's scale and memory, given the `scale` that the plain rule chose.
# A rebound is under way while it has tries left, each of which stands for one more overflow.


def _after_good_step(
    old: LossScaleState, scale: jax.Array, memory: jax.Array, norm: jax.Array
) -> tuple[jax.Array, jax.Array]:
    debt, tries = jnp.divmod(memory, 4)
    # Only the first step after an overflow is asked, or any one large batch would cut the debt.
    is_safe = (old.good_steps == 0) & (norm >= _SMALL_NORM)
    is_safe |= (tries > 0) & (norm >= _LARGE_NORM)
    # A rebound that ends at `max_scale` keeps its debt, so the next overflow starts another.
    debt = jnp.where(scale > old.scale, jnp.maximum(debt - _HALVING, 0), debt)
    debt = jnp.where(is_safe, jnp.minimum(debt, _SAFE_DEBT), debt)
    debt = jnp.where(old.good_steps >= _CALM, 0, debt)
    climbs = (tries > 0) & ~is_safe & (scale < old.max_scale)
    scale = jnp.where(climbs, jnp.minimum(2 * scale, old.max_scale), scale)
    return scale, 4 * debt + jnp.where(climbs, tries, 0)


def _after_overflow(
    old: LossScaleState, scale: jax.Array, memory: jax.Array, shrink: jax.Array
) -> tuple[jax.Array, jax.Array]:
    debt, tries = jnp.divmod(memory, 4)
    in_a_row = old.good_steps == 0
    fall = jnp.clip(jnp.round(-_HALVING * jnp.log2(old.backoff_factor)), 1, 2 * _HALVING)
    counts = shrink & (in_a_row | (old.good_steps >= _SOON))
    debt = jnp.minimum(debt + jnp.where(counts, cast(fall, jnp.int32), 0), _DEBT_LIMIT)
    # Bad batches that come in a row may not be over yet, so their rebound gets a second try.
    starts, fails = (tries == 0) & (debt == _DEBT_LIMIT), (tries > 0) & ~in_a_row
    tries = jnp.where(starts, 1 + cast(in_a_row, jnp.int32), tries - cast(fails, jnp.int32))
    # A scale that overflows within a few steps is far too high. Coming down from it one halving at
    # a time would cost a skipped step for each.
    ends = fails & (tries == 0)
    scale = jnp.where(ends, jnp.maximum(scale / 4, old.min_scale), scale)
    return scale, 4 * jnp.where(ends, 2 * _HALVING, debt) + tries
