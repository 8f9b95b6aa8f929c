"""The dtype that auto_cast picks when it is given none."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [(F32, F32, BF16), (F32, BF16, BF16), (F32, F16, F16), (F16, F32, F16), (BF16, F16, F16)],
)
@pytest.mark.lenient
def test_it_is_float16_only_if_an_argument_holds_float16(x, w, expected):
    cast = auto_cast(lambda x, *, params: x @ params["w"])
    x, w = np.asarray(X).astype(x), np.asarray(W).astype(w)
    assert matmuls(lambda: cast(x, params={"w": w, "b": X})) == [expected]
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, w))
    assert (
        describe(lambda x, w: cast(x, params={"w": w, "b": X}), *shapes).rows[0].dtype == expected
    )


def test_each_call_decides_for_itself():
    cast = auto_cast(jnp.matmul)
    assert [matmuls(cast, X, W.astype(d)) for d in (F16, F32, F16)] == [[F16], [BF16], [F16]]


def test_a_module_counts_as_an_argument_and_a_dtype_or_a_closure_does_not():
    layer = eqx.nn.Linear(4, 4, use_bias=False, dtype=jnp.float16, key=jax.random.key(0))
    half = W.astype(F16)
    assert matmuls(auto_cast(layer), X[0]) == [F16]
    assert matmuls(lambda: auto_cast(lambda x, _: x @ W)(X, jnp.float16)) == [BF16]
    assert matmuls(auto_cast(lambda x: x @ half.astype(F32)), X) == [BF16]


def test_an_inner_call_follows_the_outer_one():
    inner = jax.jit(auto_cast(jnp.matmul))  # The cache of jit must keep the cases apart.
    model = lambda x, w: inner(x @ w, w)
    assert matmuls(auto_cast(model), X, W) == [BF16, BF16]
    assert matmuls(auto_cast(model), X, W.astype(F16)) == [F16, F16]
    assert matmuls(auto_cast(model, dtype=F16), X, W) == [F16, F16]
    assert matmuls(auto_cast(model, dtype=BF16), X, W.astype(F16)) == [BF16, BF16]
    assert matmuls(inner, X, W) == [BF16]


def test_an_inner_call_in_a_derivative_rule_follows_the_outer_one():
    inner = auto_cast(jnp.matmul)
    layer = jax.custom_vjp(lambda x: inner(x, W))
    layer.defvjp(lambda x: (inner(x, W), None), lambda _, g: (inner(g, W.T),))
    assert matmuls(jax.grad(auto_cast(lambda x: layer(x).sum(), dtype=F16)), X) == [F16, F16]
