"""Muon and SOAP in the program compiled for H100s."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import optx
from benchmarks import muon
from tests.helpers import first_update, mostly_full
from tools.h100 import plan
from tools.replay import replay

pytestmark = pytest.mark.lenient
TX = optx.chain(optx.muon(0.02))


@pytest.mark.usefixtures("replayer")
@pytest.mark.parametrize("steps", mostly_full([5, 7, 10], [5]))
def test_float16_is_as_close_to_float64_as_the_plain_iteration_in_bfloat16(steps):
    ours, theirs = np.transpose(list(muon.errors(replay, steps)))
    assert (ours < 1.1 * theirs).all()  # After 10 steps, a low rank leaves both mostly noise.
    assert ours.max() > 1e-4  # So it did run in half precision.


def test_the_scratch_of_a_long_stack_is_little_more_than_the_stack_in_float16():
    layers = jax.ShapeDtypeStruct((64, 2048, 4096), "float32")
    found = plan(lambda g: first_update(optx.muon(0.1, axes=(1, 2)), g), layers)
    assert set(found.program.matmul_dtypes()) == {("f16", "f16")}
    assert found.temp_bytes < 3 * layers.size


@pytest.mark.full
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("layout", "most"), [("replicated", 1.1), ("tensor parallel", 0.3)])
def test_each_card_does_a_tenth_of_the_work(layout, most, kind):
    ours = muon.work(TX, layout, kind, layers=8, width=256)
    assert 0.2 < ours.received < most
    assert (
        10 * ours.flops
        < muon.work(optax.contrib.muon(0.02), "replicated", layers=1, width=256).flops
    )


@pytest.mark.full
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_card_holds_and_computes_an_eighth_of_soap(kind):
    tx = optx.chain(optx.soap(1e-3))
    alone = muon.work(tx, "one card", layers=8, width=256)
    dealt = muon.work(tx, "split both ways, 2 × 4", kind, layers=8, width=256)
    assert 8 * dealt.state < 1.3 * alone.state
    assert 0 < 8 * dealt.flops < 1.3 * alone.flops
    assert dealt.received < 0.6  # Only gradients and directions travel, and never the bases.
