"""Choose the dtypes to trace a function in.

The first choice is float32 for every argument. A model traced on half-precision parameters would
round its own constants: in float16, -1e9 becomes -inf and 1e-12 becomes 0. JAX also refuses to
convolve a float32 image with a half-precision kernel.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.jaxprs import AnyJaxpr
from optx.amp._cast.policy import FLOAT32, HALVES, Policy
from optx.amp._cast.tracing import Call, Traced, is_float, trace
from optx.amp._cast.written import has_kernel, is_for_half, same_ops

# A function that does not take some dtype says so with one of these.
_REFUSALS = TypeError, ValueError, AssertionError, NotImplementedError

# This is part of the key of JAX's caches, so that a trace that casts cuDNN's inputs stays apart.
_cudnn_dtype = jax.make_user_context(default_value=None)
_replacing = threading.RLock()


class Source(NamedTuple):
    """What `auto_cast` works from."""

    traced: Traced
    written: AnyJaxpr | None  # The trace on the arguments' own dtypes, if it matters.
    policy: Policy


def source(call: Call, policy: Policy) -> Source:
    dtypes = {jax.typeof(x).dtype for x in jax.tree.leaves(call) if is_float(x)}
    has_half = not dtypes.isdisjoint(HALVES)
    all_half = has_half and FLOAT32 not in dtypes
    knowing = lambda own: policy._replace(for_half=all_half and is_for_half(own.jaxpr))
    try:
        wide = _in_float32(call, policy.low)
    except _REFUSALS as error:
        if has_half and (own := _attempt(call)):
            return Source(own, own.jaxpr, knowing(own))
        if FLOAT32 in dtypes and (narrow := _attempt(call, policy.low)):
            return Source(narrow, None, policy._replace(narrowed=True))
        if any(word in str(error) for word in ("fp16", "float16")):
            error.add_note(
                "If a kernel takes only half precision, wrap that one call in an auto_cast of its "
                "own, and pass it its arrays as arguments."
            )
        raise
    needs_own_dtypes = has_half and any(map(has_kernel, wide.jaxpr.eqns))
    if not (all_half or needs_own_dtypes) or (own := _attempt(call)) is None:
        return Source(wide, None, policy)
    policy = knowing(own)
    if not (policy.for_half or needs_own_dtypes):
        return Source(wide, None, policy)
    return Source(wide if same_ops(wide.jaxpr, own.jaxpr) else own, own.jaxpr, policy)


def _in_float32(call: Call, low: np.dtype) -> Traced:
    try:
        return trace(call, FLOAT32)
    except NotImplementedError:  # This is how cuDNN's attention refuses float32.
        pass
    with _casting_for_cudnn(low):
        return trace(call, FLOAT32)


def _attempt(call: Call, dtype: np.dtype | None = None) -> Traced | None:
    """Another trace of a call that has been traced once, or None if it fails."""
    # The first trace has raised the function's own warnings, and this one may overflow constants.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
        return trace(call, dtype)


@contextlib.contextmanager
def _casting_for_cudnn(low: np.dtype) -> Generator[None]:
    """Make `jax.nn.dot_product_attention` cast its inputs to `low` when it uses cuDNN.

    It checks their dtype in Python, before any op is traced, so only a replacement can step in.
    Other threads see no difference, because the dtype is local to this one.
    """
    with _replacing, _cudnn_dtype(low):
        original = jax.nn.dot_product_attention
        jax.nn.dot_product_attention = functools.partial(_attention, original)
        try:
            yield
        finally:
            jax.nn.dot_product_attention = original


def _attention(
    original: Callable[..., Any],
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    *rest: Any,
    **options: Any,
) -> Any:
    low = _cudnn_dtype.value
    if low is None or options.get("implementation") != "cudnn" or query.dtype != FLOAT32:
        return original(query, key, value, bias, *rest, **options)
    if bias is not None:  # A mask of -1e9 must stay finite, or a fully masked row would be NaN.
        bias = jnp.maximum(bias, -float(jnp.finfo(low).max)).astype(low)
    result = original(*(x.astype(low) for x in (query, key, value)), bias, *rest, **options)
    return jax.tree.map(lambda y: y.astype(FLOAT32), result)
