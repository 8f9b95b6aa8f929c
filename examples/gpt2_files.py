"""Read and write a GPT-2 model in Hugging Face's format, and refuse what gpt2.py cannot compute."""

import hashlib
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from examples.errors import explained
from examples.out_folder import replacing

DEFAULT = "distilbert/distilgpt2"
# The entries of config.json that gpt2.py reads, and their types.
READ = {"n_layer": int, "n_head": int, "n_positions": int, "layer_norm_epsilon": float}
# The other entries that change the model's function, and the values that gpt2.py computes.
FIXED = {
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],  # All are one function.
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "tie_word_embeddings": [True],
    "add_cross_attention": [False],
    "is_causal": [True],
    "pruned_heads": [{}, None],
    "quantization_config": [None],
    "auto_map": [{}, None],  # It names code of the model's own.
}
# transformers also accepts these names, and lets them override the usual ones.
ALIASES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
}


class Model(NamedTuple):
    params: dict
    config: dict
    tokenizer: Any
    paths: dict[str, Path]  # Where each of the model's files was read from.


def load(name=DEFAULT):
    """The model in the folder `name`, or of that name on the Hugging Face hub."""
    paths, local = {}, Path(name).is_dir()

    def read(file, reader):
        with explained(
            f"{name} is not a folder, and downloading its {file} from the Hugging Face hub failed",
            "Check --model and the connection, and run the same command again.",
        ):
            paths[file] = Path(name, file) if local else Path(hf_hub_download(name, file))
        remedy = "Copy it again." if local else "Delete the file that it links to, and run again."
        with explained(f"{paths[file]} is missing or damaged", remedy):
            return reader(paths[file])

    config = read("config.json", lambda path: checked_config(json.loads(path.read_bytes()), path))
    tokenizer = read("tokenizer.json", read_tokenizer)
    arrays = read("model.safetensors", load_file)
    return Model(as_params(arrays, config, paths["model.safetensors"]), config, tokenizer, paths)


def refuse(path, fault):
    sys.exit(f"{path} {fault}. Name a plain GPT-2 as --model, such as {DEFAULT}.")


def checked_config(config, path):
    if not isinstance(config, dict) or config.get("model_type") != "gpt2":
        refuse(path, "is not that of a GPT-2 model")
    config |= {usual: config[alias] for alias, usual in ALIASES.items() if alias in config}
    for key, kind in READ.items():
        if type(config.get(key)) is not kind or not 0 < config[key] < float("inf"):
            refuse(path, f"needs a positive {kind.__name__} as {key}, and has {config.get(key)!r}")
    for key, allowed in FIXED.items():
        if config.get(key, allowed[0]) not in allowed:
            found, wanted = json.dumps(config[key]), json.dumps(allowed[0])
            refuse(path, f"sets {key} to {found}, but this example computes only {wanted}")
    return config


def read_tokenizer(path):
    """The tokenizer, without the settings that would cut a text, pad it or vary its tokens."""
    settings = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
    if settings["model"].get("dropout"):
        settings["model"]["dropout"] = None
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    # From tokenizers 1.0, only a compiled tokenizer can encode.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def as_params(stored, config, path):
    """The tree of parameters. Every stored array must have a place in it, and fit that place."""
    arrays = {key.removeprefix("transformer."): array for key, array in stored.items()}
    if np.ndim(embedding := arrays.get("wte.weight")) != 2:
        refuse(path, "lacks the matrix wte.weight")
    vocabulary = config.get("vocab_size", embedding.shape[0])
    width = config.get("n_embd", embedding.shape[1])

    def take(key, *shape):
        if (array := arrays.pop(key, None)) is None:
            refuse(path, f"lacks {key}")
        if array.shape != shape:
            refuse(path, f"has {key} of shape {array.shape}, but config.json implies {shape}")
        if not jnp.issubdtype(array.dtype, jnp.floating) or not np.isfinite(array).all():
            refuse(path, f"has values in {key} that are not finite floats")
        return jnp.asarray(array, jnp.float32)  # Any leaf left in float16 would need a loss scale.

    def layer(name, *shape):
        return {"weight": take(f"{name}.weight", *shape), "bias": take(f"{name}.bias", shape[-1])}

    params = {"wte": take("wte.weight", vocabulary, width)}
    if width % config["n_head"]:
        refuse(path, f"has the width {width}, which the n_head of config.json does not divide")
    inner = config.get("n_inner") or 4 * width
    shapes = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    params["wpe"] = take("wpe.weight", config["n_positions"], width)
    params["h"] = [
        {part: layer(f"h.{i}.{part}", *shape) for part, shape in shapes.items()}
        for i in range(config["n_layer"])
    ]
    params["ln_f"] = layer("ln_f", width)
    if not np.array_equal(arrays.pop("lm_head.weight", embedding), embedding):
        refuse(path, "has an untied head: lm_head.weight differs from wte.weight")
    # Older files also store the causal mask, which is no parameter.
    if unused := [key for key in arrays if not re.fullmatch(r"h\.\d+\.attn\.(masked_)?bias", key)]:
        refuse(path, f"has {min(unused)}, which is no part of the GPT-2 that config.json describes")
    return params


def identity(model):
    """What tells this model from another one of the same name."""
    weights = hashlib.sha256()
    for array in jax.tree.leaves(model.params):
        weights.update(np.asarray(array).tobytes())
    return {"weights": weights.hexdigest(), "config": {key: model.config[key] for key in READ}}


def save(params, like, folder):
    """Write a folder for `load`, with the configuration and tokenizer of the model `like`."""
    arrays = {}
    for path, x in jax.tree.leaves_with_path(params):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        # safetensors writes an array's memory as it lies, and reads it back as row-major.
        arrays[f"transformer.{name}" + ".weight" * (len(path) == 1)] = np.ascontiguousarray(x)
    with explained(f"Cannot write {folder}", "Once it can be written, run the same command again."):
        folder.mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "tokenizer.json"):
            with replacing(folder / file) as draft:
                shutil.copyfile(like.paths[file], draft)
        with replacing(folder / "model.safetensors") as draft:
            save_file(arrays, draft, {"format": "pt"})
