"""Judge the gradient: whether half precision spoils it, and whether it reaches every row."""

from collections.abc import Iterator

import numpy as np

from optx._inspect.checkup.finding import Finding, norm, share
from optx._inspect.checkup.measure import Meter, Reading

# A row is spoiled by this relative error. A few may be so on a healthy run, such as a bias whose
# true gradient is zero, so the spoiled rows must also hold this share of all entries.
_LARGE_ERROR, _SPOILED_SHARE = 0.5, 0.25
# A network whose gates and output layer all start at zero wakes in two steps.
_MAX_NUDGES = 4
# Noise of this size turns the sign of a third of the entries.
_SHAKE = 3.0
# A relative change below this may come from rounding.
_NOTICEABLE = 1e-3


def precision(meter: Meter, trains: np.ndarray) -> Iterator[Finding]:
    def spoiled(reading: Reading) -> np.ndarray | None:
        rows = trains & (reading.errors > _LARGE_ERROR * reading.norms)
        has_gradient = trains & ~reading.is_zero
        return rows if share(meter.sizes, rows, has_gradient) >= _SPOILED_SHARE else None

    # Near a minimum the gradient is as small as its rounding error, in any precision. So the error
    # must also be large away from the minimum.
    here = meter.here
    if (rows := spoiled(here)) is not None and spoiled(meter.elsewhere) is not None:
        figures = {"error": norm(here.errors, rows) / (norm(here.norms, rows) or np.nan)}
        if meter.outline.has_float16 and meter.loss_scale:
            yield Finding("underflow", rows, figures | {"scale": meter.loss_scale})
        else:
            yield Finding("rounded_gradient", rows, figures)


def no_gradient(meter: Meter, trains: np.ndarray) -> Iterator[Finding]:
    """A zero gradient is a fault if no gradient can reach the row, or if the row affects the loss.

    Other rows are only out of use on this batch, as an expert is that no token was routed to.
    """
    zero = trains & meter.here.is_zero & (meter.sizes > 0)
    if (cut_off := zero & meter.is_cut_off).any():
        yield Finding("cut_off", cut_off)
    zero &= ~cut_off
    if zero.any() and _is_fitted(meter):
        yield Finding("zero_loss", zero)
        return

    reading, before = meter.here, zero
    for _ in range(_MAX_NUDGES):
        if not zero.any():
            break
        reading = meter.nudged(reading)
        if reading.is_zero[zero].all():
            break
        zero = zero & reading.is_zero
    if (woken := before & ~zero).any():
        yield Finding("wakes", woken)

    # The terms of a single number's gradient often cancel exactly, as for a critic's last bias.
    suspects = zero & (meter.sizes > 1)
    while suspects.any():
        shaken = meter.shaken(reading, _SHAKE * suspects)
        stuck = suspects & (shaken.norms > _NOTICEABLE * norm(shaken.norms))
        if stuck.any():
            yield Finding("stuck", stuck := suspects & ~shaken.is_zero)
        elif abs(shaken.loss - reading.loss) > _NOTICEABLE * abs(reading.loss):
            yield Finding("blocked", stuck := suspects)
        else:
            break
        zero, suspects = zero & ~stuck, suspects & ~stuck
    if zero.any():
        yield Finding("unused", zero)


def _is_fitted(meter: Meter) -> bool:
    """Whether the loss is so near 0 that the gradients of many examples vanish."""
    loss = abs(meter.loss)
    return loss < _NOTICEABLE and loss <= _NOTICEABLE * abs(meter.elsewhere.loss)
