"""Dtype rules, and the small pieces of arithmetic that several stages share.

Functions that run once per leaf are jitted, so that leaves of one shape are traced only once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._trees import Tree

INT32_MAX = 2**31 - 1
_PINNED = jnp.float16, jnp.bfloat16, jnp.float32


def wide_dtype(x: Any) -> np.dtype:
    """The dtype to compute in for the array `x`: its own, or float32 if that is wider."""
    dtype = jnp.result_type(x)
    return dtype if dtype.itemsize >= 4 else np.dtype("float32")


def narrow_leaves(tree: Tree) -> Tree:
    """`tree` with None at the leaves that are float32 or wider."""
    return jax.tree.map(lambda x: x if jnp.result_type(x).itemsize < 4 else None, tree)


def real_dtype(x: Any) -> np.dtype:
    """`wide_dtype`, or that of the real part."""
    return np.finfo(wide_dtype(x)).dtype


def scalar_dtype(tree: Tree) -> np.dtype:
    """The dtype of a rate or a norm that serves all of `tree`."""
    dtypes = {real_dtype(x) for x in jax.tree.leaves(tree)}
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype("float32"))


def widen(x: Any) -> jax.Array:
    return cast(x, wide_dtype(x))


def cast(x: Any, dtype: Any) -> jax.Array:
    """`x` as a strongly typed array of `dtype`. It traces nothing if it is one already."""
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
    """The conjunction of the flags that are not None."""
    known = [flag for flag in flags if flag is not None]
    return functools.reduce(jnp.logical_and, known) if known else None


def keep(ok: jax.Array | None, new: Tree, old: Tree) -> Tree:
    """`new` where `ok` or where there is no guard, and otherwise the bits of `old`."""
    return new if ok is None else jax.tree.map(lambda n, o: jnp.where(ok, n, o), new, old)


def rescaled(x: Any, factor: jax.Array | None, live: jax.Array | None) -> jax.Array:
    """`x * factor` in float32 or wider, or -0.0 unless `live`."""
    return widen(x) if factor is None and live is None else _rescaled(x, factor, live)


@jax.jit
def _rescaled(x: jax.Array, factor: jax.Array | None, live: jax.Array | None) -> jax.Array:
    x = widen(x)
    if factor is not None:
        x = x * factor.astype(x.dtype)
    return keep(live, x, -np.zeros((), x.dtype))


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


def in_memory_on_cpu(x: jax.Array) -> jax.Array:
    """Ask a CPU to compute `x` once. Its kernels have one output, and would each repeat the work.

    jax 0.10 drops the request before it fuses, to no harm.
    """
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def pinned(tree: Tree) -> Tree:
    """`tree`, in a form that makes every reader of a leaf see the same value on a GPU.

    The GPU compiler deletes a cast to half precision that is cast back, and decides that reader by
    reader. So the guard could see a finite float32 value where a later stage sees a float16 inf.
    A `reduce_precision` to the leaf's own precision prevents that, and is then compiled away.
    """
    leaves, structure = jax.tree.flatten(tree)
    at_risk = lambda x: isinstance(x, Tracer) and x.dtype in _PINNED
    chosen = [x for x in leaves if at_risk(x)]
    done = iter(_pinned(chosen) if chosen else ())
    return structure.unflatten([next(done) if at_risk(x) else x for x in leaves])


@jax.jit
def _pinned(leaves: list[jax.Array]) -> list[jax.Array]:
    pin = lambda x: jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
    return jax.lax.platform_dependent(leaves, cpu=list, default=lambda xs: list(map(pin, xs)))


def distinct(tree: Tree) -> Tree:
    """`tree`, such that XLA repeats a computation on it instead of keeping an earlier result."""
    is_large = lambda x: isinstance(x, Tracer) and x.ndim
    return jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if is_large(x) else x, tree)
