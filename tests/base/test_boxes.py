"""Only Flax's own classes count as its boxes."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import optx
from tests.helpers import assert_close


@pytest.mark.parametrize("methods", [("get_value", "get_metadata"), ("replace_boxed",)])
def test_a_layer_whose_methods_have_the_names_of_a_boxs_is_an_ordinary_tree(methods):
    namespace = dict.fromkeys(methods, lambda self: self.w)
    cls = dataclasses.make_dataclass("Layer", ["w", "b"], namespace=namespace)
    params = jax.tree_util.register_dataclass(cls)(jnp.ones((2, 2)), jnp.ones(2))
    tx = optx.chain(optx.adam(0.5))
    updates, _ = tx.update(params, tx.init(params), params)
    assert_close(updates, cls(jnp.full((2, 2), -0.5), jnp.full(2, -0.5)), atol=1e-6)
