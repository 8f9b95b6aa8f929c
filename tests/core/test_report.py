import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp
from tests.helpers import poisoned, random_tree, run, step_fn

GOOD, BAD = random_tree(1), poisoned(random_tree(1))


def explained(gradients, *stages):
    params, state = run(optx.chain(*stages, optx.sgd(0.1)), random_tree(), gradients)
    return optx.explain(state, params)


def test_report_follows_the_run_under_jit():
    tx = optx.chain(amp.dynamic_loss_scale(8), optx.clip_by_global_norm(0.1))
    state = tx.init(jnp.zeros(2))
    assert optx.report(state) == (0, 0, 0, True, 0, 8)
    for grads, expected in [
        ([24.0, 32.0], (1, 0, 0, True, 5, 8)),
        ([np.inf, 0.0], (1, 1, 1, False, np.inf, 4)),
        ([np.inf, 0.0], (1, 2, 2, False, np.inf, 2)),
        ([0.0, 6.0], (2, 2, 0, True, 3, 2)),
    ]:
        _, state = tx.update(jnp.array(grads), state)
        assert jax.jit(optx.report)({"held": [state]}) == expected
    assert optx.report(optx.chain().init(0.0)).loss_scale == 1


def test_a_report_outlives_a_donated_state():
    tx = optx.chain(optx.adam())
    state = tx.init(GOOD)
    before = optx.report(state)
    jax.jit(step_fn(tx), donate_argnums=1)(GOOD, state, GOOD)
    assert state.record.steps.is_deleted()
    assert before.steps == 0


def test_explain_a_clean_run():
    counts, advice = explained([GOOD] * 2).splitlines()
    assert counts == "2 steps taken, none skipped."
    assert "optx.checkup(step, *args)" in advice


def test_explain_remembers_the_last_skip():
    text = explained([BAD, GOOD, GOOD | {"b": GOOD["b"] * np.inf}, GOOD, GOOD])
    assert "call 3, 2 good steps ago" in text
    assert "['b']: inf or too large" in text
    assert "['w']" not in text
    assert "skips have cost it 2 of 5 steps (40%)" in text


def test_explain_tells_backing_off_from_stuck():
    scale = amp.dynamic_loss_scale(2**6)
    assert "backing off" in explained([BAD] * 5, scale)
    assert "stuck" not in explained([BAD] * 5, scale)
    stuck = explained([BAD] * 9, scale)
    assert "stuck: 9 skipped in a row, with the loss scale at min_scale" in stuck
    assert "bfloat16" in stuck
    assert "lower static scale" in explained([BAD] * 9, amp.static_loss_scale(2**6))
    assert "skips often" in explained([BAD, GOOD] * 30)


def test_explain_names_broken_parameters_and_cuts_long_lists():
    tx, params = optx.chain(), [jnp.float32(np.nan)] * 11
    text = optx.explain(tx.update(params, tx.init(params))[1], params)
    assert "parameters are not finite" in text
    assert text.count("and 3 more") == 2


def test_explain_names_the_right_leaf_beside_inert_ones():
    params = {"a": jnp.arange(2), "b": None, "c": jnp.ones(2), "d": jnp.ones(2)}
    grads = params | {"a": np.zeros(2, jax.dtypes.float0), "d": jnp.full(2, np.nan)}
    assert "  ['d']: NaN" in optx.explain(run(optx.chain(), params, [grads])[1], params)


def test_states_that_cannot_be_read():
    state = optx.chain().init(GOOD)
    with pytest.raises(ValueError, match=r"no skip record.*optx\.chain"):
        optx.report(optx.adam().init(GOOD))
    with pytest.raises(ValueError, match="first argument is the optimizer's state"):
        optx.explain(GOOD, state)
    with pytest.raises(ValueError, match="2 skip records"):
        optx.report([state, state])
    with pytest.raises(ValueError, match=r"1 floating leaves.*made for 2"):
        optx.explain(state, GOOD["w"])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(optx.explain)(state, GOOD)
    with pytest.raises(ValueError, match="batch of states"):
        optx.explain(jax.tree.map(lambda x: x[..., None], state), GOOD)


def test_a_name_cannot_act_on_the_terminal():
    name = "w\x1b[2J\nnext"
    params = {name: jnp.nan}
    key = jax.tree_util.GetAttrKey(name)
    Model = type("Model", (), {"__init__": lambda self, x: setattr(self, "x", x)})
    jax.tree_util.register_pytree_with_keys(
        Model, lambda m: ([(key, m.x)], None), lambda _, x: Model(*x)
    )
    tx = optx.chain(optx.sgd(1))
    texts = [
        optx.explain(tx.update(params, tx.init(params))[1], own) for own in (params, Model(np.nan))
    ]
    exec(compile("fn = lambda x: x @ x", f"/{name}.py", "exec"), scope := {})
    texts.append(str(optx.amp.describe(scope["fn"], jnp.ones((2, 2)))))
    for text in texts:
        assert "w\\x1b[2J\\nnext" in text
        assert "\x1b" not in text
