"""Adam and AdamW."""

from typing import Any, NamedTuple

import jax

from optx._base import xla
from optx._base.checks import Check, Rate, Scalar
from optx._base.numerics import increment, keep, scalar_dtype, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.entry import transformation
from optx._core.protocol import Context, Flow, GradientTransformation
from optx.transforms._moments import Moments, Weights, bias_correction
from optx.transforms._optimizer import optimizer


@state_class(
    averages=("mu", "nu", "nu_max"),
    squares=("nu",),
    count="count",
    set_by={"mu": "state_dtype", "nu": "state_dtype", "nu_max": "amsgrad"},
)
class AdamState(NamedTuple):
    """The state of `adam`, `adamw` and `scale_by_adam`.

    Attributes:
        count: Updates so far, an int32 scalar.
        mu: The first moment, shaped like the parameters.
        nu: The second moment.
        nu_max: The largest `nu` so far with `amsgrad`, and otherwise None.
    """

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: Tree
    nu: Tree
    nu_max: Tree | None = None


def adam(
    learning_rate: Rate = 1e-3,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Rate = 0.0,
    amsgrad: bool = False,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""Adam, with optional coupled L2 decay.

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad v \leftarrow \beta_2 v + (1 - \beta_2) g^2,
    \qquad u = -\eta \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}$$

    Args:
        learning_rate: $\eta \ge 0$: a number, a JAX scalar or a schedule.
        b1: $\beta_1$, in [0, 1).
        b2: $\beta_2$, in [0, 1).
        eps: $\epsilon \ge 0$.
        weight_decay: $\lambda \ge 0$: $\lambda p$ is added to $g$ first. See also `adamw`.
        amsgrad: Divide by the running maximum of the raw $v$, as Paddle and torch do. optax takes
            the maximum after bias correction.
        state_dtype: "bfloat16" or "int8", as a dtype or a name, stores the moments in 4 or about
            2 bytes a parameter instead of 8, rounded stochastically. Arithmetic stays float32.

    Examples:
        >>> tx, grads = optx.adam(0.5), jnp.array([300.0, 0.0, -0.1])
        >>> tx.update(grads, tx.init(grads))[0].round(4).tolist()
        [-0.5, -0.0, 0.5]

    Reference:
        Kingma and Ba (2015), https://arxiv.org/abs/1412.6980.
    """
    return optimizer(_Adam("adam", b1, b2, eps, state_dtype, amsgrad), learning_rate, weight_decay)


def adamw(
    learning_rate: Rate = 1e-3,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Rate = 0.01,
    amsgrad: bool = False,
    state_dtype: Any = None,
    mask: Any = None,
) -> GradientTransformation:
    r"""`adam` with decoupled decay: $-\eta \lambda p$ is added to the update, not to the moments.

    The default $\lambda$ is Paddle's and torch's; optax's is 1e-4. `mask` picks the leaves that
    decay, as for `add_decayed_weights`.

    Examples:
        >>> tx, params = optx.adamw(0.5, weight_decay=0.25), jnp.array([8.0])
        >>> tx.update(jnp.zeros(1), tx.init(params), params)[0].tolist()
        [-1.0]

    Reference:
        Loshchilov and Hutter (2019), https://arxiv.org/abs/1711.05101.
    """
    direction = _Adam("adamw", b1, b2, eps, state_dtype, amsgrad)
    return optimizer(direction, learning_rate, weight_decay, decoupled=True, mask=mask)


def scale_by_adam(
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    amsgrad: bool = False,
    state_dtype: Any = None,
) -> GradientTransformation:
    """The direction of `adam`, without its learning rate, sign or weight decay.

    Examples:
        >>> tx, grads = optx.scale_by_adam(), jnp.array([300.0])
        >>> tx.update(grads, tx.init(grads))[0].round(4).tolist()
        [1.0]
    """
    return transformation(_Adam("scale_by_adam", b1, b2, eps, state_dtype, amsgrad))


class _Adam(Moments):
    state_type = AdamState

    def __init__(
        self, call: str, b1: Scalar, b2: Scalar, eps: Scalar, state_dtype: Any, amsgrad: bool
    ) -> None:
        super().__init__(call, b1, b2, eps, state_dtype)
        self.amsgrad = Check(self.name).flag("amsgrad", amsgrad)

    def init(self, params: Tree, frozen: frozenset[Path]) -> AdamState:
        mu, nu = self.zeros(params, signed=True), self.zeros(params, signed=False)
        return AdamState(zero_count(), mu, nu, self.zeros(params, False) if self.amsgrad else None)

    def step(self, flow: Flow, state: AdamState, ctx: Context) -> tuple[Flow, AdamState]:
        count = increment(state.count)
        corrected = lambda decay: 1 / bias_correction(decay, count, scalar_dtype(state.mu))
        weights = xla.in_one_kernel(Weights(corrected(self.b1), None, corrected(self.b2)))
        updates, *moments = self.moved(flow, state[1:], count, weights, ctx)
        return Flow(updates), AdamState(keep(ctx.ok, count, state.count), *moments)
