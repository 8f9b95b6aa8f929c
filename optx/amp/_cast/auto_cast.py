"""Mixed precision for any JAX function."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optx.amp._cast.interpreter import Interpreter
from optx.amp._cast.op_names import OpList, resolve
from optx.amp._cast.plan import argument, plan
from optx.amp._cast.policy import FLOAT32, Policy, check_level, half_dtype
from optx.amp._cast.program import Value, castable
from optx.amp._cast.scopes import mark
from optx.amp._cast.tracing import Call, trace_as_float32

P = ParamSpec("P")
R = TypeVar("R")


def auto_cast(
    fn: Callable[P, R],
    *,
    dtype: DTypeLike = jnp.float16,
    level: str = "O1",
    enable: bool = True,
    custom_white_list: OpList = (),
    custom_black_list: OpList = (),
) -> Callable[P, R]:
    """Run `fn` in mixed precision, with a dtype chosen for each of its ops.

    Matmuls and convolutions (the white list) run in `dtype`, forward and backward. Exponentials,
    logarithms, powers and sums (the black list) run in float32, and so does the arithmetic on their
    results. `level` decides the dtype of other arithmetic. Ops on float64 or integers, and ops that
    have no rule, keep their dtypes. Outputs are never narrower than `fn`'s own, and each gradient
    has the dtype of its argument. `describe` shows every choice.

    Args:
        fn: A function that `jax.jit` could trace. Its arguments and results may be any pytrees,
            even with leaves that are not arrays. Where possible, it is traced with float32 in place
            of half-precision arguments.
        dtype: The half-precision dtype: float16, which needs a loss scale to train, or bfloat16.
        level: The optimization level, as in Paddle and NVIDIA's Apex. At "O1", arithmetic such as
            an addition takes the widest dtype among its inputs. At "O2" it runs in half precision,
            and the parameters are usually stored that way too; see `decorate`.
        enable: If false, `fn` runs as written, even inside another `auto_cast`.
        custom_white_list: More ops to run in half precision: JAX primitives, their names, or the
            names that Paddle or torch gives them.
        custom_black_list: More ops to run in float32, named in the same ways.

    Returns:
        A function with the signature of `fn`.

    Examples:
        >>> x, w = jnp.full((1, 2), 1 / 3), jnp.ones((2, 1))
        >>> y = optx.amp.auto_cast(jnp.matmul)(x, w)
        >>> y.dtype.name, y.item()  # Computed in float16.
        ('float32', 0.66650390625)

    Reference:
        Micikevicius et al. (2018), https://arxiv.org/abs/1710.03740. The levels and lists follow
        `paddle.amp.auto_cast`, except that the black list holds at O2 as well.
    """
    if not callable(fn):
        raise TypeError(
            f"auto_cast: fn must be a function, got {fn!r}. It is not a context manager: write "
            "auto_cast(loss_fn)(params, batch)."
        )
    check_level("auto_cast", level)
    if not isinstance(enable, bool | np.bool_):
        raise ValueError(f"auto_cast: enable must be True or False, got {enable!r}.")
    policy = Policy(
        half_dtype("auto_cast", dtype), level, *resolve(custom_white_list, custom_black_list)
    )

    @functools.wraps(fn, updated=())
    def cast_fn(*args: P.args, **kwargs: P.kwargs) -> R:
        if not enable:
            with jax.named_scope(mark("disabled")):
                return fn(*args, **kwargs)
        jaxpr, inputs, finish = trace_as_float32(Call(fn, args, kwargs))
        avals = map(jax.typeof, inputs)
        program = plan(jaxpr, [argument(aval, castable(aval)) for aval in avals], policy)
        with jax.named_scope(mark("body")):
            dtypes = [_output_dtype(value) for value in program.outputs]
            outputs = Interpreter(policy, recompute=True).run(program, inputs, dtypes)
        return finish(outputs)

    return cast_fn


def _output_dtype(value: Value) -> np.dtype | None:
    """The dtype to return `value` in: as traced, or float32 if narrowing might damage it."""
    return FLOAT32 if value.kind.wide else castable(value.aval)
