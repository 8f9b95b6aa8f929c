"""The whole optimizer step, as optx and its rivals take it."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from benchmarks.trees import abstract_tree, random_tree

SCALE = 1024.0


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
        step, params = self.compile(shapes), random_tree(shapes, self.dtype, 0.02)
        carry, grads = (params, self.tx.init(params)), gradients(shapes, self.dtype)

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


def guarded_optax():
    stages = optax.scale(1 / SCALE), optax.clip_by_global_norm(1.0), optax.adam(1e-3)
    return Contender(optax.apply_if_finite(optax.chain(*stages), 10), optax.apply_updates)


def bare_optax():
    return Contender(optax.adam(1e-3), optax.apply_updates)


def torch_runner(shapes):
    """Fused Adam under a GradScaler, with a clip. None if torch cannot run on JAX's device."""
    try:
        import torch
    except ImportError:
        return None
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        return None
    tensors = lambda tree: [torch.tensor(np.array(x), device=device) for x in tree]
    params = [torch.nn.Parameter(x) for x in tensors(random_tree(shapes, scale=0.02))]
    grads = tensors(gradients(shapes))
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()
    optimizer = torch.optim.Adam(params, 1e-3, fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=SCALE)
    scaler.scale(torch.ones((), device=device))  # It makes its state on first use.
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def run():
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()
        wait()

    def refill():  # torch unscales in place, and would soon be timed on subnormals.
        for param, grad in zip(params, grads, strict=True):
            param.grad.copy_(grad)
        wait()
        time.sleep(0.02)  # Its threads spin for a while, which would be charged to the next rival.

    run.cleanup = refill
    return run
