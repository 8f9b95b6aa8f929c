"""auto_cast rounds nothing that an expert who casts by hand would keep."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P, lax

from optx import amp
from tests.amp.traced import assert_close, dtypes, matmuls, normal, results, saved_bytes

F16, BF16, F32 = "float16", "bfloat16", "float32"
auto_cast = functools.partial(amp.auto_cast, dtype=F16)  # Its narrow range shows the most faults.
levels = pytest.mark.parametrize("level", ["O1", "O2"])
halves = pytest.mark.parametrize("dtype", [F16, BF16])

# Both are exact in either half dtype, and so is their product in float32. That product is between
# 4096 and 4103, where neither half dtype can tell neighbouring integers apart.
X = jnp.array([[64.0, 1.0]] * 2)
W = jnp.array([[64.0] * 8, [0, 1, 2, 3, 4, 5, 7, 6]])

AMPLIFIERS = {
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "logsumexp": lambda h: jax.nn.logsumexp(h, 1) - 4096,
    "masked softmax": lambda h: jax.nn.softmax(jnp.where(np.tri(2, 8, 5, bool), h / 2, -1e9)),
    "softmax after a bias": lambda h: jax.nn.softmax(h + jnp.arange(8.0)[None]),
    "argmax": lambda h: h.argmax(1).astype(F32),
    "top_k": lambda h: lax.top_k(h, 3)[1].astype(F32),
    "argsort": lambda h: h.argsort(1).astype(F32),
    "threshold": lambda h: (h > 4098.5).astype(F32),
    "integer": lambda h: (h.astype("int32") % 8).astype(F32),
    "log": lambda h: jnp.log(h - 4095),
    "sine": jnp.sin,
    "softmax in a jit": jax.jit(jax.nn.softmax),
    "softmax in a checkpoint": jax.checkpoint(jax.nn.softmax),
    "softmax in a scan": lambda h: lax.map(jax.nn.softmax, h),
    "softmax in a cond": lambda h: lax.cond(X[0, 0] > 1, jax.nn.softmax, jnp.zeros_like, h),
    "softmax in a loop's next step": lambda h: lax.fori_loop(
        0, 2, lambda _, c: (h, jax.nn.softmax(c[0])), (jnp.zeros((2, 8)),) * 2
    )[1],
}


@pytest.mark.sweep
@levels
@halves
@pytest.mark.parametrize("name", AMPLIFIERS)
def test_a_result_is_not_rounded_on_its_way_to_an_amplifier(name, dtype, level):
    fn = lambda x, w: (AMPLIFIERS[name](x @ w) ** 2).cumsum()
    cast = auto_cast(fn, dtype=dtype, level=level)
    assert_close(cast(X, W), fn(X, W), 1e-5)
    assert matmuls(cast, X, W) == [F32 if name == "sine" else dtype]


MAKERS = {
    "jit": jax.jit(jnp.matmul),
    "checkpoint": jax.checkpoint(jnp.matmul),
    "scan": lambda x, w: lax.map(lambda row: row @ w, x),
    "cond": lambda x, w: lax.cond(x[0, 0] > 1, lambda: x @ w, lambda: -x @ w),
    "while": lambda x, w: lax.while_loop(lambda h: h[0, 0] < 1, lambda _: x @ w, 0 * w[:2]),
    "convolution": lambda x, w: lax.conv(x[..., None], w.T[..., None], (1,), "VALID")[..., 0],
}


@halves
@pytest.mark.parametrize("name", MAKERS)
def test_the_need_reaches_a_matmul_inside_a_call(name, dtype):
    fn = lambda x, w: jax.nn.softmax(MAKERS[name](x, w)).max(0)
    assert_close(auto_cast(fn, dtype=dtype, level="O2")(X, W), fn(X, W), 1e-5)


@halves
def test_returned_logits_are_exact_and_hidden_layers_are_not_widened(dtype):
    fn = lambda x, w: (x @ jnp.eye(2)) @ w + jnp.ones((1, 8))
    np.testing.assert_array_equal(auto_cast(fn, dtype=dtype, level="O2")(X, W), fn(X, W))
    assert results(auto_cast(fn, dtype=dtype), X, W) == [dtype, F32]


@halves
def test_the_backward_matmuls_of_an_unrounded_result_read_low_operands(dtype):
    loss = lambda x, w: jax.nn.log_softmax(x @ w)[0, 0]
    grad = jax.grad(auto_cast(loss, dtype=dtype), (0, 1))
    assert matmuls(grad, X, W) == [dtype] * 3
    assert_close(grad(X, W)[1], jax.grad(loss, 1)(X, W), 1e-2)


@levels
@halves
@pytest.mark.parametrize(
    ("squashed", "z", "slope"),
    [
        (lambda z: 1 - jnp.tanh(z) ** 2 + 1e-6, 3.5, -2),
        (lambda z: 1 - jnp.tanh(z) ** 2 + 1e-6, 5, -2),
        (lambda z: 1 - jax.nn.sigmoid(z), 9, -1),
        (lambda z: 1 - lax.erf(z), 2.5, -5.35),
    ],
)
def test_a_saturating_function_before_a_logarithm(squashed, z, slope, dtype, level):
    fn = lambda x: jnp.log(squashed(x @ jnp.eye(2))).sum()
    grad = jax.grad(auto_cast(fn, dtype=dtype, level=level))(jnp.full((2, 2), z, F32))
    np.testing.assert_allclose(grad, slope, 0.02)


@levels
@halves
def test_fourier_features(dtype, level):
    xy, b = jax.random.uniform(jax.random.key(0), (64, 2)), 10 * normal(2, 16)
    fn = lambda xy, b: jnp.sin(2 * np.pi * xy @ b)
    assert_close(auto_cast(fn, dtype=dtype, level=level)(xy, b), fn(xy, b), 1e-4)


def test_a_wide_layer_before_a_sine_keeps_low_operands():
    fn = auto_cast(lambda x, w: jnp.sin(x @ w).sum())
    args = normal(4, 256), normal(256, 4)
    assert (matmuls(fn, *args), results(fn, *args)) == ([F16], [F32])


def signal_left():
    """A diffusion model's schedule. It starts at 0.9999, which both half dtypes round to 1."""
    return jnp.cumprod(1 - jnp.linspace(1e-4, 0.02, 1000))


def noised(abar, t, noise, w):
    return (jnp.sqrt(1 - abar[t][:, None]) * noise) @ w


def with_rule(wrap):
    def call(abar, t, noise, w):
        fn = wrap(noised)
        if wrap is jax.custom_jvp:
            fn.defjvp(lambda p, dp: (noised(*p), noised(*p[:3], dp[3])))
        else:
            backward = lambda p, g: (None, None, None, noised(*p[:3], jnp.eye(1)).T @ g)
            fn.defvjp(lambda *p: (noised(*p), p), backward)
        return fn(abar, t, noise, w)

    return call


NOISING = {
    "an argument": noised,
    "closed over": lambda _, *rest: noised(jnp.asarray(SIGNAL_LEFT), *rest),
    "computed inside": lambda _, *rest: noised(signal_left(), *rest),
    "a table of rank 2": lambda abar, t, x, w: (jnp.sqrt(1 - abar[:, None])[t] * x) @ w,
    "no root": lambda abar, t, x, w: ((1 - abar[t][:, None]) * 100 * x) @ w,
    "scan": lambda abar, t, *rest: lax.map(lambda t: noised(abar, t, *rest), t[None])[0],
    "cond": lambda *args: lax.cond(args[1][0] == 0, noised, lambda *a: -noised(*a), *args),
    "checkpoint": jax.checkpoint(noised),
    "custom_jvp": with_rule(jax.custom_jvp),
    "custom_vjp": with_rule(jax.custom_vjp),
}
SIGNAL_LEFT = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).astype(F32)


@pytest.mark.sweep
@halves
@pytest.mark.parametrize("name", NOISING)
def test_o2_does_not_round_an_op_that_has_no_half_operand(name, dtype):
    cast = auto_cast(NOISING[name], dtype=dtype, level="O2")
    fn = lambda w, *args: cast(*args, w).sum()
    args = jnp.ones((1, 1), dtype), SIGNAL_LEFT, np.zeros(1, "int32"), jnp.ones((1, 1))
    both = jax.jit(lambda *args: (fn(*args), jax.grad(fn)(*args).astype(F32)[0, 0]))
    np.testing.assert_allclose(both(*args), 0.01, 5e-3)


def test_float32_arithmetic_at_o2_saves_only_half_precision_activations():
    def fn(w, x, gain):
        h = jnp.tanh(x * gain) + 1
        return jax.nn.gelu(h + h @ w).sum()

    w, x = normal(4, 4), normal(64, 4)
    # Beside the arguments, it needs h for the matmul, and the two inputs of the sum.
    limit = 2 * x.nbytes + 2 * (w.size + 3 * x.size)
    assert saved_bytes(auto_cast(fn, level="O2"), w, x, x) <= limit


@pytest.mark.lenient
@halves
def test_running_statistics_of_any_rank_stay_float32(dtype):
    norms = nnx.vmap(lambda _: nnx.BatchNorm(2, momentum=0.99, rngs=nnx.Rngs(0)))(jnp.arange(2))
    call = nnx.vmap(lambda norm, x: norm(x @ jnp.eye(2)).sum())
    graph, state = nnx.split(norms)

    def step(state, _):
        norms = nnx.merge(graph, state)
        auto_cast(call, dtype=dtype, level="O2")(norms, jnp.full((2, 4, 2), 10.0))
        return nnx.state(norms), None

    mean = lax.scan(step, state, length=600)[0]["mean"][...]
    np.testing.assert_allclose(mean, np.full((2, 2), 10 * (1 - 0.99**600)), 1e-4)


@levels
def test_attention_written_for_half_precision(level):
    q = jnp.full((1, 4, 2, 8), 200, F16)
    cast = auto_cast(jax.nn.dot_product_attention, level=level)
    np.testing.assert_array_equal(cast(q, q, q), 200)


ASKING = {
    "preferred_element_type": lambda x: jnp.matmul(x, x, preferred_element_type=F32),
    "astype": lambda x: x.astype(F32) @ x.astype(F32),
    "arithmetic": lambda x: x.astype(F32) * x.T.astype(F32) * 4,
    "in a scan": lambda x: lax.map(lambda row: row.astype(F32) @ x.astype(F32), x),
}


@levels
@pytest.mark.parametrize("name", ASKING)
def test_a_half_function_gets_the_float32_that_it_asks_for(name, level):
    fn = lambda x: ASKING[name](x).max(0)
    np.testing.assert_array_equal(auto_cast(fn, level=level)(jnp.full((4, 4), 200, F16)), 160000)


DATA = normal(4, 4)


@pytest.mark.lenient
def test_a_matmul_with_closed_over_data_is_no_request_for_float32():
    fn = lambda w: jnp.tanh(DATA @ w) @ w
    assert matmuls(auto_cast(fn, level="O2"), DATA.astype(F16)) == [F16, F16]


def promote_to_f32(x):
    return x.astype(F32)


def test_a_request_for_float32_holds_whatever_its_function_is_called():
    fn = lambda x, w: jnp.tanh(promote_to_f32(x) @ promote_to_f32(w))
    assert matmuls(auto_cast(fn, dtype=BF16), X.astype(BF16), W.astype(BF16)) == [F32]


def test_a_function_that_asks_for_float32_everywhere_gets_a_warning_and_a_remedy():
    fn, x = lambda x: x.astype(F32) @ x.astype(F32) @ x.astype(F32), DATA.astype(F16)
    with pytest.warns(UserWarning, match="leaves every matmul in float32"):
        assert matmuls(auto_cast(fn), x) == [F32, F32]
    assert matmuls(auto_cast(fn, custom_white_list=["matmul"]), x) == [F16, F16]


def test_positions_do_not_cancel_a_request_for_float32():
    fn = lambda v: jnp.square(v.astype(F32) * (jnp.arange(2.0) + 1)[None]).T @ v.astype(F32)
    assert auto_cast(fn)(jnp.full((8, 2), 300, F16))[0, 0] == 8 * 300**3


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_constant_from_finfo_keeps_its_half_precision_value(dtype):
    floor = lambda x, _: (jnp.maximum(x, jnp.finfo(x.dtype).tiny), None)
    masked = lambda x: jax.pure_callback(np.copy, x, jnp.where(x > 0, x, jnp.finfo(x.dtype).min))
    x = jnp.zeros(2, dtype)
    for fn in (lambda x: lax.scan(floor, x, length=1)[0], masked):
        np.testing.assert_array_equal(auto_cast(fn, dtype=dtype)(x).astype(F32), fn(x).astype(F32))


@levels
def test_the_loop_of_a_half_function_sums_a_shared_weights_gradient_in_float32(level):
    fn = lambda w, xs: lax.map(lambda x: (x @ w).sum(), xs).sum()
    cast = auto_cast(fn, dtype=BF16, level=level)
    grad = jax.grad(cast)(jnp.ones((4, 4), BF16), jnp.ones((1000, 1, 4), BF16))
    assert grad[0, 0] == 1000  # A sum in bfloat16 stalls at 256.


CLOSE = {
    "a margin": (lambda x, w: (z := x @ w)[:, 1] - z[:, 0] > 0, True),
    "not equal": (lambda x, w: (z := x @ w)[:, 1] != z[:, 0], True),
    "a low-rank head": (lambda x, w: x @ w + x @ w @ (0 * x), [[256.25, 256.5]] * 2),
    "a complex angle": (
        lambda x, w: jnp.exp(1j * (x @ w).astype("complex64")).real,
        np.cos([[256.25, 256.5]] * 2),
    ),
}


@pytest.mark.parametrize("name", CLOSE)
def test_results_that_bfloat16_cannot_tell_apart(name):
    (fn, expected), w = CLOSE[name], jnp.array([[256, 256], [0.25, 0.5]])
    np.testing.assert_allclose(auto_cast(fn, dtype=BF16)(jnp.ones((2, 2)), w), expected, 1e-5)


def test_the_derivative_of_an_arccosine_near_one():
    fn = lambda x, w: jnp.arccos(jnp.tanh(x @ w)).sum()
    grad = jax.grad(auto_cast(fn, dtype=BF16, level="O2"))(jnp.ones((2, 2)), jnp.full((2, 2), 2.5))
    np.testing.assert_allclose(grad, -5 / np.cosh(5), 0.02)


@levels
def test_the_loop_of_a_half_function_saves_no_more(level):
    def fn(x, stack, shared):
        layer = jax.checkpoint(lambda h, w: (h + jnp.tanh(h @ w) @ shared, None))
        return lax.scan(layer, x, stack)[0].astype(F32).sum()

    args = [jax.ShapeDtypeStruct(s, BF16) for s in [(512, 64), (32, 64, 64), (64, 64)]]
    assert saved_bytes(auto_cast(fn, dtype=BF16, level=level), *args) <= saved_bytes(fn, *args)


def test_the_backward_pass_of_all_gather_sums_in_float32():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    def gathered(x, w):
        return lax.all_gather(x @ w, "data", tiled=True) @ w

    x, w = jnp.ones((2, 2)), jnp.eye(2)
    loss = auto_cast(lambda x: gathered(x, w).sum())
    assert dtypes("all_gather", loss, x) == [F16]
    assert dtypes("reduce_scatter", jax.grad(loss), x) == [F32]


UNARY = [
    jnp.tanh,
    jax.nn.relu,
    jax.nn.gelu,
    jax.nn.silu,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jax.nn.standardize,
    lambda h: 4 * jax.nn.softmax(3 * h),
    lambda h: jax.nn.log_softmax(h) / 2,
    lambda h: jnp.sin(3 * h),
    lambda h: jnp.exp(-h * h),
    lambda h: jnp.log(1.001 - jnp.tanh(h) ** 2),
    lambda h: jnp.sqrt(h * h + 0.1),
    lambda h: h - h.mean(0, keepdims=True),
    lambda h: h.T,
    lambda h: jnp.cumsum(h, 1) / 3,
    lambda h: jax.nn.softmax(jnp.where(np.tri(16, dtype=bool), h, -1e9)) * 3,
]
BINARY = [
    lambda a, b: a @ b / 4,
    lambda a, b: jnp.einsum("ij,kj->ik", a, b) / 4,
    lambda a, b: a @ b / 4 + a[:1],
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a / (1 + b * b),
]
WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda a, b: lax.scan(lambda h, _: (f(h, b), None), a, length=2)[0],
    lambda f: lambda a, b: lax.cond(a.sum() < 1e6, f, jnp.add, a, b),
]


def random_program(seed):
    """Four layers, each of which reads the last value and an earlier one."""
    rng = np.random.default_rng(seed)
    pick = lambda options: options[rng.integers(len(options))]
    layers = [
        (pick(WRAPPERS), pick(UNARY), pick(BINARY if i else BINARY[:3]), rng.integers(2 + i))
        for i in range(4)
    ]

    def program(*values):
        for wrap, unary, binary, other in layers:
            layer = wrap(lambda a, b, unary=unary, binary=binary: unary(binary(a, b)))
            values += (layer(values[-1], values[other]),)
        return values[-1]

    return program


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(i, marks=pytest.mark.sweep) for i in range(4, 60))]
)
def test_random_programs_agree_with_float32(seed):
    dtype, level = (F16, BF16)[seed % 2], ("O1", "O2")[seed // 2 % 2]
    program, eps = random_program(seed), float(jnp.finfo(dtype).eps)
    args = [normal(16, 16, seed=3 * seed + i) for i in range(3)]

    def outputs(fn):
        def both(*args):
            value, pull_back = jax.vjp(fn, *args)
            return value, jnp.stack(pull_back(normal(16, 16, seed=999)))

        return jax.jit(both)

    exact, cast = outputs(program), outputs(auto_cast(program, dtype=dtype, level=level))
    assert set(matmuls(cast, *args)) - {F32} <= {dtype}
    # The yardstick is how much the float32 program itself moves when its inputs are perturbed by
    # one unit in the last place, since a random program may be badly conditioned.
    nudged = lambda i: [x * (1 + eps * normal(16, 16, seed=i + j)) for j, x in enumerate(args)]
    moves = zip(*(exact(*nudged(1000 + 3 * i)) for i in range(8)), strict=True)
    for actual, expected, moved in zip(cast(*args), exact(*args), moves, strict=True):
        size = lambda x: np.linalg.norm(np.asarray(x))
        yardstick = max(size(x - expected) for x in moved) + eps * size(expected)
        assert size(actual - expected) <= 2 * yardstick
