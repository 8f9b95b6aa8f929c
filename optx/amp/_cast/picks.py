"""A cheaper derivative for the gather that picks each row's label out of the logits."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from optx.amp._cast.program import Op


def picked_axis(op: Op) -> int | None:
    """The axis from which a gather picks one entry for each row, as a cross-entropy does."""
    (x, indices), numbers = op.inputs, op.eqn.params["dimension_numbers"]
    axis, *others = numbers.start_index_map or (0, 0)
    rows = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    count = math.prod(x.aval.shape[i] for i in rows[0])
    fits = x.aval.size == count * x.aval.shape[axis] and op.outputs[0].aval.size == count
    is_ordered = all(list(own) == sorted(own) for own in rows)
    return axis if fits and is_ordered and indices.aval.size == count != 1 and not others else None


def masked_sum(op: Op, axis: int, x: Any, indices: Any) -> Any:
    """Such a gather, in a form whose backward pass joins the softmax's kernel.

    The gather's own is a scatter, for which the logits' cotangent is written in float32.
    """
    length = x.shape[axis]
    wanted = indices.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]).astype(int)
    if op.eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        wanted = wanted.clip(0, length - 1)
    positions = lax.broadcast_in_dim(lax.iota(wanted.dtype, length), x.shape, (axis,))
    return jnp.where(positions == wanted, x, 0).sum(axis).reshape(op.outputs[0].aval.shape)
