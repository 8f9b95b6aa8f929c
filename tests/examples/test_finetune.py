"""The fine-tuning example, on a tiny GPT-2 with random weights."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from examples import finetune, gpt2
from examples.text_file import read_text
from tests.helpers import assert_same_bits
from tests.processes import checkpoints, kill_once, python

pytestmark = pytest.mark.lenient
TEXT = "the café is open\nthe door is shut\n" * 40


@pytest.fixture
def arguments(tmp_path):
    """A command line for a model of one layer, whose tokens are single characters."""
    rng, width, model = np.random.default_rng(0), 64, tmp_path / "tiny"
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
    model.mkdir()
    arrays = {name: np.float32(0.2 * rng.normal(size=shape)) for name, shape in shapes.items()}
    save_file(arrays, model / "model.safetensors")
    config = {"model_type": "gpt2", "n_layer": 1, "n_head": 2, "n_positions": 16}
    (model / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 1e-5}))
    bpe = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    (model / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": bpe})
    )
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return [
        str(x) for x in (tmp_path / "text.txt", "--model", model, "--length", 16, "--rate", 3e-3)
    ]


@pytest.mark.full
def test_it_learns_and_a_killed_run_resumes_to_the_same_bits(arguments, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    command = ["-m", "examples.finetune", *arguments, "--steps", 200, "--save-every", 20, "--out"]
    before, after = map(float, re.findall(r"Held-out .*: (.*)", python(*command, whole)))
    assert after < before / 4

    kill_once(lambda: checkpoints(cut / "checkpoints"), [*command, cut])
    (resumed,) = re.findall(r"Resuming from step (\d+)", python(*command, cut))
    assert 0 < int(resumed) < 200
    assert_same_bits(*(gpt2.load(str(folder / "model"))[0] for folder in (whole, cut)))

    for other, message in [("--rate", "another rate"), ("--steps", "at step 200 already")]:
        with pytest.raises(SystemExit, match=message):
            finetune.main([*arguments, "--out", str(cut), other, "1"])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_reads_the_same_however_it_was_saved(encoding, mark, newline, tmp_path):
    (tmp_path / "text").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*text.txt: No such file"),
        (b"", "text.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "text.txt is empty"),
        (b"the door", "too short: it has 8 tokens, and --length 16 needs 34"),
        (b"the\ncaf\xe9\n", "line 2 has the byte 0xe9. Save it as UTF-8"),
        (b"\0\0\0\0data", "not plain text"),
    ],
)
def test_a_file_that_cannot_be_used(content, message, arguments, tmp_path):
    path = tmp_path / "text.txt"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune.main([*arguments, "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
