"""What a step of `dgc` puts on the network."""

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
        sent: What it hands to the collectives: its payload, and its small leaves.
        received: What reaches it over a ring. It passes as much on, so this is the load on each
            direction of its link.
        dense_sent: `sent` without compression, in float32 or wider.
        dense_received: `received` without compression.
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

    It leaves out protocol headers, and the few bytes per leaf that a chain exchanges so that all
    workers skip the same steps. Under `local_steps`, an update is a whole round.

    Args:
        params: Arrays or `jax.ShapeDtypeStruct`s. Put None for frozen leaves, which are not sent.
        workers: The number of workers. Each receives more as this grows, until a dense mean is
            cheaper and `dgc` switches to that.
        sparsity: The sparsity of one phase, or a ramp, of which the last phase is counted.
        min_size: As for `dgc`.
        wire: As for `dgc`.

    Returns:
        A NamedTuple of integers: `sent`, `received`, `dense_sent`, `dense_received`, and, for the
        compressed leaves alone, `payload` and `dense_payload`.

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
