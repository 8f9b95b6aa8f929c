"""Time rivals side by side, and print tables that paste into the docs."""

import os
import platform
import statistics
import time

import jax


def interleave(runs, rounds):
    """Call each of `runs` (name -> function) once a round. Returns name -> seconds of each round.

    The order rotates, so that no rival always inherits the same cache. Two rounds warm up.
    """
    names = list(runs)
    seconds = {name: [] for name in names}
    for turn in range(-2, rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            jax.block_until_ready(runs[name]())
            if turn >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def ratio(numerators, denominators):
    """The median of the round-by-round ratios, which cancels a machine's slow spells."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def machine():
    device = jax.devices()[0]
    where = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    return f"jax {jax.__version__}, Python {platform.python_version()}, {where}"


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
