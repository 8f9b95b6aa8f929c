"""Faults that show only while the stages run, after the guard has passed the gradients."""

from typing import Any

import jax
import jax.numpy as jnp

from optx._numerics import keep
from optx._trees import Path, Tree, is_trainable
from optx._workers import Workers


class LateFaults:
    """Collects them during one step. Any of them makes the guard roll the whole step back."""

    def __init__(self, leaves: list[Path], checks_updates: bool) -> None:
        self.checks_updates = checks_updates
        self.bad_updates: dict[Path, Any] = dict.fromkeys(leaves or [()], False)
        self.vetoes: list[jax.Array] = []
        self.results: list[Any] = []  # Of the stages that must not run again.
        self.seen: Any = False  # Whether any stage so far has made a non-finite update.
        self.blames_window: Any = False

    @property
    def possible(self) -> bool:
        return self.checks_updates or bool(self.vetoes)

    def veto(self, skipped: jax.Array) -> None:
        """Skip the step if `skipped`, because a chain that another library wraps has skipped it."""
        self.vetoes.append(skipped)
        self.seen |= skipped

    def check(self, updates: Tree, live: jax.Array | None) -> None:
        """Note the leaves whose update is not finite. Unless `live`, the updates mean nothing."""
        for path, update in jax.tree.leaves_with_path(updates):
            bad = keep(live, ~jnp.isfinite(update).all(), False)
            self.bad_updates[path] |= bad
            self.seen |= bad

    def blame(self, seen_before: Any, new: Any, old: Any) -> None:
        """Note whether the first fault arose in a stage that holds an accumulation window."""
        failed = self.seen | _turned_non_finite(new, old) if self.checks_updates else self.seen
        self.blames_window |= jnp.logical_and(failed, jnp.logical_not(seen_before))

    def agreed(self, new: Any, old: Any, workers: Workers) -> tuple[jax.Array, ...]:
        """Over all workers: each leaf's bad update, a veto, a bad state, and a window to blame."""
        vetoed = jnp.array(self.vetoes, bool).any()
        bad_state = self.checks_updates and _turned_non_finite(new, old)
        flags = [*self.bad_updates.values(), vetoed, bad_state, self.blames_window]
        flags = workers.any(jnp.stack(flags))
        return flags[:-3], *flags[-3:]


def is_window(node: Any) -> bool:
    """Whether `node` is the state of a stage that collects micro-batches for a later update."""
    return hasattr(type(node), "emptied_if_closed")


def without_closed_windows(old: Any, new: Any, drop: jax.Array) -> Any:
    """`old`, but if `drop`, with those windows empty that closed between `old` and `new`.

    If a window's mean makes a stage fail, rolling back would keep the micro-batches that caused the
    failure, and every later attempt to close the window could fail too.
    """

    def emptied(before: Any, after: Any) -> Any:
        if not is_window(before):
            return before
        inner = without_closed_windows(before.inner, after.inner, drop)
        return before.emptied_if_closed(after, drop)._replace(inner=inner)

    return jax.tree.map(emptied, old, new, is_leaf=is_window)


def _turned_non_finite(new: Any, old: Any) -> jax.Array:
    # A value that was never finite is no fault: a best loss may well start at inf.
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    turned = [(jnp.isfinite(o) & ~jnp.isfinite(n)).any() for n, o in pairs if is_trainable(n)]
    return jnp.array(turned, bool).any()
