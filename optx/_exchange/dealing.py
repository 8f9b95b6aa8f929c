"""Deal matrices out over a mesh, so that each device works on whole ones and none is done twice.

On an automatic mesh a trace does not show how an array is split. So the route is given by sharding
constraints that leave the matrices' own axes open, and XLA fills in the collectives.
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

_MOST = 2**26  # The most entries that a device works on at once, unless one matrix has more.

Axes = tuple[str, ...]


def stacks(batches: list[jax.Array], layouts: list[Layout]) -> Iterator[list[int]]:
    """The positions of the batches to stack: of one shape, and no more than one turn takes.

    A batch has the shape (count, rows, columns). `layouts` has what is known of their shardings. A
    batch whose first axis is split stays by itself, since stacking would move it.
    """
    alike = collections.defaultdict(list)
    for i, x in enumerate(batches):
        alike[i if layouts[i][0] else (x.shape[1:], x.dtype, layouts[i])].append(i)
    for members in alike.values():
        stack, count = [], 0
        for i in members:
            if stack and count + len(batches[i]) > _in_a_turn(batches[i]):
                yield stack
                stack, count = [], 0
            stack.append(i)
            count += len(batches[i])
        yield stack


def dealt_out(fn: Callable[[jax.Array], jax.Array], stack: jax.Array, split: Axes) -> jax.Array:
    """`fn(stack)`, for an `fn` that keeps the shape and treats each matrix apart.

    `split` has the mesh axes that are known to split the stack's first axis already.
    """
    (mesh, devices), count = _devices(stack), len(stack)
    # The mesh axes move to the stack's first axis one at a time, and minor ones first. XLA makes an
    # all-to-all of each such move, but would gather the whole stack for several at once.
    axes = *split, *(axis for axis in mesh.auto_axes[::-1] if axis not in split and count > 1)
    open_axes = jax.P.UNCONSTRAINED, jax.P.UNCONSTRAINED
    route = [jax.P(axes[:n] or None, *open_axes) for n in range(len(split), len(axes))]

    def turn(x: jax.Array, route: list[Any]) -> jax.Array:
        if not route:
            return fn(x)
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, route[0]))
        y = lax.with_sharding_constraint(turn(x, route[1:]), NamedSharding(mesh, route[0]))
        return lying_like(y, x)

    route = [*route, jax.P(axes or None)] if devices > 1 else []
    turns, ways = -(-count // _in_a_turn(stack)), math.prod(mesh.shape[axis] for axis in axes)
    each = -(-count // (turns * ways)) * ways
    x = jnp.pad(stack, ((0, turns * each - count), (0, 0), (0, 0)))
    if turns == 1:
        return turn(x, route)[:count]
    in_place = lambda i, x: x.at[:, i].set(turn(x[:, i], route))
    done = lax.fori_loop(0, turns, in_place, x.reshape(each, turns, *x.shape[1:]))
    return done.reshape(x.shape)[:count]


def lying_like(y: jax.Array, x: jax.Array) -> jax.Array:
    """`y`, sharded like `x`. XLA shards a select's operands alike, and then drops this select."""
    return jnp.where(False, x, y) if _devices(x)[1] > 1 else y


def _devices(x: jax.Array) -> tuple[Any, int]:
    """The mesh to deal `x` out over, and the number of devices along its automatic axes."""
    mesh = jax.typeof(x).sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    return mesh, math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def _in_a_turn(x: jax.Array) -> int:
    return max(_MOST // math.prod(x.shape[1:]), 1) * _devices(x)[1]
