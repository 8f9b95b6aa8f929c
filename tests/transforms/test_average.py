"""`average_weights` and `averaged_params`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optx
from optx import amp
from tests.helpers import assert_close, assert_same_bits, run, step_fn

GRADS = [1.0, -3.0, np.nan, 2.0, 0.5, 4.0]
ONE = jnp.ones(())


def averaged(weights, decays):
    average = weights[0]
    for weight, decay in zip(weights[1:], decays, strict=False):
        average = decay * average + (1 - decay) * weight
    return average


@pytest.mark.parametrize(
    ("options", "decays"),
    [
        ({"decay": 0.3}, [2 / 11, 3 / 12, 0.3, 0.3, 0.3]),
        ({"decay": 0.9999, "warm_up": False}, [0.9999] * 5),
        (
            {"decay": optx.piecewise_constant([2], [0.5, 0.9]), "warm_up": False},
            [0.5] * 2 + [0.9] * 3,
        ),
    ],
)
def test_it_follows_the_definition_and_a_skipped_step_does_not_move_it(options, decays):
    tx = optx.chain(optx.sgd(1.0), optx.average_weights(**options))
    params, state = run(tx, 0 * ONE, jnp.array(GRADS))
    weights = np.cumsum([0, -1, 3, -2, -0.5, -4])
    assert params == weights[-1]
    assert_close(optx.averaged_params(state, params), averaged(weights, decays), 1e-5, 0)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_it_averages_the_weights_that_were_kept_wherever_it_stands(position):
    stages = [optx.sgd(1.0), optx.scale(0.5)]
    stages.insert(position, optx.average_weights(0.5, warm_up=False))
    tx, weights = optx.chain(*stages), [0 * ONE]
    state = tx.init(ONE)
    for grad in -1.0, -3.0, -1.0, 5.0:
        moved, state = step_fn(tx)(weights[-1], state, grad)
        weights.append(jnp.clip(moved, -1, 1))
        assert optx.averaged_params(state, weights[-1]) == averaged(weights, [0.5] * 4)


@pytest.mark.parametrize("phase", [1.0, 0.6 + 0.8j])
def test_a_long_average_follows_a_small_change(phase):
    tx = optx.chain(optx.average_weights(0.9999, warm_up=False))
    start, later = (jnp.full(256, phase * size) for size in (1, 1.0005))
    _, state = tx.update(start, tx.init(start), start)
    state = jax.lax.fori_loop(0, 10_000, lambda _, old: tx.update(start, old, later)[1], state)
    moved = np.asarray(optx.averaged_params(state, later)) / phase - 1
    assert_close(moved.real, np.full(256, 5e-4 * (1 - 0.9999**10_001)), 0.05)


def test_each_of_two_averages_is_read_from_its_own_state():
    both = (optx.average_weights(decay, warm_up=False) for decay in (0.5, 0.75))
    params, state = run(optx.chain(optx.sgd(1.0), *both), 0 * ONE, [-4 * ONE])
    assert [optx.averaged_params(state.inner[i], params) for i in (1, 2)] == [2, 1]
    with pytest.raises(ValueError, match=r"two averages of params.*state.inner\[i\]"):
        optx.averaged_params(state, params)


@pytest.mark.parametrize("averages", [1, 0])
def test_the_states_of_an_actor_and_a_critic_are_not_mixed_up(averages):
    actor = optx.chain(optx.adam(), optx.average_weights()).init(ONE)
    critic = optx.chain(optx.adam(), *[optx.average_weights()] * averages).init(2 * ONE)
    with pytest.raises(ValueError, match="the states of 2 chains"):
        optx.averaged_params({"actor": actor, "critic": critic}, ONE)


def test_a_batch_of_runs_is_read_run_by_run():
    def trained(decay):
        tx = optx.chain(optx.sgd(1.0), optx.average_weights(decay, warm_up=False))
        return run(tx, jnp.zeros(2), [jnp.full(2, -4.0)])

    params, state = jax.vmap(trained)(jnp.array([0.5, 0.75]))
    assert optx.averaged_params(state, params).tolist() == [[2, 2], [1, 1]]


def test_it_moves_once_for_each_window():
    inner = optx.chain(optx.sgd(1.0), optx.average_weights(0.5, warm_up=False))
    params, state = run(optx.chain(optx.accumulate(inner, 2)), 0 * ONE, jnp.array(GRADS))
    assert optx.averaged_params(state, params) == averaged([0, 1, -0.25], [0.5] * 2)


@pytest.mark.parametrize("extra_bits", [None, 16])
def test_it_starts_from_the_masters_and_follows_them(extra_bits):
    tx = optx.chain(optx.sgd(1e-4), optx.average_weights(0.5, warm_up=False))
    half, tx = amp.decorate(jnp.full((2, 2), 1.003), tx, level="O2", extra_bits=extra_bits)
    assert_close(optx.averaged_params(tx.init(half), half), np.full((2, 2), 1.003), 1e-6)
    half, state = run(tx, half, [jnp.ones_like(half)])
    assert (half == 1).all()
    assert_close(optx.averaged_params(state, half), np.full((2, 2), 1.00295), 1e-6)


def test_frozen_and_infinite_leaves_stay_as_they_are_and_all_can_be_donated():
    params = {
        "base": jnp.ones(2, jnp.bfloat16),
        "mask": jnp.array([-np.inf, 1.0]),
        "n": jnp.arange(2),
    }
    groups = optx.partition({0: optx.freeze(), 1: optx.sgd(1.0)}, {"base": 0, "mask": 1})
    tx = optx.chain(groups, optx.average_weights(0.5, warm_up=False))
    grads = {"base": jnp.ones(2), "mask": jnp.ones(2), "n": None}
    params, state = jax.jit(step_fn(tx), donate_argnums=(0, 1))(params, tx.init(params), grads)
    expected = params | {"mask": jnp.array([-np.inf, 0.5])}
    assert_same_bits(optx.averaged_params(state, params), expected)


def test_it_joins_a_running_job_and_is_not_dropped_silently():
    old, new = optx.chain(optx.adam()), optx.chain(optx.adam(), optx.average_weights())
    params, state = run(old, ONE, [ONE] * 3)
    params, state = run(new, params, [ONE], optx.convert_state(state, new, params))
    assert_close(optx.averaged_params(state, params), averaged([0.997, 0.996], [2 / 11]))
    with pytest.raises(ValueError, match="average has no place"):
        optx.convert_state(state, old, params)


def test_under_local_steps_it_averages_the_shared_weights():
    mesh, loss = jax.make_mesh((2,), ("workers",)), lambda w, x: jnp.mean(w * x)
    tx = optx.chain(optx.sgd(1.0), optx.average_weights(0.5, warm_up=False))
    init, step = optx.local_steps(loss, optx.sgd(1.0), tx, mesh, every=1)
    params, state, _ = step(ONE, init(ONE), jnp.array([[1.0, 3.0]]))
    assert (params, optx.averaged_params(state, params)) == (-1, 0)
    init, _ = optx.local_steps(loss, tx, optx.sgd(1.0), mesh, every=1)
    with pytest.raises(ValueError, match="in outer under local_steps"):
        optx.averaged_params(init(ONE), ONE)


@pytest.mark.lenient
def test_it_gives_an_nnx_model():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    tx = optx.chain(optx.sgd(1.0), optx.average_weights(0.75, warm_up=False))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda own: own.bias[...].sum())(model))
    assert optx.averaged_params(optimizer, model)(jnp.zeros(2)).tolist() == [-0.25] * 2


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optx.average_weights(1), r"decay must be in \[0, 1\)"),
        (lambda: optx.average_weights(jnp.bfloat16(0.9)), "too coarse"),
        (
            lambda: optx.chain(optx.average_weights(), optx.accumulate(optx.adam(), 2)),
            r"Move it inside: accumulate",
        ),
        (
            lambda: optx.chain(optx.average_weights(), amp.master_weights(optx.adam())),
            r"Move it inside: master_weights",
        ),
        (
            lambda: optx.chain(optx.average_weights(), optax.MultiSteps(optax.sgd(1), 2)).init(ONE),
            "would move between updates",
        ),
        (lambda: optx.averaged_params(optx.adam().init(ONE), ONE), "holds no average"),
        (
            lambda: optx.averaged_params(optx.average_weights().init({"a": ONE}), {"b": ONE}),
            "for 'a'",
        ),
        (
            lambda: optx.averaged_params(optx.average_weights().init(ONE), jnp.ones(2)),
            "shapes must be",
        ),
        (
            lambda: run(optx.chain(optax.apply_every(2), optx.average_weights()), ONE, [ONE]),
            "would move between updates",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
