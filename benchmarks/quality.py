"""The held-out loss of a Llama that learns the bytes of Python's standard library.

`small` compares dtypes and the two Muons on 0.1M parameters, in a few minutes of a CPU. `sparse`
compares dense training with sparse rounds on 0.9M, in about an hour of one core.
`sweep` tunes its rates, and is meant for a GPU, which trains many runs side by side.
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
from benchmarks import harness, llama
from benchmarks.steps import Contender

SMALL, LARGE = llama.Size(2, 64, 128, 256, 8, 32), llama.Size(4, 128, 384, 256, 32, 64)
STEPS = 1500
AXIS, WORKERS, HELD_OUT = "workers", 4, 1280  # The last is a number of rows.


@functools.cache
def corpus(size):
    """Batches to train on, of which no row comes twice, and those that are held out."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = "asyncio", "email", "http", "logging", "multiprocessing", "unittest", "xml"
    files = sorted(itertools.chain(*((root / name).glob("*.py") for name in ("", *packages))))
    codes = np.frombuffer(b" ".join(b" ".join(f.read_bytes().split()) for f in files), np.uint8)
    rows = codes[: len(codes) // (size.length + 1) * (size.length + 1)].reshape(-1, size.length + 1)
    rows = np.random.default_rng(0).permutation(rows)[: HELD_OUT + STEPS * size.rows]
    parts = np.split(rows.astype(np.int32), [HELD_OUT])[::-1]
    return [part.reshape(-1, size.rows, size.length + 1) for part in parts]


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
    size: llama.Size = LARGE
    loss: Callable = llama.loss
    every: int = 0  # The steps in a round of four workers, or 0 for dense training.
    density: float = 1.0

    def compression(self):
        return {"sparsity": 1 - self.density, "wire": "packed", "min_size": 4096}

    def fewer_bytes(self):
        """Against a dense exchange at every step, over the whole tree."""
        if not self.every:
            return 1
        params = jax.eval_shape(lambda: llama.init(self.size))
        own = optx.dgc_traffic(params, WORKERS, **self.compression())
        dense = optx.dgc_traffic(params, WORKERS, sparsity=0)
        return self.every * dense.sent / own.sent

    def transforms(self, rates):
        inner = optx.chain(optx.clip_by_global_norm(1.0), self.optimizer(rates[0]))
        if not self.every:
            return inner, optx.chain()
        options = self.compression() | {"sparsity": (1 - self.density,), "axis_name": AXIS}
        sparse = optx.dgc(momentum=0, residual_decay=rates[2], **options)
        return inner, optx.chain(sparse, optx.sgd(rates[1]))

    def start(self, rates, seed, batches):
        params = llama.init(self.size, seed)
        return params, *(tx.init(params) for tx in self.transforms(rates))

    def advance(self, rates, carry, batches):
        """One worker's part in a round of `local_steps`, or some dense steps."""
        (shared, state, outer_state), (inner, outer) = carry, map(Contender, self.transforms(rates))
        step = lambda carry, x: (inner.step(*carry, jax.grad(self.loss)(carry[0], x)), None)
        params, state = jax.lax.scan(step, (shared, state), batches)[0]
        if self.every:
            moved = jax.tree.map(jnp.subtract, shared, params)
            params, outer_state = outer.step(shared, outer_state, moved)
        return params, state, outer_state

    def losses(self, runs):
        """The final loss for each `(rates, seed)`. Runs and workers lie on axes of `vmap`."""
        (batches, held_out), workers = corpus(self.size), WORKERS if self.every else 1
        rates, seeds = map(jnp.array, zip(*runs, strict=True))
        on_each = lambda fn, axis: jax.jit(
            jax.vmap(jax.vmap(fn, (None, axis, 1), axis_name=AXIS), (0, 0, None))
        )
        rounds = batches.reshape(
            -1, self.every or 10, workers, self.size.rows // workers, self.size.length + 1
        )
        carry, advance = (
            on_each(self.start, None)(rates, seeds, rounds[0]),
            on_each(self.advance, 0),
        )
        for own in rounds:
            carry = jax.block_until_ready(advance(rates, carry, own))
        params = jax.tree.map(lambda x: x[:, 0], carry[0])
        score = jax.jit(jax.vmap(llama.loss, (0, None)))
        return np.mean([score(params, batch) for batch in held_out], axis=0)


def cast(**options):
    return optx.amp.auto_cast(llama.loss, **options)


MUON = with_adamw(optx.muon)
SPARSE = {
    "Dense AdamW": Setup(adamw, (0.004,)),
    "Dense Muon": Setup(MUON, (0.02,)),
    "Sparse rounds, Muon": Setup(MUON, (0.02, 1.4, 0.95), every=10, density=1 / 33),
}


def table(title, setups, seeds):
    def rows():
        first = None
        for name, setup in setups.items():
            each = setup.losses([(setup.rates, seed) for seed in seeds])
            first = first or each.mean()
            found = ", ".join(f"{x:.4f}" for x in each), f"{each.mean() / first - 1:+.2%}"
            yield name, ", ".join(map(str, setup.rates)), *found, f"{setup.fewer_bytes():.0f}×"

    header = "Set-up", "Rates", "Loss of each seed", "Against the first", "Fewer bytes sent"
    harness.print_table(f"{title}, after {STEPS} steps", header, rows())


def small():
    losses = {"bfloat16": cast(dtype="bfloat16"), "float8": cast(dtype="float8", min_float8_dim=64)}
    table("AdamW", {k: Setup(adamw, (0.004,), SMALL, loss) for k, loss in losses.items()}, range(3))
    muons = {"optax": with_adamw(optax.contrib.muon), "optx": MUON}
    table("Muon", {k: Setup(muon, (0.02,), SMALL) for k, muon in muons.items()}, range(3))


def sparse():
    table("0.9M parameters", SPARSE, range(3))


def sweep():
    """The loss on the first seed with each rate as it is, and a factor of √2 to either side."""

    def rows():
        for name, setup in SPARSE.items():
            moved = ([rate * 2 ** (n / 2) for n in (-1, 0, 1)] for rate in setup.rates[:2])
            grid = [(*own, *setup.rates[2:]) for own in itertools.product(*moved)]
            found = zip(grid, setup.losses([(rates, 0) for rates in grid]), strict=True)
            yield from ((name, np.round(rates, 4), f"{loss:.4f}") for rates, loss in found)

    harness.print_table("The sweep", ["Set-up", "Rates", "Loss"], rows())


if __name__ == "__main__":
    harness.main(__doc__, [small, sparse], [sweep])
