"""Our transforms inside a wrapper of optax's: each feature works, or the user is told why not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from optx import amp
from tests.helpers import (
    assert_close,
    assert_no_update,
    assert_same_bits,
    first_update,
    run,
    stateless,
)

pytestmark = pytest.mark.lenient
ONE = jnp.ones((), jnp.bfloat16)
MASTERS = optax.inject_hyperparams(lambda rate: amp.master_weights(optx.sgd(rate)))(1e-3)
WINDOW = optx.accumulate(optx.sgd(1.0), 2)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "wrapped", [MASTERS, optax.chain(optx.chain(MASTERS)), optax.flatten(MASTERS)]
)
def test_hidden_master_weights_are_refused_and_the_remedy_works(wrapped):
    with pytest.raises(ValueError, match=r"hides master_weights.*\[0\], which is bfloat16"):
        first_update(optx.chain(wrapped), [ONE])
    params, state = run(amp.master_weights(optx.chain(wrapped)), [ONE], [[ONE]] * 100)
    assert_close(amp.master_params(state, params), [0.9])


def test_they_are_refused_in_a_jitted_update_that_has_been_traced_before():
    masters = amp.master_weights(optx.sgd(1e-3))
    jitted = optx.GradientTransformation(masters.init, jax.jit(masters.update))
    run(jitted, jnp.ones(()), [jnp.ones(())])
    for _ in range(2):
        with pytest.raises(ValueError, match="hides master_weights"):
            run(optx.chain(jitted), ONE, [ONE])


def test_so_is_a_freeze():
    groups, ones = optx.partition({0: optx.freeze(), 1: optx.sgd(1)}, [0, 1]), [jnp.ones(())] * 2
    jitted = optx.GradientTransformation(groups.init, jax.jit(groups.update))
    first_update(jitted, ones)
    with pytest.raises(ValueError, match="hides a freeze"):
        first_update(optx.chain(jitted), ones)


def test_hidden_master_weights_that_would_hold_nothing_are_let_be():
    tx = optx.chain(optax.masked(MASTERS, [False, True]))
    assert_close(first_update(tx, [ONE, jnp.ones(())]), [1, -1e-3])


def test_a_stage_after_a_hidden_accumulate():
    with pytest.raises(ValueError, match="hides accumulate, which adam cannot follow"):
        first_update(optx.chain(optx.chain(optax.chain(WINDOW)), optx.adam()), jnp.ones(2))
    with pytest.raises(ValueError, match="hides accumulate, which add_decayed_weights cannot"):
        stages = optax.chain(WINDOW), optx.add_decayed_weights(0.1), optx.sgd(1.0)
        first_update(optx.chain(*stages), 1.0)


def test_a_wrapper_that_drops_batch_weight_is_refused():
    drop = optx.GradientTransformation(WINDOW.init, lambda u, s, p: WINDOW.update(u, s, p))
    with pytest.raises(ValueError, match="hides accumulate, and does not pass batch_weight on"):
        optx.chain(drop).update(1.0, optx.chain(drop).init(0.0), batch_weight=3)


@pytest.mark.parametrize("weight", [np.nan, -1.0])
def test_the_chain_checks_the_batch_weight_of_a_hidden_accumulate(weight):
    tx = optx.chain(optax.chain(WINDOW), check_updates=False)
    _, state = tx.update(1.0, tx.init(0.0), batch_weight=jnp.array(weight))
    assert_same_bits(state.inner, tx.init(0.0).inner)
    assert "batch_weight, was negative or not finite" in optx.explain(state, 0.0)


@pytest.mark.full
def test_an_extra_argument_of_another_librarys_stage_is_none_of_our_business():
    inner = optx.chain(optx.sgd(1.0), optax.contrib.reduce_on_plateau())
    tx = optx.chain(optax.chain(optax.GradientTransformationExtraArgs(*inner)))
    assert tx.update(1.0, tx.init(0.0), value=1.0)[0] == -1


def test_a_hidden_freeze_is_refused_and_the_remedy_works():
    groups = lambda trained: optx.partition({0: optx.freeze(), 1: trained}, [0, 1])
    clip, grads = optx.clip_by_global_norm(0.5), [100.0, 1.0]
    with pytest.raises(ValueError, match=r"hides a freeze.*\[0\] as trained"):
        first_update(optx.chain(clip, optax.chain(groups(optx.sgd(1.0)))), grads)
    assert first_update(optx.chain(clip, groups(optax.chain(optx.sgd(1.0)))), grads) == [0, -0.5]


@pytest.mark.full
@pytest.mark.parametrize(
    "stages",
    [
        [optax.chain(optx.chain(stateless(jnp.sqrt), check_updates=True))],
        [stateless(jnp.sqrt), optax.chain(optx.chain(optx.trace(0.5)))],
    ],
)
def test_a_hidden_chains_skip_is_the_whole_steps(stages):
    tx = optx.chain(amp.dynamic_loss_scale(1, min_scale=0.25), *stages, optx.adam())
    params, state = run(tx, 0.0, [1.0])
    updates, after = tx.update(-1.0, state, params)
    assert_no_update(updates)
    assert_same_bits(after.inner, state.inner)
    assert (optx.report(after).skipped, optx.report(after).loss_scale) == (1, 1)
    assert "a stage made a non-finite update" in optx.explain(after, params)


class TestTransformsWithAnotherProtocol:
    def test_dpsgd_is_refused_and_its_remedy_gives_optaxs_update(self):
        params, grads = {"w": jnp.ones(3)}, {"w": jnp.arange(12.0).reshape(4, 3)}
        theirs = optax.contrib.dpsgd(0.1, 1.0, 0.5, 0, momentum=0.9)
        for given in (params, None):
            with pytest.raises(ValueError, match=r"Per-example gradients.*optax\.chain\("):
                optx.chain(theirs).update(grads, optx.chain(theirs).init(params), given)
        aggregate = optax.contrib.differentially_private_aggregate(1.0, 0.5, 0)
        remedy = optax.chain(aggregate, optx.chain(optx.sgd(0.1)))
        assert_close(first_update(remedy, grads, params), first_update(theirs, grads, params))

    def test_lookahead_is_refused_and_its_remedy_gives_optaxs_update(self):
        grads = {"w": jnp.arange(3.0)}
        params = optax.LookaheadParams.init_synced({"w": jnp.ones(3)})
        theirs = optax.lookahead(optax.sgd(0.1), 2, 0.5)
        with pytest.raises(ValueError, match=r"LookaheadParams.*optax\.lookahead\(optx\.chain"):
            first_update(optx.chain(theirs), grads, params)
        remedy = optax.lookahead(optx.chain(optx.sgd(0.1)), 2, 0.5)
        assert_close(run(remedy, params, [grads] * 3)[0], run(theirs, params, [grads] * 3)[0])
        assert not optx.report(run(remedy, params, [{"w": np.nan * grads["w"]}])[1]).finite
