"""Compact state: bytes held and moved, step time, and final loss against float32 state."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks import models, trees
from benchmarks.harness import can_plan, interleave, main, print_table, ratio
from benchmarks.steps import Contender
from tools.h100 import plan

SHAPES = trees.transformer()
SIZE = trees.size(SHAPES)
SETTINGS = {
    "float32 moments and masters": (None, None),
    "bfloat16 moments, 16 extra bits": ("bfloat16", 16),
    "int8 moments, 8 extra bits": ("int8", 8),
}


def transform(setting, rate=1e-3):
    state_dtype, extra_bits = SETTINGS[setting]
    stages = optx.clip_by_global_norm(1.0), optx.adamw(rate, state_dtype=state_dtype)
    return optx.amp.master_weights(optx.chain(*stages), extra_bits=extra_bits)


def contenders():
    return {name: Contender(transform(name), dtype=jnp.bfloat16) for name in SETTINGS}


def speed():
    runs = {name: contender.runner(SHAPES) for name, contender in contenders().items()}
    seconds, rows = interleave(runs, 20), []
    for name, contender in contenders().items():
        arrays = jax.tree.leaves(contender.abstract_arguments(SHAPES))
        held = sum(x.size * x.dtype.itemsize for x in arrays)
        ms = 1e3 * statistics.median(seconds[name])
        slower = ratio(seconds[name], next(iter(seconds.values())))
        figures = held / SIZE, runs[name].scratch / SIZE, ms, slower
        rows.append((name, *(f"{x:.2f}" for x in figures)))
    header = "State", "Bytes held a parameter", "Scratch B/param", "ms", "Time over float32"
    print_table("bfloat16 parameters and gradients, guard, clip and AdamW", header, rows)


def h100():
    if not can_plan():
        return
    rows = []
    for name, contender in contenders().items():
        p = plan(contender.step, *contender.abstract_arguments(SHAPES), donate_argnums=(0, 1))
        sizes = f"{p.bytes_moved / SIZE:.2f}", f"{p.temp_bytes / SIZE:.2f}"
        rows.append((name, p.kernels, *sizes))
    header = "State", "Kernels", "Bytes moved a parameter", "Scratch B/param"
    print_table("Counts from the program compiled for an H100", header, rows)


def loss_fn(params, batch):
    """Parameters and gradients are bfloat16. The model computes in float32, as a CPU is fastest."""
    return models.transformer_loss(jax.tree.map(jnp.float32, params), batch)


def trainer(tx):
    def body(carry, batch):
        return Contender(tx).step(*carry, jax.grad(loss_fn)(carry[0], batch)), None

    return jax.jit(
        lambda params, batches: jax.lax.scan(body, (params, tx.init(params)), batches)[0][0]
    )


def quality():
    """Train on the text, then fine-tune the float32 run's result on the text in upper case."""
    rows = np.random.default_rng(0).permutation(len(models.characters(32)[0]))
    prose = [x[rows] for x in models.characters(32)]
    shouted = [np.where((x >= ord("a")) & (x <= ord("z")), x - 32, x) for x in prose]
    init = lambda seed: jax.tree.map(jnp.bfloat16, models.init_transformer(jax.random.key(seed)))
    starts, evaluate = [init(seed) for seed in range(3)], jax.jit(loss_fn)
    for title, data, rate in [
        ("Training", prose, optx.warmup_cosine(3e-3, 100, 2000)),
        ("Fine-tuning at 1e-5", shouted, 1e-5),
    ]:
        held_out, seen = [x[:512] for x in data], [x[512:] for x in data]
        batches = [models.batches(seen, size=8, steps=2000, seed=seed) for seed in range(3)]
        ends = {
            name: list(map(trainer(transform(name, rate)), starts, batches)) for name in SETTINGS
        }
        losses = {
            name: np.array([evaluate(params, held_out) for params in trained])
            for name, trained in {"before": starts, **ends}.items()
        }
        baseline = losses[next(iter(SETTINGS))].mean()
        table = [
            (name, ", ".join(f"{x:.4f}" for x in own), f"{own.mean() / baseline - 1:+.2%}")
            for name, own in losses.items()
        ]
        header = "State", "Held-out loss, three seeds", "Mean against float32"
        print_table(f"{title}, 2000 steps", header, table)
        starts = next(iter(ends.values()))


if __name__ == "__main__":
    main(__doc__, [speed, h100, quality])
