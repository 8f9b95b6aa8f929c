"""Run an optimizer's rule for one leaf over the whole tree.

The code here removes the loss scale, keeps the state on a skipped step, stores the moments in the
format that the user chose, and checks the settings. A rule cannot forget any of that.
"""

import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.boxes import boxed_like
from optx._base.checks import Check, Scalar, Setting
from optx._base.numerics import (
    cast,
    increment,
    keep,
    real_dtype,
    rescaled,
    scalar_dtype,
    wide_dtype,
    zero_count,
)
from optx._base.state_classes import OURS
from optx._base.trees import Path, Tree, refuse_complex
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.stage import Stage
from optx._storage import moments
from optx._storage.moments import FORMATS, WIDE, Stored, format_of, peaks, stored_leaves
from optx._storage.noise import noise, seeds
from optx.transforms._rules.moment import LeafStep, Moment

Coefficients = types.SimpleNamespace  # The scalars that a rule gets, as attributes.


class Rule(Stage):
    """The direction of an optimizer. A subclass sets `state_type` and writes `step_leaf`.

    The state is a NamedTuple that `state_class` has declared, with a field named `count`. Each of
    its `averages` is a moment, which starts at zero.

    `step_leaf(grad, c, **moments)` is a static method that returns one leaf's direction. It gets
    the unscaled gradient, the `Coefficients`, and a `Moment` for each average, by its name.

    The other methods are optional. With `size_after`, the guard can tell from scalars that a step
    stays finite. Without it, the guard checks the rule's results, which costs a pass over the tree.
    """

    step_leaf: Callable[..., jax.Array]

    def __init__(self, name: str, state_dtype: Any = None, **settings: Setting) -> None:
        """`name` is the public function's, for errors, and `state_dtype` is as for `adam`."""
        self.name, check = name, Check(name)
        self.format = moments.format_named(name, "state_dtype", state_dtype, FORMATS.values()).name
        self.settings = {key: check.setting(key, setting) for key, setting in settings.items()}
        self.is_bounded = type(self).size_after is not Stage.size_after
        if self.state_type not in OURS or OURS[self.state_type].count != "count":
            raise TypeError(
                f"{name}: state_type must be a NamedTuple with a field named count, declared with "
                "@state_class(count='count', averages=(...))."
            )

    def value(self, name: str) -> Any:
        """What the user gave for a setting: a Python float or a JAX scalar."""
        return self.settings[name].value

    def zeros(self, params: Tree, *, is_square: bool = False) -> Tree:
        """A fresh moment, in the format that the user chose."""
        if self.format != WIDE.name:
            refuse_complex(f"{self.name} with state_dtype={self.format}", params)
        return moments.zeros(FORMATS[self.format], params, signed=not is_square)

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        """Override this if the state holds more than a count and moments. A moment may be None."""
        fields = OURS[self.state_type]
        zeros = {x: self.zeros(params, is_square=x in fields.squares) for x in fields.averages}
        return self.state_type(count=zero_count(), **zeros)

    def advanced(self, state: Any) -> Any:
        """`state` with its count advanced. Override this if other scalars change on each update."""
        return state._replace(count=increment(state.count))

    def coefficients(self, state: Any, dtype: Any) -> dict[str, Any]:
        """The scalars that `step_leaf` gets as `c`. By default, they are the settings.

        Override this to add what depends on the count, so that it is computed once for all leaves.
        A Python bool stays one, so that the rule can branch on it.

        Args:
            state: The result of `advanced`, whose count is 1 in the first update.
            dtype: The dtype to compute scalars in.
        """
        return {name: setting.value for name, setting in self.settings.items()}

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        fields = OURS[self.state_type]
        trees = {name: getattr(state, name) for name in fields.averages}
        new = self.advanced(state)
        numbers = self.coefficients(new, dtype := scalar_dtype(trees))
        flags = tuple((name, x) for name, x in numbers.items() if isinstance(x, bool))
        numbers = {name: x for name, x in numbers.items() if not isinstance(x, bool)}
        scalars = {name: x for name, x in new._asdict().items() if x is not getattr(state, name)}
        count = scalars.pop("count")
        numbers, scalars = xla.in_one_kernel((numbers, scalars))

        grads, structure = jax.tree.flatten(flow.tree)
        numbers = jax.tree.map(lambda x: cast(x, dtype), numbers)
        factor, numbers = xla.computed_once((flow.factor, numbers), len(grads))
        is_rounded = self.format != WIDE.name
        drawn = seeds(grads, count, 0, ctx.shards.number) if is_rounded else [None] * len(grads)
        columns = {name: stored_leaves(tree) for name, tree in trees.items() if tree is not None}
        static = self.step_leaf, fields.averages, fields.squares, flags
        directions, written = [], []
        for i, (grad, seed) in enumerate(zip(grads, drawn, strict=True)):
            stored = {name: column[i] for name, column in columns.items()}
            direction, stored = _step_leaf(*static, grad, factor, numbers, stored, seed, ctx.ok)
            directions.append(direction)
            written.append(stored)

        scalars["count"] = count
        changes = keep(ctx.ok, scalars, {name: getattr(state, name) for name in scalars})
        changes |= {name: boxed_like(trees[name], [x[name] for x in written]) for name in columns}
        return Flow(structure.unflatten(directions)), state._replace(**changes)


def bias_correction(decay: Scalar, count: jax.Array, dtype: Any) -> jax.Array:
    """1 - decay^count, without the cancellation that costs float32 three digits at 0.999."""
    if isinstance(decay, float):
        log = math.log(decay) if decay else -math.inf
    else:
        log = jnp.log(cast(decay, dtype))
    return -jnp.expm1(cast(count, dtype) * log)


@jax.jit(static_argnums=(0, 1, 2, 3))  # Leaves of one shape are then traced only once.
def _step_leaf(
    rule: Callable[..., jax.Array],
    names: tuple[str, ...],
    squares: tuple[str, ...],
    flags: tuple[tuple[str, bool], ...],
    scaled: jax.Array,
    factor: jax.Array | None,
    numbers: Mapping[str, Any],
    stored: Mapping[str, Stored],
    seed: Any,
    ok: jax.Array | None,
) -> tuple[jax.Array, dict[str, Stored]]:
    """One leaf's direction and its new moments. Its gradient is `factor * scaled`."""
    first: Any = next((stored[name] for name in names if name in stored), scaled)
    storage = format_of(first) if stored else WIDE
    inner_dtype = wide_dtype(jax.tree.leaves(first)[0])
    dtype = inner_dtype if storage is WIDE else wide_dtype(scaled)
    if dtype != inner_dtype:
        # The guard lets float64 values pass whose square is too large for a compact state.
        scaled = jnp.clip(rescaled(scaled, factor, None), -1e19, 1e19).astype(inner_dtype)
        factor = None
    draws = (None, None) if storage is WIDE else noise(scaled.shape, seed)
    has_blocks = storage.bound(first) is not None
    grad_peaks = jnp.abs(rescaled(peaks(scaled), factor, None)) if has_blocks else None
    step = LeafStep(cast(rescaled(scaled, factor, None), inner_dtype), grad_peaks, ok)

    # Neighbouring moments round with different noise, so that their errors are independent.
    handles = {
        name: Moment(name, stored[name], name in squares, step, draws[i % 2])
        for i, name in enumerate(names)
        if name in stored
    }
    numbers = jax.tree.map(lambda x: cast(x, real_dtype(step.grad)), numbers)
    c = Coefficients(**numbers, **dict(flags))
    with jax.numpy_dtype_promotion("standard"):  # A real coefficient may meet a complex leaf.
        direction = rule(step.grad, c, **dict.fromkeys(names) | handles)
    return cast(direction, dtype), {name: moment.stored for name, moment in handles.items()}
