"""Pre-train a small Llama on the bytes of a text, on a mesh of workers and shards.

Run the same command again to resume, even on another number of devices. On a CPU it simulates 4
devices, or as many as JAX_NUM_CPU_DEVICES says.
"""

import argparse
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import optx
from examples import llama, runs
from examples.text_file import read_text


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, runs.positive(int)
    add("text", type=Path, nargs="?", help="a text file; without one, Python's language reference")
    add("--out", type=Path, default=Path("out/pretrain"), help="for checkpoints and the plot")
    add("--steps", type=count, default=600, help="steps in all")
    add("--batch", type=count, default=48, help="passages in a step, over all workers")
    add("--length", type=count, default=64, help="bytes in a passage")
    add("--layers", type=count, default=2, help="layers of the model")
    add("--heads", type=count, default=4, help=f"attention heads, each {llama.HEAD} wide")
    add("--rate", type=runs.positive(float), default=0.02, help="Muon's peak learning rate")
    add("--shards", type=count, help="devices in a worker; 2 if that divides them")
    add("--micro-batches", type=count, default=2, help="parts that a worker runs one at a time")
    add("--save-every", type=count, default=50, help="steps between checkpoints")
    return parser.parse_args(argv)


def prepare(args):
    """The mesh, and the text as bytes to train on and as held-out passages."""
    devices = jax.device_count()
    shards = args.shards or math.gcd(2, devices, args.heads)
    if devices % shards or args.heads % shards:
        raise ValueError(f"--shards must divide the {devices} devices and the {args.heads} heads.")
    if args.batch % (parts := devices // shards * args.micro_batches):
        raise ValueError(
            f"--batch must be a multiple of {parts}, the micro-batches of all workers."
        )
    text = read_text(args.text) if args.text else "\n".join(topics.values())
    tokens = np.frombuffer(text.encode(), np.uint8).astype(np.int32)
    split = runs.split(args, tokens, most=64)
    runs.claim_folder(args, ("steps", "batch", "length", "layers", "heads", "rate"), tokens)
    # Unlike jax.make_mesh, this also works for the devices of several hosts.
    return jax.sharding.Mesh(np.reshape(jax.devices(), (-1, shards)), ("data", "model")), *split


def transform(args):
    """Muon for the layers' matrices, which are stacked to rank 3, and AdamW for the rest."""
    schedule = lambda peak: optx.warmup_cosine(peak, args.steps // 10, args.steps)
    last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    each = lambda params: jax.tree.map(lambda _: last_two, params)
    muon = optax.contrib.muon(schedule(args.rate), muon_weight_dimension_numbers=each)
    groups = {"muon": optx.compact(muon, mu="int8"), "adamw": optx.adamw(schedule(args.rate / 4))}
    labels = lambda params: jax.tree.map(lambda p: "muon" if p.ndim == 3 else "adamw", params)
    return optx.chain(
        optx.skip_spikes(), optx.clip_by_global_norm(1.0), optx.partition(groups, labels)
    )


def plot(folder):
    # A resumed run has logged some steps twice, and the later line counts.
    losses, figure = dict(np.loadtxt(folder / "losses.txt", ndmin=2)), Figure()
    figure.add_subplot(xlabel="step", ylabel="loss").plot(list(losses), list(losses.values()))
    figure.savefig(folder / "loss.png")
    print(f"Saved the plot to {folder / 'loss.png'}")


def main(argv=None):
    args = parse(argv)
    try:
        mesh, tokens, held_out = prepare(args)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    print("{data} workers of {model} devices each.".format(**mesh.shape))
    with jax.set_mesh(mesh):
        graph, params = nnx.split(llama.Llama(args.layers, args.heads * llama.HEAD, nnx.Rngs(0)))

    def cross_entropy(params, batch):
        logits = nnx.merge(graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    loss_fn, tx = optx.amp.auto_cast(cross_entropy, dtype="bfloat16"), transform(args)
    init, step = optx.data_parallel(
        loss_fn, tx, mesh, axis_name="data", micro_batches=args.micro_batches
    )
    step, evaluate = jax.jit(step, donate_argnums=(0, 1)), jax.jit(loss_fn)

    with (
        runs.checkpoints(args, (params, init(params))) as (done, (params, state), save),
        (args.out / "losses.txt").open("a", buffering=1) as log,
    ):
        print(f"Held-out loss at step {done}: {evaluate(params, held_out):.4f}", flush=True)
        progress = trange(done, args.steps, initial=done, total=args.steps, unit="step")
        for i in progress:
            params, state, loss = step(params, state, runs.passages(tokens, args, i, (args.batch,)))
            found = jax.device_get(optx.metrics(tx, state))
            progress.set_postfix_str(
                f"loss {loss:.3f}, norm {found['grad_norm']:.2f}, "
                f"AdamW's rate {found['learning_rate/adamw']:.1e}, skipped {found['skipped']}"
            )
            print(i + 1, float(loss), file=log)
            save(i + 1, (params, state))

    print(f"Held-out loss at step {args.steps}: {evaluate(params, held_out):.4f}")
    print(optx.explain(state, params))
    plot(args.out)


if __name__ == "__main__":
    if jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", 4)
    main()
