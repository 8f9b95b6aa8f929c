"""What `auto_cast` costs in the program compiled for an H100, by the model of `tools.h100`."""

import jax
import pytest

from benchmarks import cost_model, llama
from optx.amp import auto_cast
from tools.h100 import CUBLAS, plan

ONE_BLOCK = llama.WIDE._replace(layers=1)


@pytest.mark.parametrize("options", [{}, CUBLAS], ids=["Triton", "cuBLAS"])
def test_every_gemm_of_a_block_reads_float8(options):
    found = plan(*cost_model.blocks("float8", ONE_BLOCK), compiler_options=options).program
    gemms = found.matmul_dtypes()
    assert [all("f8" in own for own in pair) for pair in gemms] == [True] * 9
    assert sum(own.target == "__cublas$lt$matmul$f8" for own in found.instructions()) == 9 * bool(
        options
    )


@pytest.mark.full
@pytest.mark.usefixtures("replayer")  # An older compiler fuses less well.
def test_the_blocks_cost_little_outside_their_gemms():
    runs = (cost_model.blocks(dtype) for dtype in (None, "bfloat16", "float8"))
    by_hand, half, low = (plan(*run, compiler_options=CUBLAS) for run in runs)
    assert half.gemm_ms == pytest.approx(18 * 2 * 8192 * 4096 * 14336 / 700e9)
    assert half.other_ms < 1.15 * by_hand.other_ms
    assert by_hand.gemm_ms + by_hand.other_ms > 1.4 * (low.gemm_ms + low.other_ms)


@pytest.mark.full
def test_float8_sends_no_more_between_cards_than_bfloat16():
    half, low = (cost_model.traffic(dtype, ONE_BLOCK) for dtype in ("bfloat16", "float8"))
    assert half == 2 * 1.5 * 2 * 8192 * 4096  # Two all-reduces. float8 adds some scalars.
    assert low < half + 1000


@pytest.mark.full
def test_only_attention_and_the_output_layer_of_a_llama_stay_in_bfloat16():
    size = llama.Size(1, 1024, 2048, 1024, 2, 512)
    args = jax.eval_shape(lambda: (llama.init(size), llama.tokens(size)))
    gemms = plan(jax.grad(auto_cast(llama.loss, dtype="float8")), *args).program.matmul_dtypes()
    assert [pair for pair in gemms if not all("f8" in own for own in pair)] == [("bf16",) * 2] * 9
    assert len(gemms) > 9 + 12  # XLA may merge two that share an operand.
