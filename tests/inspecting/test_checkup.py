"""What `checkup` finds on an MLP of three layers on the digits, and what it leaves alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import optx
from benchmarks import models
from tests.helpers import stateless

pytestmark = pytest.mark.lenient

ALL = [f"{layer}/{name}" for layer in range(3) for name in "bw"]


@functools.cache
def digits():
    images, labels = load_digits(return_X_y=True)
    return np.float32(images[:64] / 16), np.int32(labels[:64])


def mlp(dtype=jnp.float32):
    rng, sizes = np.random.default_rng(0), [(64, 32), (32, 32), (32, 10)]
    draw = lambda m, n: jnp.asarray(rng.normal(size=(m, n)) / m**0.5, dtype)
    return [{"w": draw(m, n), "b": jnp.zeros(n, dtype)} for m, n in sizes]


def logits(params, x, between=lambda x: x):
    x = between(jax.nn.relu(models.dense(params[0], x)))
    return models.dense(params[2], jax.nn.relu(models.dense(params[1], x)))


def loss(params, batch, **options):
    return models.cross_entropy(logits(params, batch[0], **options), batch[1])


def times(factor):
    return lambda params, batch: factor * loss(params, batch)


def check(loss_fn=loss, tx=None, params=None, batch=None, steps=0, **options):
    init, step = optx.train_step(loss_fn, tx or optx.adamw(3e-3), **options)
    params, batch = mlp() if params is None else params, batch or digits()
    state = init(params)
    for _ in range(steps):
        params, state, _ = step(params, state, batch)
    return optx.checkup(step, params, state, batch)


def column(found, name):
    return np.array([getattr(row, name) for row in found.rows])


def norms(tree):
    return np.array([np.linalg.norm(np.float64(x)) for x in jax.tree.leaves(tree)])


@pytest.mark.parametrize("steps", [0, 5])
def test_the_table_has_the_norms_of_the_step_that_follows(steps):
    tx = optx.chain(optx.amp.static_loss_scale(64), optx.clip_by_global_norm(0.1), optx.adamw(3e-3))
    init, step = optx.train_step(loss, tx)
    params = mlp()
    state = init(params)
    for _ in range(steps):
        params, state, _ = step(params, state, digits())
    before = jax.tree.map(np.array, (params, state))
    found = optx.checkup(step, params, state, digits())
    jax.tree.map(np.testing.assert_array_equal, (params, state), before)
    change = jax.tree.map(np.subtract, step(params, state, digits())[0], before[0])

    assert found.findings == {} and not found.skipped and "nothing wrong" in str(found)
    assert [(row.path, row.layer) for row in found.rows] == [(path, None) for path in ALL]
    expected = {
        "weight": before[0],
        "gradient": jax.grad(loss)(before[0], digits()),
        "update": change,
    }
    for name, tree in expected.items():
        np.testing.assert_allclose(column(found, name), norms(tree), rtol=1e-4)
    assert found.rows[1].ratio == found.rows[1].update / found.rows[1].weight
    assert f"{found.rows[1].gradient:.2e}" in str(found)


@pytest.mark.parametrize("steps", [0, 5])
def test_a_dead_layer_has_no_gradient(steps):
    params = mlp()
    params[1]["b"] -= 10
    found = check(params=params, steps=steps)
    assert found.findings == {"no_gradient": ["0/b", "0/w", "1/b", "1/w", "2/w"]}
    assert "dead" in found.summary and "  1/w" in found.summary


@pytest.mark.parametrize("block", [jax.lax.stop_gradient, jnp.round])
def test_a_gradient_that_is_stopped_too_early(block):
    found = check(functools.partial(loss, between=block))
    assert found.findings == {"no_gradient": ["0/b", "0/w"]}
    assert "stop_gradient" in found.summary


def lora_loss(params, batch):
    first, *rest = mlp()
    return loss([first | {"w": first["w"] + params["a"] @ params["b"]}, *rest], batch)


def test_lora_needs_one_factor_that_is_not_zero():
    zeros = {"a": jnp.zeros((64, 4)), "b": jnp.zeros((4, 32))}
    assert check(lora_loss, params=zeros).findings == {"no_gradient": ["a", "b"]}
    warm_up = optx.adamw(optx.warmup_cosine(1e-3, 10, 100))
    healthy = check(lora_loss, warm_up, zeros | {"a": mlp()[0]["w"][:, :4]})
    assert healthy.findings == {} and healthy.rows[0].gradient == 0


def test_a_constant_that_only_decays_is_named_unless_it_is_frozen():
    params = {"mlp": mlp(), "mean": jnp.ones(()), "unused": jnp.ones(3)}
    shifted = lambda p, b: loss(p["mlp"], (b[0] - jax.lax.stop_gradient(p["mean"]), b[1]))
    assert check(shifted, params=params).findings == {"no_gradient": ["mean", "unused"]}
    labels = {"mlp": "on", "mean": "off", "unused": "off"}
    for tx in [
        optx.partition({"on": optx.adamw(1e-3), "off": optx.freeze()}, labels),
        optax.partition({"on": optax.adamw(1e-3), "off": optax.set_to_zero()}, labels),
    ]:
        found = check(shifted, tx, params)
        assert found.findings == {}
        assert column(found, "frozen").tolist() == [True, *[False] * 6, True]
        assert found.rows[-1].weight == pytest.approx(3**0.5)


def test_a_group_with_a_rate_of_zero_is_not_taken_for_frozen():
    named = lambda off: (
        check(
            tx=optx.chain(
                optx.clip_by_global_norm(1.0),
                optax.partition({0: off, 1: optax.adam(1e-3)}, [0, 1, 1]),
            )
        ).findings
    )
    assert named(optax.set_to_zero()) == {}
    assert named(optax.sgd(0.0)) == {"not_moving": ["0/b", "0/w"]}


@pytest.mark.parametrize("adamw", [optx.adamw, optax.adamw])
@pytest.mark.parametrize(
    ("schedule", "steps", "is_faulty"),
    [
        (optx.warmup_cosine(3e-3, 2, 10), 0, False),
        (optx.warmup_cosine(3e-3, 2, 10), 10, False),  # The run is over, as planned.
        (optx.warmup_cosine(3e-3, 2, 10), 12, True),  # It was counted in epochs.
        (optx.piecewise_constant([10], [3e-3, 0.0]), 10, True),
        (optx.piecewise_constant([500], [0.0, 3e-3]), 3, False),
    ],
)
def test_a_rate_of_zero_is_a_fault_unless_it_will_rise_or_has_just_faded(
    adamw, schedule, steps, is_faulty
):
    found = check(tx=adamw(schedule), steps=steps)
    assert not column(found, "update").any()
    assert found.findings == ({"not_moving": ALL} if is_faulty else {})


def test_an_update_that_is_lost_in_rounding():
    found = check(tx=optx.sgd(1e-10))
    assert found.findings == {"not_moving": ["0/w", "1/w", "2/w"]} and "rounding" in found.summary


def test_a_warm_up_that_a_stage_counts_by_itself():
    def update(grads, count, params=None):
        return jax.tree.map(lambda g: -1e-3 * count * g, grads), count + 1

    assert check(tx=optx.GradientTransformation(lambda _: jnp.zeros(()), update)).findings == {}


@pytest.mark.parametrize("steps", [0, 10])
@pytest.mark.parametrize(
    "tx",
    [
        lambda: optx.chain(optax.adamw(1.0), optx.scale_by_learning_rate(3e-3)),
        lambda: optx.chain(optx.scale_by_adam(), optx.scale(3e-3)),
        lambda: optx.chain(optax.adam(optx.warmup_cosine(1e-3, 5, 99)), stateless(jnp.negative)),
    ],
)
def test_the_wrong_sign(tx, steps):
    assert check(tx=tx(), steps=steps).findings == {"uphill": ALL}


def test_two_rates_of_ours_are_refused_or_found():
    try:
        found = check(tx=optx.chain(optx.adamw(1.0), optx.scale_by_learning_rate(3e-3)))
    except ValueError as error:
        assert "scale_by_learning_rate" in str(error)
    else:
        assert found.findings == {"uphill": ALL}


def test_momentum_that_leads_uphill_is_healthy():
    init, step = optx.train_step(lambda w, c: jnp.sum(w * c), optx.sgd(0.01, momentum=0.9))
    w = jnp.ones(4)
    w, state, _ = step(w, init(w), jnp.ones(4))
    assert optx.checkup(step, w, state, -0.1 * jnp.ones(4)).findings == {}
    old = np.array(w)
    assert (step(w, state, -0.1 * jnp.ones(4))[0] - old).sum() * -0.1 > 0


def test_a_group_that_ascends_is_only_noted():
    ascent = optx.chain(optx.scale_by_adam(), optx.scale(1e-3))
    found = check(tx=optx.partition({0: optx.adam(1e-3), 1: ascent}, [0, 1, 1]))
    assert found.findings == {} and "move up the gradient" in found.summary


@pytest.mark.parametrize("adamw", [optx.adamw, optax.adamw])
def test_a_rate_or_a_decay_that_is_far_too_high(adamw):
    assert check(tx=adamw(0.5)).findings == {"too_long": ["0/w", "1/w", "2/w"]}
    found = check(tx=adamw(3e-3, weight_decay=100.0))
    assert found.findings == {"decay": ["0/w", "1/w", "2/w"]} and "30.0%" in found.summary
    assert "decay" in check(tx=adamw(3e-3, weight_decay=100.0), steps=30).findings


def test_soap_is_judged_before_its_matrices_start_to_move():
    assert check(tx=optx.soap(0.5)).findings == {"too_long": ["0/w", "1/w", "2/w"]}
    matrices = [layer["w"] for layer in mlp()]
    no_biases = lambda params, batch: loss([{"w": w, "b": 0} for w in params], batch)
    backwards = optx.chain(optx.soap(3e-3, weight_decay=0.1), stateless(jnp.negative))
    assert check(no_biases, backwards, matrices).findings == {"uphill": ["0", "1", "2"]}


def test_a_slight_rise_of_a_loss_that_is_zero_by_construction_is_healthy():
    # A policy gradient with centred advantages is 0 on its own samples. LoRA's second factor is
    # still small, so each update is a large part of it, and momentum may lead uphill.
    def log_policy(params):
        first, *rest = mlp()
        tuned = [first | {"w": first["w"] + params["a"] @ params["b"]}, *rest]
        return jax.nn.log_softmax(logits(tuned, digits()[0]))[:, 0]

    objective = lambda params, b: -jnp.mean(jnp.exp(log_policy(params) - b["old"]) * b["advantage"])
    init, step = optx.train_step(objective, optx.adamw(1e-4))
    params = {"a": mlp()[0]["w"][:, :4], "b": jnp.zeros((4, 32))}
    signs = np.float32([1, -1] * 32)
    batch = {"old": log_policy(params), "advantage": signs}
    params, state, _ = step(params, init(params), batch)
    batch = {"old": log_policy(params), "advantage": -0.1 * signs}
    found = optx.checkup(step, params, state, batch)
    assert found.rows[1].ratio > 0.5 and found.findings == {}
    before = objective(params, batch)
    assert objective(step(params, state, batch)[0], batch) > 10 * abs(before)


def test_a_long_step_that_lowers_the_loss_is_healthy():
    found = check(lambda w, x: jnp.mean((w - x) ** 2), optx.sgd(1.0), jnp.ones(4), 9.0)
    assert found.rows[0].ratio == 4 and found.findings == {}


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize(
    "tx",
    [
        lambda: optx.adamw(3e-3),
        lambda: optx.adam(optx.warmup_cosine(3e-3, 10, 99), state_dtype="bfloat16"),
        lambda: optax.adam(3e-3),
    ],
)
def test_a_tiny_loss_drowns_in_eps(tx, steps):
    assert check(times(1e-13), tx(), steps=steps).findings == {"eps": ALL}


def test_a_tiny_loss_with_a_tiny_eps_is_healthy():
    assert check(times(1e-13), optx.adamw(3e-3, eps=1e-20)).findings == {}


def by_hand_in_float16(params, batch):
    params, x = jax.tree.map(lambda x: x.astype(jnp.float16), (params, batch[0]))
    return 1e-7 * models.cross_entropy(logits(params, x).astype(jnp.float32), batch[1])


@pytest.mark.parametrize(
    "loss_fn", [optx.amp.auto_cast(times(1e-7), dtype="float16"), by_hand_in_float16]
)
def test_float16_with_too_low_a_scale(loss_fn):
    tx = lambda scale: optx.chain(optx.amp.static_loss_scale(scale), optx.adamw(3e-3, eps=1e-16))
    found = check(loss_fn, tx(1))
    assert list(found.findings) == ["precision"] and "0/w" in found.findings["precision"]
    assert "loss scale of 1," in found.summary
    assert check(loss_fn, tx(2**30)).findings == {}


def test_a_cancellation_that_bfloat16_cannot_bear():
    offset = lambda x: (x + 300) @ jnp.eye(32) - 300
    loss_fn = functools.partial(loss, between=offset)
    assert list(check(optx.amp.auto_cast(loss_fn)).findings) == ["precision"]
    assert check(loss_fn).findings == {}


@pytest.mark.parametrize("cast", [lambda f: f, optx.amp.auto_cast])
def test_a_fit_that_has_converged(cast):
    x = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
    w = np.linspace(1, 2, 8, dtype=np.float32)
    squares = cast(lambda w, b: jnp.mean((b[0] @ w - b[1]) ** 2))
    for tx in optx.adam(1e-3), optx.sgd(1e-2):
        for error in 0, 1e-7:
            assert check(squares, tx, jnp.asarray(w), (x, x @ w + error)).findings == {}
    hinge = cast(lambda w, b: jax.nn.relu(1 - b[1] * (b[0] @ w)).mean())
    assert check(hinge, None, jnp.asarray(1e3 * w), (x, np.sign(x @ w))).findings == {}
    logistic = cast(lambda w, b: jax.nn.softplus(-b[1] * (b[0] @ w)).mean())
    sure = x[np.abs(x @ w) > 3]
    assert check(logistic, None, jnp.asarray(8 * w), (sure, np.sign(sure @ w))).findings == {}


def test_weights_that_this_batch_does_not_use_are_only_noted():
    def two_tasks(params, batch):
        x, labels, task = batch
        heads = [logits([*params["body"], head], x) for head in params["heads"]]
        return models.cross_entropy(jnp.where(task == 0, *heads), labels)

    params = {"body": mlp()[:2], "heads": [mlp()[2], mlp()[2]]}
    found = check(two_tasks, params=params, batch=(*digits(), 0))
    assert found.findings == {} and "heads/1/w" in found.summary


@pytest.mark.parametrize("hinge", [False, True])
def test_a_critics_last_bias_cancels(hinge):
    def critic_loss(params, batch):
        real, fake = jnp.split(0.1 * logits(params, batch[0])[:, 0], 2)
        if hinge:
            return jax.nn.relu(1 - real).mean() + jax.nn.relu(1 + fake).mean()
        return fake.mean() - real.mean()

    params = mlp()
    params[2] = {"w": params[2]["w"][:, :1], "b": jnp.zeros(1)}
    found = check(critic_loss, params=params)
    assert found.findings == {}


def test_layers_that_start_at_zero_wake_one_after_another():
    def gated(params, batch):
        gate = lambda x: x + params["gate"] * jnp.tanh(x @ params["branch"])
        return loss(params["mlp"], batch, between=gate)

    params = {"mlp": mlp(), "gate": jnp.zeros(32), "branch": mlp()[1]["w"]}
    params["mlp"][2]["w"] *= 0
    found = check(gated, params=params)
    assert found.findings == {} and np.count_nonzero(column(found, "gradient")) == 2


OPTAX = """adabelief adadelta adafactor adagrad adamax adan amsgrad fromage lamb lars lion nadam
    novograd radam rmsprop rprop sign_sgd sm3 yogi contrib.ademamix contrib.cocob contrib.dog
    contrib.dadapt_adamw contrib.muon contrib.prodigy contrib.schedule_free_adamw"""


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["radam", *sorted(set(OPTAX.split()) - {"radam"})])
def test_no_optimizer_of_optaxs_raises_an_alarm(name):
    make = functools.reduce(getattr, name.split("."), optax)
    has_no_rate = name.partition(".")[2] in ("cocob", "dog", "dadapt_adamw", "prodigy")
    init, step = optx.train_step(loss, make() if has_no_rate else make(1e-3))
    params = mlp()
    state = init(params)
    for count in range(21):
        if count in (0, 1, 2, 20):
            found = optx.checkup(step, params, state, digits())
            assert found.findings == {}, f"At step {count}: {found}"
        params, state, _ = step(params, state, digits())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optx.accumulate(tx, 4),
        lambda tx: optax.MultiSteps(tx, 4).gradient_transformation(),
    ],
)
def test_an_open_window_shows_the_update_that_closes_it(wrap):
    healthy = check(tx=wrap(optax.sgd(0.1)), steps=1)
    assert healthy.findings == {}
    np.testing.assert_allclose(column(healthy, "update"), 0.1 * column(healthy, "gradient"), 1e-4)
    assert list(check(tx=wrap(optax.adam(0.5)), steps=1).findings) == ["too_long"]


@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, optx.amp.master_weights, lambda tx: optx.amp.master_weights(tx, extra_bits=16)],
)
def test_bfloat16_weights_show_the_update_before_rounding(wrap):
    loss_fn = optx.amp.auto_cast(loss)
    found = check(loss_fn, wrap(optx.sgd(1e-3)), mlp(jnp.bfloat16), steps=2)
    assert found.findings == {}
    np.testing.assert_allclose(column(found, "update"), 1e-3 * column(found, "gradient"), 1e-2)
    tx = wrap(optx.adamw(3e-3, weight_decay=100.0))
    assert list(check(loss_fn, tx, mlp(jnp.bfloat16)).findings) == ["decay"]


def test_a_step_that_would_be_skipped_is_not_judged():
    x, labels = digits()
    found = check(batch=(x * np.nan, labels))
    assert found.skipped and found.findings == {}
    assert "loss is nan" in found.summary and "optx.diagnose" in found.summary

    tx = optx.chain(optx.amp.dynamic_loss_scale(2.0**24), optx.adamw(0.5))
    found = check(optx.amp.auto_cast(loss, dtype="float16"), tx)
    assert found.skipped and found.findings == {} and "backs off" in found.summary


def test_extra_arguments_reach_the_stages():
    def update(grads, state, params=None, *, rate):
        return jax.tree.map(lambda g: -rate * g, grads), state

    init, step = optx.train_step(loss, optx.GradientTransformation(lambda _: (), update))
    named = lambda **extra: list(optx.checkup(step, mlp(), init(mlp()), digits(), **extra).findings)
    assert named(rate=0.1) == [] and named(rate=-0.1) == ["uphill"]
    with pytest.raises(TypeError, match="got speed, which no stage"):
        named(rate=0.1, speed=1)


def test_a_gate_judges_only_the_real_gradient():
    gated = lambda limit: check(
        tx=optx.chain(optx.skip_if(lambda norm, loss: loss > limit), optx.adamw(0.5))
    )
    assert gated(1.0).skipped and "gate" in gated(1.0).summary
    assert list(gated(9.0).findings) == ["too_long"]


def test_a_second_checkup_traces_nothing():
    traces = []
    init, step = optx.train_step(lambda *args: traces.append(1) or loss(*args), optx.adam(1e-3))
    params = mlp()
    params, state, _ = step(params, init(params), digits())
    optx.checkup(step, params, state, digits())
    params, state, _ = step(params, state, digits())
    optx.checkup(step, params, state, digits())
    assert len(traces) == 2  # One for the step, and one for the first checkup.


def test_bad_calls_are_refused():
    init, step = optx.train_step(loss, optx.adam(1e-3))
    params = mlp()
    args = params, init(params), digits()
    for wrong in init, loss, optx.adam(1e-3):
        with pytest.raises(TypeError, match="step must be the step that train_step"):
            optx.checkup(wrong, *args)
    with pytest.raises(TypeError, match=r"order is checkup\(step, model, state, batch\)"):
        optx.checkup(step, *args[:2])
    with pytest.raises(TypeError, match="state in place of the parameters"):
        optx.checkup(step, args[1], args[0], args[2])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda *args: optx.checkup(step, *args))(*args)
    step(*args)
    with pytest.raises(ValueError, match="donated"):
        optx.checkup(step, *args)

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("workers",))
    _, rounds = optx.local_steps(loss, optx.sgd(0.1), optx.sgd(1.0), mesh, every=2)
    with pytest.raises(TypeError, match=r"optx.train_step\(loss_fn, inner\)"):
        optx.checkup(rounds, *args)


OURS = {
    "soap": lambda: optx.soap(3e-3),
    "soap in a warm-up": lambda: optx.soap(optx.warmup_cosine(3e-3, 5, 100), weight_decay=0.1),
    "amsgrad": lambda: optx.adam(3e-3, amsgrad=True),
    "compact": lambda: optx.compact(optax.adam(3e-3), mu="bfloat16", nu="bfloat16"),
    "injected": lambda: optax.inject_hyperparams(lambda rate: optx.chain(optx.nadam(rate)))(3e-3),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", OURS)
def test_any_second_moment_tells_a_tiny_loss_from_a_healthy_one(name):
    init, step = optx.train_step(lambda params, batch: batch[2] * loss(params, batch), OURS[name]())
    for factor, kinds in (1.0, []), (1e-13, ["eps"]):
        params, batch = mlp(), (*digits(), factor)
        state = init(params)
        for count in range(13):
            if count in (0, 1, 2, 10, 12):
                found = optx.checkup(step, params, state, batch)
                assert list(found.findings) == kinds, f"At step {count}: {found}"
            params, state, _ = step(params, state, batch)
