"""A model's state among several workers: their own random numbers, and one state after a step."""

from typing import Any

import jax
import jax.numpy as jnp

from optx._base.numerics import is_key, widen
from optx._base.trees import is_trainable
from optx._exchange.workers import Workers


def folded_in(keys: jax.Array, number: Any) -> jax.Array:
    """Keys of either kind and any shape, made different for each `number`."""
    if keys.ndim > (not is_key(keys)):
        return jax.vmap(folded_in, (0, None))(keys, number)
    return jax.random.fold_in(keys, number)


def weighted(x: jax.Array, shares: jax.Array) -> jax.Array:
    """`x` times its shares. An empty micro-batch's 0 / 0 counts as zero."""
    x = widen(x)
    return jnp.where(shares == 0, 0, x * shares.astype(x.dtype))


def merged(workers: Workers, share: jax.Array, old: Any, new: jax.Array) -> Any:
    """One leaf of the model's state, from its value on each worker. The shares have a mean of 1."""
    if workers.alone:
        return new
    if not is_trainable(old):  # A count or a key has no mean, so the first worker's is kept.
        first = workers.gather(share > 0).argmax()
        if is_key(new):  # JAX cannot gather keys as they are.
            data = workers.gather(jax.random.key_data(new))[first]
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
        return workers.gather(new)[first]
    # A mean of equal values may round, so what changed nowhere keeps its bits.
    value = weighted(new, share)
    mean, changed = workers.mean(jnp.stack([value, (new != old).astype(value.dtype)]))
    return jnp.where(changed == 0, old, mean.astype(old.dtype))
