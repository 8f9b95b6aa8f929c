"""The two running moments behind Adam and NAdam."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base import xla
from optx._base.boxes import boxed_like
from optx._base.checks import FRACTION, NON_NEGATIVE, Check, Scalar
from optx._base.numerics import (
    cast,
    rescaled,
    safe_sqrt,
    scalar_dtype,
    straight_through,
    wide_dtype,
)
from optx._base.trees import Tree, refuse_complex, unzip
from optx._core.protocol import Context, Flow, Stage
from optx._storage.moments import (
    FORMATS,
    WIDE,
    Stored,
    format_named,
    format_of,
    load,
    peaks,
    stored_leaves,
    zeros,
)
from optx._storage.noise import noise, seeds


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


class Moments(Stage):
    """A stage that tracks the first moment m and the second moment v, and gives a direction."""

    def __init__(self, call: str, b1: Scalar, b2: Scalar, eps: Scalar, state_dtype: Any) -> None:
        check = Check(call)
        self.name = call
        self.format = format_named(call, "state_dtype", state_dtype, list(FORMATS.values())).name
        self.b1 = check.precise("b1", b1, FRACTION, 0.9)
        self.b2 = check.precise("b2", b2, FRACTION, 0.999)
        self.eps = check.precise("eps", eps, NON_NEGATIVE, 1e-8)
        self.settings = {"b1": self.b1, "b2": self.b2, "eps": self.eps}

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        # The direction is of the order of 1, unless the second moment overflows.
        return jnp.where(jnp.isfinite(size * size), jnp.ones_like(size), jnp.inf)

    def first(self, params: Tree) -> Tree:
        if self.format != "float32":
            refuse_complex(f"{self.name} with state_dtype={self.format}", params)
        return zeros(FORMATS[self.format], params, signed=True)

    def second(self, params: Tree) -> Tree:
        return zeros(FORMATS[self.format], params, signed=False)

    def moved(
        self,
        flow: Flow,
        moments: tuple[Tree, Tree, Tree | None],
        count: jax.Array,
        weights: Weights,
        ctx: Context,
    ) -> list[Tree]:
        """The direction and the new `(mu, nu, nu_max)` of update number `count`."""
        grads, mu = flow.tree, moments[0]
        dtype = scalar_dtype(mu)
        coefficients = _Coefficients(
            b1=cast(self.b1, dtype),
            b2=cast(self.b2, dtype),
            rest1=cast(1 - self.b1, dtype),
            rest2=cast(1 - self.b2, dtype),
            eps=cast(self.eps, dtype),
            weights=weights,
        )
        raw, structure = jax.tree.flatten(grads)
        nones = [None] * len(raw)
        columns = [nones if tree is None else stored_leaves(tree) for tree in moments]
        compact = self.format != "float32"
        columns.append(
            seeds(raw, count, stream=0, shard_of=ctx.shards.number) if compact else nones
        )
        rows = [
            _step(*row, flow.factor, coefficients, ctx.ok)
            for row in zip(raw, *columns, strict=True)
        ]
        updates, *stepped = unzip(raw, rows, 4)
        return [structure.unflatten(updates), *map(boxed_like, moments, stepped)]


def bias_correction(decay: Scalar, count: jax.Array, dtype: Any) -> jax.Array:
    """1 - decay^count, without the cancellation that costs float32 three digits at 0.999."""
    if isinstance(decay, float):
        log = math.log(decay) if decay else -math.inf
    else:
        log = jnp.log(cast(decay, dtype))
    return -jnp.expm1(cast(count, dtype) * log)


@jax.jit
def _step(
    raw: jax.Array,
    mu: Stored,
    nu: Stored,
    nu_max: Stored | None,
    seed: Any,
    factor: jax.Array | None,
    coefficients: _Coefficients,
    ok: jax.Array | None,
) -> tuple[jax.Array, Stored, Stored, Stored | None]:
    m, v, compact = load(mu), load(nu), format_of(mu) is not WIDE
    dtype = wide_dtype(raw) if compact else m.dtype
    if dtype != m.dtype:
        # The guard lets float64 values pass whose square is too large for a compact state.
        raw, factor = jnp.clip(rescaled(raw, factor, None), -1e19, 1e19).astype(m.dtype), None
    grad = cast(rescaled(raw, factor, None), m.dtype)
    c, real = (jax.tree.map(lambda x, y=y: cast(x, y.dtype), coefficients) for y in (m, v))
    first = lambda m, g: c.b1 * m + c.rest1 * g
    # The guard bounds the gradient, but not what coupled weight decay adds to it.
    most = float(np.finfo(v.dtype).max)
    second = lambda v, g: jnp.minimum(real.b2 * v + xla.weighted_square(c.rest2, g), most)

    bits = noise(raw.shape, seed) if compact else (None, None)
    peak = None if format_of(mu).bound(mu) is None else jnp.abs(rescaled(peaks(raw), factor, None))
    mu, m = advance(first, mu, m, grad, peak, bits[0], ok)
    nu, v = advance(second, nu, v, grad, peak, bits[1], ok)
    if nu_max is not None:
        bound = format_of(nu).bound(nu)
        nu_max, v = advance(jnp.maximum, nu_max, load(nu_max), v, bound, bits[0], ok)

    top = c.weights.mu * m
    if c.weights.grad is not None:
        top += c.weights.grad * grad
    bottom = safe_sqrt(real.weights.nu * v) + real.eps
    # The square of a gradient below this floor underflows, and never reaches the second moment.
    # With a tiny eps the update would then be huge, or 0 / 0.
    bottom = jnp.maximum(bottom, jnp.sqrt(np.finfo(v.dtype).tiny / real.rest2))
    return cast(top / cast(bottom, top.dtype), dtype), mu, nu, nu_max


def advance(
    rule: Any,
    stored: Stored,
    moment: jax.Array,
    x: jax.Array,
    bound: Any,
    bits: Any,
    ok: jax.Array | None,
) -> tuple[Stored, jax.Array]:
    """`rule(moment, x)` as stored, and decoded again. `bound` is each block's largest `|x|`."""
    own, exact = format_of(stored), rule(moment, x)
    if bound is None:
        return (stored := own.store(exact, stored, bits, ok)), load(stored)
    # The rule applied to the bounds gives a bound on the new moment.
    stored = own.store(exact, stored, bits, ok, rule(own.bound(stored), bound))
    return stored, straight_through(load(jax.lax.stop_gradient(stored)), exact)
