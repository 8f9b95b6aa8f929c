"""Judge the update, by how it answers to other gradients, weights, moments and counts.

Nothing here knows any optimizer, so another library's are judged as ours are.
"""

from collections.abc import Iterator

import numpy as np

from optx._base.fields import fields_of
from optx._core.foreign.behaviour import holds_updates_back
from optx._inspect.checkup.finding import Finding, norm, share
from optx._inspect.checkup.measure import Meter, Update
from optx._inspect.checkup.on_device import Probe

# A row is still if it changes by less than this share of the gap between two floats.
_STILL = 0.1
# How far to look ahead for a schedule that starts or restarts, and back for one that just ended.
_AHEAD, _BACK = [4**n for n in range(11)], 0.1
# A slope below this share of the largest that the norms allow may come from rounding.
_CLEAR_SLOPE = 1e-4
# Each pair is a share of a row's weights, and the share of all entries that such rows must hold.
_LONG, _LONG_SHARE = 0.25, 0.25
_STRONG_DECAY, _DECAYED_SHARE = 0.02, 0.1
# A rise of the loss is slight if it is below this share of the loss at weights with noise added.
_SLIGHT_RISE = 0.1
# If gradients and moments shrink by c, Adam's step shrinks by c (√v + eps) / (c √v + eps). That is
# less than 2c / (1 + c) just when eps is larger than √v.
_SHRINK = 1 / 16
_HUGE_SQUARE = 1e4


def judged(meter: Meter, trains: np.ndarray) -> Iterator[Finding]:
    """All findings on the update. The rows in `trains` are those that the optimizer should move."""
    active = trains & (meter.here.step_norms > 0)
    base, waiting = _update_to_judge(meter, active)
    if base.ahead:
        yield Finding("starts_later", waiting)

    small_steps = list(_eps(meter, base, active))
    yield from small_steps
    # Some wrappers make no update on some calls, or ascend on purpose, and no field shows when.
    if any(holds_updates_back(node) and not fields_of(node).window for node in meter.states()):
        yield Finding("irregular", active)
    else:
        yield from _uphill(meter, base, active)
        if not small_steps:  # Otherwise eps is the cause of any steps that get lost in rounding.
            yield from _not_moving(meter, base, active)
    yield from _decay(meter, base, trains)
    # At a far later count, fresh moments lack their bias correction, and the step is too long.
    yield from _too_long(meter, base if base.ahead == 1 else Probe(), active)


def _update_to_judge(meter: Meter, active: np.ndarray) -> tuple[Probe, np.ndarray]:
    """The first update that shows what the optimizer does, and the rows that wait for it."""
    # SOAP's first update moves no matrix, though it moves the vectors and decays all weights.
    now = meter.probed(Probe(has_weights=False))
    idle = active & (now.norms == 0)
    if not now.fault and share(meter.sizes, idle, active) > 0.5:
        following = meter.probed(Probe(has_weights=False, ahead=1))
        if not following.fault and following.norms[idle].any():
            return Probe(ahead=1), idle
    # Before a schedule starts, the whole update is zero.
    probes = (Probe(ahead=ahead) for ahead in (0, *_AHEAD))
    return next((x for x in probes if meter.probed(x).norms[active].any()), Probe()), active


def _is_still(meter: Meter, update: Update) -> np.ndarray:
    return update.changes <= _STILL * meter.precision * update.weights


def _not_moving(meter: Meter, base: Probe, active: np.ndarray) -> Iterator[Finding]:
    update = meter.probed(base)
    # The update of a master weight is known only after rounding, which loses nothing beside zero.
    lengths = update.norms + meter.probed(base._replace(has_weights=False)).norms
    has_no_rate = active & ~np.isin(meter.leaves, meter.leaves[lengths > 0])
    still = active & _is_still(meter, update)
    # Rounding holds a few rows still on healthy runs too, such as a gain with a small gradient.
    if share(meter.sizes, still, active) <= 0.5:
        still = has_no_rate
    if not still.any():
        return

    def moves(other: Update) -> bool:
        return not other.fault and share(meter.sizes, ~_is_still(meter, other), still) > 0.5

    def has_faded() -> bool:
        """Whether the rate was low but not 0 a short while ago, as at the end of a cosine."""
        recent, halfway = meter.probed(Probe(back=_BACK)), meter.probed(Probe(back=0.5))
        return moves(recent) and norm(recent.norms, still) < norm(halfway.norms, still) / 2

    # The second test is for a stage that counts its steps in a field of its own.
    if any(moves(meter.probed(Probe(ahead=n))) for n in _AHEAD) or moves(meter.update_after_next()):
        if not base.ahead:
            yield Finding("starts_later", still)
    elif has_faded():
        yield Finding("has_ended", still)
    elif has_no_rate[still].all():
        yield Finding("zero_rate", still)
    elif not meter.has_converged:
        size = norm(update.norms, still) / norm(update.weights, still)
        yield Finding("rounded_update", still, {"size": size})


def _uphill(meter: Meter, base: Probe, active: np.ndarray) -> Iterator[Finding]:
    """Momentum and decay often lead uphill. They cancel in the update for g minus that for -g."""
    update, mirrored = meter.probed(base), meter.probed(base._replace(gradient=-1.0))
    if mirrored.fault:
        return
    slopes = update.along_gradient - mirrored.along_gradient
    clear = _CLEAR_SLOPE * meter.here.step_norms * (update.norms + mirrored.norms)
    up, down = active & (slopes > clear), active & (slopes < -clear)
    if slopes[active].sum() > clear[active].sum() and not down.any():
        yield Finding("uphill", up, {"slope": slopes[up].sum() / 2})
    elif (whole := up & ~np.isin(meter.leaves, meter.leaves[down])).any():
        yield Finding("some_ascend", whole)  # As one player of a min-max game does.


def _too_long(meter: Meter, base: Probe, active: np.ndarray) -> Iterator[Finding]:
    update, before = meter.probed(base), meter.here.loss
    has_weights = active & (update.weights > 0)
    rows = has_weights & (update.norms > _LONG * update.weights)
    if update.fault or share(meter.sizes, rows, has_weights) < _LONG_SHARE:
        return
    after = meter.after_update(base).loss
    if after - before <= abs(before):  # A NaN passes neither this test nor the next.
        return
    # Any rise doubles a loss that is 0 by construction, as a policy gradient's is.
    if after - before < _SLIGHT_RISE * abs(meter.elsewhere.loss) < np.inf:
        return
    size = norm(update.norms, rows) / norm(update.weights, rows)
    yield Finding("too_long", rows, {"size": size, "before": before, "after": after})


def _eps(meter: Meter, base: Probe, active: np.ndarray) -> Iterator[Finding]:
    base = base._replace(has_weights=False)
    has_squares = any(fields_of(node).squares for node in meter.states())
    if not has_squares or (unweighted := meter.probed(base)).fault:
        return
    shrunk = meter.probed(base._replace(gradient=_SHRINK, averages=_SHRINK))
    rows = active & (shrunk.norms < 2 * _SHRINK / (1 + _SHRINK) * unweighted.norms)
    if shrunk.fault or not rows.any():
        return
    # The step of plain momentum shrinks too, but no second moment divides it.
    divided = meter.probed(base._replace(squares_plus=_HUGE_SQUARE))
    is_adaptive = active & (divided.norms < unweighted.norms / 2)
    rows &= is_adaptive
    if (
        not divided.fault
        and share(meter.sizes, rows, is_adaptive) > 0.5
        and not meter.has_converged
    ):
        typical = norm(meter.here.step_norms, rows) / np.sqrt(meter.sizes[rows].sum())
        yield Finding("eps", rows, {"gradient": typical})


def _decay(meter: Meter, base: Probe, trains: np.ndarray) -> Iterator[Finding]:
    update, unweighted = meter.probed(base), meter.probed(base._replace(has_weights=False))
    squares = update.weights**2
    has_weights = trains & (squares > 0)
    is_strong = lambda taken: has_weights & (taken > _STRONG_DECAY * squares)
    is_wide = lambda rows: share(meter.sizes, rows, has_weights) >= _DECAYED_SHARE
    taken = unweighted.along_weights - update.along_weights
    if unweighted.fault or not is_wide(is_strong(taken)):
        return
    # An optimizer that steps towards a point of its own also answers to the weights. So they must
    # shrink without any gradient or momentum too.
    alone = meter.probed(base._replace(gradient=0.0, averages=0.0))
    taken = np.minimum(taken, -alone.along_weights)
    if not alone.fault and is_wide(rows := is_strong(taken)):
        yield Finding("decay", rows, {"share": taken[rows].sum() / squares[rows].sum()})
