"""A training step through float8 matmuls, to compare between the CPU and a GPU's program.

The tests run the GPU's side as a replay, and `python3 run.py bench gpu` runs it on a real card.
"""

import jax
import jax.numpy as jnp
import numpy as np

import optx
from tools.whole_steps import on

TX = optx.chain(optx.sgd(1.0))
# Where a value is planted: in an operand, or in a factor that only the cotangent passes through.
PLANTED = [(name, value) for name in ("x", "gain") for value in (np.inf, np.nan)]


def _loss(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["up"])  # The tanh would turn an inf into a finite value.
    return jnp.sum(hidden @ params["down"] * batch["gain"])


def step(params, state, batch):
    grads = jax.grad(optx.amp.auto_cast(_loss, dtype="float8", min_float8_dim=64))(params, batch)
    updates, state = TX.update(grads, state, params)
    return optx.apply_updates(params, updates), optx.report(state).finite


def arguments():
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.standard_normal(shape, np.float32)
    params = {"up": draw(256, 512) / 16, "down": draw(512, 256) / 16}
    return params, TX.init(params), {"x": draw(128, 256), "gain": draw(128, 256)}


def differences(compile):
    """What the compiled step gets wrong, in words. `compile(fn, *args)` makes `fn` runnable."""
    params, state, batch = args = arguments()
    run, on_cpu, found = compile(step, *args), on(jax.devices("cpu")[0]), []
    grads = on_cpu(jax.grad(_loss))(params, batch)
    actual, expected = (own(*args)[0] for own in (run, on_cpu(step)))
    for key, start in params.items():
        # Values near a tie round either way, so the two are compared by their distance to float32.
        error, usual = (
            np.linalg.norm(start - np.asarray(own[key]) - grads[key]) / np.linalg.norm(grads[key])
            for own in (actual, expected)
        )
        if not error < 1.1 * usual < 0.15:
            found.append(f"The gradient of {key} is off by {error:.1%}, on a CPU by {usual:.1%}")
    for name, value in PLANTED:
        bad = batch[name].copy()
        bad[3, 5] = value
        after, finite = jax.device_get(run(params, state, batch | {name: bad}))
        if finite or any((after[key] != start).any() for key, start in params.items()):
            found.append(f"The step was taken with {value} in {name}")
    return found
