"""Pre-train a small Llama on the bytes of a text, on a mesh of workers and shards.

Run the same command again to resume, even on another number of devices. On a CPU it simulates 4
devices, or as many as JAX_NUM_CPU_DEVICES says. With --local-steps, the workers exchange a packed
sparse update once in so many steps, in place of dense gradients at every step.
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
from tqdm import tqdm

import optx
from examples import checkpoints, llama, loss_log, out_folder, runs, text_file, tokens


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, runs.positive(int)
    add("text", type=Path, nargs="?", help=f"{text_file.HELP}, or else Python's own reference")
    add("--out", type=Path, default=Path("out/pretrain"), help="for checkpoints and the plot")
    add("--steps", type=count, default=600, help="steps in all")
    add("--batch", type=count, default=48, help="passages in a step, over all workers")
    add("--length", type=count, default=64, help="bytes in a passage")
    add("--layers", type=count, default=2, help="layers of the model")
    add("--heads", type=count, default=4, help=f"attention heads, each {llama.HEAD} wide")
    add("--optimizer", choices=["muon", "soap"], default="muon", help="for the layers' matrices")
    rate = "Muon's peak learning rate; AdamW and SOAP take a quarter of it"
    add("--rate", type=runs.positive(float), default=0.02, help=rate)
    add("--shards", type=count, help="devices in a worker; 2 if that divides them")
    add("--micro-batches", type=count, help="parts of a worker's batch; 2, or 1 with --local-steps")
    add("--local-steps", type=count, help="steps that each worker takes alone between exchanges")
    add("--save-every", type=count, default=50, help="steps between checkpoints")
    return parser.parse_args(argv)


def mesh_for(args):
    """The mesh of workers and shards. It also sets the default of --micro-batches."""
    devices = jax.device_count()
    shards = args.shards or math.gcd(2, devices, args.heads)
    if devices % shards or args.heads % shards:
        sys.exit(f"--shards must divide the {devices} devices and the {args.heads} heads.")
    every = args.local_steps
    if every and (args.steps % every or args.save_every % every):
        sys.exit(f"--local-steps {every} must divide both --steps and --save-every.")
    if every and (args.micro_batches or 1) > 1:
        sys.exit("--local-steps runs a worker's batch whole. Leave --micro-batches out.")
    args.micro_batches = args.micro_batches or (1 if every else 2)
    if args.batch % (parts := devices // shards * args.micro_batches):
        sys.exit(f"--batch must be a multiple of {parts}, the micro-batches of all workers.")
    # Unlike jax.make_mesh, this also works for the devices of several hosts.
    return jax.sharding.Mesh(np.reshape(jax.devices(), (-1, shards)), ("data", "model"))


def transform(args, with_optax):
    """Muon or SOAP for the layers' stacked matrices, and AdamW for the rest."""
    schedule = lambda peak: optx.warmup_cosine(peak, args.steps // 10, args.steps)
    muon = optx.muon(schedule(args.rate), axes=(-2, -1), state_dtype="int8")
    if with_optax:  # A checkpoint may hold this state, and is then converted.
        last_two = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
        each = lambda params: jax.tree.map(lambda _: last_two, params)
        muon = optax.contrib.muon(schedule(args.rate), muon_weight_dimension_numbers=each)
        muon = optx.compact(muon, mu="int8")
    adam_rate = schedule(args.rate / 4)
    for_matrices = muon if args.optimizer == "muon" else optx.soap(adam_rate, axes=(-2, -1))
    groups = {args.optimizer: for_matrices, "adamw": optx.adamw(adam_rate)}
    labels = optx.by_path({"layers/*/kernel": args.optimizer}, default="adamw")
    return optx.chain(
        optx.skip_spikes(), optx.clip_by_global_norm(1.0), optx.partition(groups, labels)
    )


def trainer(args, loss_fn, mesh, with_optax=False):
    """The pair `init, step`. With local steps, `step` takes a stack of batches for a round."""
    tx, options = transform(args, with_optax), {"donate": True, "patience": runs.PATIENCE}
    if every := args.local_steps:
        sparse = {"sparsity": (1 - 1 / 32,), "wire": "packed", "min_size": 4096}
        send = optx.dgc(momentum=0, residual_decay=0.95, axis_name="data", **sparse)
        outer = optx.chain(send, optx.sgd(1.4))
        return optx.local_steps(loss_fn, tx, outer, mesh, every=every, axis_name="data", **options)
    return optx.train_step(loss_fn, tx, micro_batches=args.micro_batches, **options)


def batch_at(args, mesh, training, i):
    """The batch of step `i`, or with local steps the stack of batches for the round from there."""
    passages = lambda n: runs.passages(training, args, n, (args.batch,))
    if args.local_steps:
        return np.stack([passages(n) for n in range(i, i + args.local_steps)])
    return jax.device_put(passages(i), jax.NamedSharding(mesh, jax.P("data")))


def cross_entropy(model, batch):
    logits = model(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def train(args, mesh, training, held_out):
    print("{data} workers of {model} devices each.".format(**mesh.shape))
    with jax.set_mesh(mesh):
        model = llama.Llama(args.layers, args.heads * llama.HEAD, nnx.Rngs(0))
    loss_fn, every = optx.amp.auto_cast(cross_entropy), args.local_steps or 1
    (init, step), evaluate = trainer(args, loss_fn, mesh), jax.jit(loss_fn)

    def start(saved_keys):
        with_optax = "inner_states" in saved_keys  # Only optax has a field of that name.
        return nnx.state(model), (trainer(args, loss_fn, mesh, True)[0] if with_optax else init)(
            model
        )

    workers, layout = args.local_steps and mesh.shape["data"], jax.eval_shape(init, model)
    with checkpoints.resumed(args, start, workers) as (done, (weights, state), save):
        nnx.update(model, weights)
        loss_log.drop_unfinished_line(args.out)
        shapes = lambda tree: jax.tree.flatten(jax.tree.map(np.size, tree))
        if shapes(state) != shapes(layout):
            state = optx.convert_state(state, init, model, same_rule=True)
        print(f"Held-out loss at step {done}: {evaluate(model, held_out):.4f}", flush=True)
        if done < args.steps and not args.local_steps:  # A checkup looks at one step, not a round.
            found = optx.checkup(step, model, state, batch_at(args, mesh, training, done))
            print(found.summary, flush=True)
        with tqdm(initial=done, total=args.steps, unit="step") as progress:
            for i in range(done, args.steps, every):
                model, state, losses = step(model, state, batch_at(args, mesh, training, i))
                losses, found = np.ravel(losses), jax.device_get(optx.metrics(init, state))
                progress.update(every)
                progress.set_postfix_str(
                    f"loss {losses[-1]:.3f}, norm {found['grad_norm']:.2f}, "
                    f"AdamW's rate {found['learning_rate/adamw']:.1e}, skipped {found['skipped']}"
                )
                loss_log.append(args.out, enumerate(losses, i + 1))
                save(i + every, (nnx.state(model), state))

    print(f"Held-out loss at step {args.steps}: {evaluate(model, held_out):.4f}")
    print(optx.explain(state, model))


def main(argv=None):
    args = parse(argv)
    mesh = mesh_for(args)
    pieces = text_file.read_pieces(args.text) if args.text else ["\n".join(topics.values())]
    checkpoints.check_path(args.out)
    text = tokens.from_bytes(pieces)
    training, held_out = runs.split(args, text, most=64)

    names = "steps", "batch", "length", "layers", "heads", "optimizer", "rate", "local_steps"
    run = {name: getattr(args, name) for name in names} | {"text": tokens.digest(text)}
    inputs, outputs = [args.text] if args.text else [], ["checkpoints", loss_log.LOG, loss_log.PLOT]
    with out_folder.claim(args.out, run, inputs, outputs), runs.exiting_on_error():
        train(args, mesh, training, held_out)
        loss_log.plot(args.out)


if __name__ == "__main__":
    if jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", 4)
    main()
