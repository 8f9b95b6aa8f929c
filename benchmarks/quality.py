"""The held-out loss of a Llama that learns the bytes of Python's standard library.

`small` compares dtypes and the two Muons on 0.1M parameters, in a few minutes of a CPU.
`bench soap` trains the `LARGE` one, of 0.9M.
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
HELD_OUT = 1280  # Rows.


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
    """One way to train. `optimizer` is a function from the peak learning rate to a transform."""

    optimizer: Callable
    rate: float
    size: llama.Size = LARGE
    loss: Callable = llama.loss

    def transform(self, rate):
        return optx.chain(optx.clip_by_global_norm(1.0), self.optimizer(rate))

    def start(self, rate, seed):
        params = llama.init(self.size, seed)
        return params, self.transform(rate).init(params)

    def advance(self, rate, carry, batches):
        """The parameters and the state after a step on each of `batches`."""
        tx = Contender(self.transform(rate))
        step = lambda carry, x: (tx.step(*carry, jax.grad(self.loss)(carry[0], x)), None)
        return jax.lax.scan(step, carry, batches)[0]

    def losses(self, runs):
        """The final loss for each `(rate, seed)`. The runs lie on an axis of `vmap`."""
        batches, held_out = corpus(self.size)
        rates, seeds = map(jnp.array, zip(*runs, strict=True))
        carry = jax.jit(jax.vmap(self.start))(rates, seeds)
        advance = jax.jit(jax.vmap(self.advance, (0, 0, None)))
        for ten_batches in batches.reshape(-1, 10, *batches.shape[1:]):
            carry = jax.block_until_ready(advance(rates, carry, ten_batches))
        params, _ = carry
        score = jax.jit(jax.vmap(llama.loss, (0, None)))
        return np.mean([score(params, batch) for batch in held_out], axis=0)


def cast(**options):
    return optx.amp.auto_cast(llama.loss, **options)


MUON = with_adamw(optx.muon)


def table(title, setups, seeds):
    def rows():
        first = None
        for name, setup in setups.items():
            each = setup.losses([(setup.rate, seed) for seed in seeds])
            first = first or each.mean()
            found = ", ".join(f"{x:.4f}" for x in each), f"{each.mean() / first - 1:+.2%}"
            yield name, setup.rate, *found

    header = "Set-up", "Rate", "Loss of each seed", "Against the first"
    harness.print_table(f"{title}, after {STEPS} steps", header, rows())


def small():
    losses = {"bfloat16": cast(dtype="bfloat16"), "float8": cast(dtype="float8", min_float8_dim=64)}
    table("AdamW", {k: Setup(adamw, 0.004, SMALL, loss) for k, loss in losses.items()}, range(3))
    muons = {"optax": with_adamw(optax.contrib.muon), "optx": MUON}
    table("Muon", {k: Setup(muon, 0.02, SMALL) for k, muon in muons.items()}, range(3))


if __name__ == "__main__":
    harness.main(__doc__, [small])
