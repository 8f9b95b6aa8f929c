import inspect
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax

from benchmarks import models
from optx.amp import auto_cast, describe, full_precision

X, W = jax.ShapeDtypeStruct((8, 4), "float32"), jax.ShapeDtypeStruct((4, 4), "float32")


def model(x, w):
    h = jax.nn.relu(x @ w)
    h = jnp.where(h > 0, h, -1e9)
    with full_precision():
        h = h @ w[:, :1]
    return jnp.exp(h).sum()


def line(fn, offset):
    return f"test_describe.py:{inspect.getsourcelines(fn)[1] + offset}"


def test_rows_give_the_line_the_dtype_and_the_reason():
    jax.eval_shape(lambda h: jnp.where(h > 0, jax.nn.relu(h), -1e9), X)  # Fills JAX's caches.
    table = describe(auto_cast(model, dtype="bfloat16", custom_black_list=["exp"]), X, W)
    assert table.rows == [
        (line(model, 1), "bfloat16", "white list", 2 * 8 * 4 * 4, {"dot_general": 1}),
        (line(model, 1), "bfloat16", "follows its inputs", 0, {"max": 1}),
        (line(model, 2), "bfloat16", "follows its inputs", 0, {"select_n": 1}),
        (line(model, 4), "float32", "full_precision()", 2 * 8 * 4, {"dot_general": 1}),
        (line(model, 5), "float32", "custom_black_list", 0, {"exp": 1}),
        (line(model, 5), "float32", "black list", 0, {"reduce_sum": 1}),
    ]
    narrow = describe(auto_cast(model, dtype="float16"), X, W)
    assert narrow.rows[2][1:3] == ("float32", "a constant does not fit")
    assert table.low_share == 0.8


def test_it_sees_the_backward_pass_through_jit():
    table = describe(jax.jit(jax.grad(auto_cast(model), (0, 1))), X, W)
    flops = {row.why: row.flops for row in table.rows if row.flops}
    assert flops == {"white list": 3 * 256, "full_precision()": 3 * 64}


def test_flops_count_convolutions_and_every_step_of_a_scan():
    def fn(image, kernel, x, w):
        looped = lax.scan(lambda h, _: (h @ w, None), x, length=5)[0]
        return looped, lax.conv(image, kernel, (1, 1), "VALID")

    cast = auto_cast(fn, custom_black_list=["conv2d"])
    table = describe(cast, jnp.ones((1, 2, 5, 5)), jnp.ones((4, 2, 3, 3)), X, W)
    assert [row.flops for row in table.rows] == [5 * 256, 2 * (4 * 3 * 3) * (2 * 3 * 3)]


def test_twelve_layers_take_no_more_rows_than_one():
    def text(layers):
        params = jax.eval_shape(lambda: models.init_transformer(jax.random.key(0), layers=layers))
        tokens = jax.ShapeDtypeStruct((2, 32), "int32")
        return str(describe(auto_cast(models.transformer_loss), params, (tokens, tokens)))

    lines = text(12).splitlines()
    assert len(lines) == len(text(1).splitlines()) < 30
    assert max(map(len, lines)) <= 100
    assert lines[-1].startswith("100.0% of")


def test_a_notebook_gets_the_same_table():
    table = describe(auto_cast(model), X, W)
    page = ElementTree.fromstring(f"<div>{table._repr_html_()}</div>")
    cells = [" ".join(row.itertext()).split() for row in page.iter("tr")]
    assert cells == [row.split() for row in repr(table).splitlines()[:-2]]
    assert page.findtext("p") == "80.0% of 320 matmul FLOPs run in half precision."


@pytest.mark.lenient
def test_a_librarys_layer_is_shown_at_the_users_line():
    def fn(w, x):
        return linen.Dense(4, use_bias=False).apply({"params": {"kernel": w}}, x)

    assert [row.source for row in describe(auto_cast(fn), W, X).rows] == [line(fn, 1)]


def test_a_function_that_is_not_cast_is_shown_as_it_is():
    table = describe(jnp.matmul, X, W)
    assert table.low_share == 0
    assert "try describe(auto_cast(fn)" in str(table)
    assert "No matmuls" in str(describe(lambda: None))
    with pytest.raises(TypeError, match="must be a function"):
        describe(X)
