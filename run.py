"""Run a task of this project in a virtual environment of its own, which is set up on first use.

It needs only Python 3.11 or newer. Arguments after the task go to the task.
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# For each task: the extra that it needs, whether it can use a GPU, and what Python runs.
TASKS = {
    "demo": ("examples", True, ["-m", "examples.digits"]),
    "finetune": ("finetune", True, ["-m", "examples.finetune"]),
    "test": ("test", False, ["-m", "pytest", "-n", "auto", "--maxprocesses", "4"]),
    "bench": ("bench", True, ["-m", "benchmarks"]),
    "docs": ("docs", False, ["-m", "mkdocs", "build", "--strict"]),
    "lint": ("lint", False, None),
}


def cuda_extra():
    """The extra that lets JAX see this machine's NVIDIA card, if it has one."""
    if sys.platform != "linux" or not shutil.which("nvidia-smi"):
        return None
    status = subprocess.run(["nvidia-smi"], capture_output=True, text=True).stdout
    found = re.search(r"CUDA Version: (\d+)", status)
    return f"cuda{min(int(found[1]), 13)}" if found and int(found[1]) >= 12 else None


def environment(extras, jax):
    """The Python of an environment that has optx with these extras."""
    home = ROOT / "-".join([".venv", "{}.{}".format(*sys.version_info), *filter(None, [jax])])
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        (home / "ready").touch()
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:16]
    stamp = home / "-".join([*extras, project])
    if not stamp.exists():
        print(f"Installing optx[{','.join(extras)}] into {home.name} ...", flush=True)
        pins = [f"jax=={jax}", f"jaxlib=={jax}"] if jax else []
        call(python, "-m", "pip", "install", "--quiet", "-e", f".[{','.join(extras)}]", *pins)
        stamp.touch()
    return python


def call(*command, folder=ROOT):
    if code := subprocess.call(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}):
        sys.exit(code)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax", metavar="VERSION", help="use this jax instead of the newest")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (an older Python must get this far)
        parser.error(f"optx needs Python 3.11 or newer, and this is {sys.version.split()[0]}")
    extra, uses_gpu, command = TASKS[args.task]
    python = environment([extra, *filter(None, [uses_gpu and cuda_extra()])], args.jax)
    if command:
        # The examples take and write the user's files, so they run in the user's folder.
        call(python, *command, *args.arguments, folder=None if "examples" in command[1] else ROOT)
    else:
        call(python, "-m", "ruff", "check", *args.arguments)
        call(python, "-m", "ruff", "format", "--check")
        call(python, "-m", "pyright", "--pythonpath", python)


if __name__ == "__main__":
    main()
