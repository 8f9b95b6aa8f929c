"""Settings shared by the tests and the doctests."""

import collections
import gc
import os
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import optx
from tools import h100, replay

jax.config.update("jax_num_cpu_devices", 8)


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="also run the installs, notebooks and kills, and the widest sweeps in full",
    )
    parser.addoption(
        "--sample",
        type=int,
        metavar="N",
        help="with --full, add at most N cases of each test to those of the quick suite",
    )
    parser.addoption(
        "--require-h100",
        action="store_true",
        help="fail the tests of the H100's program, instead of skipping them, if they cannot run",
    )


def pytest_configure(config):
    os.environ["OPTX_TEST_FULL"] = "1" * (config.option.full and config.option.sample is None)
    # Most of the suite's time is XLA's. These settings reach the tests' subprocesses too.
    flags = "--xla_backend_optimization_level=0"  # Plain machine code. Fusion stays as it is.
    if jax.__version_info__ < (0, 11):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
    for name, value in {
        "jax_compilation_cache_dir": str(Path(__file__).parent / ".pytest_cache" / "xla"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }.items():
        if name.upper() not in os.environ:
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)


def pytest_collection_finish():
    # JAX's caches hold millions of objects, which the collector would walk again and again.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_collection_modifyitems(config, items):
    full, sample = config.getoption("full"), config.getoption("sample")
    if sample is not None and not full:
        raise pytest.UsageError("--sample needs --full.")
    slow, begun = collections.defaultdict(list), set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        if item.get_closest_marker("full") or (item.get_closest_marker("sweep") and test in begun):
            slow[test].append(item)
        else:
            begun.add(test)
    dropped = set()
    for test, cases in slow.items():
        if not full or not (sample is None or cases[0].get_closest_marker("unsampled")):
            kept = random.Random(test).sample(cases, min(sample or 0, len(cases)))
            dropped |= set(cases) - set(kept)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def strict_promotion(request):
    """Forbid implicit promotion, except in tests marked `lenient`, which run other libraries."""
    if request.node.get_closest_marker("lenient"):
        yield
        return
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optx=optx)


@pytest.fixture
def gpu_compiler(request):
    """Skip a test that cannot compile for an H100 here, or fail it under `--require-h100`."""
    if reason := h100.why_unavailable():
        (pytest.fail if request.config.getoption("require_h100") else pytest.skip)(reason)


@pytest.fixture
def replayer(gpu_compiler):
    """Skip a test that needs a newer compiler than this jax has, as a replay does."""
    if reason := replay.why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
