"""Matmuls on 8-bit floats that keep no state: each operand is scaled by its own largest entry.

The forward pass multiplies e4m3 by e4m3. The backward pass multiplies the cotangent, in e5m2 for
its wider range, by the operands that the forward pass saved.

Nothing here saturates. An inf or a NaN in an operand makes its scale non-finite, and with it the
whole result, so the guard sees it.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optx._base import xla
from optx.amp._cast.policy import BFLOAT16, FLOAT32

_E4, _E5 = jnp.float8_e4m3fn, jnp.float8_e5m2
_TINY = np.finfo(FLOAT32).tiny


class Quantized(NamedTuple):
    """An array that is close to `values * scale`."""

    values: jax.Array
    scale: jax.Array


class Matmul(NamedTuple):
    """A `dot_general` with no batch axis. Each pair has an entry for its left and right operand."""

    operands: tuple[int, ...]  # Their positions among the operands of all the matmuls.
    contracted: tuple[Sequence[int], Sequence[int]]
    weight: int  # Which of the two to take for the weight, which no other matmul is likely to read.
    out_sharding: Any
    dtype: np.dtype  # Of the result.
    traceback: Any


class _Dot(NamedTuple):
    """One dot of either pass of a matmul."""

    of: Matmul
    side: int  # The side on which `x` stands.
    axes: Any
    precision: str
    sharding: Any
    order: list[int] | None  # The place of each of its axes in the result.

    def __call__(self, dtype: Any, x: jax.Array, other: jax.Array) -> jax.Array:
        lhs, rhs = (other, x) if self.side else (x, other)
        options = {"preferred_element_type": dtype, "out_sharding": self.sharding}
        with source_info_util.user_context(self.of.traceback):
            y = lax.dot_general(lhs, rhs, (self.axes, ((), ())), self.precision, **options)
        return y if self.order is None else lax.transpose(y, np.argsort(self.order).tolist())


class _Term(NamedTuple):
    """The product `dot(x, other)`, where `x` is not quantized yet and needs at least `scale`."""

    x: jax.Array
    scale: jax.Array
    other: Quantized
    dot: _Dot


def is_supported() -> bool:
    """Whether the device multiplies these formats. Any but a GPU is left to emulate them."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "9.0"))
    if capability.startswith("gfx"):  # AMD's MI300, gfx942, has only the "fnuz" formats.
        return capability.startswith(("gfx95", "gfx12"))
    version = re.match(r"(\d+)\.(\d+)", capability)  # A GPU may also report "unknown".
    return version is not None and tuple(map(int, version.groups())) >= (8, 9)


def quantize(x: jax.Array, is_weight: bool) -> Quantized:
    """`x` in e4m3. The derivative passes through the `x` that `matmuls` takes beside it."""
    x = _as_read(x, is_weight)
    scale = _scale_for(x, _E4)
    return Quantized(_narrowed(x, 1 / scale, _E4), scale)


def matmuls(
    specs: Sequence[Matmul], operands: Sequence[jax.Array], quantized: Sequence[Quantized]
) -> list[jax.Array]:
    """The results of some matmuls. Give those that share an operand together; see `_sum_of`."""
    static = tuple(specs), tuple(map(jax.typeof, operands))
    return _matmuls(static, [_reverse_mode_only(x) for x in operands], list(quantized))


def _as_read(x: jax.Array, is_weight: bool) -> jax.Array:
    """`x` with no derivative, in a form that costs a GPU no extra traffic.

    XLA would skip an activation's rounding, and store it in float32. It would share a weight's
    widening with the optimizer, and then run all of that in the GEMM's transposed layout.
    """
    return (xla.unmerged if is_weight else xla.pinned)(lax.stop_gradient(x))


def _scale_for(x: jax.Array, dtype: Any) -> jax.Array:
    least = jnp.abs(x).max().astype(FLOAT32) / float(jnp.finfo(dtype).max)
    return jnp.maximum(least, _TINY)  # That serves an array of zeros, and lets a NaN through.


def _narrowed(x: jax.Array, factor: jax.Array, dtype: Any) -> jax.Array:
    return lax.convert_element_type(x.astype(FLOAT32) * factor, dtype)


def _sum_of(terms: list[_Term], narrow: Any, dtype: Any) -> jax.Array:
    """The sum of `terms`, in `dtype`. Each `x` is narrowed so that all products have one scale.

    The products are then added before they are scaled, so on a mesh they share one all-reduce. The
    scale cannot underflow where the result does not, and XLA folds it into a GEMM. None of this
    costs a pass, since a float8 GEMM needs a copy of `x` in its own layout anyway.

    Scaling the operands in bfloat16 before the dot would be simpler, but under its default flags
    XLA would then multiply in bfloat16.
    """
    scale = functools.reduce(jnp.maximum, [_times(t.scale, t.other.scale) for t in terms])
    scale = xla.rounded(scale, BFLOAT16) if dtype == BFLOAT16 else scale
    own = [dot(dtype, _narrowed(x, y.scale / scale, narrow), y.values) for x, _, y, dot in terms]
    return sum(own[1:], own[0]) * scale.astype(dtype)


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, doubled as often as it takes to keep it from underflowing."""
    doublings = jnp.ceil(jnp.maximum(0, np.log2(_TINY) + 1 - jnp.log2(a) - jnp.log2(b)))
    return a * jnp.exp2(doublings) * b


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(static: Any, operands: list[jax.Array], quantized: list[Quantized]) -> list[jax.Array]:
    return _forward(static, operands, quantized)[0]


def _forward(static: Any, operands: list[jax.Array], quantized: list[Quantized]) -> Any:
    pairs = zip(quantized, operands, strict=True)
    saved = [Quantized(values, _scale_p.bind(scale, x)) for (values, scale), x in pairs]

    def result(spec: Matmul) -> jax.Array:
        own, other = spec.operands[spec.weight], spec.operands[1 - spec.weight]
        # The default precision lets a float8 GEMM accumulate fast, and the highest forbids that.
        dot = _Dot(spec, spec.weight, spec.contracted, "default", spec.out_sharding, None)
        weight = _as_read(operands[own], is_weight=True)
        return _sum_of([_Term(weight, saved[own].scale, saved[other], dot)], _E4, spec.dtype)

    # The dots stand here, and not behind `_matmuls`, so that a checkpoint's policy can save them.
    return list(map(result, static[0])), saved


def _backward(static: Any, saved: list[Quantized], cotangents: list[jax.Array]) -> Any:
    specs, avals = static
    terms: list[list[_Term]] = [[] for _ in avals]
    for spec, cotangent in zip(specs, cotangents, strict=True):
        g = _as_read(cotangent, is_weight=False)
        scale = _scale_p.bind(_scale_for(g, _E5), cotangent)
        for own, other in (0, 1), (1, 0):
            dot = _transposed(spec, [avals[i] for i in spec.operands], own)
            terms[spec.operands[own]].append(_Term(g, scale, saved[spec.operands[other]], dot))
    pairs = zip(terms, avals, strict=True)
    return [_sum_of(own, _E5, BFLOAT16).astype(aval.dtype) for own, aval in pairs], None


_matmuls.defvjp(_forward, _backward)


def _transposed(spec: Matmul, avals: list[Any], own: int) -> _Dot:
    """The dot of the cotangent and the other operand that gives the gradient of operand `own`."""
    other, sharding = 1 - own, avals[own].sharding
    free = [[i for i in range(avals[n].ndim) if i not in spec.contracted[n]] for n in (0, 1)]
    in_result = range(len(free[0])), range(len(free[0]), len(free[0]) + len(free[1]))
    summed = [spec.contracted[own][i] for i in np.argsort(spec.contracted[other]).tolist()]
    # These orders of the factors give the usual layouts, (m, k) and (k, n), with no transpose.
    step = -1 if own else 1
    axes = (tuple(in_result[other]), free[other])[::step]
    order = [axis for part in (free[own], summed)[::step] for axis in part]
    partitions = jax.P(*(sharding.spec[axis] for axis in order))
    placed = sharding.update(spec=partitions) if sharding.mesh.explicit_axes else None
    return _Dot(spec, own, axes, "highest", placed, order)


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"auto_cast: a float8 matmul does not support {what}. Use jax.grad or jax.vjp once, or "
        "dtype='bfloat16'."
    )


def _refuse_forward_mode(*_: Any) -> NoReturn:
    _refuse("forward-mode differentiation, such as jax.jvp or jax.jacfwd")


# An identity on tangents, which can be transposed but not run. Forward mode would fail anyway at
# the custom rule above, but with a message that does not name float8.
_tangent_p = Primitive("optx_float8_tangent")
_tangent_p.def_abstract_eval(lambda aval: aval)
_tangent_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_tangent_p)

# An identity on a scale, which refuses the derivative by its array that would otherwise be zero.
# A `custom_jvp` would not do, because JAX may drop its rule when it differentiates a `scan`.
_scale_p = Primitive("optx_float8_scale")
_scale_p.def_abstract_eval(lambda scale, _: scale)
_scale_p.def_impl(lambda scale, _: scale)
mlir.register_lowering(_scale_p, lambda _, scale, source: [scale])
ad.primitive_jvps[_scale_p] = lambda *_: _refuse("a second derivative")
batching.primitive_batchers[_scale_p] = lambda args, axes: (_scale_p.bind(*args), axes[0])


@jax.custom_jvp
def _reverse_mode_only(x: jax.Array) -> jax.Array:
    return x


_reverse_mode_only.defjvp(lambda primals, tangents: (primals[0], _tangent_p.bind(tangents[0])))
