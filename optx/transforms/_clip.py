"""Gradient clipping."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.checks import LOWER_BOUND, POSITIVE, UPPER_BOUND, Check, Range, Scalar, Setting
from optx._base.numerics import cast
from optx._base.trees import drop, refuse_complex
from optx._core.context import Context
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.norms import scaled_norm
from optx._core.protocol import GradientTransformation
from optx._core.stage import Stage
from optx._core.traits import Placement
from optx._exchange.shards import Shards

# Bounds that move during a run may meet, as when both decay to zero.
_ORDERED = Range(">= 0", lambda gap: gap >= 0)


def clip_by_value(low: Scalar, high: Scalar) -> GradientTransformation:
    """Clip every entry of the gradients to the range from `low` to `high`.

    Complex leaves are refused.

    Args:
        low: The lower limit, as a number or a JAX scalar. It may be -inf, and must be below `high`.
        high: The upper limit, as a number or a JAX scalar. It may be inf.

    Returns:
        A transform without state.

    Examples:
        >>> tx, grads = optx.clip_by_value(-1, 2), jnp.array([-3.0, 0.5, 4.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-1.0, 0.5, 2.0]
    """
    check = Check("clip_by_value")
    low = check.scalar("low", low, LOWER_BOUND, -1.0)
    high = check.scalar("high", high, UPPER_BOUND, 1.0)
    if isinstance(low, float) and isinstance(high, float) and low >= high:
        raise ValueError(check.fault("low", f"below high={high}", low, "clip_by_value(-1, 1)"))

    def clip(flow: Flow, ctx: Context) -> Flow:
        refuse_complex(check.call, flow.tree)
        clamp = lambda g: jnp.clip(g, cast(low, g.dtype), cast(high, g.dtype))
        return Flow(jax.tree.map(clamp, flow.values()))

    settings = {"low": Setting(low, LOWER_BOUND), "high": Setting(high, UPPER_BOUND)}
    if not (isinstance(low, float) and isinstance(high, float)):  # The guard checks their order.
        settings["high - low"] = Setting(cast(high, float) - cast(low, float), _ORDERED)
    return transformation(_Clip(check.call, clip, **settings))


def clip_by_norm(max_norm: Scalar) -> GradientTransformation:
    """Scale down each leaf whose Euclidean norm is above `max_norm`, so that it has that norm.

    Args:
        max_norm: The largest norm of one leaf, as a positive number or a JAX scalar.

    Returns:
        A transform without state.

    Examples:
        >>> tx, grads = optx.clip_by_norm(2.5), [jnp.array([3.0, 4.0]), jnp.array([1.0])]
        >>> [u.tolist() for u in tx.update(grads, tx.init(grads))[0]]
        [[1.5, 2.0], [1.0]]
    """
    check = Check("clip_by_norm")
    max_norm = check.scalar("max_norm", max_norm, POSITIVE, 1.0)

    def clip(flow: Flow, ctx: Context) -> Flow:
        clipped = lambda g: _clipped_leaf(g, flow.factor, max_norm, ctx.shards)
        return Flow(jax.tree.map(clipped, flow.tree))

    return transformation(_Clip(check.call, clip, max_norm=Setting(max_norm, POSITIVE)))


def clip_by_global_norm(max_norm: Scalar) -> GradientTransformation:
    """Scale down all leaves by one factor if their joint Euclidean norm is above `max_norm`.

    At the head of a chain, or right after its loss scale, this is free. It reuses the norm that the
    chain computes to check the gradients.

    Args:
        max_norm: The largest norm of all leaves together, as a positive number or a JAX scalar.

    Returns:
        A transform without state.

    Examples:
        >>> tx, grads = optx.clip_by_global_norm(2.5), [jnp.array(3.0), jnp.array(4.0)]
        >>> [float(u) for u in tx.update(grads, tx.init(grads))[0]]
        [1.5, 2.0]
    """
    check = Check("clip_by_global_norm")
    max_norm = check.scalar("max_norm", max_norm, POSITIVE, 1.0)

    def clip(flow: Flow, ctx: Context) -> Flow:
        norm = flow.norm
        if norm is None:
            norm = scaled_norm(drop(flow.tree, ctx.frozen), flow.factor, ctx.shards)
        return flow.shrunk(_clip_factor(norm, max_norm))

    return transformation(_Clip(check.call, clip, max_norm=Setting(max_norm, POSITIVE)))


class _Clip(Stage):
    """The stage behind all three clips. `clip` does the work."""

    def __init__(
        self, name: str, clip: Callable[[Flow, Context], Flow], **settings: Setting
    ) -> None:
        self.name, self.clip, self.settings = name, clip, settings
        self.placement = Placement(takes_norms="max_norm" in settings)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        if "max_norm" in values:  # Shrinking an inf would give a NaN.
            return jnp.where(jnp.isinf(size), size, jnp.minimum(size, values["max_norm"]))
        return jnp.abs(jnp.clip(jnp.stack([-size, size]), values["low"], values["high"])).max()

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        return self.clip(flow, ctx), state


def _clip_factor(norm: jax.Array, max_norm: Scalar) -> jax.Array:
    """min(1, max_norm / norm), with a finite value and derivative at 0 and for max_norm = inf."""
    limit = cast(max_norm, norm.dtype)
    within = norm <= limit
    return jnp.where(within, 1, limit) / jnp.where(within, 1, norm)


@jax.jit(static_argnums=3)
def _clipped_leaf(
    grad: jax.Array, factor: jax.Array | None, max_norm: Scalar, shards: Shards
) -> jax.Array:
    return (
        Flow(grad, factor)
        .shrunk(_clip_factor(scaled_norm(grad, factor, shards), max_norm))
        .values()
    )
