"""Real processes, which talk over loopback."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import optx
from tests.helpers import assert_close, assert_same_bits
from tests.two_processes import BAD_STEP, SETTINGS, STEPS
from tests.workers import gradients, simulate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs jaxlib's gloo over TCP")


def test_two_processes_agree_through_an_inf_and_a_restore(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = lambda rank: [sys.executable, "-m", "tests.two_processes", rank, address, tmp_path]
    root = Path(__file__).parents[1]
    children = [subprocess.Popen(command(rank), cwd=root, env=env) for rank in "01"]
    try:
        assert [child.wait(timeout=240) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
            child.wait()

    results = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in "01"]
    for straight, resumed in results:
        assert_same_bits(resumed, straight)
    (params, state), (other_params, other_state) = (straight for straight, _ in results)
    assert_same_bits((params, state.record), (other_params, other_state.record))
    assert (optx.report(state).skipped, optx.report(other_state).loss_scale) == (1, 4)

    history = gradients(STEPS, 2)
    del history[BAD_STEP]
    means, residuals = simulate(history, **SETTINGS)
    assert_close(params, jax.tree.map(lambda *steps: -sum(steps), *means), atol=1e-5)
    held = np.concatenate([own.inner[1].v["w"] for own in (state, other_state)])
    assert_close(held, residuals["w"], atol=1e-5)
