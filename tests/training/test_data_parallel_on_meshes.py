"""`data_parallel` with groups of devices, micro-batches, weights, model state and extras."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import P

import optx
from optx import amp
from tests import catalog
from tests.helpers import assert_close, assert_same_bits, mostly_full, step_fn
from tests.training.meshes import (
    KINDS,
    draw,
    grid,
    lies_as,
    placed,
    rows,
    token_loss,
    tokens,
    weights,
)
from tests.workers import mesh_of
from tools.hlo import Program

TX = optx.chain(amp.dynamic_loss_scale(8), optx.clip_by_global_norm(0.5), optx.adam(0.01, eps=0.01))


def on_one_device(tx, params, batches):
    @jax.jit
    def step(params, state, batch):
        loss, grads = amp.value_and_grad(token_loss, state)(params, batch)
        return *step_fn(tx)(params, state, grads), loss

    state = tx.init(params)
    for batch in batches:
        params, state, loss = step(params, state, batch)
    return params, state, loss


def on_a_mesh(tx, params, batches, mesh, **options):
    init, step = optx.data_parallel(
        token_loss, tx, mesh, axis_name="data", batch_weight=tokens, **options
    )
    params = placed(params, mesh)
    state = init(params)
    homes = jax.tree.map(lambda x: x.sharding, (params, state))
    for batch in batches:
        params, state, loss = jax.block_until_ready(step(params, state, batch))
    assert lies_as((params, state), homes)
    assert lies_as(state, optx.state_shardings(init, params))
    return params, state, loss


SPLITS = [(k, *split) for k in KINDS for split in [(2, 2, 4), (4, 2, 1), (1, 8, 2), (8, 1, 2)]]


@pytest.mark.full
@pytest.mark.parametrize("split", mostly_full(SPLITS, [SPLITS[0], SPLITS[4]]), ids=str)
def test_any_split_is_the_step_on_the_whole_batch(split):
    kind, workers, shards, parts = split
    batches, mesh = [rows(0), rows(1)], grid(workers, shards, kind)
    actual = on_a_mesh(TX, weights(), batches, mesh, micro_batches=parts)
    assert_close(actual, on_one_device(TX, weights(), batches), rtol=1e-4, atol=1e-6)
    assert actual[1].inner[2].mu["up"].addressable_shards[0].data.shape == (32, 256 // shards)
    assert optx.report(actual[1]).skipped == 0


DENSE = [name for name in catalog.TRANSFORMS if "dgc" not in name]


@pytest.mark.full
@pytest.mark.parametrize("name", mostly_full(DENSE, ["nadamw_int8"]))
def test_every_transform_steps_on_groups_of_devices(name):
    kind = ["automatic", "explicit"][name in catalog.EVIDENCE or DENSE.index(name) % 2]
    tx, start = catalog.TRANSFORMS[name], weights()
    if name.startswith("master"):
        start["up"] = start["up"].astype(jnp.bfloat16)
    batches = [rows(0), rows(0)]  # `accumulate` weighs them, which the reference does not.
    with jax.numpy_dtype_promotion("standard"):
        actual = on_a_mesh(tx, start, batches, grid(kind=kind), micro_batches=2)[0]
        expected = on_one_device(tx, start, batches)[0]
    wide = lambda tree: np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
    moved = np.linalg.norm(wide(expected) - wide(start))
    assert np.linalg.norm(wide(actual) - wide(expected)) < 0.05 * moved


def test_workers_count_by_their_tokens():
    loss_fn = lambda w, batch: jnp.sum(w * batch["x"] * batch["mask"]) / tokens(batch)
    batch = {"x": np.float32([[1, 1, 1], [3, 3, 3]]), "mask": np.float32([[1, 0, 0], [1, 1, 1]])}
    for tx in optx.sgd(1.0), optx.chain(optx.dgc(axis_name="workers"), optx.sgd(1.0)):
        init, step = optx.data_parallel(loss_fn, tx, mesh_of(2), batch_weight=tokens)
        assert step(0.0, init(0.0), batch)[0] == -2.5


@pytest.mark.full
def test_accumulate_weighs_whole_steps_by_their_tokens():
    batches = [rows(0), rows(1, count=8)]
    joined = jax.tree.map(lambda *xs: np.concatenate(xs), *batches)
    actual = on_a_mesh(optx.accumulate(optx.sgd(1.0), 2), weights(), batches, grid())[0]
    assert tokens(batches[0]) != tokens(batches[1])
    assert_close(actual, on_one_device(optx.sgd(1.0), weights(), [joined])[0], atol=1e-6)


@pytest.mark.parametrize("mask", [-1, np.nan])
def test_a_weight_that_is_no_count_skips_the_step(mask):
    weigh = lambda batch: batch[0]
    init, step = optx.data_parallel(
        lambda w, _: w, optx.chain(optx.sgd(1.0)), mesh_of(2), batch_weight=weigh
    )
    w, state, _ = step(0.0, init(0.0), np.float32([3, mask]))
    assert (w, optx.report(state).skipped) == (0, 1)


def test_the_workers_exchange_once_a_step():
    init, step = optx.data_parallel(
        token_loss, TX, mesh_of(4), micro_batches=4, batch_weight=tokens
    )
    program = Program.of(jax.jit(step).lower(weights(), init(weights()), rows(0)).compile())
    assert program.count("while")
    assert program.collectives() == program.collectives(program.entry)
    size = sum(x.nbytes for x in weights().values())
    assert sum(own.bytes for own in program.collectives()) == size + 8  # The loss and the weight.


def test_extra_arguments_reach_update_and_aux_has_a_row_for_each_micro_batch():
    def update(updates, state, params=None, *, loss, mode):
        return {"loss": loss * updates, "none": 0 * updates}[mode], state

    own = optx.GradientTransformation(lambda _: (), update)
    tx = optx.chain(optx.skip_if(lambda norm, veto: veto), own)
    loss_fn = lambda w, x: (w * x.mean(), x[0])
    init, step = optx.data_parallel(loss_fn, tx, mesh_of(2), has_aux=True, micro_batches=2)
    run = lambda **extra: step(2.0, init(2.0), np.arange(8.0), **extra)
    w, _, (loss, aux) = run(veto=False, mode="loss")
    assert (w, loss, aux.tolist()) == (2 + 7 * 3.5, 7, [0, 2, 4, 6])
    assert run(veto=True, mode="loss")[0] == run(veto=False, mode="none")[0] == 2
    with pytest.raises(TypeError, match="step got key, which no stage of tx reads"):
        run(veto=False, mode="loss", key=1)


class Normed(nnx.Module):
    def __init__(self, axis_name=None, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.linear, self.dropout = nnx.Linear(32, 8, rngs=rngs), nnx.Dropout(dropout, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, axis_name=axis_name, rngs=rngs)
        self.mask = nnx.Variable(jnp.array([0.1, -jnp.inf]))

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


def as_function(model):
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss_fn(params, rest, x):
        model = nnx.merge(graph, params, rest)
        y = model(x)
        return jnp.mean(jnp.sin(y + 1)), (nnx.state(model, nnx.Not(nnx.Param)), y == 0)

    return loss_fn, params, rest


@pytest.mark.full
@pytest.mark.lenient
@pytest.mark.parametrize("kind", ["automatic", "explicit"])
def test_an_nnx_model_with_batch_norm_steps_as_on_one_device_and_rolls_back(kind):
    loss_fn, params, rest = as_function(Normed("data"))
    tx, x = optx.chain(optx.sgd(0.1)), draw(0, 16, 32)
    init, step = optx.data_parallel(
        loss_fn, tx, grid(4, 2, kind), axis_name="data", has_state=True, has_aux=True
    )
    actual = step(params, rest, init(params), x)

    alone = Normed()
    grads = nnx.grad(lambda model: jnp.mean(jnp.sin(model(x) + 1)))(alone)
    expected = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    assert_close(actual[0], expected, atol=1e-6)
    assert_close(actual[1]["norm"], nnx.state(alone, nnx.BatchStat)["norm"], atol=1e-6)
    assert_same_bits(actual[1]["mask"], rest["mask"])
    after = step(*actual[:3], x * np.nan)
    assert_same_bits((after[0], after[1]["norm"]), (actual[0], actual[1]["norm"]))
    assert optx.report(after[2]).skipped == 1


@pytest.mark.full
@pytest.mark.lenient
def test_micro_batches_move_the_statistics_in_turn_and_draw_their_own_dropout():
    loss_fn, params, rest = as_function(Normed(dropout=0.5))
    options = {"has_state": True, "has_aux": True, "micro_batches": 4}
    init, step = optx.data_parallel(loss_fn, optx.chain(optx.sgd(0.1)), mesh_of(2), **options)
    x = draw(0, 32, 32)
    _, new, _, (_, dropped) = step(params, rest, init(params), x)
    means = Normed().linear(x).reshape(2, 4, 4, 8).mean((0, 2))  # One for each micro-batch.
    assert_close(new["norm"]["mean"][...], 0.5 ** np.arange(4, 0, -1) @ means, atol=1e-6)
    assert len({mask.tobytes() for mask in np.asarray(dropped)}) == 8
    assert new["dropout"]["rngs"]["count"][...] == 4


@pytest.mark.full
@pytest.mark.lenient
def test_rollback_keeps_a_bad_batch_out_of_flaxs_float8_history():
    model = linen.Dense(16, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    x, tx = draw(0, 16, 16), optx.chain(optx.sgd(0.01))
    variables = model.init(jax.random.key(0), x)
    (history,) = variables.keys() - {"params"}

    @jax.jit
    def step(variables, state, x):
        grads = jax.grad(lambda own: jnp.mean(model.apply(own, x) ** 2))(variables)
        params, state = step_fn(tx)(variables["params"], state, grads["params"])
        # Flax returns the new scales and their history as the gradient of the old ones.
        return {
            "params": params,
            history: optx.rollback(state, grads[history], variables[history]),
        }, state

    def trained(batches):
        carry = variables, tx.init(variables["params"])
        for batch in batches:
            carry = step(*carry, batch)
        return carry[0]

    clean = trained([x, 100 * x, 100 * x])
    assert_same_bits(trained([x, x * np.nan, 100 * x, 100 * x]), clean)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(clean))


def test_model_state_may_start_from_inf_and_what_is_unchanged_keeps_its_bits():
    loss_fn = lambda w, lowest, x: (jnp.mean(w * x), jnp.minimum(lowest, x.min()))
    init, step = optx.data_parallel(
        loss_fn, optx.sgd(1.0), mesh_of(3), has_state=True, micro_batches=7
    )
    lowest = step(0.0, np.float32([np.inf, 1e9, 0.1]), init(0.0), np.full(21, 3, "f"))[1]
    assert_close(lowest[:2], np.float32([3, 3]))
    assert lowest[2] == np.float32(0.1)


@pytest.mark.full
@pytest.mark.lenient
@pytest.mark.parametrize(
    "stages",
    mostly_full([[], [optx.dgc(momentum=0, sparsity=(0.0,), axis_name="data")]], [[]]),
    ids=len,
)
def test_a_recurrent_model_whose_state_starts_from_zeros(stages):
    model, x, mesh = linen.RNN(linen.GRUCell(8)), draw(0, 8, 3, 4), grid()
    params, loss_fn = (
        model.init(jax.random.key(0), x),
        lambda p, x: jnp.mean(model.apply(p, x) ** 2),
    )
    expected = jax.tree.map(jnp.subtract, params, jax.grad(loss_fn)(params, x))
    params = jax.device_put(params, jax.NamedSharding(mesh, P("model")))
    init, step = optx.data_parallel(
        loss_fn, optx.chain(*stages, optx.sgd(1.0)), mesh, axis_name="data"
    )
    assert_close(step(params, init(params), x)[0], expected, atol=1e-6)


def test_a_loop_from_constants_works_however_its_library_words_the_error():
    def loss_fn(w, x):
        try:
            return jax.lax.scan(lambda h, row: (h + w * row, None), 0.0, x.T[0])[0] / len(x)
        except TypeError:
            raise TypeError("The cell changed its carry.") from None

    init, step = optx.data_parallel(loss_fn, optx.sgd(1.0), grid(), axis_name="data")
    w, x = jnp.zeros(()), draw(0, 8, 1)
    assert_close(step(w, init(w), x)[0], -x.mean(), atol=1e-6)


def test_parameters_that_were_sharded_after_init_stay_sharded_under_jit():
    init, step = optx.data_parallel(token_loss, optx.sgd(0.1), grid(), axis_name="data")
    params, batch = placed(weights(), grid()), rows(0, 8) | {"mask": np.ones((8, 4), "f")}
    after = jax.jit(step)(params, init(weights()), batch)[0]
    assert lies_as(after, jax.tree.map(lambda x: x.sharding, params))


@pytest.mark.parametrize("where", ["one device", "all devices"])
def test_a_batch_may_lie_anywhere(where):
    mesh, options = grid(kind="explicit"), {"axis_name": "data", "micro_batches": 8}
    init, step = optx.data_parallel(lambda w, x: jnp.mean(w * x), optx.sgd(1.0), mesh, **options)
    to = (
        jax.devices()[7] if where == "one device" else jax.NamedSharding(mesh, P(("data", "model")))
    )
    assert step(0.0, init(0.0), jax.device_put(np.arange(16.0), to))[0] == -7.5


def stepped(loss_fn=token_loss, tx=TX, params=None, batch=None, **options):
    init, step = optx.data_parallel(loss_fn, tx, grid(), **{"axis_name": "data"} | options)
    params = params or weights()
    state = [{"n": 1.0}] * options.get("has_state", False) + [init(params)]
    step(params, *state, batch or rows(0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis_name": None}, r"workers' axis, one of \('data', 'model'\)"),
        ({"axis_name": "batch"}, "got 'batch'"),
        (
            {"micro_batches": 3},
            r"\['mask'\] of the batch .* of 3 micro-batches .* multiple of 6 rows",
        ),
        ({"micro_batches": 0}, "micro_batches"),
        ({"batch_weight": 3}, "batch_weight .* a function"),
        ({"batch_weight": lambda batch: batch["mask"]}, "must return one real number"),
        ({"has_state": True, "loss_fn": lambda p, s, b: token_loss(p, b)}, "with has_state"),
        (
            {"has_state": True, "loss_fn": lambda p, s, b: (1.0, {})},
            r"\['n'\] is in the model state that loss_fn got",
        ),
        ({"tx": optx.chain(shard_axes="model")}, "for a shard_map of your own"),
        ({"tx": optx.dgc(axis_name="model")}, "the workers' axis is 'data'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepped(**options)


def test_parameters_that_do_not_fit_the_mesh_are_named():
    init, _ = optx.data_parallel(token_loss, optax.sgd(1.0), grid(2, 4), axis_name="data")
    params = placed({"w": np.ones(6, "f")}, grid(), {"w": P("model")})
    with pytest.raises(ValueError, match=r"\['w'\] of the parameters .* another spec"):
        init(params)
