import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import assert_close


def test_piecewise_constant_switches_at_each_boundary():
    schedule = optx.piecewise_constant([3, 6], [1, 0.5, 0.25])
    expected = [1] * 3 + [0.5] * 3 + [0.25] * 2
    assert [schedule(count) for count in range(8)] == expected
    assert jax.jit(schedule)(jnp.arange(8)).tolist() == expected


def test_a_boundary_beyond_float32s_integers_is_exact():
    schedule = optx.piecewise_constant([2**30 + 1], [1, 2])
    assert [schedule(jnp.int32(2**30 + i)) for i in (0, 1)] == [1, 2]


@pytest.mark.lenient
@pytest.mark.parametrize(("warmup", "end"), [(0, 0.0), (10, 0.0), (10, 0.05)])
def test_warmup_cosine_agrees_with_optax(warmup, end):
    counts = np.array([*range(60), 2**31 - 1], np.int32)
    theirs = optax.warmup_cosine_decay_schedule(0, 0.5, warmup, 50, end)
    assert_close(jax.jit(optx.warmup_cosine(0.5, warmup, 50, end))(counts), theirs(counts))


@pytest.mark.parametrize(("warmup", "first"), [(0, 0.5), (1, 0), (10, 0)])
def test_warmup_cosine_is_zero_before_it_starts(warmup, first):
    schedule = optx.warmup_cosine(0.5, warmup, 50, end=0.1)
    rates = jax.jit(schedule)(np.array([-(2**31), -500, -1, 0], np.int32))
    assert [*rates.tolist(), schedule(-0.5)] == [0, 0, 0, first, 0]
    assert not np.signbit(rates).any()
