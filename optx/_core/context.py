"""What a stage is told about the step, besides the gradients and its state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from optx._base.trees import Path, Tree
from optx._exchange.shards import Shards
from optx._exchange.workers import Workers


class Context(NamedTuple):
    """What a stage knows of the step. Inside `partition`, other groups' leaves are None.

    Most stages need only the first five fields.

    Attributes:
        params: The parameters to compute with, which are the master weights if there are any.
        given: The tree that labels and masks are matched to: the parameters as the user passed
            them, or else the gradients.
        extra: The keyword arguments of `update`.
        frozen: The paths of the leaves that do not train.
        ok: Whether the step is taken. If it is false, the state must not change at all. It is None
            outside a chain, where no step is skipped.
        is_rarely_ok: Whether `ok` is false on most calls, as it is inside `accumulate`.
        window_weight: The total weight of the enclosing accumulation window. It is used when the
            call gives no `batch_weight`.
        our_extras: The names in `extra` that our stages read.
        workers: The workers whose gradients have not been exchanged yet. Only a guard sets this.
        shards: The devices that the leaves are split over, in a user's `shard_map`.
        grad_norms: The guard's norm of the gradients, and the vector of the leaves' norms. All
            workers have the same.
    """

    params: Tree | None
    given: Tree
    extra: Mapping[str, Any]
    frozen: frozenset[Path]
    ok: jax.Array | None = None
    is_rarely_ok: bool = False
    window_weight: jax.Array | None = None
    our_extras: frozenset[str] = frozenset()
    workers: Workers = Workers()
    shards: Shards = Shards()
    grad_norms: tuple[jax.Array, jax.Array] | None = None

    def anywhere(self, flags: jax.Array) -> jax.Array:
        """Whether each flag is true on any worker or shard. All of them get the same answer."""
        return self.workers.any(self.shards.any(flags))

    def require_params(self, call: str) -> Tree:
        """The parameters, for a stage that cannot work without them."""
        if self.params is None:
            raise ValueError(
                f"{call}: this stage reads the parameters, but got params=None. "
                "Call tx.update(grads, state, params)."
            )
        return self.params
