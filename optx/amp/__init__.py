"""Mixed precision: casting, loss scales and master weights."""

from optx._inspect.ranges import ranges
from optx.amp._cast.auto_cast import auto_cast
from optx.amp._cast.describe import describe
from optx.amp._cast.scopes import full_precision
from optx.amp._decorate import decorate
from optx.amp._loss_scale import LossScaleState, dynamic_loss_scale, static_loss_scale
from optx.amp._master import master_params, master_weights
from optx.amp._scaling import scale_loss, unscale, value_and_grad
from optx.amp._state_dict import load_state_dict, state_dict

__all__ = [
    "LossScaleState",
    "auto_cast",
    "decorate",
    "describe",
    "dynamic_loss_scale",
    "full_precision",
    "load_state_dict",
    "master_params",
    "master_weights",
    "ranges",
    "scale_loss",
    "state_dict",
    "static_loss_scale",
    "unscale",
    "value_and_grad",
]
