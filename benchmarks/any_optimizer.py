"""optax's optimizers as stages of a chain: what the guard costs them."""

import numpy as np
import optax

import optx
from benchmarks import trees
from benchmarks.harness import can_plan, interleave, main, print_table, ratio
from benchmarks.steps import Contender, guarded, guarded_optax
from tools.h100 import plan

SHAPES = trees.transformer()
SIZE, RATE = trees.size(SHAPES), 1e-3
OPTIMIZERS = {
    "sgd with momentum": optax.sgd(RATE, momentum=0.9),
    "adamw": optax.adamw(RATE),
    "lion": optax.lion(RATE),
    "adafactor": optax.adafactor(RATE),
}


def rivals(tx):
    """The optimizer bare, in our chain with its trial and without, and under optax's own guard."""
    ours = (Contender(guarded(own)) for own in (tx, optx.chain(tx, check_updates=False)))
    return Contender(tx, optax.apply_updates), *ours, guarded_optax(tx)


def guard():
    rows = []
    for name, tx in OPTIMIZERS.items():
        runs = {i: contender.runner(SHAPES) for i, contender in enumerate(rivals(tx))}
        seconds = interleave(runs, 20)
        slower = [f"{ratio(seconds[i], seconds[0]):.2f}" for i in (1, 2, 3)]
        slower.append(f"{ratio(seconds[1], seconds[3]):.2f}")
        scratch = " / ".join(f"{run.scratch / SIZE:.2f}" for run in runs.values())
        rows.append((name, f"{1e3 * np.median(seconds[0]):.0f}", *slower, scratch))
    header = (
        "Optimizer",
        "Bare, ms",
        "optx, over bare",
        "Unchecked, over bare",
        "apply_if_finite, over bare",
        "optx, over apply_if_finite",
        "Scratch B/param: bare / optx / unchecked / apply_if_finite",
    )
    print_table("Behind a loss scale and a global clip", header, rows)


def _plan(contender, shapes):
    return plan(contender.step, *contender.abstract_arguments(shapes), donate_argnums=(0, 1))


def h100():
    if not can_plan():
        return
    shapes, rows = [(2048, 2048), (1024, 4096)], []
    for name, tx in OPTIMIZERS.items():
        plans = [_plan(contender, shapes) for contender in rivals(tx)]
        each = lambda counts: " / ".join(f"{n / trees.size(shapes):.2f}" for n in counts)
        rows.append((name, each(p.bytes_moved for p in plans), each(p.temp_bytes for p in plans)))
    header = (
        "Optimizer",
        "Bytes moved a parameter: bare / optx / unchecked / apply_if_finite",
        "Scratch",
    )
    print_table("Counts from the program compiled for an H100", header, rows)


if __name__ == "__main__":
    main(__doc__, [guard, h100])
