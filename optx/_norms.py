"""Sums of squares, in one read of the gradients and few kernels."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._numerics import abs_square, safe_sqrt, scalar_dtype, widen
from optx._trees import Tree

_SMALL = 2**14  # Leaves up to this size share one reduction with the others of their shape.
_FOLD = 32


def global_norm(tree: Tree) -> jax.Array:
    return safe_sqrt(jnp.sum(leaf_squares(jax.tree.leaves(tree))))


def leaf_squares(leaves: Sequence[Any]) -> jax.Array:
    """The vector of each leaf's sum of squares. A None counts as zero."""
    dtype = scalar_dtype(leaves)
    batches = collections.defaultdict(list)
    for i, x in enumerate(leaves):
        if x is not None:
            alone = jnp.size(x) > _SMALL or _may_be_sharded(x)
            batches[i if alone else jax.typeof(x)].append(i)
    parts = [_batch_squares([leaves[i] for i in batch], dtype) for batch in batches.values()]
    order = [i for batch in batches.values() for i in batch]
    source = np.full(len(leaves), len(order))
    source[order] = range(len(order))
    return jnp.concatenate([*parts, np.zeros(1, dtype)])[source]


@jax.jit(static_argnums=1)
def _batch_squares(batch: list[jax.Array], dtype: np.dtype) -> jax.Array:
    if len(batch) == 1:
        return sum_squares(batch[0]).astype(dtype)[None]
    return jax.vmap(_plain)(jnp.stack(batch)).astype(dtype)


def sum_squares(x: jax.Array) -> jax.Array:
    if x.dtype.itemsize == 2 and x.size > _SMALL and not _may_be_sharded(x):
        return lax.platform_dependent(x, cpu=_folded, default=_plain)
    return _plain(x)


def _plain(x: jax.Array) -> jax.Array:
    return jnp.sum(abs_square(widen(x)))


def _folded(x: jax.Array) -> jax.Array:
    """`_plain` for half precision on a CPU, without a float32 copy of `x` in memory.

    XLA hands sums to a library, and the cast before one goes through memory. It does not take
    `|a| + b` for a sum, though on squares it is one, so it fuses that with the cast and leaves the
    library 1/32 of the work.
    """
    lanes = 256
    whole = x.size - x.size % (_FOLD * lanes)
    head, tail = x.ravel()[:whole], x.ravel()[whole:]
    squares = abs_square(widen(head)).reshape(-1, _FOLD, lanes)
    folded = lax.reduce(squares, np.float32(0), lambda a, b: jnp.abs(a) + b, (1,))
    return jnp.sum(folded) + _plain(tail)


def _may_be_sharded(x: Any) -> bool:
    """Whether stacking or reshaping `x` could move data between devices."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())
