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

# The shard axes that an enclosing transform has declared, or None if none has.
_DECLARED_AXES = jax.make_user_context(default_value=None)


class Shards(NamedTuple):
    """The shards along some axes of a `shard_map`.

    With no axes there is a single shard, and nothing is exchanged.
    """

    axes: tuple[str, ...] = ()
    # Whether JAX's types say which leaves are split, as under `shard_map(check_vma=True)`.
    typed: bool = False

    @classmethod
    def along(cls, axes: Iterable[str]) -> "Shards":
        """The shards along `axes`, and along the axes that an enclosing transform has declared."""
        axes = tuple(dict.fromkeys((*(_DECLARED_AXES.value or ()), *axes)))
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
        """Whether an enclosing transform has declared the shard axes already."""
        return _DECLARED_AXES.value is not None

    def declared_to_inner_transforms(self) -> contextlib.AbstractContextManager[Any]:
        """A context that declares these axes to the optx transforms that are called inside it.

        Another library's stage may call such a transform, and cannot pass the axes on.
        """
        could_matter = self.axes or jax.sharding.get_abstract_mesh().manual_axes
        return _DECLARED_AXES(self.axes) if could_matter else contextlib.nullcontext()

    def splitting(self, leaf: Any) -> tuple[str, ...]:
        """The axes that split `leaf`. If JAX's types do not tell, all axes are assumed to."""
        return tuple(axis for axis in self.axes if not self.typed or axis in varying_axes(leaf))

    def total(self, sums: jax.Array, leaves: Sequence[Any]) -> jax.Array:
        """Add up the shards' `sums`, which have one entry for each of `leaves`.

        A leaf that is replicated over an axis is counted only once.
        """
        if not self.axes:
            return sums
        copies = lambda x: 1 if x is None else _count(self.axes) // _count(self.splitting(x))
        return self._sum(sums / np.array([copies(x) for x in leaves], sums.dtype))

    def mean(self, x: jax.Array) -> jax.Array:
        return self._sum(x / _count(self.axes)) if self.axes else x

    def any(self, flags: jax.Array) -> jax.Array:
        """For each flag, whether it is true on any shard."""
        return self._sum(flags.astype(jnp.float32)) > 0 if self.axes else flags

    def number(self, leaf: Any) -> jax.Array | None:
        """The index of this shard of `leaf`, equal on all replicas. None if it is not split."""
        return lax.axis_index(axes) if (axes := self.splitting(leaf)) else None

    def _sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(varying_along(x, self.axes) if self.typed else x, self.axes)


def _count(axes: tuple[str, ...]) -> int:
    """The number of shards along `axes`."""
    return math.prod(map(lax.axis_size, axes))
