"""The dtype that auto_cast picks when it is given none."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from optx.amp import auto_cast, describe
from tests.amp.traced import matmuls, normal

F16, BF16, F32 = "float16", "bfloat16", "float32"
X, W = normal(8, 4), normal(4, 4, seed=1)


def test_a_large_mean_does_not_underflow_without_a_loss_scale():
    x, w = (np.round(4 * np.asarray(a)) / 4 for a in (normal(8192, 4), normal(4, 512, seed=1)))
    target = x @ (w + 0.02)  # Each output then has a derivative of about 2e-8.
    loss = lambda w, x, target: jnp.square(x @ w - target).mean()
    actual = jax.jit(jax.grad(auto_cast(loss)))(w, x, target)
    expected = 2 * x.T @ (x.astype(np.float64) @ w - target) / target.size
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


levels = pytest.mark.parametrize("level", ["O1", "O2"])


@levels
@pytest.mark.lenient
def test_float16_data_does_not_make_a_large_mean_underflow(level):
    weights = [normal(8, 16) / 3, normal(16, 16, seed=1) / 4, normal(16, 512, seed=2) / 40]
    loss = lambda w, x: jnp.square(jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]).mean()
    x = normal(32768, 8, seed=3).astype(F16)
    actual = jax.jit(jax.grad(auto_cast(loss, level=level)))(weights, x)
    expected = jax.jit(jax.grad(loss))(weights, x.astype(F32))
    assert max(map(error, actual, expected)) < 0.01


def with_its_dtype(table, x):
    """It reads its dtype, as attention layers do for their masks, so it is traced in float16."""
    rows = jnp.maximum(table[np.arange(len(x)) % 4], jnp.finfo(x.dtype).min)
    return (rows.astype(F32) + 1).astype(x.dtype)


BEFORE_THE_MATMUL = {
    "a lookup": lambda table, x: table[np.arange(len(x)) % 4] + x,
    "a cast to its dtype": with_its_dtype,
    "a loop": lambda table, x: lax.scan(lambda h, row: (h + row[None], None), x, table)[0],
}


@levels
@pytest.mark.parametrize("name", BEFORE_THE_MATMUL)
def test_the_gradient_of_a_float16_weight_is_rounded_only_once(name, level):
    """Each entry's cotangent is 2**-26, which is zero in float16. Their sum is not."""
    loss = lambda table, x, w: (BEFORE_THE_MATMUL[name](table, x) @ w).sum() / 2**13 / 2**13
    args = jnp.ones((4, 4), F16), jnp.ones((4096, 4), F16), jnp.eye(4, dtype=F16)
    actual = jax.grad(auto_cast(loss, level=level))(*args)
    assert actual.dtype == F16
    np.testing.assert_array_equal(actual, jax.grad(loss)(*(x.astype(F32) for x in args)))


@levels
def test_arithmetic_on_float16_data_has_the_range_of_bfloat16(level):
    fn = auto_cast(lambda w, x: (x * 256) @ w, level=level)
    np.testing.assert_array_equal(fn(jnp.eye(2), jnp.full((2, 2), 512, F16)), 2**17)


@pytest.mark.parametrize("x", [F32, F16, BF16])
@pytest.mark.parametrize("w", [F32, F16, BF16])
def test_it_is_bfloat16_whatever_the_arguments_hold(x, w):
    cast = auto_cast(lambda x, w, _: x @ w)
    args = X.astype(x), W.astype(w), X
    assert matmuls(cast, *args) == [BF16]
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args)
    assert describe(cast, *shapes).rows[0].dtype == BF16


@pytest.mark.lenient
def test_a_float16_module_runs_in_bfloat16_too():
    layer = eqx.nn.Linear(4, 4, use_bias=False, dtype=jnp.float16, key=jax.random.key(0))
    assert matmuls(auto_cast(layer), X[0]) == [BF16]


def test_an_inner_call_follows_the_outer_one():
    inner = jax.jit(auto_cast(jnp.matmul))  # The cache of jit must keep the cases apart.
    model = lambda x, w: inner(x @ w, w)
    assert matmuls(auto_cast(model), X, W) == [BF16, BF16]
    assert matmuls(auto_cast(model), X, W.astype(F16)) == [BF16, BF16]
    assert matmuls(auto_cast(model, dtype=F16), X, W) == [F16, F16]
    assert matmuls(auto_cast(model, dtype=BF16), X, W.astype(F16)) == [BF16, BF16]
    assert matmuls(inner, X, W) == [BF16]


def test_an_inner_call_in_a_derivative_rule_follows_the_outer_one():
    inner = auto_cast(jnp.matmul)
    layer = jax.custom_vjp(lambda x: inner(x, W))
    layer.defvjp(lambda x: (inner(x, W), None), lambda _, g: (inner(g, W.T),))
    assert matmuls(jax.grad(auto_cast(lambda x: layer(x).sum(), dtype=F16)), X) == [F16, F16]
