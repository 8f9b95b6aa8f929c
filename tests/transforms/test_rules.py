"""What the shared code does for an optimizer whose author wrote only the rule for one leaf."""

import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx.transforms._rules import Rule, optimizer, state_class, zero_count
from tests import lion as example
from tests.helpers import assert_same_bits, random_tree, run
from tests.lion import lion
from tests.processes import ROOT


@pytest.mark.lenient
def test_lion_steps_as_optaxs_does_under_a_loss_scale_and_a_clip():
    grads = [random_tree(i) for i in range(1, 9)]
    ours = optx.chain(
        optx.amp.static_loss_scale(8), optx.clip_by_global_norm(1), lion(0.1, weight_decay=0.2)
    )
    theirs = optax.chain(optax.clip_by_global_norm(1), optax.lion(0.1, weight_decay=0.2))
    params, state = random_tree(), ours.init(random_tree())
    for g in grads:
        updates, state = ours.update(jax.tree.map(lambda x: 8 * x, g), state, params)
        params = optx.apply_updates(params, updates)
    expected, (_, (moments, *_)) = run(theirs, random_tree(), grads)
    close = lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6)
    jax.tree.map(close, (params, state.inner[2].mu), (expected, moments.mu))


def test_the_manual_shows_the_lion_that_is_tested_in_25_lines():
    source = inspect.getsource(example)
    rule = source[source.index("from optx") :]
    assert rule in (ROOT / "docs" / "architecture.md").read_text("utf-8")
    assert len(rule.splitlines()) <= 25


def test_a_setting_that_the_core_has_never_heard_of_is_checked():
    with pytest.raises(ValueError, match=r"lion: memory must be in \[0, 1\), got 2. Try 0.99"):
        lion(0.1, memory=2)
    w = jnp.ones(2)
    first = optx.chain(lion(0.1)).init(w)
    step = jax.jit(lambda memory: optx.chain(lion(0.1, memory=memory)).update(w, first, w)[1])
    np.testing.assert_allclose(step(0.75).inner[0].mu, 0.25)
    assert_same_bits((skipped := step(1.5)).inner, first.inner)
    assert "a setting of a stage" in optx.explain(skipped, w)


@state_class(count="count", averages=("total",), squares=("total",))
class RecklessState(NamedTuple):
    count: jax.Array
    total: jax.Array


class Reckless(Rule):
    """Adagrad without an eps or a bound, which divides 0 by 0. It writes its sum with `set`."""

    state_type = RecklessState

    @staticmethod
    def step_leaf(grad, c, total):
        return grad / jnp.sqrt(total.set(total.value + grad * grad))


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_rule_without_a_bound_cannot_spoil_the_weights(state_dtype):
    tx, w = optx.chain(optimizer(Reckless("reckless", state_dtype), 1.0, 0.0)), jnp.ones((64, 64))
    updates, state = jax.jit(tx.update)(w.at[0, 0].set(0), first := tx.init(w))
    assert not updates.any()
    assert_same_bits(state.inner, first.inner)
    assert "a stage made a non-finite update" in optx.explain(state, w)
    for _ in range(4):
        updates, state = jax.jit(tx.update)(3 * w, state)
    np.testing.assert_allclose(updates, -0.5, rtol=0.02)


def test_an_author_needs_no_weight_decay_and_no_import_from_elsewhere():
    class WithInit(Reckless):
        def init(self, params, frozen):
            return RecklessState(zero_count(), self.zeros(params, is_square=True))

    tx, w = optimizer(WithInit("with_init", "int8"), 0.5), jnp.ones((64, 64))
    updates, state = jax.jit(tx.update)(3 * w, tx.init(w), 100 * w)
    np.testing.assert_allclose(updates, -0.5, rtol=0.02)
    assert state.count == 1


def test_an_author_is_told_what_a_state_class_lacks():
    class Plain(NamedTuple):
        count: jax.Array

    with pytest.raises(TypeError, match="declared with @state_class"):
        type("Undeclared", (Rule,), {"state_type": Plain})("undeclared")
    with pytest.raises(ValueError, match="'nu' is in squares, so list it in averages too"):
        state_class(count="count", squares=("nu",))(Plain)

    class Squaring(example.Lion):
        step_leaf = staticmethod(lambda grad, c, mu: mu.add_square(grad))

    tx = optimizer(Squaring("squaring"), 1.0, 0.0)
    with pytest.raises(TypeError, match=r"Add squares=\('mu',\)"):
        tx.update(1.0, tx.init(1.0))
