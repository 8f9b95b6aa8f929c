import pytest

from benchmarks import soak


@pytest.mark.full
@pytest.mark.parametrize("start", [0, 2**31 - 11])
def test_a_short_soak(start):
    skips, error, _ = soak.soak(6000, start)
    assert skips > 50
    assert error < 1e-3
