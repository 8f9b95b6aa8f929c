"""SOAP against an independent reference in float64, and on gradients that could break it."""

import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import optx
from tests.helpers import assert_same_bits
from tests.processes import ROOT

RNG = np.random.default_rng


def normal(seed, *shape):
    return RNG(seed).standard_normal(shape)


def updates_of(tx, grads, state=None, params=None):
    """The updates for a list of gradients, and the last state."""
    params = jax.tree.map(jnp.asarray, grads[0] if params is None else params)
    state, update, found = tx.init(params) if state is None else state, jax.jit(tx.update), []
    for g in grads:
        updates, state = update(jax.tree.map(jnp.asarray, g), state, params)
        found.append(updates)
    return found, state


def reference(grads, b1=0.95, b2=0.95, eps=1e-8, every=10, max_size=8192):
    """The paper's algorithm on one matrix. Its momentum is a plain sum, and is never rotated."""
    rows, columns = grads[0].shape
    v, directions = np.zeros((rows, columns)), [np.zeros((rows, columns))]

    def gram(t, side):
        mats = [g if side == 0 else g.T for g in grads[: t + 1]]
        return sum(b2 ** (t - i) * x @ x.T for i, x in enumerate(mats))

    sides = [side for side in (0, 1) if v.shape[side] <= max_size]
    q = [np.eye(rows), np.eye(columns)]
    for side in sides:
        q[side] = np.linalg.svd(gram(0, side))[0]
    for t in range(1, len(grads)):
        m = (1 - b1) * sum(b1 ** (t - i) * grads[i] for i in range(1, t + 1))
        v = b2 * v + (1 - b2) * (q[0].T @ grads[t] @ q[1]) ** 2
        adam = (q[0].T @ m @ q[1]) / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        directions.append(q[0] @ adam @ q[1].T)
        for side in sides if t % every == 0 else ():
            order = np.argsort(-np.diag(q[side].T @ gram(t, side) @ q[side]))
            q[side] = np.linalg.qr(gram(t, side) @ q[side][:, order])[0]
            v = np.take(v, order, side)
    return np.array(directions)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 5), {}),
        ((4, 5), {"b1": 0.9, "b2": 0.99, "eps": 1e-3, "every": 3}),
        ((9, 4), {"max_size": 4, "every": 1}),
        ((4, 9), {"max_size": 8}),
    ],
)
def test_it_matches_the_papers_algorithm(shape, options, x64):
    grads = list(normal(0, 25, *shape))
    ours = {"refresh_every" if name == "every" else name: x for name, x in options.items()}
    found, _ = updates_of(optx.soap(0.5, **ours), grads)
    np.testing.assert_allclose(found, -0.5 * reference(grads, **options), atol=1e-7)


def test_float32_stays_near_float64():
    grads = list(normal(0, 25, 6, 6))
    np.testing.assert_allclose(updates_of(optx.soap(1.0), grads)[0], -reference(grads), atol=2e-3)


def test_a_rotated_problem_takes_the_rotated_steps(x64):
    grads, (u, v) = normal(0, 25, 6, 6), np.linalg.qr(normal(1, 2, 6, 6))[0]
    plain, rotated = (updates_of(optx.soap(1.0), list(g))[0] for g in (grads, u @ grads @ v))
    np.testing.assert_allclose(rotated, u @ np.array(plain) @ v, atol=1e-7)
    adams = [np.array(updates_of(optx.adam(1.0), list(g))[0]) for g in (grads, u @ grads @ v)]
    assert np.abs(adams[1] - u @ adams[0] @ v).max() > 0.5  # Adam has no such symmetry.


@pytest.mark.lenient
def test_what_is_not_rotated_is_stepped_by_adamw():
    shapes = {"scalar": (), "vector": (3,), "large": (5, 6), "column": (7, 1), "empty": (0, 3)}
    shapes |= {"bias of Equinox's Conv2d": (3, 1, 1), "class token": (1, 1, 3)}
    grads = [{k: np.float32(normal(i, *shape)) for k, shape in shapes.items()} for i in range(4)]
    found, state = updates_of(optx.soap(0.1, weight_decay=0.2, max_size=4), grads)
    expected, _ = updates_of(optax.adamw(0.1, 0.95, 0.95, weight_decay=0.2), grads)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), found, expected)
    assert not state.stacks


@pytest.mark.parametrize(
    ("shape", "axes", "as_batch"),
    [
        ((3, 4, 4), (-2, -1), lambda x: x),
        ((4, 3, 4), (0, 2), lambda x: x.transpose(1, 0, 2)),
        ((2, 2, 1, 4), ((0, 1, 2), 3), lambda x: x.reshape(1, 4, 4)),
    ],
)
def test_layers_experts_and_kernels_are_stepped_as_their_matrices(shape, axes, as_batch, x64):
    grads = [
        {"a": normal(i, 4, 4), "b": normal(i, 4), "w": normal(50 + i, *shape)} for i in range(8)
    ]
    tx = optx.soap(1.0, refresh_every=3, axes=optx.by_path({"w": axes}, default=None))
    found, state = updates_of(tx, grads)
    assert list(state.stacks) == ["4x4 float64"]
    for i in range(len(as_batch(grads[0]["w"]))):
        expected = reference([as_batch(g["w"])[i] for g in grads], every=3)
        np.testing.assert_allclose([as_batch(u["w"])[i] for u in found], -expected, atol=1e-7)


@pytest.mark.parametrize("bad", [0, 3], ids=["first", "refresh"])
@pytest.mark.parametrize("later", [(), (optax.identity(),)], ids=["alone", "tried"])
def test_a_bad_step_at_a_refresh_did_not_happen(bad, later):
    tx, grads = optx.chain(optx.soap(1.0, refresh_every=3), *later), list(normal(0, 6, 4, 4))
    clean, state = updates_of(tx, grads)
    found, spoilt = updates_of(tx, [*grads[:bad], grads[0] * np.nan, *grads[bad:]])
    assert not found.pop(bad).any()
    assert_same_bits((found, spoilt.inner), (clean, state.inner))


def low_rank(i):
    return np.outer(normal(0, 8), normal(i, 12))


def sparse(i):
    """Blocks that never overlap, and then nothing, as an expert that is no longer chosen gets."""
    g = np.zeros((8, 12))
    g[:2, 0], g[1:4, 1] = normal(i, 2), normal(99 + i, 3)
    return g * (0 < i <= 4)


HARD = {
    "zero": lambda i: np.zeros((8, 12)),
    "rank 1": low_rank,
    "wakes late": lambda i: normal(i, 8, 12) * (i > 6),
    "falls idle": lambda i: normal(i, 8, 12) * (i < 3),
    "sparse, then idle": sparse,
    "tiny": lambda i: 1e-22 * normal(i, 8, 12),
    "huge": lambda i: 1e12 * normal(i, 8, 12),
}


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_unusual_gradients_give_steps_of_the_usual_length(eps):
    tx = optx.chain(optx.soap(1.0, eps=eps, refresh_every=4))
    found, state = updates_of(tx, [{k: fn(i) for k, fn in HARD.items()} for i in range(30)])
    assert optx.report(state).skipped == 0
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    lengths = {k: max(np.sqrt(np.mean(np.square(u[k]))) for u in found) for k in HARD}
    assert max(lengths.values()) < 5, lengths
    assert lengths["zero"] == 0 < 0.2 < lengths["wakes late"]
    for basis in state.inner[0].stacks["8x12 float32"][4:]:
        np.testing.assert_allclose(
            basis.mT @ basis, [np.eye(basis.shape[1])] * len(HARD), atol=1e-5
        )


def test_a_gradient_that_would_overflow_the_averages_is_skipped():
    _, state = updates_of(optx.chain(optx.soap(1.0)), [np.full((4, 4), 1e18)])
    assert optx.report(state).skipped == 1


def test_accumulate_steps_on_the_mean():
    grads, soap = normal(0, 8, 2, 4, 4), optx.soap(1.0, refresh_every=3)
    found, _ = updates_of(optx.chain(optx.accumulate(soap, 2)), list(grads.reshape(16, 4, 4)))
    np.testing.assert_allclose(found[1::2], -reference(list(grads.mean(1)), every=3), atol=2e-3)


def test_a_step_has_one_conditional_and_its_size_follows_the_shapes():
    def primitives(leaves):
        tx, grads = optx.chain(optx.soap(1.0)), [jnp.ones((4, 6)), jnp.ones((6, 6))] * leaves
        text = jax.jit(tx.update).lower(grads, tx.init(grads)).compile().as_text()
        entry = text[text.index("\nENTRY") :]
        return text.count(" dot("), entry.count(" while(") + entry.count(" conditional(")

    assert primitives(2) == primitives(20)
    assert primitives(2)[1] == 1


def test_the_derivative_by_the_rate_and_the_gradient_is_finite():
    def total(rate, g):
        found, _ = updates_of(optx.chain(optx.soap(rate, refresh_every=1)), [g, 2 * g, g * g])
        return jnp.sum(found[-1] * g)

    g = jnp.float32(low_rank(1))
    by_rate, by_grad = jax.grad(total, (0, 1))(jnp.float32(0.5), g)
    np.testing.assert_allclose(by_rate, total(1.0, g), rtol=1e-3)
    assert np.isfinite(by_grad).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optx.soap(1.0, refresh_every=0), "soap: refresh_every must be an integer"),
        (lambda: optx.soap(1.0, max_size=0.5), "soap: max_size must be an integer"),
        (lambda: optx.soap(1.0, b2=1), r"soap: b2 must be in \[0, 1\)"),
        (lambda: optx.soap(1.0).init({"w": jnp.ones((2, 3, 4))}), r"\['w'\].*Name its.*axes"),
        (lambda: optx.soap(1.0).init(jnp.ones((2, 3), complex)), "soap: .* is complex"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def model(i, rows=4):
    shapes = {"a": (4, 4), "b": (3,), "c": (2, 4, 4), "d": (rows, 5)}
    return {
        k: np.float32(normal(i + 100 * j, *shape)) for j, (k, shape) in enumerate(shapes.items())
    }


SOAP = optx.soap(0.1, refresh_every=2, axes=(-2, -1))


def split_by(*rules):
    groups = {"on": SOAP, "other": SOAP, "off": optx.freeze()}
    return optx.chain(optx.partition(groups, optx.by_path(dict(rules), default="on")))


@pytest.mark.parametrize(
    "new", [optx.chain(optx.clip_by_global_norm(1e6), SOAP), split_by(("a", "other"), ("d", "off"))]
)
def test_convert_state_takes_the_stacks_apart_and_goes_on(new):
    grads = [model(i) for i in range(8)]
    expected, _ = updates_of(SOAP, grads)
    state = pickle.loads(pickle.dumps(updates_of(SOAP, grads[:4])[1]))
    found, _ = updates_of(new, grads[4:], optx.convert_state(state, new, grads[0]))
    for key in "abc":
        np.testing.assert_allclose(found[-1][key], expected[-1][key], atol=1e-5)


def test_convert_state_grows_a_matrix_and_keeps_its_bases_orthogonal():
    _, state = updates_of(SOAP, [model(i) for i in range(4)])
    grown = optx.convert_state(
        state, SOAP, model(0, 6), grow=optx.by_path({"d": True}, default=False)
    )
    (basis,) = grown.stacks["6x5 float32"].left_basis
    np.testing.assert_array_equal(basis[:4, :4], state.stacks["4x5 float32"].left_basis[0])
    np.testing.assert_allclose(basis.T @ basis, np.eye(6), atol=1e-5)
    found, _ = updates_of(SOAP, [model(5, 6)], grown)
    assert 0 < np.abs(found[0]["d"][4:]).max() < 0.1


def test_convert_state_refuses_a_matrix_that_joins_and_moments_of_adam():
    grads = [model(i) for i in range(3)]
    with pytest.raises(ValueError, match="The leaf a would join"):
        optx.convert_state(updates_of(split_by(("a", "off")), grads)[1], split_by(), grads[0])
    with pytest.raises(ValueError, match="has no place in the new state"):
        optx.convert_state(updates_of(optx.adam(), grads)[1], SOAP, grads[0])


def test_compact_rounds_the_stacked_moments_but_not_the_bases():
    grads = [{"w": np.float32(normal(i, 64, 64))} for i in range(4)]
    found, state = updates_of(optx.compact(SOAP, mu="int8", nu="bfloat16"), grads)
    (stack,) = state.inner.stacks.values()
    assert (stack.mu.codes.dtype, stack.nu.dtype, stack.left.dtype) == (
        "int8",
        "bfloat16",
        "float32",
    )
    np.testing.assert_allclose(found[-1]["w"], updates_of(SOAP, grads)[0][-1]["w"], atol=0.02)
    assert optx.convert_state(state, SOAP, grads[0]).count == 4
    with pytest.raises(ValueError, match="'left_basis' needs all its digits"):
        optx.compact(SOAP, left_basis="int8").init(grads[0])


@pytest.mark.lenient
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P(), jax.P("a", "b")], ids=["replicated", "split"])
def test_on_a_mesh_each_matrix_has_its_bases_on_one_device(kind, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    # There are four matrices of one shape, and one of another that cannot be dealt out.
    shapes = [(4, 4)] * 4 + [(6, 6)]
    batches = [[np.float32(normal(9 * i + j, *x)) for j, x in enumerate(shapes)] for i in range(5)]
    loss = lambda params, x: sum(jnp.sum(w * g[0]) for w, g in zip(params, x, strict=True))

    def trained(place):
        init, step = optx.train_step(loss, SOAP)
        params = place([np.zeros(shape, np.float32) for shape in shapes])
        state = init(params)
        for batch in batches:
            params, state, _ = step(params, state, [x[None] for x in batch])
        return params, state.inner[0]

    params, state = trained(lambda x: jax.device_put(x, jax.NamedSharding(mesh, spec)))
    for x, y in zip(params, trained(jax.device_put)[0], strict=True):
        np.testing.assert_allclose(x, y, atol=1e-3)
    held = lambda name: {x.addressable_shards[0].data.shape for x in state.stacks[name]}
    assert held("4x4 float32") == {(1, 4, 4)}
    assert held("6x6 float32") == {(1, 3, 3)}


MANY_FACTORIZATIONS = """
import jax, optx
shapes = [(4, 96 + 8 * i, 128) for i in range(4)]
grads = [jax.random.normal(jax.random.key(0), (2, *shape)) for shape in shapes]
tx = optx.soap(1.0, refresh_every=1, axes=(1, 2))
step = lambda grads: jax.lax.fori_loop(0, 6, lambda _, s: tx.update(grads, s)[1], tx.init(grads))
print(jax.jit(step)([g[0] for g in grads]).count, jax.jit(jax.vmap(step))(grads).count.sum())
"""


def test_many_stacks_do_not_deadlock_a_cpu_with_two_threads():
    two_threads = os.environ | {"NPROC": "2", "PJRT_NPROC": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", MANY_FACTORIZATIONS]
    done = subprocess.run(command, env=two_threads, cwd=ROOT, capture_output=True, timeout=180)
    assert done.stdout.split() == [b"6", b"12"], done.stderr
