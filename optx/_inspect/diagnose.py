"""Name the argument or the line where an inf or a NaN began, and say what to do about it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp

from optx._base.jaxprs import words
from optx._base.trees import find, printable
from optx._inspect.watch.blame import Origin, culprit
from optx._inspect.watch.readings import Kind, first_element, kind, largest
from optx._inspect.watch.subject import Subject, carries
from optx.amp._cast.bodies import LOOPS
from optx.amp._cast.program import Op
from optx.amp._cast.sites import forward_ops, innermost_line, is_inexact, user_line
from optx.amp._loss_scale import LossScaleState

# The ops that can fail on inputs of any size, with the cause and the remedy.
_OUT_OF_DOMAIN = {
    name: advice
    for names, advice in {
        "log log2 log1p": "It took the logarithm of zero or less. Keep the input above zero, or "
        "work with logarithms throughout, as jax.nn.log_softmax and jax.nn.log_sigmoid do.",
        "sqrt rsqrt": "It took the root of zero or less. Keep the input above zero, with "
        "jnp.maximum or an epsilon that {dtype} can hold.",
        "div rem": "It divided by zero, or by a number too small for {dtype}. Keep the divisor "
        "away from zero, with jnp.maximum or an epsilon that {dtype} can hold.",
        "pow": "It raised a negative number to a fraction, or zero to a negative power, or the "
        "result overflowed. Clip the base.",
        "asin acos acosh atanh erf_inv lgamma digamma": "The input was outside the domain of that "
        "function, or at its edge. Clip the input to just inside it.",
        "gather": "An index was out of range, which JAX answers with NaN. Check the labels or "
        "tokens against the size of the array, and mask any padding before the lookup.",
        "cholesky triangular_solve lu custom_linear_solve": "The matrix was singular, or not "
        "positive definite. Add a small multiple of the identity to it.",
        "pure_callback io_callback ffi_call pallas_call": "Check the code that it calls.",
    }.items()
    for name in words(names)
}
_STEEP = (
    "The derivative of this line is not finite there, as that of a root, a norm or a logarithm is "
    "at zero. Keep its input away from that point with an epsilon. A jnp.where on the result does "
    "not protect the derivative, so apply one to the input too."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` returns. It prints as a few sentences, which end with a remedy.

    Attributes:
        finite: No result holds an inf or a NaN, and no chain skipped a step for one. A constant
            such as a mask does not count, nor does an inf that a step gets and hands back.
        argument: The path of the argument that brought it in, such as "batch['x']", or None.
        source: Otherwise, the line of your code that made it, as "path/file.py:41".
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
    several faults it names the earliest. It compiles and runs `fn` about twice, with the shardings
    of the arguments, so a callback in `fn` is called again. No argument is donated or changed.

    Args:
        fn: A function that JAX can trace: a loss, its gradient, or a whole jitted step.
        *args: Its arguments. After a skipped step, the parameters and the state that it returned
            will do, along with the same batch. A loss scale in that state may have fallen, so to
            trace an overflow of float16, keep the state from before the step.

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
    said = lambda *lines: "\n".join(map(printable, lines))
    if (origin := culprit(subject)) is None or origin.is_constant:
        but = f", other than a constant {kind(origin.peak)!s}" if origin else ""
        but += f" from {user_line(origin.op)}" if origin and origin.op else ""
        lower = "An overflow lowers a dynamic loss scale, and that may have cured it. " * has_scale
        text = said(
            f"No inf or NaN reaches a result{but}.",
            f"If the run had one, pass the same batch and random keys. {lower}Compiling also "
            "changes rounding a little, so a fault at the edge of a dtype may not come back.",
        )
        return Diagnosis(True, _text=text)
    dtype = origin.value.aval.dtype.name
    if (op := origin.op) is None:
        name = subject.names[origin.value]
        text = said(
            f"The argument {name} holds {_what(origin)}.",
            "If that is data, mend it where it is made, or leave the batch out. If it is a "
            "parameter or state, restore a checkpoint. If it is a mask, look for a row or a label "
            "that it hides whole.",
        )
        return Diagnosis(False, name, dtype=dtype, _text=text)
    backward, source = op not in forward_ops(subject.program), user_line(op)
    iterations = tuple(turn for outer, turn in origin.turns if outer.name in LOOPS)
    text = said(
        f"{source}, {'backward' if backward else 'forward'} pass: "
        f"{op.name} in {dtype} made {_what(origin)}.",
        *(f"  {line}" for line in _details(subject, origin, op)),
        _remedy(origin, op, backward, has_scale),
    )
    return Diagnosis(False, None, source, op.name, dtype, backward, iterations, text)


def _what(origin: Origin) -> str:
    element = first_element(origin.peak, origin.value.aval.shape)
    shard = " of a device's part" * any(op.name == "shard_map" for op, _ in origin.turns)
    return f"{kind(origin.peak)!s}" + f", first at {element}{shard}" * bool(element)


def _details(subject: Subject, origin: Origin, op: Op) -> Iterator[str]:
    for outer, turn in origin.turns:
        if outer.name in LOOPS:
            yield f"In turn {turn}, counted from 0, of the {outer.name} loop at {user_line(outer)}."
    if innermost_line(op) != user_line(op):
        yield f"The op itself is in a library, at {innermost_line(op)}."
    inputs = [
        f"{value.aval.dtype.name}{list(value.aval.shape)}"
        + ("" if peak is None else f" up to {largest(peak):.4g} in size")
        for value, peak in zip(op.inputs, origin.inputs, strict=False)
        if is_inexact(value)
    ]
    if inputs:
        yield f"Its inputs: {'; '.join(inputs[:4])}."
    # Layers that a Python loop makes share their lines, so only their weights tell them apart.
    loops = (outer for outer, _ in origin.turns if outer.name in LOOPS)
    carried = {loop.bodies[-1].inputs[i] for loop in loops for i in carries(loop)}
    near = (v for v in subject.upstream([origin.value], carried.__contains__) if v in subject.names)
    if name := next((subject.names[value] for value in near if value.aval.ndim), None):
        yield f"The nearest argument that it depends on: {name}."


def _remedy(origin: Origin, op: Op, backward: bool, has_scale: bool) -> str:
    dtype = origin.value.aval.dtype
    if constant := origin.constant:
        place = user_line(constant.op or op)
        if kind(constant.peak) == Kind.NAN:
            return (
                f"The NaN comes from {place}, which writes it or reads it from an array that fn "
                "closes over. Check that array, or the condition under which NaN is chosen."
            )
        return (
            f"It took in the constant {kind(constant.peak)!s} from {place}. Look for a row or a "
            "label that the mask hides whole, or for a product with zero. A large finite number in "
            "place of the constant is safer."
        )
    divides = op.name == "integer_pow" and op.eqn.params["y"] < 0
    if advice := _OUT_OF_DOMAIN.get("div" if divides else op.name):
        return _STEEP if backward and op.name != "gather" else advice.format(dtype=dtype.name)
    overflowed = f"It overflowed {dtype.name}, which ends at {float(jnp.finfo(dtype).max):.5g}."
    if jnp.finfo(dtype).nexp >= 8:
        if op.name in ("exp", "exp2", "expm1", "sinh", "cosh"):
            return (
                f"{overflowed} Clip the exponent, or use a form that subtracts the maximum first, "
                "such as jax.nn.softmax, jax.nn.logsumexp or jax.nn.softplus."
            )
        return (
            f"{overflowed} Values that large mean that the run has diverged, or that the data is "
            "not normalized. Go back to a checkpoint, with a lower learning rate or a clip."
        )
    if dtype != jnp.float16:
        return f"{overflowed} Scale or clip the value before it is cast."
    if backward and has_scale:
        return (
            f"{overflowed} The loss scale multiplies this value, so a dynamic scale cures this by "
            "backing off. Lower a static one. If the scale is at its minimum, use bfloat16."
        )
    return (
        f"{overflowed} {'' if backward else 'No loss scale can cure that. '}Keep this part in "
        "float32, under optx.amp.full_precision() if you use auto_cast, or use bfloat16."
    )
