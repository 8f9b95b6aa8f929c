"""Find the stretches of a program to recompute in the backward pass.

Autodiff would normally store the float32 intermediates of every softmax, norm and activation, and
mixed precision would then save little memory. A stretch is a run of consecutive ops. Under
`jax.checkpoint`, a stretch of cheap ops between two matmuls stores only its inputs, most of which
are in half precision.
"""

from collections.abc import Iterator
from typing import NamedTuple

from optx._base.jaxprs import words
from optx.amp._cast.policy import ARITHMETIC, BLACK, EXACT, FLOAT32, HALVES, WHITE
from optx.amp._cast.program import Op, Program, Value

# These ops are cheap enough to run twice. Communication between devices is not. A `checkpoint_name`
# is left out so that the policy of a user's checkpoint can still see it.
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
    # The computed inputs that every op of the stretch reads in half precision only.
    low_inputs: list[Value]


def stretches(program: Program) -> Iterator[Stretch]:
    """Split `program` into stretches, in order."""
    groups = list(_groups(program.ops))
    last_read = {value: i for i, ops in enumerate(groups) for op in ops for value in op.inputs}
    last_read |= dict.fromkeys(program.outputs, len(groups))
    low_matmuls = [op for op in program.ops if op.name in WHITE and op.dtype in HALVES]
    low_operands = {
        value for op in low_matmuls for value in op.inputs if value.kind.dtype == FLOAT32
    }
    for i, ops in enumerate(groups):
        produced = dict.fromkeys(value for op in ops for value in op.outputs)
        read = dict.fromkeys(value for op in ops for value in op.inputs)
        read_unnarrowed = {value for op in ops for value in op.inputs if not _narrows(op, value)}
        yield Stretch(
            ops,
            recompute=_is_cheap(ops[0]) and any(map(_stores_float32, ops)),
            inputs=[value for value in read if value not in produced],
            outputs=[value for value in produced if last_read.get(value, -1) > i],
            narrowed=[value for value in produced if value in low_operands],
            low_inputs=[
                value for value in read if value not in produced and value not in read_unnarrowed
            ],
        )


def _groups(ops: list[Op]) -> Iterator[list[Op]]:
    """Group the ops into runs of cheap ops. Each other op forms a group by itself.

    Such an op is moved ahead of the current run if it reads no result of that run. In `silu(x @ a)
    * (x @ b)`, both matmuls thus come first. The second would otherwise cut the arithmetic in two,
    and a float32 array would pass through memory at the cut.
    """
    run: list[Op] = []
    produced: set[Value] = set()
    for op in ops:
        is_independent = produced.isdisjoint(op.inputs)
        if _is_cheap(op) and not (is_independent and op.name in _VIEWS):
            run.append(op)
            produced.update(op.outputs)
            continue
        if not is_independent:
            yield run
            run, produced = [], set()
        yield [op]
    if run:
        yield run


def _narrows(op: Op, value: Value) -> bool:
    """Whether `value` is a computed float32 array that `op` narrows without broadcasting it."""
    is_computed = value.kind.origin is None and value.kind.dtype == FLOAT32
    return op.reason == "level" and is_computed and value.aval.shape == op.outputs[0].aval.shape


def _is_cheap(op: Op) -> bool:
    """Whether `op` may be run again in the backward pass."""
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
