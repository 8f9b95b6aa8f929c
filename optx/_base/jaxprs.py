"""Helpers for code that reads a traced program, a jaxpr, and runs its equations again."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

# Older JAX has a separate class for a jaxpr that carries its constants.
AnyJaxpr = Any

CALLS = frozenset({"jit", "closed_call", "eval_jaxpr"})


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def opened(jaxpr: AnyJaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def bind(eqn: JaxprEqn, inputs: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """The results of an equation on `inputs`, with `changes` to its parameters."""
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changes))
    return outputs if eqn.primitive.multiple_results else [outputs]


def plain_call(eqn: JaxprEqn) -> AnyJaxpr | None:
    """The body of a call that can be inlined, since it sets no sharding, layout or XLA option."""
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
    """The results of a jaxpr, where `run(eqn, operands)` gives those of each equation."""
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
    """Give the ops that are traced inside the source line, the names and the context of `eqn`."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=stack),
        eqn.ctx.manager,
    ):
        yield


def as_body(fn: Callable[..., Any], avals: Sequence[Any]) -> AnyJaxpr:
    """The jaxpr of `fn`, in a form that a loop or a conditional can take as its body."""
    closed = jax.make_jaxpr(fn)(*avals)
    # Such a body cannot hold constants, but a `jit` inside it can.
    return jax.make_jaxpr(jax.jit(fn))(*avals) if closed.consts else closed
