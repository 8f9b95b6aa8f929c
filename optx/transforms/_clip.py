"""Gradient clipping."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.checks import LOWER_BOUND, POSITIVE, UPPER_BOUND, Check, Scalar, Setting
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


def clip_by_value(low: Scalar, high: Scalar) -> GradientTransformation:
    """Clamp every element to [`low`, `high`]. Complex leaves are refused.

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
    return transformation(_Clip(check.call, clip, **settings))


def clip_by_norm(max_norm: Scalar) -> GradientTransformation:
    """Shrink each leaf separately to a Euclidean norm of `max_norm` at most.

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
    """Shrink all leaves by one factor, to a joint Euclidean norm of `max_norm` at most.

    At the head of a chain, or right after its loss scale, it reuses the guard's norm and is free.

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
        return flow.shrunk(_shrink(norm, max_norm))

    return transformation(_Clip(check.call, clip, max_norm=Setting(max_norm, POSITIVE)))


class _Clip(Stage):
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


def _shrink(norm: jax.Array, max_norm: Scalar) -> jax.Array:
    """min(1, max_norm / norm), with a finite value and derivative at 0 and for max_norm = inf."""
    limit = cast(max_norm, norm.dtype)
    within = norm <= limit
    return jnp.where(within, 1, limit) / jnp.where(within, 1, norm)


@jax.jit(static_argnums=3)
def _clipped_leaf(
    grad: jax.Array, factor: jax.Array | None, max_norm: Scalar, shards: Shards
) -> jax.Array:
    return Flow(grad, factor).shrunk(_shrink(scaled_norm(grad, factor, shards), max_norm)).values()
