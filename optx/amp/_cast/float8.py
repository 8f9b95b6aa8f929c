"""Matmuls on 8-bit floats. They keep no state: each operand is scaled by its largest entry.

The forward pass multiplies e4m3 by e4m3. The backward pass multiplies the cotangent, in e5m2 for
its wider range, by the operands that the forward pass saved.

No value is clipped to the range of float8. An inf or a NaN in an operand makes its scale
non-finite, and with it the whole result, so the guard sees the fault and skips the step.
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

    # The positions of both in the list of operands that `matmuls` is given.
    operands: tuple[int, ...]
    contracted: tuple[Sequence[int], Sequence[int]]
    # The side, 0 or 1, that is treated as the weight. No other matmul is likely to read a weight.
    weight: int
    out_sharding: Any
    dtype: np.dtype  # The dtype of the result.
    traceback: Any


class _Dot(NamedTuple):
    """One `dot_general` of the forward or the backward pass of a matmul."""

    matmul: Matmul
    side: int  # 0 if `x` is the left operand, and 1 if it is the right.
    axes: Any
    precision: str
    sharding: Any
    # For each axis of the product, its place in the result. None if no transpose is needed.
    order: list[int] | None

    def __call__(self, dtype: Any, x: jax.Array, other: jax.Array) -> jax.Array:
        lhs, rhs = (other, x) if self.side else (x, other)
        options = {"preferred_element_type": dtype, "out_sharding": self.sharding}
        with source_info_util.user_context(self.matmul.traceback):
            y = lax.dot_general(lhs, rhs, (self.axes, ((), ())), self.precision, **options)
        return y if self.order is None else lax.transpose(y, np.argsort(self.order).tolist())


class _Term(NamedTuple):
    """The product `dot(x, other)`, where only `other` is quantized so far.

    `scale` is the smallest scale at which `x` fits in float8.
    """

    x: jax.Array
    scale: jax.Array
    other: Quantized
    dot: _Dot


def is_supported() -> bool:
    """Whether the device can multiply these formats. Devices other than GPUs emulate them."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "9.0"))
    if capability.startswith("gfx"):  # AMD's MI300, gfx942, has only the "fnuz" formats.
        return capability.startswith(("gfx95", "gfx12"))
    version = re.match(r"(\d+)\.(\d+)", capability)  # A GPU may also report "unknown".
    return version is not None and tuple(map(int, version.groups())) >= (8, 9)


def quantize(x: jax.Array, is_weight: bool) -> Quantized:
    """`x` in e4m3, with no derivative. `matmuls` takes `x` too, and differentiates through that."""
    x = _detached(x, is_weight)
    scale = _scale_for(x, _E4)
    return Quantized(_to_float8(x, 1 / scale, _E4), scale)


def matmuls(
    specs: Sequence[Matmul], operands: Sequence[jax.Array], quantized: Sequence[Quantized]
) -> list[jax.Array]:
    """Run several matmuls in float8, and return their results.

    `quantized` has the e4m3 form of each of `operands`. Pass matmuls that share an operand in one
    call, so that its gradient is summed cheaply; see `_sum_of`.
    """
    static = tuple(specs), tuple(map(jax.typeof, operands))
    return _matmuls(static, [_reverse_mode_only(x) for x in operands], list(quantized))


def _detached(x: jax.Array, is_weight: bool) -> jax.Array:
    """`x` with no derivative, in a form that a GPU can quantize without extra memory traffic.

    For a plain activation, XLA would skip the rounding to half precision and store float32. For a
    plain weight, XLA would share the cast to float32 with the optimizer, and then run the optimizer
    in the transposed layout of the GEMM.
    """
    return (xla.unmerged if is_weight else xla.pinned)(lax.stop_gradient(x))


def _scale_for(x: jax.Array, dtype: Any) -> jax.Array:
    """The smallest scale by which `x` can be divided to fit in `dtype`."""
    least = jnp.abs(x).max().astype(FLOAT32) / float(jnp.finfo(dtype).max)
    # The lower bound avoids a division by zero for an array of zeros. A NaN passes through it.
    return jnp.maximum(least, _TINY)


def _to_float8(x: jax.Array, factor: jax.Array, dtype: Any) -> jax.Array:
    return lax.convert_element_type(x.astype(FLOAT32) * factor, dtype)


def _sum_of(terms: list[_Term], narrow: Any, dtype: Any) -> jax.Array:
    """The sum of the products in `terms`, in `dtype`.

    Each `x` is cast to the float8 dtype `narrow`, with a scale that is chosen so that all products
    have the same scale. The products can then be added before they are scaled, so on a mesh they
    share one all-reduce. The common scale cannot underflow unless the result does, and XLA folds it
    into a GEMM. Casting `x` here costs no extra pass over memory, since a float8 GEMM needs a copy
    of `x` in a special layout anyway.

    Scaling the operands in bfloat16 before the dot would be simpler, but under its default flags
    XLA would then multiply in bfloat16.
    """
    scale = functools.reduce(
        jnp.maximum, [_product_without_underflow(t.scale, t.other.scale) for t in terms]
    )
    scale = xla.rounded(scale, BFLOAT16) if dtype == BFLOAT16 else scale
    products = [
        dot(dtype, _to_float8(x, y.scale / scale, narrow), y.values) for x, _, y, dot in terms
    ]
    return sum(products[1:], products[0]) * scale.astype(dtype)


def _product_without_underflow(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, doubled as often as it takes to keep it from underflowing."""
    doublings = jnp.ceil(jnp.maximum(0, np.log2(_TINY) + 1 - jnp.log2(a) - jnp.log2(b)))
    return a * jnp.exp2(doublings) * b


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmuls(static: Any, operands: list[jax.Array], quantized: list[Quantized]) -> list[jax.Array]:
    return _forward(static, operands, quantized)[0]


def _forward(static: Any, operands: list[jax.Array], quantized: list[Quantized]) -> Any:
    """The results of the matmuls, and the quantized operands that the backward pass needs."""
    pairs = zip(quantized, operands, strict=True)
    saved = [Quantized(values, _scale_p.bind(scale, x)) for (values, scale), x in pairs]

    def result(spec: Matmul) -> jax.Array:
        weight_at, other_at = spec.operands[spec.weight], spec.operands[1 - spec.weight]
        # The default precision lets a float8 GEMM use fast, less exact accumulation. The backward
        # pass asks for the highest precision, which forbids that.
        dot = _Dot(spec, spec.weight, spec.contracted, "default", spec.out_sharding, None)
        weight = _detached(operands[weight_at], is_weight=True)
        return _sum_of(
            [_Term(weight, saved[weight_at].scale, saved[other_at], dot)], _E4, spec.dtype
        )

    # The dots are computed here, and not by a call of `_matmuls`, so that the policy of a
    # `jax.checkpoint` can see them and save their results.
    return list(map(result, static[0])), saved


def _backward(static: Any, saved: list[Quantized], cotangents: list[jax.Array]) -> Any:
    """The gradient of each operand, summed over the matmuls that read it."""
    specs, avals = static
    terms: list[list[_Term]] = [[] for _ in avals]
    for spec, cotangent in zip(specs, cotangents, strict=True):
        g = _detached(cotangent, is_weight=False)
        scale = _scale_p.bind(_scale_for(g, _E5), cotangent)
        for side, other in (0, 1), (1, 0):
            dot = _backward_dot(spec, [avals[i] for i in spec.operands], side)
            terms[spec.operands[side]].append(_Term(g, scale, saved[spec.operands[other]], dot))
    pairs = zip(terms, avals, strict=True)
    return [_sum_of(summands, _E5, BFLOAT16).astype(aval.dtype) for summands, aval in pairs], None


_matmuls.defvjp(_forward, _backward)


def _backward_dot(spec: Matmul, avals: list[Any], side: int) -> _Dot:
    """The dot that gives the gradient of operand `side`, from the cotangent and the other one."""
    other, sharding = 1 - side, avals[side].sharding
    free = [[i for i in range(avals[n].ndim) if i not in spec.contracted[n]] for n in (0, 1)]
    in_result = range(len(free[0])), range(len(free[0]), len(free[0]) + len(free[1]))
    summed = [spec.contracted[side][i] for i in np.argsort(spec.contracted[other]).tolist()]
    # These orders of the factors give the usual layouts, (m, k) and (k, n), with no transpose.
    step = -1 if side else 1
    axes = (tuple(in_result[other]), free[other])[::step]
    order = [axis for part in (free[side], summed)[::step] for axis in part]
    partitions = jax.P(*(sharding.spec[axis] for axis in order))
    placed = sharding.update(spec=partitions) if sharding.mesh.explicit_axes else None
    return _Dot(spec, side, axes, "highest", placed, order)


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"auto_cast: a float8 matmul does not support {what}. Use jax.grad or jax.vjp once, or "
        "dtype='bfloat16'."
    )


def _refuse_forward_mode(*_: Any) -> NoReturn:
    _refuse("forward-mode differentiation, such as jax.jvp or jax.jacfwd")


# This primitive is the identity on tangents. It can be transposed, as reverse mode does, but it
# raises if it is run, as in forward mode. Forward mode would fail anyway at the `custom_vjp` above,
# but with a message that does not name float8.
_tangent_p = Primitive("optx_float8_tangent")
_tangent_p.def_abstract_eval(lambda aval: aval)
_tangent_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_tangent_p)

# This primitive takes a scale and the array that it was computed from, and returns the scale. It
# raises if it is differentiated, because a second derivative would otherwise silently be zero. A
# `custom_jvp` would not do, because JAX may drop its rule when it differentiates a `scan`.
_scale_p = Primitive("optx_float8_scale")
_scale_p.def_abstract_eval(lambda scale, _: scale)
_scale_p.def_impl(lambda scale, _: scale)
mlir.register_lowering(_scale_p, lambda _, scale, source: [scale])
ad.primitive_jvps[_scale_p] = lambda *_: _refuse("a second derivative")
batching.primitive_batchers[_scale_p] = lambda args, axes: (_scale_p.bind(*args), axes[0])


@jax.custom_jvp
def _reverse_mode_only(x: jax.Array) -> jax.Array:
    """The identity, with a clear error if it is differentiated in forward mode."""
    return x


_reverse_mode_only.defjvp(lambda primals, tangents: (primals[0], _tangent_p.bind(tangents[0])))
