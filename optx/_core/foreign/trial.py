"""The trial: a first run of the stages, which finds the faults that the gradients do not show.

Its results are reduced to a few flags, and are then dropped. The stages run again with the final
verdict, and so can overwrite their state in place.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.facts import facts_of, having, map_having
from optx._base.numerics import keep, stacked, unspoiled
from optx._base.trees import Path, Tree, is_trainable
from optx._core.record import Fault

# The trial reduces each element to a byte. That is the exponent of its update, as float32 stores
# it, unless one of these codes applies.
_BAD_STATE, _BAD_UPDATE = np.uint8(254), np.uint8(255)
# An update below this exponent, 2**100 in float32, cannot overflow any weight that it is added to.
_TOO_LARGE = 227


class Trial:
    """Collects the faults of one step. Any of them makes the guard skip the whole step."""

    def __init__(self, leaves: list[Path], stages: Collection[object]) -> None:
        self.stages, self.left = stages, len(stages)  # The stages to try, and how many are to come.
        # The leaves' flags stay in one vector. If they were scalars, XLA would copy the work of
        # combining them into the kernel of every leaf, and compile time would be quadratic.
        self.leaves = leaves or [()]
        self.bad_updates: Any = np.zeros(len(self.leaves), bool)
        self.bad_state: Any = False
        self.vetoed: Any = False  # Whether a chain that another library wraps has skipped.
        self.seen: Any = False  # Whether any stage so far has had a fault.
        self.blames_window: Any = False
        self.sizes: list[jax.Array] = []  # For each stage that was tried, a bound on its updates.
        self.replays: list[Callable[..., Any]] = []  # See `Context.once`.

    def veto(self, skipped: jax.Array) -> None:
        self.vetoed |= skipped
        self.seen |= skipped

    def check(self, updates: Tree, new: Any, old: Any, live: jax.Array | None, dtype: Any) -> None:
        """Note what a stage has made that is not finite. Unless `live`, that means nothing."""
        self.left -= 1
        codes = dict.fromkeys(self.leaves, np.uint8(0)) | dict(_codes(updates, new, old))
        worst = keep(live, stacked(codes.values()), jnp.zeros(len(codes), jnp.uint8))
        self.bad_updates = self.bad_updates | (worst[: len(self.leaves)] == _BAD_UPDATE)
        self.bad_state |= (worst == _BAD_STATE).any()
        self.seen |= worst.max() >= _BAD_STATE
        self.sizes.append(_with_exponent(jnp.minimum(worst.max(), _TOO_LARGE - 1) + 1, dtype))

    def blame(self, seen_before: Any, state: Any, shows_children: bool) -> None:
        """Note whether the first fault arose in this stage, if it collects a window of gradients.

        A wrapper that shows its children answers for itself alone, since each of them is asked too.
        """
        if facts_of(state).emptied if shows_children else has_window(state):
            self.blames_window |= jnp.logical_and(self.seen, jnp.logical_not(seen_before))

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


def largest_update(dtype: Any) -> jax.Array:
    return _with_exponent(np.uint8(_TOO_LARGE), dtype)


@jax.jit
def bounded(update: jax.Array) -> jax.Array:
    """`update`, cut off at `largest_update`."""
    if jnp.iscomplexobj(update):
        return lax.complex(bounded(update.real), bounded(update.imag))
    top = largest_update(update.dtype)
    return jnp.clip(update, -top, top)


def _with_exponent(code: Any, dtype: Any) -> jax.Array:
    """The smallest number of `dtype` whose first eight bits after the sign are `code`."""
    bits = 8 * np.dtype(dtype).itemsize
    return lax.bitcast_convert_type(jnp.asarray(code, f"uint{bits}") << (bits - 9), dtype)


def _codes(updates: Tree, new: Any, old: Any) -> Iterator[tuple[Any, jax.Array]]:
    """The worst code of each update by its path, and of each other array of the state.

    An array of the state that lies like an update is checked with it, so that one kernel does both.
    """
    leaves = dict(jax.tree.leaves_with_path(updates))
    beside: dict[Path, list[Any]] = {path: [] for path in leaves}
    pairs = zip(jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True)
    for i, ((path, after), before) in enumerate(pairs):
        if after is before or not is_trainable(after):
            continue
        ends = (path[start:] for start in range(len(path) + 1))
        owner = next((e for e in ends if e in leaves and leaves[e].shape == after.shape), None)
        if owner is None:
            yield i, _worst(jnp.zeros_like(after, jnp.float32), [(after, before)])
        else:
            beside[owner].append((after, before))
    for path, update in leaves.items():
        yield path, _worst(update, beside[path])


@jax.jit
def _worst(update: jax.Array, states: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    size = jnp.abs(lax.stop_gradient(update))
    bits = 8 * size.dtype.itemsize
    code = (lax.bitcast_convert_type(size, f"uint{bits}") >> (bits - 9)).astype(jnp.int32)
    is_bad = code >= _TOO_LARGE
    if states:
        is_sound = functools.reduce(jnp.logical_and, (unspoiled(*pair) for pair in states))
        code = jnp.where(is_sound, code, int(_BAD_STATE))
    return xla.largest_byte(jnp.where(is_bad, int(_BAD_UPDATE), code))


def has_window(state: Any) -> bool:
    return bool(having(state, "emptied"))


def without_closed_windows(old: Any, new: Any, drop: jax.Array) -> Any:
    """`old`. If `drop` is true, the windows that closed on the way to `new` are emptied in it.

    If a window's mean makes a stage fail, rolling back would keep the micro-batches that caused the
    failure, and every later attempt to close the window could fail too.
    """
    return map_having(lambda before, after: before.emptied(after, drop), "emptied", old, new)
