"""Extend a skip to state that the optimizer does not hold, such as BatchNorm statistics."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.boxes import is_nnx_box, random_state
from optx._base.numerics import unspoiled
from optx._base.trees import Path, Tree, check_alike, is_trainable, leaf_name
from optx._core.report import guard_state


def rollback(state: Any, new: Tree, old: Tree) -> Tree:
    """Keep the model's old state, such as BatchNorm statistics, if the last step was skipped.

    A bad batch spoils the model's state as it would the optimizer's. Call this after `update` to
    choose between the new and the old values. It works under `jit`, and for any cause of a skip.

    Random keys, and the counts of NNX's random streams, are always the new ones. Otherwise a draw
    that has made a step fail would be drawn again for ever.

    Args:
        state: The state that `update` returned, or any pytree that holds it, as for `report`.
        new: The model's state after this step. It may be any tree that does not hold `state`.
        old: The same tree before this step.

    Returns:
        `old` if the last call of `update` was skipped, and otherwise `new`. An array in which a
        value has become inf or NaN keeps its old values on a good step too. Where the dtypes of the
        two trees differ, the result has the wider.

    Examples:
        >>> tx = optx.chain(optx.sgd(0.1))
        >>> _, state = tx.update(jnp.nan, tx.init(0.0))
        >>> optx.rollback(state, {"mean": jnp.full(2, jnp.nan)}, {"mean": jnp.ones(2)})
        {'mean': Array([1., 1.], dtype=float32)}
    """
    skips = guard_state("rollback", state).record.consecutive_skipped
    if any(leaf is skips for leaf in jax.tree.leaves(new)):
        raise ValueError(
            "rollback: the new tree holds the optimizer's state. Rolling that back would erase the "
            "record of the skip, and the loss scale could never back off. Pass only the model's "
            "state, as in rollback(state, new_batch_stats, old_batch_stats)."
        )
    taken = skips == 0
    if np.ndim(taken):
        raise ValueError(
            f"rollback: this is a batch of states, of shape {np.shape(taken)}, and each has a "
            "verdict of its own. Call rollback under the same vmap as update."
        )
    check_alike("rollback", ("new tree", "old tree"), new, old)
    _check_old_is_a_copy(new, old)
    chosen = lambda path, x, y, is_random: x if is_random else _new_or_old(path, taken, x, y)
    return jax.tree.map_with_path(chosen, new, old, random_state(new))


def _new_or_old(path: Path, taken: jax.Array, new: Any, old: Any) -> Any:
    is_numeric = lambda x: isinstance(x, jax.Array | np.ndarray | np.generic | numbers.Number)
    is_array = any(hasattr(x, "dtype") for x in (new, old))
    # A model may hold settings and functions, which must not turn into arrays.
    if new is old or (not is_array and new == old):
        return new
    if not (is_numeric(new) and is_numeric(old)):
        raise TypeError(
            f"rollback: {leaf_name(path)} changed from {old!r} to {new!r}, but only arrays and "
            "numbers can be rolled back. Leave it out of both trees."
        )
    if not isinstance(taken, Tracer) and not any(isinstance(x, jax.Array) for x in (new, old)):
        if any(map(_changes_in_jax, (new, old))):
            return new if taken and np.isfinite(new).all() else old
    elif any(map(_changes_in_jax, (new, old))):
        raise ValueError(
            f"rollback: {leaf_name(path)} has a value that JAX would round or wrap in 32 bits. "
            "Leave it out of both trees, or turn on jax_enable_x64."
        )
    with jax.numpy_dtype_promotion("standard"):
        if is_trainable(new):
            taken &= unspoiled(new, old).all()
        return jnp.where(taken, new, old)


def _changes_in_jax(x: Any) -> bool:
    """Whether `x` is an integer, or has 64 bits in NumPy, and would change in a JAX array."""
    if not isinstance(x, np.ndarray | np.generic | int):
        return False
    with np.errstate(over="ignore"):
        narrow = np.asarray(x).astype(jax.dtypes.canonicalize_dtype(np.asarray(x).dtype))
    return not np.array_equal(narrow, x, equal_nan=True)


def _check_old_is_a_copy(new: Tree, old: Tree) -> None:
    """NNX changes a variable in place, so one that is in both trees has lost its old value."""
    ids = lambda tree: {id(x) for x in jax.tree.leaves(tree, is_nnx_box) if is_nnx_box(x)}
    if ids(new) and ids(new) == ids(old):
        raise ValueError(
            "rollback: both trees hold the very same NNX variables, so the old values are gone. "
            "Copy them before the forward pass: old = nnx.clone(nnx.state(model, nnx.BatchStat))."
        )
