"""A pretrained GPT-2 in plain float32 JAX, and its loss under `auto_cast`.

    pip install ".[finetune]"
    python -m examples.gpt2

The first run downloads distilgpt2 (350 MB) from huggingface.co.
"""

import json
import math
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import optx.amp


def fetch(name, file):
    """The path of one of a model's files. `name` is a folder, or a name on the Hugging Face hub."""
    return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)


def load(name="distilbert/distilgpt2"):
    """The parameters, configuration and tokenizer of a GPT-2 model."""
    config = json.loads(Path(fetch(name, "config.json")).read_text())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{name} is not a GPT-2 model. Try distilbert/distilgpt2.")
    stored = load_file(fetch(name, "model.safetensors"))
    arrays = {key.removeprefix("transformer."): array for key, array in stored.items()}

    def layer(prefix):
        return {part: jnp.asarray(arrays[f"{prefix}.{part}"]) for part in ("weight", "bias")}

    parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    params = {
        "wte": jnp.asarray(arrays["wte.weight"]),
        "wpe": jnp.asarray(arrays["wpe.weight"]),
        "h": [{part: layer(f"h.{i}.{part}") for part in parts} for i in range(config["n_layer"])],
        "ln_f": layer("ln_f"),
    }
    tokenizer = Tokenizer.from_file(fetch(name, "tokenizer.json"))
    # From tokenizers 1.0, only a compiled tokenizer can encode.
    return params, config, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def save(params, like, folder):
    """Write a folder for `load`, with the configuration and tokenizer of the model `like`."""
    arrays = {}
    for path, x in jax.tree.leaves_with_path(params):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        arrays[f"transformer.{name}" + ".weight" * (len(path) == 1)] = np.asarray(x)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    for file in ("config.json", "tokenizer.json"):
        (folder / file).write_bytes(Path(fetch(like, file)).read_bytes())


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
    params, config, tokenizer = load()
    tokens = sample_tokens(tokenizer, rows=2, length=128)
    plain = partial(loss, config=config)
    mixed = optx.amp.auto_cast(plain)
    print(optx.amp.describe(mixed, params, tokens))
    print(f"loss in float32:      {jax.jit(plain)(params, tokens):.4f}")
    print(f"loss under auto_cast: {jax.jit(mixed)(params, tokens):.4f}")


if __name__ == "__main__":
    main()
