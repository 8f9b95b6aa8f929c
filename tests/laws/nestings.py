"""The transforms that the laws run over. Each is a function of the library to build it from."""

import functools
import itertools
import random
import re

import jax
import jax.numpy as jnp
import optax

import optx
from tests import catalog

OPTAX_WRAPPERS = {
    "optax.chain": lambda tx: optax.chain(optax.scale(0.5), tx),
    "optax.named_chain": lambda tx: optax.named_chain(("only", tx)),
    "optax.masked": lambda tx: optax.masked(tx, catalog.matrices),
    "optax.partition": lambda tx: optax.partition(
        {"matrix": optax.scale(-0.5), "other": tx}, catalog.by_rank
    ),
    "optax.inject_hyperparams": lambda tx: optax.inject_hyperparams(
        lambda gain: optax.chain(optax.scale(gain), tx), hyperparam_dtype=jnp.float32
    )(2.0),
}
_HOLDERS = ["chain", "chain", "partition", "accumulate", "master_weights", "optax", "loss_scale"]


# One stage for each way in which a stage meets the others. The laws run over all pairs of these.
REPRESENTATIVES = [
    "sgd_nesterov",  # It keeps state, and reads the parameters and a schedule.
    "nadamw_int8",  # It keeps compact state, and shares the guard's read of the gradients.
    "clip_by_global_norm",  # It reads the shared norm, and sets the pending factor.
    "freeze",  # It is a partition, and freezes leaves for all the other stages.
    "record_norms",  # It may stand anywhere.
    "dgc",  # It must not run twice.
    "optax.adam",  # Its program is rewritten, and has a trial.
    "compact_bfloat16",  # It is a wrapper that changes the state of what it holds.
    "accumulate_optax",  # Its inner stage is told on a healthy step that the step does not count.
    "accumulate_callback",  # So is this one's, whose program cannot be rewritten.
    "master_weights_8",  # It changes the parameters that its inner stage sees.
    "dynamic_loss_scale",  # It is a gate, with stages after it.
]


def _with_a_callback():
    """A user's stage that divides by its new state, which it checks on the host."""

    def checked(total):
        assert not (total <= 0).any()
        return total

    def update(updates, state, params=None):
        state = jax.tree.map(lambda total, g: total + 1 + g * g, state, updates)
        least = jax.lax.stop_gradient(jnp.array([1.0, *map(jnp.min, jax.tree.leaves(state))]).min())
        least = jax.pure_callback(checked, least, least, vmap_method="sequential")
        return jax.tree.map(lambda g, total: -jnp.sign(least) * g / total, updates, state), state

    return optx.GradientTransformation(lambda p: jax.tree.map(jnp.zeros_like, p), update)


@functools.cache
def _leaves(lib):
    foreign = getattr(lib, "foreign", lambda tx: tx)
    return catalog.entries(lib) | {
        "optax.lamb": foreign(optax.lamb(0.1, eps=0.1)),
        "optax.adam": foreign(optax.adam(0.1, eps=catalog.EPS)),
        "accumulate_optax": lib.accumulate(foreign(optax.adam(0.1, eps=catalog.EPS)), 2),
        "accumulate_callback": lib.accumulate(foreign(_with_a_callback()), 2),
    }


def build(recipe, lib):
    """The transform of a recipe: a name in the catalog, or a holder's name and its parts."""
    if isinstance(recipe, str):
        return lib.freeze() if recipe == "frozen" else _leaves(lib)[recipe]
    kind, *parts = recipe
    parts = [build(part, lib) for part in parts]
    match kind:
        case "chain":
            return lib.chain(*parts)
        case "loss_scale":
            return lib.chain(lib.amp.dynamic_loss_scale(8, growth_interval=2), *parts)
        case "gated":
            gates = (
                lib.skip_if(lambda norm, veto=False: veto),
                lib.skip_spikes(window=4, threshold=1000),
            )
            return lib.chain(lib.amp.dynamic_loss_scale(8, growth_interval=2), *gates, *parts)
        case "partition":
            return lib.partition({"matrix": parts[0], "other": parts[1]}, catalog.by_rank)
        case "accumulate":
            return lib.accumulate(*parts, 2)
        case "master_weights" | "master_weights_16" | "master_weights_8":
            bits = {"master_weights_16": 16, "master_weights_8": 8}.get(kind)
            return lib.amp.master_weights(*parts, extra_bits=bits)
    wrapped = getattr(lib, "wrapped", lambda wrapper, tx: wrapper(tx))
    return wrapped(OPTAX_WRAPPERS[kind], *parts)


def name_of(recipe):
    if isinstance(recipe, str):
        return recipe
    return f"{recipe[0]}({','.join(map(name_of, recipe[1:]))})"


def calls_per_update(recipe):
    """How many calls it takes at most until every accumulation window has closed once."""
    if isinstance(recipe, str):
        return 2 if recipe.startswith("accumulate") else 1
    return (2 if recipe[0] == "accumulate" else 1) * max(map(calls_per_update, recipe[1:]))


def singles():
    return [("chain", name) for name in catalog.TRANSFORMS]


def in_standard_chain():
    """Each transform behind a loss scale, two gates and a clip, unless it has gates of its own."""
    names = [name for name in catalog.TRANSFORMS if not re.search("loss|skip|rebound", name)]
    return [("gated", "clip_by_global_norm", name) for name in names]


def pairs():
    return [("chain", *pair) for pair in itertools.product(REPRESENTATIVES, repeat=2)]


def wrapped_singles():
    """Each representative in each wrapper of optax's."""
    return [("chain", (kind, name)) for kind in OPTAX_WRAPPERS for name in REPRESENTATIVES]


def random_nesting(seed):
    """Holders up to three deep, within a chain so that the whole is guarded."""
    rng = random.Random(seed)
    # The holders supply masters and loss scales. With more of them, most nestings would be refused.
    leaves = [n for n in catalog.TRANSFORMS if not re.search("master|loss|skip|rebound", n)]

    def draw(depth):
        if depth == 0 or (depth < 3 and rng.random() < 0.15):
            return rng.choice([*leaves, "optax.lamb"])
        match kind := rng.choice(_HOLDERS if depth == 3 else _HOLDERS[:-1]):
            case "chain" | "loss_scale":
                return kind, draw(rng.choice([0, 0, depth - 1])), draw(depth - 1)
            case "partition":
                return kind, draw(depth - 1), "frozen" if rng.random() < 0.3 else draw(depth - 1)
            case "master_weights":
                return kind + rng.choice(["", "_16", "_8"]), draw(depth - 1)
            case "optax":
                return rng.choice(list(OPTAX_WRAPPERS)), draw(depth - 1)
        return kind, draw(depth - 1)

    return "chain", draw(3)
