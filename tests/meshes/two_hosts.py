"""One of two processes with two devices each, which form a worker: `RANK ADDRESS FOLDER`."""

import pickle
import sys
from pathlib import Path

import jax
from jax.experimental.multihost_utils import process_allgather

import optx
from tests.meshes.setups import grid, placed, rows, token_loss, tokens, weights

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


if __name__ == "__main__":
    rank, address, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    results = {name: train(tx) for name, tx in TRANSFORMS.items()}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
