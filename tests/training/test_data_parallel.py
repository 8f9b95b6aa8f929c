"""`data_parallel` on the devices of one process."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import optx
from optx import amp
from tests.helpers import assert_close, assert_same_bits
from tests.workers import AXIS, collectives, gradients, linear_loss, mesh_of, simulate, zeros

SETTINGS = {"min_size": 100, "sparsity": (0.99,), "rampup_begin_step": 2}
SCALED = optx.chain(
    amp.dynamic_loss_scale(4, growth_interval=2),
    optx.dgc(axis_name=AXIS, **SETTINGS),
    optx.sgd(0.5),
)


@pytest.fixture(scope="module")
def scaled():
    return optx.data_parallel(linear_loss, SCALED, mesh_of(4))


def train(step, params, state, batches):
    for batch in batches:
        params, state, _ = jax.block_until_ready(step(params, state, batch))
    return params, state


@pytest.mark.full
def test_a_changing_loss_scale_and_a_skip_leave_the_trajectory_alone(scaled):
    init, step = scaled
    history, (bad,) = gradients(8, 4), gradients(1, 4)
    bad["x"][1, 5] = np.inf
    params, state = train(step, zeros(), init(zeros()), [*history[:4], bad, *history[4:]])
    means, _ = simulate(history, **SETTINGS)
    assert_close(params, jax.tree.map(lambda *steps: -0.5 * sum(steps), *means), atol=1e-5)
    assert (optx.report(state).skipped, optx.report(state).loss_scale) == (1, 64)


def test_a_restored_run_has_the_same_bits(scaled):
    init, step = scaled
    history, start = gradients(10, 4), (zeros(), init(zeros()))
    halfway = train(step, *start, history[:5])
    restored = flax.serialization.from_bytes(start, flax.serialization.to_bytes(halfway))
    assert_same_bits(train(step, *restored, history[5:]), train(step, *start, history))
    residuals = np.asarray(halfway[1].inner[1].v["w"])
    assert len({worker.tobytes() for worker in residuals}) == 4


@pytest.mark.full
@pytest.mark.lenient
def test_orbax_restores_each_workers_residual_in_its_place(scaled, tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    init, step = scaled
    history = gradients(4, 4)
    params, state = train(step, zeros(), init(zeros()), history[:3])
    with checkpoint.StandardCheckpointer() as files:
        files.save(tmp_path / "state", state)
        files.wait_until_finished()
        restored = files.restore(tmp_path / "state", init(zeros()))
    assert_same_bits(step(params, restored, history[3]), step(params, state, history[3]))


@pytest.mark.parametrize("workers", [2, 8])
def test_a_state_of_another_number_of_workers_is_refused(scaled, workers):
    _, step = optx.data_parallel(linear_loss, SCALED, mesh_of(workers))
    saved = jax.device_get(scaled[0](zeros()))
    with pytest.raises(ValueError, match=rf"\(4, 30, 35\).* {workers} workers.*convert_state"):
        step(zeros(), saved, gradients(1, workers)[0])


@pytest.mark.full
@pytest.mark.parametrize("wire", ["exact", "compact"])
def test_only_what_dgc_traffic_counts_crosses_the_wire(wire):
    shapes = {f"w{i}": (200, 100) for i in range(6)} | {f"b{i}": (100,) for i in range(6)}
    tx = optx.chain(optx.dgc(axis_name=AXIS, wire=wire), optx.sgd(0.1))
    init, step = optx.data_parallel(linear_loss, tx, mesh_of(4))
    params, (batch,) = zeros(shapes=shapes), gradients(1, 4, shapes=shapes)
    found = collectives(jax.jit(step).lower(params, init(params), batch))
    total = lambda kind: sum(size for own, size in found if own == kind)
    assert len(found) <= 4  # The message, the small leaves, the verdict and the loss.

    traffic, verdict_and_loss = optx.dgc_traffic(params, 4, wire=wire), 4 * (12 + 2) + 4
    assert traffic.payload == total("all-gather") / 4 == {"exact": 960, "compact": 488}[wire]
    small = total("all-reduce") - verdict_and_loss
    assert small == 4 * 600
    assert (traffic.sent, traffic.received) == (traffic.payload + small, 3 * traffic.payload + 3600)
    assert (traffic.dense_payload, traffic.dense_sent) == (480_000, 482_400)
    assert traffic.dense_received == 723_600


def test_one_worker_receives_nothing_and_half_precision_counts_as_float32():
    params = {
        "w": jax.ShapeDtypeStruct((1000, 1000), jnp.bfloat16),
        "ids": np.arange(5),
        "no": None,
    }
    traffic = optx.dgc_traffic(params, 1, sparsity=(0.5, 0.99))
    assert traffic == (80_000, 0, 4_000_000, 0, 80_000, 4_000_000)
    assert optx.dgc_traffic(params, 2, sparsity=0).received == 4_000_000


@pytest.mark.full
@pytest.mark.parametrize("optimizer", [optx.adam, optx.nadam])
def test_master_weights_accumulate_and_an_adaptive_optimizer(optimizer):
    settings = {"momentum": 0, "min_size": 100, "sparsity": (0.9,)}
    inner = optx.chain(optx.dgc(axis_name=AXIS, **settings), optimizer(1e-3))
    tx = amp.master_weights(optx.chain(amp.static_loss_scale(4), optx.accumulate(inner, 2)))
    init, step = optx.data_parallel(linear_loss, tx, mesh_of(2))
    history = jax.tree.map(lambda g: g.astype(np.float16).astype(np.float32), gradients(4, 2))
    half = zeros(jnp.float16)
    params, state = train(step, half, init(half), history)

    pairs = [jax.tree.map(lambda a, b: (a + b) / 2, *history[i : i + 2]) for i in (0, 2)]
    alone, expected = optimizer(1e-3), zeros()
    moments = alone.init(expected)
    for mean in simulate(pairs, **settings)[0]:
        updates, moments = alone.update(jax.tree.map(np.float32, mean), moments)
        expected = optx.apply_updates(expected, updates)
    assert_close(amp.master_params(state, params), expected, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.lenient
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "tx", [optx.chain(optx.clip_by_global_norm(1), optx.adam()), optax.sgd(0.1)]
)
def test_without_dgc_it_is_the_step_on_the_whole_batch(tx, kind):
    loss_fn = lambda params, x: jnp.mean(jnp.tanh(x @ params) ** 2)
    params, x = jnp.ones(3), np.random.default_rng(0).standard_normal((16, 3), np.float32)
    init, step = optx.data_parallel(loss_fn, tx, mesh_of(8, kind))
    loss, grads = jax.value_and_grad(loss_fn)(params, x)
    updates, state = tx.update(grads, tx.init(params), params)
    new, guarded, actual = step(params, init(params), x)
    own = guarded if hasattr(state, "record") else guarded.inner[0]
    assert_close((new, own, actual), (params + updates, state, loss))


def test_dense_half_precision_gradients_are_averaged_in_float32():
    tx = optx.chain(amp.static_loss_scale(1), optx.sgd(1.0))
    init, step = optx.data_parallel(linear_loss, tx, mesh_of(4))
    params = {"w": jnp.zeros(2, jnp.float16)}
    batch = {"w": np.float32([[60_000, 2.0**-24]] * 4)}
    assert step(params, init(params), batch)[0]["w"].tolist() == [-60_000, -(2.0**-24)]


@pytest.mark.full
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_keys_are_split_aux_is_stacked_and_a_donated_step_traces_once(kind):
    traces = []

    def loss_fn(params, batch):
        traces.append(None)
        noise = jax.random.normal(batch["key"][0], (200,))
        return jnp.sum(params["w"] * noise), {"first": noise[0], "ids": params["ids"]}

    mesh, keys = mesh_of(4, kind), jax.random.split(jax.random.key(0), 4)
    tx = optx.chain(optx.dgc(axis_name=AXIS, min_size=100), optx.sgd(0.1))
    init, step = optx.data_parallel(loss_fn, tx, mesh, has_aux=True)
    params = {"w": jnp.ones(200), "ids": jnp.arange(2), "none": None}
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    step, state = jax.jit(step, donate_argnums=(0, 1)), init(params)
    shardings = jax.tree.map(lambda x: x.sharding, state)
    params, state, (loss, aux) = step(params, state, {"key": keys})
    noise = jax.vmap(lambda key: jax.random.normal(key, (200,)))(keys)
    assert_close(loss, noise.sum() / 4, atol=1e-4)
    assert_close(aux, {"first": noise[:, 0], "ids": np.array([[0, 1]] * 4)})
    _, state, _ = step(params, state, {"key": keys})
    same = jax.tree.map(lambda s, x: s.is_equivalent_to(x.sharding, x.ndim), shardings, state)
    assert all(jax.tree.leaves(same))
    assert len(traces) == 1


def stepped(loss_fn=linear_loss, tx=SCALED, batch=None, state=None, **options):
    init, step = optx.data_parallel(loss_fn, tx, mesh_of(4), **options)
    state = jax.eval_shape(init, zeros()) if state is None else state
    jax.eval_shape(step, zeros(), state, gradients(1, 4)[0] if batch is None else batch)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stepped(batch=gradients(1, 6)[0]), r"\['b'\] of the batch .* among 4 workers"),
        (lambda: stepped(batch=jax.random.split(jax.random.key(0), 3)), "a single key, or a mult"),
        (lambda: stepped(state=SCALED.init(zeros())), "Use the init that data_parallel returned"),
        (
            lambda: stepped(tx=optx.dgc(axis_name="data")),
            "'data', but the workers' axis is 'workers'",
        ),
        (lambda: stepped(tx=optx.chain(optx.dgc())), "axis_name=None, but the workers' axis"),
        (lambda: stepped(tx=optx.adam), "If it is a factory"),
        (lambda: stepped(has_aux=True), "with has_aux=True"),
        (lambda: stepped(lambda params, batch: params["b"]), "must return a floating scalar"),
        (lambda: stepped(SCALED, linear_loss), "The order is"),
        (lambda: optx.data_parallel(sum, SCALED, jax.make_mesh((2, 2), ("a", "b"))), "one axis"),
        (lambda: optx.data_parallel(sum, SCALED, jax.devices()), "must be a Mesh"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
