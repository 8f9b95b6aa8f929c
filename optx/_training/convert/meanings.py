"""Tell apart the rules that keep their state in one class, or in plain trees.

Each function gives the meanings that a part is known to be fit for. An old part goes on as a new
one only if they have one in common. With the transform at hand, a rehearsal shows the meaning.
Without it, there is only the state to go by.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import rate_at
from optx._base.facts import all_having
from optx._base.meshes import on_host
from optx._base.numerics import as_numbers
from optx._base.state_classes import OURS
from optx._base.trees import children
from optx._core.foreign import Foreign
from optx._storage.moments import load
from optx._storage.slots import by_key
from optx._training.convert.parts import COUNT, Part, Site
from optx._training.convert.rehearsal import Rehearsal, as_bytes, picked, planted

Tried = tuple[Rehearsal, Part] | None  # What `Part.rehearsed` returns.

_USUAL = "usual"  # The meaning that the class has in optx, or by default, or that is its only one.
RULES = {
    "moments": "Adam, Adamax and ADOPT all keep different things in that class",
    "momentum": "that class holds gradients before a learning rate, and updates after one",
    "window": "that class holds a mean or a sum, as use_grad_mean says",
    None: "a plain tree does not say which stage made it",
}


def is_ambiguous(part: Part) -> bool:
    return part.node is None or bool(part.facts.ambiguous)


def meanings(part: Part) -> set[Hashable]:
    if not is_ambiguous(part):
        return {_USUAL}
    found = {
        "moments": _of_moments,
        "momentum": _of_momentum,
        "window": _of_window,
        None: _of_plain,
    }
    own = found[part.facts.ambiguous](part, part.rehearsed())
    if part.site and isinstance(stage := part.site.stage, Foreign):
        return own | {(id(stage.their_update), part.site.parts.index(part))}
    return own


def values(part: Part, *fields: str) -> list[jax.Array]:
    return [load(jax.tree.map(on_host, slot.stored)) for slot in part.field(*fields).values()]


def has_moved(part: Part) -> bool:
    return any(jnp.any(as_numbers(s.array)) for place, s in part.slots.items() if place != COUNT)


def _of_plain(part: Part, tried: Tried) -> set[Hashable]:
    """Two stages that make the same state from the same gradients follow the same rule."""
    if not tried:
        return set()
    run, at = tried[0], tried[1].positions()
    arrays, _ = run.until_changed(at, run.until_changed(at, run.first)[1])
    return {frozenset(as_bytes(arrays))} if any(jnp.any(as_numbers(x)) for x in arrays) else set()


def _of_window(part: Part, tried: Tried) -> set[Hashable]:
    """On the first call of a window, a running mean forgets what it held, and a sum does not."""
    if not tried:
        return {_USUAL}
    run, at = tried[0], tried[1].positions(*part.facts.averages)
    starts = run.first, planted(at, run.first, jnp.ones_like)
    pairs = zip(*(picked(at, run.call(state, 1.0)[1]) for state in starts), strict=True)
    return {"sum" if any((y - x > 0.5).any() for x, y in pairs) else _USUAL}


def _of_momentum(part: Part, tried: Tried) -> set[Hashable]:
    """A momentum averages gradients before the rate, and updates of the other sign after it."""
    site, own = part.site, 1
    if tried:
        own = tried[0].sign_of(tried[1].positions(*part.facts.averages))
    if not (site and own and (tried or not isinstance(site.stage, Foreign))):
        return _by_place(part)
    if _sign_after(site) == -own:
        return {_USUAL}  # Its own stage applies the rate to it.
    leaf = next(iter(by_key(site.params)), None)
    signs = [_sign_after(other) for other in site.earlier if leaf in by_key(other.params)]
    found = _USUAL if math.prod(filter(None, signs), start=own) > 0 else "updates"
    # If some earlier signs are unknown, it matches a momentum with as many unknown signs before it,
    # or one whose place in its state means the same.
    return {found} if all(signs) else {(found, signs.count(0))} | _by_place(part)


def _by_place(part: Part) -> set[Hashable]:
    """What the place of a momentum in the state says of it."""
    # The stages before and after it in each chain around it, from the outermost in.
    rows = []
    for node, key in zip(part.around, part.path, strict=True):
        if type(node) in (tuple, OrderedDict) and len(row := children(node) or {}) > 1:
            i, states = list(row).index(key), list(row.values())
            rows.append((states[:i], states[i + 1 :]))
    if type(part.node) in OURS:  # A stage that keeps nothing but a count may have applied a rate.
        counters = all_having([before for before, _ in rows], "only_schedules_count")
        return set() if any(len(jax.tree.leaves(node)) == 1 for node in counters) else {_USUAL}
    # optax's sgd starts with its momentum, and its lars and rmsprop end with theirs.
    before, after = rows[-1] if rows else ((), ())
    return {_USUAL} if not before else set() if after else {"updates"}


def _sign_after(site: Site) -> int:
    """1 if a stage keeps the sign of the gradients, -1 if it turns it, and 0 if that is unknown."""
    if isinstance(site.stage, Foreign):
        return run.sign_of(run.updates) if (run := site.rehearsal) else 0
    settings = site.stage.settings
    factor = settings.get("factor", -1 if "learning_rate" in settings else 1)
    return int(np.sign(rate_at(site.stage.name, factor, jnp.ones((), jnp.int32), float)))


def _of_moments(part: Part, tried: Tried) -> set[Hashable]:
    """Adam's nu averages squares, Adamax's bounds the sizes, and ADOPT's mu is already divided."""
    if tried:
        run, mu, nu = tried[0], tried[1].positions("mu"), tried[1].positions("nu")
        moments, start = run.until_changed(mu + nu, run.first)
        if any(map(jnp.any, moments)):
            after = lambda k: run.until_changed(mu + nu, planted(nu, start, lambda x: k * x))[1]
            none, small, large = map(after, (0.0, 1e-3, 1e4))
            same = lambda at, other: as_bytes(picked(at, none)) == as_bytes(picked(at, other))
            # Only ADOPT's mu depends on the old nu, and only a maximum forgets a small one.
            is_max = same(nu, small) and not same(nu, large)
            return {"divided" if not same(mu, large) else "max" if is_max else _USUAL}
    return _by_sizes(part)


def _by_sizes(part: Part) -> set[Hashable]:
    """The rules that could have made moments of these sizes."""
    sums = []
    for (_, key), mu in part.field("mu").items():  # One leaf at a time is in memory.
        m, v = (load(jax.tree.map(on_host, s.stored)) for s in (mu, part.slots[("nu",), key]))
        # Adam keeps abs(mu) below 7.3 times the root of nu, unless b2 is above 0.999.
        beyond = abs(m) > 7.5 * abs(v) ** 0.5 + 1e-12
        sums.append([float(x.mean()) if x.size else 0.0 for x in (abs(m), abs(v), beyond)])
    if not np.any(sums):
        return set()
    size, square, beyond = np.transpose(sums)
    if not (size <= 2 * square).all():  # Adamax keeps abs(mu) below about nu.
        return {"divided" if (beyond > 0.01).any() else _USUAL}
    # Late in a run with gradients near 1, all three rules take about the same step from this state.
    change = square * -np.expm1(-0.001 * np.max(on_host(part.slots[COUNT].array)))
    return {"max", "divided", *[_USUAL] * bool(((change > 0.25) & (change < 4)).all())}
