"""What float8 matmuls cost in accuracy, and what they save on an H100, beside bfloat16.

The figures for a pretrained model are in `auto_cast`'s benchmark.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness, models
from benchmarks.auto_cast import SEEDS, trainer
from optx import chain
from optx.amp import auto_cast, decorate, describe
from tools.h100 import plan


def training():
    steps, loss, small = 2000, models.transformer_loss, {"min_float8_dim": 64}
    order = np.random.default_rng(0).permutation(len(models.characters(32)[0]))
    text = [x[order] for x in models.characters(32)]
    held_out, seen = [x[:512] for x in text], [x[512:] for x in text]
    starts = [
        (
            models.init_transformer(jax.random.key(seed)),
            models.batches(seen, size=8, steps=steps, seed=seed),
        )
        for seed in range(SEEDS)
    ]
    finals = {
        dtype: np.array([jax.jit(loss)(train(*start), held_out) for start in starts])
        for dtype, train in {
            "bfloat16": trainer(loss, steps, "bfloat16", "O1"),
            "float8": trainer(loss, steps, "float8", "O1", **small),
        }.items()
    }
    batch = [x[0] for x in starts[0][1]]
    share = describe(auto_cast(loss, dtype="float8", **small), starts[0][0], batch).float8_share
    harness.print_table(
        f"The character transformer after {steps} steps, with {share:.0%} of its FLOPs in float8",
        ["dtype", "held-out loss", "mean against bfloat16"],
        [
            [
                name,
                ", ".join(f"{x:.4f}" for x in own),
                f"{own.mean() / finals['bfloat16'].mean() - 1:+.2%}",
            ]
            for name, own in finals.items()
        ],
    )


def both_passes(layer, params, x, cotangent):
    y, pull_back = jax.vjp(layer, params, x)
    return y, pull_back(cotangent.astype(y.dtype))


def llama_shapes(level, rows=4, length=1024, **sizes):
    """The types of a Llama layer's parameters and of its input."""
    init = lambda: models.init_llama_layer(jax.random.key(0), **sizes)
    params = jax.eval_shape(lambda: decorate(init(), chain(), level=level, dtype="bfloat16")[0])
    return params, jax.ShapeDtypeStruct((rows, length, len(params["norm1"])), jnp.float32)


def saved_activations(layer, params, x):
    """The bytes that the backward pass keeps of arrays that grow with the batch."""

    def saved(rows):
        own = x.update(shape=(rows, *x.shape[1:]))
        pull_back = jax.eval_shape(lambda *args: jax.vjp(layer, *args)[1], params, own)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pull_back))

    return saved(2 * len(x)) - saved(len(x))


def h100():
    if not harness.can_plan():
        return
    rows = []
    for level in ("O1", "O2"):
        params, x = llama_shapes(level)
        for dtype in ("bfloat16", "float8"):
            layer = auto_cast(models.llama_layer, dtype=dtype, level=level)
            counts = plan(partial(both_passes, layer), params, x, x)
            gemms = counts.program.matmul_dtypes()
            low = sum(all(own.startswith("f8") for own in pair) for pair in gemms)
            sizes = counts.bytes_moved, counts.temp_bytes, saved_activations(layer, params, x)
            mebibytes = (f"{n / 2**20:.0f}" for n in sizes)
            rows.append([f"{dtype} {level}", f"{low} of {len(gemms)}", counts.kernels, *mebibytes])
    harness.print_table(
        "Both passes of a Llama layer of width 4096 on 4 x 1024 tokens, compiled for an H100",
        ["run", "GEMMs on float8", "kernels", "MiB moved", "MiB of scratch", "MiB of activations"],
        rows,
    )


if __name__ == "__main__":
    harness.main(__doc__, [training, h100])
