"""optax's optimizers as stages: what the guard costs them, and what `compact` saves and loses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from benchmarks import models, trees
from benchmarks.compact import loss_fn, trainer
from benchmarks.harness import can_plan, interleave, main, print_table, ratio
from benchmarks.steps import Contender, guarded, guarded_optax
from tools.h100 import plan

SHAPES = trees.transformer()
SIZE, RATE = trees.size(SHAPES), 1e-3
TEN = {
    "sgd with momentum": optax.sgd(RATE, momentum=0.9),
    "adamw": optax.adamw(RATE),
    "nadam": optax.nadam(RATE),
    "rmsprop with momentum": optax.rmsprop(RATE, momentum=0.9),
    "adabelief": optax.adabelief(RATE),
    "lion": optax.lion(RATE),
    "schedule_free_adamw": optax.contrib.schedule_free_adamw(RATE),
    "lamb": optax.lamb(RATE),
    "adafactor": optax.adafactor(RATE),
    "muon": optax.contrib.muon(RATE),
}
_OTHERS = "adadelta adagrad adam adamax adamaxw adan amsgrad nadamw optimistic_adam_v2 "
_OTHERS += "optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd yogi"
OTHERS = {name: getattr(optax, name)(RATE) for name in _OTHERS.split()} | {
    name: getattr(optax.contrib, name)(RATE)
    for name in ("acprop", "ademamix", "adopt", "cocob", "madgrad", "simplified_ademamix")
}


def rivals(tx):
    """The optimizer bare, in our chain with its trial and without, and under optax's own guard."""
    ours = (Contender(guarded(own)) for own in (tx, optx.chain(tx, check_updates=False)))
    return Contender(tx, optax.apply_updates), *ours, guarded_optax(tx)


def _on_a_cpu(title, optimizers):
    rows = []
    for name, tx in optimizers.items():
        runs = {i: contender.runner(SHAPES) for i, contender in enumerate(rivals(tx))}
        seconds = interleave(runs, 3 if name == "muon" else 20)
        slower = [f"{ratio(seconds[i], seconds[0]):.2f}" for i in (1, 2, 3)]
        slower.append(f"{ratio(seconds[1], seconds[3]):.2f}")
        compiling = f"{runs[1].compile_seconds / runs[3].compile_seconds:.2f}"
        scratch = " / ".join(f"{run.scratch / SIZE:.2f}" for run in runs.values())
        rows.append((name, f"{1e3 * np.median(seconds[0]):.0f}", *slower, scratch, compiling))
    header = (
        "Optimizer",
        "Bare, ms",
        "optx, over bare",
        "Unchecked, over bare",
        "apply_if_finite, over bare",
        "optx, over apply_if_finite",
        "Scratch B/param: bare / optx / unchecked / apply_if_finite",
        "Compile time, optx over apply_if_finite",
    )
    print_table(title, header, rows)


def guard():
    _on_a_cpu("Behind a loss scale and a global clip", TEN)


def others():
    _on_a_cpu("The other elementwise optimizers", OTHERS)


def _plan(contender, shapes):
    return plan(contender.step, *contender.abstract_arguments(shapes), donate_argnums=(0, 1))


def h100():
    if not can_plan():
        return
    shapes, rows = [(2048, 2048), (1024, 4096)], []
    for name, tx in (TEN | OTHERS).items():
        plans = [_plan(contender, shapes) for contender in rivals(tx)]
        each = lambda counts: " / ".join(f"{n / trees.size(shapes):.2f}" for n in counts)
        rows.append((name, each(p.bytes_moved for p in plans), each(p.temp_bytes for p in plans)))
    header = (
        "Optimizer",
        "Bytes moved a parameter: bare / optx / unchecked / apply_if_finite",
        "Scratch",
    )
    print_table("Counts from the program compiled for an H100", header, rows)


# Each optimizer as a function of its learning rate, its peak rate, and the fields to store in int8.
SMALL = {
    "muon": (optax.contrib.muon, 1e-2, {"mu": "int8"}),
    "lion": (optax.lion, 1e-3, {"mu": "int8"}),
    "adabelief": (optax.adabelief, 3e-3, {"mu": "int8", "nu": "int8"}),
}


def small(optimizer, fields, check_updates=None):
    """With no `fields`, the state and the masters are float32."""
    optimizer = optx.compact(optimizer, **fields) if fields else optimizer
    stages = optx.chain(optx.clip_by_global_norm(1.0), optimizer, check_updates=check_updates)
    return optx.amp.master_weights(stages, extra_bits=8 if fields else None)


def memory():
    rows = []
    for name, (factory, rate, fields) in SMALL.items():
        contender, trusting = (
            Contender(small(factory(rate), fields, check), dtype=jnp.bfloat16)
            for check in (None, False)
        )
        arguments = contender.abstract_arguments(SHAPES)
        counts = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments))]
        if can_plan():
            first = plan(contender.tx.init, arguments[0])
            counts += [_plan(own, SHAPES).temp_bytes for own in (contender, trusting)]
            counts += [first.temp_bytes]
        rows.append((name, *(f"{n / SIZE:.2f}" for n in counts)))
    header = "Optimizer", "Bytes held a parameter", "H100 scratch: step", "Unchecked", "init"
    print_table("int8 state, bfloat16 weights and 8 extra bits", header[: len(rows[0])], rows)


def quality():
    order = np.random.default_rng(0).permutation(len(models.characters(32)[0]))
    prose = [x[order] for x in models.characters(32)]
    held_out, seen = [x[:512] for x in prose], [x[512:] for x in prose]
    init = lambda seed: jax.tree.map(jnp.bfloat16, models.init_transformer(jax.random.key(seed)))
    runs = [(init(i), models.batches(seen, size=8, steps=2000, seed=i)) for i in range(3)]
    evaluate, rows = jax.jit(loss_fn), []
    for name, (factory, rate, fields) in SMALL.items():
        optimizer = factory(optx.warmup_cosine(rate, 100, 2000))
        trainers = [trainer(small(optimizer, own)) for own in ({}, fields)]
        losses = np.array([[evaluate(train(*run), held_out) for run in runs] for train in trainers])
        each = (", ".join(f"{x:.4f}" for x in own) for own in losses)
        rows.append((name, *each, f"{losses[1].mean() / losses[0].mean() - 1:+.2%}"))
    header = "Optimizer", "float32 state, three seeds", "int8 and 8 extra bits", "Difference"
    print_table("Held-out loss after 2000 steps", header, rows)


if __name__ == "__main__":
    main(__doc__, [guard, others, h100, memory, quality])
