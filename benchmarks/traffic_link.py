"""Train the language model in two processes over 100 Mbit/s, and time the way to one loss."""

import json
import math
import sys
import time

import jax
import numpy as np

from benchmarks import models
from benchmarks.harness import print_table
from benchmarks.shaped_link import bytes_sent, join, run_on_link
from benchmarks.traffic_runs import SETUPS, STEPS, held_out_loss

RIVALS = "Dense AdamW", "Dense Muon", "DGC 99%, packed", "SparseLoCo, Muon"
SCORED_EVERY = 50  # Steps.


def link():
    if not (results := run_on_link(__name__, 100, limit=1800)):
        return
    # The goal is a round figure that every rival reaches.
    goal = math.ceil(100 * max(own[-1][2] for own in results.values())) / 100
    reached = {name: next(x for x in own if x[2] <= goal) for name, own in results.items()}
    rows = [
        (
            name,
            reached[name][0],
            f"{reached[name][1]:.0f}",
            f"{reached[RIVALS[0]][1] / reached[name][1]:.1f}×",
            f"{own[-1][1]:.0f}",
            f"{own[-1][2]:.3f}",
            f"{own[-1][3] / 1e6:.1f}",
            f"{SETUPS[name][0].traffic(2).received / 1e6:.1f}",
        )
        for name, own in results.items()
    ]
    header = "Set-up", f"Steps to {goal}", "Seconds to it", "Speed against dense AdamW"
    header += "Seconds in all", "Final loss", "MB by the interface's counter", "MB by dgc_traffic"
    print_table("Two workers at 100 Mbit/s", header, rows)


def trained(setup, rates, mesh, barrier):
    """The step, seconds, held-out loss and bytes sent so far, at each point that is scored."""
    init, step = setup.trainer(mesh, *rates)
    params, batches = jax.device_get(models.init_transformer(jax.random.key(0))), setup.batches(0)
    split = jax.NamedSharding(mesh, jax.P(*[None] * bool(setup.every), *mesh.axis_names))
    # Each process cuts out its own rows. Given the whole batch, JAX would compare it over the link.
    own = lambda x: jax.make_array_from_callback(x.shape, split, x.__getitem__)
    batches = [tuple(map(own, batch)) for batch in zip(*batches, strict=True)]
    state, step = init(params), jax.jit(step)
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    jax.block_until_ready(step(params, state, batches[0]))  # This compiles it.

    barrier()
    start, before, points = time.perf_counter(), bytes_sent(), []
    for i, batch in enumerate(batches, 1):
        params, state, _ = jax.block_until_ready(step(params, state, batch))
        if (done := i * STEPS // len(batches)) % SCORED_EVERY == 0:
            points.append((done, time.perf_counter() - start, params, bytes_sent() - before))
    score = lambda params: float(held_out_loss(jax.tree.map(np.asarray, params)))
    return [(done, seconds, score(params), sent) for done, seconds, params, sent in points]


if __name__ == "__main__":
    joined = join(int(sys.argv[1]))
    print(json.dumps({name: trained(*SETUPS[name], *joined) for name in RIVALS}))
