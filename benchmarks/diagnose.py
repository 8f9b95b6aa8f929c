"""What `diagnose` costs beside the step that it looks into, and how that grows with the layers.

All times are processor time, summed over threads, so other work on the machine hardly changes them.
"""

import functools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optx
from benchmarks import models
from benchmarks.harness import main, print_table
from benchmarks.steps import Contender
from examples import gpt2, gpt2_files, llama
from optx._inspect.watch.watcher import Watcher


def measured(jitted, args):
    """The result, and the seconds to compile, the seconds to run and the bytes of memory."""
    start = time.process_time()
    compiled = jitted.lower(*args).compile()
    copies, ready = jax.block_until_ready(jax.tree.map(jnp.copy, args)), time.process_time()
    result = jax.block_until_ready(compiled(*copies))
    m = compiled.memory_analysis()
    held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return result, (ready - start, time.process_time() - ready, held + m.temp_size_in_bytes)


def steep_derivative(loss, params, batch):
    """A fault that the backward pass makes last, so that no run of `diagnose` can stop early."""
    return loss(params, batch) + jnp.linalg.norm(0 * jax.tree.leaves(params)[0])


def first_op(loss, params, batch):
    """A fault at the start of the forward pass, which makes every later value NaN."""
    return loss(params | {"embed": jnp.sqrt(params["embed"])}, batch)


def no_fault(loss, params, batch):
    return loss(params, batch)


def compared(loss, params, batch, fault=steep_derivative, optimizer=None, primitive="div"):
    """The cells of a row, for a whole step in which `diagnose` must blame `primitive`."""
    faulty = functools.partial(fault, loss)
    ours = Contender(optx.chain(optx.clip_by_global_norm(1.0), optimizer or optx.adamw(1e-3)))

    def step(params, state, batch):
        value, grads = jax.value_and_grad(optx.amp.auto_cast(faulty))(params, batch)
        return *ours.step(params, state, grads), value

    def log(watcher):
        result, figures = measured(watcher.jitted(), list(watcher.subject.arrays.values()))
        runs.append(figures)
        return np.asarray(result)

    args, runs = (params, ours.tx.init(params), batch), []
    jax.clear_caches()
    compiling, running, memory = measured(jax.jit(step, donate_argnums=(0, 1)), args)[1]
    jax.clear_caches()
    start = time.process_time()
    with mock.patch.object(Watcher, "log", log):
        found = optx.diagnose(jax.jit(step, donate_argnums=(0, 1)), *args)
    total, (_, ran, held) = time.process_time() - start, np.transpose(runs)
    if found.primitive != primitive:
        raise RuntimeError(f"The planted fault was not found: {found}")
    # All the time that is not spent running counts as compiling, the walk through the log too.
    ratios = (total - ran.sum()) / compiling, ran.sum() / running, held.max() / memory
    return f"{compiling:.1f}", f"{running:.2f}", f"{total:.1f}", *(f"{x:.2f}" for x in ratios)


HEADER = "Step compiles, s", "Step runs, s", "diagnose, s", "Compiling", "Running", "Memory"


def pretrained():
    model = gpt2_files.load()
    loss = functools.partial(gpt2.loss, config=model.config)
    cells = compared(loss, model.params, gpt2.sample_tokens(model.tokenizer, rows=2, length=128))
    print_table("diagnose, relative to the step", ("Model", *HEADER), [("distilgpt2", *cells)])


def scanned():
    rows, batch = [], np.random.default_rng(0).integers(256, size=(16, 65), dtype=np.int32)
    for layers in (2, 80):
        with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("model",))):
            graph, params = nnx.split(llama.Llama(layers, 128, nnx.Rngs(0)))

        def loss(params, batch, graph=graph):
            log_probs = jax.nn.log_softmax(nnx.merge(graph, params)(batch[:, :-1]))
            return -jnp.take_along_axis(log_probs, batch[:, 1:, None], axis=-1).mean()

        rows.append((f"Llama, {layers} layers", *compared(loss, params, batch)))
    print_table("diagnose, relative to the step", ("Model", *HEADER), rows)


def unrolled():
    rows, batch = [], [x[:8] for x in models.characters(32)]
    for layers in (5, 20, 80):
        params = models.init_transformer(jax.random.key(0), layers=layers)
        rows.append((f"{layers} layers", *compared(models.transformer_loss, params, batch)))
    print_table("diagnose, relative to the step", ("Transformer", *HEADER), rows)


def faults(layers=20):
    batch = [x[:8] for x in models.characters(32)]
    params = models.init_transformer(jax.random.key(0), layers=layers)
    row = functools.partial(compared, models.transformer_loss, params, batch)
    nan_rate = lambda count: jnp.sqrt(count - 1.0)
    rows = [
        ("In the first op", *row(first_op, primitive="sqrt")),
        ("In a schedule of optax's Adam", *row(no_fault, optax.adamw(nan_rate), "sqrt")),
        ("None", *row(no_fault, primitive=None)),
    ]
    print_table(f"diagnose at {layers} layers, relative to the step", ("Fault", *HEADER), rows)


if __name__ == "__main__":
    main(__doc__, [pretrained, scanned, unrolled, faults])
