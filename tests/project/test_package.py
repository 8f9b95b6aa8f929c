"""The package as a whole: importing it, its set-up script, and installing it."""

import os
import re
import shutil
import subprocess
import sys
import venv

import jax
import pytest

import run
from tests.helpers import snippets
from tests.processes import ROOT, python


@pytest.mark.full
def test_importing_starts_no_back_end():
    """With a platform that does not exist, starting one fails."""
    broken = os.environ | {"JAX_PLATFORMS": "none"}
    python("-c", "import optx; optx.chain(optx.amp.dynamic_loss_scale(), optx.nadam())", env=broken)
    with pytest.raises(AssertionError, match="backend"):
        python("-c", "import optx; optx.chain().init(0.0)", env=broken)


@pytest.mark.skipif(sys.platform != "linux", reason="JAX has CUDA builds for Linux only")
@pytest.mark.parametrize(
    ("status", "capabilities", "extra"),
    [
        ("CUDA Version: 12.4", "9.0", "cuda12"),
        ("CUDA Version: 13.1", "9.0", "cuda13"),
        ("KMD Version: 610.43  CUDA UMD Version: 13.3", "10.0", "cuda13"),
        ("CUDA Version: 14.0", "[N/A]", "cuda13"),
        ("CUDA Version: 13.0", "7.0", "cuda12"),
        ("CUDA Version: 13.0", "8.0 7.0", "cuda12"),
        ("CUDA Version: 12.2", "3.7", None),
        ("CUDA Version: 11.8", "8.0", None),
        ("No devices", "", None),
    ],
)
def test_the_set_up_picks_the_cuda_that_the_driver_and_the_cards_allow(
    status, capabilities, extra, tmp_path, monkeypatch, capsys
):
    answer = f"if [ $# = 0 ]; then echo '{status}'; else printf '%s\\n' {capabilities}; fi"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run.cuda_extra() == extra
    assert ("runs on the CPU" in capsys.readouterr().err) == (extra is None)


@pytest.mark.parametrize(
    ("plugins", "arguments", "wanted"),
    [
        ([], ["test"], ".[test]"),
        ([12], ["test"], ".[test,cuda12]"),
        ([12, 13], ["docs"], ".[docs,cuda12,cuda13]"),
        ([12, 13], ["--h100", "test"], ".[test,h100,cuda12]"),
    ],
)
def test_a_task_without_a_gpu_keeps_jax_and_an_installed_cuda_plugin_a_pair(
    plugins, arguments, wanted, tmp_path, monkeypatch
):
    home = tmp_path / ".venv-{}.{}{}".format(*sys.version_info[:2], "-h100" * ("h100" in wanted))
    packages = home / "lib" / "python" / "site-packages"
    packages.mkdir(parents=True)
    for version in plugins:
        (packages / f"jax_cuda{version}_plugin-0.12.2.dist-info").mkdir()
    (home / "ready").touch()
    (tmp_path / "pyproject.toml").touch()
    calls = []
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.setattr(run, "call", lambda *command, **_: calls.append(command))
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
    run.main()
    assert calls[0][-1] == wanted
    assert os.environ["JAX_PLATFORMS"] == "cpu"


@pytest.mark.full
def test_the_gpu_benchmark_runs_small_on_a_cpu_and_installs_nothing():
    offline = os.environ | {"PIP_NO_INDEX": "1", "JAX_PLATFORMS": "cpu"}
    printed = python("run.py", "bench", "gpu", env=offline)
    assert "Installing" not in printed
    assert printed.count("| agrees") == 3
    timed = re.findall(r"^\| [\w ]+ \| (?!torch)[^|]+ \| [\d.]+ \| [\d.]+ \|", printed, re.M)
    assert len(timed) == 5 + 8 + 3 + 2 + 3


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_start_pages_program_and_resumes_it(source, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "optx", project / "optx", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path, project)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", project]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        target = f"git+{project.as_uri()}"

    venv.create(tmp_path / "env", with_pip=True)
    fresh = {
        "executable": tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python",
        "folder": tmp_path,
        "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    }
    python("-m", "pip", "install", "--no-compile", target, f"jax=={jax.__version__}", **fresh)
    (tmp_path / "train.py").write_text(snippets(ROOT / "docs" / "index.md")[0], "utf-8")
    first, again = (python("train.py", **fresh) for _ in range(2))
    assert "The last skip was call 150" in first
    assert "299 steps taken, 1 skipped" in again
    assert again in first
    assert again != first  # The second run has no step left to take, and prints no loss.
    typed = "import importlib.resources as r; print(*r.files('optx').glob('py.typed'))"
    assert python("-c", typed, **fresh).startswith(str(tmp_path / "env"))
    shutil.rmtree(tmp_path / "env")
