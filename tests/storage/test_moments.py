"""Moments in bfloat16 and int8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp
from tests import reference
from tests.helpers import assert_close, assert_no_update, assert_same_bits, run, step_fn

FORMATS = ["bfloat16", "int8"]
# Shapes, and the axis and the edges of their blocks, worked out by hand from the documented rule.
LAYOUTS = {
    (64, 256): (1, [0, 64, 128, 192]),
    (50, 192): (1, [0, 96]),
    (16, 257): (1, [0, 86, 172]),
    (10, 524): (1, [0, 66, 131, 197, 262, 328, 393, 459]),
    (512, 9): (0, range(0, 512, 64)),
    (4099,): (0, range(0, 4099, 125)),
    (3, 40, 37): (1, [0]),
}


def decode(stored):
    """A stored moment in float64, read as the manual says."""
    if not hasattr(stored, "codes"):
        return np.asarray(stored).astype(float)
    codes = np.asarray(stored.codes, float)
    level = np.sign(codes) * (codes / np.iinfo(stored.codes.dtype).max) ** 4
    return spread(stored.scale, codes.shape) * level


def spread(values, shape):
    axis, edges = LAYOUTS[shape]
    return np.repeat(np.asarray(values, float), np.diff([*edges, shape[axis]]), axis)


def stored_as_is(state_dtype, x, count=0):
    """With both betas at 0, the moments are the gradient and its square, encoded."""
    tx = optx.scale_by_adam(b1=0, b2=0, state_dtype=state_dtype)
    return tx.update(x, tx.init(x)._replace(count=jnp.int32(count)))[1]


def scan(tx, state, gradients):
    return jax.lax.scan(lambda state, g: tx.update(g, state)[::-1], state, gradients)


def awkward(shape, dtype=np.float32):
    """Normal values, with zeros, outliers and tiny values among them, and a stretch of zeros."""
    rng = np.random.default_rng(0)
    size = rng.choice([0, 1e-12, 1e-3, 1, 1e4], shape, p=[0.1, 0.1, 0.1, 0.695, 0.005])
    x = (size * rng.normal(size=shape)).astype(dtype)
    x.flat[: x.size // 3] = 0
    return x


@pytest.mark.parametrize("shape", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.sweep
def test_int8_round_trip_is_within_one_level(shape, dtype):
    x = awkward(shape, dtype)
    state, x = stored_as_is("int8", x), x.astype(float)
    axis, edges = LAYOUTS[shape]
    peaks = np.maximum.reduceat(abs(x), list(edges), axis)
    assert_close((state.mu.scale, state.nu.scale), (peaks, peaks**2), atol=0)
    peak, mu, nu = spread(peaks, shape), decode(state.mu), decode(state.nu)
    assert (abs(abs(mu) ** 0.25 - abs(x) ** 0.25) <= 1.001 * peak**0.25 / 127).all()
    assert (mu * x >= 0).all()
    floored = np.where(x == 0, 0, np.maximum(np.sqrt(abs(x)), 4 * np.sqrt(peak) / 255))
    assert (abs(nu**0.25 - floored) <= 1.001 * np.sqrt(peak) / 255).all()
    assert ((nu == 0) == (x == 0)).all()
    assert not mu[x == 0].any()


@pytest.mark.parametrize("shape", [(), (7,), (16, 257)])
def test_bfloat16_round_trip_is_within_one_ulp(shape):
    x = awkward((16, 257)).flat[-max(int(np.prod(shape)), 1) :].reshape(shape)
    state = stored_as_is(jnp.bfloat16, x)
    assert state.mu.dtype == state.nu.dtype == jnp.bfloat16
    assert_close((state.mu, state.nu), (x, x.astype(float) ** 2), rtol=2**-7, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("state_dtype", FORMATS)
def test_rounding_is_unbiased_at_every_position(state_dtype):
    rng = np.random.default_rng(0)
    x = (rng.uniform(0.01, 1, (64, 256)) * rng.choice([-1, 1], (64, 256))).astype(np.float32)
    states = [stored_as_is(state_dtype, x, count) for count in range(400)]
    for moment, true in [("mu", x), ("nu", x**2)]:
        draws = np.array([decode(getattr(state, moment)) for state in states])
        gap = np.ptp(draws, axis=0)
        rounded = gap > 0
        assert rounded.mean() > 0.9
        error = ((draws.mean(0) - true) * np.sign(true))[rounded] / gap[rounded]
        # A draw's deviation is half a gap at most, so that of a mean of 400 is 0.025.
        assert abs(error).max() < 5.5 * 0.025
        assert abs(error.mean()) < 4 * 0.025 / np.sqrt(error.size)


def test_noise_differs_between_leaves_positions_and_moments():
    x = jnp.full((64, 256), 1 + 2.0**-8)  # Halfway between two bfloat16 values.
    state = stored_as_is("bfloat16", [x, x])
    a, b = (decode(mu) > 1 for mu in state.mu)
    nu = decode(state.nu[0])
    for first, second in [(a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]), (a, nu > nu.min())]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.04


@pytest.mark.full
@pytest.mark.parametrize("state_dtype", FORMATS)
def test_second_moment_rises_and_decays(state_dtype):
    # The second half is below its blocks' peaks, so its codes must do the work and not the scale.
    g = np.ones((64, 256), np.float32)
    g[32:, ::64] = 3
    tx = optx.scale_by_adam(state_dtype=state_dtype)
    state, _ = scan(tx, tx.init(g), np.broadcast_to(g, (1000, *g.shape)))
    halves = lambda state: list((decode(state.nu) / g**2).reshape(2, -1).mean(1))
    assert_close(halves(state), [0.632] * 2, rtol=0.005)
    shrunk = np.where(g == 3, 3, np.float32(0.1))
    state, _ = scan(tx, state, np.broadcast_to(shrunk, (1000, *g.shape)))
    later = (decode(state.nu) * (g == 1)).reshape(2, -1).sum(1) / (g == 1).reshape(2, -1).sum(1)
    assert_close(later, [0.632 * 0.368 + 0.01 * 0.632] * 2, rtol=0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("outlier", [1e2, 1e3, 1e4, 1e8])
def test_an_outlier_does_not_blow_up_its_neighbours(outlier):
    gradients = np.random.default_rng(0).normal(size=(100, 64, 256)).astype(np.float32)
    gradients[:50, :, ::64] = outlier
    tx = optx.scale_by_adam(state_dtype="int8")
    _, updates = scan(tx, tx.init(gradients[0]), gradients)
    assert abs(updates).max() < 2.5  # With float32 state it is a little over 1.


@pytest.mark.sweep
@pytest.mark.parametrize(("state_dtype", "tolerance"), [("bfloat16", 0.02), ("int8", 0.1)])
@pytest.mark.parametrize(
    ("factory", "settings", "implied"),
    [
        (optx.adam, {"amsgrad": True, "weight_decay": 0.1}, {}),
        (optx.nadamw, {"momentum_decay": 0.01, "weight_decay": 0.1}, {"decoupled": True}),
    ],
)
def test_the_path_follows_the_reference(state_dtype, tolerance, factory, settings, implied):
    start, *gradients = np.random.default_rng(0).normal(size=(51, 16, 257)).astype(np.float32)
    tx = optx.chain(amp.static_loss_scale(8), factory(0.01, state_dtype=state_dtype, **settings))
    end, _ = run(tx, start, [8 * g for g in gradients])
    expected = reference.adaptive(start.astype(float), gradients, 0.01, **settings, **implied)
    assert np.linalg.norm(end - expected) < tolerance * np.linalg.norm(expected - start)


@pytest.mark.full
@pytest.mark.parametrize(("state_dtype", "extra_bits"), [("bfloat16", 16), ("int8", 8)])
def test_in_groups_under_accumulate_bad_steps_leave_no_trace(state_dtype, extra_bits):
    adam = optx.adamw(0.01, state_dtype=state_dtype, amsgrad=True)
    groups = optx.partition({0: adam, 1: optx.nadam(state_dtype=state_dtype)}, [0, 1, 1])
    tx = amp.master_weights(optx.chain(optx.accumulate(groups, 2)), extra_bits=extra_bits)
    rng = np.random.default_rng(0)
    draw = lambda: [jnp.bfloat16(rng.normal(size=s)) for s in [(16, 257), (64, 64), (3,)]]
    start, gradients = draw(), [draw() for _ in range(5)]
    bad = [*gradients[0][:2], jnp.full(3, np.nan, jnp.bfloat16)]
    params, state = run(tx, start, gradients)
    assert all((new != old).any() for new, old in zip(params, start, strict=True))
    again, faulty = run(tx, start, [x for good in gradients for x in (good, bad)])
    assert_same_bits((again, faulty.inner), (params, state.inner))
    assert_no_update(tx.update(bad, state, params)[0])

    halfway = jax.tree.map(np.array, run(tx, start, gradients[:3]))
    assert_same_bits(run(tx, halfway[0], gradients[3:], halfway[1]), (params, state))


@pytest.mark.parametrize("state_dtype", FORMATS)
def test_float64_gradients_beyond_float32_do_no_lasting_harm(state_dtype, x64):
    tx, params = optx.chain(optx.adam(state_dtype=state_dtype)), jnp.zeros((64, 64))
    _, state = jax.eval_shape(step_fn(tx), params, tx.init(params), params)
    assert all(x.dtype.itemsize < 8 or not x.shape for x in jax.tree.leaves(state))
    params, state = run(tx, params, [params + 1e60, params + 1])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert (params < -1e-3).all()


@pytest.mark.parametrize("state_dtype", FORMATS)
def test_nor_do_they_to_muons_momentum(state_dtype, x64):
    tx, params = optx.chain(optx.muon(0.1, state_dtype=state_dtype)), jnp.zeros((64, 64))
    params, state = run(tx, params, [1e60 * jnp.eye(64), jnp.eye(64)])
    assert all(x.dtype.itemsize < 8 for x in jax.tree.leaves(state.inner[0].mu))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert (params.diagonal() < -0.1).all()


@pytest.mark.full
def test_rare_tokens_of_an_output_layer_learn_under_the_remedy_that_the_manual_gives():
    """A softmax layer's gradients, where every second token is 1000 times rarer."""
    rng, odds = np.random.default_rng(0), np.tile([1e-3, 1], 512) / 512.512
    hidden = rng.normal(0.3, 1, size=(100, 256, 8))
    errors = odds - np.eye(1024)[rng.choice(1024, (100, 256), p=odds)]
    gradients = np.float32(np.einsum("tbh,tbv->thv", hidden, errors) / 256)

    def moved(state_dtype):
        tx = optx.adam(state_dtype=state_dtype)
        return np.median(abs(scan(tx, tx.init(gradients[0]), gradients)[1].sum(0)[:, ::2]))

    assert_close(moved("bfloat16"), moved(None), rtol=0.01)
    assert moved("int8") < moved(None) / 3  # The limit that the manual warns of.


def test_an_unguarded_nan_is_not_hidden():
    assert np.isnan(decode(stored_as_is("bfloat16", np.uint32(0x7FFFFFFF).view("f4")).mu))
    assert np.isnan(decode(stored_as_is("int8", jnp.full((64, 256), np.nan)).mu)).all()


def test_small_leaves_stay_float32_under_int8():
    small, large = optx.adam(state_dtype=np.int8).init([jnp.ones(4095), jnp.ones(4096)]).mu
    assert (small.dtype, large.codes.dtype, large.scale.shape) == (jnp.float32, jnp.int8, (64,))


@pytest.mark.parametrize("state_dtype", ["float16", jnp.uint8, "int4", "nonsense", 8, float])
def test_another_dtype_is_refused(state_dtype):
    with pytest.raises(ValueError, match=r"nadam: state_dtype must be .*'int8', got "):
        optx.nadam(state_dtype=state_dtype)


@pytest.mark.parametrize("made", ["float32", *FORMATS])
@pytest.mark.parametrize("used", ["float32", *FORMATS])
def test_a_state_is_taken_only_in_its_own_format(made, used):
    x = {"w": jnp.ones((64, 64))}
    update = lambda: optx.adam(state_dtype=used).update(x, optx.adam(state_dtype=made).init(x))
    if made == used:
        assert_close(update()[0]["w"], -1e-3, rtol=0.02)
    else:
        kind = {"float32": "float32", "bfloat16": "bfloat16", "int8": "a BlockMoment"}
        with pytest.raises(
            ValueError, match=rf"mu\['w'\] is {kind[made]}.* give {kind[used]}.*state_dtype"
        ):
            update()
