"""Checks that a step makes on the host between calls, mostly without waiting for the device."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp


class Runs:
    """Counts the steps of each training run since the host last read its record of skips.

    Reading that record waits for the device, so it is done only once in `patience` steps. One step
    function may serve several runs in turn. A run is identified by the last leaf of what the step
    returned for it. An unknown run, such as one restored from a checkpoint, takes over the count of
    the latest call. All hosts make the same calls, so they all check, and stop, together.

    Attributes:
        latest: The count after the latest call.
        counts: The count of each run, by the `id` of its last leaf.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience, self.latest = patience, 0
        self.counts: dict[int, int] = {}

    def knows(self, leaves: list[Any]) -> bool:
        """Whether an earlier call of the step returned these leaves."""
        return id(leaves[-1]) in self.counts

    def is_check_due(self, leaves: list[Any], steps: int) -> bool:
        """Whether to read this run's record now. It also counts the `steps` of the coming call."""
        count = self.counts.pop(id(leaves[-1]), self.latest)
        is_due = self.patience is not None and count >= self.patience
        self.latest = steps + (0 if is_due else count)
        return is_due

    def remember(self, leaves: list[Any]) -> None:
        """Store the count for the leaves that the latest call returned, while they are alive."""
        self.counts[id(leaves[-1])] = self.latest
        weakref.finalize(leaves[-1], self.counts.pop, id(leaves[-1]), None)


def copy_aliased_arrays(donated: list[Any], others: list[Any], by_address: bool) -> list[Any]:
    """`donated`, with a copy in place of each array whose memory is used more than once.

    JAX cannot donate a buffer that appears twice in a call. An array is copied if it shares memory
    with one in `others`, or with an earlier one in `donated`.

    With `by_address`, arrays are compared by the addresses of their buffers, and otherwise by
    identity. Addresses also reveal distinct arrays that share memory, such as an array and its
    `device_put`. But reading an address may wait for the device, so callers ask for it only on the
    first call of a run.
    """

    def buffer_ids(x: Any) -> set[int]:
        if not (by_address and isinstance(x, jax.Array) and x.size):
            return {id(x)}
        return {shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}

    seen, result = set[int]().union(*map(buffer_ids, others)), []
    for x in donated:
        found = buffer_ids(x)
        is_aliased = isinstance(x, jax.Array) and not seen.isdisjoint(found)
        result.append(jnp.copy(x) if is_aliased else x)
        seen |= found
    return result
