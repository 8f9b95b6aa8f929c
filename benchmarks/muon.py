"""Muon beside optax's and torch's: its time on a CPU, its work on a mesh, and its rounding."""

import statistics
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding

import optx
from benchmarks import harness, torch_peers, trees
from benchmarks.steps import Contender
from tools import h100, replay

# The mesh's shape, and how the matrices into a layer and out of it are split.
LAYOUTS = {
    "replicated": ((8,), (), ()),
    "split by rows": ((8,), ("a",), ("a",)),
    "tensor parallel": ((8,), (None, "a"), ("a",)),
    "split both ways, 2 × 4": ((2, 4), ("a", "b"), ("b", "a")),
}


def layer(width):
    """The shapes of Llama 1B's matrices at this width, and whether each leads out of a layer."""
    w, kv, hidden = width, width // 4, 4 * width
    shapes = (w, w), (w, kv), (w, kv), (w, w), (w, hidden), (w, hidden), (hidden, w)
    return [(shape, i in (3, 6)) for i, shape in enumerate(shapes)]


def cpu():
    rows = []
    for width, layers in (256, 8), (512, 4), (1024, 1):
        shapes = [shape for shape, _ in layer(width)] * layers
        rivals = optax.contrib.muon(0.02), optx.chain(optx.muon(0.02))
        runs = {i: Contender(tx).runner(shapes) for i, tx in enumerate(rivals)}
        theirs, ours = harness.interleave(runs, 7).values()
        times = [1e3 * statistics.median(own) for own in (theirs, ours)]
        times = [f"{ms:.0f}" if ms else "" for ms in (*times, torch_peers.muon_ms(shapes))]
        rows.append([f"{layers} of width {width}", *times, f"{harness.ratio(theirs, ours):.2f}"])
    header = "Layers", "optax, ms", "optx, guarded", "torch", "Speed over optax"
    harness.print_table("Muon's step", header, rows)


class Work(NamedTuple):
    """What one card does. All but the last are for each parameter."""

    flops: float
    received: float  # Elements.
    scratch: float  # Bytes.
    state: float  # Bytes.
    compile_seconds: float


def work(tx, layout, kind=AxisType.Auto, layers=16, width=2048):
    sizes, *specs = ((1,), (), ()) if layout == "one card" else LAYOUTS[layout]
    cards, names = np.reshape(h100.cards(np.prod(sizes)), sizes), ("a", "b")[: len(sizes)]
    mesh = Mesh(cards, names, axis_types=(kind,) * len(sizes))
    placed = [NamedSharding(mesh, jax.P(*specs[out])) for _, out in layer(width)] * layers
    params = trees.abstract_tree([shape for shape, _ in layer(width)] * layers)
    params = jax.tree.map(lambda x, to: x.update(sharding=to), params, placed)
    shardings = optx.state_shardings(tx, params)
    state = jax.tree.map(
        lambda x, to: x.update(sharding=to), jax.eval_shape(tx.init, params), shardings
    )
    options = {"out_shardings": (placed, shardings), "compiler_options": h100.CUBLAS}
    step, start = jax.jit(Contender(tx).step, donate_argnums=(0, 1), **options), time.monotonic()
    found = h100.counted(step.lower(params, state, params).compile())
    shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(state))
    held = sum(np.prod(shape) * dtype.itemsize for shape, dtype in shards)
    totals = found.flops, found.program.received("size"), found.temp_bytes, held
    count = sum(p.size for p in params)
    return Work(*(x / count for x in totals), time.monotonic() - start)


def mesh():
    if not harness.can_plan():
        return

    def rows():
        theirs, ours = optax.contrib.muon(0.02), optx.chain(optx.muon(0.02))
        for layout in LAYOUTS:
            runs = {"optax": (theirs, AxisType.Auto), "optx": (ours, AxisType.Auto)}
            for name, (tx, kind) in (runs | {"optx, explicit": (ours, AxisType.Explicit)}).items():
                flops, received, scratch, _, seconds = work(tx, layout, kind)
                yield (
                    layout,
                    name,
                    f"{flops:.0f}",
                    f"{received:.2f}",
                    f"{scratch:.2f}",
                    round(seconds),
                )

    header = "Parameters", "Muon", "FLOPs", "Elements received", "Bytes of scratch", "Compile, s"
    harness.print_table("16 Llama layers on 8 H100s, for a card and a parameter", header, rows())


def plain(x, steps, dtype):
    """The iteration as torch runs it, in NumPy, with each product rounded to `dtype`."""
    rounded = lambda x: x.astype(dtype).astype(np.float64)
    x = rounded(x / (np.linalg.norm(x) + 1e-8))
    for _ in range(steps):
        gram = rounded(x @ x.T)
        x = rounded(3.4445 * x + rounded(-4.7750 * gram + 2.0315 * gram @ gram) @ x)
    return x


def errors(compile, steps, shape=(128, 512)):
    """For each spectrum and scale, the distance to float64: ours, and that of `plain` in bfloat16.

    `compile(fn, *args)` makes `fn` runnable. Real gradients have spectra that fall off, as 1 / i.
    """
    rng, tx = np.random.default_rng(0), optx.muon(1.0, momentum=0.0, ns_steps=steps)
    u, _, vt = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    ranks = np.arange(1.0, shape[0] + 1)
    spectra = ranks**0, 1 / ranks, ranks**-2, np.exp(-ranks / 8), ranks <= 4
    grads = [np.float32(scale * (u * own) @ vt) for own in spectra for scale in (1e-5, 1, 1e4)]
    step = lambda g: tx.update(g, tx.init(g))[0]
    run, factor = compile(step, grads[0]), max(1, shape[1] / shape[0]) ** 0.5
    for g in grads:
        exact = plain(g, steps, np.float64)
        found = np.asarray(run(g)) / -factor, plain(g, steps, jnp.bfloat16)
        yield [np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in found]


def rounding():
    if reason := replay.why_unavailable():
        return print(f"\nThe replay is skipped: {reason}")
    rows = []
    for steps in range(5, 11):
        ours, theirs = np.transpose(list(errors(replay.replay, steps)))
        rows.append(
            [steps, *(f"{x:.3f}" for x in (*map(np.median, (ours, theirs)), max(ours / theirs)))]
        )
    header = "Steps", "optx, median error", "Plain in bfloat16", "Worst ratio"
    harness.print_table("The H100's program against float64", header, rows)


def low_rank(steps=1000):
    """Fit a 128 x 128 matrix to 4 inputs, so that all its gradients together have rank 4.

    The noise of a compact momentum fills the other directions, which the iteration then lengthens.
    """

    def trained(state_dtype, seed):
        x, y, w = np.random.default_rng(seed).standard_normal((3, 128, 128), np.float32)
        loss_fn = lambda w: jnp.mean((x[:4] @ w - y[:4]) ** 2)
        tx = optx.chain(optx.muon(optx.warmup_cosine(0.02, 0, steps), state_dtype=state_dtype))

        def step(carry, _):
            updates, state = tx.update(jax.grad(loss_fn)(carry[0]), carry[1], carry[0])
            w = optx.apply_updates(carry[0], updates)
            return (w, state), (jnp.linalg.norm(updates), loss_fn(w))

        lengths, losses = jax.lax.scan(step, (w / 128**0.5, tx.init(w)), length=steps)[1]
        return lengths[:50].mean(), losses[49], losses[-1]

    formats = "float32", "bfloat16", "int8"
    found = {name: np.mean([trained(name, seed) for seed in range(3)], 0) for name in formats}
    rows = [
        (name, f"{length / found['float32'][0]:.2f}", f"{early:.3f}", f"{last:.1e}")
        for name, (length, early, last) in found.items()
    ]
    header = "Momentum", "The first 50 steps' length, over float32's", "Loss then", "Last loss"
    harness.print_table(f"Gradients of rank 4, {steps} steps, three seeds", header, rows)


if __name__ == "__main__":
    harness.main(__doc__, [cpu, mesh, rounding, low_rank])
