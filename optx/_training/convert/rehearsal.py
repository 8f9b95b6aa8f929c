"""Learn what another library's stage does, by stepping it on a tiny copy of its parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import without_boxes
from optx._base.facts import facts_of, having, map_having, update_counts
from optx._base.trees import Tree
from optx._core.foreign import Foreign
from optx._storage.slots import Key, by_key

GRADIENT = 1e-4  # Far from 1, so that a gradient, its square and its sign all differ.
_LONGEST_WINDOW = 4096


class Rehearsal(NamedTuple):
    params: Tree
    first: Any  # The state that `init` made.
    last: Any  # The state after two updates, or after one call from a given state.
    updates: Tree  # Those of the last call.


def rehearsed(stage: Any, params: Tree, windows_of: Any = None) -> Rehearsal | None:
    """None for a stage of ours, and for one that needs real shapes, a mesh axis or more arguments.

    With `windows_of`, a state of the stage, its windows start as full as they are there.
    """
    if not isinstance(stage, Foreign):
        return None
    tiny = jax.tree.map(lambda x: jnp.ones(np.minimum(np.shape(x), 2).astype(int)), params)
    grads = jax.tree.map(lambda x: GRADIENT * x, tiny)
    extra = {"value": 1.0} if stage.takes_any or "value" in stage.takes else {}
    step = lambda state: stage.their_update(grads, state, tiny, **extra)
    try:
        first = stage.their_init(tiny)
        if windows_of is not None:
            fill = iter(having(without_boxes(windows_of), "window"))
            first = map_having(lambda node: _as_full(node, next(fill)), "window", first)
        updates, last = step(first)
        if windows_of is None:
            has_window = bool(having(first, "window"))
            step = jax.jit(step) if has_window else step
            for _ in range(2 * _LONGEST_WINDOW if has_window else 1):
                updates, last = step(last)
                if max(map(int, update_counts(last)), default=2) >= 2:
                    break
    except (TypeError, ValueError, NameError):
        return None
    return Rehearsal(tiny, first, last, updates)


def _as_full(node: Any, like: Any) -> Any:
    fields = filter(None, (facts_of(node).window, facts_of(node).count))
    return node._replace(**{name: jnp.asarray(np.asarray(getattr(like, name))) for name in fields})


def frozen_by(stage: Any, params: Tree) -> set[Key]:
    """The leaves that a stage gives no update, as `optax.set_to_zero` does."""
    if not (run := rehearsed(stage, params)):
        return set()
    still = {key for key, update in by_key(run.updates).items() if not jnp.any(update)}
    # If a stage with state moves nothing at all, its schedule may only start late.
    return set() if len(still) == len(by_key(params)) and jax.tree.leaves(run.first) else still


def overfills_window(stage: Any, params: Tree, state: Any) -> bool:
    """Whether an open window of optax's may be past the call on which `stage` would close it."""
    is_open = lambda node: not facts_of(node).emptied and jnp.any(_filled(node))
    if not any(map(is_open, having(without_boxes(state), "window"))):
        return False
    if not (run := rehearsed(stage, params, state)):
        return True
    pairs = zip(having(run.first, "window"), having(run.last, "window"), strict=True)
    counts = lambda node: list(map(int, update_counts(node)))
    moved = any(map(jnp.any, jax.tree.leaves(run.updates)))
    closes = lambda old, new: counts(new) > counts(old) if counts(old) else moved
    return not all(_filled(new) > _filled(old) or closes(old, new) for old, new in pairs)


def _filled(node: Any) -> Any:
    return getattr(node, str(facts_of(node).window))
