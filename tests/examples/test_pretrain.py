"""The pre-training example, at a small size."""

import hashlib
import json
import os
import re
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from flax import nnx

from examples import llama, pretrain
from tests.examples.tiny import refused
from tests.processes import checkpoints, kill_once, python

pytestmark = pytest.mark.lenient
SMALL = ["--layers", "2", "--heads", "2", "--length", "16", "--batch", "16"]


def on(devices):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}


def held_out(printed):
    return [float(x) for x in re.findall(r"Held-out .*: (.*)", printed)]


@pytest.mark.full
@pytest.mark.parametrize("way", [[], ["--local-steps", "5"]], ids=["dense", "local steps"])
def test_it_learns_and_a_killed_run_resumes_on_another_number_of_devices(way, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    command = ["-m", "examples.pretrain", *SMALL, *way, "--steps", 200, "--save-every", 20, "--out"]
    printed = python(*command, whole, env=on(4))
    before, after = held_out(printed)
    assert "2 workers of 2 devices each" in printed
    assert after < before / 2

    kill_once(lambda: checkpoints(cut / "checkpoints"), [*command, cut], env=on(4))
    printed = python(*command, cut, env=on(1))
    (resumed,) = re.findall(r"Resuming from step (\d+)", printed)
    assert 0 < int(resumed) < 200
    assert held_out(printed)[1] == pytest.approx(after, rel=0.05 if way else 0.02)
    logged = {int(line.split()[0]) for line in (cut / "losses.txt").read_text().splitlines()}
    assert logged == set(range(1, 201))
    assert (cut / "loss.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="another steps"):
        pretrain.main([*SMALL, "--out", str(cut)])


@pytest.mark.full
def test_a_released_run_resumes_and_its_cut_log_is_mended(tmp_path, capsys, monkeypatch):
    text, out = tmp_path / "text.txt", tmp_path / "out"
    text.write_text("the café is open\n" * 40, "utf-8")
    command = [*SMALL, str(text), "--steps", "10", "--out", str(out)]
    with monkeypatch.context() as released:  # It trained with optax's Muon.
        transform = pretrain.transform
        released.setattr(pretrain, "transform", lambda args, _: transform(args, True))
        pretrain.main(command)
    last, log = held_out(capsys.readouterr().out)[1], (out / "losses.txt").read_text()

    digest = hashlib.sha256(np.int32(list(text.read_text("utf-8").encode()))).hexdigest()
    sizes = {"steps": 10, "batch": 16, "length": 16, "layers": 2, "heads": 2}
    released = sizes | {"rate": 0.02, "local_steps": None, "text": digest}
    (out / "run.json").write_text(json.dumps(released))
    (out / "losses.txt").write_text(log + "1")
    pretrain.main(command)
    printed = capsys.readouterr().out
    assert held_out(printed) == [last, last]
    assert "10 steps taken" in printed
    assert (out / "losses.txt").read_text() == log

    (out / "losses.txt").write_text(log + "not numbers\n")
    with pytest.raises(SystemExit, match=r"losses\.txt is damaged"):
        pretrain.main(command)


@pytest.mark.full
def test_a_released_run_of_local_steps_goes_on(tmp_path, capsys, monkeypatch):
    command = [*SMALL, "--steps", "10", "--local-steps", "5", "--save-every", "5"]
    command += ["--out", str(tmp_path)]
    transform, in_round_two = pretrain.transform, Mock(side_effect=[None, KeyboardInterrupt])
    with monkeypatch.context() as released, pytest.raises(KeyboardInterrupt):
        released.setattr(pretrain, "transform", lambda args, _: transform(args, True))
        released.setattr(pretrain.loss_log, "append", in_round_two)
        pretrain.main(command)
    pretrain.main(command)
    printed = capsys.readouterr().out
    first, resumed, last = held_out(printed)
    assert "Resuming from step 5" in printed
    assert last < resumed < first


@pytest.mark.full
@pytest.mark.parametrize("way", [[], ["--local-steps", "5"]], ids=["dense", "local steps"])
def test_soap_learns_and_resumes(way, tmp_path, capsys):
    command = [*SMALL, *way, "--optimizer", "soap", "--steps", "10", "--out", str(tmp_path)]
    pretrain.main(command)
    before, after = held_out(capsys.readouterr().out)
    assert after < 0.8 * before
    pretrain.main(command)
    assert held_out(capsys.readouterr().out) == [after, after]


@pytest.mark.parametrize(("optimizer", "kind"), [("muon", "MuonState"), ("soap", "SoapState")])
def test_the_chosen_optimizer_gets_the_stacked_matrices_and_adamw_the_rest(optimizer, kind):
    mesh = pretrain.mesh_for(args := pretrain.parse([*SMALL, "--optimizer", optimizer]))
    with jax.set_mesh(mesh):
        params = jax.eval_shape(lambda: nnx.state(llama.Llama(2, 64, nnx.Rngs(0))))
    state = jax.eval_shape(pretrain.transform(args, False).init, params)
    is_optimizer = lambda node: hasattr(node, "mu")
    found = {type(s).__name__: s for s in jax.tree.leaves(state, is_optimizer) if is_optimizer(s)}
    assert found.keys() == {kind, "AdamState"}
    shapes = lambda tree: [x.shape for x in jax.tree.leaves(tree)]
    assert shapes(found["AdamState"].mu) == [shape for shape in shapes(params) if len(shape) != 3]


@pytest.mark.parametrize(("first", "other"), [("muon", "soap"), ("soap", "muon"), (None, "soap")])
def test_a_folder_goes_on_only_with_its_optimizer(first, other, project, monkeypatch):
    monkeypatch.setattr(pretrain, "train", train := Mock())
    monkeypatch.setattr(pretrain.loss_log, "plot", Mock())
    run = lambda name: pretrain.main([*SMALL, "text.txt", "--out", "out", "--optimizer", name])
    run(first or "muon")
    if first is None:  # An earlier release had only Muon, and did not record it.
        recorded = json.loads((project / "out/run.json").read_text())
        del recorded["optimizer"]
        (project / "out/run.json").write_text(json.dumps(recorded))
    with refused("holds a run with another optimizer"):
        run(other)
    run(first or "muon")
    assert train.call_count == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shards", "3"], "--shards must divide the 8 devices and the 2 heads"),
        (["--batch", "12"], "--batch must be a multiple of 8"),
        (["--local-steps", "7"], "--local-steps 7 must divide both --steps and --save-every"),
        (["--local-steps", "5", "--micro-batches", "2"], "Leave --micro-batches out"),
        (["missing.txt"], "Cannot read missing.txt"),
        (["short.txt"], "short.txt is too short: it has 5 tokens"),
    ],
)
def test_bad_input_leaves_no_folder(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("café", "utf-8")
    with pytest.raises(SystemExit, match=message):
        pretrain.main([*SMALL, *arguments])
    assert not (tmp_path / "out").exists()
