import sys

import pytest

import optx
from tests.helpers import assert_same_bits, bits
from tests.killed_workers import STEPS
from tests.processes import WORKER_ENV, checkpoints, kill_once, run_two_workers, two_workers

MODULE = "tests.killed_workers"


@pytest.mark.skipif(sys.platform != "linux", reason="needs jaxlib's gloo over TCP")
def test_two_dgc_workers_are_killed_and_resume_to_the_same_bits(tmp_path):
    (_, first), (_, second) = run_two_workers(MODULE, tmp_path / "whole")
    assert_same_bits(first[0], second[0])
    assert bits(first[1]) != bits(second[1])  # Each has a residual of its own to lose.
    assert optx.report(first[1]).skipped == STEPS // 7

    cut = tmp_path / "cut"
    kill_once(lambda: checkpoints(cut / "checkpoints"), *two_workers(MODULE, cut), env=WORKER_ENV)
    for (done, resumed), whole in zip(run_two_workers(MODULE, cut), (first, second), strict=True):
        assert 0 < done < STEPS
        assert_same_bits(resumed, whole)
