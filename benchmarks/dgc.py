"""Gradient compression: selection, the step, payloads, a slow link, a model of scale, accuracy."""

import resource
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks import torch_peers, trees
from benchmarks.dgc_accuracy import RAMP, digits, language
from benchmarks.dgc_link import link
from benchmarks.harness import can_plan, interleave, main, print_table, ratio
from benchmarks.steps import bare_optax, compressed
from tools.h100 import plan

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


def compiling():
    rows = []
    for layers in (6, 25):
        shapes, seconds = trees.transformer(layers), []
        for ramp in ({}, {"sparsity": RAMP, "rampup_step": 5}):
            jax.clear_caches()
            start = time.perf_counter()
            compressed(wire="packed", **ramp).compile(shapes)
            seconds.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB.
        rows.append((len(shapes), *(f"{x:.1f}" for x in (*seconds, seconds[1] / seconds[0], peak))))
    header = "Leaves", "No ramp, s", "A ramp of 5 phases, s", "Ratio", "Peak memory so far, GiB"
    print_table("Trace and compile the packed step, with empty caches", header, rows)


def payload():
    rows = []
    for name in ("transformer", "convnet", "embedding"):
        params = trees.abstract_tree(getattr(trees, name)())
        each = [optx.dgc_traffic(params, 2, wire=wire) for wire in ("exact", "compact", "packed")]
        leaves = [f"{t.dense_payload / t.payload:.0f}×" for t in each]
        rows.append((name, *leaves, *(f"{t.dense_sent / t.sent:.0f}×" for t in each)))
    header = "Tree", "Compressed leaves, exact", "compact", "packed"
    header += "Whole tree, exact", "compact", "packed"
    print_table("Smaller than dense float32, at 99.9%", header, rows)


def model(selecting=5e-3, latency=20e-6):
    """Not a measurement: bytes over bandwidth, a latency for each hop, and a cost for selection."""
    params, rows = trees.abstract_tree(SHAPES), []
    for workers in (2, 8, 32, 128, 512, 1024):
        traffic, hops = optx.dgc_traffic(params, workers), workers - 1
        cells = []
        for gbit in (1, 10, 100):
            rate = gbit * 1e9 / 8
            dense = traffic.dense_received / rate + 2 * hops * latency
            # A gather of one round, and two all-reduces of two: the verdict and the small leaves.
            ours = selecting + traffic.received / rate + 5 * hops * latency
            cells.append(f"{1e3 * ours:.0f} / {1e3 * dense:.0f}")
        rows.append((workers, f"{traffic.received / 1e6:.1f}", *cells))
    header = "Workers", "MB received", *(f"{gbit} Gbit/s" for gbit in (1, 10, 100))
    title = f"A model, with {1e3 * selecting:g} ms to select and {1e6 * latency:g} µs a hop"
    print_table(f"{title}: ms added to a step, DGC / dense", header, rows)


def h100():
    if not can_plan():
        return
    rows = []
    for who, c in contenders().items():
        p = plan(c.step, *c.abstract_arguments(SHAPES), donate_argnums=(0, 1))
        is_sort = lambda i: i.op == "sort" or "Sort" in i.target or "TopK" in i.target
        sorts = sum(map(is_sort, p.program.instructions()))
        rounding = p.program.count("reduce-precision")
        scratch = f"{p.temp_bytes / SIZE:.2f}"
        rows.append((who, p.kernels, p.loops, p.conditionals, sorts, rounding, scratch))
    header = "Step", "Kernels", "Loops", "Conditionals", "Sorts", "Roundings", "Scratch B/param"
    print_table("Counts from the program compiled for an H100", header, rows)


if __name__ == "__main__":
    main(__doc__, [compiling, selection, step, payload, link, model, digits, language, h100])
