"""Scale a loss and unscale gradients, by the scale in an optimizer's state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base import xla
from optx._base.boxes import loaded, unboxed
from optx._base.checks import Check
from optx._base.fields import is_known
from optx._base.numerics import cast, widen
from optx._base.trees import Tree, children, find, is_record, is_trainable, overlay, trainable
from optx._core.flow import Flow
from optx._core.foreign.behaviour import passes_gradients_unchanged
from optx._core.record import GuardState
from optx.amp._loss_scale import LossScaleState, inverse_scale


def scale_loss(loss: Any, state: Any) -> jax.Array:
    """Multiply a loss by the loss scale, so that its gradients do not underflow in float16.

    Differentiate the result, and pass those gradients to `update`. `value_and_grad` does the
    scaling and the differentiation in one call.

    Args:
        loss: The loss, as a floating array.
        state: The optimizer state that will be passed to `update` with the gradients.

    Returns:
        `loss` times the scale, in float32 or wider. If `state` has no loss scale, `loss` itself.

    Examples:
        >>> state = optx.chain(optx.amp.static_loss_scale(2**16)).init(0.0)
        >>> optx.amp.scale_loss(jnp.float16(2), state)
        Array(131072., dtype=float32)
    """
    if not is_trainable(loss):
        raise TypeError(
            f"scale_loss: loss must be a floating array, got {_describe(loss)}. "
            "The order is scale_loss(loss, state)."
        )
    return _scaled(loss, _scale_for_loss("scale_loss", state))


def value_and_grad(
    fn: Callable[..., Any], state: Any, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Tree]]:
    """Like `jax.value_and_grad`, but the gradients are multiplied by the loss scale.

    Pass the gradients to `update` as they are, which unscales them. The loss that is returned is
    not scaled.

    Args:
        fn: A function that returns the loss, or `(loss, aux)` with `has_aux`. It is differentiated
            with respect to its first argument.
        state: The optimizer state that will be passed to `update` with the gradients.
        has_aux: Whether `fn` returns a pair.

    Returns:
        A function that takes the arguments of `fn`, and returns `(loss, grads)`, or `((loss, aux),
        grads)` with `has_aux`. The gradient of an integer leaf has the dtype float0. It is None for
        a leaf that is not a number, and for a Python number in an Equinox module.

    Examples:
        >>> state = optx.chain(optx.amp.static_loss_scale(8)).init(0.0)
        >>> [float(x) for x in optx.amp.value_and_grad(jnp.square, state)(3.0)]
        [9.0, 48.0]
    """
    if not callable(fn):
        raise TypeError(
            f"value_and_grad: fn must be a function, got {_describe(fn)}. "
            "The order is value_and_grad(fn, state)."
        )
    has_aux = Check("value_and_grad").flag("has_aux", has_aux)
    scale = _scale_for_loss("value_and_grad", state)

    def scaled_fn(*args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        before = jax.tree.leaves(args[0])
        out = fn(*args, **kwargs)
        if any(a is not b for a, b in zip(before, jax.tree.leaves(args[0]), strict=False)):
            raise ValueError(
                "value_and_grad: fn changed its first argument, which is a copy, so the change "
                "would be lost. Return the new values as aux. For an NNX module, apply nnx.grad "
                "to a function that returns scale_loss(loss, state)."
            )
        is_pair = isinstance(out, tuple | list) and len(out) == 2
        loss = out[0] if has_aux and is_pair else out
        if has_aux != is_pair or not is_trainable(loss):
            raise TypeError(
                f"value_and_grad: with has_aux={has_aux}, fn returned {_describe(out)}. It must "
                "return a floating loss, or a pair (loss, aux) with has_aux=True."
            )
        return _scaled(loss, scale), out

    @functools.wraps(fn, updated=())
    def value_and_scaled_grad(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        first, *rest = args
        of_numbers = lambda numbers: scaled_fn(overlay(first, numbers), *rest, **kwargs)
        grads, out = jax.grad(of_numbers, has_aux=True, allow_int=True)(
            _differentiable_leaves(first)
        )
        return out, grads

    return value_and_scaled_grad


def _differentiable_leaves(tree: Tree) -> Tree:
    """`tree` with None at the leaves that have no gradient, such as an activation function."""
    module = loaded("equinox", "Module")
    array_or_none = lambda x: x if isinstance(x, jax.Array | np.ndarray | np.generic) else None

    def of_node(node: Any) -> Any:
        if isinstance(node, module):
            return jax.tree.map(array_or_none, node)
        return node if isinstance(node, int | float | complex) else array_or_none(node)

    return jax.tree.map(of_node, tree, is_leaf=lambda node: isinstance(node, module))


def unscale(grads: Tree, state: Any) -> Tree:
    """Divide gradients by the loss scale, in order to log or inspect them.

    Do not pass the result to `update`, which takes the scaled gradients and unscales them itself.

    Args:
        grads: The scaled gradients.
        state: The state that the loss was scaled with. The state that `update` returned may have
            another scale already.

    Returns:
        A tree like `grads`, with the unscaled gradients in float32 or wider.

    Examples:
        >>> state = optx.chain(optx.amp.static_loss_scale(8)).init(0.0)
        >>> float(optx.amp.unscale(jnp.float16(48), state))
        6.0
    """
    if find(grads, LossScaleState):
        raise TypeError(
            "unscale: got a state as the gradients. The order is unscale(grads, state)."
        )
    scale, floats = find_scale("unscale", state), xla.pinned(trainable(grads))
    factor = None if scale is None else inverse_scale(scale, floats)
    return overlay(grads, Flow(floats, factor).values())


def find_scale(call: str, state: Any) -> LossScaleState | None:
    """The loss scale in `state`, or None if it has none.

    Raise if `state` is not an optimizer state. To treat that mistake as "no loss scale" would
    silently leave the loss unscaled.
    """
    found = find(state, LossScaleState)
    if len(found) > 1:
        raise ValueError(f"{call}: found {len(found)} loss scales. Pass the state of one chain.")
    if found:
        return unboxed(found[0])
    # The user may have passed the parameters or the transform by mistake. Every state of optx or of
    # optax contains a NamedTuple, and parameters seldom do.
    nodes = jax.tree.leaves(state, is_record)
    if hasattr(state, "init") or (nodes and not any(map(is_record, nodes))):
        raise TypeError(
            f"{call}: state must be the optimizer's state, from tx.init(params) or tx.update, "
            f"got {_describe(state)}."
        )
    return None


def _scale_for_loss(call: str, state: Any) -> LossScaleState | None:
    """Like `find_scale`, but also raise if the loss scale is in a place where it cannot work.

    The loss scale must be the first stage to see the gradients, and must see all of them. The loop
    walks from the root of `state` down to the scale, and checks each container on the way.
    """
    scale, node = find_scale(call, state), state
    while scale is not None and not isinstance(node, GuardState | LossScaleState):
        members = list((children(node) or {}).values())
        i = next(i for i, child in enumerate(members) if find(child, LossScaleState))
        # `optax.chain` keeps its stages' states in a tuple, and `optax.named_chain` in a dict.
        neighbours = (
            members[:i] if type(node) is tuple else members if isinstance(node, dict) else []
        )
        is_wrapper = is_known(node) and not passes_gradients_unchanged(node)
        if is_wrapper or any(_is_state(x) for x in neighbours if x is not members[i]):
            raise ValueError(
                f"{call}: the loss scale lies in another library's wrapper, or beside another "
                "optimizer's state. Stages before or beside it would get scaled gradients, and a "
                "wrapper could undo its backoff. Make optx.chain the outermost transform, with the "
                "loss scale first, and pass the state of that alone."
            )
        node = members[i]
    return scale


def _is_state(node: Any) -> bool:
    """Whether `node` is a state of optx or of optax, or a tuple that holds only such states."""
    return all(map(_is_state, node)) if type(node) is tuple else is_known(node)


def _scaled(loss: Any, scale: LossScaleState | None) -> jax.Array:
    if scale is None:
        return loss
    loss = widen(loss)
    return loss * cast(scale.scale, loss.dtype)


def _describe(x: Any) -> str:
    """The type of `x`, for an error message."""
    return f"{x.dtype}{list(jnp.shape(x))}" if hasattr(x, "dtype") else f"a {type(x).__name__}"
