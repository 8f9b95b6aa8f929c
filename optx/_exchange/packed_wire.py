"""The packed wire format: two bits for each value, and Elias-Fano codes for the indices.

A value is a sign and a choice between two magnitudes, called levels. The levels are fitted to the
entries of each leaf separately.

An index is cut in two. Its low bits are sent as they are. The high parts ascend, so entry number i
can set bit `high + i` of a mask, and the receiver subtracts i from the position of the i-th set
bit. For k of n positions, that takes about 2 + log2(n / k) bits an index. With 2 low bits:

    index        1   6   7   13
    low          1   2   3   1
    high         0   1   1   3
    high + i     0   2   3   6      so the mask is 1 0 1 1 0 0 1

A message holds the two magnitudes of each leaf, then the mask, and then one field for each entry,
without gaps: its low bits, its choice of magnitude, and its sign.

Reference:
    Elias (1974), https://doi.org/10.1145/321812.321820.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import cast
from optx._exchange import bits
from optx._exchange.runs import in_runs, repeated
from optx._exchange.sparse import SparseGrad

_FITTING_ROUNDS = 3


class Packed:
    """The packed format. `wire.Wire` describes its methods."""

    def levels(self, values: jax.Array, heights: tuple[int, ...], words: Any = None) -> jax.Array:
        """Fit two levels to each leaf by Lloyd's algorithm.

        Each round sets each level to the mean of the magnitudes that are nearest to it.
        """
        spread = lambda per_leaf: repeated(per_leaf, heights)[:, None]

        def per_leaf(combine: Any, term: Callable[..., jax.Array], after: jax.Array) -> jax.Array:
            """Reduce `term(magnitudes, chosen)` over each leaf, without storing the terms.

            `after` is a value that the read is made to depend on. Without it, XLA would compute the
            magnitudes once for all the reductions, and keep them in memory.
            """
            x, mask = xla.unhoisted((values, words), after)
            chosen = True if mask is None else bits.unpacked(mask, x.size).reshape(x.shape)
            terms = term(jnp.where(chosen, jnp.abs(x), 0), jnp.broadcast_to(chosen, x.shape))
            runs = in_runs(xla.fused_reduction(combine, terms, 1), heights)
            reduce_rows = (
                jnp.max if combine is jnp.maximum else functools.partial(jnp.sum, dtype=terms.dtype)
            )
            return jnp.concatenate([reduce_rows(run, axis=1) for run in runs])

        def fitted(levels: jax.Array, is_first: jax.Array) -> tuple[jax.Array, None]:
            # The first round finds the mean of all entries, which both levels start from.
            cut = spread(jnp.where(is_first, -1, levels[0] / 2 + levels[1] / 2))
            count = per_leaf(jnp.add, lambda x, chosen: cast(chosen & (x > cut), jnp.int32), levels)
            # Dividing before summing keeps the sum finite, unless its rounding overflows. The
            # minimum with `largest` below corrects that case.
            share = lambda x, n: x / spread(jnp.maximum(n, 1).astype(x.dtype))
            high = per_leaf(jnp.add, lambda x, _: jnp.where(x > cut, share(x, count), 0), count)
            low = per_leaf(jnp.add, lambda x, _: jnp.where(x > cut, 0, share(x, k - count)), high)
            low, high = jnp.minimum(low, largest), jnp.minimum(high, largest)
            # A leaf with fewer than k non-zeros sends zeros too. Those must stay zero, or Adam
            # would take a full step where there has been no gradient.
            low = jnp.where((nonzeros < k) & ~is_first, 0, jnp.where(count == k, high, low))
            return jnp.stack([low, jnp.maximum(low, high)]), None

        largest = per_leaf(jnp.maximum, lambda x, _: x, values[0])
        nonzeros = per_leaf(jnp.add, lambda x, _: cast(x != 0, jnp.int32), largest)
        k = per_leaf(jnp.add, lambda _, chosen: cast(chosen, jnp.int32), nonzeros)
        is_first = jnp.asarray([True] + [False] * _FITTING_ROUNDS)
        return lax.scan(fitted, jnp.stack([largest] * 2), is_first)[0]

    def rounded(self, values: jax.Array, levels: jax.Array | None) -> jax.Array:
        assert levels is not None
        low, high = levels
        return jnp.copysign(jnp.where(jnp.abs(values) > low / 2 + high / 2, high, low), values)

    def words(self, ks: tuple[int, ...], size: int, dtype: np.dtype) -> int:
        return sum(_sections(ks, size, dtype))

    def encode(self, sparse: SparseGrad, ks: tuple[int, ...], size: int) -> jax.Array:
        k, width, indices = sum(ks), _low_bits(sum(ks), size), sparse.indices.astype(jnp.uint32)
        groups = in_runs(jnp.abs(sparse.values), ks)
        levels = jnp.concatenate([jnp.stack([x.min(axis=1), x.max(axis=1)], 1) for x in groups])
        is_high = jnp.concatenate([(x > x.min(axis=1, keepdims=True)).ravel() for x in groups])
        fields = (
            (indices & (2**width - 1))
            | (is_high.astype(jnp.uint32) << width)
            | (jnp.signbit(sparse.values).astype(jnp.uint32) << (width + 1))
        )
        places = (indices >> width) + jnp.arange(k, dtype=jnp.uint32)
        return jnp.concatenate(
            [
                lax.bitcast_convert_type(levels, jnp.uint32).ravel(),
                bits.with_bits_at(places, k + (size >> width)),
                bits.packed(fields[:, None] & _field_bits(width) != 0),
            ]
        )

    def decode(
        self, message: jax.Array, ks: tuple[int, ...], size: int, dtype: np.dtype
    ) -> SparseGrad:
        k, width = sum(ks), _low_bits(sum(ks), size)
        levels, mask, fields = lax.split(message, _sections(ks, size, dtype))
        fields = bits.unpacked(fields, k * (width + 2)).reshape(k, -1)
        fields = jnp.where(fields, _field_bits(width), 0).sum(axis=1, dtype=jnp.uint32)

        word, bit = bits.set_bits(mask, bits.counts_before(mask), k)
        high = word * bits.WORD + bit - jnp.arange(k, dtype=jnp.int32)
        indices = (high << width) | (fields & (2**width - 1)).astype(jnp.int32)

        levels = lax.bitcast_convert_type(levels.reshape(-1, 2, *[2] * (dtype.itemsize > 4)), dtype)
        is_high = (fields >> width) & 1 != 0
        sizes = jnp.where(is_high, repeated(levels[:, 1], ks), repeated(levels[:, 0], ks))
        return SparseGrad(indices, jnp.where(fields >> (width + 1) != 0, -sizes, sizes))


def _low_bits(k: int, size: int) -> int:
    """The number of low bits that makes the message shortest. A field must fit in a word."""
    return min(range(bits.WORD - 1), key=lambda width: k * width + (size >> width))


def _field_bits(width: int) -> np.ndarray:
    """The value of each bit of a field, which has `width` index bits, a level and a sign."""
    return np.uint32(1) << np.arange(width + 2, dtype=np.uint32)[None]


def _sections(ks: tuple[int, ...], size: int, dtype: np.dtype) -> list[int]:
    """The number of words for the magnitudes, for the mask and for the fields."""
    k, width = sum(ks), _low_bits(sum(ks), size)
    levels = 2 * len(ks) * dtype.itemsize // 4
    return [levels, bits.words_for(k + (size >> width)), bits.words_for(k * (width + 2))]
