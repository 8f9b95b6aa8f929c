"""The examples' checkpoints, on a tree of two arrays."""

from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from examples import checkpoints
from tests.examples.tiny import contents
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.lenient


def tree(seed):
    return {"w": jnp.float32(np.random.default_rng(seed).normal(size=4096)), "b": jnp.ones(2)}


def resume(out, save_at=None):
    args = SimpleNamespace(out=out, steps=9, save_every=1)
    with checkpoints.resumed(args, lambda _: tree(0)) as (done, restored, save):
        if save_at:
            save(save_at, tree(save_at))
    return done, restored


@pytest.mark.parametrize("name", ["run*", "run?", "a]b", "é %20 #{1,2}"])
def test_a_path_that_passes_the_check_resumes(name, tmp_path):
    checkpoints.check_path(tmp_path / name)
    resume(tmp_path / name, save_at=1)
    assert_same_bits(resume(tmp_path / name)[1], tree(1))


@pytest.mark.parametrize("name", ["run[1]", "a\\b", "run.__lock"])
def test_the_check_follows_links_and_leaves_nothing_behind(name, tmp_path, caplog):
    (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(name)
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="Orbax cannot read back"):
        checkpoints.check_path(tmp_path / "link")
    assert contents(tmp_path) == before
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("damage", ["halved", "deleted"])
def test_a_damaged_checkpoint_is_restored_right_or_refused_and_is_kept(damage, tmp_path):
    resume(tmp_path, save_at=1)
    refusals = []
    for path in filter(Path.is_file, list(tmp_path.rglob("*"))):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2]) if damage == "halved" else path.unlink()
        before = contents(tmp_path)
        try:
            assert_same_bits(resume(tmp_path)[1], tree(1))
        except SystemExit as refusal:
            refusals.append(str(refusal))
        assert contents(tmp_path) == before
        path.write_bytes(whole)
    assert refusals
    assert all("is damaged" in refusal for refusal in refusals)


def test_a_failed_save_gets_its_cause_and_keeps_the_last_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    resume(tmp_path, save_at=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(SystemExit, match=r"Cannot save a checkpoint .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
        try:
            resume(tmp_path, save_at=2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_bits(resume(tmp_path, save_at=3)[1], tree(1))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]
