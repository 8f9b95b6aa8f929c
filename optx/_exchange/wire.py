"""Wire formats, which pack the entries that a worker sends into one message of uint32 words."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._exchange.packed_wire import Packed
from optx._exchange.sparse import SparseGrad

_PAGE_BITS = 16
_LOW = np.uint32(2**_PAGE_BITS - 1)
_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)


class Wire(Protocol):
    """A format for some entries of a vector of length `size`, given in ascending order of index.

    The vector is several leaves laid end to end, and `ks` has the number of entries from each leaf.
    """

    def levels(self, values: jax.Array, heights: tuple[int, ...], words: Any = None) -> Any:
        """The magnitudes that `rounded` rounds to, with a column for each leaf.

        The result is None for a format that needs no levels. The matrix `values` holds the entries
        of all leaves, and `heights` has the number of its rows that belong to each leaf. If the
        packed mask `words` is given, only the entries that it marks are considered.
        """
        return None

    def rounded(self, values: jax.Array, levels: jax.Array | None) -> jax.Array:
        """The nearest values that this format represents exactly. Only those may be encoded."""
        ...

    def words(self, ks: tuple[int, ...], size: int, dtype: np.dtype) -> int:
        """The length of a message, in uint32 words."""
        ...

    def encode(self, sparse: SparseGrad, ks: tuple[int, ...], size: int) -> jax.Array:
        """The message for these entries, whose values must come from `rounded`."""
        ...

    def decode(
        self, message: jax.Array, ks: tuple[int, ...], size: int, dtype: np.dtype
    ) -> SparseGrad:
        """The entries that a message holds, with their values in `dtype`."""
        ...


class _Exact(Wire):
    """The indices, and then the bits of the values. For float32 this is `SparseGrad.encode`."""

    def rounded(self, values: jax.Array, levels: jax.Array | None) -> jax.Array:
        return values

    def words(self, ks: tuple[int, ...], size: int, dtype: np.dtype) -> int:
        return sum(ks) * (1 + dtype.itemsize // 4)

    def encode(self, sparse: SparseGrad, ks: tuple[int, ...], size: int) -> jax.Array:
        return jnp.concatenate([lax.bitcast_convert_type(x, jnp.uint32).ravel() for x in sparse])

    def decode(
        self, message: jax.Array, ks: tuple[int, ...], size: int, dtype: np.dtype
    ) -> SparseGrad:
        k = sum(ks)
        bits = message[k:] if dtype.itemsize == 4 else message[k:].reshape(k, 2)
        return SparseGrad(message[:k].astype(jnp.int32), lax.bitcast_convert_type(bits, dtype))


class _Compact(Wire):
    """One word for each entry, then a count of the entries in each page of 65536 positions.

    A word has a bfloat16 value in its upper half and the position within the page in its lower
    half. Indices ascend, so the counts tell which page each entry is in. bfloat16 has the range of
    float32, so the values need no scale.
    """

    def rounded(self, values: jax.Array, levels: jax.Array | None) -> jax.Array:
        return xla.rounded(jnp.clip(values, -_BFLOAT16_MAX, _BFLOAT16_MAX), jnp.bfloat16)

    def words(self, ks: tuple[int, ...], size: int, dtype: np.dtype) -> int:
        return sum(ks) + _pages(size)

    def encode(self, sparse: SparseGrad, ks: tuple[int, ...], size: int) -> jax.Array:
        bits = lax.bitcast_convert_type(sparse.values.astype(jnp.float32), jnp.uint32)
        entries = (bits & ~_LOW) | (sparse.indices.astype(jnp.uint32) & _LOW)
        counts = jnp.zeros(_pages(size), jnp.uint32).at[sparse.indices >> _PAGE_BITS].add(1)
        return jnp.concatenate([entries, counts])

    def decode(
        self, message: jax.Array, ks: tuple[int, ...], size: int, dtype: np.dtype
    ) -> SparseGrad:
        k = sum(ks)
        entries, counts = message[:k], message[k:].astype(jnp.int32)
        # Mark the entry at which each page starts. A running sum then gives the page numbers.
        page_starts = (
            jnp.zeros(k, jnp.int32).at[jnp.cumsum(counts, dtype=jnp.int32)].add(1, mode="drop")
        )
        pages = jnp.cumsum(page_starts, dtype=jnp.int32)
        indices = (pages << _PAGE_BITS) | (entries & _LOW).astype(jnp.int32)
        values = lax.bitcast_convert_type(entries & ~_LOW, jnp.float32)
        return SparseGrad(indices, values.astype(dtype))


def _pages(size: int) -> int:
    """The number of pages that cover a vector of this size."""
    return -(-size // 2**_PAGE_BITS)


WIRES: dict[str, Wire] = {"exact": _Exact(), "compact": _Compact(), "packed": Packed()}
