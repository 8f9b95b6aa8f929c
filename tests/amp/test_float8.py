"""`auto_cast(dtype="float8")`."""

import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import optx
from optx.amp import auto_cast, describe, full_precision
from tests.amp.traced import assert_close, find, matmuls, normal, saved_bytes
from tests.helpers import assert_same_bits, step_fn

X, W = normal(32, 16), normal(16, 16, seed=1) / 4
E4, E5, BF16 = "float8_e4m3fn", "float8_e5m2", "bfloat16"
BACKWARD = f"{E4}+{E5}"
float8 = functools.partial(auto_cast, dtype="float8", min_float8_dim=16)
QUIET = pytest.mark.filterwarnings("ignore:auto_cast runs no matmul in float8")


def rounded(x, name):
    """The definition, in NumPy: scale the largest magnitude to the format's, round, scale back."""
    scale = np.abs(x).max() / {E4: 448, E5: 57344}[name]
    return (np.asarray(x) / scale).astype(jnp.dtype(name)).astype(np.float64) * scale


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ij,jk->ik", [(32, 16), (16, 24)]),
        ("ji,kj->ik", [(16, 32), (24, 16)]),
        ("btd,dhe->bthe", [(2, 9, 16), (16, 3, 8)]),
        ("bhte,edh->btd", [(2, 3, 9, 8), (8, 16, 3)]),
    ],
)
def test_both_passes_follow_the_definition(spec, shapes, size):
    x, w = size * normal(*shapes[0]), normal(*shapes[1], seed=1)
    y, pull_back = jax.vjp(float8(functools.partial(jnp.einsum, spec)), x, w)
    g = rounded(normal(*y.shape, seed=2) / size, E5).astype("float32")
    dx, dw = pull_back(g)
    (lhs, rhs), out = spec.split("->")[0].split(","), spec.split("->")[1]
    x8, w8, g8 = rounded(x, E4), rounded(w, E4), rounded(g, E5)
    assert error(y, np.einsum(spec, x8, w8)) < 1e-3
    assert error(dx, np.einsum(f"{out},{rhs}->{lhs}", g8, w8)) < 8e-3
    assert error(dw, np.einsum(f"{lhs},{out}->{rhs}", x8, g8)) < 8e-3
    assert {y.dtype, dx.dtype, dw.dtype} == {np.dtype("float32")}


def layer(w, x):
    return jnp.tanh(x @ w)


def gradient(fn):
    return jax.grad(lambda w, x: jnp.square(fn(w, x)).sum(), (0, 1))


def test_only_the_forward_pass_accumulates_fast():
    dots = find("dot_general", gradient(float8(layer)), W, X)
    assert matmuls(gradient(float8(layer)), W, X) == [E4, BACKWARD, BACKWARD]
    exact = [eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2 for eqn in dots]
    assert exact == [False, True, True]


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("data",), axis_types=(kind,))


def sharded(fn):
    return jax.shard_map(fn, mesh=mesh(), in_specs=(P(), P("data")), out_specs=P("data"))


TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda w, x: lax.scan(lambda h, w: (f(w, h), None), x, jnp.stack([w, w]))[0],
    "scan of a checkpoint": lambda f: (
        lambda w, x: lax.scan(jax.checkpoint(lambda h, _: (f(w, h), None)), x, length=2)[0]
    ),
    "cond": lambda f: lambda w, x: lax.cond(x.sum() < 1e6, f, lambda w, x: x, w, x),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, x.reshape(2, 16, 16)),
    "shard_map": sharded,
}


@pytest.mark.sweep
@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_composes_in_either_order(name, outside):
    wrap = TRANSFORMS[name]
    grad = gradient(wrap(float8(layer)) if outside else float8(wrap(layer)))
    assert set(matmuls(grad, W, X)) == {E4, BACKWARD}
    expected = jax.jit(gradient(wrap(layer)))(W, X)
    for actual, wanted in zip(jax.jit(grad)(W, X), expected, strict=True):
        assert 0.005 < error(actual, wanted) < 0.15


@pytest.mark.full
def test_each_example_under_vmap_has_its_own_scale():
    xs = jnp.stack([X, 1e-9 * X])
    grad = gradient(float8(layer))
    dw, _ = jax.vmap(grad, (None, 0))(W, xs)
    for own, x in zip(dw, xs, strict=True):
        assert_close(own, grad(W, x)[0], 1e-2)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "specs", [(P(), P("data")), (P(None, "data"), P()), (P("data"), P("data"))]
)
def test_sharded_arrays_give_the_result_of_one_device(specs, kind):
    def fn(w, x):
        output = {"out_sharding": P("data")} if x.aval.sharding.mesh.explicit_axes else {}
        return jnp.tanh(jnp.einsum("ij,jk->ik", x, w, **output))

    grad = jax.jit(gradient(float8(fn)))
    expected = grad(W, X)
    with jax.set_mesh(own := mesh(kind)):
        args = [
            jax.device_put(x, NamedSharding(own, s)) for x, s in zip((W, X), specs, strict=True)
        ]
        assert_close(grad(*args), expected, 2e-2)


DERIVATIVES = {
    "jvp": lambda f: lambda w: jax.jvp(f, [w], [w]),
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(lambda w: jax.grad(f)(w).sum()),
}


@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit])
def test_other_derivatives_are_refused_with_the_remedy(name, compile):
    with pytest.raises(TypeError, match=r"float8 matmul does not support.*dtype='bfloat16'"):
        compile(DERIVATIVES[name](float8(lambda w: layer(w, X).sum())))(W)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, TRANSFORMS["scan"]])
@pytest.mark.parametrize("inner", [0, 1])
def test_a_gradient_penalty_is_refused(inner, wrap):
    slope = jax.grad(lambda w, x: float8(wrap(layer))(w, x).sum(), inner)
    penalty = lambda w, x: jnp.square(slope(w, x)).sum()
    with pytest.raises(TypeError, match=r"does not support a second derivative"):
        jax.make_jaxpr(jax.grad(penalty, 1 - inner))(W, X)


def test_a_forward_mode_jacobian_is_refused():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jit(jax.jacfwd(float8(layer)))(W, X)


def test_the_largest_entry_of_an_operand_is_looked_for_once():
    def fn(x, q, k, v):
        h = jax.nn.standardize(x)
        return ((h @ q) * (h @ k) + h @ v) @ v.T

    assert len(find("reduce_max", float8(fn), X, W, W, W)) == 5  # h, q, k, v and the sum.
    both_passes = jax.grad(lambda *a: float8(fn)(*a).sum(), (0, 1, 2, 3))
    assert len(find("reduce_max", both_passes, X, W, W, W)) == 5 + 4  # The cotangents too.


@pytest.mark.parametrize("small", [0, 1e-12])
@pytest.mark.parametrize("product", [lambda x, w: x @ w, lambda x, w: (w.T @ x.T).T])
def test_matmuls_of_one_activation_keep_their_own_gradients(product, small):
    """A matrix may start at zero, as in LoRA, beside one that does not."""
    G = normal(32, 16, seed=3)
    loss = lambda x, a, b: (product(h := jnp.tanh(x), a) * G + 1e-9 * product(h, b) * X).sum()
    args = X, small * W, W.T
    actual, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(*args) for f in (float8(loss), loss))
    assert max(map(error, actual, expected)) < 0.1


def test_matmuls_of_one_activation_keep_their_own_lines():
    def fn(x, a, b):
        first = x @ a
        return first * (x @ b)

    rows = describe(jax.grad(lambda *xs: float8(fn)(*xs).sum(), (1, 2)), X, W, W).rows
    lines = [int(row.source.split(":")[1]) for row in rows if row.flops]
    assert sorted(set(lines)) == [fn.__code__.co_firstlineno + n for n in (1, 2)]


def test_it_saves_less_than_bfloat16():
    fn = lambda w, x: (jax.nn.standardize(x @ w) @ w).sum()
    w, x = (jax.ShapeDtypeStruct((n, 64), "float32") for n in (64, 4096))
    assert saved_bytes(float8(fn), w, x) < 0.7 * saved_bytes(auto_cast(fn, dtype=BF16), w, x)


@jax.custom_jvp
def with_rule(x, w):
    return x @ w


with_rule.defjvp(lambda p, t: (with_rule(*p), t[0] @ p[1] + p[0] @ t[1]))


@pytest.mark.sweep
@QUIET
@pytest.mark.parametrize(
    ("fn", "dtype", "why"),
    [
        (lambda x, w: x @ w, E4, "float8"),
        (lambda x, w: x[:15] @ w, BF16, "no float8: below min_float8_dim"),
        (lambda x, w: x @ w[:, :15], BF16, "no float8: below min_float8_dim"),
        (lambda x, w: x[:, :15] @ w[:15], BF16, "no float8: below min_float8_dim"),
        (
            lambda x, w: x.reshape(2, 16, 16) @ jnp.stack([w, w]),
            BF16,
            "no float8: has a batch axis",
        ),
        (lambda x, w: jax.nn.log_softmax(x @ w / 2), BF16, "no float8: feeds a softmax"),
        (
            lambda x, w: lax.conv(x[..., None], w[..., None], (1,), "SAME"),
            BF16,
            "no float8: not a plain matmul",
        ),
        (with_rule, BF16, "no float8: custom derivative rule"),
        (full_precision()(lambda x, w: x @ w), "float32", "full_precision()"),
    ],
)
def test_describe_says_which_matmuls_took_it(fn, dtype, why):
    table = describe(float8(fn), X, W)
    assert [(row.dtype, row.why) for row in table.rows if row.flops] == [(dtype, why)]
    assert table.float8_share == (why == "float8")
    assert ("100.0% in float8" in str(table)) == (why == "float8")
    assert jnp.isfinite(jax.grad(lambda w: float8(fn)(X, w).sum())(W)).all()


def test_by_default_only_large_matmuls_take_it():
    square = lambda n: [jax.ShapeDtypeStruct((n, n), "float32")] * 2
    cast = auto_cast(jnp.matmul, dtype="float8")
    with pytest.warns(UserWarning, match=r"no matmul in float8 \(below min_float8_dim\)") as caught:
        assert matmuls(cast, *square(1023)) + matmuls(cast, *square(1024)) == [BF16, E4]
    assert len(caught) == 1


@QUIET
@pytest.mark.parametrize(
    ("capability", "has_it"),
    [
        *[("8.0", 0), ("8.9", 1), ("10.0", 1), ("gfx90a", 0), ("gfx942", 0), ("gfx950", 1)],
        *[("unknown", 0), ("", 0), (None, 0), ("9.0a", 1)],
    ],
)
def test_a_gpu_without_the_formats_runs_bfloat16(monkeypatch, capability, has_it):
    card = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    table = describe(float8(layer), W, X)
    assert (table.float8_share, "this GPU has none" in str(table)) == (has_it, not has_it)
    assert set(matmuls(gradient(float8(layer)), W, X)) == ({E4, BACKWARD} if has_it else {BF16})


def test_it_exports_with_a_symbolic_batch():
    def loss(w, x):
        first = jnp.zeros_like(x[:, :1], int)
        return jnp.take_along_axis(layer(w, x), first, axis=1).sum()

    grad = jax.jit(jax.grad(float8(loss)))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16"), "float32")
    exported = jax.export.export(grad)(W, batch)
    assert "f8E4M3FN" in exported.mlir_module()
    assert_close(exported.call(W, X), grad(W, X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float8", "min_float8_dim": 0}, "min_float8_dim must be"),
        ({"dtype": "float8", "min_float8_dim": 1.5}, "min_float8_dim must be"),
        ({"dtype": BF16, "min_float8_dim": 16}, "is for dtype='float8', but dtype is bfloat16"),
        ({"dtype": jnp.float8_e4m3fn}, "give the string 'float8'"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        auto_cast(layer, **options)


@pytest.mark.parametrize("constant", ["", "x", "w", "xw"])
def test_tiny_operands_give_their_product(constant):
    tiny = jnp.full((16, 16), 1e-17)

    def both_passes(given):
        x, w = (tiny if name in constant else given for name in "xw")
        y, pull_back = jax.vjp(lambda x: float8(jnp.matmul)(x, w), x)
        return y, *pull_back(x)

    np.testing.assert_allclose(jax.jit(both_passes)(tiny), 16e-34, 1e-2)


@pytest.mark.parametrize(
    "sizes", [(1e-30, 1, 1), (1, 1e-30, 1), (1e-18, 1e-18, 1e18), (1, 1, 1e-33)]
)
def test_one_tiny_array_spoils_no_product(sizes):
    x, w, g = (size * own for size, own in zip(sizes, (X, W, normal(32, 16, seed=2)), strict=True))

    def both_passes(fn):
        y, pull_back = jax.vjp(fn, x, w)
        return [np.float64(own) for own in (y, *pull_back(g))]

    assert max(map(error, both_passes(float8(jnp.matmul)), both_passes(jnp.matmul))) < 0.1


def test_zeros_give_zeros():
    for grad in gradient(float8(layer))(0 * W, 0 * X):
        np.testing.assert_array_equal(grad, 0)


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("where", ["input", "cotangent"])
def test_a_value_that_is_not_finite_reaches_the_guard(where, bad):
    tx = optx.chain(optx.adam())
    loss = float8(lambda w, x, weight: (layer(w, x) * weight).sum())
    step = jax.jit(lambda w, state, *batch: step_fn(tx)(w, state, jax.grad(loss)(w, *batch)))
    spoilt = X.at[3, 5].set(bad)
    before = step(W, tx.init(W), X, X)
    after = step(*before, *((spoilt, X) if where == "input" else (X, spoilt)))
    assert (optx.report(after[1]).steps, optx.report(after[1]).skipped) == (1, 1)
    assert_same_bits((after[0], after[1].inner), (before[0], before[1].inner))


def linen_model():
    model = linen.Sequential([linen.Dense(32), linen.gelu, linen.Dense(16)])
    return model.init(jax.random.key(0), X), model.apply


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(16, 32, rngs=rngs), nnx.gelu, nnx.Linear(32, 16, rngs=rngs)
    graph, params = nnx.split(nnx.Sequential(*layers))
    return params, lambda params, x: nnx.merge(graph, params)(x)


def equinox_model():
    params, rest = eqx.partition(eqx.nn.MLP(16, 16, 32, 1, key=jax.random.key(0)), eqx.is_array)
    return params, lambda params, x: jax.vmap(eqx.combine(params, rest))(x)


@pytest.mark.full
@pytest.mark.lenient
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [linen_model, nnx_model, equinox_model])
def test_a_librarys_model_trains_with_the_other_features(make, level):
    params, apply = make()
    loss = lambda params, x: jnp.square(apply(params, x) - x @ W).mean()
    cast = float8(loss, level=level)
    inner = optx.accumulate(optx.compact(optax.adam(0.02), mu="bfloat16"), 2)
    tx = optx.chain(optx.skip_if(lambda norm: norm > 1e3), inner)
    params, tx = optx.amp.decorate(params, tx, level=level, dtype=BF16)
    assert describe(jax.grad(cast), params, X).float8_share == 1
    step = lambda carry, _: (step_fn(tx)(*carry, jax.grad(cast)(carry[0], X)), None)
    trained, _ = lax.scan(step, (params, tx.init(params)), length=120)[0]
    assert loss(trained, X) < 0.02 * loss(params, X)


def test_a_checkpoint_policy_can_save_the_dots():
    mlp = lambda w, x: layer(w, layer(w, x))

    def dots(policy):
        fn = float8(jax.checkpoint(mlp, policy=getattr(jax.checkpoint_policies, policy)))
        return len(matmuls(gradient(fn), W, X))

    assert (dots("dots_saveable"), dots("nothing_saveable")) == (6, 8)
    saving = jax.checkpoint(mlp, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
    total = lambda w, x: jnp.square(saving(w, x)).sum()
    assert saved_bytes(float8(total), W, X) == saved_bytes(auto_cast(total, dtype=BF16), W, X)


def test_an_exponential_that_is_no_softmax_does_not_stop_it():
    assert describe(float8(lambda w, x: jax.nn.mish(x @ w) @ w), W, X).float8_share == 1


@QUIET
def test_a_reduced_sharding_stays_in_bfloat16_and_says_so():
    fn = lambda w, x: layer(jax.sharding.reshard(w, P(reduced={"data"})), x)
    with jax.set_mesh(mesh(AxisType.Explicit)):
        args = jax.device_put(W, P()), jax.device_put(X, P("data"))
        assert error(jax.jit(gradient(float8(fn)))(*args)[0], gradient(layer)(*args)[0]) < 0.02
        assert "reduced sharding" in str(describe(float8(fn), *args))
