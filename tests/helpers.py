"""Small tools that many tests share."""

import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx

FULL = bool(os.environ.get("OPTX_TEST_FULL"))  # Set by `--full`, unless with `--sample`.
HALF = [jnp.float16, jnp.bfloat16]


def mostly_full(values, quick):
    """Parameters for a wide sweep. Those that are not in `quick` run only under `--full`."""
    quick = list(quick)
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.full) for x in values]


def snippets(page):
    """The Python blocks of a page of the manual."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def random_tree(seed=0, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return {
        "b": jnp.asarray(rng.normal(size=3), dtype),
        "w": jnp.asarray(rng.normal(size=(2, 3)), dtype),
    }


def poisoned(tree, value=np.nan):
    """The tree with one element of its leaf "w" replaced."""
    return {**tree, "w": tree["w"].at[0, 1].set(value)}


def stateless(fn):
    """A user's own stage, which applies `fn` to each leaf."""
    update = lambda updates, state, params=None: (jax.tree.map(fn, updates), state)
    return optx.GradientTransformation(lambda _: (), update)


def step_fn(tx):
    def step(params, state, grads, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optx.apply_updates(params, updates), state

    return step


def run(tx, params, gradients, state=None):
    """The parameters and state after one jitted step for each of `gradients`."""
    state, step = tx.init(params) if state is None else state, jax.jit(step_fn(tx))
    for grads in gradients:
        params, state = step(params, state, grads)
    return params, state


def scaled(grads, state):
    """What differentiating a scaled loss would give, for these true gradients."""
    scale = optx.report(state).loss_scale
    return jax.tree.map(lambda g: (g.astype(jnp.float32) * scale).astype(g.dtype), grads)


def first_update(tx, grads, params=None):
    params = grads if params is None else params
    return tx.update(grads, tx.init(params), params)[0]


def find_all(state, kind):
    """The outermost nodes of this type."""
    is_kind = lambda node: isinstance(node, kind)
    return list(filter(is_kind, jax.tree.leaves(state, is_kind)))


def find(state, kind):
    """The one node of this type."""
    (node,) = find_all(state, kind)
    return node


def without_norms(state):
    """A state without what `record_norms` has noted, which moves on a skipped step too."""
    is_noted = lambda node: isinstance(node, optx.states.NormsState)
    return jax.tree.map(lambda node: None if is_noted(node) else node, state, is_leaf=is_noted)


def bits(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    data = lambda x: np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes()
    return jax.tree.map(lambda x: (str(x.dtype), x.shape, data(x)), tree)


def assert_same_bits(actual, expected):
    """Stricter than equality, which confuses the two zeros."""
    assert bits(actual) == bits(expected)


def assert_no_update(updates):
    assert_same_bits(updates, jax.tree.map(lambda u: np.full(u.shape, -0.0, u.dtype), updates))


def assert_close(actual, expected, rtol=1e-5, atol=1e-7):
    """Compares in float64 on the host. `expected` may hold Python numbers and lists."""
    wide = lambda x: np.asarray(x).astype(complex if np.iscomplexobj(x) else float)
    check = lambda a, e: np.testing.assert_allclose(wide(a), wide(e), rtol, atol, equal_nan=False)
    jax.tree.map(check, actual, expected)


def assert_mostly_close(actual, expected, tolerance=1e-4):
    """Close, relative to each element and to its leaf's typical size, but for 1 element in 100.

    Two runs that differ by rounding can still round one element's state the other way, or select
    another element to send. A leaf of under 100 elements has no such allowance.
    """

    def check(a, e):
        a, e = (np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in (a, e))
        assert a.shape == e.shape
        assert np.isfinite(a).all()
        limit = tolerance * (abs(e) + np.sqrt(np.mean(abs(e) ** 2))) if e.size else 0
        assert np.sum(abs(a - e) > limit) <= e.size // 100, f"{a} is not {e}"

    jax.tree.map(check, actual, expected)
