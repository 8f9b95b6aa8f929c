"""Give each worker different random keys, and merge the workers' model states after a step."""

from typing import Any

import jax
import jax.numpy as jnp

from optx._base.numerics import is_key, widen
from optx._base.trees import is_trainable
from optx._exchange.workers import Workers


def folded_in(keys: jax.Array, number: Any) -> jax.Array:
    """`jax.random.fold_in` for an array of keys of any shape, whether typed or raw uint32."""
    rank_of_one_key = 0 if is_key(keys) else 1
    if keys.ndim > rank_of_one_key:
        return jax.vmap(folded_in, (0, None))(keys, number)
    return jax.random.fold_in(keys, number)


def weighted(x: jax.Array, shares: jax.Array) -> jax.Array:
    """`x * shares`, but 0 where a share is 0, even if `x` is the NaN of an empty micro-batch."""
    x = widen(x)
    return jnp.where(shares == 0, 0, x * shares.astype(x.dtype))


def merged(workers: Workers, share: jax.Array, old: Any, new: jax.Array) -> Any:
    """Merge the workers' values of one leaf of the model's state.

    `old` is the leaf before the step, and `new` is this worker's value after it. `share` is this
    worker's weight, and has a mean of 1 over the workers.
    """
    if workers.alone:
        return new
    if not is_trainable(old):
        # A count or a key cannot be averaged, so it comes from the first worker with a share.
        first = workers.gather(share > 0).argmax()
        if is_key(new):  # JAX cannot gather typed keys, so their data is gathered.
            data = workers.gather(jax.random.key_data(new))[first]
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
        return workers.gather(new)[first]
    # Even a mean of equal values can round, so an entry that no worker changed keeps its old value.
    value = weighted(new, share)
    mean, changed = workers.mean(jnp.stack([value, (new != old).astype(value.dtype)]))
    return jnp.where(changed == 0, old, mean.astype(old.dtype))
