"""Errors that say what to write in optx, for a name or an argument that only optax has."""

import fnmatch
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_AS_A_STAGE = "Use optax.{name}. It works as a stage of optx.chain."
_GUARD = "optx.chain(...) skips a step with an inf or a NaN by itself, so leave it out."
_PARTITION = "Use optx.partition(transforms, labels). optx.by_path can give the labels."
_INJECT = (
    "Use optax.{name} around one of our optimizers. A learning rate or a weight decay needs none: "
    "pass a schedule, and read the rate from optx.metrics."
)
# Each key has shell patterns for names in optax, and its value says what to use instead. The first
# match counts.
_INSTEAD_OF_NAME = {
    "MultiSteps apply_every": "Use optx.accumulate(inner, every), or train_step's micro_batches.",
    "microbatch*": "Use optx.train_step(loss_fn, tx, micro_batches=...).",
    "apply_if_finite skip_not_finite zero_nans": _GUARD,
    "skip_large_updates": "Use optx.skip_if(lambda grad_norm: grad_norm > limit) in optx.chain.",
    "multi_transform masked selective_transform": _PARTITION,
    "set_to_zero": "Use optx.freeze() as a group of optx.partition.",
    "named_chain": "Use optx.chain. The state of stage i is state.inner[i].",
    "clip": "Use optx.clip_by_value(-limit, limit).",
    "amsgrad scale_by_amsgrad": "Use amsgrad=True in optx.adam, or optax.{name} as a stage.",
    "scale_by_schedule": "Use optx.scale(schedule).",
    "incremental_update": "Use optx.average_weights for an average, or call optax.{name} itself.",
    "inject_hyperparams inject_stateful_hyperparams": _INJECT,
    "lookahead": "Use optax.lookahead around optx.chain(...), and not inside it.",
    "dpsgd differentially_private_aggregate per_example_*": "Per-example gradients must be reduced "
    "before they reach optx. Use optax's, and put optx.chain(...) after it in optax.chain.",
    "contrib": "Use optx.muon for Muon. optax.contrib's other optimizers work as stages of "
    "optx.chain.",
    "warmup_cosine_decay_schedule": "Use optx.warmup_cosine, or optax.{name} as the learning rate.",
    "piecewise_constant_schedule": "Use optax.{name} as the learning rate, or "
    "optx.piecewise_constant, which takes the rates themselves.",
    "*_schedule *schedules exponential_decay": "Use optax.{name}. Any function of the count works "
    "as a learning rate.",
    "losses *_loss *_loss_* *cross_entropy* *_divergence cosine_distance cosine_similarity "
    "log_cosh ntxent smooth_labels squared_error": "optx has no losses. Use optax.{name}.",
    "GradientTransformationExtraArgs with_extra_args_support": "Use optx.GradientTransformation, "
    "whose update may take extra arguments.",
    "ScaleByAdamState": "The state of our Adam is optx.AdamState.",
    "adabelief adadelta adafactor adagrad adamax adamaxw adan adaptive_grad_clip add_noise "
    "centralize clip_by_block_rms conditionally_* ema flatten fromage identity "
    "keep_params_nonnegative lamb lars lbfgs lion measure_with_ema monitor noisy_sgd "
    "normalize_by_update_norm novograd optimistic_* polyak_sgd radam rmsprop rprop scale_by_* "
    "sign_sgd signum sm3 snapshot stateless stateless_with_tree_map yogi": _AS_A_STAGE,
    "*State ApplyEvery ArrayTree LookaheadParams MaskedNode MaskOrFn Params ScalarOrSchedule "
    "Schedule ShouldSkipUpdateFunction Transform*Fn Updates WrappedSchedule *Info assignment "
    "bias_correction experimental init_empty_state matrix_inverse_pth_root multi_normal nnls "
    "periodic_update perturbations power_iteration projections safe_* scale_gradient second_order "
    "tree tree_map_params tree_utils update_*moment* value_and_grad_from_state": "If you mean "
    "optax.{name}, import it from optax. The two libraries work together.",
}
_STATE_DTYPE = (
    "Use state_dtype='bfloat16', which stores all moments so and rounds them without bias, or "
    "optx.compact(tx, mu='bfloat16') for the first moment alone."
)
# The same for the keyword arguments of the functions that both libraries have.
_INSTEAD_OF_ARGUMENT = {
    "mu_dtype": _STATE_DTYPE,
    "accumulator_dtype": "Use optx.compact(tx, trace='bfloat16').",
    "nesterov": "optx.nadam is the NAdam of torch and Paddle. For optax's, use optax's as a stage.",
    "param_labels": "The argument is named labels.",
    "mask_compatible_extra_args": "Each group gets the extra arguments of update as they are.",
    "step_size": "The argument is named factor.",
    "weight_decay": "The argument is named rate.",
    "flip_sign": "To keep the sign, use optx.scale(learning_rate).",
    "beta": "The argument is named momentum.",
    "weight_decay_mask": "The argument is named mask.",
    "muon_weight_dimension_numbers": "Name each leaf's (input, output) axes in axes.",
    "adam_*": "Give the leaves that are no matrices to optx.adamw, with optx.partition.",
    "ns_coeffs adaptive preconditioning": "For that, use optax.contrib.muon as a stage.",
}


def missing_name(in_amp: Collection[str], name: str) -> Any:
    """Raise the error for a name that `optx` lacks. `in_amp` has the public names of `optx.amp`."""
    advice = f"Use optx.amp.{name}." if name in in_amp else _advice(_INSTEAD_OF_NAME, name)
    raise AttributeError(f"module 'optx' has no attribute {name!r}" + f". {advice}" * bool(advice))


def refusing_optax_arguments(*patterns: str) -> Callable[[Function], Function]:
    """Make a function refuse the keywords that match `patterns`, and say what to use instead."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            for name in kwargs:
                if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                    advice = _advice(_INSTEAD_OF_ARGUMENT, name)
                    raise TypeError(f"{function.__name__}: optx has no {name} here. {advice}")
            return function(*args, **kwargs)

        return cast(Function, checked)

    return decorate


def _advice(table: dict[str, str], name: str) -> str:
    for patterns, advice in table.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return advice.replace("{name}", name)
    return ""
