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
    """A function from runs of steps to the scale of each step, and whether it was skipped.

    A step overflows if the scale is above its limit. A limit of 0 stands for a bad batch. The norm
    of the true gradients is `norms`.
    """
    tx = optx.chain(amp.dynamic_loss_scale(**settings))

    def body(state, inputs):
        (limit, norm), scale = inputs, optx.report(state).loss_scale
        _, state = tx.update(jnp.where(scale > limit, jnp.nan, scale * norm), state)
        return state, (scale, ~optx.report(state).finite)

    run = jax.jit(jax.vmap(lambda *inputs: jax.lax.scan(body, tx.init(0.0), inputs)[1]))
    return lambda limits, norms=1: jax.device_get(
        run(*np.float32(np.broadcast_arrays(limits, norms)))
    )


def with_heavy_batches(rng, shape, size, one_in, is_regular, norm=1):
    """The limits and norms of runs in which some good batches have far larger gradients.

    The largest value of the backward pass is taken to be as large as the whole norm, or larger.
    """
    turn = np.arange(shape[1])[None] % one_in if is_regular else rng.integers(one_in, size=shape)
    largest = np.where(turn == one_in - 1, size, 1) * log_normal(rng, shape, 1, 0.1)
    return 65504 / largest, norm * largest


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
    simulators, shape = [simulator(**settings) for settings in RULES.values()], (runs, steps)

    def table(title, cases, figure):
        rows = (
            (name, *(figure(*run(*case), case[1]) for run in simulators)) for name, case in cases
        )
        print_table(f"{title}, in {runs} runs of {steps} steps", ("Steps", *RULES), rows)

    def median_norm(scales, skipped, norms):
        medians = np.median(scales * norms, 1)
        return f"{np.median(medians):.3g} ({medians.min():.3g})"

    def heavy_taken(scales, skipped, norms):
        shares = (~skipped & (norms > 10)).sum(1) / (norms > 10).sum(1)
        return f"{shares.mean():.0%} ({shares.min():.0%})"

    share_skipped = lambda _, skipped, __: f"{skipped.mean():.2%} ({skipped.mean(1).max():.2%})"
    rng = lambda: np.random.default_rng(0)
    bad = (
        (f"{name}, norm {norm:g}", (draw(rng(), shape), norm))
        for name, draw in BAD_BATCHES.items()
        for norm in (1, 0.01, 1e-4)
    )
    heavy = (
        (f"One in {n}, {size} times as large, {how}", with_heavy_batches(rng(), shape, size, n, on))
        for n in (50, 70, 200)
        for size in (40, 400)
        for how, on in {"regular": True, "random": False}.items()
    )
    real = (
        (f"{name}, norm {norm:g}", (draw(rng(), shape), norm))
        for name, draw in OVERFLOWS.items()
        for norm in (1, 1e-6)
    )
    table("The median norm of the scaled gradients (lowest run)", bad, median_norm)
    table("The heavy batches that are taken (worst run)", heavy, heavy_taken)
    table("The steps that are skipped (worst run)", real, share_skipped)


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
