"""Name scopes that mark an op's dtype as already chosen, and say why.

JAX carries an op's name scope through `grad`, `vmap` and the rest, so a mark made in the forward
pass is still there in the backward pass, for an outer `auto_cast` and for `describe` to read.
"""

import contextlib
import re
from collections.abc import Generator
from typing import Any

import jax

_PREFIX = "optx_amp."
_MARK = re.compile(re.escape(_PREFIX) + r"(\w+)")


def mark(reason: str) -> str:
    """The name of the scope that records `reason`, which is a key of `REASONS`."""
    return _PREFIX + reason


def marked_reason(name_stack: Any) -> str | None:
    """The reason in the innermost mark among an op's name scopes, or None if there is no mark."""
    found = _MARK.findall(str(name_stack))
    return found[-1] if found else None


@contextlib.contextmanager
def full_precision() -> Generator[None]:
    """Stop `auto_cast` from changing any dtype in a region of code.

    Use it as a context manager, or as the decorator `@full_precision()`. The region runs as it is
    written, in the forward and the backward pass. Values that `auto_cast` has cast to half
    precision are cast back as they enter the region. Outside `auto_cast` it has no effect on any
    result.

    Returns:
        A context manager, which also works as a decorator.

    Examples:
        >>> def scores(q, k):
        ...     with optx.amp.full_precision():
        ...         return q @ k.T
        >>> q = jnp.full((1, 4), 200.0)  # 160000 is beyond float16.
        >>> optx.amp.auto_cast(scores, dtype="float16")(q, q).item()
        160000.0
    """
    with jax.named_scope(mark("full_precision")):
        yield
