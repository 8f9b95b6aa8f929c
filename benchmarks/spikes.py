"""Loss spikes: what the gate saves a language model on corrupted text, and its false alarms."""

import jax
import numpy as np

import optx
from benchmarks import models
from benchmarks.harness import main, print_table

STEPS, SEEDS, CORRUPT_SHARE = 2000, range(3), 0.01
DEFENCES = {
    "No gate": (),
    "Global clip at 1": (optx.clip_by_global_norm(1.0),),
    "skip_spikes()": (optx.skip_spikes(),),
    'skip_spikes(on="loss")': (optx.skip_spikes(on="loss"),),
}


def repeated_character(rng, shape):
    """Each batch is one printable character throughout, like padding or a ruled line."""
    return np.broadcast_to(rng.integers(ord(" "), ord("~") + 1, (shape[0], 1, 1)), shape)


def random_bytes(rng, shape):
    """Uniform noise, like a binary file that was read as text."""
    return rng.integers(models.VOCABULARY, size=shape)


CORRUPTIONS = {
    "Clean": None,
    "Repeated character": repeated_character,
    "Random bytes": random_bytes,
}


def corrupted(batches, corruption, seed):
    """The batches with some replaced, and a mask of those. They may fall on any step."""
    rng, is_corrupt = np.random.default_rng([seed, 1]), np.zeros(STEPS, bool)
    if corruption is None:
        return batches, is_corrupt
    is_corrupt[rng.choice(STEPS, round(CORRUPT_SHARE * STEPS), replace=False)] = True
    tokens, labels = (x.copy() for x in batches)
    rows = corruption(rng, (is_corrupt.sum(), tokens.shape[1], tokens.shape[2] + 1))
    tokens[is_corrupt], labels[is_corrupt] = rows[..., :-1], rows[..., 1:]
    return (tokens, labels), is_corrupt


def trainer(stages):
    """A function that returns the trained parameters, and whether each step was skipped."""
    tx = optx.chain(*stages, optx.adamw(optx.warmup_cosine(3e-3, 100, STEPS)))

    def body(carry, batch):
        params, state = carry
        loss, grads = jax.value_and_grad(models.transformer_loss)(params, batch)
        updates, state = tx.update(grads, state, params, loss=loss)
        return (optx.apply_updates(params, updates), state), ~optx.report(state).finite

    @jax.jit
    def train(params, batches):
        (params, _), skipped = jax.lax.scan(body, (params, tx.init(params)), batches)
        return params, skipped

    return train


def quality():
    """Every run of a seed starts from the same parameters, and has the same good batches."""
    order = np.random.default_rng(0).permutation(len(models.characters(32)[0]))
    prose = [x[order] for x in models.characters(32)]
    held_out, seen = [x[:512] for x in prose], [x[512:] for x in prose]
    trainers = {name: trainer(stages) for name, stages in DEFENCES.items()}
    evaluate = jax.jit(models.transformer_loss)

    def run(train, corruption, seed):
        clean = models.batches(seen, size=8, steps=STEPS, seed=seed)
        batches, is_corrupt = corrupted(clean, corruption, seed)
        params, skipped = train(models.init_transformer(jax.random.key(seed)), batches)
        return evaluate(params, held_out), skipped, is_corrupt

    count = lambda skipped, among: f"{skipped[among].sum()} of {among.sum()}"
    clean_loss = {}
    for title, corruption in CORRUPTIONS.items():
        rows = []
        for name, train in trainers.items():
            runs = (run(train, corruption, seed) for seed in SEEDS)
            losses, skipped, is_corrupt = map(np.array, zip(*runs, strict=True))
            clean_loss.setdefault(name, losses.mean())
            baselines = clean_loss["No gate"], clean_loss[name]
            excess = (f"{losses.mean() / baseline - 1:+.2%}" for baseline in baselines)
            counts = count(skipped, is_corrupt), count(skipped, ~is_corrupt)
            rows.append((name, ", ".join(f"{x:.4f}" for x in losses), *excess, *counts))
        header = (
            "Defence",
            "Held-out loss, three seeds",
            "Mean against clean, no gate",
            "Against clean, same defence",
            "Corrupt batches skipped",
            "Good batches skipped",
        )
        print_table(f"{title}, {STEPS} steps", header, rows)


def noise(rng, shape, spread=0.1):
    return np.exp(spread * rng.standard_normal(shape))


# Each gives gradient norms without a spike, for an array of step numbers with a row for each run.
CLEAN = {
    "Normal, 10%": lambda rng, t: rng.normal(1, 0.1, t.shape),
    "Size of one normal number": lambda rng, t: abs(rng.standard_normal(t.shape)),
    "Exponential": lambda rng, t: rng.exponential(size=t.shape),
    "Log-normal, sigma 0.5": lambda rng, t: noise(rng, t.shape, 0.5),
    "Student's t, 5 degrees, 10%": lambda rng, t: abs(1 + 0.1 * rng.standard_t(5, t.shape)),
    "Falling as 1 / step": lambda rng, t: (1 + 50 / (t + 1)) * noise(rng, t.shape),
    "Rising from 0 for 100 steps": lambda rng, t: np.minimum(t + 1, 100) * noise(rng, t.shape),
    "Rising as a square": lambda rng, t: (1 + np.minimum(t / 30, 3) ** 2) * noise(rng, t.shape),
    "Log-normal, sigma 1": lambda rng, t: noise(rng, t.shape, 1.0),
}


def clean_vetoes(runs, steps):
    """For each shape of `CLEAN`, which steps of which runs `skip_spikes()` vetoes."""
    tx = optx.chain(optx.skip_spikes())

    def body(state, norm):
        _, state = tx.update(norm, state)
        return state, ~optx.report(state).finite

    vetoes = jax.jit(jax.vmap(lambda norms: jax.lax.scan(body, tx.init(0.0), norms)[1]))
    rng, t = np.random.default_rng(0), np.broadcast_to(np.arange(steps), (runs, steps))
    return {name: np.asarray(vetoes(np.float32(draw(rng, t)))) for name, draw in CLEAN.items()}


def false_alarms():
    lengths = 20, 64, 200, 1000
    rows = [
        (name, *(f"{vetoed[:, :n].mean():.3%}" for n in lengths))
        for name, vetoed in clean_vetoes(500, max(lengths)).items()
    ]
    header = "Norms", *(f"First {n} steps" for n in lengths)
    print_table("Share of clean steps vetoed, over 500 runs", header, rows)


if __name__ == "__main__":
    main(__doc__, [quality, false_alarms])
