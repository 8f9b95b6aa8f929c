"""Two processes in network namespaces of their own, joined by a link of limited bandwidth."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax

ADDRESSES = "10.0.0.1", "10.0.0.2"  # They exist only inside the two namespaces.
DEVICE, AXIS = "wire", "workers"


def run_on_link(module, rate, limit):
    """Run `python -m module RANK` at both ends, for at most `limit` seconds.

    Returns the JSON that rank 0 printed last, or None if no link can be made here.
    """
    if not all(map(shutil.which, ("ip", "tc", "unshare"))) or os.geteuid():
        return print("\nThe shaped link is skipped: it needs Linux, root, ip, tc and unshare.")
    try:
        with _namespaces(rate) as names:
            return _run(names, module, limit)
    except subprocess.CalledProcessError as error:
        return print(f"\nThe shaped link is skipped: `{' '.join(error.cmd)}`: {error.stderr}")


def join(rank):
    """In a process that `run_on_link` started: the mesh of the two, and a barrier for them."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::2] or cores)  # Its own half, as if on a host of its own.
    socket.sethostname(ADDRESSES[rank])  # Gloo listens on the address that the host's name has.
    jax.distributed.initialize(
        f"{ADDRESSES[0]}:7700", 2, rank, cluster_detection_method="deactivate"
    )
    mesh = jax.sharding.Mesh(jax.devices(), (AXIS,))
    meet = lambda: jax.lax.psum(jax.lax.axis_index(AXIS), AXIS)
    meet = jax.jit(jax.shard_map(meet, mesh=mesh, in_specs=(), out_specs=jax.P()))
    return mesh, lambda: meet().block_until_ready()


def bytes_sent():
    """The interface's own count, with all headers."""
    return int(Path(f"/sys/class/net/{DEVICE}/statistics/tx_bytes").read_text())


@contextlib.contextmanager
def _namespaces(megabits):
    names = [f"optx-{os.getpid()}-{rank}" for rank in (0, 1)]
    run = lambda line: subprocess.run(line.split(), check=True, capture_output=True, text=True)
    # The bucket holds a millisecond of traffic, so a larger message cannot pass as one burst.
    shaping = f"tbf rate {megabits}mbit burst {128 * megabits} latency 50ms"
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add {DEVICE} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            run(f"ip -n {name} link set lo up")
            run(f"ip -n {name} link set {DEVICE} up")
            run(f"tc -n {name} qdisc add dev {DEVICE} root {shaping}")
        yield names


def _run(names, module, limit):
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    worker = "unshare", "--uts", sys.executable, "-m", module
    children = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *worker, str(rank)], env=env, stdout=subprocess.PIPE
        )
        for rank, name in enumerate(names)
    ]
    try:
        outputs = [child.communicate(timeout=limit)[0] for child in children]
    finally:
        for child in children:
            child.kill()
            child.wait()
    if any(child.returncode for child in children):
        raise RuntimeError("A worker failed; its error is above.")
    return json.loads(outputs[0].splitlines()[-1])
