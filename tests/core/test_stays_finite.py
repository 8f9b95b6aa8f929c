"""With no option set, no chain writes an inf or a NaN, whichever stage would make it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from benchmarks.steps import Contender
from optx import amp
from tests.helpers import (
    assert_close,
    assert_no_update,
    assert_same_bits,
    first_update,
    mostly_full,
    run,
    stateless,
    step_fn,
)
from tools.hlo import Program

pytestmark = pytest.mark.lenient
NAN, ONES = jnp.array(np.nan), jnp.ones(2)
BOTH = pytest.mark.parametrize("compile", [jax.jit, lambda f: f], ids=["jit", "eager"])


def assert_skips(tx, grads, cause, params=ONES, compile=jax.jit, **extra):
    state = tx.init(params)
    updates, after = compile(tx.update)(grads, state, params, **extra)
    assert_no_update(updates)
    assert_same_bits(after.inner, state.inner)
    assert cause in optx.explain(after, params)
    assert optx.report(after).loss_scale == optx.report(state).loss_scale


def test_a_schedule_that_turns_nan_stops_the_weights_where_they_were():
    rate = lambda count: 1e-3 * (1 - count / 3) ** 0.9
    params, state = run(optx.chain(optx.adam(rate)), ONES, [ONES] * 6)
    assert_close(params, 1 - sum(map(rate, range(3))) * np.ones(2))
    assert optx.report(state)[:2] in [(3, 3), (4, 2)]  # Rounding decides whether 1 - 3 / 3 < 0.
    assert "a stage's learning_rate was not finite" in optx.explain(state, params)


BAD_SETTINGS = {
    "b2": optx.adam(b2=jnp.array(1.0)),
    "b1": optx.scale_by_nadam(b1=NAN),
    "eps": optx.adamw(eps=jnp.array(-1.0)),
    "momentum_decay": optx.nadam(momentum_decay=NAN),
    "weight_decay": optx.sgd(0.1, weight_decay=jnp.array(np.inf)),
    "momentum": optx.dgc(momentum=NAN, min_size=1),
    "residual_decay": optx.dgc(residual_decay=jnp.array(2.0), min_size=1),
    "decay": optx.trace(jnp.array(1.5)),
    "rate": optx.add_decayed_weights(NAN),
    "factor": optx.scale(NAN),
    "learning_rate": optx.scale_by_learning_rate(NAN),
    "max_norm": optx.clip_by_global_norm(NAN),
    "low": optx.clip_by_value(jnp.array(np.inf), 1.0),
    "high": optx.clip_by_value(0.0, NAN),
    "threshold": optx.skip_spikes(threshold=NAN),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_an_array_setting_out_of_range_skips_and_is_named(name):
    tx = optx.chain(amp.dynamic_loss_scale(1, min_scale=0.25), BAD_SETTINGS[name])
    assert_skips(tx, ONES, f"a stage's {name} was not", compile=lambda f: f)


WRAPPERS = {
    "partition": lambda tx: optx.partition({0: optx.sgd(1.0), 1: tx}, 1),
    "accumulate": lambda tx: optx.accumulate(tx, lambda count: 1),
    "master_weights": amp.master_weights,
    "compact": lambda tx: optx.compact(tx, mu="bfloat16"),
    "after optax": lambda tx: optx.chain(optax.clip(1.0), tx),
    "before optax": lambda tx: optx.chain(tx, optax.clip(1.0)),
    "unchecked": lambda tx: optx.chain(tx, check_updates=False),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_it_is_found_in_any_wrapper(name):
    assert_skips(optx.chain(WRAPPERS[name](optx.adam(NAN))), ONES, "learning_rate was not")


@BOTH
@pytest.mark.parametrize(
    "tx", [optx.adam(lambda c: 1e-3 / jnp.sqrt(c)), optx.accumulate(optx.scale(jnp.log), 2)]
)
def test_a_schedule_that_is_not_finite_at_the_start_is_refused(tx, compile):
    with pytest.raises(ValueError, match=r"the schedule for \w+ is -?inf at count 0"):
        compile(optx.chain(tx).init)(ONES)


@pytest.mark.full
def test_each_run_of_a_sweep_is_judged_by_its_own_schedule():
    first = lambda peak: first_update(optx.chain(optx.sgd(lambda c: peak / (c + 1))), 1.0)
    assert jax.vmap(first)(jnp.array([2.0, np.nan])).tolist() == [-2, 0]


TOO_LARGE = {
    "rate": [optx.sgd(1e30)],
    "factors": [optx.scale(1e20), optx.scale(1e20), optx.clip_by_global_norm(1.0)],
    "square": [optx.scale(1e15), optx.adam()],
    "adam": [optx.adam(1e38)],
    "after optax": [optax.scale(1e15), optx.adam()],
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_finite_factors_that_would_overflow_skip(name):
    assert_skips(optx.chain(*TOO_LARGE[name]), 1e10 * ONES, "too large")


def test_a_clip_makes_room_for_a_large_factor():
    for clip in optx.clip_by_norm(1.0), optx.clip_by_value(-1, 1), optax.clip(1.0):
        assert_close(first_update(optx.chain(clip, optx.scale(1e15), optx.adam(1.0)), 1e10), -1)


@pytest.mark.parametrize(
    "tx", [optx.sgd(30.0, weight_decay=0.1), optx.adam(weight_decay=0.1, state_dtype="bfloat16")]
)
def test_the_decay_of_huge_weights_stays_finite(tx):
    params = jnp.array([1e25, -3e38])
    result = run(optx.chain(tx), params, [jnp.zeros(2)] * 60)
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(result))


class TestAnotherLibrarysStage:
    @BOTH
    def test_prodigy_on_a_zero_gradient(self, compile):
        assert_skips(optx.chain(optax.contrib.prodigy()), 0 * ONES, "a stage", compile=compile)

    @BOTH
    def test_polyak_on_a_nan_loss(self, compile):
        tx = optx.chain(optax.polyak_sgd())
        assert_skips(tx, ONES, "non-finite update", compile=compile, value=NAN)

    def test_a_state_that_overflows_while_the_update_stays_finite(self):
        assert_skips(optx.chain(optax.scale(1e15), optax.adam(1.0)), 1e10 * ONES, "its state")

    def test_an_update_that_would_overflow_the_weight(self):
        assert_skips(optx.chain(optax.sgd(3e38)), -ONES, "update", params=3e38 * ONES)

    def test_a_root_at_the_edge_of_rounding(self):
        """On a constant gradient, centered RMSprop's variance is rounding noise of either sign."""
        tx = optx.chain(optax.rmsprop(1e-3, centered=True, momentum=0.5))

        def train(grad):
            step = lambda carry, _: (step_fn(tx)(*carry, grad), None)
            return jax.lax.scan(step, (grad, tx.init(grad)), length=400)[0]

        params, state = jax.jit(jax.vmap(train))(jnp.linspace(0.5, 9, 256))
        assert optx.report(state).skipped.any()
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((params, state.inner)))

    def test_only_the_chain_that_says_so_is_trusted(self):
        trusted = optx.chain(stateless(jnp.log), check_updates=False)
        assert np.isnan(first_update(optx.chain(trusted), -1.0))
        assert_no_update(first_update(optx.chain(trusted, stateless(abs)), -1.0))
        assert_no_update(first_update(optx.chain(trusted, check_updates=True), -1.0))

    def test_a_costly_stage_runs_once_and_is_checked(self):
        tx = optx.chain(stateless(lambda g: jnp.log(g @ g)), optx.sgd(1.0))
        grads = jnp.array([[0.0, 1], [-1, 0]])
        assert str(jax.make_jaxpr(tx.update)(grads, tx.init(grads))).count("dot_general") == 1
        assert_skips(tx, grads, "non-finite update", params=grads)

    @pytest.mark.parametrize("name", mostly_full(["adamw", "lion", "lamb", "yogi"], ["adamw"]))
    def test_the_trial_changes_no_result(self, name):
        stages = optx.clip_by_global_norm(1.0), getattr(optax, name)(0.1), optx.scale(0.5)
        gradients = list(np.random.default_rng(0).standard_normal((4, 2), np.float32))
        checked, trusted = (
            run(optx.chain(*stages, check_updates=on), ONES, gradients) for on in (None, False)
        )
        assert_close(checked, trusted, 1e-6)

    @pytest.mark.full
    def test_a_stage_before_dgc_does_not_make_it_exchange_twice_or_copy_its_buffers(self):
        def scratch(*stages):
            tx, w = optx.chain(*stages, optx.dgc(), optx.sgd(0.1)), jnp.ones((512, 512))
            step = jax.jit(step_fn(tx), donate_argnums=(0, 1))
            compiled = step.lower(w, jax.eval_shape(tx.init, w), w).compile()
            return compiled.memory_analysis().temp_size_in_bytes / w.size

        assert scratch(optax.clip(1.0)) < scratch(optx.clip_by_value(-1, 1)) + 1.5


class TestWhateverBuildsAStepGuardsIt:
    @pytest.mark.sweep
    @pytest.mark.parametrize("library", [optx, optax])
    @pytest.mark.parametrize(
        "options", [{"level": "O2"}, {"level": "O1"}, {"level": "O2", "master_weights": False}]
    )
    def test_decorate(self, library, options):
        params, tx = amp.decorate(jnp.ones((2, 2)), library.adam(0.1), **options)
        assert_skips(tx, params * jnp.inf, "held an inf", params=params)

    @pytest.mark.sweep
    @pytest.mark.parametrize("library", [optx, optax])
    def test_data_parallel(self, library):
        mesh, tx = jax.sharding.Mesh(jax.devices()[:2], ("x",)), library.adam(0.5)
        init, step = optx.data_parallel(lambda w, x: jnp.mean(w * x), tx, mesh)
        w, state, _ = step(1.0, init(1.0), np.float32([1, np.nan]))
        w, state, _ = step(w, state, np.float32([1, 3]))
        assert_close(w, 0.5, 1e-4)
        assert optx.metrics(tx, state)["skipped"] == optx.metrics(init, state)["skipped"] == 1

    @pytest.mark.parametrize("outer", [optx.sgd(NAN), optax.sgd(NAN, 0.5)])
    def test_the_outer_transform_of_local_steps(self, outer):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        loss_fn = lambda w, x: jnp.mean(w * x)
        init, step = optx.local_steps(loss_fn, optx.sgd(1.0), outer, mesh, every=1)
        w, state, _ = step(1.0, init(1.0), np.ones((1, 2), "f"))
        assert w == 1
        assert_same_bits(state.outer, init(1.0).outer)
        assert "check outer's schedules" in optx.explain(state, w)


def test_a_statistic_that_turns_inf_on_a_good_step_is_not_kept():
    def loss_fn(w, stats, x):
        new = {"square": stats["square"] + jnp.mean(x * x), "sum": stats["sum"] + x.mean()}
        return jnp.mean(w * jnp.tanh(x)), new

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    init, step = optx.data_parallel(loss_fn, optx.sgd(1.0), mesh, has_state=True)
    w, stats, _, _ = step(1.0, {"square": 2.0, "sum": 0.0}, init(1.0), np.float32([1e30, 1e30]))
    assert (w, stats["square"], stats["sum"]) == (0, 2, np.float32(1e30))


class TestALossThatIsNotFinite:
    @BOTH
    @pytest.mark.parametrize(
        "stages",
        [
            [optx.adam()],
            [optax.adam(0.1)],
            [amp.static_loss_scale(2), optx.accumulate(optx.sgd(1.0), 2)],
            [amp.dynamic_loss_scale(2, rebound=False), optx.sgd(1.0)],
        ],
    )
    def test_it_skips_a_step_whose_gradients_are_finite(self, stages, compile):
        assert_skips(
            optx.chain(*stages), ONES, "the loss was not finite", compile=compile, loss=NAN
        )

    def test_as_from_a_label_that_is_out_of_range(self):
        loss_fn = lambda w, y: optax.softmax_cross_entropy_with_integer_labels(w[None], y).mean()
        init, step = optx.data_parallel(loss_fn, optx.sgd(1.0), jax.make_mesh((2,), ("x",)))
        w, state, _ = step(ONES, init(ONES), np.array([0, -100]))
        assert (w.tolist(), optx.report(state).skipped) == ([1, 1], 1)

    def test_a_loss_that_differs_between_devices_is_refused(self):
        tx, mesh = optx.chain(optx.sgd(1.0)), jax.sharding.Mesh(jax.devices()[:2], ("x",))
        update = lambda loss: tx.update(1.0, tx.init(0.0), loss=loss[0])[0]
        with pytest.raises(ValueError, match=r"the losses differ along the axis 'x'.*pmean"):
            jax.shard_map(update, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())(ONES)


def test_explain_names_the_sum_that_a_bad_batch_has_poisoned_outside_the_chain():
    tx = optax.MultiSteps(optx.chain(optx.adam()), 4)
    params, state = run(tx, ONES, [ONES, NAN * ONES, *[ONES] * 30])
    text = optx.explain(state, params)
    assert "optx.accumulate" in text
    assert ".acc_grads" in text
    assert "diagnose" not in text


def test_the_kernels_of_a_trial_do_not_grow_with_the_leaves():
    def largest_kernel_of_a_leaf(leaves):
        program = Program.of(Contender(optx.chain(optax.adamw(0.1))).compile([(7, 9)] * leaves))
        fusions = (i for i in program.instructions(program.entry) if i.op == "fusion")
        for_leaves = (i for i in fusions if any(shape.size == 63 for shape in i.shapes))
        return max(len(list(program.instructions(*program.called_by(i)))) for i in for_leaves)

    assert largest_kernel_of_a_leaf(20) < 1.2 * largest_kernel_of_a_leaf(4)
