"""Exact selection of the k largest magnitudes, in a time that does not depend on the values.

The k largest entries lie within the k blocks that have the largest maxima. So one read of an
array leaves two small problems of the same kind: choose the blocks, then choose among their
entries. Once k is a large share of what is left, a search over the bits finds the k-th value.
Nothing is sampled or sorted, so no input needs a fallback, and there is no conditional.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import take
from optx._exchange.bit_search import search

_MIN_BLOCK = 4
_SHORT = 4096  # Blocks save nothing on a row up to this length,
_LITTLE = 2**16  # and on this many entries in all they save less than they cost to compile.

Rows = jax.Array | Sequence[jax.Array]  # Of one length. Leaves are too large to be stacked.


@jax.jit(static_argnums=1)
def largest(groups: Sequence[Rows], ks: tuple[int, ...]) -> list[jax.Array]:
    """For each group of flat arrays, a row each of the indices of its k largest magnitudes.

    All arrays have one dtype. Indices ascend, and of equal magnitudes the first win. NaN counts as
    larger than inf.
    """
    lengths = [group[0].size for group in groups]
    blocks = {i: _block(n, k) for i, (n, k) in enumerate(zip(lengths, ks, strict=True))}
    blocks = {i: block for i, block in blocks.items() if block}
    if sum(len(groups[i]) * lengths[i] for i in blocks) <= _LITTLE:
        return search([_each(_keys, group) for group in groups], ks)

    maxima = [_each(functools.partial(_maxima, block=b), groups[i]) for i, b in blocks.items()]
    best = dict(zip(blocks, largest(maxima, tuple(ks[i] for i in blocks)), strict=True))
    candidates = list(groups)
    for i, block in blocks.items():
        candidates[i] = _each(functools.partial(_entries, block=block), groups[i], best[i])
    chosen = largest(candidates, ks)
    for i, block in blocks.items():
        places = functools.partial(_places, block=block, length=lengths[i])
        chosen[i] = xla.materialized_indices(jax.vmap(places)(chosen[i], best[i]))
    return chosen


def _each(fn: Callable[..., jax.Array], rows: Rows, *more: jax.Array) -> jax.Array:
    if isinstance(rows, jax.Array):
        return jax.vmap(fn)(rows, *more)
    return jnp.stack([fn(*args) for args in zip(rows, *map(jnp.unstack, more), strict=True)])


def _block(n: int, k: int) -> int | None:
    """The block size that makes the two smaller problems alike. None if it would not pay."""
    block = min(2 ** round(math.log2(n / k) / 2), xla.LONGEST_FUSED_AXIS)
    return block if block >= _MIN_BLOCK and n > _SHORT else None


def _keys(x: jax.Array) -> jax.Array:
    """Integers in the order of the magnitudes. They tell subnormals apart, as floats may not."""
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return bits & np.iinfo(bits.dtype).max


@jax.jit(static_argnames="block")
def _maxima(x: jax.Array, block: int) -> jax.Array:
    return _keys(x)[: x.size // block * block].reshape(-1, block).max(axis=1)


@jax.jit(static_argnames="block")
def _entries(x: jax.Array, best: jax.Array, block: int) -> jax.Array:
    """The keys of the best blocks, and then those past the last whole block."""
    one = lambda start: lax.dynamic_slice(x, (start,), (block,), allow_negative_indices=False)
    tail = x[x.size // block * block :]
    return _keys(jnp.concatenate([jax.vmap(one)(best * block).ravel(), tail]))


def _places(chosen: jax.Array, best: jax.Array, block: int, length: int) -> jax.Array:
    """Turn indices among `_entries` into indices of the array that they came from."""
    row, column = lax.div(chosen, np.int32(block)), chosen & (block - 1)
    return take(jnp.append(best, np.int32(length // block)), row) * block + column
