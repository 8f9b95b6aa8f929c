"""`state_shardings`, for our transforms and optax's, with and without `spread_over`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import P
from jax.sharding import NamedSharding

import optx
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, mostly_full, step_fn
from tests.training.meshes import grid, lies_as, placed, weights
from tests.workers import collectives

pytestmark = pytest.mark.lenient

FOREIGN = {
    "optax.adamw": optax.adamw(0.01),
    "optax.adafactor": optax.adafactor(0.01, min_dim_size_to_factor=32),
    "optax.MultiSteps": optax.MultiSteps(optax.lion(0.01), 2),
    "optax.partition": optax.partition(
        {"matrix": optax.adam(0.1), "other": optax.sgd(0.1)}, catalog.by_rank
    ),
}
EVERY = {name: tx for name, tx in catalog.TRANSFORMS.items() if "dgc" not in name} | FOREIGN


def shapes_of(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def held(state):
    """The bytes of a state on one device, and in all."""
    leaves = [x for x in jax.tree.leaves(state) if x.size >= 4096]
    return sum(x.addressable_shards[0].data.nbytes for x in leaves), sum(x.nbytes for x in leaves)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
@pytest.mark.parametrize("name", mostly_full(EVERY, ["nadamw_int8", "optax.adafactor"]))
def test_a_spread_state_steps_as_a_whole_one(name, kind):
    tx, mesh, start = EVERY[name], grid(4, 2, kind), weights()
    if name.startswith("master"):
        start["up"] = start["up"].astype(jnp.bfloat16)
    params, grads = (
        placed(start, mesh),
        jax.tree.map(lambda g, p: g.astype(p.dtype), weights(5), start),
    )
    homes = jax.tree.map(lambda x: x.sharding, params)
    shardings = optx.state_shardings(tx, shapes_of(params), spread_over="data")
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init, out_shardings=shardings)(params)
        step = jax.jit(step_fn(tx), out_shardings=(homes, shardings))
        for _ in range(2):
            params, state = step(params, state, placed(grads, mesh))
    own, total = held(state)
    assert own * 8 == total
    expected = start, tx.init(start)
    for _ in range(2):
        expected = jax.jit(step_fn(tx))(*expected, grads)
    assert_close(params, expected[0], rtol=1e-2 if "int8" in name else 1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
@pytest.mark.parametrize(
    "name", mostly_full(sorted(EVERY.keys() - {"optax.adafactor"}), ["compact_int8"])
)
def test_it_is_where_init_puts_the_state_of_real_arrays(name, kind):
    mesh, tx = grid(2, 2, kind), EVERY[name]
    params = placed(weights(), mesh)
    shardings = optx.state_shardings(tx, shapes_of(params))
    with jax.set_mesh(mesh):
        assert lies_as(tx.init(params), shardings)


def specs(tx, shape, spec, **options):
    w = jax.ShapeDtypeStruct(shape, "f", sharding=NamedSharding(grid(4, 2), spec))
    return jax.tree.map(lambda s: s.spec, optx.state_shardings(tx, {"w": w}, **options))


def test_factors_histories_lists_and_scales_follow_the_axes_that_they_have():
    factors = specs(optax.adafactor(), (256, 512), P("data", "model"))[0]
    assert (factors.v_row["w"], factors.v_col["w"], factors.v["w"]) == (P("data"), P("model"), P())
    history = specs(optax.scale_by_lbfgs(), (256, 512), P("model")).diff_params_memory
    assert history["w"] == P(None, "model")
    listed = optx.GradientTransformation(jax.tree.leaves, optax.identity().update)
    assert specs(listed, (256, 512), P("model")) == [P("model")]
    one_block = specs(optx.adam(state_dtype="int8"), (64, 100), P(None, "model")).mu["w"]
    assert tuple(one_block) == (P(None, "model"), P())


def test_spreading_takes_the_first_axis_that_divides():
    spread = lambda *args: specs(optx.trace(0.9), *args, spread_over="data").trace["w"]
    assert spread((7, 8), P()) == P(None, "data")
    assert spread((7, 8), P(None, "model")) == P(None, ("model", "data"))
    assert spread((8, 8), P(None, "data")) == P(None, "data")
    assert spread((7, 6), P()) == P()


def test_a_7b_model_costs_no_memory():
    w = jax.ShapeDtypeStruct((32, 16384, 14336), "bfloat16", sharding=NamedSharding(grid(), P()))
    tx = optx.amp.master_weights(optx.chain(optx.compact(optax.lion(1.0), mu="int8")), extra_bits=8)
    assert optx.state_shardings(tx, w, spread_over="data").inner.master.spec == P("data")


@pytest.mark.full
def test_orbax_restores_onto_another_mesh(tmp_path):
    tx = optx.chain(optx.adamw(state_dtype="int8"))
    params = placed(weights(), grid(2, 2))
    _, state = jax.jit(step_fn(tx))(params, tx.init(params), params)
    params = shapes_of(placed(weights(), grid(4, 2)))
    shardings = optx.state_shardings(tx, params, spread_over="data")
    target = jax.jit(tx.init, out_shardings=shardings).eval_shape(params)
    with ocp.StandardCheckpointer() as files:
        files.save(tmp_path / "state", state)
        files.wait_until_finished()
        restored = files.restore(tmp_path / "state", target)
    assert_same_bits(restored, state)
    assert lies_as(restored, shardings)


def test_the_shapes_of_an_annotated_nnx_model():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    with jax.set_mesh(mesh := grid()):
        model = nnx.eval_shape(lambda: nnx.Linear(64, 256, kernel_init=init, rngs=nnx.Rngs(0)))
        found = optx.state_shardings(
            optx.adam(state_dtype="int8"), nnx.state(model), spread_over="data"
        )
    assert jax.tree.leaves(found.mu["kernel"]) == [NamedSharding(mesh, P("data", "model"))] * 2


def test_an_equinox_model_on_one_device():
    model, tx = eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(0)), optx.chain(optx.adam())
    assert lies_as(tx.init(model), optx.state_shardings(tx, model))


def test_bad_input():
    tx, params = optx.adam(), placed(weights(), grid())
    init, _ = optx.data_parallel(sum, tx, grid(), axis_name="data")
    apart = params | {"up": placed(weights(), grid(4, 2))["up"]}
    for call, message in [
        (lambda: optx.state_shardings(params, tx), "must have init and update"),
        (lambda: optx.state_shardings(tx, params, spread_over="x"), r"axes \('data', 'model'\)"),
        (lambda: optx.state_shardings(tx, params, spread_over=1), "a mesh axis or None"),
        (lambda: optx.state_shardings(init, params, spread_over="data"), "cannot be spread"),
        (lambda: optx.state_shardings(tx, apart), r"\['up'\] and \['b'\] are on different meshes"),
        (lambda: optx.state_shardings(tx, np.ones(3, "f")), "no parameter has a sharding"),
        (lambda: jax.jit(lambda p: optx.state_shardings(tx, p))(params), "Call it outside"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("kind", mostly_full(["automatic", "explicit"], ["explicit"]))
@pytest.mark.parametrize("name", mostly_full(EVERY, ["master_weights_8", "compact_int8"]))
def test_only_sums_cross_devices_when_the_state_lies_like_the_parameters(name, kind):
    tx, dtype = EVERY[name], jnp.bfloat16 if name.startswith("master") else jnp.float32
    params = shapes_of(placed(jax.tree.map(lambda x: x.astype(dtype), weights()), grid(1, 2, kind)))
    homes = jax.tree.map(lambda x: x.sharding, params), optx.state_shardings(tx, params)
    state = jax.jit(tx.init, out_shardings=homes[1]).eval_shape(params)
    lowered = jax.jit(step_fn(tx), out_shardings=homes).lower(params, state, params)
    needs_whole_matrices = {"all-gather"} if name.startswith("muon") else set()
    assert {op for op, _ in collectives(lowered)} <= {"all-reduce", *needs_whole_matrices}
