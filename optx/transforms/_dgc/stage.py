"""`dgc`, the stage for Deep Gradient Compression. `round` does the exchange itself."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import FRACTION, UNIT, Check, Scalar, Setting, is_plain_zero
from optx._base.conversion import Conversion
from optx._base.fields import fields_of
from optx._base.numerics import all_of, cast, increment, keep, varying_axes, wide_zeros, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, drop, leaf_name, overlay, paths
from optx._core.context import Context
from optx._core.entry import transformation
from optx._core.flow import Flow
from optx._core.protocol import GradientTransformation
from optx._core.stage import Stage
from optx._core.traits import Placement
from optx._exchange.by_shard import on_each_shard
from optx._exchange.largest_entries import LargestEntries
from optx._exchange.mean import buckets
from optx._exchange.sparse import check_unsharded
from optx._exchange.workers import PerWorkerState, Workers, tree_of
from optx.transforms._dgc.compression import Compression, Phases
from optx.transforms._dgc.residual import Rule
from optx.transforms._dgc.round import Round, zero_mean
from optx.transforms._sgd import checked_momentum

_FIELDS = {"averages": ("u", "v"), "set_by": {"u": "momentum", "v": "min_size"}}


@state_class(**_FIELDS)
class DGCState(NamedTuple):
    """The state of `dgc`. `count` is the number of updates so far, which decides the phase."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    u: Tree | None  # Momentum, for every leaf that is not frozen. None without momentum.
    v: Tree  # The residual, unscaled. None for leaves that are not compressed.


@PerWorkerState.register
@state_class(Conversion(kind="DGCState"), **_FIELDS)
class DGCWorkerState(DGCState):
    """The `DGCState` of one of several workers.

    It has the same fields. The separate class tells `per_worker` that the workers' buffers differ.
    """

    def per_worker_leaves(self) -> "DGCWorkerState":
        """Workers differ in u and v at the compressed leaves. Small leaves share their momentum."""
        like_v = lambda v, u: tree_of(v is not None, u)
        is_leaf = lambda v: v is None or fields_of(v).is_array  # `compact` may hold u or v.
        u = None if self.u is None else jax.tree.map(like_v, self.v, self.u, is_leaf=is_leaf)
        return DGCWorkerState(tree_of(False, self.count), u, tree_of(True, self.v))


def dgc(
    *,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
    sparsity: Sequence[float] = (0.999,),
    rampup_begin_step: int = 0,
    rampup_step: int = 1,
    min_size: int = 16384,
    axis_name: str | None = None,
    wire: Literal["exact", "compact", "packed"] = "exact",
    residual_decay: Scalar = 1.0,
) -> GradientTransformation:
    r"""Send only the largest entries of each worker's gradient, and keep the rest for later.

    This is Deep Gradient Compression, for data-parallel training over a slow network. Each worker
    passes in the gradient of its part of the batch, not yet averaged. For each large leaf of $n$
    entries, `dgc_step` selects $k = \max(1, \mathrm{round}(n (1 - s)))$ entries to send, where $s$
    is the sparsity. The rest is kept in a residual, and is sent once it has grown large enough. The
    result is the workers' mean of what they sent.

    `dgc` applies momentum itself. So follow it with a plain `sgd(learning_rate)`, or use
    `momentum=0` and follow it with an Adam that has `b1=0`.

    In a chain:

    - All workers skip a bad step together.
    - The stages before `dgc` see a different gradient on each worker, so they may keep no state
      other than a step count.
    - With an `axis_name`, `dgc` may appear only once, and not inside `partition`.
    - Inside `accumulate`, the workers exchange once for each update, not for each micro-batch.

    If a worker's parameters are sharded, each shard selects its share of the entries separately.
    Frozen leaves get no state.

    Args:
        momentum: The momentum, in [0, 1). If it is the Python number 0, no momentum buffer is kept.
        nesterov: Whether to use Nesterov's form, which needs a momentum above 0.
        sparsity: The fraction $s$ of entries that are held back, in [0, 1). Give several values to
            ramp it up in phases, of which the last never ends. A phase with sparsity 0 is dense,
            like the updates before the ramp.
        rampup_begin_step: The number of dense updates before the ramp begins. They apply `sgd`'s
            momentum to the workers' mean gradient.
        rampup_step: The number of updates that the ramp takes. Its phases share them evenly.
        min_size: Leaves with fewer entries than this are never compressed, and always get dense
            updates.
        axis_name: The name of the workers' axis in `data_parallel`, `shard_map` or `vmap`. None
            means that there is one worker.
        wire: The format of the messages. "exact" sends 8 bytes for each entry. "compact" sends
            about 4, with bfloat16 values. "packed" sends 1 to 2, with 2-bit values. The rounding
            error stays in the residual, and is sent later.
        residual_decay: A factor in [0, 1] that multiplies the residual before each update. Below 1,
            gradients that have waited long to be sent are gradually forgotten.

    Returns:
        A `GradientTransformation`, whose updates are the same on all workers.

    Examples:
        >>> tx = optx.chain(optx.dgc(momentum=0, sparsity=(0.75,), min_size=4), optx.sgd(1.0))
        >>> grads = jnp.array([1.0, 3.0, 4.0, 0.0])
        >>> first, state = tx.update(grads, tx.init(grads))
        >>> second, state = tx.update(grads, state)
        >>> (-first).tolist(), (-second).tolist()
        ([0.0, 0.0, 4.0, 0.0], [0.0, 6.0, 0.0, 0.0])

    Reference:
        Lin et al. (2018), https://arxiv.org/abs/1712.01887, with Paddle's equations. Unlike
        Paddle's, the selection is exact, k is rounded, and there is no factor N on the gradient.
    """
    check = Check("dgc")
    compression = Compression.checked("dgc", sparsity, min_size, wire)
    phases = compression.phases(
        check.integer("rampup_begin_step", rampup_begin_step, 0, 0),
        check.integer("rampup_step", rampup_step, 1, 1),
    )
    if not (axis_name is None or isinstance(axis_name, str)):
        raise TypeError(check.fault("axis_name", "a string or None", axis_name, "'workers'"))
    momentum, nesterov = checked_momentum("dgc", "momentum", momentum, nesterov)
    decay = check.precise("residual_decay", residual_decay, UNIT, 0.95)
    is_one = isinstance(decay, float) and decay == 1
    rule = Rule(momentum, nesterov, None if is_one else decay)
    return transformation(DGC(rule, compression, phases, axis_name))


class DGC(Stage):
    """The stage of `dgc`."""

    name = "dgc"

    def __init__(
        self, rule: Rule, compression: Compression, phases: Phases, axis_name: str | None
    ) -> None:
        self.rule, self.compression, self.phases = rule, compression, phases
        self.compressors = list(dict.fromkeys(phases.values()))
        self.placement = Placement(exchanges=True, axis_name=axis_name)
        self.state_type = DGCState if axis_name is None else DGCWorkerState
        decay = 1.0 if rule.residual_decay is None else rule.residual_decay
        self.settings = {
            "momentum": Setting(rule.momentum, FRACTION),
            "residual_decay": Setting(decay, UNIT),
        }

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        return size / (1 - values["momentum"])

    def _compressed(self, tree: Tree) -> Tree:
        """`tree` with only the leaves that are large enough to compress."""
        return drop(tree, set(paths(tree)) - set(self.compression.compressed(tree)))

    def init(self, params: Tree, frozen: frozenset[Path]) -> DGCState:
        params = drop(params, frozen)
        v = wide_zeros(self._compressed(params))
        u = None if is_plain_zero(self.rule.momentum) else wide_zeros(params)
        return self.state_type(zero_count(), u, v)

    def step(self, flow: Flow, state: DGCState, ctx: Context) -> tuple[Flow, DGCState]:
        workers = Workers.along(self.name, self.placement.axis_name)
        active = drop(flow.tree, ctx.frozen)
        _check_differ_by_worker(_by_path(active), workers)
        # The size of the whole leaf, and not of one shard, decides whether it is compressed.
        exchange = functools.partial(
            self._exchange_on_shard, workers, set(self.compression.compressed(active))
        )
        due = [all_of(ctx.ok, self._is_due(c, state.count)) for c in self.compressors]
        scalars = flow.factor, self.rule, ctx.ok, due
        means, u, v = on_each_shard(exchange, workers.typed, scalars, active, state.u, state.v)
        frozen_zeros = jax.tree.map(zero_mean, drop(flow.tree, set(paths(active))))
        count = keep(ctx.ok, increment(state.count), state.count)
        return Flow(overlay(frozen_zeros, means)), type(state)(count, u, v)

    def _exchange_on_shard(
        self,
        workers: Workers,
        large: set[Path],
        scalars: Any,
        grads: Tree,
        old_u: Tree,
        old_v: Tree,
    ) -> tuple[Tree, Tree, Tree]:
        """The workers' mean and the new u and v, for the part of each leaf on this device.

        `large` has the paths of the leaves to compress.
        """
        factor, rule, ok, flags = scalars
        due = dict(zip(self.compressors, flags, strict=True))
        means, u, v = {}, _by_path(old_u), _by_path(old_v)
        for split, group in _group_by_split_axes(_by_path(grads), workers).items():
            compressed = {path: grad for path, grad in group.items() if path in large}
            for path, grad in compressed.items():
                check_unsharded(self.name, leaf_name(path), grad)
            layout, small = buckets(compressed), [path for path in group if path not in large]
            leaves = [[group[p] for p in b.paths] for b in layout], [group[p] for p in small]
            buffers = [[(u.get(path), v[path]) for path in b.paths] for b in layout]
            result = Round(layout, workers, split, rule).run(Flow(leaves, factor), buffers, due)
            for bucket, table, pairs in zip(layout, result.tables, result.buffers, strict=True):
                for path, start, pair in zip(bucket.paths, bucket.starts, pairs, strict=True):
                    means[path] = table.leaf(start, np.shape(group[path]))
                    u[path], v[path] = pair
            for path, mean in zip(small, result.small, strict=True):
                means[path] = mean
                if path in u:
                    stepped = _momentum_step(mean, u[path], rule.momentum, ok, rule.nesterov)
                    means[path], u[path] = stepped
        return _replaced(grads, means), _replaced(old_u, u), _replaced(old_v, v)

    def _is_due(self, compressor: LargestEntries | None, count: jax.Array) -> jax.Array | None:
        """Whether update number `count` uses this compressor. None if all updates do."""
        if len(self.compressors) == 1:
            return None
        phase = jnp.sum(count >= np.array(list(self.phases), np.int32)) - 1
        return jnp.array([c == compressor for c in self.phases.values()])[phase]


def _check_differ_by_worker(grads: dict[Path, jax.Array], workers: Workers) -> None:
    """Raise if the gradients' types show that they are already the same on all workers."""
    if workers.size > 1 and grads and all(map(workers.shares, grads.values())):
        raise ValueError(
            f"dgc: the gradients are the same on every worker of {workers.axis!r}. Inside "
            "shard_map, jax.grad sums the gradients of replicated parameters densely, which leaves "
            f"nothing to save. Differentiate by jax.lax.pcast(params, {workers.axis!r}, "
            "to='varying') instead, or use optx.data_parallel."
        )


def _group_by_split_axes(
    grads: dict[Path, jax.Array], workers: Workers
) -> dict[frozenset[str], dict[Path, jax.Array]]:
    """Group the leaves by the axes of a `shard_map` that split them.

    Each group is sent separately. If a replicated leaf shared a message with a split one, JAX would
    type its mean as split too.
    """
    groups = {}
    for path, grad in grads.items():
        groups.setdefault(varying_axes(grad) - {workers.axis}, {})[path] = grad
    return groups


def _by_path(tree: Tree) -> dict[Path, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def _replaced(tree: Tree, leaves: dict[Path, Any]) -> Tree:
    """`tree`, with each leaf whose path is in `leaves` replaced by the value there."""
    return jax.tree.map_with_path(lambda path, x: leaves.get(path, x), tree)


@jax.jit(static_argnums=4)
def _momentum_step(
    grad: jax.Array, buffer: jax.Array, momentum: Scalar, ok: jax.Array | None, nesterov: bool
) -> tuple[jax.Array, jax.Array]:
    """The direction and the new momentum of a leaf that is not compressed, as in `sgd`."""
    grad, momentum = cast(grad, buffer.dtype), cast(momentum, buffer.dtype)
    buffer = keep(ok, momentum * buffer + grad, buffer)
    return grad + momentum * buffer if nesterov else buffer, buffer
