"""The momentum rule of Deep Gradient Compression, for one leaf on one worker."""

import dataclasses

import jax

from optx._base import xla
from optx._base.checks import Scalar
from optx._base.numerics import cast, keep, scalar_dtype
from optx._exchange.largest_entries import taken_out
from optx._exchange.sparse import SparseGrad, check_k, check_real
from optx._exchange.top_k import largest
from optx._exchange.wire import WIRES
from optx.transforms._sgd import checked_momentum

# The momentum u, which is None without momentum, and the residual v.
Buffers = tuple[jax.Array | None, jax.Array]


def dgc_step(
    u: jax.Array,
    v: jax.Array,
    grad: jax.Array,
    k: int,
    *,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
) -> tuple[jax.Array, jax.Array, SparseGrad]:
    r"""Compress the gradient of one leaf on one worker, as Paddle's DGC operator does.

    This is the rule that `dgc` applies to each large leaf, without the exchange between workers.
    First the gradient $g$ is added to the momentum $u$, and the momentum to the residual $v$:

    $$u \leftarrow m u + g, \quad v \leftarrow v + u \qquad \text{or, for Nesterov,} \qquad
    u \leftarrow m (u + g), \quad v \leftarrow v + u + g$$

    Then the `k` entries of $v$ that are largest in magnitude are taken out to be sent, and both $u$
    and $v$ are set to zero at those positions.

    Args:
        u: The momentum buffer. Start it as zeros.
        v: The residual, which is the sum of what has not been sent yet. Start it as zeros.
        grad: This worker's gradient, with the same shape as `u` and `v`.
        k: The number of entries to send, from 1 to `grad.size`. It must be a Python integer, not a
            traced value.
        momentum: $m$, in [0, 1).
        nesterov: Whether to use Nesterov's form, which needs a momentum above 0.

    Returns:
        The new `u`, the new `v`, and a `SparseGrad` of the entries to send. All values are in
        float32 or wider.

    Examples:
        >>> zeros, grad = jnp.zeros(3), jnp.array([1.0, -4.0, 2.0])
        >>> u, v, sent = optx.dgc_step(zeros, zeros, grad, 1, momentum=0.9, nesterov=False)
        >>> v.tolist(), sent.to_dense(3).tolist()
        ([1.0, 0.0, 2.0], [0.0, -4.0, 0.0])
    """
    for name, x in {"u": u, "v": v, "grad": grad}.items():
        check_real("dgc_step", name, x)
    if not u.shape == v.shape == grad.shape:
        raise ValueError(
            f"dgc_step: u, v and grad must have one shape, got {u.shape}, {v.shape} and "
            f"{grad.shape}. Start u and v as jnp.zeros(grad.shape)."
        )
    rule = Rule(*checked_momentum("dgc_step", "momentum", momentum, nesterov))
    return _step(rule, u, v, grad, check_k("dgc_step", k, grad.size))


@jax.jit(static_argnums=4)
def _step(
    rule: "Rule", u: jax.Array, v: jax.Array, grad: jax.Array, k: int
) -> tuple[jax.Array, jax.Array, SparseGrad]:
    dtype = scalar_dtype([u, v, grad])
    u, v = rule.accumulated((cast(u, dtype), cast(v, dtype)), grad, None)
    indices = largest([[v.ravel()]], (k,))[0][0]
    v, values = taken_out(v, indices, None, WIRES["exact"])
    return xla.set_in_place(u, indices, 0.0), v, SparseGrad(indices, values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """How a worker's buffers u and v take in a gradient, in a sparse and in a dense phase."""

    momentum: Scalar
    nesterov: bool = dataclasses.field(metadata={"static": True})
    residual_decay: Scalar | None = None  # None means 1, and saves the multiplication.

    def decayed(self, v: jax.Array) -> jax.Array:
        """The residual `v`, multiplied by `residual_decay`."""
        return v if self.residual_decay is None else cast(self.residual_decay, v.dtype) * v

    @jax.jit
    def accumulated(self, buffers: Buffers, grad: jax.Array, ok: jax.Array | None) -> Buffers:
        """Add `grad` to the momentum u, and u to the residual v, by the rule of `dgc_step`.

        If `ok` is false, the buffers are returned unchanged. None counts as true.
        """
        u, v = buffers
        grad, m, rest = cast(grad, v.dtype), cast(self.momentum, v.dtype), self.decayed(v)
        if u is None:
            return None, keep(ok, rest + grad, v)
        u = keep(ok, xla.weighted_sum(m, u, grad) if self.nesterov else m * u + grad, u)
        return u, keep(ok, rest + u + grad if self.nesterov else rest + u, v)

    @jax.jit
    def dense_message(self, buffers: Buffers, grad: jax.Array) -> jax.Array:
        """What a worker sends in a dense phase: `sgd`'s direction for its gradient, plus v.

        This is linear in u and in the gradient. So its mean over the workers is `sgd`'s direction
        for their mean gradient, plus any residual that a sparse phase left.
        """
        u, v = buffers
        grad, m = cast(grad, v.dtype), cast(self.momentum, v.dtype)
        if u is None:
            return v + grad
        return v + (grad + m * (m * u + grad) if self.nesterov else m * u + grad)

    @jax.jit
    def after_dense(self, buffers: Buffers, mean: jax.Array) -> Buffers:
        """The buffers after a dense round, given the workers' `mean` of `dense_message`.

        All of v was sent, so v becomes zero. The new u comes from solving the formula of
        `dense_message` for `sgd`'s momentum buffer, which saves a second exchange for the mean
        gradient.
        """
        u, v = buffers
        if u is None:
            return None, xla.zeros_after(mean)
        m = cast(self.momentum, v.dtype)
        u = mean / (1 + m) + (m * u - v) / (1 + m) if self.nesterov else mean - v
        return u, xla.zeros_after(u)
