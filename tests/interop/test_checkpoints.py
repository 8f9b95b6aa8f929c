"""Every transform, inside a chain, resumes to the same bits."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optx
from tests import catalog
from tests.helpers import assert_same_bits, mostly_full, poisoned, random_tree, step_fn


def tree(seed):
    """With a leaf large enough for blocks, and one that needs no master."""
    large = np.random.default_rng(seed).normal(size=(64, 64))
    return random_tree(seed, jnp.bfloat16) | {"large": jnp.bfloat16(large), "x": jnp.ones(())}


def through_orbax(saved, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", target)


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(catalog.TRANSFORMS, catalog.SAMPLE))
def test_resume(name, tmp_path):
    tx = optx.chain(catalog.TRANSFORMS[name])
    step = jax.jit(step_fn(tx))

    def train(carry, gradients):
        for grads in gradients:
            carry = step(*carry, grads)
        return carry

    fresh = tree(0), tx.init(tree(0))
    saved = train(fresh, [tree(1), tree(2), tree(3), poisoned(tree(4))])
    for restored in (
        through_orbax(saved, fresh, tmp_path),
        serialization.from_bytes(fresh, serialization.to_bytes(saved)),  # Gives NumPy leaves.
    ):
        assert_same_bits(restored, saved)
        assert optx.explain(restored[1], restored[0]) == optx.explain(saved[1], saved[0])
        assert_same_bits(train(restored, [tree(5), tree(6)]), train(saved, [tree(5), tree(6)]))
