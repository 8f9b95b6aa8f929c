"""The held-out loss of a Llama of 0.9M parameters: in float8, with Muon, and with sparse rounds.

It learns the bytes of Python's standard library. A run takes some minutes of a CPU. A GPU trains
many runs side by side, and the section `sweep` tunes the rates there.
"""

import functools
import itertools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from benchmarks import card, harness, llama
from benchmarks.steps import Contender

SIZE, STEPS, SEEDS = llama.Size(4, 128, 384, 256, 32, 64), 1500, (0, 1, 2)
AXIS, WORKERS, HELD_OUT = "workers", 4, 40  # The last is a number of batches.


@functools.cache
def corpus():
    """Batches to train on, of which no row comes twice, and those that are held out."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "email", "http", "logging", "multiprocessing", "unittest", "xml"
    files = sorted(itertools.chain(*((root / name).glob("*.py") for name in ("", *packages))))
    codes = np.frombuffer(b" ".join(b" ".join(f.read_bytes().split()) for f in files), np.uint8)
    rows = codes[: len(codes) // (SIZE.length + 1) * (SIZE.length + 1)].reshape(-1, SIZE.length + 1)
    rows = np.random.default_rng(0).permutation(rows)[: (STEPS + HELD_OUT) * SIZE.rows]
    batches = rows.reshape(STEPS + HELD_OUT, SIZE.rows, -1).astype(np.int32)
    return batches[HELD_OUT:], batches[:HELD_OUT]


def schedule(rate):
    shape = optx.warmup_cosine(1.0, STEPS // 20, STEPS)
    return lambda count: rate * shape(count)


def adamw(rate):
    matrices = lambda params: jax.tree.map(lambda x: x.ndim == 2, params)
    return optx.adamw(schedule(rate), b2=0.95, weight_decay=0.1, mask=matrices)


def with_adamw(muon):
    """`muon` for the layers' matrices, and AdamW at a quarter of its rate for the rest."""
    label = lambda path, x: "muon" if x.ndim == 2 and path[0].key == "layers" else "adamw"
    groups = lambda rate: {"muon": muon(schedule(rate), weight_decay=0.1), "adamw": adamw(rate / 4)}
    return lambda rate: optx.partition(
        groups(rate), functools.partial(jax.tree.map_with_path, label)
    )


class Setup(NamedTuple):
    optimizer: Callable
    rates: tuple[float, ...]  # The peak rate. For rounds, also the outer rate and residual_decay.
    loss: Callable = llama.loss
    every: int = 0  # The steps in a round of four workers, or 0 for dense training.
    density: float = 1.0

    def compression(self):
        return {"sparsity": 1 - self.density, "wire": "packed", "min_size": 4096}

    def fewer_bytes(self):
        """Against a dense exchange at every step, over the whole tree."""
        if not self.every:
            return 1
        params = jax.eval_shape(lambda: llama.init(SIZE))
        own = optx.dgc_traffic(params, WORKERS, **self.compression())
        dense = optx.dgc_traffic(params, WORKERS, sparsity=0)
        return self.every * dense.sent / own.sent

    def final_loss(self, rates, seed, batches, held_out):
        tx = optx.chain(optx.clip_by_global_norm(1.0), self.optimizer(rates[0]))
        step = lambda carry, x: (Contender(tx).step(*carry, jax.grad(self.loss)(carry[0], x)), None)
        params = llama.init(SIZE, seed)
        if self.every:
            dealt = batches.reshape(-1, self.every, WORKERS, SIZE.rows // WORKERS, SIZE.length + 1)
            rounds = functools.partial(self._in_rounds, step, params, tx.init(params), *rates[1:])
            params = jax.tree.map(lambda x: x[0], jax.vmap(rounds, 2, axis_name=AXIS)(dealt))
        else:
            params = jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]
        return jax.lax.map(functools.partial(llama.loss, params), held_out).mean()

    def _in_rounds(self, step, params, state, rate, decay, batches):
        """What `local_steps` does, with the workers on an axis of `vmap`, so one card will do."""
        options = self.compression() | {"sparsity": (1 - self.density,), "axis_name": AXIS}
        outer = optx.chain(optx.dgc(momentum=0, residual_decay=decay, **options), optx.sgd(rate))

        def one_round(carry, batches):
            shared, outer_state, state = carry
            own, state = jax.lax.scan(step, (shared, state), batches)[0]
            moved = jax.tree.map(jnp.subtract, shared, own)
            return (*Contender(outer).step(shared, outer_state, moved), state), None

        return jax.lax.scan(one_round, (params, outer.init(params), state), batches)[0][0]


def cast(**options):
    return optx.amp.auto_cast(llama.loss, **options)


MUON = with_adamw(optx.muon)
SETUPS = {
    "AdamW": Setup(adamw, (0.004,)),
    "AdamW, bfloat16": Setup(adamw, (0.004,), cast(dtype="bfloat16")),
    "AdamW, float8": Setup(adamw, (0.004,), cast(dtype="float8", min_float8_dim=128)),
    "optax's Muon": Setup(with_adamw(optax.contrib.muon), (0.02,)),
    "Muon": Setup(MUON, (0.02,)),
    "Sparse rounds, AdamW": Setup(adamw, (0.004, 1.4, 0.95), every=10, density=1 / 33),
    "Sparse rounds, Muon": Setup(MUON, (0.014, 1.4, 0.95), every=10, density=1 / 33),
}


def losses(setup, runs):
    """The final loss for each `(rates, seed)` of `runs`."""
    rates, seeds = map(jnp.array, zip(*runs, strict=True))
    train = lambda *data: jax.lax.map(
        lambda run: setup.final_loss(*run, *data),
        (rates, seeds),
        batch_size=None if card.on_cpu() else len(runs),
    )
    return np.asarray(jax.jit(train)(*corpus()))


def table():
    def rows():
        first = None
        for name, setup in SETUPS.items():
            each = losses(setup, [(setup.rates, seed) for seed in SEEDS])
            first = first or each.mean()
            found = ", ".join(f"{x:.4f}" for x in each), f"{each.mean() / first - 1:+.2%}"
            yield name, ", ".join(map(str, setup.rates)), *found, f"{setup.fewer_bytes():.0f}×"

    header = "Set-up", "Rates", "Loss of each seed", "Against the first", "Fewer bytes sent"
    harness.print_table(f"After {STEPS} steps", header, rows())


def sweep():
    """The loss on the first seed with each rate as it is, and a factor of √2 to either side."""

    def rows():
        for name, setup in SETUPS.items():
            moved = ([rate * 2 ** (n / 2) for n in (-1, 0, 1)] for rate in setup.rates[:2])
            grid = [(*own, *setup.rates[2:]) for own in itertools.product(*moved)]
            found = zip(grid, losses(setup, [(rates, SEEDS[0]) for rates in grid]), strict=True)
            yield from ((name, np.round(rates, 4), f"{loss:.4f}") for rates, loss in found)

    harness.print_table("The sweep", ["Set-up", "Rates", "Loss"], rows())


if __name__ == "__main__":
    harness.main(__doc__, [table], [sweep])
