"""Rewrite a stage's traced program so that it chooses between its new and old state early.

To undo a finished step, the old and the new state must be in memory side by side. So each select is
moved to the equation that computes the new value, and the later equations read what was selected:

    as traced                          as rewritten
    m2 = b1 * m + (1 - b1) * g         m2 = where(ok, b1 * m + (1 - b1) * g, m)
    update = -rate * m2                update = -rate * m2
    m3 = where(ok, m2, m)

Nothing reads `m` after that, so XLA overwrites it in place. On a good step the results are the
same. On a bad step the updates differ, but those are thrown away.
"""

import collections
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import Literal, take_current_trace

from optx._base.jaxprs import AnyJaxpr, bind, opened, plain_call
from optx._base.numerics import keep, varying_axes
from optx._base.trees import Tree

Step = Callable[[], tuple[Tree, Tree]]  # It returns the updates and the new state.


def selecting_first(step: Step, ok: jax.Array | None, old: Tree) -> tuple[Tree, Tree]:
    """The updates of `step()`, and its new state if `ok` is true, or else the state `old`."""
    # Outside jit nothing is fused, so there is nothing to gain, and a stage may branch on values.
    is_staged = ok is not None and isinstance(lax.full((), 0), Tracer)
    if not (is_staged and jax.tree.leaves(old) and (traced := _traced(step))):
        updates, new = step()
        return updates, keep(ok, new, old)
    jaxpr, structure = traced
    olds = jax.tree.leaves(old)
    olds = [None] * (structure.num_leaves - len(olds)) + olds
    return structure.unflatten(_run(jaxpr, [], olds, ok))


def _traced(step: Step) -> tuple[AnyJaxpr, Any] | None:
    """The program of `step` and the structure of its result, or None if it cannot be moved."""
    traces = []

    def watched() -> tuple[Tree, Tree]:
        with take_current_trace() as trace:
            traces.append(weakref.ref(trace))
        return step()

    try:
        jaxpr, shapes = jax.make_jaxpr(watched, return_shape=True)()
    except Exception:
        # A stage may need its caller's trace, as one does that sets an NNX variable. If it has a
        # real error, the plain call will raise that again.
        return None
    # A stage may keep a value for its caller to log, and that must belong to the caller's trace.
    # Such a value would be what keeps this trace alive.
    if traces[0]():
        gc.collect()
    return None if traces[0]() else (jaxpr, jax.tree.structure(shapes))


def _run(closed: AnyJaxpr, inputs: Sequence[Any], olds: Sequence[Any], ok: Any) -> list[Any]:
    """Evaluate a jaxpr. Each output with an old value in `olds` is selected where it is made."""
    jaxpr = opened(closed)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]

    # If one variable is several leaves of the state, it is selected early for the first of them.
    early = collections.defaultdict(lambda: None)
    for atom, old in zip(jaxpr.outvars, olds, strict=True):
        is_computed = not isinstance(atom, Literal) and atom not in values
        if is_computed and early[atom] is None and _keeps_type(ok, atom.aval, old):
            early[atom] = old

    for eqn in jaxpr.eqns:
        operands, own = list(map(read, eqn.invars)), [early[var] for var in eqn.outvars]
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
        with origin, eqn.ctx.manager:
            if any(old is not None for old in own) and (body := plain_call(eqn)) is not None:
                results = _run(body, operands, own, ok)
            else:
                results = [_kept(ok, *pair) for pair in zip(bind(eqn, operands), own, strict=True)]
        values.update(zip(eqn.outvars, results, strict=True))

    is_done = lambda atom, old: not isinstance(atom, Literal) and early[atom] is old
    return [
        read(atom) if is_done(atom, old) else _kept(ok, read(atom), old)
        for atom, old in zip(jaxpr.outvars, olds, strict=True)
    ]


def _keeps_type(ok: jax.Array, traced: Any, old: Any) -> bool:
    """Whether a select has the type that later equations were traced for.

    It has not if the verdict varies across the devices of a `shard_map`, and the value does not.
    """
    if old is None or jax.typeof(old) != traced:
        return False
    return varying_axes(ok) <= varying_axes(old)


def _kept(ok: jax.Array, new: Any, old: Any) -> Any:
    return new if old is None or new is old else keep(ok, new, old)
