"""Make the shardings of the state, the gradients and the parameters agree."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from optx._base.meshes import explicit_axes, split_like
from optx._base.trees import Tree
from optx._storage.slots import by_key, slots


def split_like_state(state: Any, given: Tree, trees: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
    """The trees, with each leaf split as finely as its state is on an explicit mesh.

    Each device then steps only the slice that it has the state for. On an automatic mesh, XLA
    works that out by itself.
    """
    if not any(map(explicit_axes, jax.tree.leaves(state))):
        return trees
    arrays = by_key(given)
    for slot in slots(state, given):
        key = slot.param
        if key is not None and key in arrays and np.shape(arrays[key]) == np.shape(slot.array):
            arrays[key] = max(arrays[key], slot.array, key=lambda x: len(explicit_axes(x)))
    finest = jax.tree.structure(given).unflatten(arrays.values())
    grads, params = (None if t is None else jax.tree.map(split_like, t, finest) for t in trees)
    return grads, params


def on_mesh_of(params: Tree, state: Any) -> Any:
    """`state`, with its counters and other unsharded arrays replicated over the parameters' mesh.

    A step would put them there anyway, so the state then has the same shardings on every step.
    """
    concrete = lambda x: isinstance(x, jax.Array) and not isinstance(x, Tracer)
    on_mesh = lambda x: concrete(x) and isinstance(x.sharding, NamedSharding)
    meshes = {x.sharding.mesh for x in jax.tree.leaves(params) if on_mesh(x)}
    if len(meshes) != 1:
        return state
    replicated = NamedSharding(meshes.pop(), PartitionSpec())
    place = lambda x: jax.device_put(x, replicated) if concrete(x) and not on_mesh(x) else x
    return jax.tree.map(place, state)
