"""Distances that are written as x² + y² − 2 x·y, whose terms nearly cancel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

from optx.amp import auto_cast, describe
from tests.amp.traced import matmuls, normal

F16, BF16, F32 = "float16", "bfloat16", "float32"
pytestmark = pytest.mark.lenient

# Each point lies 0.05 from its nearest code. The codes have a length of about 2.
CODES, OFFSETS = normal(8, 16) / 2, normal(32, 16, seed=1)
POINTS = jnp.tile(CODES, (4, 1)) + 0.05 * OFFSETS / jnp.linalg.norm(OFFSETS, axis=1)[:, None]


def direct(x, y):
    return jnp.square(x[:, None] - y).sum(-1)


def expanded(squared=lambda x: (x**2).sum(1), cross=lambda x, y: -2 * (x @ y.T)):
    return lambda x, y: squared(x)[:, None] + squared(y) + cross(x, y)


def from_gram_matrix(x, y):
    both = jnp.concatenate([x, y])
    gram = both @ both.T
    return (jnp.diag(gram)[:, None] - 2 * gram + jnp.diag(gram))[: len(x), len(x) :]


def in_chunks(x, y):
    def chunk(inputs):
        rows, lengths = inputs
        return lengths[:, None] - 2 * rows @ y.T + of_codes

    of_codes = (y * y).sum(1)
    return lax.map(chunk, (x.reshape(4, 8, 16), (x * x).sum(1).reshape(4, 8))).reshape(32, 8)


def by_convolution(x, y):
    return -2 * lax.conv(x[..., None], y[..., None], (1,), "VALID")[..., 0]


def weighted(x, y):
    """The weights are ones, which the program does not show."""
    of_axes, of_codes = jnp.ones(16), jnp.ones(8)
    of_x, of_y = (x**2 @ (of_codes[:, None] * of_axes).T), (of_axes * y * y).sum(1)
    return of_x + of_codes * of_y - 2 * of_codes * (x @ (y * of_axes).T)


def with_a_rule(x, y):
    def backward(saved, g):
        x, y = saved
        return 2 * (x * g.sum(1)[:, None] - g @ y), 2 * (y * g.sum(0)[:, None] - g.T @ x)

    fn = jax.custom_vjp(expanded())
    fn.defvjp(lambda x, y: (expanded()(x, y), (x, y)), backward)
    return fn(x, y)


FORMS = {
    "powers": expanded(),
    "products": expanded(lambda x: (x * x).sum(1), lambda x, y: (-2 * x) @ y.T),
    "a float power": expanded(lambda x: (x**2.0).mean(1) * 16),
    "norms": expanded(lambda x: jnp.linalg.norm(x, axis=1) ** 2),
    "einsum": expanded(lambda x: jnp.einsum("ij,ij->i", x, x)),
    "halves": lambda x, y: 2 * ((0.5 * x * x).sum(1)[:, None] - x @ y.T + (0.5 * y * y).sum(1)),
    "vmap": jax.vmap(lambda x, y: x @ x - 2 * y @ x + jax.vmap(jnp.dot)(y, y), (0, None)),
    "weights": weighted,
    "one axis at a time": expanded(lambda x: sum(column**2 for column in x.T)),
    "added in place": lambda x, y: (
        (-2 * x @ y.T).at[:].add((x * x).sum(1)[:, None] + (y * y).sum(1))
    ),
    "a Gram matrix": from_gram_matrix,
    "a convolution": expanded(cross=by_convolution),
    "lengths from outside a loop": in_chunks,
    "lengths from a checkpoint": expanded(jax.checkpoint(lambda x: jnp.square(x).sum(1))),
    "a matmul in a checkpoint": expanded(cross=jax.checkpoint(lambda x, y: -2 * x @ y.T)),
}
LOSSES = {
    "min": lambda d: d.min(1).mean(),
    "sqrt": lambda d: jnp.sqrt(jax.nn.relu(d)).min(1).mean(),
    "argmin": lambda d: (jax.nn.one_hot(d.argmin(1), 8) * d).sum(),
    "exp": lambda d: jnp.exp(-d / 0.01).sum(),
}


def assert_gradients(actual, exact, *args):
    """Within 2% of the gradients of `exact` in float64."""
    with jax.enable_x64():
        expected = jax.jit(jax.grad(exact, (0, 1)))(*(np.asarray(x, np.float64) for x in args))
    for a, e in zip(actual, map(np.asarray, expected), strict=True):
        assert np.linalg.norm(np.asarray(a, np.float64) - e) < 0.02 * np.linalg.norm(e)


@pytest.mark.parametrize(
    ("form", "loss"), [*((form, "min") for form in FORMS), *(("powers", loss) for loss in LOSSES)]
)
@pytest.mark.parametrize(("level", "stored"), [("O1", F32), ("O2", BF16)])
def test_the_gradient_of_a_short_distance(form, loss, level, stored):
    cast = auto_cast(lambda x, y: LOSSES[loss](FORMS[form](x, y)), level=level)
    args = POINTS.astype(stored), CODES.astype(stored)
    actual = jax.jit(jax.grad(cast, (0, 1)))(*args)
    assert_gradients(actual, lambda x, y: LOSSES[loss](direct(x, y)), *args)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_gradient_that_is_taken_inside(dtype):
    grad = jax.grad(lambda x, y: LOSSES["sqrt"](expanded()(x, y)), (0, 1))
    actual = jax.jit(auto_cast(grad, dtype=dtype))(POINTS, CODES)
    assert_gradients(actual, lambda x, y: LOSSES["sqrt"](direct(x, y)), POINTS, CODES)


def test_a_derivative_that_is_written_by_hand():
    actual = jax.grad(auto_cast(lambda x, y: with_a_rule(x, y).min(1).sum()), (0, 1))(POINTS, CODES)
    assert_gradients(actual, lambda x, y: direct(x, y).min(1).sum(), POINTS, CODES)


def test_the_root_of_a_distance_between_unit_vectors():
    args = [x / jnp.linalg.norm(x, axis=1)[:, None] for x in (POINTS, CODES)]
    loss = lambda x, y: jnp.sqrt(2 - 2 * x @ y.T).min(1).mean()
    assert_gradients(jax.grad(auto_cast(loss), (0, 1))(*args), loss, *args)


def test_the_nearest_code_is_found_without_the_lengths_of_the_points():
    codes = CODES + 100
    nearest = auto_cast(lambda x, y: (x @ y.T - (y**2).sum(1) / 2).argmax(1))
    np.testing.assert_array_equal(nearest(POINTS + 100, codes), np.arange(32) % 8)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_layers_around_a_quantizer_stay_in_half_precision(level):
    def loss(x, y, w):
        distances = expanded()(x @ w, y)
        return distances.min(1).mean() + 0 * (y[distances.argmin(1)] @ w).sum()

    cast, args = auto_cast(loss, level=level), (POINTS.astype(BF16).astype(F32), CODES)
    assert matmuls(cast, *args, jnp.eye(16)) == [BF16, F32, BF16]
    assert "part of a distance" in str(describe(cast, *args, jnp.eye(16)))
    actual = jax.grad(cast, (0, 1))(*args, jnp.eye(16))
    assert_gradients(actual, lambda x, y: direct(x, y).min(1).mean(), *args)


class Ordinary(linen.Module):
    """Layers that hold sums of squares, and sums that hold matmuls, but no distance."""

    norm: str

    @linen.compact
    def __call__(self, x):
        by_hand = lambda h: h / jnp.sqrt((h * h).mean(-1, keepdims=True) + 1e-6)
        norm = {
            "layer": lambda h: linen.LayerNorm()(h),
            "two-pass": lambda h: linen.LayerNorm(use_fast_variance=False)(h),
            "rms": lambda h: linen.RMSNorm()(h),
            "batch": lambda h: linen.BatchNorm(use_running_average=False)(h),
            "frozen batch": lambda h: linen.BatchNorm(use_running_average=True)(h),
            "group": lambda h: linen.GroupNorm(2)(h),
            "by hand": by_hand,
        }[self.norm]
        dense = lambda h: linen.Dense(8)(h)
        x = norm(linen.Conv(8, (3,))(x))
        x = x + linen.MultiHeadAttention(2, normalize_qk=True)(norm(x), mask=np.tri(6, dtype=bool))
        x = x + jax.nn.softmax(x @ x.mT + np.tri(6)) @ x
        x = norm(x + dense(linen.gelu(dense(norm(x)))))
        x = x + dense(linen.relu(dense(x)) ** 2)
        experts = linen.DenseGeneral((8, 8))(x)
        x = x + (jax.nn.softmax(dense(x))[..., None] * experts).sum(-2) + dense(x)
        for _ in range(3):
            x = x + jnp.tanh(x) ** 2 + dense(x)
        return dense(x)


@pytest.mark.parametrize(
    "norm", ["layer", "two-pass", "rms", "batch", "frozen batch", "group", "by hand"]
)
def test_ordinary_models_keep_every_matmul_in_half_precision(norm):
    x, model = normal(2, 6, 8), Ordinary(norm)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def loss(variables):
        error = model.apply(variables, x, mutable="batch_stats")[0] - x
        decay = sum(jnp.square(w).sum() for w in jax.tree.leaves(variables))
        return jnp.square(error).mean() + jnp.sqrt((error * error).mean()) + 1e-4 * decay

    for grad in jax.grad(auto_cast(loss)), auto_cast(jax.grad(loss), level="O2"):
        for name in "dot_general", "conv_general_dilated":
            assert set(matmuls(grad, variables, name=name)) == {BF16}
