"""`chain(shard_axes=...)`, in a `shard_map` that splits the parameters by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optx
from optx import amp
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, mostly_full, step_fn
from tests.training.meshes import draw, grid

AXES = "data", "model"
SPECS = {"b": P(), "v": P("model"), "w": P(AXES)}
SHAPES = {"b": (8,), "v": (8, 4), "w": (512, 64)}  # Each shard of "w" is large enough for int8.


def tree(seed, dtype=np.float32):
    return {
        name: draw(seed, *shape).astype(dtype if name == "w" else "f")
        for name, shape in SHAPES.items()
    }


def trained(tx, params, history, then=lambda state: ()):
    state = tx.init(params)
    for grads in history:
        params, state = step_fn(tx)(params, state, grads)
    return params, optx.report(state), then(state)


def by_hand(
    tx, params, history, specs=SPECS, then=lambda state: (), then_specs=SPECS["b"], **options
):
    run = lambda params, history: trained(tx, params, history, then)
    ins, outs = (specs, [specs] * len(history)), (specs, P(), then_specs)
    mapped = jax.shard_map(run, mesh=grid(2, 4), in_specs=ins, out_specs=outs, **options)
    return jax.jit(mapped)(params, history)


WHOLE = [name for name in catalog.TRANSFORMS if "dgc" not in name]


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(WHOLE, ["dynamic_loss_scale", "clip_by_norm"]))
def test_every_transform_steps_as_on_whole_leaves(name):
    dtype = jnp.bfloat16 if name.startswith("master") else np.float32
    start, history = tree(0, dtype), [tree(seed, dtype) for seed in (1, 2, 3)]
    history[1]["w"][-1, -1] = np.nan
    build = lambda axes: optx.chain(catalog.TRANSFORMS[name], shard_axes=axes)
    actual, report, _ = by_hand(build(AXES), start, history)
    expected, whole, _ = jax.jit(trained, static_argnums=0)(build(()), start, history)
    assert_close(report, whole, rtol=1e-5)
    assert report.skipped == 1
    for key in start:
        a, b, c = (np.asarray(own[key], float) for own in (actual, expected, start))
        noisy = name in catalog.EVIDENCE  # Each shard rounds with noise of its own.
        assert np.linalg.norm(a - b) <= (0.1 if noisy else 1e-4) * np.linalg.norm(b - c)


def test_a_nan_in_one_of_eight_unchecked_shards_skips_all():
    grads = np.ones(16, "f")
    grads[5] = np.nan
    tx = optx.chain(optx.clip_by_global_norm(2.0), optx.sgd(1.0), shard_axes=AXES)
    params, report, _ = by_hand(
        tx, np.zeros(16, "f"), [grads, np.ones(16, "f")], P(AXES), check_vma=False
    )
    assert_close(params, np.full(16, -0.5))
    assert (report.skipped, report.grad_norm) == (1, 4)


@pytest.mark.lenient
def test_norms_count_a_replicated_leaf_once_even_behind_another_librarys_wrapper():
    hidden = optax.inject_hyperparams(optx.clip_by_global_norm)(1.0)
    tx = optx.chain(optx.scale(2), optx.record_norms("n", per_leaf=True), hidden, shard_axes=AXES)
    grads = {"b": np.full(8, 10, "f"), "v": np.ones((8, 4), "f"), "w": np.zeros((512, 64), "f")}
    zeros = jax.tree.map(np.zeros_like, grads)
    params, _, found = by_hand(tx, zeros, [grads], then=lambda state: optx.metrics(tx, state))
    assert_close(
        [found["grad_norm"], found["n/b"], found["n/v"]], np.sqrt([832, 3200, 128]).tolist()
    )
    assert_close(params, jax.tree.map(lambda g: g / 832**0.5, grads))


def test_a_veto_or_a_bad_update_on_one_shard_skips_all():
    gate, invert = (
        optx.skip_if(lambda norm, loss: loss > 5),
        lambda g, state, params: (1 / g, state),
    )
    stages = gate, optx.skip_spikes(on="loss"), optx.GradientTransformation(lambda _: (), invert)
    tx = optx.chain(*stages, check_updates=True, shard_axes=AXES)

    @jax.jit
    @jax.shard_map(mesh=grid(2, 4), in_specs=P(AXES), out_specs=(P(AXES), P()))
    def step(grads, losses):
        updates, state = tx.update(grads, tx.init(grads), loss=losses[0])
        return updates, optx.report(state).skipped

    ones, eighth = np.ones(8, "f"), np.eye(8, dtype="f")[7]
    assert_same_bits(step(ones, ones), (ones, np.int32(0)))
    for args in (ones, 9 * eighth), (1 - eighth, ones):
        assert_same_bits(step(*args), (-np.zeros(8, "f"), np.int32(1)))


ROUNDED = {
    "state_dtype": (optx.adam(state_dtype="bfloat16"), lambda state: state.mu),
    "compact": (optx.compact(optx.trace(0.9), trace="bfloat16"), lambda state: state.inner.trace),
    "extra_bits": (amp.master_weights(optx.sgd(1e-3), extra_bits=8), lambda state: state.master),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_shards_round_with_their_own_noise_and_replicas_with_the_same(name):
    inner, stored = ROUNDED[name]
    tx = optx.chain(optx.scale(1 / 3), inner, shard_axes=AXES)
    ones = np.ones(1024, jnp.bfloat16)
    _, _, rows = by_hand(tx, ones, [ones], P("model"), lambda s: stored(s.inner[1])[None], P(AXES))
    rows = [row.tobytes() for row in np.asarray(rows)]
    assert len(set(rows)) == 4
    assert rows[:4] == rows[4:]


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optx.chain(shard_axes=0), "names of mesh axes"),
        (lambda: trained(optx.chain(shard_axes="x"), 0.0, [1.0]), "'x', which is unbound"),
        (lambda: optx.chain(optx.dgc(axis_name="x"), shard_axes="x"), "an axis of its own"),
        (
            lambda: by_hand(
                optx.chain(optax.chain(optx.chain(shard_axes=AXES)), shard_axes=()),
                tree(0),
                [tree(1)],
            ),
            "hides shard_axes",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
