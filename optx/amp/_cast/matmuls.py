"""Read the sizes and the requested precision of a matmul or a convolution from its equation."""

import math
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from optx.amp._cast.policy import FLOAT32, HALVES, WHITE
from optx.amp._cast.program import Need, Op, castable

# A matmul that adds at most this many products for each entry spends its time on memory traffic, so
# running it in float32 costs little.
_SHORT_SUM = 128
_DEFAULT_PRECISIONS = None, jax.lax.Precision.DEFAULT, jax.lax.DotAlgorithmPreset.DEFAULT


def terms(eqn: JaxprEqn) -> int:
    """How many products are added up for each entry of the result."""
    lhs, rhs = _shapes(eqn)
    if eqn.primitive.name == "conv_general_dilated":
        features = eqn.params["dimension_numbers"].rhs_spec[0]
        return math.prod(n for axis, n in enumerate(rhs) if axis != features)
    ragged: Any = eqn.params.get("ragged_dot_dimension_numbers")
    (axes, _), _ = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    return math.prod(lhs[axis] for axis in axes)


def flops(eqn: JaxprEqn) -> int:
    """The floating-point operations of a matmul or a convolution, and 0 for any other equation."""
    if eqn.primitive.name not in WHITE:
        return 0
    return 2 * math.prod(getattr(eqn.outvars[0].aval, "shape", ())) * terms(eqn)


def batch_axes(eqn: JaxprEqn) -> int:
    """How many axes of a `dot_general` both operands and the result share."""
    return len(eqn.params["dimension_numbers"][1][0])


def smallest_size(eqn: JaxprEqn) -> float:
    """The least of m, k and n, for a `dot_general` that is an (m, k) by (k, n) product."""
    sides = zip(_shapes(eqn), eqn.params["dimension_numbers"][0], strict=True)
    free = [math.prod(n for i, n in enumerate(shape) if i not in axes) for shape, axes in sides]
    return min(map(_size, [terms(eqn), *free]))


def sets_precision(eqn: JaxprEqn) -> bool:
    """Whether the author asked for a precision or an algorithm."""
    precision = eqn.params["precision"]
    return any(
        p not in _DEFAULT_PRECISIONS
        for p in (precision if type(precision) is tuple else [precision])
    )


def widens(eqn: JaxprEqn) -> bool:
    """Whether the author asked for a float32 result of half-precision operands."""
    operands = (castable(atom.aval) for atom in eqn.invars[:2])
    return castable(eqn.outvars[0].aval) is FLOAT32 and all(x in HALVES for x in operands)


def is_short_angle(op: Op) -> bool:
    """Whether a matmul computes an angle, as for Fourier features, and is cheap in float32.

    An angle needs a small absolute error, so even rounding the operands can spoil a large angle.
    """
    return Need.ANGLE in op.outputs[0].needs and _size(terms(op.eqn)) <= _SHORT_SUM


def _shapes(eqn: JaxprEqn) -> list[tuple[int, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in eqn.invars[:2]]


def _size(n: Any) -> float:
    """`n`, or infinity for a symbolic size, such as the batch size under `jax.export`."""
    return math.inf if jax.export.is_symbolic_dim(n) else n
