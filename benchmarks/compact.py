"""Compact state: bytes held and moved, step time, and final loss against float32 state."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks import models, trees
from benchmarks.harness import can_plan, interleave, main, print_table, ratio
from benchmarks.steps import Contender
from tools.h100 import compile_for_h100, plan

SHAPES = trees.transformer()
SIZE = trees.size(SHAPES)
SETTINGS = {
    "float32 moments and masters": (None, None),
    "bfloat16 moments, 16 extra bits": ("bfloat16", 16),
    "int8 moments, 8 extra bits": ("int8", 8),
}
COMPILED = {"6 layers": SHAPES, "25 layers": trees.transformer(25), "Llama 7B": trees.llama()}


def transform(setting, rate=1e-3, **options):
    state_dtype, extra_bits = SETTINGS[setting]
    stages = optx.clip_by_global_norm(1.0), optx.adamw(rate, state_dtype=state_dtype)
    return optx.amp.master_weights(optx.chain(*stages, **options), extra_bits=extra_bits)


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


def compiling():
    """The time to trace and compile the step, from empty caches."""

    def seconds(compile, contender, shapes):
        jax.clear_caches()
        start = time.perf_counter()
        compile(contender.step, *contender.abstract_arguments(shapes), donate_argnums=(0, 1))
        return time.perf_counter() - start

    for_a_cpu = lambda fn, *args, **options: jax.jit(fn, **options).lower(*args).compile()
    targets = {"CPU": for_a_cpu} | ({"H100": compile_for_h100} if can_plan() else {})
    rows = []
    for target, compile in targets.items():
        seconds(compile, Contender(optx.sgd(1.0)), [(2,)])  # This starts the compiler up.
        for name, shapes in COMPILED.items():
            wide, int8 = (seconds(compile, c, shapes) for c in list(contenders().values())[::2])
            rows.append(
                (target, name, len(shapes), *(f"{x:.1f}" for x in (wide, int8, int8 / wide)))
            )
    header = "For", "Tree", "Leaves", "float32, s", "int8, s", "int8 over float32"
    print_table("Trace and compile, with empty caches", header, rows)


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


def checked():
    """The cost of `check_updates`, on one large leaf, whose scratch no other leaf can reuse."""
    shapes, rows = [(4096, 4096)], []
    for name in SETTINGS:
        pair = [
            Contender(transform(name, check_updates=on), dtype=jnp.bfloat16) for on in (False, True)
        ]
        runs = dict(enumerate(contender.runner(shapes) for contender in pair))
        seconds, scratch = interleave(runs, 10), [run.scratch for run in runs.values()]
        if can_plan():
            plans = (
                plan(c.step, *c.abstract_arguments(shapes), donate_argnums=(0, 1)) for c in pair
            )
            scratch += [p.temp_bytes for p in plans]
        figures = ratio(seconds[1], seconds[0]), *(n / trees.size(shapes) for n in scratch)
        rows.append((name, *(f"{x:.2f}" for x in figures)))
    header = "State", "Time over unchecked", "Scratch B/param", "checked", "For an H100", "checked"
    print_table("check_updates on one leaf of 4096 × 4096", header[: len(rows[0])], rows)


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
    main(__doc__, [speed, compiling, h100, checked, quality])
