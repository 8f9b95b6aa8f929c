"""Save and restore a run with Orbax, which keeps the last checkpoint until the next is whole."""

import contextlib
import functools
import logging
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import optx
from examples.errors import explained

# Orbax logs a traceback for each failure that it also raises, and `explained` reports those.
logging.getLogger("absl").addFilter(lambda record: not record.exc_info)


def check_path(out):
    """Refuse a path from which Orbax could not read a checkpoint back.

    Orbax takes some characters for patterns or separators, and may not fail until it restores. So
    this saves and restores a tiny checkpoint, under the same path in a temporary folder.
    """
    with explained(f"Cannot use {out} as the folder for the results", "Name another --out."):
        folder = (out / "checkpoints").resolve()
    remedy = "Name an --out whose whole path has no square brackets or other special characters."
    with (
        explained(f"Orbax cannot read back a trial checkpoint under the path {folder}", remedy),
        tempfile.TemporaryDirectory() as temporary,
        ocp.CheckpointManager(Path(temporary, *folder.parts[1:])) as saver,
    ):
        saver.save(1, args=ocp.args.StandardSave({"trial": np.zeros(1)}))
        saver.wait_until_finished()
        saver.restore(1, args=ocp.args.StandardRestore({"trial": np.zeros(1)}))


@contextlib.contextmanager
def resumed(args, start, workers=None):
    """Yields the steps done so far, the tree that they ended with, and `save(step, tree)`.

    `start(saved_keys)` gives the first tree. It is told the keys in any checkpoint, which is then
    restored with that tree's shardings, whichever devices wrote it. If the tree has a part for each
    of `workers`, that part is restored for as many as saved it. `save` writes every
    `args.save_every` steps, and at the end.
    """
    folder = args.out / "checkpoints"
    reading = functools.partial(explained, remedy="Restore it from a copy, or name another --out.")
    saving = functools.partial(
        explained,
        f"Cannot save a checkpoint in {folder}",
        "Once the folder can be written, run the same command to resume.",
    )
    noted = {"workers": workers} if workers else None

    def save(step, tree):
        if step % args.save_every == 0 or step == args.steps:
            with saving():
                saver.save(step, args=ocp.args.StandardSave(tree), custom_metadata=noted)

    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(1), cleanup_tmp_directories=True
    )
    with reading(f"Cannot open {folder}"):
        handler = ocp.StandardCheckpointHandler()
        saver = ocp.CheckpointManager(folder.resolve(), options=options, item_handlers=handler)
    try:
        if done := saver.latest_step() or 0:
            if done > args.steps:
                sys.exit(f"{args.out} is at step {done} already. Raise --steps, or change --out.")
            with reading(f"The checkpoint {folder / str(done)} is damaged, or is of another model"):
                tree = restore(saver, done, start, workers)
            print(f"Resuming from step {done}.")
        yield done, tree if done else start(set()), save
    finally:
        with saving():  # Orbax saves in the background, so a failure may show only now.
            saver.close()


def restore(saver, step, start, workers):
    paths = (path for path, _ in jax.tree.leaves_with_path(saver.item_metadata(step).tree))
    like = start({getattr(key, "key", None) for path in paths for key in path})
    if workers:
        before = (saver.metadata(step).custom_metadata or {}).get("workers", workers)
        if before != workers:
            resized = lambda each, x: np.zeros((before, *x.shape[1:]), x.dtype) if each else x
            like = jax.tree.map(resized, optx.per_worker(like), like)
    return saver.restore(step, args=ocp.args.StandardRestore(like))
