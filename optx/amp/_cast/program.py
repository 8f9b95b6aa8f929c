"""A jaxpr as one flat list of ops, with plain `jit` calls inlined.

Much of `jax.numpy` is jitted. Inlining those calls lets a value stay in half precision through
`jnp.where`, and lets the plan see the constants that are passed to it. This is the one walk over a
jaxpr: `auto_cast`, `describe`, `diagnose` and `ranges` all work from its result.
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
LITERALS = int, float, np.generic, np.ndarray  # The constants whose values are on the host.


class Kind(NamedTuple):
    """What is known about a value before the program runs."""

    dtype: np.dtype | None  # Its planned dtype. None unless float32 or half precision.
    wide: bool = False  # It may not survive narrowing, so arithmetic on it stays in float32.
    constant: tuple[float, ...] | None = None  # If known, all the numbers that it can hold.
    # Where it comes from: "argument", "vector" (an argument with at most one axis longer than 1,
    # such as a bias), "matmul" (one in half precision), or None for any other computation.
    origin: str | None = None


class Need(enum.Flag):
    """Where a value goes, as far as that bears on its dtype."""

    NOTHING = 0
    AMPLIFIED = enum.auto()  # To an op that magnifies rounding errors.
    SOFTMAX = enum.auto()  # To an exponential whose results are summed.
    ANGLE = enum.auto()  # To a sine, a cosine or a complex exponential.
    RETURNED = enum.auto()  # To an output, as logits do, but not along a residual stream.
    KEPT = enum.auto()  # To an output through elementwise ops, as a running statistic does.
    CANCELS = enum.auto()  # To a sum that may nearly cancel, as the terms of a distance do.
    POINT = enum.auto()  # To a matmul whose result is such a term.


class Squares(enum.IntEnum):
    """How a value is made of squares. Where two marks meet in one op, the later one here wins."""

    NONE = 0
    LENGTH = 1  # The root of a sum of squares.
    TERMS = 2  # Squares that have not been summed.
    SUM = 3


@dataclass(eq=False)
class Value:
    """An input, a constant or the result of an op."""

    aval: Any  # Its type as traced.
    kind: Kind
    needs: Need = Need.NOTHING
    summed: bool = False  # A sum reads it.
    squares: Squares = Squares.NONE


@dataclass(eq=False)
class Op:
    """One equation, and then what the plan chose for it."""

    eqn: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    name_stack: Any
    traceback: Any
    # The tracebacks of the calls around it, innermost first. Its own ends where its trace began.
    callers: tuple[Any, ...]
    written: JaxprEqn | None = None  # Its twin in the trace on the arguments' own dtypes.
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
    """Whether JAX itself defines this function.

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
    """`flatten`, with the bodies of its ops at any depth, except for the combiner of a scatter."""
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
    """Add the ops of `closed` to `program`, inlining plain calls, and return its outputs."""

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
        # A call stays if its dtypes are already chosen.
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
