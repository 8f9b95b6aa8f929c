"""SOAP's time to a loss beside optax's Adam and Muon, each with a tuned rate, on three seeds.

`equations` takes a few minutes. `llama` takes an hour of a CPU, and writes its learning curves to
`soap_curves.json`. `llama_time` times the three steps, and reads those curves to give each one's
time to AdamW's final loss. `mesh` counts what one of 8 H100s holds and computes.
"""

import functools
import json
import math
import time
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import AxisType

import optx
from benchmarks import equations as pde
from benchmarks import harness, muon, quality, trees
from benchmarks import llama as model
from benchmarks.steps import Contender

SEEDS = range(3)
CURVES = Path(__file__).with_name("soap_curves.json")
SCORE_EVERY = 100


def tuned(score, start, factor):
    """The rate, among `start` times the powers of `factor`, that beats both of its neighbours."""
    at = functools.cache(lambda power: np.nan_to_num(score(start * factor**power), nan=np.inf))
    power = 0
    while (best := min(power, power - 1, power + 1, key=at)) != power:
        power = best
    return start * factor**power


def _optax_muon(rate):
    """Muon for the hidden matrices, scaled to share its rate with Adam, which takes the rest."""
    is_hidden = lambda layers: jax.tree.map(lambda x: x.ndim == 2 and min(x.shape) > 2, layers)
    groups = {True: optax.contrib.muon(rate, consistent_rms=0.2), False: optax.adam(rate)}
    return optax.partition(groups, is_hidden)


ON_EQUATIONS = {"Adam": optax.adam, "Muon": _optax_muon, "SOAP": lambda r: optx.chain(optx.soap(r))}


@functools.partial(jax.jit, static_argnums=(0, 1))
def solved(equation, name, rate, steps, seed):
    """The error after `steps` steps, with a warm-up of a twentieth and then a cosine."""
    shape = optx.warmup_cosine(1.0, 500, 10_000)
    tx = Contender(ON_EQUATIONS[name](lambda count: rate * shape(count * (10_000 / steps))))
    first, key = jax.random.split(jax.random.key(seed))

    def step(i, carry):
        return tx.step(*carry, jax.grad(equation.loss)(carry[0], jax.random.fold_in(key, i)))

    layers = pde.init(first)
    return equation.error(jax.lax.fori_loop(0, steps, step, (layers, tx.tx.init(layers)))[0])


def step_times(runs, rounds):
    """Each run's time over that of the first, measured side by side."""
    seconds = harness.interleave(runs, rounds, warmup=1)
    return {name: harness.ratio(x, next(iter(seconds.values()))) for name, x in seconds.items()}


def in_equal_time(equation, soap_steps):
    """For each optimizer: its time for a step, its steps, its tuned rate and each seed's error."""
    run = functools.partial(solved, equation)
    times = step_times({x: functools.partial(run, x, 1e-3, 200, 0) for x in ON_EQUATIONS}, 15)
    for name, cost in times.items():
        steps = round(soap_steps * times["SOAP"] / cost)
        error = functools.cache(lambda r, seed=0, n=name, k=steps: float(run(n, r, k, seed)))
        rate = tuned(error, 1e-2, 10**0.5)
        yield name, cost, steps, rate, [error(rate), *(error(rate, seed) for seed in SEEDS[1:])]


def equations(soap_steps=4000):
    def rows():
        for title, equation in pde.EQUATIONS.items():
            adams = None
            for name, cost, steps, rate, errors in in_equal_time(equation, soap_steps):
                adams = adams or np.median(errors)
                each, share = ", ".join(f"{x:.1e}" for x in errors), np.median(errors) / adams
                yield title, name, f"{cost:.2f}", steps, f"{rate:.2g}", each, f"{share:.3f}"

    header = (
        "Equation",
        "Optimizer",
        "Time of a step",
        "Steps",
        "Rate",
        "Errors",
        "Median over Adam's",
    )
    harness.print_table(f"In the time of {soap_steps} steps of SOAP", header, rows())


def _matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


def _optax_adamw(rate):
    return optax.adamw(quality.schedule(rate), b2=0.95, weight_decay=0.1, mask=_matrices)


def _optax_muon_and_adamw(rate):
    """Muon for the layers' matrices, and AdamW at a quarter of its rate for the rest."""
    layers = optax.contrib.muon(quality.schedule(rate), weight_decay=0.1)
    label = lambda path, x: x.ndim == 2 and path[0].key == "layers"
    groups = {True: layers, False: _optax_adamw(rate / 4)}
    return optax.partition(groups, functools.partial(jax.tree.map_with_path, label))


def _soap(rate):
    return optx.soap(quality.schedule(rate), weight_decay=0.1, mask=_matrices)


# The library that chains it after a clip, the optimizer, and the rate that tuning starts from.
ON_LLAMA = {
    "AdamW": (optax, _optax_adamw, 0.004),
    "Muon": (optax, _optax_muon_and_adamw, 0.02),
    "SOAP": (optx, _soap, 0.008),
}


def _transform(name, rate):
    library, optimizer, _ = ON_LLAMA[name]
    return library.chain(library.clip_by_global_norm(1.0), optimizer(rate))


def _start(name, rate, seed):
    params = model.init(quality.LARGE, seed)
    return params, _transform(name, rate).init(params)


@functools.partial(jax.jit, static_argnums=0)
def _advance(name, rate, carry, batches):
    tx = Contender(_transform(name, rate))
    step = lambda carry, x: (tx.step(*carry, jax.grad(model.loss)(carry[0], x)), None)
    return jax.lax.scan(step, carry, batches)[0]


@jax.jit
def _held_out_loss(params, batches):
    return jax.lax.map(functools.partial(model.loss, params), batches).mean()


@functools.cache
def curve(name, rate, seed):
    """The held-out loss after every `SCORE_EVERY` steps."""
    (batches, held_out), carry, losses = quality.corpus(quality.LARGE), _start(name, rate, seed), []
    for part in batches.reshape(-1, SCORE_EVERY, *batches.shape[1:]):
        carry = _advance(name, rate, carry, part)
        losses.append(round(float(_held_out_loss(carry[0], held_out)), 4))
    print(f"{name} at {rate:g}, seed {seed}: {losses[-1]}", flush=True)
    return losses


def llama():
    found = {}
    for name, (_, _, start) in reversed(ON_LLAMA.items()):
        rate = tuned(lambda rate, name=name: curve(name, rate, 0)[-1], start, 2)
        found[name] = {"rate": rate, "losses": [curve(name, rate, seed) for seed in SEEDS]}
    steps = list(range(SCORE_EVERY, quality.STEPS + 1, SCORE_EVERY))
    CURVES.write_text(json.dumps({"steps": steps} | found) + "\n", "utf-8")


def steps_to(target, steps, losses):
    """The step at which a learning curve first falls to `target`, or inf if it never does."""
    for i in range(1, len(steps)):
        if losses[i] <= target:
            return np.interp(target, [losses[i], losses[i - 1]], [steps[i], steps[i - 1]])
    return math.inf


def llama_time():
    found, batches = json.loads(CURVES.read_text("utf-8")), quality.corpus(quality.LARGE)[0][:10]
    runs = {}
    for name in ON_LLAMA:
        rate = found[name]["rate"]
        # The steps that are timed include one refresh of SOAP's bases, but not its first.
        carry = _advance(name, rate, _start(name, rate, 0), batches)
        runs[name] = functools.partial(_advance, name, rate, carry, batches)
    times, target = step_times(runs, 7), np.mean(found["AdamW"]["losses"], 0)[-1]

    def rows():
        for name, cost in times.items():
            losses = np.array(found[name]["losses"])
            steps = steps_to(target, found["steps"], losses.mean(0))
            each = ", ".join(f"{x:.3f}" for x in losses[:, -1])
            share = f"{cost * steps / quality.STEPS:.2f}"
            yield name, found[name]["rate"], each, f"{cost:.2f}", round(steps), share

    header = "Optimizer", "Rate", "Final losses", "Time of a step", "Steps to AdamW's loss", "Time"
    harness.print_table(f"A Llama of 0.9M parameters, {quality.STEPS} steps", header, rows())


def mesh():
    if not harness.can_plan():
        return
    tx = optx.chain(optx.soap(1e-3))
    alone = muon.work(tx, "one card")

    def rows():
        for layout in "replicated", "split by rows", "tensor parallel", "split both ways, 2 × 4":
            for kind in AxisType.Auto, AxisType.Explicit:
                work = muon.work(tx, layout, kind)
                shares = 8 * work.state / alone.state, 8 * work.flops / alone.flops
                figures = *shares, work.received, work.scratch
                yield layout, kind.name, *(f"{x:.2f}" for x in figures), round(work.compile_seconds)

    header = "Parameters", "Mesh", "Eighths of the state", "Eighths of the FLOPs"
    header += "Elements received", "Bytes of scratch", "Compile, s"
    harness.print_table("16 Llama layers on 8 H100s, for a card and a parameter", header, rows())


def compile_time():
    """The processor time to compile a step for a CPU, as the layers grow tenfold."""
    rows = []
    for layers in 4, 40:
        params = trees.abstract_tree([shape for shape, _ in muon.layer(256)] * layers)
        seconds = []
        for tx in optx.chain(optx.adamw(1e-3)), optx.chain(optx.soap(1e-3)):
            state, start = jax.eval_shape(tx.init, params), time.process_time()
            jax.jit(Contender(tx).step).lower(params, state, params).compile()
            seconds.append(f"{time.process_time() - start:.1f}")
        rows.append([len(params), *seconds])
    harness.print_table("Seconds to compile, with 4 shapes", ["Leaves", "AdamW", "SOAP"], rows)


if __name__ == "__main__":
    harness.main(__doc__, [equations, llama_time, mesh, compile_time], [llama])
