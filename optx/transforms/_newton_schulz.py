"""Orthogonalize matrices by the Newton-Schulz iteration."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.meshes import Layout
from optx._exchange.dealing import Axes, dealt_out, sharded_like, stacks

# Each matrix is multiplied by the root of this number, so that its Gram matrix lies above float16's
# subnormals. The square of that Gram matrix still stays below 65504, the largest float16.
_GRAM_SCALE = 128


def orthogonalized(
    batches: list[jax.Array], layouts: list[Layout], eps: Any, coefficients: jax.Array, steps: int
) -> list[jax.Array]:
    """Each of `batches`, with the singular values of its matrices brought near 1.

    The batches that `stacks` groups together are concatenated, and iterated as one array.
    """
    done = {}
    for stack in stacks(batches, layouts):
        outputs, last = _orthogonalized_stack(
            [batches[i] for i in stack], layouts[stack[0]][0], eps, coefficients, steps
        )
        done |= zip(stack, outputs, strict=True)
        # Make the next stack wait for this one, so that it can reuse the scratch memory.
        eps = xla.ordered_after(eps, last)
    return [done[i] for i in range(len(batches))]


@jax.jit(static_argnums=(1, 4))
def _orthogonalized_stack(
    batches: list[jax.Array], split: Axes, eps: Any, coefficients: Any, steps: int
) -> Any:
    """The results for one stack, and a scalar that depends on them, for `xla.ordered_after`."""
    wide = batches[0].dtype

    def normalized(x: jax.Array) -> jax.Array:
        # The iteration diverges if the norm comes out too small, as it does when squares underflow.
        # So add the largest total that such squares could have had.
        lost = x.shape[1] * x.shape[2] * float(np.finfo(wide).tiny)
        norm = jnp.sqrt(jnp.square(x).sum((1, 2), keepdims=True) + lost)
        return x * (_GRAM_SCALE**0.5 / (norm + eps.astype(wide)))

    def run(dtype: Any) -> Any:
        iterate = functools.partial(_iterated, coefficients=coefficients.astype(wide), steps=steps)
        inputs = [normalized(x).astype(dtype) for x in batches]
        stack = dealt_out(iterate, jnp.concatenate(inputs), split)
        parts = map(sharded_like, lax.split(stack, [len(x) for x in batches]), inputs)
        return [x.astype(wide) * _GRAM_SCALE**-0.5 for x in parts], jnp.abs(stack[0, 0, 0]).astype(
            wide
        )

    half, full = (functools.partial(run, t) for t in (jnp.float16, wide))
    if wide != jnp.float32:
        return full()
    return lax.platform_dependent(cuda=half, rocm=half, default=full)


def _iterated(x: jax.Array, coefficients: jax.Array, steps: int) -> jax.Array:
    """`steps` times X <- P X, where P = a + b R + c R**2 and R is the Gram matrix X X^T.

    For a long matrix, several steps run on the small R alone, as R <- P R P, and X is multiplied
    once by the product of their P. Rounding errors grow twelvefold in each such step, so R is taken
    from X again every second step. Only the usual five steps can end with a run of three.
    """
    (a, b, c), wide = jnp.unstack(coefficients), coefficients.dtype
    is_tall = x.shape[1] > x.shape[2]
    short, long = sorted(x.shape[1:])
    runs = [2, 3] if steps == 5 else [2] * (steps // 2) + [1] * (steps % 2)
    precision = "default" if x.dtype == jnp.float16 else "highest"
    dot = functools.partial(jnp.matmul, precision=precision)
    for run in runs if 2 * long > 3 * short else [1] * steps:
        gram, product = dot(x.mT, x) if is_tall else dot(x, x.mT), None
        for left in reversed(range(run)):
            p = b / _GRAM_SCALE * gram.astype(wide) + c / _GRAM_SCALE**2 * dot(gram, gram).astype(
                wide
            )
            p = (p + a * jnp.eye(short, dtype=wide)[None]).astype(x.dtype)
            product = p if product is None else dot(p, product)
            gram = dot(dot(p, gram), p.mT) if left else gram
        x = dot(x, product.mT) if is_tall else dot(product, x)
    return x
