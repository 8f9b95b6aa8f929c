"""`train_step` beside the same step written by hand: its time, its memory and its traffic."""

import functools
import statistics

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding

import optx
from benchmarks import llama
from benchmarks.harness import can_plan, interleave, main, print_table, ratio
from tools import h100
from tools.hlo import Program

CARDS = 8
TX = optx.chain(optx.clip_by_global_norm(1.0), optx.adamw(1e-3))
LOSS = optx.amp.auto_cast(llama.loss)


def by_hand(value_and_grad):
    def step(params, state, batch):
        loss, grads = value_and_grad(params, batch)
        updates, state = TX.update(grads, state, params, loss=loss)
        return optx.apply_updates(params, updates), state, loss

    return step


def shapes_of(size):
    params = jax.eval_shape(lambda: llama.init(size))
    return params, jax.eval_shape(TX.init, params), jax.eval_shape(lambda: llama.tokens(size))


def repeated(step, *args):
    """A function that takes one more step on each call. The batch is the last argument."""
    carry = list(args[:-1])

    def run():
        *carry[:], loss = step(*carry, args[-1])
        return loss

    return run


def speed():
    size, rows = llama.Size(4, 256, 768, 2048, 8, 128), []
    steps = {
        "by hand": jax.jit(by_hand(jax.value_and_grad(llama.loss)), donate_argnums=(0, 1)),
        "train_step": optx.train_step(llama.loss, TX)[1],
    }
    fresh = lambda: (params := llama.init(size), TX.init(params), llama.tokens(size))
    seconds = interleave({name: repeated(step, *fresh()) for name, step in steps.items()}, 40)
    rows.append(("A CPU's time", f"{ratio(seconds['train_step'], seconds['by hand']):.3f}"))
    if can_plan():
        options = {"donate_argnums": (0, 1), "compiler_options": h100.CUBLAS}
        both = optx.train_step(LOSS, TX)[1], by_hand(jax.value_and_grad(LOSS))
        ours, theirs = (h100.plan(step, *shapes_of(llama.WIDE), **options) for step in both)
        ms = lambda plan: plan.gemm_ms + plan.other_ms
        rows.append(("The H100's cost model", f"{ms(ours) / ms(theirs):.3f}"))
    print_table("A Llama step", ("Measure", "train_step over by hand"), rows)


def scratch():
    if not can_plan():
        return
    size = llama.WIDE._replace(rows=8)
    mean = optax.microbatch(
        jax.value_and_grad(LOSS), 1, 1, optax.microbatching.AccumulationType.MEAN
    )
    steps = {
        "train_step": optx.train_step(LOSS, TX, micro_batches=8)[1],
        "optax.microbatch": by_hand(mean),
    }
    plans = {k: h100.plan(x, *shapes_of(size), donate_argnums=(0, 1)) for k, x in steps.items()}
    rows = [(name, f"{plan.temp_bytes / 1e9:.3f}") for name, plan in plans.items()]
    print_table("The H100's scratch for a Llama with 8 micro-batches", ("Step", "GB"), rows)


def on_cards(loss_fn, params, batch, spec_of, kind=AxisType.Auto, **options):
    """The step, compiled for the cards. `spec_of(param)` says how a parameter is split."""
    mesh = Mesh(h100.cards(CARDS), ("data",), axis_types=(kind,))
    placed = lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to)
    params = jax.tree.map(lambda x: placed(x, NamedSharding(mesh, spec_of(x))), params)
    init, step = optx.train_step(loss_fn, TX, **options)
    homes = jax.tree.map(lambda x: x.sharding, params), optx.state_shardings(init, params)
    state = jax.tree.map(placed, jax.eval_shape(TX.init, params), homes[1])
    batch = placed(batch, NamedSharding(mesh, jax.P("data")))
    step = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*homes, None))
    return step.lower(params, state, batch).compile()


def mlps(layers=8, sizes=(4096, 14336)):
    """The shapes of residual MLPs, by default with the widths of Llama 3 8B."""
    shape = lambda *dims: jax.ShapeDtypeStruct(dims, jnp.float32)
    linear = lambda a, b: {"kernel": shape(a, b), "bias": shape(b)}
    return [(linear(*sizes), linear(*sizes[::-1])) for _ in range(layers)]


def mlp_loss(params, x, hint=lambda x: x, is_scanned=False):
    def layer(x, weights):
        up, down = weights
        hidden = hint(jax.nn.gelu(x @ up["kernel"] + up["bias"][None]))
        return hint(x + hidden @ down["kernel"] + down["bias"][None]), None

    for weights in () if is_scanned else params:
        x, _ = layer(x, weights)
    return jnp.mean((jax.lax.scan(layer, x, params)[0] if is_scanned else x) ** 2)


def count_of(params):
    return sum(x.size for x in jax.tree.leaves(params))


def exchanges(kind, spread_over, is_scanned=False, batch_weight=None):
    """What a card receives in a step of 4 micro-batches, over one all-reduce of the gradients."""
    params, batch = mlps(2, (1024, 4096)), jax.ShapeDtypeStruct((4 * CARDS * 16, 1024), jnp.float32)
    if is_scanned:
        params = jax.tree.map(lambda x: x.update(shape=(2, *x.shape)), params[0])
    loss_fn = optx.amp.auto_cast(lambda params, x: mlp_loss(params, x, is_scanned=is_scanned))
    options = {"micro_batches": 4, "spread_over": spread_over, "batch_weight": batch_weight}
    compiled = on_cards(loss_fn, params, batch, lambda _: jax.P(), kind, **options)
    return Program.of(compiled).received("size") / (2 * (CARDS - 1) / CARDS * count_of(params))


def replicated():
    if not can_plan():
        return
    models = {
        "In a Python loop": {},
        "The same, with batch_weight": {"batch_weight": lambda x: jnp.sum(x[:, 0] > 0)},
        "Under scan": {"is_scanned": True},
    }
    cases = [(kind, axis) for kind in (AxisType.Auto, AxisType.Explicit) for axis in (None, "data")]
    rows = (
        (name, *(f"{exchanges(*case, **options):.2f}" for case in cases))
        for name, options in models.items()
    )
    header = "Layers", "Automatic mesh", "With ZeRO-1", "Explicit mesh", "With ZeRO-1"
    print_table(f"Exchanges of the gradients in a step on {CARDS} H100s", header, rows)


def fsdp():
    if not can_plan():
        return
    params, batch = mlps(), jax.ShapeDtypeStruct((CARDS * 1024, 4096), jnp.float32)
    in_rows = lambda x: jax.lax.with_sharding_constraint(x, jax.P("data"))
    stacked = jax.tree.map(lambda x: x.update(shape=(len(params), *x.shape)), params[0])
    by_rows = lambda x: jax.P(*["data"] * (x.ndim > 1))
    in_stack = lambda x: jax.P(None, *["data"] * (x.ndim > 2))
    runs = {
        "In a Python loop": (params, by_rows, {}),
        "The same, with a constraint on each activation": (params, by_rows, {"hint": in_rows}),
        "Under scan": (stacked, in_stack, {"is_scanned": True}),
        "The same, with those constraints": (
            stacked,
            in_stack,
            {"is_scanned": True, "hint": in_rows},
        ),
    }
    rows = []
    for name, (weights, spec_of, options) in runs.items():
        loss_fn = optx.amp.auto_cast(functools.partial(mlp_loss, **options))
        compiled = on_cards(loss_fn, weights, batch, spec_of, spread_over="data")
        memory, received = compiled.memory_analysis(), Program.of(compiled).received()
        found = memory.argument_size_in_bytes, memory.temp_size_in_bytes, received
        rows.append((name, *(f"{x / count_of(params):.2f}" for x in found)))
    header = "Layers", "Held", "Scratch", "Received"
    print_table(f"FSDP on {CARDS} H100s, in bytes for a parameter and a card", header, rows)


def call():
    """The time is nearly all Python's, since the model is so small."""
    make = lambda: nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(100)))
    loss_fn, x = lambda model, x: jnp.mean(model(x) ** 2), jnp.ones((4, 8))

    @nnx.jit(donate_argnums=(0, 1))
    def with_optax(model, optimizer, x):
        loss, grads = nnx.value_and_grad(loss_fn)(model, x)
        optimizer.update(model, grads)
        return loss

    model, (init, step) = make(), optx.train_step(loss_fn, TX)
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3)), wrt=nnx.Param
    )
    runs = {
        "nnx.jit": lambda: with_optax(model, optimizer, x),
        "ours": repeated(step, make(), init(make()), x),
    }
    seconds = interleave(runs, 100)
    times = (f"{1e3 * statistics.median(seconds[name]):.1f}" for name in runs)
    row = *times, f"{ratio(seconds['ours'], seconds['nnx.jit']):.2f}"
    header = "nnx.jit with optax, ms", "train_step, ms", "Ratio"
    print_table("One call for an NNX model of 200 small leaves", header, [row])


if __name__ == "__main__":
    main(__doc__, [speed, scratch, replicated, fsdp, call])
