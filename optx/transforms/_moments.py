"""The two running moments behind Adam and NAdam."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._numerics import cast, keep, real_dtype, safe_sqrt, scalar_dtype, wide_zeros
from optx._protocol import Flow
from optx._settings import FRACTION, NON_NEGATIVE, Check, Scalar
from optx._trees import Tree, check_alike, unzip


class _Coefficients(NamedTuple):
    b1: Any
    b2: Any
    rest1: Any  # 1 - b1, taken before b1 is rounded to float32.
    rest2: Any
    eps: Any
    mu_weight: Any
    grad_weight: Any  # None for Adam.
    nu_weight: Any


class Moments:
    """Tracks m and v, and turns them into `(a m + b g) / (sqrt(v / (1 - b2^t)) + eps)`."""

    def __init__(self, call: str, b1: Scalar, b2: Scalar, eps: Scalar) -> None:
        check = Check(call)
        self.call = call
        self.b1 = check.precise("b1", b1, FRACTION, 0.9)
        self.b2 = check.precise("b2", b2, FRACTION, 0.999)
        self.eps = check.precise("eps", eps, NON_NEGATIVE, 1e-8)

    def first(self, params: Tree) -> Tree:
        return wide_zeros(params)

    def second(self, params: Tree) -> Tree:
        return jax.tree.map(lambda p: jnp.zeros_like(p, real_dtype(p)), params)

    def step(
        self,
        flow: Flow,
        moments: tuple[Tree, Tree, Tree | None],
        count: jax.Array,
        weights: tuple[jax.Array, jax.Array | None],
        ok: jax.Array | None,
    ) -> list[Tree]:
        """The direction and the new `(mu, nu, nu_max)` of update `count`, given `(a, b)`."""
        grads, (mu, nu, nu_max) = flow.values(), moments
        check_alike(self.call, ("gradients", "state"), grads, mu)
        dtype = scalar_dtype(mu)
        coefficients = _Coefficients(
            b1=cast(self.b1, dtype),
            b2=cast(self.b2, dtype),
            rest1=cast(1 - self.b1, dtype),
            rest2=cast(1 - self.b2, dtype),
            eps=jnp.maximum(cast(self.eps, dtype), np.finfo(dtype).tiny),  # Never 0 / 0.
            mu_weight=weights[0],
            grad_weight=weights[1],
            nu_weight=1 / bias_correction(self.b2, count, dtype),
        )
        peaks = jax.tree.map(lambda _: None, grads) if nu_max is None else nu_max
        stepped = jax.tree.map(lambda *xs: _step(*xs, coefficients, ok), grads, mu, nu, peaks)
        updates, mu, nu, peaks = unzip(grads, stepped, 4)
        return [updates, mu, nu, None if nu_max is None else peaks]


def bias_correction(decay: Scalar, count: jax.Array, dtype: Any) -> jax.Array:
    """1 - decay^count, without the cancellation that costs float32 three digits at 0.999."""
    if isinstance(decay, float):
        log = math.log(decay) if decay else -math.inf
    else:
        log = jnp.log(cast(decay, dtype))
    return -jnp.expm1(cast(count, dtype) * log)


@jax.jit
def _step(
    grad: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    nu_max: jax.Array | None,
    coefficients: _Coefficients,
    ok: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    grad = cast(grad, mu.dtype)
    c, real = (jax.tree.map(lambda x, m=m: cast(x, m.dtype), coefficients) for m in (mu, nu))
    mu = keep(ok, c.b1 * mu + c.rest1 * grad, mu)
    # Not `grad * grad`: XLA would share that with the guard's norm, through memory.
    nu = keep(ok, real.b2 * nu + (c.rest2 * grad * grad.conj()).real, nu)
    if nu_max is not None:
        nu_max = keep(ok, jnp.maximum(nu_max, nu), nu_max)
    top = c.mu_weight * mu
    if c.grad_weight is not None:
        top += c.grad_weight * grad
    bottom = safe_sqrt(real.nu_weight * (nu if nu_max is None else nu_max)) + real.eps
    return top / cast(bottom, top.dtype), mu, nu, nu_max
