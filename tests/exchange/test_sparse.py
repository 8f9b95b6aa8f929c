"""Selection, sparse gradients, the one-leaf operator and the wire formats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx._exchange.bit_search import _kth
from optx._exchange.top_k import largest
from optx._exchange.wire import WIRES
from tests.helpers import HALF, assert_close, assert_same_bits


def patterns(n):
    rng, ramp = np.random.default_rng(n), np.arange(n, dtype=np.float32)
    noise = rng.standard_normal(n, np.float32)
    spiked = lambda values: np.where(rng.random(n) < 0.0005, rng.choice(values, n), noise)
    return {
        "normal": noise,
        "zeros": np.where(noise < 0, -0.0, 0.0),
        "equal": np.sign(noise),
        "few values": np.round(noise),
        "rare ties": np.where(noise > 2.5, 1, 0),
        "ascending": ramp,
        "descending": ramp[::-1],
        "one busy row": np.where((ramp >= n // 3) & (ramp < n // 3 + 512), noise, 0),
        "busy tail": np.where(ramp >= n - 7, 100, noise),
        "subnormal": rng.integers(0, 1000, n).astype(np.int32).view(np.float32),
        "every exponent": noise * np.exp2(rng.integers(-120, 120, n)),
        "not finite": spiked([np.inf, -np.inf, np.nan]),
        **{f"period {p}": np.where(ramp % p == 0, 10 + noise, noise) for p in (2, 32, 100, 1024)},
    }


def assert_top_k(x, k, label=""):
    """Against a stable sort, in which NaN comes first."""
    magnitude = np.abs(x.astype(np.float64)).ravel()
    expected = np.lexsort((-np.nan_to_num(magnitude, posinf=np.inf), ~np.isnan(magnitude)))[:k]
    indices, values = map(np.asarray, optx.top_k_magnitude(jnp.asarray(x), k))
    assert indices.dtype == np.int32
    np.testing.assert_array_equal(np.sort(indices), np.sort(expected), label)
    assert_same_bits(values, x.ravel()[indices])


@pytest.mark.sweep
# One search; every entry; blocks with a ragged end; blocks that are searched by blocks in turn.
@pytest.mark.parametrize(("n", "k"), [(1, 1), (1000, 250), (1025, 1025), (70_001, 70), (70_001, 1)])
def test_selection_is_exact_on_every_pattern(n, k):
    for label, x in patterns(n).items():
        assert_top_k(x.astype(np.float32), k, label)


@pytest.mark.full
def test_selection_is_exact_through_two_levels_of_blocks():
    inputs = patterns(2_200_003)
    for label in ("normal", "few values", "busy tail"):
        assert_top_k(inputs[label].astype(np.float32), 2200, label)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [*HALF, np.float64])
def test_selection_in_other_dtypes_and_shapes(dtype, x64):
    x = 1 + 1e-12 * np.random.default_rng(0).normal(size=(7, 50, 200))  # Ties, unless in float64.
    x[3, 4] *= -np.linspace(1, 3, 200)
    assert_top_k(x.astype(dtype), 300)


def test_the_search_of_an_accelerator_finds_the_same_value():
    keys = np.random.default_rng(0).integers(0, 2**31, (3, 32, 32), np.int32)
    k = np.int32([1, 77, 1024])
    reaching = lambda threshold: (keys >= threshold[:, None, None]).sum((1, 2))
    found = jax.jit(lambda zeros: _kth(reaching, k, zeros, bits=4))(np.zeros(3, np.int32))
    assert found.tolist() == np.sort(keys.reshape(3, -1))[range(3), -k].tolist()


@pytest.mark.full
def test_rows_of_different_lengths_are_selected_together():
    lengths, ks = (70_001, 5, 3000, 5000), (70, 5, 700, 1)
    groups = [[x.astype(np.float32) for x in patterns(n).values()][:4] for n in lengths]
    for group, k, found in zip(groups, ks, largest(groups, ks), strict=True):
        expected = np.argsort(-np.abs(group), kind="stable")[:, :k]
        np.testing.assert_array_equal(found, np.sort(expected))


def test_selection_batches_and_differentiates():
    energy = lambda x: jnp.sum(optx.top_k_magnitude(x, 2).values ** 2)
    grads = jax.jit(jax.vmap(jax.grad(energy)))(jnp.array([[1.0, -3, 2], [5, 4, 0]]))
    assert grads.tolist() == [[0, -6, 4], [10, 8, 0]]


def test_paddles_operator_test():
    u, v, grad, param = np.random.default_rng(0).random((4, 102_400), np.float32)
    grad = grad + np.float32(1e-4) * param
    new_u, new_v, sent = optx.dgc_step(u, v, grad, 25_600, momentum=0.9, nesterov=True)

    buffer = np.asarray(sent.encode())
    assert (buffer.dtype, buffer.shape) == (np.float32, (51_200,))
    indices, values = buffer[:25_600].view(np.int32), buffer[25_600:]
    assert len(set(indices)) == 25_600
    u = 0.9 * (u.astype(float) + grad)
    v = v + u + grad
    assert_close(values, v[indices])
    assert np.abs(new_v).max() <= np.abs(values).min()
    u[indices] = v[indices] = 0
    assert_close((new_u, new_v), (u, v), atol=0)


def test_a_plain_step_widens_half_precision():
    u, v, grad = jnp.array([[2, 4], [1, -60000], [1, -60000]], jnp.float16)
    u, v, sent = optx.dgc_step(u, v, grad, 1, momentum=0.5, nesterov=False)
    assert_same_bits((u, v), (np.float32([2, 0]), np.float32([3, 0])))
    assert sent.to_dense(2).tolist() == [0, -119998]


def test_a_gathered_paddle_buffer_sums_repeats_and_ignores_unused_slots():
    indices, values = np.int32([[1, -1], [3, 1]]), np.float32([[2, 9], [-1, 0.5]])
    buffer = np.concatenate([indices.view(np.float32), values], axis=1)
    dense = jax.jit(lambda buffer: optx.SparseGrad.decode(buffer).to_dense((2, 2)))(buffer)
    assert dense.tolist() == [[0, 2.5], [0, -1]]
    assert_same_bits(jax.jit(optx.SparseGrad.encode)(optx.SparseGrad(indices, values)), buffer)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exact", "compact"])
def test_a_message_decodes_to_what_was_sent(name, dtype, x64):
    # Empty pages come first, last and in between, and entries sit on both sides of a page's edge.
    indices = np.int32([65_536, 131_071, 131_072, 400_000, 400_001, 2**30])
    values = np.array([1 + 2.0**-9, -3.4e38, 1e-30, 0, 70_000, -np.pi], dtype)
    wire, size = WIRES[name], 2**30 + 200_000

    @jax.jit
    def there_and_back(indices, values):
        sent = optx.SparseGrad(indices, wire.rounded(values, None))
        message = wire.encode(sent, (6,), size)
        return sent, message, wire.decode(message, (6,), size, values.dtype)

    sent, message, received = there_and_back(indices, values)
    assert_same_bits(received, sent)
    assert message.shape == (wire.words((6,), size, values.dtype),)
    assert_close(received.values, values, rtol=2.0**-8 if name == "compact" else 0, atol=0)


ONES = np.ones(4, np.float32)
HUGE = jax.ShapeDtypeStruct((2**16, 2**15), jnp.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optx.top_k_magnitude(ONES, 0), ValueError, "k must be from 1 to .* 4, got 0"),
        (lambda: optx.top_k_magnitude(ONES, 5), ValueError, "k must be from 1 to .* 4, got 5"),
        (lambda: optx.top_k_magnitude(ONES[:0], 1), ValueError, "not empty"),
        (lambda: optx.top_k_magnitude(ONES, 0.5), TypeError, "k must be a plain integer"),
        (lambda: jax.jit(optx.top_k_magnitude)(ONES, 1), TypeError, "must be static"),
        (lambda: optx.top_k_magnitude(np.arange(3), 1), TypeError, "real floating array, got int"),
        (lambda: optx.top_k_magnitude(ONES * 1j, 1), TypeError, "got complex"),
        (lambda: optx.top_k_magnitude(HUGE, 1), ValueError, "too many for int32 indices"),
        (lambda: optx.dgc_step(ONES, ONES, ONES, -1), ValueError, "dgc_step: k must be"),
        (lambda: optx.dgc_step(ONES, ONES[:1], ONES, 1), ValueError, "must have one shape"),
        (lambda: optx.dgc_step(ONES, ONES, ONES, 1, momentum=1), ValueError, r"in \[0, 1\)"),
        (lambda: optx.SparseGrad.decode(ONES[:3]), ValueError, "even length"),
        (lambda: optx.SparseGrad.decode(np.ones(4)), ValueError, "must be float32"),
        (lambda: optx.SparseGrad(ONES, ONES).encode(), ValueError, "integer indices"),
        (lambda: optx.SparseGrad([0], ONES).to_dense(4), ValueError, "of one shape"),
        (lambda: optx.SparseGrad([4], [1.0]).to_dense((2, 2)), ValueError, "index 4 is outside"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_encode_refuses_to_round_float64(x64):
    with pytest.raises(TypeError, match="would round float64"):
        optx.SparseGrad(jnp.arange(2), jnp.ones(2)).encode()
