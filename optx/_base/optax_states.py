"""What the fields of optax's state classes hold. A class that is not listed here is unknown."""

from typing import Any

from optx._base.state_classes import Fields


def _moments(*averages: str, count: str | None = "count", **fields: Any) -> Fields:
    return Fields(averages=averages, count=count, **fields)


_COUNTER = Fields(count="count")
_WRAPPER = Fields(inner=("inner_state",))
_INJECTED = Fields(inner=("inner_state", "hyperparams_states"), count="count")
_LINE_SEARCH = Fields(mirrors=("grad",))
_CENTERED = "mu", "nu"  # The step takes the root of nu - mu**2, which rounding could make negative.
_EXP_AVG = "exp_avg", "exp_avg_sq"

OPTAX_FIELDS = {
    # These have a counterpart among our classes.
    "EmptyState": Fields(),
    "ScaleByAdamState": _moments("mu", "nu", squares=("nu",)),
    "ScaleByAmsgradState": _moments("mu", "nu", "nu_max", squares=("nu",)),
    "TraceState": _moments("trace", count=None),
    **dict.fromkeys(
        ["ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState"], _COUNTER
    ),
    # Optimizers.
    "COCOBState": Fields(
        mirrors=("init_particles", "cumulative_gradients", "scale", "subgradients", "reward")
    ),
    "DAdaptAdamWState": _moments(*_EXP_AVG, "grad_sum", squares=("exp_avg_sq",)),
    "DoGState": Fields(mirrors=("init_params",)),
    "DoWGState": Fields(mirrors=("init_params",)),
    "EmaState": _moments("ema"),
    "FactoredState": _moments("v_row", "v_col", "v", squares=("v_row", "v_col", "v")),
    "GaLoreState": Fields(mirrors=("projector",), inner=("base_optimizer_state",), count="count"),
    "MadgradState": _moments("grad_sum_sq", "s", mirrors=("x0",), squares=("grad_sum_sq",)),
    "MechanicState": Fields(mirrors=("x0",), inner=("base_optimizer_state",), count="count"),
    "MomoAdamState": _moments(*_EXP_AVG, squares=("exp_avg_sq",)),
    "MomoState": _moments("exp_avg"),
    "MuonState": _moments("mu"),
    "ProdigyState": _moments(*_EXP_AVG, "grad_sum", mirrors=("params0",), squares=("exp_avg_sq",)),
    "ScaleByAdaDeltaState": _moments("e_g", "e_x", count=None),
    "ScaleByAdanState": _moments("m", "v", "n", "g", count="t", squares=("n",)),
    "ScaleByAdemamixState": _moments("m1", "m2", "nu", squares=("nu",)),
    "ScaleByBeliefState": _moments("mu", "nu", squares=("nu",)),
    "ScaleByDistanceOverGradientsState": Fields(
        mirrors=("max_dist", "grad_sum_of_squares", "init_params")
    ),
    "ScaleByLBFGSState": Fields(
        mirrors=("params", "updates", "diff_params_memory", "diff_updates_memory"), count="count"
    ),
    "ScaleByLionState": _moments("mu"),
    "ScaleByNovogradState": _moments("mu", "nu", squares=("nu",)),
    "ScaleByOptimisticGradientState": _moments("previous_gradient", count=None),
    "ScaleByRStdDevState": Fields(mirrors=_CENTERED),
    "ScaleByRStdDevWithCountState": Fields(mirrors=_CENTERED, count="count", squares=("nu",)),
    "ScaleByRmsState": _moments("nu", count=None, squares=("nu",)),
    "ScaleByRmsWithCountState": _moments("nu", squares=("nu",)),
    "ScaleByRpropState": _moments("step_sizes", "prev_updates", count=None),
    "ScaleByRssState": _moments("sum_of_squares", count=None, squares=("sum_of_squares",)),
    "ScaleBySM3State": _moments("mu", "nu", count=None, squares=("mu",)),
    "ScaleBySimplifiedAdEMAMixState": _moments("m", "n", count="t", squares=("n",)),
    "ScheduleFreeState": Fields(mirrors=("z",), inner=("base_optimizer_state",)),
    "SophiaState": _moments("mu", "nu", inner=("hessian_fn_state",), squares=("nu",)),
    # Wrappers.
    **dict.fromkeys(["InjectHyperparamsState", "InjectStatefulHyperparamsState"], _INJECTED),
    **dict.fromkeys(["ConditionallyMaskState", "ConditionallyTransformState"], _WRAPPER),
    "ApplyIfFiniteState": _WRAPPER,
    **dict.fromkeys(["MaskedState", "SplitRealAndImaginaryState"], _WRAPPER),
    "LookaheadState": Fields(inner=("fast_state",)),
    "MultiStepsState": _moments(
        "acc_grads",
        count="gradient_step",
        inner=("inner_opt_state",),
        window="mini_step",
    ),
    "PartitionState": Fields(groups="inner_states"),
    "SAMState": Fields(mirrors=("cache",), inner=("opt_state", "adv_state")),
    # Other stages.
    "AddNoiseState": Fields(count="count"),
    "ApplyEvery": _moments("grad_acc", count=None, window="count"),
    **dict.fromkeys(["DifferentiallyPrivateAggregateState", "HutchinsonState"], Fields()),
    **dict.fromkeys(["BacktrackingLinesearchInfo", "ZoomLinesearchInfo"], Fields()),
    **dict.fromkeys(["MonitorState", "SnapshotState"], Fields()),
    "ReduceLROnPlateauState": Fields(),
    "ScaleByBacktrackingLinesearchState": _LINE_SEARCH,
    "ScaleByZoomLinesearchState": _LINE_SEARCH,
    "ZeroNansState": Fields(mirrors=("found_nan",)),
}
