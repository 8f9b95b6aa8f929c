"""The gate that skips a step whose loss is not finite. The guard adds it if `loss=` is given."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.numerics import stacked
from optx._base.trees import trainable
from optx._core.gate import Evidence, Gate
from optx._core.record import VALUE_TEST, Fault


def losses_in(extra: Mapping[str, Any]) -> list[Any]:
    """The floating arrays of the argument `loss`, which may be a tree."""
    return jax.tree.leaves(trainable(extra.get("loss")))


class LossGate(Gate):
    """Skips a step whose loss is inf or NaN.

    The gradients can be finite even then, as they are for a label that is out of range. If they are
    not finite either, the loss is still recorded as the cause. It is computed before it is scaled,
    so a lower loss scale would not help.
    """

    name = "update"

    def measure(self, norm: jax.Array, extra: Mapping[str, Any]) -> Mapping[str, jax.Array]:
        with jax.named_scope(VALUE_TEST):
            return {"is_bad": ~stacked(jnp.isfinite(x).all() for x in losses_in(extra)).all()}

    def judge(self, state: Any, evidence: Evidence) -> jax.Array:
        return jnp.where(evidence.measured["is_bad"].astype(bool), Fault.LOSS.code, evidence.fault)
