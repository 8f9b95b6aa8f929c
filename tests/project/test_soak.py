"""Thousands of jitted steps with overflows, from a fresh state and from counters near 2^31."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx

TOP = 2**31 - 1
RATE, B1, B2, PSI = 2e-3, 0.9, 0.999, 0.004


class Formula:
    """NAdam for one number in Python floats, with a count that never stops."""

    def __init__(self, count):
        self.t, self.m, self.v, self.product = count, 0.0, 0.0, float(count == 0)

    def update(self, g):
        self.t += 1
        now, then = (B1 * (1 - 0.96 ** (PSI * t) / 2) for t in (self.t, self.t + 1))
        self.m, self.v = B1 * self.m + (1 - B1) * g, B2 * self.v + (1 - B2) * g * g
        self.product *= now
        top = then * self.m / (1 - self.product * then) + (1 - now) * g / (1 - self.product)
        return -RATE * top / (math.sqrt(self.v / (1 - B2**self.t)) + 1e-8)


def started_at(state, count):
    """The state as after `count` good steps and as many skips, bar the moments."""
    at = lambda: jnp.int32(count)
    nadam = state.inner[1]._replace(count=at(), mu_product=jnp.float32(count == 0))
    record = state.record._replace(steps=at(), skipped=at())
    return state._replace(record=record, inner=(state.inner[0], nadam))


@pytest.mark.full
@pytest.mark.parametrize("start", [0, TOP - 10])
def test_no_counter_wraps_and_nadam_follows_its_formula(start):
    tx = optx.chain(optx.amp.dynamic_loss_scale(growth_interval=50), optx.nadam(RATE))

    @jax.jit(donate_argnums=0)
    def step(state, g):
        return tx.update(optx.amp.scale_loss(g, state), state)

    rng = np.random.default_rng(0)
    gradients = rng.normal(size=6000).astype(np.float32)
    gradients[rng.random(len(gradients)) < 0.02] = np.inf
    state, formula = started_at(tx.init(np.float32(0)), start), Formula(start)
    for g in gradients:
        update, state = step(state, g)
        expected = formula.update(float(g)) if np.isfinite(g) else 0.0
        assert abs(float(update) - expected) < 1e-3 * RATE

    skips = int(np.isinf(gradients).sum())
    assert skips > 50
    report, good = optx.report(state), min(start + len(gradients) - skips, TOP)
    assert int(report.steps) == int(state.inner[1].count) == good
    assert int(report.skipped) == min(start + skips, TOP)
