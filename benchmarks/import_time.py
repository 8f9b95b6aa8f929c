"""What `import optx` adds to `import jax`, in fresh interpreters."""

import os
import statistics
import subprocess
import sys

from benchmarks.harness import main, print_table, ratio

SCRIPT = """
from time import perf_counter as now
a = now(); import jax; b = now(); import optx; print(b - a, now() - b)
"""


def importing():
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    run = lambda: subprocess.check_output([sys.executable, "-c", SCRIPT], env=env).split()
    run()  # Writes the bytecode, as an install does.
    jax, optx = zip(*(map(float, run()) for _ in range(15)), strict=True)
    times = (f"{1e3 * statistics.median(seconds):.0f}" for seconds in (jax, optx))
    print_table("Import", ("jax, ms", "optx, ms", "Added"), [(*times, f"{ratio(optx, jax):.1%}")])


if __name__ == "__main__":
    main(__doc__, [importing])
