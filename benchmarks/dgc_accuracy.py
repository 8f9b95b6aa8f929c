"""Train with four simulated workers, densely and at 99.9% sparsity, and score held-out data."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks import models
from benchmarks.harness import print_table

WORKERS = 4
SEEDS = 0, 1, 2
RAMP = 0.75, 0.9375, 0.984375, 0.996, 0.999


class Task(NamedTuple):
    init: Callable
    loss: Callable
    score: Callable
    train: tuple
    held_out: tuple
    batch: int
    steps: int
    rate: float


def split(data, share):
    order = np.random.default_rng(0).permutation(len(data[0]))
    cut = int(share * len(order))
    return [tuple(x[part] for x in data) for part in (order[cut:], order[:cut])]


def digits_task():
    def percent_right(params, data):
        x = data[0].reshape(len(data[0]), -1)
        for layer in params[:-1]:
            x = jax.nn.relu(models.dense(layer, x))
        return 100 * jnp.mean(models.dense(params[-1], x).argmax(-1) == data[1])

    init = lambda key: models.init_mlp(key, (64, 256, 256, 10))
    return Task(init, models.mlp_loss, percent_right, *split(models.digits(), 0.3), 64, 2000, 0.05)


def language_task():
    loss = models.transformer_loss
    data = split(models.characters(32), 0.05)
    # Among 0.05, 0.1, 0.2 and 0.4, this rate is the best for dense and compressed training alike.
    return Task(models.init_transformer, loss, loss, *data, 4, 8000, 0.1)


def optimizer(task, settings):
    """Momentum SGD, dense if `settings` is None. The ramp takes the first tenth of the steps."""
    rate = optx.warmup_cosine(task.rate, task.steps // 50, task.steps)
    if settings is None:
        return optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(rate, momentum=0.9))
    return optx.chain(
        optx.clip_by_global_norm(WORKERS**0.5),  # The paper's local clip.
        optx.dgc(sparsity=RAMP, rampup_step=task.steps // 10, axis_name="workers", **settings),
        optx.sgd(rate),
    )


def scores(task, tx, workers):
    """The held-out score of each seed. A dense run is one worker with the whole batch."""

    def worker(params, batches):
        def step(carry, batch):
            params, state = carry
            updates, state = tx.update(jax.grad(task.loss)(params, batch), state, params)
            return (optx.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]

    @jax.jit
    def run(key, batches):
        shared = jax.tree.map(lambda x: x.reshape(len(x), workers, -1, *x.shape[2:]), batches)
        params = jax.vmap(worker, (None, 1), axis_name="workers")(task.init(key), shared)
        return task.score(jax.tree.map(lambda x: x[0], params), task.held_out)

    draw = lambda seed: models.batches(task.train, size=task.batch, steps=task.steps, seed=seed)
    return [float(run(jax.random.key(seed), draw(seed))) for seed in SEEDS]


def compare(title, task, variants, digits):
    params, rows = jax.eval_shape(task.init, jax.random.key(0)), []
    for name, settings in {"dense": None, **variants}.items():
        found = scores(task, optimizer(task, settings), 1 if settings is None else WORKERS)
        traffic = optx.dgc_traffic(params, WORKERS, **(settings or {}))
        share = 0 if settings is None else traffic.dense_payload / traffic.dense_sent
        each = ", ".join(f"{score:.{digits}f}" for score in found)
        rows.append((name, f"{share:.0%}", f"{np.mean(found):.{digits}f}", each))
    print_table(title, ("Exchange", "Parameters compressed", "Mean", "Each seed"), rows)


def digits():
    variants = {"exact": {}, "compact": {"wire": "compact"}}
    compare("Digits: percent of held-out images right", digits_task(), variants, 2)


def language():
    variants = {"exact": {}, "exact, min_size=4096": {"min_size": 4096}}
    compare("Language model: held-out loss", language_task(), variants, 3)
