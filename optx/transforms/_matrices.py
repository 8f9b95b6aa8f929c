"""See each leaf as a batch of matrices, for an optimizer that works on matrices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optx._base.boxes import without_nnx_boxes
from optx._base.checks import Check
from optx._base.meshes import Layout, layout_of
from optx._base.trees import Path, Tree, leaf_name, paths
from optx._core.context import Context

Axes = tuple[int | tuple[int, ...], int | tuple[int, ...]]
AxesSpec = Axes | Callable[[Path, Any], Axes | None] | None

_OR_AXES = (
    ", or name its (input, output) axes: axes=(-2, -1) for a stack of matrices, or (0, (1, 2)) for "
    "an attention kernel of shape (width, heads, size)"
)


class View(NamedTuple):
    """How a leaf is seen as a batch of matrices.

    Attributes:
        order: The leaf's axes: first those of the batch, then of the rows, then of the columns.
        shape: The number of matrices, of rows and of columns.
        inputs: The size of the layer's input, which is the number of either rows or columns.
        outputs: The size of its output.
    """

    order: tuple[int, ...]
    shape: tuple[int, int, int]
    inputs: int
    outputs: int

    def as_matrices(self, leaf: jax.Array) -> jax.Array:
        return leaf.transpose(self.order).reshape(self.shape)

    def as_leaf(self, matrices: jax.Array, like: jax.Array) -> jax.Array:
        moved = matrices.reshape([like.shape[axis] for axis in self.order])
        return moved.transpose(np.argsort(self.order))

    def layout(self, leaf: jax.Array) -> Layout:
        """The explicit mesh axes on the batch's first axis, and then those on each other axis."""
        moved = tuple(layout_of(leaf)[axis] for axis in self.order)
        return moved if self.shape[0] > 1 else ((), *moved)


def views_of(call: str, axes: AxesSpec, params: Tree, frozen: frozenset[Path]) -> dict[int, View]:
    """The view of each leaf that has something to step, by its position among the leaves."""
    bare = jax.tree.leaves_with_path(without_nnx_boxes(params))
    views = {
        i: _view(call, path, np.shape(leaf), axes(path, leaf) if callable(axes) else axes)
        for i, (boxed_path, (path, leaf)) in enumerate(zip(paths(params), bare, strict=True))
        if boxed_path not in frozen
    }
    return {i: view for i, view in views.items() if all(view.shape)}


def _view(call: str, path: Path, shape: tuple[int, ...], axes: Any) -> View:
    if len(shape) < 2 or (axes is None and len(shape) > 2):
        raise ValueError(
            f"{call}: {leaf_name(path)} has shape {shape}, which is no matrix. Send it to adamw "
            f"with partition{_OR_AXES if len(shape) > 2 else ''}."
        )
    pair: Any = (0, 1) if axes is None else axes
    try:
        inputs, outputs = (normalize_axis_tuple(x, len(shape)) for x in pair)
        is_valid = inputs and outputs and not set(inputs) & set(outputs)
    except (TypeError, ValueError):
        is_valid = inputs = outputs = ()
    if not is_valid:
        wanted = f"a pair (input, output) of distinct axes of {leaf_name(path)}, of shape {shape}"
        raise ValueError(Check(call).fault("axes", wanted, axes, "(-2, -1)"))
    # Transposing a matrix only transposes its step, so the leaf keeps its order where it can.
    groups = (
        [axis for axis in range(len(shape)) if axis not in inputs + outputs],
        *sorted(map(sorted, (inputs, outputs))),
    )
    size = lambda group: math.prod(shape[axis] for axis in group)
    batch, rows, columns = map(size, groups)
    order = tuple(axis for group in groups for axis in group)
    return View(order, (batch, rows, columns), size(inputs), size(outputs))


def check_whole(call: str, grads: Tree, ctx: Context) -> None:
    """Refuse a leaf of which this device holds only a shard."""
    for path, grad in jax.tree.leaves_with_path(grads):
        if path not in ctx.frozen and (axes := ctx.shards.splitting(grad)):
            raise ValueError(
                f"{call}: {leaf_name(path)} is split over {axes} by a shard_map, but the "
                "iteration needs whole matrices. Call update outside the shard_map, under jit."
            )
