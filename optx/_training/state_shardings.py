"""`state_shardings`: how to shard a transform's state, computed without allocating it."""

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
    """Compute a sharding for each array of an optimizer state, without allocating the state.

    Pass the result as `out_shardings` to a jitted `init` or training step, or give it to Orbax to
    restore a checkpoint onto the parameters' mesh.

    An array that belongs to a parameter, such as a moment, is sharded like that parameter as far as
    its shape allows, and is in the same kind of memory. Other arrays, such as counts, are
    replicated.

    Args:
        tx: Any transform, or the `init` function from `train_step`, `data_parallel` or
            `local_steps`. It can also be a Flax `TrainState` or `nnx.Optimizer`, and the result is
            then for its `opt_state`.
        params: The parameters, as arrays on a mesh or as `jax.ShapeDtypeStruct`s with a sharding.
        spread_over: The name of a mesh axis over which to shard the state, although the parameters
            are replicated over that axis (ZeRO-1). With N devices along it, each then holds 1/N of
            the state. The state of a parameter that has no axis divisible by N is not split.

    Returns:
        A tree with the structure of the state, and a `jax.sharding.Sharding` at each leaf.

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
    """The shapes of `init(params)`. Non-array leaves, as Equinox has them, are not traced."""
    leaves, structure = jax.tree.flatten(params)
    arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")}
    rebuilt = lambda traced: structure.unflatten(traced.get(i, x) for i, x in enumerate(leaves))
    return jax.eval_shape(lambda traced: init(rebuilt(jax.tree.map(on_device, traced))), arrays)
