"""Check optx on a real GPU, then time it beside optax and torch. On a CPU it runs small.

It needs jax and optax, and no network. Each contender has the card to itself, since several
optimizers of this size do not fit in its memory together.
"""

import functools
import gc
import importlib.util
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks import float8, models, torch_peers, trees
from benchmarks.harness import interleave, main, print_table
from benchmarks.steps import SCALE, Contender, bare_optax, compressed, guarded, guarded_optax
from tools import float8_step, whole_steps

ROOM = 36  # Bytes of device memory for each parameter, which the hungriest contender stays within.
DISAGREEING = []  # The cases that `comparisons` has found wrong. They fail the run at its end.


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    rows: int  # Sequences in a batch of the training step.
    length: int

    @property
    def shapes(self):
        return trees.transformer(self.layers, self.width, self.vocabulary)


def on_cpu():
    return jax.default_backend() == "cpu"


@functools.cache
def size():
    """A transformer of 1B parameters, or the widest that the card has room for."""
    if on_cpu():
        return Size(1, 64, 512, 2, 16)
    limit = jax.devices()[0].memory_stats()["bytes_limit"]
    sizes = [Size(4, width, 50304, 8, 512) for width in (4096, 3072, 2048, 1024, 512)]
    return next((s for s in sizes if ROOM * trees.size(s.shapes) <= limit), sizes[-1])


def seconds(make_runner):
    """The median time of one call, or in words why there is none. It frees the runner's memory."""
    try:
        run = make_runner()
        return statistics.median(interleave({"": run}, 10)[""]) if run else "not installed"
    except RuntimeError as error:
        if "out of memory" not in str(error).lower():
            raise
        return "does not fit"
    finally:
        run = None
        gc.collect()
        torch_peers.release_memory()


@functools.cache
def copy_bandwidth():
    """Bytes read plus bytes written in a second, by a kernel that does next to nothing else."""
    count, add = trees.size(size().shapes), jax.jit(lambda x: x + 1, donate_argnums=0)
    return 8 * count / seconds(lambda: stepping(add, jnp.zeros(count)))


def stepping(step, carry, *args):
    def run():
        nonlocal carry
        carry = step(carry, *args)
        return carry

    return run


def print_timings(title, times, least_bytes=None, shapes=None):
    """A row for each contender. The first is what the others' times are divided by."""
    header, rows, first = ["Contender", "ms", "Time over the first"], [], next(iter(times.values()))
    for name, own in times.items():
        if isinstance(own, str):
            rows.append([name, own, "", *[""] * bool(least_bytes)])
            continue
        rows.append(
            [name, f"{1e3 * own:.2f}", "" if isinstance(first, str) else f"{own / first:.2f}"]
        )
        if least_bytes:
            rows[-1].append(f"{least_bytes[name] / own / copy_bandwidth():.0%}")
    if least_bytes:
        header.append(f"Share of the copy bandwidth of {copy_bandwidth() / 1e9:.0f} GB/s")
    count = trees.size(shapes or size().shapes)
    print_table(f"{title}, {count / 1e6:.1f}M parameters", header, rows)


def comparisons():
    """The whole steps that the tests replay, on the real device against the CPU."""
    cases = dict(list(whole_steps.CASES.items())[:1]) if on_cpu() else whole_steps.CASES
    device = whole_steps.on(jax.devices()[0])
    compare = lambda case: [whole_steps.differences(case, p, device) for p in whole_steps.PROGRAMS]
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # The time goes into compiling.
        found = dict(zip(cases, pool.map(compare, cases.values()), strict=True))
    rows = [[name, *("; ".join(own) or "agrees" for own in row)] for name, row in found.items()]
    print_table("Whole steps against the CPU", ["Case", *whole_steps.PROGRAMS], rows)
    DISAGREEING.extend(name for name, row in found.items() if any(row))


def least_moved(contender, gradient_reads):
    """The bytes that a step cannot avoid: it reads and writes the parameters and the state."""
    params, state, grads = contender.abstract_arguments(size().shapes)
    total = lambda tree: sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
    return 2 * total((params, state)) + gradient_reads * total(grads)


def step():
    def half(dtype, state_dtype=None, extra_bits=None):
        tx = guarded(optx.adam(1e-3, state_dtype=state_dtype))
        return Contender(optx.amp.master_weights(tx, extra_bits=extra_bits), dtype=dtype)

    shapes, torch = size().shapes, "torch fused Adam, GradScaler and clip"
    contenders = {
        "optx Adam, float32": Contender(guarded(optx.adam(1e-3))),
        "optx Adam, float16 with masters": half(jnp.float16),
        "optx Adam, bfloat16 moments, 16 extra bits": half(jnp.bfloat16, "bfloat16", 16),
        "optx Adam, int8 moments, 8 extra bits": half(jnp.bfloat16, "int8", 8),
        "optx DGC at 99.9% and SGD": compressed(),
        "guarded optax": guarded_optax(),
        "bare optax.adam": bare_optax(),
    }
    times = {name: seconds(lambda c=c: c.runner(shapes)) for name, c in contenders.items()}
    times[torch] = seconds(lambda: torch_peers.optimizer_step(shapes))
    # A guard must read the gradients once to judge them, and once more to use them.
    moved = {name: least_moved(c, 1 if "bare" in name else 2) for name, c in contenders.items()}
    print_timings("The optimizer's step", times, moved | {torch: moved["guarded optax"]})


def selection():
    count = trees.size(size().shapes)
    k, draw = count // 1000, lambda: jax.random.normal(jax.random.key(0), (count,))
    ours = jax.jit(lambda x: optx.top_k_magnitude(x, k))
    theirs = jax.jit(lambda x: x[jax.lax.top_k(jnp.abs(x), k)[1]])
    times = {
        "optx.top_k_magnitude": seconds(lambda: functools.partial(ours, draw())),
        "lax.top_k": seconds(lambda: functools.partial(theirs, draw())),
        "torch.topk": seconds(lambda: torch_peers.top_k(draw(), k)),
    }
    print_timings("The largest 0.1% of one array", times, dict.fromkeys(times, 4 * count))


def training():
    layers, width, vocabulary, rows, length = size()
    heads, sizes = max(width // 128, 1), {"layers": layers, "width": width, "length": length}
    init = lambda: models.init_transformer(jax.random.key(0), vocabulary=vocabulary, **sizes)
    batch = tuple(np.random.default_rng(0).integers(vocabulary, size=(2, rows, length), dtype="i"))

    def runner(contender, loss):
        @functools.partial(jax.jit, donate_argnums=0)
        def train(carry, batch):
            grads = jax.grad(lambda p: SCALE * loss(p, batch, heads=heads))(carry[0])
            return contender.step(*carry, grads)

        params = init()
        return stepping(train, (params, contender.tx.init(params)), jax.device_put(batch))

    cast = optx.amp.auto_cast(models.transformer_loss, dtype="float16")
    ours = Contender(guarded(optx.adam(1e-3))), cast
    theirs = guarded_optax(), models.transformer_loss_cast_by_hand
    times = {
        "optx, auto_cast": seconds(lambda: runner(*ours)),
        "guarded optax, cast by hand": seconds(lambda: runner(*theirs)),
        "torch, autocast": seconds(lambda: torch_peers.training_step(init(), batch, heads)),
    }
    print_timings(f"A training step in float16 on {rows} × {length} tokens", times)


def float8_layer():
    """Both passes of a Llama layer. The goal on an H100 is 1.3 times the speed of bfloat16."""
    wrong = float8_step.differences(whole_steps.on(jax.devices()[0]))
    print(f"\nA step in float8 against the CPU: {'; '.join(wrong) or 'agrees'}.")
    DISAGREEING.extend(["float8"] * bool(wrong))
    width, hidden, rows, length = (512, 512, 2, 64) if on_cpu() else (4096, 14336, 4, 1024)
    init = lambda: models.init_llama_layer(jax.random.key(0), width=width, hidden=hidden)

    def runner(**options):
        layer = optx.amp.auto_cast(models.llama_layer, level="O2", **options)
        params, _ = optx.amp.decorate(init(), optx.chain(), level="O2", dtype="bfloat16")
        x = jax.random.normal(jax.random.key(1), (rows, length, width))
        return functools.partial(jax.jit(float8.both_passes, static_argnums=0), layer, params, x, x)

    times = {
        "optx, bfloat16": seconds(lambda: runner(dtype="bfloat16")),
        "optx, float8": seconds(lambda: runner(dtype="float8", min_float8_dim=width // 4)),
    }
    shapes = [x.shape for x in jax.eval_shape(init).values()]
    print_timings(f"Both passes of a Llama layer on {rows} × {length} tokens", times, shapes=shapes)


if __name__ == "__main__":
    # JAX never hands memory back, so it gets a share that leaves torch room.
    if importlib.util.find_spec("torch"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.55")
    # The comparisons need a CPU beside the GPU.
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")
    start = time.monotonic()
    main(__doc__, [comparisons, step, selection, training, float8_layer])
    print(f"\nThat took {time.monotonic() - start:.0f} s.")
    if DISAGREEING:
        sys.exit(f"These cases differ from the CPU: {'; '.join(DISAGREEING)}.")
