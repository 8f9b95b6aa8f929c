"""Faults that show only while the stages run, after the guard has passed the gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.numerics import keep
from optx._base.trees import Path, Tree, find, is_trainable, registered


class LateFaults:
    """Collects them during one step. Any of them makes the guard roll the whole step back."""

    def __init__(self, leaves: list[Path], checks_updates: bool) -> None:
        self.checks_updates = checks_updates
        self.bad_updates: dict[Path, Any] = dict.fromkeys(leaves or [()], False)
        self.vetoes: list[jax.Array] = []
        self.results: list[Any] = []  # What `Context.once` has returned, in order.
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

    def blame(self, seen_before: Any, new: Any, old: Any, shows_children: bool) -> None:
        """Note whether the first fault arose in this stage, if it collects a window of gradients.

        A wrapper that shows its children answers for itself alone, since each of them is asked too.
        """
        windows = registered(emptied_if_closed)
        if not (isinstance(old, windows) if shows_children else find(old, windows)):
            return
        failed = self.seen | _turned_non_finite(new, old) if self.checks_updates else self.seen
        self.blames_window |= jnp.logical_and(failed, jnp.logical_not(seen_before))

    def agreed(
        self, new: Any, old: Any, anywhere: Callable[[jax.Array], jax.Array]
    ) -> tuple[jax.Array, ...]:
        """The flags that any worker or shard has raised.

        They say which leaves had a bad update, whether a hidden chain skipped, whether a state
        turned non-finite, and whether a window of micro-batches is to blame.
        """
        vetoed = jnp.array(self.vetoes, bool).any()
        bad_state = self.checks_updates and _turned_non_finite(new, old)
        flags = [*self.bad_updates.values(), vetoed, bad_state, self.blames_window]
        flags = anywhere(jnp.stack(flags))
        return flags[:-3], *flags[-3:]


@functools.singledispatch
def emptied_if_closed(before: object, after: Any, flag: jax.Array) -> Any:
    """`before` without its micro-batches, if `flag` and the step to `after` used them up.

    A stage that collects a window of micro-batches for a later update registers this for its state.
    """
    return before


def without_closed_windows(old: Any, new: Any, drop: jax.Array) -> Any:
    """`old`. If `drop` is true, the windows that closed on the way to `new` are emptied in it.

    If a window's mean makes a stage fail, rolling back would keep the micro-batches that caused the
    failure, and every later attempt to close the window could fail too.
    """
    is_window = lambda node: isinstance(node, registered(emptied_if_closed))
    return jax.tree.map(lambda *pair: emptied_if_closed(*pair, drop), old, new, is_leaf=is_window)


def _turned_non_finite(new: Any, old: Any) -> jax.Array:
    # A value that was never finite is no fault: a best loss may well start at inf.
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    turned = [(jnp.isfinite(o) & ~jnp.isfinite(n)).any() for n, o in pairs if is_trainable(n)]
    return jnp.array(turned, bool).any()
