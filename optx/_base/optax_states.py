"""The facts about the state classes of optax. A class that is not listed here is unknown."""

import dataclasses
from typing import Any

from optx._base.state_classes import Facts


def _moments(*averages: str, count: str | None = "count", **facts: Any) -> Facts:
    return Facts(averages=averages, count=count, **facts)


_SCHEDULE = Facts("ScheduleState", count="count", only_schedules_count=True, is_schedule=True)
_CONDITIONAL = Facts(inner=("inner_state",), holds_back=True)
_INJECTED = Facts(
    "InjectedState",
    inner=("inner_state", "hyperparams_states"),
    count="count",
    settings=("hyperparams",),
    schedules="hyperparams_states",
    only_schedules_count=True,
    is_transparent=True,
)
_LINE_SEARCH = Facts(mirrors=("grad",), spare=("grad",), is_strict=True)
_CENTERED = "mu", "nu"  # The step takes the root of nu - mu**2, which rounding could make negative.
_EXP_AVG = "exp_avg", "exp_avg_sq"

_FACTS = {
    # These are of the same kind as one of ours.
    "EmptyState": Facts(),
    "ScaleByAdamState": _moments("mu", "nu", kind="AdamState", squares=("nu",)),
    "ScaleByAmsgradState": _moments(
        *("mu", "nu", "nu_max"),
        kind="AdamState",
        squares=("nu",),
        renamed={"nu_max": "corrected nu_max"},  # Ours is taken before the bias correction.
    ),
    "TraceState": _moments("trace", count=None),
    **dict.fromkeys(
        ["ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState"], _SCHEDULE
    ),
    # Optimizers.
    "COCOBState": Facts(
        mirrors=("init_particles", "cumulative_gradients", "scale", "subgradients", "reward")
    ),
    "DAdaptAdamWState": _moments(*_EXP_AVG, "grad_sum", squares=("exp_avg_sq",)),
    "DoGState": Facts(mirrors=("init_params",)),
    "DoWGState": Facts(mirrors=("init_params",)),
    "EmaState": _moments("ema"),
    "FactoredState": _moments("v_row", "v_col", "v", squares=("v_row", "v_col", "v")),
    "GaLoreState": Facts(mirrors=("projector",), inner=("base_optimizer_state",), count="count"),
    "MadgradState": _moments("grad_sum_sq", "s", mirrors=("x0",), squares=("grad_sum_sq",)),
    "MechanicState": Facts(mirrors=("x0",), inner=("base_optimizer_state",), count="count"),
    "MomoAdamState": _moments(*_EXP_AVG, squares=("exp_avg_sq",)),
    "MomoState": _moments("exp_avg"),
    "MuonState": _moments("mu", settings=("ns_coeffs",), defines_rule="ns_coeffs"),
    "ProdigyState": _moments(*_EXP_AVG, "grad_sum", mirrors=("params0",), squares=("exp_avg_sq",)),
    "ScaleByAdaDeltaState": _moments("e_g", "e_x", count=None),
    "ScaleByAdanState": _moments("m", "v", "n", "g", count="t", squares=("n",)),
    "ScaleByAdemamixState": _moments("m1", "m2", "nu", squares=("nu",)),
    "ScaleByBeliefState": _moments("mu", "nu", squares=("nu",)),
    "ScaleByDistanceOverGradientsState": Facts(
        mirrors=("max_dist", "grad_sum_of_squares", "init_params")
    ),
    "ScaleByLBFGSState": Facts(
        mirrors=("params", "updates", "diff_params_memory", "diff_updates_memory"), count="count"
    ),
    "ScaleByLionState": _moments("mu"),
    "ScaleByNovogradState": _moments("mu", "nu", squares=("nu",)),
    "ScaleByOptimisticGradientState": _moments("previous_gradient", count=None),
    "ScaleByRStdDevState": Facts(mirrors=_CENTERED),
    "ScaleByRStdDevWithCountState": Facts(mirrors=_CENTERED, count="count", squares=("nu",)),
    "ScaleByRmsState": _moments("nu", count=None, squares=("nu",)),
    "ScaleByRmsWithCountState": _moments("nu", squares=("nu",)),
    "ScaleByRpropState": _moments(
        "step_sizes", "prev_updates", count=None, step_sizes="step_sizes"
    ),
    "ScaleByRssState": _moments("sum_of_squares", count=None, squares=("sum_of_squares",)),
    "ScaleBySM3State": _moments("mu", "nu", count=None, squares=("mu",)),
    "ScaleBySimplifiedAdEMAMixState": _moments("m", "n", count="t", squares=("n",)),
    "ScheduleFreeState": Facts(mirrors=("z",), inner=("base_optimizer_state",), settings=("b1",)),
    "SophiaState": _moments("mu", "nu", inner=("hessian_fn_state",), squares=("nu",)),
    # Wrappers.
    **dict.fromkeys(["InjectHyperparamsState", "InjectStatefulHyperparamsState"], _INJECTED),
    **dict.fromkeys(["ConditionallyMaskState", "ConditionallyTransformState"], _CONDITIONAL),
    "ApplyIfFiniteState": _CONDITIONAL,
    **dict.fromkeys(["MaskedState", "SplitRealAndImaginaryState"], Facts(inner=("inner_state",))),
    "LookaheadState": Facts(inner=("fast_state",), is_transparent=True),
    "MultiStepsState": _moments(
        "acc_grads",
        count="gradient_step",
        inner=("inner_opt_state",),
        window="mini_step",
        only_schedules_count=True,
        holds_back=True,
    ),
    "PartitionState": Facts(groups="inner_states"),
    "SAMState": Facts(mirrors=("cache",), inner=("opt_state", "adv_state"), holds_back=True),
    # Other stages.
    "AddNoiseState": Facts(count="count"),
    "ApplyEvery": _moments("grad_acc", count=None, window="count", holds_back=True),
    **dict.fromkeys(["DifferentiallyPrivateAggregateState", "HutchinsonState"], Facts()),
    **dict.fromkeys(["BacktrackingLinesearchInfo", "ZoomLinesearchInfo"], Facts()),
    **dict.fromkeys(["MonitorState", "SnapshotState"], Facts()),
    "ReduceLROnPlateauState": Facts(factor="scale"),
    "ScaleByBacktrackingLinesearchState": _LINE_SEARCH,
    "ScaleByZoomLinesearchState": _LINE_SEARCH,
    "ZeroNansState": Facts(mirrors=("found_nan",), spare=("found_nan",)),
}


def optax_facts(cls: type) -> Facts | None:
    """The facts about a class that optax itself defines. optax need not be imported for this."""
    facts = _FACTS.get(cls.__name__) if cls.__module__.startswith("optax.") else None
    return facts and dataclasses.replace(facts, kind=facts.kind or cls.__name__)
