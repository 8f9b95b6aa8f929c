"""The tables of which JAX primitive runs in which dtype. Any other primitive runs as traced.

The white and black lists hold at both levels, O1 and O2. The levels differ only in `ARITHMETIC`.
"""

import contextlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optx._base.jaxprs import words

FLOAT32 = np.dtype(np.float32)
HALVES = FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(jnp.bfloat16)

# The white list runs in half precision.
WHITE = words("dot_general conv_general_dilated ragged_dot_general")

# The black list runs in float32, and so does the arithmetic on its results, up to the next matmul.
BLACK = words("""
    exp exp2 expm1 exp2m1 logistic sinh cosh
    log log2 log1p log2p1 asinh acosh atanh erf_inv lgamma digamma
    pow integer_pow square one_minus_square sqrt rsqrt cbrt
    sin cos tan asin acos atan atan2
    reduce_sum reduce_prod reduce_window_sum cumsum cumprod cumlogsumexp
    psum psum_invariant reduce_scatter
""")

# These run in the widest dtype among their inputs at O1, and in half precision at O2 if one of
# their inputs is.
ARITHMETIC = words("add add_any sub mul div neg abs max min clamp select_n tanh erf erfc")

# These run in the widest dtype among their inputs at both levels. They only move, pick or compare
# values, so narrowing would lose precision for no gain.
EXACT = words("""
    reshape transpose squeeze rev slice dynamic_slice dynamic_update_slice split unstack
    concatenate stack pad tile broadcast_in_dim gather
    reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin top_k argmax argmin
    eq ne lt le gt ge is_finite
    copy stage stop_gradient name device_put sharding_constraint reshard
    pvary all_gather all_to_all ppermute pmax pmin
""")

# These repeat values, so their backward pass is a sum, and is done in float32.
REPEATING = words("broadcast_in_dim gather tile pvary")

# These four groups magnify the rounding error of their input, so their input is not rounded, back
# to the matmul that it comes from. A choice is an op with a discrete result.
EXPONENTIALS = words("exp exp2 cumlogsumexp")
LOGARITHMS = words("log log2 log1p log2p1 atanh acosh erf_inv asin acos")
ANGLES = words("sin cos tan")
CHOICES = words("argmax argmin top_k approx_top_k sort eq ne lt le gt ge floor ceil round")

# These read raw bits or call code outside JAX, so they need the dtypes that they were written for.
KERNELS = words("bitcast_convert_type nextafter pure_callback io_callback ffi_call pallas_call")

# The reasons why an op has its dtype. The key is stored in the op's name scope, where `describe`
# finds it and shows the text.
REASONS = {
    "white": "white list",
    "black": "black list",
    "custom_white": "custom_white_list",
    "custom_black": "custom_black_list",
    "follows": "follows its inputs",
    "level": "level O2",
    "bias": "bias of a low matmul",
    "wide": "an input needs float32",
    "unfit": "a constant does not fit",
    "amplified": "feeds exp, log or a choice",
    "returned": "is returned",
    "unrounded": "white list, float32 result",
    "angle": "a small matmul gives an angle",
    "distance": "part of a distance",
    "asked": "asks for float32",
    "written": "custom code: as written",
    "product": "a product that is summed",
    "quotient": "divides by an array",
    "no_half": "no half-precision input",
    "constant": "constants only",
    "precision": "sets its own precision",
    "outer": "contracts nothing",
    "inner": "inner product: a sum",
    "other_dtype": "not float32 or half",
    "unknown": "not in the table: as traced",
    "body": "cast inside",
    "unreached": "out of reach: as traced",
    "float8": "float8",
    "float8_small": "no float8: below min_float8_dim",
    "float8_batched": "no float8: has a batch axis",
    "float8_softmax": "no float8: feeds a softmax",
    "float8_other": "no float8: not a plain matmul",
    "float8_reduced": "no float8: (un)reduced sharding",
    "float8_rule": "no float8: custom derivative rule",
    "float8_device": "no float8: this GPU has none",
    "full_precision": "full_precision()",
    "disabled": "enable=False",
}


class Policy(NamedTuple):
    """The settings of one `auto_cast`, and what is known about the code that it is casting.

    Attributes:
        low: The half-precision dtype.
        level: "O1" or "O2".
        white: The names of the primitives in `custom_white_list`.
        black: The names of the primitives in `custom_black_list`.
        min_float8_dim: As for `auto_cast` if its dtype is "float8", and otherwise None.
        in_rule: Whether the ops belong to a function with a custom derivative rule.
        in_distance: Whether the ops belong to the derivative rule of a function that computes a
            distance.
        written_for_half: Whether the function was written for half precision. If so, any float32 in
            it was asked for, and is respected. `source` sets this field.
        traced_in_half: Whether the function had to be traced in a half-precision dtype that its ops
            should not keep. `source` sets this field too.
    """

    low: np.dtype
    level: str
    white: frozenset[str]
    black: frozenset[str]
    min_float8_dim: int | None
    in_rule: bool = False
    in_distance: bool = False
    written_for_half: bool = False
    traced_in_half: bool = False


def check_level(call: str, level: str) -> None:
    if level not in ("O1", "O2"):
        raise ValueError(
            f"{call}: level must be 'O1' or 'O2', got {level!r}. For 'O0', use enable=False on "
            "auto_cast."
        )


def half_dtype(call: str, dtype: Any, advice: str) -> np.dtype:
    """`dtype` as a NumPy dtype. Raise, with `advice`, unless it is float16 or bfloat16."""
    with contextlib.suppress(TypeError):
        if (found := jnp.dtype(dtype)) in HALVES:
            return found
    raise ValueError(f"{call}: dtype must be float16 or bfloat16, got {dtype!r}. {advice}")
