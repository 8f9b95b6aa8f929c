"""The registry of the classes that optimizer state is made of."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)

BY_NAME: dict[str, type] = {}
_SET_BY: dict[type, dict[str, str]] = {}


def state_class(**set_by: str) -> Callable[[Class], Class]:
    """Declare a class that users save, which makes pickle look for it in `optx.states`.

    The module that defines the class is then free to move. Its name and its fields are not.

    Args:
        **set_by: For a field whose layout depends on an argument of the transform, the name of that
            argument. The error for a state that does not fit its transform mentions it.
    """

    def declare(cls: Class) -> Class:
        cls.__module__ = "optx.states"
        BY_NAME[cls.__name__], _SET_BY[cls] = cls, set_by
        return cls

    return declare


def set_by(cls: type) -> dict[str, str]:
    """The arguments that decide the layout of the fields of `cls`, by field."""
    return _SET_BY.get(cls, {})
