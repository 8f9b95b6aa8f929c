"""A jaxpr as one flat list of ops, with plain `jit` calls inlined.

Much of `jax.numpy` is jitted. Inlining those calls lets a value stay in half precision through
`jnp.where`, and lets the plan see the constants that are passed to such a function. `auto_cast`,
`describe`, `diagnose` and `ranges` all work from this list, and not from the jaxpr itself.
"""

import enum
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from optx._base.jaxprs import AnyJaxpr, opened, plain_call
from optx.amp._cast.bodies import bodies_of, name_of
from optx.amp._cast.policy import FLOAT32, HALVES
from optx.amp._cast.scopes import marked_reason

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The types of constants whose values are on the host.
LITERALS = int, float, np.generic, np.ndarray


class Kind(NamedTuple):
    """What the plan knows about a value before the program runs.

    Attributes:
        dtype: The planned dtype, if it is float32 or half precision, and otherwise None.
        wide: Whether half precision could damage the value. Arithmetic on it then stays in float32.
        constant: All the numbers that the value can hold, if they are known.
        origin: Where the value comes from: "argument", "vector" (an argument with at most one axis
            longer than 1, such as a bias), "matmul" (a matmul in half precision), or None for any
            other computation.
    """

    dtype: np.dtype | None
    wide: bool = False
    constant: tuple[float, ...] | None = None
    origin: str | None = None


class Need(enum.Flag):
    """The later uses of a value that are a reason not to round it.

    Attributes:
        AMPLIFIED: The value reaches an op that magnifies rounding errors.
        SOFTMAX: It reaches an exponential whose results are summed.
        ANGLE: It reaches a sine, a cosine or a complex exponential.
        RETURNED: It reaches an output, as logits do, and not by way of a residual connection.
        KEPT: It reaches an output through elementwise ops, as a running statistic does.
        CANCELS: It is a term of a sum that may nearly cancel, as in a distance.
        POINT: It is an operand of a matmul whose result is such a term.
    """

    NOTHING = 0
    AMPLIFIED = enum.auto()
    SOFTMAX = enum.auto()
    ANGLE = enum.auto()
    RETURNED = enum.auto()
    KEPT = enum.auto()
    CANCELS = enum.auto()
    POINT = enum.auto()


class Squares(enum.IntEnum):
    """How a value is made of squares, which `distances` calls the value's mark.

    If the inputs of an op have different marks, the result gets the greatest.
    """

    NONE = 0
    LENGTH = 1  # The root of a sum of squares.
    TERMS = 2  # Squares that have not been summed.
    SUM = 3  # A sum of squares.


@dataclass(eq=False)
class Value:
    """An input, a constant or the result of an op."""

    aval: Any  # The type of the value in the trace.
    kind: Kind
    needs: Need = Need.NOTHING
    summed: bool = False  # Whether a `reduce_sum` reads the value.
    squares: Squares = Squares.NONE


@dataclass(eq=False)
class Op:
    """One equation. The plan fills in `dtype`, `reason` and `bodies`."""

    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    name_stack: Any
    traceback: Any
    # The tracebacks of the calls around the op, innermost first. They are needed because
    # `traceback` goes back only to the start of the innermost trace.
    callers: tuple[Any, ...]
    # The matching equation in the trace on the arguments' real dtypes; see the module `written`.
    written: JaxprEqn | None = None
    dtype: np.dtype | None = None  # The dtype to run in, or None to run as traced.
    # A key of `REASONS`. None if an inner `auto_cast` or `full_precision` has chosen the dtype.
    reason: str | None = None
    bodies: list["Program"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_of(self.eqn)


@dataclass(eq=False)
class Program:
    """Ops in the order that they run."""

    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    constants: dict[Value, Any] = field(default_factory=dict)
    retraced: dict[Any, AnyJaxpr] = field(default_factory=dict)  # The interpreter's cache.


def castable(aval: Any) -> np.dtype | None:
    """The dtype of a float32 or half array. None for any other type."""
    if isinstance(aval, ShapedArray) and aval.dtype in (FLOAT32, *HALVES):
        return FLOAT32 if aval.dtype == FLOAT32 else np.dtype(aval.dtype)
    return None


def is_vector(aval: Any) -> bool:
    """Whether an array has at most one axis longer than 1."""
    return sum(n != 1 for n in aval.shape) < 2


def is_jax_function(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` is the trace of a function that JAX itself defines.

    JAX caches such a trace, so the tracebacks in it point at its first caller, not the current one.
    """
    return (jaxpr.debug_info.func_filename or "").startswith(JAX_FOLDER)


def flatten(jaxpr: AnyJaxpr, within: Op | None = None) -> Program:
    """List the ops of `jaxpr`, which may be a body of the op `within`. No dtype is chosen yet."""
    program = Program([_value(var) for var in opened(jaxpr).invars])
    stack, callers = source_info_util.new_name_stack(), ()
    if within:
        stack, callers = within.name_stack, (within.traceback, *within.callers)
    program.outputs = _append(program, jaxpr, program.inputs, stack, None, callers)
    return program


def unfold(jaxpr: AnyJaxpr, within: Op | None = None) -> Program:
    """Like `flatten`, but also fill in the bodies of the ops, at any depth.

    The small function with which a scatter or a reduction combines two entries is left out.
    """
    program = flatten(jaxpr, within)
    for op in program.ops:
        if not op.name.startswith(("scatter", "reduce", "select")):
            op.bodies = [unfold(body, op) for body in bodies_of(op.eqn)]
    return program


def all_ops(program: Program, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Each op at any depth, with the ops whose bodies it lies in, outermost first."""
    for op in program.ops:
        yield op, around
        for body in op.bodies:
            yield from all_ops(body, (*around, op))


def _append(
    program: Program,
    closed: AnyJaxpr,
    inputs: list[Value],
    stack: Any,
    caller: Any,
    callers: tuple[Any, ...],
) -> list[Value]:
    """Add the ops of `closed` to `program`, inlining plain calls, and return its outputs.

    `stack` is the name scope around `closed`, and `callers` has the tracebacks of the calls around
    it. `caller`, if not None, replaces the traceback of each op; see `is_jax_function`.
    """

    def constant(atom: Any, array: Any) -> Value:
        program.constants[value := _value(atom)] = array
        return value

    def read(atom: Any) -> Value:
        return constant(atom, atom.val) if isinstance(atom, Literal) else values[atom]

    jaxpr = opened(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[var] = constant(var, array)
    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        scope = stack + eqn.source_info.name_stack
        traceback = caller or eqn.source_info.traceback
        # A call is not inlined if an inner `auto_cast` or `full_precision` has chosen its dtypes.
        if (body := plain_call(eqn)) is not None and not marked_reason(eqn.source_info.name_stack):
            site = traceback if is_jax_function(opened(body)) else caller
            scope = scope.extend(eqn.params.get("name", "call"))
            results = _append(program, body, operands, scope, site, (traceback, *callers))
        else:
            results = [_value(var) for var in eqn.outvars]
            program.ops.append(Op(eqn, operands, results, scope, traceback, callers))
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _value(atom: Any) -> Value:
    return Value(atom.aval, Kind(castable(atom.aval)))
