"""One of the two processes of `test_processes.py`: `RANK ADDRESS FOLDER`."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np

import optx
from tests.workers import AXIS, gradients, linear_loss, mesh_of, zeros

SETTINGS = {"min_size": 100, "sparsity": (0.99,), "rampup_begin_step": 1}
STEPS, BAD_STEP, SAVED_STEP = 7, 2, 4


def main(rank, address, folder):
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = mesh_of(2)
    compress = optx.dgc(axis_name=AXIS, **SETTINGS)
    tx = optx.chain(optx.amp.dynamic_loss_scale(8), compress, optx.sgd(1.0))
    init, step = optx.data_parallel(linear_loss, tx, mesh)
    sharding = lambda own: jax.NamedSharding(mesh, jax.P(AXIS) if own else jax.P())
    spread = lambda own, x: jax.make_array_from_process_local_data(sharding(own), x)
    local = lambda tree: jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), tree)

    def train(params, state, steps):
        for i in steps:
            batch = jax.tree.map(lambda x: x[rank : rank + 1], gradients(STEPS, 2)[i])
            if (i, rank) == (BAD_STEP, 1):
                batch["w"][0, 3, 3] = np.inf
            batch = jax.tree.map(lambda x: spread(True, x), batch)
            params, state, _ = jax.block_until_ready(step(params, state, batch))
        return params, state

    saved = train(zeros(), init(zeros()), range(SAVED_STEP))
    restored = jax.tree.map(spread, optx.per_worker(saved), local(saved))
    results = [local(train(*start, range(SAVED_STEP, STEPS))) for start in (saved, restored)]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
