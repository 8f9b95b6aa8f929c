"""The state that the guard keeps: what was skipped and why, and the loss scale."""

import enum
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from optx._base import checks, xla
from optx._base.conversion import Conversion
from optx._base.numerics import cast, increment, keep, scalar_dtype, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Tree

# `diagnose` finds the guard's work in a traced step by these name scopes: the test of the
# gradients, the tests of any other value for inf and NaN, and the decision to take the step.
GRADIENT_TEST, VALUE_TEST, VERDICT = "optx_gradient_test", "optx_value_test", "optx_verdict"


class Fault(enum.IntEnum):
    """Why a step was skipped. The numbers are stored in checkpoints."""

    NONE = 0
    OVERFLOW = 1  # The gradients held an inf, or their sum of squares was one.
    NAN = 2
    EXTRA = 3  # An extra argument of `update` had a value that a stage cannot take.
    UPDATE = 4  # A stage made a non-finite update.
    STATE = 5  # A stage turned its state non-finite.
    EMPTY = 6  # The batch had no examples.
    VETO = 7  # The gradients were finite, and a gate rejected the step.
    TOO_LARGE = 8  # Rates or factors would have made the updates overflow.
    LOSS = 9  # The `loss` that `update` was given was not finite.
    OTHER_SETTING = 10  # A setting that is not among `NAMED_SETTINGS` was out of range.
    SETTING = 32  # One of `NAMED_SETTINGS` was out of range. Its position is added to the code.

    @property
    def code(self) -> jax.Array:
        return cast(int(self), jnp.int8)

    def code_if(self, flag: jax.Array) -> jax.Array:
        return jnp.where(flag, self.code, Fault.NONE.code)


# The settings that `explain` can name, with their ranges. A new setting need not be listed: it is
# checked all the same, and recorded as `OTHER_SETTING`. The order is stored in checkpoints.
NAMED_SETTINGS = {
    **dict.fromkeys(["learning_rate", "weight_decay", "rate", "factor"], checks.FINITE),
    **dict.fromkeys(["b1", "b2", "momentum", "decay"], checks.FRACTION),
    **dict.fromkeys(["eps", "momentum_decay"], checks.NON_NEGATIVE),
    **dict.fromkeys(["max_norm", "threshold"], checks.POSITIVE),
    "low": checks.LOWER_BOUND,
    "high": checks.UPPER_BOUND,
    "residual_decay": checks.UNIT,
    "consistent_rms": checks.FINITE_POSITIVE,
    "eps_root": checks.NON_NEGATIVE,
}


def fault_of_setting(name: str, allowed: checks.Range) -> jax.Array:
    """The code to record if the setting `name` is outside `allowed`."""
    if NAMED_SETTINGS.get(name) != allowed:
        return Fault.OTHER_SETTING.code
    return Fault.SETTING.code + list(NAMED_SETTINGS).index(name)


def fault_of(squares: jax.Array) -> jax.Array:
    """The code of the fault that each sum of squared gradients shows."""
    return jnp.where(jnp.isnan(squares), Fault.NAN.code, Fault.OVERFLOW.code_if(jnp.isinf(squares)))


@state_class(
    Conversion(spare=("leaf_faults",)), set_by={"leaf_faults": "number of floating leaves"}
)
class SkipRecord(NamedTuple):
    """What `report` and `explain` read."""

    steps: jax.Array  # The calls that were not skipped.
    skipped: jax.Array
    consecutive_skipped: jax.Array
    grad_norm: jax.Array
    # The last three fields describe the latest skip.
    steps_at_skip: jax.Array  # The value that `steps` had then.
    fault: jax.Array  # A `Fault`.
    leaf_faults: jax.Array  # A `Fault` for each trainable leaf, in tree order; at least one slot.


class HasScale(Protocol):
    """All that the core reads of a loss scale's state."""

    @property
    def scale(self) -> jax.Array: ...


@state_class(inner=("record", "loss_scale", "inner"), set_by={"loss_scale": "loss scale"})
class GuardState(NamedTuple):
    """The state of a transform that holds a chain."""

    record: SkipRecord
    loss_scale: HasScale | None
    inner: Any  # The stages' states. On a bad step, only those of gates may change.


def empty_record(params: Tree) -> SkipRecord:
    """The record before the first call."""
    return SkipRecord(
        steps=zero_count(),
        skipped=zero_count(),
        consecutive_skipped=zero_count(),
        grad_norm=jnp.zeros((), scalar_dtype(params)),
        steps_at_skip=zero_count(),
        fault=jnp.zeros((), jnp.int8),
        leaf_faults=jnp.zeros(max(len(jax.tree.leaves(params)), 1), jnp.int8),
    )


def recorded(
    old: SkipRecord, norm: jax.Array, fault: jax.Array, leaf_faults: jax.Array
) -> SkipRecord:
    """The record after one more call."""
    taken = old._replace(steps=increment(old.steps), consecutive_skipped=zero_count())
    skipped = old._replace(
        skipped=increment(old.skipped),
        consecutive_skipped=increment(old.consecutive_skipped),
        steps_at_skip=old.steps,
        fault=fault,
        leaf_faults=leaf_faults,
    )
    norm = xla.overwriting(norm, old.grad_norm, old.steps)
    with jax.named_scope(VERDICT):
        is_taken = fault == 0
    return keep(is_taken, taken, skipped)._replace(grad_norm=norm)


def with_record(inner: Any, params: Tree) -> GuardState:
    """Wrap the state `inner` of stages that have run without a guard in a new `GuardState`."""
    return GuardState(empty_record(params), None, inner)
