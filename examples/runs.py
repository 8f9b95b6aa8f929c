"""What the examples that train on a text share: arguments, batches and errors."""

import argparse
import contextlib
import sys

import numpy as np

PATIENCE = 20  # Skips in a row. That is more than it takes skip_spikes to accept a new level.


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
        sys.exit(
            f"{args.text or 'The text'} is too short: it has {len(tokens)} tokens, and --length "
            f"{args.length} needs {2 * row}, half of them to hold out. Add text, or lower --length."
        )
    held = row * int(np.clip(len(tokens) // (10 * row), 1, most))
    return tokens[:-held], tokens[-held:].reshape(-1, row).astype(np.int32)


def passages(tokens, args, step, shape):
    """Random passages, seeded by the step, so that a resumed run reads the same ones."""
    starts = np.random.default_rng(step).integers(len(tokens) - args.length, size=(*shape, 1))
    return tokens[starts + np.arange(args.length + 1)].astype(np.int32)


@contextlib.contextmanager
def exiting_on_error():
    """Exit with the message alone if a step raises, as it does when the run is stuck."""
    try:
        yield
    except RuntimeError as error:
        sys.exit(f"\n{error}")
