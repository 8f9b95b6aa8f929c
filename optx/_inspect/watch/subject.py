"""The traced function that is to be watched, and where each of its values comes from."""

import collections
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer

from optx._base.jaxprs import words
from optx._base.trees import Path, printable
from optx._inspect.watch.marks import Marks
from optx.amp._cast.bodies import ENTERED, LOOPS, carried
from optx.amp._cast.program import Op, Program, Value, all_ops, unfold
from optx.amp._cast.sites import is_inexact
from optx.amp._cast.tracing import Call, trace

_REARRANGING = words("""
    reshape transpose squeeze rev broadcast_in_dim concatenate stack tile copy stage stop_gradient
    name device_put sharding_constraint reshard pvary optimization_barrier
""")
_BITWISE = words("bitcast_convert_type and or select_n")


class Subject:
    """`fn(*args)` as a flat program. `caller` is the public function that errors should name.

    Attributes:
        arrays: The arrays in the arguments, and the arrays that `fn` closes over.
        names: The path of each argument, such as "batch['x']".
        sources: For each value, the values that it is computed from, even in an enclosing body.
        copies: The values that hold the same elements as their sources, and so need no reading.
        ops: All ops at any depth, in the order that they are written.
        marks: The ops with which a chain decides whether to skip the step.
    """

    def __init__(self, caller: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if not callable(fn):
            raise TypeError(
                f"{caller}: fn must be a function, got {fn!r}. Try {caller}(fn, *args)."
            )
        call = Call(fn, args, {})
        leaves = jax.tree.leaves_with_path(call)
        for path, x in leaves:
            _check_has_values(caller, x, lambda path=path: _name(call, path))
        jaxpr, inputs, _ = trace(call, on=_is_input)
        self.program = program = unfold(jaxpr)
        names = (_name(call, path) for path, x in leaves if _is_input(x))
        self.names = dict(zip(program.inputs, names, strict=True))
        self.arrays = dict(zip(program.inputs, inputs, strict=True))
        self.arrays |= {v: x for v, x in program.constants.items() if isinstance(x, jax.Array)}
        self.sources: dict[Value, list[Value]] = {}
        self.copies: set[Value] = set()
        self.bits: set[Value] = set()  # The integers that hold the bits of floats.
        self.ops: list[Op] = []
        for op, _ in all_ops(program):
            op.bodies = op.bodies if op.name in ENTERED else []  # A kernel or a solver is one op.
            self.ops.append(op)
            self._link(op)
        self.marks = Marks(self.ops)

    def _link(self, op: Op) -> None:
        """Note the sources of the results of `op`, and of the inputs of its bodies."""
        for i, value in enumerate(op.outputs):
            self.sources[value] = [body.outputs[i] for body in result_bodies(op)] or operands(op, i)
        if op.name in _BITWISE and any(map(self.holds_floats, op.inputs)):
            self.bits.update(op.outputs)
        if _rearranges(op) or (op.bodies and op.name not in (*LOOPS, "cond")):
            self.copies.update(op.outputs)
        for body in result_bodies(op):
            given = op.inputs[len(op.inputs) - len(body.inputs) :]
            self.sources |= {inner: [x] for inner, x in zip(body.inputs, given, strict=True)}
            self.copies.update(body.inputs[: carries(op).start if op.name in LOOPS else None])

    def holds_floats(self, value: Value) -> bool:
        return is_inexact(value) or value in self.bits

    def upstream(self, values: Sequence[Value], stop: Callable[[Value], bool]) -> Iterator[Value]:
        """The floats that `values` are computed from, nearest first.

        A value for which `stop` is true is included, but the values behind it are not.
        """
        queue, seen = list(values), set(values)
        for value in queue:
            for source in self.sources.get(value, ()):
                if source not in seen and self.holds_floats(source):
                    seen.add(source)
                    queue += [] if stop(source) else [source]
                    yield source

    def downstream(self, values: set[Value]) -> set[Value]:
        """The values of any dtype that are computed from `values`, and `values` themselves."""
        readers = collections.defaultdict(list)
        for value, sources in self.sources.items():
            for source in sources:
                readers[source].append(value)
        queue, found = list(values), set(values)
        for value in queue:
            queue += (new := set(readers[value]) - found)
            found |= new
        return found


def is_readable(value: Value) -> bool:
    """Whether `value` is an array of floats, and not a partial sum that awaits a reduction."""
    is_array = isinstance(value.aval, ShapedArray) and is_inexact(value)
    return is_array and not value.aval.sharding.spec.unreduced


def result_bodies(op: Op) -> list[Program]:
    """The bodies that compute the results of `op`, which leaves out the test of a `while`."""
    return op.bodies[1:] if op.name == "while" else op.bodies


def carries(op: Op) -> range:
    """The positions of a loop's carries among the inputs of its body."""
    span, skipped = carried(op.eqn), len(op.inputs) - len(op.bodies[-1].inputs)
    return range(span.start - skipped, span.stop - skipped)


def operands(op: Op, i: int) -> list[Value]:
    """The inputs that result `i` of an op without a body depends on."""
    return [op.inputs[i]] if op.name in _REARRANGING and len(op.outputs) > 1 else op.inputs


def _rearranges(op: Op) -> bool:
    """Whether `op` only moves or widens its elements, and so cannot make an inf or a NaN."""
    if op.name == "convert_element_type" and all(map(is_inexact, (*op.inputs, *op.outputs))):
        old, new = (value.aval.dtype for value in (*op.inputs, *op.outputs))
        return old == new or (new.kind == "f" and new.itemsize > max(old.itemsize, 2))
    return op.name in _REARRANGING


def _is_input(x: Any) -> bool:
    """Whether to trace a leaf. A finite Python number is not, as it may be a static argument."""
    if isinstance(x, np.ndarray | np.generic):
        return jnp.issubdtype(x.dtype, np.number) or x.dtype == bool
    return isinstance(x, jax.Array) or (isinstance(x, float) and not np.isfinite(x))


def _check_has_values(caller: str, x: Any, name: Callable[[], str]) -> None:
    if isinstance(x, Tracer | jax.ShapeDtypeStruct | jax.Ref):
        raise TypeError(
            f"{caller}: it runs fn, so it needs arrays with fixed values, but {name()} is a "
            f"{type(x).__name__}. Call it outside jit, grad and vmap, and put those inside fn."
        )
    if isinstance(x, jax.Array) and x.is_deleted():
        raise ValueError(
            f"{caller}: {name()} was donated to an earlier call, and is gone. Pass the parameters "
            "and the state that the step returned. A skipped step leaves them as they were."
        )


def _name(call: Call, path: Path) -> str:
    """The path of a leaf of `call`, which starts with the name of its parameter if it has one."""
    if path[0].name == "fn":
        return printable("fn" + jax.tree_util.keystr(path[1:]))
    try:
        parameters = inspect.signature(call.fn).parameters.values()
    except ValueError:  # A built-in function may have no signature.
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    head = named[i] if (i := path[1].idx) < len(named) else f"args[{i}]"
    return printable(head + jax.tree_util.keystr(path[2:]))
