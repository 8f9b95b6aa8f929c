"""Train one language model under each way of sharing updates, and tune each by the same sweep.

A run takes one or two minutes of one core. If `OPTX_BENCH_RUNS` names a file, finished runs are
kept in it, so a sweep can be stopped and taken up again. Delete it after a change to the code.
"""

import functools
import json
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax

import optx
from benchmarks import models
from benchmarks.steps import RAMP

AXIS, WORKERS, ROWS, LENGTH, STEPS, MIN_SIZE = "workers", 4, 32, 32, 3000, 4096
SEEDS = 0, 1, 2
HELD_OUT = 4096  # Rows.


class Setup(NamedTuple):
    """A way to train. Without `sparsity` and `every`, gradients are averaged at every step."""

    optimizer: str  # "adamw" or "muon". With `every`, this is the inner one.
    b1: float = 0.9
    b2: float = 0.95
    sparsity: tuple[float, ...] = ()
    rampup_step: int = 1
    wire: str = "exact"
    residual_decay: float = 1.0
    every: int = 0
    outer_momentum: float = 0.0

    def transform(self, rate):
        schedule = optx.warmup_cosine(rate, STEPS // 20, STEPS)
        if self.optimizer == "muon":
            last = optax.contrib.muon(schedule, weight_decay=0.1, adam_b2=self.b2)
        else:
            matrices = lambda params: jax.tree.map(lambda x: x.ndim == 2, params)
            options = {"b1": self.b1, "b2": self.b2, "weight_decay": 0.1, "mask": matrices}
            last = optx.adamw(schedule, **options)
        exchange = [] if self.every else self._compression()
        return optx.chain(optx.clip_by_global_norm(1.0), *exchange, last)

    def outer(self, rate):
        momentum = self.outer_momentum
        step = optx.sgd(rate, momentum=momentum, nesterov=bool(momentum))
        return optx.chain(*self._compression(), step)

    def _compression(self):
        if not self.sparsity:
            return []
        options = {"sparsity": self.sparsity, "rampup_step": self.rampup_step, "wire": self.wire}
        options["residual_decay"] = self.residual_decay
        return [optx.dgc(momentum=0, min_size=MIN_SIZE, axis_name=AXIS, **options)]

    def trainer(self, mesh, rate, outer_rate=None):
        """`init` and `step`, where a step is a whole round if there are local steps."""
        loss, tx = models.transformer_loss, self.transform(rate)
        if self.every:
            return optx.local_steps(loss, tx, self.outer(outer_rate), mesh, every=self.every)
        return optx.data_parallel(loss, tx, mesh)

    def traffic(self, workers):
        """`dgc_traffic`, summed over all exchanges of a run."""
        params = jax.eval_shape(models.init_transformer, jax.random.key(0))
        options, ramp = {"min_size": MIN_SIZE, "wire": self.wire}, self.sparsity or (0,)
        each = [optx.dgc_traffic(params, workers, sparsity=s, **options) for s in ramp]
        phases = np.arange(STEPS // (self.every or 1)) * len(ramp) // self.rampup_step
        return type(each[0])(*np.array(each)[np.minimum(phases, len(ramp) - 1)].sum(0))

    def batches(self, seed):
        """The batch of each call of `step`. Every set-up sees the same rows in the same order."""
        rows = corpus()[0]
        picks = np.random.default_rng(seed).permutation(len(rows))[: STEPS * ROWS]
        drawn = rows[picks].reshape(-1, *[self.every] * bool(self.every), ROWS, LENGTH + 1)
        return drawn[..., :-1], drawn[..., 1:]


LATE_RAMP = 0.99, 0.996, 0.999
SPARSE_ROUNDS = {"sparsity": (1 - 1 / 32,), "wire": "packed", "residual_decay": 0.95, "every": 10}
# Each set-up, and the rates at which its sweep last ended, which is where the next one starts.
SETUPS = {
    "Dense AdamW": (Setup("adamw"), (0.00781,)),
    "Dense Muon": (Setup("muon"), (0.0221,)),
    "DGC 99%, b1=0.9": (Setup("adamw", 0.9, 0.999, (0.99,)), (0.00552,)),
    "DGC 99%": (Setup("adamw", 0, 0.999, (0.99,)), (0.00781,)),
    "DGC 99%, packed": (Setup("adamw", 0, 0.999, (0.99,), wire="packed"), (0.011,)),
    "DGC 99.9%, from 75% in 300 steps": (Setup("adamw", 0, 0.999, RAMP, 300), (0.00781,)),
    "DGC 99.9%, from 99% in 1500 steps": (Setup("adamw", 0, 0.999, LATE_RAMP, 1500), (0.00552,)),
    "DiLoCo, AdamW": (Setup("adamw", every=10, outer_momentum=0.6), (0.00552, 0.707)),
    "DiLoCo, Muon": (Setup("muon", every=10, outer_momentum=0.6), (0.0156, 0.5)),
    "SparseLoCo, AdamW": (Setup("adamw", **SPARSE_ROUNDS), (0.0156, 2.0)),
    "SparseLoCo, Muon": (Setup("muon", **SPARSE_ROUNDS), (0.0156, 1.41)),
}


@functools.cache
def corpus():
    """Rows of ASCII codes from the standard library's top-level modules: to train on, and held out.

    There are more than a run takes, so no row is seen twice. Runs of white space count as a space.
    """
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    codes = np.frombuffer(b" ".join(b" ".join(f.read_bytes().split()) for f in files), np.uint8)
    codes = codes[codes < models.VOCABULARY].astype(np.int32)
    rows = codes[: len(codes) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rows = np.random.default_rng(0).permutation(rows)
    assert len(rows) >= HELD_OUT + STEPS * ROWS, "This Python's standard library is too small."
    return rows[HELD_OUT:], rows[:HELD_OUT]


@jax.jit
def held_out_loss(params):
    rows = corpus()[1].reshape(-1, 256, LENGTH + 1)
    return jax.lax.map(
        lambda x: models.transformer_loss(params, (x[:, :-1], x[:, 1:])), rows
    ).mean()


@functools.cache
def _compiled(setup):
    # A dense exchange at every step is one worker with the whole batch, which takes less time.
    workers = WORKERS if setup.sparsity or setup.every else 1
    mesh = jax.sharding.Mesh(jax.devices()[:workers], (AXIS,))

    @jax.jit
    def run(rates, params, batches):
        init, step = setup.trainer(mesh, *rates)
        body = lambda carry, batch: (step(*carry, batch)[:2], None)
        return jax.lax.scan(body, (params, init(params)), batches)[0][0]

    return run


@functools.cache
def final_loss(setup, rates, seed):
    key, log = (
        repr((tuple(setup), rates, seed)),
        Path(os.environ.get("OPTX_BENCH_RUNS", os.devnull)),
    )
    with log.open("a+") as file:
        file.seek(0)
        if key in (known := dict(map(json.loads, file))):
            return known[key]
    params = models.init_transformer(jax.random.key(seed))
    loss = float(
        held_out_loss(jax.device_get(_compiled(setup)(rates, params, setup.batches(seed))))
    )
    with log.open("a") as file:
        print(json.dumps([key, loss]), file=file)
    return loss


def tuned(setup, start):
    """The rates that do best on the first seed, of those that are powers of √2.

    From `start`, it moves one rate a notch at a time, until no such move lowers the loss.
    """
    rates = lambda notches: tuple(float(f"{2 ** (n / 2):.3g}") for n in notches)
    loss = lambda notches: np.nan_to_num(final_loss(setup, rates(notches), SEEDS[0]), nan=np.inf)
    best = np.round(2 * np.log2(start)).astype(int)
    moves = [sign * move for move in np.eye(len(best), dtype=int) for sign in (1, -1)]
    while (better := next((m for m in moves if loss(best + m) < loss(best)), None)) is not None:
        best = best + better
    return rates(best)


def losses(setup, start):
    """The tuned rates, and the held-out loss of each seed under them."""
    rates = tuned(setup, start)
    return rates, [final_loss(setup, rates, seed) for seed in SEEDS]
