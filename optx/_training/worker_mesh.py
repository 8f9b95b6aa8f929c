"""The workers along one axis of a mesh, and the shardings of a step's arguments among them.

A worker is the group of devices that share a position on that axis. A step is a `shard_map` over
that axis alone, so within a worker JAX shards the work as it does under `jit`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from optx._base.meshes import (
    Layout,
    constrained,
    layout_of,
    named_sharding,
    shard_count,
    spec_of,
    typed,
    within,
)
from optx._base.trees import Tree, leaf_name
from optx._exchange.workers import per_worker
from optx._storage.slots import by_key
from optx._training.layouts import state_layouts

# For each leaf of the parameters, how it is sharded over the devices within one worker.
Layouts = tuple[Layout, ...]


class WorkerMesh:
    """A mesh of which one axis counts the workers.

    Attributes:
        call: The name of the public function, for error messages.
        mesh: The user's mesh.
        axis: The name of the workers' axis.
        size: The number of workers.
        others: The names of the other axes, which span the devices within a worker.
    """

    def __init__(self, call: str, mesh: Any, axis_name: Any) -> None:
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise ValueError(
                f"{call}: mesh must be a Mesh, got {mesh!r}. Try jax.sharding.Mesh(jax.devices(), "
                "('workers',)), which also works across hosts."
            )
        axes = mesh.axis_names
        if axis_name not in axes and not (axis_name is None and len(axes) == 1):
            raise ValueError(
                f"{call}: axis_name must be the workers' axis, one of {axes}, got {axis_name!r}. "
                "It may be left out only for a mesh of one axis."
            )
        self.call, self.mesh, self.axis = call, mesh, axis_name or axes[0]
        self.size: int = mesh.shape[self.axis]
        self.others = frozenset(axes) - {self.axis}
        self._seen: dict[Any, Layouts] = {}

    def layouts(self, params: Tree) -> Layouts | None:
        """How the parameters are sharded within a worker.

        Under `jit`, arrays do not show their sharding over automatic axes. So for traced
        parameters, the result is that of the last untraced ones with the same shapes. It is an
        empty tuple if those were never on a mesh, and None if no such parameters were seen.
        """
        leaves, structure = jax.tree.flatten_with_path(params)
        key = structure, tuple(np.shape(x) for _, x in leaves)
        hidden = any(self.mesh.shape[axis] > 1 for axis in self.others & {*self.mesh.auto_axes})
        if hidden and any(isinstance(x, Tracer) for _, x in leaves):
            return self._seen.get(key)
        found = tuple(within(layout_of(x), self.others) for _, x in leaves)
        for (path, x), layout in zip(leaves, found, strict=True):
            sizes = zip(np.shape(x), layout, strict=True)
            if any(n % shard_count(self.mesh, axes) for n, axes in sizes):
                raise ValueError(
                    f"{self.call}: {leaf_name(path)} of the parameters has shape {np.shape(x)}, "
                    f"which {spec_of(layout)} does not divide on the mesh {dict(self.mesh.shape)}. "
                    "Put it on this mesh with another spec."
                )
        on_mesh = any(named_sharding(x) for _, x in leaves)
        self._seen[key] = found if on_mesh else self._seen.get(key, ())
        return found

    def param_shardings(self, params: Tree, layouts: Layouts | None) -> Tree:
        """Shardings with `layouts` within each worker, and a full copy on every worker."""
        layouts = layouts or ((),) * len(jax.tree.leaves(params))
        return jax.tree.structure(params).unflatten(map(self._sharding, layouts))

    def state_shardings(self, state: Any, params: Tree, layouts: Layouts | None) -> Any:
        """The sharding of each leaf of a state.

        Within a worker, a leaf is sharded like its parameter. A leaf that differs between the
        workers is also split over the workers' axis, with one row on each worker.
        """
        is_per_worker, structure = jax.tree.flatten(per_worker(state))
        found: list[Layout] = [()] * len(is_per_worker)
        if layouts and any(map(any, layouts)):
            by_name = dict(zip(by_key(params), layouts, strict=True))
            found = state_layouts(state, params, by_name, self.mesh, tuple(self.others))
        pairs = zip(is_per_worker, found, strict=True)
        found = [((self.axis,), *layout[1:]) if differs else layout for differs, layout in pairs]
        return structure.unflatten(map(self._sharding, found))

    def replicated_shardings(self, tree: Tree) -> Tree:
        """Shardings that keep each leaf's layout within a worker, and copy it to all workers."""
        return jax.tree.map(lambda x: self._sharding(within(layout_of(x), self.others)), tree)

    def batch_shardings(self, batch: Tree, parts: int, axis: int) -> Tree:
        """Shardings that divide the rows of a batch, which are on `axis`, among the workers.

        If the rows were also split within a worker, they stay so, provided that each of the
        worker's `parts` micro-batches divides evenly among its devices.
        """

        def sharding(x: Any) -> NamedSharding:
            inner_axes, *rest = within(layout_of(x), self.others)[axis:]
            row_axes = self.axis, *inner_axes
            if np.shape(x)[axis] % (parts * shard_count(self.mesh, row_axes)):
                row_axes = (self.axis,)
            return self._sharding((*[()] * axis, row_axes, *rest))

        return jax.tree.map(sharding, batch)

    def placed(self, tree: Tree, shardings: Callable[[], Tree]) -> Tree:
        """`tree`, with each leaf that is not yet on the mesh moved there.

        A step returns its results on the mesh. If the first call got them from elsewhere, the step
        would be compiled twice. `shardings` is a function, so that it costs nothing in the usual
        case that no leaf has to move.
        """
        is_on_mesh = lambda x: (
            isinstance(x, Tracer)
            or getattr(getattr(x, "sharding", None), "mesh", None) == self.mesh
        )
        if all(map(is_on_mesh, jax.tree.leaves(tree))):
            return tree
        place = lambda x, sharding: x if is_on_mesh(x) else jax.device_put(x, sharding)
        return jax.tree.map(place, tree, shardings())

    def typed(self, tree: Tree, shardings: Tree) -> Tree:
        """Reshard a traced `tree` to `shardings` along the explicit axes of the mesh."""
        return jax.tree.map(typed, tree, shardings)

    def constrained(self, tree: Tree, shardings: Tree) -> Tree:
        """Like `typed`, but it also constrains `tree` along the automatic axes within a worker."""
        tree = self.typed(tree, shardings)
        if not self.others & {*self.mesh.auto_axes}:
            return tree
        return jax.tree.map(constrained, tree, shardings)

    def mapped(self, fn: Callable[..., Any], ins: Any, outs: Any) -> Callable[..., Any]:
        """`fn` as a `shard_map` over the workers' axis.

        `ins` and `outs` are trees of specs. True is short for a leaf with one row for each worker,
        and False for a leaf that is the same on all workers.

        `check_vma` is off, so JAX does not track which values differ between the workers. With it
        on, JAX would refuse a loop whose carry starts from constants, as that of every RNN does.
        And if the loss took a gradient with respect to a constant, JAX would sum that gradient over
        the workers.
        """

        def spec(mark: Any) -> Any:
            if isinstance(mark, bool):
                return PartitionSpec(self.axis) if mark else PartitionSpec()
            return mark

        specs = lambda marks: jax.tree.map(spec, marks)
        options: dict[str, Any] = {"mesh": self.mesh, "axis_names": {self.axis}, "check_vma": False}
        return jax.shard_map(fn, in_specs=specs(ins), out_specs=specs(outs), **options)

    def check_state(self, state: Any) -> None:
        """Refuse a state that was made for another number of workers."""
        leaves = jax.tree.leaves_with_path(state)
        for differs, (path, x) in zip(jax.tree.leaves(per_worker(state)), leaves, strict=True):
            if differs and np.shape(x)[:1] != (self.size,):
                raise ValueError(
                    f"{self.call}: {leaf_name(path)} of the state has shape {np.shape(x)}, but "
                    f"its first axis must count the mesh's {self.size} workers. Use the init "
                    f"that {self.call} returned. To go on from a state with another number of "
                    "workers, call optx.convert_state(state, init, params) with that init."
                )

    def _sharding(self, layout: Layout) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(layout))


def with_worker_axis(is_per_worker: Tree, state: Any) -> Any:
    """Add a leading axis of size 1 to the leaves that differ between the workers."""
    return jax.tree.map(lambda differs, x: x[None] if differs else x, is_per_worker, state)


def without_worker_axis(is_per_worker: Tree, state: Any) -> Any:
    """The inverse of `with_worker_axis`, for use inside the `shard_map`."""
    return jax.tree.map(lambda differs, x: x[0] if differs else x, is_per_worker, state)
