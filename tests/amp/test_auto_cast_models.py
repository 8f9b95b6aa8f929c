"""What auto_cast accepts: pytrees, closures, mutation, and models from other libraries."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from benchmarks import models
from optx import amp
from tests.amp import small_models
from tests.amp.traced import assert_close, dtypes, matmuls, normal

X, W = normal(8, 4), normal(4, 4, seed=1)
F16 = "float16"
auto_cast = functools.partial(amp.auto_cast, dtype=F16)  # Its narrow range shows the most faults.


def flat(tree):
    return jnp.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])


def test_arguments_and_results_are_any_pytrees():
    def fn(inputs, repeats, *, activation, label):
        """Does things."""
        x = inputs["x"]
        for _ in range(repeats):
            x = activation(x @ W)
        return {"x": x, "label": label, "rest": (None, repeats, inputs["names"], jnp.ones(()))}

    cast = auto_cast(fn)
    inputs, options = {"x": np.asarray(X), "names": np.array(["a"])}, {"activation": jnp.tanh}
    result = cast(inputs, 2, label="hello", **options)
    assert (cast.__name__, cast.__doc__) == ("fn", "Does things.")
    assert result["label"] == "hello"
    assert result["rest"] == (None, 2, inputs["names"], 1)
    assert isinstance(result["rest"][3], jax.Array)
    assert_close(result["x"], jnp.tanh(jnp.tanh(X @ W) @ W))
    assert matmuls(lambda: cast(inputs, 2, label="", **options)["x"]) == [F16, F16]


def test_gradients_reach_arrays_that_are_closed_over():
    grad = jax.grad(lambda w: auto_cast(lambda: (X @ w).sum(), level="O2")())
    assert matmuls(grad, W) == [F16, F16]
    assert_close(grad(W), X.T @ jnp.ones((8, 4)))


def test_empty_arrays_and_no_results():
    assert auto_cast(lambda x: jnp.exp(x @ W) + np.zeros((0, 4), "f"), level="O2")(X[:0]).size == 0
    assert auto_cast(lambda: None)() is None


def test_an_entry_that_the_function_replaces_is_replaced():
    def fn(state):
        state["h"][0] = state["h"][0] @ W
        state["calls"] += 1

    state = {"h": [X], "calls": 0}
    auto_cast(fn)(state)
    assert state["calls"] == 1
    assert_close(state["h"], [X @ W])


def test_a_ref_is_written():
    def fn(total, x):
        total[...] += x @ W

    total = jax.new_ref(X)
    auto_cast(fn, level="O2")(total, X)
    assert_close(total[...], X + X @ W)


def test_changes_that_cannot_be_kept_are_refused():
    @dataclasses.dataclass
    class Box:
        value: object = None

    box, shared = Box(), {"x": X}
    with pytest.raises(ValueError, match=r"added or removed.*Return the new state"):
        auto_cast(lambda log, x: log.append(x))([], X)
    with pytest.raises(ValueError, match=r"set \.value on a Box.*Return the new state"):
        auto_cast(lambda box, x: setattr(box, "value", x))(box, X)
    with pytest.raises(ValueError, match=r"args\[0\]\['x'\], which is shared"):
        auto_cast(lambda a, b: a.update(x=2 * b["x"]))(shared, shared)
    assert box.value is None
    assert shared["x"] is X


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Sequential(
            nnx.Linear(4, 4, rngs=rngs),
            nnx.BatchNorm(4, momentum=0.5, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )

    def __call__(self, x):
        return self.layers(x)


@pytest.mark.full
@pytest.mark.lenient
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", ["argument", "function", "nnx.jit of nnx.grad"])
def test_nnx_statistics_and_random_streams_advance(how):
    def run(wrap):
        model = Net()
        if how == "function":
            call = lambda model, x: wrap(model)(x)
        elif how == "argument":
            call = wrap(lambda model, x: model(x))
        else:
            grad = nnx.jit(nnx.grad(wrap(lambda model, x: jnp.tanh(model(x)).sum())))
            call = lambda model, x: flat(grad(model, x))
        return call(model, X), call(model, X), flat(nnx.state(model, nnx.BatchStat))

    first, second, _ = result = run(auto_cast)
    assert not np.allclose(first, second)
    assert_close(result, run(lambda fn: fn), 1e-2)


@pytest.mark.lenient
def test_an_nnx_module_that_is_closed_over_gets_the_remedy():
    model = Net()
    with pytest.raises(Exception, match="Pass the module as an argument"):
        auto_cast(lambda x: model(x))(X)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False)(linen.Conv(4, (3,), use_bias=False)(x))
        x = linen.Dropout(0.25, deterministic=False)(linen.gelu(x))
        return linen.Dense(2)(linen.MultiHeadAttention(2)(linen.LayerNorm()(x)))


@pytest.mark.full
@pytest.mark.lenient
def test_a_linen_model():
    x, key = normal(2, 6, 3), jax.random.key(0)
    shapes = jax.eval_shape(Linen().init, key, x)
    variables = jax.tree.map(lambda s: normal(*s.shape, seed=s.size) / 2, shapes)

    def loss(variables):
        y, stats = Linen().apply(variables, x, rngs={"dropout": key}, mutable="batch_stats")
        return jnp.square(y).mean(), stats

    expected = jax.jit(jax.grad(loss, has_aux=True))(variables)
    grad = jax.grad(auto_cast(loss, level="O2"), has_aux=True)
    assert {*matmuls(grad, variables), *dtypes("conv_general_dilated", grad, variables)} == {F16}
    for actual, wanted in zip(jax.jit(grad)(variables), expected, strict=True):
        assert_close(flat(actual), flat(wanted))


@pytest.mark.lenient
def test_an_equinox_model():
    model = eqx.nn.MLP(4, 2, 8, 2, key=jax.random.key(0))
    loss = lambda model, x: jnp.square(jax.vmap(model)(x)).mean()
    grad = eqx.filter_grad(auto_cast(loss))
    assert set(matmuls(lambda: grad(model, X))) == {F16}
    assert set(matmuls(jax.vmap(auto_cast(model)), X)) == {F16}
    assert_close(eqx.filter_jit(grad)(model, X), eqx.filter_jit(eqx.filter_grad(loss))(model, X))


@pytest.mark.parametrize("name", ["mlp", "convnet", "lstm", "transformer"])
@pytest.mark.sweep
def test_the_gradients_of_whole_models(name):
    module = models if name == "transformer" else small_models
    init, loss = getattr(module, f"init_{name}"), getattr(module, f"{name}_loss")
    shapes = jax.eval_shape(init, jax.random.key(0))
    params = jax.tree.map(lambda s: normal(*s.shape, seed=s.size) / 8, shapes)
    if name == "transformer":
        params["blocks"].pop()
    data = small_models.digits() if name in ("mlp", "convnet") else models.characters(8)
    batch = data[0][:8], data[1][:8]
    for level in ("O2", "O1"):
        grad = jax.grad(auto_cast(loss, level=level))
        assert set(matmuls(grad, params, batch)) == {F16}
    expected = jax.jit(jax.grad(loss))(params, batch)
    assert_close(flat(jax.jit(grad)(params, batch)), flat(expected), 1e-2)
