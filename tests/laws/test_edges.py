"""No stage of ours writes an inf or a NaN, at the ends of its settings' ranges and in long runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import optx
from optx import amp
from tests.helpers import FULL, step_fn, without_norms

pytestmark = [pytest.mark.lenient, pytest.mark.filterwarnings("ignore:overflow encountered")]


def rising(count):
    """A schedule under which a stage gathers large gradients, and only later applies them."""
    return jnp.where(count < 1002, 0.0, 1e30)


one_of = lambda *values: st.sampled_from(values)
SIZE = one_of(0.0, 1e-45, 1e-30, 1e-3, 1.0, 1e10, 1e30, 3e38, 1e300)
RATE = SIZE | one_of(1e-3, rising)
LIMIT = one_of(1e-45, 1e-30, 1.0, 3e38, np.inf)
DECAY = one_of(0.0, 1e-30, 0.9, 1 - 2**-24, 1 - 1e-15)
MOMENTUM = DECAY.filter(bool)
FORMAT, FLAG = one_of(None, "bfloat16", "int8"), st.booleans()
MOMENTS = {"b1": DECAY, "b2": DECAY, "eps": SIZE, "state_dtype": FORMAT}
DECAYED = {"learning_rate": RATE, "weight_decay": RATE}
SCALE = one_of(2.0**-126, 1.0, 2.0**126)

# For each stage, a strategy for each of its settings.
STAGES = {
    optx.adam: MOMENTS | DECAYED | {"amsgrad": FLAG},
    optx.adamw: MOMENTS | DECAYED | {"amsgrad": FLAG},
    optx.nadam: MOMENTS | DECAYED | {"momentum_decay": SIZE},
    optx.nadamw: MOMENTS | DECAYED | {"momentum_decay": SIZE},
    optx.scale_by_adam: MOMENTS,
    optx.scale_by_nadam: MOMENTS | {"momentum_decay": SIZE},
    optx.sgd: DECAYED | {"momentum": MOMENTUM, "nesterov": FLAG},
    optx.trace: {"decay": MOMENTUM, "nesterov": FLAG},
    optx.muon: DECAYED
    | {"momentum": DECAY, "eps": SIZE, "state_dtype": FORMAT, "nesterov": FLAG}
    | {"ns_steps": one_of(1, 5, 12), "consistent_rms": one_of(None, 1e-30, 1e30)},
    optx.scale: {"factor": RATE},
    optx.scale_by_learning_rate: {"learning_rate": RATE},
    optx.add_decayed_weights: {"rate": RATE, "penalty": one_of("l1", "l2")},
    optx.clip_by_value: {"low": one_of(-np.inf, -3e38, 0.0), "high": LIMIT},
    optx.clip_by_norm: {"max_norm": LIMIT},
    optx.clip_by_global_norm: {"max_norm": LIMIT},
    optx.dgc: {"momentum": DECAY, "residual_decay": one_of(0.0, 1.0), "min_size": one_of(1)}
    | {"sparsity": one_of((0.5,), (0.9999,)), "wire": one_of("exact", "compact", "packed")},
    optx.average_weights: {"decay": DECAY, "warm_up": FLAG},
    optx.skip_spikes: {"threshold": LIMIT, "window": one_of(2, 128)},
    amp.static_loss_scale: {"scale": SCALE},
    amp.dynamic_loss_scale: {"init_scale": SCALE, "growth_interval": one_of(1, 2000)}
    | {"min_scale": one_of(2.0**-126), "max_scale": one_of(2.0**126)}
    | {"growth_factor": one_of(1 + 2**-23, 1e38), "backoff_factor": one_of(1e-38, 1 - 2**-24)},
}
# These go around the stage, or after it.
AROUND = {
    "alone": lambda tx: tx,
    "then sgd": lambda tx: optx.chain(tx, optx.sgd(1e10, momentum=0.9)),
    "then adam": lambda tx: optx.chain(tx, optx.adam()),
    "masters": lambda tx: amp.master_weights(optx.chain(tx, optx.sgd(1.0)), extra_bits=8),
    "windows": lambda tx: optx.chain(
        tx, optx.accumulate(optx.compact(optx.sgd(1.0, momentum=0.9), trace="int8"), 3)
    ),
}
# The size of the gradients in each part of a run. The guard skips them from 3e17 on.
PARTS = st.lists(one_of(0.0, 1e-38, 1e-22, 1e-19, 1.0, 2e17, 1e30), min_size=3, max_size=3)


def trained(tx, sizes, dtype):
    """One ordinary gradient, and then a thousand steps for each of `sizes`."""
    rng = np.random.default_rng(0)
    draw = lambda: {"a": rng.normal(size=(2, 3)), "w": rng.normal(size=(64, 64))}
    params, direction = jax.tree.map(lambda x: jnp.asarray(x, dtype), draw()), draw()

    def step(carry, size):
        grads = jax.tree.map(lambda x: size * np.float32(x), direction)
        return step_fn(tx)(*carry, grads), None

    sizes = np.float32([1, *np.repeat(sizes, 1000)])
    return jax.lax.scan(step, (params, tx.init(params)), sizes)[0]


def is_finite(tree):
    return all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("factory", STAGES, ids=lambda factory: factory.__name__)
@pytest.mark.sweep
@pytest.mark.unsampled
@settings(
    max_examples=40 if FULL else 3,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.data(), one_of(*AROUND), PARTS, one_of("float32", "bfloat16", "float16"))
def test_weights_and_state_stay_finite(factory, data, around, sizes, dtype):
    assume((factory, around) != (optx.average_weights, "windows"))  # It belongs inside those.
    tx = factory(**data.draw(st.fixed_dictionaries(STAGES[factory])))
    params, state = trained(optx.chain(AROUND[around](tx)), sizes, dtype)
    assert is_finite(params)
    # A gate notes the limit that it judged by, which is inf for an infinite threshold.
    assert factory is optx.skip_spikes or is_finite((without_norms(state.inner), state.loss_scale))


@pytest.mark.parametrize("eps", [0.0, 1e-30])
def test_muon_on_an_expert_that_goes_idle(eps):
    params, state = trained(optx.chain(optx.muon(0.02, eps=eps)), [0.0, 0.0], "float32")
    assert is_finite(params)
    assert optx.report(state).skipped == 0


@pytest.mark.parametrize(
    ("tx", "sizes"),
    [
        (optx.adam(1e10, b2=0.0, eps=0.0), [2e17, 0.0]),
        (optx.nadam(b1=1 - 1e-15, momentum_decay=1e10), [1.0]),
        (optx.sgd(1e30, weight_decay=1e30), [0.0]),
        (optx.sgd(rising, momentum=0.9), [2e17, 0.0]),
    ],
    ids=["a short memory", "b1 rounds to 1", "a huge decay", "a momentum meets a higher rate"],
)
def test_corners_that_the_guard_cannot_see_in_the_gradients(tx, sizes):
    params, state = trained(optx.chain(tx), sizes, "float32")
    assert is_finite((params, state.inner))
