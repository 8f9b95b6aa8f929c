"""The loss of each step, kept in a text file so that it outlives a kill, and its plot."""

import numpy as np
from matplotlib.figure import Figure

from examples.errors import explained

LOG, PLOT = "losses.txt", "loss.png"
AGAIN = "Once it can be written, run the same command again."


def drop_unfinished_line(folder):
    """A full disk can cut the last line short, and the next line must not continue it."""
    with explained(f"Cannot write {folder / LOG}", AGAIN), (folder / LOG).open("ab+") as log:
        log.seek(0)
        log.truncate(log.read().rfind(b"\n") + 1)


def append(folder, steps_and_losses):
    with explained(f"Cannot write {folder / LOG}", AGAIN), (folder / LOG).open("a") as log:
        log.writelines(f"{step} {float(loss)}\n" for step, loss in steps_and_losses)


def plot(folder):
    remedy = "Mend or delete that line, and run the same command again for the plot."
    with explained(f"{folder / LOG} is damaged", remedy):
        # A resumed run has logged some steps twice, and the later line counts.
        losses = dict(np.loadtxt(folder / LOG, ndmin=2))
    figure = Figure()
    figure.add_subplot(xlabel="step", ylabel="loss").plot(list(losses), list(losses.values()))
    with explained(f"Cannot write {folder / PLOT}", AGAIN):
        figure.savefig(folder / PLOT)
    print(f"Saved the plot to {folder / PLOT}")
