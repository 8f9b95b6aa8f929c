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
from examples import gpt2, runs
from examples.text_file import read_text


def parse(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, runs.positive(int)
    add("text", type=Path, help="a text file, in UTF-8 or UTF-16")
    add("--out", type=Path, default=Path("out/finetune"), help="for checkpoints and the result")
    add("--model", default="distilbert/distilgpt2", help="a GPT-2 model's hub name or folder")
    add("--steps", type=count, default=100, help="steps in all, of --accumulate micro-batches each")
    add("--accumulate", type=count, default=4, help="micro-batches in an update")
    add("--batch", type=count, default=1, help="passages in a micro-batch")
    add("--length", type=count, default=128, help="tokens in a passage")
    add("--rate", type=runs.positive(float), default=5e-5, help="the learning rate")
    add("--save-every", type=count, default=20, help="steps between checkpoints")
    return parser.parse_args(argv)


def prepare(args):
    """The model, and the text as tokens to train on and as held-out passages."""
    text = read_text(args.text)
    try:
        params, config, tokenizer = gpt2.load(args.model)
    except OSError as error:
        raise ValueError(f"Cannot load the model {args.model}: {error}") from None
    if args.length > config["n_positions"]:
        raise ValueError(f"--length must be {config['n_positions']} at most for this model.")
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    split = runs.split(args, tokens, most=8)
    runs.claim_folder(args, ("model", "accumulate", "batch", "length", "rate"), tokens)
    return params, config, *split


def transform(args):
    warm = lambda count: args.rate * jax.numpy.minimum((count + 1) / 10, 1)
    matrices = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    adamw = optx.adamw(warm, mask=matrices, state_dtype="int8")
    update = optx.chain(optx.clip_by_global_norm(1.0), adamw)
    return optx.amp.master_weights(optx.accumulate(update, args.accumulate), extra_bits=8)


def main(argv=None):
    args = parse(argv)
    try:
        params, config, tokens, held_out = prepare(args)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    params, tx = optx.amp.decorate(params, transform(args), level="O2", dtype="bfloat16")
    state = tx.init(params)
    loss_fn = optx.amp.auto_cast(functools.partial(gpt2.loss, config=config), dtype="bfloat16")
    evaluate = jax.jit(loss_fn)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def micro_step(params, state, batch):
        loss, grads = optx.amp.value_and_grad(loss_fn, state)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optx.apply_updates(params, updates), state, loss

    with runs.checkpoints(args, (params, state)) as (done, (params, state), save):
        print(f"Held-out loss at step {done}: {evaluate(params, held_out):.4f}", flush=True)

        progress = trange(done, args.steps, initial=done, total=args.steps, unit="step")
        for step in progress:
            losses = []
            for batch in runs.passages(tokens, args, step, (args.accumulate, args.batch)):
                params, state, loss = micro_step(params, state, batch)
                losses.append(loss)
            progress.set_postfix_str(f"loss {np.mean(losses):.3f}")
            save(step + 1, (params, state))

    print(f"Held-out loss at step {args.steps}: {evaluate(params, held_out):.4f}")
    print(optx.explain(state, params))
    gpt2.save(optx.amp.master_params(state, params), args.model, args.out / "model")
    print(f"Saved the float32 model to {args.out / 'model'}")


if __name__ == "__main__":
    main()
