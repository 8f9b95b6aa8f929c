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
from optx._base.facts import facts_of
from optx._base.numerics import cast, widen
from optx._base.trees import Tree, children, find, is_record, is_trainable, overlay, trainable
from optx._core.protocol import Flow
from optx._core.record import GuardState
from optx.amp._loss_scale import LossScaleState, inverse


def scale_loss(loss: Any, state: Any) -> jax.Array:
    """`loss` times the scale, in float32 or wider. Without a scale, the loss itself.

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
    """Like `jax.value_and_grad`, but the gradients are scaled, for `update`. The loss is not.

    Args:
        fn: Returns the loss, or `(loss, aux)` with `has_aux`. The gradient is with respect to its
            first argument. It is float0 for integer leaves, and None for a leaf that is no number,
            or that is a Python number in an Equinox module.
        state: The state that the gradients will be passed to `update` with.
        has_aux: Whether `fn` returns a pair.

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

    def scaled(*args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        before = jax.tree.leaves(args[0])
        out = fn(*args, **kwargs)
        if any(a is not b for a, b in zip(before, jax.tree.leaves(args[0]), strict=False)):
            raise ValueError(
                "value_and_grad: fn changed its first argument, which is a copy, so the change "
                "would be lost. Return the new values as aux. For an NNX module, apply nnx.grad "
                "to a function that returns scale_loss(loss, state)."
            )
        pair = isinstance(out, tuple | list) and len(out) == 2
        loss = out[0] if has_aux and pair else out
        if has_aux != pair or not is_trainable(loss):
            raise TypeError(
                f"value_and_grad: with has_aux={has_aux}, fn returned {_describe(out)}. It must "
                "return a floating loss, or a pair (loss, aux) with has_aux=True."
            )
        return _scaled(loss, scale), out

    @functools.wraps(fn, updated=())
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        first, *rest = args
        of_numbers = lambda numbers: scaled(overlay(first, numbers), *rest, **kwargs)
        grads, out = jax.grad(of_numbers, has_aux=True, allow_int=True)(_numbers(first))
        return out, grads

    return both


def _numbers(tree: Tree) -> Tree:
    """`tree` with None at the leaves that have no gradient, such as an activation function."""
    module = loaded("equinox", "Module")
    array = lambda x: x if isinstance(x, jax.Array | np.ndarray | np.generic) else None

    def of_node(node: Any) -> Any:
        if isinstance(node, module):
            return jax.tree.map(array, node)
        return node if isinstance(node, int | float | complex) else array(node)

    return jax.tree.map(of_node, tree, is_leaf=lambda node: isinstance(node, module))


def unscale(grads: Tree, state: Any) -> Tree:
    """The unscaled gradients in float32 or wider, for inspection. `update` takes the scaled ones.

    Pass the state that scaled the loss, not the one that `update` returned.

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
    return overlay(grads, Flow(floats, scale and inverse(scale, floats)).values())


def find_scale(call: str, state: Any) -> LossScaleState | None:
    """The loss scale in `state`, or None if it has none.

    Raise if this is not an optimizer state. Taking that for "no loss scale" would leave the loss
    unscaled without a word.
    """
    found = find(state, LossScaleState)
    if len(found) > 1:
        raise ValueError(f"{call}: found {len(found)} loss scales. Pass the state of one chain.")
    if found:
        return unboxed(found[0])
    # Tell a state from parameters passed by mistake: every state of ours or of optax has a
    # NamedTuple in it, and parameters seldom do.
    nodes = jax.tree.leaves(state, is_record)
    if hasattr(state, "init") or (nodes and not any(map(is_record, nodes))):
        raise TypeError(
            f"{call}: state must be the optimizer's state, from tx.init(params) or tx.update, "
            f"got {_describe(state)}."
        )
    return None


def _scale_for_loss(call: str, state: Any) -> LossScaleState | None:
    """`find_scale`, once it is known that the gradients reach that scale first, and whole."""
    scale, node = find_scale(call, state), state
    while scale is not None and not isinstance(node, GuardState | LossScaleState):
        held = list((children(node) or {}).values())
        i = next(i for i, child in enumerate(held) if find(child, LossScaleState))
        # `optax.chain` keeps its stages' states in a tuple, and `optax.named_chain` in a dict.
        before = held[:i] if type(node) is tuple else held if isinstance(node, dict) else []
        is_wrapper = facts_of(node).kind and not facts_of(node).is_transparent
        if is_wrapper or any(_is_state(x) for x in before if x is not held[i]):
            raise ValueError(
                f"{call}: the loss scale lies in another library's wrapper, or beside another "
                "optimizer's state. Stages before or beside it would get scaled gradients, and a "
                "wrapper could undo its backoff. Make optx.chain the outermost transform, with the "
                "loss scale first, and pass the state of that alone."
            )
        node = held[i]
    return scale


def _is_state(node: Any) -> bool:
    """Whether `node` is a state of ours or of optax's, or a tuple of nothing else."""
    return all(map(_is_state, node)) if type(node) is tuple else bool(facts_of(node).kind)


def _scaled(loss: Any, scale: LossScaleState | None) -> jax.Array:
    if scale is None:
        return loss
    loss = widen(loss)
    return loss * cast(scale.scale, loss.dtype)


def _describe(x: Any) -> str:
    return f"{x.dtype}{list(jnp.shape(x))}" if hasattr(x, "dtype") else f"a {type(x).__name__}"
