"""Tell apart the rules that keep their state in one class, or in plain trees.

Each function gives the meanings that a part is known to be fit for. An old part goes on as a new
one only if they have one in common.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.meshes import on_host
from optx._storage.moments import load
from optx._training.convert.parts import COUNT, Part, parts
from optx._training.convert.rehearsal import GRADIENT, Rehearsal

_USUAL = "usual"  # The meaning that the class has in optx, or that is its only one.
RULES = {
    "moments": "Adam, Adamax and ADOPT all keep different things in that class",
    "momentum": "that class holds gradients in sgd, and finished updates in lars and rmsprop",
    None: "a plain tree does not say which stage made it",
}


def is_ambiguous(part: Part) -> bool:
    return part.node is None or bool(part.facts.ambiguous)


def counterpart(part: Part, run: Rehearsal | None, first: bool = False) -> Part | None:
    """The same part in the last or the first state of a rehearsal."""
    found = parts(run.first if first else run.last, run.params) if run else []
    return found[part.siblings.index(part)] if found and len(found) == len(part.siblings) else None


def meanings(part: Part, run: Rehearsal | None) -> set[Hashable]:
    if not is_ambiguous(part):
        return {_USUAL}
    tried, rule = counterpart(part, run), getattr(part.stage, "their_update", None)
    found = {"moments": _of_moments, "momentum": _of_momentum, None: _of_plain}
    own = found[part.facts.ambiguous](part, tried if tried and has_moved(tried) else None)
    return own | ({(id(rule), part.siblings.index(part))} if rule else set())


def values(part: Part, field: str | None) -> list[jax.Array]:
    return [load(jax.tree.map(on_host, slot.stored)) for slot in part.field(field).values()]


def has_moved(part: Part) -> bool:
    return any(jnp.any(slot.array) for place, slot in part.slots.items() if place != COUNT)


def _of_plain(part: Part, tried: Part | None) -> set[Hashable]:
    """Two stages that make the same state from the same gradients follow the same rule."""
    arrays = [np.asarray(slot.array).tobytes() for slot in tried.slots.values()] if tried else []
    return {frozenset(arrays)} if arrays else set()


def _of_momentum(part: Part, tried: Part | None) -> set[Hashable]:
    """A momentum averages gradients before the rate, and updates of the other sign after it."""
    if tried and any(jnp.any(x < 0) for x in values(tried, part.facts.averages[0])):
        return {"updates"}
    row = part.around[-1] if part.around and type(part.around[-1]) is tuple else (part.node,)
    if row[0] is part.node or (tried and row[-1] is not part.node):
        return {_USUAL}
    return {"updates"} if row[-1] is part.node else set()


def _of_moments(part: Part, tried: Part | None) -> set[Hashable]:
    """Adam's nu averages squares, Adamax's bounds the sizes, and ADOPT's mu is already divided."""
    own, sums = tried or part, []
    for (_, key), mu in own.field("mu").items():  # One leaf at a time is in memory.
        m, v = (load(jax.tree.map(on_host, s.stored)) for s in (mu, own.slots[("nu",), key]))
        sums.append([float(x.mean()) if x.size else 0.0 for x in (abs(m), abs(v), abs(v) ** 0.5)])
    if not np.any(sums):
        return set()
    size, square, root = np.transpose(sums)
    # Adamax keeps abs(mu) below about nu. Adam keeps it below 7.3 times the root of nu, unless b2
    # is above 0.999.
    is_max, is_divided = (size <= 2 * square).all(), (size > 7.5 * root).any()
    if tried:
        is_divided = (size > GRADIENT**0.5).any() and (square < GRADIENT).all()
        return {"max" if is_max else "divided" if is_divided else _USUAL}
    if not is_max:
        return {"divided" if is_divided else _USUAL}
    # Late in a run with gradients near 1, all three rules take about the same step from this state.
    change = square * -np.expm1(-0.001 * np.max(on_host(part.slots[COUNT].array)))
    return {"max", "divided", *[_USUAL] * bool(((change > 0.25) & (change < 4)).all())}
