"""Ways to run a transform on several workers, and a NumPy simulation of DGC to hold them to."""

import jax
import jax.numpy as jnp
import numpy as np

import optx
from tools.hlo import Program

AXIS = "workers"
RAMP = 0.75, 0.9375, 0.984375, 0.996, 0.999
SHAPES = {"b": (5,), "w": (30, 35), "x": (1050,)}  # No multiple of any block or row.


def mesh_of(workers, kind=jax.sharding.AxisType.Auto):
    return jax.make_mesh((workers,), (AXIS,), (kind,))


def gradients(steps, workers, seed=0, shapes=SHAPES):
    """For each step, a tree whose leaves have a first axis for the workers."""
    rng = np.random.default_rng(seed)
    draw = lambda shape: rng.standard_normal((workers, *shape), np.float32)
    return [{name: draw(shape) for name, shape in shapes.items()} for _ in range(steps)]


def zeros(dtype=jnp.float32, shapes=SHAPES):
    return {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}


def linear_loss(params, batch):
    """Its gradient is the worker's row of the batch."""
    return sum(jnp.sum(params[name].astype(jnp.float32) * batch[name][0]) for name in batch)


def by_hand(tx, params, workers, how="shard_map"):
    """`state, update`, as a user would write them. The extra arguments are each worker's own."""
    marks = optx.per_worker(state := tx.init(params))
    marked = lambda fn, state: jax.tree.map(lambda own, x: fn(x) if own else x, marks, state)
    state = marked(lambda x: jnp.stack([x] * workers), state)
    update = lambda grads, state, extra: tx.update(grads, state, params, **extra)
    if how == "vmap":
        axes = jax.tree.map(lambda own: 0 if own else None, marks)
        mapped = jax.vmap(update, (0, axes, 0), (None, axes), AXIS)
    else:

        def local(grads, state, extra):
            grads, extra = jax.tree.map(lambda x: x[0], (grads, extra))
            updates, state = update(grads, marked(lambda x: x.squeeze(0), state), extra)
            return updates, marked(lambda x: x[None], state)

        mesh, split = mesh_of(workers), jax.P(AXIS)
        specs = jax.tree.map(lambda own: split if own else jax.P(), marks)
        state = jax.device_put(state, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
        mapped = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(split, specs, split),
            out_specs=(jax.P(), specs),
            check_vma=how != "unchecked",
        )
    return state, jax.jit(lambda grads, state, **extra: mapped(grads, state, extra))


def simulate(
    history,
    *,
    momentum=0.9,
    nesterov=False,
    sparsity=(0.999,),
    rampup_begin_step=0,
    rampup_step=1,
    min_size=16384,
    residual_decay=1.0,
):
    """Each step's mean, and the last residuals, one worker and one leaf at a time in float64."""
    means, residuals = [{} for _ in history], {}
    for name, first in history[0].items():
        workers, n = len(first), first[0].size
        u, v = np.zeros((2, workers, n))
        for step, grads in enumerate(history):
            g = grads[name].reshape(workers, n).astype(float)
            stage = (step - rampup_begin_step) * len(sparsity) // rampup_step
            level = 0 if stage < 0 or n < min_size else sparsity[min(stage, len(sparsity) - 1)]
            v *= residual_decay
            if level == 0:
                u[:] = momentum * u.mean(0) + g.mean(0)
                total = (g + momentum * u if nesterov else u).sum(0) + v.sum(0)
                v[:] = 0
            else:
                u = momentum * (u + g) if nesterov else momentum * u + g
                v += u + g if nesterov else u
                total = np.zeros(n)
                for i in range(workers):
                    top = np.argsort(-np.abs(v[i]), kind="stable")[: max(1, round(n * (1 - level)))]
                    total[top] += v[i, top]
                    u[i, top] = v[i, top] = 0
            means[step][name] = total.reshape(first.shape[1:]) / workers
        residuals[name] = v.reshape(first.shape) if n >= min_size else None
    return means, residuals


def collectives(lowered, always=False):
    """Each collective's kind and bytes. With `always`, only those outside control flow."""
    program = Program.of(lowered.compile())
    return [(c.op, c.bytes) for c in program.collectives(program.entry if always else None)]
