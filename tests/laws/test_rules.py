"""Every transform, crossed with the rules for every transform."""

import functools
import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from tests import catalog
from tests.helpers import (
    HALF,
    assert_mostly_close,
    assert_no_update,
    assert_same_bits,
    bits,
    mostly_full,
    poisoned,
    run,
    step_fn,
    without_norms,
)

# For the rules that compile several programs for each transform.
costly = pytest.mark.parametrize("name", mostly_full(catalog.TRANSFORMS, catalog.SAMPLE))


@pytest.fixture(params=catalog.TRANSFORMS)
def name(request):
    return request.param


@pytest.fixture
def tx(name):
    return catalog.TRANSFORMS[name]


@pytest.fixture
def random_tree(name):
    return functools.partial(catalog.tree, name)


def test_the_catalog_has_every_transform():
    source = inspect.getsource(catalog)
    for module in (optx, optx.amp):
        for public in module.__all__:
            returns = getattr(getattr(module, public), "__annotations__", {}).get("return")
            assert returns is not optx.GradientTransformation or f".{public}(" in source, public


def test_its_feature_is_on_in_the_catalogs_trees(name, tx, random_tree):
    for params in (random_tree(), catalog.mixed_tree()):
        state = jax.eval_shape(tx.init, params)
        dtypes = [x.dtype for x in jax.tree.leaves(state) if x.shape == (64, 64)]
        assert name not in catalog.EVIDENCE or catalog.EVIDENCE[name] in dtypes


@pytest.mark.full
@costly
def test_it_changes_the_gradients_of_the_catalogs_trees(tx, random_tree):
    for params in (random_tree(), catalog.mixed_tree()):
        _, state = tx.update(params, tx.init(params), params)
        assert (tx.update(params, state, params)[0]["w"] != jnp.float32(params["w"])).any()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.float32, *HALF, jnp.float64])
def test_state_is_a_scan_carry_and_updates_are_wide(name, tx, random_tree, dtype):
    with jax.enable_x64(dtype == jnp.float64):
        params = random_tree(dtype=dtype)
        state = jax.eval_shape(tx.init, params)
        updates, new = jax.eval_shape(tx.update, params, state, params)
    describe = lambda x: (x.shape, x.dtype, x.weak_type)
    assert jax.tree.map(describe, new) == jax.tree.map(describe, state)
    wide = jnp.float64 if dtype == jnp.float64 else jnp.float32
    assert {u.dtype for u in jax.tree.leaves(updates)} == {jnp.dtype(wide)}
    assert not [x for x in jax.tree.leaves(state) if x.weak_type or not x.size]
    assert any(x.dtype in HALF for x in jax.tree.leaves(state)) == name.endswith("bfloat16")


def test_float32_stays_float32_under_x64(tx, random_tree, x64):
    params = random_tree()
    state = jax.eval_shape(tx.init, params)
    for grads in (params, random_tree(dtype=jnp.float64)):
        out = jax.eval_shape(tx.update, grads, state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(out, (random_tree(dtype=jnp.float32), state))
    assert all(x.dtype.itemsize <= 4 for x in jax.tree.leaves(state))


def test_state_is_plain_containers_of_arrays(tx, random_tree):
    def check(node):
        if isinstance(node, tuple | dict):
            for child in node.values() if isinstance(node, dict) else node:
                check(child)
        else:
            assert node is None or isinstance(node, jax.Array)

    check(tx.init(random_tree()))


@pytest.mark.full
@costly
def test_eager_donated_and_restored_steps_agree(tx, random_tree):
    gradients = [random_tree(seed) for seed in (1, 2)]
    params = random_tree()
    eager = params, tx.init(params)
    for grads in gradients:
        eager = step_fn(tx)(*eager, grads)

    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(step_fn(tx), 1), donate_argnums=(0, 1))
    halfway = step(params, tx.init(params), gradients[0])  # A shared buffer could not be donated.
    saved = pickle.dumps(jax.tree.map(np.array, halfway))
    jitted = step(*halfway, gradients[1])
    assert_mostly_close(jitted, eager, 1e-5)
    assert_same_bits(step(*pickle.loads(saved), gradients[1]), jitted)
    assert bits(jitted[0]) != bits(random_tree())


ON_A_MESH = [name for name in catalog.TRANSFORMS if not name.startswith("dgc")]


@pytest.mark.parametrize("name", mostly_full(ON_A_MESH, ["compact_int8", "skip_spikes"]))
def test_the_runs_of_a_vmap_may_be_dealt_out_over_an_explicit_mesh(tx, random_tree):
    def first_step(params, grads):
        grads = grads | {"unused": jnp.zeros(3)}
        params = params | {"unused": jnp.ones(3)}
        return step_fn(optx.chain(tx))(params, optx.chain(tx).init(params), grads)[0]

    runs = [(random_tree(), random_tree(1)), (random_tree(2), poisoned(random_tree(3)))]
    expected = jax.jit(jax.vmap(first_step))(*(args := jax.tree.map(lambda *x: np.stack(x), *runs)))
    with jax.set_mesh(jax.make_mesh((2,), ("runs",))):
        found = jax.jit(jax.vmap(first_step))(*jax.device_put(args, jax.P("runs")))
    assert_mostly_close(jax.device_get(found), expected)


@costly
def test_float64_gradients_of_any_finite_size_write_no_inf(name, tx, random_tree, x64):
    params = random_tree(dtype=None if name.startswith("master") else jnp.float64)
    sized = lambda size: jax.tree.map(lambda g: size * g, random_tree(1, jnp.float64))
    params, state = run(optx.chain(tx), params, list(map(sized, [1e-160, 1e20, 1e60, 1e150, 1])))
    kept = None if name == "skip_if" else without_norms(state.inner)  # It notes the norm it saw.
    chex.assert_tree_all_finite((params, kept))


@pytest.mark.sweep
@costly
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_a_bad_step_did_not_happen(tx, random_tree, dtype):
    tx, params = optx.chain(tx), random_tree(dtype=dtype)
    update, state = jax.jit(tx.update), tx.init(params)
    for seed, value in enumerate([np.nan, np.inf, -np.inf]):
        grads = random_tree(seed + 1, dtype)
        _, state = update(grads, state, params)
        updates, after = update(poisoned(grads, value), state, params)
        assert_no_update(updates)
        assert_same_bits(without_norms(after.inner), without_norms(state.inner))
        assert optx.report(state).finite
        assert not optx.report(after).finite


@pytest.mark.sweep
@costly
def test_none_integer_and_empty_leaves_pass_through(tx, random_tree):
    inert = {"none": None, "ids": jnp.arange(3), "zero": jnp.zeros((0, 2))}
    no_gradient = {**inert, "ids": np.zeros(3, jax.dtypes.float0)}
    gradients = [random_tree(1), random_tree(2)]
    tx = optx.chain(tx)
    params, _ = run(tx, random_tree() | inert, [g | no_gradient for g in gradients])
    assert_same_bits({key: params.pop(key) for key in inert}, inert)
    assert_mostly_close(params, run(tx, random_tree(), gradients)[0], 1e-5)


@pytest.mark.sweep
def test_an_empty_tree_works(tx):
    tx = optx.chain(tx)
    updates, state = tx.update({}, tx.init({}), {})
    assert updates == {}
    assert optx.report(state).steps == 1


@costly
def test_complex_leaves_turn_with_their_phase(name, tx, random_tree):
    """Rotating parameters and gradients in the plane must rotate the result of a real run."""
    turn = lambda tree: jax.tree.map(lambda x: np.complex64(0.6 + 0.8j) * np.asarray(x), tree)
    random_tree = functools.partial(random_tree, dtype=jnp.float32)  # No complex dtype is half.
    gradients = [random_tree(1), random_tree(2)]
    if name in catalog.REAL_ONLY:
        with pytest.raises(ValueError, match=r"\['[bw]'\] is complex"):
            run(tx, turn(random_tree()), map(turn, gradients))
    else:
        turned, _ = run(tx, turn(random_tree()), map(turn, gradients))
        assert_mostly_close(turned, turn(run(tx, random_tree(), gradients)[0]), 1e-5)


def test_a_gradient_tree_that_does_not_fit_names_the_leaf(tx, random_tree):
    params = random_tree()
    state = tx.init(params)
    for grads, message in [
        (params | {"w": params["b"]}, r"\['w'\] has shape \(3,\) in the gradients but \(64, 64\)"),
        ({"w": params["w"]}, r"\['b'\] is in the parameters but not in the gradients"),
        (params | {"x": 1.0}, r"\['x'\] is in the gradients but not in the parameters"),
        (params | {"b": jnp.arange(3)}, r"\['b'\] is float32 in the parameters but int32"),
    ]:
        with pytest.raises(ValueError, match=message):
            tx.update(grads, state, params)


@pytest.mark.sweep
def test_a_gradient_of_none_is_refused_only_if_the_state_has_the_leaf(tx, random_tree):
    params = random_tree()
    grads, guarded = params | {"b": None}, optx.chain(tx)
    with pytest.raises(ValueError, match=r"the gradient of \['b'\] is None, but the state"):
        guarded.update(grads, guarded.init(params), params)
    assert jax.eval_shape(guarded.update, grads, guarded.init(grads), params)[0]["b"] is None


def test_swapped_arguments_are_named(tx, random_tree):
    params = random_tree()
    state = tx.init(params)
    for arguments in [(state, params, params), (params, params, state), (params, params)]:
        with pytest.raises((TypeError, ValueError), match="order"):
            tx.update(*arguments)


def test_extra_arguments_for_other_stages_are_accepted(tx, random_tree):
    params = random_tree()
    trace = lambda **extra: jax.make_jaxpr(lambda: tx.update(params, state, params, **extra))()
    state = tx.init(params)
    assert str(trace(value=1.0)) == str(trace())
