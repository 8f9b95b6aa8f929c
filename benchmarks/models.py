"""A small float32 transformer in plain JAX, and text for it that needs no download.

A batch is `(inputs, labels)`. Only the version that is cast by hand mentions half precision.
"""

import math
from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY = 128  # ASCII.


def text():
    """The Python language reference that ships with the interpreter, as one string."""
    return "\n".join(topics[name] for name in sorted(topics))


def characters(length):
    """`text` cut into rows of `length` ASCII codes, and the code that follows each."""
    codes = np.frombuffer(" ".join(text().split()).encode("ascii", "ignore"), np.uint8)
    rows = codes[: len(codes) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int32)


def batches(data, *, size, steps, seed):
    """`steps` random batches of `data`, stacked on a first axis."""
    picks = np.random.default_rng(seed).integers(len(data[0]), size=(steps, size))
    return tuple(array[picks] for array in data)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1).mean()


def init_dense(key, inputs, outputs):
    weight = jax.random.normal(key, (inputs, outputs)) / math.sqrt(inputs)
    return {"w": weight, "b": jnp.zeros(outputs)}


def dense(params, x):
    return x @ params["w"] + _along_last_axis(params["b"], x)


def init_norm(width):
    return {"scale": jnp.ones(width), "shift": jnp.zeros(width)}


def normalize(params, x, axes=-1):
    centred = x - x.mean(axes, keepdims=True)
    unit = centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-5)
    return unit * _along_last_axis(params["scale"], x) + _along_last_axis(params["shift"], x)


def _along_last_axis(vector, x):
    return jnp.expand_dims(vector, range(x.ndim - 1))


def init_transformer(key, *, layers=2, width=64, length=32, vocabulary=VOCABULARY):
    """A pre-norm decoder with GPT-2's shape, and an output layer tied to the embedding."""

    def block(key):
        keys = jax.random.split(key, 4)
        return {
            "norm1": init_norm(width),
            "qkv": init_dense(keys[0], width, 3 * width),
            "out": init_dense(keys[1], width, width),
            "norm2": init_norm(width),
            "up": init_dense(keys[2], width, 4 * width),
            "down": init_dense(keys[3], 4 * width, width),
        }

    embed, position, *keys = jax.random.split(key, layers + 2)
    return {
        "embed": 0.1 * jax.random.normal(embed, (vocabulary, width)),
        "position": 0.1 * jax.random.normal(position, (length, width)),
        "blocks": [block(k) for k in keys],
        "norm": init_norm(width),
    }


def transformer_loss(params, batch, *, heads=4):
    tokens, labels = batch
    rows, length = tokens.shape
    causal = jnp.tril(jnp.ones((length, length), bool))[None, None]
    x = params["embed"][tokens] + params["position"][None, :length]
    for block in params["blocks"]:
        qkv = dense(block["qkv"], normalize(block["norm1"], x))
        q, k, v = (part.reshape(rows, length, heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(causal, scores, -1e9))
        x = x + dense(block["out"], jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        x = x + dense(block["down"], jax.nn.gelu(dense(block["up"], normalize(block["norm2"], x))))
    return cross_entropy(normalize(params["norm"], x) @ params["embed"].T, labels)


def logits_cast_by_hand(params, tokens, *, heads=4, dtype="float16", stream=None):
    """The transformer as an expert casts it: in `dtype`, but for norms, softmaxes and logits.

    `stream` is the dtype of the residual stream, if that is not `dtype`.
    """

    def dense(layer, x):
        return x @ layer["w"].astype(dtype) + layer["b"].astype(dtype)[None, None]

    def norm(layer, x):
        return normalize(layer, x.astype("float32")).astype(dtype)

    rows, length = tokens.shape
    causal = jnp.tril(jnp.ones((length, length), bool))[None, None]
    x = (params["embed"][tokens] + params["position"][None, :length]).astype(stream or dtype)
    for block in params["blocks"]:
        qkv = dense(block["qkv"], norm(block["norm1"], x))
        q, k, v = (part.reshape(rows, length, heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        scores = _in_float32("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(causal, scores, -1e9)).astype(dtype)
        attended = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        x = x + dense(block["out"], attended).astype(x.dtype)
        hidden = jax.nn.gelu(dense(block["up"], norm(block["norm2"], x)))
        x = x + dense(block["down"], hidden).astype(x.dtype)
    return _in_float32("btd,vd->btv", norm(params["norm"], x), params["embed"].astype(dtype))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_float32(spec, a, b):
    """A product of half-precision arrays with a float32 result, and a half-precision derivative."""
    return jnp.einsum(spec, a, b, preferred_element_type="float32")


@_in_float32.defjvp
def _in_float32_jvp(spec, primals, tangents):
    slope = jax.jvp(partial(jnp.einsum, spec), primals, tangents)[1]
    return _in_float32(spec, *primals), slope.astype("float32")
