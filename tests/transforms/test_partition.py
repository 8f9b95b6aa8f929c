import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from tests.helpers import (
    assert_close,
    assert_no_update,
    assert_same_bits,
    first_update,
    poisoned,
    random_tree,
    run,
    step_fn,
)
from tools.hlo import Program

OWN = {"w": "w", "b": "b"}
FREEZE_W = optx.partition({"w": optx.freeze(), "b": optx.sgd(1)}, OWN)


@pytest.mark.parametrize(
    "labels",
    [
        {"body": [1, 1], "head": 2},
        {"body": 1, "head": 2},
        lambda p: {"body": jax.tree.map(lambda _: 1, p["body"]), "head": 2},
        jax.tree_util.Partial(lambda head, p: {"body": 1, "head": head}, 2),
    ],
)
def test_labels_as_a_tree_a_prefix_or_a_function(labels):
    tx = optx.partition({1: optx.sgd(1), 2: optx.sgd(2)}, labels)
    updates = first_update(tx, {"body": [1.0, 3.0], "head": 5.0})
    assert updates == {"body": [-1, -3], "head": -10}


@pytest.mark.lenient
def test_an_equinox_module_of_labels_is_a_tree_though_callable():
    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    mask = jax.tree.map(lambda p: p.ndim > 1, model)
    grouped = optx.partition({True: optx.scale(2), False: optx.scale(1)}, mask)
    for tx in (grouped, optx.add_decayed_weights(1, mask=mask)):
        updates = first_update(tx, model)
        assert_close((updates.weight, updates.bias), (2 * model.weight, model.bias))


def test_a_group_takes_a_mask_or_labels_for_the_whole_tree():
    inner = optx.partition(
        {"w": optx.add_decayed_weights(1, mask={"w": True, "b": True})}, {"w": "w"}
    )
    params = random_tree()
    updates = first_update(optx.partition({"w": inner, "b": optx.scale(3)}, OWN), params)
    assert_close(updates, {"w": 2 * params["w"], "b": 3 * params["b"]})


def test_a_clip_in_a_group_sees_only_that_group():
    clip = optx.chain(optx.clip_by_global_norm(1))
    tx = optx.chain(optx.amp.static_loss_scale(2), optx.partition({"w": clip, "b": clip}, OWN))
    updates = first_update(tx, {"w": jnp.array([6.0, 8.0]), "b": jnp.array([1.0])})
    assert_close(updates, {"w": [0.6, 0.8], "b": [0.5]})


@pytest.mark.parametrize("wrap", [optx.chain, lambda tx: tx])
def test_groups_of_chains_skip_together(wrap):
    tx = wrap(optx.partition({"w": optx.adam(), "b": optx.chain(optx.adam())}, OWN))
    params, state = run(tx, random_tree(), [random_tree(1)])
    updates, after = tx.update(poisoned(random_tree(2)), state, params)
    assert_no_update(updates)
    assert_same_bits(after.inner, state.inner)
    assert optx.report(after).skipped == 1  # `report` refuses a state with two records.


@pytest.mark.parametrize("check_updates", [False, True])
def test_a_frozen_inf_skips_nothing(check_updates):
    tx, grads = optx.chain(FREEZE_W, check_updates=check_updates), random_tree()
    updates, state = tx.update(poisoned(grads, np.inf), tx.init(grads))
    assert_no_update(updates["w"])
    assert_close(updates["b"], -grads["b"])
    assert_close(optx.report(state).grad_norm, np.linalg.norm(grads["b"]))


def test_a_frozen_weight_is_as_if_it_were_not_there():
    before = optx.add_decayed_weights(0.1), optx.clip_by_global_norm(1)
    params, grads = random_tree() | {"w": jnp.full((2, 3), 1000.0)}, random_tree(1)
    moved, _ = run(optx.chain(*before, FREEZE_W), params, [grads] * 2)
    assert_close(
        moved["b"], run(optx.chain(*before, optx.sgd(1)), params["b"], [grads["b"]] * 2)[0]
    )
    assert_same_bits(moved["w"], params["w"])


def test_no_stage_sees_or_moves_a_frozen_leaf():
    seen = []

    def add_one(updates, state, params):
        seen.append(updates["w"])
        return jax.tree.map(lambda u: u + 1, updates), state

    spy = optx.GradientTransformation(lambda _: (), add_one)
    assert_no_update(first_update(optx.chain(spy, spy, FREEZE_W, spy), random_tree())["w"])
    assert_close(seen, [np.zeros((2, 3))] * 3)


@pytest.mark.sweep
@pytest.mark.lenient
@pytest.mark.parametrize("wrap", [lambda tx: tx, optx.chain, optx.amp.master_weights])
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz])
def test_a_frozen_float8_leaf_passes_through_optaxs_apply_updates(wrap, dtype):
    params = {"w": jnp.array([-0.0, 1.5], dtype), "b": jnp.ones(2)}
    updates = first_update(wrap(FREEZE_W), params)
    assert_same_bits(optax.apply_updates(params, updates), params | {"b": jnp.zeros(2)})
    assert_close(optax.tree.norm(updates), np.sqrt(2))


def test_frozen_leaves_cost_no_state():
    params = {"w": jnp.ones((20, 20), jnp.bfloat16), "b": jnp.ones(3, jnp.bfloat16)}
    groups = optx.partition({"w": optx.freeze(), "b": optx.adam()}, OWN)
    state = optx.amp.master_weights(optx.accumulate(groups, 2)).init(params)
    assert max(x.size for x in jax.tree.leaves(state)) == 3


@pytest.mark.full
def test_the_backward_pass_stops_at_the_last_trained_layer():
    params, x = [jnp.eye(8) + i for i in range(4)], jnp.ones((5, 8))

    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return x.sum()

    def matmuls(labels):
        groups = optx.partition({0: optx.freeze(), 1: optx.adam()}, labels)
        tx = optx.chain(optx.amp.dynamic_loss_scale(), optx.clip_by_global_norm(1), groups)
        step = lambda p, state, x: step_fn(tx)(p, state, jax.grad(loss)(p, x))
        return Program.of(jax.jit(step).lower(params, tx.init(params), x).compile()).count("dot")

    assert matmuls([0, 0, 0, 1]) == 4 + 1
    assert matmuls([1, 1, 1, 1]) == 4 + 4 + 3


def test_a_frozen_leaf_of_four_bits_stays_as_it_is():
    params = [jnp.asarray(np.array([0.5, -3]).astype(jnp.float4_e2m1fn)), jnp.ones(2)]
    tx = optx.chain(optx.partition({0: optx.freeze(), 1: optx.sgd(1.0)}, [0, 1]))
    moved, _ = run(tx, params, [params])
    assert_same_bits(moved, [params[0], jnp.zeros(2)])
