"""Save and load a loss scale as a plain dict, in the format of Paddle's `GradScaler`."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.boxes import boxed_like
from optx._base.checks import Check
from optx._base.trees import find, replace
from optx.amp._loss_scale import (
    BACKOFF,
    GROWTH,
    MEMORIES,
    SCALE,
    LossScaleState,
    pack_bad_steps,
    unpack_bad_steps,
)
from optx.amp._scaling import find_scale

# These tables map each field of `LossScaleState` to its key in a saved dict.
_PADDLE_KEYS = {
    "scale": "scale",
    "growth_factor": "incr_ratio",
    "backoff_factor": "decr_ratio",
    "growth_interval": "incr_every_n_steps",
    "backoff_interval": "decr_every_n_nan_or_inf",
    "good_steps": "incr_count",
    "bad_steps": "decr_count",
    "dynamic": "use_dynamic_loss_scaling",
}
_TORCH_KEYS = {
    "scale": "scale",
    "growth_factor": "growth_factor",
    "backoff_factor": "backoff_factor",
    "growth_interval": "growth_interval",
    "good_steps": "_growth_tracker",
}
# torch has no keys for these fields, and behaves as if they had these values.
_TORCH_DEFAULTS = {"backoff_interval": 1, "bad_steps": 0, "dynamic": True}


def state_dict(state: Any) -> dict[str, Any]:
    """Export the loss scale, its counters and its settings as a plain dict.

    The keys are those of Paddle's `GradScaler`, and `load_state_dict` reads the dict back. The
    bounds `min_scale` and `max_scale` have no key there, and are not saved.

    Paddle has no key for the memory of the rebound either (see `dynamic_loss_scale`). That memory
    is added to `decr_ratio`, from the 12th digit on. Paddle rounds those digits away, and
    `load_state_dict` recovers them.

    Args:
        state: An optimizer state that has a loss scale. It must not be traced or batched.

    Returns:
        A dict of plain Python values, which can be written as JSON. As in Paddle, the value of
        "scale" is a list of one number.

    Examples:
        >>> state = optx.chain(optx.amp.dynamic_loss_scale(1024)).init(0.0)
        >>> optx.amp.state_dict(state)["scale"]
        [1024.0]
    """
    scale = _require_scale("state_dict", state)
    saved = {key: np.asarray(getattr(scale, field)).item() for field, key in _PADDLE_KEYS.items()}
    bad, memory = map(int, unpack_bad_steps(saved["decr_count"]))
    growth, backoff = _shortest_decimal(saved["incr_ratio"]), _shortest_decimal(saved["decr_ratio"])
    ratios = {"incr_ratio": growth, "decr_ratio": backoff + memory * math.ulp(backoff)}
    return {**saved, **ratios, "scale": [saved["scale"]], "decr_count": bad}


def _shortest_decimal(ratio: float) -> float:
    """The shortest decimal that is the same float32 as `ratio`: 0.8 for 0.800000011920929."""
    return float(str(np.float32(ratio)))


def load_state_dict(state: Any, d: Mapping[str, Any]) -> Any:
    """Restore the loss scale, its counters and its settings from a dict.

    Args:
        state: An optimizer state that has a loss scale. Its `min_scale` and `max_scale` are kept,
            and the loaded scale must lie between them.
        d: A dict from `state_dict`, or from the `GradScaler` of Paddle or torch.

    Returns:
        A copy of `state` with the loaded loss scale. The state of the other stages is unchanged.

    Examples:
        >>> state = optx.chain(optx.amp.dynamic_loss_scale()).init(0.0)
        >>> saved = {**optx.amp.state_dict(state), "scale": 128.0}
        >>> float(optx.report(optx.amp.load_state_dict(state, saved)).loss_scale)
        128.0
    """
    if not isinstance(d, Mapping):
        raise TypeError(
            f"load_state_dict: d must be a dict, got a {type(d).__name__}. "
            "The order is load_state_dict(state, d)."
        )
    old, fields = _require_scale("load_state_dict", state), _parse(d)
    low, high = float(old.min_scale), float(old.max_scale)
    if not low <= np.float32(fields["scale"]) <= high:
        raise ValueError(
            f"load_state_dict: scale must be between min_scale={low} and max_scale={high}, got "
            f"{fields['scale']}. Build the dynamic_loss_scale with bounds that hold it."
        )
    backoff = _shortest_decimal(fields["backoff_factor"])
    memory = round((fields["backoff_factor"] - backoff) / math.ulp(backoff))
    # `state_dict` hides the rebound's memory in the last digits of the ratio. A difference outside
    # this range is not a memory, but comes from a ratio with many digits, such as 1 / 3.
    if 0 < memory < MEMORIES:
        fields["bad_steps"] = int(pack_bad_steps(fields["bad_steps"], memory))
    new_field = lambda name: jnp.full_like(getattr(old, name), fields[name])
    new = old._replace(**{name: new_field(name) for name in fields})
    return replace(state, LossScaleState, [boxed_like(find(state, LossScaleState)[0], new)])


def _parse(d: Mapping[str, Any]) -> dict[str, Any]:
    """Check a dict in Paddle's or torch's format, and return its values by field of the state."""
    if not d:
        raise ValueError(
            "load_state_dict: the dict is empty, as it is when saved from a disabled GradScaler. "
            "There is nothing to load: keep the state that init returned."
        )
    # Take the format whose keys are nearest, so that an error names the keys that are wrong.
    keys = min(_PADDLE_KEYS, _TORCH_KEYS, key=lambda keys: len(set(d) ^ set(keys.values())))
    if set(d) != set(keys.values()):
        missing = [key for key in keys.values() if key not in d]
        unknown = [key for key in d if key not in keys.values()]
        faults = [f"lacks {missing}"] if missing else []
        faults += [f"has unknown {unknown}"] if unknown else []
        raise ValueError(
            f"load_state_dict: the dict {' and '.join(faults)}. It needs Paddle's keys "
            f"{list(_PADDLE_KEYS.values())}, or torch's {list(_TORCH_KEYS.values())}."
        )
    check = Check("load_state_dict")
    rules = {
        "scale": lambda key, x: check.plain(key, x, SCALE, 65536.0),
        "growth_factor": lambda key, x: check.plain(key, x, GROWTH, 2.0),
        "backoff_factor": lambda key, x: check.plain(key, x, BACKOFF, 0.5),
        "growth_interval": lambda key, x: check.integer(key, x, 1, 2000),
        "backoff_interval": lambda key, x: check.integer(key, x, 1, 1),
        "good_steps": lambda key, x: check.integer(key, x, 0, 0),
        "bad_steps": lambda key, x: check.integer(key, x, 0, 0),
        "dynamic": check.flag,
    }
    try:
        return _TORCH_DEFAULTS | {
            f: rules[f](key, _unwrap_scalar(d[key])) for f, key in keys.items()
        }
    except TypeError as error:  # `d` has the right type, so bad contents are a ValueError.
        raise ValueError(*error.args) from None


def _unwrap_scalar(value: Any) -> Any:
    """Unwrap a list, an array or a tensor that holds a single number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _require_scale(call: str, state: Any) -> LossScaleState:
    """The loss scale in `state`. Raise if there is none, or if its values cannot be read now."""
    scale = find_scale(call, state)
    if scale is None:
        raise ValueError(
            f"{call}: the state has no loss scale. Start the chain with dynamic_loss_scale()."
        )
    if isinstance(scale.scale, Tracer) or np.ndim(scale.scale):
        raise ValueError(f"{call}: the state is traced or batched. Pass one state, outside jit.")
    return scale
