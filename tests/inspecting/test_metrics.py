"""`metrics` and `record_norms`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optx
from optx import amp
from tests import catalog
from tests.helpers import (
    assert_close,
    assert_same_bits,
    mostly_full,
    poisoned,
    random_tree,
    run,
    scaled,
    step_fn,
)
from tests.laws import hosts
from tests.workers import mesh_of
from tools.hlo import Program

RATE = optx.piecewise_constant([1, 2], [0.5, 0.25, 0.125])
norm = lambda tree: np.sqrt(sum(np.sum(np.asarray(x, float) ** 2) for x in jax.tree.leaves(tree)))
groups = lambda w, b: optx.partition({"w": w, "b": b}, {"w": "w", "b": "b"})


def history(tx, key, bad=(), calls=4):
    """A metric before the first call and after each."""
    params, read = random_tree(), jax.jit(lambda state: optx.metrics(tx, state)[key])
    values = [read(state := tx.init(params))]
    for i in range(calls):
        _, state = tx.update(poisoned(params) if i in bad else params, state, params)
        values.append(read(state))
    return [x.item() for x in values]


@pytest.mark.parametrize("name", catalog.TRANSFORMS)
def test_every_transform_gives_scalars_that_outlive_its_state(name):
    tx = optx.chain(catalog.TRANSFORMS[name])
    state = tx.init(catalog.tree(name))
    found, report = optx.metrics(tx, state), optx.report(state)
    jax.tree.map(lambda x: x.delete(), state)
    assert all(np.asarray(x).shape == () for x in found.values())
    assert_same_bits([found[key] for key in report._fields], list(report))
    assert not found.get("updated")
    assert "updated" in found or "chain" in name or name == "compact_int8"


@pytest.mark.sweep
@pytest.mark.lenient
@pytest.mark.parametrize(
    "optimizer",
    [
        optx.adam(RATE),
        optx.scale_by_learning_rate(RATE),
        optx.chain(optx.sgd(2.0), optx.scale_by_learning_rate(lambda count: RATE(count) / 2)),
        optx.compact(optx.nadam(RATE), mu="bfloat16"),
        amp.decorate(random_tree(), optx.sgd(RATE), level="O2")[1],
    ],
)
def test_the_learning_rate_is_that_of_the_last_update(optimizer):
    assert history(optx.chain(optimizer), "learning_rate", [2]) == [0.5, 0.5, 0.25, 0.25, 0.125]


def test_each_group_has_its_rate_and_a_hidden_rate_is_left_out():
    inner = groups(optx.sgd(0.5), groups(optx.freeze(), optx.adam(0.25)))
    rates = lambda tx: {
        key: x
        for key, x in optx.metrics(tx, tx.init(random_tree())).items()
        if key.startswith("learning")
    }
    assert rates(inner) == {"learning_rate/w": 0.5, "learning_rate/b/b": 0.25}
    assert rates(optx.chain(inner, optx.scale_by_learning_rate(4)))["learning_rate/w"] == 2
    assert rates(optx.chain(optax.adam(0.1), optx.scale(3))) == {}
    theirs = {"w": optax.inject_hyperparams(optax.sgd)(0.5), "b": optax.sgd(0.1)}
    assert rates(optx.chain(optax.partition(theirs, {"w": "w", "b": "b"}))) == {}


injected = lambda rate: optax.inject_hyperparams(optax.sgd)(rate)
only = lambda key, tx: optax.masked(tx, {"w": key == "w", "b": key == "b"})
scheduled = lambda learning_rate: optax.chain(
    optax.sgd(learning_rate), optax.scale_by_schedule(RATE)
)
tripled = lambda learning_rate: optax.chain(optax.sgd(learning_rate), optax.scale(3))
crossed = lambda w, b: optx.partition({"w": w, "b": b}, {"w": "b", "b": "w"})


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("stages", "keys"),
    [
        ([optx.sgd(0.1), groups(optx.scale(0.5), optx.scale(2))], "bw"),
        ([groups(optx.sgd(0.1), optx.sgd(0.2)), groups(optx.scale(0.5), optx.scale(2))], "bw"),
        ([groups(optx.sgd(0.1), optx.sgd(0.2)), crossed(optx.scale(0.5), optx.scale(2))], ""),
        ([groups(optx.sgd(0.1), optx.sgd(0.2)), crossed(optx.trace(0), optx.trace(0))], "bw"),
        ([only("w", injected(0.1)), only("b", injected(0.01))], ""),
        ([optx.sgd(0.1), only("w", optax.contrib.reduce_on_plateau())], ""),
        ([optax.inject_hyperparams(scheduled)(0.1)], ""),
        ([optax.inject_hyperparams(tripled)(0.5)], ""),
        ([optx.sgd(0.1), optax.scale(3), optx.scale_by_learning_rate(2)], ""),
        ([groups(optx.sgd(0.1), optx.sgd(0.2)), crossed(optx.sgd(0.5), optx.sgd(2))], ""),
    ],
)
def test_a_rate_is_the_one_by_which_its_leaves_moved_or_is_left_out(stages, keys):
    tx, grads = optx.chain(*stages), {"b": jnp.ones(()), "w": jnp.ones(())}
    updates, state = tx.update(grads, tx.init(grads), grads, value=1.0)
    rates = {key: x for key, x in optx.metrics(tx, state).items() if key.startswith("learning")}
    if keys:
        rates.pop("learning_rate", None)  # That is the rate before the groups' factors.
    assert_close(rates, {f"learning_rate/{key}": -updates[key] for key in keys})


@pytest.mark.lenient
def test_an_injected_schedule_is_reported_at_the_last_update():
    tx = optx.chain(optax.inject_hyperparams(optax.lion)(RATE))
    assert history(tx, "hyperparams/learning_rate", [2]) == [0.5, 0.5, 0.25, 0.25, 0.125]


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (optax.inject_hyperparams(tripled)(0.5), {"learning_rate": 0.5}),
        (
            optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(0.5, momentum=0.25), 2),
            {"learning_rate": 0.5, "momentum": 0.25},
        ),
        (groups(injected(0.5), injected(2.0)), {"w/learning_rate": 0.5, "b/learning_rate": 2}),
        (
            optax.partition({0: injected(0.5), 1: optax.sgd(2)}, {"w": 0, "b": 1}),
            {"0/learning_rate": 0.5},
        ),
        (
            optx.chain(only("w", injected(0.5)), only("b", injected(2.0))),
            {"learning_rate/0": 0.5, "learning_rate/1": 2},
        ),
        (optax.inject_hyperparams(optax.scale)(jnp.ones(3)), {}),
    ],
)
def test_injected_settings_are_reported_as_they_are_stored(tx, expected):
    found = optx.metrics(tx, run(tx, random_tree(), [random_tree()])[1])
    settings = {key: x for key, x in found.items() if key.startswith("hyperparams")}
    assert settings == {f"hyperparams/{key}": x for key, x in expected.items()}


def on_every_other_call():
    """A user's stage that holds updates back."""
    update = lambda g, n, params=None: (jax.tree.map(lambda x: x * (n % 2), g), n + 1)
    return optx.GradientTransformation(lambda params: jnp.int32(0), update)


SGD, WINDOW = optax.sgd(1.0), optx.accumulate(optx.sgd(1.0), 2)
their_groups = lambda w, b: optax.partition({"w": w, "b": b}, {"w": "w", "b": "b"})
skips_silently = lambda *args: (optax.skip_not_finite(*args)[0], ())
HARD_TO_READ = {
    "skip_not_finite": optax.MultiSteps(SGD, 2, should_skip_update_fn=optax.skip_not_finite),
    "a skip with no state": optax.MultiSteps(SGD, 2, should_skip_update_fn=skips_silently),
    "gives up": optax.apply_if_finite(optax.adam(1.0), 1),
    "apply_every": optax.chain(optax.zero_nans(), optax.apply_every(2), optax.adam(1.0)),
    "conditionally_mask": optax.conditionally_mask(optax.adam(1.0), lambda n: n % 2 == 0),
    "conditionally_transform": optax.conditionally_transform(optax.adam(1.0), lambda n: n > 2),
    "masked": only("w", optax.MultiSteps(SGD, 2)),
    "masked accumulate": only("w", WINDOW),
    "a stateless group": their_groups(optax.MultiSteps(SGD, 2), optax.scale(-1)),
    "a user's": optx.chain(optax.adam(1.0), on_every_other_call()),
    "a stage after a chain": optax.chain(optx.chain(optx.scale(1)), optax.adam(1.0)),
    "set_to_zero": optx.chain(groups(WINDOW, optax.set_to_zero())),
    "an unused group": optx.chain(optx.partition({0: WINDOW, 1: optx.sgd(1.0)}, 0)),
    "one by a function": optx.chain(optx.partition({0: WINDOW, 1: optx.adam()}, lambda _: 0)),
    "no count": optax.scale(-1),
}


@pytest.mark.lenient
@pytest.mark.parametrize("name", HARD_TO_READ)
def test_updated_is_true_to_the_updates_or_is_left_out(name):
    tx, params = HARD_TO_READ[name], random_tree()
    state, update, moved = tx.init(params), jax.jit(tx.update), False
    for i in range(7):
        assert optx.metrics(tx, state).get("updated", moved) == moved
        updates, state = update(poisoned(params) if i in (2, 3) else params, state, params)
        moved = norm(updates) != 0


@pytest.mark.sweep
@pytest.mark.lenient
@pytest.mark.parametrize(
    "tx",
    [
        optx.sgd(1.0),
        optx.accumulate(optx.sgd(1.0), 2),
        optx.accumulate(optx.accumulate(optx.sgd(1.0), 2), lambda count: 1 + count % 2),
        groups(optx.accumulate(optx.sgd(1.0), 2), optx.freeze()),
        groups(optx.accumulate(optx.sgd(1.0), 2), optx.accumulate(optx.sgd(1.0), 3)),
        optax.chain(optx.accumulate(optx.sgd(1.0), 2)),
        optax.adamw(RATE),
        their_groups(optax.adam(1.0), optax.set_to_zero()),
        groups(WINDOW, optax.adam(1.0)),
        groups(WINDOW, optx.scale(-1)),
        optx.partition({0: WINDOW, 1: optx.sgd(1.0)}, 0),
        optax.inject_hyperparams(lambda rate: optx.accumulate(optx.sgd(rate), 2))(1.0),
    ],
)
@pytest.mark.parametrize("guarded", [True, False])
def test_updated_says_whether_the_parameters_moved(tx, guarded):
    tx, params = optx.chain(tx) if guarded else tx, random_tree()
    state = tx.init(params)
    assert not optx.metrics(tx, state)["updated"]
    for i in range(8):
        grads = poisoned(params) if guarded and i in (2, 4) else params
        updates, state = tx.update(grads, state, params)
        assert optx.metrics(tx, state)["updated"] == (norm(updates) > 0)


@pytest.mark.full
def test_norms_are_those_of_what_passes_and_nothing_else_changes():
    stages = amp.dynamic_loss_scale(8), optx.skip_spikes(), optx.clip_by_global_norm(0.5)
    noted = [optx.record_norms(name, per_leaf=True) for name in ("raw", "clipped", "update")]
    plain = optx.chain(*stages, optx.adam())
    tx = optx.chain(stages[0], noted[0], *stages[1:], noted[1], optx.adam(), noted[2])
    grads = random_tree(1)
    (updates, state), (expected, _) = (
        own.update(scaled(grads, own.init(grads)), own.init(grads)) for own in (tx, plain)
    )
    assert_same_bits(updates, expected)
    found, clipped = optx.metrics(tx, state), jax.tree.map(lambda g: g * 0.5 / norm(grads), grads)
    for name, tree in {"raw": grads, "clipped": clipped, "update": updates}.items():
        keys = name, f"{name}/b", f"{name}/w"
        assert_close([found[key] for key in keys], [norm(tree), norm(tree["b"]), norm(tree["w"])])

    after = optx.metrics(tx, tx.update(poisoned(scaled(grads, state), np.inf), state)[1])
    assert after["raw"] == after["raw/w"] == np.inf
    assert_close([after["raw/b"], after["update"]], [norm(grads["b"]), norm(updates)])


def test_inside_or_after_accumulate_it_notes_only_updates():
    inner = optx.chain(optx.record_norms("mean"), optx.sgd(0.5))
    tx = optx.chain(optx.accumulate(inner, 2), optx.record_norms("update"))
    _, state = run(tx, 0.0, [1.0, 5.0, 100.0])
    found = optx.metrics(tx, state)
    assert [found[key] for key in ("grad_norm", "mean", "update")] == [100, 3, 1.5]


@pytest.mark.lenient
def test_it_is_found_in_a_wrapper_of_optaxs_and_leaves_frozen_leaves_out():
    hidden = optax.chain(optax.scale(2), optx.record_norms("hidden"))
    tx = optx.chain(optx.record_norms("head", per_leaf=True), groups(hidden, optx.freeze()))
    found = optx.metrics(tx, run(tx, random_tree(), [random_tree(1)])[1])
    size = norm(random_tree(1)["w"])
    assert_close([found[key] for key in ("head", "head/b", "hidden")], [size, 0, 2 * size])


def test_a_norm_that_overflows_skips_nothing():
    tx = optx.chain(optx.scale(1e30), optx.record_norms("huge"), check_updates=True)
    assert optx.report(run(tx, 0.0, [1.0])[1]).steps == 1


@pytest.mark.full
def test_at_the_head_it_adds_no_read_of_the_gradients():
    def reads(*stages):
        tx, params = optx.chain(amp.dynamic_loss_scale(), *stages), [jnp.ones((256, 256))] * 2
        program = Program.of(jax.jit(step_fn(tx)).lower(params, tx.init(params), params).compile())
        return sum(s.size >= 2**11 for i in program.instructions() for s in i.shapes)

    noted, clip = optx.record_norms("g", per_leaf=True), optx.clip_by_value(-1, 1)
    assert reads(noted, clip) == reads(clip) < reads(clip, noted)


@pytest.mark.full
def test_all_workers_note_the_same_norms():
    mesh = mesh_of(2)
    exchange = optx.dgc(momentum=0, axis_name=mesh.axis_names[0])
    noted = list(map(optx.record_norms, ("own", "halved", "shared")))
    tx = optx.chain(noted[0], optx.scale(0.5), noted[1], exchange, noted[2])
    init, step = optx.data_parallel(lambda w, x: jnp.sum(w * x), tx, mesh)
    found = optx.metrics(tx, step(jnp.ones(()), init(jnp.ones(())), jnp.array([1.0, 7.0]))[1])
    assert_close([found[key] for key in ("own", "halved", "shared")], [5, 2.5, 2])


@pytest.mark.full
@pytest.mark.lenient
@pytest.mark.parametrize("host", mostly_full(hosts.HOSTS, ["nnx_annotated"]))
def test_in_flax_and_equinox(host):
    tx, tree = catalog.TRANSFORMS["record_norms"], catalog.mixed_tree
    found = optx.metrics(tx, hosts.HOSTS[host](tx, tree(), lambda i, state: tree(i))[1])
    key = "grads/arrays/v" if host == "equinox" else "grads/v"
    assert_close([found[key], found["learning_rate"]], [norm(tree(2)["v"]), 0.1])


def test_a_name_with_a_slash_goes_through_orbax(tmp_path):
    tx = optx.chain(optx.record_norms("train/grads", per_leaf=True))
    params, state = run(tx, random_tree(), [random_tree(1)])
    with ocp.StandardCheckpointer() as files:
        files.save(tmp_path / "state", state)
        files.wait_until_finished()
        assert_same_bits(files.restore(tmp_path / "state", tx.init(params)), state)


def test_bad_arguments_are_named():
    tx, twice = optx.chain(optx.adam()), optx.chain(optx.record_norms("x"), optx.record_norms("x"))
    for call, message in [
        (lambda: optx.record_norms(3), "name must be a string"),
        (lambda: optx.record_norms("grad_norm"), "nor a key that metrics has already"),
        (lambda: optx.record_norms("x", per_leaf=1), "per_leaf must be a bool"),
        (lambda: optx.metrics(twice, twice.init(0.0)), "two values have the key 'x'"),
        (lambda: optx.metrics(tx.init(0.0), tx), "tx must have init and update"),
        (lambda: optx.metrics(tx, optx.adam().init(0.0)), "not the state of tx"),
        (lambda: optx.metrics(tx, twice.init(0.0)), "not the state of tx"),
        (lambda: optx.chain(optx.record_norms("x"), amp.dynamic_loss_scale()), "must be the first"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_batch_of_states_is_named_as_such():
    tx = optx.chain(optx.sgd(lambda count: 0.1))
    states = jax.vmap(tx.init)(jnp.ones(2))
    with pytest.raises(ValueError, match=r"a batch of states, of shape \(2,\)"):
        optx.metrics(tx, states)
    assert jax.vmap(lambda state: optx.metrics(tx, state))(states)["learning_rate"].shape == (2,)


def test_the_init_of_a_trainer_may_be_jitted():
    mesh = jax.make_mesh((2,), ("x",))
    init, _ = optx.local_steps(jnp.vdot, optx.sgd(0.5), optx.sgd(1), mesh, every=2)
    assert optx.metrics(jax.jit(init), init(0.0))["learning_rate"] == 0.5


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("later", "rate"),
    [
        (optax.contrib.reduce_on_plateau(factor=0.01, patience=1), 0.001),
        (optax.contrib.reduce_on_plateau(factor=0.01, patience=1, accumulation_size=2), 0.1),
        (optx.scale(0.01), 0.001),
        (optax.scale(0.01), None),
    ],
)
def test_the_rate_includes_later_factors_or_is_left_out(later, rate):
    tx = optx.chain(optx.sgd(0.1), later)
    state = tx.init(0.0)
    for _ in range(2):
        updates, state = tx.update(1.0, state, 0.0, value=1.0)
    assert updates == pytest.approx(-(rate or 0.001))
    assert optx.metrics(tx, state).get("learning_rate") == pytest.approx(rate)


@pytest.mark.lenient
def test_a_chain_under_inject_hyperparams_shows_its_skips():
    tx = optax.inject_hyperparams(lambda rate: optx.chain(optx.adam(rate)))(0.1)
    assert history(tx, "updated", [1]) == [False, True, False, True, True]


@pytest.mark.full
@pytest.mark.lenient
def test_a_round_is_an_update_unless_outer_may_hold_it_back():
    def after_a_round(outer):
        init, step = optx.local_steps(lambda w, x: w * x[0], SGD, outer, mesh_of(2), every=1)
        return optx.metrics(init, step(jnp.ones(()), init(jnp.ones(())), jnp.ones((1, 2)))[1])

    assert after_a_round(SGD)["updated"]
    assert "updated" not in after_a_round(optax.MultiSteps(SGD, 2))
