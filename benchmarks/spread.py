"""What a state that is spread over 8 H100s holds on each, and moves between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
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


def fsdp():
    """The manual's recipe, on 8 residual MLPs with the widths of Llama 3 8B."""
    if not harness.can_plan():
        return
    mesh = Mesh(h100.cards(CARDS), ("data",))
    whole, split = NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("data"))
    in_rows = lambda y: jax.lax.with_sharding_constraint(y, split)

    def make(rngs, sizes=(4096, 14336)):
        pair = lambda: nnx.List([nnx.Linear(*own, rngs=rngs) for own in (sizes, sizes[::-1])])
        return nnx.List([pair() for _ in range(8)])

    def loss_fn(params, x):
        for up, down in nnx.merge(graph, params):
            x = in_rows(x + down(in_rows(jax.nn.gelu(up(x)))))
        return jnp.mean(x**2)

    def step(params, state, x):
        updates, state = tx.update(jax.grad(optx.amp.auto_cast(loss_fn))(params, x), state, params)
        return optx.apply_updates(params, updates), state

    tx = optx.chain(optx.skip_spikes(), optx.clip_by_global_norm(1.0), optx.adamw())
    graph, params = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    placed = lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to)
    params = jax.tree.map(lambda x: placed(x, split if x.ndim > 1 else whole), params)
    shardings = optx.state_shardings(tx, params, spread_over="data")
    state = jax.tree.map(placed, jax.eval_shape(tx.init, params), shardings)
    x = jax.ShapeDtypeStruct((CARDS * 1024, 4096), jnp.float32, sharding=split)
    homes = jax.tree.map(lambda x: x.sharding, params), shardings
    compiled = (
        jax.jit(step, donate_argnums=(0, 1), out_shardings=homes).lower(params, state, x).compile()
    )
    memory, size = compiled.memory_analysis(), sum(x.size for x in jax.tree.leaves(params))
    found = (
        memory.argument_size_in_bytes,
        memory.temp_size_in_bytes,
        Program.of(compiled).received(),
    )
    harness.print_table(
        f"FSDP of {size / 1e6:.0f}M parameters on {CARDS} H100s, in bytes a parameter and a card",
        ["Held", "Scratch", "Received"],
        [[f"{x / size:.2f}" for x in found]],
    )


if __name__ == "__main__":
    harness.main(__doc__, [llama, fsdp])
