"""What a state that is spread over 8 H100s holds on each, and moves between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding

import optx
from benchmarks import harness, trees
from tools import h100
from tools.hlo import Program

CARDS = 8
TX = optx.amp.master_weights(
    optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(state_dtype="int8")), extra_bits=8
)


class Costs(NamedTuple):
    """The first two are in bytes for each parameter, on one card."""

    held: float
    scratch: float
    traffic: float  # Relative to an all-reduce of the gradients.


def costs(shapes, kind, spread_over):
    """Those of a step that starts from each card's own gradients, and averages them."""
    mesh = Mesh(h100.cards(CARDS), ("data",), axis_types=(kind,))
    whole, split = NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("data"))
    params = [jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=whole) for s in shapes]
    grads = [jax.ShapeDtypeStruct((CARDS, *s), jnp.bfloat16, sharding=split) for s in shapes]
    shardings = optx.state_shardings(TX, params, spread_over=spread_over)
    state = jax.tree.map(
        lambda x, to: x.update(sharding=to), jax.eval_shape(TX.init, params), shardings
    )

    def step(params, state, grads):
        mean = [jax.lax.reduce_sum(g / CARDS, (0,)) for g in grads]
        updates, state = TX.update(mean, state, params)
        return optx.apply_updates(params, updates), state

    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(whole, shardings))
    compiled, size = step.lower(params, state, grads).compile(), trees.size(shapes)
    memory, all_reduce = compiled.memory_analysis(), 2 * (CARDS - 1) / CARDS * 2 * size
    sizes = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    return Costs(*(n / size for n in sizes), Program.of(compiled).received() / all_reduce)


def llama():
    if not harness.can_plan():
        return
    runs = {
        "replicated": (AxisType.Auto, None),
        "spread, automatic mesh": (AxisType.Auto, "data"),
        "spread, explicit mesh": (AxisType.Explicit, "data"),
    }
    harness.print_table(
        f"Llama 7B in bfloat16, with int8 AdamW and 8 extra bits, compiled for {CARDS} H100s",
        ["State", "Bytes held a parameter", "Scratch", "Traffic over an all-reduce"],
        [[name, *(f"{x:.2f}" for x in costs(trees.llama(), *run))] for name, run in runs.items()],
    )


if __name__ == "__main__":
    harness.main(__doc__, [llama])
