"""Read, save and convert the state of `local_steps`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optx
from optx import amp
from tests.helpers import assert_close, assert_same_bits, find
from tests.training.meshes import lies_as
from tests.training.problem import loss_fn, rounds, train, trainer, weights
from tests.workers import AXIS, mesh_of


def inner(**options):
    rate = optx.piecewise_constant([5], [0.04, 0.02])
    return optx.chain(
        amp.dynamic_loss_scale(64), optx.record_norms("g"), optx.adam(rate, **options)
    )


OUTER = optx.chain(
    optx.dgc(momentum=0, sparsity=(0.9,), min_size=100, wire="packed", axis_name=AXIS),
    optx.sgd(1.5, momentum=0.5),
)


@pytest.fixture(scope="module")
def run():
    """Two rounds on four workers. In the second, worker 1 skips every step."""
    (init, step), history = trainer(inner(), OUTER), rounds(2)
    history[1]["x"][:, 3] = np.nan
    return init, step, *train(step, weights(), init(weights()), history)[:2]


@pytest.mark.full
def test_report_metrics_and_explain_cover_all_workers(run):
    init, _, params, state = run
    steps, skipped, streak, finite, _, scale = optx.report({"any tree": state})
    assert (steps, skipped, streak, finite, scale) == (21, 3, 3, False, 64)
    found = jax.jit(lambda state: optx.metrics(init, state))(state)
    assert {np.shape(x) for x in found.values()} == {()}
    assert (found["skipped"], found["missed_rounds"], found["updated"]) == (3, 1, True)
    assert (found["outer/steps"], found["outer/learning_rate"]) == (2, 1.5)
    assert_close(found["learning_rate"], (3 * 0.02 + 0.04) / 4)
    assert not optx.metrics(init, init(params))["updated"]
    lines = optx.explain(state, params).splitlines()
    assert lines[:2] == [
        "4 workers: 21 steps taken, 3 skipped.",
        "Worker 1: 3 steps taken, 3 skipped. The loss scale is 64.",
    ]
    assert "    ['w']: NaN" in lines
    assert lines[-1] == "Outer optimizer: 2 rounds taken, none skipped."


def test_the_inner_state_and_the_residuals_are_each_workers_own(run):
    init, _, params, state = run
    marks = optx.per_worker(state)
    assert all(jax.tree.leaves(marks._replace(outer=None)))
    own = [path for path, mark in jax.tree.leaves_with_path(marks.outer) if mark]
    assert list(map(jax.tree_util.keystr, own)) == [".inner[0].v['w']"]
    assert lies_as(state, optx.state_shardings(init, params))


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["pickle", "flax", "orbax", "convert_state"])
def test_a_run_resumes_bit_for_bit(run, way, tmp_path):
    init, step, *saved = run
    fresh = weights(), init(weights())
    if way == "pickle":
        restored = pickle.loads(pickle.dumps(jax.device_get(saved)))
    elif way == "flax":
        restored = serialization.from_bytes(fresh, serialization.to_bytes(tuple(saved)))
    elif way == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", saved[1])
            checkpointer.wait_until_finished()
            restored = saved[0], checkpointer.restore(tmp_path / "state", fresh[1])
    else:
        restored = saved[0], optx.convert_state(saved[1], init, saved[0])
    assert_same_bits(train(step, *restored, rounds(2)), train(step, *saved, rounds(2)))


@pytest.mark.full
@pytest.mark.parametrize(("workers", "sources"), [(2, [0, 2]), (6, [0, 2, 3, 0, 2, 3])])
def test_it_goes_on_with_other_workers_and_leaves_out_one_that_is_stuck(run, workers, sources):
    params, old = jax.device_get(run[2:])
    init, step = trainer(inner(), OUTER, workers)
    new = optx.convert_state(run[3], init, params)
    assert_same_bits(new.inner, jax.tree.map(lambda x: x[sources], old.inner))
    assert_close(new.outer.inner[0].v["w"].mean(0), old.outer.inner[0].v["w"].mean(0), atol=1e-7)
    assert_same_bits(new.outer.inner[1], old.outer.inner[1])
    assert lies_as(new, optx.state_shardings(init, params))
    assert optx.report(step(params, new, rounds(1)[0])[1]).steps == 9 * workers


@pytest.mark.full
def test_each_workers_moments_change_their_format(run):
    params, old = jax.device_get(run[2:])
    new = optx.convert_state(old, trainer(inner(state_dtype="bfloat16"), OUTER)[0], params)
    before, after = (find(state.inner, optx.AdamState) for state in (old, new))
    assert after.count.tolist() == [6, 3, 6, 6]
    assert after.mu["w"].dtype == "bfloat16"
    assert_close(after.mu, before.mu, rtol=2**-8)


@pytest.mark.full
def test_a_run_moves_between_local_steps_and_an_exchange_at_every_step(run):
    init, _, params, state = run
    dense_init, dense_step = optx.data_parallel(loss_fn, inner(), mesh_of(4))
    with pytest.raises(ValueError, match="outer optimizer's momentum or residual"):
        optx.convert_state(state, dense_init, params)
    dense = optx.convert_state(state, dense_init, params, discard=True)
    assert_same_bits(dense, jax.tree.map(lambda x: x[0], state.inner))
    params, dense, _ = dense_step(params, dense, {k: x[0] for k, x in rounds(1)[0].items()})
    assert optx.metrics(dense_init, dense)["steps"] == 7
    back = optx.convert_state(dense, init, params)
    assert_same_bits(back.inner, jax.tree.map(lambda x: np.stack([x] * 4), dense))
    assert_same_bits(back.outer, init(params).outer)


@pytest.mark.sweep
@pytest.mark.parametrize("scaled", [False, True])
def test_metrics_reads_a_state_on_an_explicit_mesh(scaled):
    mesh = mesh_of(2, jax.sharding.AxisType.Explicit)
    tx = inner() if scaled else optx.adam(0.04)
    with jax.set_mesh(mesh):
        init, step = optx.local_steps(loss_fn, tx, optx.sgd(1.0), mesh, every=3)
        _, state, _ = step(weights(), init(weights()), rounds(1)[0])
    found = optx.metrics(init, state)
    assert_close((found["steps"], found["learning_rate"]), (6, 0.04))


@pytest.mark.full
def test_the_shared_masters_are_carried_in_both_directions():
    tx, outer = amp.master_weights(optx.sgd(1e-3)), amp.master_weights(optx.sgd(0.5), extra_bits=16)
    w = jnp.ones((), jnp.bfloat16)
    _, plain = tx.update(w, tx.init(w), w)
    init, step = optx.local_steps(lambda w, x: w.astype("f") * x[0], tx, outer, mesh_of(2), every=1)
    state = optx.convert_state(plain, init, w)
    assert_close(amp.master_params(state, w), 0.999)
    w, state, _ = step(w, state, np.float32([[0, 1]]))
    assert_close(amp.master_params(optx.convert_state(state, tx, w), w), 0.99875)


def test_converting_replaces_a_worker_whose_own_state_is_not_finite(run):
    init, step, params, state = run
    state = jax.tree.map(np.array, state)
    find(state.inner, optx.AdamState).mu["w"][2] = np.nan
    params, state, _ = step(params, state, rounds(1)[0])
    assert state.took_part.tolist() == [True, True, False, True]
    assert "convert_state" in optx.explain(state, params)
    mended = optx.convert_state(state, init, params)
    assert_same_bits(mended.inner, jax.tree.map(lambda x: np.array(x)[[0, 1, 0, 3]], state.inner))
    assert step(params, mended, rounds(1)[0])[1].took_part.all()
