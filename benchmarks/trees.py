"""Parameter shapes to benchmark on, and random trees of them."""

import jax
import jax.numpy as jnp
import numpy as np


def transformer(layers=6, width=512, vocabulary=8192):
    """By default 23M parameters in 74 leaves."""
    w = width
    matrices = [(w, 3 * w), (w, w), (w, 4 * w), (4 * w, w)]
    layer = [*matrices, *[(n,) for _, n in matrices], *[(w,)] * 4]
    return [(vocabulary, w), (256, w), *layer * layers]


def vision_transformer():
    """ViT-S/16, whose matrices are small enough to stay in a CPU's cache: 22M in 152 leaves."""
    blocks = transformer(layers=12, width=384)[2:]
    return [
        (16, 16, 3, 384),
        (384,),
        (1, 1, 384),
        (1, 197, 384),
        *blocks,
        *[(384,)] * 2,
        (384, 1000),
        (1000,),
    ]


def llama(layers=32, w=4096, hidden=11008, kv=4096, vocabulary=32000, tied=False):
    """By default Llama 7B, with each layer's arrays apart: 6.7B parameters in 291 leaves."""
    attention = [(w, w), (w, kv), (w, kv), (w, w)]
    layer = [*attention, (w, hidden), (w, hidden), (hidden, w), (w,), (w,)]
    return [(vocabulary, w), *layer * layers, (w,), *[(w, vocabulary)] * (not tied)]


def mixed():
    """Vectors and matrices of many sizes, from 60 entries to 2.4M: 21M parameters in 120 leaves."""
    widths = [60, 100, 192, 250, 384, 500, 768, 1000, 1280, 1536]
    layer = lambda n: [(n, n), (n, n // 2), (n // 4, n), (n,), (n,), (4 * n,)]
    return [shape for n in widths * 2 for shape in layer(n)]


def size(shapes):
    return sum(int(np.prod(shape)) for shape in shapes)


def random_tree(shapes, dtype=jnp.float32, scale=1.0, seed=0):
    """Drawn on the device, since a billion values would take a while on the host."""
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    draw = lambda key, shape: (scale * jax.random.normal(key, shape)).astype(dtype)
    return list(map(draw, keys, shapes))


def abstract_tree(shapes, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
