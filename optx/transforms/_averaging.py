"""Running averages of the gradients, in any storage format, as Adam and Muon keep them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.boxes import boxed_like
from optx._base.numerics import cast, rescaled, straight_through, wide_dtype
from optx._base.trees import Tree, refuse_complex, unzip
from optx._core.protocol import Context, Flow, Stage
from optx._storage import moments
from optx._storage.moments import FORMATS, WIDE, Stored, format_of, load, peaks, stored_leaves
from optx._storage.noise import noise, seeds


class Incoming(NamedTuple):
    """One leaf's gradient, with what its averages need in order to be stored."""

    grad: jax.Array  # In the dtype that the averages are computed in.
    peak: jax.Array | None  # The largest magnitude in each block, if the format has blocks.
    bits: tuple[Any, Any]  # Two draws of noise, if the format rounds.
    ok: jax.Array | None


class Averaging(Stage):
    """A stage whose averages are stored in the format that `state_dtype` names."""

    def __init__(self, call: str, state_dtype: Any) -> None:
        self.name = call
        self.format = moments.format_named(call, "state_dtype", state_dtype, FORMATS.values()).name

    def zeros(self, params: Tree, signed: bool) -> Tree:
        if self.format != WIDE.name:
            refuse_complex(f"{self.name} with state_dtype={self.format}", params)
        return moments.zeros(FORMATS[self.format], params, signed)

    def each_leaf(
        self, rule: Any, flow: Flow, trees: Sequence[Tree], count: Any, scalars: Any, ctx: Context
    ) -> list[Tree]:
        """The directions and the new `trees`, from `rule(incoming, scalars, *stored)` on each leaf.

        The rule returns the leaf's direction, and then what to store in each tree that is not None.
        """
        raw, structure = jax.tree.flatten(flow.tree)
        nones = [None] * len(raw)
        drawn = nones if self.format == WIDE.name else seeds(raw, count, 0, ctx.shards.number)
        columns = (nones if tree is None else stored_leaves(tree) for tree in trees)
        rows = zip(raw, drawn, *columns, strict=True)
        factor, scalars = xla.computed_once((flow.factor, scalars), len(raw))
        done = [_step(rule, factor, scalars, ctx.ok, *row) for row in rows]
        directions, *stepped = unzip(raw, done, 1 + len(trees))
        return [structure.unflatten(directions), *map(boxed_like, trees, stepped)]


@jax.jit(static_argnums=0)
def _step(
    rule: Any, factor: Any, scalars: Any, ok: Any, raw: jax.Array, seed: Any, *stored: Stored
) -> tuple[Any, ...]:
    own, inner = format_of(stored[0]), wide_dtype(jax.tree.leaves(stored[0])[0])
    dtype = inner if own is WIDE else wide_dtype(raw)
    if dtype != inner:
        # The guard lets float64 values pass whose square is too large for a compact state.
        raw, factor = jnp.clip(rescaled(raw, factor, None), -1e19, 1e19).astype(inner), None
    bits = (None, None) if own is WIDE else noise(raw.shape, seed)
    peak = None if own.bound(stored[0]) is None else jnp.abs(rescaled(peaks(raw), factor, None))
    incoming = Incoming(cast(rescaled(raw, factor, None), inner), peak, bits, ok)
    direction, *new = rule(incoming, scalars, *stored)
    return cast(direction, dtype), *new


def advance(
    rule: Callable[..., jax.Array], stored: Stored, x: jax.Array, bound: Any, bits: Any, ok: Any
) -> tuple[Stored, jax.Array]:
    """`rule(average, x)` as stored, and decoded again. `bound` is each block's largest `|x|`."""
    own, exact = format_of(stored), rule(load(stored), x)
    if bound is None:
        return (stored := own.store(exact, stored, bits, ok)), load(stored)
    # The rule applied to the bounds gives a bound on the new average.
    stored = own.store(exact, stored, bits, ok, rule(own.bound(stored), bound))
    return stored, straight_through(load(jax.lax.stop_gradient(stored)), exact)
