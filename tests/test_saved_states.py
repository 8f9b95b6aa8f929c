"""States that an earlier release saved open whole, and step on as they did then."""

import functools
import json
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization

import optx
from optx import amp
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, bits, mostly_full, snippets
from tests.processes import ROOT, python
from tests.saved_states import FOLDER, FORMATS, linear_loss, rows_of, trainer

# Half parameters may round the other way. The noise of compact state is no part of the format.
LOOSE = {"bfloat16_16": 4e-3, "masters": 5e-4, "decorated": 4e-3}


def opened(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def migration(name):
    """A function, exactly as the changelog gives it."""
    (snippet,) = (s for s in snippets(ROOT / "CHANGELOG.md") if f"def {name}(" in s)
    exec(snippet, names := {"jax": jax, "optx": optx})
    return names[name]


restore_boxed_int8 = migration("restore_boxed_int8")


@pytest.mark.parametrize("name", FORMATS)
def test_a_saved_state(name):
    (fresh, step), (saved, then) = trainer(name), opened(name)
    data = (FOLDER / f"{name}.msgpack").read_bytes()
    if name == "int8_in_one_box":
        restored = restore_boxed_int8(lambda target: serialization.from_bytes(target, data), fresh)
        assert_same_bits(jax.tree.leaves(restored), jax.tree.leaves(saved))
        assert_same_bits(step(*saved, 5)[0], step(*restored, 5)[0])  # A pickle needs no migration.
    else:
        restore = lambda target: serialization.from_bytes(target, data)
        is_older = name == "average"
        restored = migration("restore_average")(restore, fresh) if is_older else restore(fresh)
        assert_same_bits(restored, saved)
    added = len(jax.tree.leaves(restored)) - len(
        jax.tree.leaves(serialization.msgpack_restore(data))
    )
    assert added == (name == "average")
    layout = lambda tree: jax.tree.map(lambda x: (x.shape, x.dtype), tree)
    assert (layout(restored) == layout(fresh)) == (name != "dgc_with_frozen")

    params, _ = step(*restored, 5)
    assert bits(params) != bits(restored[0])
    assert_close(params, then, rtol=0, atol=2e-3 if "int8" in name else LOOSE.get(name, 1e-6))


@pytest.mark.parametrize("name", ["bfloat16_16", "int8_8"])
def test_saved_remainders_keep_their_meaning_and_count_in_the_next_step(name):
    (params, state), _ = opened(name)
    p, r = params["w"], state.master["w"].astype(float)
    gap = np.nextafter(p, np.copysign(np.inf, r).astype(p.dtype)).astype(float) - p.astype(float)
    offsets = abs(r) * gap / 2 ** (8 * state.master["w"].itemsize)
    assert np.mean(offsets != 0) > 0.9
    assert_close(amp.master_params(state, params)["w"], p.astype(float) + offsets, 2**-23, 0)

    wiped = state._replace(master=jax.tree.map(np.zeros_like, state.master))
    stepped = (trainer(name)[1](params, own, 5) for own in (state, wiped))
    whole, without = (np.asarray(amp.master_params(s, p)["w"], float) for p, s in stepped)
    assert np.linalg.norm(whole - without - offsets) < 0.05 * np.linalg.norm(offsets)


@pytest.mark.lenient
@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_orbax_opens_int8_moments_that_version_1_kept_in_one_box(library, tmp_path):
    tx, ((params, saved), _) = FORMATS["int8_in_one_box"][0], opened("int8_in_one_box")
    if library == "nnx":  # As `tx.init(nnx.state(model))` made it.
        is_box = lambda node: isinstance(node, linen.Partitioned)
        as_nnx = lambda node: nnx.Param(node.value) if is_box(node) else node
        params, saved = jax.tree.map(as_nnx, (params, saved), is_leaf=is_box)
    with ocp.StandardCheckpointer() as files:
        files.save(tmp_path / "state", saved)
        files.wait_until_finished()
        restore = functools.partial(files.restore, tmp_path / "state")
        restored = restore_boxed_int8(restore, tx.init(params))
    assert jax.tree.structure(restored) == jax.tree.structure(tx.init(params))
    assert_same_bits(jax.tree.leaves(restored), jax.tree.leaves(saved))


@pytest.mark.full
@pytest.mark.lenient
def test_the_buffers_that_version_1_kept_for_frozen_leaves_can_be_dropped(tmp_path):
    name = "dgc_with_frozen"
    (fresh, step), (saved, then) = trainer(name), opened(name)
    unused = [buffer["b"] for buffer in saved[1].inner[0][1:]]
    assert_same_bits(unused, [np.zeros(3, "f")] * 2)  # So nothing is lost with them.
    with ocp.StandardCheckpointer() as files:
        files.save(tmp_path / "run", saved)
        files.wait_until_finished()
        restored = files.restore(tmp_path / "run", fresh)
    converted = saved[0], optx.convert_state(saved[1], FORMATS[name][0], saved[0])
    for carry in restored, converted:
        assert jax.tree.structure(carry) == jax.tree.structure(fresh)
        assert_close(step(*carry, 5)[0], then, rtol=0, atol=1e-6)


def restorer(library, name, tmp_path):
    """A function that loads the optimizer state of a saved format into a target."""
    (params, saved), _ = opened(name)
    if library == "flax":
        data = (FOLDER / f"{name}.msgpack").read_bytes()
        return lambda target: serialization.from_bytes((params, target), data)[1]
    files = ocp.StandardCheckpointer()
    files.save(tmp_path / "state", saved)
    files.wait_until_finished()
    return functools.partial(files.restore, tmp_path / "state")


@pytest.mark.sweep
@pytest.mark.lenient
@pytest.mark.parametrize("library", ["pickle", "flax", "orbax"])
@pytest.mark.parametrize("builder", ["data_parallel", "decorate"])
def test_a_state_from_before_its_step_had_a_guard(builder, library, tmp_path):
    name = {"data_parallel": "adam", "decorate": "bfloat16_16"}[builder]
    bare, ((params, saved), then) = FORMATS[name][0], opened(name)
    if builder == "data_parallel":
        new, step = optx.data_parallel(linear_loss, bare, jax.make_mesh((2,), ("x",)))
        advance = lambda state, rows: step(params, state, rows)[:2]
    else:
        new = amp.decorate(params, bare, level="O2")[1]

        def advance(state, rows):
            updates, state = new.update(jax.tree.map(lambda x: x[0], rows), state, params)
            return optx.apply_updates(params, updates), state

    state = saved
    if library != "pickle":
        state = migration("restore_unguarded")(restorer(library, name, tmp_path), bare, new, params)
        assert_same_bits(jax.tree.leaves(state.inner), jax.tree.leaves(saved))
    twice = lambda seed: jax.tree.map(lambda x: x[[0, 0]], rows_of(4, seed))
    assert_close(advance(state, twice(5))[0], then, rtol=0, atol=LOOSE.get(name, 1e-6))
    after, skipped = advance(state, twice(np.nan))
    assert_same_bits(jax.tree.leaves((after, skipped.inner)), jax.tree.leaves((params, saved)))


def test_an_open_window_that_holds_a_workers_mean_weight():
    tx, mesh = optx.accumulate(optx.sgd(1), 2), jax.make_mesh((4,), ("x",))
    weight = lambda batch: batch.size
    _, step = optx.data_parallel(lambda w, x: w * x.mean(), tx, mesh, batch_weight=weight)
    # Four tokens of gradient 10 on four workers were saved with a weight of 1.
    _, saved = tx.update(np.float32(10), tx.init(0.0), batch_weight=1)
    state = migration("reweigh_windows")(saved, 4)
    assert step(np.float32(0), state, np.zeros(4, "f"))[0] == -5


def test_a_saved_loss_scale_dict():
    (_, fresh), _ = trainer("nadam")
    loaded = amp.load_state_dict(fresh, json.loads((FOLDER / "loss_scale.json").read_text()))
    assert_same_bits(loaded.loss_scale, opened("nadam")[0][1].loss_scale)
    assert loaded.loss_scale.bad_steps == 1


def test_a_saved_rebound_goes_on():
    (fresh, step), ((params, state), _) = trainer("rebound"), opened("rebound")
    loaded = amp.load_state_dict(fresh[1], json.loads((FOLDER / "rebound.json").read_text()))
    assert_same_bits(loaded.loss_scale, state.loss_scale)
    assert optx.report(state).loss_scale == 8
    for seed in range(2):
        params, state = step(params, state, seed)
    assert optx.report(state).loss_scale == 32


@pytest.mark.lenient
def test_an_average_of_version_3_reads_and_goes_on_as_it_did(tmp_path):
    (fresh, step), ((params, state), _) = trainer("average"), opened("average")
    stored = serialization.msgpack_restore((FOLDER / "average.msgpack").read_bytes())
    average = stored["1"]["inner"]["1"]["average"]
    assert_same_bits(optx.averaged_params(state, params), average)

    with ocp.StandardCheckpointer() as files:
        as_saved = {"count": state.inner[1].count, "average": average}
        files.save(tmp_path / "state", state._replace(inner=(state.inner[0], as_saved)))
        files.wait_until_finished()
        restore = functools.partial(files.restore, tmp_path / "state")
        restored = migration("restore_average")(restore, fresh[1])
    params, state = step(params, restored, 5)
    expected = jax.tree.map(lambda old, new: (5 * old + 9 * new) / 14, average, params)
    assert_close(optx.averaged_params(state, params), expected)


def test_a_new_pickle_names_no_private_module():
    params = catalog.mixed_tree()
    states = [jax.eval_shape(optx.chain(tx).init, params) for tx in catalog.TRANSFORMS.values()]
    states += [optx.dgc(axis_name="x").init(0.0)]
    data = pickle.dumps(jax.tree.map(lambda _: 0, states))
    names = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert {name for name in names if "optx" in name} == {"optx.states"}
    assert jax.tree.structure(pickle.loads(data)) == jax.tree.structure(states)


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(["nadam", "int8_8"], ["nadam"]))
def test_an_old_pickle_loads_in_a_process_that_has_not_imported_optx(name):
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))[0][1]))"
    assert "State" in python("-c", code, FOLDER / f"{name}.pickle")


def test_saved_gates_still_know_their_window_and_their_veto():
    (params, state), _ = opened("gates")
    text = optx.explain(state, params)
    assert "predicate was true at grad_norm=43.59, limit=2" in text  # 10 for each of 19 elements.
    assert "grad_norm was 43.59, over the limit" in text
    spike = jax.tree.map(lambda p: np.full_like(p, 640), params)
    _, state = FORMATS["gates"][0].update(spike, state, limit=np.inf)
    assert optx.report(state).consecutive_skipped == 3


@pytest.mark.lenient
@pytest.mark.parametrize("library", ["pickle", "orbax"])
def test_an_average_of_version_3_in_an_nnx_optimizer(library, tmp_path):
    model = nnx.Dict(w=nnx.Param(jnp.ones(2)))
    optimizer = nnx.Optimizer(model, FORMATS["average"][0], wrt=nnx.Param)
    saved = nnx.to_pure_dict(nnx.state(optimizer))
    saved["opt_state"]["inner"][1] = {"count": np.int32(9), "average": {"w": np.float32([3, 4])}}
    if library == "orbax":
        with ocp.StandardCheckpointer() as files:
            files.save(tmp_path / "state", saved)
            files.wait_until_finished()
            restore = functools.partial(files.restore, tmp_path / "state")
            saved = migration("restore_average")(restore, nnx.to_pure_dict(nnx.state(optimizer)))
    nnx.update(optimizer, saved)
    assert optx.averaged_params(optimizer, model)["w"][...].tolist() == [3, 4]
