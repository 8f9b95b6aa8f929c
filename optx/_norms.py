"""Sums of squares, in one read of the gradients and few kernels."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._blocks import Blocks
from optx._numerics import abs_square, rescaled, safe_sqrt, scalar_dtype
from optx._trees import Tree

_SMALL = 2**14  # Leaves up to this size share one reduction with the others of their shape.
_FOLD = 32


def global_norm(tree: Tree, factor: jax.Array | None) -> jax.Array:
    """The norm of `factor * tree`."""
    return norm_from(jnp.sum(leaf_squares(jax.tree.leaves(tree), factor)), factor)


def norm_from(squares: jax.Array, factor: jax.Array | None) -> jax.Array:
    """The norm of `factor * x`, from what `leaf_squares` gave for `x` and that factor."""
    root = safe_sqrt(squares)
    return root if factor is None else root * jnp.minimum(factor, 1).astype(root.dtype)


def leaf_squares(
    leaves: Sequence[Any], factor: jax.Array | None, by_blocks: bool = False
) -> jax.Array:
    """The vector of the sums of squares of `max(factor, 1) * leaf`. A None counts as zero.

    So it overflows if the squares of either the leaf or `factor * leaf` would, and does not
    underflow because of a tiny loss scale. A checkpoint can bring such a scale to any transform.
    With `by_blocks`, a GPU can share its read of a leaf with a stage that reduces over `Blocks`.
    """
    dtype, gain = scalar_dtype(leaves), None if factor is None else jnp.maximum(factor, 1)
    batches = collections.defaultdict(list)
    for i, x in enumerate(leaves):
        if x is not None:
            alone = jnp.size(x) > _SMALL or may_be_sharded(x)
            batches[None if alone else jax.typeof(x)].append(i)
    parts = []
    for shared_type, batch in batches.items():
        arrays = [leaves[i] for i in batch]
        sums = _apart(arrays, gain, by_blocks) if shared_type is None else _stacked(arrays, gain)
        parts.append(sums.astype(dtype))
    order = [i for batch in batches.values() for i in batch]
    source = np.full(len(leaves), len(order))
    source[order] = range(len(order))
    return jnp.concatenate([*parts, np.zeros(1, dtype)])[source]


@jax.jit
def _stacked(batch: list[jax.Array], gain: jax.Array | None) -> jax.Array:
    return jax.vmap(_plain, (0, None))(jnp.stack(batch), gain)


@jax.jit(static_argnums=2)
def _apart(leaves: list[jax.Array], gain: jax.Array | None, by_blocks: bool) -> jax.Array:
    """A sum for each large or sharded leaf, in the form that suits the device."""

    def vector(sums: list[jax.Array]) -> jax.Array:
        return jnp.stack([own.astype(scalar_dtype(leaves)) for own in sums])

    def on_gpu() -> jax.Array:
        blocked = lambda x: by_blocks and x.size > _SMALL
        return vector([(_blockwise if blocked(x) else _plain)(x, gain) for x in leaves])

    def without_gain() -> jax.Array:
        return vector([(_folded if x.dtype.itemsize == 2 else _plain)(x, None) for x in leaves])

    def with_gain(own: jax.Array) -> jax.Array:
        sums = []
        for x in leaves:
            sums.append(_folded(x, own))
            # No sum is negative. This orders the sums, so that all can use one scratch buffer.
            own = jnp.where(sums[-1] < 0, 0, own)
        return vector(sums)

    def on_cpu() -> jax.Array:
        if gain is None:
            return without_gain()
        # The gain is nearly always 1. Multiplying by it costs a CPU time, and a conditional none.
        return lax.cond(gain > 1, with_gain, lambda _: without_gain(), gain)

    return lax.platform_dependent(cpu=on_cpu, default=on_gpu)


def _squares(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    return abs_square(rescaled(x, gain, None))


@jax.jit
def _plain(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    return jnp.sum(_squares(x, gain))


@jax.jit
def _blockwise(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    if gain is not None and jax.typeof(x).sharding.mesh.explicit_axes:
        x, gain = rescaled(x, gain, None), None  # `Blocks.reduce` takes only `x` off such a mesh.
    sums = Blocks.of(x.shape).reduce(lambda x, axis: _squares(x, gain).sum(axis), x)
    return jnp.sum(lax.optimization_barrier(sums))  # Or XLA would merge the two sums again.


@jax.jit
def _folded(x: jax.Array, gain: jax.Array | None) -> jax.Array:
    """`_plain` on a CPU, without a copy in memory of `x` widened or multiplied.

    XLA hands sums to a library, and the cast before one goes through memory. It does not take
    `|a| + b` for a sum, though on squares it is one, so it fuses that with the cast and leaves the
    library 1/32 of the work.
    """
    if may_be_sharded(x):
        return _plain(x, gain)
    lanes = 256
    whole = x.size - x.size % (_FOLD * lanes)
    head, tail = x.ravel()[:whole], x.ravel()[whole:]
    squares = _squares(head, gain).reshape(-1, _FOLD, lanes)
    folded = lax.reduce(squares, np.zeros((), squares.dtype), lambda a, b: jnp.abs(a) + b, (1,))
    return jnp.sum(folded) + _plain(tail, gain)


def may_be_sharded(x: Any) -> bool:
    """Whether stacking or reshaping `x` could move data between devices."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())
