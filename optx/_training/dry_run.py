"""Run the gradient and the update of a step apart, in the place where the step would run them."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base.jaxprs import AnyJaxpr
from optx._base.numerics import widen
from optx._base.trees import Tree, drop, overlay, trainable
from optx._core.step_parts import Gradient
from optx._exchange.workers import workers_differ
from optx._training.models import Blueprint
from optx._training.objective import Carry, LossSetup

if TYPE_CHECKING:
    from optx._training.trainer import Trainer


class _Halves(NamedTuple):
    """The implementation of `step_parts.Halves`."""

    trainer: "Trainer"
    setup: LossSetup
    carry: Carry
    batch: Tree
    extra: Any

    @property
    def params(self) -> Tree:
        return self.carry.params

    @property
    def state(self) -> Any:
        return self.carry.state

    def gradient(self, params: Tree, state: Any) -> tuple[Gradient, AnyJaxpr]:
        carry = self.carry._replace(params=params, state=state)
        found = self.trainer.objective.evaluate(self.setup, carry, self.batch)
        grads = self.trainer.exchange_gradients(self.setup, found.grads, state)
        if workers_differ(state):  # The step leaves the mean to a `dgc`.
            grads = jax.tree.map(lambda g: self.setup.workers.mean(widen(g)), grads)
        return Gradient(drop(grads, self.setup.frozen), found.loss, found.weight), found.jaxpr

    def update(self, gradient: Gradient, state: Any, params: Tree) -> tuple[Tree, Any]:
        grads = overlay(jax.tree.map(jnp.zeros_like, trainable(params)), gradient.grads)
        extra = self.extra | ({"flush": True} if "flush" in self.trainer.named_extras() else {})
        return self.trainer.update(gradient._replace(grads=grads), state, params, extra)


class PlacedCall(NamedTuple):
    """The arguments of a step, on their devices. It implements `step_parts.DryRun`."""

    trainer: "Trainer"
    plan: Any
    blueprint: Blueprint
    carry: Carry
    batch: Tree
    extra: Any

    @property
    def params(self) -> Tree:
        return self.carry.params

    @property
    def trained(self) -> Tree:
        floats = trainable(self.params)
        return drop(floats, self.trainer.stage.frozen(floats))

    @property
    def state(self) -> Any:
        return self.carry.state

    def run(self, fn: Callable[..., Any], *values: Any) -> Any:
        return self.trainer.compiled_part(fn, *self[1:], values)

    def after_update(self, gradient: Gradient) -> "PlacedCall":
        state = self.trainer.compiled_part(None, *self[1:], (gradient,))
        return self._replace(carry=self.carry._replace(state=state))


def compile_parts(trainer: "Trainer") -> Callable[..., Any]:
    """The jitted function behind `PlacedCall.run`. For an `fn` of None it gives the next state."""

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def part(fn: Any, plan: Any, blueprint: Blueprint, carry: Carry, *rest: Any) -> Any:
        batch, extra, values = rest

        # The values travel as the extra arguments do, and the result as the loss does, since those
        # are the same on all workers.
        def body(setup: LossSetup, carry: Carry, batch: Tree, both: Any) -> tuple[Carry, Any, None]:
            halves = _Halves(trainer, setup, carry, batch, both[0])
            if fn is not None:
                return carry, fn(halves, *both[1]), None
            _, state = halves.update(both[1][0], carry.state, carry.params)
            return carry._replace(state=state), None, None

        trainer.check_arguments(carry, extra)
        new, result, _ = trainer.traced_step(plan, blueprint, carry, batch, (extra, values), body)
        return new.state if fn is None else result

    return part
