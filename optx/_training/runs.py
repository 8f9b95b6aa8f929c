"""What a step remembers on the host from call to call. None of it makes the host wait."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp


class Runs:
    """Counts the steps of each run since the host last looked at its record of skips.

    One step may serve several runs in turn. A run is known by the last array that the step returned
    for it. One that is not known, as after a restore, takes over the count of the latest call. All
    hosts make the same calls, so they all look, and stop, together.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience, self.latest = patience, 0
        self.counts: dict[int, int] = {}

    def knows(self, leaves: list[Any]) -> bool:
        return id(leaves[-1]) in self.counts

    def is_check_due(self, leaves: list[Any], steps: int) -> bool:
        """Whether to look at this run now, before a call that takes so many more steps."""
        count = self.counts.pop(id(leaves[-1]), self.latest)
        is_check_due = self.patience is not None and count >= self.patience
        self.latest = steps + (0 if is_check_due else count)
        return is_check_due

    def remember(self, leaves: list[Any]) -> None:
        """Remember the run that the latest call has returned."""
        self.counts[id(leaves[-1])] = self.latest
        weakref.finalize(leaves[-1], self.counts.pop, id(leaves[-1]), None)


def copy_aliased_arrays(donated: list[Any], others: list[Any], by_address: bool) -> list[Any]:
    """`donated`, with a copy for each further use of an array, which JAX could not donate.

    Different arrays can share memory too, as those do that `device_put` makes of one. Reading the
    address may wait for the device, so it is done only for a run that is not known yet.
    """

    def marks(x: Any) -> set[int]:
        if not (by_address and isinstance(x, jax.Array) and x.size):
            return {id(x)}
        return {shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}

    seen, result = set[int]().union(*map(marks, others)), []
    for x in donated:
        is_again = not seen.isdisjoint(found := marks(x)) and isinstance(x, jax.Array)
        result.append(jnp.copy(x) if is_again else x)
        seen |= found
    return result
