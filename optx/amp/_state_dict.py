"""A loss scale as a plain dict, with Paddle's keys."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.boxes import boxed_like
from optx._base.checks import Check
from optx._base.trees import find, replace
from optx.amp._loss_scale import BACKOFF, GROWTH, MEMORIES, SCALE, LossScaleState, packed, unpacked
from optx.amp._scaling import find_scale

# For each field of the state, its key in the dict.
_PADDLE = {
    "scale": "scale",
    "growth_factor": "incr_ratio",
    "backoff_factor": "decr_ratio",
    "growth_interval": "incr_every_n_steps",
    "backoff_interval": "decr_every_n_nan_or_inf",
    "good_steps": "incr_count",
    "bad_steps": "decr_count",
    "dynamic": "use_dynamic_loss_scaling",
}
_TORCH = {
    "scale": "scale",
    "growth_factor": "growth_factor",
    "backoff_factor": "backoff_factor",
    "growth_interval": "growth_interval",
    "good_steps": "_growth_tracker",
}
_TORCH_IMPLIES = {"backoff_interval": 1, "bad_steps": 0, "dynamic": True}


def state_dict(state: Any) -> dict[str, Any]:
    """The loss scale, its counters and its settings, under the keys of Paddle's `GradScaler`.

    The values are plain Python, so the dict goes through JSON. As in Paddle, `scale` is a sequence
    of one number. The bounds `min_scale` and `max_scale` have no key, and are not saved.
    What the rebound remembers has no key either. It is added to `decr_ratio` from the 12th digit
    on, which Paddle rounds away and `load_state_dict` reads back.

    Examples:
        >>> state = optx.chain(optx.amp.dynamic_loss_scale(1024)).init(0.0)
        >>> optx.amp.state_dict(state)["scale"]
        [1024.0]
    """
    scale = _require_scale("state_dict", state)
    saved = {key: np.asarray(getattr(scale, field)).item() for field, key in _PADDLE.items()}
    bad, memory = map(int, unpacked(saved["decr_count"]))
    up, down = _shortest(saved["incr_ratio"]), _shortest(saved["decr_ratio"])
    ratios = {"incr_ratio": up, "decr_ratio": down + memory * math.ulp(down)}
    return {**saved, **ratios, "scale": [saved["scale"]], "decr_count": bad}


def _shortest(ratio: float) -> float:
    """0.8 rather than 0.800000011920929. Both load as the same float32."""
    return float(str(np.float32(ratio)))


def load_state_dict(state: Any, d: Mapping[str, Any]) -> Any:
    """A new state whose loss scale, counters and settings are those of `d`.

    Args:
        state: An optimizer's state with a loss scale. Its `min_scale` and `max_scale` are kept, and
            the new scale must lie between them.
        d: From `state_dict`, or from the `GradScaler` of Paddle or torch.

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
    down = _shortest(fields["backoff_factor"])
    memory = round((fields["backoff_factor"] - down) / math.ulp(down))
    if 0 < memory < MEMORIES:  # Any other difference is that of a ratio such as 1 / 3.
        fields["bad_steps"] = int(packed(fields["bad_steps"], memory))
    like = lambda name: jnp.full_like(getattr(old, name), fields[name])
    new = old._replace(**{name: like(name) for name in fields})
    return replace(state, LossScaleState, [boxed_like(find(state, LossScaleState)[0], new)])


def _parse(d: Mapping[str, Any]) -> dict[str, Any]:
    """Check a dict of Paddle's or torch's, and return its values by the state's field names."""
    if not d:
        raise ValueError(
            "load_state_dict: the dict is empty, as it is when saved from a disabled GradScaler. "
            "There is nothing to load: keep the state that init returned."
        )
    keys = min(_PADDLE, _TORCH, key=lambda keys: len(set(d) ^ set(keys.values())))
    if set(d) != set(keys.values()):
        missing = [key for key in keys.values() if key not in d]
        unknown = [key for key in d if key not in keys.values()]
        faults = [f"lacks {missing}"] * bool(missing) + [f"has unknown {unknown}"] * bool(unknown)
        raise ValueError(
            f"load_state_dict: the dict {' and '.join(faults)}. It needs Paddle's keys "
            f"{list(_PADDLE.values())}, or torch's {list(_TORCH.values())}."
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
        return _TORCH_IMPLIES | {f: rules[f](key, _single(d[key])) for f, key in keys.items()}
    except TypeError as error:  # `d` has the right type, so bad contents are a ValueError.
        raise ValueError(*error.args) from None


def _single(value: Any) -> Any:
    """Unwrap a list, an array or a tensor that holds a single number."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _require_scale(call: str, state: Any) -> LossScaleState:
    scale = find_scale(call, state)
    if scale is None:
        raise ValueError(
            f"{call}: the state has no loss scale. Start the chain with dynamic_loss_scale()."
        )
    if isinstance(scale.scale, Tracer) or np.ndim(scale.scale):
        raise ValueError(f"{call}: the state is traced or batched. Pass one state, outside jit.")
    return scale
