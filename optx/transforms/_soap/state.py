"""The state of `soap`, in which all matrices of one shape lie in one stack.

A stack can be sharded along its first axis, so that one device holds all the state of a matrix.
With stacks, the compiled program also grows with the number of shapes, and not with the number of
leaves.
"""

import collections
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import boxed_like, without_boxes
from optx._base.conversion import Conversion
from optx._base.meshes import on_host, placed
from optx._base.state_classes import state_class
from optx._base.trees import Tree
from optx._storage.moments import load, nearest


@state_class(
    averages=("mu", "nu"),
    mirrors=("left", "right", "left_basis", "right_basis"),
    squares=("nu",),
    set_by=dict.fromkeys(["left", "right", "left_basis", "right_basis"], "max_size"),
    is_dealt=True,
)
class SoapStack(NamedTuple):
    """The state of all matrices of one shape. The first axis of each array counts the matrices.

    Attributes:
        mu: Adam's first moment of the rotated gradient.
        nu: Its second moment.
        left: The running average of G G^T. None if the rows are not rotated.
        right: The running average of G^T G. None if the columns are not rotated.
        left_basis: Orthonormal columns that follow the eigenvectors of `left`.
        right_basis: The same for `right`.
    """

    mu: jax.Array
    nu: jax.Array
    left: jax.Array | None
    right: jax.Array | None
    left_basis: jax.Array | None
    right_basis: jax.Array | None


def stack_name(rows: int, columns: int, dtype: Any) -> str:
    return f"{rows}x{columns} {np.dtype(dtype).name}"


class Member(NamedTuple):
    """A leaf that lies in a stack: its lengths along the axes of its batch, rows and columns."""

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    bits: int  # The width of its moments.

    def encoded(self) -> jax.Array:
        """This tuple as one vector of integers, which a state can hold."""
        lengths = *self.batch, *self.rows, *self.columns
        return jnp.array([self.bits, len(self.batch), len(self.rows), *lengths], jnp.int32)

    @classmethod
    def decoded(cls, array: Any) -> "Member":
        bits, batch_rank, row_rank, *lengths = np.asarray(array).tolist()
        rest = lengths[batch_rank:]
        return cls(tuple(lengths[:batch_rank]), (*rest[:row_rank],), (*rest[row_rank:],), bits)

    @property
    def stack(self) -> str:
        return stack_name(math.prod(self.rows), math.prod(self.columns), f"float{self.bits}")

    def shape_of(self, field: str) -> tuple[int, ...]:
        """The shape of this leaf's part of a field of `SoapStack`, with no axes merged."""
        rows = self.columns if field.startswith("right") else self.rows
        columns = self.rows if field.startswith("left") else self.columns
        return *self.batch, *rows, *columns


def _unstacked(state: "SoapState") -> "SoapByLeaf":
    """`state`, with each stack taken apart into the arrays of its leaves."""
    state = without_boxes(state)
    encoded, structure = jax.tree.flatten(state.members)
    members = list(map(Member.decoded, encoded))

    def taken_apart(field: str) -> Tree:
        stored = {name: getattr(stack, field) for name, stack in state.stacks.items()}
        arrays = {name: x if x is None else on_host(load(x)) for name, x in stored.items()}
        starts, parts = collections.Counter[str](), []
        for member in members:
            array, start = arrays[member.stack], starts[member.stack]
            starts[member.stack] = end = start + math.prod(member.batch)
            parts.append(
                None if array is None else array[start:end].reshape(member.shape_of(field))
            )
        return structure.unflatten(parts)

    return SoapByLeaf(state.count, state.mu, state.nu, *map(taken_apart, SoapStack._fields))


def _stacked(by_leaf: "SoapByLeaf", fresh: "SoapState") -> "SoapState":
    """The reverse of `_unstacked`, with the formats, the shardings and the boxes of `fresh`."""
    bare = without_boxes(fresh)
    encoded, structure = jax.tree.flatten(bare.members)
    names = [Member.decoded(x).stack for x in encoded]

    def joined(name: str, tree: Tree, like: Any) -> Any:
        if like is None:
            return None
        parts = (
            x
            for stack, x in zip(names, structure.flatten_up_to(tree), strict=True)
            if stack == name
        )
        shape = jax.tree.leaves(like)[0].shape
        value = jnp.concatenate([on_host(x).reshape(-1, *shape[1:]) for x in parts])
        return jax.tree.map(placed, nearest(value, jax.tree.map(on_host, like)), like)

    stacks = {
        name: SoapStack(*(joined(name, *pair) for pair in zip(by_leaf[3:], stack, strict=True)))
        for name, stack in bare.stacks.items()
    }
    return boxed_like(fresh, SoapState(*by_leaf[:3], stacks, bare.members))


@state_class(
    Conversion(unpack=_unstacked),
    count="count",
    averages=("mu", "nu"),
    mirrors=("members",),
    squares=("nu",),
    set_by={"stacks": "axes or max_size", "members": "axes or max_size"},
)
class SoapState(NamedTuple):
    """The state of `soap`.

    Attributes:
        count: The number of updates so far.
        mu: Adam's first moment for the leaves that are not rotated, and None at the others.
        nu: Their second moment.
        stacks: The state of the matrices, by `stack_name`. Leaves come in the order of the tree.
        members: An encoded `Member` for each leaf that lies in a stack. It never changes. From it,
            `convert_state` can take the stacks apart without the transform that made them.
    """

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: Tree
    nu: Tree
    stacks: dict[str, SoapStack]
    members: Tree


@state_class(
    Conversion(pack=_stacked),
    count="count",
    averages=("mu", "nu", "rotated_mu", "rotated_nu"),
    mirrors=("left", "right", "left_basis", "right_basis"),
    squares=("nu", "rotated_nu"),
)
class SoapByLeaf(NamedTuple):
    """A `SoapState` as `convert_state` matches it, with a tree in each field. It is never saved."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: Tree
    nu: Tree
    rotated_mu: Tree
    rotated_nu: Tree
    left: Tree
    right: Tree
    left_basis: Tree
    right_basis: Tree
