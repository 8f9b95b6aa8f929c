"""`skip_spikes` and `skip_if`: what they veto, where they may stand, and what they say."""

import functools
import pickle
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optx
from benchmarks.spikes import clean_vetoes
from optx import amp, chain, skip_if, skip_spikes
from tests import workers
from tests.helpers import assert_close, assert_same_bits, first_update, run, stateless, step_fn
from tools.hlo import Program

USUAL = list(np.random.default_rng(0).normal(1, 0.1, 200))
SCALED = chain(amp.dynamic_loss_scale(1024), skip_spikes(), optx.sgd(1.0))
ON_LOSS = chain(skip_spikes(on="loss", window=8), optx.sgd(1.0))
SGD = optx.sgd(1.0)


@functools.partial(jax.jit, static_argnums=0)
def feed(tx, norms, state=None, **extra):
    """The last state, and whether each step was skipped, for gradients of these true norms."""

    def step(state, inputs):
        grads = inputs[0] * optx.report(state).loss_scale
        updates, state = tx.update(grads, state, **inputs[1])
        return state, (updates == 0) & ~optx.report(state).finite

    inputs = norms, extra
    return jax.lax.scan(step, tx.init(0.0) if state is None else state, inputs)


def skips(tx, norms, state=None, **extra):
    extra = {name: np.float32(values) for name, values in extra.items()}
    return np.flatnonzero(feed(tx, np.float32(norms), state, **extra)[1]).tolist()


def reference(values, threshold, window, max_consecutive):
    """The rule as the manual words it, on a Python list."""

    def limit(known, enough):
        doubt, mean = max(enough / len(known), 1) ** 0.5, statistics.fmean(known)
        return mean + max(doubt * threshold * np.std(known), (doubt - 0.99) * abs(mean))

    def current_limit():
        recent, early = taken[-window:], taken[max(len(taken) - window, 0) : unjudged]
        for cut in sorted(early):
            others = [x for x in early if x < cut] + recent[len(early) :]
            if 2 * len(others) > len(recent) and cut > limit(others, 64):
                return limit(others, 64)
        return limit(recent, min(half, 64))

    half = (window + 1) // 2
    taken, streak, skipped, unjudged = [], 0, [], min(half, 9)
    for i, value in enumerate(values):
        if not np.isfinite(value):
            skipped.append(i)
        elif len(taken) >= unjudged and value > current_limit():
            skipped.append(i)
            streak += 1
            if streak == max_consecutive:
                taken, streak = [], 0
        else:
            taken, streak = [*taken, value], 0
    return skipped


class TestSkipSpikes:
    @pytest.mark.sweep
    @pytest.mark.parametrize(
        ("then", "skipped"),
        [
            ([50, 5, 1], 2),
            ([50] * 10 + [1], 10),
            (np.random.default_rng(1).normal(100, 10, 300), 16),
            ([0.001], 0),
            ([0], 0),
        ],
    )
    def test_after_usual_norms(self, then, skipped):
        assert skips(SCALED, [*USUAL, *then]) == list(range(200, 200 + skipped))

    @pytest.mark.full
    def test_a_veto_leaves_the_loss_scale_and_its_counters_alone(self):
        before, after = (feed(SCALED, np.float32(USUAL + more))[0] for more in ([], [50, 5]))
        assert_same_bits(after.loss_scale, before.loss_scale)
        assert optx.report(after) == (200, 2, 2, False, 5, 1024)

    @pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
    def test_nothing_non_finite_enters_the_statistics(self, value):
        before, after = (feed(SCALED, np.float32([*USUAL, 50, *more]))[0] for more in ([], [value]))
        assert_same_bits(after.inner, before.inner)
        assert optx.report(after).loss_scale == 512
        assert skips(SCALED, [1, 5], after) == [1]

    def test_equal_values_leave_a_margin(self):
        assert skips(SCALED, [1] * 200 + [1.001, 1.1]) == [201]
        assert skips(ON_LOSS, [1] * 10, loss=[-1] * 8 + [-0.999, -0.9]) == [9]

    @pytest.mark.sweep
    @pytest.mark.parametrize("window", [7, 8])
    def test_it_waits_for_half_a_window(self, window):
        tx = chain(skip_spikes(window=window), SGD)
        assert skips(tx, [*USUAL[:3], 50]) == []
        assert skips(tx, [*USUAL[:4], 50]) == [4]

    @pytest.mark.sweep
    @pytest.mark.parametrize("window", [18, 128, 1000])
    def test_it_judges_from_the_tenth_step(self, window):
        tx = chain(skip_spikes(window=window), SGD)
        assert skips(tx, [*USUAL[:8], 4, 1]) == []
        assert skips(tx, [*USUAL[:9], 4]) == [9]

    @pytest.mark.parametrize("gave_in", [False, True])
    @pytest.mark.parametrize(
        "early",
        [
            {},
            {3: 1e6},
            {0: 1e12},
            {8: 30},
            {0: 1e6, 1: 1e6, 2: 1e6, 3: 1e6},
            {1: 1e2, 4: 1e8, 7: 1e4},
        ],
        ids=str,
    )
    def test_early_spikes_hide_no_later_one(self, early, gave_in):
        later = {9: 20, 40: 1e6, 60: 3, 131: 2.5, 150: 1e4}
        norms = [(early | later).get(i, x) for i, x in enumerate(USUAL)]
        state, _ = feed(SCALED, np.float32([1e-3] * 184 + [1] * 16))
        assert skips(SCALED, norms, state if gave_in else None) == list(later)

    def test_early_spikes_that_are_the_majority_hide_none_once_they_are_outnumbered(self):
        assert skips(SCALED, [*[1e6] * 7, *USUAL[:8], 50, *USUAL[:184]]) == [15]

    @pytest.mark.full
    def test_it_vetoes_few_clean_steps_of_short_runs(self):
        vetoes = clean_vetoes(100, 100)
        del vetoes["Log-normal, sigma 1"]  # Its largest values are spikes by any usual measure.
        assert {name: v.mean() for name, v in vetoes.items() if v.mean() > 0.002} == {}

    def test_it_guards_a_new_level_once_it_has_learnt_that(self):
        norms = [*USUAL, *(100 * x for x in USUAL[:80]), 500]
        assert skips(SCALED, norms) == [*range(200, 216), 280]

    @pytest.mark.sweep
    @pytest.mark.parametrize("unit", [1, -1, 1e-25, 1e30])
    @pytest.mark.parametrize("settings", [(3.0, 16, 3), (1.5, 5, 1), (6.0, 128, 16)])
    def test_it_follows_the_rule_on_a_rough_run_of_any_size(self, settings, unit):
        rng = np.random.default_rng(2)
        level = np.exp(np.cumsum(rng.normal(size=1000) * (rng.random(1000) < 0.01)))
        losses = level * (1 + 0.05 * rng.standard_t(2, 1000)) * unit
        losses[50::97] += 30 * abs(losses[50::97])
        losses[rng.random(1000) < 0.02] = rng.choice([np.nan, np.inf, -np.inf])
        losses = np.float32(losses).tolist()
        names = "threshold", "window", "max_consecutive"
        tx = chain(skip_spikes(on="loss", **dict(zip(names, settings, strict=True))), SGD)
        expected = reference(losses, *settings)
        assert np.isfinite(losses)[expected].sum() > 3
        assert skips(tx, np.ones(1000), loss=losses) == expected

    def test_a_loss_that_stays_nan_is_never_taken_for_a_new_level(self):
        state, skipped = feed(ON_LOSS, np.ones(40, "f"), loss=np.full(40, np.nan, "f"))
        assert skipped.all()
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
        assert "loss was not finite" in optx.explain(state, 0.0)
        assert "stuck" in optx.explain(state, 0.0)

    @pytest.mark.full
    def test_frozen_leaves_do_not_count(self):
        groups = optx.partition({"on": SGD, "off": optx.freeze()}, ["on", "off"])
        gradients = [[x, 0.0] for x in USUAL[:8]] + [[1.0, 50.0], [50.0, 0.0]]
        _, state = run(chain(skip_spikes(window=8), groups), [0.0, 0.0], gradients)
        assert optx.report(state)[:3] == (9, 1, 1)

    def test_a_step_that_check_updates_skips_is_not_remembered(self):
        tx = chain(skip_spikes(window=8), stateless(jnp.sqrt), check_updates=True)
        assert skips(tx, [1, -1000, 1.1, 0.9, 1, 50]) == [1, 5]

    @pytest.mark.full
    def test_a_derivative_through_the_step_is_finite(self):
        tx = chain(skip_spikes(window=2), SGD)
        final = lambda g: run(tx, 0.0, [g, g, g, 50 * g])[0]
        assert jax.grad(final)(2.0) == -3


class TestSkipIf:
    def test_it_sees_the_unscaled_norm(self):
        tx = chain(amp.dynamic_loss_scale(1024), skip_if(lambda norm: norm > 2), SGD)
        assert skips(tx, [1, 3, -3, 2]) == [1, 2]

    def test_it_gets_the_arguments_that_it_names_and_no_others(self):
        tx = chain(skip_if(lambda norm, loss, *, limit=5.0: loss > limit), SGD)
        assert skips(tx, [1, 1], loss=[4, 6], other=[0, 0]) == [1]
        assert skips(tx, [1, 1], loss=[4, 6], limit=[3, 7]) == [0]
        tx = chain(skip_if(lambda norm, **extra: extra["a"] > extra["b"]), SGD)
        assert skips(tx, [1, 1], a=[1, 2], b=[2, 1]) == [1]

    def test_arguments_of_any_kind(self):
        tx = chain(skip_if(lambda norm, batch, mode: (batch["y"] < 0).any() & (mode == "strict")))
        _, state = tx.update(2.0, tx.init(0.0), batch={"y": jnp.array([1, -1])}, mode="strict")
        assert "its predicate was true at grad_norm=2." in optx.explain(state, 0.0)

    def test_an_overflow_is_an_overflow_whatever_the_predicate_says(self):
        tx = chain(amp.dynamic_loss_scale(8), skip_if(lambda norm: True))
        state, _ = feed(tx, np.float32([1, np.inf]))
        assert optx.report(state).loss_scale == 4
        assert "vetoed" not in optx.explain(state, 0.0)


class TestExplain:
    def test_a_spike_with_its_figures(self):
        tx = chain(skip_spikes(window=4, threshold=2), SGD)
        text = optx.explain(feed(tx, np.float32([7, 1, 3, 1, 3, 50]))[0], 0.0)
        assert text.splitlines()[:2] == [
            "5 steps taken, 1 skipped.",
            "The last skip was call 6, the latest: skip_spikes vetoed it, as grad_norm was 50, "
            "over the limit of 4 and 48.0 standard deviations above the recent mean of 2.",
        ]

    def test_it_names_only_the_gates_that_vetoed_the_last_skip(self):
        gates = skip_spikes(window=8), skip_spikes(on="loss", window=8)
        tx = chain(*gates, skip_if(lambda norm, tokens: tokens < 8), SGD)

        def said(*rows, clues=("grad_norm was 50", "loss was 9", "tokens=3")):
            norms, loss, tokens = np.float32([(x, x, 99) for x in USUAL[:8]] + [*rows]).T
            text = optx.explain(feed(tx, norms, loss=loss, tokens=tokens)[0], 0.0)
            return [clue in text for clue in clues]

        assert said((50, 9, 3), (1, 1, 99)) == [True, True, True]
        assert said((50, 1, 3), (1, 9, 99)) == [False, True, False]
        assert said((50, 1, 3), (50, 1, 99), clues=["skip_if"]) == [False]
        assert said((50, 9, 3), (np.nan, 1, 99)) == [False, False, False]

    @pytest.mark.full
    def test_a_new_level_is_not_called_stuck_or_blamed_on_the_loss_scale(self):
        for spikes, clue in [(5, "accepts it after max_consecutive"), (16, "learns the new level")]:
            text = optx.explain(feed(SCALED, np.float32(USUAL + [50] * spikes))[0], 0.0)
            assert clue in text
            assert "stuck" not in text
            assert "backing off" not in text


class TestTogether:
    def test_a_vetoed_micro_batch_is_left_out_of_the_mean(self):
        tx = chain(skip_spikes(window=4), optx.accumulate(SGD, 4))
        params, state = run(tx, 0.0, [1.0, 2.0, 90.0, 3.0, 2.0])
        assert (params, *optx.report(state)[:2]) == (-2, 4, 1)

    @pytest.mark.sweep
    @pytest.mark.parametrize("on", ["grad_norm", "loss"])
    def test_an_empty_micro_batch_stays_out_of_the_window(self, on):
        tx = chain(skip_spikes(on=on, max_consecutive=2), optx.accumulate(SGD, 4))
        norms = np.ravel([(x, 0) for x in [*USUAL[:70], 3, 3, 3]])
        assert skips(tx, norms, loss=norms, batch_weight=norms > 0) == [140, 142]

    def test_a_bad_weight_outranks_a_veto(self):
        tx = chain(skip_spikes(window=4), optx.accumulate(SGD, 4))
        state, _ = feed(tx, np.float32([1, 2, 90]), batch_weight=np.float32([1, 1, -1]))
        assert "batch_weight, was negative" in optx.explain(state, 0.0)
        assert state.inner[0].streak == 0

    @pytest.mark.full
    def test_each_member_of_a_vmap_has_its_own_statistics_and_threshold(self):
        def member(threshold, norms):
            tx = chain(skip_spikes(window=8, threshold=threshold), SGD)
            return feed.__wrapped__(tx, norms)[1][-1]

        norms = np.float32([[*USUAL[:8], 5], [*USUAL[:8], 5], [*(5 * x for x in USUAL[:8]), 5]])
        assert jax.vmap(member)(np.float32([6, 600, 6]), norms).tolist() == [True, False, False]

    @pytest.mark.full
    def test_gates_may_be_in_master_weights_and_in_a_chain_at_the_head(self):
        head = chain(amp.dynamic_loss_scale(1), skip_spikes(window=4))
        params, tx = amp.decorate(jnp.zeros((1, 1)), chain(head, chain(SGD)), level="O2")
        params, _ = run(tx, params, [jnp.full_like(params, x) for x in (1, 2, 90, 3)])
        assert params == -6

    @pytest.mark.full
    @pytest.mark.lenient
    @pytest.mark.parametrize("library", ["orbax", "flax", "pickle"])
    def test_a_run_resumes_in_the_middle_of_a_streak(self, library, tmp_path):
        tx = chain(amp.dynamic_loss_scale(), skip_if(lambda norm: norm > 1e3), skip_spikes(), SGD)
        saved, _ = feed(tx, np.float32(USUAL + [50] * 10))
        if library == "orbax":
            with ocp.StandardCheckpointer() as files:
                files.save(tmp_path / "state", saved)
                files.wait_until_finished()
                state = files.restore(tmp_path / "state", tx.init(0.0))
        elif library == "flax":
            state = serialization.from_bytes(tx.init(0.0), serialization.to_bytes(saved))
        else:
            state = pickle.loads(pickle.dumps(saved))
        assert optx.explain(state, 0.0) == optx.explain(saved, 0.0)
        assert skips(tx, [50] * 10, state) == list(range(6))

    def test_they_add_no_pass_no_conditional_and_no_scratch_on_a_cpu(self):
        params = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 3

        def counts(*gates):
            tx = chain(amp.dynamic_loss_scale(), *gates, optx.clip_by_global_norm(1), optx.adam())
            step = jax.jit(step_fn(tx), donate_argnums=(0, 1))
            compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
            cost, scratch = compiled.cost_analysis(), compiled.memory_analysis().temp_size_in_bytes
            conditionals = Program.of(compiled).count("conditional")
            return cost["bytes accessed"] / 512**2, scratch / 512**2, conditionals

        gated = counts(skip_spikes(), skip_if(lambda norm: norm > 9))
        assert gated == pytest.approx(counts(), abs=0.1)


class TestAcrossWorkers:
    GATES = skip_spikes(window=4), skip_spikes(on="loss", window=4)
    EXCHANGE = optx.dgc(min_size=4, sparsity=(0.5,), axis_name=workers.AXIS)

    @pytest.mark.full
    @pytest.mark.parametrize("how", ["shard_map", "unchecked", "vmap"])
    def test_what_one_worker_sees_skips_the_step_on_all(self, how):
        tx = chain(chain(*self.GATES), skip_if(lambda norm, flag: flag), self.EXCHANGE, SGD)
        state, update = workers.by_hand(tx, jnp.zeros(4), 2, how)
        calls = [(1, 1, 0), (2, 2, 0), (90, 1, 0), (1, 41, 0), (1, 1, 1), (2, 2, 0)]
        said = []
        for norm, loss, flag in calls:  # These are the second worker's.
            grads, losses = np.float32([[0.5] * 4, [norm / 2] * 4]), np.float32([1, loss])
            updates, state = update(grads, state, loss=losses, flag=np.array([0, flag], bool))
            said.append(None if np.any(updates) else optx.explain(state, jnp.zeros(4)))
            for leaf in jax.tree.leaves((state.record, state.inner[:2])):
                assert len({np.asarray(s.data).tobytes() for s in leaf.addressable_shards}) == 1
        assert [text is None for text in said] == [True, True, False, False, False, True]
        assert "grad_norm was 63.64" in said[2]  # The root mean square of 1 and 90.
        assert "loss was 21" in said[3]
        assert "skip_if vetoed it" in said[4]

    @pytest.mark.sweep
    @pytest.mark.parametrize("exchange", [chain(), EXCHANGE], ids=["dense", "dgc"])
    def test_data_parallel_gives_a_gate_the_unscaled_mean_loss(self, exchange):
        tx = chain(amp.dynamic_loss_scale(8), self.GATES[1], exchange, optx.sgd(1e-3))
        loss_fn = lambda w, offset: jnp.sum(w) + offset[0]
        init, step = optx.data_parallel(loss_fn, tx, workers.mesh_of(2))
        w = jnp.zeros(4)
        state = init(w)
        for offset in (1, 2, 99):
            before, (w, state, loss) = w, step(w, state, np.float32([1, offset]))
        assert_same_bits(w, before)
        assert_close(loss, 50, rtol=1e-3)
        assert f"loss was {float(loss):.4g}" in optx.explain(state, w)


def step(tx, **extra):
    return tx.update(1.0, tx.init(0.0), **extra)


def crossed(made_by, given_to):
    return chain(given_to).update(1.0, chain(made_by).init(0.0), loss=1.0)


MISTAKES = {
    "needs the extra argument loss, but got none": lambda: step(ON_LOSS),
    r"argument loss, but got \['los'\]": lambda: step(ON_LOSS, los=1.0, loss=None),
    "skip_if: update needs the extra argument tokens": lambda: step(
        chain(skip_if(lambda norm, tokens: tokens < 1))
    ),
    r"loss must be one real number, got shape \(2,\)": lambda: step(ON_LOSS, loss=jnp.ones(2)),
    "on must be a string": lambda: skip_spikes(on=["loss", "grad_norm"]),
    "on must be 'grad_norm' or the name": lambda: skip_spikes(on="grad norm"),
    "predicate must be a function": lambda: skip_if(True),
    "must take the gradient norm by position": lambda: skip_if(lambda *, loss: loss > 1),
    "first parameter is named n,": lambda: step(chain(skip_if(lambda n: n > 1)), n=2.0),
    # data_parallel would pass no loss to this predicate, so no call of update could notice.
    "first parameter is named loss": lambda: skip_if(lambda loss: loss > 1),
    "names params, which is no extra": lambda: skip_if(lambda norm, params=None: params is None),
    "names grad_norm, which is no extra": lambda: skip_if(lambda tokens, grad_norm: grad_norm > 1),
    r"must return one bool, got float32\[\]": lambda: step(chain(skip_if(lambda norm: norm))),
    r"got bool\[2\]": lambda: step(chain(skip_if(lambda norm: jnp.ones(2) > norm))),
    "must return one bool, got None": lambda: step(chain(skip_if(lambda norm: None))),
    "skip_spikes comes after clip_by_norm.*head": lambda: chain(
        optx.clip_by_norm(1), skip_spikes()
    ),
    "skip_spikes comes after sgd": lambda: chain(SGD, amp.master_weights(chain(skip_spikes()))),
    "loss scale must be the first": lambda: chain(skip_spikes(), amp.dynamic_loss_scale()),
    "a gate cannot go inside accumulate": lambda: optx.accumulate(ON_LOSS, 2),
    "a gate cannot go inside partition": lambda: optx.partition({0: skip_if(jnp.isnan)}, 0),
    "no optx.chain holds this gate": lambda: step(skip_spikes()),
    "skip_if: no optx.chain holds": lambda: first_update(optax.chain(skip_if(jnp.isnan)), 1.0),
    "stage 0 hides a gate": lambda: chain(optax.chain(ON_LOSS)).init(0.0),
    "another on or window": lambda: crossed(skip_spikes(window=8), skip_spikes()),
    r"history\['loss'\] is nothing": lambda: crossed(skip_spikes(), skip_spikes(on="loss")),
}


@pytest.mark.lenient
@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_one_gate_given_twice_is_refused():
    gate = optx.skip_spikes()
    with pytest.raises(ValueError, match="the very same skip_spikes is given twice"):
        optx.chain(gate, optx.chain(gate))
