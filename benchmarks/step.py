"""The guarded step against optax and torch: time, scratch memory and kernels."""

import statistics

import jax
import jax.numpy as jnp
import optax

import optx
from benchmarks import models, torch_peers, trees
from benchmarks.harness import can_plan, interleave, main, print_table, ratio
from benchmarks.steps import SCALE, Contender, bare_optax, guarded, guarded_optax
from tools.h100 import plan

TREES = {"transformer": trees.transformer(), "mixed sizes": trees.mixed()}
CLIPPED = "optax.adam with a clip"


def contenders():
    clip = lambda library: library.clip_by_global_norm(1.0)
    half = optx.amp.master_weights(guarded(optx.adam(1e-3)))
    return {
        "optx Adam with a clip alone": Contender(optx.chain(clip(optx), optx.adam(1e-3))),
        "optx Adam": Contender(guarded(optx.adam(1e-3))),
        "optx NAdam": Contender(guarded(optx.nadam(1e-3))),
        "optx Adam, float16 + masters": Contender(half, dtype=jnp.float16),
        "guarded optax": guarded_optax(),
        CLIPPED: Contender(optax.chain(clip(optax), optax.adam(1e-3)), optax.apply_updates),
        "bare optax.adam": bare_optax(),
    }


def describe(name, shapes):
    return f"{name}: {trees.size(shapes) / 1e6:.1f}M parameters in {len(shapes)} leaves"


def speed():
    for name, shapes in TREES.items():
        runs = {who: contender.runner(shapes) for who, contender in contenders().items()}
        if torch := torch_peers.optimizer_step(shapes):
            runs["torch fused Adam"] = torch
        else:
            print("\ntorch skipped: it is not installed for this device.")
        seconds = interleave(runs, 30)
        rows = [
            (
                who,
                f"{1e3 * statistics.median(own):.1f}",
                f"{ratio(own, seconds[CLIPPED]):.2f}",
                f"{ratio(own, seconds['bare optax.adam']):.2f}",
                "" if runs[who] is torch else f"{runs[who].scratch / trees.size(shapes):.2f}",
            )
            for who, own in seconds.items()
        ]
        header = "Step", "ms", "Time over clipped", "Time over bare", "Scratch B/param"
        print_table(describe(name, shapes), header, rows)


def training():
    """The same optimizers behind a real backward pass, on few tokens so that they show."""
    init = lambda: models.init_transformer(jax.random.key(0), layers=6, width=512, vocabulary=8192)
    batch = [x[:2] for x in models.characters(32)]

    def runner(contender):
        @jax.jit(donate_argnums=0)
        def step(carry, batch):
            grads = jax.grad(lambda p: SCALE * models.transformer_loss(p, batch))(carry[0])
            return contender.step(*carry, grads)

        carry = init(), contender.tx.init(init())

        def run():
            nonlocal carry
            carry = step(carry, batch)
            return carry

        return run

    runs = {who: runner(c) for who, c in contenders().items() if c.dtype == jnp.float32}
    seconds = interleave(runs, 30)
    clipped = seconds[CLIPPED]
    rows = [
        (who, f"{1e3 * statistics.median(own):.0f}", f"{ratio(own, clipped):.2f}")
        for who, own in seconds.items()
    ]
    print_table("A full training step on 64 tokens", ("Step", "ms", "Time over clipped"), rows)


def h100():
    if not can_plan():
        return
    for name, shapes in TREES.items():
        rows, n = [], trees.size(shapes)
        for who, c in contenders().items():
            p = plan(c.step, *c.abstract_arguments(shapes), donate_argnums=(0, 1))
            sizes = f"{p.bytes_moved / n:.2f}", f"{p.temp_bytes / n:.2f}"
            rows.append((who, p.kernels, p.conditionals, *sizes))
        header = "Step", "Kernels", "Conditionals", "Bytes moved a parameter", "Scratch B/param"
        print_table(
            f"Counts from the program compiled for an H100, {describe(name, shapes)}", header, rows
        )


if __name__ == "__main__":
    main(__doc__, [speed, training, h100])
