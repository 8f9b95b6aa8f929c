"""The packed wire format: two bits for each value, and Elias-Fano codes for the indices.

A value is a sign and a choice between two magnitudes, which each leaf fits to its own entries.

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

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._exchange import bits
from optx._exchange.runs import in_runs, repeated
from optx._exchange.sparse import SparseGrad

_FITTING_ROUNDS = 3


class Packed:
    def levels(self, values: jax.Array) -> jax.Array:
        """Lloyd's algorithm: each level is the mean of the magnitudes that are nearest to it."""
        sizes = jnp.abs(values)

        def mean_where(mask: jax.Array) -> jax.Array:
            # Dividing first keeps the sum finite, except for its rounding, which the limit undoes.
            count = jnp.maximum(mask.sum(dtype=jnp.int32), 1).astype(sizes.dtype)
            return jnp.minimum(jnp.where(mask, sizes / count, 0).sum(), sizes.max())

        low = high = mean_where(jnp.ones(sizes.shape, bool))
        for _ in range(_FITTING_ROUNDS):
            above = sizes > low / 2 + high / 2
            low, high = mean_where(~above), mean_where(above)
            # A leaf with fewer than k non-zeros sends zeros too. Those must stay zero, or Adam
            # would take a full step where there has been no gradient.
            low = jnp.where(sizes.min() == 0, 0, jnp.where(above.all(), high, low))
            high = jnp.maximum(low, high)
        return jnp.stack([low, high])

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
    return np.uint32(1) << np.arange(width + 2, dtype=np.uint32)[None]


def _sections(ks: tuple[int, ...], size: int, dtype: np.dtype) -> list[int]:
    """The number of words for the magnitudes, for the mask and for the fields."""
    k, width = sum(ks), _low_bits(sum(ks), size)
    levels = 2 * len(ks) * dtype.itemsize // 4
    return [levels, bits.words_for(k + (size >> width)), bits.words_for(k * (width + 2))]
