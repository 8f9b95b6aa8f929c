"""Keep the inputs of a skipped step away from a stage's loops and callbacks, even under `vmap`.

Outside `vmap`, a conditional does that. Under `vmap`, where each element of the mapped axis is a
separate run, JAX computes both branches for all runs if their flags differ. So a run whose step is
skipped borrows the inputs of a run whose step is good, and its results are thrown away. The flag of
the conditional is then the same for all runs, and says whether any of them is good.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray, Tracer

from optx._base.numerics import is_key, straight_through
from optx._base.trees import Tree, is_trainable, map_together


def with_good_inputs(ok: jax.Array, inputs: Tree) -> tuple[jax.Array, Tree]:
    """Whether any run is `ok`, and the inputs after borrowing. Outside `vmap`, nothing changes."""

    def borrowed(arrays: list[Any]) -> list[Any]:
        _, lent = _borrowed(ok, jax.lax.stop_gradient(arrays))
        return [
            straight_through(y, x) if is_trainable(x) else y
            for x, y in zip(arrays, lent, strict=True)
        ]

    return _borrowed(ok, [])[0], map_together(borrowed, _is_numeric, inputs)


def _is_numeric(x: Any) -> bool:
    """Whether `x` is an array that may differ between runs, and can be summed."""
    if not (isinstance(x, Tracer) and isinstance(jax.typeof(x), ShapedArray)) or is_key(x):
        return False
    return x.dtype.kind in "biufc" or x.dtype == jnp.bfloat16


@jax.custom_batching.custom_vmap
def _borrowed(ok: jax.Array, arrays: list[Any]) -> tuple[jax.Array, list[Any]]:
    return ok, arrays


@_borrowed.def_vmap
def _borrowed_in_batch(size: int, batched: list[Any], ok: Any, arrays: list[Any]) -> Any:
    def filled(x: jax.Array) -> jax.Array:
        # A sum picks the first good run, since indexing would not work on every mesh.
        rows = lambda flags: jnp.expand_dims(flags, range(1, x.ndim))
        first = jnp.where(rows(ok & (jnp.arange(size) == ok.argmax())), x, jnp.zeros_like(x))
        return jnp.where(rows(ok), x, first.sum(0, keepdims=True).astype(x.dtype))

    if batched[0]:
        arrays = [
            filled(x) if is_mapped and size else x
            for x, is_mapped in zip(arrays, batched[1], strict=True)
        ]
        ok = ok.any()
    return _borrowed(ok, arrays), (False, batched[1])  # The call serves any `vmap` further out.
