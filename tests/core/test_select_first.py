"""Another library's stage is guarded in place, and computes what it would alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import checkify

import optx
from benchmarks.steps import Contender, guarded
from tests.helpers import (
    assert_close,
    assert_no_update,
    assert_same_bits,
    mostly_full,
    poisoned,
    random_tree,
    run,
)

pytestmark = pytest.mark.lenient
_IN_OPTAX = "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad lamb lion "
_IN_OPTAX += "nadam nadamw optimistic_adam_v2 optimistic_gradient_descent radam rmsprop rprop sgd "
_IN_OPTAX += "sign_sgd yogi"
_IN_CONTRIB = "acprop ademamix adopt cocob madgrad muon schedule_free_adamw simplified_ademamix"
OPTIMIZERS = {
    "sgd with momentum": optax.sgd(1e-3, momentum=0.9),
    "rmsprop with momentum": optax.rmsprop(1e-3, momentum=0.9),
    **{name: getattr(optax, name)(1e-3) for name in _IN_OPTAX.split()},
    **{name: getattr(optax.contrib, name)(1e-3) for name in _IN_CONTRIB.split()},
}
stage = lambda update, init=lambda p: jax.tree.map(jnp.zeros_like, p): optx.GradientTransformation(
    init, update
)


def scratch(contender):
    return contender.compile([(512, 512)] * 2).memory_analysis().temp_size_in_bytes / 2**19


def assert_guarded_and_unchanged(tx, **extra):
    params, gradients = random_tree(), [random_tree(seed) for seed in (1, 2, 3)]
    chained = optx.chain(tx)
    update = jax.jit(lambda grads, state: chained.update(grads, state, params, **extra))
    state, expected_state = chained.init(params), tx.init(params)
    for grads in gradients:
        updates, skipped = update(poisoned(grads), state)
        assert_no_update(updates)
        assert_same_bits(skipped.inner, state.inner)
        updates, state = update(grads, skipped)
        expected, expected_state = tx.update(grads, expected_state, params, **extra)
        assert_close((updates, state.inner[0]), (expected, expected_state), 1e-3, 1e-6)


@pytest.mark.parametrize("name", mostly_full(OPTIMIZERS, ["adamw", "schedule_free_adamw"]))
def test_an_optimizer_of_optaxs_computes_what_it_does_alone(name):
    assert_guarded_and_unchanged(OPTIMIZERS[name])


@pytest.mark.parametrize("name", mostly_full(OPTIMIZERS, ["adamw"]))
def test_the_guard_adds_no_scratch_to_it_but_a_byte_for_the_trial(name):
    tx = OPTIMIZERS[name]
    bare = scratch(Contender(tx, optax.apply_updates))
    assert scratch(Contender(guarded(optx.chain(tx, check_updates=False)))) < bare + 0.5
    assert name in ("muon", "lamb", "adafactor") or scratch(Contender(guarded(tx))) < bare + 1.5


def test_nor_to_one_that_is_jitted_twice_over():
    adam = optax.adam(1e-3)
    tx = stage(jax.jit(lambda g, s, p=None: jax.jit(adam.update)(g, s, p)), adam.init)
    assert scratch(Contender(guarded(tx))) < 1.5
    assert_guarded_and_unchanged(tx)


def test_nor_to_one_with_a_custom_derivative():
    assert scratch(Contender(guarded(optax.inject_hyperparams(optx.adam)(1e-3)))) < 1.5


class Odd(NamedTuple):
    total: dict
    twin: dict  # The same arrays as `total`, after a different start.
    unchanged: dict
    gradients: dict
    parameters: dict
    constant: jax.Array
    literal: jax.Array
    left: jax.Array
    right: jax.Array


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jitted"])
def test_state_that_is_returned_twice_unchanged_swapped_or_constant(wrap):
    def init(params):
        trees = (jax.tree.map(lambda p, i=i: p + i, params) for i in range(5))
        return Odd(*trees, jnp.zeros(2), *jnp.arange(3.0))

    def update(grads, s, params):
        total = jax.tree.map(jnp.add, s.total, grads)
        new = Odd(total, total, s.unchanged, grads, params, np.ones(2, "f"), 7.0, s.right, s.left)
        return jax.tree.map(jnp.add, total, s.twin), new

    assert_guarded_and_unchanged(stage(wrap(update), init))


@pytest.mark.full
def test_state_that_comes_out_of_a_conditional_or_a_loop():
    assert_guarded_and_unchanged(optax.MultiSteps(optax.adam(0.1), 2))
    thrice = lambda s, g: jax.lax.fori_loop(0, 3, lambda _, x: x + g, s)
    assert_guarded_and_unchanged(stage(lambda g, s, p: (jax.tree.map(thrice, s, g),) * 2))


def test_extra_arguments_that_are_not_arrays_arrive_as_they_are():
    def update(grads, state, params, *, mode, combine, times):
        assert (mode, type(times)) == ("sum", int)
        for _ in range(times):
            state = jax.tree.map(combine, state, grads)
        return state, state

    assert_guarded_and_unchanged(stage(update), mode="sum", combine=jnp.add, times=2)


def test_a_stage_may_branch_on_values_outside_jit():
    def update(grad, state, params=None):
        return (grad + state,) * 2 if grad > 0 else (grad, state)

    tx = optx.chain(stage(update))
    assert tx.update(2.0, tx.update(3.0, tx.init(0.0))[1])[0] == 5
    assert jax.grad(lambda g: tx.update(g, tx.init(0.0))[0] ** 2)(3.0) == 6


def test_a_stage_may_leave_a_value_for_its_caller_to_return():
    log = {}

    def update(grad, state, params=None):
        log["total"] = grad + state
        return (log["total"],) * 2

    tx = optx.chain(stage(update))
    step = jax.jit(lambda grad, state: (tx.update(grad, state)[1], log["total"]))
    assert step(2.0, step(3.0, tx.init(0.0))[0])[1] == 5


def test_a_stage_may_set_an_nnx_variable_of_its_callers():
    def update(grad, state, params=None, *, noted):
        noted.set_value(grad + state)
        return grad, grad + state

    tx, noted = optx.chain(stage(update)), nnx.Variable(jnp.zeros(()))
    nnx.jit(lambda noted, state: tx.update(3.0, state, noted=noted))(noted, tx.init(0.0))
    assert noted.get_value() == 3


def test_a_stage_is_traced_once_and_its_callback_runs_once_a_step():
    traces, calls = [], []

    def update(grads, state, params=None):
        traces.append(None)
        jax.debug.callback(calls.append, grads["b"])
        return grads, jax.tree.map(jnp.add, state, grads)

    run(optx.chain(stage(update)), random_tree(), [random_tree(1), random_tree(2)])
    jax.effects_barrier()
    assert (len(traces), len(calls)) == (1, 2)


def test_a_stages_own_error_is_raised_as_it_is():
    tx = optx.chain(stage(lambda grads, state, params=None: {}["mine"]))
    with pytest.raises(KeyError, match="mine") as caught:
        jax.jit(tx.update)(1.0, tx.init(0.0))
    assert caught.value.__context__ is None


def test_derivatives_through_a_step_are_the_stages_own():
    def after_two_steps(wrap, rate):
        tx, w = wrap(optax.adam(rate, eps_root=1e-3)), jnp.ones(2)
        state = tx.init(w)
        for _ in range(2):
            updates, state = tx.update(w**3, state)
            w = w + updates
        return w.sum()

    slope = lambda wrap: jax.jit(jax.grad(lambda rate: after_two_steps(wrap, rate)))(0.1)
    assert_close(slope(optx.chain), slope(lambda tx: tx))


def test_each_device_of_a_shard_map_may_have_a_verdict_of_its_own():
    tx, mesh = optx.chain(optax.adam(0.5), shard_axes=()), jax.make_mesh((2,), ("x",))
    first = lambda grads: tx.update(grads, tx.init(grads))[0]
    grads = jax.device_put(np.float32([np.nan, 3]), jax.NamedSharding(mesh, jax.P("x")))
    updates = jax.jit(jax.shard_map(first, mesh=mesh, out_specs=jax.P("x")))(grads)
    assert_close(updates, [0, -0.5], 1e-4)


class TestAStepThatDoesNotCount:
    """Between two updates, `accumulate` tells its stage so on a healthy step."""

    def two_calls(self, update, wrap=jax.jit, grad=1.0):
        tx = optx.chain(optx.accumulate(stage(update), 2))
        call = wrap(lambda state: tx.update(jnp.float32(grad), state))
        return call(call(tx.init(0.0))[1])[0]

    @pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
    def test_a_loop_does_not_get_the_old_state(self, wrap):
        def update(grad, state, params=None):
            state = state + grad * grad
            # The loop gives up after 200 turns, so that this test cannot hang.
            go_on = lambda carry: (carry[0] < 1) & (carry[1] < 200)
            _, turns = jax.lax.while_loop(go_on, lambda c: (2 * c[0], c[1] + 1), (state, 0))
            jax.debug.callback(lambda turns: seen.append(int(turns)), turns)
            return grad * turns, state

        seen = []
        assert self.two_calls(update, wrap, 0.25) == 1
        jax.effects_barrier()
        assert seen == [4]

    @pytest.mark.parametrize(
        "wrap",
        [
            lambda fn: jax.jit(jax.vmap(fn)),
            jax.vmap,
            lambda fn: lambda g: jax.jit(jax.vmap(jax.vmap(fn)))(g.reshape(2, 2, 3)).ravel(),
        ],
        ids=["jit", "eager", "nested"],
    )
    def test_nor_under_vmap_where_the_runs_close_their_windows_on_other_calls(self, wrap):
        def update(grad, state, params=None):
            solve = lambda a: np.linalg.solve(np.reshape(a, (1, 1)), np.ones(1, "f"))[0]
            return jax.pure_callback(solve, grad, grad, vmap_method="sequential"), state

        tx = optx.chain(optx.accumulate(optx.chain(optx.trace(0.5), stage(update)), 2))
        call = lambda state, grad: tx.update(grad, state)[::-1]

        def total(grads):
            state, moved = tx.init(0.0), 0
            for grad in grads:
                state, update = call(state, grad)
                moved += update
            return moved

        grads = jnp.array([[np.nan] * 3, [np.nan, 4, 4], [2, 2, 0], [1, np.inf, 1]])
        assert_close(wrap(total)(grads), [0, 0.25, 0.5, 1])

    @pytest.mark.parametrize("order", ["grad of vmap", "vmap of grad"])
    def test_a_run_that_skips_takes_no_derivative_from_another(self, order):
        def update(grad, state, params=None):
            jax.debug.callback(lambda _: None, grad)
            return grad**3, state

        tx, grads = optx.chain(stage(update)), jnp.array([np.nan, 2, 3])
        moved = lambda grad: tx.update(grad, tx.init(0.0))[0]
        of_sum = jax.grad(lambda grads: jax.vmap(moved)(grads).sum())
        slopes = of_sum if order == "grad of vmap" else jax.vmap(jax.grad(moved))
        assert_close(jax.jit(slopes)(grads), [0, 12, 27])

    def test_the_runs_may_lie_on_a_mesh(self):
        halve = lambda g: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, g)
        tx = optx.chain(stage(lambda grad, state, params=None: (halve(grad), state)))
        moved = jax.jit(jax.vmap(lambda grad: tx.update(grad, tx.init(grad))[0]))
        with jax.set_mesh(jax.make_mesh((2,), ("x",))):
            assert_close(moved(jax.device_put(np.float32([np.nan, 3]), jax.P("x"))), [0, 0.75])

    def test_a_mutable_array_stays_as_it_is(self):
        def update(grad, state, params=None):
            calls[...] += 1
            return grad, state

        calls = jax.new_ref(jnp.int32(0))
        assert self.two_calls(update) == calls[...] == 1

    def test_so_does_one_that_is_an_argument(self):
        def update(grad, state, params=None, *, total):
            total[...] += grad
            return grad, state

        tx, total = optx.chain(stage(update)), jax.new_ref(jnp.float32(0))
        for grad in (2.0, np.nan):
            jax.jit(lambda grad, total: tx.update(grad, tx.init(0.0), total=total))(grad, total)
        assert total[...] == 2

    @pytest.mark.parametrize("runs", [0, 2])
    def test_a_vmap_may_have_no_runs_and_state_of_four_bits(self, runs):
        def update(grad, state, params=None):
            return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, grad), state

        tx, grads = (
            optx.chain(stage(update, lambda p: jnp.zeros((), jnp.int4))),
            jnp.full(runs, 3.0),
        )
        updates, _ = jax.jit(jax.vmap(tx.update))(grads, jax.vmap(tx.init)(grads))
        assert_close(updates, grads / 4)

    def test_nor_does_a_callback(self):
        def update(grad, state, params=None):
            state = state + grad * grad
            solve = lambda a, b: np.linalg.solve(np.reshape(a, (1, 1)), np.reshape(b, 1))[0]
            return jax.pure_callback(solve, grad, state, grad), state

        assert self.two_calls(update, grad=2.0) == 0.5

    @pytest.mark.parametrize(
        "rule",
        [
            lambda g, s: g / s,
            lambda g, s: jnp.log(s) * 0 + jax.jit(jnp.divide)(g, s),
            lambda g, s: jnp.arange(2.0).at[s.astype(int) * 2 - 3].get(wrap_negative_indices=False),
        ],
    )
    def test_checkify_finds_nothing_that_the_stage_alone_does_not(self, rule):
        def checked(call):
            def both(state):
                error, result = jax.jit(checkify.checkify(call, checkify.all_checks))(state)
                error.throw()
                return result

            return both

        update = lambda grad, state, params=None: (rule(grad, state + grad), state + grad)
        shared = lambda grad, state, params=None: (rule(grad, new := state + grad), new)
        assert self.two_calls(shared, checked, 2.0) == update(2.0, jnp.float32(0))[0] == 1

    @pytest.mark.parametrize("optimizer", [optax.adam, optax.rmsprop, optx.adam])
    def test_the_derivative_by_the_rate(self, optimizer):
        def moved(rate, tx=lambda rate: optx.chain(optx.accumulate(optimizer(rate), 2)), calls=2):
            state, total = tx(rate).init(0.0), 0
            for _ in range(calls):
                updates, state = tx(rate).update(1.0, state)
                total += updates
            return total

        assert_close(jax.jit(jax.grad(moved))(0.1), jax.grad(moved)(0.1, optimizer, 1), 1e-4)

    @pytest.mark.parametrize("optimizer", [optax.nadam, optax.sgd, optx.nadam, optx.sgd])
    def test_a_bad_step_adds_nothing_to_that_derivative(self, optimizer):
        def moved(rate, grads):
            tx = optx.chain(optimizer(rate))
            step = lambda state, grad: tx.update(grad, state)[::-1]
            return jax.lax.scan(step, tx.init(0.0), grads)[1].sum()

        slope = jax.jit(jax.grad(moved))
        assert_close(slope(0.1, jnp.array([np.nan, 1, np.inf])), slope(0.1, jnp.ones(1)))


def test_a_stage_that_calls_relu_needs_no_more_scratch():
    def update(grads, state, params=None):
        state = jax.tree.map(lambda m, g: 0.9 * m + jax.nn.relu(g), state, grads)
        return state, state

    assert scratch(Contender(guarded(stage(update)))) < 1.5


@pytest.mark.full
def test_the_argument_of_a_gate_does_not_reach_a_line_search():
    loss_fn, w = lambda w: jnp.sum((w - 3) ** 2), jnp.zeros(2)
    tx, (loss, grad) = optx.chain(optx.skip_spikes(on="loss"), optax.lbfgs()), (18.0, w - 6)
    extra = {"value": loss, "grad": grad, "value_fn": loss_fn}
    updates, _ = jax.jit(lambda state: tx.update(grad, state, w, loss=loss, **extra))(tx.init(w))
    assert_close(updates, optax.lbfgs().update(grad, optax.lbfgs().init(w), w, **extra)[0])


@pytest.mark.parametrize("unscales", [False, True], ids=["as they came", "unscaled by hand"])
def test_a_line_search_behind_a_loss_scale_gets_the_true_gradients(unscales):
    loss_fn, w = lambda w: jnp.sum((w - 3) ** 4), jnp.zeros(2)
    theirs = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(15))
    tx, grad = optx.chain(optx.amp.static_loss_scale(2**15), theirs), jax.grad(loss_fn)(w)
    extra = {"value": loss_fn(w), "value_fn": loss_fn}
    update = jax.jit(lambda g, again: tx.update(g, tx.init(w), w, grad=again, **extra)[0])
    expected, _ = theirs.update(grad, theirs.init(w), w, grad=grad, **extra)
    assert_close(update(2**15 * grad, grad if unscales else 2**15 * grad), expected)


def test_a_line_search_in_a_group_says_that_it_needs_all_the_parameters():
    groups = {"b": optax.lbfgs(), "w": optx.sgd(0.1)}
    tx, w = optx.chain(optx.partition(groups, {"b": "b", "w": "w"})), random_tree()
    with pytest.raises(ValueError, match="line search"):
        tx.update(w, tx.init(w), w, value=1.0, grad=w, value_fn=optax.tree.norm)
