"""Distribute a stack of matrices over a mesh, so that each device works on different whole ones.

On an automatic mesh a trace does not show how an array is split. So this module only gives sharding
constraints for the stack's first axis, which leave the rows and columns open, and XLA chooses the
collectives. To bound the memory, a large stack is processed in several turns.
"""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from optx._base.meshes import Layout

# The most entries that a device works on in one turn, unless a single matrix has more.
_MOST = 2**26

Axes = tuple[str, ...]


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


def dealt_out(fn: Callable[[jax.Array], jax.Array], stack: jax.Array, split: Axes) -> jax.Array:
    """`fn(stack)`, with the matrices of `stack` divided among the devices.

    `fn` must keep the shape, and treat each matrix independently. `split` has the mesh axes that
    are known to split the stack's first axis already.
    """
    (mesh, devices), count = _mesh_and_size(stack), len(stack)
    # The route is the list of shardings that the stack passes through. It adds one mesh axis at a
    # time to the stack's first axis, minor axes first. XLA turns each such step into an all-to-all,
    # but would gather the whole stack if several axes moved at once.
    axes = *split, *(axis for axis in mesh.auto_axes[::-1] if axis not in split and count > 1)
    open_axes = jax.P.UNCONSTRAINED, jax.P.UNCONSTRAINED
    route = [jax.P(axes[:n] or None, *open_axes) for n in range(len(split), len(axes))]

    def turn(x: jax.Array, route: list[Any]) -> jax.Array:
        """Reshard `x` along `route`, apply `fn`, and reshard the result back the same way."""
        if not route:
            return fn(x)
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, route[0]))
        y = lax.with_sharding_constraint(turn(x, route[1:]), NamedSharding(mesh, route[0]))
        return lying_like(y, x)

    route = [*route, jax.P(axes or None)] if devices > 1 else []
    turns = -(-count // _matrices_per_turn(stack))
    n_devices = math.prod(mesh.shape[axis] for axis in axes)
    # The stack is padded with zeros, so that each device gets equally many matrices in every turn.
    per_turn = -(-count // (turns * n_devices)) * n_devices
    x = jnp.pad(stack, ((0, turns * per_turn - count), (0, 0), (0, 0)))
    if turns == 1:
        return turn(x, route)[:count]
    run_turn = lambda i, x: x.at[:, i].set(turn(x[:, i], route))
    done = lax.fori_loop(0, turns, run_turn, x.reshape(per_turn, turns, *x.shape[1:]))
    return done.reshape(x.shape)[:count]


def lying_like(y: jax.Array, x: jax.Array) -> jax.Array:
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
    return max(_MOST // math.prod(x.shape[1:]), 1) * _mesh_and_size(x)[1]
