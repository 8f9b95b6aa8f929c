"""Work out where each array of a state should lie, from where the parameters do.

Only shapes and paths are read, so this serves any library's state.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optx._base.meshes import Layout, shard_count
from optx._base.trees import Tree
from optx._storage.blocks import MIN_SIZE
from optx._storage.slots import Key, by_key, slots

Shape = tuple[int, ...]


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
