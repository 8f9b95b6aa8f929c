"""The three functions that build a step, behind one signature."""

import jax
import numpy as np

import optx
from tests.workers import mesh_of

BUILDERS = "train_step", "data_parallel", "local_steps"


def build(builder, loss_fn, tx, workers=2, **options):
    """`init` and `step`. A round of `local_steps` is one step here, whose results are averaged."""
    if builder == "train_step":
        return optx.train_step(loss_fn, tx, **options)
    if builder == "data_parallel":
        return optx.data_parallel(loss_fn, tx, mesh_of(workers), **options)
    init, step = optx.local_steps(loss_fn, tx, optx.sgd(1.0), mesh_of(workers), every=1, **options)

    def one_round(*args):
        *carry, losses = step(
            *args[:-1], jax.tree.map(lambda x: x[None] if np.ndim(x) else x, args[-1])
        )
        return *carry, jax.tree.map(lambda x: x[0], losses)

    return init, one_round
