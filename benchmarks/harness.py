"""Time rivals side by side, and print tables that paste into the docs."""

import argparse
import os
import platform
import random
import statistics
import time

import jax

from tools import h100


def interleave(runs, rounds, warmup=2):
    """Call each of `runs` (name -> function) once a round. Returns name -> seconds of each round.

    The order is shuffled, so that no rival always follows the same one.
    A function's `cleanup` attribute, if it has one, is called after it and is not timed.
    """
    names, shuffler = list(runs), random.Random(0)
    seconds = {name: [] for name in names}
    for turn in range(-warmup, rounds):
        for name in shuffler.sample(names, len(names)):
            start = time.perf_counter()
            jax.block_until_ready(runs[name]())
            if turn >= 0:
                seconds[name].append(time.perf_counter() - start)
            getattr(runs[name], "cleanup", lambda: None)()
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
    print_rows([header, ["---"] * len(header)])
    print_rows(rows)


def print_rows(rows):
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def main(description, sections, on_request=()):
    """Run the sections that the command line names, or else `sections`. Each is a function."""
    named = {section.__name__: section for section in (*sections, *on_request)}
    usual = [section.__name__ for section in sections]
    parser = argparse.ArgumentParser(description=description)
    text = f"any of: {', '.join(named)} (default: {', '.join(usual)})"
    parser.add_argument("sections", nargs="*", help=text)
    chosen = parser.parse_args().sections or usual
    if unknown := [name for name in chosen if name not in named]:
        parser.error(f"unknown section {unknown[0]!r}; choose from {', '.join(named)}")
    print(machine())
    for name in chosen:
        named[name]()


def can_plan():
    """Whether a program can be compiled for an H100 here. If not, it says what is missing."""
    if reason := h100.why_unavailable():
        print(f"\nH100 counts skipped: {reason}")
    return not reason
