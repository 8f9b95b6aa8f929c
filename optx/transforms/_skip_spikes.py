"""The gate that skips a step whose gradient norm or loss is finite, but far above the usual."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import POSITIVE, Check, Scalar, Setting, is_real_scalar
from optx._base.numerics import cast, keep, scalar_dtype, stacked, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.entry import transformation
from optx._core.gate import Account, Evidence, Gate, GateState
from optx._core.protocol import GradientTransformation
from optx._core.record import Fault, SkipRecord

# A value within this share of the mean is never a spike. Without such a margin, a run of equal
# values would have a deviation of 0, and the slightest rise after it would be vetoed.
_MARGIN = 0.01
# The gate accepts the first `_UNJUDGED_VALUES` without a test. Until it has `_ENOUGH_VALUES`, their
# deviation may be far too low by chance, so it widens the limit. Both numbers are capped at half
# the window.
_UNJUDGED_VALUES, _ENOUGH_VALUES = 9, 64
_RECENT_VALUES = 5  # `explain` takes the median of so many values as the present level.


class _Finding(enum.IntEnum):
    """This gate's opinion of a step that any gate vetoed. The numbers are stored in checkpoints."""

    NOTHING = 0
    SPIKE = 1
    NON_FINITE = 2
    GAVE_IN = 3  # It was a spike, and the last of `max_consecutive` in a row.


@GateState.register
@state_class(set_by={"history": "on or window"})
class SpikeState(NamedTuple):
    """The state of `skip_spikes`."""

    # A ring buffer of the values of the steps that were taken. Its one key is `on`, for `explain`.
    history: dict[str, jax.Array]
    # How many values the window has received since it was last emptied. From `2 * window` on, this
    # stays below `3 * window`, so it cannot overflow.
    written: jax.Array
    streak: jax.Array  # Spikes since the last step that was taken.
    finding: jax.Array  # A `_Finding`, of the latest step that any gate vetoed.
    # The latest spike's value, and the mean, deviation and limit that it was judged by.
    spike: jax.Array

    noun = "gate"

    def has_vetoed(self) -> bool:
        return int(self.finding) != _Finding.NOTHING

    def explain_skip(self, record: SkipRecord, so_far: Account) -> Account:
        if record.fault != Fault.VETO or int(self.finding) == _Finding.NOTHING:
            return so_far
        (on,) = self.history
        if int(self.finding) == _Finding.NON_FINITE:
            cause = f"skip_spikes vetoed it, as {on} was not finite"
            return Account((*so_far.causes, cause), f"check how {on} is computed.")
        value, mean, deviation, limit = self.spike.tolist()
        distance = f"{(value - mean) / deviation:,.1f} standard deviations " if deviation else ""
        cause = (
            f"skip_spikes vetoed it, as {on} was {value:.4g}, over the limit of {limit:.4g} and "
            f"{distance}above the recent mean of {mean:.4g}"
        )
        outlook = (
            "If this is a new level and no spike, the gate accepts it after max_consecutive vetoes."
        )
        if int(self.streak) == 0:
            outlook = (
                "That made max_consecutive spikes in a row, so the gate now learns the new level."
            )
        remedy = "look at the batches of the skipped calls, or raise the threshold."
        return Account((*so_far.causes, cause), remedy, outlook)

    def concern(self, record: SkipRecord) -> str | None:
        """Say so if the values now lie above the limit that the latest spike broke."""
        ((on, history),), (_, mean, _, limit) = self.history.items(), self.spike.tolist()
        recent = np.roll(history, -int(self.written))[-min(int(self.written), _RECENT_VALUES) :]
        if not (self.written and self.spike.any() and (now := np.median(recent)) > limit):
            return None
        event = "Since the last spike"
        if int(self.finding) == _Finding.GAVE_IN:
            last_skip = int(record.steps_at_skip) + int(record.skipped)
            call = f" at call {last_skip}" if record.fault == Fault.VETO else ""
            event = f"skip_spikes gave in{call}, after max_consecutive vetoes. Since then"
        return (
            f"{event}, {on} has stayed far above what it was: {now:.4g}, against {mean:.4g}. "
            "Unless you expect that, the run is diverging. Go back to a checkpoint, and lower the "
            "learning rate."
        )


def skip_spikes(
    *,
    on: str = "grad_norm",
    threshold: Scalar = 6.0,
    window: int = 128,
    max_consecutive: int = 16,
) -> GradientTransformation:
    """Skip a step whose gradient norm, or whose loss, is far above the recent ones.

    Put it at the head of the outermost chain, after any loss scale. A value is a spike if it is
    more than `threshold` standard deviations above the mean of the last `window` values. Only steps
    that were taken count among those, so a large spike does not hide a smaller one after it. A
    value within 1% of the mean is never a spike, and a value that is not finite is always skipped.

    With the default window, the first nine finite values are accepted, since there is little to
    compare them with. Any that later prove to be spikes are left out of the mean. From the tenth
    on, the limit starts wide and narrows as values come in.

    Args:
        on: "grad_norm" for the unscaled global norm, or the name of a scalar extra argument of
            `update`, such as "loss". With several workers, their mean of that argument is judged.
        threshold: How many standard deviations above the mean make a spike.
        window: How many recent values to compare with.
        max_consecutive: After this many spikes in a row, the level is taken to have changed for
            good. The recent values are forgotten, and the new level is learned.

    Returns:
        A gate: a stage that can make its chain skip a step, and that changes no gradient.

    Examples:
        >>> tx = optx.chain(optx.skip_spikes(window=4), optx.sgd(1.0))
        >>> state = tx.init(0.0)
        >>> for grad in (1.0, 1.5, 50.0, 1.25):
        ...     updates, state = tx.update(grad, state)
        ...     print(updates)
        -1.0
        -1.5
        -0.0
        -1.25
    """
    check = Check("skip_spikes")
    if not isinstance(on, str):
        raise TypeError(check.fault("on", "a string", on, "'grad_norm' or 'loss'"))
    if not on.isidentifier() or on in ("updates", "state", "params"):
        wanted = "'grad_norm' or the name of an extra argument of update"
        raise ValueError(check.fault("on", wanted, on, "'loss'"))
    threshold = check.scalar("threshold", threshold, POSITIVE, 6.0)
    window = check.integer("window", window, 2, 128)
    max_consecutive = check.integer("max_consecutive", max_consecutive, 1, 16)
    return transformation(_SkipSpikes(on, threshold, window, max_consecutive))


class _SkipSpikes(Gate):
    name = "skip_spikes"
    state_type = SpikeState

    def __init__(self, on: str, threshold: Scalar, window: int, max_consecutive: int) -> None:
        self.on, self.reads = on, () if on == "grad_norm" else (on,)
        self.threshold, self.window, self.max_consecutive = threshold, window, max_consecutive
        self.settings = {"threshold": Setting(threshold, POSITIVE)}
        self.unjudged, self.enough = (
            min(n, (window + 1) // 2) for n in (_UNJUDGED_VALUES, _ENOUGH_VALUES)
        )

    def init(self, params: Tree, frozen: frozenset[Path]) -> SpikeState:
        zeros = lambda length: jnp.zeros(length, scalar_dtype(params))
        history, finding = {self.on: zeros(self.window)}, jnp.zeros((), jnp.int8)
        return SpikeState(history, zero_count(), zero_count(), finding, zeros(4))

    def measure(self, norm: jax.Array, extra: Mapping[str, Any]) -> Mapping[str, jax.Array]:
        if not self.reads:
            return {}
        value = self.require(extra, self.on)
        if not is_real_scalar(value):
            got = f"shape {value.shape}" if getattr(value, "shape", ()) else repr(value)
            raise TypeError(
                f"skip_spikes: {self.on} must be one real number, got {got}. If it has a value for "
                f"each example, pass {self.on}.mean()."
            )
        return {self.on: cast(value, norm.dtype)}

    def _value_and_limit(self, state: SpikeState, evidence: Evidence) -> tuple[jax.Array, ...]:
        """This step's value, and the mean, standard deviation and limit that it is judged by."""
        value = jax.lax.stop_gradient(evidence.measured.get(self.on, evidence.norm))
        history = jax.lax.stop_gradient(state.history[self.on])
        slots = jnp.arange(self.window, dtype=jnp.int32)
        known = slots < state.written
        early = known & (slots < self.unjudged) & (state.written <= slots + self.window)
        # The judged values are summarized as two points, `mean - deviation` and `mean + deviation`.
        # With half the count as the weight of each, those have the same statistics.
        count, mean, deviation = _weighted_statistics(history, cast(known & ~early, history.dtype))
        firsts, early = history[: self.unjudged], early[: self.unjudged]
        values = jnp.append(firsts, jnp.stack([mean - deviation, mean + deviation]))

        # The early values were accepted without a test, so any of them may be a spike. Try each as
        # a cut-off: its row has the statistics without the early values that are at least as large.
        # The first row has no cut-off, and so keeps all values.
        cuts = jnp.pad(jnp.where(early, firsts, jnp.inf), (1, 0), constant_values=jnp.inf)
        below = cast(early[None] & (firsts[None] < cuts[:, None]), history.dtype)
        weights = jnp.hstack([below, jnp.full((len(cuts), 2), count / 2)])
        count, mean, deviation = _weighted_statistics(values[None], weights)
        enough = jnp.where(cuts < jnp.inf, _ENOUGH_VALUES, self.enough)
        widening = jnp.sqrt(jnp.maximum(enough / jnp.maximum(count, 1), 1))
        room = widening * cast(self.threshold, mean.dtype) * deviation
        limit = mean + jnp.maximum(room, (_MARGIN + (widening - 1)) * jnp.abs(mean))
        # Use the lowest cut-off that is a spike by the statistics of its row, provided that the row
        # keeps more than half of all values. If there is none, use the first row.
        row = jnp.argmin(jnp.where((cuts > limit) & (2 * count > count[0]), cuts, jnp.inf))
        return value, mean[row], deviation[row], limit[row]

    def judge(self, state: SpikeState, evidence: Evidence) -> jax.Array:
        value, _, _, limit = self._value_and_limit(state, evidence)
        is_ready = state.written >= self.unjudged
        return evidence.vetoed_if(~jnp.isfinite(value) | (is_ready & (value > limit)))

    def advance(
        self, state: SpikeState, evidence: Evidence, judged: jax.Array, final: jax.Array
    ) -> SpikeState:
        value, *_ = figures = self._value_and_limit(state, evidence)
        slot = jnp.arange(self.window, dtype=jnp.int32) == state.written % self.window
        written = state.written + 1
        taken = state._replace(
            history={self.on: jnp.where(slot, value, state.history[self.on])},
            written=jnp.where(written // 3 == self.window, written - self.window, written),
            streak=zero_count(),
        )

        vetoes = judged == Fault.VETO.value
        is_spike = vetoes & jnp.isfinite(value)  # A NaN is no sign of a new level.
        streak = state.streak + cast(is_spike, jnp.int32)
        starts_afresh = streak >= self.max_consecutive
        finding = jnp.where(is_spike, _Finding.SPIKE.value, _Finding.NON_FINITE.value)
        finding = jnp.where(starts_afresh, _Finding.GAVE_IN.value, finding)
        vetoed = state._replace(
            written=jnp.where(starts_afresh, 0, state.written),
            streak=jnp.where(starts_afresh, 0, streak),
            finding=cast(jnp.where(vetoes, finding, _Finding.NOTHING.value), jnp.int8),
            spike=jnp.where(is_spike, stacked(figures), state.spike),
        )
        # A step without any gradient, such as an empty micro-batch, says nothing about the level.
        counts = (final == 0) & ((value != 0) | (evidence.norm != 0))
        return keep(counts, taken, keep(final == Fault.VETO.value, vetoed, state))


def _weighted_statistics(
    values: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The total weight, the mean and the standard deviation, along the last axis."""
    values, count = jnp.where(weights > 0, values, 0), weights.sum(-1)
    average = lambda x: (weights * x).sum(-1) / jnp.maximum(count, 1)
    # The deviation is computed in units of the largest value, so that no square overflows or
    # underflows. The mean needs only a fixed unit, so a GPU can compute it in the same kernel as
    # the largest value.
    mean = 2.0**24 * average(values * 2.0**-24)
    unit = jnp.clip(jnp.abs(values).max(-1), 2.0**-100, 2.0**100)
    squares = jnp.square(values / unit[..., None] - (mean / unit)[..., None])
    return count, mean, unit * jnp.sqrt(average(squares))
