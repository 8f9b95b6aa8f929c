"""Half-precision weights learn without master weights, and never round to inf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests.helpers import HALF, assert_close, assert_same_bits, first_update, run, step_fn
from tests.laws import hosts
from tests.workers import mesh_of

pytestmark = pytest.mark.lenient
ONES = jnp.ones((64, 64), jnp.bfloat16)
mean = lambda x: np.asarray(x, float).mean()


@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optax.adam(1e-3)),
        optx.adam(1e-3),
        optx.chain(optx.adam(1e-3)),
        optx.chain(optx.scale_by_adam(), optx.scale(-1e-3)),
        optx.chain(optax.masked(optx.adam(1e-3), True)),
        optax.chain(optax.clip(1.0), optx.adam(1e-3)),
        optx.accumulate(optx.sgd(2e-3), 2),
        optx.partition({0: optx.sgd(1e-3), 1: optx.freeze()}, 0),
        optx.compact(optx.adam(1e-3), mu="bfloat16"),
        optx.chain(optax.scale_by_adam(), optx.scale_by_learning_rate(1e-3)),
        optx.chain(optax.inject_hyperparams(optax.adam)(1e-3)),
        optx.chain(optax.masked(optax.inject_hyperparams(optax.adam)(1e-3), True)),
        optx.chain(optx.accumulate(optx.sgd(2e-3), 2)),
        amp.decorate(ONES, optax.adam(1e-3), level="O2", master_weights=False)[1],
    ],
)
def test_updates_below_the_gap_add_up(tx):
    assert mean(run(tx, ONES, [ONES] * 100)[0]) == pytest.approx(0.9, abs=2e-3)


def added_by_hand(param, update):
    return (param.astype("f") + update).astype(param.dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [*HALF, jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("apply", [optx.apply_updates, added_by_hand])
def test_a_sum_goes_to_one_of_its_two_neighbours_without_bias(dtype, apply):
    info, rng = jnp.finfo(dtype), np.random.default_rng(0)
    # Powers of two, across which the gap changes, subnormals, and both signs.
    start = np.array([1, 1, -1, 0, 3, 0.3, max(float(info.tiny), 1e-30), -100]).astype(dtype)
    wide = start.astype(float)
    update = np.float32(rng.uniform(0.1, 2, 8) * float(info.eps) * np.maximum(abs(wide), wide[6]))
    update *= np.float32([1, -1, 1, -1, 1, -1, -1, 1])
    params, grads = np.tile(start, (20_000, 1)), np.tile(-update, (20_000, 1))
    results = np.asarray(apply(params, first_update(optx.chain(optx.sgd(1.0)), grads, params)))
    for column, exact in zip(results.T, wide + update, strict=True):
        low, high = column.min(), column.max()
        assert np.nextafter(low, high) == high
        assert float(low) <= exact <= float(high)
        assert abs(mean(column) - exact) < 0.015 * (float(high) - float(low))


def test_a_zero_update_and_an_infinite_weight_keep_their_bits():
    params = jnp.array([-0.0, 1e-40, -np.inf, 0.3], jnp.bfloat16)
    assert_same_bits(run(optx.chain(optx.sgd(1.0)), params, [jnp.float32([0, 0, 1, 0])])[0], params)


@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optx.clip_by_value(-1e-3, 1e-3)),
        optx.chain(amp.static_loss_scale(1000), optx.clip_by_global_norm(1.0), optx.trace(0.5)),
        optx.scale(1e-3),
    ],
)
def test_a_result_that_is_no_update_gets_no_noise(tx):
    assert_close(first_update(tx, ONES), np.full(ONES.shape, 1e-3))


def test_a_float16_weight_in_a_train_state_does_not_overflow_under_optax():
    grads = lambda *_: {"w": jnp.float16([-1000])}
    params, _ = hosts.HOSTS["linen"](optx.chain(optax.sgd(1.0)), {"w": jnp.float16([65000])}, grads)
    assert params["w"] == 65504


def test_the_derivative_is_that_of_the_sum():
    total = lambda rate: first_update(optx.chain(optx.sgd(rate)), ONES).sum()
    assert jax.jit(jax.grad(total))(1e-3) == -ONES.size


@pytest.mark.parametrize("tx", [optx.adam(), optx.chain(optx.adam()), optx.chain(optax.adam(1))])
def test_without_the_parameters_it_cannot_round_and_says_so(tx):
    with pytest.raises(ValueError, match=r"half precision.*tx.update\(grads, state, params\)"):
        tx.update(ONES, tx.init(ONES))


@pytest.mark.sweep
@pytest.mark.parametrize("host", hosts.HOSTS)
def test_in_flax_and_equinox(host):
    params, _ = hosts.HOSTS[host](optx.chain(optx.sgd(1e-3)), {"w": ONES}, lambda *_: {"w": ONES})
    assert mean(params["w"]) == pytest.approx(1 - 1e-3 * hosts.STEPS, abs=2e-4)


def linear(w, x):
    return jnp.sum(w.astype("f")) * x.mean()


def test_under_data_parallel_with_any_optimizer():
    init, step = optx.data_parallel(linear, optax.sgd(1e-3), mesh_of(2))
    carry = ONES, init(ONES)
    for _ in range(20):
        carry = step(*carry, np.ones(2, "f"))[:2]
    assert mean(carry[0]) == pytest.approx(0.98, abs=1e-3)


def test_on_both_sides_of_local_steps():
    init, step = optx.local_steps(linear, optax.sgd(1e-3), optax.sgd(0.1), mesh_of(2), every=5)
    carry = ONES, init(ONES)
    for _ in range(20):
        carry = step(*carry, np.ones((5, 2), "f"))[:2]
    assert mean(carry[0]) == pytest.approx(0.99, abs=1e-3)
    assert np.asarray(carry[0], float).std() < 0.008  # With the same noise each round, it is more.


@pytest.mark.sweep
@pytest.mark.parametrize("apply", [optx.apply_updates, optax.apply_updates])
@pytest.mark.parametrize("bits", ["no master", None, 16, 8])
def test_float16_saturates_and_comes_back(bits, apply):
    tx = optx.chain(optx.sgd(1.0))
    tx = tx if bits == "no master" else amp.master_weights(tx, extra_bits=bits)
    params, up = jnp.float16([65000, -65000]), jnp.float16([-1000, 1000])
    state = tx.init(params)
    for grads, expected in (up, 65504), (up, 65504), (-1.024 * up, 64480):
        updates, state = jax.jit(tx.update)(grads, state, params)
        params = apply(params, updates)
        assert params.tolist() == [expected, -expected]


def test_apply_updates_saturates_a_finite_sum_only():
    params, updates = jnp.float16([65000, -np.inf, 1]), jnp.float32([1000, 1, np.nan])
    assert str(optx.apply_updates(params, updates).tolist()) == "[65504.0, -inf, nan]"
    assert_close(step_fn(optax.sgd(1.0))(params[0], ((), ()), -1000.0)[0], 65504)


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (optx.adam(), jnp.bfloat16),
        (optx.chain(amp.static_loss_scale(8), optx.adam()), jnp.float16),
        (amp.master_weights(optx.chain(amp.dynamic_loss_scale(), optx.adam())), jnp.float16),
    ],
)
def test_decorate_picks_float16_only_for_a_loss_scale(tx, dtype):
    assert amp.decorate(jnp.ones((2, 2)), tx, level="O2")[0].dtype == dtype
