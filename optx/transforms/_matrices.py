"""View each leaf as a batch of matrices, for an optimizer that works on matrices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optx._base.boxes import loaded
from optx._base.by_path import ByPath
from optx._base.checks import Check
from optx._base.labels import chosen_for_each_leaf
from optx._base.meshes import Layout, layout_of
from optx._base.trees import Path, Tree, leaf_name
from optx._core.context import Context

Axes = tuple[int | tuple[int, ...], int | tuple[int, ...]]
AxesSpec = Axes | Callable[[Path, Any], Axes | None] | ByPath | None

_NAME_ITS_AXES = (
    "name its (input, output) axes: axes=(-2, -1) for a stack of matrices, (0, (1, 2)) for an "
    "attention kernel of shape (width, heads, size), or ((0, 1, 2), 3) for a convolution's kernel "
    "of shape (height, width, inputs, outputs). In Equinox, a convolution needs ((1, 2, 3), 0). "
    "optx.by_path gives each leaf its own axes"
)
# Equinox's layers that store a matrix as (outputs, inputs), with the fields that hold one.
_OUTPUTS_FIRST = {
    "Linear": ("weight",),
    "GRUCell": ("weight_ih", "weight_hh"),
    "LSTMCell": ("weight_ih", "weight_hh"),
}


class View(NamedTuple):
    """How a leaf is seen as a batch of matrices.

    Attributes:
        groups: Three tuples of the leaf's axes: those of the batch, the rows and the columns.
        shape: The number of matrices, of rows and of columns.
        output_axis: The axis of `shape` that is the layer's output: 1 or 2.
    """

    groups: tuple[tuple[int, ...], ...]
    shape: tuple[int, int, int]
    output_axis: int

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(axis for group in self.groups for axis in group)

    def as_matrices(self, leaf: jax.Array) -> jax.Array:
        return leaf.transpose(self.order).reshape(self.shape)

    def as_leaf(self, matrices: jax.Array, like: jax.Array) -> jax.Array:
        moved = matrices.reshape([like.shape[axis] for axis in self.order])
        return moved.transpose(np.argsort(self.order))

    def layout(self, leaf: jax.Array) -> Layout:
        """The explicit mesh axes on the batch's first axis, and then those on each other axis."""
        moved = tuple(layout_of(leaf)[axis] for axis in self.order)
        return moved if self.shape[0] > 1 else ((), *moved)


def checked_choice(call: str, name: str, spec: Any) -> Any:
    """Accept one value for all leaves, a `by_path`, or a function of a leaf's path and the leaf."""
    if callable(spec) and not isinstance(spec, ByPath):
        return Check(call).function(name, spec, "path", "leaf")
    return spec


def views_of(
    call: str, axes: AxesSpec, params: Tree, frozen: frozenset[Path], takes_vectors: bool = False
) -> dict[int, View]:
    """The view of each leaf that has matrices to step, by its position among the leaves.

    A vector or a scalar is left out if the optimizer `takes_vectors`, and is refused otherwise.
    Without `axes`, that includes a vector padded to more than two axes, as Equinox's biases are.
    """
    is_wanted = lambda path, leaf: path not in frozen and (np.ndim(leaf) > 1 or not takes_vectors)
    chosen = chosen_for_each_leaf(call, "axes", axes, params, is_wanted)
    is_padded = lambda shape: takes_vectors and len(shape) > 2 and sum(n != 1 for n in shape) < 2
    transposed, views = _outputs_first(params), {}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        if path in chosen and not (chosen[path] is None and is_padded(np.shape(leaf))):
            pair = (-1, -2) if chosen[path] is None and path in transposed else chosen[path]
            views[i] = _view(call, path, np.shape(leaf), pair, takes_vectors)
    return {i: view for i, view in views.items() if all(view.shape)}


def _outputs_first(params: Tree) -> set[Path]:
    """The paths of the matrices whose layer is known to store them as (outputs, inputs)."""
    fields = {loaded("equinox.nn", name): names for name, names in _OUTPUTS_FIRST.items()}
    layers = jax.tree.leaves_with_path(params, lambda node: isinstance(node, tuple(fields)))
    return {
        (*path, jax.tree_util.GetAttrKey(name))
        for path, layer in layers
        for cls, names in fields.items()
        if isinstance(layer, cls)
        for name in names
    }


def _view(call: str, path: Path, shape: tuple[int, ...], axes: Any, takes_vectors: bool) -> View:
    """The view of one leaf with the given `(input, output)` axes, which are checked here."""
    if len(shape) < 2 or (axes is None and len(shape) > 2):
        remedies = ["send it to adamw with partition"] * (not takes_vectors)
        remedy = ", or ".join(remedies + [_NAME_ITS_AXES] * (len(shape) > 2))
        raise ValueError(
            f"{call}: {leaf_name(path)} has shape {shape}, which is no matrix. "
            f"{remedy[0].upper()}{remedy[1:]}."
        )
    pair: Any = (0, 1) if axes is None else axes
    try:
        inputs, outputs = (tuple(sorted(normalize_axis_tuple(x, len(shape)))) for x in pair)
        is_valid = inputs and outputs and not set(inputs) & set(outputs)
    except (TypeError, ValueError):
        is_valid = inputs = outputs = ()
    if not is_valid:
        wanted = f"a pair (input, output) of distinct axes of {leaf_name(path)}, of shape {shape}"
        raise ValueError(Check(call).fault("axes", wanted, axes, "(-2, -1)"))
    # Transposing a matrix only transposes its step, so the leaf keeps its order where it can.
    batch = tuple(axis for axis in range(len(shape)) if axis not in inputs + outputs)
    groups = batch, *sorted((inputs, outputs))
    count, rows, columns = (math.prod(shape[axis] for axis in group) for group in groups)
    return View(groups, (count, rows, columns), groups.index(outputs))


def check_whole(call: str, grads: Tree, ctx: Context) -> None:
    """Refuse a leaf of which this device holds only a shard."""
    for path, grad in jax.tree.leaves_with_path(grads):
        if path not in ctx.frozen and (axes := ctx.shards.splitting(grad)):
            raise ValueError(
                f"{call}: {leaf_name(path)} is split over {axes} by a shard_map, but the "
                "iteration needs whole matrices. Call update outside the shard_map, under jit."
            )
