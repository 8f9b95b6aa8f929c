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
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    trace: Tree | None  # The momentum buffer. None without momentum.


class _Trace(Rule):
    """`sgd` calls its setting `momentum` and `trace` calls it `decay`, so `argument` names it."""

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

    $$g \leftarrow g + \lambda p, \qquad b \leftarrow \mu b + g, \qquad u = -\eta\,b$$

    Args:
        learning_rate: $\eta \ge 0$: a number, a JAX scalar or a schedule.
        momentum: $\mu$, in [0, 1). With None or a plain 0, no buffer is kept.
        nesterov: Step by $-\eta\,(g + \mu b)$ instead. It needs momentum.
        weight_decay: $\lambda \ge 0$: coupled L2 decay.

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
    """The direction of `sgd` with `momentum=decay`, without its learning rate or sign.

    Examples:
        >>> tx, grads = optx.trace(0.5, nesterov=True), jnp.array([1.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [1.5]
    """
    return transformation(_Trace("trace", "decay", decay, nesterov))


def checked_momentum(call: str, name: str, momentum: Scalar, nesterov: bool) -> tuple[Scalar, bool]:
    check = Check(call)
    checked = check.precise(name, momentum, FRACTION, 0.9)
    if check.flag("nesterov", nesterov) and is_plain_zero(checked):
        raise ValueError(check.fault(name, "> 0 for nesterov=True", momentum, 0.9))
    return checked, bool(nesterov)
