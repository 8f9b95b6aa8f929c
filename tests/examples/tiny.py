"""A tiny GPT-2 with random weights, and helpers for the tests of the examples' files."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

TEXT = "the café is open\nthe door is shut\n" * 40
FINETUNE = ["text.txt", "--model", "tiny", "--length", "16", "--rate", "3e-3", "--steps", "2"]


def write_model(folder, seed=0):
    """A model of one layer, whose tokens are single characters."""
    rng, width = np.random.default_rng(seed), 64
    vocabulary = {letter: i for i, letter in enumerate(sorted(set(TEXT)))}
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    shapes = {"wte.weight": (len(vocabulary), width), "wpe.weight": (16, width)}
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (a, b) in layers.items():
        shapes |= {f"h.0.{name}.weight": (a * width, b * width), f"h.0.{name}.bias": (b * width,)}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {name: np.float32(0.2 * rng.normal(size=shape)) for name, shape in shapes.items()}
    save_file(arrays, folder / "model.safetensors")
    config = {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_positions": 16}
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 1e-5}))
    bpe = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    (folder / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": bpe})
    )


def change_json(path, **entries):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | entries))


def contents(folder="."):
    """The bytes of each file under the folder, and None for each folder."""
    paths = (path for path in Path(folder).rglob("*") if path.name != ".lock")
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


@contextlib.contextmanager
def refused(message):
    """The block must exit with this message, and leave the working folder as it was."""
    before = contents()
    with pytest.raises(SystemExit, match=message):
        yield
    assert contents() == before
