"""How some of optax's stages behave. optax does not declare this, so the state's class tells."""

from typing import Any

from optx._base.trees import optax_class_name

_INJECTED = {"InjectHyperparamsState", "InjectStatefulHyperparamsState"}
_LINE_SEARCHES = {"ScaleByBacktrackingLinesearchState", "ScaleByZoomLinesearchState"}
_HOLDING_BACK = {
    "ApplyEvery",
    "ApplyIfFiniteState",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "MultiStepsState",
    "SAMState",
}


def injects_hyperparams(state: Any) -> bool:
    """Whether this is the state of `optax.inject_hyperparams`."""
    return optax_class_name(state) in _INJECTED


def passes_gradients_unchanged(state: Any) -> bool:
    """Whether this is the state of a wrapper that hands on every gradient as it came."""
    return optax_class_name(state) in {*_INJECTED, "LookaheadState"}


def is_line_search(state: Any) -> bool:
    """Whether this is the state of one of optax's line searches."""
    return optax_class_name(state) in _LINE_SEARCHES


def holds_updates_back(state: Any) -> bool:
    """Whether this is the state of a stage that makes no update on some calls."""
    return optax_class_name(state) in _HOLDING_BACK


def last_factor(state: Any) -> Any | None:
    """The number by which the stage multiplied the last update. None if the state lacks it."""
    return state.scale if optax_class_name(state) == "ReduceLROnPlateauState" else None
