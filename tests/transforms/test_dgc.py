"""`dgc` on one worker, and on several under a user's own `shard_map` or `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from benchmarks.steps import compressed
from optx._exchange.mean import buckets
from optx.transforms._dgc.stage import DGCState
from tests.helpers import assert_close, assert_no_update, assert_same_bits, find, mostly_full, run
from tests.workers import AXIS, RAMP, by_hand, collectives, gradients, mesh_of, simulate, zeros

SMALL = {"min_size": 100, "sparsity": (0.99,)}


def assert_follows_the_simulation(workers, how, steps, **settings):
    settings = SMALL | settings
    state, update = by_hand(optx.chain(optx.dgc(axis_name=AXIS, **settings)), zeros(), workers, how)
    history = gradients(steps, workers)
    means, residuals = simulate(history, **settings)
    for grads, mean in zip(history, means, strict=True):
        updates, state = update(grads, state)
        assert_close(updates, mean, atol=1e-5)
    assert_close(find(state, DGCState).v, residuals, atol=1e-5)
    return update.lower(history[0], state)


@pytest.mark.full
def test_four_workers_follow_the_simulation_through_the_whole_ramp():
    ramp = {"sparsity": RAMP, "rampup_begin_step": 3, "rampup_step": 7}
    lowered = assert_follows_the_simulation(4, "shard_map", 14, nesterov=True, **ramp)
    gathers = [size for kind, size in collectives(lowered) if "gather" in kind]
    # Each stage has its own k: four workers, two leaves, and 8 bytes an entry.
    assert sorted(gathers) == [4 * 2 * 8 * k for k in (1, 4, 16, 66, 262)]


@pytest.mark.full
@pytest.mark.parametrize(
    ("workers", "how", "settings"),
    [
        (3, "vmap", {"rampup_begin_step": 2}),
        (1, "vmap", {"sparsity": (0.75, 0.99), "rampup_begin_step": 1, "rampup_step": 4}),
        (2, "unchecked", {"momentum": 0, "rampup_begin_step": 1}),
        (3, "shard_map", {"sparsity": (0.9, 0, 0.9), "rampup_step": 6}),
        (2, "vmap", {"sparsity": (0.9, 0), "rampup_step": 4, "nesterov": True}),
        (2, "shard_map", {"sparsity": (0.8, 0, 0.99), "rampup_step": 6, "residual_decay": 0.5}),
        (1, "shard_map", {"momentum": 0, "sparsity": (0.5,), "residual_decay": 0}),
    ],
)
def test_workers_follow_the_simulation(workers, how, settings):
    assert_follows_the_simulation(workers, how, 7, **settings)


@pytest.mark.full
def test_32_workers_at_75_percent_take_the_dense_exchange_with_the_same_result():
    assert_follows_the_simulation(32, "vmap", 3, sparsity=(0.75,))
    tx, grads = optx.dgc(sparsity=(0.75,), min_size=100, axis_name=AXIS), zeros()
    trace = lambda n: str(jax.make_jaxpr(tx.update, axis_env=[(AXIS, n)])(grads, tx.init(grads)))
    assert "all_gather" in trace(2)
    assert "all_gather" not in trace(32)
    traffic = optx.dgc_traffic(grads, 32, sparsity=0.75, min_size=100)
    assert traffic.received == pytest.approx(traffic.dense_received, rel=0.01)


@pytest.mark.full
@pytest.mark.parametrize(
    ("wire", "sparsity"),
    [("exact", 0.99), ("compact", 0.99), ("compact", 0.1), ("packed", 0.97), ("packed", 0.5)],
)
def test_what_is_sent_plus_what_is_kept_is_what_came_in(wire, sparsity):
    tx = optx.dgc(momentum=0, sparsity=(sparsity,), min_size=100, axis_name=AXIS, wire=wire)
    state, update = by_hand(tx, zeros(), 4)
    history, sent = gradients(6, 4), 0
    for grads in history:
        updates, state = update(grads, state)
        sent += np.asarray(updates["w"], float)
    assert_close(sent + state.v["w"].mean(0), sum(g["w"] for g in history).mean(0), 0, 2e-6)


@pytest.mark.full
def test_the_compact_wire_keeps_its_rounding_error_and_does_not_overflow():
    grads = np.zeros(200_000, np.float32)
    places = [0, 65_535, 65_536, 199_999]
    grads[places] = 1 + 2.0**-10, -70_000.5, np.finfo(np.float32).max, 1e-30
    tx = optx.dgc(sparsity=(1 - 4 / len(grads),), wire="compact")
    updates, state = jax.tree.map(np.asarray, jax.jit(tx.update)(grads, tx.init(grads)))
    assert updates[places[:3]].tolist() == [1, -70_144, float(jnp.finfo(jnp.bfloat16).max)]
    assert_same_bits(updates + state.v, grads)
    assert not state.u.any()


@pytest.mark.full
def test_paddles_operator_test_through_the_stage():
    u, v, grad, param = np.random.default_rng(0).random((4, 102_400), np.float32)
    compress = optx.dgc(momentum=0.9, nesterov=True, sparsity=RAMP, rampup_step=10)
    tx = optx.chain(optx.add_decayed_weights(1e-4), compress)
    state = tx.init(param)
    state = state._replace(inner=(state.inner[0], state.inner[1]._replace(u=u, v=v)))
    update, counts = jax.jit(tx.update), []
    updates, after = update(grad, state, param)
    expected = optx.dgc_step(u, v, grad + np.float32(1e-4) * param, 25_600, nesterov=True)
    assert_close(after.inner[1][1:], expected[:2], atol=0)
    assert_close(updates, expected[2].to_dense(102_400), atol=0)
    for _ in range(12):
        updates, state = update(grad, state, param)
        counts.append(np.count_nonzero(updates))
    assert counts == [25_600, 25_600, 6400, 6400, 1600, 1600, 410, 410, 102, 102, 102, 102]


def test_exactly_k_entries_leave_whatever_the_gradient():
    tx, ones = optx.dgc(momentum=0, **SMALL), np.ones((40, 25), np.float32)
    update = jax.jit(tx.update)
    busy_row = ones * (np.arange(40) == 7)[:, None].astype(np.float32)
    for grads in (ones, busy_row):
        updates, state = update(grads, tx.init(grads))
        assert (np.count_nonzero(updates), updates.sum(), state.v.sum()) == (
            10,
            10,
            grads.sum() - 10,
        )
    assert not update(0 * ones, tx.init(ones))[0].any()


@pytest.mark.full
@pytest.mark.parametrize("how", ["shard_map", "vmap"])
def test_a_nan_on_one_worker_skips_all(how):
    compress = optx.dgc(axis_name=AXIS, **SMALL)
    tx = optx.chain(
        optx.amp.dynamic_loss_scale(8), optx.clip_by_value(-1, 1), compress, optx.adam()
    )
    state, update = by_hand(tx, zeros(), 4, how)
    good, bad = gradients(2, 4)
    _, state = update(good, state)
    squares = sum(np.square(g, dtype=float).sum() for g in good.values())
    assert_close(optx.report(state).grad_norm, np.sqrt(squares / 4) / 8)
    for value, cause in [(np.nan, "NaN"), (np.inf, "inf"), (1e21, "inf")]:
        bad["w"][2, -1, -1] = value
        updates, after = update(bad, state)
        assert_no_update(updates)
        assert_same_bits(after.inner, state.inner)
        assert (optx.report(after).skipped, optx.report(after).loss_scale) == (1, 4)
        assert f"['w']: {cause}" in optx.explain(after, zeros())


@pytest.mark.full
def test_check_updates_agrees_on_a_fault_that_only_one_worker_sees():
    root = lambda g, state, params=None: (jax.tree.map(jnp.sqrt, g), state)
    hide = lambda g, state, params=None: (jax.tree.map(jnp.nan_to_num, g), state)
    stages = [optx.GradientTransformation(lambda _: (), update) for update in (root, hide)]
    tx = optx.chain(*stages, optx.dgc(axis_name=AXIS, **SMALL), check_updates=True)
    state, update = by_hand(tx, zeros(), 4)
    grads = jax.tree.map(np.abs, gradients(1, 4)[0])
    _, state = update(grads, state)
    assert optx.report(state).finite
    grads["x"][3, 0] = -1
    updates, after = update(grads, state)
    assert_no_update(updates)
    assert_same_bits(after.inner, state.inner)
    assert "['x']: bad update" in optx.explain(after, zeros())


def test_a_clip_before_it_sees_the_workers_own_gradient():
    tx = optx.chain(
        optx.clip_by_global_norm(5), optx.dgc(axis_name=AXIS), optx.clip_by_global_norm(9)
    )
    state, update = by_hand(tx, jnp.zeros(2), 2)
    assert_close(update(np.float32([[30, 40], [1, 0]]), state)[0], np.array([2, 2]))


@pytest.mark.full
def test_accumulate_exchanges_each_workers_weighted_mean():
    tx = optx.chain(optx.accumulate(optx.dgc(axis_name=AXIS, **SMALL), 2))
    state, update = by_hand(tx, zeros(), 2)
    history, weights = gradients(4, 2), np.float32([[1, 3], [3, 1]])
    share = lambda g, w: (g.T * w / 4).T
    blend = lambda a, b: jax.tree.map(
        lambda a, b: share(a, weights[0]) + share(b, weights[1]), a, b
    )
    means, _ = simulate([blend(*history[:2]), blend(*history[2:])], **SMALL)
    for i, mean in enumerate(means):
        updates, state = update(history[2 * i], state, batch_weight=weights[0])
        assert_no_update(updates)
        updates, state = update(history[0], state, batch_weight=np.float32([1, -1]))
        assert_no_update(updates)
        updates, state = update(history[2 * i + 1], state, batch_weight=weights[1])
        assert_close(updates, mean, atol=1e-5)
    assert optx.report(state).skipped == 2

    # Outside the conditional, which runs only on an update, there is just the guard's verdict, and
    # whether the window has an example.
    lowered = update.lower(history[0], state, batch_weight=weights[0])
    assert collectives(lowered, always=True) == [("all-reduce", 4 * (3 + 3 + 1))]


def test_the_scale_backs_off_only_if_a_worker_with_data_overflows():
    window = optx.accumulate(optx.dgc(axis_name=AXIS), 2)
    state, update = by_hand(optx.chain(optx.amp.dynamic_loss_scale(8), window), jnp.zeros(()), 2)
    for grads, scale in [([np.nan, 1], 8), ([np.nan, np.inf], 4)]:
        _, after = update(np.float32(grads), state, batch_weight=np.float32([0, 1]))
        assert (optx.report(after).skipped, optx.report(after).loss_scale) == (1, scale)


def test_frozen_leaves_are_not_sent():
    groups = {"off": optx.freeze(), "on": optx.sgd(1.0)}
    last = optx.partition(groups, {"b": "off", "w": "off", "x": "on"})
    state, update = by_hand(optx.chain(optx.dgc(axis_name=AXIS, **SMALL), last), zeros(), 2)
    (grads,) = gradients(1, 2)
    updates, _ = update(grads | {"w": np.nan * grads["w"]}, state)
    assert_no_update(updates["w"])
    assert_close(-updates["x"], simulate([grads], **SMALL)[0][0]["x"])
    found = collectives(update.lower(grads, state))
    assert sorted(found) == [("all-gather", 2 * 8 * 11), ("all-reduce", 4 * (3 + 1))]


@pytest.mark.full
def test_leaves_of_several_dtypes_travel_apart(x64):
    dtypes = {"b": np.complex64, "w": np.float64, "x": np.float16}
    params = {name: x.astype(dtypes[name]) for name, x in zeros().items()}
    state, update = by_hand(optx.chain(optx.dgc(axis_name=AXIS, **SMALL)), params, 2)
    (grads,) = gradients(1, 2)
    grads["w"], grads["x"] = grads["w"] / np.float64(3), grads["x"].astype(np.float16)
    updates, _ = update(grads | {"b": grads["b"] * np.complex64(1j)}, state)
    (mean,), _ = simulate([grads], **SMALL)
    assert_close(updates["w"], mean["w"], rtol=1e-15, atol=0)
    assert_close(updates, mean | {"b": 1j * mean["b"]})


def test_a_model_too_large_for_one_index_space_takes_more_messages():
    leaves = {(i,): jax.ShapeDtypeStruct((2**15, 3 * 2**13), jnp.float32) for i in range(5)}
    assert [len(bucket.paths) for bucket in buckets(leaves)] == [2, 2, 1]
    tx, params = optx.dgc(), list(leaves.values())
    updates, _ = jax.eval_shape(tx.update, params, jax.eval_shape(tx.init, params))
    assert updates == params


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": True, "wire": "compact", "rampup_begin_step": 1}]
)
@pytest.mark.sweep
def test_the_buffers_are_updated_in_place(settings):
    tx, params = optx.chain(optx.dgc(**settings), optx.sgd(0.1)), [jnp.zeros((256, 512))] * 2

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optx.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params).compile()
    dense_phase = 4 if settings else 0  # Its mean has to be written somewhere.
    assert compiled.memory_analysis().temp_size_in_bytes / 2**18 < dense_phase + 1


@pytest.mark.parametrize("wire", mostly_full(["exact", "compact", "packed"], []))
def test_a_ramp_reserves_little_more_than_its_mean(wire):
    step = compressed(sparsity=(0.75, 0.98, 0.999), rampup_step=3, wire=wire)
    assert step.compile([(256, 512)] * 4).memory_analysis().temp_size_in_bytes / 2**19 < 5.5


@pytest.mark.parametrize("value", [0.0, 1.0, 1e-40, np.inf])
def test_a_dense_phase_of_the_ramp_takes_the_first_of_equal_entries(value):
    grads = {"a": np.full(70, value, np.float32), "b": np.full((10, 13), -value, np.float32)}
    grads["b"][-1, -1] = np.nan
    tx = optx.dgc(sparsity=(0.5,), min_size=1)
    _, state = jax.jit(tx.update)(grads, tx.init(grads)._replace(u=filled(grads, 1e-30)))
    sent = {name: np.flatnonzero(np.asarray(u) == 0).tolist() for name, u in state.u.items()}
    assert sent == {"a": [*range(35)], "b": [*range(64), 129]}


@pytest.mark.parametrize("count", mostly_full([0, 1, 2], [1]))
def test_every_phase_of_a_ramp_can_be_differentiated(count):
    tx = optx.dgc(sparsity=(0.5, 0.75), rampup_begin_step=1, rampup_step=2, min_size=1)
    grads = jnp.array([1.0, -4, 3, 2])
    state = tx.init(grads)._replace(count=jnp.int32(count))
    slope = jax.jit(jax.grad(lambda g, state: jnp.square(tx.update(g, state)[0]).sum() / 2))
    assert slope(grads, state).tolist() == [[1, -4, 3, 2], [0, -4, 3, 0], [0, -4, 0, 0]][count]


def test_without_momentum_nadam_is_adam():
    """The manual gives one recipe for both after `dgc`."""
    history = [jax.tree.map(lambda x: x[0], grads) for grads in gradients(4, 1)]
    adam, nadam = (run(tx(0.1, b1=0), zeros(), history)[0] for tx in (optx.adamw, optx.nadamw))
    assert_close(adam, nadam)


def filled(tree, value):
    return jax.tree.map(lambda x: np.full_like(x, value), tree)


def test_per_worker_marks_only_what_differs():
    compress = optx.dgc(axis_name=AXIS, **SMALL)
    tx = optx.chain(
        optx.amp.dynamic_loss_scale(), optx.accumulate(optx.chain(compress, optx.adam()), 2)
    )
    marks = jax.tree.leaves_with_path(optx.per_worker(tx.init(zeros())))
    assert {jax.tree_util.keystr(path).removeprefix(".inner[1]") for path, own in marks if own} == {
        ".weight",
        *(f".mean['{name}']" for name in "bwx"),
        *(f".inner[0].{field}['{name}']" for field in "uv" for name in "wx"),
    }
    after, alone = optx.chain(compress, optx.accumulate(optx.adam(), 2)), optx.dgc(**SMALL)
    assert not any(jax.tree.leaves(optx.per_worker(after.init(zeros())).inner[1]))
    assert not any(jax.tree.leaves(optx.per_worker(alone.init(zeros()))))


def test_gradients_that_shard_map_has_summed_already_are_refused():
    tx, params = optx.dgc(axis_name=AXIS), jnp.ones(3)

    @jax.shard_map(mesh=mesh_of(2), in_specs=(jax.P(), jax.P(AXIS)), out_specs=jax.P())
    def step(params, x):
        return tx.update(jax.grad(lambda p: jnp.sum(p * x[0]))(params), tx.init(params))[0]

    with pytest.raises(ValueError, match=r"same on every worker.*pcast"):
        jax.eval_shape(step, params, jnp.ones((2, 3)))


def test_a_leaf_that_is_sharded_by_type_is_refused():
    split = jax.NamedSharding(mesh_of(2, jax.sharding.AxisType.Explicit), jax.P(AXIS))
    tx, grads = optx.dgc(min_size=4), {"w": jax.device_put(jnp.ones(4), split)}
    with pytest.raises(ValueError, match=r"\['w'\] is sharded as"):
        tx.update(grads, tx.init(grads))
    with pytest.raises(ValueError, match="x is sharded as"):
        optx.top_k_magnitude(grads["w"], 1)


def shared(**settings):
    return optx.dgc(axis_name=AXIS, **settings)


def crossed(made, used):
    used.update(zeros(), made.init(zeros()))


def stacked_state():
    tx = optx.dgc(**SMALL)
    tx.update(zeros(), jax.tree.map(lambda x: jnp.stack([x, x]), tx.init(zeros())))


HUGE = {"table": jax.ShapeDtypeStruct((2**16, 2**15), jnp.float32)}


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optx.dgc(sparsity=(0.5, 1.0)), r"sparsity must be in \[0, 1\), got 1.0"),
        (lambda: optx.dgc(sparsity=(-0.1,)), r"sparsity must be in \[0, 1\)"),
        (lambda: optx.dgc(sparsity=(np.nan,)), r"sparsity must be in \[0, 1\)"),
        (lambda: optx.dgc(sparsity="0.9"), "sparsity must be a plain number"),
        (lambda: optx.dgc(sparsity=()), "ramp that is not empty"),
        (lambda: optx.dgc(rampup_step=0), "rampup_step must be an integer"),
        (lambda: optx.dgc(rampup_begin_step=-1), "rampup_begin_step must be an integer"),
        (lambda: optx.dgc(min_size=0.5), "min_size must be an integer"),
        (lambda: optx.dgc(wire="fp16"), "wire must be 'exact', 'compact' or 'packed'"),
        (lambda: optx.dgc(residual_decay=1.5), r"residual_decay must be in \[0, 1\], got 1.5"),
        (lambda: optx.dgc(residual_decay=None), "residual_decay must be a number"),
        (lambda: optx.dgc(axis_name=0), "axis_name must be a string"),
        (lambda: optx.dgc(momentum=0, nesterov=True), "> 0 for nesterov=True"),
        (lambda: optx.dgc_traffic(zeros(), 0), "workers must be an integer"),
        (lambda: optx.dgc_traffic(HUGE, 2), r"\['table'\] has 2147483648 entries"),
        (lambda: jax.eval_shape(optx.dgc().init, HUGE), r"\['table'\] has 2147483648 entries"),
        (lambda: crossed(shared(), shared()), "dgc: axis_name='workers' is unbound"),
        (lambda: crossed(*[optx.chain(shared())] * 2), "dgc: axis_name='workers' is unbound"),
        (lambda: crossed(optx.dgc(**SMALL), optx.dgc()), r"v\['w'\] is float32.*another min_size"),
        (
            lambda: crossed(optx.dgc(), optx.dgc(momentum=0)),
            r"u is a dict, .* nothing .*another momentum",
        ),
        (lambda: crossed(optx.dgc(momentum=0), optx.dgc()), r"u is nothing, .*another momentum"),
        (stacked_state, "with a worker axis"),
        (lambda: optx.per_worker(shared()), "got a transform"),
        (lambda: optx.chain(shared(), optx.chain(optx.dgc())), "must appear once"),
        (lambda: optx.partition({0: optx.chain(shared())}, 0), "cannot go inside partition"),
        (lambda: optx.chain(optx.adam(), shared()), "adam keeps state"),
        (lambda: optx.chain(optx.trace(0.5), optx.accumulate(shared(), 2)), "trace keeps state"),
        (lambda: optx.chain(optx.accumulate(optx.scale(1), 2), shared()), "cannot follow"),
        (lambda: optx.chain(optax.trace(0.5), shared()).init(zeros()), "stage 0 keeps state"),
        (lambda: optx.chain(optax.chain(shared())).init(zeros()), "hides a dgc"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
