"""`rollback` on plain trees, and on the model state of Flax NNX and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optx
from tests.helpers import assert_same_bits, bits, run

TX = optx.chain(optx.skip_if(lambda norm: norm > 100), optx.sgd(0.01))
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def after(*gradients):
    return run(TX, 0.0, gradients)[1]


def model_state(seed):
    return {
        "mean": jnp.array([seed, -0.0, np.nan]),
        "half": jnp.full(2, seed, jnp.bfloat16),
        "amax": jnp.full(2, seed, jnp.float8_e4m3fn),
        "count": jnp.int32(seed),
        "key": jax.random.key(seed),
        "none": None,
    }


@pytest.mark.sweep
@pytest.mark.parametrize("compile", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("gradients", "taken"),
    [((), True), ((1.0,), True), ((np.nan,), False), ((1.0, 1e3), False), ((1e3, 1.0), True)],
)
def test_it_follows_the_last_call(compile, gradients, taken):
    new, old = model_state(1), model_state(2)
    assert_same_bits(compile(optx.rollback)(after(*gradients), new, old), new if taken else old)


def test_settings_pass_through_and_no_digit_is_lost_between_dtypes():
    settings = {"activation": jax.nn.relu, "name": "norm", "momentum": 0.99}
    new, old = settings | {"mean": jnp.float16(1)}, settings | {"mean": jnp.float32(1 / 3)}
    result = optx.rollback(after(np.nan), new, old)
    assert_same_bits(result.pop("mean"), old["mean"])
    assert all(result[key] is value for key, value in settings.items())


def test_each_member_of_a_vmap_rolls_back_alone():
    states = jax.vmap(after)(jnp.array([1.0, np.nan]))
    assert jax.vmap(optx.rollback)(states, jnp.ones(2), jnp.zeros(2)).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"batch of states.*same vmap"):
        optx.rollback(states, jnp.ones(2), jnp.zeros(2))


def test_mistakes():
    state, tree = after(1.0), {"mean": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"rollback: this dict holds no skip record"):
        optx.rollback(tree, tree, state)
    with pytest.raises(ValueError, match=r"\['mean'\] has shape \(2,\) in the new tree but \(\)"):
        optx.rollback(state, tree, {"mean": 0.0})
    with pytest.raises(ValueError, match=r"\['mean'\] is in the new tree but not in the old"):
        optx.rollback(state, tree, {"batch_stats": tree})
    with pytest.raises(TypeError, match=r"\[0\] changed from 'eval' to 'train'"):
        optx.rollback(state, ["train"], ["eval"])


@pytest.mark.lenient
@pytest.mark.parametrize("compile", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_it_refuses_to_undo_the_skip_record_and_the_loss_scale(compile):
    def step(old):
        new = old.apply_gradients(grads={"w": jnp.nan})
        return optx.rollback(new, new, old)

    with pytest.raises(ValueError, match=r"holds the optimizer's state.*loss scale"):
        compile(step)(TrainState.create(apply_fn=None, params={"w": jnp.ones(())}, tx=TX))


def test_it_rolls_back_the_state_of_another_optimizer():
    assert optx.report(optx.rollback(after(np.nan), after(1.0, 1.0), after(1.0))).steps == 1


@pytest.mark.lenient
def test_nnx_batch_norm():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    stats = lambda model: nnx.state(model, nnx.BatchStat)

    @nnx.jit
    def step(model, optimizer, x):
        old = nnx.clone(stats(model))
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - x) ** 2))(model))
        nnx.update(model, optx.rollback(optimizer, stats(model), old))

    for gain in (1, 1e4, np.nan, 1):
        before = bits(nnx.to_pure_dict(stats(model)))
        step(model, optimizer, gain * X)
        assert (bits(nnx.to_pure_dict(stats(model))) != before) == (gain == 1)
    with pytest.raises(ValueError, match=r"very same NNX variables.*nnx\.clone"):
        optx.rollback(optimizer, stats(model), stats(model))
    with pytest.raises(ValueError, match="holds the optimizer's state"):
        optx.rollback(optimizer, (model, optimizer), nnx.clone((model, optimizer)))


@pytest.mark.lenient
def test_equinox_batch_norm():
    norm, stats = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")
    state = TX.init(eqx.filter(norm, eqx.is_inexact_array))

    def loss_fn(norm, stats, x):
        y, stats = jax.vmap(norm, (0, None), (0, None), "batch")(x, stats)
        return jnp.mean((y - x) ** 2), stats

    @eqx.filter_jit
    def step(state, stats, x):
        grads, new = eqx.filter_grad(loss_fn, has_aux=True)(norm, stats, x)
        _, state = TX.update(grads, state, norm)
        return state, optx.rollback(state, new, stats)

    for gain in (1, 1e4, np.nan, 1):
        before = bits(jax.tree.leaves(stats))
        state, stats = step(state, stats, gain * X)
        assert (bits(jax.tree.leaves(stats)) != before) == (gain == 1)


@pytest.mark.parametrize("large", [np.int64(2**40 + 1), 2**40 + 1, np.array([0.1, 1e300])])
def test_a_value_that_32_bits_cannot_hold_is_kept_whole_or_refused(large):
    tx = optx.chain(optx.sgd(1.0))
    good, bad = (tx.update(grad, tx.init(0.0))[1] for grad in (1.0, np.nan))
    assert np.array_equal(optx.rollback(good, large, np.zeros_like(large)), large)
    assert np.array_equal(optx.rollback(bad, np.zeros_like(large), large), large)
    with pytest.raises(ValueError, match="round or wrap in 32 bits"):
        jax.jit(lambda state: optx.rollback(state, large, np.zeros_like(large)))(good)


@pytest.mark.lenient
def test_random_state_moves_on_after_a_skip():
    def tree(i):
        keys = {"typed": jax.random.key(i), "raw": jax.random.PRNGKey(i)}
        return keys | {"count": nnx.RngCount(jnp.uint32(i)), "rows": jnp.uint32(i)}

    tx = optx.chain(optx.sgd(0.1))
    _, state = tx.update(jnp.nan, tx.init(0.0))
    assert_same_bits(optx.rollback(state, tree(1), tree(0)), tree(1) | {"rows": jnp.uint32(0)})
