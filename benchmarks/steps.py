"""The whole optimizer step, as optx and its rivals take it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optx
from benchmarks.trees import abstract_tree, random_tree

SCALE = 1024.0
RAMP = 0.75, 0.9375, 0.984375, 0.996, 0.999  # The sparsities of DGC's warm-up.


class Contender(NamedTuple):
    tx: Any
    apply: Any = optx.apply_updates
    dtype: Any = jnp.float32

    def step(self, params, state, grads):
        updates, state = self.tx.update(grads, state, params)
        return self.apply(params, updates), state

    def abstract_arguments(self, shapes):
        params = abstract_tree(shapes, self.dtype)
        return params, jax.eval_shape(self.tx.init, params), params

    def compile(self, shapes):
        step = jax.jit(self.step, donate_argnums=(0, 1))
        return step.lower(*self.abstract_arguments(shapes)).compile()

    def runner(self, shapes):
        """A function that takes one more step each time it is called."""
        step = self.compile(shapes)
        params = random_tree(shapes, self.dtype, 0.02)
        # Some of optax's states share a buffer with the parameters, which could not be donated.
        carry = params, jax.tree.map(jnp.copy, self.tx.init(params))
        grads = gradients(shapes, self.dtype)

        def run():
            nonlocal carry
            carry = step(*carry, grads)
            return carry

        run.scratch = step.memory_analysis().temp_size_in_bytes
        return run


def gradients(shapes, dtype=jnp.float32):
    """Scaled gradients, large enough that the clip acts."""
    return random_tree(shapes, dtype, 0.01 * SCALE, seed=1)


def guarded(optimizer):
    return optx.chain(optx.amp.dynamic_loss_scale(SCALE), optx.clip_by_global_norm(1.0), optimizer)


def compressed(**settings):
    return Contender(guarded(optx.chain(optx.dgc(**settings), optx.sgd(0.1))))


def guarded_optax(optimizer=None):
    stages = optax.scale(1 / SCALE), optax.clip_by_global_norm(1.0), optimizer or optax.adam(1e-3)
    return Contender(optax.apply_if_finite(optax.chain(*stages), 10), optax.apply_updates)


def bare_optax():
    return Contender(optax.adam(1e-3), optax.apply_updates)
