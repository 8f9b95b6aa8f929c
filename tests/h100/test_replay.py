"""The program that XLA compiles for an H100, run on the CPU and compared with the CPU's own."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from examples import digits
from optx import amp
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, mostly_full, step_fn
from tests.laws.nestings import REPRESENTATIVES
from tools import whole_steps
from tools.replay import replay
from tools.whole_steps import CASES, PROGRAMS, Case

pytestmark = [pytest.mark.lenient, pytest.mark.usefixtures("replayer")]


def test_a_replay_shows_the_gpu_compilers_rewrites():
    """If this fails, the compiler keeps round trips now, and the other tests here prove little."""
    x = np.float32([1 / 3, 1e5])
    round_trip = lambda x: x.astype("float16").astype("float32") * 2
    assert np.isinf(jax.jit(round_trip)(x)[1])
    assert_same_bits(replay(round_trip, x)(x), 2 * x)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_replay_computes_a_dense_layer(dtype):
    rng = np.random.default_rng(0)
    x, w, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(48, 64), (64, 256), (256,)])
    layer = lambda x, w, b: (jax.nn.relu(x @ w + b), w.T @ x.T)
    assert_same_bits(replay(layer, x, w, b)(x, w, b), (np.maximum(x @ w + b, 0), w.T @ x.T))


# The cases take the programs in turn. `run.py bench gpu` runs them on a card.
EVERY_WAY = list(zip(CASES, itertools.cycle(PROGRAMS[::-1])))


@pytest.mark.parametrize(
    "way", mostly_full(EVERY_WAY, EVERY_WAY[:1]), ids=lambda w: f"{w[0]}, {w[1]}"
)
def test_whole_steps_agree_with_the_cpu(way):
    name, program = way
    assert whole_steps.differences(CASES[name], program, replay) == []


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [n for n in catalog.TRANSFORMS if n in {*REPRESENTATIVES, "soap", "muon_split"}]
)
def test_a_transform_of_each_kind_agrees_with_the_cpu_over_float16(name):
    tx = optx.chain(catalog.TRANSFORMS[name])
    if not name.startswith("master"):
        tx = amp.master_weights(tx)
    assert whole_steps.differences(Case(tx, "float16"), PROGRAMS[1], replay) == []


def test_the_comparison_notices_a_missed_skip_and_a_drifting_master():
    case, cpu = CASES["float16, float32 masters and moments"], whole_steps.on(jax.devices()[0])

    def faulty(fn, *args):
        run = cpu(fn, *args)
        return lambda carry, batch: run(carry, batch | {"spike": 0 * batch["spike"]})

    found = " ".join(whole_steps.differences(case, PROGRAMS[0], faulty))
    assert "The GPU skipped the steps []" in found
    assert "The master of w is off" in found


def embedding_step(tx, loss):
    def step(params, state, tokens):
        return step_fn(tx)(params, state, amp.value_and_grad(loss, state)(params, tokens)[1])

    return step


@pytest.mark.parametrize("stages", mostly_full(["adam", "dgc"], ["adam"]))
def test_an_overflow_in_an_embeddings_gradient_is_skipped(stages):
    stages = {"adam": [optx.adam()], "dgc": [optx.dgc(), optx.sgd(0.1)]}[stages]
    tx = optx.chain(amp.dynamic_loss_scale(), optx.clip_by_global_norm(1.0), *stages)
    emb, tx = amp.decorate(jnp.full((256, 128), 0.01), tx, level="O2")
    loss = amp.auto_cast(
        lambda emb, tokens: 2 * emb[tokens].sum(-1).mean(), dtype="float16", level="O2"
    )
    args = emb, tx.init(emb), np.zeros(8, np.int32)
    after, state = replay(embedding_step(tx, loss), *args)(*args)
    assert optx.report(state).skipped == 1
    assert_same_bits((after, state.inner), (emb, args[1].inner))


def test_a_float32_gradient_that_passed_through_float16_is_one_value_for_all_stages():
    """The compiler may drop that cast, and with it the overflow. Then it must do so for all."""
    tx = optx.chain(optx.dgc(min_size=4), optx.sgd(1.0))
    params, x = jnp.zeros((256, 128)), np.full((256, 128), 1e5, np.float32)
    loss = lambda params, x: jnp.sum(params.astype("float16").astype("float32") * x)
    args = params, tx.init(params), x
    after, state = replay(embedding_step(tx, loss), *args)(*args)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((after, state.inner)))
    assert after.any() == optx.report(state).finite


def test_a_subnormal_float16_gradient_is_not_flushed():
    tx, grads = optx.chain(optx.scale(1)), np.float16([2.0**-24, 2.0**-15])
    args = grads, tx.init(params := np.zeros(2, np.float32)), params
    assert_same_bits(replay(tx.update, *args)(*args)[0], np.float32(grads))


@pytest.mark.parametrize("extra_bits", mostly_full([None, 16, 8], [16]))
def test_masters_add_up_across_the_steps_of_one_program(extra_bits):
    tx, w = (
        amp.master_weights(optx.sgd(1e-4), extra_bits=extra_bits),
        jnp.full(512, 1.5, "bfloat16"),
    )

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    train = lambda carry, grads: jax.lax.scan(step, carry, grads, unroll=4)[0]
    args = (w, tx.init(w)), jnp.ones((16, 512), "bfloat16")
    w, state = replay(train, *args)(*args)
    assert_close(amp.master_params(state, w).mean(), 1.4984, rtol=0, atol=1e-5)


def test_the_compact_wire_keeps_its_rounding_error():
    tx, grads = optx.dgc(sparsity=(0.5,), min_size=2, wire="compact"), np.float32([1 + 2.0**-10, 0])
    args = grads, tx.init(grads)
    updates, state = replay(tx.update, *args)(*args)
    assert (updates.tolist(), state.v.tolist()) == ([1, 0], [2.0**-10, 0])


@pytest.mark.full
def test_the_readmes_step_learns_the_digits_in_float16_through_planted_overflows():
    x, y, x_test, y_test = digits.load()
    tx = optx.chain(
        amp.dynamic_loss_scale(2.0**10), optx.clip_by_global_norm(1.0), optx.nadam(3e-3)
    )
    start, tx = amp.decorate(digits.init_params(jax.random.key(0)), tx, level="O2")
    # The gain leaves the loss finite, and overflows float16 only on the way back.
    loss_fn = lambda params, x, y, gain: gain * digits.loss_fn(params, x, y)

    def step(params, state, *batch):
        half_loss = amp.auto_cast(loss_fn, dtype="float16", level="O2")
        _, grads = amp.value_and_grad(half_loss, state)(params, *batch)
        params, state = step_fn(tx)(params, state, grads)
        return params, state, optx.report(state).finite

    planted, picks = [0, 100, 101, 250], np.random.default_rng(0).integers(len(x), size=(400, 64))
    batches = [(x[i], y[i], np.float32(1e5 if n in planted else 1)) for n, i in enumerate(picks)]
    accuracies = []
    for run in (jax.jit(step), replay(step, start, tx.init(start), *batches[0])):
        params, state, skipped = start, tx.init(start), []
        for n, batch in enumerate(batches):
            params, state, finite = run(params, state, *batch)
            skipped += [] if finite else [n]
        assert skipped == planted
        predictions = digits.logits(amp.master_params(state, params), x_test).argmax(axis=1)
        accuracies.append(np.mean(predictions == y_test))
    assert min(accuracies) > 0.97
    assert accuracies[1] >= accuracies[0] - 0.005  # Two of the 450 images.


def test_an_update_that_rounds_to_zero_in_float16_leaves_the_weight_alone():
    add = lambda params, updates: optx.apply_updates(params, updates.astype(jnp.float16))
    args = np.full(256, 0.5, "f"), np.full(256, -2.5e-8, "f")
    assert_close(replay(add, *args)(*args), args[0], 1e-6)
