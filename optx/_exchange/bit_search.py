"""The k largest integers of many rows at once: find each k-th, then list what reaches it.

The rows are cut into tiles and joined, so rows of any lengths share the same few kernels.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import take

_WORD = 32
_TILE = _WORD * _WORD  # Neither axis of a tile is longer than `xla.LONGEST_FUSED_AXIS`.


def search(groups: Sequence[jax.Array], ks: Sequence[int]) -> list[jax.Array]:
    """For each matrix of keys >= 0, the ascending indices of the k largest in each of its rows."""
    padded = [jnp.pad(x, ((0, 0), (0, -x.shape[1] % _TILE)), constant_values=-1) for x in groups]
    tiles = jnp.concatenate([x.reshape(-1, _WORD, _WORD) for x in padded])
    heights = [len(x) for x in groups]
    k = np.repeat(ks, heights).astype(np.int32)
    widths = np.repeat([x.shape[1] // _TILE for x in padded], heights)
    owner = np.repeat(np.arange(len(k), dtype=np.int32), widths)  # The row of each tile.

    find = functools.partial(_kth, owner=owner, k=k)
    kth = lax.platform_dependent(
        tiles,
        cpu=functools.partial(find, bits=1),
        default=functools.partial(find, bits=4),  # A launch costs more than 15 comparisons.
    )
    first = _before(widths) * _WORD  # The first word of each row.
    words, starts = _chosen(tiles, kth, owner, first, k)
    word, bit = _ones_at(words, starts, int(k.sum()))
    indices = (word - take(jnp.asarray(first[owner]), lax.div(word, np.int32(_WORD)))) * _WORD + bit
    parts = lax.split(
        xla.materialized_indices(indices),
        [height * k for height, k in zip(heights, ks, strict=True)],
    )
    return [part.reshape(height, -1) for part, height in zip(parts, heights, strict=True)]


def _kth(tiles: jax.Array, owner: np.ndarray, k: np.ndarray, bits: int) -> jax.Array:
    """The k-th largest key of each row, found from its top, `bits` bits to a pass."""
    digits = np.arange(1, 2**bits, dtype=tiles.dtype)

    def enough(low: jax.Array) -> jax.Array:
        counts = (tiles >= take(low, owner)[:, None, None]).sum((1, 2), dtype=jnp.int32)
        return jax.ops.segment_sum(counts, owner, len(k), indices_are_sorted=True) >= k

    def refine(known: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        trials = known[None] | (digits << shift)[:, None]
        return jnp.where(jax.vmap(enough)(trials), trials, known[None]).max(axis=0), None

    shifts = jnp.array([*range(8 * tiles.dtype.itemsize - 1 - bits, 0, -bits), 0], tiles.dtype)
    return lax.scan(refine, jnp.zeros_like(tiles[: len(k), 0, 0]), shifts)[0]


def _chosen(
    tiles: jax.Array, kth: jax.Array, owner: np.ndarray, first: np.ndarray, k: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """The chosen entries as a mask packed into words, and how many come before each word."""
    spread = lambda per_row: jnp.repeat(take(per_row, owner), _WORD)
    bound = take(kth, owner)[:, None, None]
    masks = jnp.stack([_packed(tiles > bound), _packed(tiles == bound)])
    (above, ties), counts = masks, _ones(masks)
    ends = jnp.cumsum(counts, axis=1, dtype=jnp.int32)
    starts = ends - counts
    base, top = starts[:, first], ends[0, np.append(first[1:], len(above)) - 1]

    wanted = spread(k - (top - base[0]) + base[1]) - starts[1]  # Ties still needed at each word.
    lowest = (np.uint32(1) << _nth_one(ties, wanted).astype(jnp.uint32)) - 1
    words = above | jnp.where(wanted >= counts[1], ties, ties & lowest)
    offset = spread(_before(k) - base[0] - base[1])
    return words, offset + starts[0] + starts[1] + jnp.minimum(wanted, 0)


def _packed(mask: jax.Array) -> jax.Array:
    bits = np.uint32(1) << np.arange(_WORD, dtype=np.uint32)
    return jnp.where(mask, bits[None, None], 0).sum(axis=2, dtype=jnp.uint32).ravel()


def _ones_at(words: jax.Array, starts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The word and the bit of each one in a packed mask, given how many come before each word."""
    turns = jnp.zeros(count, jnp.int32).at[starts[1:]].add(1, mode="drop")
    word = jnp.cumsum(turns, dtype=jnp.int32)
    rank = jnp.arange(count, dtype=jnp.int32) - take(starts, word)
    return word, _nth_one(take(words, word), rank)


def _nth_one(words: jax.Array, rank: jax.Array) -> jax.Array:
    """The place of the one that has `rank` ones below it."""
    place = jnp.zeros_like(words)
    for width in (16, 8, 4, 2, 1):
        below = (np.uint32(1) << (place + width)) - 1
        place = jnp.where(_ones(words & below) <= rank, place + width, place)
    return place.astype(jnp.int32)


def _ones(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def _before(counts: np.ndarray) -> np.ndarray:
    return (np.cumsum(counts) - counts).astype(np.int32)
