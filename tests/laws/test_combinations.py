"""The laws of composition, over all pairs of transforms and over random nestings.

Most steps run eagerly. That takes the same path through optx as `jit` does, and reuses the compiled
pieces from one combination to the next, so that a thousand combinations take minutes.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp
from optx.amp._master import MasterState
from tests import catalog
from tests.helpers import (
    FULL,
    assert_mostly_close,
    assert_no_update,
    assert_same_bits,
    bits,
    find_all,
    mostly_full,
    poisoned,
    run,
    step_fn,
)
from tests.laws import hosts, nestings, plain
from tests.laws.nestings import build, name_of

pytestmark = pytest.mark.lenient
NESTINGS = [nestings.random_nesting(seed) for seed in range(200)]
PAIRS, WRAPPED = nestings.pairs(), nestings.wrapped_singles()
ALL = list(dict.fromkeys(nestings.singles() + PAIRS + WRAPPED + NESTINGS))
SOME = nestings.singles() + PAIRS[::23] + WRAPPED[::17] + NESTINGS[:10]
SOME += [("chain", "sgd", "clip_by_global_norm")]
SOME = [recipe for recipe in SOME if "dgc" not in name_of(recipe)]  # It is slow to compile.
tree = functools.cache(catalog.mixed_tree)


def over(recipes, quick):
    return pytest.mark.parametrize("recipe", mostly_full(recipes, quick), ids=name_of)


def or_refused(law):
    """A law also holds if optx refuses the transform, on a ground that the reference knows of."""

    def checked(recipe, **arguments):
        causes = build(recipe, plain).causes
        try:
            law(recipe, **arguments)
        except ValueError as error:
            if not any(re.search(cause, str(error)) for cause in causes):
                raise

    return functools.wraps(law)(checked)


@functools.cache
def scaled_tree(seed, scale):
    return jax.tree.map(lambda g: g * scale, tree(seed))


def gradients(i, state):
    scales = jax.tree.leaves([own.scale for own in find_all(state, amp.LossScaleState)])
    return scaled_tree(i + 1, float(scales[0]) if scales else 1)


def calls(recipe):
    return max(3, 2 * nestings.calls_per_update(recipe))


def assert_rounded_without_bias(actual, start, update):
    """`actual` is next to the exact sum, and its errors do not lean against the update."""
    info, (actual, start, update) = jnp.finfo(actual.dtype), np.float64([actual, start, update])
    exact = np.clip(start + update, float(info.min), float(info.max))
    gap = 2 ** np.floor(np.log2(np.maximum(abs(exact), float(info.tiny)))) * float(info.eps)
    error = (actual - exact) / (gap + 1e-4 * (abs(update) + np.sqrt(np.mean(update**2))))
    far = abs(error) > 1  # As in `assert_mostly_close`, a few may have been rounded otherwise.
    assert far.sum() <= far.size // 100
    assert abs(np.mean((error * np.sign(update))[~far])) < 0.04


def assert_follows_the_reference(recipe, compile):
    tx, reference, params = build(recipe, optx), build(recipe, plain), tree(0)
    state, expected_state, update = tx.init(params), reference.init(params), compile(tx.update)
    for i in range(calls(recipe)):
        updates, state = update(gradients(i, state), state, params)
        # Both get the same parameters, so that one rounding the other way cannot part them.
        expected, expected_state = plain.step(reference, tree(i + 1), expected_state, params)
        before, params = params, optx.apply_updates(params, updates)

        held = find_all(expected_state, plain.Masters)
        masters = {key: x for own in held for key, x in own.values.items()}
        stored = [own.master for own in find_all(state, MasterState)]
        assert {k for own in stored for k, x in own.items() if jax.tree.leaves(x)} == set(masters)
        for key in params.keys() - masters.keys():
            if reference.has_rate and params[key].dtype.itemsize < 4:
                assert_rounded_without_bias(params[key], before[key], expected[key])
            else:
                assert_mostly_close(updates[key], expected[key])
        if masters:
            actual = amp.master_params(state, params)
            # Each step may lose two units of the remainder, and 8 bits leave 16 in all.
            coarse = any(x.dtype == "int8" for x in jax.tree.leaves(stored))
            for key, master in masters.items():
                assert_mostly_close(actual[key], master, (i + 1) * 2.0**-14 if coarse else 2e-6)
                assert_mostly_close(params[key], np.asarray(actual[key]).astype(params[key].dtype))


@over(ALL, SOME)
@or_refused
def test_it_equals_its_stages_run_one_after_another(recipe):
    assert_follows_the_reference(recipe, lambda update: update)


@over(NESTINGS[:40], NESTINGS[:1])
@or_refused
def test_it_equals_them_under_jit_too(recipe):
    assert_follows_the_reference(recipe, jax.jit)


@over(ALL, SOME)
@or_refused
def test_bad_steps_leave_the_bits_of_the_clean_run(recipe):
    tx, faults = build(recipe, optx), {0: np.nan, 1: np.inf, 2: -np.inf}

    def train(faults):
        params, state = tree(0), tx.init(tree(0))
        for i in range(calls(recipe)):
            if i in faults:
                updates, state = tx.update(poisoned(gradients(i, state), faults[i]), state, params)
                assert_no_update(updates)
            params, state = step_fn(tx)(params, state, gradients(i, state))
        assert optx.report(state)[:2] == (calls(recipe), len(faults))
        return params, state.inner

    clean = train({})
    assert bits(clean[0]) != bits(tree(0))
    assert_same_bits(train(faults), clean)


GATED = [("gated", recipe) for recipe in dict.fromkeys(nestings.singles() + WRAPPED + NESTINGS)]
GATED = [recipe for recipe in GATED if "skip" not in name_of(recipe)]


@over(GATED, [("gated", ("chain", name)) for name in catalog.SAMPLE])
@or_refused
def test_vetoed_steps_leave_the_bits_of_the_clean_run(recipe):
    tx, steps = build(recipe, optx), max(4, calls(recipe))

    def train(vetoes):
        params, state = tree(0), tx.init(tree(0))
        for i in range(steps):
            if i in vetoes:
                grads = poisoned(gradients(i, state), 0 if vetoes[i] else 1e3 * catalog.SPIKE)
                updates, state = tx.update(grads, state, params, veto=vetoes[i])
                assert_no_update(updates)
            params, state = step_fn(tx)(params, state, gradients(i, state))
        assert optx.report(state)[:2] == (steps, len(vetoes))
        return params, state.loss_scale, state.inner[2].history, state.inner[3:]

    assert_same_bits(train({1: True, 2: False, 3: False}), train({}))


@pytest.mark.parametrize("name", ["skip_spikes", "skip_if"])
@pytest.mark.parametrize("host", mostly_full(hosts.HOSTS, ["nnx"]))
def test_the_catalogs_gates_veto_in_flax_and_equinox(name, host):
    tx = catalog.TRANSFORMS[name]
    grads = lambda i, state: poisoned(tree(3), catalog.SPIKE) if i == 2 else tree(i + 1)
    params, holder = hosts.HOSTS[host](tx, tree(0), grads)
    assert optx.report(holder)[:2] == (2, 1)
    assert f"{name} vetoed it" in optx.explain(holder, params)
    jax.tree.map(assert_mostly_close, params, run(tx, tree(0), [tree(1), tree(2)])[0])


@over(ALL, [("chain", "nadamw_int8", "master_weights_8")])
@or_refused
def test_it_trains_in_flax_and_equinox_as_on_a_dict(recipe, pytestconfig):
    names = list(hosts.HOSTS)
    if recipe in PAIRS and FULL and not pytestconfig.getoption("every_host"):
        # The pairs take the hosts in turn, so each transform meets each host in both positions.
        names = [names[sum(map(list(catalog.TRANSFORMS).index, recipe[1:])) % len(names)]]
    tx, expected = build(recipe, optx), tree(0)
    state = tx.init(expected)
    for i in range(hosts.STEPS):
        expected, state = step_fn(tx)(expected, state, gradients(i, state))
    for name in names:
        params, holder = hosts.HOSTS[name](tx, tree(0), gradients)
        assert optx.report(holder)[:2] == (hosts.STEPS, 0), name
        for key, leaf in expected.items():
            assert params[key].dtype == leaf.dtype, name
            assert_mostly_close(params[key], leaf, 1e-5)


def test_few_are_refused_and_the_nestings_have_every_holder():
    for recipes in (PAIRS, WRAPPED, NESTINGS, GATED):
        assert np.mean([bool(build(recipe, plain).causes) for recipe in recipes]) < 0.35
    allowed = " ".join(name_of(r) for r in NESTINGS if not build(r, plain).causes)
    holders = "partition", "accumulate", "loss_scale", "master_weights_8", *nestings.OPTAX_WRAPPERS
    assert all(f"{holder}(" in allowed for holder in holders)
