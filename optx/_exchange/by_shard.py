"""Run an exchange on each shard of a worker's arrays, so that no array is gathered."""

from collections.abc import Callable
from typing import Any

import jax

from optx._base.meshes import layout_of, spec_of
from optx._base.trees import Tree

# Pairs of a parameter's path and its layout. The builder of the step sets them, because on an
# automatic mesh the type of a traced array does not show how it is sharded.
known_layouts = jax.make_user_context(default_value=())


def on_each_shard(fn: Callable[..., Any], typed: bool, scalars: Tree, *trees: Tree) -> Any:
    """Call `fn(scalars, *trees)` on each shard of the trees.

    Each of `trees` has the structure of the parameters, and `fn` returns as many such trees.
    `scalars` is the same on all shards. `typed` says whether JAX's types track which values vary
    over the mesh, as under `shard_map(check_vma=True)`.
    """
    known, mesh = dict(known_layouts.value), jax.sharding.get_abstract_mesh()
    layout = lambda path, x: known.get(path) or layout_of(x)
    is_sharded = (any(layout(path, x)) for path, x in jax.tree.leaves_with_path(trees[0]))
    # A second `shard_map` is needed only inside the one over the workers, and only if the other
    # axes of the mesh split some leaf.
    if not mesh.manual_axes or not any(is_sharded):
        return fn(scalars, *trees)
    specs = tuple(jax.tree.map_with_path(lambda *leaf: spec_of(layout(*leaf)), t) for t in trees)
    other_axes = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    options: dict[str, Any] = {"axis_names": other_axes, "check_vma": typed}
    return jax.shard_map(fn, in_specs=(jax.P(), *specs), out_specs=specs, **options)(
        scalars, *trees
    )
