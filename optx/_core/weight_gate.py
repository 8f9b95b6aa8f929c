"""The gate that checks `batch_weight`. The guard adds it to any step that has that argument."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.checks import NON_NEGATIVE, Check, is_real_scalar
from optx._base.numerics import cast
from optx._core.gate import Evidence, Gate
from optx._core.record import VALUE_TEST, Fault, fault_of


def batch_weight(call: str, extra: Mapping[str, Any], dtype: Any) -> jax.Array:
    """The extra argument `batch_weight` as a checked scalar, or 1 if it is not given."""
    weight = extra.get("batch_weight")
    weight = 1 if weight is None else weight
    return cast(Check(call).scalar("batch_weight", weight, NON_NEGATIVE, 1), dtype)


class WeightGate(Gate):
    """Skips a batch whose weight is negative or not finite.

    An empty batch, of weight 0, is skipped too, unless the transform accumulates micro-batches.
    The loss of an empty batch is often 0 / 0. The NaN gradient from that is not recorded as an
    overflow, since an overflow would lower the loss scale.
    """

    name = "update"

    def __init__(self, has_window: bool) -> None:
        self.has_window = has_window

    @classmethod
    def for_step(cls, extra: Mapping[str, Any], has_window: bool) -> list[Gate]:
        return [cls(has_window)] if is_real_scalar(extra.get("batch_weight")) else []

    def measure(self, norm: jax.Array, extra: Mapping[str, Any]) -> Mapping[str, jax.Array]:
        weight = batch_weight(self.name, extra, jnp.float32)
        with jax.named_scope(VALUE_TEST):
            is_refused = ~NON_NEGATIVE.holds(weight)
        return {
            "refused": is_refused,
            "square_unless_empty": jnp.where(weight == 0, 0, norm * norm),
        } | ({} if self.has_window else {"has_examples": weight > 0})

    def judge(self, state: Any, evidence: Evidence) -> jax.Array:
        # Judge by the workers whose batch is not empty. If their gradients are fine, any fault
        # comes from an empty one.
        fault, is_empty = fault_of(evidence.measured["square_unless_empty"]), evidence.fault != 0
        if not self.has_window:
            is_empty |= ~evidence.measured["has_examples"].astype(bool)
        fault = jnp.where(fault == 0, Fault.EMPTY.code_if(is_empty), fault)
        return jnp.where(evidence.measured["refused"].astype(bool), Fault.EXTRA.code, fault)
