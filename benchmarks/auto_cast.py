"""What auto_cast costs in accuracy, on a pretrained language model."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

import optx
from benchmarks import harness, models
from optx.amp import auto_cast, describe


def _halved(params, dtype="float16"):
    """The parameters of level O2: half, except for vectors."""
    return optx.amp.decorate(params, optx.chain(), level="O2", dtype=dtype, master_weights=False)[0]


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


if __name__ == "__main__":
    harness.main(__doc__, [pretrained])
