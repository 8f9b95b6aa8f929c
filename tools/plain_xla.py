"""The plain operation behind each workaround of `optx/_base/xla.py`, and a way to put it in.

`tests/base/test_xla.py` uses this to show which workarounds still pay.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from optx._base import xla
from optx._base.numerics import abs_square, keep


def _same(x):
    return x


def _reduction(combine, x, axis):
    return {jnp.add: jnp.sum, jnp.maximum: jnp.max}[combine](jnp.abs(x), axis)


def _switch(branches, operand):
    for flag, branch in branches:
        operand = lax.switch(jnp.argmax(jnp.array([flag, True])), [branch, _same], operand)
    return operand


PLAIN = {
    "LONGEST_FUSED_AXIS": 128,  # It stands for any longer axis.
    "pinned": _same,
    "rounded": lambda x, half: x.astype(half).astype(jnp.float32),
    "keep_bfloat16": keep,
    "materialized_on_cpu": _same,
    "materialized_indices": _same,
    "unmerged": _same,
    "unhoisted": lambda x, changing: x,
    "fused_reduction": _reduction,
    "largest_byte": lambda x: x.max(initial=0).astype(jnp.uint8),
    "weighted_square": lambda weight, x: weight * abs_square(x),
    "weighted_sum": lambda weight, state, x: weight * (state + x),
    "set_in_place": lambda x, indices, values: x.ravel().at[indices].set(values).reshape(x.shape),
    "zeros_after": jnp.zeros_like,
    "ordered_after": lambda x, earlier: x,
    "overwriting": lambda new, old, count: new,
    "each_if": _switch,
    "rare_branch": lambda flag, branch, operand: lax.cond(flag, branch, _same, operand),
    "in_one_kernel": _same,
    "hide_constant": lambda values, count: values,
    "computed_once": lambda scalars, readers: scalars,
    "unfolded": _same,
    "unless_one": lambda compute, gain: compute(gain),
}


@contextlib.contextmanager
def without(name):
    """Give whatever is traced inside the plain operation in place of the workaround `name`."""
    plain = mock.Mock(wraps=PLAIN[name]) if callable(PLAIN[name]) else PLAIN[name]
    jax.clear_caches()  # The package's jitted helpers would reuse their earlier traces.
    try:
        with mock.patch.object(xla, name, plain):
            yield
    finally:
        jax.clear_caches()
    if callable(plain) and not plain.called:
        raise RuntimeError(f"This code never calls xla.{name}, so it shows nothing about it.")
