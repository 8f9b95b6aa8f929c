"""Keep a worker whose rows are all padding out of the collectives in a loss.

A mean over none of its rows is 0 / 0, and a `pmean` would hand that NaN to all the other workers.
So each sum over the workers takes the mean of the others in place of such a NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from optx._base.jaxprs import AnyJaxpr, bind, evaluated, plain_call
from optx._base.trees import is_trainable
from optx._exchange.workers import Workers


def without_empty_workers(
    closed: AnyJaxpr, inputs: Sequence[Any], workers: Workers, is_empty: jax.Array
) -> list[Any]:
    """The results of a jaxpr. Only the sums outside its loops and custom rules are changed."""

    def run(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if body := plain_call(eqn):
            return evaluated(body, operands, run)
        is_sum = eqn.primitive.name == "psum" and not eqn.params["axis_index_groups"]
        if is_sum and eqn.params["axes"] == (workers.axis,) and all(map(is_trainable, operands)):
            return list(map(total, operands))
        return bind(eqn, operands)

    def total(x: jax.Array) -> jax.Array:
        is_missing = is_empty & jnp.isnan(x)
        parts = jnp.where(is_missing, 0, x), (~is_missing).astype(x.dtype)
        of_others, others = jax.lax.psum(parts, workers.axis)
        return of_others * (workers.size / others)

    return evaluated(closed, inputs, run)
