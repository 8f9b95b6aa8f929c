"""The workers along one axis of a mesh, and where a step's arguments lie among them.

A worker is the group of devices that share a position on that axis. A step is a `shard_map` over
that axis alone, so inside a worker JAX shards the work as it does under `jit`.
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

Layouts = tuple[Layout, ...]  # One for each leaf of the parameters, within a worker.


class WorkerMesh:
    def __init__(self, call: str, mesh: Any, axis_name: Any) -> None:
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise ValueError(
                f"{call}: mesh must be a Mesh, got {mesh!r}. Try jax.sharding.Mesh(jax.devices(), "
                "('workers',)), which also works across hosts."
            )
        axes = mesh.axis_names
        if axis_name not in (*axes, *[None] * (len(axes) == 1)):
            raise ValueError(
                f"{call}: axis_name must be the workers' axis, one of {axes}, got {axis_name!r}. "
                "It may be left out only for a mesh of one axis."
            )
        self.call, self.mesh, self.axis = call, mesh, axis_name or axes[0]
        self.size: int = mesh.shape[self.axis]
        self.others = frozenset(axes) - {self.axis}
        self._seen: dict[Any, Layouts] = {}

    def layouts(self, params: Tree) -> Layouts | None:
        """How a worker holds the parameters, or None if that cannot be known.

        An automatic axis does not show under `jit`. So for traced parameters, this is how the last
        real ones of the same shapes lay on the mesh. It is empty if those were never on it.
        """
        leaves, structure = jax.tree.flatten_with_path(params)
        key = structure, tuple(np.shape(x) for _, x in leaves)
        hidden = any(self.mesh.shape[axis] > 1 for axis in self.others & {*self.mesh.auto_axes})
        if hidden and any(isinstance(x, Tracer) for _, x in leaves):
            return self._seen.get(key)
        found = tuple(within(layout_of(x), self.others) for _, x in leaves)
        for (path, x), layout in zip(leaves, found, strict=True):
            if any(
                n % shard_count(self.mesh, own) for n, own in zip(np.shape(x), layout, strict=True)
            ):
                raise ValueError(
                    f"{self.call}: {leaf_name(path)} of the parameters has shape {np.shape(x)}, "
                    f"which {spec_of(layout)} does not divide on the mesh {dict(self.mesh.shape)}. "
                    "Put it on this mesh with another spec."
                )
        on_mesh = any(named_sharding(x) for _, x in leaves)
        self._seen[key] = found if on_mesh else self._seen.get(key, ())
        return found

    def param_shardings(self, params: Tree, layouts: Layouts | None) -> Tree:
        layouts = layouts or ((),) * len(jax.tree.leaves(params))
        return jax.tree.structure(params).unflatten(map(self._sharding, layouts))

    def state_shardings(self, state: Any, params: Tree, layouts: Layouts | None) -> Any:
        """Like the parameters, except that each worker holds one row of what is its own."""
        marks, structure = jax.tree.flatten(per_worker(state))
        found: list[Layout] = [()] * len(marks)
        if layouts and any(map(any, layouts)):
            by_name = dict(zip(by_key(params), layouts, strict=True))
            found = state_layouts(state, params, by_name, self.mesh)
        pairs = zip(marks, found, strict=True)
        found = [((self.axis,), *layout[1:]) if own else layout for own, layout in pairs]
        return structure.unflatten(map(self._sharding, found))

    def replicated_shardings(self, tree: Tree) -> Tree:
        """As each leaf lies within a worker, and the same on all workers."""
        return jax.tree.map(lambda x: self._sharding(within(layout_of(x), self.others)), tree)

    def batch_shardings(self, batch: Tree, parts: int, axis: int) -> Tree:
        """With the rows on `axis` dealt out among the workers, who cut their own into `parts`."""

        def sharding(x: Any) -> NamedSharding:
            rows, *rest = within(layout_of(x), self.others)[axis:]
            fits = np.shape(x)[axis] % (parts * shard_count(self.mesh, (self.axis, *rows))) == 0
            return self._sharding((*[()] * axis, (self.axis, *rows * fits), *rest))

        return jax.tree.map(sharding, batch)

    def placed(self, tree: Tree, shardings: Callable[[], Tree]) -> Tree:
        """`tree` on the mesh, as a step would return it, so that the step is compiled only once."""
        is_there = lambda x: (
            isinstance(x, Tracer)
            or getattr(getattr(x, "sharding", None), "mesh", None) == self.mesh
        )
        if all(map(is_there, jax.tree.leaves(tree))):
            return tree
        place = lambda x, sharding: x if is_there(x) else jax.device_put(x, sharding)
        return jax.tree.map(place, tree, shardings())

    def typed(self, tree: Tree, shardings: Tree) -> Tree:
        """A traced `tree`, with `shardings` in its types as far as the mesh is explicit."""
        return jax.tree.map(typed, tree, shardings)

    def constrained(self, tree: Tree, shardings: Tree) -> Tree:
        """`typed`, and held to `shardings` on the automatic axes too."""
        tree = self.typed(tree, shardings)
        if not self.others & {*self.mesh.auto_axes}:
            return tree
        return jax.tree.map(constrained, tree, shardings)

    def mapped(self, fn: Callable[..., Any], ins: Any, outs: Any) -> Callable[..., Any]:
        """`fn` on each worker. `ins` and `outs` hold specs, or True for a row for each worker.

        JAX is not asked to track which values differ between the workers. If it did, it would
        refuse a loop that starts from constants, as every RNN does. It would also sum over the
        workers any gradient that a loss takes by a constant of its own.
        """
        spec = lambda mark: PartitionSpec(*[self.axis] * mark) if isinstance(mark, bool) else mark
        specs = lambda marks: jax.tree.map(spec, marks)
        options: dict[str, Any] = {"mesh": self.mesh, "axis_names": {self.axis}, "check_vma": False}
        return jax.shard_map(fn, in_specs=specs(ins), out_specs=specs(outs), **options)

    def check_state(self, state: Any) -> None:
        leaves = jax.tree.leaves_with_path(state)
        for own, (path, x) in zip(jax.tree.leaves(per_worker(state)), leaves, strict=True):
            if own and np.shape(x)[:1] != (self.size,):
                raise ValueError(
                    f"{self.call}: {leaf_name(path)} of the state has shape {np.shape(x)}, but "
                    f"its first axis must count the mesh's {self.size} workers. Use the init "
                    f"that {self.call} returned. To go on from a state with another number of "
                    "workers, call optx.convert_state(state, init, params) with that init."
                )

    def _sharding(self, layout: Layout) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(layout))


def with_worker_axis(marks: Tree, state: Any) -> Any:
    return jax.tree.map(lambda own, x: x[None] if own else x, marks, state)


def without_worker_axis(marks: Tree, state: Any) -> Any:
    return jax.tree.map(lambda own, x: x[0] if own else x, marks, state)
