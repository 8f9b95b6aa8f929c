"""`dgc` where each worker is a group of devices, and where some leaves are frozen."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import optx
from tests.helpers import assert_close, assert_same_bits, mostly_full
from tests.training.meshes import KINDS, SPECS, grid, lies_as, placed
from tests.workers import collectives, gradients, linear_loss, mesh_of, simulate, zeros

SHAPES = {"b": (200,), "down": (40, 6), "small": (8,), "up": (10, 40)}
LAYOUT = SPECS | {"small": P("model")}
SPLIT_AXIS = {"down": 1, "up": 2}  # Of the gradients, whose first axis counts the workers.
SETTINGS = {"sparsity": (0.5, 0.95), "rampup_begin_step": 1, "rampup_step": 2}


def shard_by_shard(history, shards):
    """The simulation's sum of updates, with each shard of a large leaf as a leaf of its own."""
    total = {}
    for name in SHAPES:
        axis, parts = SPLIT_AXIS.get(name, 1), shards if name in SPLIT_AXIS else 1
        pieces = [dict(enumerate(np.split(step[name], parts, axis))) for step in history]
        means, _ = simulate(pieces, min_size=100 if name == "small" else 1, **SETTINGS)
        total[name] = -sum(np.concatenate(list(mean.values()), axis - 1) for mean in means)
    return total


def transform(**options):
    return optx.chain(
        optx.dgc(axis_name="data", min_size=200, **SETTINGS), optx.sgd(1.0), **options
    )


@pytest.mark.full
@pytest.mark.parametrize("workers", mostly_full([2, 1], [2]))
@pytest.mark.parametrize("kind", mostly_full(KINDS, ["automatic"]))
def test_each_shard_selects_its_own_share_and_a_nan_in_one_skips_all(kind, workers):
    mesh, history = grid(workers, 4, kind), gradients(4, workers, shapes=SHAPES)
    init, step = optx.data_parallel(linear_loss, transform(), mesh, axis_name="data")
    params = placed(zeros(shapes=SHAPES), mesh, LAYOUT)
    step, state = jax.jit(step, donate_argnums=(0, 1)), init(params)
    (bad,) = gradients(1, workers, shapes=SHAPES)
    bad["up"][-1, 0, -1] = np.nan
    for batch in [*history[:2], bad, *history[2:]]:
        params, state, _ = jax.block_until_ready(step(params, state, batch))
    assert_close(params, shard_by_shard(history, 4), atol=1e-5)
    assert state.inner[0].v["up"].addressable_shards[0].data.shape == (1, 10, 10)
    assert lies_as(state, optx.state_shardings(init, params))


@pytest.mark.full
@pytest.mark.parametrize("check_vma", mostly_full([True, False], [True]))
def test_the_same_in_a_shard_map_over_both_axes(check_vma):
    tx = optx.chain(
        optx.dgc(axis_name="data", min_size=50, **SETTINGS), optx.sgd(1.0), shard_axes="model"
    )
    history = gradients(4, 2, shapes=SHAPES)
    stacked = jax.tree.map(lambda *steps: np.stack(steps, 1), *history)
    specs = {name: P("data", None, *spec) for name, spec in LAYOUT.items()}

    @jax.jit
    @jax.shard_map(mesh=grid(2, 4), in_specs=(specs,), out_specs=LAYOUT, check_vma=check_vma)
    def total(grads):
        state, updates = (
            tx.init(
                {name: g[0, 0] for name, g in grads.items() if name != "small"}
                | {"small": jnp.zeros(2)}
            ),
            [],
        )
        for i in range(4):
            own, state = tx.update({name: g[0, i] for name, g in grads.items()}, state)
            updates.append(own)
        return jax.tree.map(lambda *steps: sum(steps), *updates)

    assert_close(total(stacked), shard_by_shard(history, 4), atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("kind", mostly_full(["automatic", "explicit"], ["automatic"]))
def test_no_leaf_is_gathered(kind):
    if kind == "explicit" and jax.__version_info__ < (0, 12):
        pytest.skip("This jax gathers explicit axes at the edge of a shard_map over another axis.")
    mesh, shapes = grid(2, 4, kind), {"down": (1024, 256), "up": (256, 1024)}
    tx = optx.chain(optx.clip_by_global_norm(1.0), optx.dgc(axis_name="data"), optx.sgd(1.0))
    init, step = optx.data_parallel(linear_loss, tx, mesh, axis_name="data")
    params, (batch,) = placed(zeros(shapes=shapes), mesh), gradients(1, 2, shapes=shapes)
    batch = placed(batch, mesh, {name: P("data", *SPECS[name]) for name in shapes})
    found = collectives(jax.jit(step).lower(params, init(params), batch))
    # Each of two workers sends 66 entries of 8 bytes from its shard of each leaf.
    assert [size for op, size in found if op == "all-gather"] == [2 * 2 * 66 * 8]
    assert sum(size for op, size in found if op != "all-gather") < 100


@pytest.mark.full
def test_shardings_that_were_never_seen_are_asked_for():
    mesh = grid()
    init, step = optx.data_parallel(linear_loss, transform(), mesh, axis_name="data")
    params, (batch,) = placed(zeros(shapes=SHAPES), mesh, LAYOUT), gradients(1, 2, shapes=SHAPES)
    state = jax.eval_shape(init, params)
    with pytest.raises(ValueError, match=r"First call init\(params\)"):
        jax.eval_shape(step, params, state, batch)
    optx.state_shardings(init, params)
    assert jax.eval_shape(step, params, state, batch)[0]["up"].shape == (10, 40)


@pytest.mark.full
def test_lora_pays_for_its_adapters_alone():
    shapes = {"base": (1000, 1000), "lora": (20, 1000)}
    groups = optx.partition({"base": optx.freeze(), "lora": optx.sgd(1.0)}, {k: k for k in shapes})
    tx = optx.chain(optx.dgc(axis_name="workers"), groups)
    init, step = optx.data_parallel(linear_loss, tx, mesh_of(2))
    start, history = zeros(shapes=shapes), gradients(1, 2, shapes=shapes)
    params, state, _ = step(start, init(start), history[0])
    assert sum(x.nbytes for x in jax.tree.leaves(state.inner[0][1:])) == 2 * 8 * 20_000
    assert_same_bits(params["base"], start["base"])
    assert_close(params["lora"], -simulate([{"lora": history[0]["lora"]}])[0][0]["lora"])


@pytest.mark.full
@pytest.mark.lenient
@pytest.mark.parametrize("library", [optx, optax])
def test_decay_with_a_schedule_may_come_before_it(library):
    decay = library.add_decayed_weights(lambda count: 0.5 * count)
    tx = optx.chain(decay, optx.dgc(momentum=0, axis_name="workers"), optx.sgd(1.0))
    init, step = optx.data_parallel(lambda w, x: jnp.sum(w * x), tx, mesh_of(2))
    w, state = 10.0, init(10.0)
    for _ in range(2):
        w, state, _ = step(w, state, np.float32([1, 3]))
    assert w == 8 - (2 + 0.5 * 8)
