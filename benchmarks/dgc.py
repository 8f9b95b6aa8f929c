"""The speed of gradient compression: selection, the step, and an exchange over a slow link."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks import torch_peers, trees
from benchmarks.dgc_link import link
from benchmarks.harness import interleave, main, print_table, ratio
from benchmarks.steps import RAMP, bare_optax, compressed

SHAPES = trees.transformer()
SIZE = trees.size(SHAPES)


def selection_rivals(x, k):
    on_device = jnp.asarray(x)
    ours = jax.jit(lambda x: optx.top_k_magnitude(x, k))
    theirs = jax.jit(lambda x: x[jax.lax.top_k(jnp.abs(x), k)[1]])
    runs = {
        "optx": lambda: ours(on_device),
        "lax.top_k": lambda: theirs(on_device),
        "numpy.argpartition": lambda: x[np.argpartition(np.abs(x), -k)[-k:]],
    }
    if torch := torch_peers.top_k(x, k):
        runs["torch.topk"] = torch
    return runs


def selection():
    normal = np.random.default_rng(0).standard_normal(2**24, np.float32)
    cases = [("normal", normal, d) for d in (0.001, 0.01, 0.25)]
    rivals, rows = ("lax.top_k", "torch.topk", "numpy.argpartition"), []
    for name, x, density in [*cases, ("all equal", np.ones_like(normal), 0.001)]:
        runs = selection_rivals(x, round(density * x.size))
        seconds = interleave(runs, 2 if density > 0.1 else 7, warmup=1)
        ours = seconds["optx"]
        speed = [f"{ratio(seconds[who], ours):.1f}×" if who in runs else "absent" for who in rivals]
        rows.append((name, f"{density:.1%}", f"{1e3 * statistics.median(ours):.0f}", *speed))
    header = "Values", "Density", "ms", *(f"Speed against {who}" for who in rivals)
    print_table("top_k_magnitude on 16.8M floats", header, rows)


def contenders():
    return {
        "exact": compressed(),
        "compact": compressed(wire="compact"),
        "packed": compressed(wire="packed"),
        "exact, after a ramp of 5 stages": compressed(sparsity=RAMP, rampup_step=5),
        "bare optax.adam": bare_optax(),
    }


def step():
    runs, compiling = {}, {}
    for who, contender in contenders().items():
        start = time.perf_counter()
        runs[who] = contender.runner(SHAPES)
        compiling[who] = time.perf_counter() - start
    seconds = interleave(runs, 20, warmup=6)
    rows = [
        (
            who,
            f"{1e3 * statistics.median(own):.1f}",
            f"{ratio(own, seconds['bare optax.adam']):.2f}",
            f"{runs[who].scratch / SIZE:.2f}",
            f"{compiling[who]:.0f}",
        )
        for who, own in seconds.items()
    ]
    header = "Step", "ms", "Time over bare", "Scratch B/param", "Compile and set up, s"
    print_table(f"One worker's guarded step at 99.9%, {SIZE / 1e6:.0f}M parameters", header, rows)


if __name__ == "__main__":
    main(__doc__, [selection, step, link])
