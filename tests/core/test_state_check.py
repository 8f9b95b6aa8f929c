"""Every leaf of a state is compared with what `init` would give."""

import pickle
import re
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, first_update, random_tree, run

pytestmark = pytest.mark.lenient
TRANSFORMS = catalog.TRANSFORMS | {"optax": optax.trace(0.5)}
DAMAGE = {
    "shape": lambda x: jax.ShapeDtypeStruct((1,), x.dtype),
    "dtype": lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float16),
    "missing": lambda x: None,
}


@pytest.mark.sweep
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_any_damaged_leaf_is_named(name, damage):
    tx, params = optx.chain(TRANSFORMS[name]), catalog.tree(name)
    leaves, structure = jax.tree.flatten_with_path(jax.eval_shape(tx.init, params))
    for path, _ in leaves[6:]:  # The record's first six scalars are alike in every entry.
        state = structure.unflatten([DAMAGE[damage](x) if p == path else x for p, x in leaves])
        # Of another library's state only the leaves are known, so a missing one has no name.
        foreign = damage == "missing" and name.startswith(("chain", "compact_int8", "optax"))
        message = re.escape(f"state{jax.tree_util.keystr(path)} is ")
        with pytest.raises(ValueError, match=message + r"|is a tree of \d arrays" * foreign):
            jax.eval_shape(tx.update, params, state, params)


def test_the_error_gives_both_sides():
    tx, params = optx.sgd(0.1, momentum=0.9), random_tree()
    state = tx.init(params)
    tx.update(params, state, params)  # A state that fitted must not excuse the next.
    state = state._replace(trace=jax.tree.map(jnp.bfloat16, state.trace))
    for given in (params, None):
        with pytest.raises(
            ValueError, match=r"trace\['b'\] is bfloat16\[3\], where .* float32\[3\]"
        ):
            tx.update(params, state, given)


@pytest.mark.parametrize("state", [None, (), optax.EmptyState()])
@pytest.mark.parametrize(
    "tx", [optx.clip_by_global_norm(1.0), optx.scale(0.02), optx.clip_by_norm(1.0)]
)
def test_a_stateless_stage_takes_any_empty_state(tx, state):
    updates, after = tx.update(jnp.array([30.0, 40.0]), state)
    assert_close(updates, [0.6, 0.8])
    assert after == state


def test_a_stage_with_state_does_not():
    with pytest.raises(TypeError, match="NoneType that is not this transform's state"):
        optx.chain(optx.clip_by_global_norm(1.0)).update(1.0, None)


@pytest.mark.full
def test_a_hyperparameter_may_be_set_to_a_python_number(x64):
    tx, params = optx.chain(optax.inject_hyperparams(optx.sgd)(1.0)), jnp.float32(1)
    state = tx.init(params)
    for rate in (0.25, np.float64(0.25)):
        state.inner[0].hyperparams["learning_rate"] = rate
        assert tx.update(params, state, params)[0] == -0.25


def test_without_parameters_gradients_need_not_have_their_width(x64):
    tx = optx.chain(optx.adam(0.5))
    assert_close(tx.update(jnp.float32(3), tx.init(jnp.float64(0)))[0], -0.5)


def test_another_librarys_init_runs_once_on_real_arrays_and_our_stages_are_still_checked():
    seen = []
    init = lambda params: seen.append(float(params.max())) or ()
    tx = optx.chain(optx.GradientTransformation(init, lambda u, s, p: (u, s)), optx.trace(0.5))
    params, state = run(tx, jnp.array([2.0, 0]), [jnp.ones(2)])
    assert (params.tolist(), seen) == ([3, 1], [2])
    with pytest.raises(ValueError, match=r"trace is float32\[2\], .* float32\[1\]"):
        tx.update(jnp.ones(1), state)


def test_labels_that_read_values_still_work_outside_jit():
    tx = optx.partition({False: optx.freeze(), True: optx.sgd(1)}, lambda p: [bool(x) for x in p])
    assert first_update(tx, [jnp.ones(())] * 2, [jnp.zeros(()), jnp.ones(())]) == [0, -1]


def test_leaves_in_another_order_are_refused():
    tx, leaves = optx.adam(), {"a": 1.0, "b": -1.0}.items()
    with pytest.raises(ValueError, match=r"mu is in the order \['a'\]\['b'\]"):
        tx.update(OrderedDict(reversed(leaves)), tx.init(OrderedDict(leaves)))


def test_a_transform_pickles_after_use_on_a_tree_that_does_not():
    tx, params = optx.chain(optx.sgd(1)), jax.tree_util.Partial(lambda x: x, jnp.ones(()))
    first_update(tx, params)
    assert first_update(pickle.loads(pickle.dumps(tx)), 1.0) == -1


@pytest.mark.parametrize("name", TRANSFORMS)
def test_init_takes_shapes(name):
    tx, params = optx.chain(TRANSFORMS[name]), catalog.tree(name, dtype=jnp.bfloat16)
    shapes = jax.eval_shape(lambda: params)
    assert_same_bits(tx.init(shapes), tx.init(jax.tree.map(jnp.zeros_like, params)))


def test_init_on_sharded_shapes_gives_a_sharded_state():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    shape = jax.ShapeDtypeStruct((8, 2), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("x")))
    state = amp.master_weights(optx.chain(optax.adam(0.1))).init(shape)
    for leaf in (state.inner.master, optax.tree.get(state, "mu")):
        assert leaf.sharding.is_equivalent_to(shape.sharding, 2)


def test_a_gradient_of_none_for_a_leaf_that_has_state():
    params = random_tree()
    with pytest.raises(ValueError, match=r"gradient of \['b'\] is None, but the state was made"):
        first_update(optx.adam(), params | {"b": None}, params)
