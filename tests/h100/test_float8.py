"""Float8 matmuls in the program compiled for an H100."""

import jax
import numpy as np
import pytest

from tools import float8_step
from tools.h100 import plan
from tools.replay import replay

pytestmark = pytest.mark.usefixtures("replayer")


def test_a_step_agrees_with_the_cpu_and_skips_what_is_not_finite():
    gemms = plan(float8_step.step, *float8_step.arguments()).program.matmul_dtypes()
    assert {dtype for pair in gemms for dtype in pair} == {"f8e4m3fn", "f8e5m2"}
    assert float8_step.differences(replay) == []


def test_the_comparison_notices_a_cast_that_saturates():
    def saturating(fn, *_):
        finite = lambda x: np.nan_to_num(x, posinf=448)
        return lambda params, state, batch: jax.jit(fn)(params, state, jax.tree.map(finite, batch))

    assert len(float8_step.differences(saturating)) == len(float8_step.PLANTED)
