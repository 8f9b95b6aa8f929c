"""Fine-tune distilgpt2 on a text file, in bfloat16 with compact optimizer state.

Run the same command again to resume from the last checkpoint, or with more --steps to go on.
"""

import argparse
import functools
import sys
from pathlib import Path

import jax
import numpy as np
from tqdm import trange

import optx
from examples import checkpoints, gpt2, gpt2_files, out_folder, runs, text_file, tokens


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, runs.positive(int)
    add("text", type=Path, help=text_file.HELP)
    add("--out", type=Path, default=Path("out/finetune"), help="for checkpoints and the result")
    add("--model", default=gpt2_files.DEFAULT, help="a GPT-2 model's hub name or folder")
    add("--steps", type=count, default=100, help="steps in all, of --accumulate micro-batches each")
    add("--accumulate", type=count, default=4, help="micro-batches in an update")
    add("--batch", type=count, default=1, help="passages in a micro-batch")
    add("--length", type=count, default=128, help="tokens in a passage")
    add("--rate", type=runs.positive(float), default=5e-5, help="the learning rate")
    add("--save-every", type=count, default=20, help="steps between checkpoints")
    return parser.parse_args(argv)


def transform(args):
    warm = lambda count: args.rate * jax.numpy.minimum((count + 1) / 10, 1)
    matrices = optx.by_path({"*/bias": False, "*ln_*": False}, default=True)  # ln_ is a LayerNorm.
    adamw = optx.adamw(warm, mask=matrices, state_dtype="int8")
    update = optx.chain(optx.clip_by_global_norm(1.0), adamw)
    return optx.amp.master_weights(optx.accumulate(update, args.accumulate), extra_bits=8)


def train(args, model, run, training, held_out):
    """Train up to step `args.steps`, and return the float32 weights."""
    params, tx = optx.amp.decorate(model.params, transform(args), level="O2", dtype="bfloat16")
    loss_fn = optx.amp.auto_cast(functools.partial(gpt2.loss, config=model.config))
    init, micro_step = optx.train_step(loss_fn, tx, patience=runs.PATIENCE)
    start, evaluate = (params, init(params)), jax.jit(loss_fn)

    with checkpoints.resumed(args, lambda _: start) as (done, (params, state), save):
        if not done and (args.out / "model").exists():
            sys.exit(
                f"{args.out} holds a trained model but no checkpoint to go on from, so this run "
                "would replace that model. Name another --out."
            )
        # The checkpoint fits this model, so an older run.json can now gain the model's identity.
        out_folder.record(args.out, run)
        print(f"Held-out loss at step {done}: {evaluate(params, held_out):.4f}", flush=True)
        if done < args.steps:
            batch = runs.passages(training, args, done, (args.batch,))
            print(optx.checkup(micro_step, params, state, batch).summary, flush=True)

        progress = trange(done, args.steps, initial=done, total=args.steps, unit="step")
        for step in progress:
            losses = []
            for batch in runs.passages(training, args, step, (args.accumulate, args.batch)):
                params, state, loss = micro_step(params, state, batch)
                losses.append(loss)
            progress.set_postfix_str(f"loss {np.mean(losses):.3f}")
            save(step + 1, (params, state))

    print(f"Held-out loss at step {args.steps}: {evaluate(params, held_out):.4f}")
    print(optx.explain(state, params))
    return optx.amp.master_params(state, params)


def main(argv=None):
    args = parse(argv)
    pieces = text_file.read_pieces(args.text)
    checkpoints.check_path(args.out)
    model = gpt2_files.load(args.model)
    if args.length > model.config["n_positions"]:
        sys.exit(f"--length must be {model.config['n_positions']} at most for this model.")
    text = tokens.from_tokenizer(pieces, model.tokenizer, vocabulary=len(model.params["wte"]))
    training, held_out = runs.split(args, text, most=8)

    run = {name: getattr(args, name) for name in ("model", "accumulate", "batch", "length", "rate")}
    run |= {"text": tokens.digest(text)} | gpt2_files.identity(model)
    inputs = [args.text, model.paths["config.json"].parent, *model.paths.values()]
    with out_folder.claim(args.out, run, inputs, ["checkpoints", "model"]), runs.exiting_on_error():
        gpt2_files.save(train(args, model, run, training, held_out), model, args.out / "model")
    print(f"Saved the float32 model to {args.out / 'model'}")


if __name__ == "__main__":
    main()
