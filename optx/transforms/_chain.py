"""Transforms in a row, under one guard."""

from collections.abc import Sequence

from optx._base.checks import Check
from optx._core.chain import Chain
from optx._core.entry import as_stage, transformation
from optx._core.protocol import GradientTransformation, Transform


def chain(
    *stages: Transform,
    check_updates: bool | None = None,
    shard_axes: str | Sequence[str] | None = None,
) -> GradientTransformation:
    """Run the stages in order, or skip the step whole. No inf or NaN reaches a weight or a state.

    A step is bad when the squared norm of its gradients, as received or once unscaled, is not
    finite, when `update` is given a `loss=` that is not finite, when a gate such as `skip_spikes`
    vetoes it, or when a stage would make an inf or a NaN.
    Every stage's state then keeps its bits and the updates are -0.0. Only the loss scale, the
    gates' statistics, `record_norms` and the record behind `report` and `explain` change. However
    chains nest, there is one verdict and one record, at the outermost level.

    The result is taken to be the update, unless every stage is optx's and none applies a rate or a
    factor. The update of a half-precision parameter without a master weight is the step to its
    stochastically rounded sum, so that small updates count on average.

    Args:
        *stages: Transforms of optx, of optax, or your own. A loss scale must be the first, and
            any gates must come next.
        check_updates: By default, our stages are checked by their rates and other scalars, which is
            free, and any other stage first runs as a trial. False trusts the other stages in this
            chain, and saves their trial. True gives a trial to every stage of the whole transform.
        shard_axes: If you call `update` inside a `shard_map` that splits the parameters, the axes
            that split them. The verdict and the norms of our stages then cover all shards, and a
            replicated leaf counts once. With `()`, each device decides alone. By default,
            gradients that may differ between devices are refused. Under `check_vma=False`, JAX does
            not say which leaves are replicated, so all are taken to be split. It holds for the
            whole transform.

    Examples:
        >>> tx = optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(1.0))
        >>> state = tx.init(jnp.zeros(2))
        >>> updates, state = tx.update(jnp.array([jnp.inf, 4.0]), state)
        >>> updates.tolist(), int(optx.report(state).skipped)
        ([-0.0, -0.0], 1)
    """
    children = tuple(as_stage("chain", f"stage {i}", tx) for i, tx in enumerate(stages))
    check, axes = Check("chain"), (shard_axes,) if isinstance(shard_axes, str) else shard_axes
    if axes is not None:
        if not (isinstance(axes, Sequence) and all(isinstance(axis, str) for axis in axes)):
            raise TypeError(check.fault("shard_axes", "names of mesh axes", axes, "('model',)"))
        axes = tuple(axes)
    if check_updates is not None:
        check_updates = check.flag("check_updates", check_updates)
    return transformation(Chain(children, check_updates, axes))
