import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp
from tests.helpers import (
    HALF,
    assert_close,
    assert_same_bits,
    first_update,
    mostly_full,
    random_tree,
    run,
    step_fn,
)


def test_small_updates_add_up():
    one = jnp.ones((), jnp.bfloat16)
    w, state = run(amp.master_weights(optx.sgd(1e-3)), one, [one] * 100)
    assert_close(amp.master_params(state, w), 0.9)
    assert w == jnp.bfloat16(0.9)


@pytest.mark.parametrize("dtype", HALF)
def test_parameters_are_the_rounded_master_through_steps_of_every_size(dtype):
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-8, 0, (200, 2048))
    gradients = (sizes * rng.normal(size=sizes.shape)).astype(np.float32)
    tx, start = amp.master_weights(optx.sgd(1)), jnp.asarray(rng.normal(size=2048), dtype)

    def body(carry, grads):
        params, state = step_fn(tx)(*carry, grads)
        return (params, state), (params, state.master)

    _, (params, masters) = jax.lax.scan(body, (start, tx.init(start)), gradients)
    assert_same_bits(params, np.asarray(masters).astype(dtype))
    exact = np.asarray(start).astype(float) - np.cumsum(gradients, 0, float)
    assert_close(masters, exact, rtol=0, atol=2e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("extra_bits", [None, 16, 8])
@pytest.mark.parametrize("dtype", mostly_full([*HALF, jnp.float32], [jnp.bfloat16]))
def test_an_infinite_mask_among_the_parameters_stays_as_it_is(extra_bits, dtype):
    stages = optx.add_decayed_weights(0.1), optx.clip_by_global_norm(1), optx.adamw(0.1)
    tx = amp.master_weights(optx.chain(*stages, check_updates=True), extra_bits=extra_bits)
    mask = jnp.array([0, -np.inf, np.inf], dtype)
    params, state = run(tx, [mask, jnp.ones((), dtype)], [[jnp.zeros(3), 1.0]] * 2)
    assert_same_bits((params[0], amp.master_params(state, params)[0]), (mask, np.float32(mask)))
    assert optx.report(state).skipped == 0
    assert params[1] < 0.9


def test_a_float8_parameter_follows_its_master_to_the_top_of_its_range():
    w, state = run(amp.master_weights(optx.sgd(1)), jnp.float8_e4m3fn(256), [-10.0] * 16)
    assert (float(w), amp.master_params(state, w)) == (416, 416)


def test_a_small_derivative_through_a_step_is_not_flushed():
    w = jnp.ones((), jnp.float16)
    loss = lambda rate: 1e-9 * first_update(amp.master_weights(optx.sgd(rate)), w)
    assert_close(jax.grad(loss)(0.1), -1e-9, atol=0)


def test_a_mixed_tree_can_be_donated():
    tx, params = amp.master_weights(optx.sgd(1)), [jnp.ones(2, jnp.float16), jnp.ones(2)]
    state = tx.init(params)
    kept = amp.master_params(state, params)
    step = jax.jit(step_fn(tx), donate_argnums=(0, 1))
    params, state = step(params, state, [jnp.full(2, 0.25)] * 2)
    assert state.master[1] is None
    assert_same_bits(params, [np.full(2, 0.75, dtype) for dtype in (np.float16, np.float32)])
    assert_close(kept, [[1, 1], [1, 1]])


@pytest.mark.parametrize("dtype", HALF)
def test_a_value_that_the_user_loads_wins(dtype):
    tx = amp.master_weights(optx.sgd(1))
    w, state = run(tx, jnp.ones(2, dtype), [jnp.full(2, 2.0**-14)])
    w = w.at[0].set(5)
    assert amp.master_params(state, w).tolist() == [5, 1 - 2**-14]
    w, state = run(tx, w, [jnp.zeros(2)], state)
    assert w.tolist() == [5, 1]
    assert state.master.tolist() == [5, 1 - 2**-14]


@pytest.mark.full
def test_around_the_chain_last_in_it_or_in_each_group():
    head, last = (amp.static_loss_scale(4), optx.clip_by_global_norm(1)), optx.adamw()
    start, gradients = random_tree(0, jnp.float16), [random_tree(i, jnp.float16) for i in (1, 2, 3)]
    grouped = optx.partition(dict.fromkeys("wb", amp.master_weights(last)), {"w": "w", "b": "b"})
    results = []
    for tx in (
        amp.master_weights(optx.chain(*head, last)),
        optx.chain(*head, amp.master_weights(last)),
        optx.chain(*head, grouped),
    ):
        params, state = run(tx, start, gradients)
        results.append(amp.master_params(state, params))
    assert_same_bits(results[1:], results[:1] * 2)
    wide = jax.tree.map(jnp.float32, start)
    assert_close(results[0], run(optx.chain(*head, last), wide, gradients)[0], rtol=1e-6)


def test_labels_by_dtype_see_the_parameters_and_not_the_masters():
    by_dtype = lambda params: jax.tree.map(lambda p: p.dtype.name, params)
    groups = optx.partition({"float32": optx.freeze(), "bfloat16": optx.sgd(1)}, by_dtype)
    params = [jnp.float32(2), jnp.bfloat16(2)]
    assert run(amp.master_weights(groups), params, [params])[0] == [2, 0]


def test_master_params_refuses_what_does_not_fit():
    params = random_tree(dtype=jnp.float16)
    state = amp.master_weights(optx.adam()).init(params)
    for arguments, message in [
        ((params, state), "holds no master weights"),
        ((state, {"w": params["w"]}), r"a master for \['b'\]"),
        ((state, params | {"w": params["b"]}), r"\['w'\].*shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            amp.master_params(*arguments)
