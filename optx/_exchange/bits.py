"""Masks that are packed into uint32 words, with the first entry in the lowest bit."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base.numerics import take

WORD = 32
_BITS = np.uint32(1) << np.arange(WORD, dtype=np.uint32)


def words_for(bits: int) -> int:
    """The number of words that it takes to hold this many bits."""
    return -(-bits // WORD)


def packed(mask: jax.Array) -> jax.Array:
    """Pack a boolean array into words, in the order of `ravel`. The last word is zero-padded."""
    if mask.shape[-1] != WORD:
        mask = jnp.pad(mask.ravel(), (0, -mask.size % WORD)).reshape(-1, WORD)
    bits = np.expand_dims(_BITS, tuple(range(mask.ndim - 1)))
    return jnp.where(mask, bits, 0).sum(axis=-1, dtype=jnp.uint32).ravel()


def unpacked(words: jax.Array, size: int) -> jax.Array:
    """The first `size` entries of a packed mask."""
    return (words[:, None] & _BITS[None] != 0).ravel()[:size]


def with_bits_at(places: jax.Array, size: int) -> jax.Array:
    """The packed mask of `size` entries that is true at `places`, which are distinct and ascend."""
    places = places.astype(jnp.uint32)
    slots = jnp.zeros(words_for(size), jnp.uint32).at[(places >> 5).astype(jnp.int32)]
    return slots.add(np.uint32(1) << (places & (WORD - 1)), indices_are_sorted=True)


def set_bits(words: jax.Array, starts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Find the `count` set bits of a packed mask: the word of each, and its position in the word.

    `starts` is the number of set bits before each word.
    """
    # Mark where each word starts in the output. A running sum then gives the word numbers.
    word_starts = jnp.zeros(count, jnp.int32).at[starts[1:]].add(1, mode="drop")
    word = jnp.cumsum(word_starts, dtype=jnp.int32)
    rank = jnp.arange(count, dtype=jnp.int32) - take(starts, word)
    return word, nth_set_bit(take(words, word), rank)


def nth_set_bit(words: jax.Array, rank: jax.Array) -> jax.Array:
    """The position of set bit number `rank`, counted from 0 at the lowest, by binary search."""
    place = jnp.zeros_like(words)
    for width in (16, 8, 4, 2, 1):
        below = (np.uint32(1) << (place + width)) - 1
        place = jnp.where(popcount(words & below) <= rank, place + width, place)
    return place.astype(jnp.int32)


def popcount(words: jax.Array) -> jax.Array:
    """The number of set bits in each word."""
    return lax.population_count(words).astype(jnp.int32)


def counts_before(words: jax.Array) -> jax.Array:
    """The number of set bits before each word."""
    return jnp.cumsum(popcount(words), dtype=jnp.int32) - popcount(words)
