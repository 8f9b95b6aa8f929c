"""Trace a call whose arguments and results are any pytrees.

If the function changes an argument in place, as an NNX module does, the change is traced as an
extra output, and is applied to the caller's object afterwards.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import DictKey, GetAttrKey, SequenceKey, keystr

from optx._base.boxes import is_nnx_box, loaded
from optx._base.jaxprs import AnyJaxpr
from optx.amp._cast.policy import HALVES
from optx.amp._cast.program import castable

_REMEDY = (
    "Return the new state instead. For Flax NNX, pass the state from nnx.split, call nnx.merge "
    "inside the function, return nnx.state(model), and give that to nnx.update."
)


class Call(NamedTuple):
    """A function and its arguments. The function is a pytree too, since it may be a module."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Traced(NamedTuple):
    """A traced call."""

    jaxpr: AnyJaxpr
    inputs: list[Any]
    # Builds the function's result from the jaxpr's outputs, and updates any mutated arguments.
    finish: Callable[[Sequence[Any]], Any]


def is_float(x: Any) -> bool:
    """Whether `x` is an array that JAX takes as float32 or half precision."""
    if not isinstance(x, jax.Array | np.ndarray) or not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    return castable(jax.typeof(x)) is not None


def trace(
    call: Call, dtype: np.dtype | None = None, *, on: Callable[[Any], bool] = is_float
) -> Traced:
    """Trace `call` with respect to the leaves for which `on` is true.

    Those leaves are traced in `dtype`, if it is given. All other leaves reach the function as they
    are.
    """
    leaves, structure = jax.tree.flatten(call)
    chosen = [i for i, x in enumerate(leaves) if on(x) or type(x) is jax.ShapeDtypeStruct]
    output_layout: dict[str, Any] = {}  # `flat_fn` fills this in, and `finish` reads it.

    def flat_fn(*inputs: Any) -> list[Any]:
        before = _replaced(leaves, chosen, inputs)
        copy = jax.tree.unflatten(structure, before)
        result = _checked_call(copy)
        after, new_structure = jax.tree.flatten(copy)
        changed = [i for i, (x, y) in enumerate(zip(before, after, strict=False)) if x is not y]
        if new_structure != structure:
            _refuse("added or removed entries of its arguments, or changed a static field")
        outputs, tree = jax.tree.flatten((result, {i: after[i] for i in changed}))
        arrays = [i for i, y in enumerate(outputs) if isinstance(y, Tracer)]
        output_layout.update(
            tree=tree, arrays=arrays, rest=_replaced(outputs, arrays, [0] * len(arrays))
        )
        return [outputs[i] for i in arrays]

    def finish(outputs: Sequence[Any]) -> Any:
        # A literal or a NumPy argument may come straight through the jaxpr.
        outputs = [y if isinstance(y, jax.Array) else jnp.asarray(y) for y in outputs]
        filled = _replaced(output_layout["rest"], output_layout["arrays"], outputs)
        result, changed = jax.tree.unflatten(output_layout["tree"], filled)
        if changed:
            _write_back(call, changed)
        return result

    inputs = [leaves[i] for i in chosen]
    types = [x if dtype is None else jax.typeof(x).update(dtype=dtype) for x in inputs]
    return Traced(jax.make_jaxpr(flat_fn)(*types), inputs, finish)


def _replaced(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """A copy of `items`, with the entries at `positions` replaced by those of `new`."""
    return list((dict(enumerate(items)) | dict(zip(positions, new, strict=True))).values())


def _checked_call(call: Call) -> Any:
    """Make the call. Raise if it stores a tracer on a non-pytree object, where it would leak."""
    objects = [x for x in jax.tree.leaves(call) if not isinstance(x, jax.Array | type)]
    attributes = [(x, dict(vars(x))) for x in objects if hasattr(x, "__dict__")]
    try:
        result = call.fn(*call.args, **call.kwargs)
    except loaded("flax.errors", "TraceContextError") as error:
        error.add_note(
            "auto_cast traces its function, which therefore cannot change a module that it closes "
            "over. Pass the module as an argument."
        )
        raise
    for x, old in attributes:
        for name, value in vars(x).items():
            if isinstance(value, Tracer) and value is not old.get(name):
                vars(x).clear()
                vars(x).update(old)
                _refuse(f"set .{name} on a {type(x).__name__}, which is not a pytree")
    return result


def _write_back(call: Call, changed: dict[int, Any]) -> None:
    """Apply to the caller's containers the changes that the function made to their copies.

    `changed` maps the position of each changed leaf of `call` to its new value.
    """
    entries = jax.tree.leaves_with_path(call)
    slots = []
    for i, new in changed.items():
        path, old = entries[i]
        parent = _parent(call, path)
        if parent is None or any(
            x is old and other != path and other[-1] == path[-1] and _parent(call, other) is parent
            for other, x in entries
        ):
            _refuse(f"changed {keystr(path)[1:]}, which is shared or cannot be reached by its path")
        widened = is_float(old) and is_float(new) and old.dtype in HALVES
        slots.append((parent, path[-1], new.astype(old.dtype) if widened else new))
    for parent, key, new in slots:
        if is_nnx_box(parent):  # The variable's hooks ran during the trace, and must not run again.
            parent.set_raw_value(new)
        elif isinstance(key, GetAttrKey):
            setattr(parent, key.name, new)
        else:
            parent[_index(key)] = new


def _parent(tree: Any, path: Sequence[Any]) -> Any:
    """The container that holds the leaf at `path`, or None if the path cannot be followed."""
    if not all(isinstance(key, GetAttrKey | DictKey | SequenceKey) for key in path):
        return None
    try:
        for key in path[:-1]:
            tree = getattr(tree, key.name) if isinstance(key, GetAttrKey) else tree[_index(key)]
    except (AttributeError, LookupError, TypeError):
        return None
    return tree


def _index(key: Any) -> Any:
    return key.key if isinstance(key, DictKey) else key.idx


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"auto_cast: the function {what}, and the change cannot be kept. {_REMEDY}")
