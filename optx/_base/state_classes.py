"""What a class of optimizer state declares about itself, where it is defined.

Several functions are given a state without its transform. They ask `facts.facts_of` about each
class in it, and so never guess from a name.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)
Hook = Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class Facts:
    """The facts about one class. A string is the name of a field, unless its comment differs."""

    # Classes of one kind mean the same by fields of the same name. It is "" for an unknown class.
    kind: str = ""
    # A new name for each field that means something else than in the other classes of its kind.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)

    averages: tuple[str, ...] = ()  # Trees like the parameters, which may be rounded at random.
    mirrors: tuple[str, ...] = ()  # Other trees like the parameters, which need all their digits.
    squares: tuple[str, ...] = ()  # What divides a step, as an average of squared gradients does.
    step_sizes: str | None = None  # What multiplies a step, entry by entry.
    inner: tuple[str, ...] = ()  # The states of the stages that this one holds.
    groups: str | None = None  # A dict of such states, by label.
    count: str | None = None  # The number of updates so far.
    window: str | None = None  # This is zero unless micro-batches wait in the averages.
    spare: tuple[str, ...] = ()  # What a run can go on without.
    settings: tuple[str, ...] = ()  # Copies of the transform's arguments.
    defines_rule: str | None = None  # The setting that makes it another rule if it differs.
    schedules: str | None = None  # A dict with a key for each setting that follows a schedule.
    factor: str | None = None  # The number by which its stage multiplied the last update.
    # For a field whose layout depends on an argument of the transform, the name of that argument.
    set_by: Mapping[str, str] = dataclasses.field(default_factory=dict)

    gate: str | None = None  # What to call its stage, if that has a say in the verdict.
    is_array: bool = False  # Whether it is one array of a state, stored as several.
    by_blocks: bool = False  # Whether its stage reduces the gradients over `Blocks`.
    only_schedules_count: bool = False  # Whether nothing but a schedule reads the count.
    is_schedule: bool = False  # Whether a schedule is sure to read the count.
    is_transparent: bool = False  # Whether its stage hands on every gradient as it came.
    # Whether its stage, which is another library's, makes no update on some calls.
    holds_back: bool = False
    is_strict: bool = False  # Whether its stage refuses extra arguments that it has no use for.

    # Each of the rest is the class's method of the same name, if it has one.
    own_leaves: Hook = None  # Bools like the state, true where workers differ. None if none can.
    explain_skip: Hook = None  # `(record, so_far)` gives `so_far`, improved by what a gate knows.
    concern: Hook = None  # `(record)` gives a sentence on a harm that no skip shows, or None.
    progress: Hook = None  # A sentence on the updates that the micro-batches have made.
    emptied: Hook = None  # `(after, flag)` drops the micro-batches that a failed step used up.
    settled: Hook = None  # `(fresh)` makes the fields agree after a conversion.


OURS: dict[type, Facts] = {}
BY_NAME: dict[str, type] = {}
_HOOKS = [field.name for field in dataclasses.fields(Facts) if field.type == Hook]


def state_class(**facts: Any) -> Callable[[Class], Class]:
    """Declare a NamedTuple that users save, with its `Facts`. Its name and its fields are fixed."""

    def declare(cls: Class) -> Class:
        methods = {name: getattr(cls, name) for name in _HOOKS if hasattr(cls, name)}
        OURS[cls] = dataclasses.replace(Facts(cls.__name__), **facts, **methods)
        BY_NAME[cls.__name__] = cls
        cls.__reduce__ = _pickled  # pyright: ignore[reportAttributeAccessIssue]
        return cls

    return declare


def _pickled(state: Any) -> tuple[Any, ...]:
    """A pickle holds the name of the class, and not the module that defines it."""
    if type(state) not in OURS:
        return type(state), tuple(state)
    return unpickled, (type(state).__name__, *state)


def unpickled(name: str, *fields: Any) -> Any:
    return named(name)(*fields)


def named(name: str) -> type:
    if name not in BY_NAME:
        raise AttributeError(
            f"optx has no state class named {name!r}. If you are loading a pickle, it was saved by "
            "a newer release, or it holds something other than optimizer state."
        )
    return BY_NAME[name]


unpickled.__module__ = "optx.states"
