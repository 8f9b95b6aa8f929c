"""Match the ops of two traces of one function, which differ in the dtypes of its arguments.

If a function is given half-precision arguments, it is traced with float32 in their place, which
keeps its constants exact. But in that trace, `x.astype(float32)` leaves no op, and a custom kernel
gets float32. A second trace, on the arguments as they are, shows what the author wrote, and is
called the written trace. Apart from their casts, the two nearly always have the same ops in the
same order. The op that matches an op of the other trace is called its twin.
"""

from typing import Any

import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn

from optx._base.jaxprs import AnyJaxpr, opened, words
from optx.amp._cast.bodies import CUSTOM_RULES, ENTERED, all_equations, bodies_of
from optx.amp._cast.policy import FLOAT32, HALVES, KERNELS, WHITE
from optx.amp._cast.program import Op, Program, Value, castable, flatten

_CASTS = words("convert_element_type copy stage")


def same_ops(wide: AnyJaxpr, written: AnyJaxpr) -> bool:
    """Whether two traces differ only in float dtypes, casts, rounding and the insides of kernels.

    They differ in more if the function depends on its dtypes, even just through a constant such as
    `finfo(x.dtype).min`.
    """
    first, second = flatten(wide), flatten(written)
    ops, twins = _without_casts(first), _without_casts(second)
    if list(map(_outline, ops)) != list(map(_outline, twins)):
        return False
    numbers = _known_scalars(first) | _known_scalars(second)
    for op, twin in zip(ops, twins, strict=True):
        for a, b in zip(op.inputs, twin.inputs, strict=True):
            if (
                a in numbers
                and b in numbers
                and not _rounds_to(numbers[a], numbers[b], b.aval.dtype)
            ):
                return False
        bodies = zip(bodies_of(op.eqn), bodies_of(twin.eqn), strict=True)
        if op.name in ENTERED and not all(same_ops(*both) for both in bodies):
            return False
    return True


def is_for_half(written: AnyJaxpr) -> bool:
    """Whether a function that was given only half precision was also written for it.

    The answer is no only if it has matmuls, all of them read float32, and it never casts half
    precision to float32. A trace does not tell type promotion from a cast that the author wrote, so
    both count as such a cast.
    """
    equations = [inner for eqn in opened(written).eqns for inner in all_equations(eqn)]
    matmuls = [eqn for eqn in equations if eqn.primitive.name in WHITE]
    reads_float32 = lambda eqn: any(castable(atom.aval) is FLOAT32 for atom in eqn.invars)
    return not matmuls or not all(map(reads_float32, matmuls)) or any(map(_widens, equations))


def _widens(eqn: JaxprEqn) -> bool:
    """Whether an equation is a cast from half precision to float32."""
    is_cast = eqn.primitive.name == "convert_element_type"
    return is_cast and castable(eqn.invars[0].aval) in HALVES and has_float32(eqn)


def has_half_constant(jaxpr: AnyJaxpr) -> bool:
    """Whether tracing may have rounded a constant, outside of kernels and custom rules."""
    program = flatten(jaxpr)
    calls = (op.eqn for op in program.ops if op.name in ENTERED - CUSTOM_RULES)
    found = any(
        castable(value.aval) in HALVES and not value.aval.ndim for value in program.constants
    )
    return found or any(has_half_constant(body) for eqn in calls for body in bodies_of(eqn))


def pair_with_written(program: Program, written: AnyJaxpr) -> None:
    """Give each op of `program` its twin from `written`, a trace with the same ops."""
    for op, twin in zip(_without_casts(program), _without_casts(flatten(written)), strict=True):
        op.written = twin.eqn


def use_written_equation(op: Op) -> None:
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


def _outline(op: Op) -> tuple[Any, ...]:
    """What must be equal in an op and its twin: the name, the number of bodies, and the shapes."""
    return (
        op.name,
        len(bodies_of(op.eqn)),
        [_type_without_float_dtype(value.aval) for value in op.inputs + op.outputs],
    )


def _known_scalars(program: Program) -> dict[Value, float]:
    """The floating scalars whose values are known."""
    is_number = lambda v, x: castable(v.aval) is not None and not isinstance(x, Tracer)
    found = {
        v: float(x) for v, x in program.constants.items() if is_number(v, x) and not v.aval.ndim
    }
    for op in program.ops:
        if op.name in _CASTS and op.inputs[0] in found and castable(op.outputs[0].aval) is not None:
            found[op.outputs[0]] = found[op.inputs[0]]
    return found


def _rounds_to(wide: float, written: float, dtype: Any) -> bool:
    """Whether two constants are the same number, apart from rounding to `dtype`."""
    with np.errstate(all="ignore"):
        a, b = np.array([wide, written]).astype(dtype).astype(float)
        return bool(np.isclose(a, b, rtol=2**-5, atol=0, equal_nan=True))


def _type_without_float_dtype(aval: Any) -> tuple[Any, str]:
    dtype = "" if castable(aval) is not None else str(getattr(aval, "dtype", ""))
    return getattr(aval, "shape", None), dtype
