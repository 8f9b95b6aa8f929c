"""Trajectories recorded from Paddle and torch. See data/reference/README.md."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optx
from optx import amp
from tests.helpers import assert_close, step_fn

DATA = Path(__file__).parent / "data" / "reference"
MANIFEST = json.loads((DATA / "manifest.json").read_text())
OUR_NAME = {
    "lr": "learning_rate",
    "beta1": "b1",
    "beta2": "b2",
    "epsilon": "eps",
    "use_nesterov": "nesterov",
    "init_loss_scaling": "init_scale",
    "incr_ratio": "growth_factor",
    "decr_ratio": "backoff_factor",
    "incr_every_n_steps": "growth_interval",
    "decr_every_n_nan_or_inf": "backoff_interval",
}
CLIPS = {
    "ClipGradByNorm": lambda c: optx.clip_by_norm(c["clip_norm"]),
    "ClipGradByGlobalNorm": lambda c: optx.clip_by_global_norm(c["clip_norm"]),
    "ClipGradByValue": lambda c: optx.clip_by_value(c["min"], c["max"]),
}


def cases(kind):
    return [name for name, case in MANIFEST.items() if case["kind"] == kind]


def renamed(settings):
    return {OUR_NAME.get(key, key): value for key, value in settings.items()}


def build(optimizer, settings, rate_factor=1.0):
    settings, stages = renamed(settings), []
    if groups := settings.pop("parameters", None):
        transforms = {}
        for group in map(dict, groups):
            (leaf,), factor = group.pop("params"), group.pop("learning_rate", 1.0)
            transforms[leaf] = build(optimizer, settings | group, factor)
        return optx.partition(transforms, {leaf: leaf for leaf in transforms})
    if clip := settings.pop("grad_clip", None):
        stages.append(CLIPS[clip["class"]](clip))
    if isinstance(settings.get("weight_decay"), dict):
        stages.append(optx.add_decayed_weights(settings.pop("weight_decay")["coeff"], penalty="l1"))
    if "betas" in settings:
        settings["b1"], settings["b2"] = settings.pop("betas")
    if isinstance(rate := settings.get("learning_rate"), dict):
        schedule = optx.piecewise_constant(rate["boundaries"], rate["values"])
        settings["learning_rate"] = lambda count: rate_factor * schedule(count)
    elif rate is not None:
        settings["learning_rate"] = rate_factor * rate
    name = {"Momentum": "sgd"}.get(optimizer, optimizer.lower())
    name += "w" * settings.pop("decoupled_weight_decay", False)
    return optx.chain(*stages, getattr(optx, name)(**settings))


def recorded(name, group):
    data = np.load(DATA / f"{name}.npz")
    return {leaf: data[f"{group}/{leaf}"] for leaf in ("w", "b")}


def test_the_manifest_lists_every_file():
    assert {path.stem for path in DATA.glob("*.npz")} == {*cases("optimizer"), *cases("loss_scale")}


@pytest.mark.parametrize("name", cases("optimizer"))
def test_optimizer(name):
    case, steps = MANIFEST[name], np.load(DATA / f"{name}.npz")["steps"]
    with jax.enable_x64(case["dtype"] == "float64"):
        tx, params = build(case["optimizer"], case["hyperparameters"]), recorded(name, "params0")

        def body(carry, grads):
            carry = step_fn(tx)(*carry, grads)
            return carry, carry[0]

        _, history = jax.lax.scan(body, (params, tx.init(params)), recorded(name, "grads"))
    ours = jax.tree.map(lambda x: np.asarray(x)[steps - 1], history)
    expected = recorded(name, "params")
    if name == "paddle_nadam_long":
        # Paddle's momentum freezes at step 2466. From there we must be with torch, and not with it.
        assert np.abs(ours["w"][-1] - expected["w"][-1]).max() > 1e-4
        for leaf, torch in recorded("torch_nadam_long", "params").items():
            expected[leaf][steps > 2400] = torch[steps > 2400]
    atol = {"piecewise": 3e-5, "float64": 1e-7, "long": 2e-5}.get(name.split("_")[-1], 1e-5)
    assert ours["w"].dtype == case["dtype"]
    assert_close(ours, expected, rtol=0, atol=atol)


def scale_history(finite, **settings):
    tx = optx.chain(amp.dynamic_loss_scale(**settings, rebound=False))

    def body(state, good):
        _, state = tx.update(jnp.where(good, 0.0, jnp.inf), state)
        return state, optx.report(state).loss_scale

    return np.asarray(jax.lax.scan(body, tx.init(0.0), finite)[1])


@pytest.mark.parametrize("name", cases("loss_scale"))
def test_loss_scale(name):
    data, settings = np.load(DATA / f"{name}.npz"), renamed(MANIFEST[name]["hyperparameters"])
    finite, expected = data["finite"], data["scale"]
    if name.endswith("overflow"):
        # The peers pass 2**126, whose inverse flushes to zero, and one of them ends at inf. We stop
        # there. With everything halved, that is what the two sound ones do at 2**127.
        sound = np.load(DATA / "paddle_scale_op_overflow.npz")
        assert expected.max() > 2.0**126
        assert scale_history(finite, max_scale=2.0**126, **settings).max() == 2.0**126
        settings["init_scale"] /= 2
        expected = (sound["scale"] if name == "paddle_scaler_overflow" else expected) / 2
    elif not name.startswith("paddle_scale_op"):
        settings["min_scale"] = 2.0**-126  # The eager scalers have no floor. Ours is 1 by default.
    assert_close(scale_history(finite, max_scale=2.0**126, **settings), expected, 2e-6, atol=0)


@pytest.mark.parametrize("peer", ["paddle", "torch"])
def test_a_peers_state_dict_continues_its_run(peer):
    saved = json.loads((DATA / "scaler_state_dicts.json").read_text())[peer]
    data, done = np.load(DATA / f"{saved['case']}.npz"), saved["after_steps"]
    tx = optx.chain(amp.dynamic_loss_scale(rebound=False))
    state = amp.load_state_dict(tx.init(0.0), saved["state_dict"])
    if peer == "paddle":
        assert amp.state_dict(state) == saved["state_dict"]
    assert len(data["finite"]) > done
    for good, expected in zip(data["finite"][done:], data["scale"][done:], strict=True):
        _, state = tx.update(0.0 if good else np.inf, state)
        assert optx.report(state).loss_scale == expected
