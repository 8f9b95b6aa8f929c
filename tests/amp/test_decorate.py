"""`decorate`, and `auto_cast` together with the optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import optx
from optx import amp
from tests.helpers import HALF, assert_close, assert_same_bits, random_tree, run, step_fn


def dtypes(tree):
    return jax.tree.map(lambda x: x.dtype.name, tree)


def test_o1_returns_the_parameters_and_a_guarded_transform_as_they_are():
    params, tx = random_tree(), optx.chain(optx.adam())
    same = amp.decorate(params, tx, level="O1")
    assert same[0] is params
    assert same[1] is tx


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("compile", [jax.jit, lambda f: f])
def test_masters_start_from_the_original_values(dtype, compile):
    params = random_tree()
    half, tx = amp.decorate(params, optx.chain(optx.sgd(1)), level="O2", dtype=dtype)
    params["w"].delete()
    assert dtypes(half) == {"w": jnp.dtype(dtype).name, "b": "float32"}
    state = compile(tx.init)(half)
    assert_same_bits(amp.master_params(state, half), random_tree())
    half, state = run(tx, half, [random_tree(1)], state)
    expected = jax.tree.map(np.subtract, random_tree(), random_tree(1))
    assert_close(amp.master_params(state, half), expected)


def test_values_loaded_after_decorate_win():
    _, tx = amp.decorate(random_tree(), optx.adam(), level="O2")
    loaded = random_tree(1, jnp.float16) | {"b": jnp.zeros(3)}
    assert_close(amp.master_params(tx.init(loaded), loaded), loaded, rtol=0, atol=0)


@pytest.mark.parametrize(("bits", "rtol"), [(16, 2**-23), (8, 2**-15)])
def test_masters_that_are_there_already_are_used(bits, rtol):
    tx = optx.chain(amp.dynamic_loss_scale(), amp.master_weights(optx.adam(), extra_bits=bits))
    half, tx = amp.decorate(random_tree(), tx, level="O2", dtype="bfloat16")
    state = tx.init(half)
    assert state.inner[1].master["w"].dtype == f"int{bits}"
    assert_close(amp.master_params(state, half), random_tree(), rtol=rtol)


def test_without_master_weights():
    half, tx = amp.decorate(random_tree(), optx.adam(), level="O2", master_weights=False)
    assert half["w"].dtype == jnp.bfloat16
    assert type(tx.init(half).inner) is optx.AdamState


@pytest.mark.parametrize("keep", [{"w": True, "b": False}, lambda path, x: path[0].key == "w"])
def test_keep_float32(keep):
    half, _ = amp.decorate(random_tree(), optx.adam(), level="O2", keep_float32=keep)
    assert dtypes(half) == {"w": "float32", "b": "bfloat16"}


def test_other_leaves_are_left_alone(x64):
    params = [jnp.ones((2, 2), dtype) for dtype in (float, int, jnp.complex64)] + [None, abs, 0.5]
    half, _ = amp.decorate(params, optx.adam(), level="O2", keep_float32=False)
    assert all(a is b for a, b in zip(half, params, strict=True))


def test_a_list_of_models():
    models = [random_tree(0), random_tree(1)]
    halves, tx = amp.decorate(models, optx.adam(), level="O2")
    assert_same_bits(amp.master_params(tx.init(halves), halves), models)
    _, separate = amp.decorate(models, [optx.adam(), optx.sgd(1)], level="O2")
    for model, half, own in zip(models, halves, separate, strict=True):
        for either in (tx, own):
            assert_same_bits(amp.master_params(either.init(half), half), model)


class Tied(nnx.Module):
    """Two layers share a weight, and one layer has two names."""

    def __init__(self):
        self.first, self.second = (nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(2))
        self.second.kernel, self.again = self.first.kernel, self.first
        self.frequencies = nnx.Variable(1e-4 ** jnp.linspace(0, 1, 8)[None])
        self.table = jnp.full((2, 8), 1 / 3)
        self.adapter = nnx.LoRAParam(jnp.eye(8) / 3)

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x))) @ self.adapter[...] * self.frequencies[...]


@pytest.mark.full
@pytest.mark.lenient
def test_a_shared_parameter_stays_shared_and_trains_as_one():
    def train(model, tx):
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        loss = amp.auto_cast(lambda m: jnp.square(m(jnp.eye(8))).sum(), level="O2")
        for _ in range(3):
            optimizer.update(model, nnx.grad(loss)(model))
        return model

    half = train(*amp.decorate(Tied(), optx.sgd(0.1), level="O2", dtype=jnp.float16))
    assert half.first.kernel is half.second.kernel
    assert half.again is half.first
    assert half.first.kernel.dtype == jnp.float16
    expected = train(Tied(), optx.sgd(0.1)).first.kernel[...]
    assert np.abs(expected - Tied().first.kernel[...]).max() > 0.01
    assert_close(half.first.kernel[...], expected, atol=1e-3)


@pytest.mark.full
def test_a_shared_parameter_is_kept_by_either_of_its_names():
    keep = lambda path, _: "second" in jax.tree_util.keystr(path)
    half, _ = amp.decorate(Tied(), optx.adam(), level="O2", keep_float32=keep)
    assert (half.first.kernel.dtype, half.first.bias.dtype) == (jnp.float32, jnp.bfloat16)


def test_one_array_under_two_names_becomes_two_that_can_be_donated():
    half, _ = amp.decorate([{"w": jnp.eye(2)}] * 2, optx.adam(), level="O2")
    assert half[0]["w"] is not half[1]["w"]


@pytest.mark.parametrize("keep", [None, False])
def test_only_the_parameters_of_an_nnx_model_are_cast(keep):
    model = Tied()
    (half, state), _ = amp.decorate(
        [model, nnx.state(model)], optx.adam(), level="O2", keep_float32=keep
    )
    assert half.adapter.dtype == state["adapter"].dtype == jnp.bfloat16
    assert_same_bits([half.frequencies, state["frequencies"]], [model.frequencies] * 2)
    assert_same_bits(half.table, model.table)
    assert half.frequencies is not model.frequencies  # Or changing one model would change both.


@pytest.mark.lenient
def test_only_the_parameters_among_linens_collections_are_cast():
    variables = linen.BatchNorm(False, axis=(1, 2)).init(jax.random.key(0), jnp.ones((2, 3, 4)))
    half, _ = amp.decorate(variables, optx.adam(), level="O2")
    assert dtypes(half) == {
        "params": {"scale": "bfloat16", "bias": "bfloat16"},
        "batch_stats": {"mean": "float32", "var": "float32"},
    }


def test_bad_input():
    params, tx = random_tree(), optx.adam()
    decorate = lambda params=params, tx=tx, **kw: amp.decorate(params, tx, **{"level": "O2"} | kw)
    partly = optx.partition({"w": tx, "b": amp.master_weights(tx)}, {"w": "w", "b": "b"})
    for call, message in [
        (lambda: decorate(level="O3"), "decorate: level must be 'O1' or 'O2'"),
        (lambda: decorate(level="O1", dtype="int8"), "decorate: dtype must be float16 or bfloat16"),
        (lambda: decorate(tx=[tx, tx]), "2 transforms, so params must be a list"),
        (lambda: decorate(keep_float32={"w": True}), r"keep_float32 has no entry for \['b'\]"),
        (
            lambda: decorate({"w": jnp.full((1, 1), 1e5)}, dtype="float16"),
            r"\['w'\] has values too large",
        ),
        (lambda: decorate()[1].init({"x": jnp.float16(1)}), r"init got \['x'\]"),
        (lambda: decorate(tx=partly)[1].init(decorate()[0]), r"none for \['w'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="tx must have init and update"):
        amp.decorate(tx, params, level="O2")


@pytest.mark.full
@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_three_steps_of_adam_with_a_scale_and_a_clip(level, dtype):
    x = jnp.asarray(np.random.default_rng(1).normal(size=(16, 2)), jnp.float32)
    loss = lambda p, x: jnp.mean(jnp.square(x @ p["w"] + p["b"][None]))
    plain = optx.chain(amp.dynamic_loss_scale(1024), optx.clip_by_norm(0.1), optx.adam(0.01))

    def train(loss, params, tx):
        state, losses = tx.init(params), []
        for _ in range(3):
            value, grads = jax.jit(amp.value_and_grad(loss, state))(params, x)
            params, state = jax.jit(step_fn(tx))(params, state, grads)
            losses.append(float(value))
        assert optx.report(state).steps == 3
        return params, losses

    expected, expected_losses = train(loss, random_tree(), plain)
    cast = amp.auto_cast(loss, level=level, dtype=dtype)
    params, losses = train(cast, *amp.decorate(random_tree(), plain, level=level, dtype=dtype))
    assert amp.describe(cast, params, x).low_share == 1
    assert params["w"].dtype == (dtype if level == "O2" else jnp.float32)
    assert losses != expected_losses
    assert_close(
        (params, losses), (expected, expected_losses), rtol=2 * float(jnp.finfo(dtype).eps)
    )


@pytest.mark.parametrize("cure", [None, "full_precision", "bfloat16"])
def test_a_hidden_result_past_float16(cure):
    def attend(q, k):
        scores = q @ k.T
        return (scores / scores.sum()) @ k

    def loss(w, x):
        block = amp.full_precision()(attend) if cure == "full_precision" else attend
        return block(x @ w, x)[0, 0]

    cast = amp.auto_cast(loss, dtype="bfloat16" if cure == "bfloat16" else "float16")
    tx = optx.chain(amp.dynamic_loss_scale(4), optx.adam())
    w, x = jnp.eye(2), jnp.array([[300.0, 1.0], [1.0, 300.0]])
    state = tx.init(w)
    step = jax.jit(lambda w, s: step_fn(tx)(w, s, amp.value_and_grad(cast, s)(w, x)[1]))
    for _ in range(5):
        w, state = step(w, state)
    assert optx.report(state).skipped == (0 if cure else 5)
    if not cure:
        for words in ("stuck", "no loss scale can cure", "full_precision()", "bfloat16"):
            assert words in optx.explain(state, w)


@pytest.mark.lenient
@pytest.mark.parametrize("wrap", [amp.auto_cast, lambda f: f])
def test_statistics_that_value_and_grad_would_lose_are_an_error(wrap):
    model, state = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), optx.chain().init(0.0)
    with pytest.raises(ValueError, match=r"changed its first argument.*nnx\.grad"):
        amp.value_and_grad(wrap(lambda m, x: m(x).sum()), state)(model, jnp.ones((3, 2)))


def test_extra_bits():
    params = jnp.full((2, 2), 1.003)
    half, tx = optx.amp.decorate(params, optx.adam(), level="O2", extra_bits=8)
    state = tx.init(half)
    assert state.inner.master.dtype == jnp.int8
    assert abs(optx.amp.master_params(state, half) - params).max() < 2**-15
    for tx, options in [
        (optx.adam(), {"level": "O1"}),
        (optx.adam(), {"level": "O2", "master_weights": False}),
        (optx.amp.master_weights(optx.adam()), {"level": "O2"}),
    ]:
        with pytest.raises(ValueError, match="here it adds none"):
            optx.amp.decorate(params, tx, extra_bits=8, **options)
    with pytest.raises(ValueError, match="decorate: extra_bits must be"):
        optx.amp.decorate(params, optx.adam(), level="O2", extra_bits=4)
