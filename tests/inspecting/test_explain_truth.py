"""`explain` on runs that have gone wrong in ways that no skip shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optx
from optx import amp

W = {"w": jnp.ones(2)}


def after(tx, sizes, params=W):
    """The state after one step for each size, with gradients of that size."""

    def step(state, size):
        grads = jax.tree.map(lambda p: jnp.full_like(p, size), params)
        return tx.update(grads, state, params)[1], None

    return jax.lax.scan(step, tx.init(params), np.float32(sizes))[0]


@pytest.mark.parametrize("calls", [130, 300, 500])
def test_a_run_that_diverges_after_the_gate_gave_in(calls):
    tx = optx.chain(optx.skip_spikes(), optx.sgd(optx.piecewise_constant([100], [1e-4, 2.1])))

    def step(carry, _):
        updates, state = tx.update(*carry)
        return (optx.apply_updates(carry[0], updates), state), None

    params, state = jax.lax.scan(step, (W, tx.init(W)), None, calls)[0]
    text = optx.explain(state, params)
    assert "skip_spikes gave in at call 117" in text
    assert "far above what it was" in text


def test_a_level_that_came_back_down_is_no_concern():
    state = after(optx.chain(optx.skip_spikes()), [1] * 50 + [9] * 20 + [1] * 10)
    assert "14 good steps ago" in optx.explain(state, W)
    assert "diverging" not in optx.explain(state, W)


def test_a_huge_norm_after_a_skip():
    text = optx.explain(after(optx.chain(), [np.nan, 1, 1e12]), W)
    assert "diverging" in text


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_fit_that_has_converged_to_zero_gets_no_advice_on_float16(dtype):
    scale = [amp.dynamic_loss_scale(8)] * (dtype == "float16")
    hinge = lambda w, x: jax.nn.relu(1 - x @ w).mean()
    init, step = optx.train_step(
        amp.auto_cast(hinge, dtype="float16") if scale else hinge, optx.chain(*scale, optx.sgd(0.5))
    )
    w = jnp.zeros(2)
    state = init(w)
    for _ in range(9):
        w, state, loss = step(w, state, np.eye(2, dtype=np.float32))
    assert loss == 0
    text = optx.explain(state, w)
    assert "all zero. That is expected if the loss has reached its minimum" in text
    for words in ("float16", "underflow", "loss_scale"):
        assert words not in text


@pytest.mark.parametrize(
    "gate", [optx.skip_spikes(), optx.skip_if(lambda norm: norm > 9)], ids=["spikes", "if"]
)
class TestAGateThatDropsARareTask:
    SIZES = [1] * 18 + ([50] + [1] * 8) * 30 + [1] * 12

    def test_the_share_and_the_warning(self, gate):
        text = optx.explain(after(optx.chain(gate), self.SIZES), W)
        assert "A gate has dropped up to 30 of 300 steps (10%)" in text
        assert "may be dropping real data" in text
        assert "harm" not in text

    def test_while_it_skips(self, gate):
        text = optx.explain(after(optx.chain(gate), [1] * 19 + [50]), W)
        assert "A gate has dropped 1 of 20 steps (5%)." in text

    def test_a_later_nan_does_not_hide_the_vetoes(self, gate):
        text = optx.explain(after(optx.chain(gate), [*self.SIZES[:-2], np.nan, 1]), W)
        assert "the gradients held a NaN" in text
        assert "up to 30 of 300 steps (10%)" in text

    def test_a_gate_that_never_vetoed_is_not_accused(self, gate):
        assert "gate" not in optx.explain(after(optx.chain(gate), [1, np.nan, np.nan, 1]), W)


@pytest.mark.parametrize(
    ("sizes", "is_sent"), [([], True), ([1, 1], True), ([np.nan, 1], True), ([1, np.nan], False)]
)
def test_a_run_that_takes_its_steps_is_sent_to_checkup(sizes, is_sent):
    text = optx.explain(after(optx.chain(optx.sgd(0.0)), sizes), W)
    assert ("optx.checkup(step, *args)" in text) == is_sent


def test_a_scale_that_bad_batches_wore_down():
    tx = optx.chain(amp.dynamic_loss_scale(rebound=False))
    text = optx.explain(after(tx, ([np.nan] + [1] * 9) * 18), W)
    for words in ("down to 1,", "underflow", "bad batch"):
        assert words in text
    assert "underflow" not in optx.explain(after(tx, [np.nan, 1]), W)


def test_a_scale_that_has_never_moved_is_not_backing_off():
    tx = optx.chain(amp.dynamic_loss_scale())
    step = lambda state, _: (tx.update(np.nan, state, loss=np.nan)[1], None)
    text = optx.explain(jax.lax.scan(step, tx.init(0.0), None, 20)[0], 0.0)
    assert "stuck" in text
    assert "backing off" not in text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_advice_on_float16_needs_float16(dtype):
    params = {"w": jnp.ones(2, dtype)}
    text = optx.explain(after(optx.chain(), [np.nan] * 5, params), params)
    assert "optx.diagnose(" in text
    assert ("float16" in text) == (dtype == "float16")


def test_it_does_not_send_a_veto_to_diagnose():
    state = after(optx.chain(optx.skip_if(lambda norm: norm > 1)), [5] * 5)
    assert "diagnose" not in optx.explain(state, W)


@pytest.mark.lenient
def test_the_statistics_of_an_nnx_model():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optx.chain(optx.sgd(0.1)), wrt=nnx.Param)
    step = nnx.jit(lambda m, o, x: o.update(m, nnx.grad(lambda m: (m(x) ** 3).sum())(m)))
    for size in (np.nan, 1):
        step(model, optimizer, size * np.float32([[1, 2], [3, 5], [9, 0]]))
    for whole in (model, nnx.state(model)):
        text = optx.explain(optimizer, whole)
        assert "mean" in text.split("optx.rollback")[1]
        assert "The run goes on" not in text
    assert "optx.rollback" in optx.explain(optimizer, nnx.state(model, nnx.Param))


def test_the_statistics_of_a_linen_model():
    class WithStatistics(TrainState):
        batch_stats: dict

    stats, tx = {"var": jnp.array([1, jnp.inf])}, optx.chain(optx.sgd(0.1))
    holder = WithStatistics.create(apply_fn=None, params=W, tx=tx, batch_stats=stats)
    assert ".batch_stats['var']" in optx.explain(holder, W)
    variables = {"params": W, "batch_stats": stats}
    assert "['batch_stats']['var']" in optx.explain(holder.opt_state, variables)


def test_the_counts_agree_after_a_run_gained_an_accumulate():
    state = after(optx.chain(optx.adam()), [1] * 30)
    state = optx.convert_state(state, optx.chain(optx.accumulate(optx.adam(), 2)), W)
    assert optx.explain(state, W).startswith("30 steps taken, none skipped. 30 updates made")


def test_a_worker_whose_gradients_are_zero():
    mesh, w = jax.sharding.Mesh(jax.devices()[:2], ("i",)), jnp.ones(())
    loss = lambda w, x: (w * x).mean()
    init, step = optx.local_steps(loss, optx.chain(optx.sgd(0.1)), optx.sgd(1.0), mesh, every=1)
    text = optx.explain(step(w, init(w), np.float32([[1, 0]]))[1], w)
    assert "Worker 1" in text
    assert "all zero" in text
    assert "Worker 0" not in text
