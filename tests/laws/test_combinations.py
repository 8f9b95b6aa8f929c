"""The laws of composition, on the compiled programs that users run.

Every transform runs alone and in a standard chain. The representatives run in all pairs and in
optax's wrappers, and take `jit`, `jit(grad)` and `vmap` in turn, so that each meets all three in
either position.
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
    scaled,
    step_fn,
)
from tests.laws import hosts, nestings, plain
from tests.laws.nestings import build, name_of

pytestmark = pytest.mark.lenient
SINGLES, STANDARD = nestings.singles(), nestings.in_standard_chain()
PAIRS, WRAPPED = nestings.pairs(), nestings.wrapped_singles()
NESTINGS = [nestings.random_nesting(seed) for seed in range(24)]
tree = functools.cache(catalog.mixed_tree)


def turn(recipes, number):
    """A third of the recipes, which are rows of one for each representative."""
    length = len(nestings.REPRESENTATIVES)
    return [recipe for i, recipe in enumerate(recipes) if sum(divmod(i, length)) % 3 == number]


def over(recipes, quick):
    assert set(quick) <= set(recipes)
    return pytest.mark.parametrize("recipe", mostly_full(recipes, quick), ids=name_of)


def or_refused(law):
    """A law also holds if optx refuses the transform, on a ground that the reference knows of."""

    def checked(recipe, **arguments):
        reference = build(recipe, plain)
        causes = reference.causes
        if reference.has_rate and "add_decayed_weights" in name_of(recipe):
            causes |= {"no learning rate follows it"}
        if "int8" in name_of(recipe):
            causes |= {"a derivative cannot pass from one step to the next through int8"}
        try:
            law(recipe, **arguments)
        except (TypeError, ValueError) as error:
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


def assert_follows_the_reference(recipe, tx, update):
    """Check each step of a clean run. Returns its parameters and its state at the end."""
    reference, params = build(recipe, plain), tree(0)
    state, expected_state = tx.init(params), reference.init(params)
    for i in range(calls(recipe)):
        updates, state = update(gradients(i, state), state, params, False)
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
    assert bits(params) != bits(tree(0))
    return params, state


def assert_the_laws_of_a_step(recipe, compile):
    """It equals its stages run one after another, and a bad step leaves the clean run's bits."""
    tx, is_gated = build(recipe, optx), recipe[0] == "gated"
    update = compile(lambda *args: tx.update(*args[:3], **{"veto": args[3]} if is_gated else {}))
    clean = assert_follows_the_reference(recipe, tx, update)

    faults = {0: (np.nan, False), 1: (np.inf, False), 2: (-np.inf, False)}
    faults |= {1: (0, True), 2: (1e3 * catalog.SPIKE, False)} if is_gated else {}
    params, state = tree(0), tx.init(tree(0))
    for i in range(calls(recipe)):
        if i in faults:
            value, veto = faults[i]
            updates, state = update(poisoned(gradients(i, state), value), state, params, veto)
            assert_no_update(updates)
        updates, state = update(gradients(i, state), state, params, False)
        params = optx.apply_updates(params, updates)
    assert optx.report(state)[:2] == (calls(recipe), len(faults))
    stages = lambda state: state.inner[3 * is_gated :]  # The gates note what they have vetoed.
    assert_same_bits((params, stages(state)), (clean[0], stages(clean[1])))


@over(
    SINGLES + STANDARD + turn(PAIRS, 0) + turn(WRAPPED, 0) + NESTINGS,
    [("chain", "sgd"), ("gated", "clip_by_global_norm", "accumulate")],
)
@or_refused
@pytest.mark.unsampled
def test_under_jit(recipe):
    assert_the_laws_of_a_step(recipe, jax.jit)


@pytest.mark.full
@over([("chain", name) for name in nestings.REPRESENTATIVES], [("chain", "optax.adam")])
def test_outside_jit(recipe):
    assert_the_laws_of_a_step(recipe, lambda update: update)


@pytest.mark.full
@over(turn(PAIRS, 1) + turn(WRAPPED, 1), [("chain", "clip_by_global_norm", "accumulate_optax")])
@or_refused
def test_under_vmap_beside_a_run_that_skips_when_this_one_does_not(recipe):
    def compile(update):
        both = jax.jit(jax.vmap(update, (0, 0, None, None)))

        def first(grads, state, params, veto):
            is_clean = np.isfinite(grads["w"].astype("f")).all()
            pairs = (grads, poisoned(grads) if is_clean else tree(9)), (state, state)
            stacked = (jax.tree.map(lambda *x: np.stack(x), *pair) for pair in pairs)
            updates, states = jax.device_get(both(*stacked, params, veto))
            assert optx.report(states).finite.tolist() == [is_clean, not is_clean]
            return jax.tree.map(lambda x: x[0], (updates, states))

        return first

    assert_the_laws_of_a_step(recipe, compile)


@pytest.mark.full
@over(SINGLES + turn(PAIRS, 2) + turn(WRAPPED, 2), [("chain", "sgd_nesterov", "accumulate_optax")])
@or_refused
def test_its_derivatives_under_jit_are_those_of_its_stages(recipe):
    """They are taken by the first gradient, and by a shift of every gradient."""
    tx, reference = build(recipe, optx), build(recipe, plain)
    params, *grads = (catalog.tree("wide", seed) for seed in range(calls(recipe) + 1))
    size = lambda params: sum(jnp.vdot(x, x) for x in jax.tree.leaves(params))
    shifted = lambda shift, tree: jax.tree.map(lambda x: x + shift, tree)

    def actual(first, shift):
        def step(carry, own):
            own = scaled(shifted(shift, own), carry[1])
            return step_fn(tx)(*carry, own), None

        stacked = jax.tree.map(lambda *x: jnp.stack(x), first, *grads[1:])
        return size(jax.lax.scan(step, (params, tx.init(params)), stacked)[0][0])

    def expected(first, shift):
        moved, state = params, reference.init(params)
        for own in first, *grads[1:]:
            updates, state = plain.step(reference, shifted(shift, own), state, moved)
            moved = jax.tree.map(jnp.add, moved, updates)
        return size(moved)

    found = jax.jit(jax.grad(actual, (0, 1)))(grads[0], 0.5)
    assert_mostly_close(found, jax.grad(expected, (0, 1))(grads[0], 0.5), 3e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["skip_spikes", "skip_if"])
@pytest.mark.parametrize("host", mostly_full(hosts.HOSTS, ["nnx"]))
def test_the_catalogs_gates_veto_in_flax_and_equinox(name, host):
    tx = catalog.TRANSFORMS[name]
    grads = lambda i, state: poisoned(tree(3), catalog.SPIKE) if i == 2 else tree(i + 1)
    params, holder = hosts.HOSTS[host](tx, tree(0), grads)
    assert optx.report(holder)[:2] == (2, 1)
    assert f"{name} vetoed it" in optx.explain(holder, params)
    jax.tree.map(assert_mostly_close, params, run(tx, tree(0), [tree(1), tree(2)])[0])


@pytest.mark.full
@over(SINGLES, [("chain", "master_weights_8")])
def test_it_trains_in_flax_and_equinox_as_on_a_dict(recipe):
    names = list(hosts.HOSTS) if FULL else ["nnx_annotated"]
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
    for recipes in (PAIRS, WRAPPED, NESTINGS, STANDARD):
        assert np.mean([bool(build(recipe, plain).causes) for recipe in recipes]) < 0.45
    allowed = " ".join(name_of(r) for r in NESTINGS + WRAPPED if not build(r, plain).causes)
    holders = "partition", "accumulate", "loss_scale", "master_weights_8", *nestings.OPTAX_WRAPPERS
    assert all(f"{holder}(" in allowed for holder in holders)
