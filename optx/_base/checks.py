"""Check arguments when a transform is built, and evaluate schedules during a step."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Callable
from operator import ge, gt, le, lt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from optx._base.numerics import INT32_MAX, cast

Scalar = float | jax.Array
Schedule = Callable[[Any], Any]
Rate = float | jax.Array | Schedule  # A learning rate, weight decay or other scheduled coefficient.

# The errors that a user's function may raise for an argument of a dtype or shape that it rejects.
REFUSALS = TypeError, ValueError, AssertionError, RuntimeError, LookupError, ArithmeticError


class Range(NamedTuple):
    """The allowed values of an argument: their description for errors, and a test for them."""

    text: str
    holds: Callable[[Any], Any]  # It is false for NaN.


class _Between(NamedTuple):
    """A test of a plain or traced number. Unlike a lambda, it can be pickled with its transform."""

    above: Callable[[Any, Any], Any]
    low: float
    below: Callable[[Any, Any], Any]
    high: float

    def __call__(self, x: Any) -> Any:
        return self.above(x, self.low) & self.below(x, self.high)


FINITE = Range("finite", _Between(gt, -math.inf, lt, math.inf))
NON_NEGATIVE = Range("finite and >= 0", _Between(ge, 0, lt, math.inf))
POSITIVE = Range("> 0", _Between(gt, 0, le, math.inf))
FINITE_POSITIVE = Range("finite and > 0", _Between(gt, 0, lt, math.inf))
FRACTION = Range("in [0, 1)", _Between(ge, 0, lt, 1))
UNIT = Range("in [0, 1]", _Between(ge, 0, le, 1))
LOWER_BOUND = Range("a number or -inf", _Between(ge, -math.inf, lt, math.inf))
UPPER_BOUND = Range("a number or inf", _Between(gt, -math.inf, le, math.inf))


class Setting(NamedTuple):
    """An argument of a transform that may be a JAX scalar, with the values that it may take.

    A plain number is checked when the transform is built. The value of a JAX scalar or a schedule
    is not known then, so the guard checks it on each step.

    Attributes:
        value: What the user gave.
        allowed: Its range.
        example: A good value, which the error for a bad one suggests.
    """

    value: Rate
    allowed: Range
    example: float | None = None


class Check(NamedTuple):
    """Argument checks for the public function named `call`.

    Each returns the checked value or raises. `good` is a valid value for the error to suggest.
    """

    call: str

    def fault(self, name: str, wanted: str, value: Any, good: Any) -> str:
        """The text of the error for a bad argument."""
        return f"{self.call}: {name} must be {wanted}, got {value!r}. Try {good}."

    def plain(self, name: str, value: Any, allowed: Range, good: Any) -> float:
        """Accept a number that is not traced. Return a Python float, which promotes no array."""
        if not is_real_scalar(value) or isinstance(value, Tracer):
            raise TypeError(self.fault(name, "a plain number", value, good))
        if not allowed.holds(float(value)):
            raise ValueError(self.fault(name, allowed.text, value, good))
        return float(value)

    def scalar(self, name: str, value: Any, allowed: Range, good: Any) -> Scalar:
        """Accept a number or a JAX scalar.

        A JAX scalar may be traced, so the guard checks its range on each step instead.
        """
        if isinstance(value, jax.Array) and is_real_scalar(value):
            return value
        if callable(value):
            good = f"{good}, or schedule it through optax.inject_hyperparams"
        if not is_real_scalar(value):
            raise TypeError(self.fault(name, "a number or a JAX scalar", value, good))
        return self.plain(name, value, allowed, good)

    def precise(self, name: str, value: Any, allowed: Range, good: Any) -> Scalar:
        """Like `scalar`, but refuse half precision: bfloat16 rounds a decay of 0.999 to 1."""
        if getattr(value, "dtype", None) in (jnp.float16, jnp.bfloat16):
            raise ValueError(
                f"{self.call}: {name} came as {value.dtype}, which is too coarse for it. Pass a "
                "Python number or float32; to optax.inject_hyperparams, add "
                "hyperparam_dtype=jnp.float32."
            )
        return self.scalar(name, value, allowed, good)

    def setting(self, name: str, setting: Setting) -> Setting:
        """Accept a setting. Its value is checked as by `precise`."""
        value, allowed, example = setting
        return Setting(self.precise(name, value, allowed, example or "one in range"), allowed)

    def rate(self, name: str, value: Any, good: Any, allowed: Range = NON_NEGATIVE) -> Rate:
        """Accept what `scalar` does, or a schedule that can be called with the count alone."""
        if not callable(value):
            return self.scalar(name, value, allowed, good)
        if error := _call_error(value, ("count",)):
            raise TypeError(_not_a_schedule(self.call, f"{name}(count) fails: {error}"))
        return value

    def function(self, name: str, value: Any, *arguments: str, remedy: str = "") -> Any:
        """Accept a function that can be called with `arguments`."""
        if error := _call_error(value, arguments):
            form = f"{name} is called as {name}({', '.join(arguments)})"
            raise TypeError(f"{self.call}: {form}, which fails: {error}.{remedy}")
        return value

    def integer(self, name: str, value: Any, low: int, good: Any) -> int:
        """Accept a whole number from `low` on that fits in an int32."""
        whole = lambda x: low <= x <= INT32_MAX and x == int(x)
        return int(self.plain(name, value, Range(f"an integer in [{low}, 2**31)", whole), good))

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(self.fault(name, "a bool", value, "True or False"))
        return bool(value)


def is_plain_zero(value: Rate) -> bool:
    """Whether `value` is a Python 0.0, so that the work it multiplies can be left out."""
    return isinstance(value, float) and value == 0


def rate_at(call: str, rate: Rate, count: Any, dtype: Any) -> jax.Array:
    """The value of a constant or a schedule at update number `count`, counted from 0."""
    value = rate(count) if callable(rate) else rate
    if not is_real_scalar(value):
        raise TypeError(_not_a_schedule(call, f"{rate!r} returned {value!r}"))
    return cast(value, dtype)


def last_rate(call: str, rate: Rate, count: Any) -> jax.Array:
    """The rate of the last of `count` updates, or that of the first if there has been none."""
    return rate_at(call, rate, jnp.maximum(count, 1) - 1, jnp.float32)


def _call_error(fn: Any, arguments: tuple[str, ...]) -> TypeError | None:
    """The error that calling `fn` with these arguments would give, judging by its signature."""
    try:
        with contextlib.suppress(ValueError):  # A built-in may have no signature.
            inspect.signature(fn).bind(*arguments)
    except TypeError as error:
        return error
    return None


def _not_a_schedule(call: str, fault: str) -> str:
    return (
        f"{call}: a schedule must map the count to one number, but {fault}. "
        "If it is a factory, call it first."
    )


def is_real_scalar(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
        return real and value.shape == ()
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_one_bool(x: Any) -> bool:
    return isinstance(x, bool) or (getattr(x, "dtype", None) == np.bool and x.shape == ())
