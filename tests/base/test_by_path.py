"""Choosing a value for each leaf by its path."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optx

pytestmark = pytest.mark.lenient
ONES = jnp.ones((2, 2))
PLAIN = {"layers": [{"bias": ONES[0], "kernel": ONES}, {"bias": ONES[0], "kernel": ONES}]}
FIRST_KERNEL = optx.by_path({"layers/0/kernel": True}, default=False)


class Layer(eqx.Module):
    bias: jax.Array
    kernel: jax.Array


class Layers(eqx.Module):
    layers: list


class Network(nnx.Module):
    def __init__(self):
        ones = dict.fromkeys(["kernel_init", "bias_init"], nnx.initializers.ones)
        self.layers = nnx.List(nnx.Linear(2, 2, rngs=nnx.Rngs(0), **ones) for _ in range(2))


MODELS = {
    "dict": lambda: PLAIN,
    "Linen's boxes": lambda: jax.tree.map(lambda x: linen.Partitioned(x, (None,) * x.ndim), PLAIN),
    "Equinox": lambda: Layers([Layer(**layer) for layer in PLAIN["layers"]]),
    "NNX": Network,
    "NNX's state": lambda: nnx.state(Network()),
}


def decayed(tx, model):
    init, step = optx.train_step(
        lambda model, _: 0 * sum(map(jnp.sum, jax.tree.leaves(model))), tx, donate=False
    )
    return [bool((x != 1).any()) for x in jax.tree.leaves(step(model, init(model), ONES)[0])]


@pytest.mark.parametrize("kind", MODELS)
def test_one_pattern_serves_every_kind_of_model(kind):
    tx = optx.adamw(1.0, mask=FIRST_KERNEL)
    assert decayed(tx, MODELS[kind]()) == [False, True, False, False]


def test_it_serves_nnxs_optimizer_and_optaxs_mask():
    model = Network()
    optimizer = nnx.Optimizer(model, optx.chain(optx.adamw(1.0, mask=FIRST_KERNEL)), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model)))
    assert [bool((x != 1).any()) for x in jax.tree.leaves(model)] == [False, True, False, False]
    tx = optax.adamw(1.0, mask=FIRST_KERNEL)
    assert decayed(tx, PLAIN) == [False, True, False, False]


def test_the_first_match_wins_and_a_star_crosses_slashes():
    choice = optx.by_path({"layers/[1-3]/k*": "a", "*kernel": "b", "*/?/kernel": "c"}, default="d")
    assert jax.tree.leaves(choice(PLAIN)) == ["d", "b", "d", "a"]


def test_in_a_group_a_pattern_may_match_only_other_groups_leaves():
    decay = optx.adamw(1.0, mask=optx.by_path({"*/bias": False}, default=True))
    tx = optx.partition({True: decay, False: optx.sgd(1.0)}, FIRST_KERNEL)
    assert decayed(tx, PLAIN) == [False, True, False, False]


def test_it_chooses_what_stays_in_float32():
    params, _ = optx.amp.decorate(PLAIN, optx.adam(), level="O2", keep_float32=FIRST_KERNEL)
    assert [x.dtype == np.float32 for x in jax.tree.leaves(params)] == [False, True, False, False]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("layers/0/kernal", "'layers/0/kernal' in mask matches no leaf. .* are 'layers/0/kernel'"),
        ("kernel", r"must match the whole path, so try '\*/kernel'"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(pattern, message):
    with pytest.raises(ValueError, match=f"adamw: .*{message}"):
        decayed(optx.adamw(mask=optx.by_path({pattern: True}, default=False)), PLAIN)


def test_rules_must_be_a_dict_of_patterns():
    with pytest.raises(TypeError, match="by_path: rules must be a dict"):
        optx.by_path(["*/kernel"], default=False)


@pytest.mark.parametrize("kind", ["dict", "Linen's boxes", "Equinox"])
def test_in_a_group_of_optaxs_a_pattern_may_match_only_other_groups_leaves(kind):
    def in_group(pattern):
        decay = optx.adamw(1.0, mask=optx.by_path({pattern: False}, default=True))
        return optax.partition({True: decay, False: optax.sgd(1.0)}, FIRST_KERNEL)

    assert decayed(in_group("*/bias"), MODELS[kind]()) == [False, True, False, False]
    with pytest.raises(ValueError, match="matches no leaf"):
        decayed(in_group("*/bais"), MODELS[kind]())


def test_inject_hyperparams_is_named_when_it_takes_the_choice_for_a_schedule():
    with pytest.raises(ValueError, match=r"inject_hyperparams .* static_args"):
        optax.inject_hyperparams(optx.adamw)(1.0, mask=FIRST_KERNEL).init(PLAIN)
    tx = optax.inject_hyperparams(optx.adamw, static_args="mask")(1.0, mask=FIRST_KERNEL)
    assert decayed(tx, PLAIN) == [False, True, False, False]
