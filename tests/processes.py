"""Run Python in other processes, for a bounded time."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT = 600


def python(*arguments, executable=sys.executable, folder=ROOT, **options):
    """What the program printed. It must succeed."""
    command = [executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=LIMIT, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def started(*commands):
    """A Python process for each list of arguments. Those still running at the end are killed."""
    processes = [subprocess.Popen([sys.executable, *map(str, c)], cwd=ROOT) for c in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def kill_once(happened, *commands):
    """Start the processes, and kill them without warning as soon as `happened()`."""
    with started(*commands) as processes:
        deadline = time.monotonic() + LIMIT
        while not happened():
            assert time.monotonic() < deadline
            assert all(process.poll() is None for process in processes)
            time.sleep(0.01)
    assert all(process.returncode != 0 for process in processes)


def checkpoints(folder):
    """The steps that Orbax has finished saving."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())
