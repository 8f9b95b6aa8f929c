"""NAdam and NAdamW."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.checks import NON_NEGATIVE, Check, Rate, Scalar
from optx._base.numerics import cast, increment, keep, scalar_dtype, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.entry import transformation
from optx._core.protocol import Context, Flow, GradientTransformation
from optx.transforms._moments import Moments, Weights, bias_correction
from optx.transforms._optimizer import optimizer


@state_class(
    kind="AdamState",
    averages=("mu", "nu"),
    squares=("nu",),
    count="count",
    set_by={"mu": "state_dtype", "nu": "state_dtype"},
)
class NAdamState(NamedTuple):
    """The state of `nadam`, `nadamw` and `scale_by_nadam`.

    Attributes:
        count: Updates so far, an int32 scalar.
        mu_product: The product of the momentum coefficients so far, a scalar that starts at 1.
        mu: The first moment, shaped like the parameters.
        nu: The second moment.
    """

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu_product: jax.Array
    mu: Tree
    nu: Tree

    def settled(self, fresh: "NAdamState") -> "NAdamState":
        """Adam keeps no such product. It halves on each step, so it is soon as good as 0."""
        is_unknown = (self.mu_product == 1) & (self.count > 0)
        return self._replace(mu_product=jnp.where(is_unknown, 0, self.mu_product))


def nadam(
    learning_rate: Rate = 2e-3,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    momentum_decay: Scalar = 0.004,
    weight_decay: Rate = 0.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""Adam with Nesterov momentum that warms up, as in Paddle and torch.

    With $m$ and $v$ as in `adam`, $\mu_t = \beta_1 (1 - 0.96^{\psi t} / 2)$ and
    $\Pi_t = \mu_1 \cdots \mu_t$:

    $$u = -\eta \frac{\mu_{t+1} m / (1 - \Pi_{t+1}) + (1 - \mu_t) g / (1 - \Pi_t)}
    {\sqrt{v / (1 - \beta_2^t)} + \epsilon}$$

    `optax.nadam` is another algorithm, with a constant $\mu$. Here $\mu_t$ is computed from the
    count, so it does not freeze after about 2500 steps as Paddle's does.

    Args:
        learning_rate: $\eta \ge 0$: a number, a JAX scalar or a schedule.
        b1: $\beta_1$, in [0, 1).
        b2: $\beta_2$, in [0, 1).
        eps: $\epsilon \ge 0$.
        momentum_decay: $\psi \ge 0$: how fast $\mu_t$ rises from $\beta_1 / 2$ to $\beta_1$.
        weight_decay: $\lambda \ge 0$: $\lambda p$ is added to $g$ first. See also `nadamw`.
        state_dtype: "bfloat16" or "int8", for compact moments as in `adam`.

    Examples:
        >>> tx, grad = optx.nadam(1.0), jnp.array(1.0)
        >>> round(float(tx.update(grad, tx.init(grad))[0]), 4)
        -1.0565

    Reference:
        Dozat (2016), Incorporating Nesterov Momentum into Adam.
    """
    direction = _NAdam("nadam", b1, b2, eps, state_dtype, momentum_decay)
    return optimizer(direction, learning_rate, weight_decay)


def nadamw(
    learning_rate: Rate = 2e-3,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    momentum_decay: Scalar = 0.004,
    weight_decay: Rate = 0.01,
    state_dtype: Any = None,
    mask: Any = None,
) -> GradientTransformation:
    """`nadam` with the decoupled decay and the `mask` of `adamw`.

    Examples:
        >>> tx, params = optx.nadamw(0.5, weight_decay=0.25), jnp.array([8.0])
        >>> tx.update(jnp.zeros(1), tx.init(params), params)[0].tolist()
        [-1.0]
    """
    direction = _NAdam("nadamw", b1, b2, eps, state_dtype, momentum_decay)
    return optimizer(direction, learning_rate, weight_decay, decoupled=True, mask=mask)


def scale_by_nadam(
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    momentum_decay: Scalar = 0.004,
    state_dtype: Any = None,
) -> GradientTransformation:
    """The direction of `nadam`, without its learning rate, sign or weight decay.

    Examples:
        >>> tx, grad = optx.scale_by_nadam(), jnp.array(1.0)
        >>> round(float(tx.update(grad, tx.init(grad))[0]), 4)
        1.0565
    """
    return transformation(_NAdam("scale_by_nadam", b1, b2, eps, state_dtype, momentum_decay))


class _NAdam(Moments):
    state_type = NAdamState

    def __init__(
        self,
        call: str,
        b1: Scalar,
        b2: Scalar,
        eps: Scalar,
        state_dtype: Any,
        momentum_decay: Scalar,
    ) -> None:
        super().__init__(call, b1, b2, eps, state_dtype)
        self.psi = Check(self.name).precise("momentum_decay", momentum_decay, NON_NEGATIVE, 0.004)
        self.settings = {**self.settings, "momentum_decay": self.psi}

    def init(self, params: Tree, frozen: frozenset[Path]) -> NAdamState:
        mu, nu = self.zeros(params, signed=True), self.zeros(params, signed=False)
        return NAdamState(zero_count(), jnp.ones((), scalar_dtype(params)), mu, nu)

    def step(self, flow: Flow, state: NAdamState, ctx: Context) -> tuple[Flow, NAdamState]:
        count = increment(state.count)
        t, b1, psi = (cast(x, state.mu_product.dtype) for x in (count, self.b1, self.psi))
        mu_now, mu_next = (b1 * (1 - 0.96 ** (psi * step) / 2) for step in (t, t + 1))
        product = state.mu_product * mu_now
        # A b1 that is just below 1 may have been rounded to 1.
        below_one = lambda x: jnp.maximum(1 - x, jnp.finfo(x.dtype).epsneg)
        weights = Weights(
            mu=mu_next / below_one(product * mu_next),
            grad=below_one(mu_now) / below_one(product),
            nu=1 / bias_correction(self.b2, count, scalar_dtype(state.mu)),
        )
        product, weights = xla.in_one_kernel((product, weights))
        moments = state.mu, state.nu, None
        updates, mu, nu, _ = self.moved(flow, moments, count, weights, ctx)
        count, product = keep(ctx.ok, (count, product), (state.count, state.mu_product))
        return Flow(updates), NAdamState(count, product, mu, nu)
