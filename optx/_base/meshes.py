"""Read and change how an array is sharded over a mesh.

JAX has two kinds of mesh axes. Sharding over an explicit axis is part of an array's type, so it is
visible under `jit`, and is changed with `reshard`. Sharding over an automatic axis is chosen by
XLA, is not visible under `jit`, and can only be constrained.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from optx._base.trees import Tree, is_none

# For each axis of an array, the mesh axes that split it. So `P("a", None)` is `(("a",), ())`. One
# sharding can be written as several `PartitionSpec`s, but has only one layout.
Layout = tuple[tuple[str, ...], ...]


def named_sharding(x: Any) -> NamedSharding | None:
    """The sharding of an array or a shape, or None if it is on no mesh.

    The sharding of a traced array shows only the explicit axes.
    """
    sharding = jax.typeof(x).sharding if isinstance(x, Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def layout_of(x: Any) -> Layout:
    """The layout of an array or a shape. One that is on no mesh counts as replicated."""
    sharding = named_sharding(x)
    return layout_from(sharding.spec if sharding else PartitionSpec(), np.ndim(x))


def layout_from(spec: PartitionSpec, rank: int) -> Layout:
    """`spec` as a layout, padded with unsplit axes up to `rank`."""
    axes = lambda entry: (entry,) if isinstance(entry, str) else tuple(entry or ())
    return (*map(axes, spec), *[()] * (rank - len(spec)))


def within(layout: Layout, axes: Collection[str]) -> Layout:
    """`layout` with only the mesh axes in `axes`, so that it is replicated over all others."""
    return tuple(tuple(axis for axis in mesh_axes if axis in axes) for mesh_axes in layout)


def spec_of(layout: Layout) -> PartitionSpec:
    """The shortest `PartitionSpec` for a layout."""
    entries = [mesh_axes[0] if len(mesh_axes) == 1 else mesh_axes or None for mesh_axes in layout]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def shard_count(mesh: Any, axes: Collection[str]) -> int:
    """The number of shards of an array axis that is split over these mesh axes."""
    return math.prod(mesh.shape[axis] for axis in axes)


def explicit_axes(x: Any) -> set[str]:
    """The explicit mesh axes that split `x`."""
    sharding = named_sharding(x)
    if not (sharding and sharding.mesh.explicit_axes):
        return set()
    return {axis for mesh_axes in layout_of(x) for axis in mesh_axes} & {
        *sharding.mesh.explicit_axes
    }


def split_like(x: jax.Array, other: Any) -> jax.Array:
    """`x`, sharded like `other` if `other` is split over the same explicit axes and more.

    Each device then only drops a part of what it holds, so no data moves between devices.
    """
    if explicit_axes(x) < explicit_axes(other):
        return jax.sharding.reshard(x, named_sharding(other))
    return x


def constrained(x: jax.Array, sharding: Any) -> jax.Array:
    """Constrain a traced `x` to `sharding` along the automatic axes of its mesh, if it has any."""
    if not (isinstance(sharding, NamedSharding) and (axes := sharding.mesh.auto_axes)):
        return x
    return jax.lax.with_sharding_constraint(x, _restricted(sharding, axes, x))


def all_constrained(tree: Tree, shardings: Tree) -> Tree:
    """Apply `constrained` to each leaf of `tree` other than None. `shardings` may be None too."""
    each = lambda x, sharding: None if x is None else constrained(x, sharding)
    return tree if shardings is None else jax.tree.map(each, tree, shardings, is_leaf=is_none)


def typed(x: jax.Array, sharding: Any) -> jax.Array:
    """Reshard `x` to `sharding` along the explicit axes of its mesh, which changes its type."""
    if not (isinstance(sharding, NamedSharding) and (axes := sharding.mesh.explicit_axes)):
        return x
    return jax.sharding.reshard(x, _restricted(sharding, axes, x))


def _restricted(sharding: NamedSharding, axes: Collection[str], x: Any) -> NamedSharding:
    """`sharding` for the array `x`, with only the mesh axes in `axes`."""
    layout = within(layout_from(sharding.spec, np.ndim(x)), axes)
    return NamedSharding(sharding.mesh, spec_of(layout))


def with_automatic_axes(fn: Callable[..., Tree], *args: Tree) -> Tree:
    """`fn(*args)`, for an `fn` whose result has the shapes of its last argument.

    On an explicit mesh, XLA is left to choose the shardings inside `fn`, and the result gets those
    of that argument.
    """
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, args[-1])
    for sharding in jax.tree.leaves(shardings):
        if axes := sharding.mesh.explicit_axes:
            on_mesh = lambda x, mesh=sharding.mesh: NamedSharding(mesh, x.spec)
            out = jax.tree.map(on_mesh, shardings)
            return jax.sharding.auto_axes(fn, axes=axes, out_sharding=out)(*args)  # pyright: ignore
    return fn(*args)


def fetched(x: Any) -> np.ndarray:
    """`x` as a NumPy array. If several processes hold parts of it, they must all call this."""
    if (sharding := named_sharding(x)) and not x.is_fully_addressable:
        x = jax.device_put(x, sharding.update(spec=PartitionSpec()))
    return np.asarray(x)


def on_host(x: Any) -> Any:
    """`x` as a NumPy array if this process holds all of it, and otherwise `x` unchanged.

    A NumPy array can be combined with arrays on any devices, unlike one that is committed to some.
    """
    return jax.device_get(x) if getattr(x, "is_fully_addressable", False) else x


def on_device(x: Any) -> Any:
    """`x` in device memory, since arithmetic cannot read host memory such as `pinned_host`."""
    space = jax.memory.Space
    is_in_host_memory = isinstance(x, jax.Array) and jax.typeof(x).memory_space == space.Host
    return jax.device_put(x, space.Device) if is_in_host_memory else x


def fitted(sharding: Any, shape: tuple[int, ...]) -> Any:
    """`sharding`, but replicated along each axis of `shape` that it does not divide evenly."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    pairs = list(zip(shape, layout_from(sharding.spec, len(shape)), strict=True))
    layout = tuple(() if n % shard_count(sharding.mesh, axes) else axes for n, axes in pairs)
    fits = layout == tuple(axes for _, axes in pairs)
    return sharding if fits else sharding.update(spec=spec_of(layout))


def placed(value: Any, like: Any) -> jax.Array:
    """A copy of `value` with the dtype of `like`, and with its sharding if the shapes are equal."""
    if getattr(like, "committed", False) and np.shape(value) == like.shape:
        return jax.device_put(jnp.array(value, like.dtype), like.sharding)
    return jnp.array(value, jax.dtypes.result_type(like))
