"""The rules that `convert_state` follows for a class of state, ours or optax's."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from optx._base.trees import optax_class_name


@dataclasses.dataclass(frozen=True)
class Conversion:
    """How to carry a state of one class over to another transform. Most classes need no rule.

    Attributes:
        kind: The name of another class whose fields mean the same as this one's, if there is one.
        renamed: A new name for each field that means something else than in that other class.
        spare: The fields that may be dropped or reset without harm to the run.
        settings: The fields that copy the transform's arguments. They take the new values.
        defines_rule: The field among `settings` that makes it another algorithm if it differs.
        schedules: The field that has a key for each setting that follows a schedule.
        step_sizes: The field that multiplies the step, entry by entry.
        only_schedules_count: Whether the count of updates is read by nothing but schedules, if any.
        is_schedule: Whether the class exists only for a schedule, so that its count is always read.
        finish: `finish(converted, fresh)` makes the fields of a converted state agree.
        unpack: For a class that keeps several parameters in one array, `unpack(state)` gives a
            state of another class, with a separate array for each parameter, to convert instead.
        pack: In that other class, `pack(converted, fresh)` is the way back.
    """

    kind: str | None = None
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    spare: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    defines_rule: str | None = None
    schedules: str | None = None
    step_sizes: str | None = None
    only_schedules_count: bool = False
    is_schedule: bool = False
    finish: Callable[[Any, Any], Any] | None = None
    unpack: Callable[[Any], Any] | None = None
    pack: Callable[[Any, Any], Any] | None = None


DECLARED: dict[type, Conversion] = {}  # `state_class` enters our classes here.

_NO_RULES = Conversion()
_SCHEDULE = Conversion("ScheduleState", only_schedules_count=True, is_schedule=True)
_INJECTED = Conversion(
    "InjectedState",
    settings=("hyperparams",),
    schedules="hyperparams_states",
    only_schedules_count=True,
)
_OPTAX = {
    "InjectHyperparamsState": _INJECTED,
    "InjectStatefulHyperparamsState": _INJECTED,
    "MultiStepsState": Conversion(only_schedules_count=True),
    "MuonState": Conversion(settings=("ns_coeffs",), defines_rule="ns_coeffs"),
    "ScaleByAdamState": Conversion("AdamState"),
    # optax takes the maximum after the bias correction, and we take it before.
    "ScaleByAmsgradState": Conversion("AdamState", renamed={"nu_max": "corrected nu_max"}),
    "ScaleByBacktrackingLinesearchState": Conversion(spare=("grad",)),
    "ScaleByRpropState": Conversion(step_sizes="step_sizes"),
    "ScaleByScheduleState": _SCHEDULE,
    "ScaleByZoomLinesearchState": Conversion(spare=("grad",)),
    "ScheduleFreeState": Conversion(settings=("b1",)),
    "WeightDecaySchedule": _SCHEDULE,
    "WrappedScheduleState": _SCHEDULE,
    "ZeroNansState": Conversion(spare=("found_nan",)),
}


def conversion_of(node: Any) -> Conversion:
    """The rules for the class of `node`. Most classes get the defaults."""
    return DECLARED.get(type(node)) or _OPTAX.get(optax_class_name(node), _NO_RULES)
