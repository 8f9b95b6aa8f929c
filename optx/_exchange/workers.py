"""Collectives over the workers of a named axis, and which leaves of a state differ among them."""

import abc
from typing import Any, NamedTuple

import jax
from jax import lax

from optx._base.numerics import varying_axes
from optx._base.trees import Tree, find, map_found


class PerWorkerState(abc.ABC):
    """A state in which the workers may differ. Each such NamedTuple is registered as a subclass."""

    @abc.abstractmethod
    def per_worker_leaves(self) -> Any:
        """A tree of bools like this state, true where workers differ. None if they cannot."""


def per_worker(state: Any) -> Tree:
    """Find the leaves of an optimizer state that hold different values on each worker.

    Most of a state is the same on all workers. These parts are not:

    - the buffers of the leaves that `dgc(axis_name=...)` compresses;
    - the running mean of an `accumulate` around such a `dgc`;
    - the whole inner state under `local_steps`.

    Use the result to write the specs of your own `shard_map` or the axes of a `vmap`, or to know
    what each process must save.

    Args:
        state: An optimizer state. Only its structure is read.

    Returns:
        A tree of bools with the structure of `state`, which is true where the workers differ.

    Examples:
        >>> tx = optx.dgc(min_size=4, axis_name="workers")
        >>> marks = optx.per_worker(tx.init({"b": jnp.ones(2), "w": jnp.ones(4)}))
        >>> marks.count, marks.u
        (False, {'b': False, 'w': True})
    """
    if hasattr(state, "init"):
        raise TypeError("per_worker: got a transform. Pass its state, from tx.init(params).")
    return map_found(
        lambda node: node.per_worker_leaves() or node, PerWorkerState, tree_of(False, state)
    )


def tree_of(mark: bool, tree: Tree) -> Tree:
    """A tree like `tree`, with `mark` at every leaf."""
    return jax.tree.map(lambda _: mark, tree)


def workers_differ(state: Any) -> bool:
    """Whether `state` belongs to a transform that takes a different gradient on each worker."""
    return any(node.per_worker_leaves() for node in find(state, PerWorkerState))


class Workers(NamedTuple):
    """The workers along a named axis of a `shard_map` or a `vmap`.

    With no axis there is a single worker, and nothing is exchanged.
    """

    axis: str | None = None
    size: int = 1
    # Whether JAX's types track which values vary across workers, as under
    # `shard_map(check_vma=True)`.
    typed: bool = False
    # Whether the axis belongs to a `vmap`, which tracks such values too, but not in their types.
    vmapped: bool = False

    @classmethod
    def along(cls, call: str, axis: str | None) -> "Workers":
        """The workers along `axis`. Raise, in the name of `call`, if that axis is not bound."""
        if axis is None:
            return cls()
        try:
            size = lax.axis_size(axis)
        except NameError:
            raise ValueError(
                f"{call}: axis_name={axis!r} is unbound here. Step it through optx.data_parallel, "
                f"or inside a shard_map or vmap over an axis named {axis!r}. For one worker, leave "
                "axis_name out."
            ) from None
        typed = axis in varying_axes(lax.axis_index(axis))
        return cls(axis, size, typed, axis not in jax.sharding.get_abstract_mesh().manual_axes)

    @property
    def alone(self) -> bool:
        """Whether collectives can be left out.

        Even for one worker, a collective is needed to mark a value as the same on all workers, if
        JAX tracks that.
        """
        return self.size == 1 and not (self.typed or self.vmapped)

    def number(self) -> jax.Array | None:
        """The number of this worker, or None if it is the only one."""
        return None if self.alone else lax.axis_index(str(self.axis))

    def shares(self, x: jax.Array) -> bool:
        """Whether the type of `x` says that all workers hold the same value."""
        return self.typed and self.axis not in varying_axes(x)

    def as_varying(self, tree: Tree) -> Tree:
        """Mark every leaf of `tree` as varying across workers, if JAX's types track that."""
        mark = lambda x: lax.pcast(x, str(self.axis), to="varying") if self.shares(x) else x
        return jax.tree.map(mark, tree)

    def mean(self, x: jax.Array) -> jax.Array:
        """The workers' mean. It divides before it sums, so that finite values cannot overflow."""
        return x if self.alone else lax.psum(self.as_varying(x / self.size), self.axis)

    def any(self, flags: jax.Array) -> jax.Array:
        """For each flag, whether it is true on any worker."""
        return flags if self.alone else self.mean(flags.astype("float32")) > 0

    def gather(self, x: jax.Array) -> jax.Array:
        """Every worker's `x`, stacked on a new first axis and typed as the same on all workers."""
        if self.alone:
            return x[None]
        return lax.all_gather(
            self.as_varying(x), self.axis, to="invarying" if self.typed else "varying"
        )
