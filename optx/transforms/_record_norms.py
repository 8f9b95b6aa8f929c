"""A stage that records the norm of its input."""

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

_RESERVED_KEYS = (*Report._fields, "updated", "learning_rate")


@state_class(
    Conversion(spare=("leaves",)),
    mirrors=("leaves",),
    set_by={"total": "name", "leaves": "per_leaf"},
)
class NormsState(NamedTuple):
    """The state of `record_norms`."""

    # The only key is the name. It is in the state so that `metrics` finds it even if another
    # library's wrapper hides the stage.
    total: dict[str, jax.Array]
    leaves: Tree | None  # A scalar for each parameter, with `per_leaf`.


def record_norms(name: str, *, per_leaf: bool = False) -> GradientTransformation:
    """Record the Euclidean norm of the gradients or updates at this place in a chain.

    It passes its input on unchanged. Read the norm with `metrics`.

    At the head of a chain, it reuses the norms that the chain has computed, and so costs no pass
    over the gradients. There it records skipped calls too, which shows the layer that blew up.

    Anywhere else, it costs one pass. It then keeps its last value on a call that is skipped, or on
    which `accumulate` makes no update. If it stands where the workers' gradients still differ, it
    records the root mean square of their norms.

    Args:
        name: The key in `metrics`. It must differ from the other keys.
        per_leaf: Whether to record each leaf's norm too, under a key such as
            "name/layers/0/kernel".

    Returns:
        A transform that holds the latest norms in its state.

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
    if not name or name in _RESERVED_KEYS:
        wanted = f"neither empty nor a key that metrics has already, {_RESERVED_KEYS}"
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
            (total, each), should_record = ctx.grad_norms, None
        else:
            (total, each), should_record = self._measured(flow, ctx), all_of(ctx.ok, flow.live)
        old = jax.tree.leaves(state)
        new = [cast(x, old[0].dtype) for x in [total, *each][: len(old)]]
        new = keep(should_record, jax.lax.stop_gradient(new), old)
        return flow, boxed_like(state, xla.in_one_kernel(new))

    def _measured(self, flow: Flow, ctx: Context) -> tuple[jax.Array, jax.Array]:
        leaves = jax.tree.leaves_with_path(flow.tree)
        leaves = [None if path in ctx.frozen else x for path, x in leaves]
        squares = ctx.workers.mean(leaf_squares(leaves or [None], flow.factor, ctx.shards))
        return norm_from(jnp.sum(squares), flow.factor), norm_from(squares, flow.factor)
