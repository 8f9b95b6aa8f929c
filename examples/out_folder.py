"""Claim the --out folder for one run, so that the run overwrites nothing but its own files."""

import contextlib
import json
import sys
from pathlib import Path

from filelock import FileLock, Timeout

from examples.errors import explained

ELSEWHERE = "Name another --out."
# The run.json of an earlier release lacks these entries, and its run must still resume.
OPTIONAL = {"weights", "config"}
# An earlier release did not offer these settings, and always ran with these values.
IMPLIED = {"optimizer": "muon"}


@contextlib.contextmanager
def replacing(path):
    """Yields a path to write to, which then replaces `path`. A kill leaves no half of a file."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def claim(folder, run, inputs, outputs):
    """Hold `folder`, which must be new, empty, or from an earlier start of the same run.

    Args:
        folder: The value of --out.
        run: The settings and digests that tell this run from any other.
        inputs: The files and folders that the run reads.
        outputs: The names in `folder` that the run writes, besides run.json.
    """
    lock = FileLock(folder / ".lock")
    with explained(f"Cannot use {folder} as the folder for the results", ELSEWHERE):
        check_inputs(inputs, [folder / name for name in ("run.json", *outputs)])
        check_owner(folder, run)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            sys.exit(f"Another process is training in {folder}. Let it end, or name another --out.")
    try:
        check_owner(folder, run)  # Another run may have come and gone before the lock was taken.
        if not (folder / "run.json").exists():
            record(folder, run)
        yield
    finally:
        lock.release()


def record(folder, run):
    path = folder / "run.json"
    with explained(f"Cannot write {path}", ELSEWHERE), replacing(path) as draft:
        draft.write_text(json.dumps(run))


def check_inputs(inputs, outputs):
    """Refuse an input that is an output or lies in one, under any name or link."""
    for output in filter(Path.exists, outputs):
        for path in inputs:
            places = filter(Path.exists, [path, *path.resolve().parents])
            if any(map(output.samefile, places)):
                sys.exit(f"The run reads {path}, and would overwrite it in {output}. {ELSEWHERE}")


def check_owner(folder, run):
    path = folder / "run.json"
    if not path.exists():
        names = sorted(entry.name for entry in folder.iterdir()) if folder.exists() else []
        if visible := [name for name in names if not name.startswith(".")]:
            sys.exit(
                f"{folder} holds {visible[0]!r}, but no run.json that shows its files to be from "
                "this run. Name a new or empty folder as --out."
            )
        return
    with explained(f"Cannot read {path}", "Restore it from a copy, or name another --out."):
        before = json.loads(path.read_bytes())
    if isinstance(before, dict):
        before = {name: value for name, value in IMPLIED.items() if name in run} | before
    if not isinstance(before, dict) or before.keys() - OPTIONAL != run.keys() - OPTIONAL:
        sys.exit(f"{path} was not written by this example. {ELSEWHERE}")
    if changed := [name for name in before if before[name] != run.get(name)]:
        words = {"weights": "set of weights in --model", "config": "config.json in --model"}
        if "model" in run:  # The digest is of the tokens, which the model's tokenizer makes.
            words["text"] = "text or tokenizer"
        what = " and ".join(words.get(name, name) for name in changed)
        sys.exit(f"{folder} holds a run with another {what}. {ELSEWHERE}")
