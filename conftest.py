"""Settings shared by the tests and the doctests."""

import jax
import jax.numpy as jnp
import pytest

import optx

jax.config.update("jax_num_cpu_devices", 8)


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
def x64():
    with jax.enable_x64():
        yield
