"""auto_cast around and inside JAX's transformations, control flow and custom derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding

from optx import amp
from tests.amp.traced import assert_close, dtypes, find, matmuls, normal, saved_bytes

X, W = normal(8, 4), normal(4, 4, seed=1) / 2
F16, F32 = "float16", "float32"
auto_cast = functools.partial(amp.auto_cast, dtype=F16)  # Its narrow range shows the most faults.


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("data",), axis_types=(kind,))


def layer(w, x):
    return jax.nn.softmax(jnp.tanh(x @ w)) @ w


def gradient(fn):
    return jax.grad(lambda w, x: jnp.square(fn(w, x)).sum())


def sharded(fn):
    return jax.shard_map(fn, mesh=mesh(), in_specs=(P(), P("data")), out_specs=P("data"))


TRANSFORMS = {
    "jit": jax.jit,
    "grad": gradient,
    "jvp": lambda fn: lambda w, x: jax.jvp(fn, (w, x), (w, x))[1],
    "vmap": lambda fn: jax.vmap(fn, (None, 0)),
    "checkpoint": lambda fn: gradient(jax.checkpoint(fn)),
    "shard_map": sharded,
    "grad of shard_map": lambda fn: gradient(sharded(fn)),
    "second derivative": lambda fn: gradient(gradient(fn)),
}


@pytest.mark.parametrize("outside", [True, False], ids=["cast outside", "cast inside"])
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sweep
def test_it_composes_in_either_order(name, outside):
    transform = TRANSFORMS[name]
    fn = auto_cast(transform(layer)) if outside else transform(auto_cast(layer))
    assert set(matmuls(fn, W, X)) == {F16}
    assert set(dtypes("exp", fn, W, X)) == {F32}
    assert_close(jax.jit(fn)(W, X), jax.jit(transform(layer))(W, X))


@pytest.mark.parametrize("name", ["grad", "vmap", "shard_map"])
def test_it_works_eagerly(name):
    transform = TRANSFORMS[name]
    fn = lambda w, x: jnp.exp(x @ w)
    expected = jax.jit(transform(fn))(W, X)
    for result in (transform(auto_cast(fn))(W, X), auto_cast(transform(fn))(W, X)):
        assert_close(result, expected)
        assert not np.allclose(result, expected, 1e-5)


TABLE = np.linspace(0, 1, 16, dtype=F32).reshape(4, 4)
with_table = jax.jit(lambda h: h @ TABLE)
CONTROL = {
    "scan": lambda w, x: lax.scan(lambda h, _: (layer(w, h), h @ w), x, length=3)[1],
    "scan over layers": lambda w, x: lax.scan(
        lambda h, v: (layer(v, h), None), x, jnp.stack([w @ w, w @ w.T]), reverse=True
    )[0],
    "fori_loop": lambda w, x: lax.fori_loop(0, 2, lambda _, h: layer(w, h), x @ w),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, layer, lambda w, x: jnp.exp(x), w, x @ w),
    "switch": lambda w, x: lax.switch(jnp.int32(2), [lambda w, x: x, layer, layer], w, x),
    "checkpoint": lambda w, x: jax.checkpoint(layer)(w, x @ w),
    "nested jit": lambda w, x: jax.jit(lambda x: jax.jit(layer)(w, x @ w))(x),
    "constant in a jit in a checkpoint": lambda w, x: jax.checkpoint(with_table)(x @ w),
    "constant in a jit in a scan": lambda w, x: lax.map(with_table, x @ w),
}


@pytest.mark.parametrize("name", CONTROL)
@pytest.mark.sweep
def test_it_casts_inside_control_flow(name):
    fn = CONTROL[name]
    for level in ("O1", "O2"):
        grad = gradient(auto_cast(fn, level=level))
        assert set(matmuls(grad, W, X)) == {F16}
    assert set(matmuls(auto_cast(gradient(fn)), W, X)) == {F16}
    assert_close(jax.jit(grad)(W, X), jax.jit(gradient(fn))(W, X), 1e-2)


def test_a_while_loop_is_cast_in_its_test_and_its_body():
    def fn(w, x):
        more = lambda c: (c[0] < 3) & ((c[1] @ w.T).max() < 100)
        return lax.while_loop(more, lambda c: (c[0] + 1, c[1] @ w), (0, x @ w))

    assert matmuls(auto_cast(fn), W, X) == [F16] * 3
    assert dtypes("while", auto_cast(fn), W, X) == [F32]
    assert_close(auto_cast(fn)(W, X), fn(W, X))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_carry_keeps_its_dtype_and_its_digits(level):
    one = jnp.eye(2)
    count = lambda w: lax.scan(lambda total, _: (total + w @ one, None), 0 * one, length=1000)[0]
    cast = auto_cast(count, dtype="bfloat16", level=level)
    np.testing.assert_array_equal(cast(one), 1000 * one)  # A bfloat16 count stops at 256.
    np.testing.assert_array_equal(jax.grad(lambda w: cast(w).sum())(one), np.full((2, 2), 1000))


def test_a_mask_is_still_known_inside_a_body():
    def fn(w, x):
        mask = jnp.full(x.shape, -1e9)
        return lax.scan(lambda h, _: (h, jax.checkpoint(jnp.add)(h @ w, mask)), x, length=1)[1]

    assert_close(auto_cast(fn, level="O2")(W, X), fn(W, X))


def test_eager_calls_reuse_a_loops_body():
    step = lambda h, _: (h @ h, None)
    fn = auto_cast(lambda w: lax.scan(step, w, length=2)[0])
    first, second = (find("scan", lambda w: fn(w), W)[0].params["jaxpr"] for _ in range(2))
    assert first is second  # Otherwise each call would compile the loop again.


def test_the_users_checkpoint_policy_survives():
    def block(w, x):
        return jnp.exp(checkpoint_name(jnp.exp(x @ w), "kept")).sum()

    names = jax.checkpoint_policies.save_only_these_names
    for wrap in (
        lambda policy: auto_cast(jax.checkpoint(block, policy=policy)),
        lambda policy: jax.checkpoint(auto_cast(block), policy=policy),
    ):
        assert saved_bytes(wrap(names()), W, X) == W.nbytes + X.nbytes
        assert saved_bytes(wrap(names("kept")), W, X) == W.nbytes + 2 * X.nbytes


def test_float32_intermediates_are_recomputed():
    fn = lambda w, x: jax.nn.gelu(x @ w)
    # The two inputs of the matmul and its result, at two bytes an entry.
    assert saved_bytes(auto_cast(fn), W, X) == 2 * (W.size + 2 * X.size)


def test_side_effects_happen_once_and_in_order():
    log = []

    def fn(w, x):
        io_callback(lambda: log.append("first"), None, ordered=True)
        h = jnp.exp(x @ w)
        jax.debug.callback(lambda h: log.append(h.dtype.name), h, ordered=True)
        return jnp.exp(-h).sum()

    jax.jit(jax.grad(auto_cast(fn)))(W, X)
    jax.effects_barrier()
    assert log == ["first", F32]


def test_the_shardings_of_an_inner_jit_survive():
    rows = NamedSharding(mesh(), P("data"))
    fn = auto_cast(jax.jit(layer, out_shardings=rows))
    assert matmuls(fn, W, X) == [F16, F16]
    assert fn(W, X).sharding.is_equivalent_to(rows, 2)


def test_explicit_shardings_survive():
    def fn(w, x):
        step = lambda h, _: (jax.nn.relu(layer(w, h) + w[:1]), None)
        return lax.scan(step, x, length=2)[0]

    with jax.set_mesh(mesh(AxisType.Explicit)):
        w, x = jax.device_put(W, P()), jax.device_put(X, P("data"))
        assert jax.typeof(jax.jit(auto_cast(fn))(w, x)).sharding.spec == P("data", None)
        assert set(matmuls(gradient(auto_cast(fn)), w, x)) == {F16}
        assert_close(jax.jit(gradient(auto_cast(fn)))(w, x), jax.jit(gradient(fn))(w, x))


def test_a_sum_across_devices_is_float32():
    def local(w, x):
        h = lax.scan(lambda h, _: (jax.nn.relu(h @ w), None), x, length=1)[0]
        return lax.psum(halved_gradient(h @ w), "data")

    over = lambda fn: jax.shard_map(fn, mesh=mesh(), in_specs=(P(), P("data")), out_specs=P())
    for fn in (auto_cast(over(local)), over(auto_cast(local))):
        assert set(dtypes("psum_invariant", gradient(fn), W, X)) == {F32}
        assert_close(jax.jit(gradient(fn))(W, X), jax.jit(gradient(over(local)))(W, X))


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


@jax.custom_vjp
def vjp_matmul(x, w, factor):
    return x @ w, jnp.argmax(x), x.sum()


def _vjp_backward(saved, cotangents):
    x, w, factor = saved
    return cotangents[0] @ w.T, factor.astype(F32) * (x.T @ cotangents[0]), None


vjp_matmul.defvjp(lambda *args: (vjp_matmul(*args), args), _vjp_backward)


@jax.custom_jvp
def jvp_matmul(x, w, factor):
    return x @ w, jnp.argmax(x), x.sum()


@jvp_matmul.defjvp
def _jvp_rule(primals, tangents):
    (x, w, factor), (dx, dw, _) = primals, tangents
    slope = dx @ w + factor.astype(F32) * (x @ dw)
    return jvp_matmul(*primals), (slope, np.zeros((), jax.dtypes.float0), dx.sum())


@pytest.mark.sweep
@pytest.mark.parametrize("matmul", [vjp_matmul, jvp_matmul], ids=["vjp", "jvp"])
@pytest.mark.parametrize("where", ["plain", "scan", "vmap", "checkpoint"])
def test_a_custom_rule_is_kept_and_cast(matmul, where):
    one = lambda w, x: matmul(x, w, jnp.int32(3))[0]
    fn = {
        "plain": one,
        "scan": lambda w, x: lax.map(lambda x: one(w, x), x.reshape(2, 4, 4)),
        "vmap": lambda w, x: jax.vmap(one, (None, 0))(w, x.reshape(2, 4, 4)),
        "checkpoint": jax.checkpoint(one),
    }[where]
    x = np.asarray(X)
    tripled = 3 * x.T @ (2 * x @ np.asarray(W))
    for grad in (gradient(auto_cast(fn)), auto_cast(gradient(fn))):
        assert set(matmuls(grad, W, X)) == {F16}
        assert_close(jax.jit(grad)(W, X), jnp.asarray(tripled))


def test_relu_stays_low_and_has_no_slope_at_zero():
    fn = auto_cast(lambda x: jax.nn.relu(x @ jnp.eye(2)).sum())
    x = jnp.array([[0.0, 1.0]])
    assert dtypes("max", fn, x) == [F16]
    np.testing.assert_array_equal(jax.grad(fn)(x), [[0, 1]])


def test_custom_rules_have_second_derivatives():
    fn = lambda w, x: jax.nn.softplus(halved_gradient(jax.nn.relu(x @ w)))
    twice = lambda fn: jax.jit(gradient(gradient(fn)))(W, X)
    assert_close(twice(auto_cast(fn)), twice(fn))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_labels_are_picked_on_a_mesh(kind):
    loss = lambda x, labels: jnp.take_along_axis(jax.nn.log_softmax(x), labels, axis=1).sum()
    args = jnp.arange(24.0).reshape(4, 6) / 8, jnp.array([[0], [5], [2], [2]])
    expected = jax.grad(loss)(*args)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(kind,))):
        args = jax.device_put(args, jax.P("data"))
        each = jax.shard_map(
            jax.grad(auto_cast(loss)), in_specs=jax.P("data"), out_specs=jax.P("data")
        )
        for grad in jax.grad(auto_cast(loss)), each:
            np.testing.assert_allclose(jax.jit(grad)(*args), expected, 1e-5)
