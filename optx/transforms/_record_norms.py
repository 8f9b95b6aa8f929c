"""A stage that notes the norm of whatever passes it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.boxes import boxed_like, without_boxes
from optx._base.checks import Check
from optx._base.conversion import Conversion
from optx._base.numerics import all_of, cast, keep, scalar_dtype
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree
from optx._core.context import Context
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.norms import leaf_squares, norm_from
from optx._core.protocol import GradientTransformation
from optx._core.report import Report
from optx._core.stage import Stage
from optx._core.traits import Placement

_TAKEN = (*Report._fields, "updated", "learning_rate")


@state_class(
    Conversion(spare=("leaves",)),
    mirrors=("leaves",),
    set_by={"total": "name", "leaves": "per_leaf"},
)
class NormsState(NamedTuple):
    total: dict[str, jax.Array]  # Its one key is the name, so that any wrapper may hide the stage.
    leaves: Tree | None  # A scalar for each parameter, with `per_leaf`.


def record_norms(name: str, *, per_leaf: bool = False) -> GradientTransformation:
    """Note the Euclidean norm of what passes, for `metrics` to read. It changes nothing.

    At the head of a chain it reuses the guard's norms, and so costs no pass over the gradients.
    There it notes skipped calls too, which shows the layer that blew up. Anywhere else it costs one
    pass, and keeps its last value on a call that is skipped, or that only adds to a window of
    `accumulate`. Where the workers' gradients differ, it notes their root mean square norm.

    Args:
        name: The key in `metrics`. It must differ from the other keys.
        per_leaf: Also note each leaf's norm, under a key such as "name/layers/0/kernel".

    Examples:
        >>> tx = optx.chain(optx.sgd(0.5), optx.record_norms("update", per_leaf=True))
        >>> grads = {"b": jnp.array(6.0), "w": jnp.array(8.0)}
        >>> found = optx.metrics(tx, tx.update(grads, tx.init(grads))[1])
        >>> float(found["update"]), float(found["update/w"])
        (5.0, 4.0)
    """
    check = Check("record_norms")
    if not isinstance(name, str):
        raise TypeError(check.fault("name", "a string", name, "'update_norm'"))
    if not name or name in _TAKEN:
        wanted = f"neither empty nor a key that metrics has already, {_TAKEN}"
        raise ValueError(check.fault("name", wanted, name, "'grads' or 'updates'"))
    return transformation(_RecordNorms(name, check.flag("per_leaf", per_leaf)))


class _RecordNorms(Stage):
    name = "record_norms"
    state_type = NormsState
    placement = Placement(observes=True, takes_norms=True)

    def __init__(self, key: str, per_leaf: bool) -> None:
        self.key, self.per_leaf = key, per_leaf

    def init(self, params: Tree, frozen: frozenset[Path]) -> NormsState:
        dtype = scalar_dtype(params)
        zero = lambda _: jnp.zeros((), dtype)
        # A box's sharding annotation would not fit a scalar.
        leaves = jax.tree.map(zero, without_boxes(params)) if self.per_leaf else None
        return NormsState({self.key: zero(None)}, leaves)

    def step(self, flow: Flow, state: NormsState, ctx: Context) -> tuple[Flow, NormsState]:
        if flow.norm is not None and ctx.grad_norms:
            (total, each), is_real = ctx.grad_norms, None
        else:
            (total, each), is_real = self._measured(flow, ctx), all_of(ctx.ok, flow.live)
        old = jax.tree.leaves(state)
        new = [cast(x, old[0].dtype) for x in [total, *each][: len(old)]]
        new = keep(is_real, jax.lax.stop_gradient(new), old)
        return flow, boxed_like(state, xla.in_one_kernel(new))

    def _measured(self, flow: Flow, ctx: Context) -> tuple[jax.Array, jax.Array]:
        leaves = jax.tree.leaves_with_path(flow.tree)
        leaves = [None if path in ctx.frozen else x for path, x in leaves]
        squares = ctx.workers.mean(leaf_squares(leaves or [None], flow.factor, ctx.shards))
        return norm_from(jnp.sum(squares), flow.factor), norm_from(squares, flow.factor)
