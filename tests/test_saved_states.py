"""States that an earlier release saved open whole, and step on as they did then."""

import json
import pickle

import jax
import pytest
from flax import serialization

from optx import amp
from tests.helpers import assert_close, assert_same_bits, bits
from tests.saved_states import FOLDER, FORMATS, trainer


def opened(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", FORMATS)
def test_a_saved_state(name):
    (fresh, step), (saved, then) = trainer(name), opened(name)
    data = (FOLDER / f"{name}.msgpack").read_bytes()
    restored = serialization.from_bytes(fresh, data)
    assert_same_bits(restored, saved)
    assert len(jax.tree.leaves(restored)) == len(
        jax.tree.leaves(serialization.msgpack_restore(data))
    )
    layout = lambda tree: jax.tree.map(lambda x: (x.shape, x.dtype), tree)
    assert layout(restored) == layout(fresh)

    params, _ = step(*restored, 5)
    assert bits(params) != bits(restored[0])
    # Half parameters may round the other way. The noise of compact state is no part of the format.
    assert_close(
        params,
        then,
        rtol=0,
        atol={"bfloat16_16": 4e-3, "int8_8": 2e-3, "masters": 5e-4}.get(name, 1e-6),
    )


def test_a_saved_loss_scale_dict():
    (_, fresh), _ = trainer("nadam")
    loaded = amp.load_state_dict(fresh, json.loads((FOLDER / "loss_scale.json").read_text()))
    assert_same_bits(loaded.loss_scale, opened("nadam")[0][1].loss_scale)
    assert loaded.loss_scale.bad_steps == 1
