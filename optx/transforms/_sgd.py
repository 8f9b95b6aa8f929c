"""Gradient descent and momentum."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from optx._base.checks import Check, is_plain_zero
from optx._base.conversion import Conversion
from optx._base.numerics import zero_count
from optx._base.optax_habits import refusing_optax_arguments
from optx._core.entry import transformation
from optx.transforms._rules import (
    FRACTION,
    Coefficients,
    GradientTransformation,
    Moment,
    Path,
    Rate,
    Rule,
    Scalar,
    Setting,
    Tree,
    optimizer,
    state_class,
)


@state_class(
    Conversion(only_schedules_count=True),
    averages=("trace",),
    count="count",
    set_by={"trace": "momentum"},
)
class TraceState(NamedTuple):
    """The state of `sgd` and `trace`."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    trace: Tree | None  # The momentum buffer. None without momentum.


class _Trace(Rule):
    """The momentum rule. `argument` is the name of its setting: "momentum" or "decay"."""

    state_type = TraceState

    def __init__(self, name: str, argument: str, momentum: Scalar, nesterov: bool) -> None:
        self.momentum, self.nesterov = checked_momentum(name, argument, momentum, nesterov)
        super().__init__(name, **{argument: Setting(self.momentum, FRACTION)})

    @staticmethod
    def step_leaf(grad: jax.Array, c: Coefficients, trace: Moment | None) -> jax.Array:
        if trace is None:
            return grad
        buffer = trace.add(grad, decay=c.momentum)
        return grad + c.momentum * buffer if c.nesterov else buffer

    def coefficients(self, state: TraceState, dtype: Any) -> dict[str, Any]:
        return {"momentum": self.momentum, "nesterov": self.nesterov}

    def init(self, params: Tree, frozen: frozenset[Path]) -> TraceState:
        buffer = None if is_plain_zero(self.momentum) else self.zeros(params)
        return TraceState(zero_count(), buffer)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        (name,) = self.settings
        return size / (1 - values[name])  # The buffer's limit, if all gradients are of this size.


@refusing_optax_arguments("accumulator_dtype")
def sgd(
    learning_rate: Rate,
    momentum: Scalar | None = 0.0,
    nesterov: bool = False,
    *,
    weight_decay: Rate = 0.0,
) -> GradientTransformation:
    r"""Gradient descent, with optional momentum.

    For the gradient $g$, the parameter $p$ and the momentum buffer $b$, the update $u$ is

    $$g \leftarrow g + \lambda p, \qquad b \leftarrow \mu b + g, \qquad u = -\eta\,b$$

    Args:
        learning_rate: $\eta \ge 0$, as a number, a JAX scalar or a schedule.
        momentum: $\mu$, in [0, 1). With None or a Python 0, no buffer is kept.
        nesterov: Whether the update is $-\eta\,(g + \mu b)$ instead. This needs momentum.
        weight_decay: $\lambda \ge 0$, as a number, a JAX scalar or a schedule. $\lambda$ times the
            parameter is added to the gradient first.

    Returns:
        The optimizer. Put it in `optx.chain` to skip the steps that have an inf or a NaN.

    Examples:
        >>> tx, grads = optx.sgd(0.5, momentum=0.5), jnp.array([1.0])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> tx.update(grads, state)[0].tolist()
        [-0.75]
    """
    momentum = 0.0 if momentum is None else momentum
    return optimizer(_Trace("sgd", "momentum", momentum, nesterov), learning_rate, weight_decay)


@refusing_optax_arguments("accumulator_dtype")
def trace(decay: Scalar, nesterov: bool = False) -> GradientTransformation:
    """Momentum: the direction of `sgd`, without its learning rate or minus sign.

    Args:
        decay: The share of the momentum buffer that each step keeps, in [0, 1). `sgd` calls it
            `momentum`.
        nesterov: Whether to return the gradient plus `decay` times the new buffer, in place of the
            buffer. This needs a `decay` above 0.

    Returns:
        A transform to put in a chain, before `scale_by_learning_rate`.

    Examples:
        >>> tx, grads = optx.trace(0.5, nesterov=True), jnp.array([1.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [1.5]
    """
    return transformation(_Trace("trace", "decay", decay, nesterov))


def checked_momentum(call: str, name: str, momentum: Scalar, nesterov: bool) -> tuple[Scalar, bool]:
    """Check a momentum, which is the argument `name` of `call`, and its `nesterov` flag."""
    check = Check(call)
    checked = check.precise(name, momentum, FRACTION, 0.9)
    if check.flag("nesterov", nesterov) and is_plain_zero(checked):
        raise ValueError(check.fault(name, "> 0 for nesterov=True", momentum, 0.9))
    return checked, bool(nesterov)
