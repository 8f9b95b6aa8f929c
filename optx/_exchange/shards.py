"""Sums and flags over the shards of one model, inside a `shard_map` that a user has written.

Workers hold different gradients for the same parameters, so their norms are averaged. Shards hold
different parts of one gradient, so their squares are added up.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base.numerics import varying_along, varying_axes

_IN_FORCE = jax.make_user_context(default_value=None)


class Shards(NamedTuple):
    """The shards along some bound axes. Without axes there is one, and nothing is exchanged."""

    axes: tuple[str, ...] = ()
    # Whether JAX's types say which leaves are split, as under `shard_map(check_vma=True)`.
    typed: bool = False

    @classmethod
    def along(cls, axes: Iterable[str]) -> "Shards":
        """The shards along `axes`, and along those of any transform that is calling this one."""
        axes = tuple(dict.fromkeys((*(_IN_FORCE.value or ()), *axes)))
        for axis in axes:
            try:
                lax.axis_size(axis)
            except NameError:
                raise ValueError(
                    f"chain: shard_axes has {axis!r}, which is unbound here. Call update inside a "
                    "shard_map over that axis. Under jit alone, leave shard_axes out, since sums "
                    "cover all shards already."
                ) from None
        return cls(axes, bool(axes and varying_axes(lax.axis_index(axes[0]))))

    @staticmethod
    def are_known() -> bool:
        """Whether a transform that is calling this one has settled what the shards are."""
        return _IN_FORCE.value is not None

    def in_force(self) -> contextlib.AbstractContextManager[Any]:
        """Make these shards known to our transforms that another library's stage calls."""
        could_matter = self.axes or jax.sharding.get_abstract_mesh().manual_axes
        return _IN_FORCE(self.axes) if could_matter else contextlib.nullcontext()

    def splitting(self, leaf: Any) -> tuple[str, ...]:
        """The axes that `leaf` is split over. Without types, it is taken to be split over all."""
        return tuple(axis for axis in self.axes if not self.typed or axis in varying_axes(leaf))

    def total(self, sums: jax.Array, leaves: Sequence[Any]) -> jax.Array:
        """The sum for each whole leaf, from those of its shards. A replicated leaf counts once."""
        if not self.axes:
            return sums
        copies = lambda x: 1 if x is None else _count(self.axes) // _count(self.splitting(x))
        return self._sum(sums / np.array([copies(x) for x in leaves], sums.dtype))

    def mean(self, x: jax.Array) -> jax.Array:
        return self._sum(x / _count(self.axes)) if self.axes else x

    def any(self, flags: jax.Array) -> jax.Array:
        return self._sum(flags.astype(jnp.float32)) > 0 if self.axes else flags

    def number(self, leaf: Any) -> jax.Array | None:
        """The number of this shard of `leaf`, which its replicas share. None if it is not split."""
        return lax.axis_index(axes) if (axes := self.splitting(leaf)) else None

    def _sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(varying_along(x, self.axes) if self.typed else x, self.axes)


def _count(axes: tuple[str, ...]) -> int:
    return math.prod(map(lax.axis_size, axes))
