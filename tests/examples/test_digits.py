import numpy as np
import pytest

from examples import digits


@pytest.mark.full
@pytest.mark.lenient
def test_it_learns_through_overflows_and_a_corrupt_batch(tmp_path, capsys):
    accuracy, losses, reports = digits.main(["--plot", str(tmp_path / "plot.png")])
    assert accuracy >= 0.97
    assert not reports.finite[digits.CORRUPT_STEP]
    assert (~reports.finite & np.isfinite(losses)).any()
    assert "The last skip was call" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
