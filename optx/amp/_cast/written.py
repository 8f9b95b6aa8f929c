"""Match the ops of two traces of one function, which differ in the dtypes of its arguments.

A function of half-precision arguments is traced with float32 in their place, which keeps its
constants exact. But in that trace, `x.astype(float32)` leaves no mark, and a custom kernel gets
float32. A second trace, on the arguments as they are, shows what the author wrote. Apart from their
casts, the two nearly always have the same ops in the same order.
"""

from typing import Any

from jax.extend.core import JaxprEqn

from optx._base.jaxprs import AnyJaxpr
from optx.amp._cast.bodies import ENTERED, all_equations, bodies_of
from optx.amp._cast.policy import FLOAT32, KERNELS, names
from optx.amp._cast.program import Op, Program, castable, flatten

_CASTS = names("convert_element_type copy stage")


def same_ops(first: AnyJaxpr, second: AnyJaxpr) -> bool:
    """Whether two traces differ only in float dtypes, casts and the insides of kernels."""
    return _outline(first) == _outline(second)


def pair(program: Program, written: AnyJaxpr) -> None:
    """Give each op of `program` its twin from `written`, a trace with the same ops."""
    for op, twin in zip(_without_casts(program), _without_casts(flatten(written)), strict=True):
        op.written = twin.eqn


def adopt(op: Op) -> None:
    """Replace the equation of `op` by its twin, so that running it as traced runs it as written."""
    op.eqn = op.written or op.eqn
    for value, var in zip(op.outputs, op.eqn.outvars, strict=True):
        value.aval = var.aval


def has_float32(eqn: JaxprEqn | None) -> bool:
    """Whether an equation reads or writes float32."""
    atoms = (*eqn.invars, *eqn.outvars) if eqn else ()
    return any(castable(atom.aval) is FLOAT32 for atom in atoms)


def has_kernel(eqn: JaxprEqn) -> bool:
    """Whether an equation passes floats to one of `KERNELS`, at any depth."""
    kernels = (inner for inner in all_equations(eqn) if inner.primitive.name in KERNELS)
    return any(castable(atom.aval) is not None for inner in kernels for atom in inner.invars)


def _without_casts(program: Program) -> list[Op]:
    return [op for op in program.ops if op.name not in _CASTS]


def _outline(jaxpr: AnyJaxpr) -> list[Any]:
    return [
        (
            op.name,
            [_type(value.aval) for value in op.inputs + op.outputs],
            [_outline(body) for body in bodies_of(op.eqn) if op.name in ENTERED],
        )
        for op in _without_casts(flatten(jaxpr))
    ]


def _type(aval: Any) -> tuple[Any, str]:
    dtype = "" if castable(aval) is not None else str(getattr(aval, "dtype", ""))
    return getattr(aval, "shape", None), dtype
