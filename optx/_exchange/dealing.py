"""Distribute a stack of matrices over a mesh, so that each device works on different whole ones.

On an automatic mesh a trace does not show how an array is split. So this module only gives sharding
constraints for the stack's first axis, which leave the rows and columns open, and XLA chooses the
collectives. To bound the memory, a large stack is processed in several turns.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.sharding import NamedSharding

from optx._base.meshes import (
    Layout,
    constrained,
    explicit_axes,
    named_sharding,
    shard_count,
    spec_of,
    typed,
)

# The most entries that a device works on in one turn, unless a single matrix has more.
_MAX_ENTRIES_PER_TURN = 2**26

Axes = tuple[str, ...]
T = TypeVar("T")


def stacks(batches: list[jax.Array], layouts: list[Layout]) -> Iterator[list[int]]:
    """Group the batches that can be stacked, and yield the positions of each group.

    A batch has the shape (count, rows, columns), and `layouts` has what is known of the sharding of
    each. The batches of a group have matrices of one shape, dtype and layout, and together fit in
    one turn. A batch whose first axis is sharded stays alone, since stacking would move its data.
    """
    alike = collections.defaultdict(list)
    for i, x in enumerate(batches):
        alike[i if layouts[i][0] else (x.shape[1:], x.dtype, layouts[i])].append(i)
    for members in alike.values():
        stack, count = [], 0
        for i in members:
            if stack and count + len(batches[i]) > _matrices_per_turn(batches[i]):
                yield stack
                stack, count = [], 0
            stack.append(i)
            count += len(batches[i])
        yield stack


def dealt_out(fn: Callable[[T], T], stack: T, split: Axes) -> T:
    """`fn(stack)`, with the matrices of `stack` divided among the devices.

    `stack` is an array, or a tree of arrays whose first axes count the same matrices. `fn` must
    keep the shapes, and treat each matrix independently. `split` has the mesh axes that are known
    to split the first axis already.
    """
    largest = max(jax.tree.leaves(stack), key=lambda x: x.size)
    (mesh, devices), count = _mesh_and_size(largest), len(largest)
    axes = *split, *(axis for axis in mesh.auto_axes[::-1] if axis not in split and count > 1)
    route = [*_route(axes, len(split)), jax.P(axes or None)] if devices > 1 else []

    def turn(x: T, route: list[Any]) -> T:
        """Reshard `x` along `route`, apply `fn`, and reshard the result back the same way."""
        if not route:
            return fn(x)
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, route[0]))
        y = lax.with_sharding_constraint(turn(x, route[1:]), NamedSharding(mesh, route[0]))
        return jax.tree.map(sharded_like, y, x)

    turns = -(-count // _matrices_per_turn(largest))
    n_devices = math.prod(mesh.shape[axis] for axis in axes)
    # The stack is padded with zeros, so that each device gets equally many matrices in every turn.
    per_turn = -(-count // (turns * n_devices)) * n_devices
    padded = jax.tree.map(
        lambda x: jnp.pad(x, ((0, turns * per_turn - count), (0, 0), (0, 0))), stack
    )
    if turns == 1:
        return jax.tree.map(lambda x: x[:count], turn(padded, route))

    def run_turn(i: jax.Array, whole: T) -> T:
        done = turn(jax.tree.map(lambda x: x[:, i], whole), route)
        return jax.tree.map(lambda x, y: x.at[:, i].set(y), whole, done)

    by_turn = jax.tree.map(lambda x: x.reshape(per_turn, turns, *x.shape[1:]), padded)
    done = lax.fori_loop(0, turns, run_turn, by_turn)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], done)


def _route(axes: Axes, start: int) -> list[Any]:
    """The shardings that a stack passes through before its first axis is split over all `axes`.

    Each adds one mesh axis to the first `start`. XLA turns each such step into an all-to-all, but
    would gather the whole stack if several axes moved at once.
    """
    open_axes = jax.P.UNCONSTRAINED, jax.P.UNCONSTRAINED
    return [jax.P(axes[:n] or None, *open_axes) for n in range(start, len(axes))]


def dealt_layout(shape: tuple[int, ...], mesh: Any, axes: Sequence[str]) -> Layout:
    """Where a stack lies that stays dealt out over `axes` between steps, as SOAP's state does.

    An array cannot be sharded unevenly. So a mesh axis that does not divide the number of matrices
    splits their rows or columns instead, and if it divides none of these, it splits nothing.
    """
    layout: list[tuple[str, ...]] = [()] * len(shape)
    for axis in reversed(axes):
        divides = (i for i in (-3, -2, -1) if shape[i] % shard_count(mesh, (*layout[i], axis)) == 0)
        if (i := next(divides, None)) is not None:
            layout[i] += (axis,)
    return tuple(layout)


def axes_over_matrices(stack: jax.Array, unused: Collection[str]) -> Axes:
    """The mesh axes that split the first axis of a stack that lies as `dealt_layout` says."""
    mesh, _ = _mesh_and_size(stack)
    return dealt_layout(stack.shape, mesh, [x for x in mesh.auto_axes if x not in unused])[0]


def made_dealt(make: Callable[[], T], params: list[Any]) -> T:
    """The stacks that `make` returns, dealt out over the mesh of `params` as they are made."""
    param = params[0]
    if (sharding := named_sharding(param)) is None:
        return make()
    mesh = sharding.mesh
    usable = {*mesh.auto_axes, *mesh.explicit_axes}
    if isinstance(param, Tracer):
        # A `vmap` may have spread its runs over any explicit axis that splits no parameter.
        usable = set(mesh.auto_axes).union(*map(explicit_axes, params))
    axes = [axis for axis in mesh.axis_names if axis in usable]

    def dealt(x: jax.Array) -> jax.Array:
        target = NamedSharding(mesh, spec_of(dealt_layout(x.shape, mesh, axes)))
        return constrained(typed(x, target), target)

    # The unused argument tells `jit` which devices to run on.
    return jax.jit(lambda _: jax.tree.map(dealt, make()), keep_unused=True)(param)


def with_dealt_state(
    fn: Callable[[jax.Array, T], tuple[jax.Array, T]],
    batches: list[jax.Array],
    state: T,
    unused: Collection[str],
) -> tuple[list[jax.Array], T]:
    """`fn(stack, state)`, for a state that lies as `dealt_layout` says and so does not move.

    The stack is made of `batches`, and is sent to where the state lies. `fn` returns a stack of the
    same shape, which is sent back and cut into batches again, and the new state. `unused` has the
    mesh axes over which the state is known not to be dealt out.
    """
    stack, (mesh, devices) = jnp.concatenate(batches), _mesh_and_size(batches[0])
    usable = [axis for axis in mesh.auto_axes if axis not in unused]
    if devices == 1 or not usable:
        result, state = fn(stack, state)
        return list(lax.split(result, [len(x) for x in batches])), state

    def in_place(x: jax.Array) -> jax.Array:
        spec = spec_of(dealt_layout(x.shape, mesh, usable))
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    stops = []
    for spec in _route(axes_over_matrices(stack, unused), 0):
        stack = lax.with_sharding_constraint(stack, NamedSharding(mesh, spec))
        stops.append((spec, stack))
    result, state = jax.tree.map(in_place, fn(in_place(stack), jax.tree.map(in_place, state)))
    for spec, before in reversed(stops):
        result = sharded_like(
            lax.with_sharding_constraint(result, NamedSharding(mesh, spec)), before
        )
    parts = lax.split(result, [len(x) for x in batches])
    return list(map(sharded_like, parts, batches)), state


def sharded_like(y: jax.Array, x: jax.Array) -> jax.Array:
    """`y`, with the sharding of `x`, even if the trace does not show that sharding.

    XLA gives the operands of a select the same sharding. It then removes this select, whose
    condition is constant.
    """
    return jnp.where(False, x, y) if _mesh_and_size(x)[1] > 1 else y


def _mesh_and_size(x: jax.Array) -> tuple[Any, int]:
    """The mesh to deal `x` out over, and the number of devices along its automatic axes."""
    mesh = jax.typeof(x).sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    return mesh, math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def _matrices_per_turn(x: jax.Array) -> int:
    """How many matrices of the batch `x` all devices together work on in one turn."""
    return max(_MAX_ENTRIES_PER_TURN // math.prod(x.shape[1:]), 1) * _mesh_and_size(x)[1]
