import re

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
    printed = capsys.readouterr().out
    assert "The last skip was call" in printed
    assert "The checkup found nothing wrong." in printed
    assert "The argument batch['x'] holds NaN, first at [0, 0]." in printed
    assert re.search(r"digits.py:\d+, backward pass: \w+ in float16 made -?inf", printed)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("notes.txt", "must name an image file"),
        ("plot", "must name an image file"),
        ("folder.png", "must name an image file"),
        ("notes.txt/plot.png", "Cannot write .*plot.png"),
    ],
)
def test_a_plot_that_cannot_be_saved_is_refused_before_training(
    name, message, tmp_path, monkeypatch
):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "folder.png").mkdir()
    monkeypatch.delattr(digits, "train")
    with pytest.raises(SystemExit, match=message):
        digits.main(["--plot", str(tmp_path / name)])
    assert (tmp_path / "notes.txt").read_text() == "mine"
