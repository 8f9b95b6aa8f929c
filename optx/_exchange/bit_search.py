"""Find the k largest integers, or keys, in each of many rows, without sorting.

Take the row [5, 2, 7, 5, 1, 5] and k = 3. First `_kth` finds the k-th largest key, one bit at a
time from the top. It sets each bit in turn, and keeps it if at least k keys reach that value:

    trial       keys >= trial    bit     known so far
    0b100 = 4   5, 7, 5, 5       kept    0b100
    0b110 = 6   7                clear   0b100
    0b101 = 5   5, 7, 5, 5       kept    0b101 = 5

Then `_chosen` marks every key above 5, and fills the places that are left with the first ties. One
key is above, so two of the three ties are taken. Last, `_set_bits` lists the marked indices:

    index    0  1  2  3  4  5
    key      5  2  7  5  1  5
    above    .  .  x  .  .  .
    tie      x  .  .  x  .  x
    chosen   x  .  x  x  .  .    which gives [0, 2, 3]

Masks are packed into words of 32 bits. Each row is padded with -1 to whole tiles of 32 x 32 keys,
and all tiles are joined in one array, so that rows of any lengths share the same few kernels.

Examples:
    >>> search([jnp.array([[5, 2, 7, 5, 1, 5]])], [3])[0].tolist()
    [[0, 2, 3]]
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
    row_of = np.repeat(np.arange(len(k), dtype=np.int32), widths)  # The row that each tile is in.

    find = functools.partial(_kth, row_of=row_of, k=k)
    kth = lax.platform_dependent(
        tiles,
        cpu=functools.partial(find, bits=1),
        # On a GPU, another kernel launch costs more than trying 15 values in one pass.
        default=functools.partial(find, bits=4),
    )
    first = _exclusive_cumsum(widths) * _WORD  # The first word of each row.
    words, starts = _chosen(tiles, kth, row_of, first, k)
    word, bit = _set_bits(words, starts, int(k.sum()))
    # Words are numbered across all rows, so subtract the row's first word to get an index in it.
    indices = (
        word - take(jnp.asarray(first[row_of]), lax.div(word, np.int32(_WORD)))
    ) * _WORD + bit
    parts = lax.split(
        xla.materialized_indices(indices),
        [height * k for height, k in zip(heights, ks, strict=True)],
    )
    return [part.reshape(height, -1) for part, height in zip(parts, heights, strict=True)]


def _kth(tiles: jax.Array, row_of: np.ndarray, k: np.ndarray, bits: int) -> jax.Array:
    """The k-th largest key of each row. Each pass finds its next `bits` bits, from the top."""
    digits = np.arange(1, 2**bits, dtype=tiles.dtype)

    def enough(threshold: jax.Array) -> jax.Array:
        counts = (tiles >= take(threshold, row_of)[:, None, None]).sum((1, 2), dtype=jnp.int32)
        return jax.ops.segment_sum(counts, row_of, len(k), indices_are_sorted=True) >= k

    def refine(known: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        trials = known[None] | (digits << shift)[:, None]
        return jnp.where(jax.vmap(enough)(trials), trials, known[None]).max(axis=0), None

    # The sign bit is skipped. The last pass may try known bits again, which does no harm.
    shifts = jnp.array([*range(8 * tiles.dtype.itemsize - 1 - bits, 0, -bits), 0], tiles.dtype)
    return lax.scan(refine, jnp.zeros_like(tiles[: len(k), 0, 0]), shifts)[0]


def _chosen(
    tiles: jax.Array, kth: jax.Array, row_of: np.ndarray, first: np.ndarray, k: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """The mask of chosen entries, packed into words, and the number chosen before each word.

    `tile_row` is the row of each tile, and `first` is the first word of each row.
    """
    spread = lambda per_row: jnp.repeat(take(per_row, row_of), _WORD)
    bound = take(kth, row_of)[:, None, None]
    masks = jnp.stack([_packed(tiles > bound), _packed(tiles == bound)])
    (above, ties), counts = masks, _popcount(masks)
    # These counts run on across rows. Index 0 counts the keys above the k-th, and 1 the ties.
    # `base` is both counts at the start of each row, and `top` is the first count at its end.
    ends = jnp.cumsum(counts, axis=1, dtype=jnp.int32)
    starts = ends - counts
    base, top = starts[:, first], ends[0, np.append(first[1:], len(above)) - 1]

    # The number of ties that the row still needs when it gets to each word. A word gives all its
    # ties, or only the lowest `wanted`. Once that is negative, it counts the ties passed over.
    wanted = spread(k - (top - base[0]) + base[1]) - starts[1]
    lowest = (np.uint32(1) << _nth_set_bit(ties, wanted).astype(jnp.uint32)) - 1
    words = above | jnp.where(wanted >= counts[1], ties, ties & lowest)
    offset = spread(_exclusive_cumsum(k) - base[0] - base[1])
    return words, offset + starts[0] + starts[1] + jnp.minimum(wanted, 0)


def _packed(mask: jax.Array) -> jax.Array:
    """Pack the last axis of the boolean tiles into uint32 words, with the first entry in bit 0."""
    bits = np.uint32(1) << np.arange(_WORD, dtype=np.uint32)
    return jnp.where(mask, bits[None, None], 0).sum(axis=2, dtype=jnp.uint32).ravel()


def _set_bits(words: jax.Array, starts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The word and the position in it of each of the `count` set bits of a packed mask.

    `starts` is the number of set bits before each word.
    """
    # Mark where each word starts in the output. A running sum then gives the word numbers.
    word_starts = jnp.zeros(count, jnp.int32).at[starts[1:]].add(1, mode="drop")
    word = jnp.cumsum(word_starts, dtype=jnp.int32)
    rank = jnp.arange(count, dtype=jnp.int32) - take(starts, word)
    return word, _nth_set_bit(take(words, word), rank)


def _nth_set_bit(words: jax.Array, rank: jax.Array) -> jax.Array:
    """The position of set bit number `rank`, counted from 0 at the lowest, by binary search."""
    place = jnp.zeros_like(words)
    for width in (16, 8, 4, 2, 1):
        below = (np.uint32(1) << (place + width)) - 1
        place = jnp.where(_popcount(words & below) <= rank, place + width, place)
    return place.astype(jnp.int32)


def _popcount(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def _exclusive_cumsum(counts: np.ndarray) -> np.ndarray:
    return (np.cumsum(counts) - counts).astype(np.int32)
