"""A transform for each stored format. `python -m tests.saved_states` saves those that lack a file.

Never change a transform here or rewrite its files: they stand for users' checkpoints.
"""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, serialization

import optx
from optx import amp

FOLDER = Path(__file__).parent / "data" / "saved"
SCALE = amp.dynamic_loss_scale(64, growth_interval=5, backoff_interval=2)
RATE = optx.piecewise_constant([3], [0.02, 0.01])
DGC = {"sparsity": (0.75,), "min_size": 8}
GROUPS = {"w": optx.sgd(RATE, momentum=0.9), "b": optx.freeze()}
GATES = optx.skip_if(lambda norm, limit=1.0: norm > limit), optx.skip_spikes(window=4, threshold=20)
BEFORE_FREEZE = optx.chain(
    optx.dgc(sparsity=(0.75,), min_size=2), optx.partition(GROUPS, {"w": "w", "b": "b"})
)
# The transform, and the dtype and width of the parameter "w".
FORMATS = {
    "adam": (optx.adam(RATE, amsgrad=True), jnp.float32, 4),
    "nadam": (optx.chain(SCALE, optx.clip_by_global_norm(1), optx.nadam(RATE)), jnp.float32, 4),
    "parts": (optx.chain(amp.static_loss_scale(2), optx.sgd(1), optx.scale(RATE)), jnp.float32, 4),
    "groups": (
        optx.chain(optx.accumulate(optx.partition(GROUPS, {"w": "w", "b": "b"}), 2)),
        jnp.float32,
        4,
    ),
    "masters": (amp.master_weights(optx.chain(SCALE, optx.adamw(RATE))), jnp.float16, 4),
    "bfloat16_16": (
        amp.master_weights(optx.adam(RATE, state_dtype="bfloat16"), extra_bits=16),
        jnp.bfloat16,
        4,
    ),
    "int8_8": (
        amp.master_weights(optx.adam(RATE, state_dtype="int8"), extra_bits=8),
        jnp.float16,
        1028,
    ),
    # In Linen's boxes. Release 0.1 saved the first, with both arrays of an int8 moment in one box.
    "int8_in_one_box": (optx.adam(RATE, state_dtype="int8"), jnp.float32, 1028),
    "int8_in_two_boxes": (optx.adam(RATE, state_dtype="int8"), jnp.float32, 1028),
    "muon_int8": (
        optx.partition(GROUPS | {"w": optx.muon(RATE, state_dtype="int8")}, {"w": "w", "b": "b"}),
        jnp.float32,
        1028,
    ),
    "soap": (optx.chain(optx.soap(RATE, refresh_every=2)), jnp.float32, 4),
    # Release 0.3 saved the first, whose average has the latest weights in it already.
    "average": (optx.chain(optx.sgd(RATE), optx.average_weights(0.9)), jnp.float32, 4),
    "average_with_share": (optx.chain(optx.sgd(RATE), optx.average_weights(0.9)), jnp.float32, 4),
    "gates": (optx.chain(SCALE, *GATES, optx.sgd(RATE)), jnp.float32, 4),
    # It is saved in the middle of a rebound.
    "rebound": (optx.chain(amp.dynamic_loss_scale(64), optx.sgd(RATE)), jnp.float32, 4),
    "compact": (
        optx.compact(optx.adam(RATE), mu="bfloat16", nu="int8"),
        jnp.float32,
        1028,
    ),
    "norms_and_windows": (
        optx.chain(
            optx.record_norms("grads", per_leaf=True),
            optx.accumulate(optx.sgd(RATE), optx.piecewise_constant([1], [2, 2])),
        ),
        jnp.float32,
        4,
    ),
    "dgc": (optx.chain(optx.dgc(**DGC, wire="compact"), optx.sgd(RATE)), jnp.float32, 4),
    # Release 0.1 saved the first, in which dgc has buffers for the frozen leaf too.
    "dgc_with_frozen": (BEFORE_FREEZE, jnp.float32, 4),
    "dgc_without_frozen": (BEFORE_FREEZE, jnp.float32, 4),
    "dgc_workers": (optx.chain(optx.accumulate(optx.dgc(**DGC, axis_name="x"), 2)), jnp.float32, 4),
    # `decorate` gives this one master weights, and a guard with no chain in it.
    "decorated": (optx.adam(RATE), jnp.float32, 4),
    # This is the inner transform of `local_steps`.
    "local_steps": (optx.chain(SCALE, optx.adam(RATE)), jnp.float32, 4),
}


def linear_loss(params, x):
    return sum(jnp.sum(params[k] * x[k][0]) for k in params)


def in_rounds():
    """The `init` and the `step` of the format "local_steps"."""
    send = optx.dgc(**DGC, momentum=0, residual_decay=0.9, wire="packed", axis_name="x")
    outer, mesh = optx.chain(send, optx.sgd(1, momentum=0.5)), jax.make_mesh((2,), ("x",))
    return optx.local_steps(linear_loss, FORMATS["local_steps"][0], outer, mesh, every=2)


def wave(seed, *shape):
    """A fixed formula, as a generator's stream may change between versions of NumPy."""
    return np.sin(seed + np.arange(np.prod(shape)) ** 2.0).reshape(shape)


def rows_of(width, seed):
    return {"w": np.float32(wave(seed, 2, 4, width)), "b": np.float32(wave(seed, 2, 3))}


def trainer(name):
    """Fresh parameters and state, and `step(params, state, seed)` on a gradient from `seed`."""
    tx, dtype, width = FORMATS[name]
    params = {"w": jnp.asarray(wave(0, 4, width), dtype), "b": jnp.float32(wave(1, 3))}
    rows = lambda seed: rows_of(width, seed)
    if name == "decorated":
        params, tx = amp.decorate(params, tx, level="O2")
    if name == "local_steps":
        init, step = in_rounds()
        both = lambda seed: jax.tree.map(lambda *x: np.stack(x), rows(seed), rows(seed + 9))
        return (params, init(params)), lambda p, s, seed: step(p, s, both(seed))[:2]
    if name == "dgc_workers":
        init, step = optx.data_parallel(linear_loss, tx, jax.make_mesh((2,), ("x",)))
        return (params, init(params)), lambda p, s, seed: step(p, s, rows(seed))[:2]

    def boxed(tree):
        return tree | {"w": linen.Partitioned(tree["w"], (None, "x"))} if "box" in name else tree

    def step(params, state, seed):
        updates, state = tx.update(boxed(jax.tree.map(lambda x: x[0], rows(seed))), state, params)
        return optx.apply_updates(params, updates), state

    return (boxed(params), tx.init(boxed(params))), step


def save(name):
    """The state after three good steps and, under a guard, a skip; and one step later."""
    carry, step = trainer(name)
    for seed in (2, 3, 4, *[np.nan] * (hasattr(carry[1], "record") or name == "local_steps")):
        carry = step(*carry, seed)
    if name == "rebound":
        for seed in (np.nan, np.nan, np.nan, 6):
            carry = step(*carry, seed)
    if name == "gates":
        spike = jax.tree.map(lambda p: jnp.full_like(p, 640), carry[0])
        carry = carry[0], FORMATS[name][0].update(spike, carry[1], limit=2.0)[1]
    saved = jax.device_get(carry)
    (FOLDER / f"{name}.msgpack").write_bytes(serialization.to_bytes(saved))
    (FOLDER / f"{name}.pickle").write_bytes(
        pickle.dumps((saved, jax.device_get(step(*carry, 5)[0])), 4)
    )
    if file := {"nadam": "loss_scale.json", "rebound": "rebound.json"}.get(name):
        (FOLDER / file).write_text(json.dumps(amp.state_dict(carry[1]), indent=1) + "\n")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    FOLDER.mkdir(exist_ok=True)
    for name in FORMATS:
        if not (FOLDER / f"{name}.msgpack").exists():
            save(name)
