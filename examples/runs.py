"""What the examples that train on a text share: arguments, batches, and the end of a stuck run."""

import argparse
import sys

import numpy as np

import optx

STUCK = 20  # Skips in a row. That is more than it takes skip_spikes to accept a new level.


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


def stop_if_stuck(step, params, state, batch):
    """Exit with the cause if no step is being taken any more. The last checkpoint stays."""
    report = optx.report(state)
    if report.consecutive_skipped >= STUCK:
        found = optx.diagnose(step, params, state, batch)
        sys.exit(f"\n{optx.explain(state, params)}" + f"\n\n{found}" * (not found.finite))
