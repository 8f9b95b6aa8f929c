"""Check that the gradients, the parameters and the state that `update` is given fit together."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.numerics import narrow_leaves
from optx._base.trees import Path, Tree, drop, is_none, leaf_name, overlay, trainable
from optx._core.arguments import floating_gradients, paired_gradients, without_gradient
from optx._core.state_check import Initializes, state_error
from optx._core.state_sharding import split_like_state


class Inputs(NamedTuple):
    """The arguments of `update` as the stages get them, with None at each leaf that has no state.

    Attributes:
        grads: The gradients.
        params: The parameters, or None if `update` got none.
        given: The tree that labels and masks are matched to. See `Context`.
        constants: The leaves that have a state but no gradient, such as a dropout rate in an
            Equinox model. They are treated as frozen.
    """

    grads: Tree
    params: Tree | None
    given: Tree
    constants: frozenset[Path]


def checked_inputs(
    call: str, transform: Initializes, grads: Tree, state: Any, params: Tree | None
) -> Inputs:
    """The inputs of the stages, or an error if the three trees do not fit each other."""
    if params is None:
        given = grads = floating_gradients(call, grads)
        constants = frozenset()
        if error := state_error(call, transform, state, grads, from_gradients=True):
            raise error
    else:
        grads = paired_gradients(call, grads, params)
        grads, given, constants = _leaves_with_state(
            call, transform, grads, state, trainable(params)
        )
        params = overlay(given, xla.pinned(narrow_leaves(given)))
    grads, params = split_like_state(state, given, (grads, params))
    return Inputs(grads, params, given, constants)


def _leaves_with_state(
    call: str, transform: Initializes, grads: Tree, state: Any, params: Tree
) -> tuple[Tree, Tree, frozenset[Path]]:
    """The gradients and the parameters that the state is for, and the constants among them.

    A parameter whose gradient is None does not train, and as a rule `init` has not seen it. But if
    `init` got a whole Equinox model, the state has room for numbers such as a dropout rate.
    """
    gradientless = without_gradient(grads, params)
    trained = drop(params, gradientless)
    if not (error := state_error(call, transform, state, trained)):
        return grads, trained, frozenset()
    if not gradientless or state_error(call, transform, state, params):
        raise error
    for path, param in gradientless.items():
        if not jax.typeof(param).weak_type:
            raise ValueError(
                f"{call}: the gradient of {leaf_name(path)} is None, but the state was made to "
                "train it. Leave it out of the parameters that init gets, or send it to freeze() "
                "with partition."
            )
    filled = lambda g, p: jnp.zeros_like(p) if g is None and p is not None else g
    return jax.tree.map(filled, grads, params, is_leaf=is_none), params, frozenset(gradientless)
