"""The dynamic loss scale with and without its rebound, under bad batches and real overflows."""

import jax
import jax.numpy as jnp
import numpy as np

import optx
from benchmarks import models
from benchmarks.harness import main, print_table
from optx import amp

RULES = {"rebound=False": {"rebound": False}, "Default": {}}


def simulator(**settings):
    """A function from runs of steps to the scale after each step, and whether it was skipped.

    A step overflows if the scale is above its limit. A limit of 0 stands for a bad batch.
    """
    tx = optx.chain(amp.dynamic_loss_scale(**settings))

    def body(state, limit):
        _, state = tx.update(jnp.where(optx.report(state).loss_scale > limit, jnp.nan, 1.0), state)
        return state, (optx.report(state).loss_scale, ~optx.report(state).finite)

    run = jax.jit(jax.vmap(lambda limits: jax.lax.scan(body, tx.init(0.0), limits)[1]))
    return lambda limits: jax.device_get(run(np.float32(limits)))


def with_bad_batches(rng, limits, one_in):
    return np.where(rng.random(limits.shape) < 1 / one_in, 0, limits)


def log_normal(rng, shape, median, sigma):
    return median * np.exp(sigma * rng.standard_normal(shape))


def bad_batches(one_in):
    return lambda rng, shape: with_bad_batches(rng, np.full(shape, np.inf), one_in)


def drifting(start, end):
    return lambda rng, shape: log_normal(rng, shape, np.geomspace(start, end, shape[1])[None], 0.5)


def mixed(median, sigma):
    return lambda rng, shape: with_bad_batches(rng, log_normal(rng, shape, median, sigma), 200)


# Each gives the largest scale that every step of every run can bear. The scale starts at 2**16.
BAD_BATCHES = {f"One bad batch in {n}": bad_batches(n) for n in (200, 100, 50)}
OVERFLOWS = {
    "Limit 2^15, sigma 0.1": lambda rng, shape: log_normal(rng, shape, 2**15, 0.1),
    "Limit 2^3, sigma 0.1": lambda rng, shape: log_normal(rng, shape, 2**3, 0.1),
    "Limit 2^14, sigma 1": lambda rng, shape: log_normal(rng, shape, 2**14, 1),
    "Limit 2^16, sigma 2": lambda rng, shape: log_normal(rng, shape, 2**16, 2),
    "Limit 2^18 over a Pareto size of index 1": lambda rng, shape: 2**18 * rng.random(shape),
    "Limit falls from 2^17 to 2^5": drifting(2**17, 2**5),
    "Limit rises from 2^12 to 2^22": drifting(2**12, 2**22),
    "Limit 2^12, sigma 0.1, and one bad batch in 200": mixed(2**12, 0.1),
    "Limit 2^16, sigma 1, and one bad batch in 200": mixed(2**16, 1),
}


def simulated(runs=40, steps=20_000):
    simulators, rows = [simulator(**settings) for settings in RULES.values()], []
    for name, draw in (BAD_BATCHES | OVERFLOWS).items():
        limits, row = draw(np.random.default_rng(0), (runs, steps)), [name]
        for scales, skipped in (simulate(limits) for simulate in simulators):
            medians, shares = np.log2(np.median(scales, 1)), skipped.mean(1)
            row.append(f"{np.median(medians):.0f} ({medians.min():.0f})")
            row.append(f"{shares.mean():.2%} ({shares.max():.2%})")
        rows.append(row)
    columns = "log2 of the median scale (lowest run)", "skipped (worst run)"
    header = "Steps", *(f"{rule}: {column}" for rule in RULES for column in columns)
    print_table(f"{runs} runs of {steps} steps", header, rows)


def training(steps=4000):
    """A float16 transformer, whose loss is multiplied by NaN in the bad batches."""
    order = np.random.default_rng(0).permutation(len(models.characters(32)[0]))
    prose = [x[order] for x in models.characters(32)]
    held_out, seen = [x[:512] for x in prose], [x[512:] for x in prose]
    in_half = amp.auto_cast(models.transformer_loss, dtype="float16")

    def trainer(settings):
        rate = optx.warmup_cosine(3e-3, 100, steps)
        tx = optx.chain(amp.dynamic_loss_scale(**settings), optx.adamw(rate))

        def body(carry, inputs):
            (params, state), (batch, factor) = carry, inputs
            _, grads = amp.value_and_grad(lambda p: factor * in_half(p, batch), state)(params)
            updates, state = tx.update(grads, state, params)
            return (optx.apply_updates(params, updates), state), optx.report(state)

        return jax.jit(lambda params, inputs: jax.lax.scan(body, (params, tx.init(params)), inputs))

    trainers, rows = {rule: trainer(settings) for rule, settings in RULES.items()}, []
    for title, share in {"None": 0, "One in 200": 1 / 200}.items():
        for rule, train in trainers.items():
            is_bad = np.random.default_rng(1).random(steps) < share
            batches = models.batches(seen, size=8, steps=steps, seed=0)
            inputs = batches, np.float32(np.where(is_bad, np.nan, 1))
            (params, _), reports = train(models.init_transformer(jax.random.key(0)), inputs)
            loss, lost = (
                models.transformer_loss(params, held_out),
                reports.skipped[-1] - is_bad.sum(),
            )
            rows.append((title, rule, f"{loss:.4f}", f"{reports.loss_scale[-1]:.0f}", lost))
    header = "Bad batches", "Rule", "Held-out loss", "Last scale", "Good batches skipped"
    print_table(f"{steps} steps in float16", header, rows)


if __name__ == "__main__":
    main(__doc__, [simulated, training])
