"""Read dtypes from a traced program, without the help of the code under test."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def find(name, fn, *args):
    """Every equation of the primitive `name` in `fn(*args)`, at any depth."""
    return [e for e in equations(jax.make_jaxpr(fn)(*args).jaxpr) if e.primitive.name == name]


def dtypes(name, fn, *args):
    """For each `name` in the program, its float dtypes in and out, joined by "+" if mixed."""

    def of(eqn):
        found = {v.aval.dtype for v in (*eqn.invars, *eqn.outvars)}
        return "+".join(sorted(d.name for d in found if jnp.issubdtype(d, jnp.inexact)))

    return [of(eqn) for eqn in find(name, fn, *args)]


def matmuls(fn, *args, name="dot_general"):
    """For each matmul in the program, the dtypes of its operands, joined by "+" if mixed."""
    operands = ({v.aval.dtype.name for v in eqn.invars[:2]} for eqn in find(name, fn, *args))
    return ["+".join(sorted(found)) for found in operands]


def results(fn, *args):
    """For each matmul in the program, the dtype of its result."""
    return [eqn.outvars[0].aval.dtype.name for eqn in find("dot_general", fn, *args)]


def saved_bytes(fn, *args):
    """What `fn` keeps for its backward pass."""
    pull_back = jax.eval_shape(lambda *a: jax.vjp(fn, *a)[1], *args)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pull_back))


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def assert_close(actual, expected, tolerance=5e-3):
    """The same tree and dtypes, and each leaf within `tolerance` of the largest entry expected."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == e.dtype
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, 0, tolerance * np.abs(e).max(), equal_nan=False)
