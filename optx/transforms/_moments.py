"""The two running moments behind Adam and NAdam."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base import xla
from optx._base.checks import FRACTION, NON_NEGATIVE, Check, Scalar
from optx._base.numerics import cast, real_dtype, safe_sqrt, scalar_dtype
from optx._base.trees import Tree
from optx._core.protocol import Context, Flow
from optx._storage.moments import Stored, format_of
from optx.transforms._averaging import Averaging, Incoming, advance

# A direction is of the order of 1, but has no bound if b2 forgets a gradient before b1 does. It is
# cut off at this size, so that the guard can tell from the learning rate that it will not overflow.
_LONGEST = 2.0**34


class Weights(NamedTuple):
    """The scalars that make the direction `(mu * m + grad * g) / (sqrt(nu * v) + eps)`."""

    mu: jax.Array
    grad: jax.Array | None  # None for Adam, whose direction has no such term.
    nu: jax.Array


class _Coefficients(NamedTuple):
    b1: Any
    b2: Any
    rest1: Any  # 1 - b1, taken before b1 is rounded to float32.
    rest2: Any
    eps: Any
    weights: Weights


class Moments(Averaging):
    """A stage that tracks the first moment m and the second moment v, and gives a direction."""

    def __init__(self, call: str, b1: Scalar, b2: Scalar, eps: Scalar, state_dtype: Any) -> None:
        super().__init__(call, state_dtype)
        check = Check(call)
        self.b1 = check.precise("b1", b1, FRACTION, 0.9)
        self.b2 = check.precise("b2", b2, FRACTION, 0.999)
        self.eps = check.precise("eps", eps, NON_NEGATIVE, 1e-8)
        self.settings = {"b1": self.b1, "b2": self.b2, "eps": self.eps}

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        # The second moment must not overflow.
        return jnp.where(jnp.isfinite(size * size), jnp.full_like(size, _LONGEST), jnp.inf)

    def moved(
        self, flow: Flow, moments: Sequence[Tree], count: jax.Array, weights: Weights, ctx: Context
    ) -> list[Tree]:
        """The direction and the new `(mu, nu, nu_max)` of update number `count`."""
        numbers = self.b1, self.b2, 1 - self.b1, 1 - self.b2, self.eps
        b1, b2, rest1, rest2, eps = (cast(x, scalar_dtype(moments[0])) for x in numbers)
        coefficients = _Coefficients(b1, b2, rest1, rest2, eps, weights)
        return self.each_leaf(_rule, flow, moments, count, coefficients, ctx)


def bias_correction(decay: Scalar, count: jax.Array, dtype: Any) -> jax.Array:
    """1 - decay^count, without the cancellation that costs float32 three digits at 0.999."""
    if isinstance(decay, float):
        log = math.log(decay) if decay else -math.inf
    else:
        log = jnp.log(cast(decay, dtype))
    return -jnp.expm1(cast(count, dtype) * log)


def _rule(
    incoming: Incoming, coefficients: _Coefficients, mu: Stored, nu: Stored, nu_max: Stored | None
) -> tuple[jax.Array, Stored, Stored, Stored | None]:
    grad, peak, bits, ok = incoming
    dtypes, info = (grad.dtype, real_dtype(grad)), np.finfo(grad.dtype)
    c, real = (jax.tree.map(lambda x, to=to: cast(x, to), coefficients) for to in dtypes)
    first = lambda m, g: c.b1 * m + c.rest1 * g
    # The guard bounds the gradient, but not what coupled weight decay adds to it.
    second = lambda v, g: jnp.minimum(real.b2 * v + xla.weighted_square(c.rest2, g), info.max)
    mu, m = advance(first, mu, grad, peak, bits[0], ok)
    nu, v = advance(second, nu, grad, peak, bits[1], ok)
    if nu_max is not None:
        nu_max, v = advance(jnp.maximum, nu_max, v, format_of(nu).bound(nu), bits[0], ok)

    top = c.weights.mu * m
    if c.weights.grad is not None:
        top += c.weights.grad * grad
    bottom = safe_sqrt(real.weights.nu * v) + real.eps
    # The square of a gradient below this floor underflows, and never reaches the second moment.
    # With a tiny eps the update would then be huge, or 0 / 0.
    bottom = jnp.maximum(bottom, jnp.sqrt(info.tiny / real.rest2))
    bottom = jnp.maximum(bottom, jnp.abs(top) / _LONGEST)
    return top / cast(bottom, top.dtype), mu, nu, nu_max
