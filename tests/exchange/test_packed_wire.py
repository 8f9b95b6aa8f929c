"""The packed wire format of `dgc`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx._exchange.wire import WIRES
from tests.helpers import assert_close, assert_same_bits, mostly_full
from tests.workers import AXIS, by_hand, collectives, gradients, zeros

WIRE = WIRES["packed"]


def read_by_hand(message, ks, size, width):
    """The format as the manual gives it, read one bit at a time."""
    message, k = np.asarray(message), sum(ks)
    levels = message[: 2 * len(ks)].view(np.float32).reshape(-1, 2)
    stream = np.unpackbits(message[2 * len(ks) :].view(np.uint8), bitorder="little").tolist()
    start = -(-(k + (size >> width)) // 32) * 32
    ones = [place for place in range(start) if stream[place]]
    indices, values = [], []
    for i, leaf in enumerate(np.repeat(range(len(ks)), ks)):
        *low, high, negative = stream[start + i * (width + 2) :][: width + 2]
        indices.append((ones[i] - i) * 2**width + sum(bit << n for n, bit in enumerate(low)))
        values.append(levels[leaf, high] * (-1) ** negative)
    return indices, values


def there_and_back(indices, values, ks, size):
    @jax.jit
    def run(indices, values):
        leaves = jnp.split(values, np.cumsum(ks)[:-1])
        rounded = jnp.concatenate(
            [WIRE.rounded(x, WIRE.levels(x[:, None], (len(x),))[:, 0]) for x in leaves]
        )
        message = WIRE.encode(sent := optx.SparseGrad(indices, rounded), ks, size)
        return sent, message, WIRE.decode(message, ks, size, values.dtype)

    sent, message, received = run(np.int32(indices), values)
    assert_same_bits(received, sent)
    assert message.shape == (WIRE.words(ks, size, values.dtype),)
    return sent, message


def test_a_message_is_laid_out_as_documented():
    rng, ks, size = np.random.default_rng(0), (7, 7, 40), 2000
    indices = np.sort(rng.choice(size, sum(ks), replace=False))
    sent, message = there_and_back(indices, rng.standard_normal(sum(ks), np.float32), ks, size)
    assert read_by_hand(message, ks, size, width=5) == (indices.tolist(), sent.values.tolist())


PLACES = {
    "all at the start": (range(100), 10_000),
    "all at the end": (range(9900, 10_000), 10_000),
    "every position": (range(64), 64),
    "one entry": ([31], 32),
    "one entry in the largest vector": ([2**31 - 33], 2**31 - 32),
    "both ends of the largest vector": ([0, 1, 2**30, 2**31 - 34, 2**31 - 33], 2**31 - 32),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("dtype", mostly_full([np.float32, np.float64], [np.float32]))
def test_decoding_is_the_exact_inverse(name, dtype, x64):
    indices, size = PLACES[name]
    values = np.random.default_rng(0).standard_normal(len(indices)).astype(dtype)
    there_and_back(indices, values, (len(indices),), size)


HUGE = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, -3, 10, -12, 2, -2], [2, -2, 11, -11, 2, -2]),
        ([0, 0, 0, 0, 5, 0], [0, 0, 0, 0, 5, 0]),
        ([0, 1, -2, 0, 9, 0], [0, 0, 0, 0, 9, 0]),  # An unused row of an embedding must not move.
        ([0, -0.0, 0, 0, 0, 0], [0, -0.0, 0, 0, 0, 0]),
        ([0.1, -0.1, 0.1, 0.1, 0.1, 0.1], [0.1, -0.1, 0.1, 0.1, 0.1, 0.1]),
        ([HUGE, -HUGE, HUGE, HUGE, HUGE, HUGE], [HUGE, -HUGE, HUGE, HUGE, HUGE, HUGE]),
        ([1e-30, 3e-30, 2e-30, 2e30, -4e30, 3e30], [2e-30] * 3 + [3e30, -3e30, 3e30]),
    ],
)
def test_values_go_to_the_nearer_of_two_fitted_magnitudes(values, expected):
    values, expected = np.float32(values), np.float32(expected)
    sent, _ = there_and_back(range(6), values, (6,), 32)
    assert_close(sent.values, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("density", [0.01, 0.02, 1 / 32, 0.05])
@pytest.mark.parametrize("shapes", [[(4096,)], [(128, 128)] * 3, [(50257, 768), (768, 768)]])
def test_an_entry_takes_at_most_14_bits(shapes, density):
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    traffic = optx.dgc_traffic(params, 2, sparsity=1 - density, min_size=4096, wire="packed")
    assert traffic.payload / sum(round(density * x.size) for x in params) <= 1.75


@pytest.mark.full
@pytest.mark.parametrize("sparsity", [0.97, 0.7])
def test_workers_get_the_mean_of_two_bit_values_in_the_bytes_that_are_counted(sparsity):
    settings = {"sparsity": (sparsity,), "min_size": 100, "wire": "packed"}
    state, update = by_hand(optx.dgc(momentum=0, axis_name=AXIS, **settings), zeros(), 3)
    (grads,) = gradients(1, 3)
    grads["x"] *= 1000
    mean, after = jax.device_get(update(grads, state))
    for name in "wx":
        own = grads[name].reshape(3, -1)
        sent = own - np.reshape(after.v[name], own.shape)
        assert_close(mean[name].ravel(), sent.mean(0), atol=1e-6 * abs(own).max())
        for before, values in zip(own, sent, strict=True):
            top = np.sort(np.argsort(-abs(before))[: round(1050 * (1 - sparsity))])
            assert np.flatnonzero(values).tolist() == top.tolist()
            assert len(set(np.round(abs(values[top]) / abs(values).max(), 4))) == 2
            assert np.linalg.norm((before - values)[top]) < 0.2 * np.linalg.norm(before[top])
    traffic = optx.dgc_traffic(zeros(), 3, **settings)
    found = sorted(collectives(update.lower(grads, state)))
    assert found == [("all-gather", 3 * traffic.payload), ("all-reduce", 4 * 5)]


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_without_a_guard_a_bad_value_shows_and_does_not_stay(bad):
    tx, grads = optx.dgc(momentum=0, sparsity=(0.9,), min_size=1, wire="packed"), np.ones(40, "f")
    grads[7] = bad
    updates, state = jax.jit(tx.update)(grads, tx.init(grads))
    assert not np.isfinite(updates[7])
    assert np.isfinite(state.v).all()
