"""Loss scales: the gate that unscales the gradients, and adapts the scale to overflows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import Check, Range
from optx._base.numerics import all_of, cast, increment, keep, scalar_dtype
from optx._base.state_classes import state_class
from optx._base.trees import Tree, is_trainable
from optx._core.entry import transformation
from optx._core.gate import Account, Evidence, LossScaleGate, is_stuck
from optx._core.protocol import Flow, GradientTransformation
from optx._core.record import Fault, SkipRecord

# Past these, the scale or its inverse is subnormal in float32, and flushes to zero.
SCALE = Range("in [2**-126, 2**126]", lambda x: 2.0**-126 <= x <= 2.0**126)
GROWTH = Range("finite and > 1", lambda x: 1 < x < 2.0**127 and np.float32(x) > 1)
BACKOFF = Range("in (0, 1)", lambda x: 0 < x < 1 and np.float32(x) < 1)

# The rebound's debt says how far the scale is below where it should return to, in eighths of a
# doubling. Scattered overflows start a rebound at a larger debt than those that come in a row. That
# lets the scale sink far enough for real overflows to stop, which bad batches do not.
_DOUBLING, _DEBT_IN_A_ROW, _DEBT_SCATTERED, _MAX_DEBT = 8, 18, 39, 2**11 - 1
# While less than a doubling is owed, an overflow within `_SOON` good steps of the last is taken to
# be real, and adds no debt. After `_CALM` good steps in a row, the scale is taken to be right.
_SOON, _CALM = 32, 1000
_TRIES = 2  # A rebound survives one overflow, since that may be one more bad batch.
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
        at_floor = self.scale <= self.min_scale
        # An overflow resets the good steps. Nor can the scale have fallen from above its maximum.
        falls = int(record.consecutive_skipped) // int(self.backoff_interval)
        has_stood = self.scale > self.max_scale * float(self.backoff_factor) ** falls
        if record.consecutive_skipped and (self.good_steps or (has_stood and not at_floor)):
            cause = "the loss was not finite either, so the loss scale was left alone"
            return so_far._replace(causes=(*so_far.causes, cause))
        if not at_floor:
            return so_far._replace(
                outlook=f"{streak}, and the loss scale is backing off, unless update was given a "
                "loss that is not finite. In that case, or if the skips go on down to "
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
        rebound: Win back what bad batches cost the scale. If overflows go on although the scale
            falls, it climbs back within a few good steps, unless it overflows twice on the way. A
            step whose `loss=`, an optional argument of `update`, is not finite is no overflow.
            False is the rule of Paddle and torch, bit for bit, and ignores `loss`.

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

    def measure(self, norm: jax.Array, extra: Mapping[str, Any]) -> Mapping[str, jax.Array]:
        losses = filter(is_trainable, jax.tree.leaves([extra.get(name) for name in self.reads]))
        finite = all_of(*(jnp.isfinite(loss).all() for loss in losses))
        return {} if finite is None else {"bad_loss": ~finite}

    def advance(
        self, state: LossScaleState, evidence: Evidence, own: jax.Array, final: jax.Array
    ) -> LossScaleState:
        ok, overflowed = final == 0, (final == Fault.OVERFLOW.value) | (final == Fault.NAN.value)
        bad, memory = unpacked(state.bad_steps)
        good, bad = jnp.where(ok, increment(state.good_steps), 0), jnp.where(ok, 0, increment(bad))
        climbing = self.rebound and memory % 4 > 0
        grow = (good >= state.growth_interval) & jnp.logical_not(climbing)
        shrink = bad >= state.backoff_interval
        grown = state.scale * state.growth_factor
        shrunk = jnp.maximum(state.scale * state.backoff_factor, state.min_scale)
        scale = jnp.where(grow & (grown <= state.max_scale), grown, state.scale)
        scale = jnp.where(shrink, shrunk, scale)
        scale, memory = _rebound(state, memory, scale, ok, shrink) if self.rebound else (scale, 0)
        moved = scale, jnp.where(grow, 0, good), packed(jnp.where(shrink, 0, bad), memory)
        # A step that was skipped for another cause says nothing about the scale. Nor does one whose
        # loss is not finite on some worker, since the loss is computed before it is scaled.
        bad_loss = cast(evidence.measured.get("bad_loss", False), bool)
        scale, good, bad = keep(state.dynamic & (ok | overflowed) & ~bad_loss, moved, state[:3])
        return state._replace(scale=scale, good_steps=good, bad_steps=bad)


def _rebound(
    old: LossScaleState, memory: jax.Array, scale: jax.Array, ok: jax.Array, shrink: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale and the memory after a step, for which the plain rule has chosen `scale`."""
    debt, tries = jnp.divmod(memory, 4)  # A rebound is under way while it has tries left.
    gap = old.good_steps  # This is 0 right after an overflow.
    # The leading bits of a float32 are close to its logarithm, and exact under doubling.
    level = lambda x: jax.lax.bitcast_convert_type(x, jnp.int32) >> 20
    fall = level(old.scale) - level(scale)

    # After a good step, a rebound repays an eighth of the debt, rounded up to whole doublings.
    doublings = jnp.where(tries > 0, jnp.minimum((debt // _DOUBLING + 7) // 8, 30), 0)
    raised = jnp.minimum(scale * cast(1 << doublings, jnp.float32), old.max_scale)
    rests = doublings == 0
    left = jnp.where(rests & (gap >= _CALM), 0, debt + fall - _DOUBLING * doublings)
    after_good = raised, left, jnp.where(rests, 0, tries)

    # A lone overflow is owed back with interest. That makes up for the bad batches that are taken
    # for real overflows, and for the growth that never comes while they keep resetting the count.
    interest = jnp.where(shrink & (gap > 0), jnp.maximum(fall // 4, 1), 0)
    debt += jnp.where((gap > 0) & (gap < _SOON) & (debt < _DOUBLING), 0, fall + interest)
    starts = (tries == 0) & (debt > jnp.where(gap == 0, _DEBT_IN_A_ROW, _DEBT_SCATTERED))
    failed = (tries > 0) & (gap > 0)
    tries = jnp.where(starts, _TRIES, tries - cast(failed, jnp.int32))
    after_overflow = scale, jnp.where(failed & (tries == 0), 0, debt), tries

    scale, debt, tries = keep(ok, after_good, after_overflow)
    return scale, 4 * jnp.clip(debt, 0, _MAX_DEBT) + tries
