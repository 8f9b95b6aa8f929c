"""Train a dict of arrays inside Flax Linen, Flax NNX and Equinox, as their users would.

Each function takes a transform, the parameters, and `grads(i, state)`. It returns the parameters
and the optimizer's state after `STEPS` steps.
"""

import contextlib
import functools

import equinox as eqx
import jax
import numpy as np
from flax import linen, nnx
from flax.training.train_state import TrainState

import optx

STEPS = 3


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), ("model",))


def annotation(x):
    """The last axis is sharded. For a (64, 64) leaf that gives more shards than int8 blocks."""
    return (*[None] * (x.ndim - 1), "model")


def in_linen(tx, params, grads, annotated):
    def boxed(tree):
        if not annotated:
            return tree
        tree = jax.tree.map(lambda x: linen.Partitioned(x, annotation(x)), tree)
        return jax.device_put(tree, linen.get_sharding(tree, mesh()))

    state = TrainState.create(apply_fn=None, params=boxed(params), tx=tx)
    if annotated:
        placed = jax.device_put(state.opt_state, linen.get_sharding(state.opt_state, mesh()))
        state = state.replace(opt_state=placed)
    for i in range(STEPS):
        state = state.apply_gradients(grads=boxed(grads(i, state)))
    return linen.meta.unbox(state.params), state


class _NNXModel(nnx.Module):
    def __init__(self, tree, annotated):
        for key, x in tree.items():
            if annotated:
                x = jax.device_put(x, jax.NamedSharding(mesh(), jax.P()))
            setattr(self, key, nnx.Param(x, **{"out_sharding": annotation(x)} if annotated else {}))


def in_nnx(tx, params, grads, annotated):
    with jax.set_mesh(mesh()) if annotated else contextlib.nullcontext():
        model = _NNXModel(params, annotated)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        structure = jax.tree.structure(optimizer)
        for i in range(STEPS):
            optimizer.update(model, nnx.state(_NNXModel(grads(i, optimizer), annotated)))
    assert jax.tree.structure(optimizer) == structure  # Or `nnx.jit` would compile again.
    return nnx.to_pure_dict(nnx.state(model)), optimizer


class _EquinoxModel(eqx.Module):
    arrays: dict
    dropout: eqx.nn.Dropout = eqx.nn.Dropout(0.5)
    activation: object = None


def in_equinox(tx, params, grads):
    model = _EquinoxModel(params, activation=jax.nn.relu)
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    for i in range(STEPS):
        gradient = _EquinoxModel(grads(i, state), activation=jax.nn.relu)
        updates, state = tx.update(eqx.filter(gradient, eqx.is_inexact_array), state, model)
        model = optx.apply_updates(model, updates)
    assert model.dropout.p == 0.5
    return model.arrays, state


HOSTS = {
    "linen": functools.partial(in_linen, annotated=False),
    "linen_annotated": functools.partial(in_linen, annotated=True),
    "nnx": functools.partial(in_nnx, annotated=False),
    "nnx_annotated": functools.partial(in_nnx, annotated=True),
    "equinox": in_equinox,
}
