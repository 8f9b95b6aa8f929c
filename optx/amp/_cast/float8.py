"""A matmul on 8-bit floats that keeps no state: each operand is scaled by its own largest entry.

The forward pass multiplies e4m3 by e4m3. The backward pass multiplies the cotangent, in e5m2 for
its wider range, by the operands that the forward pass saved.

Nothing here saturates. An inf or a NaN in an operand makes its scale non-finite, and with it the
whole result, so the guard sees it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optx._base import xla
from optx.amp._cast.policy import FLOAT32


class Quantized(NamedTuple):
    """An array that is close to `values * scale`."""

    values: jax.Array
    scale: jax.Array


class _Spec(NamedTuple):
    """What both passes know before they run."""

    contracted: tuple[Sequence[int], Sequence[int]]  # The summed axes of each operand.
    out_sharding: Any
    dtype: np.dtype  # Of the result.
    operands: tuple[Any, Any]  # Their types.


def quantize(x: jax.Array, dtype: Any = jnp.float8_e4m3fn) -> Quantized:
    """`x` in `dtype`. The derivative passes through the `x` that `matmul` takes beside it."""
    x = lax.convert_element_type(lax.stop_gradient(x), FLOAT32)
    # The lower bound serves an array of zeros, and `maximum` lets a NaN through.
    scale = jnp.maximum(jnp.abs(x).max() / float(jnp.finfo(dtype).max), np.finfo(FLOAT32).tiny)
    # If the scale were a constant, XLA would merge the two multiplications in `_product`.
    scale = xla.unfolded(scale)
    return Quantized(lax.convert_element_type(x * (1 / scale), dtype), scale)


def matmul(
    operands: Sequence[jax.Array], quantized: Sequence[Quantized], params: Any, dtype: np.dtype
) -> jax.Array:
    """The `dot_general` of `operands` that has these `params` and no batch axis, in `dtype`."""
    lhs, rhs = map(jax.typeof, operands)
    spec = _Spec(params["dimension_numbers"][0], params["out_sharding"], dtype, (lhs, rhs))
    return _matmul(spec, [_reverse_mode_only(x) for x in operands], list(quantized))


def _first_order_only(quantized: Quantized, source: jax.Array) -> Quantized:
    """`quantized`, with an error for a derivative by `source`, which would otherwise be zero."""
    return quantized._replace(scale=_scale_p.bind(quantized.scale, source))


def _product(a: Quantized, b: Quantized, axes: Any, dtype: np.dtype, **options: Any) -> jax.Array:
    """XLA turns a dot of float8 arrays into a float8 GEMM, so the scales are applied afterwards."""
    numbers = axes, ((), ())
    y = lax.dot_general(a.values, b.values, numbers, preferred_element_type=FLOAT32, **options)
    # The product of the scales can underflow where the result does not, so apply one at a time.
    return (y * a.scale * b.scale).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(spec: _Spec, operands: list[jax.Array], quantized: list[Quantized]) -> jax.Array:
    return _forward(spec, operands, quantized)[0]


def _forward(spec: _Spec, operands: list[jax.Array], quantized: list[Quantized]) -> Any:
    lhs, rhs = quantized = list(map(_first_order_only, quantized, operands))
    # For a float8 GEMM, the default precision allows fast accumulation, and the highest forbids it.
    options = {"precision": lax.Precision.DEFAULT, "out_sharding": spec.out_sharding}
    # The dot stands here, and not behind `_matmul`, so that a checkpoint's policy can save it.
    return _product(lhs, rhs, spec.contracted, spec.dtype, **options), quantized


def _backward(spec: _Spec, saved: list[Quantized], cotangent: jax.Array) -> Any:
    g = _first_order_only(quantize(cotangent, jnp.float8_e5m2), cotangent)
    free = [
        [axis for axis in range(aval.ndim) if axis not in axes]
        for aval, axes in zip(spec.operands, spec.contracted, strict=True)
    ]
    in_result = range(len(free[0])), range(len(free[0]), cotangent.ndim)
    gradients = []
    for own, other in (0, 1), (1, 0):
        aval = spec.operands[own]
        summed = [spec.contracted[own][i] for i in np.argsort(spec.contracted[other])]
        # These orders of the factors give the usual layouts, (m, k) and (k, n), with no transpose.
        factors = [(g, tuple(in_result[other]), free[own]), (saved[other], free[other], summed)]
        (a, a_axes, first), (b, b_axes, last) = factors[::-1] if own else factors
        order = first + last
        partitions = [aval.sharding.spec[axis] for axis in order]
        explicit = aval.sharding.mesh.explicit_axes
        sharding = aval.sharding.update(spec=jax.P(*partitions)) if explicit else None
        options = {"precision": lax.Precision.HIGHEST, "out_sharding": sharding}
        product = _product(a, b, (a_axes, b_axes), aval.dtype, **options)
        gradients.append(lax.transpose(product, tuple(np.argsort(order))))
    return gradients, None


_matmul.defvjp(_forward, _backward)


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

# An identity on its first input, which refuses a derivative by either input. A `custom_jvp` would
# not do, because JAX may drop its rule when it differentiates a `scan`.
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
