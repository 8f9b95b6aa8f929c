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
    """A loss can be NaN while its gradients are finite, as it is for a label that is out of range.

    The loss is computed before it is scaled. So if the gradients are not finite either, the fault
    is still the loss's, and no lower loss scale would cure it.
    """

    name = "update"

    def measure(self, norm: jax.Array, extra: Mapping[str, Any]) -> Mapping[str, jax.Array]:
        with jax.named_scope(VALUE_TEST):
            return {"is_bad": ~stacked(jnp.isfinite(x).all() for x in losses_in(extra)).all()}

    def judge(self, state: Any, evidence: Evidence) -> jax.Array:
        return jnp.where(evidence.measured["is_bad"].astype(bool), Fault.LOSS.code, evidence.fault)
