"""What a round of `local_steps` computes, and what it sends."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optx
from optx import amp
from tests import catalog
from tests.helpers import (
    assert_close,
    assert_mostly_close,
    assert_same_bits,
    mostly_full,
    run,
    scaled,
)
from tests.training import meshes
from tests.training.problem import (
    EPS,
    EVERY,
    RATE,
    loss_fn,
    rounds,
    simulate,
    train,
    trainer,
    weights,
)
from tests.workers import AXIS, collectives, linear_loss, mesh_of
from tools.hlo import Program

ADAM = optx.adam(RATE, eps=EPS)
SCALED = optx.chain(amp.dynamic_loss_scale(64), ADAM)
NESTEROV = optx.sgd(0.7, momentum=0.6, nesterov=True)


def sparse(axis=AXIS, **settings):
    settings = {"momentum": 0, "sparsity": (0.875,), "min_size": 100} | settings
    return optx.chain(optx.dgc(residual_decay=0.9, axis_name=axis, **settings), optx.sgd(1.5))


OUTERS = {
    "DiLoCo": (NESTEROV, {"rate": 0.7, "momentum": 0.6}),
    "SparseLoCo": (sparse(), {"rate": 1.5, "keep": 16, "decay": 0.9}),
}


@pytest.mark.full
@pytest.mark.parametrize("name", OUTERS)
def test_it_follows_the_simulation_through_bad_steps_and_bad_rounds(name):
    (outer, settings), history = OUTERS[name], rounds(6)
    history[1]["x"][1, 0] = np.nan  # One step of worker 0.
    history[2]["x"][:, -1] = np.nan  # A whole round of worker 3.
    history[4]["y"][:] = np.inf  # A whole round of all.
    init, step = trainer(SCALED, outer)
    step = jax.jit(step, donate_argnums=(0, 1))
    params, state, losses = train(step, weights(), init(weights()), history)
    expected, expected_losses = simulate(history, 4, **settings)
    assert_close(params, expected, atol=1e-5)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    each = optx.report(state.inner)
    assert (each.skipped.tolist(), each.loss_scale.tolist()) == ([4, 3, 3, 6], [64] * 4)
    assert state.missed.tolist() == [1, 1, 1, 2]


@pytest.mark.full
@pytest.mark.lenient
def test_optax_serves_on_both_sides_and_is_guarded():
    history = rounds(2)
    history[0]["x"][1, 0] = np.nan
    init, step = trainer(optax.adam(RATE, eps=EPS), optax.sgd(0.7, 0.6, nesterov=True), 2)
    params, state, _ = train(step, weights(), init(weights()), history)
    assert_close(params, simulate(history, 2, 0.7, 0.6)[0], atol=1e-5)
    assert optx.report(state).skipped == 1


def test_a_worker_whose_parameters_blow_up_counts_as_standing_still():
    root = lambda g, state, params=None: (-jnp.sqrt(g), state)
    inner = optx.chain(optx.GradientTransformation(lambda _: (), root), check_updates=False)
    init, step = optx.local_steps(lambda w, x: w * x[0], inner, optx.sgd(1.0), mesh_of(2), every=2)
    w, state, _ = step(0.0, init(0.0), np.float32([[4, 1], [4, -1]]))
    assert (w, state.took_part.tolist()) == (-2, [True, False])
    assert "Worker 1: 2 steps taken" in (text := optx.explain(state, w))
    assert "missed: 1, the latest included" in text
    assert "convert_state" in text


@pytest.mark.full
@pytest.mark.parametrize("name", OUTERS)
def test_no_byte_is_exchanged_within_a_round(name):
    inner = optx.chain(
        amp.dynamic_loss_scale(), optx.skip_spikes(on="loss"), optx.clip_by_global_norm(1), ADAM
    )
    outer = sparse(wire="packed") if name == "SparseLoCo" else NESTEROV
    init, step = trainer(inner, outer)
    lowered = jax.jit(step).lower(weights(), init(weights()), rounds(1)[0])
    assert not in_loops(lowered)
    traffic = optx.dgc_traffic(weights(), 4, sparsity=0.875, min_size=100, wire="packed")
    sent = sum(size // 4 if op == "all-gather" else size for op, size in collectives(lowered))
    # The rest is each step's loss and whether it is finite, and the verdicts on the round.
    rest = 4 * (2 * EVERY + 1) + 4 * 4 * (name == "SparseLoCo")
    assert sent == rest + (traffic.sent if name == "SparseLoCo" else traffic.dense_sent)


def in_loops(lowered):
    """The collectives that any loop of the compiled program runs."""
    program = Program.of(lowered.compile())
    todo = [i for i in program.instructions() if i.op == "while"]
    assert todo
    found = []
    while todo:
        for name in program.called_by(todo.pop()):
            todo += program.instructions(name)
            found += program.collectives(name)
    return found


@pytest.mark.full
@pytest.mark.parametrize("kind", mostly_full(meshes.KINDS, ["automatic"]))
def test_a_worker_may_be_a_group_of_devices(kind):
    def trained(mesh, params):
        # Each shard selects its own entries, so all are sent, for the two results to be equal.
        outer = sparse("data", sparsity=(1e-9,))
        init, step = optx.local_steps(
            meshes.token_loss, SCALED, outer, mesh, every=2, axis_name="data"
        )
        history = [jax.tree.map(lambda *x: np.stack(x), meshes.rows(0), meshes.rows(1))] * 2
        history[0]["x"][0, -1] = np.nan
        lowered = jax.jit(step).lower(params, state := init(params), history[0])
        return init, lowered, *train(step, params, state, history)

    mesh = meshes.grid(2, 2, kind)
    init, lowered, params, state, _ = trained(mesh, meshes.placed(meshes.weights(), mesh))
    assert_close(params, trained(meshes.grid(2, 1), meshes.weights())[2], atol=1e-5)
    assert meshes.lies_as(state, optx.state_shardings(init, params))
    assert state.inner.inner[1].mu["up"].addressable_shards[0].data.shape == (1, 32, 128)
    assert optx.metrics(init, state)["skipped"] == 2
    assert "Worker 1: 2 steps taken, 2 skipped" in optx.explain(state, params)
    # Within a round, devices talk only in the pairs (0, 1) and (2, 3), which are the workers.
    groups = {re.search(r"replica_groups=(\S+),", c.attributes)[1] for c in in_loops(lowered)}
    assert groups
    assert groups <= {"[2,2]<=[4]", "{{0,1},{2,3}}"}


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(catalog.TRANSFORMS, ["nadamw_int8", "accumulate"]))
def test_every_transform_serves_as_it_would_in_a_plain_loop(name):
    inner = outer = catalog.TRANSFORMS[name]
    if "loss_scale" in name or name.startswith(("dgc", "no_rebound")):
        outer = NESTEROV
    params, guarded = catalog.tree(name), optx.chain(inner)
    grads = [[catalog.tree(name, 1 + 2 * i + j, np.float32) for j in range(2)] for i in range(2)]
    full = amp.master_params if name.startswith("master") else lambda state, params: params
    moves = []
    for own in grads:
        local, state = params, guarded.init(params)
        for g in own:
            g = scaled(jax.tree.map(lambda g, p: g.astype(p.dtype), g, params), state)
            local, state = run(guarded, local, [g], state)
        moves.append(jax.tree.map(lambda a, b: np.float32(a) - b, params, full(state, local)))
    expected = run(outer, params, [jax.tree.map(lambda a, b: (a + b) / 2, *moves)])

    init, step = optx.local_steps(linear_loss, inner, outer, mesh_of(2), every=2)
    batches = {k: np.swapaxes([[g[k] for g in own] for own in grads], 0, 1) for k in params}
    found, state, _ = step(params, init(params), batches)
    assert_mostly_close(full(state, found), full(expected[1], expected[0]))


def test_steps_below_the_precision_of_half_parameters_add_up():
    inner, outer = amp.master_weights(optx.sgd(1e-4)), amp.master_weights(optx.sgd(1.0))
    loss = lambda w, x: w.astype("float32") * x[0]
    init, step = optx.local_steps(loss, inner, outer, mesh_of(2), every=5)
    w = jnp.ones((), jnp.bfloat16)
    w, state, _ = train(step, w, init(w), [np.float32([[1, 3]] * 5)] * 20)
    assert_close(amp.master_params(state, w), 0.98, atol=2e-5)


@pytest.mark.full
def test_frozen_integer_and_infinite_leaves_stay_and_frozen_ones_are_not_sent():
    params = weights() | {"steps": np.int32(7), "mask": np.float32([0, -np.inf])}
    labels = {"b": "on", "w": "off", "mask": "on", "steps": "off"}
    inner = optx.partition({"on": ADAM, "off": optx.freeze()}, labels)
    outer = optx.partition({"on": NESTEROV, "off": optx.sgd(1.0, weight_decay=0.5)}, labels)
    init, step = trainer(inner, outer)
    found, state, _ = step(params, init(params), rounds(1)[0])
    assert_same_bits(found | {"b": params["b"]}, params)
    assert found["b"].all()
    assert state.took_part.all()
    lowered = jax.jit(step).lower(params, state, rounds(1)[0])
    assert sum(size for _, size in collectives(lowered)) < params["w"].nbytes


def test_aux_has_a_row_for_each_step_and_worker_and_gates_see_the_right_loss():
    loss = lambda w, x: (w * 0 + x[0], {"twice": 2 * x})
    inner = optx.chain(optx.skip_if(lambda norm, loss: loss > 5), optx.sgd(1.0))
    outer = optx.chain(optx.skip_if(lambda norm, loss: loss == 4), optx.sgd(1.0))
    init, step = optx.local_steps(loss, inner, outer, mesh_of(2), every=3, has_aux=True)
    x = np.float32([[1, 2], [3, 4], [5, 9]])
    w, state, (losses, aux) = step(0.0, init(0.0), x)
    assert (losses.tolist(), aux["twice"].tolist()) == ([1.5, 3.5, 7], (2 * x[..., None]).tolist())
    assert optx.report(state.inner).skipped.tolist() == [0, 1]
    assert "Outer optimizer: 0 rounds taken, 1 skipped." in optx.explain(state, w)


def linen_model():
    dense = linen.Dense(
        16, kernel_init=linen.with_partitioning(jax.nn.initializers.zeros, (None,) * 2)
    )
    return dense.init(jax.random.key(0), jnp.ones((1, 8))), dense.apply


def nnx_model():
    graph, params = nnx.split(nnx.Linear(8, 16, rngs=nnx.Rngs(0)))
    return params, lambda params, x: nnx.merge(graph, params)(x)


def equinox_model():
    params, rest = eqx.partition(eqx.nn.MLP(8, 16, 16, 1, key=jax.random.key(0)), eqx.is_array)
    return params, lambda params, x: jax.vmap(eqx.combine(params, rest))(x)


@pytest.mark.full
@pytest.mark.lenient
@pytest.mark.parametrize("model", mostly_full([linen_model, nnx_model, equinox_model], [nnx_model]))
def test_models_of_flax_and_equinox_train_and_move_to_other_workers(model):
    params, apply = model()
    loss = amp.auto_cast(lambda params, x: jnp.square(apply(params, x) - 1).mean())
    inner, outer = (
        optx.chain(amp.dynamic_loss_scale(8), optax.contrib.muon(0.1)),
        sparse(wire="packed"),
    )
    build = lambda n: optx.local_steps(loss, inner, outer, mesh_of(n), every=EVERY)
    (init, step), history = build(4), [own["x"] for own in rounds(8)]
    params, state, losses = train(step, params, init(params), history)
    assert losses[-1][0] < losses[0][0] / 2
    assert optx.explain(state, params).startswith("4 workers: 96 steps taken, none skipped.")
    (init, step), params = build(2), jax.device_get(params)
    _, state, more = step(
        params, optx.convert_state(state, init, params, same_rule=True), history[0]
    )
    assert float(more[0]) < float(losses[0][0]) / 2
    assert optx.metrics(init, state)["steps"] == 2 * 27


def started(inner=ADAM, outer=NESTEROV, dtype=np.float32):
    return trainer(inner, outer)[0](jax.tree.map(lambda x: x.astype(dtype), weights()))


def stepped(batches, state=None):
    init, step = trainer(ADAM, NESTEROV)
    return jax.eval_shape(step, weights(), state or jax.eval_shape(init, weights()), batches)


BATCHES = rounds(1)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optx.local_steps(ADAM, loss_fn, ADAM, mesh_of(2), every=2), "The order is"),
        (lambda: optx.local_steps(loss_fn, ADAM, ADAM, mesh_of(2), every=0), "every must be"),
        (lambda: optx.local_steps(loss_fn, ADAM, ADAM, meshes.grid(), every=2), "axis_name must"),
        (lambda: trainer(optx.adam, NESTEROV), "inner must have init and update"),
        (lambda: trainer(ADAM, None), "outer must have init and update"),
        (lambda: trainer(ADAM, NESTEROV, has_aux=1), "has_aux must be a bool"),
        (lambda: trainer(sparse(), NESTEROV), "Put it in outer"),
        (lambda: trainer(ADAM, sparse(None)), r"Use dgc\(axis_name='workers'\)"),
        (lambda: trainer(optx.chain(ADAM, shard_axes="x"), ADAM), "shard_axes"),
        (lambda: started(outer=optax.chain(optax.trace(0.5), sparse())), "hides a dgc"),
        (lambda: started(outer=SCALED), "Put the loss scale in inner"),
        (lambda: started(amp.master_weights(ADAM), dtype=np.float16), "Wrap outer in"),
        (lambda: stepped({k: x[:2] for k, x in BATCHES.items()}), r"\(2, 12, 8\).*every is 3"),
        (lambda: stepped({k: x[:, :6] for k, x in BATCHES.items()}), "second axis does not"),
        (lambda: stepped(BATCHES | {"key": jax.random.split(jax.random.key(0), 3)}), "every, rows"),
        (lambda: stepped(BATCHES, SCALED.init(weights())), "got a GuardState.*convert_state"),
        (lambda: stepped(BATCHES, trainer(ADAM, NESTEROV, 2)[0](weights())), "mesh's 4 workers"),
        (lambda: stepped(BATCHES, started(inner=NESTEROV)), "convert_state"),
        (lambda: optx.metrics(ADAM, started()), r"metrics\(init, state\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
