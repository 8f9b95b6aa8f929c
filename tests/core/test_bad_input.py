"""Each mistake gets an error that names its cause and what would work."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp, chain
from tests.helpers import first_update, random_tree

PARAMS, OWN = random_tree(), {"w": "w", "b": "b"}
ADAM, SCALE = optx.adam(), amp.dynamic_loss_scale()
REQUIRED = {"learning_rate": 0.1, "decay": 0.9, "rate": 0.1, "max_norm": 1, "low": -1, "high": 1}
REQUIRED |= {"peak": 1, "warmup_steps": 1, "total_steps": 9, "factor": 1, "scale": 1}
REQUIRED |= {"inner": ADAM, "every": 2}
OUT_OF_RANGE = {
    **dict.fromkeys(
        ["learning_rate", "eps", "eps_root", "weight_decay", "momentum_decay"], (-1e-3, np.inf)
    ),
    **dict.fromkeys(["rate", "peak", "end"], (-1,)),
    **dict.fromkeys(["b1", "b2", "momentum", "decay"], (-0.1, 1)),
    **dict.fromkeys(["every", "growth_interval", "backoff_interval"], (0, 1.5, 2**31)),
    **dict.fromkeys(["scale", "init_scale", "min_scale", "max_scale"], (0, 2.0**127)),
    **dict.fromkeys(["low", "high"], ()),
    "threshold": (0, -1),
    "window": (1, 2.5),
    "max_consecutive": (0,),
    "warmup_steps": (-1,),
    "refresh_every": (0, 2.5),
    "total_steps": (1,),
    "max_norm": (0, -1),
    "factor": (np.inf,),
    "growth_factor": (1, np.inf),
    "backoff_factor": (0, 1),
}
FACTORIES = [
    *(optx.sgd, optx.adam, optx.adamw, optx.nadam, optx.nadamw),
    *(optx.scale_by_adam, optx.scale_by_nadam, optx.trace, optx.scale, optx.scale_by_learning_rate),
    *(optx.add_decayed_weights, optx.clip_by_value, optx.clip_by_norm, optx.clip_by_global_norm),
    *(optx.accumulate, optx.warmup_cosine, amp.dynamic_loss_scale, amp.static_loss_scale),
    *(optx.skip_spikes, optx.soap),
]


@pytest.mark.parametrize("factory", FACTORIES)
def test_numbers_are_checked_at_construction(factory):
    names = inspect.signature(factory).parameters
    good = {name: REQUIRED[name] for name in names if name in REQUIRED}
    factory(**good)
    numbers = [name for name in names if name in OUT_OF_RANGE]
    assert numbers
    for name in numbers:
        message = f"{factory.__name__}: {name} must be .*, got .*. Try "
        for value in (*OUT_OF_RANGE[name], np.nan, np.float32("nan")):
            with pytest.raises(ValueError, match=message):
                factory(**good | {name: value})
        takes_none = (factory, name) == (optx.sgd, "momentum")  # As optax's does.
        for value in ("1e-3", True, jnp.ones(2), *[None] * (not takes_none)):
            with pytest.raises(TypeError, match=message):
                factory(**good | {name: value})


def own_stage(update, init=lambda _: ()):
    return chain(optx.GradientTransformation(init, update))


def step(tx, grads=PARAMS, params=PARAMS):
    return first_update(tx, grads, params)


def groups(labels):
    return optx.partition({"w": ADAM, "b": ADAM}, labels)


def crossed(made_by, given_to):
    return given_to.update(PARAMS, made_by.init(PARAMS), PARAMS)


def without_params(tx, grads=PARAMS):
    return tx.update(grads, tx.init(PARAMS))


HIDDEN_SCALE = optx.GradientTransformation(lambda p: chain(SCALE).init(p), lambda u, s, p: (u, s))
VALUE_ERRORS = {
    r"boundaries must be increasing.*Try \[3, 6\]": lambda: optx.piecewise_constant(
        [6, 3], [1] * 3
    ),
    "values must be 2 rates": lambda: optx.piecewise_constant([3], [1, 2, 3]),
    r"values\[1\] must be finite": lambda: optx.piecewise_constant([3], [1, np.nan]),
    r"boundaries\[0\] must be an integer": lambda: optx.piecewise_constant([0.1], [3, 6]),
    "low must be below high": lambda: optx.clip_by_value(1, -1),
    "momentum must be > 0 for nesterov": lambda: optx.sgd(0.1, nesterov=True),
    "penalty must be 'l2' or 'l1'": lambda: optx.add_decayed_weights(1, penalty="l3"),
    "b2 came as bfloat16": lambda: optx.adam(b2=jnp.bfloat16(0.999)),
    "min_scale must be at most max_scale": lambda: amp.dynamic_loss_scale(min_scale=4, max_scale=2),
    "init_scale must be between": lambda: amp.dynamic_loss_scale(0.5),
    "dynamic_loss_scale comes after clip_by_norm": lambda: chain(optx.clip_by_norm(1), SCALE),
    "comes after adam": lambda: chain(ADAM, amp.master_weights(chain(SCALE))),
    "Keep one": lambda: chain(SCALE, chain(amp.static_loss_scale(2))),
    "cannot go inside partition": lambda: optx.partition({"w": chain(SCALE, ADAM)}, "w"),
    "cannot go inside accumulate": lambda: optx.accumulate(chain(SCALE, ADAM), 2),
    "stage 0 hides a loss scale": lambda: chain(HIDDEN_SCALE).init(PARAMS),
    "dynamic_loss_scale: no optx.chain holds": lambda: step(SCALE),
    "master_weights: no optx.chain holds": lambda: step(amp.master_weights(SCALE)),
    "adam cannot follow accumulate": lambda: chain(optx.accumulate(ADAM, 2), ADAM),
    "scale cannot follow accumulate": lambda: chain(
        optx.partition({0: chain(optx.accumulate(ADAM, 2))}, 0), optx.scale(2)
    ),
    "cannot follow master_weights": lambda: chain(amp.master_weights(ADAM), optx.scale(2)),
    "has master weights already": lambda: amp.master_weights(chain(amp.master_weights(ADAM))),
    r"\['b'\] has the unknown label 'c'. Use one of \['w', 'b'\]": lambda: groups(OWN | {"b": "c"}),
    "unknown label 'x'": lambda: groups(lambda p: "x").init(PARAMS),
    r"labels has no entry for \['b'\]": lambda: groups({"w": "w"}).init(PARAMS),
    r"entry for \['c'\], but the parameters": lambda: groups(OWN | {"c": "b"}).init(PARAMS),
    r"adamw: mask has no entry for \['w'\]": lambda: step(optx.adamw(mask={"b": True})),
    r"adamw: .*params=None.*tx.update\(grads, state, params\)": lambda: without_params(
        optx.adamw()
    ),
    "sgd: .*params=None": lambda: without_params(optx.sgd(1, weight_decay=1)),
    "master_weights: .*params=None": lambda: without_params(amp.master_weights(ADAM)),
    r"mu\['w'\] is float32\[2, 3\], .* float32\[3\] for the gradients": lambda: without_params(
        chain(ADAM), PARAMS | {"w": PARAMS["b"]}
    ),
    r"int8\[2\], .* int8\[1\] .*number of floating leaves": lambda: without_params(chain(), [1.0]),
    r"\['ids'\] is int32 in the parameters but float32": lambda: step(
        ADAM, {"ids": jnp.ones(2)}, {"ids": jnp.arange(2)}
    ),
    "A real parameter needs a real value": lambda: step(ADAM, jnp.complex64(1), jnp.float32(1)),
    r"apply_updates: \['w'\] has shape": lambda: optx.apply_updates(PARAMS, PARAMS | {"w": 1.0}),
    r"apply_updates: \[0\] is int32": lambda: optx.apply_updates([jnp.int32(1)], [1.0]),
    "nu_max is nothing, .*another amsgrad": lambda: crossed(ADAM, optx.adam(amsgrad=True)),
    "nu_max is a dict, .*another amsgrad": lambda: crossed(optx.adam(amsgrad=True), ADAM),
    "trace is a dict, .*another momentum": lambda: crossed(optx.sgd(1, momentum=0.9), optx.sgd(1)),
    r"inner\[1\] is nothing, .* AdamState": lambda: crossed(chain(ADAM), chain(ADAM, ADAM)),
    "loss_scale is nothing, .*another loss scale": lambda: crossed(chain(ADAM), chain(SCALE, ADAM)),
    r"groups\['b'\] is nothing, .*another grouping": lambda: crossed(
        optx.partition({0: ADAM}, 0), groups(OWN)
    ),
    "batch_weight must be": lambda: optx.accumulate(ADAM, 2).update(
        1.0, optx.accumulate(ADAM, 2).init(1.0), batch_weight=-1
    ),
    r"stage 0: \['b'\] has shape \(\) in the updates it returned": lambda: step(
        own_stage(lambda u, s, p: (jax.tree.map(jnp.sum, u), s))
    ),
    "in the state it returned but not": lambda: step(own_stage(lambda u, s, p: (u, u))),
}
TYPE_ERRORS = {
    r"chain: stage 1 must have init and update.*call it: adam\(": lambda: chain(ADAM, optx.adam),
    r"transforms\[0\] .*call it: freeze\(": lambda: optx.partition({0: optx.freeze}, 0),
    r"master_weights: inner .*call it": lambda: amp.master_weights(optx.adam),
    r"use chain\(\*stages\)": lambda: chain([ADAM, ADAM]),
    "accumulate: inner must have init and update, got 2": lambda: optx.accumulate(2, ADAM),
    "transforms must be a dict": lambda: optx.partition(lambda p: 0, {0: ADAM}),
    "a schedule must .*call it first": lambda: step(optx.adam(optx.warmup_cosine)),
    "a schedule must map the count to one number": lambda: step(optx.adam(lambda t: jnp.ones(2))),
    "amsgrad must be a bool": lambda: optx.adam(amsgrad="no"),
    "mask must hold one plain bool": lambda: step(optx.adamw(mask=PARAMS)),
    "AdamState that is not this transform's state": lambda: crossed(ADAM, optx.nadam()),
    r"must take \(updates, state, params=None\)": lambda: own_stage(lambda u, s: (u, s)),
    r"must return \(updates, state\)": lambda: step(own_stage(lambda u, s, p: u)),
    "from int32 into a float": lambda: step(own_stage(lambda u, s, p: (u, s + 0.5), lambda _: 0)),
}


@pytest.mark.sweep
@pytest.mark.lenient
@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_mistake(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.parametrize("build", [lambda s: optx.adam(b1=s), optx.clip_by_global_norm])
def test_a_schedule_for_another_setting_is_sent_to_inject_hyperparams(build):
    with pytest.raises(TypeError, match=r"schedule it through optax\.inject_hyperparams"):
        build(lambda count: 0.5)
