"""Compare the state that `update` is given with the one that `init` would make, leaf by leaf.

Without this a wrong shape would broadcast, and a wrong dtype would round, both in silence. Stages
rely on this check, and do not repeat it.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from optx._base.boxes import contents, is_box, leaf_key, unboxed
from optx._base.fields import fields_of, outer_states
from optx._base.trees import Path, Tree, children, is_record, is_trainable

Type = tuple[tuple[int, ...], Any]  # A shape and a dtype.

CONVERT = (
    "To go on from the state of another transform, call optx.convert_state(state, tx, params). "
    "Otherwise use the state that this transform's init(params) returned."
)
_ORDER = (
    "The order is tx.update(grads, state, params), with the state that this tx's init(params) "
    "returned. Restore a checkpoint into that structure."
)

_CHECKING = jax.make_user_context(default_value=False)
# These two caches are not attributes of the transforms, which must still pickle after use. The
# first has the types of the arguments that each transform last accepted. The second has the types
# of the state that each foreign stage's `init` returned, for each tree of parameters.
_LAST_ACCEPTED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_FOREIGN_STATE_TYPES: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Initializes(Protocol):
    """What the check needs of a transform."""

    def first_state(self, params: Tree, version_1: bool = False) -> Any: ...


class _Misfit(NamedTuple):
    """A place where a state differs from the one that `init` would make."""

    path: Path
    found: Any
    expected: Any
    setting: str | None  # The argument of the transform that decides the layout here.


class _Absent:
    """Stands for a key that only one of the two trees has."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Remembered:
    """Stands for the state of another library's stage while a state is being checked.

    Only its leaves are compared, since `init` may have seen boxes that `update` does not.
    """

    state: Any
    is_known: bool = dataclasses.field(metadata={"static": True})


def state_error(
    call: str, transform: Initializes, state: Any, params: Tree, *, from_gradients: bool = False
) -> Exception | None:
    """The error to raise if `state` does not fit `params`, or None if it fits.

    With `from_gradients`, `update` got no parameters, and `params` has the gradients instead.
    """
    leaves, structure = jax.tree.flatten((state, params))
    signature = structure, list(map(_type_of, leaves)), from_gradients
    if signature == _LAST_ACCEPTED.get(transform):  # Eager steps need not trace `init` each time.
        return None

    def first_misfit(version_1: bool) -> _Misfit | None:
        expected = _expected(functools.partial(transform.first_state, version_1=version_1), params)
        found = _misfits((), state, expected, None)
        return next((m for m in found if not (from_gradients and _differ_only_in_width(m))), None)

    if (misfit := first_misfit(False)) and first_misfit(True):
        return _error(call, misfit, from_gradients)
    _LAST_ACCEPTED[transform] = signature
    return None


def remembered_init(stage: object, init: Callable[[Tree], Any], params: Tree) -> Any:
    """`init(params)` of another library's stage, whose types are remembered for the check.

    The check cannot call such an `init` again, since it may have side effects or need real arrays.
    """
    key = tuple((leaf_key(path), _type_of(x)) for path, x in jax.tree.leaves_with_path(params))
    known = _FOREIGN_STATE_TYPES.setdefault(stage, {})
    if _CHECKING.value:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), known.get(key))
        return Remembered(zeros, key in known)
    state = init(params)
    known[key] = jax.tree.map(lambda x: jax.ShapeDtypeStruct(*_type_of(x)), state)
    return state


def _expected(first_state: Callable[[Tree], Any], params: Tree) -> Any:
    """The state that `init` would make, as shapes and dtypes alone if that is possible."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(*_type_of(x)), params)
    with _CHECKING(True):
        try:
            return jax.eval_shape(first_state, shapes)
        except (jax.errors.JAXTypeError, AttributeError):
            # A function that gives labels or a mask has read more than shapes and dtypes.
            return first_state(params)


def _foreign_misfits(path: Path, found: Any, remembered: Remembered) -> Iterator[_Misfit]:
    if not remembered.is_known:
        return
    leaves, types = jax.tree.leaves_with_path(found), [*map(_type_of, jax.tree.leaves(remembered))]
    if len(leaves) != len(types):
        yield _Misfit(path, f"a tree of {len(leaves)} arrays", f"{len(types)}", None)
        return
    for (inner, leaf), expected in zip(leaves, types, strict=True):
        # A scalar may be a hyperparameter, which users set by hand to a number of any kind.
        if expected[0] and _type_of(leaf) != expected:
            yield _Misfit((*path, *inner), leaf, jax.ShapeDtypeStruct(*expected), None)


def _misfits(path: Path, found: Any, expected: Any, setting: str | None) -> Iterator[_Misfit]:
    """Each place under `path` where the state `found` differs from the state `expected`."""
    if isinstance(expected, Remembered):
        yield from _foreign_misfits(path, found, expected)
        return
    if is_record(expected) and is_box(found) and type(contents(found)) is type(expected):
        # Release 0.1 kept both arrays of an int8 moment in one box, and now each has a box.
        found, expected = contents(found), unboxed(expected)
    have, want = children(found), children(expected)
    if have is None and want is None:
        (shape, dtype), weak = _type_of(found), _is_weak(found)
        if shape != expected.shape or not (weak or dtype == expected.dtype):
            yield _Misfit(path, found, expected, setting)
    elif have is None or want is None or not _same_container(found, expected):
        yield _Misfit(path, found, expected, setting)
    elif have.keys() == want.keys() and list(have) != list(want):
        orders = (f"in the order {jax.tree_util.keystr(tuple(keys))}" for keys in (have, want))
        yield _Misfit(path, next(orders), next(orders), None)
    else:
        settings = fields_of(expected).set_by
        for key in want | have:
            cause = settings.get(getattr(key, "name", ""), setting)
            if key in have and key in want:
                yield from _misfits((*path, key), have[key], want[key], cause)
            else:
                yield _Misfit((*path, key), have.get(key, _Absent), want.get(key, _Absent), cause)


def _same_container(found: Any, expected: Any) -> bool:
    # Users of optax pass None or () as the state of a stage that has none.
    stateless = is_record(expected) and not expected and not jax.tree.leaves(found)
    return stateless or isinstance(found, type(expected))


def _type_of(x: Any) -> Type:
    if hasattr(x, "dtype") or isinstance(x, int | float | complex):
        return getattr(x, "shape", ()), jax.dtypes.result_type(x)
    return (), type(x)


def _is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, or came from one. It takes the dtype of what it meets."""
    return type(x) in (int, float, complex) or getattr(x, "weak_type", False)


def _differ_only_in_width(misfit: _Misfit) -> bool:
    """Whether two arrays differ only in being float32, float64 or complex.

    That is no error without the parameters, since the gradients do not show their dtype.
    """
    pair = misfit.found, misfit.expected
    wide = all(is_trainable(x) and jnp.result_type(x).itemsize >= 4 for x in pair)
    return wide and _type_of(misfit.found)[0] == misfit.expected.shape


def _error(call: str, misfit: _Misfit, from_gradients: bool) -> Exception:
    path, found, expected, setting = misfit
    if not path and (is_record(expected) or is_record(found)):
        return TypeError(
            f"{call}: got a {type(found).__name__} that is not this transform's state. "
            + (CONVERT if outer_states(found) else _ORDER)
        )
    source = "the gradients, since update got params=None" if from_gradients else "the parameters"
    (shape, _), (wanted, _) = _type_of(found), _type_of(expected)
    if shape and hasattr(expected, "dtype") and shape[1:] == wanted:
        remedy = (
            "If this is the state of several workers, with a worker axis, step it with "
            "data_parallel. If it is a batch of states, step it under vmap."
        )
    else:
        remedy = (
            f"It was made for another tree or with another {setting or 'transform'}, or was "
            f"changed since. {CONVERT}"
        )
    kind = TypeError if is_record(found) and is_record(expected) else ValueError
    return kind(
        f"{call}: state{jax.tree_util.keystr(path)} is {_describe(found)}, where init would give "
        f"{_describe(expected)} for {source}. {remedy}"
    )


def _describe(node: Any) -> str:
    if node is _Absent or node is None:
        return "nothing"
    if isinstance(node, str):
        return node
    shape, dtype = _type_of(node)
    return f"a {dtype.__name__}" if isinstance(dtype, type) else f"{dtype}{list(shape)}"
