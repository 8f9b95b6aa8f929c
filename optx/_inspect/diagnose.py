"""Name the argument or the line where an inf or a NaN began, and say what to do about it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from optx._base.trees import find, printable
from optx._inspect.remedies import remedy_in_model, remedy_in_optimizer
from optx._inspect.watch.blame import Origin
from optx._inspect.watch.readings import first_element, kind, largest
from optx._inspect.watch.search import search
from optx._inspect.watch.subject import Subject, carries
from optx.amp._cast.bodies import LOOPS
from optx.amp._cast.program import Op
from optx.amp._cast.sites import forward_ops, innermost_line, is_inexact, optimizer_line, user_line
from optx.amp._loss_scale import LossScaleState

_IN_OPTIMIZER = "A skip does not advance the stages, so this fault may come back in every step."


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` returns. It prints as a few sentences, which end with a remedy.

    Attributes:
        finite: No result holds an inf or a NaN, and no chain skipped a step for one. A constant
            such as a mask does not count, nor does an inf that a step gets and hands back.
        argument: The path of the argument that brought it in, such as "batch['x']", or None.
        source: Otherwise, the line of your code that made it, as "path/file.py:41". For a stage
            from another library, this is the line in that library.
        primitive: The name of the JAX primitive that made it.
        dtype: The name of the dtype of that op's result, or of the argument.
        backward: Whether the op is part of a derivative.
        iterations: The turn of each loop around the op, from 0 and outermost first. For a scan
            over layers this is the layer's index, in either pass.
    """

    finite: bool
    argument: str | None = None
    source: str | None = None
    primitive: str | None = None
    dtype: str | None = None
    backward: bool = False
    iterations: tuple[int, ...] = ()
    _text: str = dataclasses.field(default="", compare=False)

    def __repr__(self) -> str:
        return self._text


def diagnose(fn: Callable[..., Any], *args: Any) -> Diagnosis:
    """Run `fn(*args)`, and find the argument or the line where its inf or NaN began.

    It follows the data, so it never blames a mask of -inf, or a NaN that reaches no result. Of
    several faults it names the earliest. In a step that a chain skips, it finds the inf or NaN that
    caused the skip, whether the model, a stage or a schedule made it.

    It compiles and runs `fn` two or three times, with the shardings of the arguments, so a callback
    in `fn` is called again. No argument is donated or changed.

    Args:
        fn: A function that JAX can trace: a loss, its gradient, or a whole jitted step.
        *args: Its arguments. After a skipped step, the parameters and the state that it returned
            will do, along with the same batch. A loss scale in that state may have fallen, so to
            trace an overflow of float16, keep the state from before the step.

    Returns:
        A `Diagnosis`, which prints as the place of the fault and a remedy.

    Examples:
        >>> loss = lambda w, x: jnp.log(x @ w).sum()
        >>> found = optx.diagnose(loss, jnp.ones(2), jnp.array([[1.0, 2.0], [1.0, -1.0]]))
        >>> found.finite, found.primitive, found.backward
        (False, 'log', False)
        >>> optx.diagnose(loss, jnp.ones(2), jnp.array([[1.0, jnp.nan]]))  # doctest: +ELLIPSIS
        The argument x holds NaN, first at [0, 1].
        ...
    """
    subject = Subject("diagnose", fn, args)
    has_scale = bool(find(args, LossScaleState))
    origin, has_skipped = search(subject)
    if origin is None or origin.is_constant:
        return Diagnosis(True, _text=_text(*_on_finite_run(origin, has_skipped, has_scale)))
    if (constant := origin.constant) and constant.op and optimizer_line(constant.op):
        # In a model, a constant inf is usually a mask. In a stage or a schedule, it is the fault.
        origin = constant._replace(constant=constant)
    dtype = origin.value.aval.dtype.name
    if (op := origin.op) is None:
        name = subject.names[origin.value]
        text = _text(
            f"The argument {name} holds {_bad_element(origin)}.",
            "If that is data, mend it where it is made, or leave the batch out. If it is a "
            "parameter or state, restore a checkpoint. If it is a mask, look for a row or a label "
            "that it hides whole.",
        )
        return Diagnosis(False, name, dtype=dtype, _text=text)
    if source := optimizer_line(op):
        backward, place = False, "in the optimizer"
        remedy = f"{remedy_in_optimizer(origin, op)} {_IN_OPTIMIZER}"
    else:
        source, backward = user_line(op), op not in forward_ops(subject.program)
        place = "backward pass" if backward else "forward pass"
        remedy = remedy_in_model(origin, op, backward, has_scale)
    if origin.constant and origin.constant.value is origin.value:
        event = f"was given a constant {kind(origin.peak)!s}"
    else:
        event = f"made {_bad_element(origin)}"
    text = _text(
        f"{source}, {place}: {op.name} in {dtype} {event}.",
        *(f"  {line}" for line in _details(subject, origin, op, source)),
        remedy,
    )
    iterations = tuple(turn for outer, turn in origin.turns if outer.name in LOOPS)
    return Diagnosis(False, None, source, op.name, dtype, backward, iterations, text)


def _text(*lines: str) -> str:
    return "\n".join(map(printable, lines))


def _on_finite_run(constant: Origin | None, has_skipped: bool, has_scale: bool) -> Iterator[str]:
    but = f", other than a constant {kind(constant.peak)!s}" if constant else ""
    but += f" from {user_line(constant.op)}" if constant and constant.op else ""
    yield f"No inf or NaN reaches a result{but}."
    if has_skipped:
        yield (
            "The step is skipped for another reason, such as a gate's veto or a setting that is "
            "out of range. Call optx.explain on the state that the step returns."
        )
        return
    lower = "An overflow lowers a dynamic loss scale, and that may have cured it. " * has_scale
    yield (
        f"If the run had one, pass the same batch and random keys. {lower}Compiling also changes "
        "rounding a little, so a fault at the edge of a dtype may not come back."
    )


def _bad_element(origin: Origin) -> str:
    """The kind and the position of the first bad element, such as "NaN, first at [0, 1]"."""
    element = first_element(origin.peak, origin.value.aval.shape)
    shard = " of a device's part" * any(op.name == "shard_map" for op, _ in origin.turns)
    return f"{kind(origin.peak)!s}" + f", first at {element}{shard}" * bool(element)


def _details(subject: Subject, origin: Origin, op: Op, source: str) -> Iterator[str]:
    """The lines that tell `op` apart from other ops of its `source` line."""
    for outer, turn in origin.turns:
        if outer.name in LOOPS:
            yield f"In turn {turn}, counted from 0, of the {outer.name} loop at {user_line(outer)}."
    if innermost_line(op) != source:
        yield f"The op itself is in a library, at {innermost_line(op)}."
    inputs = [
        f"{value.aval.dtype.name}{list(value.aval.shape)}"
        + ("" if peak is None else f" up to {largest(peak):.4g} in size")
        for value, peak in zip(op.inputs, origin.inputs, strict=False)
        if is_inexact(value)
    ]
    if inputs:
        yield f"Its inputs: {'; '.join(inputs[:4])}."
    # Layers in a Python loop share their source lines, so only their weights tell them apart.
    loops = (outer for outer, _ in origin.turns if outer.name in LOOPS)
    carried = {loop.bodies[-1].inputs[i] for loop in loops for i in carries(loop)}
    near = (v for v in subject.upstream([origin.value], carried.__contains__) if v in subject.names)
    if name := next((subject.names[value] for value in near if value.aval.ndim), None):
        yield f"The nearest argument that it depends on: {name}."
