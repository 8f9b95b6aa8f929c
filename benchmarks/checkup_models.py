"""Four tiny models for `bench checkup`, with the features that could raise a false alarm.

Each has `init(rng) -> params`, `loss(params, batch)`, and a data set that it can learn by heart.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

from benchmarks import models
from benchmarks.models import cross_entropy, dense, init_norm, normalize


class Model(NamedTuple):
    init: Callable
    loss: Callable
    data: Callable
    batch_size: int


def draw(rng, *shape):
    return np.float32(rng.normal(size=shape) / shape[-2] ** 0.5)


def init_dense(rng, inputs, outputs):
    return {"w": draw(rng, inputs, outputs), "b": np.zeros(outputs, np.float32)}


def stacked(layers):
    return jax.tree.map(lambda *xs: np.stack(xs), *layers)


@functools.cache
def digits():
    images, labels = load_digits(return_X_y=True)
    return np.float32(images[:64] / 16), np.int32(labels[:64])


@functools.cache
def characters():
    return tuple(x[:16] for x in models.characters(12))


def init_transformer(rng, width=32):
    block = lambda: {
        "norm": init_norm(width),
        "query": draw(rng, width, width),
        "key": init_dense(rng, width, width),
        "value": draw(rng, width, width),
        "up": init_dense(rng, width, 2 * width),
        "down": draw(rng, 2 * width, width),
    }
    return {
        "embed": np.float32(rng.normal(size=(models.VOCABULARY, width))),
        "blocks": stacked([block() for _ in range(3)]),
        "head": np.zeros((width, models.VOCABULARY), np.float32),
    }


def transformer_loss(params, batch, between=lambda x: x):
    """Scanned layers, a key bias with no true gradient, unused embeddings, and a head of zeros."""
    tokens, labels = batch
    causal = np.tri(tokens.shape[1], dtype=bool)

    def layer(x, block):
        h = normalize(block["norm"], x)
        scores = (h @ block["query"]) @ dense(block["key"], h).mT / x.shape[-1] ** 0.5
        attended = jax.nn.softmax(jnp.where(causal, scores, -1e4)) @ (h @ block["value"])
        return x + attended + jax.nn.relu(dense(block["up"], h)) @ block["down"], None

    x, _ = jax.lax.scan(layer, between(params["embed"][tokens]), params["blocks"])
    return cross_entropy(x @ params["head"] / 4, labels)


def init_convnet(rng):
    layer = lambda m, n: {
        "kernel": draw(rng, 9 * m, n),
        "bias": np.zeros(n, np.float32),
        "norm": init_norm(n),
    }
    return {"layers": [layer(1, 8), layer(8, 16)], "head": init_dense(rng, 64, 10)}


def convnet_loss(params, batch):
    """Each convolution has a bias, which the BatchNorm after it cancels."""
    x = batch[0].reshape(-1, 8, 8, 1)
    for layer in params["layers"]:
        kernel, layout = layer["kernel"].reshape(3, 3, x.shape[-1], -1), ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=layout)
        x = jax.nn.relu(normalize(layer["norm"], x + layer["bias"], axes=(0, 1, 2)))
    return cross_entropy(dense(params["head"], x.reshape(len(x), -1)), batch[1])


def init_lora(rng):
    sizes = (64, 32), (32, 32), (32, 10)
    factors = lambda m, n: {"a": draw(rng, m, 8), "b": np.zeros((8, n), np.float32)}
    return {"base": [init_dense(rng, *x) for x in sizes], "lora": [factors(*x) for x in sizes]}


def lora_loss(params, batch):
    """The base is frozen, and the second factor of each adapter starts at zero."""
    x = batch[0]
    for i, (base, lora) in enumerate(zip(params["base"], params["lora"], strict=True)):
        x = jax.nn.relu(x) if i else x
        x = dense(base, x) + x @ lora["a"] @ lora["b"]
    return cross_entropy(x, batch[1])


def init_mixture(rng, experts=8):
    expert = lambda: {"up": init_dense(rng, 16, 16), "down": draw(rng, 16, 16)}
    return {
        "embed": init_dense(rng, 64, 16),
        "router": draw(rng, 16, experts),
        "experts": stacked([expert() for _ in range(experts)]),
        "head": init_dense(rng, 16, 10),
    }


def mixture_loss(params, batch):
    """Each image goes to one of eight scanned experts, and some experts get none."""
    x = dense(params["embed"], batch[0])
    scores = jax.nn.softmax(x @ params["router"])
    gates = scores * jax.nn.one_hot(scores.argmax(-1), scores.shape[-1])

    def add(y, inputs):
        expert, gate = inputs
        return y + gate[:, None] * (jax.nn.relu(dense(expert["up"], x)) @ expert["down"]), None

    y, _ = jax.lax.scan(add, x, (params["experts"], gates.T))
    return cross_entropy(dense(params["head"], y), batch[1])


MODELS = {
    "transformer": Model(init_transformer, transformer_loss, characters, 8),
    "convnet": Model(init_convnet, convnet_loss, digits, 32),
    "LoRA": Model(init_lora, lora_loss, digits, 32),
    "mixture": Model(init_mixture, mixture_loss, digits, 32),
}
