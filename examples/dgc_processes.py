"""Train on handwritten digits in several processes that exchange 0.1% of their gradients.

On this machine, over loopback, with a CPU worker in each process:

    python -m examples.dgc_processes --processes 4

On several hosts, with a worker on each of their devices, run this on each. RANK counts from 0, and
HOST is the address of rank 0:

    python -m examples.dgc_processes --processes 2 --rank RANK --coordinator HOST:7700
"""

import argparse
import hashlib
import itertools
import os
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import optx

ROWS = 16  # Of each batch, for each worker.
RAMP = 0.75, 0.9375, 0.984375, 0.996, 0.999


def init_params(rng, sizes=(64, 256, 256, 10)):
    draw = lambda a, b: rng.standard_normal((a, b), np.float32) * (2 / a) ** 0.5
    return [{"w": draw(a, b), "b": np.zeros(b, np.float32)} for a, b in itertools.pairwise(sizes)]


def logits(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def loss_fn(params, batch):
    x, y = batch
    return -jnp.mean(jnp.sum(jax.nn.one_hot(y, 10) * jax.nn.log_softmax(logits(params, x)), axis=1))


def train(steps):
    rank, workers = jax.process_index(), jax.device_count()
    mesh = jax.sharding.Mesh(jax.devices(), ("workers",))  # jax.make_mesh refuses several hosts.
    tx = optx.chain(
        optx.clip_by_global_norm(workers**0.5),
        optx.dgc(sparsity=RAMP, rampup_step=max(steps // 10, 1), axis_name="workers"),
        optx.sgd(optx.warmup_cosine(0.05, 0, steps)),
    )
    init, step = optx.data_parallel(loss_fn, tx, mesh)
    params = init_params(np.random.default_rng(0))  # The same in every process.
    state = init(params)

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.data))
    x, y = (digits.data[order] / 16).astype(np.float32), digits.target[order]
    test, own = np.arange(400), np.arange(400, len(x))[rank :: jax.process_count()]
    rng, split = np.random.default_rng(rank), jax.NamedSharding(mesh, jax.P("workers"))
    for i in range(1, steps + 1):
        rows = rng.choice(own, ROWS * jax.local_device_count())
        batch = jax.make_array_from_process_local_data(split, (x[rows], y[rows]))
        if i == 1:  # A checkup runs collectives, so every process must call it.
            found = optx.checkup(step, params, state, batch)
            if rank == 0:
                print(found.summary, flush=True)
        params, state, loss = jax.block_until_ready(step(params, state, batch))
        if rank == 0 and i % 100 == 0:
            print(f"step {i}: loss {float(loss):.4f}", flush=True)

    params = jax.device_get(params)
    digest = hashlib.sha256(b"".join(p.tobytes() for p in jax.tree.leaves(params))).hexdigest()
    right = np.mean(logits(params, x[test]).argmax(axis=1) == y[test])
    print(f"process {rank}: {right:.1%} of test digits right, parameters {digest[:12]}", flush=True)
    if rank == 0:
        traffic = optx.dgc_traffic(params, workers, sparsity=RAMP)
        print(
            f"A worker receives {traffic.received} bytes a step; dense, {traffic.dense_received}."
        )


def launch(processes, steps):
    """Start the processes here. If one fails, stop the others, which would wait on it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    options = f"--processes={processes}", f"--steps={steps}", f"--coordinator={address}"
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    children = [
        subprocess.Popen([sys.executable, *sys.orig_argv[1:], *options, f"--rank={rank}"], env=env)
        for rank in range(processes)
    ]
    try:
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            time.sleep(0.1)
    finally:
        for child in children:
            child.kill()
            child.wait()
    if any(codes):
        sys.exit("A process failed; its error is above.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--rank", type=int, help="this process's number, on several hosts")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where rank 0 listens")
    args = parser.parse_args()
    if args.processes < 1 or args.steps < 1:
        parser.error("--processes and --steps must be 1 or more")
    if (args.rank is None) != (args.coordinator is None):
        parser.error("give both --rank and --coordinator, or neither")
    if args.rank is None:
        return launch(args.processes, args.steps)
    if not 0 <= args.rank < args.processes:
        parser.error(f"--rank must be from 0 to {args.processes - 1}")
    jax.distributed.initialize(
        args.coordinator, args.processes, args.rank, cluster_detection_method="deactivate"
    )
    train(args.steps)


if __name__ == "__main__":
    main()
