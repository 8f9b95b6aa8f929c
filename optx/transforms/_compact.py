"""Store named fields of any optimizer's state in fewer bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding
from jax.tree_util import DictKey, GetAttrKey

from optx._base.boxes import boxed_like
from optx._base.numerics import cast, increment, keep, scalar_dtype, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, find, is_trainable, leaf_name, names
from optx._core.entry import as_stage, transformation
from optx._core.gate import Gate
from optx._core.protocol import (
    Context,
    Flow,
    GradientTransformation,
    Passes,
    Placement,
    Stage,
    Transform,
)
from optx._core.record import SkipRecord
from optx._core.state_check import CONVERT, Remembered
from optx._storage.masters import MasterState
from optx._storage.moments import (
    Stored,
    format_for,
    format_name,
    format_of,
    in_boxes,
    load,
    nearest,
    store,
)
from optx._storage.noise import noise, seeds
from optx._storage.slots import Slot, by_key, slots, with_nodes


@state_class(inner="transform or format")
class CompactState(NamedTuple):
    roundings: jax.Array  # The steps so far, which seed the noise.
    inner: Any


def compact(inner: Transform, **fields: Any) -> GradientTransformation:
    """Keep the named fields of `inner`'s state in bfloat16 or int8.

    On each step `inner` gets those fields in float32, and what it returns is rounded without bias.
    So the update is computed from the unrounded values. In a block with no negative value, a
    positive one is never stored as zero or near it, since the optimizer may divide by it.

    Name only running averages. A field that copies the parameters, such as the `z` of a
    schedule-free optimizer, needs all its digits.

    Args:
        inner: Any transform: ours, optax's or your own.
        **fields: "bfloat16" or "int8" for each field, which is found by its name at any depth. With
            "int8", a leaf of fewer than 4096 elements stays as it is.

    Examples:
        >>> tx = optx.compact(optx.sgd(0.1, momentum=0.9), trace="int8")
        >>> state = tx.init(jnp.ones((64, 64)))
        >>> state.inner.trace.codes.dtype.name, state.inner.trace.scale.shape
        ('int8', (64, 1))
    """
    stage = as_stage("compact", "inner", inner)
    if not fields:
        raise TypeError("compact: name a field to store. Try compact(optax.lion(1e-4), mu='int8').")
    formats = {k: format_name("compact", k, x, ("bfloat16", "int8")) for k, x in fields.items()}
    return transformation(_Compact(stage, formats))


class _Compact(Stage):
    name = "compact"
    state_type = CompactState
    placement = Placement(Passes.ALL)

    def __init__(self, inner: Stage, formats: dict[str, str]) -> None:
        self.inner, self.formats, self.children = inner, formats, (inner,)
        # The guard reads these itself, and a rounded master would no longer match its parameter.
        gates = (held.state_type for held in inner.walk() if isinstance(held, Gate))
        self.exact = (MasterState, SkipRecord, *gates)

    def init(self, params: Tree, frozen: frozenset[Path]) -> CompactState:
        shardings = {key: _mesh_sharding(x) for key, x in by_key(params).items()}

        def first(params: Tree) -> Any:
            state, arrays = self.inner.init(params, frozen), by_key(params)
            found = slots(state, params)
            if arrays and all(foreign.is_known for foreign in find(state, Remembered)):
                self._check_fields(found)
            nodes = []
            for slot in found:
                node, own = slot.node, slot.param
                if own in arrays and shardings[own] and slot.array.shape == np.shape(arrays[own]):
                    # Outside jit, `zeros_like` would have taken its parameter's sharding.
                    placed = jax.lax.with_sharding_constraint(slot.array, shardings[own])
                    node = boxed_like(node, [placed, *jax.tree.leaves(node)[1:]])
                if name := self._format(slot):
                    node = in_boxes(node, nearest(jax.tree.leaves(node)[0], jnp.dtype(name)))
                nodes.append(node)
            return with_nodes(state, nodes)

        try:
            # In one program, a GPU never holds the float32 state, even if `init` is called eagerly.
            inner = jax.jit(first, keep_unused=True)(params)
        except (jax.errors.JAXTypeError, AttributeError):  # That `init` needs real arrays.
            inner = first(params)
        return CompactState(zero_count(), inner)

    def step(self, flow: Flow, state: CompactState, ctx: Context) -> tuple[Flow, CompactState]:
        found = slots(state.inner, ctx.given)
        chosen = {i: slot for i, slot in enumerate(found) if self._format(slot)}
        for slot in chosen.values():
            self._check_format(slot)
        params, nodes = by_key(ctx.given), [slot.node for slot in found]
        for i, slot in chosen.items():
            like = params if slot.param is None else params.get(slot.param, params)
            nodes[i] = _loaded(slot, scalar_dtype(like))
        flow, new = self.inner.run(flow, with_nodes(state.inner, nodes), ctx)

        nodes = [slot.node for slot in slots(new, ctx.given)]
        values = [jax.tree.leaves(nodes[i])[0] for i in chosen]
        drawn = seeds(values, state.roundings, stream=2, shard_of=ctx.shards.number)
        for i, value, seed in zip(chosen, values, drawn, strict=True):
            nodes[i] = boxed_like(found[i].node, _stored(value, found[i].stored, seed, ctx.ok))
        roundings = keep(ctx.ok, increment(state.roundings), state.roundings)
        return flow, CompactState(roundings, with_nodes(new, nodes))

    def _names(self, slot: Slot) -> tuple[str, ...]:
        """The names of the fields around a slot that could be compact, from the outermost in."""
        is_count = not is_trainable(slot.array) and format_of(slot.stored) != "int8"
        owner = next((node for node in reversed(slot.holders) if hasattr(node, "_fields")), None)
        is_inner = isinstance(owner, MasterState) and names(slot.fields)[-1] != "master"
        if is_count or (isinstance(owner, self.exact) and not is_inner):
            return ()
        return names(tuple(key for key in slot.fields if isinstance(key, DictKey | GetAttrKey)))

    def _asked(self, slot: Slot) -> str | None:
        """The innermost field around a slot that the user has named."""
        return next((name for name in reversed(self._names(slot)) if name in self.formats), None)

    def _format(self, slot: Slot) -> str | None:
        """The format to store a slot in, or None to leave it as `inner` has it."""
        if (field := self._asked(slot)) is None:
            return None
        name = format_for(self.formats[field], np.shape(slot.array))
        return None if name == "float32" else name

    def _check_fields(self, found: list[Slot]) -> None:
        known = {name for slot in found for name in self._names(slot)}
        # A field holds no array if the tree is empty, or if all its leaves are in other groups.
        records = (node for slot in found for node in slot.holders if hasattr(node, "_fields"))
        is_empty = lambda field: field is not None and not jax.tree.leaves(field)
        known |= {k for node in records for k, x in node._asdict().items() if is_empty(x)}
        for name in sorted(self.formats.keys() - known):
            arrays = {self._names(s)[-1] for s in found if self._names(s) and s.param is not None}
            hint = " For smaller masters, use master_weights(extra_bits=8)." * (name == "master")
            raise ValueError(
                f"compact: the state of inner has no field named {name!r} that can be rounded. "
                f"Its fields with an array for each parameter are {sorted(arrays)}.{hint}"
            )
        for slot in filter(self._asked, found):
            if jnp.iscomplexobj(slot.array):
                raise ValueError(
                    f"compact: state{leaf_name(slot.path)} is complex, for which there is no "
                    "compact format. Send complex leaves to another group with partition."
                )
            if any(type(node).__name__ == "ScaleByRStdDevState" for node in slot.holders):
                raise ValueError(
                    "compact: centered RMSprop takes the root of nu - mu**2, and rounding either "
                    "could make that negative. Use centered=False, or leave both in float32."
                )
            if (name := format_of(slot.stored)) != "float32":
                raise ValueError(
                    f"compact: inner stores state{leaf_name(slot.path)} in {name} already. Leave "
                    "out its state_dtype or mu_dtype, or the other compact."
                )

    def _check_format(self, slot: Slot) -> None:
        if format_of(slot.stored) != self._format(slot):
            raise ValueError(
                f"compact: state.inner{leaf_name(slot.path)} is stored in {format_of(slot.stored)}"
                f", where init would give {self._format(slot)}. {CONVERT}"
            )


def _mesh_sharding(x: Any) -> NamedSharding | None:
    """How a real array lies on an automatic mesh. On an explicit one, its type says that."""
    sharding = None if isinstance(x, Tracer) else getattr(x, "sharding", None)
    is_automatic = isinstance(sharding, NamedSharding) and not sharding.mesh.explicit_axes
    return sharding if is_automatic else None


def _loaded(slot: Slot, dtype: Any) -> Any:
    """A slot's value in the dtype and the box that `inner` gave it."""
    return boxed_like(getattr(slot.node, "codes", slot.node), cast(load(slot.stored), dtype))


@jax.jit
def _stored(value: jax.Array, old: Stored, seed: Any, ok: jax.Array | None) -> Stored:
    if value.dtype != jnp.float32:  # A finite float64 must not be stored as an inf.
        value = jnp.where(jnp.isinf(value), value, jnp.clip(value, -3e38, 3e38))
    return store(cast(value, jnp.float32), old, noise(value.shape, seed)[0], ok)
