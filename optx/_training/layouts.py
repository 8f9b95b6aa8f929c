"""Work out where each array of a state should lie, from where the parameters do.

Only shapes and paths are read, so this serves any library's state.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding

from optx._base.meshes import (
    Layout,
    layout_of,
    named_sharding,
    shard_count,
    spec_of,
)
from optx._base.trees import Tree, leaf_name, trainable
from optx._storage.blocks import MIN_SIZE
from optx._storage.slots import Key, by_key, slots

Shape = tuple[int, ...]


def shardings_of_state(
    call: str, state: Any, params: Tree, spread_over: str | None, mesh: Any = None
) -> Any:
    """A sharding for each leaf of `state`, from those of the arrays or shapes in `params`."""
    mesh = mesh or _mesh_of(call, params)
    if spread_over is not None and spread_over not in getattr(mesh, "axis_names", ()):
        raise ValueError(
            f"{call}: spread_over is {spread_over!r}, but the parameters' mesh has the axes "
            f"{getattr(mesh, 'axis_names', ())}. Put them on a mesh with jax.device_put, and name "
            "one of its axes."
        )
    if mesh is None:
        return _in_memory(
            state, params, [_one_device(call, params) for _ in jax.tree.leaves(state)]
        )
    params = trainable(params)
    layouts = {key: layout_of(x) for key, x in by_key(params).items()}
    if spread_over is not None:
        shapes = {key: np.shape(x) for key, x in by_key(params).items()}
        layouts = {k: spread(shapes[k], x, mesh, spread_over) for k, x in layouts.items()}
    found = state_layouts(state, params, layouts, mesh)
    return _in_memory(state, params, [NamedSharding(mesh, spec_of(layout)) for layout in found])


def spread_sharding(param: Any, axis: str | None) -> NamedSharding | None:
    """The sharding of a parameter's moments if the state is spread over `axis`. None off a mesh."""
    if axis is None or not (sharding := named_sharding(param)):
        return named_sharding(param)
    return sharding.update(spec=spec_of(spread(param.shape, layout_of(param), sharding.mesh, axis)))


def state_layouts(
    state: Any, params: Tree, layouts: Mapping[Key, Layout], mesh: Any
) -> list[Layout]:
    """A layout for each leaf of `state`, given that of each parameter."""
    shapes, found = {key: np.shape(x) for key, x in by_key(params).items()}, []
    for slot in slots(state, params):
        shape = np.shape(slot.array)
        if slot.param in shapes:
            layout = _following(shape, shapes[slot.param], layouts[slot.param])
        else:
            # A state may hold its arrays in a list, with nothing but their shapes to go by.
            alike = {layouts[key] for key in shapes if shapes[key] == shape}
            is_clear = len(alike) == 1 and math.prod(shape) >= MIN_SIZE
            layout = alike.pop() if is_clear else ((),) * len(shape)
        # The scales of an int8 moment have its axes, but one of them is shorter.
        for x in jax.tree.leaves(slot.node):
            sizes = zip(np.shape(x), layout, strict=True)
            found.append(tuple(() if n % shard_count(mesh, axes) else axes for n, axes in sizes))
    return found


def spread(shape: Shape, layout: Layout, mesh: Any, axis: str) -> Layout:
    """`layout`, also split over `axis`, on the first axis of the array that divides evenly."""
    if any(axis in own for own in layout):
        return layout
    # On an explicit mesh, an axis that is split two ways could not meet its gradient's.
    free = [i for i, own in enumerate(layout) if not own]
    for i in free + ([] if mesh.explicit_axes else list(range(len(shape)))):
        if shape[i] % shard_count(mesh, (*layout[i], axis)) == 0:
            return (*layout[:i], (*layout[i], axis), *layout[i + 1 :])
    return layout


def _following(shape: Shape, param: Shape, layout: Layout) -> Layout:
    """The layout of an array that belongs to a parameter. What is in doubt is replicated."""
    extra = len(shape) - len(param)
    if extra >= 0:  # Leading axes may count workers, or the past steps of L-BFGS.
        return ((),) * extra + layout if shape[extra:] == param else ((),) * len(shape)
    # Some axes were summed away, as in Adafactor's factors.
    kept = itertools.combinations(range(len(param)), len(shape))
    fitting = {
        tuple(layout[i] for i in own) for own in kept if tuple(param[i] for i in own) == shape
    }
    return fitting.pop() if len(fitting) == 1 else ((),) * len(shape)


def _in_memory(state: Any, params: Tree, shardings: list[Any]) -> Any:
    """`shardings` in the tree of `state`, in a host's memory where an array or its parameter is."""
    sharding = lambda x: None if isinstance(x, Tracer) else getattr(x, "sharding", None)
    away = lambda x: (own := getattr(sharding(x), "memory_kind", None)) != "device" and own
    of_params = {key: away(x) for key, x in by_key(params).items()}
    pairs = ((x, slot.param) for slot in slots(state, params) for x in jax.tree.leaves(slot.node))
    kinds = [away(x) or (key is not None and of_params.get(key)) for x, key in pairs]
    moved = (
        to.with_memory_kind(own) if own else to for to, own in zip(shardings, kinds, strict=True)
    )
    return jax.tree.structure(state).unflatten(moved)


def _mesh_of(call: str, params: Tree) -> Any:
    """The one mesh that the parameters are on, or else that of `jax.set_mesh`, or None."""
    first = None
    for path, x in jax.tree.leaves_with_path(params):
        if not (sharding := named_sharding(x)):
            continue
        if isinstance(x, Tracer) and sharding.mesh.auto_axes:
            raise TypeError(
                f"{call}: under jit, an automatic mesh does not show how the parameters "
                "are sharded. Call it outside, with arrays or with shapes that have a sharding."
            )
        first = first or (path, sharding.mesh)
        if sharding.mesh != first[1]:
            raise ValueError(
                f"{call}: {leaf_name(path)} and {leaf_name(first[0])} are on different "
                "meshes. Put all parameters on one."
            )
    if first and isinstance(first[1], jax.sharding.Mesh):
        return first[1]
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(params)):
        return first and first[1]
    # Shapes from `jax.eval_shape` name a mesh without its devices, which Orbax needs.
    current = jax.sharding.get_mesh()
    fits = not current.empty and (not first or current.abstract_mesh == first[1])
    return current if fits else first and first[1]


def _one_device(call: str, params: Tree) -> Any:
    for x in jax.tree.leaves(params):
        if not isinstance(x, Tracer) and (sharding := getattr(x, "sharding", None)):
            return sharding
    raise ValueError(
        f"{call}: no parameter has a sharding. Pass arrays, or shapes such as "
        "jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))."
    )
