"""A small Llama in Flax NNX, written in float32. Its matrices are split over the axis "model"."""

import jax
import jax.numpy as jnp
from flax import nnx

HEAD = 32  # The width of an attention head.
STACKED = {nnx.PARTITION_NAME: None}  # The axis of the layers is not split.


def linear(inputs, outputs, spec, rngs):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), spec)
    return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)


def rotated(x):
    """Rotary position embeddings, for an array of (batch, position, head, feature)."""
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -jnp.linspace(0, 1, HEAD // 2)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Layer(nnx.Module):
    def __init__(self, width, rngs):
        into = lambda size: linear(width, size, (None, "model"), rngs)
        back = lambda size: linear(size, width, ("model", None), rngs)
        self.norm1, self.norm2 = nnx.RMSNorm(width, rngs=rngs), nnx.RMSNorm(width, rngs=rngs)
        self.q, self.k, self.v, self.out = into(width), into(width), into(width), back(width)
        self.gate, self.up, self.down = into(3 * width), into(3 * width), back(3 * width)

    def __call__(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).reshape(*x.shape[:2], -1, HEAD) for f in (self.q, self.k, self.v))
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += self.out(attended.reshape(x.shape))
        h = self.norm2(x)
        return x + self.down(jax.nn.silu(self.gate(h)) * self.up(h))


class Llama(nnx.Module):
    """Maps bytes to the logits of the byte that follows each."""

    def __init__(self, layers, width, rngs):
        self.embed = nnx.Embed(256, width, rngs=rngs)
        stack = nnx.vmap(lambda key: Layer(width, nnx.Rngs(key)), transform_metadata=STACKED)
        self.layers = stack(jax.random.split(rngs(), layers))
        self.norm, self.head = (
            nnx.RMSNorm(width, rngs=rngs),
            linear(width, 256, (None, "model"), rngs),
        )

    def __call__(self, tokens):
        axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry, "transform_metadata": STACKED}
        x = nnx.scan(lambda x, layer: layer(x), **axes)(self.embed(tokens), self.layers)
        return self.head(self.norm(x))
