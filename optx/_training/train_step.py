"""`train_step`: a whole compiled training step, on the devices that hold its arguments."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec

from optx._base.checks import Check
from optx._base.meshes import (
    constrained,
    fitted,
    layout_from,
    named_sharding,
    on_device,
    typed,
    within,
)
from optx._base.trees import Tree, is_none
from optx._core import placement
from optx._core.protocol import Transform
from optx._training.batches import check_rows
from optx._training.layouts import shardings_of_state, spread_sharding
from optx._training.models import Blueprint
from optx._training.objective import Carry, LossSetup, Objective
from optx._training.row_hints import RowHints
from optx._training.trainer import StepBody, StepResult, Trainer

_CALL = "train_step"


def train_step(
    loss_fn: Callable[..., Any],
    tx: Transform,
    *,
    has_aux: bool = False,
    has_state: bool = False,
    micro_batches: int = 1,
    batch_weight: Callable[[Tree], Any] | None = None,
    spread_over: str | None = None,
    donate: bool = True,
    patience: int | None = 100,
) -> tuple[Callable[[Any], Any], Callable[..., tuple[Any, ...]]]:
    """Build a compiled training step from a loss function and a transform.

    The step differentiates the loss, calls `tx.update`, and applies the updates to the model. It
    also takes care of the following:

    - If the loss or a gradient is not finite, the whole step is skipped.
    - If `tx` has a loss scale, the loss is multiplied by it. If `tx` has none, a backward pass in
      float16 is refused.
    - Half-precision weights are rounded stochastically, so that small updates are not lost.
    - Stages that need the loss get it, as the extra arguments `loss` and `value`.

    The model can be a tree of arrays, an Equinox module or an NNX module, and the step returns the
    same kind. In NNX only the `nnx.Param`s are trained. Any other variable that `loss_fn` changes,
    such as BatchNorm's statistics, is model state. Model state passes from one micro-batch to the
    next, and is rolled back if the step is skipped. Random keys and NNX's random counts advance
    even then, so that an unlucky draw is not repeated.

    The model, the optimizer state and the batch keep the sharding that they came with. So for data
    parallelism, FSDP or tensor parallelism, you only need to place them with `jax.device_put`. The
    step also runs inside `jit`, `scan` and `vmap`.

    Args:
        loss_fn: `loss_fn(model, batch)` returns the mean loss, or `(loss, aux)` with `has_aux`.
        tx: Any transform, from optx or optax. If it contains no `optx.chain`, it is wrapped in one,
            so that bad steps are skipped.
        has_aux: Whether `loss_fn` also returns auxiliary output.
        has_state: Whether the model's state is a separate argument, as Linen's collections and
            `eqx.nn.State` are. Then `loss_fn(model, model_state, batch)` returns `(loss,
            model_state)`, or `(loss, (model_state, aux))` with `has_aux`.
        micro_batches: The number of parts into which the batch is split. They run one at a time,
            which saves memory. Each array of the batch is split along its first axis. A scalar goes
            to all parts, and a single random key is split into one key for each.
        batch_weight: A function from a micro-batch to the number of items that its loss averages
            over, such as its unpadded tokens. The step then equals a step on the whole batch, and
            ignores a micro-batch of weight 0. `update` gets the total as `batch_weight`. By default
            all micro-batches have the same weight.
        spread_over: The name of a mesh axis over which to shard the optimizer state, although the
            parameters are replicated over that axis (ZeRO-1).
        donate: Whether the step reuses the memory of the model and the states that you pass in. You
            can then no longer read those arrays. An NNX module stays usable, because it is updated
            in place.
        patience: After this many skipped steps in a row, the step raises a `RuntimeError` that
            gives the cause. It checks only once in `patience` calls, so up to twice as many steps
            may be skipped first. There is no check with None, or in a call inside `jit`, `scan` or
            `vmap`.

    Returns:
        A pair of functions, `init(model) -> state` and `step(model, state, batch, **extra) ->
        (model, state, loss)`. The keyword arguments in `extra` are passed to `update`. With
        `has_state`, `step` takes and returns `model_state` after `model`. With `has_aux`, `(loss,
        aux)` takes the place of `loss`, and each leaf of `aux` has a leading axis for the
        micro-batches, even if there is only one.

    Examples:
        >>> init, step = optx.train_step(lambda w, x: jnp.mean(w * x), optx.sgd(0.5))
        >>> w = jnp.ones(())
        >>> w, state, loss = step(w, init(w), jnp.array([1.0, 3.0]))
        >>> w, state, _ = step(w, state, jnp.array([1.0, jnp.nan]))
        >>> float(w), float(loss), int(optx.report(state).skipped)
        (0.0, 2.0, 1)
    """
    objective = Objective(_CALL, loss_fn, has_aux, has_state, micro_batches, batch_weight)
    if not (spread_over is None or isinstance(spread_over, str)):
        wanted = "a mesh axis or None"
        raise TypeError(Check(_CALL).fault("spread_over", wanted, spread_over, "'data'"))
    objective = objective.checked("loss_fn, tx")
    return _OneWorker(objective, tx, donate, patience, spread_over).functions()


class _Plan(NamedTuple):
    """How the arguments of a step are sharded.

    Attributes:
        carry: The sharding of each leaf of the carry, or None where it is not known.
        batch: The same for each leaf of the batch.
        is_exact: Whether the shardings were read from the arrays. In a traced call they are
            remembered from an earlier call, or assumed.
    """

    carry: tuple[Any, ...]
    batch: tuple[Any, ...]
    is_exact: bool = True


class _OneWorker(Trainer):
    """The trainer of `train_step`. It runs under plain `jit`, so XLA inserts the collectives."""

    def __init__(
        self, objective: Objective, tx: Transform, donate: bool, patience: Any, axis: str | None
    ) -> None:
        super().__init__(objective, tx, donate, patience)
        placement.check_single_worker(_CALL, self.stage)
        self.spread_over = axis
        # The plans that were already placed. Arguments that match one of them need not be moved.
        self._placed_plans: set[_Plan] = set()
        # On an automatic mesh, traced arrays do not show their sharding. So the shapes and
        # shardings of the last parameters seen outside a trace are kept here, by `_shapes_key`.
        self._seen: dict[Any, Tree] = {}

    def initial_state(self, params: Tree) -> Any:
        if _is_traced(params):
            state, shapes = self.guarded_state(params), self._shapes_of_traced(params)
            if not (self.spread_over and (mesh := _traced_mesh(params))):
                return state
            shardings = shardings_of_state(_CALL, state, shapes, self.spread_over, mesh)
            return jax.tree.map(
                lambda x, sharding: constrained(typed(x, sharding), sharding), state, shardings
            )
        self._remember(params)
        if not (self.spread_over or any(map(named_sharding, jax.tree.leaves(params)))):
            return self.guarded_state(params)
        shardings = self.shardings(params, None)
        # `init` shards each moment like its parameter. So it is given parameters that are already
        # split over `spread_over`, and no device ever has to hold the whole state.
        spread = jax.tree.map(lambda x: _put(x, spread_sharding(x, self.spread_over)), params)
        return jax.device_put(self.guarded_state(spread), shardings)

    def shardings(self, params: Tree, spread_over: str | None) -> Any:
        self._remember(params)
        state = jax.eval_shape(self.guarded_state, jax.tree.map(on_device, params))
        return shardings_of_state(_CALL, state, params, spread_over or self.spread_over)

    def place_arguments(self, carry: Carry, batch: Tree) -> tuple[Carry, Tree, _Plan, Any]:
        leaves, inputs = jax.tree.leaves(carry), jax.tree.leaves(batch)
        if _is_traced(leaves + inputs):
            return carry, batch, self._plan_for_traced(carry, inputs), None
        plan = _Plan(tuple(map(_sharding_of, leaves)), tuple(map(_sharding_of, inputs)))
        if plan not in self._placed_plans:
            carry = self._place_carry(carry, inputs)
            plan = plan._replace(carry=tuple(map(_sharding_of, jax.tree.leaves(carry))))
            self._placed_plans.add(plan)
            self._remember(carry.params)
        return carry, batch, plan, plan.carry if all(plan.carry) else None

    def traced_step(
        self,
        plan: _Plan,
        blueprint: Blueprint,
        carry: Carry,
        batch: Tree,
        extra: Any,
        body: StepBody,
    ) -> StepResult:
        if self.objective.micro_batches > 1:
            check_rows(_CALL, batch, 1, self.objective.micro_batches)
        carry_shardings = jax.tree.structure(carry).unflatten(plan.carry)
        shardings = carry_shardings.params, jax.tree.structure(batch).unflatten(plan.batch)
        hints = self._row_hints(plan, batch)
        setup = self.loss_setup(blueprint, carry.params, shardings=shardings, row_hints=hints)

        def sharded_as_before(x: Any, before: Any, sharding: Any) -> Any:
            return constrained(typed(x, named_sharding(before)), sharding)

        with _in_mesh_of(carry):
            old = jax.tree.map(on_device, carry)
            new, loss, aux = body(setup, old, batch, extra)
            # Under `spread_over`, each device adds its shard of the update to the matching shard of
            # the parameters, and only the new parameters are gathered.
            new = new._replace(params=self._spread(new.params, carry_shardings.params))
            return jax.tree.map(sharded_as_before, new, old, carry_shardings), loss, aux

    def exchange_gradients(self, setup: LossSetup, grads: Tree, state: Any) -> Tree:
        return self._spread(grads, setup.shardings[0])

    def _spread(self, tree: Tree, shardings: Tree) -> Tree:
        """Shard a tree like the parameters over `spread_over`, as the optimizer state is."""

        def split(x: Any, sharding: Any) -> Any:
            if x is None or sharding is None:
                return x
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
            return constrained(x, spread_sharding(shape, self.spread_over))

        if not self.spread_over:
            return tree
        return jax.tree.map(split, tree, shardings, is_leaf=is_none)

    def _row_hints(self, plan: _Plan, batch: Tree) -> RowHints | None:
        """Hints for the activations, or None if the step needs none.

        They are needed if an automatic mesh axis splits the rows of the batch, and also splits the
        parameters or the optimizer state.
        """

        def is_automatic(sharding: Any) -> bool:
            return isinstance(sharding, NamedSharding) and bool(sharding.mesh.auto_axes)

        for x, sharding in zip(jax.tree.leaves(batch), plan.batch, strict=True):
            if not (np.ndim(x) and is_automatic(sharding)):
                continue
            axes, *_ = within(layout_from(sharding.spec, x.ndim), sharding.mesh.auto_axes)
            specs = (other.spec for other in plan.carry if is_automatic(other))
            in_carry = {axis for spec in specs for names in layout_from(spec, 0) for axis in names}
            if axes and (self.spread_over in axes or (plan.is_exact and in_carry & {*axes})):
                return RowHints(len(x) // self.objective.micro_batches, sharding.mesh, axes)
        return None

    def _remember(self, params: Tree) -> None:
        """Record the shardings of untraced parameters, for later calls under a trace."""

        def shape(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x), sharding=_sharding_of(x))

        self._seen[_shapes_key(params)] = jax.tree.map(shape, params)

    def _was_seen(self, params: Tree) -> bool:
        """Whether parameters of these shapes were seen outside a trace, on the same mesh."""
        shardings = map(named_sharding, jax.tree.leaves(self._seen.get(_shapes_key(params))))
        return _traced_mesh(params) in [s.mesh.abstract_mesh for s in shardings if s]

    def _shapes_of_traced(self, params: Tree) -> Tree:
        """The shapes and shardings of traced parameters.

        If they were never seen outside a trace, they count as replicated over the automatic axes.
        """
        as_typed = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named_sharding(x))
        if self._was_seen(params):
            return self._seen[_shapes_key(params)]
        return jax.tree.map(as_typed, params)

    def _plan_for_traced(self, carry: Carry, inputs: list[Any]) -> _Plan:
        """The plan for a call under an outer trace, where automatic axes hide the shardings.

        The parameters are taken to be sharded as they were last seen. The rows of the batch are
        taken to be split over `spread_over` if that is an automatic axis, and else over all
        automatic axes.
        """
        mesh, shardings = _traced_mesh((carry, inputs)), []
        if self._was_seen(carry.params):
            shapes = self._seen[_shapes_key(carry.params)]
            state = shardings_of_state(_CALL, carry.state, shapes, self.spread_over, mesh)
            shardings += [*map(_sharding_of, jax.tree.leaves(shapes))]
            shardings += [None] * len(jax.tree.leaves(carry.model_states)) + jax.tree.leaves(state)
        elif mesh and self.spread_over in mesh.auto_axes:
            raise ValueError(
                f"{_CALL}: spread_over must know how the parameters are sharded, and an automatic "
                "mesh hides that under jit. Call init(params) or optx.state_shardings(init, "
                "params) outside jit first."
            )

        def by_rows(x: Any) -> NamedSharding | None:
            if mesh is None or not np.ndim(x):
                return None
            rows = len(x) // self.objective.micro_batches
            axes = self.spread_over if self.spread_over in mesh.auto_axes else mesh.auto_axes
            return fitted(NamedSharding(mesh, PartitionSpec(axes)), (rows,))

        shardings = shardings or [None] * len(jax.tree.leaves(carry))
        return _Plan(tuple(shardings), tuple(map(by_rows, inputs)), is_exact=False)

    def _place_carry(self, carry: Carry, inputs: list[Any]) -> Carry:
        """Give `carry` the devices and the strong dtypes that a step returns.

        Otherwise the arguments of the second step would differ from those of the first, and the
        step would be compiled twice.
        """
        strong = lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x
        carry = jax.tree.map(strong, carry)
        found = [sharding for x in jax.tree.leaves(carry) + inputs if (sharding := _sharding_of(x))]
        meshes = [sharding.mesh for sharding in found if isinstance(sharding, NamedSharding)]
        if not (meshes or jax.sharding.get_abstract_mesh().empty):
            meshes = [jax.sharding.get_mesh()]
        if not (meshes or self.spread_over):
            # Without a mesh, uncommitted arrays join the first array that is committed to a device.
            is_placed = lambda x: _sharding_of(x) or not found
            return jax.tree.map(lambda x: x if is_placed(x) else jax.device_put(x, found[0]), carry)
        replicated = NamedSharding(meshes[0], PartitionSpec()) if meshes else None

        def to_mesh(x: Any, sharding: Any = replicated) -> Any:
            return x if named_sharding(x) else jax.device_put(x, sharding)

        params, model_states = jax.tree.map(to_mesh, (carry.params, carry.model_states))
        shardings = shardings_of_state(_CALL, carry.state, params, self.spread_over)
        place = jax.device_put if self.spread_over else to_mesh
        return Carry(params, model_states, jax.tree.map(place, carry.state, shardings))


def _sharding_of(x: Any) -> Any:
    """The sharding of a committed array or of a `ShapeDtypeStruct`, and None for anything else."""
    return x.sharding if isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "committed", 0) else None


def _put(x: Any, sharding: NamedSharding | None) -> Any:
    """`x` with this sharding, if one is given. A `ShapeDtypeStruct` then becomes zeros."""
    if sharding is None:
        return x
    is_shape = isinstance(x, jax.ShapeDtypeStruct)
    return jnp.zeros(x.shape, x.dtype, device=sharding) if is_shape else jax.device_put(x, sharding)


def _is_traced(tree: Tree) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def _shapes_key(params: Tree) -> Any:
    """A dictionary key that is equal for trees with the same structure and shapes."""
    leaves, structure = jax.tree.flatten(params)
    return structure, tuple(map(np.shape, leaves))


def _traced_mesh(tree: Tree) -> Any:
    """The abstract mesh in the types of the leaves, or None if no leaf is on a mesh."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _in_mesh_of(tree: Tree) -> contextlib.AbstractContextManager[Any]:
    """Let a loss name mesh axes in a plain `jax.P`, even if the user has not called `set_mesh`."""
    if (mesh := _traced_mesh(tree)) is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)
