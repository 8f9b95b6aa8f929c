"""An MLP, a convolutional net and an LSTM, in the form of the transformer of the benchmarks."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import VOCABULARY, cross_entropy, dense, init_dense, init_norm, normalize


def digits():
    """scikit-learn's 1797 handwritten digits: images of shape (8, 8, 1) in [0, 1], and labels."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return (data.images[..., None] / 16).astype(np.float32), data.target.astype(np.int32)


def init_mlp(key, sizes=(64, 128, 128, 10)):
    keys = jax.random.split(key, len(sizes) - 1)
    return [init_dense(k, *pair) for k, pair in zip(keys, pairwise(sizes), strict=True)]


def mlp_loss(params, batch):
    images, labels = batch
    x = images.reshape(len(images), -1)
    for layer in params[:-1]:
        x = jax.nn.relu(dense(layer, x))
    return cross_entropy(dense(params[-1], x), labels)


def init_convnet(key, channels=(1, 16, 32), classes=10):
    head, *keys = jax.random.split(key, len(channels))
    layers = [
        {"kernel": jax.random.normal(k, (3, 3, m, n)) / math.sqrt(9 * m), "norm": init_norm(n)}
        for k, (m, n) in zip(keys, pairwise(channels), strict=True)
    ]
    return {"layers": layers, "head": init_dense(head, channels[-1], classes)}


def convnet_loss(params, batch):
    """Strided convolutions, each with BatchNorm on the statistics of the batch."""
    x, labels = batch
    for layer in params["layers"]:
        x = jax.lax.conv_general_dilated(
            x, layer["kernel"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(normalize(layer["norm"], x, axes=(0, 1, 2)))
    return cross_entropy(dense(params["head"], x.mean((1, 2))), labels)


def init_lstm(key, width=64, vocabulary=VOCABULARY):
    embed, gates, head = jax.random.split(key, 3)
    return {
        "embed": jax.random.normal(embed, (vocabulary, width)),
        "gates": init_dense(gates, 2 * width, 4 * width),
        "head": init_dense(head, width, vocabulary),
    }


def lstm_loss(params, batch):
    tokens, labels = batch

    def step(carry, x):
        hidden, cell = carry
        gates = dense(params["gates"], jnp.concatenate([x, hidden], axis=-1))
        write, forget, read, new = jnp.split(gates, 4, axis=-1)
        cell = jax.nn.sigmoid(forget + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(new)
        hidden = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return (hidden, cell), hidden

    inputs = params["embed"][tokens.T]
    _, hidden = jax.lax.scan(step, (jnp.zeros(inputs.shape[1:]),) * 2, inputs)
    return cross_entropy(dense(params["head"], hidden), labels.T)
