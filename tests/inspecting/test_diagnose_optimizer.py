"""`diagnose` on steps whose gradients are finite, and which are skipped all the same."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import diagnose
from tests.inspecting.lines import line

pytestmark = pytest.mark.lenient
PARAMS = {"a": np.ones(3, np.float32), "b": np.ones((2, 3), np.float32)}
X = np.float32([[1, 0, -3], [2, 0, -1]])  # The gradients have positive, zero and negative entries.


def loss(params, x):
    return jnp.sum(params["a"] * x + params["b"] * jnp.abs(x))


def by_hand(tx):
    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optx.apply_updates(params, updates), state, None

    return tx.init, step


def diagnosed(*stages, build=by_hand):
    """The diagnosis of the first step that is skipped."""
    init, step = build(optx.chain(*stages))
    params, state = PARAMS, init(PARAMS)
    for _ in range(5):
        params, state, _ = step(params, state, X)
        if optx.report(state).skipped:
            return diagnose(step, params, state, X)
    raise AssertionError("No step was skipped.")


def root_of_update(grads, state, params=None):
    return jax.tree.map(lambda g: jnp.sqrt(g), grads), state


def log_in_state(grads, state, params=None):
    return grads, jax.tree.map(lambda s, g: s + jnp.log(g * g), state, grads)


def nan_in_update(grads, state, params=None):
    return jax.tree.map(lambda g: jnp.where(g == 0, jnp.nan, g), grads), state


def root_in_a_loop(grads, state, params=None):
    turn = lambda carry: (carry[0] + 1, jax.tree.map(lambda g: jnp.sqrt(g), carry[1]))
    return jax.lax.while_loop(lambda carry: carry[0] < 2, turn, (0, grads))[1], state


def stage(update):
    return optax.GradientTransformation(lambda params: jax.tree.map(jnp.zeros_like, params), update)


@pytest.mark.parametrize(
    ("update", "text"),
    [
        (root_of_update, "sqrt"),
        (log_in_state, "jnp.log"),
        (nan_in_update, "jnp.nan"),
        (root_in_a_loop, "sqrt"),
    ],
)
def test_a_users_stage(update, text):
    found = diagnosed(optx.clip_by_global_norm(1.0), stage(update), optx.adam())
    assert (found.finite, found.source, found.backward) == (False, line(update, text), False)
    assert "in the optimizer" in str(found)


@pytest.mark.parametrize(
    "build",
    [by_hand, lambda tx: optx.train_step(loss, tx, micro_batches=2)],
    ids=["by hand", "train_step"],
)
def test_optax_adam_without_an_epsilon(build):
    found = diagnosed(optax.adam(0.1, eps=0), build=build)
    path, number = found.source.rsplit(":", 1)
    assert "optax" in path
    with open(path) as file:
        assert "+ eps)" in file.readlines()[int(number) - 1]
    assert found.primitive == "div"
    assert "first at [1]" in str(found)
    assert "epsilon" in str(found)


def root_schedule(count):
    return 0.1 * jnp.sqrt(1 - count / 2)


def nan_schedule(count):
    return jnp.where(count < 2, 0.1, jnp.nan)


def inf_schedule(count):
    return jnp.where(count < 2, 0.1, jnp.inf)


def table_schedule(count):
    return jnp.array([0.1, 0.1, np.nan])[count]


@pytest.mark.parametrize("optimizer", [optx.adam, optax.adam], ids=["ours", "optax's"])
@pytest.mark.parametrize("schedule", [root_schedule, nan_schedule, inf_schedule, table_schedule])
def test_a_schedule(schedule, optimizer):
    found = diagnosed(optimizer(schedule))
    assert (found.finite, found.source) == (False, line(schedule, "return"))
    assert "mask" not in str(found)


def test_a_stage_in_a_chain_that_optax_wraps():
    inner = optax.masked(optx.chain(stage(root_of_update)), {"a": True, "b": False})
    assert diagnosed(inner, optx.sgd(0.1)).source == line(root_of_update, "sqrt")


def test_a_stage_is_blamed_only_when_its_window_closes():
    tx = optx.chain(optx.accumulate(stage(root_of_update), 2))
    _, step = by_hand(tx)
    assert diagnose(step, PARAMS, tx.init(PARAMS), X).finite
    _, state, _ = step(PARAMS, tx.init(PARAMS), X)
    assert diagnose(step, PARAMS, state, X).source == line(root_of_update, "sqrt")


def test_the_turn_of_a_scan_over_steps_and_one_run_of_many():
    init, step = by_hand(optx.chain(stage(root_of_update)))
    turn = lambda carry, x: (step(*carry, x)[:2], None)
    run = lambda xs: jax.lax.scan(turn, (PARAMS, init(PARAMS)), xs)[0]
    batches = np.stack([[abs(X), abs(X), abs(X)], [abs(X), abs(X), X]])
    found = diagnose(jax.vmap(run), batches)
    assert (found.source, found.iterations) == (line(root_of_update, "sqrt"), (2,))


@pytest.mark.parametrize("name", ["loss", "batch_weight"])
def test_an_extra_argument_that_the_step_does_not_return(name):
    tx = optx.chain(optx.sgd(0.1))

    def step(state, x):
        value = jnp.sqrt(x.sum())
        return tx.update(PARAMS, state, **{name: value})

    assert diagnose(step, tx.init(PARAMS), X).source == line(step, "sqrt")


@pytest.mark.parametrize(
    "cause",
    [optx.skip_if(lambda norm: norm > 0), optx.adam(b1=jnp.float32(1.5))],
    ids=["a veto", "a setting"],
)
def test_a_skip_without_a_nan_is_sent_to_explain(cause):
    found = diagnosed(cause)
    assert found.finite
    assert "skipped for another reason" in str(found)


def test_a_nan_that_a_taken_step_returns():
    init, step = by_hand(optx.chain(stage(root_of_update), check_updates=False))
    assert diagnose(step, PARAMS, init(PARAMS), X).source == line(root_of_update, "sqrt")
