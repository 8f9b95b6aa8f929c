"""Texts and --out folders that both finetune and pretrain, which needs Flax's nnx, must refuse."""

import os
from pathlib import Path

import pytest
from filelock import FileLock

from examples import finetune, pretrain
from tests.examples.tiny import FINETUNE, TEXT, refused

pytestmark = [pytest.mark.lenient, pytest.mark.usefixtures("project")]


@pytest.fixture(params=["finetune", "pretrain"])
def run(request):
    small = ["--layers", "1", "--heads", "2", "--length", "16", "--batch", "16", "--steps", "10"]
    main = finetune.main if request.param == "finetune" else pretrain.main
    options = FINETUNE[1:] if request.param == "finetune" else small
    return lambda text="text.txt", out="out": main([text, *options, "--out", out])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read text.txt: No such file"),
        (b"", "text.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "text.txt is empty"),
        (b"the door", "too short: it has 8 tokens, and --length 16 needs 34"),
        (b"the\r\ncaf\xe9\n", "0xe9 at offset 8 is not valid UTF-8.*Name a text file in UTF-8"),
        (b"\0\0\0\0data", "holds NUL characters"),
        (TEXT.encode("utf-32"), "holds NUL characters.*UTF-8"),
        ("the door is shut\n".encode("utf-16-le") * 9, "holds NUL characters.*UTF-16"),
    ],
    ids=["missing", "empty", "blank", "short", "Latin-1", "binary", "UTF-32", "UTF-16, no mark"],
)
def test_a_text_that_cannot_be_used(content, message, run):
    Path("text.txt").unlink() if content is None else Path("text.txt").write_bytes(content)
    with refused(message):
        run()


def test_a_folder_as_the_text(run):
    with refused("Cannot read tiny: (Is a directory|Permission denied)"):
        run(text="tiny")


def test_a_text_above_the_limit_is_refused_by_its_size_alone(run):
    os.truncate("text.txt", 500_000_001)  # The added part takes no space, and is not text.
    with pytest.raises(SystemExit, match="larger than the limit of 500,000,000 bytes"):
        run()
    os.remove("text.txt")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (".", "holds 'text.txt', but no run.json"),
        ("tiny", "holds 'config.json', but no run.json"),
        ("text.txt", "Cannot use text.txt as the folder"),
        ("text.txt/run", "Cannot use text.txt.run as the folder"),
        ("run[1]", "Orbax cannot read back .* no square brackets"),
        ("[old]/run", "Orbax cannot read back"),
    ],
)
def test_a_path_that_cannot_take_the_results(out, message, run):
    with refused(message):
        run(out=out)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("checkpoints/5/data", "", "holds 'checkpoints', but no run.json"),
        ("model/notes.txt", "mine", "holds 'model', but no run.json"),
        ("losses.txt", "mine", "holds 'losses.txt', but no run.json"),
        ("run.json", "", "Cannot read out.run.json: Expecting value"),
        ("run.json", '{"steps": 1', "Cannot read out.run.json: Expecting"),
        ("run.json", "[]", "not written by this example"),
        ("run.json", '{"name": "mine"}', "not written by this example"),
    ],
)
def test_a_folder_that_is_not_known_to_be_this_runs(file, content, message, run):
    Path("out", file).parent.mkdir(parents=True)
    Path("out", file).write_text(content)
    with refused(message):
        run()


def test_a_text_among_the_files_that_the_run_writes(run):
    Path("out/checkpoints/1").mkdir(parents=True)
    Path("text.txt").rename("out/checkpoints/1/text.txt")
    Path("text.txt").symlink_to("out/checkpoints/1/text.txt")
    with refused("The run reads text.txt, and would overwrite it"):
        run()


def test_a_folder_in_which_another_process_trains(run):
    Path("out").mkdir()
    with FileLock("out/.lock"), refused("Another process is training in out"):
        run()
