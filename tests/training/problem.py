"""A linear regression, and a NumPy simulation of local steps on it."""

import jax
import jax.numpy as jnp
import numpy as np

import optx
from tests import reference
from tests.workers import mesh_of

EVERY, ROWS, RATE, EPS = 3, 12, 0.05, 0.01


def weights():
    rng = np.random.default_rng(0)
    return {"b": np.zeros(16, np.float32), "w": rng.standard_normal((8, 16), np.float32)}


def rounds(count):
    rng = np.random.default_rng(1)
    draw = lambda width: rng.standard_normal((EVERY, ROWS, width), np.float32)
    return [{"x": draw(8), "y": draw(16)} for _ in range(count)]


def loss_fn(params, batch):
    return jnp.mean(jnp.square(batch["x"] @ params["w"] + params["b"][None] - batch["y"]))


def trainer(inner, outer, workers=4, **options):
    return optx.local_steps(loss_fn, inner, outer, mesh_of(workers), every=EVERY, **options)


def train(step, params, state, history):
    losses = []
    for batches in history:
        params, state, loss = jax.block_until_ready(step(params, state, batches))
        losses.append(loss)
    return params, state, losses


def simulate(history, workers, rate, momentum=0.0, keep=None, decay=1.0):
    """The parameters and the losses, with Adam inside and Nesterov momentum outside.

    With `keep`, each worker sends only that many entries of "w", and holds back the rest.
    """
    shared = {name: x.astype(float) for name, x in weights().items()}
    seen = [{name: [] for name in shared} for _ in range(workers)]
    velocity, residuals, losses = dict.fromkeys(shared, 0), [0] * workers, []
    for batches in history:
        ends = [_alone(dict(shared), seen[i], batches, i, workers) for i in range(workers)]
        losses.append(np.ma.masked_invalid([own for _, own in ends]).mean(0).filled(np.nan))
        if np.isnan(losses[-1]).all():
            continue
        for name in shared:
            sent = [shared[name] - local[name] for local, _ in ends]
            for i in range(workers if keep and name == "w" else 0):
                held = decay * residuals[i] + sent[i]
                sent[i] = np.where(abs(held) >= np.sort(abs(held), None)[-keep], held, 0)
                residuals[i] = held - sent[i]
            velocity[name] = momentum * velocity[name] + np.mean(sent, 0)
            shared[name] = shared[name] - rate * (np.mean(sent, 0) + momentum * velocity[name])
    return shared, losses


def _alone(local, seen, batches, i, workers):
    losses = []
    for x, y in zip(*(np.split(batches[name], workers, 1)[i] for name in "xy"), strict=True):
        error = x @ local["w"] + local["b"] - y
        losses.append(np.mean(error**2))
        if not np.isfinite(error).all():
            continue
        for name, grad in {"w": x.T @ error, "b": error.sum(0)}.items():
            seen[name].append(2 * grad / error.size)
            # Adam's step does not depend on the parameter, so it is a difference of two runs.
            run = lambda grads: reference.adaptive(0, grads, RATE, eps=EPS)
            local[name] = local[name] + run(seen[name]) - run(seen[name][:-1])
    return local, losses
