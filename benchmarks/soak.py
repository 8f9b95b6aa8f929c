"""A million jitted steps with injected overflows, from a fresh state and from counters near 2^31.

It fails if a counter wraps, if NAdam leaves its formula, or if host memory grows.
"""

import argparse
import math
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks.harness import machine, print_table

TOP = 2**31 - 1
RATE, B1, B2, PSI = 2e-3, 0.9, 0.999, 0.004
CHUNK = 1000


class Formula:
    """NAdam for one number in Python floats, with a count that never stops."""

    def __init__(self, count):
        self.t, self.m, self.v, self.product = count, 0.0, 0.0, float(count == 0)

    def update(self, g):
        self.t += 1
        now, then = (B1 * (1 - 0.96 ** (PSI * t) / 2) for t in (self.t, self.t + 1))
        self.m, self.v = B1 * self.m + (1 - B1) * g, B2 * self.v + (1 - B2) * g * g
        self.product *= now
        top = then * self.m / (1 - self.product * then) + (1 - now) * g / (1 - self.product)
        return -RATE * top / (math.sqrt(self.v / (1 - B2**self.t)) + 1e-8)


def started_at(state, count):
    """The state as after `count` good steps and as many skips, bar the moments."""
    at = lambda: jnp.int32(count)
    nadam = state.inner[1]._replace(count=at(), mu_product=jnp.float32(count == 0))
    record = state.record._replace(steps=at(), skipped=at())
    return state._replace(record=record, inner=(state.inner[0], nadam))


def peak_mib():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def soak(steps, start):
    """Returns the skips, the worst error of an update in rates, and the growth of memory in MiB."""
    tx = optx.chain(optx.amp.dynamic_loss_scale(growth_interval=50), optx.nadam(RATE))

    @jax.jit(donate_argnums=0)
    def step(state, g):
        return tx.update(optx.amp.scale_loss(g, state), state)

    state, formula = started_at(tx.init(np.float32(0)), start), Formula(start)
    rng, worst, skips, warm = np.random.default_rng(0), 0.0, 0, None
    for done in range(CHUNK, steps + 1, CHUNK):
        gradients = rng.normal(size=CHUNK).astype(np.float32)
        gradients[rng.random(CHUNK) < 0.02] = np.inf
        for g in gradients:
            update, state = step(state, g)
            expected = formula.update(float(g)) if np.isfinite(g) else 0.0
            worst = np.maximum(worst, abs(float(update) - expected) / RATE)  # Keeps a NaN.
        skips += int(np.isinf(gradients).sum())
        report, good = optx.report(state), min(start + done - skips, TOP)
        counters = int(report.steps), int(state.inner[1].count), int(report.skipped)
        if counters != (good, good, min(start + skips, TOP)):
            sys.exit(f"The counters read {counters} after {done} steps from {start}.")
        warm = warm or peak_mib()
    return skips, worst, peak_mib() - warm


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thousands", type=int, default=1000, help="thousands of steps in a run")
    steps = max(parser.parse_args(argv).thousands, 1) * CHUNK
    print(machine())
    results = {start: soak(steps, start) for start in (0, TOP - 10)}
    header = "Counters start at", "Skips", "Worst update error, in rates", "Memory growth, MiB"
    rows = [(start, n, f"{error:.1e}", f"{mib:.1f}") for start, (n, error, mib) in results.items()]
    print_table(f"{steps:,} steps", header, rows)
    if not all(error < 1e-3 and mib < 10 for _, error, mib in results.values()):
        sys.exit("Failed: the error must stay under 1e-3 rates, and the growth under 10 MiB.")


if __name__ == "__main__":
    main()
