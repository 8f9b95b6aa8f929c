"""Norms and sums of squares, computed with one read of the gradients and few kernels."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import (
    abs_square,
    may_be_sharded,
    rescaled,
    safe_sqrt,
    scalar_dtype,
    stacked,
)
from optx._base.trees import Tree, trainable
from optx._exchange.shards import Shards
from optx._storage.blocks import Blocks

_SMALL_LEAF = 2**14  # Leaves up to this size share one reduction with the others of their shape.


def global_norm(tree: Tree) -> jax.Array:
    """The Euclidean norm of all the entries of a tree together.

    The squares are summed in float32 or wider, so half-precision gradients neither overflow nor
    lose digits. Inside a chain, `report(state).grad_norm` has the gradients' norm at no cost.

    Args:
        tree: Any tree, such as gradients or parameters. Only its floating and complex leaves count.

    Returns:
        A real scalar in float32 or wider, which is 0 for an empty tree. Its derivative at 0 is 0.

    Examples:
        >>> float(optx.global_norm({"a": jnp.float16(300), "b": jnp.float16(400)}))
        500.0
    """
    return scaled_norm(jax.tree.map(jnp.asarray, trainable(tree)), None, Shards())


def scaled_norm(tree: Tree, factor: jax.Array | None, shards: Shards) -> jax.Array:
    """The norm of `factor * tree`."""
    return norm_from(jnp.sum(leaf_squares(jax.tree.leaves(tree), factor, shards)), factor)


def norm_from(squares: jax.Array, factor: jax.Array | None) -> jax.Array:
    """The norm of `factor * x`, from what `leaf_squares` gave for `x` and that factor."""
    root = safe_sqrt(squares)
    return root if factor is None else root * jnp.minimum(factor, 1).astype(root.dtype)


def leaf_squares(
    leaves: Sequence[Any], factor: jax.Array | None, shards: Shards, by_blocks: bool = False
) -> jax.Array:
    """The vector of the sums of squares of `max(factor, 1) * leaf`. A None counts as zero.

    `factor` removes the loss scale. With the maximum, a sum overflows if the squares of either the
    scaled or the unscaled gradient would, and it does not underflow under a tiny loss scale. A
    checkpoint can bring such a scale to any transform. `norm_from` applies the rest of the factor.

    With `by_blocks`, a GPU can share its read of a leaf with a stage that reduces over `Blocks`.
    """
    dtype, gain = scalar_dtype(leaves), None if factor is None else jnp.maximum(factor, 1)
    batches = collections.defaultdict(list)
    for i, x in enumerate(leaves):
        if x is not None:
            alone = jnp.size(x) > _SMALL_LEAF or may_be_sharded(x)
            batches[None if alone else jax.typeof(x)].append(i)
    parts = []
    for shared_type, batch in batches.items():
        arrays = [leaves[i] for i in batch]
        sums = (
            _sums_of_large_leaves(arrays, gain, by_blocks)
            if shared_type is None
            else _sums_of_small_leaves(arrays, gain)
        )
        parts.append(sums.astype(dtype))
    order = [i for batch in batches.values() for i in batch]
    source = np.full(len(leaves), len(order))
    source[order] = range(len(order))
    sums = jnp.concatenate([*parts, jnp.zeros(1, dtype)])[source]
    return shards.total(xla.computed_once(sums, len(leaves)), leaves)


@jax.jit
def _sums_of_small_leaves(batch: list[jax.Array], gain: jax.Array | None) -> jax.Array:
    """A sum for each of several leaves of one shape and dtype, from a single reduction."""
    return jax.vmap(_plain_sum, (0, None))(stacked(batch), gain)


@jax.jit(static_argnums=2)
def _sums_of_large_leaves(
    leaves: list[jax.Array], gain: jax.Array | None, by_blocks: bool
) -> jax.Array:
    """A sum for each large or sharded leaf, in the form that suits the device."""

    def vector(sums: list[jax.Array]) -> jax.Array:
        return stacked(total.astype(scalar_dtype(leaves)) for total in sums)

    def on_gpu() -> jax.Array:
        blocked = lambda x: by_blocks and x.size > _SMALL_LEAF
        return vector([(_blockwise_sum if blocked(x) else _plain_sum)(x, gain) for x in leaves])

    def on_cpu_with(gain: jax.Array | None) -> jax.Array:
        if gain is None:
            return vector(
                [(_folded_sum if x.dtype.itemsize == 2 else _plain_sum)(x, None) for x in leaves]
            )
        sums = []
        for x in leaves:
            sums.append(_folded_sum(x, gain))
            gain = xla.ordered_after(gain, sums[-1])
        return vector(sums)

    def on_cpu() -> jax.Array:
        return on_cpu_with(None) if gain is None else xla.unless_one(on_cpu_with, gain)

    return lax.platform_dependent(cpu=on_cpu, default=on_gpu)


def _squares(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    return abs_square(rescaled(x, gain, None))


@jax.jit
def _plain_sum(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    return jnp.sum(_squares(x, gain))


@jax.jit
def _blockwise_sum(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    """`_plain_sum`, summed block by block first, as int8 state reduces the same leaf."""
    if gain is not None and jax.typeof(x).sharding.mesh.explicit_axes:
        # On such a mesh, the function given to `Blocks.reduce` cannot close over another array.
        x, gain = rescaled(x, gain, None), None
    sums = Blocks.of(x.shape).reduce(lambda x, axis: _squares(x, gain).sum(axis), x)
    return jnp.sum(xla.unmerged(sums))


@jax.jit
def _folded_sum(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    """`_plain_sum` on a CPU, without a widened or multiplied copy of `x` in memory."""
    if may_be_sharded(x):
        return _plain_sum(x, gain)
    # Each of `lanes` sums adds `fold` values that lie `lanes` apart. Few lanes keep those values
    # close in memory, and with 256 the sums would take twice as long.
    fold, lanes = xla.LONGEST_FUSED_AXIS, 16
    whole = x.size - x.size % (fold * lanes)
    head, tail = x.ravel()[:whole], x.ravel()[whole:]
    squares = _squares(head, gain).reshape(-1, fold, lanes)
    return jnp.sum(xla.fused_reduction(jnp.add, squares, 1)) + _plain_sum(tail, gain)
