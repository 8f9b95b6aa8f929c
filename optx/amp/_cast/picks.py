"""A cheaper derivative for the gather that picks each row's label out of the logits."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from optx.amp._cast.program import Op


def picked_axis(op: Op) -> int | None:
    """The axis along which a gather picks one entry of each row, as a cross-entropy does.

    None if the gather does anything else.
    """
    (x, indices), numbers = op.inputs, op.eqn.params["dimension_numbers"]
    axis, *other_axes = numbers.start_index_map or (0, 0)
    batching_axes = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    n_rows = math.prod(x.aval.shape[i] for i in batching_axes[0])
    fits = x.aval.size == n_rows * x.aval.shape[axis] and op.outputs[0].aval.size == n_rows
    is_ordered = all(list(axes) == sorted(axes) for axes in batching_axes)
    return (
        axis
        if fits and is_ordered and indices.aval.size == n_rows != 1 and not other_axes
        else None
    )


def masked_sum(op: Op, axis: int, x: Any, indices: Any) -> Any:
    """Compute a gather that `picked_axis` accepts, as a sum over `axis` under a one-hot mask.

    XLA fuses the backward pass of this form into the kernel of the softmax. The backward pass of a
    gather is a scatter, for which the cotangent of the logits is written to memory in float32.
    """
    length = x.shape[axis]
    wanted = indices.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]).astype(int)
    if op.eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        wanted = wanted.clip(0, length - 1)
    positions = lax.broadcast_in_dim(lax.iota(wanted.dtype, length), x.shape, (axis,))
    return jnp.where(positions == wanted, x, 0).sum(axis).reshape(op.outputs[0].aval.shape)
