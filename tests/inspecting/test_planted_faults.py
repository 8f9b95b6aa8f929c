"""Faults that are planted in real models, each of which must be blamed on its line."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optx
from examples import gpt2, llama
from optx import amp, diagnose
from tests.inspecting.lines import line

pytestmark = pytest.mark.lenient
TOKENS = np.random.default_rng(0).integers(1, 32, (2, 9)).astype(np.int32)
X = np.random.default_rng(1).standard_normal((4, 8), np.float32)


def changed(tree, **changes):
    """`tree`, where each leaf whose path holds all the words of a key goes through its function."""

    def leaf(path, x):
        words = jax.tree_util.keystr(path, simple=True, separator=" ").replace(".", " ").split()
        found = [f for key, f in changes.items() if set(key.split("__")) <= set(words)]
        return found[0](x) if found else x

    return jax.tree.map_with_path(leaf, tree)


def times(factor, layer=...):
    return lambda x: jnp.asarray(x).at[layer].multiply(factor)


def small_gpt2():
    rng = np.random.default_rng(0)
    draw = lambda *shape: 0.3 * rng.standard_normal(shape, np.float32)
    linear = lambda a, b: {"weight": draw(8 * a, 8 * b), "bias": draw(8 * b)}
    norm = lambda: {"weight": 1 + draw(8), "bias": draw(8)}
    block = lambda: {
        **{"attn.c_attn": linear(1, 3), "attn.c_proj": linear(1, 1), "ln_1": norm()},
        **{"mlp.c_fc": linear(1, 4), "mlp.c_proj": linear(4, 1), "ln_2": norm()},
    }
    return {"wte": draw(32, 8), "wpe": draw(8, 8), "h": [block(), block()], "ln_f": norm()}


# The changes to the weights, the settings, and then the line, the pass and the nearest argument.
GPT2 = {
    "a matmul overflows float16": (
        {"1__c_fc__weight": times(3e4)},
        {"dtype": "float16"},
        ("x @ layer", False, "['h'][1]['mlp.c_fc']"),
    ),
    "a norm without an epsilon": (
        {"wte": times(0), "wpe": times(0)},
        {"epsilon": 0.0},
        ("rsqrt", False, ""),
    ),
    "a negative epsilon": ({}, {"epsilon": -1.0}, ("rsqrt", False, "")),
    "the scores overflow": ({"0__c_attn__weight": times(1e20)}, {}, ("scores = ", False, "[0]")),
    "the activation overflows": ({"1__c_fc__bias": times(1e30)}, {}, ("gelu", None, "[1]")),
    "the logits overflow": (
        {"ln_f__weight": times(1e30), "wte": times(1e10)},
        {},
        ('["wte"].T', False, ""),
    ),
    "a label is out of range": ({}, {"label": 32}, ("take_along_axis", False, "")),
    "the loss scale is too high": (
        {},
        {"dtype": "float16", "scale": 2.0**24},
        ('["wte"].T', True, ""),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("name", GPT2)
def test_gpt2(name):
    changes, settings, (text, backward, near) = GPT2[name]
    config = {"n_positions": 8, "n_head": 2, "layer_norm_epsilon": settings.get("epsilon", 1e-5)}
    loss, tokens = functools.partial(gpt2.loss, config=config), TOKENS.copy()
    loss = amp.auto_cast(loss, dtype=settings["dtype"]) if "dtype" in settings else loss
    tokens[1, -1] = settings.get("label", 0)
    scaled = lambda params, tokens: settings.get("scale", 1) * loss(params, tokens)
    found = diagnose(jax.value_and_grad(scaled), changed(small_gpt2(), **changes), tokens)
    assert found.source == line(gpt2, text)
    assert backward in (None, found.backward)
    assert near in str(found)


LLAMA = {
    "layer 4 overflows float16": ({"up": times(1e5, 4)}, "float16", "self.down(jax", (4,)),
    "the queries of layer 1": ({"q": times(1e5, 1)}, "float16", "q, k, v = ", (1,)),
    "the output of layer 2": ({"out": times(1e6, 2)}, "float16", "x += ", (2,)),
    "the attention": ({"q": times(1e20, 3), "k": times(1e20, 3)}, "bfloat16", "is_causal", (3,)),
    "the head": ({"head": times(1e6)}, "float16", "self.head(self", ()),
}


@pytest.mark.full
@pytest.mark.parametrize("name", LLAMA)
def test_the_whole_step_of_a_llama_in_nnx(name):
    changes, dtype, text, iterations = LLAMA[name]
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("model",))):
        graph, params = nnx.split(llama.Llama(6, llama.HEAD, nnx.Rngs(0)))
    tx, params = optx.chain(optx.adamw(1e-3)), changed(params, **changes)

    def loss(params, batch):
        logits = nnx.merge(graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        grads = jax.grad(amp.auto_cast(loss, dtype=dtype))(params, batch)
        updates, state = tx.update(grads, state, params)
        return optx.apply_updates(params, updates), state

    found = diagnose(step, params, tx.init(params), TOKENS)
    assert (found.source, found.iterations, found.backward) == (
        line(llama, text),
        iterations,
        False,
    )


class Autoencoder(linen.Module):
    fault: str

    @linen.compact
    def __call__(self, x):
        on = lambda fault, value, usual: value if fault == self.fault else usual
        h = linen.relu(linen.Dense(8)(x) + on("dead", -100, 0))
        h = h / jnp.linalg.norm(h + on("dead", 0, 1), axis=-1, keepdims=True)
        mean, log_variance = jnp.split(linen.Dense(8)(h), 2, axis=-1)
        variance = jnp.exp(log_variance + on("variance", 100, 0))
        deviation = jnp.sqrt(variance * on("deviation", 0, 1))
        p = linen.sigmoid(linen.Dense(8)(mean + deviation) + on("saturated", 100, 0))
        error = -jnp.log(1 - p).mean()
        angle = jnp.arccos(on("angle", 2, 0.5) * jnp.tanh(9 + mean)).mean()
        matrix = jnp.eye(4) * on("covariance", -1, 1) + 1e-3 * mean.T @ mean
        return error + angle + jax.lax.linalg.cholesky(matrix).sum()


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "text", "backward"),
    [
        ("deviation", "jnp.sqrt", True),
        ("dead", "linalg.norm", False),
        ("variance", "jnp.exp", False),
        ("saturated", "jnp.log", False),
        ("angle", "arccos", False),
        ("covariance", "cholesky", False),
    ],
)
def test_an_autoencoder_in_linen(fault, text, backward):
    variables = Autoencoder("").init(jax.random.key(0), X)
    found = diagnose(jax.value_and_grad(Autoencoder(fault).apply), variables, X)
    assert (found.source, found.backward) == (line(Autoencoder, text), backward)


@pytest.mark.full
def test_an_nnx_step_that_changes_its_arguments_leaves_them_alone():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    optimizer = nnx.Optimizer(model, optx.chain(optx.adam()), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sqrt(model(x)).sum())(model))

    found = diagnose(step, model, optimizer, X)
    assert (found.source, found.primitive) == (line(step, "sqrt"), "sqrt")
    assert optx.report(optimizer).skipped == 0
    assert not model.layers[1].mean[...].any()
    model.layers[0].bias[...] *= np.nan
    assert diagnose(step, model, optimizer, X).argument.startswith("model.layers[0].bias")


@pytest.mark.full
def test_an_equinox_step():
    model, tx = eqx.nn.MLP(8, 2, 8, 2, key=jax.random.key(0)), optx.chain(optx.adam())

    def loss(model, x):
        y = jax.vmap(model)(x)
        return jnp.linalg.norm(y[:, None] - y[None], axis=-1).mean()

    @eqx.filter_jit(donate="all")
    def step(model, state, x):
        updates, state = tx.update(eqx.filter_grad(loss)(model, x), state)
        return eqx.apply_updates(model, updates), state

    state = tx.init(eqx.filter(model, eqx.is_array))
    found = diagnose(step, model, state, X)
    assert (found.source, found.backward) == (line(loss, "linalg.norm"), True)
    broken = eqx.tree_at(lambda model: model.layers[1].bias, model, jnp.full(8, jnp.nan))
    assert diagnose(step, broken, state, X).argument == "model.layers[1].bias"
    assert diagnose(broken, X[0]).argument == "fn.layers[1].bias"
