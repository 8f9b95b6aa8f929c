"""Check optx's results on a real GPU against a CPU's, and then time it beside optax and torch.

It needs jax and optax, and no network. Each figure is printed as soon as it is known. The sizes
suit a card of 80 GB. On a CPU it runs small, and `compiled` checks the full sizes for an H100.
"""

import functools
import importlib.util
import os
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax

import optx
from benchmarks import card, harness, llama, torch_peers, trees
from benchmarks.card import Job, on_cpu
from benchmarks.harness import print_table
from benchmarks.muon import errors
from benchmarks.steps import Contender
from tools import float8_step, h100, whole_steps

DISAGREEING = []  # The cases that `comparisons` has found wrong. They fail the run at its end.
TREES = {
    "Llama 1B": trees.llama(16, 2048, 8192, 512, 128256, tied=True),
    "GPT-2": trees.transformer(12, 768, 50257),
    "ViT-S": trees.vision_transformer(),
}
TINY = {"tiny": trees.transformer(1, 64, 512)}


def clipped(*stages):
    return optx.chain(optx.clip_by_global_norm(1.0), *stages)


def stepping(tx, shapes, dtype=jnp.float32, apply=optx.apply_updates):
    def start():
        params = trees.random_tree(shapes, dtype, 0.02)
        return (params, tx.init(params)), trees.random_tree(shapes, dtype, 0.01, seed=1)

    return Job(lambda carry, grads: Contender(tx, apply).step(*carry, grads), start)


def optimizer_jobs(sizes):
    """AdamW on each tree, and in compact formats on the first."""
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    jobs = {}
    for tree, shapes in sizes.items():
        plain = functools.partial(stepping, shapes=shapes, apply=optax.apply_updates)
        jobs[tree, "bare optax.adamw"] = plain(optax.adamw(1e-3))
        jobs[tree, "optax, with apply_if_finite and a clip"] = plain(
            optax.apply_if_finite(theirs, 9)
        )
        jobs[tree, "optx, guarded and clipped"] = stepping(clipped(optx.adamw()), shapes)
    tree, shapes = next(iter(sizes.items()))
    for state, bits in ("bfloat16", 16), ("int8", 8):
        tx = optx.amp.master_weights(clipped(optx.adamw(state_dtype=state)), extra_bits=bits)
        jobs[tree, f"optx, {state} moments, {bits} extra bits"] = stepping(tx, shapes, jnp.bfloat16)
    return jobs


def muon_jobs(sizes):
    tree, shapes = next(iter(sizes.items()))
    matrices = [shape for shape in shapes[1:] if len(shape) == 2]
    return {
        (tree, "optax.contrib.muon"): stepping(optax.contrib.muon(0.02), matrices),
        (tree, "optx.muon, guarded and clipped"): stepping(clipped(optx.muon(0.02)), matrices),
        (tree, "the same in int8"): stepping(
            clipped(optx.muon(0.02, state_dtype="int8")), matrices
        ),
    }


def soap_jobs(sizes):
    """SOAP's usual step, and the step with a refresh that is every tenth by default."""
    tree, shapes = list(sizes.items())[len(sizes) // 2]
    job = lambda every: stepping(clipped(optx.soap(1e-3, refresh_every=every)), shapes)
    return {(tree, "optx.soap between refreshes"): job(10**9), (tree, "with a refresh"): job(1)}


def sparse_jobs(sizes):
    tree, shapes = list(sizes.items())[len(sizes) // 2]
    count, start = trees.size(shapes), lambda: jax.random.normal(jax.random.key(0), (count,))
    k = count // 1000
    picking = lambda pick: Job(lambda _, x: pick(x), lambda: (jnp.zeros(k), start()))
    return {
        (tree, "lax.top_k"): picking(lambda x: x[jax.lax.top_k(jnp.abs(x), k)[1]]),
        (tree, "optx.top_k_magnitude"): picking(lambda x: optx.top_k_magnitude(x, k).values),
        (tree, "a guarded step of dgc and sgd"): stepping(
            clipped(optx.dgc(), optx.sgd(0.1)), shapes
        ),
    }


def training_jobs(size, attention):
    """Both passes of the SwiGLU blocks, and a whole step of the Llama, in each precision."""

    def blocks(loss):
        first = lambda: llama.init_blocks(size)
        return Job(lambda _, *args: jax.grad(loss, (0, 1))(*args), lambda: (first(), *first()))

    def whole(loss, tx, prepare=lambda params: params):
        def step(carry, tokens):
            grads = jax.grad(loss)(carry[0], tokens, attention=attention)
            return Contender(tx).step(*carry, grads)

        def start():
            params = prepare(llama.init(size))
            return (params, tx.init(params)), llama.tokens(size)

        return Job(step, start)

    hand = lambda loss: functools.partial(loss, by_hand=True)
    bare = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    ours = optx.chain(optx.skip_spikes(), clipped(optx.adamw(1e-4)))
    jobs = {
        ("SwiGLU blocks", "bfloat16 by hand"): blocks(hand(llama.blocks_loss)),
        ("Llama", "bfloat16 by hand, unguarded optax"): whole(hand(llama.loss), bare),
    }
    for dtype, more in ("bfloat16", {}), ("float8", {"min_float8_dim": size.width // 4}):
        cast = functools.partial(optx.amp.auto_cast, dtype=dtype, **more)
        jobs["SwiGLU blocks", f"{dtype}, O2"] = blocks(cast(llama.blocks_loss, level="O2"))
        jobs["Llama", f"{dtype}, O1"] = whole(cast(llama.loss), ours)
        masters = optx.amp.master_weights(ours)
        jobs["Llama", f"{dtype}, O2"] = whole(cast(llama.loss, level="O2"), masters, llama.halved)
    return dict(sorted(jobs.items(), key=lambda pair: pair[0][0], reverse=True))


def rows(jobs, more):
    """A row for each job. Its time is also divided by that of the first job on the same thing."""
    first = {}
    for (subject, name), own in card.timings(jobs):
        ratio = own.ms / first.setdefault(subject, own.ms)
        yield subject, name, f"{own.ms:.2f}", f"{ratio:.2f}", *more(jobs[subject, name], name, own)


def torch_rows(work, names, columns):
    for tree, name, shapes in names:
        try:
            ms = work(shapes)
        except Exception as error:  # torch has Muon only from 2.9, and may run out of memory.
            cause = textwrap.shorten(str(error), 120)
            yield tree, name, f"not timed: {cause}", *[""] * columns
        else:
            if ms is not None:
                yield tree, name, f"{ms:.2f}", *[""] * columns


def sizes():
    return TINY if on_cpu() else TREES


HEADER = "On", "Contender", "ms", "Time over the first"


def optimizer():
    count = 2**20 if on_cpu() else 2**30
    ((_, copy),) = card.timings({"": Job(lambda x: x + 1, lambda: (jnp.ones(count),))})
    bandwidth = 8 * count / copy.ms

    def more(job, name, own):
        size = lambda tree: sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
        carry, grads = map(size, jax.eval_shape(job.start))
        # A guard must read the gradients once to judge them, and once more to use them.
        least = 2 * carry + (1 if name.startswith("bare") else 2) * grads
        return f"{own.kernel_ms:.2f}", f"{least / (own.kernel_ms or own.ms) / bandwidth:.0%}"

    header = *HEADER, "ms in kernels", f"Share of {bandwidth / 1e6:.0f} GB/s"
    print_table("The optimizer's step", header, rows(optimizer_jobs(sizes()), more))
    names = [(tree, "torch's fused AdamW and a clip", own) for tree, own in sizes().items()]
    harness.print_rows(torch_rows(torch_peers.adamw_ms, names, 3))


def training():
    jobs = training_jobs(*((llama.TINY, "xla") if on_cpu() else (llama.WIDE, "cudnn")))
    split = lambda own: (own.gemm_ms, own.kernel_ms - own.gemm_ms, own.scratch / 1e9)
    more = lambda job, name, own: [f"{x:.2f}" for x in split(own)]
    header = *HEADER, "ms in matmuls", "ms in other kernels", "GB of scratch"
    print_table("Training", header, rows(jobs, more))


def muon():
    more = lambda job, name, own: [f"{own.gemm_ms:.2f}", f"{own.scratch / 1e9:.2f}"]
    header = *HEADER, "ms in matmuls", "GB of scratch"
    print_table("Muon's step on the layers' matrices", header, rows(muon_jobs(sizes()), more))
    tree, shapes = next(iter(sizes().items()))
    names = [(tree, "torch.optim.Muon", [shape for shape in shapes[1:] if len(shape) == 2])]
    harness.print_rows(torch_rows(torch_peers.muon_ms, names, 3))


def soap():
    print_table("SOAP's step, guarded and clipped", HEADER, rows(soap_jobs(sizes()), lambda *_: ()))


def sparse():
    print_table("The largest 0.1%", HEADER, rows(sparse_jobs(sizes()), lambda *_: ()))
    tree, shapes = list(sizes().items())[len(sizes()) // 2]
    harness.print_rows(torch_rows(torch_peers.top_k_ms, [(tree, "torch.topk", shapes)], 1))


def comparisons():
    """The whole steps that the tests replay, on the real device against the CPU."""
    cases = list(whole_steps.CASES.items())[: 1 if on_cpu() else None]
    device, programs = whole_steps.on(jax.devices()[0]), whole_steps.PROGRAMS
    too_far = lambda: [
        f"Off by {a:.3f}, bfloat16 by {b:.3f}" for a, b in errors(device, 5) if not a < b
    ]
    checks = {"float8": functools.partial(float8_step.differences, device), "Muon": too_far}
    for i, (name, case) in enumerate(cases):  # The cases take the programs in turn.
        program = programs[i % len(programs)]
        checks[name] = functools.partial(whole_steps.differences, case, program, device)

    def found():
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # The time goes into compiling.
            for name, wrong in zip(checks, pool.map(lambda f: f(), checks.values()), strict=True):
                DISAGREEING.extend([name] * bool(wrong))
                yield name, "; ".join(wrong) or "agrees"

    print_table("Whole steps against the CPU", ["Case", "Result"], found())


def planned(job):
    options = {"donate_argnums": 0, "compiler_options": h100.CUBLAS}
    return h100.plan(job.step, *jax.eval_shape(job.start), **options)


def compiled():
    """Compile the steps at full size for an H100. `cost_model` does so for those of `training`."""

    def rows():
        for name, job in (optimizer_jobs(TREES) | muon_jobs(TREES) | sparse_jobs(TREES)).items():
            own = planned(job)
            yield *name, *(f"{x:.2f}" for x in (own.gemm_ms, own.other_ms, own.temp_bytes / 1e9))

    header = "On", "Contender", "GEMMs, ms", "The rest, ms", "GB of scratch"
    if harness.can_plan():
        print_table("A model of the programs compiled for an H100, and not timings", header, rows())


if __name__ == "__main__":
    # JAX never hands memory back, so it gets a share that leaves torch room. The user may have
    # set that share under either of its names, and JAX refuses to start if it finds both.
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    if importlib.util.find_spec("torch") and not any(map(os.environ.get, names)):
        os.environ[names[0]] = "0.62"
    # The comparisons need a CPU beside the GPU.
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")
    start = time.monotonic()
    harness.main(__doc__, [comparisons, optimizer, training, muon, soap, sparse], [compiled])
    print(f"\nThat took {time.monotonic() - start:.0f} s.")
    if DISAGREEING:
        sys.exit(f"These cases differ from the CPU: {'; '.join(DISAGREEING)}.")
