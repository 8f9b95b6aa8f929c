"""Lion, which is the worked example of docs/architecture.md. It is no part of optx."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optx.transforms._rules import FRACTION, Rule, Setting, Tree, optimizer, state_class


@state_class(count="count", averages=("mu",))
class LionState(NamedTuple):
    count: jax.Array
    mu: Tree


class Lion(Rule):
    state_type = LionState

    @staticmethod
    def step_leaf(grad, c, mu):
        direction = jnp.sign(c.blend * mu.value + (1 - c.blend) * grad)
        mu.add(grad, decay=c.memory, weight=1 - c.memory)
        return direction


def lion(learning_rate, blend=0.9, memory=0.99, weight_decay=0.0, state_dtype=None):
    blend, memory = Setting(blend, FRACTION, 0.9), Setting(memory, FRACTION, 0.99)
    rule = Lion("lion", state_dtype, blend=blend, memory=memory)
    return optimizer(rule, learning_rate, weight_decay, decoupled=True)
