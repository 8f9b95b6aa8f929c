"""`dgc_traffic`, which counts the bytes that a step of `dgc` puts on the network."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from optx._base.checks import Check
from optx._base.numerics import wide_dtype
from optx._base.trees import Tree, trainable
from optx._exchange.mean import buckets
from optx.transforms._dgc.compression import Compression


class Traffic(NamedTuple):
    """The bytes of gradient that one worker moves in one update.

    Attributes:
        sent: The bytes that the worker hands to the collectives, for compressed and small leaves.
        received: The bytes that reach the worker over a ring. It passes as many on, so this is the
            load on each direction of its link.
        dense_sent: What `sent` would be without compression, in float32 or wider.
        dense_received: What `received` would be without compression.
        payload: The part of `sent` that is for the compressed leaves.
        dense_payload: The part of `dense_sent` that is for those leaves.
    """

    sent: int
    received: int
    dense_sent: int
    dense_received: int
    payload: int
    dense_payload: int


def dgc_traffic(
    params: Tree,
    workers: int,
    *,
    sparsity: float | Sequence[float] = (0.999,),
    min_size: int = 16384,
    wire: Literal["exact", "compact", "packed"] = "exact",
) -> Traffic:
    """Count the bytes that a worker sends and receives in one update, with `dgc` and without.

    Use it to see what compression would save before you train. It needs only shapes and dtypes.

    The count leaves out protocol headers, and the few bytes for each leaf that a chain exchanges so
    that all workers skip the same steps. Under `local_steps`, the figures are for a whole round of
    local steps.

    Args:
        params: The parameters, as arrays or `jax.ShapeDtypeStruct`s. Put None in place of frozen
            leaves, which are not sent.
        workers: The number of workers. With more workers each receives more messages, until a dense
            mean is cheaper and `dgc` switches to that.
        sparsity: One sparsity, or a ramp as for `dgc`. Only the last phase of a ramp is counted.
        min_size: As for `dgc`.
        wire: As for `dgc`.

    Returns:
        A NamedTuple of byte counts. `sent` is what the worker hands to the collectives, and
        `received` is what reaches it over a ring. `dense_sent` and `dense_received` are the same
        without compression. `payload` and `dense_payload` are the parts of `sent` and `dense_sent`
        that are for the compressed leaves.

    Examples:
        >>> traffic = optx.dgc_traffic(jnp.zeros((1000, 1000)), workers=4, sparsity=0.999)
        >>> traffic.sent, traffic.received, traffic.dense_received
        (8000, 24000, 6000000)
    """
    check = Check("dgc_traffic")
    workers = check.integer("workers", workers, 1, 4)
    compression = Compression.checked(check.call, sparsity, min_size, wire)
    params = trainable(params)
    compressed = compression.compressed(params)
    compressor = compression.compressor(compression.ramp[-1])
    gathered = reduced = 0
    for bucket in buckets(compressed):
        if compressor and (size := compressor.gathered_bytes(bucket, workers)):
            gathered += size
        else:
            reduced += bucket.size * bucket.dtype.itemsize

    dense, large = _bytes(params), _bytes(list(compressed.values()))
    # On a ring, an all-reduce is a reduce-scatter and then an all-gather.
    all_reduce = lambda size: 2 * (workers - 1) * size // workers
    return Traffic(
        sent=gathered + reduced + dense - large,
        received=(workers - 1) * gathered + all_reduce(reduced + dense - large),
        dense_sent=dense,
        dense_received=all_reduce(dense),
        payload=gathered + reduced,
        dense_payload=large,
    )


def _bytes(tree: Tree) -> int:
    return sum(int(np.size(x)) * wide_dtype(x).itemsize for x in jax.tree.leaves(tree))
