"""SOAP's rule for a stack of matrices: Adam in a rotated basis, and the refresh of that basis."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.numerics import all_of, keep
from optx.transforms._adam import adam_direction
from optx.transforms._rules import Coefficients
from optx.transforms._soap.state import SoapStack

# Right after a refresh, no entry of Adam's direction is larger than this. Adam's entries are
# usually below 1.
_LARGEST_AFTER_REFRESH = 10.0

_dot = functools.partial(jnp.matmul, precision="highest")


def first_stack(shape: tuple[int, int, int], dtype: Any, max_size: int) -> SoapStack:
    """The first state for a stack of this shape: zeros, with the identity for each basis."""
    count, *sides = shape
    zeros = [jnp.zeros((count, n, n), dtype) if is_rotated(n, max_size) else None for n in sides]
    bases = [x if x is None else x + jnp.eye(x.shape[1], dtype=dtype)[None] for x in zeros]
    return SoapStack(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), *zeros, *bases)


def is_rotated(side: int, max_size: int) -> bool:
    return 1 < side <= max_size


def stepped(
    grads: jax.Array, stack: SoapStack, c: Coefficients, has_bases: jax.Array, ok: jax.Array | None
) -> tuple[jax.Array, SoapStack]:
    """The directions and the new stack. While `has_bases` is false, the moments stay at zero."""
    rotated, moves = _into_bases(grads, stack), all_of(ok, has_bases)
    mu = keep(moves, c.b1 * stack.mu + c.one_minus_b1 * rotated, stack.mu)
    nu = keep(moves, c.b2 * stack.nu + xla.weighted_square(c.one_minus_b2, rotated), stack.nu)
    directions = _out_of_bases(adam_direction(c.unbias_m * mu, c.unbias_v * nu, c), stack)

    def averaged(old: jax.Array | None, x: jax.Array) -> jax.Array | None:
        return None if old is None else keep(ok, c.b2 * old + c.one_minus_b2 * _dot(x, x.mT), old)

    # Only the bases read these averages, and no derivative passes through the bases.
    grads = lax.stop_gradient(grads)
    left, right = averaged(stack.left, grads), averaged(stack.right, grads.mT)
    return directions, stack._replace(mu=mu, nu=nu, left=left, right=right)


def with_first_bases(stack: SoapStack) -> SoapStack:
    """The bases after the first gradient: the eigenvectors, with the largest eigenvalue first."""

    def eigenvectors(average: jax.Array | None, old: Any) -> jax.Array | None:
        if average is None:
            return None
        return _unless_failed(_factorized(_eigenvectors, _normalized(average)), old)

    return stack._replace(
        left_basis=eigenvectors(stack.left, stack.left_basis),
        right_basis=eigenvectors(stack.right, stack.right_basis),
    )


def refreshed(stack: SoapStack, c: Coefficients) -> SoapStack:
    """The stack after one step of orthogonal iteration on each basis."""
    momentum, nu = _out_of_bases(stack.mu, stack), stack.nu
    if stack.left is not None:
        basis, order = _next_basis(stack.left, stack.left_basis)
        stack, nu = stack._replace(left_basis=basis), _reordered(nu, order, 0)
    if stack.right is not None:
        basis, order = _next_basis(stack.right, stack.right_basis)
        stack, nu = stack._replace(right_basis=basis), _reordered(nu, order, 1)
    mu = _into_bases(momentum, stack)
    # The first moment is rotated exactly, but the second is only reordered. After sparse gradients,
    # it can be zero where the first is not, and the next step would be divided by eps alone.
    least = jnp.square(c.unbias_m / _LARGEST_AFTER_REFRESH * mu) / c.unbias_v
    return stack._replace(mu=mu, nu=jnp.maximum(nu, least))


def _next_basis(average: jax.Array, basis: Any) -> tuple[jax.Array, jax.Array]:
    """The next basis, and for each of its columns, the old column that it comes from."""
    basis = lax.stop_gradient(basis)
    product = _dot(_normalized(average), basis)
    eigenvalues = (basis * product).sum(1)
    order = jnp.argsort(-eigenvalues)
    new = _factorized(lambda x: jnp.linalg.qr(x)[0], _reordered(product, order, 1))
    return _unless_failed(new, _reordered(basis, order, 1)), order


def _eigenvectors(x: jax.Array) -> jax.Array:
    return jnp.linalg.eigh(x)[1][:, ::-1]


def _factorized(fn: Callable[[jax.Array], jax.Array], stack: jax.Array) -> jax.Array:
    """`jax.vmap(fn)(stack)`, but on a CPU for one matrix at a time, even under a user's `vmap`.

    On a CPU, a batched factorization hands its matrices to XLA's thread pool, and blocks one of the
    pool's threads until they are done. If as many of them run at once as the pool has threads, the
    program hangs for ever.
    """
    in_turn = jax.vmap(jax.custom_batching.sequential_vmap(fn))
    return lax.platform_dependent(stack, cpu=in_turn, default=jax.vmap(fn))


def _normalized(average: jax.Array) -> jax.Array:
    """Each matrix divided by its largest entry, so that no factorization underflows or overflows.

    No derivative passes through it, since an eigenvector's is infinite at a repeated eigenvalue.
    """
    average = lax.stop_gradient(average)
    largest = jnp.abs(average).max((1, 2), keepdims=True)
    return average / jnp.clip(largest, np.finfo(average.dtype).tiny, 2.0**100)


def _unless_failed(new: jax.Array, old: jax.Array) -> jax.Array:
    """JAX gives NaN for a factorization that did not converge. That matrix keeps its old basis."""
    return jnp.where(jnp.isfinite(new).all((1, 2), keepdims=True), new, old)


def _reordered(x: jax.Array, order: jax.Array, axis: int) -> jax.Array:
    """Each matrix with its rows, for `axis` 0, or its columns in the given order."""
    return jax.vmap(functools.partial(jnp.take, axis=axis, mode="clip"))(x, order)


def _into_bases(x: jax.Array, stack: SoapStack) -> jax.Array:
    x = x if stack.left_basis is None else _dot(stack.left_basis.mT, x)
    return x if stack.right_basis is None else _dot(x, stack.right_basis)


def _out_of_bases(x: jax.Array, stack: SoapStack) -> jax.Array:
    x = x if stack.left_basis is None else _dot(stack.left_basis, x)
    return x if stack.right_basis is None else _dot(x, stack.right_basis.mT)
