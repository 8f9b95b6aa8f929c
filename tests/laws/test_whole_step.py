"""`train_step` equals the step that a user would write by hand, for every transform."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp
from tests import catalog
from tests.helpers import assert_close, mostly_full
from tests.workers import AXIS, mesh_of

pytestmark = pytest.mark.lenient
CASES = list(itertools.product(catalog.TRANSFORMS, [1, 4], [1, 2]))
QUICK = [("dynamic_loss_scale", 4, 2), ("master_weights_8", 1, 2), ("accumulate", 4, 1)]


def loss_fn(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"].astype("f") / 8 + 1) ** 2) + jnp.sum(params["b"] ** 2)


def by_hand(tx, params, batches):
    @jax.jit
    def step(params, state, x):
        loss, grads = amp.value_and_grad(loss_fn, state)(params, x)
        updates, state = tx.update(grads, state, params, loss=loss)
        return optx.apply_updates(params, updates), state, loss

    state = tx.init(params)
    for x in batches:
        params, state, loss = step(params, state, x)
    return params, state, loss


@pytest.mark.parametrize("case", mostly_full(CASES, QUICK), ids=str)
@pytest.mark.unsampled
def test_it_equals_the_step_by_hand(case):
    name, devices, parts = case
    tx, start = catalog.TRANSFORMS[name], catalog.tree(name)
    tx = optx.chain(tx, optx.sgd(0.1)) if "decayed" in name else optx.chain(tx)
    batches = np.random.default_rng(0).standard_normal((5, 16, 64), np.float32)
    batches[2, 9, 0] = np.nan

    init, step = optx.train_step(loss_fn, tx, micro_batches=parts, donate=False)
    params, state, by_rows = start, init(start), jax.NamedSharding(mesh_of(devices), jax.P(AXIS))
    for x in batches:
        params, state, loss = jax.block_until_ready(step(params, state, jax.device_put(x, by_rows)))

    expected, expected_state, expected_loss = by_hand(tx, start, batches)
    assert jax.tree.structure(state) == jax.tree.structure(expected_state)
    assert optx.report(state)[:2] == (4, 1)
    assert_close((optx.report(state), loss), (optx.report(expected_state), expected_loss), 2e-3)
    # A gradient in bfloat16 is rounded for each micro-batch, and compact state at random.
    limit = 0.05 if name in catalog.EVIDENCE and case[1:] != (1, 1) else 1e-4
    flat = lambda tree: np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
    moved = np.linalg.norm(flat(expected) - flat(start))
    assert np.linalg.norm(flat(params) - flat(expected)) < limit * moved
