"""The public protocol of a transform: a pair of functions, `init` and `update`, as in optax."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from optx._base.state_classes import state_class
from optx._base.trees import Tree


class _Pair(NamedTuple):
    init: Callable[[Tree], Any]
    update: Callable[..., tuple[Tree, Any]]


class GradientTransformation(_Pair):
    """A pure optimizer transform, with the protocol of optax.

    Build one from two functions to make a stage of your own. Inside a `chain` it sees unscaled
    gradients and parameters in float32 or wider, and its state is rolled back on a bad step.

    Attributes:
        init: `init(params) -> state`.
        update: `update(updates, state, params=None, **extra) -> (updates, state)`.

    Examples:
        >>> def update(updates, state, params=None, **extra):
        ...     return jax.tree.map(jnp.sign, updates), state
        >>> tx = optx.chain(optx.GradientTransformation(lambda params: (), update), optx.sgd(0.5))
        >>> grads = jnp.array([3.0, -2.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [-0.5, 0.5]
    """

    __slots__ = ()

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """A class that also derives from optax's transform class, if optax has been imported.

        optax's wrappers pass extra arguments only to a `GradientTransformationExtraArgs`.
        `isinstance` consults `__class__`, so this passes their test without importing optax.
        """
        if (optax := sys.modules.get("optax")) is None:
            return type(self)
        takes_extras = len(parameters := inspect.signature(self.update).parameters) > 3 or any(
            p.kind is p.VAR_KEYWORD for p in parameters.values()
        )
        name = "GradientTransformation" + "ExtraArgs" * takes_extras
        return _common_subclass(type(self), getattr(optax, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self)


@functools.cache
def _common_subclass(ours: type, theirs: type) -> type:
    """A class that derives from both."""
    return type(ours.__name__, (ours, theirs), {})


class Transform(Protocol):
    """Anything with `init` and `update`: ours, optax's or a user's."""

    @property
    def init(self) -> Callable[..., Any]: ...
    @property
    def update(self) -> Callable[..., Any]: ...


@state_class()
class EmptyState(NamedTuple):
    """The state of a stage that remembers nothing."""
