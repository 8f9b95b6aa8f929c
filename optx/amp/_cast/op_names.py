"""Translate the op names in the custom lists, from JAX, Paddle or torch, to JAX primitives."""

import difflib
import textwrap
from collections.abc import Iterable

from jax.extend.core import Primitive, primitives

from optx._base.jaxprs import CALLS, words
from optx.amp._cast.policy import ARITHMETIC, BLACK, EXACT, WHITE

OpList = Iterable[str | Primitive]

# Each key lists primitives, and its value lists the names that Paddle and torch use for them.
_SYNONYMS = {
    "dot_general": "matmul matmul_v2 mm bmm mv addmm baddbmm dot einsum tensordot linear",
    "conv_general_dilated": """conv conv1d conv2d conv3d convolution depthwise_conv2d
        conv1d_transpose conv2d_transpose conv3d_transpose
        conv_transpose1d conv_transpose2d conv_transpose3d""",
    "add": "elementwise_add",
    "sub": "elementwise_sub subtract",
    "mul": "elementwise_mul multiply scale",
    "div": "elementwise_div divide true_divide reciprocal",
    "max": "elementwise_max maximum relu",
    "min": "elementwise_min minimum",
    "pow integer_pow": "pow elementwise_pow",
    "log": "log10",
    "log log2": "log2",  # Older JAX has no primitive for it.
    "logistic": "sigmoid silu swish",
    "erf_inv": "erfinv",
    "select_n": "where",
    "concatenate": "concat cat",
    "gather": "embedding lookup_table lookup_table_v2",
    "reduce_sum": "sum mean reduce_mean",
    "reduce_prod": "prod",
    "reduce_window_sum": "avg_pool1d avg_pool2d avg_pool3d",
    "reduce_window_max": "max_pool1d max_pool2d max_pool3d max_pool2d_with_index",
}

# The same table for ops that JAX builds from several primitives. `custom_white_list` refuses these
# names, because it would also narrow unrelated ops that use the same primitives.
_COMPOSITES = {
    "exp reduce_sum": "softmax softmin",
    "exp log reduce_sum": """log_softmax logsumexp cross_entropy cross_entropy2
        softmax_with_cross_entropy c_softmax_with_cross_entropy""",
    "exp log1p": "softplus sigmoid_cross_entropy_with_logits binary_cross_entropy_with_logits",
    "reduce_sum square rsqrt sqrt": """layer_norm batch_norm group_norm instance_norm rms_norm
        norm p_norm""",
    "reduce_sum": "nll_loss l1_loss",
    "reduce_sum square integer_pow": "mse_loss huber_loss",
    "tanh erf erfc": "gelu",
}

# These have a dtype or a traced function among their parameters, so casting their inputs is not
# enough to narrow them.
_CANNOT_NARROW = words("""
    convert_element_type bitcast_convert_type iota reduce reduce_window select_and_scatter
    scatter scatter-add scatter-mul scatter-min scatter-max custom_linear_solve
    remat2 scan while cond shard_map custom_jvp_call custom_vjp_call pure_callback io_callback
""")


def _by_alias(table: dict[str, str]) -> dict[str, frozenset[str]]:
    """Invert one of the tables above, so that it maps each foreign name to its primitives."""
    return {alias: words(ops) for ops, aliases in table.items() for alias in aliases.split()}


def resolve(white: OpList, black: OpList) -> tuple[frozenset[str], frozenset[str]]:
    """The names of the primitives that the two custom lists stand for."""
    low, high = _expand(white, "custom_white_list"), _expand(black, "custom_black_list")
    if both := sorted(low.keys() & high.keys()):
        op = both[0]
        raise ValueError(
            f"auto_cast: {op} is in both custom_white_list (as {low[op]!r}) and custom_black_list "
            f"(as {high[op]!r}). Keep it in the white list to run it low, or in the black list to "
            "run it in float32. To treat one call differently, put it under full_precision()."
        )
    for op, entry in low.items():
        if parts := _by_alias(_COMPOSITES).get(entry):
            raise ValueError(
                f"auto_cast: custom_white_list cannot single out {entry!r}, which JAX builds from "
                f"{sorted(parts)}. List those to run them low everywhere, or wrap the one call in "
                "an inner auto_cast that lists them."
            )
        if op in _CANNOT_NARROW:
            raise ValueError(
                f"auto_cast: custom_white_list has {entry!r}, whose dtypes are fixed when it is "
                "traced. List the arithmetic around or inside it, or cast its inputs with astype."
            )
    return frozenset(low), frozenset(high)


def _expand(entries: OpList, argument: str) -> dict[str, str]:
    """Map the name of each primitive that a custom list covers to the entry that named it."""
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise ValueError(
            f"auto_cast: {argument} must be a list of op names or JAX primitives, got "
            f"{entries!r}. Try ['exp'], or () for none."
        )
    found = {}
    for entry in entries:
        if isinstance(entry, Primitive):
            found[entry.name] = entry.name
        else:
            found |= dict.fromkeys(_look_up(entry, argument), entry)
    if calls := sorted(CALLS & found.keys()):
        raise ValueError(
            f"auto_cast: {argument} has {calls[0]!r}, which is a call and not an op. List the ops "
            "inside it, or put the call under full_precision()."
        )
    return found


def _look_up(entry: object, argument: str) -> frozenset[str]:
    """The primitives that one name stands for. Raise with a suggestion if the name is unknown."""
    jax_names = {p.name for p in vars(primitives).values() if isinstance(p, Primitive)}
    jax_names |= WHITE | BLACK | ARITHMETIC | EXACT | _CANNOT_NARROW
    known = {name: frozenset([name]) for name in jax_names}
    known |= _by_alias(_SYNONYMS) | _by_alias(_COMPOSITES)
    if isinstance(entry, str) and entry in known:
        return known[entry]
    close = difflib.get_close_matches(str(getattr(entry, "__name__", entry)), known, n=1)
    raise ValueError(
        f"auto_cast: {argument} has the unknown op {entry!r}. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + "Give a JAX primitive, such as jax.lax.exp_p, or one of these names:\n"
        + textwrap.fill(", ".join(sorted(known)), 100)
    )
