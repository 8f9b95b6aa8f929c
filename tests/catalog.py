"""Every transform, and trees on which its feature is really on, for the laws that all must follow.

To add a transform, give it an entry in `entries`. If it holds other transforms, or acts on a
pending factor or norm, also give it a counterpart in `tests/laws/plain.py`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optx
from tests.lion import lion

SCHEDULE = optx.piecewise_constant([1, 3], [0.1, 0.05, 0.02])
# With the usual eps, all of Adam's first updates have one size, and rounding would decide which of
# them a later `dgc` selects.
EPS = 0.01
SPIKE = 3e4


def by_rank(params):
    return jax.tree.map(lambda p: "matrix" if jnp.ndim(p) > 1 else "other", params)


def matrices(params):
    return jax.tree.map(lambda p: jnp.ndim(p) > 1, params)


def square_or_vector(params):
    """Of any other matrix, the first gradient leaves a part of SOAP's bases up to rounding."""
    return jax.tree.map(lambda p: len(set(jnp.shape(p))) < 2, params)


def halves(path, leaf):
    outputs = jnp.shape(leaf)[1]
    return (outputs // 2, outputs - outputs // 2) if outputs > 1 else None


def running_sum():
    """A user's own stage, which knows nothing of the guard."""

    def update(updates, state, params=None):
        state = jax.tree.map(jnp.add, state, updates)
        return state, state

    return optx.GradientTransformation(lambda p: jax.tree.map(jnp.zeros_like, p), update)


class Moments(NamedTuple):
    mu: dict
    nu: dict


def signal_to_noise():
    """A user's own optimizer, with one moment of either sign and one that it divides by."""

    def update(updates, state, params=None):
        mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.mu, updates)
        nu = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * (g * g.conj()), state.nu, updates)
        return jax.tree.map(lambda m, v: -0.01 * m / (jnp.sqrt(v) + EPS), mu, nu), Moments(mu, nu)

    zeros = lambda params: jax.tree.map(jnp.zeros_like, params)
    return optx.GradientTransformation(lambda p: Moments(zeros(p), zeros(p)), update)


def entries(lib):
    """The catalog, built from `lib`: either optx or the plain reference that stands in for it."""
    amp, foreign = lib.amp, getattr(lib, "foreign", lambda tx: tx)
    own_stage, belief = foreign(running_sum()), signal_to_noise()

    soap = lib.soap(SCHEDULE, eps=1.0, weight_decay=0.1, refresh_every=2)

    def muon(*args, **options):
        return lib.partition({"matrix": lib.muon(*args, **options), "other": lib.sgd(0.1)}, by_rank)

    return {
        "sgd": lib.sgd(0.1),
        "sgd_nesterov": lib.sgd(SCHEDULE, momentum=0.9, nesterov=True, weight_decay=0.1),
        "adam": lib.adam(eps=EPS),
        "adam_amsgrad": lib.adam(SCHEDULE, amsgrad=True, weight_decay=0.1, eps=EPS),
        "adamw": lib.adamw(mask=matrices, eps=EPS),
        "nadam": lib.nadam(eps=EPS, eps_root=1e-4),
        "nadamw": lib.nadamw(SCHEDULE, eps=EPS),
        "adam_bfloat16": lib.adam(state_dtype="bfloat16", amsgrad=True, eps=EPS),
        "nadamw_int8": lib.nadamw(state_dtype="int8", eps=EPS),
        "muon": muon(SCHEDULE, weight_decay=0.1),
        "muon_int8": muon(0.1, nesterov=False, consistent_rms=0.2, state_dtype="int8"),
        "soap": lib.partition({True: soap, False: lib.sgd(0.1)}, square_or_vector),
        "muon_split": muon(0.1, split=halves),
        "lion": foreign(lion(SCHEDULE, memory=jnp.float32(0.5), weight_decay=0.1)),
        "lion_int8": foreign(lion(0.1, state_dtype="int8")),
        "scale_by_adam": lib.scale_by_adam(eps=EPS),
        "scale_by_nadam": lib.scale_by_nadam(eps=EPS),
        "trace": lib.trace(0.5),
        "scale": lib.scale(-2),
        "scale_by_learning_rate": lib.scale_by_learning_rate(SCHEDULE),
        "add_decayed_weights": lib.add_decayed_weights(SCHEDULE),
        "add_decayed_weights_l1": lib.add_decayed_weights(0.1, penalty="l1"),
        "clip_by_value": lib.clip_by_value(-0.5, 0.5),
        "clip_by_norm": lib.clip_by_norm(0.02),
        "clip_by_global_norm": lib.clip_by_global_norm(0.02),
        "partition": lib.partition({"matrix": lib.adamw(eps=EPS), "other": lib.sgd(0.1)}, by_rank),
        "freeze": lib.partition({"matrix": lib.nadam(eps=EPS), "other": lib.freeze()}, by_rank),
        "accumulate": lib.accumulate(lib.adam(SCHEDULE, eps=EPS), 2),
        "accumulate_scheduled": lib.accumulate(lib.sgd(0.1), optx.piecewise_constant([1], [1, 2])),
        "compact_bfloat16": lib.compact(lib.sgd(0.1, momentum=0.9), trace="bfloat16"),
        "compact_int8": lib.compact(foreign(belief), mu="int8", nu="int8"),
        "average_weights": lib.chain(lib.sgd(0.1), lib.average_weights(0.5)),
        "record_norms": lib.chain(
            lib.record_norms("grads", per_leaf=True), lib.sgd(0.1), lib.record_norms("updates")
        ),
        "dgc": lib.dgc(sparsity=(0.5,), rampup_begin_step=1, min_size=3),
        "dgc_compact": lib.dgc(momentum=0, sparsity=(0.9,), min_size=3, wire="compact"),
        "dgc_packed": lib.dgc(
            momentum=0, sparsity=(0.96,), min_size=3, wire="packed", residual_decay=0.9
        ),
        "master_weights": amp.master_weights(lib.adamw(eps=EPS)),
        "master_weights_16": amp.master_weights(lib.sgd(0.1), extra_bits=16),
        "master_weights_8": amp.master_weights(lib.sgd(0.1), extra_bits=8),
        "chain": lib.chain(own_stage, lib.scale(0.1)),
        "chain_checked": lib.chain(own_stage, lib.adam(eps=EPS), check_updates=True),
        "chain_unchecked": lib.chain(own_stage, lib.scale(0.1), check_updates=False),
        # These let the trees below pass, and veto one that has a `SPIKE` in it.
        "skip_spikes": lib.chain(lib.skip_spikes(window=4, threshold=1000), lib.sgd(0.1)),
        "skip_if": lib.chain(lib.skip_if(lambda norm: norm > SPIKE / 2), lib.sgd(0.1)),
        "static_loss_scale": lib.chain(amp.static_loss_scale(4), lib.sgd(0.1)),
        "dynamic_loss_scale": lib.chain(
            amp.dynamic_loss_scale(4, growth_interval=2),
            lib.clip_by_global_norm(1),
            lib.nadam(eps=EPS),
        ),
        "no_rebound": lib.chain(
            amp.dynamic_loss_scale(4, growth_interval=2, rebound=False), lib.sgd(0.1)
        ),
    }


TRANSFORMS = entries(optx)

# These have no meaning for complex leaves, and say so.
REAL_ONLY = {
    "add_decayed_weights_l1",
    "clip_by_value",
    "adam_bfloat16",
    "nadamw_int8",
    "muon",
    "muon_int8",
    "muon_split",
    "soap",
    "lion_int8",
    "compact_bfloat16",
    "compact_int8",
    "dgc",
    "dgc_compact",
    "dgc_packed",
}

# A feature that needs a special leaf is on if the state has an array like "w" of this dtype.
EVIDENCE = {
    "adam_bfloat16": jnp.bfloat16,
    "nadamw_int8": jnp.int8,
    "muon_int8": jnp.int8,
    "lion_int8": jnp.int8,
    "compact_bfloat16": jnp.bfloat16,
    "compact_int8": jnp.int8,
    "dgc_compact": jnp.float32,
    "dgc_packed": jnp.float32,
    "master_weights": jnp.float32,
    "master_weights_16": jnp.int16,
    "master_weights_8": jnp.int8,
}

# The quick suite runs its costliest sweeps over these alone, and `--full` over the whole catalog.
SAMPLE = {"nadamw_int8", "compact_int8", "accumulate", "master_weights_8"}


def tree(name, seed=0, dtype=None):
    """A tree for one entry. "w" is large enough for int8 state, and half if it needs a master."""
    rng = np.random.default_rng(seed)
    half = jnp.bfloat16 if name.startswith("master") else jnp.float32
    draw = lambda shape, default: jnp.asarray(rng.normal(size=shape).astype(dtype or default))
    return {"b": draw(3, jnp.float32), "w": draw((64, 64), half)}


def mixed_tree(seed=0):
    """A tree on which every feature is on at once, in both groups of `by_rank`."""
    rng = np.random.default_rng(seed)
    leaves = {
        "b": ((4096,), jnp.float16),
        "c": ((4,), jnp.float32),
        "v": ((2, 4), jnp.float32),
        "w": ((64, 64), jnp.bfloat16),
    }
    return {k: jnp.asarray(rng.normal(size=shape).astype(t)) for k, (shape, t) in leaves.items()}
