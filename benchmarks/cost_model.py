"""What both passes of a model cost on an H100, by a model of its compiled program. No card runs.

GEMMs are taken to run at 700 TFLOP/s in bfloat16 and 1300 in float8, and other kernels to move
3 TB/s. These figures are not timings.
"""

import functools

import jax
from jax.sharding import Mesh, NamedSharding

from benchmarks import gpu, harness, llama
from optx.amp import auto_cast
from tools import h100


def blocks(dtype, size=llama.WIDE):
    """The gradient of the SwiGLU blocks at O2, or cast by hand for None, and its arguments."""
    by_hand = functools.partial(llama.blocks_loss, by_hand=True)
    loss = auto_cast(llama.blocks_loss, dtype=dtype, level="O2") if dtype else by_hand
    return jax.value_and_grad(loss, (0, 1)), *jax.eval_shape(lambda: llama.init_blocks(size))


def traffic(dtype, size=llama.WIDE):
    """The bytes that each of 4 cards receives, if they split the blocks' hidden axis."""
    (grad, *args), mesh = blocks(dtype, size), Mesh(h100.cards(4), ("model",))
    split = lambda x: jax.P(*("model" if n == size.hidden else None for n in x.shape))
    args = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, split(x))), args)
    return h100.counted(jax.jit(grad).lower(*args).compile()).program.received()


def one_card():
    def rows():
        first = {}
        for (subject, name), job in gpu.training_jobs(llama.WIDE, "xla").items():
            own = gpu.planned(job)
            base = first.setdefault(subject, own)
            speed = (base.gemm_ms + base.other_ms) / (own.gemm_ms + own.other_ms)
            found = own.gemm_ms, own.other_ms, own.other_ms / base.other_ms, speed
            yield subject, name, *(f"{x:.2f}" for x in (*found, own.temp_bytes / 1e9))

    header = "On", "Contender", "GEMMs, ms", "The rest, ms", "The rest over the first"
    if harness.can_plan():
        harness.print_table("A model", (*header, "Speed over the first", "GB of scratch"), rows())


def four_cards():
    rows = ([own or "by hand", f"{traffic(own) / 1e6:.1f}"] for own in (None, "bfloat16", "float8"))
    if harness.can_plan():
        harness.print_table("The blocks, tensor parallel", ["Run", "MB received"], rows)


if __name__ == "__main__":
    harness.main(__doc__, [one_card, four_cards])
