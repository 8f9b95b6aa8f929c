"""Derive the sharding of each array of an optimizer state from that of the parameters.

Only shapes and paths are read, so this works for the state of any library.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding

from optx._base.fields import fields_of
from optx._base.meshes import (
    Layout,
    layout_of,
    named_sharding,
    shard_count,
    spec_of,
)
from optx._base.trees import Tree, leaf_name, trainable
from optx._exchange.dealing import dealt_layout
from optx._storage.blocks import MIN_SIZE
from optx._storage.slots import Key, by_key, slots

Shape = tuple[int, ...]


def shardings_of_state(
    call: str, state: Any, params: Tree, spread_over: str | None, mesh: Any = None
) -> Any:
    """A sharding for each leaf of `state`. `params` holds arrays, or shapes with shardings."""
    mesh = mesh or _mesh_of(call, params)
    if spread_over is not None and spread_over not in getattr(mesh, "axis_names", ()):
        raise ValueError(
            f"{call}: spread_over is {spread_over!r}, but the parameters' mesh has the axes "
            f"{getattr(mesh, 'axis_names', ())}. Put them on a mesh with jax.device_put, and name "
            "one of its axes."
        )
    if mesh is None:
        return _with_memory_kinds(
            state, params, [_one_device(call, params) for _ in jax.tree.leaves(state)]
        )
    params = trainable(params)
    layouts = {key: layout_of(x) for key, x in by_key(params).items()}
    if spread_over is not None:
        shapes = {key: np.shape(x) for key, x in by_key(params).items()}
        layouts = {k: spread(shapes[k], x, mesh, spread_over) for k, x in layouts.items()}
    found = state_layouts(state, params, layouts, mesh, mesh.axis_names)
    return _with_memory_kinds(
        state, params, [NamedSharding(mesh, spec_of(layout)) for layout in found]
    )


def spread_sharding(param: Any, axis: str | None) -> NamedSharding | None:
    """The sharding of a parameter's moments under `spread_over=axis`, or None without a mesh."""
    if axis is None or not (sharding := named_sharding(param)):
        return named_sharding(param)
    return sharding.update(spec=spec_of(spread(param.shape, layout_of(param), sharding.mesh, axis)))


def state_layouts(
    state: Any, params: Tree, layouts: Mapping[Key, Layout], mesh: Any, axes: Sequence[str]
) -> list[Layout]:
    """A layout for each leaf of `state`, given the layout of each parameter in `layouts`.

    Stacks of matrices are dealt out over the mesh axes in `axes`.
    """
    shapes, found = {key: np.shape(x) for key, x in by_key(params).items()}, []
    for slot in slots(state, params):
        shape = np.shape(slot.array)
        if fields_of(slot.owner[0]).is_dealt:
            layout = dealt_layout(shape, mesh, axes)
        elif slot.param in shapes:
            layout = _layout_from_param(shape, shapes[slot.param], layouts[slot.param])
        else:
            # This array has no known parameter, as when a state keeps its arrays in a list. If it
            # is large, and all parameters of its shape have the same layout, it gets that layout.
            alike = {layouts[key] for key in shapes if shapes[key] == shape}
            is_clear = len(alike) == 1 and math.prod(shape) >= MIN_SIZE
            layout = alike.pop() if is_clear else ((),) * len(shape)
        # An axis that does not divide evenly is replicated. This can happen to the scales of an
        # int8 moment, which have the same axes as the moment, but one of them shorter.
        for x in jax.tree.leaves(slot.node):
            sizes = zip(np.shape(x), layout, strict=True)
            found.append(tuple(() if n % shard_count(mesh, split) else split for n, split in sizes))
    return found


def spread(shape: Shape, layout: Layout, mesh: Any, axis: str) -> Layout:
    """`layout`, further split over the mesh axis `axis`.

    The split goes to the first array axis that divides evenly, and axes that are not yet split are
    tried first. If none divides, `layout` is returned unchanged.
    """
    if any(axis in axes for axes in layout):
        return layout
    # An explicit mesh allows only the free axes. An array axis that is split over two mesh axes
    # could not be combined with the gradient, which is split over one.
    free = [i for i, axes in enumerate(layout) if not axes]
    for i in free + ([] if mesh.explicit_axes else list(range(len(shape)))):
        if shape[i] % shard_count(mesh, (*layout[i], axis)) == 0:
            return (*layout[:i], (*layout[i], axis), *layout[i + 1 :])
    return layout


def _layout_from_param(shape: Shape, param: Shape, layout: Layout) -> Layout:
    """The layout of a state's array, from the shape and the layout of its parameter.

    The array is replicated if its axes cannot be matched to the parameter's without ambiguity.
    """
    extra = len(shape) - len(param)
    if extra >= 0:  # Leading axes may count workers, or the past steps of L-BFGS.
        return ((),) * extra + layout if shape[extra:] == param else ((),) * len(shape)
    # The array lacks some axes of the parameter, as Adafactor's factors do.
    kept = itertools.combinations(range(len(param)), len(shape))
    fitting = {
        tuple(layout[i] for i in axes) for axes in kept if tuple(param[i] for i in axes) == shape
    }
    return fitting.pop() if len(fitting) == 1 else ((),) * len(shape)


def _with_memory_kinds(state: Any, params: Tree, shardings: list[Any]) -> Any:
    """`shardings` as a tree like `state`, with the right kind of memory for each leaf.

    A leaf is in host memory, such as `pinned_host`, if it is there now or if its parameter is.
    """

    def host_kind(x: Any) -> str | None:
        sharding = None if isinstance(x, Tracer) else getattr(x, "sharding", None)
        kind = getattr(sharding, "memory_kind", None)
        return None if kind == "device" else kind

    of_params = {key: host_kind(x) for key, x in by_key(params).items()}
    leaves = ((x, slot.param) for slot in slots(state, params) for x in jax.tree.leaves(slot.node))
    kinds = [host_kind(x) or (key is not None and of_params.get(key)) for x, key in leaves]
    pairs = zip(shardings, kinds, strict=True)
    moved = (sharding.with_memory_kind(kind) if kind else sharding for sharding, kind in pairs)
    return jax.tree.structure(state).unflatten(moved)


def _mesh_of(call: str, params: Tree) -> Any:
    """The mesh that all parameters are on. Without one, the mesh of `jax.set_mesh`, or None."""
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
    # Shapes from `jax.eval_shape` have only an abstract mesh. Orbax needs the devices too, so the
    # current mesh is used if it matches.
    current = jax.sharding.get_mesh()
    fits = not current.empty and (not first or current.abstract_mesh == first[1])
    return current if fits else first and first[1]


def _one_device(call: str, params: Tree) -> Any:
    """The sharding of the first parameter that has one, for parameters that are on no mesh."""
    for x in jax.tree.leaves(params):
        if not isinstance(x, Tracer) and (sharding := getattr(x, "sharding", None)):
            return sharding
    raise ValueError(
        f"{call}: no parameter has a sharding. Pass arrays, or shapes such as "
        "jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))."
    )
