"""How often `checkup` raises a false alarm, how many planted faults it names, and what it costs."""

import collections
import functools
import itertools
import operator
import statistics
import time
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optx
from benchmarks import models
from benchmarks.checkup_models import MODELS, transformer_loss
from benchmarks.harness import main, print_table, ratio
from examples import gpt2, gpt2_files, llama
from optx._core.built_step import built_step_of

SEEDS = 0, 1, 2
STEPS, WARM_UP = 400, 20
STATES = {0: "The start", 5: "The warm-up", 100: "Mid-run", 380: "Converged", STEPS: "The end"}


def schedule(peak):
    return optx.warmup_cosine(peak, WARM_UP, STEPS)


def muon():
    groups = {True: optx.muon(schedule(0.02), axes=(-2, -1)), False: optx.adamw(schedule(3e-3))}
    vectors = {"b", "bias", "scale", "shift"}
    is_matrix = lambda path, _: path[-1].key not in vectors or path[0].key == "lora"
    return optx.partition(groups, lambda params: jax.tree.map_with_path(is_matrix, params))


OPTIMIZERS = {
    "AdamW": lambda: optx.adamw(schedule(1e-2)),
    "SGD": lambda: optx.sgd(schedule(0.1), momentum=0.9),
    "Lion": lambda: optax.lion(schedule(3e-3), weight_decay=0.1),
    "Muon": muon,
}
PRECISIONS = "float32", "bfloat16", "float16", "bfloat16 weights"


def built(name, loss, *stages):
    """`init` and `step` for a model. The base of LoRA is frozen."""
    if name == "LoRA":
        *before, last = stages
        groups = {"base": optx.freeze(), "lora": last}
        stages = *before, optx.partition(groups, {"base": "base", "lora": "lora"})
    return optx.train_step(loss, optx.chain(*stages))


def checkups(model, init, step, params, seed, at):
    """Train, and give the checkup before each of the steps `at`."""
    batches = models.batches(model.data(), size=model.batch_size, steps=max(at) + 1, seed=seed)
    params = jax.tree.map(jnp.array, params)
    state = init(params)
    for i, batch in enumerate(zip(*batches, strict=True)):
        if i in at:
            yield i, optx.checkup(step, params, state, batch)
        if i < max(at):
            params, state, _ = step(params, state, batch)


def alarms():
    counts = collections.defaultdict(collections.Counter)
    for name, optimizer, precision in itertools.product(MODELS, OPTIMIZERS, PRECISIONS):
        model, dtype = MODELS[name], precision.split()[0]
        loss = model.loss if dtype == "float32" else optx.amp.auto_cast(model.loss, dtype=dtype)
        scale = [optx.amp.dynamic_loss_scale()] if dtype == "float16" else []
        stages = *scale, optx.clip_by_global_norm(1.0), OPTIMIZERS[optimizer]()
        init, step = built(name, loss, *stages)
        for seed in SEEDS:
            params = model.init(np.random.default_rng(seed))
            if precision.endswith("weights"):
                params = jax.tree.map(lambda x: np.asarray(x).astype(jnp.bfloat16), params)
            for i, found in checkups(model, init, step, params, seed, STATES):
                has_zero = any(row.gradient == 0 and not row.frozen for row in found.rows)
                counts[seed, i].update(
                    states=1, skipped=found.skipped, zero=has_zero, alarms=bool(found.findings)
                )
                if found.findings:
                    print(f"\n{name}, {optimizer}, {precision}, seed {seed}, step {i}: {found}")
        jax.clear_caches()
    keys = "states", "skipped", "zero", "alarms"
    rows = [(seed, STATES[i], *map(x.get, keys)) for (seed, i), x in sorted(counts.items())]
    header = "Seed", "When", "States", "Would be skipped", "Have a zero gradient", "False alarms"
    print_table("Healthy runs", header, rows)


class Fault(NamedTuple):
    """A fault is named rightly if `kind` is the only finding, and it concerns any `leaf`."""

    kind: str
    model: str
    stages: tuple = ()  # By default, AdamW at a rate of 3e-3.
    loss: Any = None
    edit: Any = None  # Changes the first parameters in place.
    steps: int = 0
    leaf: str | None = None


def put(*path, value):
    def edit(params):
        functools.reduce(operator.getitem, path[:-1], params)[path[-1]] = value

    return edit


def planted():
    times = lambda factor, name: lambda *args: factor * MODELS[name].loss(*args)
    half = functools.partial(optx.amp.auto_cast, dtype="float16")
    no_scale = optx.amp.static_loss_scale(1)
    between = lambda fn: functools.partial(transformer_loss, between=fn)
    offset = lambda x: (x + 1000) @ jnp.eye(x.shape[-1]) - 1000
    low_shift = put("layers", 1, "norm", "shift", value=np.full(16, -10, np.float32))
    return {
        "One scanned layer's bias is -10": Fault(
            "no_gradient",
            "transformer",
            edit=put("blocks", "up", "b", 1, value=-10),
            leaf="blocks/up/w",
        ),
        "A BatchNorm's shift is -10": Fault(
            "no_gradient", "convnet", edit=low_shift, steps=30, leaf="layers/1/kernel"
        ),
        "A stop_gradient after the embedding": Fault(
            "no_gradient", "transformer", loss=between(jax.lax.stop_gradient), leaf="embed"
        ),
        "Rounding with no straight-through rule": Fault(
            "no_gradient", "transformer", loss=between(jnp.round), steps=30, leaf="embed"
        ),
        "Both factors of one adapter are zero": Fault(
            "no_gradient", "LoRA", edit=put("lora", 1, "a", ..., value=0), leaf="lora/1/a"
        ),
        "A matrix that the model never reads": Fault(
            "no_gradient",
            "mixture",
            edit=put("spare", value=np.ones((4, 4), np.float32)),
            leaf="spare",
        ),
        "A cosine counted in epochs": Fault(
            "not_moving", "transformer", (optx.adamw(optx.warmup_cosine(3e-3, 1, 10)),), steps=30
        ),
        "optax's linear schedule counted in epochs": Fault(
            "not_moving", "convnet", (optax.sgd(optax.linear_schedule(0.1, 0, 10), 0.9),), steps=30
        ),
        "A rate of 0": Fault("not_moving", "LoRA", (optx.adamw(0.0),)),
        "SGD's rate of 1e-5 is applied twice": Fault(
            "not_moving", "mixture", (optx.sgd(1e-5), optx.scale(1e-5))
        ),
        "optax's AdamW, and then scale_by_learning_rate": Fault(
            "uphill", "convnet", (optax.adamw(1.0), optx.scale_by_learning_rate(3e-3))
        ),
        "scale_by_adam with a positive factor": Fault(
            "uphill", "transformer", (optx.scale_by_adam(), optx.scale(1e-3)), steps=30
        ),
        "Lion with a negative rate, in a warm-up from 0": Fault(
            "uphill", "mixture", (optax.lion(lambda n: -schedule(1e-3)(n)),)
        ),
        "AdamW at a rate of 0.5": Fault("too_long", "mixture", (optx.adamw(0.5),)),
        "SGD at a rate of 30": Fault("too_long", "convnet", (optx.sgd(30.0),)),
        "Lion at a rate of 0.3": Fault("too_long", "convnet", (optax.lion(0.3),)),
        "AdamW at a rate of 0.5, with a head of zeros": Fault(
            "too_long", "transformer", (optx.adamw(0.5),)
        ),
        "The loss times 1e-13": Fault("eps", "convnet", loss=times(1e-13, "convnet")),
        "The loss times 1e-10 under optax's Adam": Fault(
            "eps", "transformer", (optax.adam(3e-3),), times(1e-10, "transformer"), steps=30
        ),
        "An eps of 1": Fault("eps", "LoRA", (optx.adamw(3e-3, eps=1.0),)),
        "A weight decay of 100": Fault(
            "decay", "transformer", (optx.adamw(3e-3, weight_decay=100.0),)
        ),
        "A weight decay of 30 under Lion": Fault(
            "decay", "convnet", (optax.lion(1e-3, weight_decay=30.0),), steps=30
        ),
        "A decay of 0.1 that the rate does not multiply": Fault(
            "decay", "mixture", (optax.adam(1e-3), optax.add_decayed_weights(-0.1))
        ),
        "float16, the loss times 1e-7, and a scale of 1": Fault(
            "precision", "convnet", (no_scale, optx.adamw(3e-3)), half(times(1e-7, "convnet"))
        ),
        "float16, the loss times 1e-5, and a scale of 1": Fault(
            "precision",
            "transformer",
            (no_scale, optx.adamw(3e-3, eps=1e-12)),
            half(times(1e-5, "transformer")),
            steps=30,
        ),
        "bfloat16, with an offset of 1000 around a matmul": Fault(
            "precision", "transformer", loss=optx.amp.auto_cast(between(offset)), steps=30
        ),
    }


def faults():
    rows, right = [], collections.Counter()
    for text, fault in planted().items():
        model, cells = MODELS[fault.model], []
        stages = fault.stages or [optx.adamw(3e-3)]
        init, step = built(fault.model, fault.loss or model.loss, *stages)
        for seed in SEEDS:
            params = model.init(np.random.default_rng(seed))
            if fault.edit:
                fault.edit(params)
            ((_, found),) = checkups(model, init, step, params, seed, [fault.steps])
            is_right = list(found.findings) == [fault.kind]
            is_right &= fault.leaf in [None, *found.findings.get(fault.kind, [])]
            right[seed] += is_right
            cells.append("right" if is_right else str(found.findings or "silent"))
        rows.append((text, fault.model, fault.steps, fault.kind, *cells))
        jax.clear_caches()
    rows.append(("Named rightly", "", "", "", *(f"{right[seed]} of {len(rows)}" for seed in SEEDS)))
    header = "Fault", "Model", "Step", "Kind", *(f"Seed {seed}" for seed in SEEDS)
    print_table("Planted faults", header, rows)


def processor_seconds(fn):
    start = time.process_time()
    jax.block_until_ready(fn())
    return time.process_time() - start


def live_bytes():
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in jax.live_arrays()}.values())


def peak_bytes(jitted, *args):
    """The arrays that exist before a compiled call, plus its new outputs and its scratch."""
    m = jitted.lower(*args).compile().memory_analysis()
    return live_bytes() + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes


def compared(loss, model, batch, rounds=3):
    """The cells of a row, for a healthy step in bfloat16."""
    tx = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(1e-4))
    init, step = optx.train_step(optx.amp.auto_cast(loss), tx)
    run, trainer = [model, init(model)], built_step_of(step)

    def train():
        run[:] = step(*run, batch)[:2]
        return run

    def check():
        if (found := optx.checkup(step, *run, batch)).findings or found.skipped:
            raise RuntimeError(f"The run should be healthy: {found.summary}")

    first = [jax.clear_caches() or processor_seconds(fn) for fn in (train, check)]
    train(), check()
    steps, checks = np.transpose([[*map(processor_seconds, (train, check))] for _ in range(rounds)])
    compiling = first[0] - statistics.median(steps), first[1] - statistics.median(checks)

    peaks = []
    noting = lambda jitted: lambda *args: peaks.append(peak_bytes(jitted, *args)) or jitted(*args)
    compile_step = trainer._compiled
    with mock.patch.object(trainer, "_compiled", lambda *args: noting(compile_step(*args))):
        jax.block_until_ready(train())
    with mock.patch.object(trainer, "compiled_part", noting(trainer.compiled_part)):
        check()
    ratios = compiling[1] / compiling[0], ratio(checks, steps), max(peaks[1:]) / peaks[0]
    return f"{compiling[0]:.1f}", f"{statistics.median(steps):.2f}", *(f"{x:.2f}" for x in ratios)


HEADER = "Model", "Step compiles, s", "Step runs, s", "Compiling", "Running", "Memory"


def pretrained():
    params, config, tokenizer, _ = gpt2_files.load()
    loss, params = functools.partial(gpt2.loss, config=config), jax.tree.map(jnp.asarray, params)
    cells = compared(loss, params, gpt2.sample_tokens(tokenizer, rows=2, length=128))
    print_table("checkup, relative to the step", HEADER, [("distilgpt2", *cells)])


def scanned():
    rows, batch = [], np.random.default_rng(0).integers(256, size=(8, 65), dtype=np.int32)
    loss = lambda model, batch: models.cross_entropy(model(batch[:, :-1]), batch[:, 1:])
    for layers in (2, 20, 80):
        with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("model",))):
            model = llama.Llama(layers, 128, nnx.Rngs(0))
        rows.append((f"Llama, {layers} scanned layers", *compared(loss, model, batch)))
    print_table("checkup, relative to the step", HEADER, rows)


def unrolled():
    rows, batch = [], [x[:8] for x in models.characters(32)]
    for layers in (3, 12):
        params = models.init_transformer(jax.random.key(0), layers=layers)
        cells = compared(models.transformer_loss, params, batch)
        rows.append((f"Transformer, {layers} layers in a Python loop", *cells))
    print_table("checkup, relative to the step", HEADER, rows)


if __name__ == "__main__":
    main(__doc__, [alarms, faults, pretrained, scanned, unrolled])
