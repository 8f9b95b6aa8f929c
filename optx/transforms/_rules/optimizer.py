"""What every optimizer shares: weight decay, a direction, and a learning rate."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.checks import Check, Rate, Setting, rate_at
from optx._base.numerics import derivative_if, scalar_dtype
from optx._base.trees import Path, Tree
from optx._core.context import Context
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.protocol import GradientTransformation
from optx._core.stage import Stage
from optx._core.traits import Applies
from optx.transforms._decay import Decay
from optx.transforms._scale import RUNNING_RATE


def optimizer(
    direction: Stage,
    learning_rate: Rate,
    weight_decay: Rate = 0.0,
    *,
    decoupled: bool = False,
    mask: Any = None,
) -> GradientTransformation:
    """Make an optimizer from the stage `direction`, by adding a learning rate and weight decay.

    The optimizer's state is that of `direction`, which must have a `count` for schedules to read.
    Nothing else is stored, so a checkpoint stays valid when the learning rate or the weight decay
    changes, or becomes a schedule.

    Args:
        direction: Usually a `Rule`.
        learning_rate: A number, a JAX scalar or a schedule. The update is minus this times the
            direction.
        weight_decay: A number, a JAX scalar or a schedule. With a Python 0, nothing is computed.
        decoupled: Whether the decay is added to the direction, as in AdamW. Otherwise it is added
            to the gradient.
        mask: The leaves that decay, as for `add_decayed_weights`.
    """
    check = Check(direction.name)
    rate = check.rate("learning_rate", learning_rate, 1e-3)
    decay = Decay(direction.name, check.rate("weight_decay", weight_decay, 0.01), mask)
    return transformation(_Optimizer(direction, rate, decay, decoupled))


class _Optimizer(Stage):
    """Weight decay, a direction and a learning rate as one stage, with the direction's state."""

    def __init__(self, direction: Stage, rate: Rate, decay: Decay, decoupled: bool) -> None:
        self.name, self.state_type = direction.name, direction.state_type
        self.placement = direction.placement._replace(applies=Applies.OPTIMIZER)
        self.direction, self.rate, self.decay, self.decoupled = direction, rate, decay, decoupled
        self.is_bounded, self.is_costly = direction.is_bounded, direction.is_costly
        self.settings = {
            "learning_rate": Setting(rate, RUNNING_RATE),
            "weight_decay": Setting(decay.rate, RUNNING_RATE),
            **direction.settings,
        }

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        decayed = lambda size: self.decay.size_after(size, {"rate": values["weight_decay"]})
        size = self.direction.size_after(size if self.decoupled else decayed(size), values)
        return (decayed(size) if self.decoupled else size) * jnp.abs(values["learning_rate"])

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        return self.direction.init(params, frozen)

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        dtype = scalar_dtype(flow.tree)
        rate = derivative_if(ctx.ok, rate_at(self.name, self.rate, state.count, dtype))
        decay = rate_at(self.name, self.decay.rate, state.count, dtype)
        if not self.decoupled:
            flow = self.decay.apply(flow, decay, ctx)
        flow, state = self.direction.step(flow, state, ctx)
        if self.decoupled:
            flow = self.decay.apply(flow, decay, ctx)
        return flow.multiplied(-rate, self.rate, ctx.ok is not None), state
