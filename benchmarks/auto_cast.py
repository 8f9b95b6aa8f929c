"""What auto_cast costs in accuracy and compile time, and what it saves in memory."""

import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

import optx
from benchmarks import harness, models
from optx.amp import auto_cast, describe
from tools.h100 import plan

SETTINGS = [(dtype, level) for dtype in ("float16", "bfloat16") for level in ("O1", "O2")]
SEEDS = 3
BY_HAND = models.transformer_loss_cast_by_hand


def _halved(params, dtype="float16"):
    """The parameters of level O2: half, except for vectors."""
    return optx.amp.decorate(params, optx.chain(), level="O2", dtype=dtype, master_weights=False)[0]


def trainer(loss, steps, dtype=None, level=None, **options):
    """A function from initial parameters and stacked batches to trained float32 parameters."""
    rate = optx.warmup_cosine(3e-3, steps // 10, steps)
    scale = [optx.amp.dynamic_loss_scale(2.0**12)] if dtype == "float16" else []
    plain = optx.chain(*scale, optx.clip_by_global_norm(1.0), optx.adam(rate))
    if dtype:
        loss = auto_cast(loss, dtype=dtype, level=level, **options)

    @jax.jit
    def train(params, batches):
        tx = plain
        if level == "O2":
            params, tx = optx.amp.decorate(params, plain, level=level, dtype=dtype)

        def step(carry, batch):
            params, state = carry
            _, grads = optx.amp.value_and_grad(loss, state)(params, batch)
            updates, state = tx.update(grads, state, params)
            return (optx.apply_updates(params, updates), state), None

        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
        return optx.amp.master_params(state, params) if level == "O2" else params

    return train


def training():
    digits, text = models.digits(), models.characters(32)
    tasks = {
        "MLP": (models.init_mlp, models.mlp_loss, digits, 64, 200),
        "conv net, BatchNorm": (models.init_convnet, models.convnet_loss, digits, 64, 200),
        "LSTM": (models.init_lstm, models.lstm_loss, text, 8, 800),
        "transformer": (models.init_transformer, models.transformer_loss, text, 8, 800),
    }
    rows = []
    for name, (init, loss, data, size, steps) in tasks.items():
        probe_inputs, probe_labels = models.batches(data, size=1024, steps=1, seed=SEEDS)
        evaluate = jax.jit(partial(loss, batch=(probe_inputs[0], probe_labels[0])))
        starts = [
            (init(jax.random.key(seed)), models.batches(data, size=size, steps=steps, seed=seed))
            for seed in range(SEEDS)
        ]
        plain, *mixed = (
            np.array([evaluate(train(*start)) for start in starts])
            for train in (trainer(loss, steps, *setting) for setting in [(), *SETTINGS])
        )
        gaps = (max(finals / plain - 1, key=abs) for finals in mixed)
        spread = f"{np.ptp(plain) / plain.mean():.1%}"
        first = f"{evaluate(starts[0][0]):.2f}"
        final = f"{plain.mean():.4f}"
        rows.append([name, steps, first, final, spread, *(f"{gap:+.2%}" for gap in gaps)])
    harness.print_table(
        f"Final loss, and the worst gap to float32 among {SEEDS} seeds",
        ["model", "steps", "untrained", "float32", "range over seeds", *map(" ".join, SETTINGS)],
        rows,
    )


def _renamed(params):
    """GPT-2's parameters under the names of `models.init_transformer`."""
    dense = lambda layer: {"w": layer["weight"], "b": layer["bias"]}
    norm = lambda layer: {"scale": layer["weight"], "shift": layer["bias"]}
    layers = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    blocks = [
        {new: dense(block[old]) for new, old in layers.items()}
        | {"norm1": norm(block["ln_1"]), "norm2": norm(block["ln_2"])}
        for block in params["h"]
    ]
    ends = {"embed": params["wte"], "position": params["wpe"], "norm": norm(params["ln_f"])}
    return ends | {"blocks": blocks}


def pretrained():
    from examples import gpt2

    params, config, tokenizer, _ = gpt2.load()
    tokens = gpt2.sample_tokens(tokenizer, rows=4, length=128)
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    logits = partial(gpt2.forward, config=config)
    runs = {"float32": (logits, params)}
    for dtype in ("float16", "bfloat16"):
        by_hand = partial(models.logits_cast_by_hand, heads=config["n_head"], dtype=dtype)
        half = _halved(params, dtype)
        runs |= {
            f"{dtype} O1": (auto_cast(logits, dtype=dtype), params),
            f"{dtype} by hand, float32 stream": (partial(by_hand, stream="f4"), _renamed(params)),
            f"{dtype} O2": (auto_cast(logits, dtype=dtype, level="O2"), half),
            f"{dtype} by hand, all half": (by_hand, _renamed(half)),
        }
    runs["everything cast to float16"] = logits, jax.tree.map(jnp.float16, params)
    float8 = partial(auto_cast, dtype="float8", min_float8_dim=inputs.size)
    runs["float8"] = float8(lambda *args: jax.nn.log_softmax(logits(*args))), params
    runs["float8, the output layer too"] = float8(logits), params

    rows, exact = [], None
    for name, (fn, held) in runs.items():
        # Left alone, XLA drops roundings at will, so the figures would depend on its fusions.
        strict = jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})
        own = log_softmax(np.asarray(strict(held, inputs), np.float64), axis=-1)
        exact = own if exact is None else exact
        table = describe(fn, held, inputs)
        loss = -np.take_along_axis(own, labels[..., None], axis=-1).mean()
        divergence = (np.exp(exact) * (exact - own)).sum(-1).mean()
        same = np.mean(own.argmax(-1) == exact.argmax(-1))
        shares = f"{table.low_share:.0%}", f"{table.float8_share:.0%}"
        rows.append([name, f"{loss:.4f}", f"{divergence:.2e}", f"{same:.1%}", *shares])
    header = ["run", "loss", "KL a token", "same top token", "matmul FLOPs low", "in float8"]
    harness.print_table("distilgpt2 on 4 passages of 128 tokens", header, rows)


def _shapes(rows=8, **sizes):
    """The types of a transformer's parameters, at O1 and at O2, and of a batch."""
    params = jax.eval_shape(partial(models.init_transformer, **sizes), jax.random.key(0))
    tokens = jax.ShapeDtypeStruct((rows, params["position"].shape[0]), jnp.int32)
    return params, jax.eval_shape(_halved, params), (tokens, tokens)


def _large_transformers(layers):
    """Name -> (loss, parameters, batch), at the width of GPT-2. Only shapes are made."""
    full, half, batch = _shapes(layers=layers, width=768, length=512, vocabulary=8192)
    loss, by_hand = partial(models.transformer_loss, heads=12), partial(BY_HAND, heads=12)
    return {
        "float32": (loss, full, batch),
        "O1": (auto_cast(loss, dtype="float16"), full, batch),
        "by hand, float32 stream": (partial(by_hand, stream="float32"), full, batch),
        "O2": (auto_cast(loss, dtype="float16", level="O2"), half, batch),
        "by hand, all half": (by_hand, half, batch),
    }


def memory():
    def saved(loss, params, batch):
        pull_back = jax.eval_shape(lambda p, b: jax.vjp(lambda p: loss(p, b), p)[1], params, batch)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pull_back))

    sizes = {name: saved(*run) for name, run in _large_transformers(12).items()}
    harness.print_table(
        "Bytes that jax.vjp saves for the backward pass: 12 layers of width 768, 8 x 512 tokens",
        ["run", "MiB", "against float32"],
        [[name, f"{n / 2**20:.0f}", f"{n / sizes['float32']:.2f}"] for name, n in sizes.items()],
    )


def _compile_row(build, layers, rounds, warmup=0, **rivals):
    """Seconds for `build` to trace and compile the float32 gradient, and each rival's ratio."""
    params, _, batch = _shapes(layers=layers)

    def afresh(loss):
        jax.clear_caches()
        build(jax.value_and_grad(loss), params, batch)

    plain = models.transformer_loss
    losses = {"float32": plain, "auto_cast": auto_cast(plain, dtype="float16"), **rivals}
    runs = {name: partial(afresh, loss) for name, loss in losses.items()}
    base, *others = harness.interleave(runs, rounds, warmup).values()
    ratios = (f"{harness.ratio(seconds, base):.2f}" for seconds in others)
    return [layers, f"{statistics.median(base):.1f}", *ratios]


def compile_time():
    build = lambda fn, *args: jax.jit(fn).lower(*args).compile()
    harness.print_table(
        "Time to trace and compile value_and_grad of the transformer, in float16 at O1",
        ["layers", "float32, s", "auto_cast, ratio", "by hand, ratio"],
        [_compile_row(build, 2, 5, 1, hand=BY_HAND), _compile_row(build, 20, 3, hand=BY_HAND)],
    )


def h100_compile_time():
    if not harness.can_plan():
        return
    harness.print_table(
        "Time to trace value_and_grad of the transformer and compile it for an H100",
        ["layers", "float32, s", "auto_cast, ratio"],
        [_compile_row(plan, 2, 2), _compile_row(plan, 20, 2)],
    )


def h100():
    if not harness.can_plan():
        return
    rows = []
    for name, (loss, params, batch) in _large_transformers(4).items():
        counts = plan(jax.value_and_grad(loss), params, batch)
        gemms = counts.program.matmul_dtypes()
        half = f"{gemms.count(('f16', 'f16'))} of {len(gemms)}"
        mebibytes = (f"{n / 2**20:.0f}" for n in (counts.bytes_moved, counts.temp_bytes))
        rows.append([name, half, counts.kernels, *mebibytes])
    harness.print_table(
        "value_and_grad compiled for an H100: 4 layers of width 768, 8 x 512 tokens",
        ["run", "GEMMs on float16", "kernels", "MiB moved", "MiB of scratch"],
        rows,
    )


if __name__ == "__main__":
    harness.main(__doc__, [training, pretrained, memory, h100, compile_time, h100_compile_time])
