"""Run a task of this project in a virtual environment of its own, which is set up on first use.

It needs only Python 3.11 or newer. Arguments after the task go to the task.
"""

import argparse
import hashlib
import math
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
    "pretrain": ("pretrain", True, ["-m", "examples.pretrain"]),
    "test": ("test", False, ["-m", "pytest", "-n", "auto", "--maxprocesses", "4"]),
    "bench": ("bench", True, ["-m", "benchmarks"]),
    "docs": ("docs", False, ["-m", "mkdocs", "build", "--strict"]),
    "lint": ("lint", False, None),
}
# For each CUDA version that JAX has wheels for, the lowest compute capability that they run on.
CUDA_NEEDS = {13: 7.5, 12: 5.2}


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def cuda_extra():
    """The extra that lets JAX see this machine's NVIDIA cards, if it has any that JAX supports."""
    if sys.platform != "linux" or not shutil.which("nvidia-smi"):
        return None
    # From driver 610 on, the heading is "CUDA UMD Version".
    found = re.search(r"CUDA (?:UMD )?Version *: *(\d+)", output_of("nvidia-smi"))
    listed = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    oldest_card = min(map(float, re.findall(r"^\s*(\d+\.\d+)\s*$", listed, re.M)), default=math.inf)
    for version, capability in CUDA_NEEDS.items():
        if found and int(found[1]) >= version and oldest_card >= capability:
            return f"cuda{version}"
    print(
        "nvidia-smi shows no card that JAX supports, so this runs on the CPU. JAX needs a driver "
        f"for CUDA 12 or later, and compute capability {CUDA_NEEDS[12]} or more.",
        file=sys.stderr,
    )
    return None


def ready_for_gpu_benchmark(has_card):
    """Whether this very Python can run it, which spares a machine with no network the install."""
    backend = output_of(sys.executable, "-c", "import jax, optax; print(jax.default_backend())")
    return backend.strip() == ("gpu" if has_card else "cpu")


def installed_cuda_extras(home, extras):
    """The extras of the CUDA plugins that other tasks have installed in this environment.

    A plugin works only with its own version of jax. An install may change that version, and pip
    changes the plugin along with it only if the install names the plugin's extra.
    """
    plugins = home.glob("lib/*/site-packages/jax_cuda*_plugin-*.dist-info")
    found = {path.name.split("_")[1] for path in plugins}
    # The h100 extra names the CUDA 13 plugin already, and leaves out its large libraries.
    return sorted(found - {"cuda13"} if "h100" in extras else found)


def environment(extras, jax):
    """The Python of an environment that has optx with these extras."""
    # The GPU compiler gets an environment of its own, as JAX warns of it where there is no card.
    variants = filter(None, [jax, "h100" in extras and "h100"])
    home = ROOT / "-".join([".venv", "{}.{}".format(*sys.version_info), *variants])
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, clear=True)
        (home / "ready").touch()
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:16]
    stamp = home / "-".join([*extras, project])
    if not stamp.exists():
        print(f"Installing optx[{','.join(extras)}] into {home.name} ...", flush=True)
        pins = [f"jax=={jax}", f"jaxlib=={jax}"] if jax else []
        wanted = ",".join(dict.fromkeys([*extras, *installed_cuda_extras(home, extras)]))
        call(python, "-m", "pip", "install", "--quiet", "-e", f".[{wanted}]", *pins)
        stamp.touch()
    return python


def call(*command, folder=ROOT):
    if code := subprocess.call(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}):
        sys.exit(code)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax", metavar="VERSION", help="use this jax instead of the default")
    parser.add_argument(
        "--h100",
        action="store_true",
        help="install XLA's GPU compiler (1 GB, Linux), for the tests and benchmarks that compile "
        "for an H100 with no card. Those tests then fail instead of skipping",
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (an older Python must get this far)
        parser.error(f"optx needs Python 3.11 or newer, and this is {sys.version.split()[0]}")
    extra, uses_gpu, command = TASKS[args.task]
    cuda = uses_gpu and cuda_extra()
    if not uses_gpu:  # Another task may have installed a CUDA plugin in the same environment.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if args.h100:
        if args.task not in ("test", "bench"):
            parser.error(f"--h100 is for test and bench, not for {args.task}")
        if not cuda:
            os.environ["JAX_PLATFORMS"] = "cpu"
        args.arguments += ["--require-h100"] * (args.task == "test")
    wants_card = [args.task, *args.arguments[:1]] == ["bench", "gpu"] and not (
        args.jax or args.h100
    )
    if wants_card and ready_for_gpu_benchmark(bool(cuda)):
        python = sys.executable
    else:
        python = environment([extra, *filter(None, [cuda, args.h100 and "h100"])], args.jax)
    if command:
        # The examples take and write the user's files, so they run in the user's folder.
        call(python, *command, *args.arguments, folder=None if "examples" in command[1] else ROOT)
    else:
        call(python, "-m", "ruff", "check", *args.arguments)
        call(python, "-m", "ruff", "format", "--check")
        call(python, "-m", "pyright", "--pythonpath", python)


if __name__ == "__main__":
    main()
