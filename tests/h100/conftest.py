import pytest

from tools import replay


@pytest.fixture(autouse=True)
def _gpu_compiler(request):
    if reason := replay.why_unavailable():
        (pytest.fail if request.config.getoption("require_h100") else pytest.skip)(reason)
