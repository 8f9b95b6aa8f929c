"""Find the name of an equation and the jaxprs inside it, which are called its bodies.

JAX is moving `checkpoint` and the custom derivative rules to "high-level" primitives, behind flags
such as `jax_remat3`. This module gives both forms the same name, so that the rest need not care.
"""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from optx._base.jaxprs import AnyJaxpr, opened, words

LOOPS = words("scan while")
CUSTOM_RULES = words("custom_jvp_call custom_vjp_call")
# The primitives whose bodies are cast too.
ENTERED = LOOPS | CUSTOM_RULES | words("jit remat2 Scan3 shard_map cond xla_metadata_call")

_OLD_NAMES = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "CheckpointName": "name",
}


def high_level(eqn: JaxprEqn) -> Any:
    """The high-level primitive that an equation applies, or None for an ordinary equation."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    return next(value for value in eqn.params.values() if hasattr(value, "expand"))


def name_of(eqn: JaxprEqn) -> str:
    if (primitive := high_level(eqn)) is None:
        return eqn.primitive.name
    return _OLD_NAMES.get(type(primitive).__name__, type(primitive).__name__)


def bodies_of(eqn: JaxprEqn) -> list[AnyJaxpr]:
    """The branches of a conditional, the test and then the step of a `while`, or any one body."""
    if eqn.primitive.name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    params = eqn.params if (primitive := high_level(eqn)) is None else primitive.params
    leaves = jax.tree.leaves(list(params.values()), lambda node: not isinstance(node, tuple | list))
    found = (leaf.jaxpr if isinstance(leaf, jax.stages.Traced) else leaf for leaf in leaves)
    return [leaf for leaf in found if hasattr(leaf, "eqns")]


def all_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation and those inside it, at any depth."""
    yield eqn
    for body in bodies_of(eqn):
        for inner in opened(body).eqns:
            yield from all_equations(inner)


def input_positions(eqn: JaxprEqn, body: AnyJaxpr) -> list[int]:
    """The positions, among the inputs of an equation, of those that one of its bodies takes."""
    # A body takes the last inputs, except that the constants of a loop's test come first.
    is_test = eqn.primitive.name == "while" and body is eqn.params["cond_jaxpr"]
    first, count = eqn.params["cond_nconsts"] if is_test else 0, len(eqn.invars)
    return [*range(first), *range(count - len(opened(body).invars) + first, count)]


def carried(eqn: JaxprEqn) -> range:
    """The positions of a loop's carries among its inputs. They are also its first outputs."""
    if eqn.primitive.name == "while":
        return range(len(eqn.invars) - len(eqn.outvars), len(eqn.invars))
    # Only the stacked inputs and outputs of a scan have one more axis outside the body than inside.
    body = opened(eqn.params["jaxpr"])
    end = len(eqn.invars) - _count_stacked(eqn.invars, body.invars)
    return range(end - len(eqn.outvars) + _count_stacked(eqn.outvars, body.outvars), end)


def _count_stacked(outside: Any, inside: Any) -> int:
    rank = lambda atom: getattr(atom.aval, "ndim", 0)
    return sum(rank(a) != rank(b) for a, b in zip(outside, inside, strict=True))
