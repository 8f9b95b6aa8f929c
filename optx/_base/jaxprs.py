"""Helpers for code that reads a traced program, a jaxpr, and runs its equations again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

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


def as_body(fn: Callable[..., Any], avals: Sequence[Any]) -> AnyJaxpr:
    """The jaxpr of `fn`, in a form that a loop or a conditional can take as its body."""
    closed = jax.make_jaxpr(fn)(*avals)
    # Such a body cannot hold constants, but a `jit` inside it can.
    return jax.make_jaxpr(jax.jit(fn))(*avals) if closed.consts else closed
