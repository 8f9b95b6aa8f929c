"""One of two processes that train with DGC and save with Orbax: `RANK ADDRESS FOLDER`."""

import pickle
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import optx
from tests.workers import AXIS, mesh_of

STEPS, SAVE_EVERY = 40, 5


def main(rank, address, folder):
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = mesh_of(2)
    compress = optx.dgc(
        momentum=0, sparsity=(0.9, 0.99), rampup_step=20, min_size=1, axis_name=AXIS
    )
    # An update spans checkpoints, so a half-filled accumulator must come back too.
    update = optx.accumulate(optx.chain(compress, optx.nadam(state_dtype="int8")), 2)
    tx = optx.chain(optx.amp.dynamic_loss_scale(8, growth_interval=3), update)
    init, step = optx.data_parallel(lambda w, x: jnp.mean((x @ w - x) ** 2), tx, mesh)
    spread = lambda x, *axes: jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, jax.P(*axes)), np.float32(x)
    )
    params = spread(np.zeros((64, 64)))
    carry = params, init(params)

    options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder / "checkpoints", options=options) as saver:
        if done := saver.latest_step() or 0:
            carry = saver.restore(done, args=ocp.args.StandardRestore(carry))
        for i in range(done + 1, STEPS + 1):
            x = np.random.default_rng([rank, i]).normal(size=(8, 64))
            x[0, 0] = np.inf if rank and i % 7 == 0 else x[0, 0]
            carry = jax.block_until_ready(step(*carry, spread(x, AXIS)))[:2]
            if i % SAVE_EVERY == 0:
                saver.save(i, args=ocp.args.StandardSave(carry))
            time.sleep(0.05)  # Long enough to be killed in mid-run.
    local = jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), carry)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps((done, local)))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
