"""Collect what goes wrong in a trial, in a few flags and with one kernel for each leaf."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import keep, stacked, unspoiled
from optx._base.trees import Path, Tree, is_trainable
from optx._core.record import VALUE_TEST, Fault
from optx._core.update_size import LARGEST_EXPONENT, with_exponent

# The trial reduces each element to a byte. That is the exponent of its update, as float32 stores
# it, unless one of these codes applies.
_BAD_STATE, _BAD_UPDATE = np.uint8(254), np.uint8(255)


class Faults:
    """The faults of one trial. Any of them makes the guard skip the whole step.

    Attributes:
        any_so_far: Whether any stage that has run so far has had a fault.
    """

    def __init__(self, leaves: list[Path]) -> None:
        # The leaves' flags stay in one vector. If they were scalars, XLA would copy the work of
        # combining them into the kernel of every leaf, and compile time would be quadratic.
        self.leaves = leaves or [()]
        self.bad_updates: Any = np.zeros(len(self.leaves), bool)
        self.bad_state: Any = False
        self.vetoed: Any = False
        self.blames_window: Any = False
        self.any_so_far: Any = False

    def veto(self, skipped: jax.Array) -> None:
        """Note whether a chain inside a foreign wrapper has skipped its step."""
        self.vetoed |= skipped
        self.any_so_far |= skipped

    def check(
        self, updates: Tree, new: Any, old: Any, live: jax.Array | None, dtype: Any
    ) -> jax.Array:
        """Note any inf or NaN in a stage's updates or new state, and give a bound on the updates.

        If `live` is false, the stage's results are thrown away, so no fault in them counts.
        """
        with jax.named_scope(VALUE_TEST):
            codes = dict.fromkeys(self.leaves, np.uint8(0)) | dict(_worst_codes(updates, new, old))
        worst = keep(live, stacked(codes.values()), jnp.zeros(len(codes), jnp.uint8))
        self.bad_updates = self.bad_updates | (worst[: len(self.leaves)] == _BAD_UPDATE)
        self.bad_state |= (worst == _BAD_STATE).any()
        self.any_so_far |= worst.max() >= _BAD_STATE
        return with_exponent(jnp.minimum(worst.max(), LARGEST_EXPONENT - 1) + 1, dtype)

    def blame_window_unless(self, had_fault: Any) -> None:
        """Blame the accumulation window that has just run, if the first fault arose inside it.

        `had_fault` is the value of `any_so_far` from before the window ran.
        """
        self.blames_window |= jnp.logical_and(self.any_so_far, jnp.logical_not(had_fault))

    def agreed(
        self, too_large: jax.Array, anywhere: Callable[[jax.Array], jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The step's fault, each leaf's, and whether a window is to blame, over all devices."""
        flags = self.vetoed, self.bad_state, too_large, self.blames_window
        flags = anywhere(jnp.concatenate([self.bad_updates, stacked(flags)]))
        bad_updates, (vetoed, bad_state, too_large, blamed) = flags[:-4], flags[-4:]
        fault = jnp.where(bad_state, Fault.STATE.code, Fault.TOO_LARGE.code_if(too_large))
        fault = jnp.where(bad_updates.any() | vetoed, Fault.UPDATE.code, fault)
        return fault, Fault.UPDATE.code_if(bad_updates), blamed


def _worst_codes(updates: Tree, new: Any, old: Any) -> Iterator[tuple[Any, jax.Array]]:
    """The worst code of each update by its path, and of each other array of the state.

    A moment is checked together with the update of its leaf, so that one kernel reads both.
    """
    leaves = dict(jax.tree.leaves_with_path(updates))
    moments_of: dict[Path, list[Any]] = {path: [] for path in leaves}
    pairs = zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True)
    for i, ((path, after), before) in enumerate(pairs):
        if after is before or not is_trainable(after):
            continue
        ends = (path[start:] for start in range(len(path) + 1))
        owner = next((e for e in ends if e in leaves and leaves[e].shape == after.shape), None)
        if owner is None:
            yield i, _worst_code(jnp.zeros_like(after, jnp.float32), [(after, before)])
        else:
            moments_of[owner].append((after, before))
    for path, update in leaves.items():
        yield path, _worst_code(update, moments_of[path])


@jax.jit
def _worst_code(update: jax.Array, states: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """The largest code over one update and over the (new, old) pairs of its `states`."""
    size = jnp.abs(lax.stop_gradient(update))
    bits = 8 * size.dtype.itemsize
    code = (lax.bitcast_convert_type(size, f"uint{bits}") >> (bits - 9)).astype(jnp.int32)
    is_bad = code >= LARGEST_EXPONENT
    if states:
        is_sound = functools.reduce(jnp.logical_and, (unspoiled(*pair) for pair in states))
        code = jnp.where(is_sound, code, int(_BAD_STATE))
    return xla.largest_byte(jnp.where(is_bad, int(_BAD_UPDATE), code))
