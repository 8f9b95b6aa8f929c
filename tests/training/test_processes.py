"""Real processes, which talk over loopback."""

import re
import sys

import jax
import numpy as np
import pytest

import optx
from tests.helpers import assert_close, assert_same_bits, bits
from tests.processes import (
    ROOT,
    WORKER_ENV,
    checkpoints,
    kill_once,
    python,
    run_two_workers,
    two_workers,
)
from tests.training import killed_workers, two_hosts
from tests.training.two_processes import BAD_STEP, SETTINGS, STEPS
from tests.workers import gradients, simulate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs jaxlib's gloo over TCP")


@pytest.mark.full
def test_two_processes_agree_through_an_inf_and_a_restore(tmp_path):
    results = run_two_workers("tests.training.two_processes", tmp_path)
    for straight, resumed in results:
        assert_same_bits(resumed, straight)
    (params, state), (other_params, other_state) = (straight for straight, _ in results)
    assert_same_bits((params, state.record), (other_params, other_state.record))
    assert (optx.report(state).skipped, optx.report(other_state).loss_scale) == (1, 8)

    history = gradients(STEPS, 2)
    del history[BAD_STEP]
    means, residuals = simulate(history, **SETTINGS)
    assert_close(params, jax.tree.map(lambda *steps: -sum(steps), *means), atol=1e-5)
    held = np.concatenate([own.inner[1].v["w"] for own in (state, other_state)])
    assert_close(held, residuals["w"], atol=1e-5)


@pytest.mark.full
def test_two_dgc_workers_are_killed_and_resume_to_the_same_bits(tmp_path):
    (_, first), (_, second) = run_two_workers(killed_workers.__name__, tmp_path / "whole")
    assert_same_bits(first[0], second[0])
    assert bits(first[1]) != bits(second[1])  # Each has a residual of its own to lose.
    assert optx.report(first[1]).skipped == killed_workers.STEPS // 7

    cut = tmp_path / "cut"
    kill_once(
        lambda: checkpoints(cut / "checkpoints"),
        *two_workers(killed_workers.__name__, cut),
        env=WORKER_ENV,
    )
    for (done, resumed), whole in zip(
        run_two_workers(killed_workers.__name__, cut), (first, second), strict=True
    ):
        assert 0 < done < killed_workers.STEPS
        assert_same_bits(resumed, whole)


@pytest.mark.full
def test_the_example_ends_with_the_same_parameters_in_each_process():
    printed = python("-m", "examples.dgc_processes", "--steps", 200, env=WORKER_ENV)
    first, second = re.findall(r"([\d.]+)% of test digits right, parameters (\w{12})", printed)
    assert first == second
    assert float(first[0]) > 85


@pytest.mark.full
def test_two_processes_of_two_devices_step_as_one_process_does(tmp_path):
    (first, local), (second, other) = run_two_workers(two_hosts.__name__, tmp_path)
    alone = two_hosts.train_in_rounds()
    assert_close(local[0], alone[0], atol=1e-6)
    assert local[1:] == other[1:] == alone[1:]
    assert "Worker 1: 0 steps taken, 2 skipped." in local[2]
    assert_same_bits(first, second)
    for name, tx in two_hosts.TRANSFORMS.items():
        assert_close(first[name], two_hosts.train(tx), atol=1e-6)
        assert first[name][1] == 1


def test_no_mesh_that_a_user_would_copy_is_built_by_make_mesh():
    """It refuses devices that differ in `slice_index`, as the GPUs of different hosts do."""
    files = [ROOT / "README.md"]
    for folder, suffix in {
        "docs": "md",
        "examples": "py",
        "notebooks": "ipynb",
        "optx": "py",
    }.items():
        files += (ROOT / folder).rglob(f"*.{suffix}")
    assert [path.name for path in files if "make_mesh(" in path.read_text("utf-8")] == []
