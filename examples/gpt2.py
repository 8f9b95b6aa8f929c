"""A pretrained GPT-2 in plain float32 JAX, and its loss under `auto_cast`.

    pip install ".[finetune]"
    python -m examples.gpt2

The first run downloads distilgpt2 (350 MB) from huggingface.co.
"""

import math
from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import optx.amp
from examples.gpt2_files import load


def forward(params, tokens, config):
    """The logits of the next token, for `tokens` of shape (rows, length)."""
    rows, length = tokens.shape
    if length > config["n_positions"]:
        raise ValueError(f"The model reads {config['n_positions']} tokens at most, got {length}.")

    def linear(layer, x):
        return x @ layer["weight"] + layer["bias"][None, None]

    def norm(layer, x):
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        unit = centred * jax.lax.rsqrt(variance + config["layer_norm_epsilon"])
        return unit * layer["weight"][None, None] + layer["bias"][None, None]

    causal = jnp.tril(jnp.ones((length, length), bool))[None, None]
    x = params["wte"][tokens] + params["wpe"][None, :length]
    for block in params["h"]:
        qkv = jnp.split(linear(block["attn.c_attn"], norm(block["ln_1"], x)), 3, axis=-1)
        q, k, v = (part.reshape(rows, length, config["n_head"], -1) for part in qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(causal, scores, jnp.finfo(scores.dtype).min))
        attended = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        x = x + linear(block["attn.c_proj"], attended)
        hidden = jax.nn.gelu(linear(block["mlp.c_fc"], norm(block["ln_2"], x)))
        x = x + linear(block["mlp.c_proj"], hidden)
    return norm(params["ln_f"], x) @ params["wte"].T


def loss(params, tokens, config):
    """The mean cross-entropy of each token given those before it, in nats."""
    log_probs = jax.nn.log_softmax(forward(params, tokens[:, :-1], config))
    return -jnp.take_along_axis(log_probs, tokens[:, 1:, None], axis=-1).mean()


def sample_tokens(tokenizer, rows, length):
    """Evenly spaced passages of the Python language reference, of shape (rows, length + 1)."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = np.array(tokenizer.encode(text).ids, np.int32)
    starts = np.linspace(0, len(ids) - length - 1, rows).astype(int)
    return ids[starts[:, None] + np.arange(length + 1)]


def main():
    params, config, tokenizer, _ = load()
    tokens = sample_tokens(tokenizer, rows=2, length=128)
    plain = partial(loss, config=config)
    mixed = optx.amp.auto_cast(plain, dtype="float16")
    print(optx.amp.describe(mixed, params, tokens))
    print(f"loss in float32:      {jax.jit(plain)(params, tokens):.4f}")
    print(f"loss under auto_cast: {jax.jit(mixed)(params, tokens):.4f}")


if __name__ == "__main__":
    main()
