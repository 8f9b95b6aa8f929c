"""Helpers for code that reads a jaxpr, which is a traced program, and evaluates it with changes."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

# A `Jaxpr`, or a `ClosedJaxpr`, which older versions of JAX use for a jaxpr with its constants.
AnyJaxpr = Any

# The primitives that do nothing but call another jaxpr.
CALLS = frozenset({"jit", "closed_call", "eval_jaxpr"})


def words(text: str) -> frozenset[str]:
    """The set of words in `text`. It is a compact way to write a set of primitive names."""
    return frozenset(text.split())


def opened(jaxpr: AnyJaxpr) -> Jaxpr:
    """The `Jaxpr` inside a `ClosedJaxpr`. A plain `Jaxpr` is returned as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def bind(eqn: JaxprEqn, inputs: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """The outputs of the primitive of `eqn` on `inputs`, with `changes` to its parameters."""
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changes))
    return outputs if eqn.primitive.multiple_results else [outputs]


def plain_call(eqn: JaxprEqn) -> AnyJaxpr | None:
    """The jaxpr that `eqn` calls, if it can be inlined, and otherwise None.

    A `jit` cannot be inlined if it sets a sharding, a layout or a compiler option.
    """
    name, params = eqn.primitive.name, eqn.params
    if name not in CALLS:
        return None
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        layouts = (*params["in_layouts"], *params["out_layouts"])
        placed = any(isinstance(s, jax.sharding.Sharding) for s in shardings) or any(layouts)
        if placed or params["compiler_options_kvs"]:
            return None
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def evaluated(
    closed: AnyJaxpr, inputs: Sequence[Any], run: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
) -> list[Any]:
    """Evaluate a jaxpr on `inputs`, calling `run(eqn, operands)` for each equation's outputs."""
    jaxpr = opened(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
    for eqn in jaxpr.eqns:
        with as_written(eqn):
            values |= zip(eqn.outvars, run(eqn, list(map(read, eqn.invars))), strict=True)
    return list(map(read, jaxpr.outvars))


@contextlib.contextmanager
def as_written(eqn: JaxprEqn) -> Generator[None]:
    """A context in which new ops get the source line, name stack and JAX context of `eqn`.

    Errors and profiles then point to the user's code, and not to the code that evaluates it again.
    """
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield


def as_body(fn: Callable[..., Any], avals: Sequence[Any]) -> AnyJaxpr:
    """The jaxpr of `fn`, in a form that a loop or a conditional can take as its body."""
    closed = jax.make_jaxpr(fn)(*avals)
    # A body cannot hold constants, so a function that has any is wrapped in a `jit`, which can.
    return jax.make_jaxpr(jax.jit(fn))(*avals) if closed.consts else closed
