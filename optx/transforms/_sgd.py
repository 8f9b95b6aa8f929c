"""Gradient descent and momentum."""

from collections.abc import Mapping
from typing import NamedTuple

import jax

from optx._base.checks import FRACTION, Check, Rate, Scalar, is_plain_zero
from optx._base.numerics import cast, increment, keep, wide_zeros, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, unzip
from optx._core.entry import transformation
from optx._core.protocol import Context, Flow, GradientTransformation, Stage
from optx.transforms._optimizer import optimizer


@state_class(
    averages=("trace",),
    count="count",
    only_schedules_count=True,
    set_by={"trace": "momentum"},
)
class TraceState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    trace: Tree | None  # None without momentum.


def sgd(
    learning_rate: Rate,
    *,
    momentum: Scalar = 0.0,
    nesterov: bool = False,
    weight_decay: Rate = 0.0,
) -> GradientTransformation:
    r"""Gradient descent, with optional momentum.

    $$g \leftarrow g + \lambda p, \qquad b \leftarrow \mu b + g, \qquad u = -\eta\,b$$

    Args:
        learning_rate: $\eta \ge 0$: a number, a JAX scalar or a schedule.
        momentum: $\mu$, in [0, 1). A plain 0 keeps no buffer.
        nesterov: Step by $-\eta\,(g + \mu b)$ instead. It needs momentum.
        weight_decay: $\lambda \ge 0$: coupled L2 decay.

    Examples:
        >>> tx, grads = optx.sgd(0.5, momentum=0.5), jnp.array([1.0])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> tx.update(grads, state)[0].tolist()
        [-0.75]
    """
    return optimizer(_Trace("sgd", "momentum", momentum, nesterov), learning_rate, weight_decay)


def trace(decay: Scalar, *, nesterov: bool = False) -> GradientTransformation:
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


class _Trace(Stage):
    state_type = TraceState

    def __init__(self, name: str, argument: str, momentum: Scalar, nesterov: bool) -> None:
        self.momentum, self.nesterov = checked_momentum(name, argument, momentum, nesterov)
        self.name, self.argument, self.settings = name, argument, {argument: self.momentum}

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return size / (1 - values[self.argument])  # The buffer's limit, if all gradients are so.

    def init(self, params: Tree, frozen: frozenset[Path]) -> TraceState:
        buffers = None if is_plain_zero(self.momentum) else wide_zeros(params)
        return TraceState(zero_count(), buffers)

    def step(self, flow: Flow, state: TraceState, ctx: Context) -> tuple[Flow, TraceState]:
        count = keep(ctx.ok, increment(state.count), state.count)
        if is_plain_zero(self.momentum):
            return flow, TraceState(count, None)
        grads = flow.values()
        leaf = lambda g, b: momentum_step(g, b, self.momentum, ctx.ok, self.nesterov)
        updates, buffers = unzip(grads, jax.tree.map(leaf, grads, state.trace), 2)
        return Flow(updates), TraceState(count, buffers)


@jax.jit(static_argnums=4)
def momentum_step(
    grad: jax.Array, buffer: jax.Array, momentum: Scalar, ok: jax.Array | None, nesterov: bool
) -> tuple[jax.Array, jax.Array]:
    """One leaf's direction and new momentum buffer. If `ok` is false, the buffer is unchanged."""
    grad, momentum = cast(grad, buffer.dtype), cast(momentum, buffer.dtype)
    buffer = keep(ok, momentum * buffer + grad, buffer)
    return grad + momentum * buffer if nesterov else buffer, buffer
