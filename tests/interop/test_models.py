"""Float16 training loops in Flax Linen, Flax NNX and Equinox."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import optx
from optx import amp
from tests.helpers import assert_close, assert_same_bits, bits, run

pytestmark = pytest.mark.lenient
X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
Y = X[:, :1] - 2 * X[:, 1:2]
BATCHES = [X * np.float32(1e6) if i == 20 else X for i in range(60)]  # One overflows float16.


def guarded(optimizer=None):
    scale = amp.dynamic_loss_scale(2.0**8)
    return optx.chain(scale, optx.clip_by_global_norm(1), optimizer or optx.nadam(0.05))


def mse(y):
    return jnp.mean(jnp.square(y - Y))


def check(losses, holder, params, leaf):
    """The loop learnt in float16, and the state can be read in the library's own `holder`."""
    assert losses[-1] < losses[0] / 20
    assert jnp.float16 in [x.dtype for x in jax.tree.leaves(params) if hasattr(x, "dtype")]
    assert optx.report(holder)[:2] == (59, 1)
    assert amp.state_dict(holder)["scale"] == [2.0**7]
    assert "call 21" in optx.explain(holder, params)
    assert leaf in optx.explain(holder, params)
    masters = amp.master_params(holder, params)
    for master, param in zip(*map(jax.tree.leaves, (masters, params)), strict=True):
        if hasattr(param, "dtype"):
            assert master.dtype == jnp.float32
            assert (master.astype(param.dtype) == param).all()


@pytest.mark.full
def test_linen_train_state_with_batch_norm():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=False)(linen.Dense(16)(x))
            return linen.Dense(1)(jax.nn.relu(x))

    variables = Net().init(jax.random.key(0), X)
    params, tx = amp.decorate(variables["params"], guarded(), level="O2")
    state, stats = (
        TrainState.create(apply_fn=Net().apply, params=params, tx=tx),
        variables["batch_stats"],
    )

    @functools.partial(amp.auto_cast, dtype="float16")
    def loss_fn(params, stats, x):
        y, new = Net().apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return mse(y), new["batch_stats"]

    @jax.jit
    def step(state, stats, x):
        (loss, new), grads = amp.value_and_grad(loss_fn, state, has_aux=True)(
            state.params, stats, x
        )
        state = state.apply_gradients(grads=grads)
        return state, optx.rollback(state, new, stats), loss

    losses = []
    for x in BATCHES:
        before = bits(stats)
        state, stats, loss = step(state, stats, x)
        assert (bits(stats) == before) == (x is not X)
        losses.append(loss)
    check(losses, state, state.params, "['Dense_0']['kernel']")


def nnx_model():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), jax.nn.relu, nnx.Linear(16, 1, rngs=rngs))


@pytest.mark.full
def test_nnx_optimizer():
    model, tx = amp.decorate(nnx_model(), guarded(), level="O2")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    assert_same_bits(*map(jax.tree.leaves, (amp.master_params(optimizer, model), nnx_model())))

    @nnx.jit
    def step(model, optimizer, x):
        loss_fn = amp.auto_cast(lambda model: mse(model(x)), dtype="float16")
        loss, grads = amp.value_and_grad(loss_fn, optimizer)(model)
        optimizer.update(model, nnx.state(grads))
        return loss

    losses = [step(model, optimizer, x) for x in BATCHES]
    check(losses, optimizer, nnx.state(model, nnx.Param), "['layers'][0]['kernel']")
    loaded = amp.load_state_dict(optimizer, amp.state_dict(optimizer) | {"scale": 4.0})
    step(model, loaded, X)
    assert (optx.report(loaded).loss_scale, optx.report(loaded).steps) == (4, 60)


def by_rank(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def by_name(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


@pytest.mark.parametrize("use", ["labels", "mask"])
@pytest.mark.parametrize("spec", [by_rank, by_name, "boxed tree", "bare tree", "dict"])
def test_nnx_groups_and_masks_match_though_paths_differ(spec, use):
    model = nnx_model()
    before = nnx.clone(model)
    params = nnx.state(model, nnx.Param)
    trees = {"boxed tree": by_rank(params), "bare tree": by_rank(nnx.to_pure_dict(params))}
    trees["dict"] = {"layers": {i: {"kernel": True, "bias": False} for i in (0, 2)}}
    spec = trees.get(spec, spec)
    if use == "labels":
        tx = optx.partition({True: optx.sgd(1, momentum=0.5), False: optx.freeze()}, spec)
    else:
        tx = optx.chain(optx.scale(0), optx.add_decayed_weights(1, mask=spec), optx.sgd(1))
    model.layers[0].bias[...] = before.layers[0].bias[...] = jnp.ones(16)
    optimizer = nnx.Optimizer(model, optx.chain(tx), wrt=nnx.Param)
    optimizer.update(model, nnx.state(before, nnx.Param))  # The gradient is the parameter.
    assert not model.layers[0].kernel[...].any()
    assert (model.layers[0].bias[...] == 1).all()


@pytest.mark.full
def test_equinox_with_filtered_trees():
    model = eqx.nn.MLP(4, 1, 16, 1, key=jax.random.key(0))
    model, tx = amp.decorate(model, guarded(), level="O2")
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step(model, state, x):
        params, static = eqx.partition(model, eqx.is_inexact_array)
        loss_fn = amp.auto_cast(
            lambda params: mse(jax.vmap(eqx.combine(params, static))(x)), dtype="float16"
        )
        loss, grads = amp.value_and_grad(loss_fn, state)(params)
        updates, state = tx.update(grads, state, params)
        return optx.apply_updates(model, updates), state, loss

    losses = []
    for x in BATCHES:
        model, state, loss = step(model, state, x)
        losses.append(loss)
    check(losses, state, model, ".layers[0].weight")


def test_equinoxs_apply_updates_promotes_and_ours_does_not():
    model = jax.tree.map(jnp.float16, eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    tx = optx.sgd(0.5)
    updates, _ = tx.update(model, tx.init(model), model)
    assert eqx.apply_updates(model, updates).weight.dtype == jnp.float32
    assert optx.apply_updates(model, updates).weight.dtype == jnp.float16
    assert_close(optx.apply_updates(model, updates).weight, model.weight / 2)


@pytest.mark.sweep
@pytest.mark.parametrize("filtered", [True, False])
def test_a_whole_equinox_model_with_dropout_as_the_parameters(filtered):
    model = eqx.nn.Sequential([eqx.nn.Linear(4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25)])
    tx = amp.master_weights(optx.chain(optx.adamw(0.1)))
    state = tx.init(eqx.filter(model, eqx.is_array) if filtered else model)

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: m(X[0], key=jax.random.key(1)).sum())(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    after, state = step(*step(model, state))
    assert_close(after.layers[0].bias, model.layers[0].bias - 0.2, rtol=0, atol=2e-3)
    for held in (after, amp.master_params(state, after)):
        assert (type(held.layers[1].p), held.layers[1].p) == (float, 0.25)
    assert optx.explain(state, after).startswith("2 steps taken, none skipped.\nThe optimizer's")


def test_equinox_layers_that_are_left_out_of_the_gradient_stay():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    grads, tx = eqx.filter(model, lambda x: x.ndim == 1), optx.chain(optx.adamw(0.1))
    updates, _ = tx.update(grads, tx.init(grads), model)
    assert updates.weight is None
    assert_close(updates.bias, -0.1 * (np.sign(model.bias) + 0.01 * model.bias))


def test_int8_state_trains_under_nnx_jit_and_compiles_once():
    model, traces = nnx.Linear(64, 64, rngs=nnx.Rngs(0)), []
    optimizer = nnx.Optimizer(model, optx.chain(optx.adam(0.01, state_dtype="int8")), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean(m(jnp.eye(64)) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    assert len(traces) == 1


@pytest.mark.parametrize(("width", "scale_axis"), [(128, None), (1024, "m")])
def test_int8_state_under_linens_annotations_is_sharded_wherever_it_can_be(width, scale_axis):
    mesh = jax.make_mesh((4,), ("m",), (jax.sharding.AxisType.Auto,))
    init = linen.with_partitioning(linen.initializers.zeros, (None, "m"))
    net, tx = linen.Dense(width, kernel_init=init), optx.adam(state_dtype="int8")
    create = lambda: tx.init(net.init(jax.random.key(0), jnp.ones(64))["params"])
    state = jax.jit(create, out_shardings=linen.get_sharding(jax.eval_shape(create), mesh))()
    codes, scale = jax.tree.leaves(state.nu["kernel"])
    assert (codes.sharding.spec, scale.sharding.spec) == (jax.P(None, "m"), jax.P(None, scale_axis))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_box_that_holds_several_arrays(state_dtype):
    params = nnx.Param({"a": jnp.ones((64, 64)), "b": -jnp.ones(2)})
    tx = optx.adam(0.5, state_dtype=state_dtype)
    updates = tx.update(params, tx.init(params))[0].get_value()
    assert_close([updates["a"].mean(), updates["b"].mean()], [-0.5, 0.5], rtol=1e-3)


@pytest.mark.full
@pytest.mark.lenient
def test_int8_state_for_an_nnx_layer_within_a_linen_model():
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("model",))
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
    layer, tx = (
        nnx.bridge.to_linen(nnx.Linear, 64, 64, kernel_init=init),
        optx.adam(0.5, state_dtype="int8"),
    )
    with jax.set_mesh(mesh):
        params = layer.init(jax.random.key(0), jnp.ones(64))["params"]
        state = tx.init(params)
        state = jax.device_put(state, linen.get_sharding(state, mesh))
        moved, _ = run(tx, params, [params], state)
    assert_close(moved["kernel"].value, np.full((64, 64), 0.5), 0.05)


def test_value_and_grad_takes_an_equinox_model():
    mlp = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5, inference=True)])
    tx, loss = optx.chain(optx.amp.static_loss_scale(4), optx.sgd(1.0)), lambda m, x: m(x).sum()
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    value, grads = optx.amp.value_and_grad(loss, state)(model, jnp.ones(2))
    expected = eqx.filter_value_and_grad(loss)(model, jnp.ones(2))
    assert eqx.tree_equal((value, jax.tree.map(lambda g: g / 4, grads)), expected, rtol=1e-6)
    assert (
        optx.apply_updates(model, tx.update(grads, state, model)[0])[0].activation is mlp.activation
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_decorate_keeps_the_bias_of_equinoxs_convolution(rank):
    layer = eqx.nn.Conv(rank, 3, 16, 3, key=jax.random.key(0))
    half, _ = optx.amp.decorate(layer, optx.adam(), level="O2")
    assert (half.weight.dtype, half.bias.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.full
def test_numpyro_takes_a_chain():
    import numpyro
    from numpyro import distributions, infer

    def model():
        mean = numpyro.sample("mean", distributions.Normal(0, 1))
        numpyro.sample("seen", distributions.Normal(mean, 1), obs=4.0)

    tx = optx.chain(optx.clip_by_global_norm(10.0), optx.adam(0.05))
    svi = infer.SVI(model, infer.autoguide.AutoDelta(model), tx, infer.Trace_ELBO())
    (found,) = svi.run(jax.random.key(0), 300, progress_bar=False).params.values()
    assert abs(found - 2) < 0.01
