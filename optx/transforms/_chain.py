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
    """Run transforms in order, and skip any step that would put an inf or a NaN in the weights.

    Use it as you would `optax.chain`. Each transform in it is called a stage. A step is skipped if:

    - the squared norm of the gradients is not finite, either as received or once unscaled;
    - `update` is given a `loss=` that is not finite;
    - `update` is given a `batch_weight=` that is negative or not finite, or that is 0 where no
      `accumulate` could take the batch;
    - a gate, which is a stage such as `skip_spikes`, vetoes the step; or
    - a stage would put an inf or a NaN in the updates or in its state.

    On a skipped step, the updates are -0.0 and the stages' states stay exactly as they were. Only
    the loss scale, the gates' statistics, `record_norms` and the record that `report` and `explain`
    read can change. If chains are nested, the outermost one decides for all and keeps the record.

    For a half-precision parameter without a master weight, the update is adjusted so that adding it
    rounds the new weight stochastically. Small updates then count on average. This is not done if
    every stage is optx's and none applies a rate or a factor, since the result of such a chain is
    still a gradient.

    Args:
        *stages: Transforms of optx, of optax, or your own. A loss scale must be the first, and any
            gates must come next.
        check_updates: How to find out whether a stage would make an inf or a NaN. By default,
            optx's stages are checked from their rates and other scalars, which is free. Any other
            stage first runs as a trial, whose results are checked. False trusts those other stages
            in this chain, and saves their trial. True gives a trial to every stage of the whole
            transform.
        shard_axes: Needed only if you call `update` inside a `shard_map`. It names the axes that
            split the parameters, and holds for the whole transform. The decision to skip and the
            norms of optx's stages then cover all shards, and a replicated leaf counts once. Under
            `check_vma=False`, JAX does not say which leaves are replicated, so all are taken to be
            split. With `()`, each device decides alone. By default, gradients that may differ
            between devices are refused.

    Returns:
        The combined transform. `report` and `explain` read from its state what it has skipped.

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
