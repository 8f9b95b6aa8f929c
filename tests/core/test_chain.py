"""The guard: what is skipped, and what a skip leaves alone."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests.helpers import (
    HALF,
    assert_close,
    assert_no_update,
    assert_same_bits,
    find,
    first_update,
    poisoned,
    random_tree,
    run,
    stateless,
    step_fn,
)
from tools.hlo import Program


def network(sizes):
    rng = np.random.default_rng(0)
    draw = lambda *shape: jnp.asarray(rng.normal(size=shape) / 3, jnp.float32)
    return [{"w": draw(a, b), "b": draw(1, b)} for a, b in itertools.pairwise(sizes)]


def loss_fn(params, x, activation=lambda x: x):
    for layer in params:
        x = activation(x @ layer["w"] + layer["b"])
    return jnp.mean((x - 0.5) ** 2)


@pytest.mark.full
@pytest.mark.parametrize("compile", [jax.jit, lambda f: f])
def test_every_second_batch_holds_an_inf(compile):
    tx, params = optx.chain(amp.dynamic_loss_scale(128), optx.adam(1e-4)), network([4, 6, 5, 2])
    state = tx.init(params)

    @compile
    def step(params, state, x):
        return step_fn(tx)(params, state, amp.value_and_grad(loss_fn, state)(params, x)[1])

    for i, x in enumerate(np.random.default_rng(1).normal(size=(10, 8, 4)).astype(np.float32)):
        x[0, 0] = np.inf if i % 2 else x[0, 0]
        before = params, find(state, optx.AdamState)
        params, state = step(params, state, x)
        after = params, find(state, optx.AdamState)
        assert bool(optx.report(state).finite) == (i % 2 == 0)
        if i % 2:
            assert_same_bits(after, before)
        else:
            assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).all(), after, before)))
    assert optx.report(state).loss_scale == 128 / 2**5


@pytest.mark.full
def test_eager_jit_and_scan_give_the_same_losses():
    tx, params = optx.chain(optx.sgd(0.1)), network([4, 8, 2])
    batches = np.random.default_rng(1).normal(size=(100, 16, 4)).astype(np.float32)

    def body(carry, x):
        loss, grads = jax.value_and_grad(loss_fn)(carry[0], x, jnp.tanh)
        return step_fn(tx)(*carry, grads), loss

    _, scanned = jax.lax.scan(body, (params, tx.init(params)), batches)
    for step in (body, jax.jit(body)):
        carry, losses = (params, tx.init(params)), []
        for x in batches:
            carry, loss = step(carry, x)
            losses.append(loss)
        assert_close(np.array(losses), scanned, rtol=1e-5, atol=0)
    assert scanned[-1] < scanned[0] / 5


def test_a_nan_between_two_gradients_leaves_no_trace():
    tx = optx.chain(optx.nadamw(optx.warmup_cosine(0.1, 0, 4)))
    g1, g2 = random_tree(1), random_tree(2)
    params, state = run(tx, random_tree(), [g1, poisoned(g1), g2])
    clean_params, clean_state = run(tx, random_tree(), [g1, g2])
    assert_same_bits((params, state.inner), (clean_params, clean_state.inner))


def test_a_clip_cannot_hide_an_inf():
    assert_no_update(first_update(optx.chain(optx.clip_by_value(-1, 1)), jnp.array([np.inf, 1])))


@pytest.mark.parametrize("clip", [optx.clip_by_global_norm(1.0), optx.clip_by_norm(1.0)])
@pytest.mark.parametrize(("gain", "rate"), [(1, 1.0), (1e-30, 1e30), (1e30, 1e-30)])
def test_a_clip_after_an_optimizer_clips_its_update(clip, gain, rate):
    tx = optx.chain(optx.scale(gain), optx.sgd(rate), clip)
    assert_close(first_update(tx, jnp.array([30.0, 40.0])), [-0.6, -0.8])


def test_a_huge_finite_gradient_is_skipped_and_does_no_lasting_harm():
    tx = optx.chain(optx.adam(0.1))
    params, state = run(tx, jnp.zeros(2), [jnp.array([1e21, 1]), jnp.ones(2)])
    assert optx.report(state).skipped == 1
    assert_close(params, [-0.1, -0.1])


def test_a_float64_gradient_is_judged_in_its_float32_parameters_precision(x64):
    tx, params = optx.chain(optx.adam()), [jnp.float32(0), jnp.float64(0)]
    assert not optx.report(run(tx, params, [[1e21, 1.0]])[1]).finite
    assert optx.report(run(tx, params, [[1.0, 1e21]])[1]).finite


@pytest.mark.parametrize(("scale", "grad"), [(2.0**20, 1e20), (2.0**-20, 1e15)])
def test_the_norm_is_judged_both_scaled_and_unscaled(scale, grad):
    assert_no_update(first_update(optx.chain(amp.static_loss_scale(scale)), jnp.float32(grad)))


def test_leaves_that_overflow_only_together():
    tx, grads = optx.chain(), [jnp.float32(1.5e19)] * 2
    assert not optx.report(tx.update(grads, tx.init(grads))[1]).finite


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.float32, *HALF])
@pytest.mark.parametrize("wrap", [amp.master_weights, lambda tx: tx])
def test_odd_parameters_keep_their_bits_on_a_skip(dtype, wrap):
    tiny = float(jnp.finfo(dtype).smallest_subnormal)
    params = jnp.asarray(np.array([-0.0, 0.0, tiny, -tiny, np.inf]).astype(dtype))
    after, _ = run(wrap(optx.chain(optx.adamw())), params, [jnp.full(5, np.nan, dtype)])
    assert_same_bits(after, params)
    assert_same_bits(optx.apply_updates(params, jnp.zeros(5)), params)


def test_a_bare_optimizer_is_unguarded():
    assert np.isnan(first_update(optx.adam(), jnp.float32(np.nan)))


def test_nested_chains_add_nothing_to_the_program():
    stages = amp.dynamic_loss_scale(), optx.clip_by_global_norm(1), optx.adam()
    flat = optx.chain(*stages)
    nested = optx.chain(
        optx.chain(), optx.chain(optx.chain(stages[0]), stages[1]), optx.chain(stages[2])
    )
    grads = random_tree()
    program = lambda tx: str(jax.make_jaxpr(tx.update)(grads, tx.init(grads)))
    assert program(nested) == program(flat)
    assert program(flat).count("reduce_sum") == program(optx.chain()).count("reduce_sum")


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.float32, *HALF])
@pytest.mark.parametrize("clip", [optx.chain(), optx.clip_by_global_norm(1)])
def test_the_step_needs_no_copy_of_the_tree(dtype, clip):
    tx = amp.master_weights(optx.chain(amp.dynamic_loss_scale(), clip, optx.nadamw()))
    params = [jax.ShapeDtypeStruct((512, 512), dtype)] * 3
    step = jax.jit(step_fn(tx), donate_argnums=(0, 1))
    traced = step.trace(params, jax.eval_shape(tx.init, params), params)
    compiled = traced.lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * 3 * 512**2
    # A conditional makes a GPU's host wait. A CPU has one, which picks the sum for a tiny scale.
    for platform in ("cpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        # jax 0.10 leaves the choice of platform in the text, as a branch on a constant.
        text = re.sub(
            r'(%\w+) = stablehlo.constant .*\n.*"stablehlo.case"\(\1\)(.*\n){6}', "", text
        )
        branches = re.search(r"stablehlo\.(if|while)|^ *\}, \{$", text, re.M)
        assert bool(branches) == (platform == "cpu")
    assert Program.of(compiled).count("conditional") == 1


@pytest.fixture(params=[None, True])
def check(request):
    return {"check_updates": request.param}


class TestCheckUpdates:
    @pytest.mark.parametrize("nest", [False, True])
    def test_a_nan_from_a_stage_skips_even_if_the_next_hides_it(self, check, nest):
        stages = optx.trace(0.5), stateless(jnp.log), stateless(jnp.nan_to_num)
        tx = optx.chain(*stages, **check)
        tx, grads = optx.chain(tx) if nest else tx, [1.0, -1.0]
        updates, state = tx.update(grads, tx.init(grads))
        assert_no_update(updates)
        assert_same_bits(state.inner, tx.init(grads).inner)
        assert "[1]: bad update" in optx.explain(state, grads)
        assert "[0]" not in optx.explain(state, grads)
        assert optx.report(tx.update([1.0, 2.0], state)[1]).finite

    def test_state_may_start_at_inf_but_not_become_so(self, check):
        update = lambda u, state, params: (u, (state[0], state[1] / u))
        stage = optx.GradientTransformation(lambda _: (np.inf, 1.0), update)
        tx = optx.chain(stage, **check)
        _, state = run(tx, 0.0, [2.0, 0.0])
        assert optx.report(state)[:2] == (1, 1)
        assert state.inner == ((np.inf, 0.5),)
        assert "turned its state non-finite" in optx.explain(state, 0.0)

    def test_only_the_micro_batch_that_updates_is_checked(self, check):
        tx = optx.chain(optx.accumulate(stateless(jnp.log), 2), **check)
        params, state = run(tx, 0.0, [-1.0, 5.0])
        assert optx.report(state).skipped == 0
        assert_close(params, np.log(2))

    @pytest.mark.sweep
    @pytest.mark.lenient
    @pytest.mark.parametrize("wrap", [lambda tx: tx, amp.master_weights, optax.chain])
    def test_a_window_whose_mean_makes_a_stage_fail_is_dropped(self, check, wrap):
        tx = optx.chain(wrap(optx.accumulate(stateless(jnp.sqrt), 2)), **check)
        params, state = run(tx, 0.0, [-100.0, 1.0, 1.0, 1.0, 4.0, 4.0])
        assert (params, optx.report(state).skipped) == (3, 1)

    def test_groups_drop_their_windows_together(self, check):
        groups = {i: optx.accumulate(stateless(fn), 2) for i, fn in enumerate([jnp.sqrt, abs])}
        tx = optx.chain(optx.partition(groups, [0, 1]), **check)
        assert run(tx, [0.0, 0.0], [[-100.0, 7.0]] + [[4.0, 1.0]] * 3)[0] == [2, 1]

    @pytest.mark.sweep
    def test_a_window_is_kept_if_the_fault_lies_elsewhere(self, check):
        window, root = optx.accumulate(optx.scale(1), 2), stateless(jnp.sqrt)
        for tx in (optx.chain(root, window), optx.partition({0: window, 1: root}, [0, 1])):
            gradients = [[1.0, 1.0], [9.0, -1.0], [1.0, 1.0]]
            params, state = run(optx.chain(tx, **check), [0.0, 0.0], gradients)
            assert (params[0], optx.report(state).skipped) == (1, 1)

    def test_another_librarys_stage_runs_once(self, check):
        calls = []
        tx = optx.chain(optx.adam(), stateless(lambda x: calls.append(x) or x), **check)
        assert_close(first_update(tx, 1.0), -1e-3)
        assert len(calls) == 1

    @pytest.mark.full
    def test_compact_state_needs_little_more_scratch_than_without_it(self):
        def scratch(**options):
            tx = optx.chain(optx.adam(state_dtype="int8"), **options)
            tx, w = amp.master_weights(tx, extra_bits=8), jnp.ones((1024, 1024), jnp.bfloat16)
            step = jax.jit(step_fn(tx), donate_argnums=(0, 1))
            compiled = step.lower(w, jax.eval_shape(tx.init, w), w).compile()
            return compiled.memory_analysis().temp_size_in_bytes / w.size

        assert scratch(check_updates=True) < scratch() + 1.5


class TestOwnStage:
    def test_it_sees_true_gradients_and_wide_parameters(self):
        stage = optx.GradientTransformation(lambda p: p, lambda u, state, p: (p * state * u, state))
        tx = optx.chain(amp.static_loss_scale(2), stage)
        assert first_update(tx, jnp.float16(2**-5), jnp.float16(512)) == 2**-6 * 512 * 512

    def test_it_gets_the_extra_arguments_that_it_takes(self):
        stage = lambda update: optx.GradientTransformation(lambda _: (), update)
        tx = optx.chain(
            stage(lambda u, s, p: (u, s)),
            stage(lambda u, s, p, *, gain: (u * gain, s)),
            stage(lambda u, s, p, **extra: (u + sum(extra.values()), s)),
        )
        assert tx.update(1.0, tx.init(1.0), gain=3, other=10)[0] == 16

    def test_a_state_that_holds_the_parameters_can_be_donated(self):
        tx = optx.chain(optx.GradientTransformation(lambda p: (p, p), lambda u, s, p: (u, s)))
        params = jnp.ones(3)
        step = jax.jit(step_fn(tx), donate_argnums=(0, 1))
        assert step(params, tx.init(params), jnp.ones(3))[0].tolist() == [2, 2, 2]

    def test_a_wrapper_around_our_update_is_not_bypassed(self):
        inner = optx.sgd(1)

        @functools.wraps(inner.update)
        def update(updates, state, params=None, **extra):
            return inner.update(2 * updates, state, params, **extra)

        assert first_update(optx.chain(inner._replace(update=update)), 1.0) == -2


class TestApplyUpdates:
    def test_it_rounds_once(self):
        # Rounded to float16 first, this update would be a tie, and the tie would go to 1.
        update = jnp.float32(2**-11 + 2**-23)
        assert_same_bits(optx.apply_updates(jnp.float16(1), update), jnp.float16(1 + 2**-10))

    def test_a_leaf_without_an_update_stays(self):
        params = {"activation": jnp.tanh, "ids": 3, "w": jnp.ones(())}
        assert optx.apply_updates(params, dict.fromkeys(params)) == params

    def test_derivatives_are_those_of_the_sum(self):
        assert jax.grad(optx.apply_updates, (0, 1))(jnp.float16(2), 0.0) == (1, 1)
