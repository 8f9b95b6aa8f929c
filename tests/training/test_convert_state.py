"""A run goes on under another transform."""

import collections

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization

import optx
from optx import amp
from tests import catalog, saved_states
from tests.helpers import (
    assert_close,
    assert_same_bits,
    find,
    mostly_full,
    poisoned,
    random_tree,
    run,
    scaled,
    step_fn,
)
from tests.test_saved_states import opened
from tests.workers import mesh_of

pytestmark = pytest.mark.lenient
RATE = optax.linear_schedule(0.1, 0.01, 8)
BEFORE, AFTER = ([random_tree(seed) for seed in seeds] for seeds in ((1, 2, 3), (4, 5, 6)))
groups = lambda w, b: optx.partition({"w": w, "b": b}, {"w": "w", "b": "b"})
their_groups = lambda w, b: optax.partition({"x": w, "y": b}, {"w": "x", "b": "y"})

SAME_RULE = {
    "adamw": (optax.adamw(RATE, weight_decay=0.1), optx.chain(optx.adamw(RATE, weight_decay=0.1))),
    "back to optax": (optx.chain(optx.adam(RATE)), optax.adam(RATE)),
    "into a chain": (optax.lion(RATE), optx.chain(optx.skip_spikes(), optax.lion(RATE))),
    "momentum": (optax.sgd(RATE, 0.9, True), optx.sgd(RATE, momentum=0.9, nesterov=True)),
    "no momentum": (optax.sgd(RATE), optx.sgd(RATE)),
    "in parts": (
        optax.apply_if_finite(optax.chain(optax.clip(9), optax.adam(RATE)), 3),
        optx.chain(optx.scale_by_adam(), optx.scale_by_learning_rate(RATE)),
    ),
    "injected": (optax.inject_hyperparams(optax.sgd)(RATE, 0.5), optx.sgd(RATE, momentum=0.5)),
    "groups": (
        their_groups(optax.adam(RATE), optax.sgd(RATE)),
        groups(optx.adam(RATE), optx.sgd(RATE)),
    ),
    "split": (optx.nadam(RATE), groups(optx.nadam(RATE), optx.nadam(RATE))),
    "merged": (groups(optx.nadam(RATE), optx.nadam(RATE)), optx.nadam(RATE)),
    "two of a kind": (
        optx.chain(optx.trace(0.1), optx.sgd(RATE, momentum=0.9)),
        optx.chain(optx.scale(1), optx.chain(optx.trace(0.1)), optax.sgd(RATE, 0.9)),
    ),
    "mid-window": (
        optx.accumulate(optx.adam(RATE), 2),
        optx.chain(optx.accumulate(optx.adam(RATE), lambda count: 1 + count.clip(max=1))),
    ),
    "schedule-free": (
        optax.contrib.schedule_free_adamw(0.1),
        optx.chain(optax.contrib.schedule_free_adamw(0.1)),
    ),
    "adafactor": (
        optax.adafactor(RATE, 2),
        optx.chain(optx.record_norms("g"), optax.adafactor(RATE, 2)),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("name", SAME_RULE)
def test_a_run_goes_on_as_it_would_have(name):
    old, new = SAME_RULE[name]
    params, state = run(old, random_tree(), BEFORE)
    moved, _ = run(new, params, AFTER, optx.convert_state(state, new, params))
    assert_close(moved, run(old, params, AFTER, state)[0], 1e-4, 1e-5)
    assert abs(moved["w"] - run(new, params, AFTER)[0]["w"]).max() > 1e-3


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(catalog.TRANSFORMS, catalog.SAMPLE))
def test_converting_to_the_same_transform_changes_no_bit_and_shares_no_buffer(name):
    tx, tree = optx.chain(catalog.TRANSFORMS[name]), catalog.mixed_tree
    params, state = run(tx, tree(), [tree(1), poisoned(tree(2)), tree(3), tree(4)])
    # The state of these holds a plain tree, which does not say what made it.
    converted = optx.convert_state(state, tx, params, old_tx=tx if "chain" in name else None)
    assert_same_bits(converted, state)
    jax.tree.map(lambda x: x.delete(), converted)
    assert not any(x.is_deleted() for x in jax.tree.leaves(state))


# The one left out has buffers for a frozen leaf, which are dropped: see test_saved_states.py.
SAME_LEAVES = [name for name in saved_states.FORMATS if name != "dgc_with_frozen"]


@pytest.mark.parametrize("name", mostly_full(SAME_LEAVES, ["int8_in_one_box"]))
def test_a_saved_state_converts_whole(name):
    (params, state), _ = opened(name)
    tx, *_ = saved_states.in_rounds() if name == "local_steps" else saved_states.FORMATS[name]
    tx = amp.decorate(params, tx, level="O2")[1] if name == "decorated" else tx
    converted = optx.convert_state(state, tx, params)
    assert_same_bits(jax.tree.leaves(converted), jax.tree.leaves(state))


@pytest.mark.sweep
@pytest.mark.parametrize("params", [jnp.ones(()), jnp.ones(3), [jnp.ones(2), jnp.ones(())]])
def test_parameters_that_are_not_a_dict(params):
    old, new = optax.adam(RATE), optx.chain(amp.dynamic_loss_scale(1), optx.adam(RATE))
    params, state = run(old, params, [params] * 2)
    moved, _ = run(new, params, [params], optx.convert_state(state, new, params))
    assert_close(moved, run(old, params, [params], state)[0], 1e-4)


def adamw(state_dtype, extra_bits, foreign=False):
    inner = optx.adamw(0.01, state_dtype=state_dtype)
    if foreign:
        inner = optx.compact(optax.adamw(0.01, weight_decay=0.01), mu=state_dtype, nu=state_dtype)
    return amp.master_weights(optx.chain(inner), extra_bits=extra_bits)


SETTINGS = [(None, None), ("int8", 8), ("bfloat16", 16), ("int8", 16, True)]
PAIRS = [(a, b) for a in SETTINGS for b in SETTINGS if a != b]


@pytest.mark.full
@pytest.mark.parametrize("pair", mostly_full(PAIRS, PAIRS[:1]), ids=str)
def test_moments_and_masters_cross_formats(pair):
    (old, new), tree = (adamw(*own) for own in pair), lambda seed: catalog.tree("master", seed)
    params, state = run(old, tree(0), map(tree, (1, 2, 3)))
    converted = optx.convert_state(state, new, params)
    start = amp.master_params(state, params)
    assert_close(amp.master_params(converted, params), start, 2.0**-15, 1e-7)
    ends = [
        amp.master_params(*run(tx, params, [tree(4)], own)[::-1])["w"] - start["w"]
        for tx, own in ((old, state), (new, converted))
    ]
    assert np.linalg.norm(ends[0] - ends[1]) < 0.05 * np.linalg.norm(ends[0])


def test_masters_can_be_added_and_dropped():
    old, tree = optx.adam(), lambda seed: catalog.tree("adam", seed)
    params, state = run(old, tree(0), [tree(1)])
    half, new = amp.decorate(params, old, level="O2")
    with_masters = optx.convert_state(state, new, half)
    assert_same_bits(amp.master_params(with_masters, half), params)
    assert_same_bits(optx.convert_state(with_masters, old, params), state)


def test_the_loss_scale_can_be_added_kept_bounded_and_dropped():
    with_scale = lambda scale: optx.chain(scale, optx.adam())
    old, params = with_scale(amp.dynamic_loss_scale(64)), random_tree()
    state = old.init(params)
    for grads in (poisoned(BEFORE[0]), BEFORE[1]):
        params, state = step_fn(old)(params, state, scaled(grads, state))
    scale_under = lambda scale: optx.convert_state(state, with_scale(scale), params).loss_scale
    kept = scale_under(amp.dynamic_loss_scale(growth_interval=7))
    assert (kept.scale, kept.good_steps, kept.growth_interval) == (32, 1, 7)
    assert scale_under(amp.dynamic_loss_scale(8, max_scale=16)).scale == 16
    assert scale_under(amp.static_loss_scale(4)).scale == 4

    without = optx.convert_state(state, optx.chain(optx.adam()), params)
    assert optx.report(without)[:2] == (1, 1)
    again = optx.convert_state(without, old, params)
    assert_same_bits(again._replace(loss_scale=None), state._replace(loss_scale=None))
    assert again.loss_scale.scale == 64


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", [optx.adam(RATE), optx.sgd(RATE), optax.adam(RATE)])
def test_an_unfrozen_group_starts_fresh_and_the_other_goes_on(optimizer):
    old, new = (optx.chain(groups(optimizer, b)) for b in (optx.freeze(), optimizer))
    params, state = run(old, random_tree(), BEFORE)
    end, after = run(new, params, AFTER, optx.convert_state(state, new, params))
    assert_close(end["w"], run(old, params, AFTER, state)[0]["w"])
    assert_close(end["b"], run(optimizer, params, AFTER)[0]["b"])
    frozen_again = optx.convert_state(after, old, end)
    assert_same_bits(frozen_again.inner[0].groups["w"], after.inner[0].groups["w"])


def test_a_gates_window_is_carried_if_it_fits():
    gated = lambda *gates: optx.chain(*gates, optx.sgd(1.0))
    old = gated(optx.skip_spikes(window=4))
    _, state = run(old, 0.0, [1.0, 1.1, 0.9, 50.0])
    new = gated(optx.skip_spikes(window=8), optx.skip_spikes(window=4, threshold=9))
    converted = optx.convert_state(state, new, 0.0)
    assert [int(own.written) for own in converted.inner[:2]] == [0, 3]
    assert "a gate vetoed it" in optx.explain(optx.convert_state(state, gated(), 0.0), 0.0)


def test_adams_moments_serve_nadam_without_a_jump():
    params, state = run(optx.adam(0.1), 0.0, [1.0] * 50)
    new = optx.nadam(0.1)
    assert_close(new.update(1.0, optx.convert_state(state, new, params))[0], -0.1, 0.02)


def test_leaves_may_come_and_go():
    old, new = optx.chain(optx.adam()), optx.chain(optx.adam())
    params, state = run(old, random_tree(), BEFORE)
    fewer = optx.convert_state(state, new, {"w": params["w"]})
    assert_same_bits(fewer.inner[0].mu, {"w": state.inner[0].mu["w"]})
    more = optx.convert_state(fewer, new, params)
    assert optx.report(run(new, params, AFTER, more)[1]).steps == 6


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            optx.adam(),
            optax.lion(1.0),
            r"mu\['b'\] has no place.*gathered from the gradients is lost",
        ),
        (optax.amsgrad(1.0), optx.adam(amsgrad=True), r"nu_max\['b'\] has no place"),
        (optx.accumulate(optx.sgd(1), 2), optx.sgd(1), "micro-batches are lost"),
        (optx.dgc(momentum=0, sparsity=(0.5,), min_size=4), optx.sgd(1), r"v\['w'\] has no place"),
        (optx.adam(), optx.sgd(1), r"mu\['b'\] has no place"),
        (optax.adam(1.0), optax.flatten(optax.adam(1.0)), r"mu\['b'\] has no place"),
        (optax.flatten(optax.adam(1.0)), optax.sgd(1.0), "mu has no place"),
        (optax.MultiSteps(optax.sgd(1), 4), optax.MultiSteps(optax.sgd(1), 2), "close its windows"),
        (optax.sgd(1.0, 0.9), optax.sgd(RATE, 0.9), "does not know the number of updates"),
        (optx.sgd(RATE), optx.adam(RATE), "from update 3 with no second moment"),
    ],
)
def test_a_loss_is_refused_unless_it_is_asked_for(old, new, message):
    params, state = run(old, random_tree(), BEFORE)
    with pytest.raises(ValueError, match=f"(?s){message}.*discard=True"):
        optx.convert_state(state, new, params)
    converted = optx.convert_state(state, new, params, discard=True)
    assert jax.tree.structure(converted) == jax.tree.structure(new.init(params))


def test_a_renamed_leaf_is_said():
    params, state = run(optx.trace(0.5), random_tree(), BEFORE)
    with pytest.raises(ValueError, match="check for a renamed one"):
        optx.convert_state(state, optx.trace(0.5), {"w": params["w"], "bias": params["b"]})


def test_what_would_need_a_guess_is_refused():
    params, state = run(optx.chain(optx.trace(0.1), optx.trace(0.9)), random_tree(), BEFORE)
    with pytest.raises(
        ValueError, match=r"trace for b is in .*inner\[0\].*inner\[1\].*cannot tell"
    ):
        optx.convert_state(state, optx.trace(0.9), params)
    _, state = run(groups(optx.adam(), optx.accumulate(optx.adam(), 3)), params, BEFORE)
    with pytest.raises(ValueError, match=r"state\.count .* differ in it.*separate groups"):
        optx.convert_state(state, optx.adam(), params)


def test_bad_arguments_are_named():
    tx, params = optx.adam(), random_tree()
    state = optax.adam(1.0).init(params)
    raw = serialization.msgpack_restore(serialization.to_bytes(state))
    for arguments, message in [
        ((raw, tx, params), "Restore a checkpoint into the structure"),
        ((params, tx, params), "The order is"),
        ((tx, state, params), "tx must have init and update"),
        ((state, optx.adam, params), "If it is a factory"),
        ((state, tx, {"params": params}), "no path in it is one of params"),
        ((state, tx, params | {"w": jnp.ones(7)}), r"mu\['w'\] has shape \(2, 3\), but .* \(7,\)"),
        ((jax.eval_shape(lambda: state), tx, params), "needs real arrays"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optx.convert_state(*arguments)


@pytest.mark.parametrize(
    "other", [optax.adam(1.0), optx.adam(), optx.chain(amp.dynamic_loss_scale(), optx.adam())]
)
def test_the_error_for_another_transforms_state_points_here_and_not_at_the_order(other):
    with pytest.raises((TypeError, ValueError), match="convert_state") as caught:
        optx.chain(optx.adam()).update(BEFORE[0], other.init(BEFORE[0]), BEFORE[0])
    assert "order" not in str(caught.value)


@pytest.mark.full
@pytest.mark.parametrize("workers", mostly_full([1, 2, 4], [2]))
def test_what_the_workers_still_owe_survives_a_change_in_their_number(workers):
    """Without momentum, all that was ever computed is in the parameters or in the residuals."""
    axis = mesh_of(1).axis_names[0]
    tx = optx.chain(optx.dgc(momentum=0, sparsity=(0.75,), min_size=4, axis_name=axis), optx.sgd(1))
    batch, w = np.random.default_rng(0).normal(size=(4, 16)).astype("f"), jnp.zeros(16)
    trainer = lambda n: optx.data_parallel(lambda w, x: jnp.mean(x @ w), tx, mesh_of(n))
    init, step = trainer(4)
    w, old, _ = step(w, init(w), batch)
    assert_same_bits(optx.convert_state(old, tx, w), old)
    init, step = trainer(workers)
    w, state, _ = step(w, optx.convert_state(old, init, w), batch)
    assert state.inner[0].v.shape == (workers, 16)
    assert_close(np.mean(np.asarray(state.inner[0].v), 0) - np.asarray(w), 2 * batch.mean(0), 1e-4)

    alone = optx.chain(optx.dgc(momentum=0, min_size=4))
    assert_close(
        optx.convert_state(old, alone, w).inner[0].v, np.mean(np.asarray(old.inner[0].v), 0)
    )


@pytest.mark.full
def test_the_result_is_sharded_like_the_new_parameters():
    tree, tx = lambda seed: catalog.tree("adam", seed)["w"], optx.adam(state_dtype="int8")
    on = lambda n, x: jax.device_put(
        x, jax.NamedSharding(mesh_of(n), jax.P(*mesh_of(n).axis_names))
    )
    params, state = run(optax.adam(0.1), on(2, tree(0)), [on(2, tree(1))])
    params = on(4, params)
    converted = optx.convert_state(state, tx, params)
    shardings = lambda state: jax.tree.map(lambda x: x.sharding, state)
    assert shardings(converted) == shardings(tx.init(params))
    assert run(tx, params, [params], converted)[1].count == 2


@pytest.mark.full
def test_linen_with_annotations_and_equinox():
    tree, new = lambda seed: catalog.tree("adam", seed), optx.chain(optx.adam(state_dtype="int8"))
    boxed = lambda t: t | {"w": linen.Partitioned(t["w"], (None, "m"))}
    module = lambda t: eqx.tree_at(
        lambda m: (m.weight, m.bias), eqx.nn.Linear(1, 1, key=jax.random.key(0)), (t["w"], t["b"])
    )
    ends = []
    for host in (lambda t: t, boxed, module):
        params, state = run(optax.adam(1e-3), host(tree(0)), [host(tree(1))])
        end, _ = run(new, params, [host(tree(2))], optx.convert_state(state, new, params))
        ends.append(max(jax.tree.leaves(end), key=np.size))
    assert_close(ends[1:], ends[:1] * 2, 0, 3e-4)


@pytest.mark.full
def test_an_nnx_optimizer_takes_the_result():
    model, x = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), catalog.tree("adam")["w"]
    step = nnx.jit(lambda model, opt: opt.update(model, nnx.grad(lambda m: m(x).var())(model)))
    old = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    step(model, old)
    twin, tx = nnx.clone(model), optx.chain(optx.adam(0.01, state_dtype="int8"))
    new = nnx.Optimizer(twin, tx, wrt=nnx.Param)
    new.opt_state = optx.convert_state(old, new, nnx.state(model, nnx.Param))
    for pair in ((model, old), (twin, new)):
        step(*pair)
    assert_close(twin.kernel[...], model.kernel[...], 0, 1e-3)
    assert find(new.opt_state, optx.AdamState).count[...] == 2


def test_a_count_within_a_window_is_neither_lent_nor_borrowed():
    plateau, params = optax.contrib.reduce_on_plateau(accumulation_size=5), random_tree()
    _, state = run(optax.adam(1.0), params, BEFORE)
    assert optx.convert_state(state, optx.chain(optx.adam(), plateau), params).inner[1].count == 0
    _, state = plateau.update(params, plateau.init(params), value=1.0)
    with pytest.raises(ValueError, match="does not know the number of updates"):
        optx.convert_state(state, optx.sgd(RATE), params)


def test_multi_steps_lends_its_update_count_and_its_open_window_is_said_to_be_lost():
    old, new = optax.MultiSteps(optax.sgd(0.1), 3), optx.accumulate(optx.sgd(0.1), lambda n: n + 1)
    params, state = run(old, random_tree(), BEFORE + AFTER)
    converted = optx.convert_state(state, new, params)
    assert converted.inner.count == optx.convert_state(converted, old, params).gradient_step == 2
    with pytest.raises(ValueError, match="micro-batches are lost"):
        optx.convert_state(run(old, params, BEFORE[:1], state)[1], new, params)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (optax.sgd(1.0, 0.9), optax.sgd(RATE, 0.9)),
        (optax.rmsprop(1.0), optax.rmsprop(RATE)),
        (optax.sgd(1.0), optx.sgd(RATE)),
        (optax.adamw(1.0), optax.adamw(1.0, weight_decay=RATE)),
        (optax.lion(1.0), optax.inject_hyperparams(optax.lion)(RATE)),
    ],
)
def test_a_new_schedule_takes_the_runs_count(old, new):
    params, state = run(optx.chain(old), random_tree(), [*BEFORE, poisoned(AFTER[0])])
    converted = optx.convert_state(state, optx.chain(new), params)
    assert {int(n) for _, n in optax.tree.get_all_with_path(converted, "count")} == {3}


def test_so_does_one_for_the_window_if_the_old_window_is_known():
    old, new = (optx.chain(optx.accumulate(optax.sgd(1), n)) for n in (2, lambda count: count))
    params, state = run(old, random_tree(), BEFORE + AFTER[:2])
    with pytest.raises(ValueError, match="does not know the number of updates"):
        optx.convert_state(state, new, params)
    assert optx.convert_state(state, new, params, old_tx=old).inner[0].inner.count == 2


@pytest.mark.sweep
@pytest.mark.parametrize("lengths", [(4, 4), (4, 5), (5, 4)])
@pytest.mark.parametrize("kind", ["MultiSteps", "apply_every"])
def test_an_open_window_of_optaxs_that_fits_is_kept(kind, lengths):
    build = lambda n: (
        optax.MultiSteps(optax.scale(n), n) if kind[0] == "M" else optax.apply_every(n)
    )
    old, new = map(build, lengths)
    _, state = run(old, 0.0, [1.0] * 3)
    state = optx.convert_state(state, new, 0.0)
    assert_close(run(new, 0.0, [1.0] * (lengths[1] - 3), state)[0], lengths[1])


def longest_step(tx, params, state, grads):
    """The longest step of the leaf "b", over 60 steps on the given gradients."""
    step = lambda state, own: tx.update(own, state, params)[::-1]
    return abs(jax.lax.scan(step, state, grads)[1]["b"]).max()


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1e-4, 1.0])
@pytest.mark.parametrize("adam", [optx.adam, optax.adam, optax.adamw])
def test_a_leaf_that_joins_late_takes_steps_of_the_usual_length(adam, size):
    tx, params = optx.chain(adam(1.0)), {"b": jnp.zeros(3), "w": jnp.zeros(2)}
    grads = lambda n, tree: jax.tree.map(lambda x: jnp.full((n, *x.shape), size), tree)
    few = {"w": params["w"]}
    step = lambda state, own: tx.update(own, state, few)[::-1]
    state, _ = jax.lax.scan(step, tx.init(few), grads(5000, few))
    state = optx.convert_state(state, tx, params)
    assert 0.9 < longest_step(tx, params, state, grads(60, params)) < 1.25


@pytest.mark.parametrize(
    ("old", "least"), [(optx.chain(optx.sgd(1.0)), 0.9), (optx.sgd(1.0, momentum=0.9), 0.05)]
)
def test_a_new_adam_goes_on_with_the_schedule(old, least):
    params, new = {"b": jnp.zeros(3)}, optx.adam(optx.warmup_cosine(1.0, 800, 10**6))
    grads = lambda n: {"b": jnp.full((n, 3), 1e-3)}
    state, _ = jax.lax.scan(lambda s, g: old.update(g, s)[::-1], old.init(params), grads(900))
    state = optx.convert_state(state, new, params, discard=True)
    assert_close(optx.metrics(new, state)["learning_rate"], 1, 1e-4)
    assert least < longest_step(new, params, state, grads(60)) < 1.25


def test_a_new_adam_without_a_schedule_starts_its_own_count():
    params, state = run(optx.sgd(RATE), random_tree(), BEFORE)
    assert optx.convert_state(state, optx.adam(), params).count == 0


def test_a_leaf_that_optax_freezes_goes_without_asking():
    params, state = run(optax.adam(1.0), random_tree(), BEFORE)
    new = their_groups(optax.adam(1.0), optax.set_to_zero())
    assert_same_bits(
        optax.tree.get(optx.convert_state(state, new, params), "mu")["w"], state[0].mu["w"]
    )
    with pytest.raises(ValueError, match=r"mu\['b'\] has no place"):
        optx.convert_state(state, their_groups(optax.adam(1.0), optax.sgd(1.0)), params)


def test_settings_are_the_new_ones_unless_they_were_set_by_hand():
    injected = lambda rate: optax.inject_hyperparams(optax.sgd)(rate, momentum=0.5)
    params, state = run(injected(1.0), random_tree(), BEFORE)
    rate = lambda tx, **kw: optx.convert_state(state, tx, params, **kw).hyperparams["learning_rate"]
    assert_close([rate(injected(0.01)), rate(injected(0.01), old_tx=injected(1.0))], [0.01, 0.01])
    state.hyperparams["learning_rate"] = jnp.float32(0.5)
    assert rate(injected(1.0), old_tx=injected(1.0)) == 0.5


def decayed(tx):
    return optax.chain(optax.add_decayed_weights(0.1), tx)


def noisy(lib, tx):
    return lib.chain(optax.clip(0.01), optax.add_noise(1.0, 0.55, key=0), tx)


def keyed(pack):
    """A user's stage that adds noise, and keeps its key in a plain tree."""

    def update(grads, state, params=None):
        key, own = jax.random.split(*jax.tree.leaves(state))
        return jax.tree.map(lambda g: g + jax.random.normal(own, g.shape), grads), pack(key)

    return optx.GradientTransformation(lambda params: pack(jax.random.key(3)), update)


def pruned():
    """A user's stage that runs on the real shapes alone."""

    def update(grads, state, params=None):
        chex.assert_shape(grads["w"], (2, 3))
        return grads | {"w": grads["w"] * np.eye(2, 3, dtype="f")}, state

    return optx.GradientTransformation(lambda params: (), update)


def counted():
    return optx.GradientTransformation(lambda params: 0, lambda g, n, params=None: (g, n + 1))


def built_twice(build):
    return build(), optx.chain(build())


LATE = optx.piecewise_constant([3], [0.0, 0.1])
MOMENTUM = optx.sgd(0.1, momentum=0.9)
KNOWN_BY_OLD_TX = {
    "decay": (decayed(optax.adam(0.1)), optx.chain(optx.add_decayed_weights(0.1), optx.adam(0.1))),
    "to decay": (
        optx.chain(optx.add_decayed_weights(0.1), optx.adam(0.1)),
        decayed(optax.adam(0.1)),
    ),
    "noise": (noisy(optax, optax.adam(0.1)), noisy(optx, optx.adam(0.1))),
    "noisy momentum": (noisy(optax, optax.sgd(1, 0.9)), noisy(optx, optx.sgd(1, momentum=0.9))),
    "after the rate": (
        optax.chain(optax.scale(-0.1), optax.trace(0.9)),
        optx.chain(optx.scale(-0.1), optx.trace(0.9)),
    ),
    "after the rates of groups": (
        optx.chain(groups(optx.sgd(0.1), optax.sgd(0.1)), optx.trace(0.9)),
        optax.chain(optax.sgd(0.1), optax.trace(0.9)),
    ),
    "sam": built_twice(lambda: optax.contrib.sam(optax.adam(0.1), optax.adam(0.01))),
    "late": built_twice(lambda: optax.conditionally_transform(optax.adam(0.1), lambda n: n > 1)),
    "in a window": (
        optax.MultiSteps(optax.adam(0.1), 3),
        optx.accumulate(optx.adam(0.1), 3),
    ),
    "pruned": built_twice(lambda: optx.chain(pruned(), optx.sgd(RATE, momentum=0.9))),
    "pruned, in parts": built_twice(lambda: optx.chain(pruned(), optax.trace(0.9), optx.scale(-1))),
    "one group ascends": tuple(
        optx.chain(groups(optx.scale(-1), optx.scale(1)), last)
        for last in (MOMENTUM, groups(MOMENTUM, MOMENTUM))
    ),
    "a counter joins": (optax.adam(RATE), optx.chain(counted(), optx.adam(RATE))),
    "key in a tuple": built_twice(lambda: keyed(lambda key: (key,))),
    "key in a dict": built_twice(lambda: keyed(lambda key: {"key": key})),
}


@pytest.mark.parametrize("name", KNOWN_BY_OLD_TX)
def test_the_same_rule_is_known_whatever_stands_around_it(name):
    old, new = KNOWN_BY_OLD_TX[name]
    params, state = run(old, random_tree(), BEFORE)
    moved, _ = run(new, params, AFTER, optx.convert_state(state, new, params, old_tx=old))
    assert_close(moved, run(old, params, AFTER, state)[0], 1e-4, 1e-4)


def test_ascent_needs_no_old_tx():
    tx = optx.chain(optx.scale(-1), MOMENTUM)
    params, state = run(tx, random_tree(), BEFORE)
    assert_same_bits(optx.convert_state(state, tx, params), state)


def test_a_stage_that_runs_only_outside_jit_is_known_by_what_it_does():
    def build():
        update = lambda g, s, p=None: (g, s + g if float(g) > 0 else s)
        return optx.GradientTransformation(jnp.zeros_like, update)

    old, w = build(), jnp.zeros(())
    assert optx.convert_state(old.update(w + 2, old.init(w))[1], build(), w, old_tx=old) == 2


@pytest.mark.parametrize(
    "tx",
    [optax.adafactor(1.0, 2), optax.sm3(1.0), optax.contrib.madgrad(1.0), optax.rprop(1.0)],
    ids=["adafactor", "sm3", "madgrad", "rprop"],
)
def test_rows_that_join_take_no_longer_steps_whatever_the_second_moment_is_called(tx):
    noise = lambda seed, *shape: jax.random.normal(jax.random.key(seed), shape)

    def train(carry, grad):
        update, state = tx.update(grad, carry[1], carry[0])
        return (carry[0], state), update

    (w, state), _ = jax.lax.scan(train, (w := jnp.ones((8, 4)), tx.init(w)), noise(0, 1000, 8, 4))
    state = optx.convert_state(state, tx, w := jnp.ones((12, 4)), grow=True)
    steps = abs(jax.lax.scan(train, (w, state), noise(1, 5, 12, 4))[1])
    assert steps[:, 8:].mean() < 1.25 * steps[:, :8].mean()


@pytest.mark.full
def test_a_key_goes_into_rounds_and_out_of_them():
    plain, w = optax.noisy_sgd(0.1, key=jax.random.key(1)), jnp.ones(2)
    w, state = run(plain, w, [w])
    init, _ = optx.local_steps(lambda w, x: w @ x[0], plain, optx.sgd(1.0), mesh_of(2), every=1)
    for tx in (init, init, plain):
        state = optx.convert_state(state, tx, w)
    assert_same_bits(state, run(plain, w, [w])[1])


@pytest.mark.full
@pytest.mark.parametrize("window", [optx.accumulate, optax.MultiSteps])
def test_the_open_window_of_a_worker_that_leaves_is_said_to_be_lost(window):
    inner, w = optx.chain(window(optx.sgd(0.1), 2)), jnp.ones(2)
    rounds = lambda n: optx.local_steps(
        lambda w, x: w @ x[0], inner, optx.sgd(1.0), mesh_of(n), every=1
    )
    init, step = rounds(2)
    w, half_full, _ = step(w, init(w), batches := jnp.ones((1, 2, 2)))
    w, closed, _ = step(w, half_full, batches)
    optx.convert_state(half_full, init, w)
    for tx in (inner, rounds(1)[0]):
        optx.convert_state(closed, tx, w)
        with pytest.raises(ValueError, match="worker 1 has no successor"):
            optx.convert_state(half_full, tx, w)


def test_an_open_window_that_holds_a_mean_is_not_read_as_a_sum():
    old, new = (optax.MultiSteps(optax.sgd(1.0), 4, use_grad_mean=x) for x in (True, False))
    for first, second, old_tx in [(old, new, None), (new, old, new)]:
        with pytest.raises(ValueError, match="a mean or a sum"):
            optx.convert_state(run(first, 0.0, [1.0] * 3)[1], second, 0.0, old_tx=old_tx)
        assert optx.convert_state(run(first, 0.0, [1.0] * 4)[1], second, 0.0).gradient_step == 1


def test_a_schedule_is_not_set_back_to_the_count_of_a_younger_adam():
    apart = optx.chain(optx.scale_by_adam(), optx.scale_by_learning_rate(RATE))
    params, state = run(optx.sgd(RATE), random_tree(), BEFORE)
    params, state = run(apart, params, AFTER[:1], optx.convert_state(state, apart, params))
    with pytest.raises(ValueError, match=r"is at update 4, .* from update 1"):
        optx.convert_state(state, optx.adam(RATE), params)
    assert optx.convert_state(state, optx.adam(0.1), params).count == 1


def test_a_schedule_does_not_start_again_in_a_stage_of_a_users():
    update = lambda grads, n, params=None: (jax.tree.map(lambda g: -RATE(n) * g, grads), n + 1)
    params, state = run(optx.sgd(RATE), random_tree(), BEFORE)
    state = optx.convert_state(state, optx.scale_by_learning_rate(RATE), params)
    with pytest.raises(ValueError, match=r"is at update 3, .* from update 0"):
        optx.convert_state(state, optx.GradientTransformation(lambda p: 0, update), params)


@pytest.mark.parametrize("scale", [optx.scale, optax.scale])
def test_a_group_that_trained_without_state_is_not_taken_to_have_been_frozen(scale):
    old, new = optx.chain(groups(optx.adam(), scale(-0.1))), groups(optx.adam(), optx.sgd(RATE))
    params, state = run(old, random_tree(), BEFORE)
    assert optx.convert_state(state, new, params, old_tx=old).groups["b"].count == 3


@pytest.mark.parametrize(
    "new",
    [
        optx.chain(optax.centralize(), groups(optax.sgd(0.1), optax.adam(0.1))),
        their_groups(optax.sgd(LATE), optax.adam(0.1)),
        optax.partition(
            {"w": optax.lion(LATE), "b": optax.adam(0.1), "unused": optax.set_to_zero()},
            {"w": "w", "b": "b"},
        ),
    ],
)
def test_a_leaf_that_stands_still_at_first_is_not_taken_to_be_frozen(new):
    params, state = run(optx.adam(), random_tree(), BEFORE)
    with pytest.raises(ValueError, match=r"mu\['w'\] has no place"):
        optx.convert_state(state, new, params)


class TestOneClassWithSeveralMeanings:
    SMALL = tuple(jax.tree.map(lambda x: 1e-4 * x, BEFORE))

    @pytest.mark.parametrize(
        "pair",
        [
            (optax.adamax(1.0), optax.adam(1.0)),
            (optax.adamaxw(1.0), optx.adamw(1.0)),
            (optax.contrib.adopt(1.0), optx.adam(1.0)),
            (optax.lars(1.0), optax.sgd(1.0, 0.9)),
            (optax.chain(optax.scale(-1), optax.trace(0.9), optax.clip(9)), optx.trace(0.9)),
            (optx.chain(optx.sgd(1.0), optx.trace(0.9)), optx.sgd(1.0, momentum=0.9)),
            (optx.chain(optax.sgd(1.0), optax.trace(0.9), optax.clip(9)), optx.trace(0.9)),
            (optax.chain(optax.sgd(1.0), optax.masked(optax.trace(0.9), True)), optx.trace(0.9)),
            (optax.named_chain(("a", optax.scale(-1)), ("b", optax.trace(0.9))), optx.trace(0.9)),
            (decayed(optax.adam(1e-5)), decayed(optax.contrib.adopt(1e-5))),
        ],
    )
    def test_it_is_refused_in_both_directions(self, pair):
        for old, new in (pair, pair[::-1]):
            params, state = run(old, random_tree(), self.SMALL)
            for old_tx in (None, old):
                with pytest.raises(ValueError, match="may not mean the same"):
                    optx.convert_state(state, new, params, old_tx=old_tx)
            fresh = optx.convert_state(state, new, params, discard=True)
            assert not any(x.any() for x in jax.tree.leaves(fresh) if x.ndim)

    @pytest.mark.parametrize(
        ("old", "new", "size"),
        [
            (optax.adam(1.0), optx.adam(1.0), 1e4),
            (
                optax.chain(optax.clip(9), optax.trace(0.9), optax.scale(-1)),
                optx.sgd(1, momentum=0.9),
                1,
            ),
            (catalog.running_sum(), optx.accumulate(optx.chain(catalog.running_sum()), 1), 1),
        ],
    )
    def test_where_the_state_does_not_tell_old_tx_does(self, old, new, size):
        params, state = run(old, random_tree(), jax.tree.map(lambda x: size * x, BEFORE))
        with pytest.raises(ValueError, match="pass old_tx"):
            optx.convert_state(state, new, params)
        moved, _ = run(new, params, AFTER, optx.convert_state(state, new, params, old_tx=old))
        assert_close(moved, run(old, params, AFTER, state)[0], 1e-4, 1e-4)

    def test_unrelated_stages_of_a_users_are_not_matched(self):
        def keeping(rule, box=lambda tree: tree):
            update = lambda g, s, p=None: (g, box(jax.tree.map(rule, g)))
            return optx.GradientTransformation(
                lambda p: box(jax.tree.map(jnp.zeros_like, p)), update
            )

        their_class = collections.namedtuple("AdamState", "count mu nu")
        namesake = keeping(abs, lambda tree: their_class(0, tree, tree))
        for old, new in [(keeping(abs), keeping(jnp.square)), (namesake, optx.adam())]:
            params, state = run(optx.chain(old), random_tree(), BEFORE)
            for old_tx in (None, optx.chain(old)):
                with pytest.raises(ValueError, match="has no place"):
                    optx.convert_state(state, optx.chain(new), params, old_tx=old_tx)

    def test_a_state_that_is_not_old_txs_is_refused(self):
        params, state = run(optx.chain(optx.adam()), random_tree(), BEFORE)
        with pytest.raises(TypeError, match="not the state of old_tx"):
            optx.convert_state(state, optx.adam(), params, old_tx=optx.chain(optx.sgd(1)))
