"""`bench gpu` beside an old torch, and under the user's settings for JAX's memory."""

import importlib.machinery
import os
import runpy
import sys
import types

import pytest

from benchmarks import gpu, harness

NEW, OLD = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
pytestmark = [pytest.mark.lenient, pytest.mark.filterwarnings("ignore:.*found in sys.modules")]


@pytest.fixture(autouse=True)
def old_torch(monkeypatch):
    """A stand-in for a torch before 2.9, whose `optim` has no Muon."""
    torch = types.ModuleType("torch")
    torch.__spec__ = importlib.machinery.ModuleSpec("torch", None)
    vars(torch).update(optim=types.ModuleType("torch.optim"), Tensor=type("Tensor", (), {}))
    monkeypatch.setitem(sys.modules, "torch", torch)


def start(monkeypatch):
    """Run the benchmark's script up to its sections, and return their names in order."""
    names = []
    monkeypatch.setattr(harness, "main", lambda _, usual, *__: names.extend(usual))
    runpy.run_module("benchmarks.gpu", run_name="__main__")
    return [section.__name__ for section in names]


def test_results_are_checked_before_anything_is_timed(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert start(monkeypatch)[0] == "comparisons"


@pytest.mark.parametrize(
    ("given", "expected"), [({}, ["0.62"]), ({NEW: "0.5"}, ["0.5"]), ({OLD: "0.5"}, ["0.5"])]
)
def test_only_one_variable_sets_the_share_of_memory(given, expected, monkeypatch):
    others = {name: value for name, value in os.environ.items() if name not in (NEW, OLD)}
    monkeypatch.setattr(os, "environ", others | given)
    start(monkeypatch)
    assert [os.environ[name] for name in (NEW, OLD) if name in os.environ] == expected


def test_a_contender_that_torch_lacks_gets_a_row_with_the_cause(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "muon_jobs", lambda sizes: {})
    gpu.muon()
    row = capsys.readouterr().out.splitlines()[-1]
    assert "| torch.optim.Muon | not timed: module 'torch.optim' has no attribute 'Muon'" in row
