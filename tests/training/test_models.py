"""Whole NNX, Equinox and Linen models in `train_step`, `data_parallel` and `local_steps`."""

import dataclasses
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optx
from optx import amp
from tests.helpers import assert_close, assert_same_bits, bits
from tests.training.builders import BUILDERS, build
from tests.training.meshes import draw

pytestmark = pytest.mark.lenient
every_builder = pytest.mark.parametrize("builder", BUILDERS)
X = draw(0, 16, 8)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = (
            nnx.Linear(8, 8, rngs=rngs),
            nnx.BatchNorm(8, momentum=0.5, rngs=rngs),
        )
        self.dropout, self.head = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.head.kernel = self.linear.kernel  # These two are tied.

    def __call__(self, x):
        hidden = self.dropout(self.norm(self.linear(x)))
        return jnp.mean(jnp.sin(self.head(hidden) + 1)), hidden == 0


call = lambda model, x: model(x)


@pytest.mark.parametrize("compile", [lambda f: f, nnx.jit], ids=["plain", "nnx.jit"])
def test_an_nnx_model_steps_as_under_flaxs_own_optimizer(compile):
    expected, model = Net(), Net()
    optimizer = nnx.Optimizer(expected, optax.adamw(0.1, eps=0.01), wrt=nnx.Param)
    init, step = optx.train_step(call, optax.adamw(0.1, eps=0.01), has_aux=True)
    step, state = compile(step), init(model)
    for _ in range(3):
        optimizer.update(expected, nnx.grad(call, has_aux=True)(expected, X)[0])
        model, state, _ = step(model, state, X)
    floats = lambda model: nnx.state(model, nnx.Not(nnx.RngKey))
    assert_close(floats(model), floats(expected), atol=1e-5)
    assert model.head.kernel is model.linear.kernel
    assert optx.explain(state, model).startswith("3 steps taken, none skipped.\nThe optimizer's")


@every_builder
def test_its_statistics_move_and_are_rolled_back_but_its_masks_always_differ(builder):
    init, step = build(builder, call, optx.adamw(0.1, weight_decay=1.0), has_aux=True)
    first, state, (_, masks) = step(Net(), init(Net()), X)
    assert_close(first.norm.mean[...], 0.5 * Net().linear(X).mean(0), atol=1e-6)
    before = bits(nnx.state(first, nnx.Not(nnx.RngState)))
    after, state, _ = step(first, state, X * np.nan)
    assert bits(nnx.state(after, nnx.Not(nnx.RngState))) == before
    assert after.dropout.rngs.count[...] == 2
    assert_same_bits(after.dropout.rngs.key[...], Net().dropout.rngs.key[...])
    later = step(after, state, X)[2][1]
    halves = np.concatenate([masks, later]).reshape(4, -1)
    assert len({half.tobytes() for half in halves}) == 4


@pytest.mark.parametrize("builder", ["data_parallel", "local_steps"])
def test_workers_draw_their_own_dropout_from_a_state_that_is_passed_apart(builder):
    graph, params, rest = nnx.split(Net(), nnx.Param, ...)

    def loss_fn(params, rest, x):
        loss, mask = (model := nnx.merge(graph, params, rest))(x)
        return loss, (nnx.state(model, nnx.Not(nnx.Param)), mask)

    init, step = build(builder, loss_fn, optx.sgd(0.1), has_state=True, has_aux=True)
    first, second = step(params, rest, init(params), X)[3][1]
    assert 0.3 < np.mean(first != second) < 0.7


@pytest.mark.parametrize("donate", [True, False])
def test_a_donated_nnx_model_is_updated_in_place_and_any_other_is_left_alone(donate):
    init, step = optx.train_step(call, optx.sgd(0.1), has_aux=True, donate=donate)
    old = Net()
    new, _, _ = step(old, init(old), X)
    assert bits(nnx.state(new)) != bits(nnx.state(Net()))
    assert_same_bits(nnx.state(old), nnx.state(new if donate else Net()))


EDITS = {
    "a value": lambda net: net.head.bias.set_value(jnp.full(8, 3.0)),
    "a statistic": lambda net: net.norm.mean.set_value(jnp.full(8, 3.0)),
    "a variable": lambda net: setattr(net.head, "bias", nnx.Param(jnp.full(8, 3.0))),
    "a layer": lambda net: setattr(net, "norm", nnx.BatchNorm(8, rngs=nnx.Rngs(1))),
    "a setting": lambda net: setattr(net.dropout, "rate", 0.1),
    "a cycle": lambda net: setattr(net.head, "parent", net),
    "a bare array": lambda net: setattr(net, "table", nnx.data(np.ones(2))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_an_nnx_model_between_steps_counts(edit):
    init, step = optx.train_step(call, optx.sgd(0.1), has_aux=True)
    model, state, _ = step(Net(), init(Net()), X)
    EDITS[edit](model)
    expected = nnx.clone(model)
    for _ in range(2):
        grads = nnx.grad(call, has_aux=True)(expected, X)[0]
        params = nnx.state(expected, nnx.Param)
        nnx.update(expected, jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))
    for _ in range(2):
        model, state, _ = step(model, state, X)
    floats = lambda model: nnx.state(model, nnx.Not(nnx.RngKey))
    assert_close(floats(model), floats(expected), atol=1e-5)


def test_a_step_does_not_keep_a_model_alive():
    @dataclasses.dataclass  # This makes it unhashable.
    class Scale(nnx.Module):
        w: nnx.Param

    init, step = optx.train_step(lambda model, x: jnp.sum(model.w * x), optx.sgd(0.1))
    model = Scale(nnx.Param(jnp.ones(8)))
    model = step(model, init(model), X)[0]
    weights = weakref.ref(model.w.get_raw_value())
    del model
    gc.collect()
    assert weights() is None


def test_an_nnx_model_in_float16_with_micro_batches_compiles_once_for_each_mode():
    traces, tx = [], optx.chain(amp.dynamic_loss_scale(256), optx.adam(0.01))

    def loss_fn(model, x):
        traces.append(model.dropout.deterministic)
        return amp.auto_cast(call, dtype="float16", level="O2")(model, x)[0]

    model, tx = amp.decorate(Net(), tx, level="O2")
    init, step = optx.train_step(loss_fn, tx, micro_batches=2)
    state = init(model)
    for i in range(6):
        (model.eval if i % 2 else model.train)()
        model, state, _ = step(model, state, X)
    assert traces == [False, True]
    assert (model.linear.kernel.dtype, model.dropout.rngs.count[...]) == (jnp.float16, 6)
    assert optx.report(state).steps == 6


def test_modules_and_arrays_in_one_tree_all_train():
    shared = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    model = {"a": nnx.Sequential(shared), "b": nnx.Sequential(shared), "gain": jnp.ones(())}
    loss_fn = lambda m, x: m["gain"] + m["a"](0 * x).sum() + m["b"](0 * x).sum()
    init, step = optx.train_step(loss_fn, optx.sgd(1.0))
    model, _, _ = step(model, init(model), X)
    assert (model["gain"], model["b"].layers[0].bias[0]) == (0, -32)


def test_convert_state_and_averaged_params_take_the_model():
    init, step = optx.train_step(call, optx.adam(), has_aux=True)
    model, state, _ = step(Net(), init(Net()), X)
    tx = optx.chain(optx.adam(state_dtype="bfloat16"), optx.average_weights())
    init, step = optx.train_step(call, tx, has_aux=True)
    model, state, _ = step(model, optx.convert_state(state, init, model), X)
    assert optax.tree.get(state.inner[0], "count") == 2
    average = optx.averaged_params(state, model)
    assert average.head.kernel is average.linear.kernel
    assert bits(average.head.kernel[...]) != bits(model.head.kernel[...])


def test_rngs_belong_in_the_model_and_not_in_the_batch():
    noisy = lambda model, x, rngs: model(x)[0] + rngs.normal()
    init, step = optx.train_step(lambda model, batch: noisy(model, *batch), optx.sgd(0.0))
    with pytest.raises(ValueError, match=r"changed .*count of the batch.*\(model, rngs\)"):
        step(Net(), init(Net()), (X, nnx.Rngs(1)))

    init, step = optx.train_step(lambda both, x: noisy(both[0], x, both[1]), optx.sgd(0.0))
    both = Net(), nnx.Rngs(1)
    assert step(both, init(both), X)[0][1].default.count[...] == 1


def test_a_python_number_beside_an_equinox_module_trains():
    model = {"net": eqx.nn.Dropout(0.25), "gain": 1.0}
    init, step = optx.train_step(lambda model, _: model["gain"] * model["net"].p, optx.sgd(1.0))
    assert step(model, init(model), None)[0] == model | {"gain": 0.75}


def sowing(model, x):
    model.sow(nnx.Intermediate, "seen", x)
    return model(x)[0]


@pytest.mark.parametrize(
    ("loss_fn", "model", "message"),
    [
        (sowing, Net, "added, removed or reshaped a variable.*nnx.pop"),
        (call, lambda: nnx.state(Net()), r"\['dropout'\].* is a RngCount.*the NNX module itself"),
        (
            call,
            lambda: [{"params": {}, "batch_stats": X}],
            "batch_stats would be trained.*has_state",
        ),
    ],
)
def test_state_that_would_be_lost_or_trained_is_refused(loss_fn, model, message):
    init, step = optx.train_step(loss_fn, optx.sgd(1.0))
    with pytest.raises(ValueError, match=message):
        step(model(), init(model()), X)


def equinox_net():
    first, second = jax.random.split(jax.random.key(0))
    norm = eqx.nn.BatchNorm(8, "rows", momentum=0.5, mode="batch")
    layers = eqx.nn.Linear(8, 8, key=first), norm, eqx.nn.Lambda(jax.nn.gelu), eqx.nn.Dropout(0.25)
    return eqx.nn.Sequential([*layers, eqx.nn.Linear(8, 1, key=second)])


def equinox_loss(model, stats, batch):
    one = lambda x, stats: model(x, stats, key=batch["key"])
    y, stats = jax.vmap(one, (0, None), (0, None), axis_name="rows")(batch["x"], stats)
    return jnp.mean(y**2), stats


@every_builder
def test_an_equinox_model_with_state(builder):
    model, stats = eqx.nn.make_with_state(equinox_net)()
    batch = {"x": X, "key": jax.random.key(1)}
    options = {"has_state": True, "workers": 1, "donate": False}
    init, step = build(builder, equinox_loss, optx.sgd(0.1), **options)
    carry = step(model, stats, init(model), batch)[:3]
    carry = step(*carry, batch | {"x": X * np.nan})[:3]

    # A round folds the number of each of its steps into the key.
    batch["key"] = jax.random.fold_in(batch["key"], 0) if builder == "local_steps" else batch["key"]
    grads, stats = eqx.filter_grad(equinox_loss, has_aux=True)(model, stats, batch)
    expected = eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads)), stats
    assert_close(*(eqx.filter(x, eqx.is_array) for x in (carry[:2], expected)), atol=1e-6)
    assert (carry[0].layers[2].fn, carry[0].layers[3].p) == (jax.nn.gelu, 0.25)


def test_a_linen_model_with_its_collections():
    net = linen.Sequential([linen.Dense(8), linen.BatchNorm(False, momentum=0.5)])
    stats = net.init(jax.random.key(0), X)
    params = stats.pop("params")

    def loss_fn(params, stats, x):
        y, stats = net.apply({"params": params, **stats}, x, mutable="batch_stats")
        return jnp.mean(jnp.sin(y + 1)), stats

    grads, expected = jax.grad(loss_fn, has_aux=True)(params, stats, X)
    expected = jax.tree.map(jnp.subtract, params, grads), expected
    init, step = optx.train_step(loss_fn, optx.sgd(1.0), has_state=True)
    carry = step(params, stats, init(params), X * np.inf)[:3]
    assert_close(step(*carry, X)[:2], expected, atol=1e-6)
