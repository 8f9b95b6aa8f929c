"""Run an exchange on each shard of a worker's arrays, so that no array is gathered."""

from collections.abc import Callable
from typing import Any

import jax

from optx._base.meshes import layout_of, spec_of
from optx._base.trees import Tree

# The path and the layout of each parameter, which on an automatic mesh its type does not show.
known_layouts = jax.make_user_context(default_value=())


def on_each_shard(fn: Callable[..., Any], typed: bool, scalars: Tree, *trees: Tree) -> Any:
    """`fn(scalars, *trees)` on each shard. The trees, and the results, mirror the parameters."""
    known, mesh = dict(known_layouts.value), jax.sharding.get_abstract_mesh()
    layout = lambda path, x: known.get(path) or layout_of(x)
    # Only inside a `shard_map` over the workers are there other axes to enter.
    if not mesh.manual_axes or not any(
        any(layout(*x)) for x in jax.tree.leaves_with_path(trees[0])
    ):
        return fn(scalars, *trees)
    specs = tuple(jax.tree.map_with_path(lambda *leaf: spec_of(layout(*leaf)), t) for t in trees)
    free = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    options: dict[str, Any] = {"axis_names": free, "check_vma": typed}
    return jax.shard_map(fn, in_specs=(jax.P(), *specs), out_specs=specs, **options)(
        scalars, *trees
    )
