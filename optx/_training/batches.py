"""Split a batch into micro-batches, and compute the weight of each.

An array of the batch is split along its first axis, whose entries are called rows. Scalars and
single random keys have no rows, and are called shared leaves. Every micro-batch gets the same
scalar, and a different key.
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
    """The leaves of `batch` that have rows, with None in place of scalars and single keys."""
    leaves = jax.tree.leaves(batch)
    # `jax.random.PRNGKey` makes a key of two uint32. Such an array counts as a key, unless the
    # other arrays of the batch have exactly two rows.
    has_two_rows = {np.shape(x)[0] for x in leaves if np.ndim(x) and not is_raw_key(x)} == {2}
    is_single = lambda x: np.ndim(x) == (1 if is_raw_key(x) and not has_two_rows else 0)
    return jax.tree.map(lambda x: None if is_single(x) else x, batch)


def shared_leaves(batch: Tree) -> Tree:
    """The scalars and single keys of `batch`, with None in place of the leaves that have rows."""
    return jax.tree.map(lambda x, rows: x if rows is None else None, batch, row_leaves(batch))


def with_folded_keys(shared: Tree, number: Any) -> Tree:
    """The shared leaves of a batch, with `number` folded into each random key."""
    return jax.tree.map(lambda x: folded_in(x, number) if is_any_key(x) else x, shared)


def check_rows(call: str, batch: Tree, workers: int, parts: int, axis: int = 0) -> None:
    """Refuse a batch whose rows do not divide into `parts` micro-batches for each worker."""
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
    """`batch`, reshaped to have a leading axis of `count` micro-batches.

    Each micro-batch is sharded over the devices as the whole batch was. On an explicit mesh the
    arrays show their sharding. On an automatic mesh they do not, so `shardings` gives it.
    """

    def split(path: Path, x: Any, rows: Any, sharding: Any) -> jax.Array:
        if rows is None:
            return jax.random.split(x, count) if is_any_key(x) else lax.broadcast(x, (count,))
        shape, out_sharding = (count, len(x) // count, *x.shape[1:]), None
        if any(layout := layout_of(x)) and (before := named_sharding(x)):
            if shape[1] % (devices := shard_count(before.mesh, layout[0])):
                raise ValueError(
                    f"{call}: a micro-batch has {shape[1]} rows of {leaf_name(path)}, which do not "
                    f"divide among its {devices} devices. Use fewer micro_batches, or more rows."
                )
            out_sharding = before.update(spec=spec_of(((), *layout)))
        x = lax.reshape(x, shape, out_sharding=out_sharding)
        return constrained(x, sharding and sharding.update(spec=jax.P(None, *sharding.spec)))

    shardings = jax.tree.map(lambda _: None, batch) if shardings is None else shardings
    return jax.tree.map_with_path(split, batch, row_leaves(batch), shardings)


def micro_batch_shares(
    call: str, weight_fn: Callable[[Tree], Any], workers: Workers, batches: Tree, count: int
) -> tuple[jax.Array, jax.Array]:
    """The factor for the loss of each micro-batch, and the total weight of the whole batch.

    The factors of all micro-batches on all workers sum to the number of workers, so that the mean
    over the workers is the weighted mean over the batch. A factor must multiply the loss and not
    the gradient, because a collective in the loss mixes the workers' gradients.
    """

    def weight_of(batch: Tree) -> jax.Array:
        if not is_real_scalar(weight := weight_fn(without_static(batch))):
            raise TypeError(
                f"{call}: batch_weight must return one real number, got "
                f"{jax.tree.map(np.shape, weight)} as shapes. Try lambda batch: mask.sum()."
            )
        return cast(weight, jnp.result_type(float))

    weights = jax.vmap(weight_of, axis_size=count)(batches)
    # A negative weight makes the total NaN, and with it the gradients, so the step is skipped.
    total = workers.mean(jnp.where(weights >= 0, weights, jnp.nan).sum()) * workers.size
    return jnp.where(total == 0, 1 / count, weights / total * workers.size), total
