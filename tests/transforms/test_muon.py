"""`muon`, against optax's and against the singular value decomposition."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType, NamedSharding

import optx
from optx._exchange import dealing
from tests.amp.traced import find, normal
from tests.helpers import assert_close, assert_same_bits, first_update, run, step_fn
from tools.hlo import Program

pytestmark = pytest.mark.lenient
Numbers = optax.contrib.MuonDimensionNumbers
SHAPES = {"wide": (8, 32), "tall": (24, 4), "square": (8, 8), "again": (8, 32), "row": (1, 5)}


def tree(seed, shapes=SHAPES):
    return {
        name: normal(*shape, seed=10 * seed + i) for i, (name, shape) in enumerate(shapes.items())
    }


def trained(tx, shapes=SHAPES, state=None, seeds=(1, 2, 3)):
    return run(tx, tree(0, shapes), [tree(seed, shapes) for seed in seeds], state)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "weight_decay": 0.1},
        {"consistent_rms": 0.2, "momentum": 0.5},
        {"ns_steps": 1, "eps": 3.0},
        {"ns_steps": 7},
    ],
)
def test_it_follows_optax(options):
    rate = optx.piecewise_constant([2], [0.1, 0.05])
    theirs = {{"momentum": "beta"}.get(name, name): x for name, x in options.items()}
    expected = trained(optax.contrib.muon(rate, **theirs))[0]
    assert_close(trained(optx.muon(rate, **options))[0], expected, 0, 5e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 4, 16), (-2, -1)),
        ((16, 4), (1, 0)),
        ((2, 4, 3, 5), (2, (3, 0))),
        ((3, 3, 2, 8), ((0, 1, 2), 3)),
    ],
)
def test_axes_follow_optaxs_dimension_numbers(shape, axes):
    theirs = optax.contrib.muon(0.1, muon_weight_dimension_numbers={"w": Numbers(*axes)})
    for given in axes, lambda path, leaf: axes if (path[0].key, leaf.shape) == ("w", shape) else 0:
        actual = trained(optx.muon(0.1, axes=given), {"w": shape})[0]
        assert_close(actual, trained(theirs, {"w": shape})[0], 0, 5e-5)


def test_the_update_has_the_gradients_singular_vectors_and_singular_values_near_one():
    u, _, vt = np.linalg.svd(grad := normal(32, 8), full_matrices=False)
    seen = -u.T @ first_update(optx.muon(1.0), 1e4 * grad) @ vt.T
    assert_close(seen - np.diag(np.diag(seen)), np.zeros((8, 8)), 0, 1e-4)
    assert 0.68 < np.diag(seen).min() < np.diag(seen).max() < 1.21


def test_zeros_and_empty_matrices_get_zeros():
    grads = {"zeros": jnp.zeros((4, 16)), "empty": jnp.zeros((0, 4))}
    assert_close(first_update(optx.muon(1.0, eps=0.0), grads), grads, 0, 0)


def test_a_frozen_leaf_need_not_be_a_matrix():
    groups = {"b": optx.freeze(), "w": optx.scale(1.0)}
    tx = optx.chain(optx.partition(groups, {"b": "b", "w": "w"}), optx.muon(1.0))
    updates = first_update(tx, {"b": jnp.ones(3), "w": normal(3, 3)})
    assert_close(updates, {"b": np.zeros(3), "w": first_update(optx.muon(1.0), normal(3, 3))})


@pytest.mark.parametrize(
    ("options", "leaf", "message"),
    [
        ({}, np.ones(3), r"\['w'\] has shape \(3,\), which is no matrix. Send it to adamw"),
        ({}, np.ones((2, 3, 3)), r"axes=\(-2, -1\) for a stack of matrices"),
        ({}, np.ones((3, 3), "c8"), "is complex"),
        *(
            ({"axes": axes}, np.ones((3, 3)), r"axes must be a pair .* of \['w'\]")
            for axes in [(0, 2), (0, -2), (0, ()), (), 0, (0, 1, 1), "ab", Numbers(0, 0)]
        ),
        ({"ns_steps": 0}, None, "ns_steps must be"),
        ({"momentum": 1}, None, "momentum must be"),
        ({"consistent_rms": 0}, None, "consistent_rms must be"),
        ({"consistent_rms": np.inf}, None, "consistent_rms must be"),
        ({"state_dtype": "float16"}, None, "state_dtype must be"),
    ],
)
def test_bad_input(options, leaf, message):
    with pytest.raises(ValueError, match=message):
        optx.muon(0.1, **options).init({"w": leaf})


def test_a_traced_setting_that_is_out_of_range_is_skipped_and_named():
    _, state = trained(optx.chain(optx.muon(0.1, consistent_rms=jnp.array(np.nan))), seeds=[1])
    assert "consistent_rms" in optx.explain(state, tree(0))


@pytest.mark.parametrize("to_ours", [True, False])
def test_its_state_converts_to_and_from_optaxs(to_ours):
    old, new = (optax.contrib.muon(0.1), optx.muon(0.1))[:: 1 if to_ours else -1]
    params, state = trained(old)
    expected = step_fn(old)(params, state, tree(4))[0]
    state = optx.convert_state(state, new, params, same_rule=True)
    assert_close(step_fn(new)(params, state, tree(4))[0], expected, 0, 5e-5)


@pytest.mark.parametrize("coefficients", [(1.5, -0.5, 0.0), "dion"])
def test_other_coefficients_do_not_convert(coefficients):
    params, state = trained(optax.contrib.muon(0.1, coefficients))
    with pytest.raises(ValueError, match=r"ns_coeffs of .* another rule"):
        optx.convert_state(state, optx.muon(0.1), params, same_rule=True)
    forced = optx.convert_state(state, optx.muon(0.1), params, same_rule=True, discard=True)
    assert_same_bits(forced.ns_coeffs, optx.muon(0.1).init(params).ns_coeffs)


def dots(tx, grads):
    return len(find("dot_general", tx.update, grads, tx.init(grads), grads))


def compiled_dots(tx, grads):
    return jax.jit(tx.update).lower(grads, tx.init(grads), grads).compile().as_text().count(" dot(")


def test_leaves_of_one_shape_share_their_matmuls_and_a_trial_does_not_repeat_them():
    alone = dots(optx.muon(0.1), [normal(4, 16)])
    assert dots(optx.muon(0.1), [normal(4, 16)] * 9) == alone
    tried = optx.chain(optx.muon(0.1), optax.scale(2.0))
    assert (
        compiled_dots(tried, [normal(4, 16)]) == compiled_dots(optx.muon(0.1), [normal(4, 16)]) > 0
    )


def test_micro_batches_that_make_no_update_skip_the_iteration():
    tx, grad = optx.chain(optx.accumulate(optx.muon(0.1), 4)), normal(4, 16)
    program = Program.of(jax.jit(tx.update).lower(grad, tx.init(grad), grad).compile())
    (choice,) = (own for own in program.instructions(program.entry) if own.op == "conditional")
    is_dot = lambda own: (
        own.op == "dot"
        or any(
            map(is_dot, (x for name in program.called_by(own) for x in program.instructions(name)))
        )
    )
    assert [own for own in program.instructions(program.entry) if is_dot(own)] == [choice]


@pytest.mark.sweep
@pytest.mark.parametrize("most", [2**26, 2 * 8 * 32])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [("a", "b"), (), (None, ("a", "b")), ("b",)])
def test_a_mesh_gives_the_result_of_one_device(monkeypatch, spec, kind, most):
    """No count divides by the 8 devices, and with a small `most` the stacks take several turns."""
    shapes = {
        **dict.fromkeys("pqr", (8, 32)),
        "one": (16, 8),
        "layers": (19, 8, 32),
        "experts": (4, 8, 8),
    }
    tx = optx.chain(optx.muon(0.1, axes=(-2, -1)))
    expected = trained(tx, shapes, seeds=[1])[0]
    jax.clear_caches()
    monkeypatch.setattr(dealing, "_MAX_ENTRIES_PER_TURN", most)
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(kind,) * 2)
    specs = dict.fromkeys(shapes, P(*spec)) | {"layers": P(None, *spec), "experts": P("b")}
    placed = jax.tree.map(lambda own: NamedSharding(mesh, own), specs)
    params, grads = (jax.device_put(tree(seed, shapes), placed) for seed in (0, 1))
    actual, state = run(tx, params, [grads])
    assert_close(actual, expected, 0, 5e-5)
    for name, x in actual.items():
        for own in x, state.inner[0].mu[name]:
            assert own.sharding.is_equivalent_to(placed[name], x.ndim), name


def test_a_matrix_that_a_shard_map_splits_is_refused():
    tx, mesh = optx.chain(optx.muon(0.1), shard_axes="a"), jax.make_mesh((2,), ("a",))
    split = jax.shard_map(
        lambda g: first_update(tx, g), mesh=mesh, in_specs=P("a"), out_specs=P("a")
    )
    with pytest.raises(ValueError, match="needs whole matrices"):
        split(jax.device_put(normal(4, 4), NamedSharding(mesh, P("a"))))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("in_rounds", [False, True])
def test_workers_with_split_matrices(in_rounds, kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)
    loss = lambda params, x: sum(jnp.mean(jnp.square(x @ w)) for w in params)
    params, x = [normal(8, 16, seed=seed) for seed in range(3)], jnp.tile(normal(8, 8), (2, 1))
    tx, options = optx.chain(optx.muon(0.1)), {"axis_name": "data"}
    expected = run(tx, params, [jax.grad(loss)(params, x)])[0]
    if in_rounds:
        init, step = optx.local_steps(loss, tx, optx.sgd(1.0), mesh, every=1, **options)
    else:
        init, step = optx.data_parallel(loss, tx, mesh, **options)
    params = jax.device_put(params, NamedSharding(mesh, P(None, "model")))
    assert_close(step(params, init(params), x[None] if in_rounds else x)[0], expected, 0, 1e-3)


def by_rank(muon):
    labels = lambda params: jax.tree.map(lambda x: "muon" if x.ndim == 2 else "rest", params)
    return optx.chain(optx.partition({"muon": muon, "rest": optx.adamw(0.01)}, labels))


def test_equinoxs_layout_gives_flaxs_steps():
    x, flax_model = normal(16, 4), nnx.Linear(4, 64, rngs=nnx.Rngs(0))
    is_kernel = lambda path, leaf: (0, 1) if path[-1].key == "kernel" else 0
    optimizer = nnx.Optimizer(flax_model, by_rank(optx.muon(0.1, axes=is_kernel)), wrt=nnx.Param)
    model = eqx.nn.Linear(4, 64, key=jax.random.key(0))
    start = flax_model.kernel[...].T, flax_model.bias[...]
    model = eqx.tree_at(lambda own: (own.weight, own.bias), model, start)
    optimizer.update(flax_model, nnx.grad(lambda own: jnp.tanh(own(x) - 1).sum())(flax_model))
    grads = jax.grad(lambda own: jnp.tanh(jax.vmap(own)(x) - 1).sum())(model)
    model, _ = run(by_rank(optx.muon(0.1, axes=(-1, -2))), model, [grads])
    assert np.abs(model.weight - start[0]).max() > 0.05
    assert_close(model.weight.T, flax_model.kernel[...], 0, 1e-4)


@pytest.mark.parametrize("rms", [None, 0.2])
@pytest.mark.parametrize(("axes", "along"), [((0, 1), 1), ((1, 0), 0)])
def test_a_fused_weight_is_stepped_as_its_parts(axes, along, rms):
    fused = np.moveaxis(normal(32, 48), 1, along)
    split = optx.by_path({"qkv": (32, 8, 8)}, default=None)
    tx = optx.muon(1.0, axes=axes, split=split, consistent_rms=rms)
    found = first_update(tx, {"out": fused, "qkv": fused})
    parts = {"whole": fused, "parts": np.split(fused, [32, 40], along)}
    apart = first_update(optx.muon(1.0, axes=axes, consistent_rms=rms), parts)
    np.testing.assert_allclose(found["qkv"], np.concatenate(apart["parts"], along), atol=1e-5)
    np.testing.assert_allclose(found["out"], apart["whole"], atol=1e-5)


@pytest.mark.parametrize("split", [(16, 16), 3, (0, 48), "qkv"])
def test_a_split_that_does_not_fit_is_refused(split):
    with pytest.raises(ValueError, match=r"add up to the 48 outputs of \['w'\]"):
        optx.muon(1.0, split=split).init({"w": jnp.ones((32, 48))})


@pytest.mark.lenient
def test_equinoxs_layers_are_known_to_store_their_outputs_first():
    key, x = jax.random.key(0), jnp.asarray(normal(16, 4))
    model = eqx.nn.Linear(4, 16, use_bias=False, key=key), eqx.nn.Embedding(16, 4, key=key)
    loss = lambda model, x: sum(jnp.vdot(layer.weight, x[0]) for layer in model)
    init, step = optx.train_step(loss, optx.muon(1.0), donate=False)
    after, _, _ = step(model, init(model), x[None])
    steps = [new.weight - old.weight for new, old in zip(after, model, strict=True)]
    # The Linear has 4 inputs, and the Embedding has 16.
    np.testing.assert_allclose(steps[0], first_update(optx.muon(1.0), x.T).T, atol=1e-5)
    np.testing.assert_allclose(steps[1], first_update(optx.muon(1.0), x), atol=1e-5)


def test_the_error_for_a_convolution_gives_the_axes_that_flatten_its_window():
    kernel = normal(3, 3, 4, 8)
    with pytest.raises(ValueError, match=r"\(\(0, 1, 2\), 3\) for a convolution"):
        optx.muon(1.0).init(kernel)
    found = first_update(optx.muon(1.0, axes=((0, 1, 2), 3)), kernel)
    flat = first_update(optx.muon(1.0), kernel.reshape(36, 8))
    np.testing.assert_allclose(found.reshape(36, 8), flat, atol=1e-5)
