"""Find the stretches of a program to recompute in the backward pass.

Left alone, autodiff would store the float32 intermediates of every softmax, norm and activation,
and mixed precision would save little memory. Under `jax.checkpoint`, a stretch of cheap ops
between two matmuls stores only its inputs, most of which are in half precision.
"""

from collections.abc import Iterator
from typing import NamedTuple

from optx._base.jaxprs import words
from optx.amp._cast.policy import ARITHMETIC, BLACK, EXACT, FLOAT32, HALVES, WHITE
from optx.amp._cast.program import Op, Program, Value

# Communication is not cheap, and a `checkpoint_name` must stay visible to the user's own policy.
_CHEAP = (ARITHMETIC | BLACK | EXACT | words("convert_element_type iota and or not")) - words("""
    psum psum_invariant reduce_scatter all_gather all_to_all ppermute pmax pmin
    device_put sharding_constraint reshard top_k name
""")
_NONLINEAR = BLACK - words("reduce_sum reduce_window_sum cumsum")
_VIEWS = words("transpose reshape squeeze slice")  # These may prepare the next matmul's operand.
_LINEAR = words("add add_any sub neg select_n")


class Stretch(NamedTuple):
    """Consecutive ops, what they read from earlier ones, and what later ones read from them."""

    ops: list[Op]
    recompute: bool
    inputs: list[Value]
    outputs: list[Value]
    narrowed: list[Value]  # The float32 outputs that a half-precision matmul reads.
    low_inputs: list[Value]  # The computed inputs that every reader here narrows.


def stretches(program: Program) -> Iterator[Stretch]:
    """Split `program` into stretches, in order."""
    groups = list(_groups(program.ops))
    last_read = {value: i for i, ops in enumerate(groups) for op in ops for value in op.inputs}
    last_read |= dict.fromkeys(program.outputs, len(groups))
    low = [op for op in program.ops if op.name in WHITE and op.dtype in HALVES]
    read_low = {value for op in low for value in op.inputs if value.kind.dtype == FLOAT32}
    for i, ops in enumerate(groups):
        made = dict.fromkeys(value for op in ops for value in op.outputs)
        read = dict.fromkeys(value for op in ops for value in op.inputs)
        kept = {value for op in ops for value in op.inputs if not _narrows(op, value)}
        yield Stretch(
            ops,
            recompute=_is_cheap(ops[0]) and any(map(_stores_float32, ops)),
            inputs=[value for value in read if value not in made],
            outputs=[value for value in made if last_read.get(value, -1) > i],
            narrowed=[value for value in made if value in read_low],
            low_inputs=[value for value in read if value not in made and value not in kept],
        )


def _groups(ops: list[Op]) -> Iterator[list[Op]]:
    """Runs of cheap ops, and each other op by itself, ahead of a run that it does not read.

    In `silu(x @ a) * (x @ b)`, both matmuls thus come first. The second would otherwise cut the
    arithmetic in two, and a float32 array would pass through memory at the cut.
    """
    waiting: list[Op] = []
    made: set[Value] = set()
    for op in ops:
        is_free = made.isdisjoint(op.inputs)
        if _is_cheap(op) and not (is_free and op.name in _VIEWS):
            waiting.append(op)
            made.update(op.outputs)
            continue
        if not is_free:
            yield waiting
            waiting, made = [], set()
        yield [op]
    if waiting:
        yield waiting


def _narrows(op: Op, value: Value) -> bool:
    """Whether `op` narrows a computed input as it is, with no broadcast that comes first."""
    is_computed = value.kind.origin is None and value.kind.dtype == FLOAT32
    return op.reason == "level" and is_computed and value.aval.shape == op.outputs[0].aval.shape


def _is_cheap(op: Op) -> bool:
    if op.reason is None or op.eqn.effects:
        return False
    if op.name == "custom_jvp_call" and op.bodies:
        return all(map(_is_cheap, op.bodies[0].ops))
    return op.name in _CHEAP


def _stores_float32(op: Op) -> bool:
    """Whether autodiff would store a float32 array for the backward pass of `op`."""
    if op.bodies:
        return any(map(_stores_float32, op.bodies[0].ops))
    if op.reason == "no_half" and op.outputs[0].aval.ndim > 1:
        arrays = [value for value in op.inputs if value.kind.constant is None]
        return len(arrays) > 1 if op.name in ("mul", "div") else op.name not in _LINEAR
    nonlinear = op.name in _NONLINEAR or (op.name == "mul" and op.reason == "black")
    return nonlinear and op.dtype == FLOAT32 and op.inputs[0].aval.ndim > 0
