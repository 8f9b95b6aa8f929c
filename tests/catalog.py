"""Every transform, for the rules that all must follow. Each works on `helpers.random_tree`."""

import jax
import jax.numpy as jnp

import optx
from optx import amp

SCHEDULE = optx.piecewise_constant([1, 3], [0.1, 0.05, 0.02])


def by_rank(params):
    return jax.tree.map(lambda p: "matrix" if jnp.ndim(p) > 1 else "other", params)


def matrices(params):
    return jax.tree.map(lambda p: jnp.ndim(p) > 1, params)


def running_sum():
    """A user's own stage, which knows nothing of the guard."""

    def update(updates, state, params=None):
        state = jax.tree.map(jnp.add, state, updates)
        return state, state

    return optx.GradientTransformation(lambda p: jax.tree.map(jnp.zeros_like, p), update)


TRANSFORMS = {
    "sgd": optx.sgd(0.1),
    "sgd_nesterov": optx.sgd(SCHEDULE, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": optx.adam(),
    "adam_amsgrad": optx.adam(SCHEDULE, amsgrad=True, weight_decay=0.1),
    "adamw": optx.adamw(mask=matrices),
    "nadam": optx.nadam(),
    "nadamw": optx.nadamw(SCHEDULE),
    "adam_bfloat16": optx.adam(state_dtype="bfloat16", amsgrad=True),
    "nadamw_int8": optx.nadamw(state_dtype="int8"),
    "scale_by_adam": optx.scale_by_adam(),
    "scale_by_nadam": optx.scale_by_nadam(),
    "trace": optx.trace(0.5),
    "scale": optx.scale(-2),
    "scale_by_learning_rate": optx.scale_by_learning_rate(SCHEDULE),
    "add_decayed_weights": optx.add_decayed_weights(SCHEDULE),
    "add_decayed_weights_l1": optx.add_decayed_weights(0.1, penalty="l1"),
    "clip_by_value": optx.clip_by_value(-0.5, 0.5),
    "clip_by_norm": optx.clip_by_norm(0.5),
    "clip_by_global_norm": optx.clip_by_global_norm(0.5),
    "partition": optx.partition({"matrix": optx.adamw(), "other": optx.sgd(0.1)}, by_rank),
    "freeze": optx.partition({"matrix": optx.nadam(), "other": optx.freeze()}, by_rank),
    "accumulate": optx.accumulate(optx.adam(SCHEDULE), 2),
    "dgc": optx.dgc(sparsity=(0.5,), rampup_begin_step=1, min_size=3),
    "dgc_compact": optx.dgc(momentum=0, sparsity=(0.9,), min_size=3, wire="compact"),
    "master_weights": amp.master_weights(optx.adamw()),
    "master_weights_16": amp.master_weights(optx.sgd(0.1), extra_bits=16),
    "master_weights_8": amp.master_weights(optx.sgd(0.1), extra_bits=8),
    "chain": optx.chain(running_sum(), optx.scale(0.1)),
    "chain_checked": optx.chain(running_sum(), optx.adam(), check_updates=True),
    "static_loss_scale": optx.chain(amp.static_loss_scale(4), optx.sgd(0.1)),
    "dynamic_loss_scale": optx.chain(
        amp.dynamic_loss_scale(4, growth_interval=2), optx.clip_by_global_norm(1), optx.nadam()
    ),
}

# These have no meaning for complex leaves, and say so.
REAL_ONLY = {
    "add_decayed_weights_l1",
    "clip_by_value",
    "adam_bfloat16",
    "nadamw_int8",
    "dgc",
    "dgc_compact",
}
