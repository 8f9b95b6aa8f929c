"""Keep a worker whose rows are all padding out of the collectives in a loss.

On such a worker, a mean over the real rows is 0 / 0, and a `pmean` would pass that NaN to all the
other workers. So in each sum over the workers, such a NaN is replaced by the mean of the other
workers' values.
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
    """Evaluate a jaxpr, with the NaNs of empty workers replaced in each `psum` over the workers.

    `is_empty` says whether this worker is empty. A `psum` inside a loop or a custom derivative rule
    is left as it is.
    """

    def run(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if body := plain_call(eqn):
            return evaluated(body, operands, run)
        is_sum = eqn.primitive.name == "psum" and not eqn.params["axis_index_groups"]
        if is_sum and eqn.params["axes"] == (workers.axis,) and all(map(is_trainable, operands)):
            return list(map(sum_over_workers, operands))
        return bind(eqn, operands)

    def sum_over_workers(x: jax.Array) -> jax.Array:
        is_missing = is_empty & jnp.isnan(x)
        parts = jnp.where(is_missing, 0, x), (~is_missing).astype(x.dtype)
        valid_sum, valid_count = jax.lax.psum(parts, workers.axis)
        return valid_sum * (workers.size / valid_count)

    return evaluated(closed, inputs, run)
