"""Sums of squares, in one read of the gradients and few kernels."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._blocks import Blocks
from optx._numerics import abs_square, safe_sqrt, scalar_dtype, widen
from optx._trees import Tree

_SMALL = 2**14  # Leaves up to this size share one reduction with the others of their shape.
_FOLD = 32


def global_norm(tree: Tree) -> jax.Array:
    return safe_sqrt(jnp.sum(leaf_squares(jax.tree.leaves(tree))))


def leaf_squares(leaves: Sequence[Any], by_blocks: bool = False) -> jax.Array:
    """The vector of each leaf's sum of squares. A None counts as zero.

    With `by_blocks`, a GPU can share its read of a leaf with a stage that reduces over `Blocks`.
    """
    dtype = scalar_dtype(leaves)
    batches = collections.defaultdict(list)
    for i, x in enumerate(leaves):
        if x is not None:
            alone = jnp.size(x) > _SMALL or may_be_sharded(x)
            batches[i if alone else jax.typeof(x)].append(i)
    parts = [
        _batch_squares([leaves[i] for i in batch], dtype, by_blocks) for batch in batches.values()
    ]
    order = [i for batch in batches.values() for i in batch]
    source = np.full(len(leaves), len(order))
    source[order] = range(len(order))
    return jnp.concatenate([*parts, np.zeros(1, dtype)])[source]


@jax.jit(static_argnums=(1, 2))
def _batch_squares(batch: list[jax.Array], dtype: np.dtype, by_blocks: bool) -> jax.Array:
    if len(batch) > 1:
        return jax.vmap(_plain)(jnp.stack(batch)).astype(dtype)
    (x,) = batch
    if by_blocks and x.size > _SMALL:
        return lax.platform_dependent(x, cpu=sum_squares, default=_blockwise).astype(dtype)[None]
    return sum_squares(x).astype(dtype)[None]


def sum_squares(x: jax.Array) -> jax.Array:
    if x.dtype.itemsize == 2 and x.size > _SMALL and not may_be_sharded(x):
        return lax.platform_dependent(x, cpu=_folded, default=_plain)
    return _plain(x)


def _plain(x: jax.Array) -> jax.Array:
    return jnp.sum(abs_square(widen(x)))


def _blockwise(x: jax.Array) -> jax.Array:
    sums = Blocks.of(x.shape).reduce(lambda x, axis: abs_square(widen(x)).sum(axis), x)
    return jnp.sum(lax.optimization_barrier(sums))  # Or XLA would merge the two sums again.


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


def may_be_sharded(x: Any) -> bool:
    """Whether stacking or reshaping `x` could move data between devices."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())
