"""optax's transforms in ours, and ours in optax's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests import catalog
from tests.helpers import (
    assert_close,
    assert_no_update,
    assert_same_bits,
    first_update,
    mostly_full,
    poisoned,
    random_tree,
    run,
)

pytestmark = pytest.mark.lenient
GRADIENTS = [random_tree(seed) for seed in (1, 2, 3)]
# Every optimizer that optax exports, but for the second-order lbfgs.
OPTIMIZERS = sorted(
    name
    for name in optax.__all__
    if getattr(getattr(optax, name), "__module__", "") == optax.adam.__module__ and name != "lbfgs"
)


def test_the_list_of_optimizers_is_whole():
    assert {"adafactor", "lion", "noisy_sgd", "polyak_sgd", "sgd", "yogi"} <= set(OPTIMIZERS)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", mostly_full(OPTIMIZERS, OPTIMIZERS[::4]))
def test_an_optax_optimizer_is_a_stage_and_is_rolled_back(name):
    theirs = getattr(optax, name)(0.01, **({"key": 0} if name == "noisy_sgd" else {}))
    ours, extra = optx.chain(amp.static_loss_scale(4), theirs), {"value": jnp.float32(2)}
    their_update, our_update = jax.jit(theirs.update), jax.jit(ours.update)
    params = random_tree()
    their_state, state = theirs.init(params), ours.init(params)
    for grads in GRADIENTS:
        updates, skipped = our_update(poisoned(grads), state, params, **extra)
        assert_no_update(updates)
        assert_same_bits(skipped.inner, state.inner)
        expected, their_state = their_update(grads, their_state, params, **extra)
        updates, state = our_update(jax.tree.map(lambda g: 4 * g, grads), skipped, params, **extra)
        assert_close(updates, expected, atol=2e-7)
        params = optax.apply_updates(params, updates)


def test_an_optax_stage_over_float16_keeps_float32_moments():
    assert_close(first_update(optx.chain(optax.adam(1e-3)), jnp.float16(1e-4)), -1e-3, rtol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(catalog.TRANSFORMS, catalog.SAMPLE))
def test_ours_run_in_optax_chain_and_partition(name):
    ours, (start, *gradients) = catalog.TRANSFORMS[name], [catalog.tree(name, i) for i in range(4)]
    alone, _ = run(ours, start, gradients)
    assert_close(run(optax.chain(optax.identity(), ours), start, gradients)[0], alone)
    grouped = optax.partition({0: ours, 1: optax.set_to_zero()}, [0, 1])
    (moved, still), _ = run(grouped, [start, 1.0], [[g, 1.0] for g in gradients])
    assert_close((moved, still), (alone, 1))


def test_a_skip_is_neutral_in_optaxs_apply_updates():
    params = jnp.array([-0.0, 0.0, 1.5])
    updates = first_update(optx.chain(optx.adamw()), params * np.nan, params)
    assert_same_bits(optax.apply_updates(params, updates), params)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("factory", "settings"),
    [
        (optx.sgd, {"momentum": 0.9}),
        (optx.sgd, {}),
        (optx.adam, {"amsgrad": True}),
        (optx.adamw, {"state_dtype": "bfloat16"}),
        (optx.nadam, {}),
        (optx.nadamw, {}),
    ],
)
def test_inject_hyperparams(factory, settings):
    rate = optax.linear_schedule(0.1, 0.01, 3)
    injected = optx.chain(optax.inject_hyperparams(factory)(learning_rate=rate, **settings))
    params, state = run(
        injected, random_tree(), [GRADIENTS[0], poisoned(GRADIENTS[0]), GRADIENTS[1]]
    )
    expected, _ = run(factory(rate, **settings), random_tree(), GRADIENTS[:2])
    assert_close(params, expected, atol=1e-3 if "state_dtype" in settings else 1e-5)
    assert_close(state.inner[0].hyperparams["learning_rate"], 0.07)


@pytest.mark.full
def test_inject_hyperparams_over_bfloat16_parameters():
    one = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"came as bfloat16.*hyperparam_dtype=jnp\.float32"):
        first_update(optax.inject_hyperparams(optx.adam)(), one)
    in_float32 = optax.inject_hyperparams(optx.adam, hyperparam_dtype=jnp.float32)()
    in_a_chain = optx.chain(optax.inject_hyperparams(optx.adam)())  # That shows it float32.
    for tx in in_float32, in_a_chain:  # Both round the sum stochastically.
        assert_close(first_update(tx, jnp.tile(one, 5000)).mean(), -1e-3, rtol=0.05)


def test_a_loss_scale_may_be_injected_only_outermost():
    build = lambda rate: optx.chain(amp.dynamic_loss_scale(8), optx.sgd(rate))
    injected = optax.inject_hyperparams(build)(rate=0.5)
    params, state = run(injected, 0.0, [np.inf, 4.0])
    assert (params, optx.report(state).loss_scale) == (-0.5, 4)
    with pytest.raises(ValueError, match="loss scale, whose state would be rolled back"):
        optx.chain(injected).init(0.0)


def test_a_bare_loss_scale_in_an_optax_chain_is_refused():
    tx = optax.chain(amp.dynamic_loss_scale(), optax.sgd(1))
    with pytest.raises(ValueError, match=r"no optx\.chain holds this loss scale"):
        first_update(tx, 1.0)
    with pytest.raises(ValueError, match="hides a loss scale"):
        optx.chain(tx).init(0.0)


def test_our_schedules_in_optax():
    params, _ = run(optax.sgd(optx.piecewise_constant([1], [1.0, 0.25])), 0.0, [1.0] * 3)
    assert params == -1.5


def test_extra_arguments_reach_reduce_on_plateau_whose_inf_is_no_fault():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, accumulation_size=5)
    tx = amp.master_weights(optx.chain(optx.sgd(1), plateau, check_updates=True))
    state, update, steps = tx.init(0.0), jax.jit(tx.update), []
    for _ in range(11):
        step, state = update(1.0, state, 0.0, value=3.0)
        steps.append(step)
    assert steps == [-1] * 9 + [-0.5] * 2
    assert optx.report(state).skipped == 0


def test_extra_arguments_reach_ours_through_optax():
    tx = optax.chain(optax.GradientTransformationExtraArgs(*optx.accumulate(optx.sgd(1), 2)))
    _, state = tx.update(1.0, tx.init(0.0), batch_weight=1)
    assert tx.update(3.0, state, batch_weight=3)[0] == -2.5


@pytest.mark.parametrize("optimizer", [optx.adam(), optx.nadamw(catalog.SCHEDULE)])
def test_optaxs_tree_tools_find_our_moments(optimizer):
    tx = amp.master_weights(optx.chain(amp.static_loss_scale(1), optimizer))
    _, state = run(tx, random_tree(), GRADIENTS[:1])
    assert_close(optax.tree.get(state, "mu"), jax.tree.map(lambda g: g / 10, GRADIENTS[0]))
    assert optax.tree.get(state, "count") == 1
    cleared = optax.tree.map_params(tx, jnp.zeros_like, state, is_leaf=None)
    assert not optax.tree.get(cleared, "nu")["w"].any()
    assert optax.tree.get(cleared, "count") == 1
