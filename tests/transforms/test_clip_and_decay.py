import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests.helpers import HALF, assert_close, first_update, random_tree, run

NORM_CLIPS = [optx.clip_by_global_norm, optx.clip_by_norm]


@pytest.mark.parametrize("clip", NORM_CLIPS)
@pytest.mark.parametrize("wrap", [optx.chain, lambda tx: tx])
def test_norm_clips_at_the_extremes(clip, wrap):
    clipped = lambda limit, *g: first_update(wrap(clip(limit)), jnp.array(g, jnp.float16))
    assert_close(clipped(1, 3000, 4000), [0.6, 0.8])
    assert clipped(1, 0, 0).tolist() == [0, 0]
    assert clipped(np.inf, 3, 4).tolist() == clipped(6, 3, 4).tolist() == [3, 4]


@pytest.mark.parametrize("clip", NORM_CLIPS)
@pytest.mark.parametrize("scale", [1024, 2.0**-100])
def test_a_clip_sees_true_gradients(clip, scale):
    tx = optx.chain(amp.static_loss_scale(scale), clip(1))
    assert_close(first_update(tx, scale * jnp.array([3.0, 4.0])), [0.6, 0.8])
    assert_close(first_update(tx, scale * jnp.array([0.3, 0.4])), [0.3, 0.4])


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (optx.scale(0.1), [0.3, 0.4]),
        (optx.clip_by_value(-3, 3), [0.5**0.5] * 2),
        (optx.clip_by_global_norm(2), [0.6, 0.8]),
        (optx.add_decayed_weights(1), [0.6, 0.8]),
    ],
)
def test_a_later_clip_does_not_use_the_guards_norm(before, expected):
    tx = optx.chain(before, optx.clip_by_global_norm(1))
    assert_close(first_update(tx, jnp.array([3.0, 4.0])), expected)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [jnp.float32, *HALF])
def test_the_norm_of_large_odd_and_repeated_shapes(dtype):
    rng = np.random.default_rng(0)
    shapes = [(5,), (131, 257), (), (5,), (2**15,), (2, 3), (5,)]
    grads = [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]
    norm = np.linalg.norm(np.concatenate([np.asarray(g).astype(float).ravel() for g in grads]))
    tx = optx.chain(optx.clip_by_global_norm(1))
    update = jax.jit(tx.update)
    updates, state = update(grads, tx.init(grads))
    assert_close(optx.report(state).grad_norm, norm)
    assert_close(updates, [np.asarray(g).astype(float) / norm for g in grads])
    for i in range(len(grads)):
        bad = [*grads[:i], grads[i].at[(-1,) * grads[i].ndim].set(np.inf), *grads[i + 1 :]]
        text = optx.explain(update(bad, state)[1], grads)
        assert [line for line in text.splitlines() if line[0] == " "] == [
            f"  [{i}]: inf or too large"
        ]
    slope = jax.grad(lambda g: optx.report(tx.update(g, state)[1]).grad_norm)(grads)
    assert_close(slope, updates, rtol=1e-2)


@pytest.mark.parametrize(
    "mask", [{"w": True, "b": False}, lambda p: {k: v.ndim > 1 for k, v in p.items()}]
)
@pytest.mark.parametrize("factory", [optx.adamw, optx.nadamw])
def test_a_mask_spares_leaves_from_decay(factory, mask):
    params = random_tree()
    zeros = jax.tree.map(jnp.zeros_like, params)
    updates = first_update(factory(1, weight_decay=0.5, mask=mask), zeros, params)
    assert_close(updates, {"w": -0.5 * params["w"], "b": zeros["b"]})


def test_decay_follows_a_schedule():
    tx = optx.chain(optx.add_decayed_weights(lambda t: t + 1), optx.sgd(0.25))
    assert run(tx, jnp.float32(8), [jnp.zeros(())] * 2)[0] == 8 * 0.75 * 0.5


DECAY = optx.add_decayed_weights(0.02)


@pytest.mark.lenient
@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optx.adam(0.01), DECAY),
        optx.chain(optax.adam(0.01), DECAY),
        optx.chain(optx.adam(0.01), DECAY, optx.scale(lambda count: 0.5), optax.zero_nans()),
        optx.chain(optax.masked(optx.chain(optx.adam(0.01), DECAY), True)),
        optx.chain(optx.scale_by_adam(), optx.scale(-0.01), DECAY, optx.scale(0.5)),
        optx.chain(optx.sgd(0.01), optx.chain(DECAY, optx.clip_by_global_norm(1.0))),
        optx.partition({0: optx.adam(0.01), 1: DECAY}, 1),
    ],
)
def test_a_decay_that_would_make_the_weights_grow_is_refused(tx):
    with pytest.raises(ValueError, match=r"no learning rate follows it.*would grow.*adamw"):
        first_update(tx, 0.0, 1.0)


@pytest.mark.lenient
@pytest.mark.parametrize(
    "tx",
    [
        optx.chain(optx.scale(-1), DECAY, optx.sgd(1.0)),  # This maximizes.
        optx.chain(optx.scale(-1), DECAY, optax.sgd(1.0)),
        optx.chain(optx.chain(optax.clip(1.0), DECAY), optax.sgd(1.0)),
        optx.chain(optax.masked(optx.chain(optax.clip(1.0), DECAY), True), optx.scale(-1)),
        optax.chain(optx.chain(optx.clip_by_norm(1.0), DECAY), optax.sgd(1.0)),
    ],
)
def test_a_decay_with_a_rate_anywhere_after_it_shrinks_them(tx):
    assert first_update(tx, 0.0, 1.0) == pytest.approx(-0.02)


@pytest.mark.parametrize(("low", "expected"), [(-1, [1, 0, -1]), (1, [-1, -1, -1]), (2, [0, 0, 0])])
def test_a_step_is_skipped_if_traced_bounds_are_reversed(low, expected):
    grads = jnp.array([-3.0, 0.0, 3.0])
    tx = optx.chain(optx.clip_by_value(jnp.float32(low), jnp.float32(1)), optx.sgd(1.0))
    assert tx.update(grads, tx.init(grads))[0].tolist() == expected
