"""What the program compiled for an H100 moves and holds. These are counts, and do not vary."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType

import optx
from benchmarks import spread, steps
from optx import amp
from tests.helpers import mostly_full, step_fn
from tools.h100 import plan

HEAD = amp.dynamic_loss_scale(), optx.clip_by_global_norm(1.0)


def per_parameter(tx, dtype):
    params = jax.ShapeDtypeStruct((2048, 2048), dtype)
    found = plan(
        step_fn(tx), params, jax.eval_shape(tx.init, params), params, donate_argnums=(0, 1)
    )
    assert found.conditionals == 0
    return found.bytes_moved / params.size, found.temp_bytes / params.size


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_the_guarded_step_reads_the_gradients_twice_and_needs_no_scratch(dtype):
    moved, scratch = per_parameter(amp.master_weights(optx.chain(*HEAD, optx.adam())), dtype)
    assert 28 < moved < 33
    assert scratch < 0.05


def test_check_updates_needs_no_more_scratch_than_the_compact_state_takes():
    checked = optx.chain(*HEAD, optx.adamw(state_dtype="int8"), check_updates=True)
    _, scratch = per_parameter(amp.master_weights(checked, extra_bits=8), jnp.bfloat16)
    assert scratch < 3.2


def test_gates_add_no_pass_no_conditional_and_no_scratch():
    gates = optx.skip_spikes(), optx.skip_if(lambda norm: norm > 100)
    plain, gated = (
        per_parameter(optx.chain(HEAD[0], *own, HEAD[1], optx.adam()), jnp.float32)
        for own in ((), gates)
    )
    assert gated == pytest.approx(plain, abs=0.01)


@pytest.mark.lenient
@pytest.mark.parametrize("optimizer", [optx.adam, optx.nadam])
def test_a_small_tree_takes_no_more_kernels_than_under_guarded_optax(optimizer):
    shapes = [(50257, 384), (384, 1536), (1536,), (1536, 384), (384,)]  # An embedding and a head.

    def kernels(contender):
        arguments = contender.abstract_arguments(shapes)
        return plan(contender.step, *arguments, donate_argnums=(0, 1)).kernels

    assert kernels(steps.Contender(steps.guarded(optimizer()))) <= kernels(steps.guarded_optax())


@pytest.mark.lenient
@pytest.mark.parametrize("name", mostly_full(["adamw", "lion", "schedule_free_adamw"], ["adamw"]))
def test_an_optimizer_of_optaxs_pays_the_guards_read_and_that_of_its_trial(name):
    tx = (optax.contrib.schedule_free_adamw if "free" in name else getattr(optax, name))(1e-3)
    bare = per_parameter(tx, jnp.float32)
    for check, reads in (None, {"lion": 16}.get(name, 20)), (False, 4):
        ours = per_parameter(optx.chain(*HEAD, tx, check_updates=check), jnp.float32)
        assert ours[0] < bare[0] + reads + 0.05
        assert ours[1] < bare[1] + 0.05


def test_rounding_at_random_adds_no_pass():
    moved, scratch = per_parameter(optx.chain(*HEAD, optx.adam()), jnp.bfloat16)
    assert moved < 24.05
    assert scratch < 0.05


COMPACT = {
    "muon": optx.compact(optax.contrib.muon(1e-2), mu="int8"),
    "lion": optx.compact(optax.lion(1e-3), mu="int8"),
    "adabelief": optx.compact(optax.adabelief(3e-3), mu="int8", nu="int8"),
}


@pytest.mark.lenient
@pytest.mark.parametrize("name", mostly_full(COMPACT, ["lion"]))
def test_compact_state_is_never_whole_in_float32(name):
    # The results of a costly stage are held until its trial is judged, unless it is trusted.
    check = False if name == "muon" else None
    stages = optx.chain(optx.clip_by_global_norm(1.0), COMPACT[name], check_updates=check)
    tx = optx.amp.master_weights(stages, extra_bits=8)
    contender = steps.Contender(tx, dtype=jnp.bfloat16)
    arguments = contender.abstract_arguments([(512, 512)] * 16)
    for found in (
        plan(contender.step, *arguments, donate_argnums=(0, 1)),
        plan(contender.tx.init, arguments[0]),
    ):
        assert found.temp_bytes < 2 * 16 * 512**2


@pytest.mark.parametrize(
    "kind", mostly_full([AxisType.Auto, AxisType.Explicit], [AxisType.Explicit])
)
def test_a_spread_state_costs_no_more_traffic_than_an_all_reduce(kind):
    found = spread.costs([(4096, 11008), (11008, 4096), (4096,)], kind, "data")
    assert 4.3 < found.held < 4.5
    assert 0.99 < found.traffic < 1.01
