"""Cut a batch into micro-batches, and weigh those.

A leaf of the batch is split along its first axis. A scalar is shared by all micro-batches, and a
single random key is split so that each gets another.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base.checks import is_real_scalar
from optx._base.meshes import constrained, layout_of, named_sharding, shard_count, spec_of
from optx._base.numerics import cast, is_any_key, is_key, is_raw_key
from optx._base.trees import Path, Tree, leaf_name
from optx._exchange.workers import Workers
from optx._training.model_state import folded_in
from optx._training.models import without_static


def row_leaves(batch: Tree) -> Tree:
    """`batch`, with None at the scalars and the single keys."""
    leaves = jax.tree.leaves(batch)
    # Two uint32 are a key as `jax.random.PRNGKey` makes it, unless the batch has two rows.
    has_two_rows = {np.shape(x)[0] for x in leaves if np.ndim(x) and not is_raw_key(x)} == {2}
    is_single = lambda x: np.ndim(x) == (is_raw_key(x) and not has_two_rows)
    return jax.tree.map(lambda x: None if is_single(x) else x, batch)


def shared_leaves(batch: Tree) -> Tree:
    """`batch`, with None at the leaves that have rows."""
    return jax.tree.map(lambda x, rows: x if rows is None else None, batch, row_leaves(batch))


def with_folded_keys(shared: Tree, number: Any) -> Tree:
    """The shared leaves of a batch, with each key made different for each `number`."""
    return jax.tree.map(lambda x: folded_in(x, number) if is_any_key(x) else x, shared)


def check_rows(call: str, batch: Tree, workers: int, parts: int, axis: int = 0) -> None:
    """Refuse a batch that does not give each worker `parts` equal parts."""
    size, among = workers * parts, f"{parts} micro-batches"
    if workers > 1:
        among = f"{workers} workers" + f" of {among} each" * (parts > 1)
    for path, x in jax.tree.leaves_with_path(row_leaves(batch)):
        shape = np.shape(x)
        if not shape[axis] or shape[axis] % size:
            raise ValueError(
                f"{call}: {leaf_name(path)} of the batch has shape {shape}, whose "
                f"{('first', 'second')[axis]} axis does not divide among {among}. Pass "
                f"{'a single key, or ' * is_key(x)}a multiple of {size} rows."
            )


def micro_batches(call: str, batch: Tree, count: int, shardings: Tree = None) -> Tree:
    """`batch`, with a new first axis for the micro-batches.

    Each is spread over the devices as the whole batch was. An explicit mesh shows how that is, and
    for an automatic one `shardings` says it.
    """

    def split(path: Path, x: Any, rows: Any, sharding: Any) -> jax.Array:
        if rows is None:
            return jax.random.split(x, count) if is_any_key(x) else lax.broadcast(x, (count,))
        shape, typed = (count, len(x) // count, *x.shape[1:]), None
        if any(layout := layout_of(x)) and (before := named_sharding(x)):
            if shape[1] % (devices := shard_count(before.mesh, layout[0])):
                raise ValueError(
                    f"{call}: a micro-batch has {shape[1]} rows of {leaf_name(path)}, which do not "
                    f"divide among its {devices} devices. Use fewer micro_batches, or more rows."
                )
            typed = before.update(spec=spec_of(((), *layout)))
        x = lax.reshape(x, shape, out_sharding=typed)
        return constrained(x, sharding and sharding.update(spec=jax.P(None, *sharding.spec)))

    shardings = jax.tree.map(lambda _: None, batch) if shardings is None else shardings
    return jax.tree.map_with_path(split, batch, row_leaves(batch), shardings)


def micro_batch_shares(
    call: str, weigh: Callable[[Tree], Any], workers: Workers, batches: Tree, count: int
) -> tuple[jax.Array, jax.Array]:
    """Each micro-batch's share, and the whole batch's weight. All shares sum to the workers' count.

    A share must weigh the loss and not the gradient, since a collective in the loss mixes the
    workers' gradients.
    """

    def weight_of(batch: Tree) -> jax.Array:
        if not is_real_scalar(weight := weigh(without_static(batch))):
            raise TypeError(
                f"{call}: batch_weight must return one real number, got "
                f"{jax.tree.map(np.shape, weight)} as shapes. Try lambda batch: mask.sum()."
            )
        return cast(weight, jnp.result_type(float))

    weights = jax.vmap(weight_of, axis_size=count)(batches)
    # A negative weight becomes NaN, and so do the gradients, which skips the step.
    total = workers.mean(jnp.where(weights >= 0, weights, jnp.nan).sum()) * workers.size
    return jnp.where(total == 0, 1 / count, weights / total * workers.size), total
