"""What a compressor is: a way to exchange part of each worker's arrays, and keep the rest.

A compressor knows nothing of momentum, skipped steps, ramps, shards or small leaves. Its caller
sees to those, so a new one is a single file, like `largest_entries.py`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax

from optx._exchange.mean import Bucket, Table
from optx._exchange.workers import Workers


class Kept(NamedTuple):
    """What stays with a worker of one leaf."""

    residual: jax.Array  # The leaf minus what was sent of it.
    cleared: Callable[[jax.Array], jax.Array]  # Zeroes an array at the positions that were sent.


class Compressor(Protocol):
    """It must be hashable, and equal to another that has the same settings."""

    def rows(self, bucket: Bucket, workers: int) -> int:
        """The number of rows that `exchange` needs in its `room`."""
        ...

    def exchange(
        self, bucket: Bucket, leaves: list[jax.Array], room: Table, workers: Workers
    ) -> tuple[Table, list[Kept]]:
        """The workers' mean of what they send of the bucket's `leaves`, and what this one keeps.

        The mean has the shapes of `room`, and is best written over it, as by `room.filled`.
        """
        ...
