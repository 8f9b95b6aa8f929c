"""Add updates to parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from optx._base.meshes import split_like
from optx._base.numerics import saturated, wide_dtype
from optx._base.trees import Tree, check_pairs, is_none, is_trainable


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Add the updates to the parameters.

    Each sum is computed in the wider of the two dtypes, and at least in float32. It is then rounded
    once to the parameter's dtype. A finite sum that is too large for that dtype becomes the largest
    value that fits.

    Where an update is zero, the parameter keeps its exact bits, even a -0.0 or a subnormal that an
    addition would flush to zero. The derivative there is still that of the sum.

    Args:
        params: The parameters.
        updates: What `tx.update` returned. A parameter whose update is None or float0 is returned
            as it is.

    Returns:
        The new parameters, with the structure and the dtypes of `params`.

    Examples:
        >>> params = jnp.ones(2, jnp.float16)
        >>> optx.apply_updates(params, jnp.array([0.5, -0.0]))
        Array([1.5, 1. ], dtype=float16)
    """
    check_pairs("apply_updates", "updates", updates, params)
    apply = lambda p, u: _add_leaf(p, u) if is_trainable(u) else p
    return jax.tree.map(apply, params, updates, is_leaf=is_none)


def _sum(param: jax.Array, update: jax.Array) -> jax.Array:
    """The sum at the wider dtype, which is at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(wide_dtype(param), wide_dtype(update))
    return param.astype(dtype) + update.astype(dtype)


@jax.custom_jvp
def _add(param: jax.Array, update: jax.Array) -> jax.Array:
    total = _sum(param, update)
    if total.dtype != param.dtype and not jnp.iscomplexobj(param):
        total = saturated(total, param.dtype)
    return jnp.where(update == 0, param, total.astype(param.dtype))


@_add.defjvp
def _add_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return _add(*primals), _sum(*tangents).astype(primals[0].dtype)


@jax.jit
def _add_leaf(param: jax.Array, update: jax.Array) -> jax.Array:
    if (split := split_like(param, update)) is param:
        return _add(param, update)
    # The update is sharded more finely than the parameter, as the state is. Gather the sum and not
    # the update, since the sum may have the narrower dtype.
    return jax.sharding.reshard(_add(split, update), jax.typeof(param).sharding)
