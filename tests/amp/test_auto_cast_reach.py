"""Kernels that need their own dtypes, and calls that auto_cast can or cannot enter."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.experimental import pallas, xla_metadata

from optx import amp
from optx.amp import describe, full_precision
from tests.amp.traced import assert_close, dtypes, equations, matmuls, normal, saved_bytes

X, W = normal(8, 4), normal(4, 4, seed=1)
F16, BF16, F32 = "float16", "bfloat16", "float32"
auto_cast = functools.partial(amp.auto_cast, dtype=F16)  # Its narrow range shows the most faults.
pytestmark = pytest.mark.filterwarnings("error:auto_cast")
CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


def attention(w, x, **options):
    q = jnp.tile(x @ w, 2).reshape(1, 8, 1, 8)  # cuDNN's heads have a multiple of 8 entries.
    return jax.nn.dot_product_attention(q, q, q, scale=0.25, **options)[0, :, 0, :4] @ w


@pytest.fixture
def traceable_cudnn(monkeypatch):
    """Let JAX trace cuDNN's attention on a machine without cuDNN."""
    monkeypatch.setattr(f"{CUDNN}.check_cudnn_version", lambda: 91200)
    original = jax.nn.dot_product_attention
    yield
    assert jax.nn.dot_product_attention is original


@pytest.fixture
def cudnn(traceable_cudnn, monkeypatch):
    """Let it run too, by replacing only the kernel. Returns the dtypes that the kernel is given."""
    seen = []

    def kernel(q, k, v, bias, *_):
        seen.extend(x.dtype.name for x in (q, k, v, bias))
        with full_precision():
            wide = (x.astype(F32) for x in (q, k, v, bias))
            return jax.nn.dot_product_attention(*wide, scale=0.25).astype(q.dtype)

    monkeypatch.setattr(f"{CUDNN}._dot_product_attention", kernel)
    return seen


MASK, BIAS, LENGTHS = np.tri(8, dtype=bool), normal(1, 1, 8, 8), np.int32([6])
CUDNN_OPTIONS = {
    "a mask": {"mask": MASK},
    "nothing": {},
    "a bias": {"bias": BIAS},
    "a mask and a bias": {"mask": MASK, "bias": BIAS},
    "lengths": {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS},
    "causal with a mask": {"is_causal": True, "mask": MASK},
    "a window": {"is_causal": True, "local_window_size": (2, 0)},
}


@pytest.mark.parametrize("name", CUDNN_OPTIONS)
@pytest.mark.parametrize(
    ("dtype", "stored", "wrap"),
    [(BF16, F32, lambda f: f), (F16, F16, jax.checkpoint), (BF16, F16, jax.jit)],
)
def test_the_real_cudnn_attention_is_traced_in_both_passes(
    traceable_cudnn, name, dtype, stored, wrap
):
    loss = lambda w, x, bias: attention(w, x, implementation="cudnn", **options | bias).sum()
    options = CUDNN_OPTIONS[name]
    bias = {key: x for key, x in options.items() if key == "bias"}  # It gets a gradient too.
    grad = jax.grad(auto_cast(wrap(loss), dtype=dtype), (0, 2))
    jaxpr = jax.make_jaxpr(grad)(W.astype(stored), X, bias).jaxpr
    kernels = {
        (eqn.primitive.name, atom.aval.dtype.name)
        for eqn in equations(jaxpr)
        if eqn.primitive.name.startswith("dot_product_attention")
        for atom in eqn.invars[:3]
    }
    assert kernels == {(f"dot_product_attention_{p}_wrapper", dtype) for p in ("fwd", "bwd")}


@pytest.mark.full
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_cudnn_attention_gets_half_inputs(cudnn, wrap, dtype):
    bias = np.where(np.tri(8, k=-1), 0, -1e9).astype(F32)[None, None]  # It hides all from row 0.
    model = lambda **options: lambda w, x: attention(w, x, bias=bias, **options)[1:].sum()
    kernel = wrap(model(implementation="cudnn"))
    actual = jax.grad(auto_cast(kernel, dtype=dtype))(W / 2, X)
    assert set(cudnn) == {dtype}
    assert_close(actual, jax.grad(model())(W / 2, X), 4 * float(jnp.finfo(dtype).eps))
    with pytest.raises(NotImplementedError, match="fp16"):  # No cache holds the cast trace.
        kernel(W / 2, X)


def test_cudnn_attention_with_a_large_bias_and_a_boolean_mask_stays_finite(cudnn):
    bias = np.where(np.tri(8, k=-1), 0, -1e9).astype(F32)[None, None]
    mask = (np.arange(8) > 0)[None, None, :, None] & (np.arange(8) < 6)  # Both hide all of row 0.
    model = lambda **options: lambda w, x: attention(w, x, bias=bias, mask=mask, **options)
    actual = auto_cast(model(implementation="cudnn"))(W / 2, X)
    assert np.isfinite(actual).all()
    assert_close(actual[1:], model()(W / 2, X)[1:])


def test_threads_that_trace_cudnn_attention_neither_wait_for_nor_disturb_each_other(cudnn):
    """Both are inside their traces at once. The first ends, and only then the second attends."""
    both_in, first_done = threading.Barrier(2, timeout=20), threading.Event()
    attend = functools.partial(attention, bias=jnp.zeros((1, 1, 8, 8)), implementation="cudnn")

    def run(dtype):
        def model(w, x):
            both_in.wait()
            assert dtype == F16 or first_done.wait(20)
            return attend(w, x)

        result = auto_cast(model, dtype=dtype)(W / 2, X)
        first_done.set()
        return result

    with ThreadPoolExecutor(2) as pool:
        assert_close(*pool.map(run, [F16, BF16]), 0.05)
    assert cudnn == [F16] * 4 + [BF16] * 4


@jax.custom_vjp
def half_only(x):
    if x.dtype not in (F16, BF16):
        raise TypeError(f"This kernel takes float16 or bfloat16, got {x.dtype}.")
    return 2 * x


half_only.defvjp(lambda x: (half_only(x), None), lambda _, g: (2 * g,))


def test_another_half_only_kernel_gets_half_inputs():
    fn = lambda kernel: lambda w, x: jnp.square(kernel(x @ w) @ w).sum()
    actual = jax.value_and_grad(auto_cast(fn(half_only)))(W, X)
    assert_close(actual, jax.value_and_grad(fn(lambda h: 2 * h))(W, X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_half_only_kernel_does_not_get_the_models_constants_rounded(wrap):
    model = lambda kernel: wrap(lambda x: x - 0.999 * kernel(x) / 2)  # In bfloat16, 0.999 is 1.
    with pytest.raises(TypeError, match=r"round the function's constants.*wrap that one call"):
        auto_cast(model(half_only), dtype=BF16)(X)
    cured = auto_cast(model(amp.auto_cast(half_only)), dtype=BF16)
    np.testing.assert_allclose(cured(jnp.ones(2)), 0.001, 1e-3)


def test_a_half_only_kernel_that_is_out_of_reach_gets_the_remedy():
    with pytest.raises(TypeError, match="wrap that one call in an auto_cast"):
        auto_cast(lambda x: half_only(x.astype(F32) @ W))(X)
    assert_close(auto_cast(lambda x: auto_cast(half_only)(x.astype(F32) @ W))(X), 2 * X @ W)


@pytest.mark.parametrize("takes", [(F16,), (F32,)])
def test_a_function_may_refuse_a_dtype_by_not_finding_it_in_a_table(takes):
    fn = lambda x: x * dict.fromkeys(takes, 2)[x.dtype.name]
    np.testing.assert_array_equal(auto_cast(fn)(jnp.ones(2, F16)), [2, 2])


def test_a_fault_that_has_nothing_to_do_with_dtypes_is_not_taken_for_a_refusal():
    factors = iter([2])  # A function of half-precision arrays is traced twice.
    with pytest.raises(StopIteration):
        auto_cast(lambda x: x * next(factors))(jnp.ones(2, F16))


def doubled(x):
    def kernel(x_ref, y_ref):
        y_ref[...] = 2 * x_ref[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def test_one_kernel_does_not_change_how_the_rest_is_traced():
    def convolved(kernel, image):
        return doubled(lax.conv(image, kernel, (1, 1), "SAME"))

    kernel, image = normal(1, 1, 3, 3).astype(F16), normal(1, 1, 4, 4)
    assert_close(
        auto_cast(convolved, level="O2")(kernel, image), convolved(kernel.astype(F32), image)
    )

    masked = auto_cast(lambda h: jnp.log(0 * doubled(h) + 1e-12), level="O2")
    np.testing.assert_allclose(masked(kernel), np.log(1e-12), 1e-6)
    assert dtypes("pallas_call", masked, kernel) == [F16]


def with_metadata(x, w):
    if not hasattr(xla_metadata, "xla_metadata_call"):
        pytest.skip("This jax has no xla_metadata_call.")
    return xla_metadata.xla_metadata_call(jnp.matmul, tag="1")(x, w)


def test_it_casts_inside_xla_metadata_call():
    assert matmuls(jax.grad(auto_cast(lambda w: with_metadata(X, w).sum())), W) == [F16, F16]


def mapped_by_hand(x, w):
    fn = custom_vmap(jnp.matmul)
    fn.def_vmap(lambda _, batched, x, w: (x @ w, True))
    return fn(x, w)


CLOSED = {
    "composite": lax.composite(lambda x, w: x @ w, "my.matmul"),
    "custom_vmap_call": mapped_by_hand,
    "custom_linear_solve": lambda x, w: lax.custom_linear_solve(
        lambda y: y @ w, x, lambda _, b: b @ jnp.linalg.inv(w)
    ),
}


@pytest.mark.parametrize("name", CLOSED)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_matmul_that_is_out_of_reach_is_reported(name, wrap):
    cast = auto_cast(wrap(lambda x, w: CLOSED[name](x @ w, w).sum()))
    with pytest.warns(UserWarning, match=f"cannot enter {name}"):
        rows = describe(cast, X, W).rows
    assert {(row.dtype, row.why) for row in rows if row.flops} == {
        (F16, "white list"),
        (F32, "out of reach: as traced"),
    }


def test_the_remedies_that_the_warning_names_silence_it():
    assert matmuls(auto_cast(full_precision()(CLOSED["composite"])), X, W) == [F32]
    inside = lax.composite(auto_cast(lambda x, w: x @ w), "my.matmul")
    assert matmuls(auto_cast(inside), X, W) == [F16]


@contextlib.contextmanager
def flag(name):
    if name not in jax.config.values:
        pytest.skip(f"This jax has no {name}.")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


def with_vjp():
    fn = jax.custom_vjp(lambda x, w: x @ w)
    fn.defvjp(lambda x, w: (x @ w, (x, w)), lambda s, g: (g @ s[1].T, 3 * s[0].T @ g))
    return fn


def with_jvp():
    fn = jax.custom_jvp(lambda x, w: x @ w)
    fn.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + 3 * p[0] @ t[1]))
    return fn


FUTURE = {
    "jax_remat3": lambda: jax.checkpoint(lambda x, w: jnp.tanh(x @ w) @ w),
    "jax_custom_vjp3": with_vjp,
    "jax_custom_jvp3": with_jvp,
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FUTURE)
def test_it_casts_inside_calls_under_jaxs_announced_defaults(name):
    with flag(name):
        call = FUTURE[name]()
        loss = lambda w: jax.nn.logsumexp(jax.nn.relu(call(X, w)) @ w)
        assert describe(auto_cast(loss), W).low_share == 1
        assert describe(jax.grad(auto_cast(loss)), W).low_share == 1
        assert_close(jax.jit(jax.grad(auto_cast(loss)))(W), jax.grad(loss)(W))


def test_a_checkpoint_policy_survives_under_the_announced_default():
    def saved(name):
        layer = lambda w: jnp.tanh(checkpoint_name(jnp.tanh(X @ w), "hidden") @ w).sum()
        policy = jax.checkpoint_policies.save_only_these_names(name)
        return saved_bytes(auto_cast(jax.checkpoint(layer, policy=policy)), W)

    with flag("jax_remat3"):
        assert saved("hidden") - saved("nothing") == 2 * X.size


@pytest.mark.parametrize("reverse", [False, True])
def test_it_casts_inside_the_announced_form_of_scan(reverse):
    def loop(w, xs):
        step = lambda h, x: (jnp.tanh((h + x) @ w), h.sum(0))
        return lax.scan(step, X, xs, reverse=reverse)

    args = W / 2, jnp.stack([X, -X, X / 2])
    with flag("jax_scan3"):
        table = describe(auto_cast(loop), *args)
        assert (table.low_share, sum(row.flops for row in table.rows)) == (1, 3 * 2 * 8 * 4 * 4)
        assert_close(jax.jit(auto_cast(loop))(*args), jax.jit(loop)(*args))


def test_matmuls_in_an_exported_function_are_reported():
    call = lambda fn: jax.export.export(jax.jit(fn))(X, W).call
    with pytest.warns(UserWarning, match="cannot enter call_exported"):
        assert_close(auto_cast(call(jnp.matmul))(X, W), X @ W, 1e-6)
    assert_close(auto_cast(call(lambda x, w: x * w[:1]))(X, W), X * W[:1], 1e-6)
