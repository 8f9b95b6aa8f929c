"""Where an array lies on a mesh, as one tuple of mesh axes for each of its own axes."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from optx._base.trees import Tree, is_none

# `P("a", None)` is `(("a",), ())`. Unlike a `PartitionSpec`, it has only one form.
Layout = tuple[tuple[str, ...], ...]


def named_sharding(x: Any) -> NamedSharding | None:
    """The sharding of an array or a shape, if it is on a mesh. Tracers show only explicit axes."""
    sharding = jax.typeof(x).sharding if isinstance(x, Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def layout_of(x: Any) -> Layout:
    sharding = named_sharding(x)
    return layout_from(sharding.spec if sharding else PartitionSpec(), np.ndim(x))


def layout_from(spec: PartitionSpec, rank: int) -> Layout:
    axes = lambda entry: (entry,) if isinstance(entry, str) else tuple(entry or ())
    return (*map(axes, spec), *[()] * (rank - len(spec)))


def within(layout: Layout, axes: Collection[str]) -> Layout:
    """`layout`, replicated over all mesh axes but `axes`."""
    return tuple(tuple(axis for axis in own if axis in axes) for own in layout)


def spec_of(layout: Layout) -> PartitionSpec:
    entries = [own[0] if len(own) == 1 else own or None for own in layout]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def shard_count(mesh: Any, axes: Collection[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def explicit_axes(x: Any) -> set[str]:
    """The explicit mesh axes that split `x`."""
    sharding = named_sharding(x)
    if not (sharding and sharding.mesh.explicit_axes):
        return set()
    return {axis for own in layout_of(x) for axis in own} & {*sharding.mesh.explicit_axes}


def split_like(x: jax.Array, other: Any) -> jax.Array:
    """`x`, sharded like `other` if that is split over more explicit axes. No data moves."""
    if explicit_axes(x) < explicit_axes(other):
        return jax.sharding.reshard(x, named_sharding(other))
    return x


def constrained(x: jax.Array, sharding: Any) -> jax.Array:
    """A traced `x`, held to `sharding` along the automatic axes of its mesh, if there are any."""
    if not (isinstance(sharding, NamedSharding) and (axes := sharding.mesh.auto_axes)):
        return x
    return jax.lax.with_sharding_constraint(x, _along(sharding, axes, x))


def all_constrained(tree: Tree, shardings: Tree) -> Tree:
    """`constrained` for each leaf of a tree that may have gaps. `shardings` may be None."""
    each = lambda x, sharding: None if x is None else constrained(x, sharding)
    return tree if shardings is None else jax.tree.map(each, tree, shardings, is_leaf=is_none)


def typed(x: jax.Array, sharding: Any) -> jax.Array:
    """A traced `x`, moved to `sharding` along the explicit axes, which then shows in its type."""
    if not (isinstance(sharding, NamedSharding) and (axes := sharding.mesh.explicit_axes)):
        return x
    return jax.sharding.reshard(x, _along(sharding, axes, x))


def _along(sharding: NamedSharding, axes: Collection[str], x: Any) -> NamedSharding:
    layout = within(layout_from(sharding.spec, np.ndim(x)), axes)
    return NamedSharding(sharding.mesh, spec_of(layout))


def fetched(x: Any) -> np.ndarray:
    """`x` on the host. If other processes hold a part of it, all of them must call this."""
    if (sharding := named_sharding(x)) and not x.is_fully_addressable:
        x = jax.device_put(x, sharding.update(spec=PartitionSpec()))
    return np.asarray(x)


def on_host(x: Any) -> Any:
    """`x`, off its devices if they are all this process's, so that it can go to any others."""
    return jax.device_get(x) if getattr(x, "is_fully_addressable", False) else x


def on_device(x: Any) -> Any:
    """`x` where arithmetic can read it, if it lies in a host's memory such as `pinned_host`."""
    space = jax.memory.Space
    is_away = isinstance(x, jax.Array) and jax.typeof(x).memory_space == space.Host
    return jax.device_put(x, space.Device) if is_away else x


def fitted(sharding: Any, shape: tuple[int, ...]) -> Any:
    """`sharding`, replicated along any axis of `shape` that it does not divide."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    pairs = list(zip(shape, layout_from(sharding.spec, len(shape)), strict=True))
    layout = tuple(() if n % shard_count(sharding.mesh, own) else own for n, own in pairs)
    fits = layout == tuple(own for _, own in pairs)
    return sharding if fits else sharding.update(spec=spec_of(layout))


def placed(value: Any, like: Any) -> jax.Array:
    """A copy of `value` with the dtype of `like`, and with its sharding if the shapes are equal."""
    if getattr(like, "committed", False) and np.shape(value) == like.shape:
        return jax.device_put(jnp.array(value, like.dtype), like.sharding)
    return jnp.array(value, jax.dtypes.result_type(like))
