import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from benchmarks import loss_scale as benchmark
from optx import amp
from tests import workers
from tests.helpers import (
    assert_close,
    assert_same_bits,
    poisoned,
    random_tree,
    run,
    scaled,
    stateless,
)


def scaled_sgd(*args, **settings):
    return optx.chain(amp.dynamic_loss_scale(*args, **settings), optx.sgd(1))


def test_300_bad_steps_in_a_row():
    params, state = run(scaled_sgd(min_scale=3), random_tree(), [poisoned(random_tree())] * 300)
    assert_same_bits(params, random_tree())
    assert optx.report(state)[:3] == (0, 300, 300)
    assert optx.report(state).loss_scale == 3


@pytest.mark.parametrize(("max_scale", "grad"), [(2.0**24, 0.5), (2.0**126, 2.0**-70)])
def test_300_good_steps_each_divide_by_the_scale_that_multiplied(max_scale, grad):
    tx = scaled_sgd(growth_interval=1, max_scale=max_scale)

    def body(state, x):
        return tx.update(amp.value_and_grad(lambda w: x * w, state)(1.0)[1], state)[::-1]

    state, updates = jax.lax.scan(body, tx.init(1.0), jnp.full(300, grad))
    assert optx.report(state).loss_scale == max_scale
    assert updates.tolist() == [-grad] * 300


def test_a_float16_initial_scale_grows_past_float16():
    _, state = run(scaled_sgd(jnp.float16(2**15), growth_interval=1), 0.0, [0.0])
    assert_same_bits(optx.report(state).loss_scale, np.float32(65536))


def test_a_static_scale_skips_but_never_moves():
    tx = optx.chain(amp.static_loss_scale(4), optx.sgd(1))
    params, state = run(tx, 0.0, [np.inf] * 3 + [4.0] * 2001)
    assert (params, optx.report(state).skipped, optx.report(state).loss_scale) == (-2001, 3, 4)


@pytest.mark.full
@pytest.mark.parametrize("clip", [optx.clip_by_global_norm(1.0), optx.clip_by_norm(1.0)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_checkpoint_brings_a_tiny_scale_to_a_default_transform(clip, dtype):
    grads = jnp.zeros(20_000, dtype).at[:2].set(jnp.array([3, 4], dtype) * 2.0**-80)
    saved = optx.chain(amp.dynamic_loss_scale(2.0**-80, min_scale=2.0**-80), clip).init(grads)
    updates, state = optx.chain(amp.dynamic_loss_scale(), clip).update(grads, saved)
    assert_close((optx.report(state).grad_norm, updates[:2]), (5, np.array([0.6, 0.8])))


@pytest.mark.parametrize(
    ("grad", "weight", "cause"),
    [(np.nan, 0, "batch_weight=0"), (1.0, -1, "negative"), (-1.0, 1, "non-finite update")],
)
def test_a_skip_that_is_no_overflow_leaves_the_scale_and_its_counters(grad, weight, cause):
    stages = amp.dynamic_loss_scale(1024, growth_interval=31), stateless(jnp.sqrt)
    tx = optx.chain(*stages, optx.accumulate(optx.sgd(1), 2), check_updates=True)
    state, update = tx.init(0.0), jax.jit(tx.update)
    for i in range(40):
        _, state = update(
            grad if i % 4 == 3 else 1.0, state, batch_weight=weight if i % 4 == 3 else 1
        )
    assert (optx.report(state).skipped, optx.report(state).loss_scale) == (10, 1024)
    assert cause in optx.explain(state, 0.0)
    assert optx.report(update(1.0, state, batch_weight=1)[1]).loss_scale == 2048
    assert optx.report(update(np.nan, state, batch_weight=1)[1]).loss_scale == 512


def test_float64_is_unscaled_in_float64(x64):
    params, _ = run(scaled_sgd(1000), 0.0, [1000 / 3])
    assert_close(params, -1 / 3, rtol=1e-15, atol=0)


def test_scaling_rescues_a_gradient_that_float16_would_flush():
    loss = lambda w: 2.0**-30 * w.astype(jnp.float32)
    w = jnp.float16(1)
    state = scaled_sgd().init(w)
    value, grad = amp.value_and_grad(loss, state)(w)
    assert jax.grad(loss)(w) == 0
    assert value == amp.unscale(grad, state) == 2.0**-30
    assert jax.grad(lambda w: amp.scale_loss(loss(w), state))(w) == grad


def test_value_and_grad_with_aux_keywords_and_integer_leaves():
    params = {"w": jnp.float32(3), "ids": jnp.arange(2)}
    state = scaled_sgd(4).init(params)
    loss = lambda p, *, k: (k * p["w"] ** 2, {"w": p["w"]})
    (value, aux), grads = amp.value_and_grad(loss, state, has_aux=True)(params, k=2)
    assert (value, aux["w"], grads["w"], amp.unscale(grads, state)["w"]) == (18, 3, 48, 12)
    assert amp.unscale(grads, state)["ids"].dtype == jax.dtypes.float0


@pytest.mark.parametrize("tx", [optx.adam(), optx.chain(), optx.clip_by_norm(1)])
def test_without_a_scale_nothing_is_scaled(tx):
    state, loss = tx.init(0.0), jnp.float16(2)
    assert amp.scale_loss(loss, state) is loss
    assert amp.value_and_grad(jnp.square, state)(3.0) == (9, 6)
    assert_same_bits(amp.unscale(loss, state), np.float32(2))


def test_mistaken_arguments():
    tx, params = scaled_sgd(), random_tree()
    state = tx.init(params)
    for call, message in [
        (lambda: amp.scale_loss(state, 1.0), r"order is scale_loss\(loss, state\)"),
        (lambda: amp.scale_loss(1.0, tx), "state must be the optimizer's state"),
        (lambda: amp.value_and_grad(jnp.sum, params), "state must be the optimizer's state"),
        (lambda: amp.value_and_grad(state, jnp.sum), r"order is value_and_grad\(fn, state\)"),
        (lambda: amp.value_and_grad(lambda x: (x, x), state)(1.0), "has_aux=False, fn returned"),
        (lambda: amp.value_and_grad(jnp.sum, state, has_aux=True)(1.0), "has_aux=True, fn"),
        (lambda: amp.unscale(state, params), r"order is unscale\(grads, state\)"),
        (lambda: amp.load_state_dict(amp.state_dict(state), state), "The order is"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


PLAIN = scaled_sgd()
SHAPE = 8, 20_000  # Runs and steps.
GOOD, BAD = [np.inf], [0.0]


@functools.partial(jax.jit, static_argnums=0)
def _scan(tx, state, limits, fault):
    def body(state, limit):
        scale = state.loss_scale.scale
        _, state = tx.update(jnp.where(scale > limit, fault, scale), state)
        return state, state.loss_scale.scale

    return jax.lax.scan(body, state, limits)


def feed(limits, state=None, *, fault=np.nan, tx=PLAIN, **settings):
    """The last state and each step's scale. A step overflows if the scale is above its limit."""
    # The settings live in the state, so one compiled loop serves them all.
    state = scaled_sgd(**settings).init(0.0) if state is None else state
    state, scales = _scan(tx, state, np.float32(limits), np.float32(fault))
    return state, np.asarray(scales)


SETTINGS = [
    {},
    {"min_scale": 2.0**-126},
    {"init_scale": 2.0**24},
    {"init_scale": 1000, "min_scale": 3, "max_scale": 1000},
    {"backoff_factor": 0.9, "growth_factor": 1.1},
    {"backoff_factor": 0.01},
    {"backoff_interval": 3},
    {"growth_interval": 2**31 - 1},
]


class TestRebound:
    @pytest.fixture(scope="class")
    @staticmethod
    def simulate():
        return benchmark.simulator()

    @pytest.mark.parametrize("norm", [1, 0.01, 1e-4, 2e-5, 1e-7])
    def test_scattered_bad_batches_leave_the_gradients_large(self, norm, simulate):
        scales, _ = simulate(benchmark.bad_batches(200)(np.random.default_rng(1), SHAPE), norm)
        assert np.median(scales, 1).min() >= min(256 / norm, 2**24)

    @pytest.mark.parametrize("size", [40, 100, 400])
    @pytest.mark.parametrize(("one_in", "is_regular"), [(50, True), (70, False)])
    @pytest.mark.parametrize("norm", [1, 1e-3])  # LoRA's are far below those of its activations.
    def test_rare_heavy_batches_are_taken(self, size, one_in, is_regular, norm, simulate):
        rng = np.random.default_rng(1)
        limits, norms = benchmark.with_heavy_batches(rng, SHAPE, size, one_in, is_regular, norm)
        _, skipped = simulate(limits, norms)
        assert np.mean(skipped, 1, where=norms > 10 * norm).max() < 0.1

    @pytest.mark.parametrize("with_loss", [True, False])
    def test_a_rare_task_is_learned_in_float16(self, with_loss):
        tx = optx.chain(amp.dynamic_loss_scale(), optx.sgd(1.0))
        loss_fn = lambda w, x: jnp.sum(w.astype("float16") * x, dtype="float32")

        def step(carry, x):
            loss, grads = amp.value_and_grad(loss_fn, carry[1])(carry[0], x)
            updates, state = tx.update(grads, carry[1], **{"loss": loss} if with_loss else {})
            return (carry[0] + updates * 2.0**-10, state), None

        batches = np.where(np.arange(20_000)[:, None] % 50 == 49, [0, 50], [0.5, 0])
        w = jax.lax.scan(step, (jnp.zeros(2), tx.init(jnp.zeros(2))), np.float16(batches))[0][0]
        assert -w[1] * 2**10 / 50 >= 0.95 * 400

    @pytest.mark.parametrize("name", benchmark.OVERFLOWS)
    @pytest.mark.parametrize("norm", [1, 1e-6])
    def test_real_overflows_cost_few_steps(self, name, norm, simulate):
        limits = benchmark.OVERFLOWS[name](np.random.default_rng(1), SHAPE)
        scales, skipped = simulate(limits, norm)
        assert skipped.mean(1).max() < 0.015
        assert skipped[limits > 0].mean() < 0.003
        # It does not buy that with a needlessly low scale: one step in 200 bears no more than this.
        bearable = np.quantile(limits[limits > 0], 0.005)
        assert np.median(scales) > bearable / (32 if limits.all() else 64)

    @pytest.mark.parametrize("settings", SETTINGS, ids=str)
    def test_after_a_burst_the_gradients_are_soon_large_again(self, settings):
        enough = min(2048, settings.get("max_scale", np.inf))
        for before, burst in [(0, 90), (100, 90), (100, 200)]:
            for fault in np.nan, np.inf:
                limits = GOOD * before + BAD * burst + GOOD * (500 - before - burst)
                _, scales = feed(limits, fault=fault, **settings)
                assert scales[before + burst - 1] < enough
                assert enough <= scales[-1] < 2**15

    def test_it_does_not_rise_early_while_the_gradients_are_large(self):
        _, scales = feed(BAD * 12 + GOOD * 488, init_scale=2.0**24)
        assert scales[11:].tolist() == [4096] * 489

    @pytest.mark.parametrize("second", [1, 16])
    def test_it_survives_more_bad_batches_on_the_way_back(self, second):
        _, scales = feed((BAD * 16 + GOOD * 3 + BAD * second + GOOD * 500)[:500])
        assert scales[85] == scales[-1] == 2**14

    @pytest.mark.parametrize("growth_interval", [1, 5, 100])
    def test_under_fast_growth_it_skips_little_more_than_the_plain_rule(self, growth_interval):
        plain = scaled_sgd(rebound=False)
        states = [feed([9] * 5000, tx=tx, growth_interval=growth_interval) for tx in (PLAIN, plain)]
        ours, theirs = (int(optx.report(state).skipped) for state, _ in states)
        assert ours <= 1.2 * theirs + 10

    def test_a_scale_that_the_plain_rule_has_run_down_recovers(self):
        limits = (GOOD * 199 + BAD) * 25
        state, scales = feed(limits, tx=scaled_sgd(rebound=False))
        assert scales[-1] == 1
        for _ in range(5):
            state, scales = feed(limits, state)
        assert np.median(scales) >= 256

    def test_without_it_the_rest_of_a_rebound_is_dropped(self):
        state, _ = feed(BAD * 500)
        _, scales = feed(GOOD * 500, state, tx=scaled_sgd(rebound=False))
        assert scales.max() == 1

    @pytest.mark.parametrize("settings", [{}, {"backoff_factor": 1 / 3, "backoff_interval": 3}])
    def test_it_resumes_after_any_step(self, settings):
        tx = scaled_sgd(**settings)
        state = fresh = tx.init(0.0)
        for limit in BAD * 16 + GOOD * 2 + BAD + GOOD * 2:
            state, _ = feed([limit], state)
            saved = json.loads(json.dumps(amp.state_dict(state)))
            assert_same_bits(amp.load_state_dict(fresh, saved).loss_scale, state.loss_scale)
            # Paddle compares each count with `==`, and rounds the ratio to float32.
            assert saved.keys() == amp.state_dict(fresh).keys()
            assert 0 <= saved["decr_count"] < saved["decr_every_n_nan_or_inf"]
            assert 0 <= saved["incr_count"] < saved["incr_every_n_steps"]
            assert np.float32(saved["decr_ratio"]) == fresh.loss_scale.backoff_factor
        assert_same_bits(optx.convert_state(state, tx, 0.0), state)

    @pytest.mark.parametrize("ratio", [1 / 3, 0.8, float(np.float32(0.8)), 1e-50])
    def test_a_peers_dict_brings_no_debt(self, ratio):
        saved = amp.state_dict(PLAIN.init(0.0)) | {"decr_ratio": ratio}
        assert amp.load_state_dict(PLAIN.init(0.0), saved).loss_scale.bad_steps == 0

    def test_a_derivative_through_a_rebound(self):
        def final(x):
            def body(state, fault):
                return PLAIN.update(amp.scale_loss(x, state) + fault, state, loss=x)[::-1]

            return jax.lax.scan(body, PLAIN.init(0.0), np.float32([np.inf] * 4 + [0] * 6))[1].sum()

        assert jax.jit(jax.grad(final))(2.0) == -6


class TestBadLoss:
    @pytest.mark.parametrize(
        "loss",
        [float("nan"), np.float16("inf"), jnp.bfloat16(-np.inf), np.float32([1, np.nan])],
        ids=str,
    )
    def test_it_leaves_the_scale_and_its_counters(self, loss):
        before, _ = feed(GOOD)
        for grad in np.nan, np.inf, 1.0:
            _, state = PLAIN.update(grad, before, loss=loss)
            assert_same_bits(state.loss_scale, before.loss_scale)
            assert optx.report(state).skipped == 1
        text = optx.explain(PLAIN.update(np.nan, before, loss=loss)[1], 0.0)
        assert "the loss was not finite; the gradients held a NaN" in text
        assert "backing off" not in text

    @pytest.mark.parametrize("loss", [None, 1, 2.0, np.float16([6e4, 6e4]), {"a": 1.0}], ids=str)
    def test_with_any_other_loss_an_overflow_counts(self, loss):
        _, state = PLAIN.update(np.inf, feed(GOOD)[0], loss=loss)
        assert optx.report(state).loss_scale == 2**15
        assert "the loss was not finite" not in optx.explain(state, 0.0)

    def test_the_peers_rule_ignores_it(self):
        _, state = scaled_sgd(rebound=False).update(np.nan, PLAIN.init(0.0), loss=np.nan)
        assert optx.report(state).loss_scale == 2**15

    @pytest.mark.parametrize("how", ["shard_map", "unchecked"])
    def test_one_workers_loss_holds_the_scale_on_all(self, how):
        exchange = optx.dgc(min_size=4, sparsity=(0.5,), axis_name=workers.AXIS)
        tx = optx.chain(amp.dynamic_loss_scale(8), exchange)
        state, update = workers.by_hand(tx, jnp.zeros(4), 2, how)
        _, state = update(np.full((2, 4), np.nan, "f"), state, loss=np.float32([1, np.nan]))
        assert [shard.data for shard in state.loss_scale.scale.addressable_shards] == [8, 8]

    def test_data_parallel_supplies_it(self):
        init, step = optx.data_parallel(lambda w, x: w * x[0], scaled_sgd(8), workers.mesh_of(2))
        w, state, _ = step(jnp.ones(()), init(jnp.ones(())), np.float32([1, np.nan]))
        assert (optx.report(state).skipped, optx.report(state).loss_scale) == (1, 8)
        _, state, _ = step(w, state, np.float32([1, 1e38]))
        assert optx.report(state).loss_scale == 4


class TestStateDict:
    @pytest.fixture
    def state(self):
        tx = scaled_sgd(
            1000, growth_factor=1.1, backoff_factor=0.7, growth_interval=3, backoff_interval=2
        )
        return run(tx, 0.0, [np.inf, np.inf, 1.0])[1]

    @pytest.mark.parametrize("codec", [json, pickle])
    def test_round_trip_replaces_settings_and_counters(self, state, codec):
        fresh = optx.chain(amp.static_loss_scale(2), optx.sgd(1)).init(0.0)
        loaded = amp.load_state_dict(fresh, codec.loads(codec.dumps(amp.state_dict(state))))
        assert_same_bits(loaded, fresh._replace(loss_scale=state.loss_scale))

    def test_a_loaded_state_steps_by_the_loaded_settings(self, state):
        tx = scaled_sgd()
        saved = amp.state_dict(state) | {"scale": np.array([700], np.float32)}
        loaded = amp.load_state_dict(tx.init(0.0), saved)
        params, loaded = run(tx, 0.0, [scaled(jnp.ones(()), loaded)] * 2, loaded)
        assert_close((params, optx.report(loaded).loss_scale), (-2, 770))

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"scale": np.nan}, "scale must be in"),
            ({"scale": [1.0, 2.0]}, "scale must be a plain number"),
            ({"scale": "1024"}, "scale must be a plain number"),
            ({"scale": 2.0**30}, "scale must be between min_scale=1.0 and max_scale"),
            ({"incr_ratio": 0.5}, "incr_ratio must be finite and > 1"),
            ({"decr_ratio": 2}, r"decr_ratio must be in \(0, 1\)"),
            ({"incr_count": -1}, "incr_count must be an integer"),
            ({"incr_every_n_steps": 0}, "incr_every_n_steps must be an integer"),
            ({"use_dynamic_loss_scaling": "false"}, "must be a bool"),
            ({"hysteresis": 2}, r"has unknown \['hysteresis'\]"),
        ],
    )
    def test_a_broken_value(self, state, change, message):
        with pytest.raises(ValueError, match=message):
            amp.load_state_dict(state, amp.state_dict(state) | change)

    def test_missing_parts(self, state):
        saved = amp.state_dict(state)
        with pytest.raises(ValueError, match="the state has no loss scale"):
            amp.load_state_dict(optx.chain().init(0.0), saved)
        del saved["decr_count"]
        with pytest.raises(ValueError, match=r"lacks \['decr_count'\]"):
            amp.load_state_dict(state, saved)
        with pytest.raises(ValueError, match=r"empty.*disabled GradScaler"):
            amp.load_state_dict(state, {})
