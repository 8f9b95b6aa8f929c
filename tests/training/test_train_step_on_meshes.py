"""`train_step` needs only `jax.device_put`: it compiles once, and keeps every sharding."""

import contextlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P

import optx
from tests import catalog
from tests.helpers import assert_close, step_fn
from tests.training.meshes import SPECS, draw, grid, lies_as, placed, rows, tokens, weights

pytestmark = pytest.mark.lenient
WHOLE = dict.fromkeys(SPECS, P())
# The parameters' specs, and the axis to spread the state over.
LAYOUTS = {
    "data parallel": (WHOLE, None),
    "ZeRO-1": (WHOLE, "data"),
    "FSDP": (WHOLE | {"down": P("data"), "up": P(None, "data")}, "data"),
    "tensor parallel": (SPECS, None),
    "tensor parallel with ZeRO-1": (SPECS, "data"),
}
TRANSFORMS = "adamw", "muon_int8", "compact_int8"


def loss_fn(params, batch):
    # On an explicit mesh, JAX must be told what a product of two sharded arrays gives.
    by_rows = P("data") if jax.sharding.get_abstract_mesh().explicit_axes else None
    hidden = jnp.tanh(jnp.matmul(batch["x"], params["up"], out_sharding=by_rows))
    y = jnp.matmul(hidden, params["down"], out_sharding=by_rows) + params["b"]
    return jnp.sum(jnp.square(y - batch["x"]).mean(-1) * batch["mask"]) / tokens(batch)


@contextlib.contextmanager
def counting_compilations():
    names = []

    def listen(event, duration, fun_name="", **rest):
        if event.endswith("backend_compile_duration") and "step" in fun_name:
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_as_on_one_device(params, tx, batches):
    expected = start = weights()
    state = tx.init(start)
    for batch in batches:
        expected, state = jax.jit(step_fn(tx))(expected, state, jax.grad(loss_fn)(expected, batch))
    flat = lambda tree: np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])
    moved = np.linalg.norm(flat(expected) - flat(start))
    assert np.linalg.norm(flat(params) - flat(expected)) < 0.02 * moved


CASES = [
    pytest.param(
        *(kind, layout, name, parts),
        marks=[] if (i + j + k) % 6 == 0 and parts == 1 + (i + k) % 2 else pytest.mark.full,
    )
    for i, kind in enumerate(["automatic", "explicit"])
    for j, layout in enumerate(LAYOUTS)
    for k, name in enumerate(TRANSFORMS)
    for parts in (1, 2)
]


@pytest.mark.parametrize(("kind", "layout", "name", "parts"), CASES)
def test_every_layout(kind, layout, name, parts):
    mesh, (specs, axis), tx = grid(kind=kind), LAYOUTS[layout], catalog.TRANSFORMS[name]
    options = {"micro_batches": parts, "batch_weight": tokens, "spread_over": axis}
    init, step = optx.train_step(loss_fn, tx, **options)
    params, batches = placed(weights(), mesh, specs), [rows(0), rows(1), rows(2)]
    state = init(params)
    homes = jax.tree.map(lambda x: x.sharding, (params, state))
    assert lies_as(state, optx.state_shardings(init, params))
    with counting_compilations() as compiled:
        for batch in batches:
            batch = jax.device_put(batch, jax.NamedSharding(mesh, P("data")))
            params, state, _ = jax.block_until_ready(step(params, state, batch))
    assert len(compiled) == 1
    assert lies_as((params, state), homes)
    large = [x for x in jax.tree.leaves(state) if x.size == 32 * 256]
    devices = (2 if axis else 1) * (2 if specs is SPECS else 1)
    assert {x.size // x.addressable_shards[0].data.size for x in large} == {devices}
    assert_as_on_one_device(params, tx, batches)


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
@pytest.mark.parametrize("traced_init", [False, True])
def test_under_the_users_own_jit_the_shardings_stay_too(kind, traced_init):
    mesh, tx = grid(kind=kind), catalog.TRANSFORMS["adamw"]
    init, step = optx.train_step(
        loss_fn, tx, micro_batches=2, batch_weight=tokens, spread_over="data"
    )
    params = placed(weights(), mesh, WHOLE)
    with jax.set_mesh(mesh):  # Otherwise jit would run an `init` that reads no value on one device.
        state = (jax.jit(init) if traced_init else init)(params)
    assert state.inner[0].mu["up"].addressable_shards[0].data.shape == (16, 256)
    homes = jax.tree.map(lambda x: x.sharding, (params, state))
    batch = jax.device_put(rows(0), jax.NamedSharding(mesh, P("data")))
    if traced_init and kind == "automatic":
        with pytest.raises(ValueError, match="spread_over must know how the parameters"):
            jax.jit(step)(params, state, batch)
        optx.state_shardings(init, params)
    assert lies_as(jax.jit(step)(params, state, batch)[:2], homes)


@pytest.mark.parametrize("axis", [None, "data"])
def test_a_state_that_was_restored_onto_the_host_goes_back_to_its_place(axis):
    mesh, tx = grid(), catalog.TRANSFORMS["adamw"]
    init, step = optx.train_step(loss_fn, tx, spread_over=axis)
    params = placed(weights(), mesh)
    state = pickle.loads(pickle.dumps(init(params)))
    with counting_compilations() as compiled:
        for _ in range(2):
            params, state, _ = step(params, state, rows(0))
    assert len(compiled) == 1
    assert lies_as(state, optx.state_shardings(init, params))


@pytest.mark.parametrize("where", ["one device", "a mesh"])
def test_it_compiles_once_if_only_the_batch_was_placed(where):
    home = jax.devices()[3] if where == "one device" else jax.NamedSharding(grid(), P("data"))
    model = nnx.Sequential(nnx.BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(0)))
    init, step = optx.train_step(lambda model, x: jnp.sin(model(x)).mean(), optx.adam())
    state, x = init(model), draw(0, 16, 8)
    with counting_compilations() as compiled:
        for _ in range(2):
            model, state, _ = step(model, state, jax.device_put(x, home))
    assert len(compiled) == 1
    assert_close(model.layers[0].var[...], x.var(0), 1e-4)  # These are the whole batch's.


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_each_micro_batch_is_spread_over_the_devices(kind, compile):
    mesh, shapes = grid(4, 1, kind), []

    def spy(w, x):
        note = lambda sharding: shapes.append(sharding.shard_shape(x.shape))
        jax.debug.inspect_array_sharding(x, callback=note)
        return jnp.mean(w * x)

    init, step = optx.train_step(spy, optx.sgd(1.0), micro_batches=4)
    w = jax.device_put(jnp.ones(()), jax.NamedSharding(mesh, P()))
    compile(step)(w, init(w), jax.device_put(draw(0, 32, 3), jax.NamedSharding(mesh, P("data"))))
    assert shapes == [(2, 3)]


def test_micro_batches_that_an_explicit_mesh_cannot_divide_are_refused():
    init, step = optx.train_step(lambda w, x: jnp.mean(w * x), optx.sgd(1.0), micro_batches=4)
    x = jax.device_put(draw(0, 8), jax.NamedSharding(grid(4, 1, "explicit"), P("data")))
    with pytest.raises(ValueError, match=r"has 2 rows.* among its 4 devices.*fewer micro_batches"):
        step(1.0, init(1.0), x)
