"""`checkup` on stacks of layers, on the models of Flax and Equinox, and on meshes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import NamedSharding

import optx
from examples import llama
from optx.amp._cast.source import enclosing_dtype
from tests.training import meshes
from tests.training.meshes import draw

pytestmark = pytest.mark.lenient

X = draw(0, 16, 8)


def stack(dead=None):
    bias = np.zeros((4, 8), np.float32)
    if dead is not None:
        bias[dead] = -20
    return {"blocks": {"b": bias, "w": draw(1, 4, 8, 8) / 4}, "head": draw(2, 8, 8) / 3}


def layer(x, block):
    return x + jax.nn.relu(x @ block["w"] + block["b"]), None


def scanned(params, x, layer=layer):
    return jnp.mean((jax.lax.scan(layer, x, params["blocks"])[0] @ params["head"] - x) ** 2)


def in_pairs(params, x):
    pairs = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), params["blocks"])
    return scanned(params | {"blocks": pairs}, x, lambda x, pair: jax.lax.scan(layer, x, pair))


def rematted(params, x):
    return scanned(params, x, jax.checkpoint(layer))


@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (scanned, {}),
        (jax.jit(in_pairs), {}),
        (optx.amp.auto_cast(rematted), {"micro_batches": 2}),
    ],
)
def test_a_stack_has_a_row_for_each_layer(loss_fn, options):
    init, step = optx.train_step(loss_fn, optx.adamw(1e-3), **options)
    params = stack(dead=2)
    found = optx.checkup(step, params, init(params), X)
    assert found.findings == {"no_gradient": ["blocks/b", "blocks/w"]}
    assert "layer 2 of blocks/w" in found.summary
    assert [row.layer for row in found.rows] == [0, 1, 2, 3, 0, 1, 2, 3, None]
    assert [row.layer for row in found.rows if row.findings] == [2, 2]
    expected = np.linalg.norm(jax.grad(scanned)(params, X)["blocks"]["w"], axis=(1, 2))
    np.testing.assert_allclose([row.gradient for row in found.rows[4:8]], expected, rtol=0.05)
    assert optx.checkup(step, stack(), init(params), X).findings == {}


def test_the_layers_may_lie_on_another_axis():
    first = lambda p: p | {"blocks": jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), p["blocks"])}
    params = jax.tree.map(jnp.asarray, first(stack(dead=1)))
    init, step = optx.train_step(lambda p, x: scanned(first(p), x), optx.adamw(1e-3))
    found = optx.checkup(step, params, init(params), X)
    assert [row.layer for row in found.rows if row.findings] == [1, 1]


def test_a_weight_that_every_turn_of_a_scan_shares_is_no_stack():
    def recurrent(params, xs):
        cell = lambda h, x: (jnp.tanh(h @ params["w"] + x), None)
        return jax.lax.scan(cell, params["start"], xs + params["position"])[0].sum()

    params = {"position": draw(0, 16, 8), "start": draw(1, 8), "w": draw(2, 8, 8) / 3}
    init, step = optx.train_step(recurrent, optx.adam(1e-3))
    assert [row.layer for row in optx.checkup(step, params, init(params), X).rows] == [None] * 3


def test_a_stop_gradient_between_the_layers_of_a_stack():
    cut = lambda x, block: layer(jax.lax.stop_gradient(x), block)
    init, step = optx.train_step(lambda p, x: scanned(p, x, cut), optx.adamw(1e-3))
    found = optx.checkup(step, stack(), init(stack()), X)
    assert list(found.findings) == ["no_gradient"] and "layers 0-2 of blocks/w" in found.summary


def test_an_expert_without_tokens_is_healthy():
    def mixture(params, x):
        scores = jax.nn.softmax(x @ params["router"])
        gates = scores * jax.nn.one_hot(scores.argmax(-1), 4)
        add = lambda y, pair: (y + pair[1][:, None] * layer(x, pair[0])[0], None)
        return jnp.mean(jax.lax.scan(add, 0 * x, (params["blocks"], gates.T))[0] ** 2)

    params = {"blocks": stack()["blocks"], "router": draw(3, 8, 4)}
    init, step = optx.train_step(mixture, optx.adamw(1e-3))
    found = optx.checkup(step, params, init(params), X[:2])
    assert found.findings == {} and sum(row.gradient == 0 for row in found.rows) >= 4


def test_the_llama_in_nnx():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("model",))):
        model = llama.Llama(3, 32, nnx.Rngs(0))
    model.layers.up.kernel[...] = model.layers.up.kernel[...].at[1].set(0)
    model.layers.down.kernel[...] = model.layers.down.kernel[...].at[1].set(0)
    loss_fn = optx.amp.auto_cast(lambda model, x: -jax.nn.log_softmax(model(x))[..., 0].mean())
    init, step = optx.train_step(loss_fn, optx.adamw(1e-3))
    found = optx.checkup(step, model, init(model), np.arange(16).reshape(2, 8))
    dead = "down/kernel", "gate/kernel", "norm2/scale", "up/kernel"
    assert found.findings == {"no_gradient": [f"layers/{name}" for name in dead]}
    assert {row.layer for row in found.rows if row.findings} == {1}


def test_the_state_of_an_nnx_model_stays_as_it_is():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    init, step = optx.train_step(lambda model, x: jnp.mean((model(x) - x) ** 2), optx.adamw(1e-3))
    assert optx.checkup(step, model, init(model), X).findings == {}
    assert not model.layers[1].mean[...].any() and model.layers[2].rngs.count[...] == 0


def test_linen_with_state_and_aux():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(nn.BatchNorm(use_running_average=False)(nn.Dense(8)(x)))

    def loss_fn(params, stats, x):
        y, new = Net().apply({"params": params, **stats}, x, mutable="batch_stats")
        return jnp.mean((y - x) ** 2), (new, y)

    variables = Net().init(jax.random.key(0), X)
    params = variables.pop("params")
    for rate, kinds in (1e-3, []), (5.0, ["too_long"]):
        init, step = optx.train_step(
            loss_fn, optx.adamw(rate, weight_decay=0.0), has_state=True, has_aux=True
        )
        found = optx.checkup(step, params, variables, init(params), X)
        assert list(found.findings) == kinds and found.rows[-1].path == "Dense_1/kernel"


def test_equinox():
    model = eqx.nn.MLP(8, 8, 16, 1, key=jax.random.key(0))
    loss_fn = lambda model, x: jnp.mean((jax.vmap(model)(x) - x) ** 2)
    init, step = optx.train_step(loss_fn, optx.adamw(1e-3))
    assert optx.checkup(step, model, init(model), X).findings == {}
    dead = eqx.tree_at(lambda m: m.layers[0].bias, model, jnp.full(16, -10.0))
    named = optx.checkup(step, dead, init(dead), X).findings["no_gradient"]
    assert named == ["layers/0/weight", "layers/0/bias", "layers/1/weight"]


@pytest.mark.parametrize("kind", ["automatic", "explicit"])
@pytest.mark.parametrize("builder", ["train_step", "spread", "data_parallel"])
def test_a_mesh_changes_no_figure(kind, builder):
    def found(build, place=lambda params: params, put=lambda batch: batch):
        tx = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(0.5))
        init, step = build(meshes.token_loss, tx, batch_weight=meshes.tokens)
        healthy = meshes.weights()
        dead = healthy | {"up": 0 * healthy["up"], "down": 0 * healthy["down"]}
        run = lambda params: optx.checkup(step, params, init(params), put(meshes.rows(0)))
        return run(place(healthy)), run(place(dead))

    mesh = meshes.grid(kind=kind)
    build = {
        "train_step": optx.train_step,
        "spread": lambda *args, **rest: optx.train_step(*args, spread_over="data", **rest),
        "data_parallel": lambda *args, **rest: optx.data_parallel(
            *args, mesh, axis_name="data", **rest
        ),
    }[builder]
    by_rows = lambda batch: jax.device_put(batch, NamedSharding(mesh, P("data")))
    sharded = found(build, lambda params: meshes.placed(params, mesh), by_rows)
    for ours, alone in zip(sharded, found(optx.train_step), strict=True):
        assert ours.findings == alone.findings != {}
        np.testing.assert_allclose(*([row[2:5] for row in x.rows] for x in (ours, alone)), 1e-4)


def test_dgc_moves_few_entries_and_is_healthy():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("workers",))
    tx = optx.chain(optx.dgc(sparsity=0.99, min_size=16, axis_name="workers"), optx.sgd(0.01))
    init, step = optx.data_parallel(scanned, tx, mesh)
    params, state, _ = step(stack(), init(stack()), X)
    found = optx.checkup(step, params, state, X)
    assert found.findings == {}
    expected = np.linalg.norm(jax.grad(scanned)(params, X)["head"])
    assert found.rows[-1].gradient == pytest.approx(expected, rel=1e-4)


def test_a_kernel_that_refuses_float32_leaves_the_other_checks():
    def in_half_only(params, x):
        if not enclosing_dtype.value:
            raise TypeError("This kernel needs half precision.")
        return scanned(params, x)

    init, step = optx.train_step(optx.amp.auto_cast(in_half_only), optx.adamw(1e-3))
    found = optx.checkup(step, stack(dead=0), init(stack()), X)
    assert list(found.findings) == ["no_gradient"]
    assert "This kernel needs half precision." in " ".join(found.summary.split())


def test_a_fitted_example_whose_gradient_underflows_is_no_dead_layer():
    def by_expert(params, x):
        return sum(jax.nn.softplus(-row @ w) for w, row in zip(params, x, strict=True))

    params, x = (
        [jnp.array([4.0, 4.0, -7.0]), jnp.array([40.0, 40.0, -70.0])],
        jnp.full((2, 3), 15.0),
    )
    init, step = optx.train_step(by_expert, optx.sgd(1e-2))
    found = optx.checkup(step, params, init(params), x)
    assert found.rows[1].gradient == 0 < found.rows[0].gradient and found.findings == {}


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_odd_leaves_under_strict_promotion(dtype):
    def loss_fn(params, x):
        scores = jnp.abs(params["w"]).astype("float32")
        return (jax.nn.softmax(scores + params["mask"]) * x).sum() + params["empty"].sum()

    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.enable_x64(dtype == "float64"), strict[0], strict[1]:
        params = {
            "count": jnp.arange(3),
            "empty": jnp.zeros((0, 3), "float32"),
            "mask": jnp.array([0, 0, -np.inf], "float32"),
            "unused": jnp.ones(2, dtype),
            "w": jnp.array([1, 2, 3], dtype),
        }
        scale = optx.amp.static_loss_scale(8)
        for rate, kinds in (1e-3, []), (0.0, ["not_moving"]):
            init, step = optx.train_step(loss_fn, optx.chain(scale, optx.adamw(rate)))
            found = optx.checkup(step, params, init(params), jnp.arange(3, dtype="float32"))
            assert list(found.findings) == ["no_gradient", *kinds]
            assert found.findings["no_gradient"] == ["unused"]
            assert [row.path for row in found.rows] == ["empty", "mask", "unused", "w"]
            assert np.isfinite([row[2:5] for row in found.rows]).all()


def test_a_path_that_it_names_can_be_frozen_with_by_path():
    class Head(eqx.Module):
        query: jax.Array
        value: jax.Array  # Flax's boxes have a field of this name too.

    params, loss_fn = (
        {"head": Head(draw(0, 8), draw(1, 8))},
        lambda p, x: (x @ p["head"].query).var(),
    )
    init, step = optx.train_step(loss_fn, optx.adamw(1e-3))
    (path,) = optx.checkup(step, params, init(params), X).findings["no_gradient"]
    groups = {"on": optx.adamw(1e-3), "off": optx.freeze()}
    init, step = optx.train_step(
        loss_fn, optx.partition(groups, optx.by_path({path: "off"}, default="on"))
    )
    assert path == "head/value" and optx.checkup(step, params, init(params), X).findings == {}
