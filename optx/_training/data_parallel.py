"""A training step over a mesh of workers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from optx._base.checks import Check
from optx._base.numerics import cast, widen
from optx._base.trees import Tree, find, is_trainable, leaf_name, overlay, trainable
from optx._core import placement
from optx._core.apply import apply_updates
from optx._core.entry import as_stage
from optx._core.gate import Gate
from optx._core.protocol import Transform
from optx._core.record import GuardState
from optx._exchange.workers import Workers, per_worker, workers_differ


def data_parallel(
    loss_fn: Callable[[Tree, Tree], Any], tx: Transform, mesh: Mesh, *, has_aux: bool = False
) -> tuple[Callable[[Tree], Any], Callable[[Tree, Any, Tree], tuple[Tree, Any, Any]]]:
    """Train with one worker on each device of `mesh`, in one process or in several.

    Each worker differentiates `loss_fn` on its part of the batch, under the loss scale if `tx` has
    one. A `dgc` in `tx` exchanges the gradients. Without one they are averaged densely. If a
    gate in `tx` names `loss`, then `update` gets the workers' mean loss under that name.

    Args:
        loss_fn: `loss_fn(params, batch)` returns the mean loss, or `(loss, aux)` with `has_aux`.
        tx: Any transform.
        mesh: A mesh of one axis, the one that `dgc` names.
        has_aux: Whether `loss_fn` returns a pair.

    Returns:
        `init(params) -> state`, where the leaves that `per_worker` marks have a leading worker
        axis, and `step(params, state, batch) -> (params, state, loss)`. Every leaf of the batch,
        PRNG keys included, is split on its first axis. The loss is the workers' mean; with
        `has_aux` it is `(loss, aux)`, and `aux` is stacked by worker. `step` is compiled, and
        donates nothing unless you wrap it in `jax.jit(step, donate_argnums=(0, 1))`.

    Examples:
        >>> mesh = jax.make_mesh((2,), ("workers",))
        >>> tx = optx.chain(optx.dgc(axis_name="workers"), optx.sgd(0.5))
        >>> init, step = optx.data_parallel(lambda w, x: jnp.mean(w * x), tx, mesh)
        >>> w = jnp.ones(())
        >>> w, state, loss = step(w, init(w), jnp.array([1.0, 3.0]))
        >>> float(w), float(loss)
        (0.0, 2.0)
    """
    if not callable(loss_fn):
        raise TypeError(
            f"data_parallel: loss_fn must be a function, got a {type(loss_fn).__name__}. "
            "The order is data_parallel(loss_fn, tx, mesh)."
        )
    if not isinstance(mesh, Mesh) or len(mesh.axis_names) != 1:
        raise ValueError(
            f"data_parallel: mesh must be a Mesh of one axis, got {mesh!r}. Try "
            "jax.make_mesh((jax.device_count(),), ('workers',)), or write your own shard_map."
        )
    (axis,) = mesh.axis_names
    stage = as_stage("data_parallel", "tx", tx)
    placement.check_axis("data_parallel", stage, axis)
    reads_loss = any(isinstance(held, Gate) and "loss" in held.reads for held in stage.walk())
    has_aux = Check("data_parallel").flag("has_aux", has_aux)
    trainer = _Trainer(loss_fn, tx, mesh, has_aux, reads_loss)
    return trainer.init, trainer.step


class _Trainer:
    def __init__(
        self,
        loss_fn: Callable[..., Any],
        tx: Transform,
        mesh: Mesh,
        has_aux: bool,
        reads_loss: bool,
    ) -> None:
        self.loss_fn, self.tx, self.mesh = loss_fn, tx, mesh
        self.has_aux, self.reads_loss = has_aux, reads_loss
        (self.axis,) = mesh.axis_names
        self.shared, self.split = PartitionSpec(), PartitionSpec(self.axis)
        self.compiled_step = jax.jit(self._step)

    def init(self, params: Tree) -> Any:
        marks = per_worker(jax.eval_shape(self.tx.init, params))
        local = lambda params: _with_worker_axis(marks, self.tx.init(params))
        return jax.jit(self._mapped(local, (self.shared,), self._specs(marks)))(
            self._placed(params)
        )

    def step(self, params: Tree, state: Any, batch: Tree) -> tuple[Tree, Any, Any]:
        self._check_batch(batch)
        marks = per_worker(state)
        self._check_state(marks, state)
        # Place the arguments as the step will return them, so that it is compiled only once.
        return self.compiled_step(self._placed(params), self._placed(state, marks), batch)

    def _step(self, params: Tree, state: Any, batch: Tree) -> tuple[Tree, Any, Any]:
        specs = self._specs(per_worker(state))
        outs = self.shared, specs, (self.shared, self.split) if self.has_aux else self.shared
        return self._mapped(self._local, (self.shared, specs, self.split), outs)(
            params, state, batch
        )

    def _local(self, params: Tree, state: Any, batch: Tree) -> tuple[Tree, Any, Any]:
        workers, marks = Workers.along("data_parallel", self.axis), per_worker(state)
        state = jax.tree.map(lambda own, x: x[0] if own else x, marks, state)
        # Mark the parameters as varying across workers. Otherwise jax.grad all-reduces the
        # gradients before we can compress them.
        floats = workers.own(trainable(params))
        grads, (loss, aux) = jax.grad(self._scaled_loss, has_aux=True)(floats, params, state, batch)
        if not workers_differ(state):
            grads = jax.tree.map(lambda g: workers.mean(widen(g)), grads)
        loss, aux = workers.mean(loss), jax.tree.map(lambda x: jnp.asarray(x)[None], aux)
        extra = {"loss": loss} if self.reads_loss else {}
        updates, state = self.tx.update(grads, state, params, **extra)
        out = (loss, aux) if self.has_aux else loss
        return apply_updates(params, updates), _with_worker_axis(marks, state), out

    def _scaled_loss(self, floats: Tree, params: Tree, state: Any, batch: Tree) -> tuple[Any, Any]:
        out = self.loss_fn(overlay(params, floats), batch)
        pair = isinstance(out, tuple | list) and len(out) == 2
        loss, aux = out if pair else (out, None)
        if pair != self.has_aux or not is_trainable(loss) or np.ndim(loss):
            raise TypeError(
                f"data_parallel: with has_aux={self.has_aux}, loss_fn returned "
                f"{jax.tree.map(np.shape, out)} as shapes. It must return a floating scalar, or a "
                "pair (loss, aux) with has_aux=True."
            )
        scaled = loss = widen(loss)
        for guard in find(state, GuardState):
            if guard.loss_scale is not None:
                scaled *= cast(guard.loss_scale.scale, loss.dtype)
        return scaled, (loss, aux)

    def _specs(self, marks: Tree) -> Tree:
        return jax.tree.map(lambda own: self.split if own else self.shared, marks)

    def _mapped(
        self, fn: Callable[..., Any], ins: tuple[Any, ...], outs: Any
    ) -> Callable[..., Any]:
        mapped = jax.shard_map(fn, mesh=self.mesh, in_specs=ins, out_specs=outs)
        if self.mesh.axis_types != (AxisType.Explicit,):
            return mapped
        move = lambda spec, x: jax.sharding.reshard(x, NamedSharding(self.mesh, spec))
        return lambda *args: mapped(*jax.tree.map(move, ins, args))

    def _placed(self, tree: Tree, marks: Tree = False) -> Tree:
        def place(own: bool, x: Any) -> Any:
            if isinstance(x, Tracer):
                return x
            sharding = NamedSharding(self.mesh, self.split if own else self.shared)
            return x if getattr(x, "sharding", None) == sharding else jax.device_put(x, sharding)

        return jax.tree.map(place, jax.tree.broadcast(marks, tree), tree)

    def _check_batch(self, batch: Tree) -> None:
        size = self.mesh.size
        for path, x in jax.tree.leaves_with_path(batch):
            shape = np.shape(x)
            if not shape or not shape[0] or shape[0] % size:
                is_key = jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
                remedy = (
                    f"jax.random.split(key, {size})" if is_key else f"a multiple of {size} rows"
                )
                raise ValueError(
                    f"data_parallel: {leaf_name(path)} of the batch has shape {shape}, whose first "
                    f"axis does not divide among {size} workers. Pass {remedy}."
                )

    def _check_state(self, marks: Tree, state: Any) -> None:
        leaves = jax.tree.leaves_with_path(state)
        for own, (path, x) in zip(jax.tree.leaves(marks), leaves, strict=True):
            if own and np.shape(x)[:1] != (self.mesh.size,):
                raise ValueError(
                    f"data_parallel: {leaf_name(path)} of the state has shape {np.shape(x)}, but "
                    f"its first axis must count the mesh's {self.mesh.size} workers. Use the init "
                    "that data_parallel returned. To go on from a state with another number of "
                    "workers, call optx.convert_state(state, init, params) with that init."
                )


def _with_worker_axis(marks: Tree, state: Any) -> Any:
    return jax.tree.map(lambda own, x: x[None] if own else x, marks, state)
