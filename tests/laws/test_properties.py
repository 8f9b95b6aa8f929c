"""Properties over random trees, dtypes, chains and placements of inf and NaN."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import optx
from optx import amp
from tests import catalog
from tests.helpers import FULL, HALF, assert_no_update, assert_same_bits, scaled, step_fn

pytestmark = pytest.mark.lenient
seeded = settings(
    max_examples=20 if FULL else 3,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

leaves = st.builds(
    jax.ShapeDtypeStruct,
    st.sampled_from([(), (3,), (2, 3), (1, 1, 2), (64, 65)]),
    st.sampled_from([jnp.float32, *HALF]),
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.fixed_dictionaries({"a": inner, "none": st.none()}, optional={"b": inner})
    ),
    max_leaves=4,
)
# Those that may stand anywhere in a chain, and whose state keeps its bits on a bad step.
BOUND = "loss|rebound|master|accu|freeze|skip|record"
FREE = [name for name in catalog.TRANSFORMS if not re.search(BOUND, name)]
STAGES = {name: catalog.TRANSFORMS[name] for name in FREE} | {"optax": optax.lamb(0.1)}
WRAPPERS = {
    "chain": optx.chain,
    "accumulate": lambda tx: optx.accumulate(tx, 2),
    "partition": lambda tx: optx.partition({"matrix": tx, "other": optx.adam()}, catalog.by_rank),
}
recipes = st.fixed_dictionaries(
    {
        "stages": st.lists(st.sampled_from(list(STAGES)), min_size=1, max_size=3),
        "wrappers": st.lists(st.sampled_from(list(WRAPPERS)), max_size=2),
        "masters": st.sampled_from(["no", None, 16, 8]),
        "scale": st.booleans(),
    }
)
# The call before which it comes, the leaf, the element and the value.
faults = st.tuples(
    st.integers(0, 3),
    st.integers(0, 9),
    st.integers(0, 9999),
    st.sampled_from([np.nan, np.inf, -np.inf]),
)


def build(stages, wrappers, masters, scale, first=(), **options):
    # A decay needs a learning rate after it.
    last = [optx.sgd(0.1)] * any("decayed" in name for name in stages)
    tx = optx.chain(*first, *(STAGES[name] for name in stages), *last)
    for name in wrappers:
        tx = WRAPPERS[name](tx)
    loss_scale = [amp.dynamic_loss_scale(16, growth_interval=2)] * scale
    tx = optx.chain(*loss_scale, tx, **options)
    return tx if masters == "no" else amp.master_weights(tx, extra_bits=masters)


def draw(tree, seed):
    """Eighths, which every dtype holds exactly under any scale that the run reaches."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.integers(-16, 17, x.shape) / 8, x.dtype), tree)


def spoil(grads, leaf, element, value):
    arrays, structure = jax.tree.flatten(jax.tree.map(np.array, grads))
    chosen = arrays[leaf % len(arrays)]
    chosen.flat[element % chosen.size] = value
    return structure.unflatten(arrays)


@pytest.mark.full
@seeded
@given(trees, recipes, st.lists(faults, min_size=1, max_size=4))
def test_bad_steps_leave_no_trace(tree, recipe, faults):
    tx = build(**recipe)
    step = jax.jit(step_fn(tx))

    def train(faults):
        params = draw(tree, 0)
        state = tx.init(params)
        for i in range(4):
            good = draw(tree, i + 1)
            for grads in [*(spoil(good, *where) for at, *where in faults if at == i), good]:
                params, state = step(params, state, scaled(grads, state))
        assert optx.report(state)[:2] == (4, len(faults))
        return params, state.inner

    assert_same_bits(train(faults), train([]))


@pytest.mark.full
@seeded
@given(trees, recipes, st.sampled_from([jnp.log, jnp.reciprocal, lambda g: 1e30 * g]), faults)
def test_checked_state_never_turns_non_finite(tree, recipe, hazard, fault):
    """The hazard acts on the last three calls alone, so the first are taken unless spoilt."""

    def update(updates, state, params, *, risky):
        return jax.tree.map(lambda g: jnp.where(risky, hazard(g), g), updates), state

    first = [optx.GradientTransformation(lambda _: (), update)]
    tx, params = build(**recipe, first=first, check_updates=True), draw(tree, 0)
    state, step = tx.init(params), jax.jit(tx.update)
    for i in range(6):
        grads = spoil(draw(tree, i), *fault[1:]) if i == fault[0] else draw(tree, i)
        updates, state = step(grads, state, params, risky=i >= 3)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((updates, state.inner)))
        if not optx.report(state).finite:
            assert_no_update(updates)
        assert i >= 3 or optx.report(state).finite == (i != fault[0])


@pytest.mark.full
@seeded
@given(trees, recipes, faults, st.booleans())
def test_state_is_a_scan_carry_and_the_step_traces_once(tree, recipe, fault, check_updates):
    tx, params = build(**recipe, check_updates=check_updates), draw(tree, 0)
    gradients = [draw(tree, 1), jax.tree.map(jnp.asarray, spoil(params, *fault[1:])), draw(tree, 2)]
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(step_fn(tx), 1))
    carry = start = params, tx.init(params)
    for grads in gradients:
        carry = step(*carry, grads)
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *gradients)
    scan = lambda: jax.lax.scan(lambda carry, g: (step(*carry, g), None), start, stacked)[0]
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(scan), carry, start)
