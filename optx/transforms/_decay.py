"""Weight decay."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from optx._base.checks import Check, Rate, is_plain_zero
from optx._base.labels import masked_out
from optx._base.numerics import cast, real_dtype
from optx._base.optax_habits import refusing_optax_arguments
from optx._base.trees import drop, overlay, refuse_complex
from optx._core.context import Context
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.protocol import GradientTransformation
from optx._core.update_size import largest_update
from optx.transforms._scale import Rated


@refusing_optax_arguments("weight_decay")
def add_decayed_weights(
    rate: Rate, mask: Any = None, *, penalty: Literal["l2", "l1"] = "l2"
) -> GradientTransformation:
    r"""Add weight decay: $\lambda p$ for each parameter $p$, or $\lambda\,\mathrm{sign}(p)$ for L1.

    Put it before an optimizer for coupled decay, or between `scale_by_adam` and
    `scale_by_learning_rate` for decoupled decay. After the learning rate, it would make the weights
    grow. `update` refuses that order, unless another library's chain or wrapper hides it.

    Args:
        rate: The weight decay $\lambda \ge 0$, as a number, a JAX scalar or a schedule.
        mask: True for the leaves that decay. It is a tree of bools like the parameters, a prefix of
            such a tree, a `by_path`, or a function from the parameters to such a tree or prefix. By
            default, all leaves decay.
        penalty: "l2" or "l1". With "l1", the sign of 0 is 0, and complex leaves are refused.

    Returns:
        A transform whose `update` needs the parameters.

    Examples:
        >>> tx, params = optx.add_decayed_weights(0.5, penalty="l1"), jnp.array([-3.0, 0.0, 2.0])
        >>> tx.update(jnp.zeros(3), tx.init(params), params)[0].tolist()
        [-0.5, 0.0, 0.5]
    """
    check = Check("add_decayed_weights")
    if penalty not in ("l2", "l1"):
        raise ValueError(check.fault("penalty", "'l2' or 'l1'", penalty, "'l2'"))
    return transformation(Decay(check.call, check.rate("rate", rate, 0.01), mask, penalty == "l1"))


class Decay(Rated):
    """The stage behind `add_decayed_weights`. The optimizers use it for their decay too."""

    def __init__(self, name: str, rate: Rate, mask: Any = None, l1: bool = False) -> None:
        super().__init__(name, rate, decays=not is_plain_zero(rate))
        self.mask, self.l1 = mask, l1

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return size + jnp.abs(values["rate"]) * _largest_decayed(size.dtype)

    def apply(self, flow: Flow, rate: jax.Array, ctx: Context) -> Flow:
        spared = masked_out(self.name, self.mask, ctx.given) | ctx.frozen
        if is_plain_zero(self.rate):
            return flow
        updates, params = flow.values(), drop(ctx.require_params(self.name), spared)
        if self.l1:
            refuse_complex(f"{self.name} with penalty='l1'", params)
        decayed = jax.tree.map(
            lambda p, u: _decayed(u, p, rate, self.l1), params, drop(updates, spared)
        )
        return Flow(overlay(updates, decayed))


def _largest_decayed(dtype: Any) -> jax.Array:
    """A bound on the weights that decay, 1e12 in float32, which leaves room for later factors."""
    return largest_update(dtype) ** 0.4


@jax.jit(static_argnums=3)
def _decayed(update: jax.Array, param: jax.Array, rate: jax.Array, l1: bool) -> jax.Array:
    # A parameter that is infinite or nearly so, as in an attention mask, does not decay. Its
    # penalty could overflow, and adding an infinite one to the parameter would give NaN.
    param = cast(param, update.dtype)
    param = jnp.where(jnp.abs(param) < _largest_decayed(real_dtype(update)), param, 0)
    return update + rate.astype(update.dtype) * (jnp.sign(param) if l1 else param)
