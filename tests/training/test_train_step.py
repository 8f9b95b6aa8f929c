"""`train_step` on one device, and the rules that it shares with the other builders of a step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests.helpers import assert_close, assert_same_bits
from tests.training.builders import BUILDERS, build
from tests.training.meshes import draw, rows, token_loss, tokens, weights
from tests.workers import AXIS, mesh_of

pytestmark = pytest.mark.lenient
every_builder = pytest.mark.parametrize("builder", BUILDERS)
linear = lambda w, x: jnp.mean(w * x)
ONES = np.ones(4, "f")


@every_builder
@pytest.mark.parametrize("library", [optx, optax])
def test_it_guards_a_bare_optimizer(builder, library):
    init, step = build(builder, linear, library.adam(0.5))
    w, state, _ = step(1.0, init(1.0), ONES * np.nan)
    w, state, loss = step(w, state, ONES)
    assert_close((w, loss), (0.5, 1), 1e-4)
    assert optx.metrics(init, state)["skipped"] > 0


@every_builder
def test_it_applies_the_loss_scale(builder):
    tiny = amp.auto_cast(lambda w, x: 1e-9 * jnp.tanh(x @ w).mean(), dtype="float16")
    init, step = build(builder, tiny, optx.chain(amp.dynamic_loss_scale(2**24), optx.sgd(1e9)))
    w = jnp.zeros((4, 4))
    assert_close(step(w, init(w), np.ones((4, 4), "f"))[0], np.full((4, 4), -0.25), 2e-3)


def in_a_loop(w, x):
    return jax.lax.scan(
        lambda h, _: ((h.astype("float16") @ w.astype("float16")).astype("f"), 0), x, length=2
    )[0].mean()


@every_builder
@pytest.mark.parametrize(
    "loss_fn", [amp.auto_cast(lambda w, x: jnp.tanh(x @ w).mean(), dtype="float16"), in_a_loop]
)
def test_float16_without_a_loss_scale_is_refused(builder, loss_fn):
    init, step = build(builder, loss_fn, optx.adam())
    with pytest.raises(ValueError, match=r"backward pass computes in float16.*dynamic_loss_scale"):
        step(w := jnp.zeros((4, 4)), init(w), np.ones((4, 4), "f"))


def test_float16_data_and_frozen_float16_weights_need_no_loss_scale():
    loss_fn = jax.checkpoint(lambda p, x: jnp.mean((2 * x) * p["base"].astype("f") * p["w"]))
    groups = optx.partition({0: optx.freeze(), 1: optx.sgd(1.0)}, {"base": 0, "w": 1})
    init, step = optx.train_step(loss_fn, groups)
    params = {"base": jnp.float16(3), "w": jnp.zeros(())}
    assert step(params, init(params), np.float16(ONES))[0] == {"base": 3, "w": -6}


def test_stages_get_the_mean_loss_as_value():
    loss_fn = lambda w, x: w + x.mean()
    init, step = optx.train_step(loss_fn, optax.polyak_sgd(10), micro_batches=4)
    assert step(0.0, init(0.0), np.float32([3, 2, 2.9, 0.1]))[0] == pytest.approx(-2)


def test_the_state_of_a_chain_is_that_of_its_init():
    tx = optx.chain(amp.dynamic_loss_scale(), optx.adam())
    assert_same_bits(optx.train_step(token_loss, tx)[0](weights()), tx.init(weights()))


@pytest.mark.parametrize("parts", [1, 2, 4])
def test_weighted_micro_batches_make_the_step_on_the_whole_batch(parts):
    init, step = optx.train_step(
        token_loss, optx.sgd(1.0), micro_batches=parts, batch_weight=tokens
    )
    loss, grads = jax.value_and_grad(token_loss)(weights(), rows(0))
    params, _, actual = step(weights(), init(weights()), rows(0))
    assert_close((actual, jax.tree.map(np.subtract, weights(), params)), (loss, grads), 1e-4, 1e-6)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_scalar_is_shared_and_a_single_key_is_split(make_key):
    def loss_fn(w, batch):
        assert batch["mode"] == "train"
        return w * batch["gain"], (batch["x"], jax.random.normal(batch["key"]))

    init, step = optx.train_step(loss_fn, optx.sgd(1.0), has_aux=True, micro_batches=3)
    batch = {"x": np.arange(6), "gain": 2.0, "key": make_key(0), "mode": "train"}
    w, _, (_, (seen, drawn)) = step(0.0, init(0.0), batch)
    assert (w, seen.tolist()) == (pytest.approx(-2), [[0, 1], [2, 3], [4, 5]])
    assert_close(drawn, jax.vmap(jax.random.normal)(jax.random.split(make_key(0), 3)))


@pytest.mark.parametrize("builder", ["data_parallel", "local_steps"])
def test_each_worker_draws_its_own_numbers_from_a_single_key(builder):
    loss_fn = lambda w, b: (w * b["x"].mean(), jax.random.normal(b["key"]))
    init, step = build(builder, loss_fn, optx.sgd(1.0), has_aux=True)
    _, _, (_, drawn) = step(0.0, init(0.0), {"x": ONES, "key": jax.random.key(0)})
    assert len(set(drawn.ravel().tolist())) == 2


@pytest.mark.parametrize("builder", ["train_step", "data_parallel"])
def test_model_state_passes_from_one_micro_batch_to_the_next(builder):
    def loss_fn(w, seen, x):
        return w * x.mean(), {
            "rows": seen["rows"] + len(x),
            "most": jnp.maximum(seen["most"], x.max()),
        }

    options = {"has_state": True, "micro_batches": 4, "workers": 1}
    init, step = build(builder, loss_fn, optx.sgd(1.0), **options)
    seen = step(0.0, {"rows": 0.0, "most": 0.0}, init(0.0), np.float32([1, 9, 2, 3, 4, 5, 6, 7]))[1]
    assert seen == {"rows": 8, "most": 9}


def test_model_state_that_would_be_truncated_is_refused():
    loss_fn = lambda w, state, x: (w * x.mean(), {"mean": 0.9 * state["mean"] + 0.1 * x.mean()})
    init, step = optx.train_step(loss_fn, optx.sgd(1.0), has_state=True)
    with pytest.raises(TypeError, match=r"\['mean'\] of the model's state from int32 into a float"):
        step(0.0, {"mean": 0}, init(0.0), ONES)


def test_an_empty_micro_batch_leaves_the_models_state_alone():
    loss_fn = lambda w, mean, x: (w * x.sum() / x.sum(), (mean + x.sum() / x.sum()) / 2)
    options = {"has_state": True, "micro_batches": 4, "batch_weight": jnp.sum}
    init, step = optx.train_step(loss_fn, optx.sgd(1.0), **options)
    assert step(0.0, 0.0, init(0.0), np.float32([1, 0, 1, 0]))[:2] == (-1, 0.75)


@every_builder
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_in_the_models_state_moves_on_after_an_unlucky_draw(builder, make_key):
    def loss_fn(w, key, x):
        key, now = jax.random.split(key)
        return jnp.where(jax.random.uniform(now) < 0.05, jnp.inf, w * x.mean()), key

    init, step = build(builder, loss_fn, optx.sgd(1e-3), has_state=True, workers=1)
    carry = 0.0, make_key(0), init(0.0)
    for _ in range(300):
        carry = step(*carry, ONES)[:3]
    assert 5 <= optx.report(carry[2]).skipped <= 30


def test_a_key_that_the_loss_leaves_alone_is_the_same_on_all_workers():
    loss_fn = lambda w, key, x: (w * x.mean(), (key, jax.random.normal(key)))
    init, step = build("data_parallel", loss_fn, optx.sgd(1.0), has_state=True, has_aux=True)
    drawn = step(0.0, jax.random.key(0), init(0.0), ONES)[3][1]
    assert_close(drawn, np.full(2, jax.random.normal(jax.random.key(0))))


class TestAStuckRun:
    @every_builder
    def test_it_stops_with_the_cause_before_it_donates(self, builder):
        tx = optx.sgd(lambda count: jnp.where(count < 7, 0.1, jnp.nan))
        init, step = build(builder, linear, tx, patience=10, donate=True)
        carry, calls = (jnp.ones(()), init(1.0)), []
        with pytest.raises(RuntimeError, match=r"(?s)last 10 steps.*learning_rate was not finite"):
            for i in range(100):
                carry = step(*carry, ONES)[:2]
                calls.append(i)
        assert 17 <= len(calls) < 27
        assert_close(carry[0], 0.3)

    def test_one_of_two_runs_that_share_a_step_is_found(self):
        init, step = optx.train_step(linear, optx.sgd(1.0), patience=4)
        good, bad = (0.0, init(0.0)), (0.0, init(0.0))
        with pytest.raises(RuntimeError, match="stuck"):
            for _ in range(9):
                good, bad = step(*good, ONES)[:2], step(*bad, ONES * np.nan)[:2]

    def test_it_names_the_line(self):
        init, step = optx.train_step(lambda w, x: w * jnp.log(x).mean(), optx.sgd(1.0), patience=2)
        carry = 1.0, init(1.0)
        with pytest.raises(RuntimeError, match=r"test_train_step.py:\d+, forward pass: log"):
            for _ in range(3):
                carry = step(*carry, -ONES)[:2]
        assert step(*carry, np.e * ONES)[0] == pytest.approx(0, abs=1e-6)

    @pytest.mark.parametrize("outer", [optx.sgd(jnp.array(np.nan)), optx.chain(optax.sgd(np.nan))])
    def test_local_steps_stop_if_outer_never_steps(self, outer):
        mesh = jax.make_mesh((2,), ("x",))
        init, step = optx.local_steps(linear, optx.sgd(1.0), outer, mesh, every=2, patience=4)
        carry = 1.0, init(1.0)
        with pytest.raises(RuntimeError, match="stuck"):
            for _ in range(3):
                carry = step(*carry, np.ones((2, 2), "f"))[:2]

    @every_builder
    @pytest.mark.parametrize(("patience", "good_every"), [(None, 100), (5, 5)])
    def test_a_run_that_is_patient_enough_goes_on(self, builder, patience, good_every):
        init, step = build(builder, linear, optx.sgd(1.0), patience=patience)
        carry = 0.0, init(0.0)
        for i in range(1, 21):
            carry = step(*carry, ONES * (np.nan if i % good_every != 1 else 1))[:2]
        assert carry[0] == -len(range(1, 21, good_every))


@every_builder
@pytest.mark.parametrize("donate", [True, False])
def test_donation(builder, donate):
    init, step = build(builder, linear, optx.adam(), donate=donate)
    old = step(1.0, init(1.0), ONES)[:2]
    step(*old, ONES)
    assert old[0].is_deleted() == donate
    if donate:
        with pytest.raises(ValueError, match=r"were donated to an earlier step.*donate=False"):
            step(*old, ONES)


@pytest.mark.parametrize("devices", [1, 2])
def test_an_array_that_is_given_twice_can_be_donated(devices):
    w = jnp.ones(4)
    x = w if devices == 1 else jax.device_put(ONES, jax.NamedSharding(mesh_of(2), jax.P(AXIS)))
    init, step = optx.train_step(lambda p, x: jnp.mean((p[0] + 2 * p[1]) * x), optx.sgd(4.0))
    assert_close(step([w, w], init([w, w]), x)[0], [0 * ONES, -ONES])


def test_it_runs_under_jit_scan_vmap_and_grad():
    init, step = optx.train_step(
        lambda w, x: jnp.mean((w - x) ** 2), optx.sgd(0.25), micro_batches=2
    )

    def trained(w, batches):
        return jax.lax.scan(lambda c, x: (step(*c, x)[:2], None), (w, init(w)), batches)[0]

    batches = np.ones((2, 3, 4), "f")
    batches[1, 1] = np.nan
    w, state = jax.jit(jax.vmap(trained))(jnp.zeros(2), batches)
    assert (w.tolist(), optx.report(state).skipped.tolist()) == ([0.875, 0.75], [0, 1])
    assert jax.grad(lambda w: trained(w, batches[0])[0])(jnp.zeros(())) == 0.125


def test_diagnose_takes_the_step_and_donates_nothing():
    init, step = optx.train_step(linear, optx.adam(), micro_batches=2)
    w = jnp.ones(())
    assert optx.diagnose(step, w, init(w), ONES * np.inf).argument == "batch"
    assert w == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batches": 3}, r"shape \(4,\).* among 3 micro-batches. Pass a multiple of 3 rows"),
        ({"patience": 0}, "patience must be an integer"),
        ({"donate": 1}, "donate must be a bool"),
        ({"spread_over": "data"}, r"spread_over is 'data', but .* mesh has the axes \(\)"),
        ({"spread_over": 0}, "spread_over must be a mesh axis"),
        ({"tx": optx.dgc(axis_name="data")}, "Use optx.data_parallel"),
        ({"tx": optx.chain(shard_axes="data")}, "for a shard_map of your own"),
        ({"tx": optx.partition({0: optx.freeze()}, 0)}, "freezes every parameter"),
        ({"extra": {"key": 1}}, "step got key, which no stage of tx reads"),
    ],
)
def test_bad_input(options, message):
    options = {"tx": optx.adam()} | options
    extra = options.pop("extra", {})
    with pytest.raises((TypeError, ValueError), match=message):
        init, step = optx.train_step(linear, **options)
        step(1.0, init(1.0), draw(0, 4), **extra)
