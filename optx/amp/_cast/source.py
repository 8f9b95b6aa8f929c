"""Choose the dtypes to trace a function in.

The first choice is float32 for every argument, for two reasons. A model that is traced on
half-precision parameters rounds its constants: in float16, -1e9 becomes -inf and 1e-12 becomes 0.
And JAX refuses to convolve a float32 image with a half-precision kernel.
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

from optx._base.checks import REFUSALS
from optx._base.jaxprs import AnyJaxpr
from optx.amp._cast.policy import FLOAT16, FLOAT32, HALVES, Policy
from optx.amp._cast.tracing import Call, Traced, is_float, trace
from optx.amp._cast.written import has_half_constant, has_kernel, is_for_half, same_ops

# The half-precision dtype of the `auto_cast` that is tracing its function, if any. It is part of
# the key of JAX's caches, so a trace that depends on it is never reused under another dtype.
enclosing_dtype = jax.make_user_context(default_value=None)
# `tracing_for` replaces `jax.nn.dot_product_attention`. This list holds the original function, once
# for each trace that is under way, so the last trace to end knows that it must restore it.
_originals: list[Callable[..., Any]] = []
_lock = threading.Lock()


class Source(NamedTuple):
    """The trace that `auto_cast` casts, and a policy that says how that trace was made."""

    traced: Traced
    # The trace on the arguments' real dtypes, or None if the plan does not need it.
    written: AnyJaxpr | None
    policy: Policy


def source(call: Call, policy: Policy) -> Source:
    """Trace `call` in the dtypes that suit it best."""
    with tracing_for(policy.low):
        return _source(call, policy)


def _source(call: Call, policy: Policy) -> Source:
    """Trace in float32, and in other dtypes too where that is not enough.

    If the function refuses float32, it is traced on the arguments as given, or else in
    `policy.low`. If it accepts float32 but was written for half precision or contains a kernel, it
    is traced on the arguments as given too, and both traces are kept if they have the same ops.
    """
    dtypes = {jax.typeof(x).dtype for x in jax.tree.leaves(call) if is_float(x)}
    has_half = not dtypes.isdisjoint(HALVES)
    all_half = has_half and FLOAT32 not in dtypes
    policy_for = lambda given: policy._replace(
        written_for_half=all_half and is_for_half(given.jaxpr)
    )
    # A trace on float16 arguments casts back to float16, where cotangents need a loss scale.
    # Under bfloat16 there is none, so the plan leaves those casts out.
    traced_in_half = FLOAT16 in dtypes and policy.low != FLOAT16

    def as_given(given: Traced) -> Source:
        return Source(given, given.jaxpr, policy_for(given)._replace(traced_in_half=traced_in_half))

    try:
        wide = trace(call, FLOAT32)
    except REFUSALS as error:
        if has_half and (given := _try_trace(call)):
            return as_given(given)
        narrow = _try_trace(call, policy.low) if FLOAT32 in dtypes else None
        if narrow and not has_half_constant(narrow.jaxpr):
            return Source(narrow, None, policy._replace(traced_in_half=True))
        if narrow or any(word in str(error) for word in ("fp16", "float16")):
            error.add_note(
                "auto_cast traces in float32, so as not to round the function's constants. If a "
                "kernel takes only half precision, wrap that one call in an auto_cast of its own "
                "and pass it its arrays as arguments, or cast those arrays with astype."
            )
        raise
    needs_given_dtypes = has_half and any(map(has_kernel, wide.jaxpr.eqns))
    if not (all_half or needs_given_dtypes) or (given := _try_trace(call)) is None:
        return Source(wide, None, policy)
    policy = policy_for(given)
    if not (policy.written_for_half or needs_given_dtypes):
        return Source(wide, None, policy)
    if same_ops(wide.jaxpr, given.jaxpr):
        return Source(wide, given.jaxpr, policy)
    return as_given(given)


def _try_trace(call: Call, dtype: np.dtype | None = None) -> Traced | None:
    """Trace `call` once more, in `dtype` or as given. None if the function refuses the dtypes."""
    # Warnings are silenced. The first trace has shown those of the function already, and this trace
    # may add false ones about constants that overflow.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(*REFUSALS):
        return trace(call, dtype)


@contextlib.contextmanager
def tracing_for(low: np.dtype) -> Generator[None]:
    """The context in which an `auto_cast` to `low` traces the user's code.

    Inside it, an inner `auto_cast` takes `low` as its default dtype. Also,
    `jax.nn.dot_product_attention` is replaced by a wrapper that casts its inputs to `low` when it
    uses cuDNN. The replacement is needed because that function checks the dtypes in Python, before
    any op is traced, so it cannot be fixed by rewriting the trace. The only alternative is to trace
    the whole model in half precision, which rounds the model's constants.

    A thread outside `auto_cast` sees no difference, because `enclosing_dtype` is None there. The
    replacement stays until the last thread that needs it is done, and no thread waits for another.
    """
    with _lock:
        _originals.append(_originals[0] if _originals else jax.nn.dot_product_attention)
        jax.nn.dot_product_attention = _casting_for_cudnn(_originals[0])
    try:
        with enclosing_dtype(low):
            yield
    finally:
        with _lock:
            original = _originals.pop()
            if not _originals:
                jax.nn.dot_product_attention = original


@functools.cache
def _casting_for_cudnn(original: Callable[..., Any]) -> Callable[..., Any]:
    """The replacement for JAX's attention. It is made once, so that JAX's caches recognize it."""

    @functools.wraps(original)
    def attention(
        query: Any, key: Any, value: Any, bias: Any = None, *rest: Any, **options: Any
    ) -> Any:
        low = enclosing_dtype.value
        if low is None or options.get("implementation") != "cudnn" or query.dtype != FLOAT32:
            return original(query, key, value, bias, *rest, **options)
        if bias is not None:
            # A bias of -1e9 must stay finite, or a fully masked row would be NaN. The bound leaves
            # room for the -32768 that JAX adds in float16 where a boolean mask is false.
            bias = jnp.maximum(bias, -float(jnp.finfo(low).max) / 4).astype(low)
        result = original(*(x.astype(low) for x in (query, key, value)), bias, *rest, **options)
        return jax.tree.map(lambda y: y.astype(FLOAT32), result)

    return attention
