"""Meshes of two axes, and a small model that is sharded over one of them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

KINDS = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
SPECS = {"b": P(), "down": P("model"), "up": P(None, "model")}


def grid(workers=2, shards=2, kind="automatic"):
    devices = np.reshape(jax.devices()[: workers * shards], (workers, shards))
    return Mesh(devices, ("data", "model"), axis_types=KINDS[kind])


def draw(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(seed=0):
    return {
        "b": draw(seed, 32),
        "down": draw(seed + 1, 256, 32) / 16,
        "up": draw(seed + 2, 32, 256) / 6,
    }


def placed(tree, mesh, specs=SPECS):
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in tree.items()}


def rows(seed, count=16):
    """A batch in which the rows have very different numbers of tokens, and some have none."""
    lengths = np.random.default_rng(seed).integers(0, 5, count)
    lengths[:4] = 0
    return {"x": draw(seed, count, 4, 32), "mask": np.float32(np.arange(4) < lengths[:, None])}


def tokens(batch):
    return batch["mask"].sum()


def token_loss(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["up"])
    # On an explicit mesh, JAX must be told what a sum over a sharded axis gives.
    is_typed = any(jax.typeof(hidden).sharding.spec)
    like_x = jax.typeof(batch["x"]).sharding if is_typed else None
    y = jnp.matmul(hidden, params["down"], out_sharding=like_x) + params["b"][None, None]
    return jnp.sum(jnp.square(y - batch["x"]).mean(-1) * batch["mask"]) / tokens(batch)


def lies_as(tree, shardings):
    same = jax.tree.map(lambda x, s: x.sharding.is_equivalent_to(s, x.ndim), tree, shardings)
    return all(jax.tree.leaves(same))
