"""Train a small network on handwritten digits in float16, through overflows and a corrupt batch."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import optx
from examples.errors import explained

STEPS, WARM_UP, BATCH, CORRUPT_STEP = 2000, 50, 64, 700
HALF = {"level": "O2", "dtype": "float16"}


def load():
    """The images and labels to train on, and those that are held out."""
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(np.float32(x / 16), y, stratify=y, random_state=0)
    return x, y, x_test, y_test


def init_params(key, sizes=(64, 256, 256, 10)):
    layers = []
    for a, b in itertools.pairwise(sizes):
        key, draw = jax.random.split(key)
        layers.append({"w": jax.random.normal(draw, (a, b)) * (2 / a) ** 0.5, "b": jnp.zeros(b)})
    return layers


def logits(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def loss_fn(params, x, y):
    targets = 0.9 * jax.nn.one_hot(y, 10) + 0.01
    return -jnp.mean(jnp.sum(targets * jax.nn.log_softmax(logits(params, x)), axis=1))


def train(x, y):
    """Returns the parameters, the optimizer's state, and each step's loss and report."""
    tx = optx.chain(
        # A high start and quick growth, so that a short run meets real overflows.
        optx.amp.dynamic_loss_scale(2.0**22, growth_interval=150),
        optx.clip_by_global_norm(1.0),
        optx.nadam(optx.warmup_cosine(3e-3, WARM_UP, STEPS)),
    )
    # The weights become float16, and the optimizer keeps their float32 masters.
    params, tx = optx.amp.decorate(init_params(jax.random.key(0)), tx, **HALF)
    init, step = optx.train_step(optx.amp.auto_cast(lambda p, b: loss_fn(p, **b), **HALF), tx)
    state = init(params)

    rng, history = np.random.default_rng(0), []
    progress = trange(STEPS, desc="training", unit="step")
    for i in progress:
        rows = rng.integers(len(x), size=BATCH)
        batch = {"x": x[rows], "y": y[rows]}
        if i == CORRUPT_STEP:
            batch["x"][0, 0] = np.nan
        if i in (0, WARM_UP):  # Only the second checkup sees the full learning rate.
            progress.write(f"Step {i}: {optx.checkup(step, params, state, batch).summary}\n")
        if i in (0, CORRUPT_STEP):  # The first step overflows, since the loss scale starts so high.
            progress.write(f"Step {i}: {optx.diagnose(step, params, state, batch)}\n")
        params, state, loss = step(params, state, batch)
        history.append((loss, report := optx.report(state)))
        if i % 100 == 99:  # Reading a value waits for the device, so do it seldom.
            scale, skipped = int(report.loss_scale), int(report.skipped)
            progress.set_postfix_str(f"loss {loss:.3f}, scale {scale}, skipped {skipped}")
    return params, state, jax.tree.map(lambda *xs: np.array(xs), *history)


def plot(losses, reports, path):
    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(losses, linewidth=0.8)
    top.set(ylabel="loss", title="Training in float16")
    bottom.plot(reports.loss_scale, drawstyle="steps-post")
    corrupt = np.isnan(losses)
    for skips, style, label in [
        (~reports.finite & ~corrupt, "x", "skipped: overflow"),
        (~reports.finite & corrupt, "o", "skipped: corrupt batch"),
    ]:
        bottom.plot(np.flatnonzero(skips), reports.loss_scale[skips], style, label=label)
    bottom.set_yscale("log", base=2)
    bottom.set(xlabel="step", ylabel="loss scale")
    bottom.legend()
    with explained(f"Cannot write {path}", "Name another --plot."):
        figure.savefig(path, dpi=120)


def check_plot_path(path):
    """Refuse a path that the plot cannot be saved to, before the training and not after it."""
    with explained(f"Cannot write {path}", "Name another --plot."):
        formats = Figure().canvas.get_supported_filetypes()
        if path.is_dir() or path.suffix[1:].lower() not in formats:
            sys.exit(f"--plot must name an image file, such as digits.png, and {path} is not one.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("out/digits.png"), help="file to write")
    path = parser.parse_args(argv).plot
    check_plot_path(path)

    x, y, x_test, y_test = load()
    print(f"Training on {jax.devices()[0].device_kind}.", flush=True)
    params, state, (losses, reports) = train(x, y)
    predictions = optx.amp.auto_cast(logits, **HALF)(params, x_test).argmax(axis=1)
    accuracy = np.mean(predictions == y_test)
    print(optx.explain(state, params))
    print(f"Accuracy on {len(y_test)} held-out digits: {accuracy:.1%}")
    plot(losses, reports, path)
    print(f"Saved the loss, the scale and the skips to {path.resolve()}")
    return accuracy, losses, reports


if __name__ == "__main__":
    main()
