"""`compact`, which stores named fields of anyone's state in fewer bits."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import optx
from optx import amp
from optx.states import BlockMoment
from tests import catalog
from tests.helpers import (
    assert_close,
    assert_same_bits,
    find,
    find_all,
    mostly_full,
    poisoned,
    run,
    step_fn,
)
from tests.workers import mesh_of

pytestmark = pytest.mark.lenient
FORMATS = ["bfloat16", "int8"]
tree = lambda seed=0: catalog.tree("compact", seed)


def decoded(stored):
    """The manual's formula, for rows that are one block each."""
    if not isinstance(stored, BlockMoment):
        return np.asarray(stored, float)
    codes = np.asarray(stored.codes, float)
    return np.asarray(stored.scale, float) * np.sign(codes) * (codes / 127) ** 4


def decoded_state(state):
    one = lambda x: np.float32(decoded(x)) if isinstance(x, BlockMoment) or x.ndim else x
    return jax.tree.map(one, state, is_leaf=lambda x: isinstance(x, BlockMoment))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("optimizer", mostly_full(["lion", "muon", "adabelief", "ours"], ["lion"]))
def test_a_step_is_the_optimizers_own_on_the_decoded_state(optimizer, name):
    inner, fields = {
        "lion": (optax.lion(0.1), ["mu"]),
        "muon": (optax.contrib.muon(0.1), ["mu"]),
        "adabelief": (optax.adabelief(0.1), ["mu", "nu"]),
        "ours": (optx.sgd(0.1, momentum=0.9), ["trace"]),
    }[optimizer]
    tx, params = optx.compact(inner, **dict.fromkeys(fields, name)), tree()
    _, state = run(tx, params, [tree(1), tree(2)])
    updates, new = tx.update(tree(3), state, params)
    expected, expected_state = inner.update(tree(3), decoded_state(state.inner), params)
    assert_close(updates, expected, 1e-3, 1e-5)
    leaves = map(jax.tree.leaves, (decoded_state(new.inner), expected_state))
    for stored, exact in zip(*leaves, strict=True):
        # Near the top of a block, int8's levels are 4 / 127 apart.
        limit = 0.032 * abs(exact).max() if name == "int8" else 2.0**-7 * abs(exact)
        assert (abs(stored - exact) <= limit + 1e-12).all()
    sizes = [x.dtype.itemsize for x in jax.tree.leaves(new) if x.shape == (64, 64)]
    assert sizes == [jnp.dtype(name).itemsize] * len(fields)


@pytest.mark.parametrize("name", FORMATS)
def test_changes_far_below_one_level_add_up(name):
    """Each step adds 0.01% to half of a block, which rounding to nearest would lose."""
    tx = optx.compact(optx.GradientTransformation(lambda p: {"sum": p}, _add), sum=name)
    start = np.tile(np.float32([-4, 1]), (64, 32))
    grads = np.tile(np.float32([0, 1e-4]), (64, 32))
    body = lambda state, _: (tx.update(grads, state)[1], None)
    state, _ = jax.lax.scan(body, tx.init(start), length=2000)
    before, after = (decoded(s.inner["sum"])[:, 1::2].mean() for s in (tx.init(start), state))
    assert after - before == pytest.approx(0.2, abs=0.008)


def _add(grads, state, params=None):
    return grads, {"sum": state["sum"] + grads}


def test_a_second_moment_beside_an_outlier_does_not_blow_the_update_up():
    tx = optx.compact(optax.scale_by_adam(eps=1e-30), nu="int8")
    first = np.full((64, 64), 1e-6, np.float32)
    first[:, 0] = 1
    _, state = tx.update(first, tx.init(first))
    updates, _ = tx.update(np.float32(1e-12 * first), state)
    assert abs(updates).max() < 1


def test_a_first_moment_beside_an_outlier_still_decays_to_zero():
    tx, grads = optx.compact(optx.trace(0.5), trace="int8"), np.ones((64, 64), np.float32)
    later = np.zeros_like(grads)
    later[:, :2] = 1, -1
    _, state = run(tx, grads, [grads, *[later] * 50])
    assert not state.inner.trace.codes[:, 2:].any()


def test_a_state_that_does_not_start_at_zero_keeps_its_start():
    state = optx.compact(optax.adagrad(1.0), sum_of_squares="int8").init(tree())
    assert_close(decoded(find(state, BlockMoment)), np.full((64, 64), 0.1))


def test_an_infinite_value_stays_infinite_in_bfloat16():
    lowest = lambda grads, state, params=None: (grads, {"best": jnp.minimum(state["best"], grads)})
    inner = optx.GradientTransformation(lambda p: {"best": p + jnp.inf}, lowest)
    tx, grads = optx.compact(inner, best="bfloat16"), jnp.array([1, jnp.inf])
    assert tx.update(grads, tx.init(jnp.zeros(2)))[1].inner["best"].tolist() == [1, np.inf]


def test_only_the_named_field_is_compact_even_if_a_parameter_has_its_name():
    params = {"nu": tree()["w"], "z": {"nu": tree()["w"]}}
    state = optx.compact(optax.contrib.schedule_free_adamw(), nu="int8").init(params)
    assert len(find_all(state, BlockMoment)) == 2
    assert_same_bits(state.inner.z, params)


@pytest.mark.full
def test_a_field_is_found_in_every_group_and_through_every_wrapper():
    groups = {"matrix": optax.inject_hyperparams(optax.lion)(0.1), "other": optx.adam()}
    inner = optx.accumulate(optx.partition(groups, catalog.by_rank), 2)
    inner = amp.master_weights(optx.chain(amp.dynamic_loss_scale(1), optx.skip_spikes(), inner))
    tx, params = optx.compact(inner, mu="bfloat16", mean="int8"), catalog.mixed_tree()
    gradients = [catalog.mixed_tree(seed) for seed in (1, 2, 3)]
    end, state = run(tx, params, gradients)
    assert len(find_all(state, BlockMoment)) == 2
    assert sum(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(state)) == 4
    again, after = run(tx, end, [poisoned(gradients[0])], state)
    assert_same_bits((again, after.inner), (end, state.inner))
    assert np.mean(end["w"] == run(inner, params, gradients)[0]["w"]) > 0.97


def test_a_group_with_no_leaves_is_no_error():
    small = optx.compact(optax.lion(0.1), mu="int8")
    tx = optx.partition({"unused": small, "all": optx.sgd(1.0)}, "all")
    assert run(tx, tree(), [tree()])[0]["w"].max() == 0


@pytest.mark.full
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_state_is_sharded_like_the_parameters_and_steps_as_on_one_device(kind):
    mesh = mesh_of(4, kind)
    tx = optx.chain(optx.compact(optax.adabelief(0.1), mu="int8"))
    whole = {"w": jnp.tile(tree()["w"], (1, 4))}
    sharding = jax.NamedSharding(mesh, jax.P(None, *mesh.axis_names))
    params = jax.device_put(whole, sharding)
    with jax.set_mesh(mesh):
        state = tx.init(params)
        text = jax.jit(step_fn(tx)).lower(params, state, params).compile().as_text()
        end, after = run(tx, params, [params] * 2, state)
    for x in jax.tree.leaves((state, after)):
        assert x.ndim < 2 or x.sharding.is_equivalent_to(sharding, 2)
    assert "all-gather" not in text
    assert_close(end, run(tx, whole, [whole] * 2)[0], 0, 1e-2)


@pytest.mark.parametrize("name", mostly_full(FORMATS, []))
def test_each_workers_residual_can_be_compact(name):
    exchange = optx.dgc(sparsity=(0.5,), min_size=64, axis_name="workers")
    mesh, ends = jax.make_mesh((2,), ("workers",)), []
    batch = jnp.stack([tree(1)["w"], tree(2)["w"]])
    for first in (exchange, optx.compact(exchange, v=name)):
        tx, w = optx.chain(first, optx.sgd(1.0)), jnp.zeros((64, 64))
        init, step = optx.data_parallel(lambda w, x: jnp.sum(w * x), tx, mesh)
        state = init(w)
        for _ in range(3):
            w, state, _ = step(w, state, batch)
        ends.append(np.asarray(w))
    assert np.mean(abs(ends[0] - ends[1]) < 0.05) > 0.97


def test_even_an_eager_init_makes_no_float32_array():
    made = []

    def init(params):
        made.append(jnp.zeros_like(params))
        return {"sum": made[-1]}

    optx.compact(optx.GradientTransformation(init, _add), sum="int8").init(jnp.ones((64, 64)))
    assert [isinstance(x, jax.core.Tracer) for x in made] == [True]


def test_an_init_that_needs_real_arrays_still_works():
    inner = optx.GradientTransformation(lambda p: {"sum": np.array(p)}, _add)
    tx, params = optx.compact(inner, sum="bfloat16"), jnp.ones(3)
    assert tx.update(params, tx.init(params))[1].inner["sum"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("inner", "fields", "message"),
    [
        (optax.adamw(1), {"m": "int8"}, r"no field named 'm'.* are \['mu', 'nu'\]"),
        (optax.adamw(1), {"w": "int8"}, "no field named 'w'"),
        (optax.adamw(1), {"count": "int8"}, "no field named 'count' that can be rounded"),
        (optx.sgd(1), {"trace": "int8"}, r"no field named 'trace'.* are \[\]"),
        (amp.master_weights(optx.adam()), {"master": "int8"}, "use master_weights.extra_bits"),
        (optx.chain(optx.skip_spikes()), {"history": "bfloat16"}, "no field named 'history'"),
        (optx.adam(state_dtype="int8"), {"mu": "int8"}, "in int8 already"),
        (optax.adam(1, mu_dtype="bfloat16"), {"mu": "int8"}, "in bfloat16 already"),
        (optax.rmsprop(1, centered=True), {"nu": "bfloat16"}, "could make that negative"),
        (optax.adamw(1), {"mu": "float16"}, "mu must be 'bfloat16' or 'int8', got 'float16'"),
        (optax.adamw(1), {"mu": None}, "mu must be 'bfloat16' or 'int8', got None"),
        (optax.adamw(1), {}, "name a field"),
        (optax.adamw, {"mu": "int8"}, "If it is a factory, call it"),
    ],
)
def test_what_cannot_be_compact_is_refused(inner, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optx.compact(inner, **fields).init(catalog.mixed_tree())


@pytest.mark.parametrize("has_run_init", [True, False])
def test_a_state_of_another_format_is_refused(has_run_init):
    small, other = (optx.compact(optax.lion(0.1), mu=name) for name in FORMATS)
    if has_run_init:
        small.init(tree())
    with pytest.raises(ValueError, match="convert_state"):
        small.update(tree(), pickle.loads(pickle.dumps(other.init(tree()))), tree())
