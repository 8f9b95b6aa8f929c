"""Time one exchange and update of a large model, in two processes over 1 Gbit/s."""

import json
import statistics
import sys
import time

import jax
import numpy as np

import optx
from benchmarks import trees
from benchmarks.harness import print_table, ratio
from benchmarks.shaped_link import AXIS, bytes_sent, join, run_on_link

SHAPES = trees.transformer(layers=5)
ROUNDS = 8
# For each rival, the arguments of `dgc`.
RIVALS = {
    "exact": {},
    "compact": {"wire": "compact"},
    "packed": {"wire": "packed"},
    "packed, 1 entry in 32": {"wire": "packed", "sparsity": (1 - 1 / 32,)},
}


def link():
    if not (results := run_on_link(__name__, 1000, limit=600)):
        return
    shapes = trees.abstract_tree(SHAPES)
    traffic = {who: optx.dgc_traffic(shapes, 2, **own) for who, own in RIVALS.items()}
    counted = {w: t.received for w, t in traffic.items()} | {
        "dense": traffic["exact"].dense_received
    }
    rows = [
        (
            who,
            f"{1e3 * statistics.median(seconds):.0f}",
            f"{1e3 * statistics.median(busy):.0f}",
            f"{ratio(results['dense'][0], seconds):.1f}×",
            f"{statistics.median(sent):,.0f}",
            f"{counted[who]:,}",
        )
        for who, (seconds, busy, sent) in results.items()
    ]
    header = (
        "Exchange",
        "ms",
        "CPU ms",
        "Speed against dense",
        "Interface's bytes sent",
        "dgc_traffic",
    )
    title = f"Exchange and guarded update at 1 Gbit/s, {trees.size(SHAPES) / 1e6:.0f}M parameters"
    print_table(title, header, rows)


def runner(mesh, settings):
    """A function that exchanges this worker's gradients and takes a step. None is dense."""
    if is_sparse := settings is not None:
        tx = optx.chain(optx.dgc(axis_name=AXIS, **settings), optx.sgd(0.1))
    else:
        tx = optx.chain(optx.sgd(0.1, momentum=0.9))
    params = trees.random_tree(SHAPES, scale=0.02)
    carry = params, tx.init(params)
    # A worker's arrays lie end to end on their first axis, so none needs a reshape.
    specs = jax.tree.map(lambda own: jax.P(AXIS) if own else jax.P(), optx.per_worker(carry))
    spread = lambda spec, x: jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, spec), np.asarray(x)
    )
    carry = jax.tree.map(spread, specs, carry)
    grads = [spread(jax.P(AXIS), g) for g in trees.random_tree(SHAPES, seed=jax.process_index())]

    @jax.jit(donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(specs, jax.P(AXIS)), out_specs=specs)
    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(
            grads if is_sparse else jax.lax.pmean(grads, AXIS), state, params
        )
        return optx.apply_updates(params, updates), state

    compiled = step.lower(carry, grads).compile()

    def run():
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, grads))

    return run


def work(rank):
    mesh, barrier = join(rank)
    runs = {who: runner(mesh, own) for who, own in (RIVALS | {"dense": None}).items()}
    meters = lambda: (time.perf_counter(), time.process_time(), bytes_sent())
    results = {who: ([], [], []) for who in runs}
    for turn in range(-2, ROUNDS):
        for who, run in runs.items():
            barrier()
            before = meters()
            run()
            barrier()  # So the time is the slower worker's.
            if turn >= 0:
                for column, start, end in zip(results[who], before, meters(), strict=True):
                    column.append(end - start)
    print(json.dumps(results))


if __name__ == "__main__":
    work(int(sys.argv[1]))
