"""`explain` on a batch of runs, and on a tree with the states of several optimizers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optx
from optx import amp

W = {"b": np.ones(2, np.float32), "w": np.ones(4, np.float32)}
TX = optx.chain(
    amp.dynamic_loss_scale(8), optx.skip_if(lambda norm: norm > 9), optx.adam(), shard_axes=()
)


def after(sizes, tx=TX, params=W):
    """The state after one step for each size, with gradients of that size in the last leaf."""

    def step(state, size):
        *others, last = jax.tree.leaves(params)
        grads = jax.tree.structure(params).unflatten([*others, size * last])
        return tx.update(grads, state, params)[1], None

    return jax.lax.scan(step, tx.init(params), jnp.asarray(sizes, np.float32))[0]


def paragraph(heading, state, params=W):
    """What `explain` says of one state alone, under `heading` and without its closing advice."""
    lines = optx.explain(state, params).splitlines()
    first, *rest = (line for line in lines if "optx.checkup(" not in line)
    return "\n".join([f"{heading}: {first}", *(f"  {line}" for line in rest)])


@pytest.mark.parametrize("mapped", [jax.vmap, jax.pmap])
@pytest.mark.parametrize("shared", [False, True], ids=["stacked params", "shared params"])
def test_each_run_that_skipped_is_described_as_it_would_be_alone(mapped, shared):
    sizes = np.float32([[1, 1, 1], [1, 999, 1], [1, 1, np.nan]])
    params = W if shared else jax.tree.map(lambda x: np.stack([x] * 3), W)
    assert optx.explain(mapped(after)(sizes), params).split("\n", 1) == [
        "3 runs: 7 steps taken, 2 skipped.",
        f"{paragraph('Run 2', after(sizes[2]))}\n{paragraph('Run 1', after(sizes[1]))}",
    ]


def test_a_batch_without_skips_is_sent_to_checkup():
    counts, advice = optx.explain(jax.vmap(after)(np.ones((3, 2))), W).splitlines()
    assert counts == "3 runs: 6 steps taken, none skipped."
    assert "optx.checkup(" in advice


def test_two_axes_and_micro_batches():
    sizes = np.ones((2, 3, 4))
    sizes[1, 2, 0] = np.inf
    run = lambda sizes: after(sizes, optx.chain(optx.accumulate(optx.adam(), 2)))
    text = optx.explain(jax.vmap(jax.vmap(run))(sizes), W)
    assert text.startswith("6 runs: 23 micro-batches taken, 1 skipped.\nRun (1, 2): 3 micro-")


def test_equal_runs_share_a_paragraph_and_a_long_list_is_cut():
    text = optx.explain(jax.vmap(after)(np.full((10, 1), np.nan)), W)
    assert "Runs 0, 1, 2, 3, 4, 5, 6, 7 and 2 more, each: 0 steps taken, 1 skipped." in text
    text = optx.explain(jax.vmap(after)(np.where(np.eye(11), np.nan, 1)), W)
    assert text.count("The last skip") == 8
    assert "3 more of the runs" in text


def test_the_bad_parameters_of_one_run_do_not_take_the_advice_from_another():
    params = jax.tree.map(lambda x: np.stack([x] * 3), W)
    params["w"][2, 1] = np.nan
    state = jax.vmap(lambda sizes: after(sizes, optx.chain()))(
        np.float32([[np.nan], [1], [np.nan]])
    )
    first, second = optx.explain(state, params).split("Run 2")
    assert "optx.diagnose(" in first
    assert "optx.diagnose(" not in second
    assert second.endswith("Restore a checkpoint:\n  ['w'], in run 2")


def test_a_batch_of_runs_of_local_steps():
    mesh, w = jax.sharding.Mesh(jax.devices()[:2], ("i",)), jnp.ones(())
    loss = lambda w, x: (w * x).mean()
    init, step = optx.local_steps(loss, optx.chain(optx.sgd(0.1)), optx.sgd(1.0), mesh, every=1)
    states = [step(w, init(w), np.float32([[1, x]]))[1] for x in (1, np.nan)]
    text = optx.explain(jax.tree.map(lambda *xs: np.stack(xs), *states), w)
    assert text == f"2 runs: 3 steps taken, 1 skipped.\n{paragraph('Run 1', states[1], w)}"


class Gan(NamedTuple):
    generator: Any
    critic: Any


CRITIC = {"a": np.ones(2, np.float32), "z": np.ones(4, np.float32)}


@pytest.mark.parametrize(
    ("states", "params", "names"),
    [
        (Gan, Gan, (".generator", ".critic")),
        (lambda *xs: xs, lambda *xs: list(xs), ("[0]", "[1]")),
        (Gan, lambda g, c: {"generator": g, "critic": c}, (".generator", ".critic")),
    ],
)
def test_the_two_states_of_a_gan(states, params, names):
    generator, critic = after([1, 1]), after([1, np.nan], params=CRITIC)
    assert optx.explain(states(generator, critic), params(W, CRITIC)).split("\n", 1) == [
        paragraph(f"state{names[0]}", generator),
        paragraph(f"state{names[1]}", critic, CRITIC),
    ]


def test_the_leaves_of_one_model_are_never_named_for_the_other():
    text = optx.explain({"g": after([1]), "d": after([np.nan], params=CRITIC)}, W)
    assert "state['d']: 0 steps taken, 1 skipped." in text
    assert "leaf 1: NaN" in text
    assert "['w']" not in text
    assert "give params the keys of the states" in text


def test_a_batch_of_gans():
    both = lambda size: Gan(after([1.0]), after([size], params=CRITIC))
    text = optx.explain(jax.vmap(both)(np.float32([1, np.nan])), Gan(W, CRITIC))
    assert "state.generator: 2 runs: 2 steps taken, none skipped.\nstate.critic: 2 runs" in text
    assert "  Run 1: 0 steps taken, 1 skipped." in text
    assert "['z']: NaN" in text


def test_two_train_states():
    new = lambda params: TrainState.create(apply_fn=None, params=params, tx=TX)
    critic = new(CRITIC).apply_gradients(grads=CRITIC | {"a": np.nan * CRITIC["a"]})
    text = optx.explain((new(W), critic), (W, critic.params))
    assert "state[1]: 0 steps taken, 1 skipped." in text
    assert "['a']: NaN" in text


@pytest.mark.lenient
def test_two_nnx_optimizers():
    models = {name: nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for name in "gd"}
    optimizers = {name: nnx.Optimizer(model, TX, wrt=nnx.Param) for name, model in models.items()}
    grads = nnx.grad(lambda model: model(jnp.full(2, np.nan)).sum())(models["d"])
    optimizers["d"].update(models["d"], grads)
    text = optx.explain(optimizers, models)
    assert "state['d']: 0 steps taken, 1 skipped." in text
    assert [line for line in text.splitlines() if line.endswith(": NaN") and "kernel" in line]
    assert "state['g']: 0 steps taken, none skipped." in text


def test_two_chains_in_a_partition_of_optax():
    chains = {name: optx.chain(optx.sgd(0.1)) for name in W}
    state = after([np.nan], optax.partition(chains, {name: name for name in W}))
    text = optx.explain(state, W)
    assert "state.inner_states['b']: 1 steps taken, none skipped." in text
    assert "state.inner_states['w']: 0 steps taken, 1 skipped." in text
