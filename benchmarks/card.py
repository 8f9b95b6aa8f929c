"""Time compiled steps on a card, one contender at a time, since they do not fit on it together."""

import gc
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax

_GEMM = re.compile("gemm|nvjet|cutlass|xmma|cudnn")  # Names of matmul and attention kernels.


class Job(NamedTuple):
    """`step(carry, *rest)` gives the next carry, and `start()` gives the first `(carry, *rest)`."""

    step: Callable
    start: Callable


class Timing(NamedTuple):
    """Milliseconds for one call: by the clock, in all of its kernels, and in those of matmuls."""

    ms: float
    kernel_ms: float
    gemm_ms: float
    scratch: int  # Bytes.


def on_cpu():
    return jax.default_backend() == "cpu"


def timings(jobs):
    """Each name in `jobs` with its `Timing`, as soon as that is known.

    All are compiled first and side by side, because a compiler's autotuner uses the card too.
    """
    lower = lambda job: jax.jit(job.step, donate_argnums=0).lower(*jax.eval_shape(job.start))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = {name: pool.submit(lower(job).compile) for name, job in jobs.items()}
    for name, program in programs.items():
        yield name, _timing(program.result(), *jobs[name].start())
        gc.collect()


def milliseconds(run, wait):
    """The median time of a call over five rounds, with calls queued as in a training loop."""

    def mean_of(calls):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return 1e3 * (time.perf_counter() - start) / calls

    mean_of(1)
    calls = max(1, min(round((5 if on_cpu() else 150) / mean_of(1)), 100))
    return statistics.median(mean_of(calls) for _ in range(5))


def _timing(program, carry, *rest):
    def run():
        nonlocal carry
        carry = program(carry, *rest)

    wait = lambda: jax.block_until_ready(carry)
    ms = milliseconds(run, wait)
    kernels = [] if on_cpu() else kernels_of(lambda: (run(), wait()))
    gemm = sum(own for name, own in kernels if _GEMM.search(name))
    scratch = program.memory_analysis().temp_size_in_bytes
    return Timing(ms, sum(own for _, own in kernels), gemm, scratch)


def kernels_of(run):
    """The name and the milliseconds of each kernel of one call, from JAX's profiler."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in data.planes if plane.name.startswith("/device:GPU")]
    streams = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
    return [(event.name, event.duration_ns / 1e6) for line in streams for event in line.events]
