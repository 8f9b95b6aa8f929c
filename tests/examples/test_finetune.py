"""The fine-tuning example, on a tiny GPT-2 with random weights."""

import functools
import hashlib
import http.server
import json
import re
import shutil
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples import finetune, gpt2_files
from tests.examples.tiny import FINETUNE, TEXT, change_json, contents, refused, write_model
from tests.helpers import assert_same_bits
from tests.processes import checkpoints, kill_once, python

pytestmark = [pytest.mark.lenient, pytest.mark.usefixtures("project")]
LETTERS = np.int32([sorted(set(TEXT)).index(letter) for letter in TEXT])
WEIGHTS = "tiny/model.safetensors"


def run(*arguments):
    finetune.main([*FINETUNE, "--out", "out", *arguments])


def write_released_record(folder, model="tiny"):
    """The run.json of the release that did not record which weights a run started from."""
    settings = {"model": model, "accumulate": 4, "batch": 1, "length": 16, "rate": 3e-3}
    text = hashlib.sha256(LETTERS.tobytes()).hexdigest()
    Path(folder, "run.json").write_text(json.dumps(settings | {"text": text}))


@pytest.mark.full
def test_it_learns_and_a_killed_run_resumes_to_the_same_bits(project):
    whole, cut = project / "whole", project / "cut"
    arguments = [project / x if Path(x).exists() else x for x in FINETUNE]
    command = ["-m", "examples.finetune", *arguments, "--steps", 200, "--save-every", 20, "--out"]
    before, after = map(float, re.findall(r"Held-out .*: (.*)", python(*command, whole)))
    assert after < before / 4

    saving = lambda: checkpoints(cut / "checkpoints") and any(cut.glob("checkpoints/*tmp*"))
    kill_once(saving, [*command, cut])
    (resumed,) = re.findall(r"Resuming from step (\d+)", python(*command, cut))
    assert 0 < int(resumed) < 200
    assert_same_bits(*(gpt2_files.load(folder / "model").params for folder in (whole, cut)))
    assert [path.name for path in (cut / "checkpoints").iterdir()] == ["200"]


@pytest.mark.full
def test_a_released_run_resumes_and_is_then_kept_from_other_runs(project, capsys):
    run()
    write_released_record("out")
    run("--steps", "3")
    assert "Resuming from step 2." in capsys.readouterr().out

    with refused("at step 3 already"):
        run()
    write_model(project / "tiny", seed=1)
    with refused("another set of weights in --model"):
        run("--steps", "4")

    write_model(project / "tiny")
    shutil.rmtree("out/checkpoints/3")
    with refused("holds a trained model but no checkpoint"):
        run()


def test_only_the_same_run_is_let_into_its_folder(project, monkeypatch):
    monkeypatch.setattr(finetune, "train", lambda args, model, *_: model.params)
    run()
    Path("other.txt").write_text(TEXT + "the end", "utf-8")
    with refused("another text"):
        finetune.main(["other.txt", *FINETUNE[1:], "--out", "out"])
    with refused("another rate"):
        run("--rate", "1")
    change_json("tiny/config.json", n_head=4)
    with refused("another config.json in --model"):
        run()
    write_model(project / "tiny", seed=1)
    with refused("another set of weights in --model"):
        run()

    write_released_record("out")
    shutil.rmtree("out/model")
    run()
    assert Path("out/model/model.safetensors").exists()


@pytest.mark.full
def test_results_may_go_in_a_new_folder_inside_a_float16_model():
    save_file({key: np.float16(x) for key, x in load_file(WEIGHTS).items()}, WEIGHTS)
    before = contents("tiny")
    run("--out", "tiny/run")
    assert before.items() < contents("tiny").items()
    assert gpt2_files.load("tiny/run/model").params["wte"].dtype == jnp.float32


@pytest.mark.parametrize("record", [False, True], ids=["new", "released run"])
@pytest.mark.parametrize("way", ["same", "inside", "linked out", "linked model", "linked file"])
def test_the_result_never_replaces_the_base_model(way, record, project):
    model = {"same": "out/model", "inside": "out/checkpoints/1"}.get(way, "tiny")
    Path("out").mkdir()
    if way == "linked out":
        Path("out/model").symlink_to(project / "tiny")
    elif way == "linked model":
        Path("tiny").rename("out/model")
        Path("tiny").symlink_to("out/model")
    elif way == "linked file":
        write_model(project / "out/model")
        Path(WEIGHTS).unlink()
        Path(WEIGHTS).symlink_to(project / "out/model/model.safetensors")
    else:
        write_model(project / model)
    if record:
        write_released_record("out", model)
    with refused("The run reads .*, and would overwrite it in out"):
        run("--model", model)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "llama"}, "not that of a GPT-2"),
        ({"activation_function": "relu"}, 'sets activation_function to "relu"'),
        ({"activation_function": "gelu"}, 'sets activation_function to "gelu"'),
        ({"tie_word_embeddings": False}, "sets tie_word_embeddings to false"),
        ({"scale_attn_weights": False}, "sets scale_attn_weights"),
        ({"scale_attn_by_inverse_layer_idx": True}, "sets scale_attn_by_inverse_layer_idx"),
        ({"add_cross_attention": True}, "sets add_cross_attention"),
        ({"pruned_heads": {"0": [1]}}, "sets pruned_heads"),
        ({"n_head": None}, "needs a positive int as n_head"),
        ({"layer_norm_epsilon": "1e-5"}, "needs a positive float as layer_norm_epsilon"),
        ({"n_head": 3}, "the n_head of config.json does not divide"),
        ({"num_attention_heads": 3}, "the n_head of config.json does not divide"),
        ({"n_layer": 2}, "lacks h.1.ln_1.weight"),
        ({"n_positions": 32}, r"wpe.weight of shape \(16, 64\), but config.json implies"),
        ({"n_inner": 128}, "h.0.mlp.c_fc.weight of shape"),
        ({"vocab_size": 9}, "wte.weight of shape"),
    ],
)
def test_a_configuration_that_the_example_would_compute_wrongly(entries, message):
    change_json("tiny/config.json", **entries)
    with refused(message):
        run()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("lm_head.weight", lambda arrays: arrays["wte.weight"] + 1, "untied head"),
        ("h.1.ln_1.bias", lambda arrays: arrays["ln_f.bias"], "has h.1.ln_1.bias, which is no"),
        ("ln_f.bias", lambda _: None, "lacks ln_f.bias"),
        ("wte.weight", lambda _: None, "lacks the matrix wte.weight"),
        ("ln_f.bias", lambda _: np.ones(1, np.float32), r"ln_f.bias of shape \(1,\)"),
        ("ln_f.bias", lambda _: np.ones(64, np.int8), "ln_f.bias that are not finite floats"),
        ("ln_f.bias", lambda _: np.full(64, np.nan, "f4"), "ln_f.bias that are not finite floats"),
        ("wte.weight", lambda arrays: arrays["wte.weight"][:5], "weights have only 5 tokens"),
    ],
)
def test_weights_that_do_not_fit(key, change, message):
    arrays = load_file(WEIGHTS)
    arrays[key] = change(arrays)
    save_file({key: x for key, x in arrays.items() if x is not None}, WEIGHTS)
    with refused(message):
        run()


def test_only_the_matrices_decay(monkeypatch):
    monkeypatch.setattr(finetune.optx, "adamw", adamw := Mock(wraps=finetune.optx.adamw))
    finetune.transform(finetune.parse(FINETUNE))
    params = gpt2_files.load("tiny").params
    assert adamw.call_args.kwargs["mask"](params) == jax.tree.map(lambda p: p.ndim > 1, params)


def test_a_stored_mask_and_a_stored_copy_of_the_tied_head_are_accepted():
    before, arrays = gpt2_files.load("tiny").params, load_file(WEIGHTS)
    copies = {"lm_head.weight": arrays["wte.weight"], "h.0.attn.bias": np.tri(16, dtype=bool)}
    save_file(arrays | copies, WEIGHTS)
    assert_same_bits(gpt2_files.load("tiny").params, before)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("share", [None, 0, 0.9])
def test_a_missing_or_truncated_file_of_the_model(file, share):
    path = Path("tiny", file)
    whole = path.read_bytes()
    path.unlink() if share is None else path.write_bytes(whole[: int(share * len(whole))])
    with refused(f"{file} is missing or damaged: .+ Copy it again"):
        run()


def test_a_tokenizers_truncation_and_padding_do_not_change_the_text():
    cut = {"max_length": 64, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    pad = {"strategy": {"Fixed": 5000}, "direction": "Right", "pad_to_multiple_of": None}
    pad |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "\n"}
    change_json("tiny/tokenizer.json", truncation=cut, padding=pad)
    assert gpt2_files.load("tiny").tokenizer.encode(TEXT).ids == LETTERS.tolist()


def test_weights_that_are_not_row_major_are_saved_as_they_are():
    model = gpt2_files.load("tiny")
    gpt2_files.save(jax.tree.map(np.asfortranarray, model.params), model, Path("saved"))
    assert_same_bits(gpt2_files.load("saved").params, model.params)


def test_a_failed_save_leaves_the_earlier_result(project, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    model = gpt2_files.load("tiny")
    gpt2_files.save(model.params, model, project / "result")
    monkeypatch.setattr(gpt2_files, "save_file", fill_the_disk)
    with refused("Cannot write .*result: No space left on device"):
        gpt2_files.save(model.params, model, project / "result")


def test_a_dropped_download_gets_its_cause_and_can_be_repeated(tmp_path_factory, monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        drops = True

        def do_HEAD(self):
            self.body = Path("tiny", Path(self.path).name).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", str(len(self.body)))
            self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if not (self.drops and self.path.endswith("safetensors")):
                self.wfile.write(self.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        download = functools.partial(
            gpt2_files.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path_factory.mktemp("cache"),
            token=False,
        )
        monkeypatch.setattr(gpt2_files, "hf_hub_download", download)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its tries.
        try:
            with refused("downloading its model.safetensors .* failed: peer closed connection"):
                run("--model", "someone/tiny")
            Hub.drops = False
            assert_same_bits(gpt2_files.load("someone/tiny").params, gpt2_files.load("tiny").params)
        finally:
            server.shutdown()


@pytest.mark.full
def test_a_stuck_run_stops_with_the_line_at_fault():
    with pytest.raises(SystemExit, match=r"(?s)stuck.*gpt2.py:\d+, forward pass.*diverged"):
        run("--rate", "1e18", "--steps", "50")
    assert not Path("out/model").exists()
