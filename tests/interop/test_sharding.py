"""Parameters sharded over 8 devices, and ensembles under vmap."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optx
from optx import amp
from tests.catalog import by_rank, running_sum
from tests.helpers import (
    assert_close,
    assert_same_bits,
    mostly_full,
    poisoned,
    random_tree,
    run,
    step_fn,
)
from tools.hlo import Program

# Sharded by rows; by columns, with many blocks a shard or many shards a block; or not at all.
LEAVES = {
    "w": ((200, 128), P("fsdp")),
    "wide": ((32, 1536), P(None, "fsdp")),
    "narrow": ((96, 192), P(None, "fsdp")),
    "tall": ((1024, 6), P("fsdp")),
    "b": ((64,), P("fsdp")),
    "b2": ((64,), P()),
}
HEAD = amp.dynamic_loss_scale(4), optx.clip_by_global_norm(1)
GROUPS = optx.partition({"matrix": optx.nadamw(0.1), "other": optx.sgd(0.1, momentum=0.9)}, by_rank)
TRANSFORMS = {
    "adam": (optx.chain(*HEAD, optx.adam(0.1, amsgrad=True)), jnp.float32),
    "groups": (optx.chain(*HEAD, optx.accumulate(GROUPS, 2)), jnp.float32),
    "checked": (optx.chain(optx.clip_by_norm(1), running_sum(), check_updates=True), jnp.float32),
    "masters": (amp.master_weights(optx.chain(*HEAD, optx.adamw(0.1))), jnp.float16),
    **{
        name: (
            amp.master_weights(
                optx.chain(*HEAD, optx.adam(0.1, state_dtype=name)), extra_bits=bits
            ),
            jnp.bfloat16,
        )
        for name, bits in [("bfloat16", 16), ("int8", 8)]
    },
}


def tree(seed, dtype):
    rng = np.random.default_rng(seed)
    return {key: jnp.asarray(rng.normal(size=shape), dtype) for key, (shape, _) in LEAVES.items()}


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(TRANSFORMS, ["masters"]))
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_fsdp(name, kind):
    (tx, dtype), mesh = TRANSFORMS[name], jax.make_mesh((8,), ("fsdp",), (kind,))
    shardings = {key: NamedSharding(mesh, spec) for key, (_, spec) in LEAVES.items()}
    gradients = [tree(1, dtype), poisoned(tree(2, dtype)), tree(3, dtype)]
    alone, alone_state = run(tx, tree(0, dtype), gradients)
    params, *gradients = (jax.device_put(x, shardings) for x in (tree(0, dtype), *gradients))

    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        start = state = tx.init(params)
        step = jax.jit(step_fn(tx)).lower(params, state, gradients[0]).compile()
        for grads in gradients:  # A compiled step refuses an argument that is sharded otherwise.
            params, state = step(params, state, grads)
        assert "['w']: NaN" in optx.explain(state, params)

    for (path, old), new in zip(
        jax.tree.leaves_with_path(start), jax.tree.leaves(state), strict=True
    ):
        assert new.sharding.is_equivalent_to(old.sharding, new.ndim), path
        for key, (shape, _) in LEAVES.items():
            if new.shape == shape and jax.tree_util.DictKey(key) in path:
                assert new.sharding.is_equivalent_to(shardings[key], new.ndim), path
    assert all(params[k].sharding.is_equivalent_to(shardings[k], params[k].ndim) for k in LEAVES)
    # Only sums cross devices, and with int8 the 96 × 2 peaks of the blocks that span shards.
    largest = max(shape.size for c in Program.of(step).collectives() for shape in c.shapes)
    assert largest <= (192 if name == "int8" else len(LEAVES))

    if dtype != jnp.float32:
        params, alone = amp.master_params(state, params), amp.master_params(alone_state, alone)
    # The norm is summed in another order, which can tip a stochastic rounding here and there,
    # and shows where Adam divides a mean that nearly cancelled.
    errors = np.concatenate(
        [np.ravel(np.asarray(params[k]) - np.asarray(alone[k])) for k in LEAVES]
    )
    assert np.mean(abs(errors) > 1e-6) <= (0.01 if dtype == jnp.bfloat16 else 0.001)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_replicas_round_alike(state_dtype):
    mesh, tx = jax.make_mesh((8,), ("data",), (AxisType.Auto,)), optx.adam(state_dtype=state_dtype)
    grads = tree(1, jnp.float32)["w"]
    update = jax.shard_map(tx.update, mesh=mesh, in_specs=P(), out_specs=P())
    updates, _ = jax.jit(update)(grads, tx.init(grads))
    assert len({np.asarray(shard.data).tobytes() for shard in updates.addressable_shards}) == 1


@pytest.mark.full
def test_under_vmap_each_member_skips_alone():
    def train(rate, params, grads):
        tx = optx.chain(amp.dynamic_loss_scale(4), optx.clip_by_global_norm(1), optx.adam(rate))
        params, state = step_fn(tx)(params, tx.init(params), grads)
        return params, optx.report(state)

    members = [(0.1 * i, random_tree(i), random_tree(9)) for i in (1, 2, 3)]
    members[1] = *members[1][:2], poisoned(random_tree(9))
    params, report = jax.vmap(train)(*jax.tree.map(lambda *xs: jnp.array(xs), *members))
    assert (report.finite.tolist(), report.loss_scale.tolist()) == ([True, False, True], [4, 2, 4])
    assert_same_bits(params["w"][1], random_tree(2)["w"])
    for i, member in enumerate(members):
        assert_close(params["w"][i], train(*member)[0]["w"])


def test_a_clip_of_each_leaf_keeps_a_replicated_leaf_replicated():
    tx, specs = optx.chain(optx.clip_by_norm(1.0), shard_axes="m"), {"w": P("m"), "b": P()}
    mesh = jax.make_mesh((2,), ("m",), (AxisType.Auto,))
    clip = lambda grads: tx.update(grads, tx.init(grads))[0]
    clipped = jax.jit(jax.shard_map(clip, mesh=mesh, in_specs=(specs,), out_specs=specs))
    assert_close(clipped({"w": jnp.ones(2), "b": jnp.array([3.0, 4.0])})["b"], [0.6, 0.8])
