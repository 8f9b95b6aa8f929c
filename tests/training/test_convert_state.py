"""A run goes on under another transform."""

import collections
import functools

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
as_same_rule = functools.partial(optx.convert_state, same_rule=True)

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
KNOWN_BY_CLASS = "no momentum", "split", "merged", "mid-window"


@pytest.mark.parametrize("name", SAME_RULE)
def test_a_run_goes_on_as_it_would_have(name):
    old, new = SAME_RULE[name]
    params, state = run(old, random_tree(), BEFORE)
    converted = optx.convert_state(state, new, params, same_rule=name not in KNOWN_BY_CLASS)
    moved, _ = run(new, params, AFTER, converted)
    assert_close(moved, run(old, params, AFTER, state)[0], 1e-4, 1e-5)
    assert abs(moved["w"] - run(new, params, AFTER)[0]["w"]).max() > 1e-3


@pytest.mark.parametrize("name", mostly_full(catalog.TRANSFORMS, catalog.SAMPLE))
def test_converting_to_the_same_transform_changes_no_bit_and_shares_no_buffer(name):
    tx, tree = optx.chain(catalog.TRANSFORMS[name]), catalog.mixed_tree
    params, state = run(tx, tree(), [tree(1), poisoned(tree(2)), tree(3), tree(4)])
    has_foreign_stage = "chain" in name or name == "compact_int8"
    converted = optx.convert_state(state, tx, params, same_rule=has_foreign_stage)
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
    moved, _ = run(new, params, [params], as_same_rule(state, new, params))
    assert_close(moved, run(old, params, [params], state)[0], 1e-4)


def adamw(state_dtype, extra_bits, foreign=False):
    inner = optx.adamw(0.01, state_dtype=state_dtype)
    if foreign:
        inner = optx.compact(optax.adamw(0.01, weight_decay=0.01), mu=state_dtype, nu=state_dtype)
    return amp.master_weights(optx.chain(inner), extra_bits=extra_bits)


SETTINGS = [(None, None), ("int8", 8), ("bfloat16", 16), ("int8", 16, True)]
PAIRS = [(a, b) for a in SETTINGS for b in SETTINGS if a != b]


@pytest.mark.parametrize("pair", mostly_full(PAIRS, PAIRS[:1]), ids=str)
def test_moments_and_masters_cross_formats(pair):
    (old, new), tree = (adamw(*own) for own in pair), lambda seed: catalog.tree("master", seed)
    params, state = run(old, tree(0), map(tree, (1, 2, 3)))
    converted = as_same_rule(state, new, params)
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
    end, after = run(new, params, AFTER, as_same_rule(state, new, params))
    assert_close(end["w"], run(old, params, AFTER, state)[0]["w"])
    assert_close(end["b"], run(optimizer, params, AFTER)[0]["b"])
    frozen_again = as_same_rule(after, old, end)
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


def test_a_leaf_may_go():
    tx = optx.chain(optx.adam())
    params, state = run(tx, random_tree(), BEFORE)
    fewer = optx.convert_state(state, tx, {"w": params["w"]})
    assert_same_bits(fewer.inner[0].mu, {"w": state.inner[0].mu["w"]})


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
        (
            optax.MultiSteps(optax.sgd(1), 4),
            optax.MultiSteps(optax.sgd(1), 2),
            "micro-batches are lost",
        ),
        (optax.sgd(1.0, 0.9), optax.sgd(RATE, 0.9), "does not know the number of updates"),
        (optx.sgd(RATE), optx.adam(RATE), "would fall back from update 3"),
    ],
)
def test_a_loss_is_refused_unless_it_is_asked_for(old, new, message):
    params, state = run(old, random_tree(), BEFORE)
    with pytest.raises(ValueError, match=f"(?s){message}.*discard=True"):
        as_same_rule(state, new, params)
    converted = as_same_rule(state, new, params, discard=True)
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
    with pytest.raises(TypeError, match="same_rule must be a bool"):
        optx.convert_state(state, tx, params, same_rule=tx)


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
    converted = as_same_rule(state, tx, params)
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
        end, _ = run(new, params, [host(tree(2))], as_same_rule(state, new, params))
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
    new.opt_state = as_same_rule(old, new, nnx.state(model, nnx.Param))
    for pair in ((model, old), (twin, new)):
        step(*pair)
    assert_close(twin.kernel[...], model.kernel[...], 0, 1e-3)
    assert find(new.opt_state, optx.AdamState).count[...] == 2


def test_a_count_within_a_window_is_neither_lent_nor_borrowed():
    plateau, params = optax.contrib.reduce_on_plateau(accumulation_size=5), random_tree()
    _, state = run(optax.adam(1.0), params, BEFORE)
    assert as_same_rule(state, optx.chain(optx.adam(), plateau), params).inner[1].count == 0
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
    converted = as_same_rule(state, optx.chain(new), params)
    assert {int(n) for _, n in optax.tree.get_all_with_path(converted, "count")} == {3}


def test_the_calls_that_filled_windows_are_not_taken_for_updates():
    old, new = (optx.chain(optx.accumulate(optax.sgd(1), n)) for n in (2, lambda count: count))
    params, state = run(old, random_tree(), BEFORE + AFTER[:2])
    with pytest.raises(ValueError, match="does not know the number of updates"):
        optx.convert_state(state, new, params)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: optax.MultiSteps(optax.scale(n), n),
        lambda n: optax.MultiSteps(optax.scale(1), n, use_grad_mean=False),
        optax.apply_every,
    ],
)
def test_a_window_of_optaxs_goes_on_only_if_it_is_closed(build):
    """Each of these makes an update from the sum of its window."""
    old, new = build(4), build(3)
    (_, half_full), (_, closed) = (run(old, 0.0, [50.0] * calls) for calls in (2, 4))
    for same_rule in (False, True):
        with pytest.raises(ValueError, match="Convert right after an update") as caught:
            optx.convert_state(half_full, new, 0.0, same_rule=same_rule)
        assert "same_rule" not in str(caught.value)
    for state, discard in [(closed, False), (half_full, True)]:
        converted = optx.convert_state(state, new, 0.0, discard=discard)
        assert_close([run(new, 0.0, [1.0] * n, converted)[0] for n in (2, 3)], [0, 3])


def test_it_steps_no_transform():
    calls = []

    def update(grads, state, params=None):
        calls.append("traced")
        jax.debug.callback(lambda: calls.append("run"))
        return grads, jax.tree.map(jnp.add, state, grads)

    stage = optx.GradientTransformation(lambda p: jax.tree.map(jnp.zeros_like, p), update)
    tx = optx.chain(optax.chain(stage, optax.MultiSteps(optax.adam(0.1), 3)))
    params, state = jax.block_until_ready(run(tx, random_tree(), BEFORE))
    jax.effects_barrier()
    calls.clear()
    with pytest.raises(ValueError, match="plain tree"):
        optx.convert_state(state, tx, params)
    jax.effects_barrier()
    assert not calls
    assert_same_bits(as_same_rule(state, tx, params), state)
    assert not calls


def scanned(tx, params, state, sizes, steps):
    """The last state and all updates, when each leaf's gradient is always its entry of `sizes`."""
    grads = {key: jnp.full_like(x, sizes[key]) for key, x in params.items()}
    return jax.lax.scan(lambda s, _: tx.update(grads, s, params)[::-1], state, length=steps)


def plain_adam():
    """A user's Adam, whose state is a plain tuple."""
    adam = optax.scale_by_adam()

    def update(grads, state, params=None):
        updates, state = adam.update(grads, optax.ScaleByAdamState(*state))
        return updates, tuple(state)

    return optx.GradientTransformation(lambda params: tuple(adam.init(params)), update)


LATE_FALL = optx.piecewise_constant([1000], [8.0, 0.5])
APART = optx.chain(optx.scale_by_adam(), optx.scale_by_learning_rate(LATE_FALL))


class TestALeafThatJoinsAdam:
    """On a constant gradient of any size, each step of a fresh Adam is as long as its rate."""

    def trained(self, tx, leaves="bw"):
        params = {"b": jnp.zeros(3), "w": jnp.zeros(2)}
        some = {key: params[key] for key in leaves}
        return params, scanned(tx, some, tx.init(some), {"b": 1, "w": 1}, 5000)[0]

    def check_steps(self, tx, params, state, rate):
        for size in (0.01, 100):
            updates = scanned(tx, params, state, {"b": size, "w": 1}, 60)[1]
            assert_close(updates, {"b": -rate, "w": -rate}, 1e-3)

    @pytest.mark.parametrize("discard", [False, True])
    @pytest.mark.parametrize(
        "adam", [optx.adam(), optx.nadam(), optax.adamw(1.0), optax.adafactor(1.0), plain_adam()]
    )
    def test_it_is_refused(self, adam, discard):
        for old, leaves in [(adam, "w"), (groups(adam, optx.freeze()), "bw")]:
            params, state = self.trained(old, leaves)
            with pytest.raises(ValueError, match=r"leaf b would join .* its own group") as caught:
                as_same_rule(state, adam, params, discard=discard)
            assert "discard" not in str(caught.value)

    @pytest.mark.parametrize(
        ("adam", "for_new_leaves"),
        [
            (optx.adam(0.5),) * 2,
            (optx.adam(LATE_FALL), APART),
            (APART,) * 2,
            (optax.adam(LATE_FALL),) * 2,
        ],
    )
    def test_in_its_own_group_it_steps_as_under_a_fresh_adam(self, adam, for_new_leaves):
        params, state = self.trained(optx.chain(adam), "w")
        tx = optx.chain(groups(adam, for_new_leaves))
        self.check_steps(tx, params, as_same_rule(state, tx, params), 0.5)

    @pytest.mark.parametrize(
        "gate", [groups(optx.scale(1), optx.freeze()), their_groups(optax.scale(1), optax.scale(0))]
    )
    def test_one_that_was_frozen_in_front_of_adam_joins_too(self, gate):
        params, state = self.trained(old := optx.chain(gate, optx.adam(0.5)))
        assert_same_bits(optx.convert_state(state, old, params), state)
        with pytest.raises(ValueError, match="leaf b would join"):
            optx.convert_state(state, optx.adam(0.5), params)
        tx = groups(optx.adam(0.5), optx.adam(0.5))
        self.check_steps(tx, params, optx.convert_state(state, tx, params), 0.5)

    def test_so_it_does_in_a_group_that_ran_without_leaves(self):
        labels = lambda params: {key: key for key in params}
        tx = optx.partition({"w": optx.adam(0.5), "b": optx.adam(0.5)}, labels)
        params, state = self.trained(tx, "w")
        self.check_steps(tx, params, optx.convert_state(state, tx, params), 0.5)

    @pytest.mark.parametrize("momentum", [0.0, 0.9])
    def test_a_new_adam_does_not_take_over_the_count_of_a_schedule(self, momentum):
        params, state = self.trained(optx.chain(optx.sgd(LATE_FALL, momentum=momentum)))
        tx = optx.chain(optx.adam(LATE_FALL))
        with pytest.raises(ValueError, match=r"from update 5000\. Use chain\(scale_by_adam"):
            optx.convert_state(state, tx, params)
        assert_same_bits(
            optx.convert_state(state, tx, params, discard=True).inner, tx.init(params).inner
        )
        converted = optx.convert_state(state, APART, params, discard=bool(momentum))
        self.check_steps(APART, params, converted, 0.5)

    @pytest.mark.parametrize("tx", [optx.sgd(1.0, momentum=0.9), optax.rmsprop(1.0)])
    def test_a_stage_without_a_bias_correction_takes_it(self, tx):
        params, state = self.trained(tx, "w")
        starts = as_same_rule(state, tx, params), tx.init(params)
        joined, fresh = (scanned(tx, params, s, {"b": 100, "w": 1}, 5)[1]["b"] for s in starts)
        assert_close(joined, fresh)

    def test_so_does_an_adam_that_has_not_stepped(self):
        tx, params = optx.adam(), random_tree()
        converted = optx.convert_state(tx.init({"w": params["w"]}), tx, params)
        assert_same_bits(converted, tx.init(params))


def test_a_new_adam_without_a_schedule_starts_its_own_count():
    params, state = run(optx.sgd(RATE), random_tree(), BEFORE)
    assert optx.convert_state(state, optx.adam(), params).count == 0


def test_only_freeze_says_that_a_leaf_needs_its_moments_no_more():
    params, state = run(optax.adam(1.0), random_tree(), BEFORE)
    with pytest.raises(ValueError, match=r"mu\['b'\] has no place.*optx\.freeze"):
        as_same_rule(state, their_groups(optax.adam(1.0), optax.set_to_zero()), params)
    converted = as_same_rule(state, groups(optax.adam(1.0), optx.freeze()), params)
    assert_same_bits(converted.groups["w"][0].mu["w"], state[0].mu["w"])


def test_settings_are_those_of_the_new_transform():
    injected = lambda rate: optax.inject_hyperparams(optax.sgd)(rate)
    params, state = run(injected(1.0), random_tree(), BEFORE)
    assert optx.convert_state(state, injected(0.25), params).hyperparams["learning_rate"] == 0.25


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


def counted():
    return optx.GradientTransformation(lambda params: 0, lambda g, n, params=None: (g, n + 1))


def built_twice(build):
    return build(), optx.chain(build())


MOMENTUM = optx.sgd(0.1, momentum=0.9)
AMONG_OTHER_STAGES = {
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
    "one group ascends": tuple(
        optx.chain(groups(optx.scale(-1), optx.scale(1)), last)
        for last in (MOMENTUM, groups(MOMENTUM, MOMENTUM))
    ),
    "a counter joins": (optax.adam(RATE), optx.chain(counted(), optx.adam(RATE))),
    "a sum": (catalog.running_sum(), optx.accumulate(optx.chain(catalog.running_sum()), 1)),
    "key in a tuple": built_twice(lambda: keyed(lambda key: (key,))),
    "key in a dict": built_twice(lambda: keyed(lambda key: {"key": key})),
}


@pytest.mark.parametrize("name", AMONG_OTHER_STAGES)
def test_the_same_rule_goes_on_whatever_stands_around_it(name):
    old, new = AMONG_OTHER_STAGES[name]
    params, state = run(old, random_tree(), BEFORE)
    moved, _ = run(new, params, AFTER, as_same_rule(state, new, params))
    assert_close(moved, run(old, params, AFTER, state)[0], 1e-4, 1e-4)


def test_ascent_is_not_taken_for_a_learning_rate():
    tx = optx.chain(optx.scale(-1), MOMENTUM)
    params, state = run(tx, random_tree(), BEFORE)
    assert_same_bits(optx.convert_state(state, tx, params), state)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_new_row_takes_no_longer_steps_where_one_column_has_large_gradients(axis):
    grads = lambda rows: jnp.moveaxis(jnp.ones((rows, 256)).at[:, 0].set(100), 0, axis)
    tx = optx.adam(1.0)
    steps = lambda state, g, n: jax.lax.scan(lambda s, _: tx.update(g, s)[::-1], state, length=n)
    state, _ = steps(tx.init(grads(2)), grads(2), 5000)
    updates = steps(optx.convert_state(state, tx, grads(3), grow=True), grads(3), 60)[1]
    assert abs(updates).max() < 1.001
    assert_close(updates[-1], -1, 0.01)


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
    state = as_same_rule(state, tx, w := jnp.ones((12, 4)), grow=True)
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
    if window is optx.accumulate:
        optx.convert_state(half_full, init, w)
    for tx in (inner, rounds(1)[0]):
        optx.convert_state(closed, tx, w)
        with pytest.raises(ValueError, match="worker 1 has no successor"):
            optx.convert_state(half_full, tx, w)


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


class TestOneClassWithSeveralMeanings:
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
            params, state = run(old, random_tree(), BEFORE)
            with pytest.raises(ValueError, match=r"may not mean the same.*same_rule=True"):
                optx.convert_state(state, new, params)
            fresh = optx.convert_state(state, new, params, discard=True)
            assert not any(x.any() for x in jax.tree.leaves(fresh) if x.ndim)

    @pytest.mark.parametrize("old", [optax.adamax(1.0), optax.contrib.adopt(1.0), optax.adam(1.0)])
    @pytest.mark.parametrize("size", [1e-4, 1, 1e4])
    def test_the_sizes_of_the_moments_decide_nothing(self, old, size):
        params = {"w": jnp.zeros(3)}
        state, _ = scanned(old, params, old.init(params), {"w": size}, 2000)
        with pytest.raises(ValueError, match="Adam, Adamax and ADOPT"):
            optx.convert_state(state, optx.adam(), params)
        fresh = optx.convert_state(state, optx.adam(), params, discard=True)
        assert_same_bits(fresh, optx.adam().init(params))

    @pytest.mark.parametrize(
        ("old", "new"),
        [
            (optax.adamax(1.0), optx.adam(state_dtype="int8")),
            (optax.adagrad(1.0), optx.chain(optax.adagrad(0.1))),
            (catalog.running_sum(), optx.chain(catalog.running_sum())),
        ],
    )
    def test_only_a_state_that_has_moved_needs_the_callers_word(self, old, new):
        params = jnp.ones((64, 64))
        assert_same_bits(optx.convert_state(old.init(params), new, params), new.init(params))
        with pytest.raises(ValueError, match="same_rule=True"):
            optx.convert_state(run(old, params, [params])[1], new, params)

    def test_a_momentum_of_ours_that_stays_after_the_rate_goes_on(self):
        tx = optx.chain(optx.adam(), optx.trace(0.9))
        params, state = run(tx, random_tree(), BEFORE)
        assert_same_bits(as_same_rule(state, tx, params), state)

    def test_a_namesake_of_our_class_is_not_matched(self):
        their_class = collections.namedtuple("AdamState", "count mu nu")
        params = random_tree()
        with pytest.raises(ValueError, match="has no place"):
            as_same_rule(their_class(jnp.int32(3), params, params), optx.adam(), params)


@pytest.mark.lenient
@pytest.mark.parametrize("rate", [optx.scale(-0.1), optax.sgd(0.1), optx.sgd(0.1)])
def test_a_momentum_that_moves_behind_any_kind_of_rate_needs_a_word(rate):
    _, state = run(optx.chain(optx.sgd(0.1, momentum=0.9)), jnp.ones(2), [jnp.ones(2)])
    with pytest.raises(ValueError, match="may come after a learning rate"):
        optx.convert_state(state, optx.chain(rate, optx.trace(0.9)), jnp.ones(2))


def test_a_leaf_that_leaves_a_frozen_group_in_front_of_adam_is_a_late_joiner():
    groups = {"on": optx.scale(1.0), "off": optx.freeze()}
    tx = lambda *labels: optx.chain(optx.partition(groups, list(labels)), optx.adam())
    params, state = run(tx("on", "off", "off"), [1.0] * 3, [[1.0] * 3])
    optx.convert_state(state, tx("on", "off", "off"), params)
    with pytest.raises(ValueError, match="The leaf 1 would join"):
        optx.convert_state(state, tx("on", "on", "off"), params)
