"""The number of workers changes no result: one worker against four, and against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optx
from optx import amp
from tests import catalog
from tests.helpers import assert_close, mostly_full
from tests.workers import AXIS, mesh_of

pytestmark = pytest.mark.lenient
tokens = lambda batch: batch["mask"].sum()


def batch(seed):
    rng = np.random.default_rng(seed)
    mask = np.float32(rng.random(16) < 0.3 * (1 + seed % 3))
    mask[:4], mask[-1] = 0, 1  # The first of four workers has no token.
    return {"x": rng.standard_normal((16, 64), np.float32), "mask": mask}


def errors(params, x):
    return jnp.tanh(x @ params["w"].astype("f") / 8).mean(1) + jnp.sum(params["b"] ** 2)


def own_mean(params, batch, total=lambda x: x):
    return jnp.sum(errors(params, batch["x"]) * batch["mask"]) / tokens(batch)


def whole_mean(params, batch, total=lambda x: lax.psum(x, AXIS)):
    return total(jnp.sum(errors(params, batch["x"]) * batch["mask"])) / total(tokens(batch))


def normalized(params, batch, total=lambda x: lax.psum(x, AXIS)):
    """As with BatchNorm, every row's loss depends on all rows, even on those without a token."""
    own = errors(params, batch["x"])
    centered = own - total(own.sum()) / 16
    return jnp.sum(jnp.exp(centered) * batch["mask"]) / jnp.maximum(tokens(batch), 1)


def looped(params, batch, total=lambda x: lax.psum(x, AXIS)):
    """A loop that starts from a constant makes the step run without JAX's types."""
    step = lambda carry, _: (carry + whole_mean(params, batch, total) + 0 * tokens(batch), None)
    return lax.scan(step, 0.0, length=2)[0]


def trained(loss_fn, tx, params, batches, workers, **options):
    init, step = optx.data_parallel(loss_fn, tx, mesh_of(workers), **options)
    state = init(params)
    for own in batches:
        params, state, loss = step(params, state, own)
    return jax.device_get((params, state, loss))


@pytest.mark.parametrize("name", mostly_full([n for n in catalog.TRANSFORMS if "dgc" not in n], []))
def test_every_transform(name):
    tx, start, batches = catalog.TRANSFORMS[name], catalog.tree(name), list(map(batch, range(4)))
    one, four = (trained(normalized, tx, start, batches, n, batch_weight=tokens) for n in (1, 4))
    assert_close(optx.report(four[1]), optx.report(one[1]), 1e-3)
    wide = lambda tree: np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
    # A gradient in bfloat16 is rounded on each worker, and compact state is rounded at random.
    # Lion takes a whole step by the sign of a gradient that is zero but for rounding.
    limit = 0.05 if name in {*catalog.EVIDENCE, "lion"} else 1e-3
    moved = np.linalg.norm(wide(one[0]) - wide(start))
    assert np.linalg.norm(wide(four[0]) - wide(one[0])) < limit * moved


@pytest.mark.full
@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (whole_mean, {}),
        (whole_mean, {"batch_weight": tokens}),
        (normalized, {"batch_weight": tokens}),
        (looped, {}),
        (own_mean, {"batch_weight": tokens, "micro_batches": 2}),
    ],
)
def test_collectives_in_the_loss(loss_fn, options):
    start, tx = catalog.tree("sgd"), optx.chain(amp.static_loss_scale(8), optx.sgd(1.0))
    loss, grads = jax.value_and_grad(loss_fn)(start, batch(0), lambda x: x)
    params, _, actual = trained(loss_fn, tx, start, [batch(0)], 4, **options)
    assert_close(actual, loss)
    assert_close(jax.tree.map(np.subtract, start, params), grads, 1e-4, 3e-7)


@pytest.mark.parametrize("head", [[], [optx.dgc(momentum=0, axis_name=AXIS)]], ids=len)
def test_a_pmean_of_the_loss(head):
    loss_fn, tx = lambda w, x: lax.pmean(jnp.mean(w * x), AXIS), optx.chain(*head, optx.sgd(1.0))
    assert trained(loss_fn, tx, 0.0, [np.arange(8.0)], 4)[0] == -3.5


@pytest.mark.parametrize("workers", [1, 4])
def test_a_gate_sees_the_whole_batchs_weight(workers):
    tx = optx.chain(optx.skip_if(lambda norm, batch_weight: batch_weight != 16), optx.sgd(1.0))
    ones = [np.ones(16, "f")]
    assert trained(lambda w, x: w * x.mean(), tx, 0.0, ones, workers, batch_weight=len)[0] == -1


def test_an_open_window_goes_on_with_another_number_of_workers():
    loss_fn, tx = lambda w, x: jnp.mean(w * x), optx.accumulate(optx.sgd(1.0), 2)
    w, state, _ = trained(loss_fn, tx, 0.0, [np.full(4, 10.0)], 4, batch_weight=len)
    init, step = optx.data_parallel(loss_fn, tx, mesh_of(1), batch_weight=len)
    assert step(w, optx.convert_state(state, init, w), np.zeros(4))[0] == -5


@pytest.mark.full
def test_a_window_that_another_library_wraps_is_weighted_too():
    tx = optax.inject_hyperparams(lambda rate: optx.accumulate(optx.sgd(rate), 2))(1.0)
    loss_fn = lambda w, b: jnp.sum(w * b["x"] * b["mask"]) / tokens(b)
    first = {"x": np.full(12, 10.0), "mask": np.arange(12) < 1}
    second = {"x": np.zeros(12), "mask": np.arange(12) < 9}
    assert_close(trained(loss_fn, tx, 0.0, [first, second], 4, batch_weight=tokens)[0], -1)


@pytest.mark.parametrize("other", [optx.chain(amp.static_loss_scale(1024)), optax.sgd(1.0)])
def test_loss_scales_in_the_groups_of_optax_are_refused(other):
    tx = optax.partition({0: optx.chain(amp.static_loss_scale(1024)), 1: other}, [0, 1])
    with pytest.raises(ValueError, match=r"hides a loss scale.*head of the outermost optx.chain"):
        trained(lambda w, x: sum(w), tx, [0.0, 0.0], [np.ones(4)], 4)


@pytest.mark.full
def test_a_chain_that_optax_injects_into_keeps_its_loss_scale_and_its_guard():
    build = lambda learning_rate: optx.chain(amp.static_loss_scale(1024), optx.sgd(learning_rate))
    init, step = optx.data_parallel(
        lambda w, x: w * x.mean(), optax.inject_hyperparams(build)(0.5), mesh_of(4)
    )
    w, state, _ = step(*step(0.0, init(0.0), np.full(4, np.nan))[:2], np.ones(4))
    assert (w, optx.metrics(init, state)["skipped"]) == (-0.5, 1)


def with_a_perturbation(w, x):
    """An adversarial loss, which takes a gradient by a value that it has made itself."""
    errors = lambda shift: jnp.sum(jnp.tanh((x + shift) @ w) ** 2)
    return errors(jax.grad(errors)(jnp.zeros(x.shape))) / len(x)


def with_a_dummy_scale(w, x):
    each = jax.vmap(lambda row: jax.grad(lambda scale: jnp.sin(scale * row @ w))(1.0))(x)
    return jnp.mean(each**2)


@jax.custom_vjp
def frozen_layer(x, weight):
    return x @ weight


frozen_layer.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, y: (y @ kept[1].T, kept[0].T @ y))


@pytest.mark.parametrize(
    "loss_fn",
    [
        with_a_perturbation,
        with_a_dummy_scale,
        lambda w, x: jnp.mean(frozen_layer(x * w, jnp.eye(3)) ** 2),
    ],
)
def test_derivatives_within_the_loss(loss_fn):
    w, x = jnp.arange(3.0) / 4, np.random.default_rng(0).standard_normal((8, 3), np.float32)
    loss, grad = jax.value_and_grad(loss_fn)(w, x)
    after, _, actual = trained(loss_fn, optx.sgd(1.0), w, [x], 4)
    assert_close((actual, after), (loss, w - grad), 1e-4, 1e-6)


@pytest.mark.parametrize("compile", [jax.jit, amp.auto_cast])
def test_a_worker_with_only_padding_is_left_out_of_a_pmean(compile):
    mean = lambda w, b: jnp.sum(w * b["x"] * b["mask"]) / tokens(b)
    loss_fn = compile(lambda w, b: lax.pmean(mean(w, b), AXIS))
    padded = {"x": np.float32([7, 1, 2, 6]), "mask": np.float32([0, 1, 1, 1])}
    w, state, loss = trained(loss_fn, optx.sgd(1.0), 1.0, [padded], 4, batch_weight=tokens)
    assert_close((w, loss, optx.report(state).skipped), (-2, 3, 0))
    padded["x"][1] = np.nan  # A NaN of a worker that has examples is a real fault.
    _, state, _ = trained(loss_fn, optx.sgd(1.0), 1.0, [padded], 4, batch_weight=tokens)
    assert optx.report(state).skipped == 1
