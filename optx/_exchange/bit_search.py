"""Find the k largest integers, or keys, in each of many rows, without sorting.

Take the row [5, 2, 7, 5, 1, 5] and k = 3. First `_kth` finds the k-th largest key, one bit at a
time from the top. It sets each bit in turn, and keeps it if at least k keys reach that value:

    trial       keys >= trial    bit     known so far
    0b100 = 4   5, 7, 5, 5       kept    0b100
    0b110 = 6   7                clear   0b100
    0b101 = 5   5, 7, 5, 5       kept    0b101 = 5

Then `_chosen` marks every key above 5, and fills the places that are left with the first ties. One
key is above, so two of the three ties are taken. Last, `set_bits` lists the marked indices:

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
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import take
from optx._exchange.bits import WORD, counts_before, nth_set_bit, packed, popcount, set_bits
from optx._exchange.runs import in_runs, repeated

_TILE = WORD * WORD  # Neither axis of a tile is longer than `xla.LONGEST_FUSED_AXIS`.


def search(groups: Sequence[jax.Array], ks: Sequence[int]) -> list[jax.Array]:
    """For each matrix of keys >= 0, the ascending indices of the k largest in each of its rows."""
    padded = [jnp.pad(x, ((0, 0), (0, -x.shape[1] % _TILE)), constant_values=-1) for x in groups]
    tiles = jnp.concatenate([x.reshape(-1, WORD, WORD) for x in padded])
    heights = [len(x) for x in groups]
    k = np.repeat(ks, heights).astype(np.int32)
    widths = np.repeat([x.shape[1] // _TILE for x in padded], heights)
    row_of = np.repeat(np.arange(len(k), dtype=np.int32), widths)  # The row of each tile.

    def reaching(threshold: jax.Array) -> jax.Array:
        counts = (tiles >= take(threshold, row_of)[:, None, None]).sum((1, 2), dtype=jnp.int32)
        return jax.ops.segment_sum(counts, row_of, len(k), indices_are_sorted=True)

    find = functools.partial(_kth, reaching, k)
    kth = lax.platform_dependent(
        jnp.zeros_like(tiles[: len(k), 0, 0]),
        cpu=functools.partial(find, bits=1),
        # On a GPU, another kernel launch costs more than trying 15 values in one pass.
        default=functools.partial(find, bits=4),
    )
    first_word = _exclusive_cumsum(widths) * WORD  # The number of each row's first word.
    words, starts = _chosen(tiles, kth, row_of, first_word, k)
    word, bit = set_bits(words, starts, int(k.sum()))
    # Words are numbered across all rows, so subtract the row's first word to get an index in it.
    row_start = take(jnp.asarray(first_word[row_of]), lax.div(word, np.int32(WORD)))
    indices = (word - row_start) * WORD + bit
    parts = lax.split(
        xla.materialized_indices(indices),
        [height * k for height, k in zip(heights, ks, strict=True)],
    )
    return [part.reshape(height, -1) for part, height in zip(parts, heights, strict=True)]


@jax.jit(static_argnums=1)
def search_in_place(x: jax.Array, widths: tuple[int, ...], k: jax.Array) -> jax.Array:
    """Mark the k largest magnitudes in each part of `x`, a matrix with 32 floats in each row.

    The parts lie one after another, and `widths` has the number of rows in each. The result is a
    packed mask, with one word for each row of `x`. This function is slower than `search`, but it
    copies nothing, and `k` may be traced.
    """
    spread = functools.partial(repeated, counts=widths)

    def count_per_part(words: jax.Array) -> jax.Array:
        runs = in_runs(popcount(words), widths)
        return jnp.concatenate([run.sum(1, dtype=jnp.int32) for run in runs])

    def reaching(threshold: jax.Array) -> jax.Array:
        return count_per_part(
            packed(keys(xla.unhoisted(x, threshold)) >= spread(threshold)[:, None])
        )

    # Each pass finds only one bit. With several trials in a pass, a GPU would store a mask for
    # each.
    bound = spread(_kth(reaching, k, jnp.zeros_like(keys(x[: len(k), 0])), bits=1))[:, None]
    above, ties = packed(keys(x) > bound), packed(keys(x) == bound)
    ties_before = counts_before(ties)
    # `wanted` is the number of ties that a part still needs when it gets to each word.
    ties_before_part = ties_before[_exclusive_cumsum(np.array(widths))]
    wanted = spread(ties_before_part - count_per_part(above) + k) - ties_before
    return above | _lowest(ties, wanted)


def keys(x: jax.Array) -> jax.Array:
    """The bits of `x` without the sign, as integers, which sort as the magnitudes do.

    Integers also tell subnormals apart, which a comparison of floats may treat as zero.
    """
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return bits & np.iinfo(bits.dtype).max


def _kth(
    reaching: Callable[[jax.Array], jax.Array], k: Any, zeros: jax.Array, bits: int
) -> jax.Array:
    """The k-th largest key of each row. Each pass finds its next `bits` bits, from the top.

    `reaching` counts the keys of each row that are at least that row's threshold.
    """
    digits = np.arange(1, 2**bits, dtype=zeros.dtype)

    def refine(known: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        trials = known[None] | (digits << shift)[:, None]
        enough = jax.vmap(lambda threshold: reaching(threshold) >= k)(trials)
        return jnp.where(enough, trials, known[None]).max(axis=0), None

    # The sign bit is skipped. The last pass may try known bits again, which does no harm.
    shifts = jnp.array([*range(8 * zeros.dtype.itemsize - 1 - bits, 0, -bits), 0], zeros.dtype)
    return lax.scan(refine, zeros, shifts)[0]


def _chosen(
    tiles: jax.Array, kth: jax.Array, row_of: np.ndarray, first_word: np.ndarray, k: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """The mask of chosen entries, packed into words, and the number chosen before each word.

    `row_of` is the row of each tile, and `first_word` is the first word of each row.
    """
    spread = lambda per_row: jnp.repeat(take(per_row, row_of), WORD)
    bound = take(kth, row_of)[:, None, None]
    masks = jnp.stack([packed(tiles > bound), packed(tiles == bound)])
    (above, ties), counts = masks, popcount(masks)
    # These counts run on across rows. Index 0 counts the keys above the k-th, and 1 the ties.
    # `base` is both counts at the start of each row, and `top` is the first count at its end.
    ends = jnp.cumsum(counts, axis=1, dtype=jnp.int32)
    starts = ends - counts
    base, top = starts[:, first_word], ends[0, np.r_[first_word[1:], len(above)] - 1]

    # The number of ties that the row still needs when it gets to each word. A word gives all its
    # ties, or only the lowest `wanted`. Once that is negative, it counts the ties passed over.
    wanted = spread(k - (top - base[0]) + base[1]) - starts[1]
    words = above | _lowest(ties, wanted)
    offset = spread(_exclusive_cumsum(k) - base[0] - base[1])
    return words, offset + starts[0] + starts[1] + jnp.minimum(wanted, 0)


def _lowest(words: jax.Array, count: jax.Array) -> jax.Array:
    """Each word with only its lowest `count` set bits."""
    below = (np.uint32(1) << nth_set_bit(words, count).astype(jnp.uint32)) - 1
    return jnp.where(count >= popcount(words), words, words & below)


def _exclusive_cumsum(counts: np.ndarray) -> np.ndarray:
    """For each count, the sum of the counts before it."""
    return (np.cumsum(counts) - counts).astype(np.int32)
