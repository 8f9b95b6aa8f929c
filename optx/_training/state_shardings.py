"""The shardings of a transform's state, from shapes alone."""

from typing import Any

import jax

from optx._base.checks import Check
from optx._base.meshes import on_device
from optx._base.trees import Tree
from optx._core.built_step import built_step_of
from optx._core.entry import as_stage
from optx._training.layouts import shardings_of_state
from optx._training.models import taken_apart


def state_shardings(tx: Any, params: Tree, *, spread_over: str | None = None) -> Any:
    """A tree like the state of `tx`, with a sharding at each leaf. Nothing is allocated.

    An array that belongs to a parameter is sharded like it, as far as its shape allows, and has its
    kind of memory. Counts and the like are replicated. Pass the result as `out_shardings` to a
    jitted `init` and step, or give it to Orbax to restore a checkpoint onto this mesh.

    Args:
        tx: Any transform, or the `init` of `train_step`, `data_parallel` or `local_steps`. For a
            Flax `TrainState` or `nnx.Optimizer`, the result fits its `opt_state`.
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
    if built := built_step_of(tx):
        return built.shardings(taken_apart(params).params, spread_over)
    as_stage(check.call, "tx", getattr(tx, "tx", tx))
    state = tx.opt_state if hasattr(tx, "tx") else _shapes(tx.init, params)
    return shardings_of_state(check.call, state, params, spread_over)


def _shapes(init: Any, params: Tree) -> Any:
    """The shapes of `init(params)`. Leaves that are not arrays, as in Equinox, are passed as is."""
    leaves, structure = jax.tree.flatten(params)
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")}
    rebuilt = lambda own: structure.unflatten(own.get(i, x) for i, x in enumerate(leaves))
    return jax.eval_shape(lambda own: init(rebuilt(jax.tree.map(on_device, own))), arrays)
