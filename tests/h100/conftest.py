import pytest


@pytest.fixture(autouse=True)
def _needs_the_gpu_compiler(gpu_compiler):
    """Every test in this folder compiles for an H100."""
