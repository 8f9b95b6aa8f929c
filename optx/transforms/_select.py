"""Exact selection of the k largest magnitudes, in a time that does not depend on the values.

The k largest entries lie within the k blocks that have the largest maxima. So one read of the
array leaves two small problems of the same kind: choose the blocks, then choose among their
entries. Once k is a large share of what is left, a search over the bits finds the k-th value.
Nothing is sampled or sorted, so no input needs a fallback, and there is no conditional.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_WORD = 32
_MIN_BLOCK = 4
_MAX_BLOCK = 32  # Past this, a CPU writes the keys to memory before it takes their maxima.
_SMALL = 2**16  # Up to this size, blocks save less than they cost to compile.


@jax.jit(static_argnums=1)
def largest(arrays: Sequence[jax.Array], k: int) -> jax.Array:
    """For flat float arrays of one type, a row each of the indices of the k largest magnitudes.

    Indices ascend, and of equal magnitudes the first win. NaN counts as larger than inf.
    """
    n = arrays[0].size
    block = _block(n, k)
    if block is None:
        return jax.vmap(lambda keys: _search(keys, k))(jnp.stack([_keys(x) for x in arrays]))
    maxima = jnp.stack([_maxima(_keys(x), block) for x in arrays])
    blocks = jax.vmap(lambda keys: _largest(keys, k))(maxima)
    entries = jnp.stack([_entries(x, b, block) for x, b in zip(arrays, blocks, strict=True)])
    return jax.vmap(lambda x, b: _among(_keys(x), b, block, n))(entries, blocks)


def _keys(x: jax.Array) -> jax.Array:
    """Integers in the order of the magnitudes. They tell subnormals apart, as floats may not."""
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return bits & np.iinfo(bits.dtype).max


def _block(n: int, k: int) -> int | None:
    """The block size that makes the two smaller problems alike. None if it would not pay."""
    block = min(2 ** round(math.log2(n / k) / 2), _MAX_BLOCK)
    return block if block >= _MIN_BLOCK and n > _SMALL else None


def _largest(keys: jax.Array, k: int) -> jax.Array:
    block = _block(keys.size, k)
    if block is None:
        return _search(keys, k)
    blocks = _largest(_maxima(keys, block), k)
    return _among(_entries(keys, blocks, block), blocks, block, keys.size)


def _maxima(keys: jax.Array, block: int) -> jax.Array:
    return keys[: keys.size // block * block].reshape(-1, block).max(axis=1)


def _entries(x: jax.Array, blocks: jax.Array, block: int) -> jax.Array:
    """The entries of the chosen blocks, and then those past the last whole block."""
    one = lambda start: lax.dynamic_slice(x, (start,), (block,), allow_negative_indices=False)
    return jnp.concatenate([jax.vmap(one)(blocks * block).ravel(), x[x.size // block * block :]])


def _among(keys: jax.Array, blocks: jax.Array, block: int, n: int) -> jax.Array:
    """Choose among the keys of `_entries`, and return their places in the array they came from."""
    chosen = _largest(keys, blocks.size)
    row, column = lax.div(chosen, np.int32(block)), chosen & (block - 1)
    return take(jnp.append(blocks, np.int32(n // block)), row) * block + column


def _search(keys: jax.Array, k: int) -> jax.Array:
    # A CPU fuses a comparison into a sum only over axes of 32 at most, so count tile by tile.
    tiles = jnp.pad(keys, (0, -keys.size % _WORD**2), constant_values=-1).reshape(-1, _WORD, _WORD)
    kth = lax.platform_dependent(
        tiles,
        cpu=functools.partial(_kth, k=k, bits=1),
        default=functools.partial(_kth, k=k, bits=4),  # A launch costs more than 15 comparisons.
    )
    masks = jnp.stack([_packed(tiles > kth), _packed(tiles == kth)])
    (above, ties), counts = masks, _ones(masks)
    ends = jnp.cumsum(counts, axis=1, dtype=jnp.int32)
    starts = ends - counts
    wanted = k - ends[0, -1] - starts[1]  # How many ties are still needed, on reaching each word.
    first = (np.uint32(1) << _nth_one(ties, wanted).astype(jnp.uint32)) - 1
    chosen = above | jnp.where(wanted >= counts[1], ties, ties & first)
    return _positions(chosen, starts[0] + starts[1] + jnp.minimum(wanted, 0), k)


def _kth(tiles: jax.Array, k: int, bits: int) -> jax.Array:
    """The k-th largest key, found from its top, `bits` bits to a pass."""
    digits = np.arange(1, 2**bits, dtype=tiles.dtype)
    count = lambda low: (tiles >= low).sum((1, 2), dtype=jnp.int32).sum(dtype=jnp.int32)

    def refine(known: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        trials = known | (digits << shift)
        return jnp.where(jax.vmap(count)(trials) >= k, trials, known).max(), None

    shifts = np.array([*range(8 * tiles.dtype.itemsize - 1 - bits, 0, -bits), 0], tiles.dtype)
    return lax.scan(refine, jnp.zeros_like(tiles[0, 0, 0]), shifts)[0]


def _packed(mask: jax.Array) -> jax.Array:
    bits = np.uint32(1) << np.arange(_WORD, dtype=np.uint32)
    return jnp.where(mask.reshape(-1, _WORD), bits[None], 0).sum(axis=1, dtype=jnp.uint32)


def _positions(words: jax.Array, starts: jax.Array, k: int) -> jax.Array:
    """Where the k ones of a packed mask are, given how many come before each word."""
    word = jnp.cumsum(jnp.zeros(k, jnp.int32).at[starts[1:]].add(1, mode="drop"), dtype=jnp.int32)
    rank = jnp.arange(k, dtype=jnp.int32) - take(starts, word)
    return word * _WORD + _nth_one(take(words, word), rank)


def _nth_one(words: jax.Array, rank: jax.Array) -> jax.Array:
    """The place of the one that has `rank` ones below it."""
    place = jnp.zeros_like(words)
    for width in (16, 8, 4, 2, 1):
        below = (np.uint32(1) << (place + width)) - 1
        place = jnp.where(_ones(words & below) <= rank, place + width, place)
    return place.astype(jnp.int32)


def _ones(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[indices]`, for indices that are known to be in range."""
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
