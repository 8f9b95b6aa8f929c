"""What the core knows of `accumulate`, which collects a window of micro-batches for each update."""

import abc
from typing import Any

import jax

from optx._base.trees import Tree, find, map_found


class Accumulator(abc.ABC):
    """The methods of the state of `accumulate`. That NamedTuple is registered as a subclass."""

    pending: jax.Array  # The number of good micro-batches since the last update.

    @abc.abstractmethod
    def emptied(self, after: Any, flag: jax.Array) -> Any:
        """This state, with its window emptied if `flag` is true and `after` has closed it."""

    @abc.abstractmethod
    def progress(self) -> str:
        """A sentence for `explain` on the updates that the micro-batches have made."""


def accumulators_in(state: Tree) -> list[Accumulator]:
    """The states of `accumulate` within `state`, without those that lie inside another."""
    return find(state, Accumulator)


def without_closed_windows(old: Any, new: Any, drop: jax.Array) -> Any:
    """`old`, in which the windows that are closed in `new` are emptied if `drop` is true.

    Suppose that a window's mean makes a stage fail. Restoring `old` as it is would keep the
    micro-batches that caused the failure, and every later attempt to close the window could fail
    too.
    """
    return map_found(lambda before, after: before.emptied(after, drop), Accumulator, old, new)
