"""Turn float32 parameters and their optimizer into half-precision ones."""

from operator import le
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from optx._base.boxes import leaf_key, non_parameters, shared_like, with_aliases
from optx._base.checks import Check
from optx._base.labels import is_function, masked_out
from optx._base.numerics import cast, widen
from optx._base.trees import Path, Tree, drop, find, leaf_name, paths, replace, trainable
from optx._core.chain import WholeStep
from optx._core.entry import as_stage, is_guarded, transformation
from optx._core.gate import LossScaleGate
from optx._core.protocol import Stage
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
    """Prepare parameters and their transform for `auto_cast` at `level`.

    At level "O1" parameters stay in float32 and `auto_cast` casts them where they are used, so
    `params` come back unchanged. At "O2" the parameters are stored in `dtype`, and the
    transform gets master weights. Its `init` starts those from the original values rather than the
    rounded ones, so it keeps a copy of the originals on the host.

    At both levels, the transform that is returned skips bad steps, even if `tx` holds no `chain`.

    Args:
        params: One model's parameters, or a list of them. float64 and integers are left alone.
            Of a Flax model only the parameters are cast, and those that it shares stay shared.
        tx: A transform, or a list with one for each model. If it has `master_weights` already,
            those are used.
        level: "O1" for float32 parameters, or "O2" for half-precision ones.
        dtype: float16 or bfloat16. By default it is float16 if `tx` has a loss scale. Give
            `auto_cast` the same dtype.
        keep_float32: The leaves not to cast: a mask, or a predicate of `(path, leaf)`. By
            default vectors, such as biases and the scales of norms. Layers that are
            stacked for a `scan` have one more axis, so name theirs here.
        master_weights: Whether to add master weights. Without them, the parameters are rounded
            stochastically.
        extra_bits: Store the master weights as remainders of 16 or 8 bits; see `master_weights`.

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
    stages = [as_stage("decorate", "tx", own) for own in (tx if several else [tx])]
    half = _half_dtype(dtype, stages)
    stored, held = master_dtype("decorate", extra_bits), (x for s in stages for x in s.walk())
    differs = any(isinstance(own, Master) and own.dtype != stored for own in held)
    if extra_bits and (level == "O1" or not master_weights or differs):
        raise ValueError(
            "decorate: extra_bits is for the master weights that it adds at level O2, but here it "
            "adds none. Leave extra_bits out, or give it to the master_weights that tx has."
        )
    each = lambda txs: type(tx)(txs) if several else next(iter(txs))
    if level == "O1":
        pairs = zip(tx if several else [tx], stages, strict=True)
        return params, each(
            own if is_guarded(s) else transformation(WholeStep(s)) for own, s in pairs
        )

    kept = with_aliases(params, _kept(trainable(params), keep_float32) | non_parameters(params))
    narrow = jax.tree.map_with_path(lambda p, x: x if p in kept else _cast(p, x, half), params)
    narrow = shared_like(params, narrow)
    if not master_weights:
        return narrow, each(transformation(WholeStep(stage)) for stage in stages)
    originals = jax.tree.map(_original, params, narrow)
    if several:
        return narrow, each(_seeded(s, [o], stored) for s, o in zip(stages, originals, strict=True))
    # One transform for a list of models may be initialised on the list, or on each in turn.
    models = originals if type(params) in (list, tuple) else ()
    return narrow, _seeded(stages[0], [originals, *models], stored)


def _half_dtype(dtype: DTypeLike | None, stages: list[Stage]) -> np.dtype:
    """`dtype`, or else float16 if every transform has the loss scale that it needs."""
    has_scale = lambda stage: any(isinstance(held, LossScaleGate) for held in stage.walk())
    default = jnp.float16 if all(map(has_scale, stages)) else jnp.bfloat16
    advice = "Under auto_cast with float8, use bfloat16 here."
    return half_dtype("decorate", default if dtype is None else dtype, advice)


def _kept(params: Tree, keep_float32: Any) -> set[Path]:
    """The paths of the leaves that `keep_float32` exempts from the cast."""
    mask = _is_vector if keep_float32 is None else keep_float32
    if is_function(mask):
        predicate = Check("decorate").function("keep_float32", mask, "path", "leaf")
        mask = jax.tree.map_with_path(predicate, params)
    return set(paths(params)) - masked_out("decorate", mask, params, "keep_float32")


def _is_vector(path: Path, leaf: Any) -> bool:
    """Equinox pads a convolution's bias with axes of length 1, as in (16, 1) or (16, 1, 1)."""
    may_be_padded = np.ndim(leaf) != 2 or leaf_key(path)[-1:] == ("bias",)
    return may_be_padded and sum(n != 1 for n in np.shape(leaf)) < 2


def _cast(path: Path, x: Any, half: np.dtype) -> Any:
    if not hasattr(x, "dtype") or x.dtype not in (FLOAT32, *HALVES):
        return x
    narrow = cast(x, half)
    if not isinstance(narrow, Tracer) and (jnp.isinf(narrow) & jnp.isfinite(x)).any():
        raise ValueError(
            f"decorate: {leaf_name(path)} has values too large for {half}. Name it in "
            "keep_float32, or use bfloat16."
        )
    return narrow


def _original(x: Any, narrow: Any) -> Any:
    """The value to start a leaf's master from, or None if the leaf is not in half precision.

    It is copied to the host where possible, so that it does not hold on to device memory.
    """
    if not hasattr(narrow, "dtype") or narrow.dtype not in HALVES:
        return None
    if isinstance(x, Tracer) or not getattr(x, "is_fully_addressable", True):
        return x
    return np.array(x)


def _seeded(stage: Stage, trees: list[Tree], dtype: np.dtype) -> Any:
    """`stage` with master weights, added if it has none, that start from the values in `trees`."""
    if not any(isinstance(node, Master) for node in stage.walk()):
        stage = Master(stage, dtype)
    return transformation(_Seeded(stage, trees))


class _Seeded(WholeStep):
    """A whole step whose `init` starts the masters from the values before the cast."""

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
            leaves[path], self._value(path, leaves[path]), old.dtype
        )
        seeded = lambda node: node._replace(master=jax.tree.map_with_path(seed, node.master))
        return replace(state, MasterState, map(seeded, find(state, MasterState)))

    def _value(self, path: Path, param: jax.Array) -> jax.Array:
        """The original that rounds to `param`, or `param` itself if it has changed or grown."""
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
