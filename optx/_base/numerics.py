"""Dtype rules, and the small pieces of arithmetic that several stages share.

Functions that run once per leaf are jitted, so that leaves of one shape are traced only once.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.trees import Tree, is_trainable

INT32_MAX = 2**31 - 1


def wide_dtype(x: Any) -> np.dtype:
    """The dtype to compute in for the array `x`: its dtype, or float32 if that is wider."""
    dtype = jnp.result_type(x)
    return dtype if dtype.itemsize >= 4 else np.dtype("float32")


def narrow_leaves(tree: Tree) -> Tree:
    """`tree` with None at the leaves that are float32 or wider."""
    return jax.tree.map(lambda x: x if jnp.result_type(x).itemsize < 4 else None, tree)


def real_dtype(x: Any) -> np.dtype:
    """`wide_dtype(x)`, or the dtype of its real part if `x` is complex."""
    return np.finfo(wide_dtype(x)).dtype


def scalar_dtype(tree: Tree) -> np.dtype:
    """The dtype of a learning rate or a norm that serves all leaves of `tree`."""
    dtypes = {real_dtype(x) for x in jax.tree.leaves(tree)}
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype("float32"))


def widen(x: Any) -> jax.Array:
    """`x` in float32, unless it is wider already."""
    return cast(x, wide_dtype(x))


def cast(x: Any, dtype: Any) -> jax.Array:
    """`x` as a strongly typed array of `dtype`. If it is one already, no op is added to a trace."""
    if isinstance(x, jax.Array) and x.dtype == dtype and not jax.typeof(x).weak_type:
        return x
    return jnp.asarray(x, dtype)


def wide_zeros(params: Tree) -> Tree:
    return jax.tree.map(lambda p: jnp.zeros_like(p, wide_dtype(p)), params)


def zero_count() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def increment(count: jax.Array) -> jax.Array:
    """`count + 1`, stopping at the largest int32 instead of wrapping."""
    return jnp.minimum(count, INT32_MAX - 1) + 1


def all_of(*flags: jax.Array | None) -> jax.Array | None:
    """The logical AND of the flags. None counts as true, and is returned if all flags are None."""
    known = [flag for flag in flags if flag is not None]
    return functools.reduce(jnp.logical_and, known) if known else None


def keep(ok: jax.Array | None, new: Tree, old: Tree) -> Tree:
    """`new` if `ok` is true, and otherwise `old`, bit for bit.

    `ok` is None where no step can be skipped, as outside a chain, and that counts as true.
    """
    return new if ok is None else jax.tree.map(lambda n, o: jnp.where(ok, n, o), new, old)


def rescaled(x: Any, factor: jax.Array | None, live: jax.Array | None) -> jax.Array:
    """`x * factor` in float32 or wider, or -0.0 if `live` is false. None stands for 1 or true."""
    return widen(x) if factor is None and live is None else _rescaled(x, factor, live)


@jax.jit
def _rescaled(x: jax.Array, factor: jax.Array | None, live: jax.Array | None) -> jax.Array:
    x = widen(x)
    if factor is not None:
        x = x * factor.astype(x.dtype)
    return keep(live, x, -np.zeros((), x.dtype))


def saturated(x: jax.Array, dtype: Any) -> jax.Array:
    """`x`, with the finite values that are too large for `dtype` set to the largest that fits."""
    top = float(jnp.finfo(dtype).max)
    return jnp.where((jnp.abs(x) > top) & jnp.isfinite(x), jnp.copysign(top, x), x)


def unspoiled(new: jax.Array, old: jax.Array) -> jax.Array:
    """True for each entry that has not turned into an inf or a NaN.

    An entry that was inf or NaN before may stay so. For example, a "best loss so far" starts at
    inf.
    """
    return jnp.isfinite(new) | (new == old) | jnp.isnan(old)


@jax.custom_jvp
def straight_through(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `exact`."""
    return rounded


@straight_through.defjvp
def _straight_through_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return straight_through(*primals), tangents[1].astype(primals[0].dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(x: jax.Array, error: str) -> jax.Array:
    """`x`. Differentiating it raises `error`, where the derivative would silently be lost."""
    return x


@without_derivative.defjvp
def _refuse_derivative(error: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(error)


def derivative_if(ok: jax.Array | None, x: Any) -> Any:
    """`x`, with a derivative of exactly zero unless `ok`. XLA compiles this to nothing."""
    if ok is None or not (isinstance(x, Tracer) and is_trainable(x)) or isinstance(x, jax.Ref):
        return x
    return jnp.where(ok, x, jax.lax.stop_gradient(x)) if varying_axes(ok) <= varying_axes(x) else x


def abs_square(x: jax.Array) -> jax.Array:
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0 instead of inf."""
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    (x,), (dx,) = primals, tangents
    root = safe_sqrt(x)
    return root, dx * jnp.where(x > 0, 0.5 / jnp.where(x > 0, root, 1), 0)


def is_key(x: Any) -> bool:
    """Whether `x` is a typed random key, as `jax.random.key` makes."""
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def is_raw_key(x: Any) -> bool:
    """Whether `x` holds keys as `jax.random.PRNGKey` makes them, which is as pairs of uint32."""
    return getattr(x, "dtype", None) == jnp.uint32 and x.shape[-1:] == (2,)


def is_any_key(x: Any) -> bool:
    """Whether `x` holds random keys, typed or raw."""
    return is_key(x) or is_raw_key(x)


def as_numbers(x: Any) -> Any:
    """The integers behind a typed random key. Any other value is returned as it is."""
    return jax.random.key_data(x) if is_key(x) else x


def stacked(arrays: Iterable[Any]) -> jax.Array:
    """Like `jnp.stack`, but also under a `vmap` over an explicit mesh axis.

    There, `jnp.stack` fails unless all the arrays are mapped.
    """
    return jnp.concatenate([jnp.asarray(x)[None] for x in arrays])


def take(x: jax.Array, indices: jax.Array | np.ndarray) -> jax.Array:
    """`x[indices]`, for indices that are known to be in range and so need no check."""
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def may_be_sharded(x: Any) -> bool:
    """Whether stacking or reshaping `x` could move data between devices."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())


def varying_axes(x: Any) -> frozenset[str]:
    """The axes of a `shard_map` along which the type of `x` says that devices differ."""
    return jax.typeof(x).manual_axis_type.varying


def varying_along(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    """`x`, with a type that says that devices differ along `axes` too."""
    missing = tuple(sorted(set(axes) - varying_axes(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x
