"""Declare a class of optimizer state: what its fields hold, and the name that a pickle stores.

Several functions, such as `convert_state` and `compact`, are given a state without its transform.
They ask `fields.fields_of` about each class in that state, and so never guess from a field's name.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from optx._base.conversion import DECLARED, Conversion

Class = TypeVar("Class", bound=type)


@dataclasses.dataclass(frozen=True)
class Fields:
    """What the fields of one class of state hold. Each string is the name of a field.

    Attributes:
        count: The number of updates so far.
        averages: Trees like the parameters that hold running averages or sums. Stochastic rounding
            does them no harm, so they may be stored in few bits.
        mirrors: Other trees like the parameters. They need all their digits.
        squares: Those among `averages` and `mirrors` that are never negative and divide the step,
            as Adam's second moment does.
        inner: The states of the stages that a wrapper holds.
        groups: A dict of such states, by the label of their group.
        window: A number that is zero unless micro-batches are waiting in `averages`.
        set_by: For each field whose layout depends on an argument of the transform, the name of
            that argument. The error for a state that does not fit quotes it.
        is_array: Whether the whole class stands for one array, as an int8 moment's two arrays do.
        is_dealt: Whether each array is a stack of matrices that is sharded along its first axis.
    """

    count: str | None = None
    averages: tuple[str, ...] = ()
    mirrors: tuple[str, ...] = ()
    squares: tuple[str, ...] = ()
    inner: tuple[str, ...] = ()
    groups: str | None = None
    window: str | None = None
    set_by: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_array: bool = False
    is_dealt: bool = False

    def __post_init__(self) -> None:
        for name in sorted(set(self.squares) - {*self.averages, *self.mirrors}):
            raise ValueError(f"state_class: {name!r} is in squares, so list it in averages too.")


OURS: dict[type, Fields] = {}
BY_NAME: dict[str, type] = {}


def state_class(conversion: Conversion | None = None, **fields: Any) -> Callable[[Class], Class]:
    """Declare a NamedTuple that users save. Once released, its name and its fields are fixed.

    Args:
        conversion: Any special rules that `convert_state` must follow for this class.
        **fields: The attributes of `Fields`.
    """

    def declare(cls: Class) -> Class:
        OURS[cls], DECLARED[cls] = Fields(**fields), conversion or Conversion()
        BY_NAME[cls.__name__] = cls
        cls.__reduce__ = _pickled  # pyright: ignore[reportAttributeAccessIssue]
        return cls

    return declare


def _pickled(state: Any) -> tuple[Any, ...]:
    """Make a pickle hold only the name of the class, so that the class may move between modules."""
    if type(state) not in OURS:
        return type(state), tuple(state)
    return unpickled, (type(state).__name__, *state)


def unpickled(name: str, *fields: Any) -> Any:
    """Rebuild a state from what `_pickled` stored."""
    return named(name)(*fields)


def named(name: str) -> type:
    """The state class with this name."""
    if name not in BY_NAME:
        raise AttributeError(
            f"optx has no state class named {name!r}. If you are loading a pickle, it was saved by "
            "a newer release, or it holds something other than optimizer state."
        )
    return BY_NAME[name]


unpickled.__module__ = "optx.states"
