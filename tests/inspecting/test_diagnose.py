"""`diagnose` on small functions: what it blames, and what it sees through."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import optx
from optx import amp, diagnose
from optx._inspect.watch import readings
from optx._inspect.watch.watcher import Watcher
from tests.inspecting.lines import line
from tests.training.meshes import KINDS, grid, placed, rows, token_loss, weights

pytestmark = pytest.mark.lenient
X = np.float32([[1, 2, 3], [4, 0, 6]])
MASK = np.array([[True, False, True], [True, True, False]])


def risky(x):
    y = x + 0.0
    return jnp.log(y)


LOG = line(risky, "jnp.log")


def blamed(found):
    return found.source, found.primitive, found.backward, found.iterations


def test_it_names_the_line_the_op_the_element_and_the_inputs():
    found = diagnose(lambda x: risky(x).sum(), X)
    assert found == optx.Diagnosis(False, None, LOG, "log", "float32", False, ())
    assert str(found).startswith(f"{LOG}, forward pass: log in float32 made -inf, first at [1, 1].")
    assert "float32[2, 3] up to 6 in size" in str(found)
    assert "float16" not in str(found)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.finite = True


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_it_names_the_argument(bad):
    loss = lambda w, batch: jnp.sum(batch["a"] @ w + batch["x\n"] @ w)
    found = diagnose(loss, np.ones(3), {"a": X, "x\n": np.where(X == 6, bad, X)})
    assert (found.finite, found.argument, found.source) == (False, r"batch['x\n']", None)
    assert "first at [1, 2]" in str(found)
    assert diagnose(lambda *xs: xs[0] * xs[1], 1.0, bad).argument == "args[1]"


HARMLESS = {
    "a finite run": lambda x: jnp.exp(x).sum(),
    "a mask": lambda x: jax.nn.softmax(jnp.where(MASK, x, -jnp.inf)) @ x.T,
    "a mask that is returned": lambda x: jax.nn.log_softmax(jnp.where(MASK, x, -jnp.inf)),
    "a mask that is closed over": lambda x: x + np.where(MASK, 0, -np.inf),
    "a mask from a logarithm": lambda x: jax.nn.softmax(x + jnp.log(1.0 * MASK)),
    "a NaN that a where drops": lambda x: jnp.where(x > 0, x / x, 0).sum(),
    "a NaN that a slice drops": lambda x: ((x / x) @ x.T)[0].sum(),
    "a NaN that nothing reads": lambda x: (risky(-x) @ x.T, x)[1],
    "an inf that a tanh absorbs": lambda x: jnp.tanh(jnp.exp(100 * x) @ (1 + x.T)),
    "the branch not taken": lambda x: lax.cond(x.sum() < 0, risky, jnp.sin, x),
    "a loop of no turns": lambda x: lax.while_loop(lambda x: x.sum() < 0, risky, x),
    "a scan of no turns": lambda x: lax.scan(lambda c, _: (risky(c), c), x, None, 0),
    "no floats": lambda x: (x > 0, x[:0], "text"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(name):
    found = diagnose(HARMLESS[name], X)
    assert found == optx.Diagnosis(True)
    assert "rounding" in str(found)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in HARMLESS if "returned" not in name][1:-1])
def test_what_is_harmless_hides_no_fault(name):
    def fn(x):
        harmless = jnp.exp(jax.tree.leaves(HARMLESS[name](x))[0]).sum()
        return harmless + risky(x).sum()

    assert blamed(diagnose(fn, X)) == (LOG, "log", False, ())


@pytest.mark.parametrize("mask", ["constant", "argument", "logarithm"])
def test_an_overflow_beside_a_mask_is_blamed(mask):
    def attend(x, bias):
        bias = {"constant": np.where(MASK, 0, -np.inf), "logarithm": jnp.log(1.0 * MASK)}.get(
            mask, bias
        )
        scores = x * 1e38
        return jax.nn.softmax(scores + bias).sum()

    found = diagnose(attend, X, np.float32(np.where(MASK, 0, -np.inf)))
    assert (found.source, found.primitive) == (line(attend, "1e38"), "mul")


def test_a_mask_that_does_harm_is_named():
    def attend(x, mask):
        scores = jnp.where(mask, x, -jnp.inf)
        return jax.nn.softmax(scores).sum()

    found = diagnose(attend, X, MASK & np.array([[True], [False]]))
    assert found.source == line(attend, "softmax")
    assert f"the constant -inf from {line(attend, 'where')}" in str(found)
    assert not diagnose(lambda x: -jnp.where(MASK, x, -jnp.inf)[0, 1], X).finite


def test_a_constant_in_a_result_is_no_fault_but_has_its_line():
    def spread(x):
        return jnp.var(x[0, :1], ddof=1)

    found = diagnose(spread, X)
    assert found.finite
    assert f"other than a constant NaN from {line(spread, 'ddof')}" in str(found)


def test_a_nan_in_an_array_that_is_closed_over_is_a_fault():
    data = jnp.where(X == 0, jnp.nan, X)
    fn = lambda w: w * data
    found = diagnose(fn, np.float32(2))
    assert (found.finite, found.argument, found.source) == (False, None, line(fn, "w * data"))


@pytest.mark.full
def test_a_derivative_is_backward_although_jax_computes_it_early():
    def distance(x):
        return jnp.sqrt(jnp.square(x).sum())

    zeros = np.zeros(3, np.float32)
    assert diagnose(distance, zeros).finite
    in_scan = lambda x: lax.scan(lambda c, _: (c + distance(x), None), 0.0, None, 1)[0]
    for fn in distance, jax.checkpoint(distance), amp.auto_cast(distance), in_scan:
        found = diagnose(jax.grad(fn), zeros)
        assert (found.source, found.backward) == (line(distance, "sqrt"), True)
        assert "derivative" in str(found)


def test_a_logarithm_behind_a_where():
    found = diagnose(jax.grad(lambda x: jnp.where(x > 0, risky(x), 0).sum()), X)
    assert blamed(found) == (LOG, "div", True, ())


@jax.custom_vjp
def with_rule(x):
    return risky(x)


with_rule.defvjp(lambda x: (x, x), lambda x, g: (g * risky(x),))
PAIR = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
SPLIT = jax.NamedSharding(PAIR, P("i"))
AROUND = {
    "jit": jax.jit(risky, donate_argnums=0),
    "jit with shardings": jax.jit(risky, in_shardings=SPLIT, out_shardings=SPLIT),
    "checkpoint": jax.checkpoint(risky),
    "vmap": jax.vmap(risky),
    "cond": lambda x: lax.cond(x.sum() > 0, risky, jnp.sin, x),
    "switch": lambda x: lax.switch(jnp.argmax(x[0]), [jnp.sin, jnp.cos, risky], x),
    "platform": lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=risky),
    "custom_vjp": with_rule,
    "shard_map": jax.shard_map(risky, mesh=PAIR, in_specs=P("i"), out_specs=P("i")),
    "unchecked shard_map": jax.shard_map(
        lambda x: lax.psum(risky(x), "i"),
        mesh=PAIR,
        in_specs=P("i"),
        out_specs=P(),
        check_vma=False,
    ),
    "auto_cast": amp.auto_cast(risky),
}


@pytest.mark.parametrize("name", AROUND)
def test_it_sees_through(name):
    x = jnp.array(X)
    assert blamed(diagnose(AROUND[name], x)) == (LOG, "log", False, ())
    assert not x.is_deleted()


def test_a_custom_derivative_is_blamed_on_its_rule_or_under_older_jax_on_its_call():
    def loss(x):
        return with_rule(x).sum()

    source = LOG if jax.__version_info__ >= (0, 12, 2) else line(loss, "with_rule")
    assert blamed(diagnose(jax.grad(loss), X)) == (source, "log", True, ())


@pytest.mark.parametrize("reverse", [False, True])
def test_it_gives_the_turn_of_each_loop(reverse):
    def fn(xs):
        inner = lambda total, x: (total + risky(x), None)
        outer = lambda total, row: (lax.scan(inner, total, row, reverse=reverse)[0], None)
        return lax.scan(outer, 0.0, xs)[0]

    xs = np.ones((4, 5), np.float32)
    xs[2, 3] = xs[3, 0] = 0
    assert blamed(diagnose(fn, xs)) == (LOG, "log", False, (2, 3))


@pytest.mark.parametrize("batched", [False, True])
def test_a_while_loop_of_many_turns(batched):
    def fn(start):
        def step(carry):
            i, total, _ = carry
            # The NaN comes and goes on every turn, and is never used.
            return i + 1, total + risky(jnp.abs(i - start)), jnp.sqrt(i % 2 - 0.5)

        return lax.while_loop(lambda carry: carry[0] < start + 500, step, (0.0, 0.0, 0.0))[1]

    args = (jax.vmap(fn), np.float32([300.5, 1000])) if batched else (fn, np.float32(1000))
    assert blamed(diagnose(*args)) == (LOG, "log", False, (1000,))


def test_an_op_in_a_library_comes_with_the_users_line():
    def loss(x):
        return optax.l2_loss(x * 1e30).sum()

    found = diagnose(jax.jit(loss), X)
    assert found.source == line(loss, "l2_loss")
    assert "The op itself is in a library, at " in str(found)
    assert "optax" in str(found)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "complex64", "float8_e4m3fn"])
def test_other_dtypes(dtype, x64):
    def fn(x):
        big = x.astype(dtype) * jnp.array(jnp.finfo(dtype).max, dtype)
        return big - big

    found = diagnose(fn, X)
    assert (found.source, found.dtype) == (line(fn, "finfo"), dtype)
    assert diagnose(lambda x: x * 1e300, np.float64(X)).finite


def step_of(loss, tx):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, batch):
        grads = amp.value_and_grad(loss, state)(params, batch)[1]
        updates, state = tx.update(grads, state, params)
        return optx.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize("optimizer", [optx.adam(), optax.adamw(0.1)], ids=["ours", "optax's"])
def test_a_whole_step_after_it_was_skipped(optimizer):
    tx, w = optx.chain(optx.record_norms("g"), optx.skip_spikes(), optimizer), jnp.ones(3)
    step, bad = step_of(lambda w, x: (w * risky(x)).sum(), tx), np.where(X == 0, np.nan, X)
    first = w
    w, state = step(w, tx.init(w), bad)
    assert np.isnan(optx.report(state).grad_norm)
    assert diagnose(step, w, state, bad).argument == "batch"
    assert diagnose(step, w, state, X).source == LOG
    assert diagnose(step, w, state, X + 1).finite
    assert (step(w, state, X + 1)[0] < 1).any()
    with pytest.raises(ValueError, match="params was donated"):
        diagnose(step, first, tx.init(jnp.ones(3)), bad)


@pytest.mark.full
def test_an_infinite_parameter_that_a_step_hands_back_is_no_fault():
    params = {"w": jnp.ones(3), "mask": jnp.array([0, -jnp.inf, 0])}
    loss = lambda p, x: (jax.nn.softmax(p["w"] * x + p["mask"]) * risky(x)).sum()
    tx = optx.chain(optx.adamw(0.1))
    assert diagnose(step_of(loss, tx), params, tx.init(params), X + 1).finite
    assert diagnose(step_of(loss, tx), params, tx.init(params), X - 1).source == LOG


def test_the_remedy_fits_the_pass_and_the_dtype():
    def said(dtype, x, *stages):
        tx, w = optx.chain(*stages, optx.sgd(0.1)), jnp.ones((3, 3))
        loss = amp.auto_cast(lambda w, x: jnp.square(jax.nn.relu(x @ w) @ w).sum(), dtype=dtype)
        return str(diagnose(step_of(loss, tx), w, tx.init(w), x))

    assert "No loss scale can cure that" in said("float16", 1e4 * X, amp.dynamic_loss_scale())
    assert "backing off" in said("float16", X, amp.dynamic_loss_scale())
    text = said("bfloat16", 1e30 * X)
    assert "diverged" in text
    assert "use bfloat16" not in text
    assert "loss scale" not in text


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_the_step_of_data_parallel_on_a_mesh(kind):
    def loss(params, batch):
        return token_loss(params, batch) + (params["b"].sum() * risky(batch["extra"])).mean()

    mesh, tx = grid(kind=kind), optx.chain(optx.clip_by_global_norm(1.0), optx.adam())
    init, step = optx.data_parallel(loss, tx, mesh, axis_name="data", micro_batches=2)
    params, batch = placed(weights(), mesh), rows(0) | {"extra": np.ones(16, np.float32)}
    batch["mask"][:] = 1
    state = init(params)
    assert diagnose(step, params, state, batch).finite
    batch["extra"][13] = 0
    assert blamed(diagnose(step, params, state, batch)) == (LOG, "log", False, (1,))


@pytest.mark.full
def test_one_skipped_step_of_one_worker_in_a_round_of_local_steps():
    loss, w = lambda w, x: (w * risky(x)).mean(), jnp.ones(())
    init, step = optx.local_steps(loss, optx.chain(optx.sgd(0.1)), optx.sgd(1.0), PAIR, every=4)
    batches = np.ones((4, 6), np.float32)
    assert diagnose(step, w, init(w), batches).finite
    batches[2, 4] = 0
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(step(w, init(w), batches)))
    assert blamed(diagnose(step, w, init(w), batches)) == (LOG, "log", False, (2,))


@pytest.mark.parametrize("call", [diagnose, amp.ranges])
def test_bad_input(call):
    with pytest.raises(TypeError, match="fn must be a function"):
        call(X, risky)
    with pytest.raises(TypeError, match="x is a ShapeDtypeStruct"):
        call(risky, jax.ShapeDtypeStruct((2,), "float32"))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: call(risky, x))(X)


@pytest.mark.parametrize("read", [readings.peak, lambda x: readings.rough_peak(x).rank >> 1])
def test_the_compiler_is_left_no_reading_of_a_constant_to_evaluate(read):
    """XLA would do that entry by entry, which takes seconds and raises its alarm."""
    of_zeros = jax.jit(lambda: read(jnp.zeros((16, 16))))
    assert " reduce(" in of_zeros.lower().compile().as_text()
    assert of_zeros() == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2"])
@pytest.mark.parametrize(
    "values", [[], [0, -0.0], [3, -4], [-np.inf, 1], [-np.inf, np.inf], [np.inf, -np.nan], [np.nan]]
)
def test_a_rough_reading_has_the_worst_kind_and_the_largest_magnitude(values, dtype):
    x = np.array(values, np.float32)
    (peak,) = readings.as_peaks(readings.rough_peak(jnp.asarray(x, dtype)).rank[None]).tolist()
    flags = True, (x == -np.inf).any(), (x == np.inf).any(), np.isnan(x).any()
    assert readings.kind(peak) == np.flatnonzero(flags)[-1]
    np.testing.assert_equal(readings.largest(peak), np.abs(x).max(initial=0))


def test_a_fault_that_does_not_come_back_in_the_second_run_is_not_pinned_on_another_op():
    results = iter([np.nan])

    def fn(x):
        flaky = lambda x: np.full_like(x, next(results, 1.0))
        return ((jax.pure_callback(flaky, x, x) @ x.T) @ x).sum()

    assert diagnose(fn, X).finite


@pytest.mark.parametrize("fault", ["first layer", "last gradient"])
def test_a_skipped_step_takes_two_runs_and_few_readings(fault, monkeypatch):
    """Each reading is a kernel to compile. A step has several results for each parameter."""

    def loss(layers, x):
        x = risky(x) if fault == "first layer" else x + jnp.linalg.norm(0 * layers[0])
        for w in layers:
            x = jnp.tanh(x @ w)
        return x.sum()

    runs, log = [], Watcher.log
    monkeypatch.setattr(Watcher, "log", lambda self: runs.append(len(self.watched)) or log(self))
    tx, layers = optx.chain(optx.adam()), [np.eye(3, dtype=np.float32)] * 16
    assert not diagnose(step_of(loss, tx), layers, tx.init(layers), X).finite
    first, second = runs
    assert first < 5 * len(layers)  # A layer has three matmuls and a gradient.
    assert second < len(layers) * (1 if fault == "first layer" else 2)
