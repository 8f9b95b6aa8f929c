"""One leaf of a running average, as an optimizer's rule reads and writes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base import xla
from optx._base.numerics import cast, straight_through
from optx._storage.moments import Stored, format_of, load


class LeafStep(NamedTuple):
    """What all the moments of one leaf share on one step.

    Attributes:
        grad: The unscaled gradient, in the dtype that the moments are computed in.
        peaks: The gradient's largest magnitude in each block, if the moments are stored in blocks.
        ok: Whether the step is taken, or None if no step can be skipped.
    """

    grad: jax.Array
    peaks: jax.Array | None
    ok: jax.Array | None


class Moment:
    """One leaf of a running average. Each method writes it, and returns its new value.

    A skipped step writes nothing. The value is always float32 or wider, however the moment is
    stored. It is the value after rounding, so that the update agrees with the state that the next
    step starts from.

    Attributes:
        value: The present value.
        stored: The present value in its storage format, as the state holds it.
    """

    def __init__(
        self, name: str, stored: Stored, is_square: bool, step: LeafStep, noise: Any
    ) -> None:
        self.stored, self.value = stored, load(stored)
        self._name, self._is_square, self._step, self._noise = name, is_square, step, noise

    def add(self, x: jax.Array, *, decay: Any = None, weight: Any = None) -> jax.Array:
        """Write `decay * value + weight * x`. A factor that is left out is 1."""

        def blend(old: jax.Array, x: jax.Array) -> jax.Array:
            return _times(decay, old) + _times(weight, x)

        def bound(old: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.abs(_times(decay, old)) + jnp.abs(_times(weight, x))

        return self._write(blend(self.value, x), self._new_bound(bound, x))

    def add_square(self, x: jax.Array, *, decay: Any = None, weight: Any = 1.0) -> jax.Array:
        """Write `decay * value + weight * abs(x)**2`, which stops at the largest finite number."""
        if not self._is_square:
            raise TypeError(
                f"add_square: {self._name} is not declared as a square, so it would be stored as a "
                f"signed average. Add squares=({self._name!r},) to its state_class."
            )

        def blend(old: jax.Array, x: jax.Array) -> jax.Array:
            total = _times(decay, old) + xla.weighted_square(cast(weight, x.dtype), x)
            # The guard bounds the gradient, but not what coupled weight decay adds to it.
            return jnp.minimum(total, np.finfo(old.dtype).max)

        return self._write(blend(self.value, x), self._new_bound(blend, x))

    def keep_largest(self, other: "Moment") -> jax.Array:
        """Write the larger of this moment and `other`, entry by entry. Neither may be negative."""
        mine, theirs = (format_of(x.stored).bound(x.stored) for x in (self, other))
        bound = None if mine is None or theirs is None else jnp.maximum(mine, theirs)
        return self._write(jnp.maximum(self.value, other.value), bound)

    def set(self, value: jax.Array) -> jax.Array:
        """Write any value. In int8 this takes one more pass over it than the other methods do."""
        return self._write(value, None)

    def _new_bound(self, rule: Callable[..., jax.Array], x: jax.Array) -> jax.Array | None:
        """A bound on each block of the new value, from `rule` applied to the bounds of its terms.

        With it, one kernel can compute a value and encode it in int8.
        """
        old = format_of(self.stored).bound(self.stored)
        is_known = old is not None and x is self._step.grad and self._step.peaks is not None
        return rule(old, self._step.peaks) if is_known else None

    def _write(self, exact: jax.Array, bound: jax.Array | None) -> jax.Array:
        exact, storage = cast(exact, self.value.dtype), format_of(self.stored)
        self.stored = storage.store(exact, self.stored, self._noise, self._step.ok, bound)
        if storage.bound(self.stored) is None:
            self.value = load(self.stored)
        else:  # Integer codes have no derivative, so that of the exact value stands in.
            self.value = straight_through(load(jax.lax.stop_gradient(self.stored)), exact)
        return self.value


def _times(factor: Any, x: jax.Array) -> jax.Array:
    return x if factor is None else cast(factor, x.dtype) * x
