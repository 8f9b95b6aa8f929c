"""SGD, Adam and NAdam against the float64 references."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import optx
from tests import reference
from tests.helpers import (
    HALF,
    assert_close,
    assert_same_bits,
    find,
    first_update,
    random_tree,
    run,
    step_fn,
)

TUNED = {"learning_rate": 0.05, "b1": 0.8, "b2": 0.9, "eps": 1e-3, "weight_decay": 0.1}
# The factory, its arguments, and the further arguments that make the reference the same rule.
ADAPTIVE = [
    ("adam", optx.adam, {}, {"learning_rate": 1e-3}),
    ("adam_tuned", optx.adam, TUNED, {}),
    ("adam_without_averages", optx.adam, TUNED | {"b1": 0, "b2": 0}, {}),
    ("amsgrad", optx.adam, TUNED | {"amsgrad": True}, {}),
    ("adamw", optx.adamw, {"learning_rate": 0.1}, {"weight_decay": 0.01, "decoupled": True}),
    ("nadam", optx.nadam, {}, {"learning_rate": 2e-3, "momentum_decay": 0.004}),
    ("nadam_tuned", optx.nadam, TUNED | {"momentum_decay": 0.5}, {}),
    ("nadam_int_decay", optx.nadam, TUNED | {"weight_decay": 1}, {"momentum_decay": 0.004}),
    ("nadamw", optx.nadamw, TUNED, {"momentum_decay": 0.004, "decoupled": True}),
]


def in_float64(rule, params, gradients, leaf, **settings):
    wide = lambda tree: np.asarray(tree[leaf]).astype(float)
    return rule(wide(params), [wide(grads) for grads in gradients], **settings)


class ReferenceTest(chex.TestCase):
    def check(self, tx, state, rule, start, dtype, **settings):
        params = first = random_tree(dtype=dtype)
        gradients = [random_tree(seed, dtype) for seed in range(1, 9)]
        step = self.variant(step_fn(tx))
        for grads in gradients:
            params, state = step(params, state, grads)
        for leaf in params:
            expected = in_float64(rule, first, gradients, leaf, start=start(leaf), **settings)
            assert_close(params[leaf], expected, 0, 1e-12 if dtype == jnp.float64 else 2e-6)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(ADAPTIVE)
    def test_adaptive(self, factory, settings, implied):
        tx, settings = factory(**settings), settings | implied
        for dtype in (jnp.float32, jnp.float64):
            with jax.enable_x64(dtype == jnp.float64):
                state = tx.init(random_tree(dtype=dtype))
                self.check(tx, state, reference.adaptive, lambda _: (0, 0, 0), dtype, **settings)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(ADAPTIVE)
    def test_adaptive_from_arbitrary_moments(self, factory, settings, implied):
        tx, settings = factory(**settings), settings | implied
        mu, nu = random_tree(20), jax.tree.map(jnp.square, random_tree(21))
        if "momentum_decay" in settings:
            momenta = reference.nadam_momenta(
                3, settings.get("b1", 0.9), settings["momentum_decay"]
            )
            state = optx.NAdamState(jnp.int32(3), jnp.float32(momenta.prod()), mu, nu)
        else:
            state = optx.AdamState(jnp.int32(3), mu, nu, nu if "amsgrad" in settings else None)
        start = lambda leaf: (3, np.asarray(mu[leaf], float), np.asarray(nu[leaf], float))
        self.check(tx, state, reference.adaptive, start, jnp.float32, **settings)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters((0, False), (0.9, False), (0.9, True))
    def test_sgd(self, momentum, nesterov):
        settings = {"momentum": momentum, "nesterov": nesterov, "weight_decay": 0.1}
        tx, buffers = optx.sgd(0.05, **settings), random_tree(20)
        check = functools.partial(self.check, tx, learning_rate=0.05, **settings)
        check(tx.init(buffers), reference.sgd, lambda _: 0, jnp.float32)
        with jax.enable_x64():
            state = tx.init(random_tree(dtype=jnp.float64))
            check(state, reference.sgd, lambda _: 0, jnp.float64)
        if momentum:
            start = lambda leaf: np.asarray(buffers[leaf], float)
            check(tx.init(buffers)._replace(trace=buffers), reference.sgd, start, jnp.float32)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("whole", "direction", "decoupled"),
    [
        (optx.adamw(0.1, amsgrad=True), optx.scale_by_adam(amsgrad=True), True),
        (optx.nadamw(0.1), optx.scale_by_nadam(), True),
        (optx.sgd(0.1, momentum=0.5, weight_decay=0.01), optx.trace(0.5), False),
    ],
)
def test_an_optimizer_is_its_parts(whole, direction, decoupled):
    pair = [direction, optx.add_decayed_weights(0.01)]
    parts = optx.chain(*(pair if decoupled else pair[::-1]), optx.scale_by_learning_rate(0.1))
    gradients = [random_tree(seed) for seed in (1, 2, 3)]
    assert_close(run(parts, random_tree(), gradients)[0], run(whole, random_tree(), gradients)[0])


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.float32, *HALF])
@pytest.mark.parametrize("masters", [False, True])
def test_nadam_in_two_groups_under_a_schedule(dtype, masters):
    schedule = optx.piecewise_constant([3, 6], [0.1, 0.2, 0.3])
    rates = [0.1] * 3 + [0.2] * 3 + [0.3] * 2
    groups = {
        "w": (0.1, {"weight_decay": 1}),
        "b": (1, {"weight_decay": 1e-3, "b1": 0.1, "b2": 0.99}),
    }
    build = lambda factor, settings: optx.nadam(lambda t: factor * schedule(t), **settings)
    tx = optx.partition({k: build(*group) for k, group in groups.items()}, {"w": "w", "b": "b"})
    start, gradients = random_tree(0, dtype), [random_tree(seed, dtype) for seed in range(1, 9)]
    params, state = run(optx.amp.master_weights(tx) if masters else tx, start, gradients)
    assert params["w"].dtype == dtype
    result = optx.amp.master_params(state, params) if masters else params
    for leaf, (factor, settings) in groups.items():
        rate = lambda t, factor=factor: factor * rates[t]
        settings = settings | {"learning_rate": rate, "momentum_decay": 0.004}
        expected = in_float64(reference.adaptive, start, gradients, leaf, **settings)
        # Without masters each of the eight steps rounds, on weights below 2.
        assert_close(
            result[leaf], expected, 0, 2e-6 if masters else 4 * float(jnp.finfo(dtype).eps)
        )


@pytest.mark.parametrize(("grad", "expected"), [(0, 0), (1e-4, -1e-3), (300, -1e-3)])
def test_float16_gradients_at_the_extremes(grad, expected):
    assert_close(first_update(optx.adam(), jnp.float16(grad), 0.0), expected, rtol=2e-4, atol=0)


def test_eps_zero_leaves_a_zero_gradient_alone():
    assert first_update(optx.adam(eps=0), jnp.zeros(())) == 0


def test_second_moment_over_bfloat16_parameters():
    one = jnp.ones((), jnp.bfloat16)
    _, state = run(optx.adam(), one, [one] * 1000)
    assert_close(state.nu, 0.632, rtol=1e-3)


def test_nadam_is_not_the_optax_variant():
    assert_close(first_update(optx.nadam(1.0), jnp.ones(())), -1.0565, rtol=1e-4)


@pytest.mark.parametrize("use_x64", [False, True])
@pytest.mark.parametrize(
    "kind", [float, np.float64, np.float32, np.array, jnp.asarray, jnp.bfloat16]
)
@pytest.mark.sweep
def test_any_kind_of_rate_traces_once(kind, use_x64):
    with jax.enable_x64(use_x64):
        tx, params = optx.chain(optx.adamw(kind(0.125))), random_tree(dtype=jnp.bfloat16)
        chex.clear_trace_counter()
        step = jax.jit(chex.assert_max_traces(step_fn(tx), 1))
        carry = start = params, tx.init(params)
        for _ in range(3):
            carry = step(*carry, random_tree(1))
        body = lambda carry, _: (step_fn(tx)(*carry, random_tree(1)), None)
        assert_close(jax.lax.scan(body, start, length=3)[0], carry)


def test_traced_settings_act_as_plain_ones():
    settings, grads = TUNED | {"momentum_decay": 0.1}, random_tree(1)
    after = lambda settings: run(optx.nadamw(**settings), random_tree(), [grads, grads])[0]
    assert_close(jax.jit(after)(settings), after(settings))


def test_a_plain_zero_leaves_a_term_out_and_a_traced_one_keeps_it():
    grads = random_tree()
    assert optx.sgd(0.1, momentum=0).init(grads).trace is None
    assert_same_bits(
        optx.sgd(0.1, momentum=jnp.zeros(())).init(grads).trace, jax.tree.map(np.zeros_like, grads)
    )
    tx = optx.adamw(weight_decay=0)
    assert_close(tx.update(grads, tx.init(grads))[0], first_update(optx.adam(), grads))
    with pytest.raises(ValueError, match="params=None"):
        optx.adamw(weight_decay=jnp.zeros(())).update(grads, tx.init(grads))


def test_state_survives_a_change_of_rate_or_decay():
    _, state = run(optx.adam(0.1), random_tree(), [random_tree(1)])
    later = optx.adamw(optx.piecewise_constant([1], [0.1, 0.0]), weight_decay=lambda t: 0.5)
    params, state = run(later, random_tree(), [random_tree(2)], state)
    assert_same_bits(params, random_tree())  # The schedule went on from count 1.
    assert state.count == 2


@pytest.mark.full
@pytest.mark.parametrize("optimizer", [optx.adam(0.1), optx.nadam(0.1), optx.sgd(0.1)])
@pytest.mark.parametrize("grad", [0.0, 0.5])
def test_gradient_through_a_step(optimizer, grad, x64):
    tx, p = optx.chain(optx.clip_by_global_norm(1), optx.clip_by_norm(1), optimizer), jnp.ones(())
    after = lambda g: step_fn(tx)(p, tx.init(p), g)[0]
    h = 1e-4 if grad else 1e-14
    slope = (after(grad + h) - after(grad - h)) / (2 * h)
    assert_close(jax.grad(after)(grad), slope, rtol=0.1 if grad == 0 else 1e-3, atol=1e-10)


def test_gradient_through_sgd_at_zero():
    tx = optx.sgd(0.1)
    assert_close(jax.grad(lambda g: step_fn(tx)(1.0, tx.init(1.0), g)[0])(0.0), -0.1)


@pytest.mark.parametrize("kind", [optx.AdamState, optx.NAdamState])
def test_the_count_stops_instead_of_wrapping(kind):
    tx, one = optx.adam() if kind is optx.AdamState else optx.nadam(), jnp.ones(())
    state = tx.init(one)._replace(count=jnp.int32(2**31 - 2))
    params, state = run(tx, one, [one] * 3, state)
    assert find(state, kind).count == 2**31 - 1
    assert 0 < params < 1


@pytest.mark.sweep
@pytest.mark.parametrize("eps", [0, 1e-30])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_gradient_too_small_to_square_takes_no_huge_step(eps, state_dtype):
    sizes = np.float32([0, 1e-30, 1e-20, 1e-18, 1e-17, 1e-10])
    grads = np.repeat(sizes, 4096).reshape(len(sizes), -1)
    for factory, first_step in [(optx.adam, 1), (optx.nadam, 1.0565)]:
        tx = factory(1.0, eps=eps, state_dtype=state_dtype)
        updates = jax.jit(tx.update)(grads, tx.init(grads))[0]
        assert abs(updates).max() < 1.02 * first_step
        assert_close(updates[-2:], np.full((2, 4096), -first_step), rtol=0.02)


def test_a_float32_leaf_beside_a_float64_one_never_divides_zero_by_zero(x64):
    tx, zeros = optx.adam(eps=0), [jnp.float32(0), jnp.float64(0)]
    assert tx.update(zeros, tx.init(zeros))[0] == [0, 0]
