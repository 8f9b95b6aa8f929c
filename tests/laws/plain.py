"""A plain stand-in for optx, which says what a nesting of transforms means.

It runs stages one after another on finished arrays. It has no pending factor, no shared norm and no
verdict, and it takes true gradients, so gates and loss scales do nothing. Any transform that is
not written here is optx's own, run alone: other tests hold each of those to its formula.
"""

import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import optx

HEADS = {"scale", "gate"}  # These stand at the head of the outermost chain.


class Plain(NamedTuple):
    init: Callable
    update: Callable  # (updates, state, params, the keys of the frozen leaves) -> (updates, state)
    frozen: Callable = lambda params: set()  # The keys of the leaves that have no gradient.
    holds: frozenset = frozenset()  # Of "scale", "gate", "accumulate", "master" and "freeze".
    hides: frozenset = frozenset()  # The same, for what is in a wrapper of optax's.
    causes: frozenset = frozenset()  # The grounds on which optx may refuse it, as patterns.
    gates: frozenset = frozenset()  # An object for each gate that it has.
    has_rate: bool = False  # Whether it has a rate, a factor or a stage of another library.
    only_gates: bool = False
    observes: bool = False
    alone: Any = None  # The transform that this one runs as it is, if any.


class Masters(NamedTuple):
    values: dict
    inner: Any


def step(tx, grads, state, params):
    """The updates and the new state. A leaf that is frozen anywhere in `tx` is zero everywhere."""
    frozen = tx.frozen(params)
    updates, state = tx.update(_zeroed(_wide(grads), frozen), state, params, frozen)
    return _zeroed(updates, frozen), state


def _holder(init, update, parts, frozen=None, holds=(), causes=()):
    merged = lambda field: frozenset().union(*(getattr(part, field) for part in parts))
    frozen = frozen or (lambda params: set().union(*(part.frozen(params) for part in parts)))
    holds, causes = merged("holds") | set(holds), merged("causes") | set(causes)
    has_rate = any(part.has_rate for part in parts)
    return Plain(init, update, frozen, holds, merged("hides"), causes, merged("gates"), has_rate)


def _wide(tree):
    return jax.tree.map(jnp.float32, tree)


def _zeroed(tree, keys):
    return {key: jnp.zeros_like(x) if key in keys else x for key, x in tree.items()}


def _stateless(fn):
    return Plain(lambda params: (), lambda updates, state, params, frozen: (fn(updates), state))


def foreign(tx):
    """A stage that is run as it is, on float32 parameters."""
    update = lambda updates, state, params, frozen: tx.update(updates, state, _wide(params))
    return Plain(lambda params: tx.init(_wide(params)), update, has_rate=True, alone=tx)


def __getattr__(name):
    if name not in optx.__all__:
        raise AttributeError(name)
    factory = getattr(optx, name)
    has_rate = "learning_rate" in inspect.signature(factory).parameters
    return lambda *args, **kwargs: foreign(factory(*args, **kwargs))._replace(has_rate=has_rate)


def compact(inner, **fields):
    """Its rounding is random, so it is optx's own, run alone around a single stage."""
    return foreign(optx.compact(inner.alone, **fields))._replace(has_rate=inner.has_rate)


def average_weights(*args, **settings):
    return _times(1)._replace(holds=frozenset(["average"]))


def record_norms(name, per_leaf=False):
    return _times(1)._replace(observes=True)


def scale(factor):
    return _times(factor)._replace(has_rate=True)


def _times(factor):
    return _stateless(lambda tree: jax.tree.map(lambda x: factor * x, tree))


def _shrunk(tree, limit):
    norm = jnp.sqrt(sum(jnp.sum(x * x) for x in jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: x * (limit / jnp.maximum(norm, limit)), tree)


def clip_by_global_norm(limit):
    return _stateless(lambda tree: _shrunk(tree, limit))


def clip_by_norm(limit):
    return _stateless(lambda tree: jax.tree.map(lambda x: _shrunk(x, limit), tree))


def freeze():
    return _times(0)._replace(frozen=set, holds=frozenset(["freeze"]))


def chain(*stages, check_updates=None):
    def update(updates, states, params, frozen):
        new = []
        for stage, state in zip(stages, states, strict=True):
            updates, state = stage.update(_zeroed(updates, frozen), state, params, frozen)
            new.append(state)
        return _zeroed(updates, frozen), tuple(new)

    causes, acting = set(), [stage for stage in stages if not stage.observes]
    for earlier in acting[:-1]:
        causes |= {
            f"cannot follow {kind}" for kind in earlier.holds - {*HEADS, "freeze", "average"}
        }
        if "accumulate" in earlier.hides:
            causes.add("hides accumulate, which .* cannot follow")
    for first, second in itertools.combinations(stages, 2):
        if "average" in first.holds and second.holds & {"accumulate", "master"}:
            causes.add("average_weights must see the full weights")
    for average, other in itertools.permutations(stages, 2):
        if "average" in average.holds and "accumulate" in other.hides:
            causes.add("the average_weights beside it would move")
    if any("scale" in later.holds for later in stages[1:]):
        causes.add("the loss scale must be the first stage")
    heads = sum(1 for _ in itertools.takewhile(lambda stage: stage.only_gates, stages))
    if any("gate" in later.holds for later in stages[heads + 1 :]):
        causes.add("comes after .* but it is a gate")
    if any(a.gates & b.gates for a, b in itertools.combinations(stages, 2)):
        causes.add("the very same .* is given twice")
    init = lambda params: tuple(stage.init(params) for stage in stages)
    return _holder(init, update, stages, causes=causes)


def partition(groups, labels):
    def own(tree, label):
        return {key: x for key, x in tree.items() if labels(tree)[key] == label}

    def update(updates, states, params, frozen):
        results, new = {}, {}
        for label, stage in groups.items():
            part = own(updates, label), states[label], own(params, label)
            part, new[label] = stage.update(*part, frozen)
            results |= part
        return results, new

    return _holder(
        lambda params: {label: stage.init(own(params, label)) for label, stage in groups.items()},
        update,
        groups.values(),
        lambda params: set().union(*(s.frozen(own(params, k)) for k, s in groups.items())),
        causes=["cannot go inside partition" for s in groups.values() if s.holds & HEADS],
    )


def accumulate(inner, every):
    def update(updates, state, params, frozen):
        window, held, done = (*state[0], updates), *state[1:]
        if len(window) < (every(done) if callable(every) else every):
            return jax.tree.map(jnp.zeros_like, updates), (window, held, done)
        mean = jax.tree.map(lambda *xs: sum(xs) / len(window), *window)
        updates, held = inner.update(mean, held, params, frozen)
        return updates, ((), held, done + 1)

    causes = ["cannot go inside accumulate"] * bool(inner.holds & HEADS)
    init = lambda params: ((), inner.init(params), 0)
    return _holder(init, update, [inner], holds=["accumulate"], causes=causes)


def _master_weights(inner, extra_bits=None):
    def init(params):
        frozen = inner.frozen(params)
        half = {k: p for k, p in params.items() if p.dtype.itemsize < 4 and k not in frozen}
        return Masters(_wide(half), inner.init(params | _wide(half)))

    def update(updates, state, params, frozen):
        updates, held = inner.update(updates, state.inner, params | state.values, frozen)
        updates = _zeroed(updates, frozen)
        masters = {key: master + updates[key] for key, master in state.values.items()}
        return updates, Masters(masters, held)

    causes = ["has master weights already"] * ("master" in inner.holds)
    return _holder(init, update, [inner], holds=["master"], causes=causes)


def _loss_scale(*args, **settings):
    return _times(1)._replace(holds=frozenset(["scale"]), only_gates=True)


def skip_spikes(*args, **settings):
    itself = frozenset([object()])
    return _times(1)._replace(holds=frozenset(["gate"]), gates=itself, only_gates=True)


skip_if = skip_spikes


amp = types.SimpleNamespace(
    master_weights=_master_weights, static_loss_scale=_loss_scale, dynamic_loss_scale=_loss_scale
)


def wrapped(wrapper, inner):
    """`inner` in a wrapper of optax's, which hides it from the stages outside."""

    def shown(tree):  # optax marks the leaves of other groups with an empty NamedTuple.
        return {key: x for key, x in tree.items() if jax.tree.leaves(x)}

    def inner_update(updates, state, params):
        results, state = step(inner, shown(updates), state, shown(params))
        return updates | results, state

    tx = wrapper(optx.GradientTransformation(lambda p: inner.init(shown(p)), inner_update))
    grounds = {
        "scale": "hides a loss scale",
        "gate": "hides a gate",
        "master": "hides master_weights",
        "freeze": "hides a freeze",
    }
    causes = inner.causes | {grounds[kind] for kind in inner.holds if kind in grounds}
    update = lambda updates, state, params, frozen: tx.update(updates, state, params)
    return Plain(tx.init, update, hides=inner.holds | inner.hides, causes=causes, has_rate=True)
