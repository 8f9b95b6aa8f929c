"""`amp.ranges`, against the same arithmetic in NumPy."""

from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from optx import amp
from tests.inspecting.lines import line

RNG = np.random.default_rng(0)
WIDE = np.float32(10.0 ** RNG.uniform(-10, 2, (16, 8)) * (RNG.random((16, 8)) < 0.8))


def lost(exact, dtype):
    return np.mean(exact[exact != 0].astype(dtype) == 0)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_cast(dtype):
    (row,) = amp.ranges(lambda x: x.astype(dtype), WIDE).rows
    assert row.dtype == np.dtype(dtype).name
    assert row.largest == float(WIDE.max().astype(dtype))
    assert row.underflow == pytest.approx(lost(WIDE, dtype))


@pytest.mark.parametrize("in_scan", [False, True])
@pytest.mark.parametrize(
    "x", [[1e-9, 1e-9, 1, 1], [1e-9, 0, 1, 1], [0, 0, 1e-9, 1]], ids=["half", "a third", "idle"]
)
def test_the_share_under_shard_map_is_that_of_the_whole_array(x, in_scan):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    cast = lambda x: x.astype(np.float16)
    body = (lambda x: lax.map(cast, x[None])[0]) if in_scan else cast
    sharded = jax.shard_map(body, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    (row,) = amp.ranges(sharded, x := np.float32(x)).rows
    assert (row.largest, row.underflow) == (1, pytest.approx(lost(x, np.float16)))


def test_products_and_exponentials():
    x = np.float16(WIDE[:, :1])
    exact = np.float64(x)
    rows = amp.ranges(lambda x: (x @ x.T, x / 1000, jnp.exp(-x)), x).rows
    shares = {row.primitive: row.underflow for row in rows}
    assert shares["dot_general"] == pytest.approx(lost(exact @ exact.T, np.float16))
    assert shares["div"] == pytest.approx(lost(exact / 1000, np.float16))
    assert shares["exp"] == pytest.approx(lost(np.exp(-exact), np.float16))
    (row,) = amp.ranges(lambda x: x * x, np.float32([1e-25, 1, 0])).rows
    assert row.underflow == 0.5


def layers(weights, x):
    def layer(x, w):
        return x * w, None

    return lax.scan(layer, x, weights)[0].sum()


def test_each_layer_has_its_rows_in_both_passes():
    table = amp.ranges(jax.grad(layers, 1), np.float32([2, 3, 5]), np.float32([1, -7]))
    rows = [row for row in table.rows if row.source == line(layers, "x * w")]
    assert [(row.backward, row.iterations, row.largest) for row in rows] == [
        *[(False, (0,), 14), (False, (1,), 42), (False, (2,), 210)],
        *[(True, (2,), 5), (True, (1,), 15), (True, (0,), 30)],
    ]
    assert "The forward pass reaches 210" in str(table)
    assert "room for 2**11 times this loss scale" in str(table)  # 65504 / 30 is 2183.
    html = ElementTree.fromstring(f"<div>{table._repr_html_()}</div>")
    assert [cell.text for cell in html.iter("th")][-2:] == ["largest", "underflow"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_every_backward_value_grows_with_the_loss_scale(wrap):
    gradient = jax.grad(lambda x, scale: scale * wrap(jnp.tanh)(x).sum())
    tables = (amp.ranges(gradient, WIDE, np.float32(scale)) for scale in (1, 8))
    plain, scaled = (np.array([r.largest for r in t.rows if r.backward]) for t in tables)
    assert plain.size
    np.testing.assert_array_equal(scaled, 8 * plain)


def test_long_loops_share_their_rows_and_a_branch_not_taken_has_none():
    def fn(x):
        x = lax.while_loop(lambda x: x < 100, lambda x: x * 2, x)
        x = lax.scan(lambda x, _: (x + 1, None), x, None, 1000)[0]
        return lax.cond(x > 0, jnp.negative, jnp.exp, x)

    rows = [(row.primitive, row.iterations, row.largest) for row in amp.ranges(fn, 1.0).rows]
    assert rows == [("mul", (None,), 128), ("add", (None,), 1128), ("neg", (), 1128)]


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float16", "float8"])
def test_the_room_for_the_loss_scale_and_what_underflows_without_one(dtype):
    options = {"min_float8_dim": 2} if dtype == "float8" else {}
    loss = amp.auto_cast(lambda w, x: 1e-9 * jnp.tanh(x @ w).sum(), dtype=dtype, **options)
    args = np.full((8, 4), 0.01, np.float32), np.ones((16, 8), np.float32)
    worst = lambda scale: max(
        row.underflow
        for row in amp.ranges(jax.grad(lambda w, x: scale * loss(w, x)), *args).rows
        if row.backward
    )
    assert (worst(1.0), worst(2.0**16)) == (dtype == "float16", 0)
