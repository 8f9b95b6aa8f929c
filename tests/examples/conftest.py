import pytest

from tests.examples import tiny


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder that holds text.txt and the model `tiny`."""
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(tiny.TEXT, "utf-8")
    return tmp_path
