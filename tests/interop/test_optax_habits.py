"""What a user of optax types out of habit either works as there, or says what to type."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optx
from tests.helpers import random_tree, run

pytestmark = pytest.mark.lenient


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.sgd(0.1, 0.9),
        lambda lib: lib.sgd(0.1, 0.9, True),
        lambda lib: lib.sgd(0.1, momentum=None),
        lambda lib: lib.trace(0.5, True),
        lambda lib: lib.adam(0.1, 0.8, 0.9, 0.01),
        lambda lib: lib.adam(0.1, eps_root=0.5),
        lambda lib: lib.adamw(0.1, 0.8, 0.9, eps_root=0.5, weight_decay=0.1),
        lambda lib: lib.scale_by_adam(0.8, 0.9, 0.01, eps_root=0.5),
        lambda lib: lib.chain(lib.add_decayed_weights(0.1, False), lib.sgd(0.1)),
    ],
)
def test_optaxs_arguments_give_optaxs_steps(make):
    grads = [random_tree(i) for i in range(1, 5)]
    ours, theirs = (run(make(lib), random_tree(), grads)[0] for lib in (optx, optax))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=2e-5), ours, theirs)


def test_nadams_eps_root_is_added_under_the_root():
    first = lambda **options: (tx := optx.nadam(1.0, eps=0, **options)).update(3.0, tx.init(3.0))[0]
    np.testing.assert_allclose(first(eps_root=16.0), first() * 3 / 5, rtol=1e-6)


def test_a_state_with_injected_settings_from_before_eps_root_still_opens():
    def released_adam(learning_rate, *, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.0):
        return optx.adam(learning_rate, b1, b2, eps, weight_decay=weight_decay)

    old, new = (optax.inject_hyperparams(f)(0.1).init(1.0) for f in (released_adam, optx.adam))
    assert serialization.from_bytes(new, serialization.to_bytes(old)).count == 0
    given = optax.inject_hyperparams(optx.adam)(0.1, eps_root=0.5).init(1.0)
    assert given.hyperparams["eps_root"] == 0.5


def test_every_name_of_optaxs_that_we_lack_says_what_to_use():
    for name in sorted({*optax.__all__, "contrib", "losses", "named_chain"} - set(dir(optx))):
        with pytest.raises(AttributeError, match=rf"attribute '{name}'\. \w") as error:
            getattr(optx, name)
        for library, meant in re.findall(r"\b(optx|optax)\.(\w+)", str(error.value)):
            assert meant in dir({"optx": optx, "optax": optax}[library]) + list(optax.__all__)
    with pytest.raises(AttributeError, match=r"Use optx\.accumulate"):
        optx.MultiSteps  # noqa: B018
    with pytest.raises(AttributeError, match=r"Use optx\.amp\.scale_loss"):
        optx.scale_loss  # noqa: B018
    with pytest.raises(AttributeError, match=r"attribute 'adamm'$"):
        optx.adamm  # noqa: B018


def test_every_keyword_of_optaxs_is_taken_or_says_what_to_use():
    theirs = {name: getattr(optax, name, None) for name in optx.__all__} | {
        "muon": optax.contrib.muon
    }
    for name in theirs.keys() - {"freeze", "chain"}:
        if inspect.isfunction(theirs[name]):
            keywords = (
                inspect.signature(f).parameters for f in (theirs[name], getattr(optx, name))
            )
            for keyword in next(keywords).keys() - next(keywords).keys() - {"updates", "nesterov"}:
                with pytest.raises(TypeError, match=rf"{name}: optx has no {keyword} here\. \w"):
                    getattr(optx, name)(**{keyword: 1})


@pytest.mark.parametrize(("warmup", "decay"), [(3, 4), (0, 4), (3, 0), (0, 0), (4, 6)])
def test_warmup_stable_decay_is_three_straight_lines(warmup, decay):
    schedule = optx.warmup_stable_decay(2.0, warmup, 10, decay, end=0.5)
    rise, fall = np.linspace(0, 2, warmup, False), np.linspace(2, 0.5, decay, False)
    expected = [0, *rise, *[2] * (10 - warmup - decay), *fall, 0.5, 0.5]
    np.testing.assert_allclose(jax.jit(schedule)(jnp.arange(-1, 12)), expected, rtol=1e-6)


def test_slopes_that_overlap_are_refused():
    with pytest.raises(ValueError, match=r"total_steps must be at least .* = 11"):
        optx.warmup_stable_decay(1.0, 5, 10, 6)


def test_the_global_norm_is_wide_and_leaves_out_what_is_no_number():
    tree = {"half": jnp.full(90_000, 300, jnp.float16), "complex": 120_000j, "step": 7, "no": None}
    np.testing.assert_allclose(optx.global_norm(tree), 150_000, rtol=1e-4)
    assert optx.global_norm({}) == 0
    assert not jax.grad(optx.global_norm)(jnp.zeros(2)).any()
