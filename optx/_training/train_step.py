"""The whole training step in one call, on whatever devices its arguments lie."""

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
from optx._training.objective import Carry, Objective, Setting
from optx._training.row_hints import RowHints
from optx._training.trainer import Result, Trainer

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
    """Build a compiled training step: the gradient, the guarded update, and the model's own state.

    The step applies the loss scale if `tx` has one, and refuses a backward pass in float16 if it
    has none. It skips a bad batch whole, rounds half-precision weights stochastically, and passes
    the loss to the stages as `loss` and as `value`. It also runs inside `jit`, `scan` and `vmap`.

    The model is a tree of arrays, an Equinox module or an NNX module, and comes back as the same
    kind. In NNX only the `nnx.Param`s train, and any other variable that `loss_fn` changes is model
    state. Model state passes from one micro-batch to the next, and is rolled back on a skip. Random
    keys and NNX's counts for them always move on.

    The model, the state and the batch keep the sharding that they came with. So data parallelism,
    FSDP and tensor parallelism need only `jax.device_put`.

    Args:
        loss_fn: `loss_fn(model, batch)` returns the mean loss, or `(loss, aux)` with `has_aux`.
        tx: Any transform. If it holds no `chain`, it is put in one, so that bad steps are skipped.
        has_aux: Whether `loss_fn` also returns auxiliary output.
        has_state: Whether the model's state is an argument of its own, as Linen's collections and
            `eqx.nn.State` are. Then `loss_fn(model, model_state, batch)` returns
            `(loss, model_state)`, or `(loss, (model_state, aux))`.
        micro_batches: Into how many parts to split the batch, to run one at a time. Each leaf is
            split along its first axis. A scalar is shared, and a single key is split.
        batch_weight: A function from a micro-batch to the number that its loss is a mean over, such
            as its tokens. The step then equals one on the whole batch, and leaves out a micro-batch
            of weight 0. By default all weigh alike. `update` gets the sum as `batch_weight`.
        spread_over: A mesh axis over which to split the optimizer's state, though the parameters
            are replicated over it (ZeRO-1).
        donate: Whether the step reuses the memory of the model and the states that it is given.
            Those can then no longer be read, except that an NNX module is updated in place.
        patience: After so many skips in a row, the step raises a `RuntimeError` with the cause. It
            looks once in `patience` calls, so the run may skip up to twice as many. None never
            stops, and nor does a call inside `jit`, `scan` or `vmap`.

    Returns:
        `init(model) -> state` and `step(model, state, batch, **extra) -> (model, state, loss)`.
        `extra` goes to `update`. With `has_state`, `step` takes and returns `model_state` after
        `model`. With `has_aux` the loss is `(loss, aux)`, and each leaf of `aux` has a row for each
        micro-batch, even if there is only one.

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
    return _OneWorker(
        objective.checked("loss_fn, tx"), tx, donate, patience, spread_over
    ).functions()


class _Plan(NamedTuple):
    """The sharding of each leaf of the carry and of the batch, or None where that is not known."""

    carry: tuple[Any, ...]
    batch: tuple[Any, ...]
    is_exact: bool = True  # False for a traced call, in which they are remembered or assumed.


class _OneWorker(Trainer):
    """All devices work as one, and XLA adds whatever exchanges the shardings call for."""

    def __init__(
        self, objective: Objective, tx: Transform, donate: bool, patience: Any, axis: str | None
    ) -> None:
        super().__init__(objective, tx, donate, patience)
        placement.check_single_worker(_CALL, self.stage)
        self.spread_over = axis
        self._settled: set[_Plan] = set()  # The plans under which no leaf needs to move.
        # An automatic mesh hides shardings from a traced call. So for each tree of shapes, this has
        # the last parameters that were seen outside a trace, as shapes with their shardings.
        self._seen: dict[Any, Tree] = {}

    def first_state(self, params: Tree) -> Any:
        if _is_traced(params):
            state, shapes = self.guarded_state(params), self._shapes_of_traced(params)
            if not (self.spread_over and (mesh := _traced_mesh(params))):
                return state
            homes = shardings_of_state(_CALL, state, shapes, self.spread_over, mesh)
            return jax.tree.map(lambda x, home: constrained(typed(x, home), home), state, homes)
        self._remember(params)
        if not (self.spread_over or any(map(named_sharding, jax.tree.leaves(params)))):
            return self.guarded_state(params)
        homes = self.shardings(params, None)
        # A state starts out sharded like the parameters that it is made from. So with those spread,
        # no device ever holds the whole of it.
        spread = jax.tree.map(lambda x: _moved(x, spread_sharding(x, self.spread_over)), params)
        return jax.device_put(self.guarded_state(spread), homes)

    def shardings(self, params: Tree, spread_over: str | None) -> Any:
        self._remember(params)
        state = jax.eval_shape(self.guarded_state, jax.tree.map(on_device, params))
        return shardings_of_state(_CALL, state, params, spread_over or self.spread_over)

    def arranged(self, carry: Carry, batch: Tree) -> tuple[Carry, Tree, _Plan, Any]:
        leaves, inputs = jax.tree.leaves(carry), jax.tree.leaves(batch)
        if _is_traced(leaves + inputs):
            return carry, batch, self._plan_for_traced(carry, inputs), None
        plan = _Plan(tuple(map(_home, leaves)), tuple(map(_home, inputs)))
        if plan not in self._settled:
            carry = self._placed(carry, inputs)
            plan = plan._replace(carry=tuple(map(_home, jax.tree.leaves(carry))))
            self._settled.add(plan)
            self._remember(carry.params)
        return carry, batch, plan, plan.carry if all(plan.carry) else None

    def traced_step(
        self, plan: _Plan, blueprint: Blueprint, carry: Carry, batch: Tree, extra: Any
    ) -> Result:
        if self.objective.micro_batches > 1:
            check_rows(_CALL, batch, 1, self.objective.micro_batches)
        homes = jax.tree.structure(carry).unflatten(plan.carry)
        shardings = homes.params, jax.tree.structure(batch).unflatten(plan.batch)
        hints = self._row_hints(plan, batch)
        setting = self.setting(blueprint, carry.params, shardings=shardings, row_hints=hints)
        with _in_mesh_of(carry):
            old = jax.tree.map(on_device, carry)
            new, loss, aux = self.one_step(setting, old, batch, extra)
            # Each device adds its own part of the update, and only the sums are gathered.
            new = new._replace(params=self._spread(new.params, homes.params))
            as_before = lambda x, before, home: constrained(typed(x, named_sharding(before)), home)
            return jax.tree.map(as_before, new, old, homes), loss, aux

    def exchanged(self, setting: Setting, grads: Tree, state: Any) -> Tree:
        return self._spread(grads, setting.shardings[0])

    def _spread(self, tree: Tree, homes: Tree) -> Tree:
        """A tree like the parameters, split as the state is if that is spread."""

        def split(x: Any, home: Any) -> Any:
            if x is None or home is None:
                return x
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=home)
            return constrained(x, spread_sharding(shape, self.spread_over))

        return jax.tree.map(split, tree, homes, is_leaf=is_none) if self.spread_over else tree

    def _row_hints(self, plan: _Plan, batch: Tree) -> RowHints | None:
        """The hints, if the axes that split the rows are known, and split the carry too."""
        on_mesh = lambda home: isinstance(home, NamedSharding) and home.mesh.auto_axes
        pairs = zip(jax.tree.leaves(batch), plan.batch, strict=True)
        for x, home in ((x, home) for x, home in pairs if np.ndim(x) and on_mesh(home)):
            axes, *_ = within(layout_from(home.spec, x.ndim), home.mesh.auto_axes)
            specs = (other.spec for other in plan.carry if on_mesh(other))
            in_use = {axis for spec in specs for names in layout_from(spec, 0) for axis in names}
            if axes and (self.spread_over in axes or (plan.is_exact and in_use & {*axes})):
                return RowHints(len(x) // self.objective.micro_batches, home.mesh, axes)
        return None

    def _remember(self, params: Tree) -> None:
        shape = lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x), sharding=_home(x))
        self._seen[_key(params)] = jax.tree.map(shape, params)

    def _was_seen(self, params: Tree) -> bool:
        """Whether parameters like these traced ones were seen outside a trace, on their mesh."""
        homes = map(named_sharding, jax.tree.leaves(self._seen.get(_key(params))))
        return _traced_mesh(params) in [home.mesh.abstract_mesh for home in homes if home]

    def _shapes_of_traced(self, params: Tree) -> Tree:
        """Their shapes with their shardings. Unless they were seen, automatic axes split none."""
        as_typed = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named_sharding(x))
        return (
            self._seen[_key(params)] if self._was_seen(params) else jax.tree.map(as_typed, params)
        )

    def _plan_for_traced(self, carry: Carry, inputs: list[Any]) -> _Plan:
        """The rows of a traced batch are taken to be split over `spread_over`, or all devices."""
        mesh, homes = _traced_mesh((carry, inputs)), []
        if self._was_seen(carry.params):
            shapes = self._seen[_key(carry.params)]
            state = shardings_of_state(_CALL, carry.state, shapes, self.spread_over, mesh)
            homes += [*map(_home, jax.tree.leaves(shapes))]
            homes += [None] * len(jax.tree.leaves(carry.model_states)) + jax.tree.leaves(state)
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

        homes = homes or [None] * len(jax.tree.leaves(carry))
        return _Plan(tuple(homes), tuple(map(by_rows, inputs)), is_exact=False)

    def _placed(self, carry: Carry, inputs: list[Any]) -> Carry:
        """`carry` as a step would return it, so that the second step is not compiled again."""
        strong = lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x
        carry = jax.tree.map(strong, carry)
        homes = [home for x in jax.tree.leaves(carry) + inputs if (home := _home(x))]
        meshes = [home.mesh for home in homes if isinstance(home, NamedSharding)]
        if not (meshes or jax.sharding.get_abstract_mesh().empty):
            meshes = [jax.sharding.get_mesh()]
        if not (meshes or self.spread_over):
            is_placed = lambda x: _home(x) or not homes
            return jax.tree.map(lambda x: x if is_placed(x) else jax.device_put(x, homes[0]), carry)
        whole = NamedSharding(meshes[0], PartitionSpec()) if meshes else None
        to_mesh = lambda x, home=whole: x if named_sharding(x) else jax.device_put(x, home)
        params, model_states = jax.tree.map(to_mesh, carry[:2])
        homes = shardings_of_state(_CALL, carry.state, params, self.spread_over)
        state = jax.tree.map(jax.device_put if self.spread_over else to_mesh, carry.state, homes)
        return Carry(params, model_states, state)


def _home(x: Any) -> Any:
    """The sharding of an array that was placed somewhere, or of a shape."""
    return x.sharding if isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "committed", 0) else None


def _moved(x: Any, sharding: NamedSharding | None) -> Any:
    if sharding is None:
        return x
    is_shape = isinstance(x, jax.ShapeDtypeStruct)
    return jnp.zeros(x.shape, x.dtype, device=sharding) if is_shape else jax.device_put(x, sharding)


def _is_traced(tree: Tree) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def _key(params: Tree) -> Any:
    leaves, structure = jax.tree.flatten(params)
    return structure, tuple(map(np.shape, leaves))


def _traced_mesh(tree: Tree) -> Any:
    """The mesh, without its devices, that the types of the leaves name. None if they name none."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _in_mesh_of(tree: Tree) -> contextlib.AbstractContextManager[Any]:
    """Let a loss name mesh axes in a plain `jax.P`, even if the user has not called `set_mesh`."""
    if (mesh := _traced_mesh(tree)) is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)
