"""The shardings of a transform's state, from shapes alone."""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding

from optx._base.checks import Check
from optx._base.meshes import layout_of, named_sharding, on_device, spec_of
from optx._base.trees import Tree, leaf_name, trainable
from optx._core.entry import as_stage
from optx._storage.slots import by_key, slots
from optx._training.layouts import spread, state_layouts
from optx._training.trainer import trainer_of


def state_shardings(tx: Any, params: Tree, *, spread_over: str | None = None) -> Any:
    """A tree like the state of `tx`, with a sharding at each leaf. Nothing is allocated.

    An array that belongs to a parameter is sharded like it, as far as its shape allows, and has its
    kind of memory. Counts and the like are replicated. Pass the result as `out_shardings` to a
    jitted `init` and step, or give it to Orbax to restore a checkpoint onto this mesh.

    Args:
        tx: Any transform, or the `init` that `data_parallel` or `local_steps` returned. For a Flax
            `TrainState` or `nnx.Optimizer`, the result fits its `opt_state`.
        params: Arrays on a mesh, or `jax.ShapeDtypeStruct`s that have a sharding.
        spread_over: A mesh axis over which to split the state too, though the parameters are
            replicated over it. Each of its N replicas then holds 1/N of the state (ZeRO-1). A
            parameter none of whose axes divides by N keeps its state whole.

    Examples:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        >>> w = jax.ShapeDtypeStruct((8, 4), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
        >>> shardings = optx.state_shardings(optx.adam(), w, spread_over="data")
        >>> shardings.count.shard_shape(()), shardings.mu.shard_shape((8, 4))
        ((), (4, 4))
    """
    check = Check("state_shardings")
    if not (spread_over is None or isinstance(spread_over, str)):
        raise TypeError(check.fault("spread_over", "a mesh axis or None", spread_over, "'data'"))
    if trainer := trainer_of(tx):
        team = trainer.team
        if spread_over is not None:
            raise ValueError(
                f"state_shardings: under {team.call} each worker updates the whole state, so it "
                "cannot be spread. Leave spread_over out, or write the step with jax.jit alone."
            )
        return team.state_shardings(_shapes(trainer.init, params), params, team.layouts(params))

    as_stage(check.call, "tx", getattr(tx, "tx", tx))
    mesh, state = _mesh_of(params), tx.opt_state if hasattr(tx, "tx") else _shapes(tx.init, params)
    if spread_over is not None and spread_over not in getattr(mesh, "axis_names", ()):
        raise ValueError(
            f"state_shardings: spread_over is {spread_over!r}, but the parameters' mesh has the "
            f"axes {getattr(mesh, 'axis_names', ())}. Name one of those."
        )
    if mesh is None:
        return _in_memory(state, params, [_one_device(params) for _ in jax.tree.leaves(state)])
    params = trainable(params)
    layouts = {key: layout_of(x) for key, x in by_key(params).items()}
    if spread_over is not None:
        shapes = {key: np.shape(x) for key, x in by_key(params).items()}
        layouts = {k: spread(shapes[k], own, mesh, spread_over) for k, own in layouts.items()}
    found = state_layouts(state, params, layouts, mesh)
    return _in_memory(state, params, [NamedSharding(mesh, spec_of(own)) for own in found])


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


def _shapes(init: Any, params: Tree) -> Any:
    """The shapes of `init(params)`. Leaves that are not arrays, as in Equinox, are passed as is."""
    leaves, structure = jax.tree.flatten(params)
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")}
    rebuilt = lambda own: structure.unflatten(own.get(i, x) for i, x in enumerate(leaves))
    return jax.eval_shape(lambda own: init(rebuilt(jax.tree.map(on_device, own))), arrays)


def _mesh_of(params: Tree) -> Any:
    """The one mesh that the parameters are on, or else that of `jax.set_mesh`, or None."""
    first = None
    for path, x in jax.tree.leaves_with_path(params):
        if not (sharding := named_sharding(x)):
            continue
        if isinstance(x, Tracer) and sharding.mesh.auto_axes:
            raise TypeError(
                "state_shardings: under jit, an automatic mesh does not show how the parameters "
                "are sharded. Call it outside, with arrays or with shapes that have a sharding."
            )
        first = first or (path, sharding.mesh)
        if sharding.mesh != first[1]:
            raise ValueError(
                f"state_shardings: {leaf_name(path)} and {leaf_name(first[0])} are on different "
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


def _one_device(params: Tree) -> Any:
    for x in jax.tree.leaves(params):
        if not isinstance(x, Tracer) and (sharding := getattr(x, "sharding", None)):
            return sharding
    raise ValueError(
        "state_shardings: no parameter has a sharding. Pass arrays, or shapes such as "
        "jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))."
    )
