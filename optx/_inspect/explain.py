"""Say in words which steps a run has skipped and why, from the optimizer's state alone."""

from typing import Any

import jax
from jax.core import Tracer

from optx._base.trees import Tree, printable
from optx._inspect.records.groups import describe, headed, is_skipping
from optx._inspect.records.holders import holders_in
from optx._inspect.records.spoiled import Spoiled

_CHECKUP = (
    "The optimizer's state cannot show whether the model learns. If the loss does not fall, call "
    "optx.checkup(step, *args) with the arguments of a step."
)
_NUMBERED = (
    "Leaves are numbered in tree order where params has no matching tree for a state. To get their "
    "names, give params the keys of the states, as in explain({'a': state_a, 'b': state_b}, "
    "{'a': params_a, 'b': params_b})."
)


def explain(state: Any, params: Tree) -> str:
    """Say when the last skip was and why, what else looks wrong, and what to try.

    It reads only the state, and runs nothing, so it cannot tell that a run is healthy. To find
    where an inf or NaN began, use `diagnose`. To find why a finite run trains badly, use `checkup`.

    Args:
        state: The state of a transform that holds a chain, or any tree around it, such as a Flax
            `TrainState` or `nnx.Optimizer`. It may hold several such states, as a GAN's does, or a
            batch of runs from `vmap` or `pmap`, whose axes come first. Each run that has skipped is
            then described, and so is each worker of `local_steps`. Call it outside `jit`.
        params: The parameters, which give the leaves their names. For several states, this is a
            tree with the same keys, which has the parameters of each. Given a whole NNX model or
            all of a Linen model's variables, `explain` also checks that the model's state is
            finite. It checks any arrays beside the optimizer's state in `state` too.

    Returns:
        A few lines of text, for a person to read. For figures that a program reads, use `report`.

    Examples:
        >>> tx, params = optx.chain(optx.sgd(0.1)), {"b": jnp.ones(2), "w": jnp.ones(2)}
        >>> _, state = tx.update({**params, "w": jnp.array([1, jnp.nan])}, tx.init(params))
        >>> print(optx.explain(state, params))  # doctest: +ELLIPSIS
        0 steps taken, 1 skipped.
        The last skip was call 1, the latest: the gradients held a NaN.
          ['w']: NaN
        If it goes on, call optx.diagnose(step, params, state, batch) ...
    """
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(state)):
        raise TypeError("explain: the state is being traced. Call it outside jit, or use report.")
    holders = holders_in(state, params)
    spoiled, lines = Spoiled(state, params, holders), []
    for holder in holders:
        described = describe(holder, spoiled.affects)
        lines += (
            headed(f"state{jax.tree_util.keystr(holder.path)}", described)
            if holder.path
            else described
        )
    lines += spoiled.lines
    if any(holder.leaves is None for holder in holders):
        lines.append(_NUMBERED)
    if not (spoiled.lines or any(map(is_skipping, holders))):
        lines.append(_CHECKUP)
    return "\n".join(map(printable, lines))
