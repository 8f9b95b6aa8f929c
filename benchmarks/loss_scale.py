"""The dynamic loss scale with and without its rebound, under bad batches and real overflows."""

import jax
import jax.numpy as jnp
import numpy as np

import optx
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


if __name__ == "__main__":
    main(__doc__, [simulated])
