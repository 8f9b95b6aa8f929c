"""What `diagnose` advises, for each way in which an op can make an inf or a NaN."""

import jax.numpy as jnp

from optx._base.jaxprs import words
from optx._inspect.watch.blame import Origin
from optx._inspect.watch.readings import Kind, kind
from optx.amp._cast.program import Op
from optx.amp._cast.sites import optimizer_line, user_line

# The ops that can fail on inputs of any size, with the cause and the remedy.
_OUT_OF_DOMAIN = {
    name: advice
    for names, advice in {
        "log log2 log1p": "It took the logarithm of zero or less. Keep the input above zero, or "
        "work with logarithms throughout, as jax.nn.log_softmax and jax.nn.log_sigmoid do.",
        "sqrt rsqrt": "It took the root of zero or less. Keep the input above zero, with "
        "jnp.maximum or an epsilon that {dtype} can hold.",
        "div rem": "It divided by zero, or by a number too small for {dtype}. Keep the divisor "
        "away from zero, with jnp.maximum or an epsilon that {dtype} can hold.",
        "pow": "It raised a negative number to a fraction, or zero to a negative power, or the "
        "result overflowed. Clip the base.",
        "asin acos acosh atanh erf_inv lgamma digamma": "The input was outside the domain of that "
        "function, or at its edge. Clip the input to just inside it.",
        "gather": "An index was out of range, which JAX answers with NaN. Check the labels or "
        "tokens against the size of the array, and mask any padding before the lookup.",
        "cholesky triangular_solve lu custom_linear_solve": "The matrix was singular, or not "
        "positive definite. Add a small multiple of the identity to it.",
        "pure_callback io_callback ffi_call pallas_call": "Check the code that it calls.",
    }.items()
    for name in words(names)
}
_STEEP = (
    "The derivative of this line is not finite there, as that of a root, a norm or a logarithm is "
    "at zero. Keep its input away from that point with an epsilon. A jnp.where on the result does "
    "not protect the derivative, so apply one to the input too."
)


def remedy_in_model(origin: Origin, op: Op, backward: bool, has_scale: bool) -> str:
    """The cause and the remedy of an inf or a NaN that `op` made in the loss or its gradient."""
    dtype = origin.value.aval.dtype
    if constant := origin.constant:
        place = user_line(constant.op or op)
        if kind(constant.peak) == Kind.NAN:
            return (
                f"The NaN comes from {place}, which writes it or reads it from an array that fn "
                "closes over. Check that array, or the condition under which NaN is chosen."
            )
        return (
            f"It took in the constant {kind(constant.peak)!s} from {place}. Look for a row or a "
            "label that the mask hides whole, or for a product with zero. A large finite number in "
            "place of the constant is safer."
        )
    if advice := _domain_advice(op):
        return _STEEP if backward and op.name != "gather" else advice.format(dtype=dtype.name)
    overflowed = f"It overflowed {dtype.name}, which ends at {float(jnp.finfo(dtype).max):.5g}."
    if jnp.finfo(dtype).nexp >= 8:
        if op.name in ("exp", "exp2", "expm1", "sinh", "cosh"):
            return (
                f"{overflowed} Clip the exponent, or use a form that subtracts the maximum first, "
                "such as jax.nn.softmax, jax.nn.logsumexp or jax.nn.softplus."
            )
        return (
            f"{overflowed} Values that large mean that the run has diverged, or that the data is "
            "not normalized. Go back to a checkpoint, with a lower learning rate or a clip."
        )
    if dtype != jnp.float16:
        return f"{overflowed} Scale or clip the value before it is cast."
    if backward and has_scale:
        return (
            f"{overflowed} The loss scale multiplies this value, so a dynamic scale cures this by "
            "backing off. Lower a static one. If the scale is at its minimum, use bfloat16."
        )
    return (
        f"{overflowed} {'' if backward else 'No loss scale can cure that. '}Keep this part in "
        "float32, under optx.amp.full_precision() if you use auto_cast, or use bfloat16."
    )


def remedy_in_optimizer(origin: Origin, op: Op) -> str:
    """The cause and the remedy of an inf or a NaN that `op` made in a stage or a schedule."""
    dtype = origin.value.aval.dtype.name
    if constant := origin.constant:
        place = optimizer_line(constant.op or op) or user_line(constant.op or op)
        return (
            f"The {kind(constant.peak)!s} comes from {place}, which writes it or reads it from an "
            "array. Check that array, or the condition under which that value is chosen."
        )
    if advice := _domain_advice(op):
        return advice.format(dtype=dtype)
    return f"It overflowed {dtype}. Lower the rate or the factor, or clip the value."


def _domain_advice(op: Op) -> str | None:
    divides = op.name == "integer_pow" and op.eqn.params["y"] < 0
    return _OUT_OF_DOMAIN.get("div" if divides else op.name)
