"""Learn what another library's stage does, by stepping it on a tiny copy of its parameters."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import without_boxes
from optx._base.checks import REFUSALS
from optx._base.facts import facts_of, having, is_open, map_having, update_counts
from optx._base.numerics import as_numbers
from optx._base.trees import Tree
from optx._core.foreign import Foreign

# The most calls that a rehearsal waits for a window to close, and for a schedule to start.
_LONGEST_WINDOW, _LATEST_START = 4096, 128

Positions = Sequence[int]  # Some leaves of `(state, updates)`.


class Rehearsal:
    """A stage on a tiny tree, where every call gets the same gradients.

    They are positive and unequal. None is near 1, where a gradient would equal its square and sign.
    """

    def __init__(self, stage: Foreign, params: Tree) -> None:
        def ramp(x: Any) -> jax.Array:
            shape = np.minimum(np.shape(x), 2).astype(int)
            return jnp.linspace(0.5, 1.5, shape.prod()).reshape(shape)

        self.params = jax.tree.map(ramp, params)
        self.first = stage.their_init(self.params)
        extra = {"value": 1.0} if stage.takes_any or "value" in stage.takes else {}
        grads = lambda sign: jax.tree.map(lambda x: sign * (2 - x) / 100, self.params)
        call = lambda state, sign: stage.their_update(grads(sign), state, self.params, **extra)
        try:
            self.call = jax.jit(call)
            self.call(self.first, 1.0)
        except jax.errors.JAXTypeError:  # It needs concrete values.
            self.call = call
            self.call(self.first, 1.0)
        self.updates: Positions = range(-len(jax.tree.leaves(self.params)), 0)

    @classmethod
    def of(cls, stage: Any, params: Tree) -> "Rehearsal | None":
        """None for a stage of ours, or one that needs real shapes, a mesh or more arguments."""
        with contextlib.suppress(*REFUSALS, NameError):
            return cls(stage, params) if isinstance(stage, Foreign) else None

    def until_changed(self, at: Positions, state: Any, sign: float = 1.0) -> tuple[list[Any], Any]:
        """Call from `state` until one of some leaves changes. Returns those, and the last state."""
        found = picked(at, (state, jax.tree.map(jnp.zeros_like, self.params)))
        before = as_bytes(found)
        wait = _LONGEST_WINDOW if having(state, "window") else _LATEST_START
        for _ in range(wait if jax.tree.leaves(state) else 1):
            updates, state = self.call(state, sign)
            if as_bytes(found := picked(at, (state, updates))) != before:
                break
        return found, state

    def sign_of(self, at: Positions) -> int:
        """1 if some leaves rise with the gradients, -1 if they fall, and 0 if that is unclear.

        Weight decay and noise are the same for either sign of the gradients, and so cancel.
        """
        up, down = (self.until_changed(at, self.first, sign)[0] for sign in (1.0, -1.0))
        rises = np.concatenate([[], *(np.ravel(x - y) for x, y in zip(up, down, strict=True))])
        return int(np.sign(rises.sum())) if abs(rises.sum()) > abs(rises).sum() / 2 else 0


def picked(at: Positions, tree: Tree) -> list[Any]:
    leaves = jax.tree.leaves(tree)
    return [leaves[i] for i in at]


def planted(at: Positions, state: Any, change: Callable[[Any], Any]) -> Any:
    leaves, structure = jax.tree.flatten(state)
    changed = dict(enumerate(leaves)) | {i: change(leaves[i]) for i in at}
    return structure.unflatten(changed.values())


def as_bytes(tree: Tree) -> list[bytes]:
    # Adding zero turns -0.0 into 0.0.
    return [(np.asarray(as_numbers(x)) + 0).tobytes() for x in jax.tree.leaves(tree)]


def overfills_window(stage: Any, params: Tree, state: Any) -> bool:
    """Whether an open window of optax's may be past the call on which `stage` would close it."""
    windows = having(without_boxes(state), "window")
    if not any(not facts_of(node).emptied and is_open(node) for node in windows):
        return False
    if not (run := Rehearsal.of(stage, params)):
        return True
    fill = iter(windows)
    first = map_having(lambda node: _as_full(node, next(fill)), "window", run.first)
    updates, last = run.call(first, 1.0)
    pairs = zip(having(first, "window"), having(last, "window"), strict=True)
    counts = lambda node: list(map(int, update_counts(node)))
    moved = any(map(jnp.any, jax.tree.leaves(updates)))
    closes = lambda old, new: counts(new) > counts(old) if counts(old) else moved
    return not all(_filled(new) > _filled(old) or closes(old, new) for old, new in pairs)


def _as_full(node: Any, like: Any) -> Any:
    fields = filter(None, (facts_of(node).window, facts_of(node).count))
    return node._replace(**{name: jnp.asarray(np.asarray(getattr(like, name))) for name in fields})


def _filled(node: Any) -> Any:
    return getattr(node, str(facts_of(node).window))
