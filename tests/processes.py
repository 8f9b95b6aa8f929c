"""Run Python in other processes, for a bounded time."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT = 600
# For workers that talk over loopback, with one CPU device each.
WORKER_ENV = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
WORKER_ENV |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
# A program with several collectives can hang across processes if it is loaded from the cache.
WORKER_ENV |= {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def python(*arguments, executable=sys.executable, folder=ROOT, **options):
    """What the program printed. It must succeed."""
    command = [executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=LIMIT, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def started(*commands, env=None):
    """A Python process for each list of arguments. Those still running at the end are killed."""
    processes = [
        subprocess.Popen([sys.executable, *map(str, c)], cwd=ROOT, env=env) for c in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def kill_once(happened, *commands, env=None):
    """Start the processes, and kill them without warning as soon as `happened()`."""
    with started(*commands, env=env) as processes:
        deadline = time.monotonic() + LIMIT
        while not happened():
            assert time.monotonic() < deadline
            assert all(process.poll() is None for process in processes)
            time.sleep(0.01)
    assert all(process.returncode != 0 for process in processes)


def two_workers(module, folder):
    """The commands of ranks 0 and 1, with a free port on loopback to meet at."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "{}:{}".format(*probe.getsockname())
    return [["-m", module, rank, address, folder] for rank in (0, 1)]


def run_two_workers(module, folder):
    """What each of the two pickled into `folder`."""
    with started(*two_workers(module, folder), env=WORKER_ENV) as processes:
        assert [process.wait(LIMIT) for process in processes] == [0, 0]
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


def checkpoints(folder):
    """The steps that Orbax has finished saving."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())
