"""Each workaround of `optx/_base/xla.py` cures its symptom, and the plain operation still has it.

A row that is skipped as "not needed" names a workaround that this version of jax can do without.
"""

import ast
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optx
from benchmarks.steps import Contender, compressed, guarded
from optx import amp
from optx._base import xla
from tests.helpers import assert_same_bits, find, step_fn
from tools.h100 import plan
from tools.hlo import Program
from tools.plain_xla import PLAIN, without
from tools.replay import replay

SHAPE = (512, 512)
ADAM = Contender(guarded(optx.adam()))
BFLOAT16_ADAM = Contender(guarded(optx.adam(state_dtype="bfloat16")))
CHECKED_ADAM = Contender(optx.chain(optx.adam(), check_updates=True))
FLOAT16_ADAM = Contender(amp.master_weights(ADAM.tx), dtype=jnp.float16)
INT8_ADAM = Contender(
    amp.master_weights(guarded(optx.adam(state_dtype="int8")), extra_bits=8), dtype=jnp.bfloat16
)
UNSCALED_ADAM = Contender(optx.chain(optx.adam()))
RAMP = compressed(sparsity=(0.75, 0.999), rampup_step=2)


def scratch(contender, leaves=2):
    """The bytes of scratch memory for each parameter, on a CPU."""
    compiled = contender.compile([SHAPE] * leaves)
    return compiled.memory_analysis().temp_size_in_bytes / (leaves * np.prod(SHAPE))


def instructions(contender, op):
    return Program.of(contender.compile([SHAPE] * 2)).count(op)


def h100_plan(contender):
    return plan(contender.step, *contender.abstract_arguments([SHAPE] * 2), donate_argnums=(0, 1))


def values_lost_to_an_overflow():
    """How many weights and buffers turn non-finite when the gradients overflow their cast."""
    tx = amp.master_weights(optx.chain(optx.dgc(min_size=4), optx.sgd(0.1)))
    step = lambda params, state, wide: step_fn(tx)(params, state, wide.astype(jnp.float16))
    params = jnp.zeros((32, 128), jnp.float16)
    args = params, tx.init(params), np.full(params.shape, 1e5, np.float32)
    params, state = replay(step, *args)(*args)
    return sum(np.sum(~np.isfinite(x)) for x in jax.tree.leaves((params, state.inner)))


def masters_that_lose_a_small_update():
    tx, params = amp.master_weights(optx.sgd(1.0), extra_bits=16), jnp.ones(512, jnp.bfloat16)
    args = params, tx.init(params), jnp.full_like(params, 2.0**-12)
    params, state = replay(step_fn(tx), *args)(*args)
    return np.sum(np.asarray(amp.master_params(state, params)) != 1 - 2.0**-12)


def moments_that_a_skipped_step_changes():
    """The moments start with every pattern of 16 bits."""
    tx, patterns = BFLOAT16_ADAM.tx, np.arange(2**16, dtype=np.uint16)
    grads = jnp.full(patterns.shape, jnp.nan)
    fill = lambda x: patterns.view(x.dtype) if x.dtype == jnp.bfloat16 else x
    _, state = jax.jit(tx.update)(grads, jax.tree.map(fill, tx.init(grads)))
    return np.sum(np.asarray(find(state, optx.AdamState).mu).view(np.uint16) != patterns)


def distinct_kernels():
    """How many kernels differ in more than their names, for eight leaves of one shape."""
    program = Program.of(BFLOAT16_ADAM.compile([SHAPE] * 8))
    fusions = (i for i in program.instructions(program.entry) if i.op == "fusion")
    bodies = (program.instructions(*program.called_by(i)) for i in fusions)
    described = lambda i: (i.op, i.type, i.arguments * (i.op == "constant"))
    return len({tuple(sorted(map(described, body))) for body in bodies})


def reductions_evaluated_by_the_compiler():
    tx, params = optx.compact(optx.trace(0.9), trace="int8"), jnp.ones((64, 64))
    return 2 - min(Program.of(jax.jit(tx.init).lower(params).compile()).count("reduce"), 2)


def scalars_left_to_weigh():
    """Of the verdict and a bias correction, how many reach all leaves' kernels with no barrier.

    The symptom itself is a time, which `bench compile_time` measures.
    """
    contender = Contender(optx.chain(optax.adam(1e-3)))
    with jax.numpy_dtype_promotion("standard"):
        program = jax.make_jaxpr(contender.step)(*contender.abstract_arguments([(4,)] * 40))
    barriers = (e for e in program.eqns if e.primitive.name == "optimization_barrier")
    return len(
        {"bool", "float32"}
        - {v.aval.dtype.name for e in barriers for v in e.outvars if not v.aval.shape}
    )


class Row(NamedTuple):
    name: str
    measure: Callable[[], float]
    limit: float  # A larger measure is the symptom.
    on_h100: bool = False


ROWS = [
    # The first row is cheap, and the only one that runs without `--full`.
    Row("weighted_square", lambda: scratch(UNSCALED_ADAM), 0.5),
    Row("LONGEST_FUSED_AXIS", lambda: scratch(FLOAT16_ADAM), 0.5),
    Row("pinned", values_lost_to_an_overflow, 0, on_h100=True),
    Row("rounded", masters_that_lose_a_small_update, 0, on_h100=True),
    Row("keep_bfloat16", moments_that_a_skipped_step_changes, 0),
    Row("materialized_on_cpu", lambda: scratch(BFLOAT16_ADAM), 0.5),
    # The indices come from counting bits, so each repeat of their arithmetic adds more `popcnt`s.
    Row("materialized_indices", lambda: instructions(compressed(), "popcnt"), 35),
    Row("unmerged", lambda: scratch(CHECKED_ADAM), 4),
    Row("unmerged", lambda: h100_plan(INT8_ADAM).bytes_moved / (2 * np.prod(SHAPE)), 16, True),
    Row("fused_reduction", lambda: scratch(FLOAT16_ADAM), 0.5),
    Row("largest_byte", lambda: scratch(CHECKED_ADAM), 1.5),
    Row("weighted_sum", lambda: scratch(compressed(nesterov=True)), 1),
    Row("unhoisted", lambda: scratch(RAMP), 6),
    Row("set_in_place", lambda: scratch(compressed()), 1),
    # The mean of a dense phase takes 4 of these bytes.
    Row("zeros_after", lambda: scratch(compressed(rampup_begin_step=1)), 5),
    Row("ordered_after", lambda: scratch(ADAM, leaves=8), 0.05),
    Row("overwriting", lambda: instructions(ADAM, "copy"), 6),
    Row("each_if", lambda: scratch(compressed()), 1),
    Row("rare_branch", lambda: h100_plan(RAMP).temp_bytes / (2 * np.prod(SHAPE)), 6, on_h100=True),
    Row("in_one_kernel", lambda: h100_plan(ADAM).kernels, 15, on_h100=True),
    Row("hide_constant", distinct_kernels, 30),
    Row("computed_once", scalars_left_to_weigh, 0),
    Row("unfolded", reductions_evaluated_by_the_compiler, 0),
]


@pytest.mark.full
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name + " on an H100" * row.on_h100)
def test_a_workaround_cures_its_symptom_and_is_still_needed(row, request):
    if row.on_h100:
        request.getfixturevalue("replayer")
    if row.name == "materialized_on_cpu" and jax.__version_info__ < (0, 11):
        ignored = pytest.mark.xfail(
            reason="jax 0.10 ignores it.", raises=AssertionError, strict=True
        )
        request.applymarker(ignored)
    cured = row.measure()
    assert cured <= row.limit
    with without(row.name):
        plain = row.measure()
    figures = f"{cured:.3g} with it and {plain:.3g} without"
    print(f"xla.{row.name} measures {figures}.")  # `-rP` shows this.
    if plain <= row.limit:
        pytest.skip(f"xla.{row.name} is not needed under jax {jax.__version__}: {figures}.")


def awkward(dtype):
    info = jnp.finfo(dtype)
    sizes = 0, info.smallest_subnormal, info.tiny, info.eps, 1, info.max, np.inf
    return np.array([*sizes, *(-float(x) for x in sizes)], np.float64).astype(dtype)


def steps_on_awkward_gradients():
    """Each gradient has one entry that is not zero, since the two forms add in different orders."""
    results, zeros = [], np.zeros((256, 128), np.float32)
    for scale in (1024.0, 2.0**-70):  # Only the second makes the gain larger than 1.
        tx = optx.chain(amp.static_loss_scale(scale), optx.clip_by_global_norm(1.0))
        update, state = jax.jit(tx.update), tx.init(zeros)
        for value in [*awkward(jnp.float32), np.nan, 3 * scale]:
            grads = zeros.copy()
            grads[3, 5] = value
            results.append(update(grads, state))
    return results


ONLY_FASTER = {
    "unless_one": steps_on_awkward_gradients,
}


@pytest.mark.full
@pytest.mark.parametrize("name", ONLY_FASTER)
def test_a_workaround_that_only_saves_time_gives_the_bits_of_the_plain_operation(name):
    with without(name):
        plain = ONLY_FASTER[name]()
    assert_same_bits(ONLY_FASTER[name](), plain)


def test_every_workaround_has_a_plain_operation_and_a_row():
    body = ast.parse(inspect.getsource(xla)).body
    imports = (node for node in body if isinstance(node, ast.Import | ast.ImportFrom))
    imported = {alias.asname or alias.name for node in imports for alias in node.names}
    public = {name for name in vars(xla) if not name.startswith("_")} - imported - {"T"}
    assert public == set(PLAIN)
    assert public == {row.name for row in ROWS} | set(ONLY_FASTER)


@pytest.mark.full
def test_code_that_no_longer_reaches_a_workaround_is_not_taken_to_do_without_it():
    with pytest.raises(RuntimeError, match=r"never calls xla\.zeros_after"), without("zeros_after"):
        scratch(ADAM)
