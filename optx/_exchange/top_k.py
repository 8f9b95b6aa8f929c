"""Exact selection of the k largest magnitudes, in a time that does not depend on the values.

Cut an array into blocks. Its k largest entries lie within the k blocks that have the largest
maxima. So one read of the array leaves two small problems of the same kind: choose the blocks, then
choose among their entries. Once blocks no longer pay, `bit_search` solves what is left. Nothing is
sampled or sorted, so no input needs a fallback, and there is no conditional.

For example, with k = 2 and blocks of 4:

    x             1 0 2 1 | 9 3 0 4 | 6 2 1 0 | 0 -7 5 1
    maxima        2         9         6         7           blocks 1 and 3 are the best
    candidates              9 3 0 4             0  7 5 1    candidates 0 and 5 are the largest

Those two are at indices 4 and 13 of `x`. `largest` uses blocks only for much longer arrays, so the
code below takes its steps one at a time.

Examples:
    >>> x = jnp.array([1.0, 0, 2, 1, 9, 3, 0, 4, 6, 2, 1, 0, 0, -7, 5, 1])
    >>> top_two = lambda row: largest([[row]], (2,))[0][0]
    >>> best = top_two(_maxima(x, block=4))
    >>> chosen = top_two(_candidates(x, best, block=4))
    >>> best.tolist(), chosen.tolist(), _original_indices(chosen, best, 4, x.size).tolist()
    ([1, 3], [0, 5], [4, 13])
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
from optx._exchange.bit_search import keys, search

_MIN_BLOCK = 4
_SHORT_ROW = 4096  # Blocks save nothing on a row up to this length.
_FEW_ENTRIES = 2**16  # Up to this many entries in all, blocks save less than they cost to compile.

# Rows of one length, as a matrix or a list. Leaves come as a list, since stacking would copy them.
Rows = jax.Array | Sequence[jax.Array]


@jax.jit(static_argnums=1)
def largest(groups: Sequence[Rows], ks: tuple[int, ...]) -> list[jax.Array]:
    """The indices of the k largest magnitudes in each row, as one matrix for each group of rows.

    `ks` has the k of each group, and all rows have one dtype. Indices ascend, and of equal
    magnitudes the first are chosen. NaN counts as larger than inf.
    """
    lengths = [group[0].size for group in groups]
    blocks = {i: _block_size(n, k) for i, (n, k) in enumerate(zip(lengths, ks, strict=True))}
    blocks = {i: block for i, block in blocks.items() if block}
    if sum(len(groups[i]) * lengths[i] for i in blocks) <= _FEW_ENTRIES:
        return search([_map_rows(keys, group) for group in groups], ks)

    maxima = [_map_rows(functools.partial(_maxima, block=b), groups[i]) for i, b in blocks.items()]
    best = dict(zip(blocks, largest(maxima, tuple(ks[i] for i in blocks)), strict=True))
    candidates = list(groups)
    for i, block in blocks.items():
        candidates[i] = _map_rows(functools.partial(_candidates, block=block), groups[i], best[i])
    chosen = largest(candidates, ks)
    for i, block in blocks.items():
        restore = functools.partial(_original_indices, block=block, length=lengths[i])
        chosen[i] = xla.materialized_indices(jax.vmap(restore)(chosen[i], best[i]))
    return chosen


def _map_rows(fn: Callable[..., jax.Array], rows: Rows, *more: jax.Array) -> jax.Array:
    """Apply `fn` to each row, and to the matching rows of `more`, and stack the results."""
    if isinstance(rows, jax.Array):
        return jax.vmap(fn)(rows, *more)
    return jnp.stack([fn(*args) for args in zip(rows, *map(jnp.unstack, more), strict=True)])


def _block_size(n: int, k: int) -> int | None:
    """The block size for a row of `n`, or None if blocks would not pay.

    The two smaller problems have `n / block` and `k * block` entries, which are equal at
    `sqrt(n / k)`.
    """
    block = min(2 ** round(math.log2(n / k) / 2), xla.LONGEST_FUSED_AXIS)
    return block if block >= _MIN_BLOCK and n > _SHORT_ROW else None


@jax.jit(static_argnames="block")
def _maxima(x: jax.Array, block: int) -> jax.Array:
    """The largest key in each whole block of `x`. Keys sort as the magnitudes do."""
    return keys(x)[: x.size // block * block].reshape(-1, block).max(axis=1)


@jax.jit(static_argnames="block")
def _candidates(x: jax.Array, best: jax.Array, block: int) -> jax.Array:
    """The keys of the `best` blocks of `x`, and then any keys after the last whole block."""
    one = lambda start: lax.dynamic_slice(x, (start,), (block,), allow_negative_indices=False)
    tail = x[x.size // block * block :]
    return keys(jnp.concatenate([jax.vmap(one)(best * block).ravel(), tail]))


def _original_indices(chosen: jax.Array, best: jax.Array, block: int, length: int) -> jax.Array:
    """Turn indices among `_candidates` into indices of the array that they came from."""
    row, column = lax.div(chosen, np.int32(block)), chosen & (block - 1)
    return take(jnp.append(best, np.int32(length // block)), row) * block + column
