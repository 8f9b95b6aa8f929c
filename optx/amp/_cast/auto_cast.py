"""Mixed precision for any JAX function."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optx._base.checks import Check
from optx._base.jaxprs import opened
from optx.amp._cast.casting import cast
from optx.amp._cast.interpreter import Interpreter
from optx.amp._cast.needs import OUTPUT
from optx.amp._cast.op_names import OpList, resolve
from optx.amp._cast.plan import argument_kind, plan
from optx.amp._cast.policy import BFLOAT16, FLOAT32, REASONS, WHITE, Policy, check_level, half_dtype
from optx.amp._cast.program import Need, Op, Program, all_ops, castable
from optx.amp._cast.scopes import mark
from optx.amp._cast.source import Source, enclosing_dtype, source
from optx.amp._cast.tracing import Call

P = ParamSpec("P")
R = TypeVar("R")

_MIN_FLOAT8_DIM = 1024

# While this is true, every `auto_cast` acts as if it had `enable=False`. `checkup` sets it to get
# the gradient in float32. JAX's caches know of it, so no trace is reused under the other value.
casting_is_off = jax.make_user_context(default_value=False)


def auto_cast(
    fn: Callable[P, R],
    *,
    dtype: DTypeLike | None = None,
    level: str = "O1",
    enable: bool = True,
    custom_white_list: OpList = (),
    custom_black_list: OpList = (),
    min_float8_dim: int = _MIN_FLOAT8_DIM,
) -> Callable[P, R]:
    """Run `fn` in mixed precision, with a dtype chosen for each of its operations.

    Wrap a loss function or a model, and then call or differentiate the result as usual. Use
    `describe` to see the dtype of each op and the reason for it. The rules are:

    - Matmuls and convolutions (the white list) read their operands in `dtype`, in the forward and
      the backward pass.
    - Exponentials, logarithms, powers and sums (the black list) run in float32, and so does the
      arithmetic on their results.
    - `level` decides the dtype of other arithmetic.
    - Ops on float64 or integers, and ops for which there is no rule, keep their dtypes.

    Two more rules protect values that rounding would spoil. The result of a matmul stays in float32
    if it goes on to a softmax, a discrete choice such as an argmax, a logarithm, an angle or an
    output. And the matmul of a distance that is written as x² + y² − 2 x·y runs in float32.

    Args:
        fn: A function that `jax.jit` could trace. Its arguments and results may be any pytrees,
            even with leaves that are not arrays. If `fn` was written for half precision and all its
            floating arguments are in half precision, any value that it computes in float32 stays in
            float32.
        dtype: bfloat16, float16 or "float8". Training in float16 needs a loss scale. "float8" is
            like bfloat16, except that large matmuls run on 8-bit floats, and needs no loss scale.
            None means the dtype of an enclosing `auto_cast`, or bfloat16 if there is none. The
            dtypes of the arguments do not affect this choice.
        level: The optimization level, as in Paddle and NVIDIA's Apex. At "O1", arithmetic such as
            an addition takes the widest dtype among its inputs. At "O2" it runs in half precision
            if any input is in half precision, and the parameters are usually stored in half
            precision too; see `decorate`.
        enable: If false, `fn` runs as written, even inside another `auto_cast`.
        custom_white_list: More ops to run in half precision. Give JAX primitives, their names, or
            the names that Paddle or torch uses for them.
        custom_black_list: More ops to run in float32, named in the same ways.
        min_float8_dim: With "float8", the product of an (m, k) and a (k, n) matrix runs in float8
            only if m, k and n are all at least this large. For a smaller product, quantizing costs
            more time than it saves.

    Returns:
        A function with the signature of `fn`. Its outputs are never in a narrower dtype than those
        of `fn`, and each gradient has the dtype of its argument.

    Examples:
        >>> x, w = jnp.full((1, 2), 1 / 3), jnp.ones((2, 1))
        >>> y = optx.amp.auto_cast(jnp.matmul)(x, w)
        >>> y.dtype.name, y.item()  # From operands in bfloat16.
        ('float32', 0.66796875)

    Reference:
        Micikevicius et al. (2018), https://arxiv.org/abs/1710.03740. The levels and lists follow
        `paddle.amp.auto_cast`, except that the black list holds at O2 as well. The float8 formats
        are those of Micikevicius et al. (2022), https://arxiv.org/abs/2209.05433.
    """
    if not callable(fn):
        raise TypeError(
            f"auto_cast: fn must be a function, got {fn!r}. It is not a context manager: write "
            "auto_cast(loss_fn)(params, batch)."
        )
    check_level("auto_cast", level)
    if not isinstance(enable, bool | np.bool_):
        raise ValueError(f"auto_cast: enable must be True or False, got {enable!r}.")
    low, float8_dim = _dtypes(dtype, min_float8_dim)
    lists = resolve(custom_white_list, custom_black_list)

    @functools.wraps(fn, updated=())
    def cast_fn(*args: P.args, **kwargs: P.kwargs) -> R:
        if not enable or casting_is_off.value:
            with jax.named_scope(mark("disabled")):
                return fn(*args, **kwargs)
        policy = Policy(low or enclosing_dtype.value or BFLOAT16, level, *lists, float8_dim)
        chosen = source(Call(fn, args, kwargs), policy)
        program, dtypes = _planned(chosen)
        for message in _warnings([op for op, _ in all_ops(program)]):
            warnings.warn(message, stacklevel=2)
        with jax.named_scope(mark("body")):
            interpreter = Interpreter(chosen.policy, recompute=True)
            planned = (value.kind.dtype for value in program.inputs)
            outputs = interpreter.run(program, [*map(cast, chosen.traced.inputs, planned)], dtypes)
        return chosen.traced.finish(outputs)

    return cast_fn


def _dtypes(dtype: DTypeLike | None, min_float8_dim: int) -> tuple[np.dtype | None, int | None]:
    """Check both arguments, and return the fields `low` and `min_float8_dim` of the policy.

    The first is None if no dtype is given. The second is None unless the dtype is "float8".
    """
    float8_dim = Check("auto_cast").integer("min_float8_dim", min_float8_dim, 1, _MIN_FLOAT8_DIM)
    if isinstance(dtype, str) and dtype == "float8":
        return np.dtype(jnp.bfloat16), float8_dim
    advice = "For 8-bit floats, give the string 'float8'. For float32, use enable=False."
    low = None if dtype is None else half_dtype("auto_cast", dtype, advice)
    if float8_dim != _MIN_FLOAT8_DIM:
        raise ValueError(f"auto_cast: min_float8_dim is for dtype='float8', but dtype is {low}.")
    return low, None


def _planned(chosen: Source) -> tuple[Program, list[np.dtype | None]]:
    """Plan the traced function. Return its program, and the dtype to return each output in."""
    jaxpr, inputs, _ = chosen.traced
    kinds = [argument_kind(aval, castable(aval)) for aval in map(jax.typeof, inputs)]
    traced = [castable(atom.aval) for atom in opened(jaxpr).outvars]
    if chosen.policy.traced_in_half:
        traced = [None if dtype is None else FLOAT32 for dtype in traced]
    needs = [OUTPUT if dtype is FLOAT32 else Need.NOTHING for dtype in traced]
    program = plan(jaxpr, kinds, chosen.policy, needs, chosen.written, is_outermost=True)
    # An output that half precision could damage is returned in float32, whatever its traced dtype.
    outputs = zip(program.outputs, traced, strict=True)
    return program, [FLOAT32 if value.kind.wide else dtype for value, dtype in outputs]


def _warnings(ops: list[Op]) -> Iterator[str]:
    """The warnings about matmuls that stay in a wider dtype than the user would expect."""
    if names := sorted({op.name for op in ops if op.reason == "unreached"}):
        yield (
            f"auto_cast cannot enter {' or '.join(names)}, so the matmuls inside stay in float32. "
            "Apply auto_cast to the function inside, or put the call under full_precision() if "
            "that is what you want."
        )
    matmuls = [op for op in ops if op.name in WHITE]
    reasons = {op.reason for op in matmuls if str(op.reason).startswith("float8")}
    if reasons and "float8" not in reasons:
        why = "; ".join(sorted(REASONS[str(reason)].partition(": ")[2] for reason in reasons))
        yield (
            f"auto_cast runs no matmul in float8 ({why}), so all of them run in bfloat16. "
            "describe shows the reason for each."
        )
    in_float32 = lambda op: any(castable(atom.aval) is FLOAT32 for atom in op.eqn.invars)
    if len(matmuls) > 1 and all(op.reason == "asked" and in_float32(op) for op in matmuls):
        yield (
            "auto_cast leaves every matmul in float32, since the function casts or promotes its "
            "half-precision arguments to that. To narrow them all the same, pass "
            "custom_white_list=['matmul']."
        )
