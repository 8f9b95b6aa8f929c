"""Which op runs in which dtype, and the values that come of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from optx import amp
from optx.amp import full_precision
from tests.amp.traced import assert_close, dtypes, find, matmuls, normal, results

X, W, B = normal(4, 8), normal(8, 8, seed=1) / 3, normal(8, seed=2)
F16, F32 = "float16", "float32"
auto_cast = functools.partial(amp.auto_cast, dtype=F16)  # Its narrow range shows the most faults.
levels = pytest.mark.parametrize("level", ["O1", "O2"])
halves = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def linear(x, w, b):
    return x @ w + b[None]


@levels
@halves
def test_a_matmul_rounds_its_inputs_and_a_result_that_is_not_returned(dtype, level):
    rounded = lambda a: np.asarray(a).astype(jnp.dtype(dtype)).astype(np.float64)
    product = rounded(X) @ rounded(W)
    cast = lambda fn: auto_cast(fn, dtype=dtype, level=level)(X, W)
    assert_close(cast(jnp.matmul), product.astype(F32), 1e-6)
    np.testing.assert_array_equal(cast(lambda x, w: (x @ w).max(0)), rounded(product).max(0))


@levels
@halves
def test_a_linear_layer_is_low_inside_the_region(dtype, level):
    fn = auto_cast(lambda *a: jnp.tanh(linear(*a)).sum(), dtype=dtype, level=level)
    for op in ("dot_general", "add", "tanh"):
        assert dtypes(op, fn, X, W, B) == [dtype]


@pytest.mark.parametrize("options", [{"enable": False}, {"custom_black_list": ["linear"]}])
def test_a_linear_layer_is_float32_when_disabled_or_black_listed(options):
    fn = auto_cast(linear, **options)
    assert matmuls(fn, X, W, B) == dtypes("add", fn, X, W, B) == [F32]
    np.testing.assert_array_equal(fn(X, W, B), linear(X, W, B))


@levels
def test_a_convolution_is_low_forward_and_backward(level):
    loss = lambda x, k: jnp.square(lax.conv(x, k, (1, 1), "SAME")).sum()
    args = normal(2, 3, 5, 5), normal(4, 3, 3, 3)
    grad = jax.grad(auto_cast(loss, level=level), (0, 1))
    assert dtypes("conv_general_dilated", grad, *args) == [F16] * 3
    assert_close(jax.jit(grad)(*args), jax.jit(jax.grad(loss, (0, 1)))(*args))


def test_a_ragged_matmul_is_low():
    fn = lambda x, w: lax.ragged_dot(x, w, jnp.array([1, 3]))
    assert matmuls(auto_cast(fn), X, normal(2, 8, 3), name="ragged_dot_general") == [F16]


@levels
@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("exp", jnp.exp),
        ("log", jnp.log),
        ("log1p", jnp.log1p),
        ("pow", lambda h: h**1.5),
        ("integer_pow", lambda h: h**3),
        ("square", jnp.square),
        ("rsqrt", lax.rsqrt),
        ("logistic", jax.nn.sigmoid),
        ("reduce_sum", jnp.mean),
        ("cumsum", jnp.cumsum),
        ("div", jax.nn.softmax),
        ("div", lambda h: 1 / h),
        ("sub", jax.nn.log_softmax),
    ],
)
def test_the_black_list_and_what_is_built_from_it(op, fn, level):
    assert set(dtypes(op, auto_cast(lambda x, w: fn(x @ w), level=level), X, W)) == {F32}


@pytest.mark.parametrize(("level", "expected"), [("O1", F32), ("O2", F16)])
def test_a_positional_encoding_does_not_hold_later_matmuls_in_float32(level, expected):
    fn = auto_cast(lambda w, x, pe: ((x @ w + pe) @ w).sum(), level=level)
    assert dtypes("add", fn, W, X, X) == [expected]
    assert matmuls(jax.grad(fn), W, X, X) == [F16] * 5


def test_o2_narrows_only_arithmetic_that_has_a_half_operand():
    fn = auto_cast(lambda a, b: (a * b).max(), level="O2")
    found = [dtypes("mul", fn, X, X.astype(dtype)) for dtype in (F32, F16, "bfloat16")]
    assert found == [[F32], [F16], [F32]]


def test_a_precision_that_the_author_set_is_kept():
    for precision in ("highest", lax.DotAlgorithmPreset.F32_F32_F32):
        fn = auto_cast(lambda x, w, p=precision: jnp.matmul(x, w, precision=p))
        assert matmuls(fn, X, W) == [F32]
    assert set(matmuls(auto_cast(jax.scipy.linalg.expm), W)) == {F32}
    wide = lambda x, w: jnp.matmul(x.astype(F16), w.astype(F16), preferred_element_type=F32)
    assert (matmuls(auto_cast(wide), X, W), results(auto_cast(wide), X, W)) == ([F16], [F32])


@levels
@pytest.mark.parametrize(
    "outer",
    [
        lambda p, f: jnp.einsum("i,j->ij", p, f),
        lambda p, f: p[:, None] @ f[None],
        lambda p, f: p[:, None] * f[None],
    ],
)
def test_rotary_angles_keep_their_digits(outer, level):
    args = jnp.arange(4096.0), 1e-4 ** jnp.linspace(0, 1, 4)
    fn = lambda p, f: jnp.sin(outer(p, f))
    np.testing.assert_array_equal(auto_cast(fn, level=level)(*args), fn(*args))


MASK = np.tril(np.ones((4, 4), bool), -1)  # The first row hides everything.
MASKINGS = {
    "where": lambda s, big, _: jnp.where(MASK, s, big),
    "product": lambda s, big, _: s + (1 - jnp.asarray(MASK).astype(F32)) * big,
    "select": lambda s, big, _: s + jnp.where(MASK, 0, big),
    "closed over": lambda s, big, _: s + np.where(MASK, 0, big).astype(F32),
    "argument": lambda s, _, bias: s + bias,
    "vector argument": lambda s, _, bias: s + bias[:1],
}


@levels
@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(
    ("big", "dtype"), [(-1e9, F16), (float(np.finfo(F32).min), "bfloat16")], ids=["1e9", "min"]
)
def test_a_fully_masked_row_stays_finite(masking, big, dtype, level):
    bias = jnp.asarray(np.where(MASK, 0, big), F32)
    masked = lambda q, bias: MASKINGS[masking](q @ q.T, big, bias)
    # The maximum has no exponential after it to give the mask away.
    reductions = [jax.nn.softmax] if "argument" in masking else [jax.nn.softmax, lambda s: s.max(1)]
    for reduce in reductions:
        fn = lambda q, bias, reduce=reduce: reduce(masked(q, bias))
        assert_close(auto_cast(fn, dtype=dtype, level=level)(X / 3, bias), fn(X / 3, bias), 2e-2)


@levels
def test_a_constant_narrows_only_if_it_fits(level):
    def scaled(constant):
        return dtypes("mul", auto_cast(lambda x, w: (x @ w * constant()) @ w, level=level), X, W)

    assert scaled(lambda: 0.5) == scaled(lambda: 1 / jnp.sqrt(64)) == [F16]
    for constant in (1e-12, 1e5, 1 - 1e-7):
        assert scaled(lambda c=constant: c) == [F32]
    fn = auto_cast(lambda x, eps: jnp.log(abs(x @ W) + 1e-12) + jnp.log(x @ W + eps), level=level)
    np.testing.assert_allclose(fn(0 * X, jnp.float32(1e-12)), 2 * np.log(1e-12), 1e-6)


@levels
@pytest.mark.parametrize(
    "mean_square",
    [
        lambda h: (h * h).mean(-1),
        lambda h: (h.astype(F32) * h.astype(F32)).mean(-1),
        lambda h: ((h + 0) * (h + 0)).mean(-1),
        lambda h: jnp.einsum("ij,ij->i", h, h) / 8,
    ],
)
def test_a_norm_of_large_activations(mean_square, level):
    def fn(x, w):
        h = x @ w
        return h * lax.rsqrt(mean_square(h) + 1e-6)[:, None]

    assert_close(auto_cast(fn, level=level)(2000 * X, W), fn(2000 * X, W))


@levels
def test_half_parameters_do_not_round_the_models_constants(level):
    def fn(image, kernel):  # Alone, it refuses a float32 image with a half kernel.
        zeros = lax.stop_gradient(0 * kernel)
        return lax.conv(image, kernel, (1, 1), "SAME").sum() + jnp.log(zeros + 1e-12).sum()

    image, kernel = normal(1, 1, 4, 4), normal(1, 1, 3, 3).astype(F16)
    value, grad = jax.value_and_grad(auto_cast(fn, level=level), 1)(image, kernel)
    assert grad.dtype == F16
    assert_close((value, grad.astype(F32)), jax.value_and_grad(fn, 1)(image, kernel.astype(F32)))


def test_a_function_that_needs_its_half_arguments_gets_them():
    half = X.astype(F16)
    bits = auto_cast(lambda x: lax.bitcast_convert_type(x, jnp.uint16))(half)
    np.testing.assert_array_equal(bits, np.asarray(half).view(np.uint16))
    np.testing.assert_array_equal(auto_cast(lambda x: lax.add(x, half))(half), 2 * half)


def test_outputs_are_never_narrower_than_the_functions_own():
    fn = lambda x, w: ((x @ w).astype("bfloat16"), x @ w, jnp.exp((x @ w).astype(F16)))
    assert [y.dtype.name for y in auto_cast(fn)(X, W)] == ["bfloat16", F32, F32]


@pytest.mark.parametrize("repeat", ["bias", "broadcast", "lookup"])
def test_the_backward_pass_sums_in_float32(repeat):
    def loss(b):
        h = jnp.ones((4096, 2)) @ jnp.ones((2, 2))
        if repeat == "bias":
            return (h + b[None]).sum()
        row = b[None] @ jnp.eye(2)
        rows = row[np.zeros(4096, int)] if repeat == "lookup" else jnp.broadcast_to(row, h.shape)
        return (h + rows).sum()

    grad = jax.grad(auto_cast(loss, dtype="bfloat16"))
    op = "scatter-add" if repeat == "lookup" else "reduce_sum"
    assert set(dtypes(op, grad, B[:2])) == {F32}
    np.testing.assert_array_equal(grad(B[:2]), [4096, 4096])  # A bfloat16 count stops at 256.


@levels
def test_other_dtypes_are_left_alone(x64, level):
    for dtype in ("float64", "int32", "complex64"):
        x, w = (9 * X).astype(dtype), (9 * W).astype(dtype)
        fn = lambda x, w: (x @ w) * 3
        np.testing.assert_array_equal(auto_cast(fn, level=level)(x, w), fn(x, w), strict=True)
    assert matmuls(auto_cast(lambda x, w: (x @ w) * 0.5, level=level), X, W) == [F16]


@levels
def test_unknown_primitives_run_as_traced(level):
    seen = []

    def host(h):
        seen.append(h.dtype)
        return h

    def fn(x, key):
        h = x @ x.T
        return {
            "bits": lax.bitcast_convert_type(h, jnp.int32),
            "factor": jnp.linalg.cholesky(h),
            "scattered": h.at[jnp.array([0, 0])].add(1.0),
            "host": jax.pure_callback(host, jax.ShapeDtypeStruct(h.shape, h.dtype), h),
            "noise": jax.random.normal(jax.random.split(key)[0], (2, 2)),
        }

    args = jnp.round(2 * X), jax.random.key(0)  # Small integers: the matmul is exact.
    cast = auto_cast(fn, level=level)
    assert matmuls(cast, *args) == [F16]
    assert dtypes("cholesky", cast, *args) == dtypes("scatter-add", cast, *args) == [F32]
    assert_close(jax.jit(cast)(*args), jax.jit(fn)(*args), 0)
    assert seen == [np.float32] * 2


def two_matmuls(w, x):
    h = x @ w
    with full_precision():
        return (h @ w[:, :3]).sum()


@pytest.mark.parametrize(
    "grad", [jax.grad(auto_cast(two_matmuls)), auto_cast(jax.grad(two_matmuls))]
)
def test_full_precision_holds_in_the_backward_pass(grad):
    touches_three = lambda eqn: any(3 in v.aval.shape for v in (*eqn.invars, *eqn.outvars))
    inside = [touches_three(eqn) for eqn in find("dot_general", grad, W, X)]
    assert sum(inside) == 3
    assert matmuls(grad, W, X) == [F32 if flag else F16 for flag in inside]


def test_full_precision_decorates_and_reaches_into_calls():
    @full_precision()
    def exact(x):
        return lax.scan(lambda h, _: (jax.jit(jnp.matmul)(h, W), None), x, length=2)[0]

    assert matmuls(auto_cast(lambda x: exact(exact(x)) @ W), X) == [F32, F32, F16]
    np.testing.assert_array_equal(auto_cast(exact, level="O2")(X), exact(X))


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"custom_black_list": ["matmul"]}])
def test_the_cures_for_a_hidden_result_beyond_float16(options):
    fn = lambda q: (q @ q.T) @ q
    assert not np.isfinite(auto_cast(fn)(300 * X)).all()
    assert np.isfinite(auto_cast(fn, **options)(300 * X)).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"enable": False}, F32),
        ({"custom_black_list": ["matmul"]}, F32),
    ],
)
def test_the_inner_call_wins(options, expected):
    inner = auto_cast(jnp.matmul, **options)
    outer = auto_cast(lambda x, w: inner(x @ w, w) @ w, level="O2")
    assert matmuls(outer, X, W) == [F16, expected, F16]


def test_an_inner_call_casts_within_a_region_that_is_left_alone():
    inner = auto_cast(jnp.matmul)
    assert matmuls(auto_cast(inner, enable=False), X, W) == [F16]
    assert matmuls(auto_cast(full_precision()(inner)), X, W) == [F16]


@pytest.mark.parametrize("name", [lax.dot_general_p, "dot_general", "matmul", "matmul_v2", "bmm"])
def test_the_black_list_takes_every_name_for_a_matmul(name):
    assert matmuls(auto_cast(jnp.matmul, custom_black_list=[name]), X, W) == [F32]


def test_custom_lists_move_ops_both_ways():
    def fn(x):
        return jnp.exp(jnp.tanh(lax.conv(x, x, (1, 1), "SAME"))) + jnp.tanh(x[0, 0] @ W).sum()

    x = normal(1, 1, 8, 8)
    cast = auto_cast(fn, custom_white_list={"exp"}, custom_black_list=("conv2d", "gelu"))
    found = [dtypes(op, cast, x) for op in ("conv_general_dilated", "dot_general", "tanh", "exp")]
    assert found == [[F32], [F16], [F32, F32], [F16]]
    assert dtypes("sort", auto_cast(jnp.sort, custom_white_list=["sort"]), X) == [F16]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "O3"}, "'O1' or 'O2', got 'O3'"),
        ({"level": "O3", "enable": False}, "'O1' or 'O2'"),
        ({"dtype": jnp.float32}, "float16 or bfloat16"),
        ({"dtype": "fp16"}, "float16 or bfloat16, got 'fp16'"),
        ({"enable": "no"}, "True or False"),
        ({"custom_black_list": ["matmull"]}, "(?s)Did you mean 'matmul'.*conv2d"),
        ({"custom_white_list": [jnp.exp]}, "custom_white_list has the unknown op.*mean 'exp'"),
        ({"custom_white_list": "exp"}, "must be a list"),
        ({"custom_white_list": ["exp"], "custom_black_list": [lax.exp_p]}, "exp is in both"),
        ({"custom_white_list": ["mm"], "custom_black_list": ["linear"]}, "'mm'.*'linear'"),
        ({"custom_white_list": ["softmax"]}, r"builds from \['exp', 'reduce_sum'\]"),
        ({"custom_black_list": ["jit"]}, "a call and not an op"),
        ({"custom_white_list": ["scatter-add"]}, "fixed when it is traced"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        auto_cast(linear, **options)


def test_it_is_not_a_context_manager():
    with pytest.raises(TypeError, match="not a context manager"):
        auto_cast(True)


PICKS = {
    "last axis": lambda x, i: jnp.take_along_axis(x, i[..., None], -1),
    "middle axis": lambda x, i: jnp.take_along_axis(x.mT, i[:, None], 1),
    "clipped": lambda x, i: jnp.take_along_axis(x, i[..., None], -1, mode="clip"),
    "vmap": jax.vmap(jax.vmap(lambda row, i: row[i])),
}


@pytest.mark.parametrize("name", PICKS)
def test_picking_one_entry_of_each_row_needs_no_scatter_and_keeps_its_derivative(name):
    x, weights = normal(2, 3, 5), normal(2, 3, seed=1)
    labels = jnp.array([[0, 4, -1], [7, -9, 2]])  # Two of them are out of range.
    loss = lambda x: (jnp.nan_to_num(PICKS[name](x, labels)).reshape(2, 3) * weights).sum()
    assert find("scatter-add", jax.grad(loss), x)
    assert not find("scatter-add", jax.grad(auto_cast(loss)), x)
    np.testing.assert_array_equal(jax.grad(auto_cast(loss))(x), jax.grad(loss)(x))
    assert_close(jax.jvp(auto_cast(loss), [x], [x]), jax.jvp(loss, [x], [x]), 1e-6)


def test_a_gated_activation_saves_no_float32_array():
    gated = lambda a, b, x: ((jax.nn.silu(x @ a.T) * (x @ b.T)) @ a).sum()
    pull_back = jax.vjp(auto_cast(gated), normal(16, 4), normal(16, 4, seed=1), normal(8, 4))[1]
    hidden = [x.dtype.itemsize for x in jax.tree.leaves(pull_back) if x.shape == (8, 16)]
    assert hidden == [2, 2, 2]  # The two matmuls' results, and the third one's operand.
