"""A Llama in plain JAX, and its SwiGLU blocks alone. Each is float32, or cast by hand on request.

The hand casts are an expert's: everything is bfloat16, except for the insides of the norms, the
rotations and the loss.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

BF16, F32 = jnp.bfloat16, jnp.float32


class Size(NamedTuple):
    layers: int
    width: int
    hidden: int
    vocabulary: int
    rows: int  # Sequences in a batch.
    length: int


WIDE = Size(2, 4096, 14336, 32768, 4, 2048)  # Two layers with the widths of Llama 3 8B.
TINY = Size(1, 128, 256, 256, 2, 64)


def init(size, seed=0):
    w, h = size.width, size.hidden
    keys = iter(jax.random.split(jax.random.key(seed), 5 * size.layers + 2))
    matrix = lambda a, b, gain=1.0: gain * a**-0.5 * jax.random.normal(next(keys), (a, b))
    small = (2 * size.layers) ** -0.5
    layer = lambda: {
        "qkv": matrix(w, 3 * w),
        "out": matrix(w, w, small),
        "gate": matrix(w, h),
        "up": matrix(w, h),
        "down": matrix(h, w, small),
        "norm1": jnp.ones(w),
        "norm2": jnp.ones(w),
    }
    return {
        "embed": jax.random.normal(next(keys), (size.vocabulary, w)),
        "layers": [layer() for _ in range(size.layers)],
        "norm": jnp.ones(w),
        "head": matrix(w, size.vocabulary, 0.3),
    }


def halved(params):
    """The parameters of level O2: bfloat16, except for vectors."""
    return jax.tree.map(lambda p: p.astype(BF16) if p.ndim > 1 else p, params)


def tokens(size):
    return jax.random.randint(jax.random.key(1), (size.rows, size.length + 1), 0, size.vocabulary)


def loss(params, tokens, *, by_hand=False, attention="xla"):
    low, wide = _casts(by_hand)

    def rotated(x):
        half = x.shape[-1] // 2
        rates = 1e4 ** -(jnp.arange(half, dtype=F32) / half)
        angle = jnp.arange(x.shape[1], dtype=F32)[None, :, None, None] * rates[None, None, None]
        (a, b), cos, sin = jnp.split(wide(x), 2, -1), jnp.cos(angle), jnp.sin(angle)
        return low(jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1))

    x = low(params["embed"][tokens[:, :-1]])
    head = 128 if x.shape[-1] >= 1024 else 64
    for p in params["layers"]:
        qkv = _norm(x, p["norm1"], by_hand) @ low(p["qkv"])
        q, k, v = (y.reshape(*y.shape[:2], -1, head) for y in jnp.split(qkv, 3, -1))
        mixed = jax.nn.dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, implementation=attention
        )
        x = _block(p, x + mixed.reshape(x.shape) @ low(p["out"]), by_hand)
    logits = wide(_norm(x, params["norm"], by_hand) @ low(params["head"]))
    picked = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits, -1) - picked)


def init_blocks(size):
    """The arguments of `blocks_loss`, with matrices and inputs in bfloat16."""
    names = "norm2", "gate", "up", "down"
    layers = [{name: p[name] for name in names} for p in init(size)["layers"]]
    return halved((layers, jax.random.normal(jax.random.key(1), (*size[4:], size.width))))


def blocks_loss(layers, x, *, by_hand=False):
    for p in layers:
        x = _block(p, x, by_hand)
    return jnp.mean(jnp.square(_casts(by_hand)[1](x)))


def _block(p, x, by_hand):
    low, y = _casts(by_hand)[0], _norm(x, p["norm2"], by_hand)
    return x + (jax.nn.silu(y @ low(p["gate"])) * (y @ low(p["up"]))) @ low(p["down"])


def _norm(x, scale, by_hand):
    low, wide = _casts(by_hand)
    x = wide(x)
    return low(x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale[None, None])


def _casts(by_hand):
    return [(lambda x, to=to: x.astype(to) if by_hand else x) for to in (BF16, F32)]
