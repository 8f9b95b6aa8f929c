"""How the time to compile a step grows with the leaves, beside optax under `apply_if_finite`."""

import time

import jax
import optax

import optx
from benchmarks import trees
from benchmarks.harness import can_plan, main, print_table
from benchmarks.steps import Contender, guarded, guarded_optax
from tools.h100 import compile_for_h100

LEAVES = 300, 1000
LAYERS = trees.transformer(layers=250, width=256)[2:]
# For each rule: the shapes to take the leaves from, optax's optimizer, and our transforms.
RULES = [
    (
        LAYERS,
        optax.adamw(1e-3),
        {
            "chain(optax.adamw)": optx.chain(optax.adamw(1e-3)),
            "optx.adamw": guarded(optx.adamw()),
            "optx.adamw, int8": guarded(optx.adamw(state_dtype="int8")),
        },
    ),
    (
        [shape for shape in LAYERS if len(shape) == 2],
        optax.contrib.muon(1e-3),
        {"optx.muon": guarded(optx.muon(1e-3))},
    ),
]


def _seconds(compile, contender, shapes):
    """The processor time for tracing and compiling, to which other programs add little."""
    jax.clear_caches()
    start = time.process_time()
    compile(contender, shapes)
    return time.process_time() - start


def _table(title, compile):
    def rows():
        for shapes, theirs, ours in RULES:
            each = lambda contender: [_seconds(compile, contender, shapes[:n]) for n in LEAVES]  # noqa: B023
            rival = each(guarded_optax(theirs))
            for name, tx in ours.items():
                pairs = zip(each(Contender(tx)), rival, strict=True)
                yield name, *(f"{a:.1f} / {b:.1f} = {a / b:.2f}" for a, b in pairs)

    header = "Transform", *(f"{n} leaves" for n in LEAVES)
    print_table(f"Seconds to compile {title}, over guarded optax's", header, rows())


def cpu():
    _table("for a CPU", Contender.compile)


def h100():
    def compile(contender, shapes):
        arguments = contender.abstract_arguments(shapes)
        return compile_for_h100(contender.step, *arguments, donate_argnums=(0, 1))

    if can_plan():
        _table("for an H100", compile)


if __name__ == "__main__":
    main(__doc__, [cpu, h100])
