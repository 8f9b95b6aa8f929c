"""NAdam and NAdamW."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.conversion import Conversion
from optx._base.numerics import cast, scalar_dtype, zero_count
from optx._base.optax_habits import refusing_optax_arguments
from optx._core.entry import transformation
from optx.transforms._adam import (
    ZERO,
    adam_coefficients,
    adam_direction,
    adam_settings,
    direction_bound,
)
from optx.transforms._rules import (
    NON_NEGATIVE,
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


def _fill_in_mu_product(converted: "NAdamState", fresh: "NAdamState") -> "NAdamState":
    """Set `mu_product` to 0 in a state that was converted from Adam's, which lacks that field.

    The product about halves on each early step, so a run of NAdam would soon have had nearly 0.
    """
    is_unknown = (converted.mu_product == 1) & (converted.count > 0)
    return converted._replace(mu_product=jnp.where(is_unknown, 0, converted.mu_product))


@state_class(
    Conversion(kind="AdamState", finish=_fill_in_mu_product),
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


class _NAdam(Rule):
    state_type = NAdamState

    def __init__(
        self,
        name: str,
        settings: dict[str, Setting],
        state_dtype: Any,
        momentum_decay: Scalar,
    ) -> None:
        decay = Setting(momentum_decay, NON_NEGATIVE, 0.004)
        super().__init__(name, state_dtype, **settings, momentum_decay=decay)

    @staticmethod
    def step_leaf(grad: jax.Array, c: Coefficients, mu: Moment, nu: Moment) -> jax.Array:
        m = mu.add(grad, decay=c.b1, weight=c.one_minus_b1)
        v = nu.add_square(grad, decay=c.b2, weight=c.one_minus_b2)
        return adam_direction(c.unbias_m * m + c.share_of_grad * grad, c.unbias_v * v, c)

    def coefficients(self, state: NAdamState, dtype: Any) -> dict[str, Any]:
        now, following = self._momentum(state, 0), self._momentum(state, 1)
        # A b1 that is just below 1 may have been rounded to 1.
        one_minus = lambda x: jnp.maximum(1 - x, jnp.finfo(x.dtype).epsneg)
        return adam_coefficients(self, state.count, dtype) | {
            "unbias_m": following / one_minus(state.mu_product * following),
            "share_of_grad": one_minus(now) / one_minus(state.mu_product),
        }

    def advanced(self, state: NAdamState) -> NAdamState:
        state = super().advanced(state)
        return state._replace(mu_product=state.mu_product * self._momentum(state, 0))

    def _momentum(self, state: NAdamState, ahead: int) -> jax.Array:
        """The momentum coefficient of update number `state.count + ahead`."""
        numbers = state.count, self.value("b1"), self.value("momentum_decay")
        t, b1, decay = (cast(x, state.mu_product.dtype) for x in numbers)
        return b1 * (1 - 0.96 ** (decay * (t + ahead)) / 2)

    def init(self, params: Tree, frozen: frozenset[Path]) -> NAdamState:
        mu, nu = self.zeros(params), self.zeros(params, is_square=True)
        return NAdamState(zero_count(), jnp.ones((), scalar_dtype(params)), mu, nu)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return direction_bound(size)


@refusing_optax_arguments("mu_dtype")
def nadam(
    learning_rate: Rate = 2e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = ZERO,
    momentum_decay: Scalar = 0.004,
    weight_decay: Rate = 0.0,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""Adam with a Nesterov momentum that warms up, as in Paddle and torch.

    With $m$ and $v$ as in `adam`, $\mu_t = \beta_1 (1 - 0.96^{\psi t} / 2)$ and $\Pi_t = \mu_1
    \cdots \mu_t$, the update is

    $$u = -\eta \frac{\mu_{t+1} m / (1 - \Pi_{t+1}) + (1 - \mu_t) g / (1 - \Pi_t)}
    {\sqrt{v / (1 - \beta_2^t)} + \epsilon}$$

    `optax.nadam` is a different algorithm, with a constant $\mu$. Paddle's $\mu_t$ stops changing
    after about 2500 steps. Here it is computed from the count, so it goes on rising.

    Args:
        learning_rate: $\eta \ge 0$, as a number, a JAX scalar or a schedule.
        b1: $\beta_1$, the decay of the first moment $m$, in [0, 1).
        b2: $\beta_2$, the decay of the second moment $v$, in [0, 1).
        eps: $\epsilon \ge 0$, which is added to the root of the second moment.
        eps_root: A number, 0 by default, that is added under the root. With it, the update has a
            moderate derivative even where the second moment is near 0, as meta-learning needs.
        momentum_decay: $\psi \ge 0$, which sets how fast the momentum coefficient rises from
            $\beta_1 / 2$ to $\beta_1$.
        weight_decay: $\lambda \ge 0$, as a number, a JAX scalar or a schedule. $\lambda$ times the
            parameter is added to the gradient first. For decoupled decay, use `nadamw`.
        state_dtype: "bfloat16" or "int8", as a dtype or a name, stores the moments in 4 or about 2
            bytes a parameter instead of 8. They are rounded stochastically, and the arithmetic
            stays in float32.

    Returns:
        The optimizer. Put it in `optx.chain` to skip the steps that have an inf or a NaN.

    Examples:
        >>> tx, grad = optx.nadam(1.0), jnp.array(1.0)
        >>> round(float(tx.update(grad, tx.init(grad))[0]), 4)
        -1.0565

    Reference:
        Dozat (2016), Incorporating Nesterov Momentum into Adam.
    """
    direction = _NAdam("nadam", adam_settings(b1, b2, eps, eps_root), state_dtype, momentum_decay)
    return optimizer(direction, learning_rate, weight_decay)


@refusing_optax_arguments("mu_dtype")
def nadamw(
    learning_rate: Rate = 2e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = ZERO,
    momentum_decay: Scalar = 0.004,
    weight_decay: Rate = 0.01,
    state_dtype: Any = None,
    mask: Any = None,
) -> GradientTransformation:
    r"""NAdam with decoupled weight decay.

    The update is that of `nadam`, minus $\eta \lambda$ times the parameter. The decay does not
    enter the moments. Unless the decay is 0, `update` needs the parameters.

    Args:
        learning_rate: $\eta \ge 0$, as a number, a JAX scalar or a schedule.
        b1: $\beta_1$, the decay of the first moment $m$, in [0, 1).
        b2: $\beta_2$, the decay of the second moment $v$, in [0, 1).
        eps: $\epsilon \ge 0$, which is added to the root of the second moment.
        eps_root: A number, 0 by default, that is added under the root. With it, the update has a
            moderate derivative even where the second moment is near 0, as meta-learning needs.
        momentum_decay: $\psi \ge 0$, which sets how fast the momentum coefficient rises from
            $\beta_1 / 2$ to $\beta_1$.
        weight_decay: $\lambda \ge 0$, as a number, a JAX scalar or a schedule.
        state_dtype: "bfloat16" or "int8", as a dtype or a name, stores the moments in 4 or about 2
            bytes a parameter instead of 8. They are rounded stochastically, and the arithmetic
            stays in float32.
        mask: True for the leaves that decay. It is a tree of bools like the parameters, a prefix of
            such a tree, a `by_path`, or a function from the parameters to such a tree or prefix. By
            default, all leaves decay.

    Returns:
        The optimizer. Put it in `optx.chain` to skip the steps that have an inf or a NaN.

    Examples:
        >>> tx, params = optx.nadamw(0.5, weight_decay=0.25), jnp.array([8.0])
        >>> tx.update(jnp.zeros(1), tx.init(params), params)[0].tolist()
        [-1.0]
    """
    direction = _NAdam("nadamw", adam_settings(b1, b2, eps, eps_root), state_dtype, momentum_decay)
    return optimizer(direction, learning_rate, weight_decay, decoupled=True, mask=mask)


@refusing_optax_arguments("mu_dtype")
def scale_by_nadam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = ZERO,
    momentum_decay: Scalar = 0.004,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""The direction of `nadam`, without its learning rate, minus sign or weight decay.

    Args:
        b1: $\beta_1$, the decay of the first moment $m$, in [0, 1).
        b2: $\beta_2$, the decay of the second moment $v$, in [0, 1).
        eps: $\epsilon \ge 0$, which is added to the root of the second moment.
        eps_root: A number, 0 by default, that is added under the root. With it, the update has a
            moderate derivative even where the second moment is near 0, as meta-learning needs.
        momentum_decay: $\psi \ge 0$, which sets how fast the momentum coefficient rises from
            $\beta_1 / 2$ to $\beta_1$.
        state_dtype: "bfloat16" or "int8", as a dtype or a name, stores the moments in 4 or about 2
            bytes a parameter instead of 8. They are rounded stochastically, and the arithmetic
            stays in float32.

    Returns:
        A transform to put in a chain, before `scale_by_learning_rate`.

    Examples:
        >>> tx, grad = optx.scale_by_nadam(), jnp.array(1.0)
        >>> round(float(tx.update(grad, tx.init(grad))[0]), 4)
        1.0565
    """
    return transformation(
        _NAdam("scale_by_nadam", adam_settings(b1, b2, eps, eps_root), state_dtype, momentum_decay)
    )
