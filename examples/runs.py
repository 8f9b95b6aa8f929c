"""What the examples that can be killed and resumed have in common."""

import argparse
import contextlib
import hashlib
import json
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp

import optx


def positive(kind):
    """An argparse type for a number above 0."""

    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return kind(text)

    return number


def split(args, tokens, most):
    """The tokens to train on, and up to `most` held-out passages from the last tenth."""
    row = args.length + 1
    if len(tokens) < 2 * row:
        raise ValueError(
            f"{args.text or 'The text'} is too short: it has {len(tokens)} tokens, and --length "
            f"{args.length} needs {2 * row}, half of them to hold out. Add text, or lower --length."
        )
    held = row * int(np.clip(len(tokens) // (10 * row), 1, most))
    return tokens[:-held], tokens[-held:].reshape(-1, row)


def passages(tokens, args, step, shape):
    """Random passages, seeded by the step, so that a resumed run reads the same ones."""
    starts = np.random.default_rng(step).integers(len(tokens) - args.length, size=(*shape, 1))
    return tokens[starts + np.arange(args.length + 1)]


def claim_folder(args, names, tokens):
    """Refuse to resume from checkpoints of another text, or of other values of these arguments."""
    run = {name: getattr(args, name) for name in names}
    run["text"] = hashlib.sha256(tokens.tobytes()).hexdigest()
    record = args.out / "run.json"
    if not record.exists():
        args.out.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(run))
    before = json.loads(record.read_text())
    if changed := [name for name in before | run if before.get(name) != run.get(name)]:
        raise ValueError(
            f"{args.out} holds a run with another {' and '.join(changed)}. Name another --out."
        )


@contextlib.contextmanager
def checkpoints(args, start, workers=None):
    """Yields the steps done so far, the tree that they ended with, and `save(step, tree)`.

    A checkpoint is restored with the shardings of `start`, whichever devices wrote it. `save`
    writes every `args.save_every` steps, and at the end. If the tree has a part for each of
    `workers`, that part is restored for as many as saved it.
    """
    options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with ocp.CheckpointManager((args.out / "checkpoints").resolve(), options=options) as saver:
        if done := saver.latest_step() or 0:
            if done > args.steps:
                sys.exit(f"{args.out} is at step {done} already. Raise --steps, or change --out.")
            if workers and (before := saver.metadata(done).custom_metadata["workers"]) != workers:
                resized = lambda own, x: np.zeros((before, *x.shape[1:]), x.dtype) if own else x
                start = jax.tree.map(resized, optx.per_worker(start), start)
            start = saver.restore(done, args=ocp.args.StandardRestore(start))
            print(f"Resuming from step {done}.")

        noted = {"workers": workers} if workers else None

        def save(step, tree):
            if step % args.save_every == 0 or step == args.steps:
                saver.save(step, args=ocp.args.StandardSave(tree), custom_metadata=noted)

        yield done, start, save
