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
from optx._core.gate import Diagnosis, Evidence, LossScaleGate, diagnose, is_stuck
from optx._core.protocol import Flow, GradientTransformation
from optx._core.record import Fault, SkipRecord

# Past these, the scale or its inverse is subnormal in float32, and flushes to zero.
SCALE = Range("in [2**-126, 2**126]", lambda x: 2.0**-126 <= x <= 2.0**126)
GROWTH = Range("finite and > 1", lambda x: 1 < x < 2.0**127 and np.float32(x) > 1)
BACKOFF = Range("in (0, 1)", lambda x: 0 < x < 1 and np.float32(x) < 1)


@state_class()
class LossScaleState(NamedTuple):
    """A loss scale with its settings, as float32, int32 and bool scalars.

    Attributes:
        scale: What the next loss is multiplied by.
        good_steps: Good steps since the last overflow or growth.
        bad_steps: Overflows since the last good step or backoff.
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


def dynamic_loss_scale(
    init_scale: float = 2.0**16,
    *,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    backoff_interval: int = 1,
    min_scale: float = 1.0,
    max_scale: float = 2.0**24,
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
    return transformation(_LossScale(check.call, (scale, 0, 0, *settings, low, high, True)))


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
    def __init__(self, name: str, fields: tuple[Any, ...]) -> None:
        self.name, self.start = name, LossScaleState(*fields)

    def first_state(self) -> LossScaleState:
        dtypes = {float: jnp.float32, int: jnp.int32, bool: jnp.bool}
        return jax.tree.map(lambda x: jnp.array(x, dtypes[type(x)]), self.start)

    def unscale(self, grads: Tree, state: LossScaleState) -> Flow:
        return Flow(grads, inverse(state, grads))

    def advance(
        self, state: LossScaleState, evidence: Evidence, own: jax.Array, final: jax.Array
    ) -> LossScaleState:
        ok, overflowed = final == 0, (final == Fault.OVERFLOW.value) | (final == Fault.NAN.value)
        good = jnp.where(ok, increment(state.good_steps), 0)
        bad = jnp.where(ok, 0, increment(state.bad_steps))
        grow, shrink = good >= state.growth_interval, bad >= state.backoff_interval
        grown = state.scale * state.growth_factor
        shrunk = jnp.maximum(state.scale * state.backoff_factor, state.min_scale)
        scale = jnp.where(grow & (grown <= state.max_scale), grown, state.scale)
        moved = (
            jnp.where(shrink, shrunk, scale),
            jnp.where(grow, 0, good),
            jnp.where(shrink, 0, bad),
        )
        # A step that was skipped for another cause says nothing about the scale.
        scale, good, bad = keep(state.dynamic & (ok | overflowed), moved, state[:3])
        return state._replace(scale=scale, good_steps=good, bad_steps=bad)


@diagnose.register
def _overflow(state: LossScaleState, record: SkipRecord, so_far: Diagnosis) -> Diagnosis:
    if int(record.fault) not in (Fault.OVERFLOW, Fault.NAN):
        return so_far
    streak, remedy = f"{int(record.consecutive_skipped)} skipped in a row", so_far.remedy
    if not state.dynamic:
        lower = "try a lower static scale, or dynamic_loss_scale()."
        return so_far._replace(remedy=f"{lower} Then {remedy}")
    if state.scale > state.min_scale:
        return so_far._replace(
            outlook=f"{streak}, and the loss scale is backing off. If the skips go on down to "
            f"min_scale={float(state.min_scale):g}, {remedy}"
        )
    stuck = f"The run is stuck: {streak}, with the loss scale at min_scale. To free it, {remedy}"
    return so_far._replace(outlook=stuck if is_stuck(record) else None)
