"""Store named fields of any optimizer's state in fewer bits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import NamedSharding
from jax.tree_util import DictKey, GetAttrKey

from optx._base.boxes import boxed_like
from optx._base.conversion import Conversion
from optx._base.fields import fields_of, is_known
from optx._base.numerics import cast, increment, keep, scalar_dtype, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, find, is_record, is_trainable, leaf_name, names
from optx._core.context import Context
from optx._core.entry import as_stage, transformation
from optx._core.flow import Flow
from optx._core.protocol import GradientTransformation, Transform
from optx._core.stage import Stage, Wrapper
from optx._core.state_check import CONVERT, Remembered
from optx._core.traits import Passes, Placement
from optx._storage.moments import (
    COMPACT,
    FORMATS,
    WIDE,
    Format,
    Stored,
    format_for,
    format_named,
    format_of,
    load,
    nearest,
)
from optx._storage.noise import noise, seeds
from optx._storage.slots import Slot, by_key, slots, with_nodes

_NEEDS_DIGITS = (
    "needs all its digits, as a copy of the weights does, or a moment of centered RMSprop. That "
    "takes the root of nu - mu**2, and rounding could make that negative"
)


@state_class(
    Conversion(spare=("roundings",)), inner=("inner",), set_by={"inner": "transform or format"}
)
class CompactState(NamedTuple):
    """The state of `compact`. `inner` has the chosen fields in their compact formats."""

    roundings: jax.Array  # The steps so far, which seed the noise.
    inner: Any


def compact(inner: Transform, **fields: Any) -> GradientTransformation:
    """Store some fields of any optimizer's state in bfloat16 or int8, to save memory.

    On each step, `inner` gets those fields in float32, so it computes the update at full precision.
    The new values are then rounded stochastically, which has no bias. There is one exception, since
    an optimizer may divide by a field: in an int8 block with no negative value, a positive value is
    never stored as zero or near it.

    Only running averages can be rounded. A field that copies the parameters, such as the `z` of a
    schedule-free optimizer, needs all its digits. Naming such a field is an error for the
    optimizers of optx and optax. For a state class of your own, optx cannot check this.

    Args:
        inner: A transform of optx, of optax, or your own.
        **fields: "bfloat16" or "int8" for each field to store, as in `mu="int8"`. A field is found
            by its name at any depth of the state. With "int8", a leaf of fewer than 4096 entries
            stays as it is.

    Returns:
        A transform that steps as `inner` does, with a smaller state.

    Examples:
        >>> tx = optx.compact(optx.sgd(0.1, momentum=0.9), trace="int8")
        >>> state = tx.init(jnp.ones((64, 64)))
        >>> state.inner.trace.codes.dtype.name, state.inner.trace.scale.shape
        ('int8', (64, 1))
    """
    stage = as_stage("compact", "inner", inner)
    if not fields:
        raise TypeError("compact: name a field to store. Try compact(optax.lion(1e-4), mu='int8').")
    formats = {k: format_named("compact", k, x, COMPACT).name for k, x in fields.items()}
    return transformation(_Compact(stage, formats))


class _Compact(Wrapper):
    name = "compact"
    state_type = CompactState
    placement = Placement(Passes.ALL)

    def __init__(self, inner: Stage, formats: dict[str, str]) -> None:
        self.children, self.formats = (inner,), formats

    def init(self, params: Tree, frozen: frozenset[Path]) -> CompactState:
        shardings = {key: _mesh_sharding(x) for key, x in by_key(params).items()}

        def first(params: Tree) -> Any:
            state, arrays = self.inner.init(params, frozen), by_key(params)
            found = slots(state, params)
            if arrays and all(foreign.is_known for foreign in find(state, Remembered)):
                self._check_fields(found)
            nodes = []
            for slot in found:
                node, key = slot.node, slot.param
                if key in arrays and shardings[key] and slot.array.shape == np.shape(arrays[key]):
                    # Outside jit, `zeros_like` would have taken its parameter's sharding.
                    placed = jax.lax.with_sharding_constraint(slot.array, shardings[key])
                    node = boxed_like(node, [placed, *jax.tree.leaves(node)[1:]])
                if (stored := self._format(slot)) is not WIDE:
                    (value,) = jax.tree.leaves(node)
                    node = stored.in_boxes(node, nearest(value, stored.zeros(value, signed=True)))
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
        chosen = {i: slot for i, slot in enumerate(found) if self._format(slot) is not WIDE}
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

    def _format(self, slot: Slot) -> Format:
        """The format to store a slot in. If several named fields hold it, the innermost decides."""
        asked = [self.formats[name] for name in _fields_around(slot) if name in self.formats]
        if not (asked and _is_average(slot)):
            return WIDE
        return format_for(FORMATS[asked[-1]], np.shape(slot.array))

    def _check_fields(self, found: list[Slot]) -> None:
        """Refuse a named field that the state lacks, or that cannot be rounded."""
        averages = list(filter(_is_average, found))
        known = {name for slot in averages for name in _fields_around(slot)}
        # A field holds no array if the tree is empty, or if all its leaves are in other groups.
        records = (node for slot in found for node in slot.holders if is_record(node))
        is_empty = lambda field: field is not None and not jax.tree.leaves(field)
        known |= {k for node in records for k, x in node._asdict().items() if is_empty(x)}
        exact = {
            _fields_around(s)[-1:] for s in found if s.param is not None and not _is_average(s)
        }
        for name in sorted(self.formats):
            fields = sorted({name for slot in averages for name in _fields_around(slot)[-1:]})
            hint = " For smaller masters, use master_weights(extra_bits=8)." * (name == "master")
            if (name,) in exact or name not in known:
                fault = f"inner's state has no field named {name!r} that can be rounded"
                fault = f"{name!r} {_NEEDS_DIGITS}" if (name,) in exact else fault
                raise ValueError(f"compact: {fault}. Its running averages are {fields}.{hint}")
        for slot in averages:
            if self.formats.keys().isdisjoint(_fields_around(slot)):
                continue
            if jnp.iscomplexobj(slot.array):
                raise ValueError(
                    f"compact: state{leaf_name(slot.path)} is complex, for which there is no "
                    "compact format. Send complex leaves to another group with partition."
                )
            if slot.array.dtype.itemsize < 4:
                raise ValueError(
                    f"compact: inner stores state{leaf_name(slot.path)} in {slot.array.dtype} "
                    "already. Leave out its state_dtype or mu_dtype, or the other compact."
                )

    def _check_format(self, slot: Slot) -> None:
        if (found := format_of(slot.stored)) is not self._format(slot):
            raise ValueError(
                f"compact: state.inner{leaf_name(slot.path)} is stored in {found.name}, where init "
                f"would give {self._format(slot).name}. {CONVERT}"
            )


def _fields_around(slot: Slot) -> tuple[str, ...]:
    """The names of the fields that hold a slot, from the outermost to the innermost."""
    return names(tuple(key for key in slot.fields if isinstance(key, DictKey | GetAttrKey)))


def _is_average(slot: Slot) -> bool:
    """Whether a slot may be rounded. In an unknown class, any floating array may be.

    The exception is a scalar that belongs to no parameter, such as a hyperparameter.
    """
    owner, depth = slot.owner
    if not (is_trainable(slot.array) or fields_of(slot.stored).is_array):
        return False
    if is_known(owner):
        return slot.path[depth].name in fields_of(owner).averages
    return slot.param is not None or np.ndim(slot.array) > 0


def _mesh_sharding(x: Any) -> NamedSharding | None:
    """The sharding of a concrete array on an automatic mesh, or None.

    On an explicit mesh this is not needed, since the array's type carries the sharding.
    """
    sharding = None if isinstance(x, Tracer) else getattr(x, "sharding", None)
    is_automatic = isinstance(sharding, NamedSharding) and not sharding.mesh.explicit_axes
    return sharding if is_automatic else None


def _loaded(slot: Slot, dtype: Any) -> Any:
    """A slot's value in the dtype and the box that `inner` gave it."""
    box = slot.node[0] if fields_of(slot.node).is_array else slot.node
    return boxed_like(box, cast(load(slot.stored), dtype))


@jax.jit
def _stored(value: jax.Array, old: Stored, seed: Any, ok: jax.Array | None) -> Stored:
    if value.dtype != jnp.float32:  # A finite float64 must not be stored as an inf.
        value = jnp.where(jnp.isinf(value), value, jnp.clip(value, -3e38, 3e38))
    return format_of(old).store(cast(value, jnp.float32), old, noise(value.shape, seed)[0], ok)
