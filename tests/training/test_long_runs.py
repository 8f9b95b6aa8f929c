"""A model that grows, a state that keeps its place, and model state in rounds."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import optx
from optx import amp
from tests.amp.traced import normal
from tests.helpers import assert_close, assert_same_bits, step_fn

pytestmark = pytest.mark.lenient
RATE = 1e-3
GROWING = {
    "adam": optx.chain(optx.adam(RATE)),
    "int8 and masters": amp.master_weights(optx.adam(RATE, state_dtype="int8"), extra_bits=16),
    "optax.adam": optax.adam(RATE),
    "rmsprop": optax.rmsprop(RATE),
    "average": optx.chain(optx.adam(RATE, amsgrad=True), optx.average_weights()),
}


def steps(tx, params, state, count):
    """Under gradients of 1. It also returns each step's update of the table."""

    def step(carry, _):
        new = step_fn(tx)(*carry, jax.tree.map(jnp.ones_like, params))
        full = (amp.master_params(s, p) if p["table"].itemsize < 4 else p for p, s in (new, carry))
        return new, jnp.subtract(*(own["table"] for own in full))

    return jax.lax.scan(step, (params, state), length=count)


@pytest.mark.sweep
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", GROWING)
def test_a_table_that_grows_goes_on_and_its_new_rows_take_no_longer_steps(name, axis):
    tx, dtype = GROWING[name], jnp.bfloat16 if "masters" in name else jnp.float32
    params = {"table": 2.5 + normal(100, 64).astype(dtype), "b": jnp.ones(3)}
    (params, state), _ = steps(tx, params, tx.init(params), 5000)
    padding = [(0, 8 * (axis == i)) for i in (0, 1)]
    longer = params | {"table": jnp.pad(params["table"], padding, constant_values=0.5)}
    with pytest.raises(ValueError, match="name it in grow"):
        optx.convert_state(state, tx, longer, same_rule=True, grow={"table": False, "b": True})
    only_table = lambda _: {"table": True, "b": False}
    grown = optx.convert_state(state, tx, longer, same_rule=True, grow=only_table)
    moves, expected = steps(tx, longer, grown, 40)[1], steps(tx, params, state, 40)[1]
    assert_close(moves[:, :100, :64].mean(0), expected.mean(0), 0.1 if "int8" in name else 1e-4)
    assert 0.8 * RATE < -moves[-1, -1, -1] <= abs(moves).max() < 1.25 * RATE
    if name == "average":
        assert optx.averaged_params(grown, longer)["table"][-1, -1] == 0.5
    with pytest.raises(ValueError, match=r"there\. If a parameter has changed its shape"):
        optx.convert_state(grown, tx, params, same_rule=True, grow=True)


def test_each_workers_residual_grows():
    tx = optx.chain(optx.dgc(sparsity=(0.9,), min_size=8, axis_name="w"), optx.sgd(1.0))
    init, step = optx.data_parallel(lambda w, x: (w * x).sum(), tx, jax.make_mesh((2,), ("w",)))
    _, state, _ = step(jnp.ones((4, 4)), init(jnp.ones((4, 4))), normal(8, 4))
    grown = optx.convert_state(state, init, jnp.ones((6, 4)), grow=True)
    assert np.any(state.inner[0].v)
    assert_close(grown.inner[0].v, np.pad(state.inner[0].v, [(0, 0), (0, 2), (0, 0)]), 0, 0)


def on_four(kind=AxisType.Auto, memory=None):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    return jax.device_put({"w": normal(128, 64)}, NamedSharding(mesh, P(), memory_kind=memory))


def in_host_memory(tree):
    return jax.tree.map(
        lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), tree
    )


@pytest.mark.sweep
@pytest.mark.parametrize("memory", ["pinned_host", "device"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("state_dtype", ["int8", None])
def test_a_converted_state_stays_where_it_was(state_dtype, kind, memory):
    old, params = optax.adam(RATE), on_four(kind)
    plain = old.update(params, old.init(params))[1]
    state = jax.device_put(plain, optx.state_shardings(old, params, spread_over="data"))
    state = in_host_memory(state) if memory == "pinned_host" else state
    new = optx.chain(optx.adam(RATE, state_dtype=state_dtype))
    converted = optx.convert_state(state, new, params, same_rule=True)
    for x in jax.tree.leaves(converted.inner[0][1:]):
        assert (x.sharding.shard_shape(x.shape)[0], x.sharding.memory_kind) == (32, memory)
    assert_same_bits(converted, optx.convert_state(plain, new, params, same_rule=True))


def test_the_kind_of_memory_is_kept_and_can_be_read():
    tx = amp.master_weights(optx.chain(optx.adam(), optx.average_weights()))
    half = jax.tree.map(lambda x: x.astype("bfloat16"), on_four())
    shardings = optx.state_shardings(tx, in_host_memory(half), spread_over="data")
    assert shardings.inner.master["w"].memory_kind == "pinned_host"
    assert shardings.record.steps.memory_kind == "device"
    state, expected = in_host_memory(tx.init(half)), {"w": np.float32(half["w"])}
    for read in amp.master_params, optx.averaged_params:
        for params in half, in_host_memory(half):
            assert_same_bits(read(state, params), expected)


def test_state_shardings_fits_flaxs_holders():
    tx, params = optx.chain(optx.adam(state_dtype="int8")), on_four()
    model = nnx.Linear(128, 64, use_bias=False, rngs=nnx.Rngs(0))
    model.kernel.set_value(params["w"])
    holders = (
        nnx.Optimizer(model, tx, wrt=nnx.Param),
        TrainState.create(apply_fn=None, params=params, tx=tx),
    )
    for holder, own in zip(holders, (nnx.state(model, nnx.Param), params), strict=True):
        shardings = optx.state_shardings(holder, own, spread_over="data")
        moments = jax.tree.leaves(jax.device_put(holder.opt_state, shardings).inner[0][1:])
        assert [x.sharding.shard_shape(x.shape)[0] for x in moments] == [32] * 4


def normalizing(params, stats, x):
    new = {"mean": 0.9 * stats["mean"] + 0.1 * x.mean(), "calls": stats["calls"] + 1}
    return jnp.mean(params * x), stats | new | {"key": jax.random.split(stats["key"])[0]}


@pytest.mark.parametrize(
    ("spoilt", "mean", "calls", "first"),
    [
        (np.s_[:0], (1 - 0.9**5) * 10, 5, 0),
        (np.s_[2, 0], ((1 - 0.9**4) * 5 + (1 - 0.9**5) * 25) / 3, 4, 0),
        (np.s_[:, 0], (1 - 0.9**5) * 12.5, 5, 1),
        (np.s_[:], 0, 0, 0),
    ],
    ids=["clean", "a skip", "a worker misses", "all miss"],
)
def test_model_state_in_rounds(spoilt, mean, calls, first):
    mesh, sgd = Mesh(jax.devices()[:3], ("workers",)), optx.sgd(0.1)
    init, step = optx.local_steps(normalizing, sgd, sgd, mesh, every=5, has_state=True)
    batches = np.tile(np.float32([5, 10, 15]), (5, 1))
    batches[spoilt] = np.nan
    key = jax.random.key(0)
    stats = {"mean": jnp.zeros(()), "calls": jnp.int32(0), "key": key, "fixed": jnp.float32(0.1)}
    params = jnp.ones(())
    _, new, _, _ = step(params, stats, init(params), batches)
    for _ in range(5):  # A key moves on even after a skip. It is that of the first to take part.
        key = jax.random.split(jax.random.fold_in(key, first))[0]
    assert_close(new.pop("mean"), mean)
    assert_same_bits(new, {"calls": jnp.int32(calls), "key": key, "fixed": stats["fixed"]})


def test_nnxs_batch_norm_in_rounds():
    graph, params, stats = nnx.split(
        nnx.BatchNorm(2, momentum=0.9, rngs=nnx.Rngs(0)), nnx.Param, ...
    )

    def loss(params, stats, x):
        model = nnx.merge(graph, params, stats)
        return model(x).sum(), (nnx.state(model, nnx.BatchStat), x.sum())

    mesh, sgd = jax.make_mesh((2,), ("workers",)), optx.chain(optx.sgd(0.1))
    init, step = optx.local_steps(loss, sgd, sgd, mesh, every=5, has_state=True, has_aux=True)
    step = jax.jit(step, donate_argnums=(0, 1, 2))
    _, stats, _, (_, aux) = step(params, stats, init(params), np.full((5, 4, 2), 10, "f"))
    assert_close(stats["mean"][...], [4.0951] * 2)
    assert aux.shape == (5, 2)


@pytest.mark.parametrize("extra_bits", [None, 16])
def test_a_decorated_model_grows_under_the_transform_that_it_has(extra_bits):
    wide = {"table": normal(6, 4)}
    params, tx = amp.decorate(wide, optx.adam(RATE), level="O2", extra_bits=extra_bits)
    longer = {"table": jnp.pad(params["table"], [(0, 2), (0, 0)], constant_values=0.5)}
    state = optx.convert_state(tx.init(params), tx, longer, grow=True)
    expected = np.pad(wide["table"], [(0, 2), (0, 0)], constant_values=0.5)
    assert_close(amp.master_params(state, longer)["table"], expected, 0, 0)
    with pytest.raises(ValueError, match="decorate the new parameters"):
        optx.convert_state(state, tx, longer | {"head": longer["table"]})


def test_a_function_of_the_wrong_form_is_named():
    params, of_leaf, of_tree = {"w": jnp.ones((2, 2))}, lambda path, x: True, lambda tree: True
    tx, masked = optx.adam(), optx.adamw(mask=of_leaf)
    leafwise = r"is called as \w+\(path, leaf\)"
    whole = r"is called as \w+\(params\), .*jax.tree.map_with_path"
    for call, message in [
        (lambda: optx.convert_state(tx.init(params), tx, params, grow=of_leaf), f"grow {whole}"),
        (lambda: optx.partition({True: tx}, of_leaf).init(params), f"labels {whole}"),
        (lambda: step_fn(masked)(params, masked.init(params), params), f"mask {whole}"),
        (lambda: optx.muon(0.1, axes=of_tree), f"muon: axes {leafwise}"),
        (lambda: amp.decorate(params, tx, level="O2", keep_float32=of_tree), leafwise),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
