"""The two halves of a built step, the gradient and the update, for `checkup` to run separately.

`_training` implements these protocols with the code that the step itself runs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax

from optx._base.jaxprs import AnyJaxpr
from optx._base.trees import Tree


class Gradient(NamedTuple):
    """What passes from the first half of a step to the second. It is the same on all workers."""

    grads: Tree  # Under the loss scale, and None at the leaves that do not train.
    loss: jax.Array
    weight: jax.Array | None  # The batch's weight, if the step has a `batch_weight`.


class Halves(Protocol):
    """One worker's view of a step, inside a trace. The batch and the model's state are fixed."""

    @property
    def params(self) -> Tree: ...
    @property
    def state(self) -> Any: ...

    def gradient(self, params: Tree, state: Any) -> tuple[Gradient, AnyJaxpr]:
        """The gradient at `params` under the loss scale of `state`, and the program of the loss.

        That program's first inputs are the leaves that train, and its first output is the loss.
        """
        ...

    def update(self, gradient: Gradient, state: Any, params: Tree) -> tuple[Tree, Any]:
        """The updates and the new state. The window of an `accumulate` is closed at once."""
        ...


class DryRun(Protocol):
    """The arguments of one call of a step, to experiment on. None is changed or donated."""

    @property
    def params(self) -> Tree:
        """The parameters, as the transform sees them."""
        ...

    @property
    def trained(self) -> Tree:
        """`params`, with None at the leaves that are frozen or not floating."""
        ...

    @property
    def state(self) -> Any: ...

    def run(self, fn: Callable[..., Any], *values: Any) -> Any:
        """`fn(halves, *values)`, compiled once for each `fn`. All workers must get one result."""
        ...

    def after_update(self, gradient: Gradient) -> "DryRun":
        """The same call with the optimizer's state one update later, and the same parameters."""
        ...
