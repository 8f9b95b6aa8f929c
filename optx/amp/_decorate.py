"""`decorate`, which casts parameters to half precision and gives their optimizer masters."""

from operator import le
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from optx._base.boxes import leaf_key, non_parameters, shared_like, with_aliases
from optx._base.by_path import ByPath
from optx._base.checks import Check
from optx._base.labels import is_function, masked_out
from optx._base.numerics import cast, widen
from optx._base.trees import Path, Tree, drop, find, leaf_name, paths, replace, trainable
from optx._core.chain import WholeStep
from optx._core.entry import as_stage, is_guarded, transformation
from optx._core.gate import LossScaleGate
from optx._core.stage import Stage, walk
from optx._storage.masters import MasterState, stored_for
from optx.amp._cast.policy import FLOAT32, HALVES, check_level, half_dtype
from optx.amp._master import Master, master_dtype


def decorate(
    params: Tree,
    tx: Any,
    *,
    level: str,
    dtype: DTypeLike | None = None,
    keep_float32: Any = None,
    master_weights: bool = True,
    extra_bits: int | None = None,
) -> tuple[Tree, Any]:
    """Prepare parameters and their transform for training under `auto_cast` at `level`.

    At level "O2" the parameters are cast to half precision, and the transform is given float32
    master weights. The masters start from the original values, not from the rounded ones. For that
    purpose the new transform keeps a copy of the originals on the host, which its `init` reads.

    At level "O1" the parameters stay in float32, because `auto_cast` casts each one where it is
    used. So `params` comes back unchanged.

    At both levels the new transform skips bad steps, even if `tx` contains no `chain`.

    Args:
        params: The parameters of one model, or a list with those of several models. float64 and
            integer leaves are never cast. In a Flax model only the parameters are cast, not the
            other variables, and shared parameters stay shared.
        tx: A transform, or a list with one transform for each model. If it contains
            `master_weights` already, those masters are used and no more are added.
        level: "O1" for float32 parameters, or "O2" for half-precision parameters.
        dtype: float16 or bfloat16. The default is float16 if `tx` has a loss scale, and otherwise
            bfloat16. Give the same dtype to `auto_cast`.
        keep_float32: The leaves that are not cast, as a tree of bools or a predicate of `(path,
            leaf)`. By default these are the vectors, such as biases and the scales of norm layers.
            In layers that are stacked for a `scan`, such leaves have one more axis and are no
            longer vectors, so name them here.
        master_weights: Whether to add master weights. Without them, the updated parameters are
            rounded stochastically.
        extra_bits: 16 or 8, to store each master weight as that many bits beside its parameter
            instead of as a float32 copy. See `master_weights`.

    Returns:
        The pair `(params, tx)` to train with. Call the new transform's `init` on the new
        parameters. If `tx` was a list, a list of transforms is returned.

    Examples:
        >>> params = {"w": jnp.full((1, 1), 1 / 3), "b": jnp.zeros(1)}
        >>> half, tx = optx.amp.decorate(params, optx.adam(), level="O2")
        >>> half["w"].dtype.name, half["b"].dtype.name
        ('bfloat16', 'float32')
        >>> bool(optx.amp.master_params(tx.init(half), half)["w"] == params["w"])
        True
    """
    check_level("decorate", level)
    master_weights = Check("decorate").flag("master_weights", master_weights)
    several = type(tx) in (list, tuple)
    if several and (type(params) not in (list, tuple) or len(params) != len(tx)):
        raise ValueError(
            f"decorate: got {len(tx)} transforms, so params must be a list of as many models."
        )
    transforms = tx if several else [tx]
    stages = [as_stage("decorate", "tx", transform) for transform in transforms]
    half = _half_dtype(dtype, stages)
    stored_dtype = master_dtype("decorate", extra_bits)
    nested = (x for s in stages for x in walk(s))
    has_other_masters = any(
        isinstance(stage, Master) and stage.dtype != stored_dtype for stage in nested
    )
    if extra_bits and (level == "O1" or not master_weights or has_other_masters):
        raise ValueError(
            "decorate: extra_bits is for the master weights that it adds at level O2, but here it "
            "adds none. Leave extra_bits out, or give it to the master_weights that tx has."
        )
    like_tx = lambda txs: type(tx)(txs) if several else next(iter(txs))
    if level == "O1":
        return params, like_tx(
            transform if is_guarded(stage) else transformation(WholeStep(stage))
            for transform, stage in zip(transforms, stages, strict=True)
        )

    not_cast = with_aliases(
        params, _paths_to_keep(trainable(params), keep_float32) | non_parameters(params)
    )
    narrow = jax.tree.map_with_path(
        lambda p, x: x if p in not_cast else _cast_leaf(p, x, half), params
    )
    narrow = shared_like(params, narrow)
    if not master_weights:
        return narrow, like_tx(transformation(WholeStep(stage)) for stage in stages)
    originals = jax.tree.map(_original_value, params, narrow)
    if several:
        return narrow, like_tx(
            _with_seeded_masters(s, [o], stored_dtype)
            for s, o in zip(stages, originals, strict=True)
        )
    # With one transform for a list of models, the user may call `init` on the whole list or on each
    # model in turn. The originals are kept in both forms, so that either call finds them.
    models = originals if type(params) in (list, tuple) else ()
    return narrow, _with_seeded_masters(stages[0], [originals, *models], stored_dtype)


def _half_dtype(dtype: DTypeLike | None, stages: list[Stage]) -> np.dtype:
    """`dtype` if given. The default is float16 if all stages have a loss scale, else bfloat16."""
    has_scale = lambda stage: any(isinstance(held, LossScaleGate) for held in walk(stage))
    default = jnp.float16 if all(map(has_scale, stages)) else jnp.bfloat16
    advice = "Under auto_cast with float8, use bfloat16 here."
    return half_dtype("decorate", default if dtype is None else dtype, advice)


def _paths_to_keep(params: Tree, keep_float32: Any) -> set[Path]:
    """The paths of the leaves that `keep_float32` exempts from the cast."""
    mask = _is_vector if keep_float32 is None else keep_float32
    if is_function(mask) and not isinstance(mask, ByPath):
        predicate = Check("decorate").function("keep_float32", mask, "path", "leaf")
        mask = jax.tree.map_with_path(predicate, params)
    return set(paths(params)) - masked_out("decorate", mask, params, "keep_float32")


def _is_vector(path: Path, leaf: Any) -> bool:
    """Whether a leaf is a vector, apart from any axes of length 1.

    Equinox pads a convolution's bias with such axes, as in (16, 1) or (16, 1, 1). A shape like (16,
    1) is also that of a layer with one output, so a matrix counts only if it is named "bias".
    """
    may_be_padded = np.ndim(leaf) != 2 or leaf_key(path)[-1:] == ("bias",)
    return may_be_padded and sum(n != 1 for n in np.shape(leaf)) < 2


def _cast_leaf(path: Path, x: Any, half: np.dtype) -> Any:
    """Cast a float32 or half-precision leaf to `half`. Raise if a finite value overflows."""
    if not hasattr(x, "dtype") or x.dtype not in (FLOAT32, *HALVES):
        return x
    narrow = cast(x, half)
    if not isinstance(narrow, Tracer) and (jnp.isinf(narrow) & jnp.isfinite(x)).any():
        raise ValueError(
            f"decorate: {leaf_name(path)} has values too large for {half}. Name it in "
            "keep_float32, or use bfloat16."
        )
    return narrow


def _original_value(x: Any, narrow: Any) -> Any:
    """The value to start a leaf's master from, or None if the leaf is not in half precision.

    The value is copied to the host where possible, so that it takes no device memory.
    """
    if not hasattr(narrow, "dtype") or narrow.dtype not in HALVES:
        return None
    if isinstance(x, Tracer) or not getattr(x, "is_fully_addressable", True):
        return x
    return np.array(x)


def _with_seeded_masters(stage: Stage, trees: list[Tree], dtype: np.dtype) -> Any:
    """A transform that runs `stage` with master weights, which start from the values in `trees`.

    Master weights are added unless `stage` has some already.
    """
    if not any(isinstance(node, Master) for node in walk(stage)):
        stage = Master(stage, dtype)
    return transformation(_SeededMasters(stage, trees))


class _SeededMasters(WholeStep):
    """Wraps a stage so that `init` starts its masters from the values before the cast."""

    def __init__(self, inner: Stage, trees: list[Tree]) -> None:
        super().__init__(inner)
        self.originals = [{leaf_key(p): x for p, x in jax.tree.leaves_with_path(t)} for t in trees]

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        state, leaves = self.inner.init(params, frozen), dict(jax.tree.leaves_with_path(params))
        mastered = {path for node in find(state, MasterState) for path in paths(node.master)}
        for path, param in jax.tree.leaves_with_path(drop(params, frozen | mastered)):
            if jnp.result_type(param) in HALVES:
                raise ValueError(
                    f"decorate: tx has master weights, but none for {leaf_name(path)}. Put "
                    "master_weights around all of tx, or pass master_weights=False."
                )
        seed = lambda path, old: stored_for(
            leaves[path], self._starting_value(path, leaves[path]), old.dtype
        )
        seeded = lambda node: node._replace(master=jax.tree.map_with_path(seed, node.master))
        return replace(state, MasterState, map(seeded, find(state, MasterState)))

    def _starting_value(self, path: Path, param: jax.Array) -> jax.Array:
        """The float32 value that the master of `param` starts from.

        This is the original value, provided that it still rounds to `param`. If the user has
        changed or enlarged the parameter since `decorate`, the master starts from `param` itself.
        """
        found = [tree[leaf_key(path)] for tree in self.originals if leaf_key(path) in tree]
        if not any(x.ndim == param.ndim and all(map(le, x.shape, param.shape)) for x in found):
            raise ValueError(
                f"decorate: init got {leaf_name(path)} of shape {param.shape}, which decorate did "
                "not return. Call init on the parameters that it returned. If the model has "
                "changed since, decorate the new parameters with the transform as it was before."
            )
        value = widen(param)
        for original in (widen(x) for x in found if x.shape == param.shape):
            value = jnp.where((original.astype(param.dtype) == param).all(), original, value)
        return value
