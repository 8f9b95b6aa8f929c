"""The gradients on their way through the stages, where they turn into the update."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.checks import Rate
from optx._base.numerics import rescaled
from optx._base.trees import Path, Tree
from optx._core.update_size import bounded


class Flow(NamedTuple):
    """What one stage hands to the next. It stands for `factor * tree`, which `values()` gives.

    Attributes:
        tree: The arrays before the pending factor is applied.
        factor: A pending factor. Removing the loss scale and clipping the global norm change only
            this number, and so cost no pass over the arrays. It is never negative.
        norm: The global norm of the values, or None once a stage has changed the gradients.
        live: If false, the arrays mean nothing and the update is -0.0. This is so on a skipped
            step, and between the updates of `accumulate`.
    """

    tree: Tree
    factor: jax.Array | None = None
    norm: jax.Array | None = None
    live: jax.Array | None = None

    def values(self) -> Tree:
        """The arrays with the pending factor applied, in float32 or wider."""
        return self._replace(live=None).materialize()

    def materialize(self) -> Tree:
        """The finished updates, which are `values()` if the flow is live and -0.0 otherwise."""
        factor = xla.computed_once(self.factor, len(jax.tree.leaves(self.tree)))
        return jax.tree.map(lambda x: rescaled(x, factor, self.live), self.tree)

    def multiplied(self, number: jax.Array, setting: Rate, is_guarded: bool) -> "Flow":
        """The flow times `number`, which is the present value of `setting`, a rate or a factor.

        The guard bounds an update from the present gradient and the present rate. That bound misses
        a large momentum that built up while the rate was far lower. So under a guard, if the
        setting can change between steps, the product is clipped to the largest safe update.
        """
        product = Flow(self.values(), number).values()
        can_overflow = is_guarded and not isinstance(setting, float)
        return Flow(jax.tree.map(bounded, product) if can_overflow else product)

    def shrunk(self, factor: jax.Array) -> "Flow":
        """The flow times a factor in [0, 1], such as a clip's, which joins the pending factor."""
        if self.factor is not None:
            factor = factor * self.factor.astype(factor.dtype)
        return Flow(self.tree, factor)

    def zeroed(self, paths: frozenset[Path]) -> "Flow":
        """The same flow with no update for the leaves at `paths`."""
        if not paths:
            return self
        zero = lambda path, x: -jnp.zeros_like(x) if path in paths else x
        return self._replace(tree=jax.tree.map_with_path(zero, self.tree))
