"""Two processes in network namespaces of their own, joined by a link shaped to 1 Gbit/s."""

import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import optx
from benchmarks import trees
from benchmarks.harness import print_table, ratio

SHAPES = trees.transformer(layers=5)
ADDRESSES = "10.0.0.1", "10.0.0.2"  # They exist only inside the two namespaces.
DEVICE, AXIS, ROUNDS = "wire", "workers", 8
WIRES = "exact", "compact"


@contextlib.contextmanager
def namespaces():
    names = [f"optx-{os.getpid()}-{rank}" for rank in (0, 1)]
    run = lambda line: subprocess.run(line.split(), check=True, capture_output=True, text=True)
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add {DEVICE} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            run(f"ip -n {name} link set lo up")
            run(f"ip -n {name} link set {DEVICE} up")
            run(f"tc -n {name} qdisc add dev {DEVICE} root tbf rate 1gbit burst 128kb latency 50ms")
        yield names


def measure(names):
    """What rank 0 saw: for each contender, each round's seconds, CPU seconds and bytes sent."""
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env["JAX_PLATFORMS"] = "cpu"
    worker = "unshare", "--uts", sys.executable, "-m", "benchmarks.dgc_link"
    children = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *worker, str(rank)], env=env, stdout=subprocess.PIPE
        )
        for rank, name in enumerate(names)
    ]
    try:
        outputs = [child.communicate(timeout=400)[0] for child in children]
    finally:
        for child in children:
            child.kill()
            child.wait()
    if any(child.returncode for child in children):
        raise RuntimeError("A worker failed; its error is above.")
    return json.loads(outputs[0].splitlines()[-1])


def link():
    if not all(map(shutil.which, ("ip", "tc", "unshare"))) or os.geteuid():
        return print("\nThe shaped link is skipped: it needs Linux, root, ip, tc and unshare.")
    try:
        with namespaces() as names:
            results = measure(names)
    except subprocess.CalledProcessError as error:
        return print(f"\nThe shaped link is skipped: `{' '.join(error.cmd)}`: {error.stderr}")
    traffic = {w: optx.dgc_traffic(trees.abstract_tree(SHAPES), 2, wire=w) for w in WIRES}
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


def runner(mesh, wire):
    """A function that exchanges this worker's gradients and takes a step. Dense without `wire`."""
    if wire:
        tx = optx.chain(optx.dgc(axis_name=AXIS, wire=wire), optx.sgd(0.1))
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
        updates, state = tx.update(grads if wire else jax.lax.pmean(grads, AXIS), state, params)
        return optx.apply_updates(params, updates), state

    compiled = step.lower(carry, grads).compile()

    def run():
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, grads))

    return run


def work(rank):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::2] or cores)  # Its own half, as if on a host of its own.
    socket.sethostname(ADDRESSES[rank])  # Gloo listens on the address that the host's name has.
    jax.distributed.initialize(
        f"{ADDRESSES[0]}:7700", 2, rank, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2,), (AXIS,))
    runs = {wire or "dense": runner(mesh, wire) for wire in (*WIRES, None)}
    barrier = jax.jit(
        jax.shard_map(
            lambda: jax.lax.psum(jax.lax.axis_index(AXIS), AXIS),
            mesh=mesh,
            in_specs=(),
            out_specs=jax.P(),
        )
    )
    counter = Path(f"/sys/class/net/{DEVICE}/statistics/tx_bytes")
    meters = lambda: (time.perf_counter(), time.process_time(), int(counter.read_text()))
    results = {who: ([], [], []) for who in runs}
    for turn in range(-2, ROUNDS):
        for who, run in runs.items():
            barrier().block_until_ready()
            before = meters()
            run()
            barrier().block_until_ready()  # So the time is the slower worker's.
            if turn >= 0:
                for column, start, end in zip(results[who], before, meters(), strict=True):
                    column.append(end - start)
    print(json.dumps(results))


if __name__ == "__main__":
    work(int(sys.argv[1]))
