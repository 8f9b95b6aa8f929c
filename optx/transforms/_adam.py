"""Adam and AdamW."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import Check, is_plain_zero
from optx._base.numerics import zero_count
from optx._base.optax_habits import refusing_optax_arguments
from optx._core.entry import transformation
from optx.transforms._rules import (
    FRACTION,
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
    bias_correction,
    optimizer,
    safe_sqrt,
    state_class,
)

# An entry of Adam's direction is usually near 1 or below. It has no bound, though, if the second
# moment decays faster than the first. Each entry is clipped to this size, so that the guard can
# tell from the learning rate alone that the update will not overflow.
_LARGEST_DIRECTION = 2.0**34

# The default of `eps_root`. `optax.inject_hyperparams` stores each argument that is a Python number
# in its state, defaults included, but passes a NumPy scalar on as it is. So a state that was saved
# before this argument existed still has the structure that `init` gives.
ZERO: Any = np.float32(0)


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


class Adam(Rule):
    """Adam's rule for one leaf, with AMSGrad as an option."""

    state_type = AdamState

    def __init__(
        self, name: str, settings: dict[str, Setting], state_dtype: Any, amsgrad: bool
    ) -> None:
        super().__init__(name, state_dtype, **settings)
        self.amsgrad = Check(name).flag("amsgrad", amsgrad)

    @staticmethod
    def step_leaf(
        grad: jax.Array, c: Coefficients, mu: Moment, nu: Moment, nu_max: Moment | None
    ) -> jax.Array:
        m = mu.add(grad, decay=c.b1, weight=c.one_minus_b1)
        v = nu.add_square(grad, decay=c.b2, weight=c.one_minus_b2)
        if nu_max is not None:
            v = nu_max.keep_largest(nu)
        return adam_direction(c.unbias_m * m, c.unbias_v * v, c)

    def coefficients(self, state: AdamState, dtype: Any) -> dict[str, Any]:
        return adam_coefficients(self, state.count, dtype)

    def init(self, params: Tree, frozen: frozenset[Path]) -> AdamState:
        mu, nu = self.zeros(params), self.zeros(params, is_square=True)
        nu_max = self.zeros(params, is_square=True) if self.amsgrad else None
        return AdamState(zero_count(), mu, nu, nu_max)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return direction_bound(size)


def adam_settings(
    b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar = 0.0
) -> dict[str, Setting]:
    """The settings that all variants of Adam share, with their ranges."""
    return {
        "b1": Setting(b1, FRACTION, 0.9),
        "b2": Setting(b2, FRACTION, 0.999),
        "eps": Setting(eps, NON_NEGATIVE, 1e-8),
        "eps_root": Setting(eps_root, NON_NEGATIVE, 1e-8),
    }


def adam_coefficients(rule: Rule, count: jax.Array, dtype: Any) -> dict[str, Any]:
    """The scalars of update number `count`, for a rule that has `adam_settings`."""
    b1, b2 = rule.value("b1"), rule.value("b2")
    return {
        "b1": b1,
        "b2": b2,
        "eps": rule.value("eps"),
        "eps_root": None if is_plain_zero(rule.value("eps_root")) else rule.value("eps_root"),
        # These are subtracted before a Python float is rounded to float32, which keeps more digits.
        "one_minus_b1": 1 - b1,
        "one_minus_b2": 1 - b2,
        "unbias_m": 1 / bias_correction(b1, count, dtype),
        "unbias_v": 1 / bias_correction(b2, count, dtype),
    }


def adam_direction(m: jax.Array, v: jax.Array, c: Coefficients) -> jax.Array:
    """`m / (sqrt(v + c.eps_root) + c.eps)`, kept finite for any `eps`."""
    root = safe_sqrt(v if c.eps_root is None else v + c.eps_root) + c.eps
    # The square of a gradient below this floor underflows, and never reaches the second moment.
    # With a tiny eps the result would then be huge, or 0 / 0.
    root = jnp.maximum(root, jnp.sqrt(np.finfo(v.dtype).tiny / c.one_minus_b2))
    return m / jnp.maximum(root, jnp.abs(m) / _LARGEST_DIRECTION)


def direction_bound(size: jax.Array) -> jax.Array:
    """A bound on `adam_direction`, or inf if such gradients would overflow the second moment."""
    return jnp.where(jnp.isfinite(size * size), jnp.full_like(size, _LARGEST_DIRECTION), jnp.inf)


@refusing_optax_arguments("mu_dtype", "nesterov")
def adam(
    learning_rate: Rate = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = ZERO,
    weight_decay: Rate = 0.0,
    amsgrad: bool = False,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""Adam, with optional L2 weight decay.

    For the gradient $g$ of update number $t$, the update $u$ is

    $$m \leftarrow \beta_1 m + (1 - \beta_1) g, \qquad v \leftarrow \beta_2 v + (1 - \beta_2) g^2,
    \qquad u = -\eta \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}$$

    Args:
        learning_rate: $\eta \ge 0$, as a number, a JAX scalar or a schedule.
        b1: $\beta_1$, the decay of the first moment $m$, in [0, 1).
        b2: $\beta_2$, the decay of the second moment $v$, in [0, 1).
        eps: $\epsilon \ge 0$, which is added to the root of the second moment.
        eps_root: A number, 0 by default, that is added under the root. With it, the update has a
            moderate derivative even where the second moment is near 0, as meta-learning needs.
        weight_decay: $\lambda \ge 0$, as a number, a JAX scalar or a schedule. $\lambda$ times the
            parameter is added to the gradient first. For decoupled decay, use `adamw`.
        amsgrad: Whether to divide by the largest $v$ so far. The maximum is taken before the bias
            correction, as in Paddle and torch. optax takes it afterwards.
        state_dtype: "bfloat16" or "int8", as a dtype or a name, stores the moments in 4 or about 2
            bytes a parameter instead of 8. They are rounded stochastically, and the arithmetic
            stays in float32.

    Returns:
        The optimizer. Put it in `optx.chain` to skip the steps that have an inf or a NaN.

    Examples:
        >>> tx, grads = optx.adam(0.5), jnp.array([300.0, 0.0, -0.1])
        >>> tx.update(grads, tx.init(grads))[0].round(4).tolist()
        [-0.5, -0.0, 0.5]

    Reference:
        Kingma and Ba (2015), https://arxiv.org/abs/1412.6980.
    """
    return optimizer(
        Adam("adam", adam_settings(b1, b2, eps, eps_root), state_dtype, amsgrad),
        learning_rate,
        weight_decay,
    )


@refusing_optax_arguments("mu_dtype", "nesterov")
def adamw(
    learning_rate: Rate = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = ZERO,
    weight_decay: Rate = 0.01,
    amsgrad: bool = False,
    state_dtype: Any = None,
    mask: Any = None,
) -> GradientTransformation:
    r"""Adam with decoupled weight decay.

    The update is that of `adam`, minus $\eta \lambda$ times the parameter. The decay does not enter
    the moments. Unless the decay is 0, `update` needs the parameters.

    Args:
        learning_rate: $\eta \ge 0$, as a number, a JAX scalar or a schedule.
        b1: $\beta_1$, the decay of the first moment $m$, in [0, 1).
        b2: $\beta_2$, the decay of the second moment $v$, in [0, 1).
        eps: $\epsilon \ge 0$, which is added to the root of the second moment.
        eps_root: A number, 0 by default, that is added under the root. With it, the update has a
            moderate derivative even where the second moment is near 0, as meta-learning needs.
        weight_decay: $\lambda \ge 0$, as a number, a JAX scalar or a schedule. The default is that
            of Paddle and torch. optax's default is 1e-4.
        amsgrad: Whether to divide by the largest $v$ so far. The maximum is taken before the bias
            correction, as in Paddle and torch. optax takes it afterwards.
        state_dtype: "bfloat16" or "int8", as a dtype or a name, stores the moments in 4 or about 2
            bytes a parameter instead of 8. They are rounded stochastically, and the arithmetic
            stays in float32.
        mask: True for the leaves that decay. It is a tree of bools like the parameters, a prefix of
            such a tree, a `by_path`, or a function from the parameters to such a tree or prefix. By
            default, all leaves decay.

    Returns:
        The optimizer. Put it in `optx.chain` to skip the steps that have an inf or a NaN.

    Examples:
        >>> tx, params = optx.adamw(0.5, weight_decay=0.25), jnp.array([8.0])
        >>> tx.update(jnp.zeros(1), tx.init(params), params)[0].tolist()
        [-1.0]

    Reference:
        Loshchilov and Hutter (2019), https://arxiv.org/abs/1711.05101.
    """
    direction = Adam("adamw", adam_settings(b1, b2, eps, eps_root), state_dtype, amsgrad)
    return optimizer(direction, learning_rate, weight_decay, decoupled=True, mask=mask)


@refusing_optax_arguments("mu_dtype", "nesterov")
def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    eps_root: Scalar = ZERO,
    amsgrad: bool = False,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""The direction of `adam`, without its learning rate, minus sign or weight decay.

    Args:
        b1: $\beta_1$, the decay of the first moment $m$, in [0, 1).
        b2: $\beta_2$, the decay of the second moment $v$, in [0, 1).
        eps: $\epsilon \ge 0$, which is added to the root of the second moment.
        eps_root: A number, 0 by default, that is added under the root. With it, the update has a
            moderate derivative even where the second moment is near 0, as meta-learning needs.
        amsgrad: Whether to divide by the largest $v$ so far. The maximum is taken before the bias
            correction, as in Paddle and torch. optax takes it afterwards.
        state_dtype: "bfloat16" or "int8", as a dtype or a name, stores the moments in 4 or about 2
            bytes a parameter instead of 8. They are rounded stochastically, and the arithmetic
            stays in float32.

    Returns:
        A transform to put in a chain, before `scale_by_learning_rate`.

    Examples:
        >>> tx, grads = optx.scale_by_adam(), jnp.array([300.0])
        >>> tx.update(grads, tx.init(grads))[0].round(4).tolist()
        [1.0]
    """
    return transformation(
        Adam("scale_by_adam", adam_settings(b1, b2, eps, eps_root), state_dtype, amsgrad)
    )
