"""Sparse gradients, and the selection that makes them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from optx._base.checks import Check
from optx._base.numerics import take
from optx._exchange.top_k import largest

MAX_SIZE = 2**31 - 1024  # Indices are int32, and the selection pads to whole tiles.


class SparseGrad(NamedTuple):
    """Some entries of an array, given by their positions and their values.

    `top_k_magnitude` and `dgc_step` return this form.

    Attributes:
        indices: int32 positions in the flattened array. A negative index marks an unused slot,
            whose value is ignored.
        values: The signed values at those positions.

    Examples:
        >>> sparse = optx.SparseGrad(jnp.array([3, 0]), jnp.array([-2.0, 1.0]))
        >>> optx.SparseGrad.decode(sparse.encode()).to_dense((2, 2)).tolist()
        [[1.0, 0.0], [0.0, -2.0]]
    """

    indices: jax.Array
    values: jax.Array

    def to_dense(self, shape: int | Sequence[int]) -> jax.Array:
        """Write the entries into an array of zeros. The values at a repeated index add up.

        An index past the end raises an error. Under `jit` the indices cannot be checked, so such an
        entry is dropped instead.

        Args:
            shape: The shape of the array that the entries came from.

        Returns:
            An array of that shape, in the dtype of `values`.
        """
        call = "SparseGrad.to_dense"
        indices, values = _checked(call, self)
        size = math.prod(np.atleast_1d(shape).tolist())
        check_size(call, "shape", size)
        if not isinstance(indices, Tracer) and (top := np.asarray(indices).max(initial=-1)) >= size:
            raise ValueError(
                f"{call}: index {top} is outside shape {shape}, which has {size} entries. "
                "Pass the shape of the array that the entries came from."
            )
        slots = jnp.zeros(size, values.dtype).at[indices]
        return slots.add(values, mode="drop", wrap_negative_indices=False).reshape(shape)

    def encode(self) -> jax.Array:
        """Pack the entries into one array, in Paddle's format.

        Returns:
            For k entries, a float32 array of length 2k. Its first half holds the bits of the int32
            indices, and its second half holds the values.
        """
        indices, values = _checked("SparseGrad.encode", self)
        if values.dtype.itemsize > 4:
            raise TypeError(
                f"SparseGrad.encode: the slots are float32, which would round {values.dtype} "
                "values. If that is fine, cast the values first."
            )
        # Concatenate as integers. Read as floats, small indices are subnormal and may be flushed to
        # zero.
        bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
        words = jnp.concatenate([indices.astype(jnp.int32), bits], axis=-1)
        return lax.bitcast_convert_type(words, jnp.float32)

    @classmethod
    def decode(cls, buffer: jax.Array) -> "SparseGrad":
        """Unpack an array that `encode` made.

        Args:
            buffer: A float32 array whose last axis has length 2k. It may have leading axes, such as
                one for the workers.

        Returns:
            A `SparseGrad` of k entries, whose fields keep the leading axes.
        """
        dtype, shape = getattr(buffer, "dtype", type(buffer).__name__), np.shape(buffer)
        if dtype != np.float32 or not shape or shape[-1] % 2:
            raise ValueError(
                "SparseGrad.decode: buffer must be float32, with a last axis of even length, got "
                f"{dtype}{list(shape)}. Pass what SparseGrad.encode() returned."
            )
        indices, bits = jnp.split(lax.bitcast_convert_type(buffer, jnp.int32), 2, axis=-1)
        return cls(indices, lax.bitcast_convert_type(bits, jnp.float32))


def top_k_magnitude(x: jax.Array, k: int) -> SparseGrad:
    """Select exactly the `k` entries of `x` that are largest in magnitude, without sorting.

    If magnitudes are equal, the entries that come first in `x` are taken. NaN counts as larger than
    inf. The running time does not depend on the values.

    Args:
        x: A real floating array of any shape.
        k: The number of entries to select, from 1 to `x.size`. It must be a Python integer, not a
            traced value.

    Returns:
        A `SparseGrad` with the `k` positions in the flattened `x`, and the values there. Do not
        rely on their order.

    Examples:
        >>> top = optx.top_k_magnitude(jnp.array([[1.0, -5.0], [3.0, 0.0]]), 2)
        >>> top.to_dense((2, 2)).tolist()
        [[0.0, -5.0], [3.0, 0.0]]
    """
    check_real("top_k_magnitude", "x", x)
    return _top_k(x, check_k("top_k_magnitude", k, x.size))


@jax.jit(static_argnums=1)
def _top_k(x: jax.Array, k: int) -> SparseGrad:
    indices = largest([[x.ravel()]], (k,))[0][0]
    return SparseGrad(indices, take(x.ravel(), indices))


def check_real(call: str, name: str, x: Any) -> None:
    """Raise unless `x` is a real floating array that entries can be selected from."""
    dtype = getattr(x, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            f"{call}: {name} must be a real floating array, got {dtype or type(x).__name__}. "
            f"Try jnp.asarray({name}, jnp.float32), or the real and imaginary parts stacked."
        )
    check_size(call, name, x.size)
    check_unsharded(call, name, x)


def check_unsharded(call: str, name: str, x: Any) -> None:
    """Raise if the type of `x` says that it is split over devices."""
    if isinstance(x, jax.Array) and any(spec := jax.typeof(x).sharding.spec):
        raise ValueError(
            f"{call}: {name} is sharded as {spec}, but the selection needs it whole on each "
            "device. Replicate it, or call this inside shard_map to select from each shard."
        )


def check_size(call: str, name: str, size: int) -> None:
    """Raise if an array of this size is too large for int32 indices."""
    if size > MAX_SIZE:
        raise ValueError(
            f"{call}: {name} has {size} entries, too many for int32 indices. "
            f"Split it into arrays of {MAX_SIZE} entries at most."
        )


def check_k(call: str, k: Any, size: int) -> int:
    """`k` as an int. Raise unless it is a plain integer from 1 to `size`."""
    fault = Check(call).fault
    if not isinstance(k, numbers.Integral) or isinstance(k, bool):
        raise TypeError(fault("k", "a plain integer", k, "an int, which under jit must be static"))
    if not 1 <= int(k) <= size:
        good = "max(1, round(size * density))" if size else "an array that is not empty"
        raise ValueError(fault("k", f"from 1 to the array's size, {size}", k, good))
    return int(k)


def _checked(call: str, sparse: SparseGrad) -> SparseGrad:
    """`sparse` with JAX arrays as its fields. Raise if their dtypes or shapes are wrong."""
    indices, values = map(jnp.asarray, sparse)
    fits = jnp.issubdtype(indices.dtype, jnp.integer) and jnp.issubdtype(values.dtype, jnp.floating)
    if not fits or indices.shape != values.shape or not indices.ndim:
        raise ValueError(
            f"{call}: needs integer indices and floating values of one shape, such as [k], got "
            f"{indices.dtype}{list(indices.shape)} and {values.dtype}{list(values.shape)}."
        )
    return SparseGrad(indices, values)
