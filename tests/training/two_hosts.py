"""One of two processes with two devices each, which form a worker: `RANK ADDRESS FOLDER`."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import optx
from tests.training.meshes import grid, placed, rows, token_loss, tokens, weights

TRANSFORMS = {
    "dense": optx.chain(optx.clip_by_global_norm(0.5), optx.adam(0.01, eps=0.01)),
    "dgc": optx.chain(optx.dgc(sparsity=(0.9,), min_size=100, axis_name="data"), optx.sgd(0.1)),
}


def train(tx):
    mesh, options = grid(), {"micro_batches": 2, "batch_weight": tokens}
    init, step = optx.data_parallel(token_loss, tx, mesh, axis_name="data", **options)
    params = placed(weights(), mesh)
    state, split = init(params), jax.NamedSharding(mesh, jax.P("data"))
    for seed in range(3):
        batch = rows(seed)
        batch["x"][-1] *= float("nan") if seed == 1 else 1  # Only the second worker sees it.
        batch = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, split, x.__getitem__), batch
        )
        params, state, _ = jax.block_until_ready(step(params, state, batch))
    return process_allgather((params, optx.report(state).skipped), tiled=True)


def train_in_rounds():
    """The same with local steps, and what the tools that read every worker's state say."""
    mesh, (inner, outer) = grid(), TRANSFORMS.values()
    init, step = optx.local_steps(token_loss, inner, outer, mesh, every=2, axis_name="data")
    params = placed(weights(), mesh)
    batches = jax.tree.map(lambda *steps: np.stack(steps), rows(0), rows(1))
    batches["x"][:, -1] = np.nan
    params, state, _ = jax.block_until_ready(step(params, init(params), batches))
    logged = {key: float(x) for key, x in optx.metrics(init, state).items() if "norm" not in key}
    return process_allgather(params, tiled=True), logged, optx.explain(state, params)


if __name__ == "__main__":
    rank, address, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    results = {name: train(tx) for name, tx in TRANSFORMS.items()}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps((results, train_in_rounds())))
