"""Float8 matmuls in the program compiled for an H100."""

from functools import partial

import jax
import numpy as np
import pytest

from benchmarks import float8, models
from optx.amp import auto_cast
from tools import float8_step
from tools.h100 import plan
from tools.replay import replay


@pytest.mark.full
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_every_projection_of_a_llama_layer_reads_float8(level):
    params, x = float8.llama_shapes(level)
    layers = [auto_cast(models.llama_layer, dtype=d, level=level) for d in ("bfloat16", "float8")]
    half, low = (plan(partial(float8.both_passes, layer), params, x, x) for layer in layers)
    gemms = low.program.matmul_dtypes()
    # Attention has two matmuls with a batch axis, and each has two more in the backward pass.
    assert [pair for pair in gemms if not all("f8" in own for own in pair)] == [("bf16",) * 2] * 6
    assert len(gemms) == len(half.program.matmul_dtypes())
    assert low.bytes_moved <= 1.15 * half.bytes_moved
    in_half, in_float8 = (float8.saved_activations(layer, params, x) for layer in layers)
    assert in_float8 < in_half


def test_a_step_agrees_with_the_cpu_and_skips_what_is_not_finite():
    gemms = plan(float8_step.step, *float8_step.arguments()).program.matmul_dtypes()
    assert {dtype for pair in gemms for dtype in pair} == {"f8e4m3fn", "f8e5m2"}
    assert float8_step.differences(replay) == []


def test_the_comparison_notices_a_cast_that_saturates():
    def saturating(fn, *_):
        finite = lambda x: np.nan_to_num(x, posinf=448)
        return lambda params, state, batch: jax.jit(fn)(params, state, jax.tree.map(finite, batch))

    assert len(float8_step.differences(saturating)) == len(float8_step.PLANTED)
