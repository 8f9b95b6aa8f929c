import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests import reference
from tests.helpers import assert_close, assert_no_update, assert_same_bits, random_tree, run, scaled


def updates_for(tx, grads, weights):
    state, updates = tx.init(0.0), []
    for grad, weight in zip(grads, weights, strict=True):
        update, state = tx.update(grad, state, 0.0, batch_weight=jnp.asarray(weight))
        updates.append(float(update))
    return updates, state


def test_inner_steps_on_means_and_its_schedule_counts_updates():
    rates, gradients = [0.1, 0.01], [random_tree(seed) for seed in range(1, 8)]
    tx = optx.chain(optx.accumulate(optx.adam(optx.piecewise_constant([1], rates)), 3))
    params, state = run(tx, random_tree(), gradients)
    means = np.array([g["w"] for g in gradients[:6]], float).reshape(2, 3, 2, 3).mean(1)
    assert_close(
        params["w"], reference.adaptive(np.array(random_tree()["w"]), means, rates.__getitem__)
    )
    assert optx.report(state).steps == 7


def test_a_skipped_micro_batch_does_not_count():
    tx = optx.chain(amp.dynamic_loss_scale(8, growth_interval=1), optx.accumulate(optx.sgd(1), 2))
    state, updates, scales = tx.init(0.0), [], []
    for grad in jnp.array([np.nan, 1, 3]):
        scales.append(optx.report(state).loss_scale)
        update, state = tx.update(scaled(grad, state), state)
        updates.append(update)
    assert scales == [8, 4, 8]
    assert_no_update(updates[:2])
    assert updates[2] == -2


@pytest.mark.full
@pytest.mark.parametrize("wrap", [optx.chain, amp.master_weights, lambda tx: tx])
def test_nothing_moves_between_updates(wrap):
    tx, params = wrap(optx.accumulate(optx.adamw(1e-4), 2)), random_tree(dtype=jnp.bfloat16)
    params, state = run(tx, params, [params] * 2)
    assert_no_update(tx.update(params, state, params)[0])


def test_batch_weight():
    tx = optx.accumulate(optx.sgd(1.0), 2)
    assert updates_for(tx, [1.0, 3.0, 9.0, 5.0], [1, 3, 0, 2])[0] == [0, -2.5, 0, -5]
    assert updates_for(tx, [1.0, 3.0, 7.0, 7.0], [1, 3, 0, 0])[0] == [0, -2.5, 0, 0]


def test_nested_accumulation_keeps_the_weights():
    tx = optx.accumulate(optx.accumulate(optx.sgd(1.0), 2), 2)
    grads, weights = [1.0, 2.0, 3.0, 4.0], [1, 2, 3, 10]
    assert_close(updates_for(tx, grads, weights)[0], [0, 0, 0, -np.average(grads, weights=weights)])


@pytest.mark.parametrize("weight", [np.nan, np.inf, -1.0])
def test_a_bad_weight_skips_the_micro_batch(weight):
    tx = optx.chain(optx.accumulate(optx.sgd(1.0), 2))
    updates, state = updates_for(tx, [1.0, 100.0, 3.0], [1, weight, 1])
    assert updates == [0, 0, -2]
    assert "batch_weight" in optx.explain(state, 0.0)


def test_a_chain_inside_guards_each_micro_batch():
    tx = optx.accumulate(optx.chain(optx.clip_by_global_norm(1), optx.sgd(1)), 2)
    updates, state = updates_for(tx, [-8.0, np.inf, 9.0], [1, 1, 1])
    assert updates == [0, 0, -0.5]  # The clip saw the mean, not the norm that the guard saw.
    assert optx.report(state).skipped == 1


def test_groups_accumulate_apart():
    groups = {n: optx.accumulate(optx.sgd(1), n) for n in (1, 2)}
    params, _ = run(optx.chain(optx.partition(groups, [1, 2])), [0.0, 0.0], [[1.0, 1.0]] * 3)
    assert_same_bits(params, jax.tree.map(jnp.float32, [-3, -1]))


def windows(tx, grads, flushes=()):
    """The update after each of `grads`, negated. The calls in `flushes` end their window."""
    state, updates, update = tx.init(0.0), [], jax.jit(tx.update)
    for i, grad in enumerate(grads):
        own, state = update(float(grad), state, flush=i in flushes)
        updates.append(-float(own))
    return updates, state


@pytest.mark.parametrize("sizes", [[1, 2, 3], [0, 2.2, 2.9], [-5, 2, 3]])
def test_every_may_be_a_schedule_of_the_update_count(sizes):
    every = lambda count: jnp.array(sizes)[jnp.minimum(count, 2)]
    tx = optx.chain(optx.accumulate(optx.scale(-1), every))
    updates, _ = windows(tx, [1, 2, np.nan, 4, 3, 6, 9, 1, 1, 1])
    assert updates == [1, 0, 0, 3, 0, 0, 6, 0, 0, 1]


def test_flush_ends_a_partial_window_and_the_next_one_is_whole():
    tx = optx.chain(optx.accumulate(optx.sgd(optx.piecewise_constant([1], [1, 10])), 3))
    assert windows(tx, [1, 3, 3, 3, 6, 7], [1, 5])[0] == [0, 2, 0, 0, 40, 70]


def test_flush_ends_nested_windows_but_not_one_whose_last_call_is_skipped():
    tx = optx.chain(optx.accumulate(optx.accumulate(optx.sgd(1.0), 2), 2))
    assert windows(tx, [1, 3, 8], [2])[0] == [0, 0, 4]
    assert windows(tx, [1, np.nan, 3], [1, 2])[0] == [0, 0, 2]


@pytest.mark.parametrize("flush", [1, "yes", jnp.ones(2, bool)])
def test_flush_must_be_one_bool(flush):
    tx = optx.accumulate(optx.sgd(1.0), 2)
    with pytest.raises(TypeError, match="flush must be one bool"):
        tx.update(1.0, tx.init(0.0), flush=flush)


def test_a_wrapper_that_drops_flush_is_refused():
    inner = optx.accumulate(optx.sgd(1.0), 2)
    tx = optx.chain(optx.GradientTransformation(inner.init, lambda g, s, p: inner.update(g, s, p)))
    with pytest.raises(ValueError, match="hides accumulate, and does not pass flush on"):
        tx.update(1.0, tx.init(0.0), flush=True)


def test_explain_tells_micro_batches_from_updates():
    _, state = windows(optx.chain(optx.accumulate(optx.adam(), 4)), [1] * 24 + [np.nan, 1, 1])
    first, second, *_ = optx.explain(state, 0.0).splitlines()
    assert first == "26 micro-batches taken, 1 skipped. 6 updates made, 2 waiting for the next."
    assert "2 good micro-batches ago" in second


def test_flush_makes_no_update_from_a_window_of_no_weight():
    tx = optx.accumulate(optx.adamw(1.0), 3)
    update, state = tx.update(0.0, tx.init(1.0), 1.0, batch_weight=0, flush=True)
    assert (update, state.inner.count) == (0, 0)


@pytest.mark.full
def test_workers_flush_together_if_only_one_has_examples():
    tx = optx.accumulate(optx.dgc(momentum=0, axis_name="x"), 3)
    step = lambda grad, weight: tx.update(grad, tx.init(0.0), batch_weight=weight, flush=True)[0]
    assert jax.vmap(step, axis_name="x")(jnp.array([0.0, 4]), jnp.array([0.0, 1])).tolist() == [
        2,
        2,
    ]


@pytest.mark.parametrize("every", [2, lambda count: 2])
def test_a_flushed_window_within_a_window_counts_by_its_size(every):
    tx = optx.accumulate(optx.accumulate(optx.sgd(1), 2), every)
    state = tx.init(0.0)
    for grad in 0.0, 0.0:
        _, state = tx.update(grad, state)
    assert_close(tx.update(3.0, state, flush=True)[0], -1)


@pytest.mark.lenient
class TestTheLossOfAWindow:
    @pytest.mark.parametrize(
        "inner",
        [
            optax.polyak_sgd(10),
            optax.contrib.momo(),
            optx.chain(optx.sgd(1.0), optax.contrib.reduce_on_plateau()),
            optx.GradientTransformation(lambda _: (), lambda u, s, p, **kw: (u / kw["value"], s)),
        ],
    )
    @pytest.mark.parametrize("compile", [jax.jit, lambda f: f], ids=["jit", "eager"])
    def test_that_of_one_micro_batch_is_refused(self, inner, compile):
        tx = optx.chain(optx.accumulate(inner, 4))
        with pytest.raises(ValueError, match=r"uses value.*only one micro-batch.*per_window="):
            compile(tx.update)(1.0, tx.init(0.0), 0.0, value=3.0, flush=True)

    def test_the_one_that_is_given_for_the_window_counts(self):
        tx, losses = optx.chain(optx.accumulate(optax.polyak_sgd(10), 4)), [3, 2, 2.9, 0.1]
        state = tx.init(0.0)
        for i, loss in enumerate(losses):
            mean = {"value": np.mean(losses[: i + 1])}
            updates, state = jax.jit(tx.update)(1.0, state, 0.0, value=loss, per_window=mean)
        assert updates == pytest.approx(-2)

    @pytest.mark.parametrize(
        "inner",
        [
            optx.GradientTransformation(optax.sgd(1.0).init, jax.jit(optax.sgd(1.0).update)),
            optax.sgd(1.0),
            optax.inject_hyperparams(lambda rate: optx.chain(optx.sgd(rate)))(1.0),
        ],
    )
    def test_a_stage_that_does_not_use_it_may_be_given_it(self, inner):
        tx = optx.chain(optx.accumulate(inner, 2))
        assert jax.jit(tx.update)(1.0, tx.init(0.0), value=3.0, loss=3.0, flush=True)[0] == -1
