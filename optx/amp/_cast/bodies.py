"""Find the name of an equation and the jaxprs inside it, which are called its bodies.

JAX is moving `checkpoint` and the custom derivative rules to "high-level" primitives, behind flags
such as `jax_remat3`. This module gives the old and the new form the same name, so that other
modules can treat them alike.
"""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from optx._base.jaxprs import AnyJaxpr, opened, words

LOOPS = words("scan while")
CUSTOM_RULES = words("custom_jvp_call custom_vjp_call")
# `auto_cast` enters the bodies of these primitives, and casts the ops there too.
ENTERED = LOOPS | CUSTOM_RULES | words("jit remat2 Scan3 shard_map cond xla_metadata_call")

# For each class of high-level primitive, the name of the ordinary primitive that it replaces.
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
    """The name of an equation's primitive. A high-level primitive goes by its older name."""
    if (primitive := high_level(eqn)) is None:
        return eqn.primitive.name
    return _OLD_NAMES.get(type(primitive).__name__, type(primitive).__name__)


def bodies_of(eqn: JaxprEqn) -> list[AnyJaxpr]:
    """The jaxprs inside an equation. A `while` has two: its condition, and then its step."""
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
    """For each input of `body`, its position among the inputs of the equation."""
    # A body takes the last inputs of its equation. The exception is the condition of a `while`,
    # whose constants are the first inputs.
    is_condition = eqn.primitive.name == "while" and body is eqn.params["cond_jaxpr"]
    leading = eqn.params["cond_nconsts"] if is_condition else 0
    trailing = len(opened(body).invars) - leading
    count = len(eqn.invars)
    return [*range(leading), *range(count - trailing, count)]


def carried(eqn: JaxprEqn) -> range:
    """The positions of a loop's carries among its inputs. The carries are its first outputs too."""
    if eqn.primitive.name == "while":
        return range(len(eqn.invars) - len(eqn.outvars), len(eqn.invars))
    # The inputs of a scan are its constants, its carries and its stacked inputs, in that order. A
    # stacked input or output is known by having one more axis outside the body than inside.
    body = opened(eqn.params["jaxpr"])
    end = len(eqn.invars) - _count_stacked(eqn.invars, body.invars)
    return range(end - len(eqn.outvars) + _count_stacked(eqn.outvars, body.outvars), end)


def _count_stacked(outside: Any, inside: Any) -> int:
    """How many variables have another rank outside the body of a scan than inside it."""
    rank = lambda atom: getattr(atom.aval, "ndim", 0)
    return sum(rank(a) != rank(b) for a, b in zip(outside, inside, strict=True))
