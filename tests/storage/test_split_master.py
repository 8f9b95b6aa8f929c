"""Master weights kept as an integer remainder."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp
from tests.helpers import HALF, assert_close, assert_same_bits, run, step_fn

FORMATS = pytest.mark.parametrize(("dtype", "bits"), list(itertools.product(HALF, [16, 8])))


def ulp(x, dtype):
    info = jnp.finfo(dtype)
    size = np.maximum(abs(np.asarray(x).astype(float)), float(info.tiny))
    return 2 ** (np.floor(np.log2(size)) - info.nmant)


def split_sgd(bits):
    return amp.master_weights(optx.sgd(1), extra_bits=bits)


@pytest.mark.sweep
@FORMATS
def test_each_step_lands_close_to_the_true_sum(dtype, bits):
    rng, n = np.random.default_rng(0), 20000
    draw = lambda low: (10 ** rng.uniform(low, 1, n) * rng.choice([-1, 1], n)).astype(np.float32)
    params = jnp.asarray(draw(-9), dtype).at[:3].set(jnp.array([0, 1, -2], dtype))
    tx, units = split_sgd(bits), 2 if bits == 8 else 1  # 8 bits step over the tie.
    state, step = tx.init(params), jax.jit(step_fn(tx))
    for _ in range(20):
        before, grads = np.asarray(amp.master_params(state, params), float), draw(-12)
        params, state = step(params, state, grads)
        true, master = before - grads, np.asarray(amp.master_params(state, params), float)
        assert state.master.dtype == f"int{bits}"
        rounding = 2 * ulp(np.maximum(abs(before), abs(true)), jnp.float32)
        assert (abs(master - true) <= units * ulp(params, dtype) / 2**bits + rounding).all()
        # As the manual gives the format.
        r, p = np.asarray(state.master, float), np.asarray(params)
        gap = np.nextafter(p, np.copysign(np.inf, r).astype(dtype)).astype(float) - p.astype(float)
        offset = abs(r) * gap / 2**bits
        assert_close(master, np.asarray(params).astype(float) + offset, rtol=2**-24, atol=0)


def test_bfloat16_with_16_bits_holds_a_float32_to_one_ulp():
    rng = np.random.default_rng(0)
    params = jnp.bfloat16(rng.normal(size=50000))
    grads = np.float32(params) * rng.uniform(-0.5, 0.5, 50000).astype(np.float32)
    expected = np.asarray(params, np.float32) - grads
    params, state = run(split_sgd(16), params, [grads])
    assert_same_bits(params, expected.astype(jnp.bfloat16))
    assert (abs(amp.master_params(state, params) - expected) <= ulp(expected, jnp.float32)).all()


@pytest.mark.sweep
@FORMATS
def test_a_tie_saturates_instead_of_wrapping(dtype, bits):
    half_ulp = float(jnp.finfo(dtype).eps) / 2
    grads = jnp.array([-half_ulp, half_ulp])
    params, state = run(split_sgd(bits), jnp.full(2, 1.5, dtype), [grads])
    assert abs(state.master).tolist() == [2 ** (bits - 1) - 1] * 2
    error = amp.master_params(state, params) - (1.5 - grads)
    assert (abs(error) <= 2 * half_ulp / 2**bits).all()


@pytest.mark.sweep
@FORMATS
@pytest.mark.parametrize("size", [1e-4, 1e-6])
def test_small_updates_add_up(dtype, bits, size):
    params, state = run(split_sgd(bits), jnp.ones(1000, dtype), [jnp.full(1000, size)] * 1000)
    moved = 1 - np.asarray(amp.master_params(state, params), float)
    assert_close(moved.mean(), 1000 * size, rtol=0.02)  # float32 itself is 1.3% off at 1e-6.
    assert abs(moved - 1000 * size).max() < 1e-3
    assert (
        abs(np.asarray(params).astype(float) - (1 - moved)).max() <= float(jnp.finfo(dtype).eps) / 2
    )


@pytest.mark.sweep
@FORMATS
def test_a_loaded_value_is_off_by_half_a_unit_at_most(dtype, bits):
    tx, grads = split_sgd(bits), jnp.linspace(-0.01, 0.01, 99)
    _, state = run(tx, jnp.ones(99, dtype), [grads])
    for value in (5, 0):
        loaded = jnp.full(99, value, dtype)
        params, after = run(tx, loaded, [jnp.zeros(99)], state)
        assert (params == loaded).all()
        assert (abs(amp.master_params(after, params) - value) <= ulp(value, dtype) / 2).all()


@pytest.mark.parametrize("bits", [0, 4, 32, "16", True])
def test_other_widths_are_refused(bits):
    with pytest.raises(ValueError, match=f"extra_bits must be None, 16 or 8, got {bits!r}"):
        split_sgd(bits)


@pytest.mark.parametrize(("made", "used"), list(itertools.permutations([None, 16, 8], 2)))
def test_a_state_of_another_width_is_refused(made, used):
    w = jnp.ones(2, jnp.bfloat16)
    found, wanted = ({None: "float32"}.get(bits, f"int{bits}") for bits in (made, used))
    message = f"master is {found}.* would give {wanted}.*another extra_bits"
    with pytest.raises(ValueError, match=message):
        split_sgd(used).update(w, split_sgd(made).init(w), w)
