"""Whole training steps, backward pass included, to compare between the CPU and a GPU's program.

The tests run the GPU's side as a replay, and `python3 run.py bench gpu` runs it on a real card.
The loss is linear and its inputs are small integers, so the gradients are exact in every dtype.
Any difference is then the optimizer's, and not the model's rounding.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optx
from optx import amp

STEPS = 6
OVERFLOWS = 2, 5
RATE = 1e-4  # Far below a half parameter's last place, so that the masters do the work.
SCALE = 16


class Case(NamedTuple):
    tx: Any  # It must have master weights.
    dtype: str  # The matrices' half dtype.
    spike: float | None = None  # What is added to a bad step's gradients. By default they overflow.


class Program(NamedTuple):
    """How the steps are compiled."""

    steps: int  # In one program, where the compiler sees from each step into the next.
    library: Any  # Whose `apply_updates` adds the updates.

    def __str__(self):
        return f"{self.steps} at a time, {self.library.__name__}.apply_updates"


def _case(dtype, *stages, extra_bits=None, gates=(), **options):
    head = amp.dynamic_loss_scale(SCALE), *gates, optx.clip_by_global_norm(100.0)
    return Case(
        amp.master_weights(optx.chain(*head, *stages, **options), extra_bits=extra_bits), dtype
    )


_adam = lambda state_dtype: optx.adamw(RATE, state_dtype=state_dtype)
_dgc = lambda wire: (optx.dgc(sparsity=(0.75,), min_size=4096, wire=wire), optx.sgd(RATE))
_SPIKES, _LARGE = optx.skip_spikes(window=4, threshold=100), optx.skip_if(lambda norm: norm > 1e5)
CASES = {
    "float16, float32 masters and moments": _case("float16", _adam(None)),
    "float16, 16 extra bits, int8 moments": _case("float16", _adam("int8"), extra_bits=16),
    "float16, 8 extra bits, bfloat16 moments": _case("float16", _adam("bfloat16"), extra_bits=8),
    "bfloat16, float32 masters, NAdam": _case("bfloat16", optx.nadam(RATE)),
    "bfloat16, 16 extra bits, bfloat16 moments": _case(
        "bfloat16", _adam("bfloat16"), extra_bits=16
    ),
    "bfloat16, 8 extra bits, int8 moments": _case("bfloat16", _adam("int8"), extra_bits=8),
    "dgc": _case("float16", *_dgc("exact")),
    "dgc, compact wire": _case("bfloat16", *_dgc("compact"), extra_bits=16),
    "accumulate": _case("float16", optx.accumulate(_adam(None), 2)),
    "average_weights": _case("bfloat16", _adam(None), optx.average_weights(), extra_bits=16),
    "a stage of optax's": _case("float16", optax.adamw(RATE)),
    "Lion in int8": _case("bfloat16", optx.compact(optax.lion(RATE), mu="int8"), extra_bits=8),
    "AdaBelief, compact, with norms": _case(
        "float16",
        optx.compact(optax.adabelief(RATE), mu="bfloat16", nu="int8"),
        optx.record_norms("updates", per_leaf=True),
        gates=[optx.record_norms("grads", per_leaf=True)],
    ),
    # In bfloat16 the planted gradients can stay finite, and then only a gate can skip them.
    "skip_spikes": _case("bfloat16", _adam(None), gates=[_SPIKES])._replace(spike=1e4),
    "skip_if": _case("bfloat16", _adam(None), gates=[_LARGE])._replace(spike=1e4),
    "check_updates": _case("bfloat16", _adam("int8"), extra_bits=8, check_updates=True),
}
PROGRAMS = [Program(steps, library) for steps in (1, 3) for library in (optx, optax)]


class Outcome(NamedTuple):
    params: Any
    masters: Any
    state: Any
    taken: list[bool]  # For each step, whether it was not skipped.


def _start(case):
    rng = np.random.default_rng(0)
    draw = lambda *shape: (0.1 * rng.standard_normal(shape)).astype(np.float32)
    half = lambda x: x.astype(jnp.dtype(case.dtype))
    params = {"embed": half(draw(64, 128)), "w": half(draw(128, 64)), "b": draw(64)}
    return jax.device_get((params, jax.jit(case.tx.init)(params)))


def _batches(case, overflows):
    rng = np.random.default_rng(1)
    small = lambda *shape: rng.integers(-3, 4, (STEPS, *shape)).astype(np.float32)
    # In float16 each row's gradient stays finite. Their sum in one row of the embedding is finite
    # in float32, and overflows only in the last cast, which is the one that a GPU may delete.
    spike = case.spike or (3000 if case.dtype == "float16" else 2.0**100)
    tokens = rng.integers(64, size=(STEPS, 32))
    tokens[list(overflows)] = 0
    return {
        "tokens": tokens.astype(np.int32),
        "lookup": small(32, 128),
        "x": small(16, 128),
        "output": small(16, 64),
        "spike": np.float32([spike * (i in overflows) for i in range(STEPS)]),
    }


def _loss(params, batch):
    """Its backward pass has a scatter, as an embedding's does, and a matmul."""
    rows = params["embed"][batch["tokens"]]
    y = batch["x"] @ params["w"] + params["b"][None]
    return jnp.sum(rows * (batch["lookup"] + batch["spike"])) + jnp.sum(y * batch["output"])


def _steps(case, program):
    loss = amp.auto_cast(_loss, dtype=case.dtype, level="O2")

    def step(carry, batch):
        params, state = carry
        _, grads = amp.value_and_grad(loss, state)(params, batch)
        updates, state = case.tx.update(grads, state, params)
        return (program.library.apply_updates(params, updates), state), optx.report(state).finite

    return lambda carry, batches: jax.lax.scan(step, carry, batches, unroll=True)


def train(case, program, compile):
    """The outcomes without overflows and with them. `compile(fn, *args)` makes `fn` runnable."""
    start, outcomes, run = _start(case), [], None
    for overflows in ((), OVERFLOWS):
        carry, taken = start, []
        for i in range(0, STEPS, program.steps):
            part = {k: x[i : i + program.steps] for k, x in _batches(case, overflows).items()}
            run = run or compile(_steps(case, program), carry, part)
            carry, finite = jax.device_get(run(carry, part))
            taken += finite.tolist()
        params, state = carry
        masters = amp.master_params(state, params)
        outcomes.append(Outcome(params, jax.device_get(masters), state, taken))
    return outcomes


def on(device):
    """A `compile` for `train` that runs the steps on `device`."""
    return lambda fn, *_: functools.partial(_run_on, device, jax.jit(fn))


def _run_on(device, fn, *args):
    return fn(*jax.device_put(args, device))


@functools.cache
def on_the_cpu(case):
    return train(case, PROGRAMS[0], on(jax.devices("cpu")[0]))


def differences(case, program, compile):
    """What the compiled steps get wrong, in words. It is empty if they agree with the CPU's."""
    found, start = [], _start(case)[0]
    runs = zip(((), OVERFLOWS), train(case, program, compile), on_the_cpu(case), strict=True)
    for overflows, actual, expected in runs:
        found += (
            f"{text}, with overflows at {overflows}"
            for text in _faults(actual, expected, start, overflows)
        )
    return found


def _faults(actual, expected, start, overflows):
    wide = lambda x: np.asarray(x).astype(np.float64)
    for side, outcome in (("GPU", actual), ("CPU", expected)):
        if (skipped := [i for i, ok in enumerate(outcome.taken) if not ok]) != list(overflows):
            yield f"The {side} skipped the steps {skipped}"
    # At the head of a chain, `record_norms` notes the norms of a skipped step too.
    is_norms = lambda node: isinstance(node, optx.states.NormsState)
    held = jax.tree.leaves((actual.params, actual.state.inner), is_norms)
    if not all(is_norms(x) or np.isfinite(wide(x)).all() for x in held):
        yield "The parameters or the state are not finite"
    if not any((wide(expected.masters[key]) != wide(x)).any() for key, x in start.items()):
        yield "No parameter moved"
    for key, param in actual.params.items():
        master, reference = wide(actual.masters[key]), wide(expected.masters[key])
        error, moved = (
            np.linalg.norm(master - reference),
            np.linalg.norm(reference - wide(start[key])),
        )
        if not error <= 0.01 * moved:
            yield f"The master of {key} is off by {error:.2g} after moving by {moved:.2g}"
        # Where a remainder saturates, the master is next to a tie, which may round either way.
        if np.mean(actual.masters[key].astype(param.dtype) != param) > 1e-3:
            yield f"The parameter {key} is not its master, rounded"
