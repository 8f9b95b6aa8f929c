"""Draw the README's picture: one corrupt batch under optax's chain and under ours."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import optx
from benchmarks.steps import Contender

STEPS, CORRUPT = 300, 120
FILE = Path(__file__).parents[1] / "docs" / "bad_batch.png"


def loss_fn(params, x):
    return jnp.mean((jnp.tanh(x @ params["in"]) @ params["out"] - jnp.sin(x)) ** 2)


def held_out_losses(library):
    optimizer = library.adamw(optx.warmup_cosine(0.02, 20, STEPS), weight_decay=0.01)
    tx = Contender(
        library.chain(library.clip_by_global_norm(1.0), optimizer), library.apply_updates
    )
    params = {"in": jax.random.normal(jax.random.key(0), (8, 32)) / 8, "out": jnp.zeros((32, 8))}
    held_out, *_ = batches = jax.random.normal(jax.random.key(1), (STEPS + 1, 256, 8))

    def step(carry, x):
        carry = tx.step(*carry, jax.grad(loss_fn)(carry[0], x))
        return carry, loss_fn(carry[0], held_out)

    batches = batches[1:].at[CORRUPT, 0, 0].set(jnp.nan)
    return jax.lax.scan(step, (params, tx.tx.init(params)), batches)[1]


def main():
    figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
    axes.semilogy(
        held_out_losses(optax), color="0.7", linewidth=5, label="optax.chain: NaN from then on"
    )
    axes.semilogy(held_out_losses(optx), color="C0", label="optx.chain: the step is skipped")
    axes.axvline(CORRUPT, color="C3", linestyle=":", label="One NaN in one batch")
    axes.set(xlabel="Step", ylabel="Held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(FILE, dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
