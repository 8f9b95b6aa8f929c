"""Check the arguments that `update` is given, and find the leaves that do not train."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.numerics import all_of, cast, keep, rescaled, wide_dtype
from optx._base.trees import (
    Path,
    Tree,
    check_pairs,
    drop,
    is_float0,
    is_none,
    is_trainable,
    leaf_name,
    trainable,
)
from optx._core.flow import Flow
from optx._core.stage import Stage, walk

# The extra arguments that describe the loss on a batch: ours, and those of optax's protocol.
LOSS_EXTRAS = frozenset({"loss", "value", "grad", "value_fn", "grad_fn", "obj_fn"})


def check_extras(stage: Stage, extra: Mapping[str, Any], is_outermost: bool) -> None:
    """Refuse an extra argument that looks like a misspelling of one that a stage reads.

    An unread argument is refused if its name is close to that of a missing one. If no other stage
    could be meant to read it, it is also refused whenever `batch_weight` is missing. Any other
    unread argument must pass, since optax's protocol lets it be meant for a stage outside this
    transform.
    """
    named = {name for held in walk(stage) for name in held.reads}
    missing = sorted(named - extra.keys())
    has_no_other_reader = is_outermost and not any(held.takes_any for held in walk(stage))
    for name in sorted(extra.keys() - named - LOSS_EXTRAS):
        meant = difflib.get_close_matches(name.lower(), missing, 1, 0.75)
        if meant or (has_no_other_reader and "batch_weight" in missing):
            (meant,) = meant or ["batch_weight"]
            raise TypeError(
                f"{stage.name}: update got {name}, which no stage here reads, and did not get "
                f"{meant}, which one does. If you meant {meant}, use that name. If {name} is for "
                f"another stage, pass {meant}=None too."
            )


def with_unscaled_grad(
    extra: Mapping[str, Any], grads: Flow, frozen: frozenset[Path]
) -> Mapping[str, Any]:
    """`extra`, with the loss scale removed from its `grad`.

    optax's line searches take the gradients a second time, as the extra argument `grad`. If that
    differs from the scaled gradients, the caller has unscaled it already, and it is left alone.
    """
    again = dict(jax.tree.leaves_with_path(extra.get("grad")))
    scaled = jax.tree.leaves_with_path(drop(grads.tree, frozen))
    if not again or any(path not in again for path, _ in scaled):
        return extra
    is_same = all_of(*(jnp.array_equal(x, cast(again[path], x.dtype)) for path, x in scaled))
    factor = keep(is_same, grads.factor, 1)
    unscaled = lambda x: rescaled(x, factor, None) if is_trainable(x) else x
    return {**extra, "grad": jax.tree.map(unscaled, extra["grad"])}


def floating_gradients(call: str, grads: Tree) -> Tree:
    """The gradients with None at every leaf that does not train, when there are no parameters."""
    for path, g in jax.tree.leaves_with_path(grads):
        if not is_trainable(g) and not is_float0(g):
            raise ValueError(
                f"{call}: the gradient of {leaf_name(path)} must be floating, float0 or None, "
                f"got {getattr(g, 'dtype', type(g).__name__)}. "
                "The order is tx.update(grads, state, params)."
            )
    return trainable(grads)


def paired_gradients(call: str, grads: Tree, params: Tree) -> Tree:
    """The gradients with None at every leaf that does not train, checked against `params`.

    Each is cast if its parameter's state has another precision. The guard then judges the values as
    they will be stored.
    """
    try:
        check_pairs(call, "gradients", grads, params)
    except ValueError as error:
        raise ValueError(_special_protocol_error(call, grads, params) or str(error)) from None

    def fitted(grad: Any, param: Any) -> Any:
        if not is_trainable(grad):
            return None
        return grad if wide_dtype(grad) == wide_dtype(param) else cast(grad, wide_dtype(param))

    return jax.tree.map(fitted, grads, params, is_leaf=is_none)


def without_gradient(grads: Tree, params: Tree) -> dict[Path, Any]:
    """The floating parameters whose gradient is None."""
    have = {path for path, _ in jax.tree.leaves_with_path(grads)}
    return {path: p for path, p in jax.tree.leaves_with_path(params) if path not in have}


def no_update_in_float8(param: Any) -> jax.Array | None:
    """The update of a frozen float8 leaf, or None for any other leaf.

    JAX refuses to add float32 to float8, as `optax.apply_updates` would for the usual update. A
    weakly typed zero, which `where` makes from Python numbers, can be added to either.
    """
    dtype = jnp.result_type(param)
    has_zero = dtype.itemsize == 1 and np.zeros((), np.float32).astype(dtype) == 0
    return jnp.where(jnp.zeros_like(param, bool), -0.0, -0.0) if has_zero else None


def _special_protocol_error(call: str, grads: Tree, params: Tree) -> str | None:
    """The error to give if the trees differ as they do for `optax.lookahead` or for DP-SGD."""
    structure = jax.tree.structure(grads)
    if getattr(params, "_fields", ()) and all(jax.tree.structure(p) == structure for p in params):
        return (
            f"{call}: the parameters are a {type(params).__name__} of {len(params)} copies of the "
            "model, but the gradients are for one. A transform that needs this, as optax.lookahead "
            "does, cannot be a stage. Put it outside: optax.lookahead(optx.chain(...), ...)."
        )
    return per_example_error(call, grads, params)


def per_example_error(call: str, grads: Tree, like: Tree) -> str | None:
    """The error to give if each gradient is a batch of arrays shaped as the leaf of `like`."""
    batched, single = ([np.shape(x) for x in jax.tree.leaves(tree)] for tree in (grads, like))
    if not (batched and all(batched) and [shape[1:] for shape in batched] == single):
        return None
    return (
        f"{call}: every gradient has one more leading axis than its parameter, but the shapes must "
        "be equal. Per-example gradients, as optax.contrib.dpsgd takes them, must be reduced "
        "before they reach optx: optax.chain(optax.contrib.differentially_private_aggregate(...), "
        "optx.chain(...))."
    )
