"""Extra arguments, shards and derivatives either count or are refused."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import P

import optx
from optx import amp
from tests.helpers import assert_close, assert_same_bits, first_update, stateless
from tests.processes import python
from tests.workers import AXIS, mesh_of

pytestmark = pytest.mark.lenient
WINDOW = optx.accumulate(optx.sgd(1.0), 2)


def window(tx, grads=(10.0, 0.0), weights=(1, 9), name="batch_weight", state=None, **extra):
    state = tx.init(0.0) if state is None else state
    for grad, weight in zip(grads, weights, strict=True):
        updates, state = tx.update(grad, state, 0.0, **{name: weight}, **extra)
    return updates, state


class TestExtraArguments:
    @pytest.mark.parametrize(
        "tx",
        [
            optax.chain(WINDOW),
            optax.named_chain(("only", optx.chain(WINDOW))),
            optx.chain(optax.masked(WINDOW, True)),
            optx.chain(optax.inject_hyperparams(lambda r: optx.accumulate(optx.sgd(r), 2))(1.0)),
        ],
    )
    def test_they_pass_through_optaxs_wrappers(self, tx):
        assert_close(window(tx)[0], -1)

    @pytest.mark.full
    def test_optax_may_be_imported_after_the_transform_was_made(self):
        code = (
            "import sys, optx; tx = optx.sgd(1); assert isinstance(tx, tuple);"
            "assert 'optax' not in sys.modules; import optax;"
            "print(isinstance(tx, optax.GradientTransformationExtraArgs))"
        )
        assert python("-c", code).strip() == "True"

    def test_a_stage_of_the_users_that_takes_none_gets_none(self):
        tx = optax.chain(stateless(abs), WINDOW)
        assert isinstance(stateless(abs), optax.GradientTransformation)
        assert_close(window(tx, grads=(-10.0, 0.0))[0], -1)

    def test_a_transform_is_still_a_pair_that_pickles(self):
        tx = pickle.loads(pickle.dumps(optx.chain(optx.sgd(0.5))))
        assert type(tx) is type(tx._replace()) is optx.GradientTransformation
        assert first_update(optx.GradientTransformation(*tx), 1.0) == -0.5

    @pytest.mark.parametrize("name", ["batch_weights", "batchweight", "Batch_Weight"])
    @pytest.mark.parametrize(
        "tx",
        [
            optx.chain(WINDOW),
            optax.chain(WINDOW),
            optx.chain(optax.chain(WINDOW)),
            optx.chain(optx.accumulate(optax.sgd(1.0), 2)),
        ],
    )
    def test_a_misspelt_one_is_refused(self, tx, name):
        with pytest.raises(TypeError, match=f"got {name}, .* If you meant batch_weight"):
            window(tx, name=name)

    def test_so_is_any_other_name_for_the_weight_and_the_remedy_works(self):
        with pytest.raises(TypeError, match=r"got tokens, .* pass batch_weight=None"):
            window(optx.chain(WINDOW), name="tokens")
        assert window(optx.chain(WINDOW), name="tokens", batch_weight=None)[0] == -5
        with pytest.raises(TypeError, match="If you meant flush"):
            window(optx.chain(WINDOW), flsuh=True)

    def test_those_for_a_stage_outside_pass(self):
        gain = optx.GradientTransformation(lambda _: (), lambda u, s, p, gain, **_: (gain * u, s))
        tx = optax.chain(optx.chain(WINDOW), optax.contrib.reduce_on_plateau(), gain)
        assert_close(window(tx, value=1.0, gain=3)[0], -3)


class TestEmptyBatches:
    def test_a_window_without_examples_makes_no_update_and_the_next_is_whole(self):
        tx = optx.chain(optx.accumulate(optx.adam(0.1), 2))
        _, started = window(tx)
        assert optx.metrics(tx, started)["updated"]
        updates, state = window(tx, weights=(0, 0), state=started)
        assert updates == 0
        assert not optx.metrics(tx, state)["updated"]
        assert_same_bits(state.inner[0].inner, started.inner[0].inner)
        assert window(tx, state=state)[0] == window(tx, state=started)[0] != 0

    def test_without_a_window_an_empty_batch_is_skipped(self):
        updates, state = window(optx.chain(optx.adam(0.1)), weights=(1, 0))
        assert updates == 0
        assert "the batch was empty" in optx.explain(state, 0.0)


class TestALossScaleThatAnotherLibraryWraps:
    SCALED = optx.chain(amp.static_loss_scale(1024), optx.sgd(1.0))

    @pytest.mark.parametrize(
        "tx",
        [
            optax.chain(optax.clip_by_global_norm(1), SCALED),
            optax.chain(optax.chain(stateless(abs)), optax.chain(SCALED)),
            optax.chain(optx.clip_by_value(-1, 1), SCALED),
            optax.named_chain(("z", optax.clip(1)), ("a", SCALED)),
            optax.partition({0: SCALED, 1: optax.sgd(1)}, [0, 1]),
            optax.masked(SCALED, [True, False]),
            optax.MultiSteps(SCALED, 2),
            optax.apply_if_finite(SCALED, 2),
        ],
    )
    def test_it_is_refused_where_that_would_be_wrong(self, tx):
        state = tx.init([0.0, 0.0])
        for holder in state, TrainState.create(apply_fn=None, params=[0.0, 0.0], tx=tx):
            with pytest.raises(ValueError, match=r"value_and_grad: .* optx.chain the outermost"):
                amp.value_and_grad(sum, holder)
        with pytest.raises(ValueError, match="scale_loss: the loss scale lies in another"):
            amp.scale_loss(1.0, state)

    @pytest.mark.parametrize(
        "tx",
        [
            optax.chain(SCALED, optax.clip(1)),
            optax.inject_hyperparams(lambda rate, tx=SCALED: tx, static_args="tx")(1.0),
        ],
    )
    def test_it_works_where_it_still_comes_first(self, tx):
        state = tx.init(0.0)
        _, grad = amp.value_and_grad(lambda w: w / 2, (0.0, state))(0.0)
        assert tx.update(grad, state)[0] == -0.5

    def test_in_an_nnx_optimizer(self):
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.chain(optax.clip(1), self.SCALED), wrt=nnx.Param)
        with pytest.raises(ValueError, match="the loss scale lies in another"):
            amp.scale_loss(1.0, optimizer)


class TestShards:
    STAGES = optx.clip_by_global_norm(1.0), optx.sgd(1.0)

    def mapped(self, tx, before=lambda g: g, **options):
        update = lambda g: first_update(tx, before(g))
        spec = P(AXIS)
        mapped = jax.shard_map(update, mesh=mesh_of(4), in_specs=spec, out_specs=spec, **options)
        return jax.jit(mapped)(np.ones(4, "f"))

    @pytest.mark.parametrize("check_vma", [True, False])
    @pytest.mark.parametrize(
        "tx", [optx.chain(*STAGES), optx.chain(), optax.chain(*STAGES), optx.clip_by_norm(1.0)]
    )
    def test_shards_that_nothing_names_are_refused(self, tx, check_vma):
        with pytest.raises(
            ValueError, match=rf"differ along .*shard_axes='{AXIS}'.*shard_axes=\(\)"
        ):
            self.mapped(tx, check_vma=check_vma)

    @pytest.mark.parametrize("check_vma", [True, False])
    @pytest.mark.parametrize(("axes", "expected"), [(AXIS, -0.5), ((), -1)])
    def test_both_remedies_work(self, axes, expected, check_vma):
        tx = optx.chain(optax.chain(*self.STAGES), shard_axes=axes)
        assert_close(self.mapped(tx, check_vma=check_vma), [expected] * 4)

    def test_averaged_gradients_and_elementwise_transforms_need_no_option(self):
        average = lambda g: jax.lax.pmean(g, AXIS)
        assert_close(self.mapped(optx.chain(*self.STAGES), average), [-1] * 4)
        assert_close(self.mapped(optx.sgd(1.0)), [-1] * 4)

    def test_a_second_axis_must_be_named_too(self):
        mesh, spec = (
            jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b")),
            P(("a", "b")),
        )
        update = lambda g: first_update(optx.chain(shard_axes="a"), g)
        with pytest.raises(ValueError, match="differ along the axis 'b'"):
            jax.jit(jax.shard_map(update, mesh=mesh, in_specs=spec, out_specs=spec))(jnp.ones(4))


class TestDerivatives:
    GRADS = np.random.default_rng(0).uniform(1, 2, (2, 64, 64)).astype("f")

    def slope(self, tx, by):
        """The derivative of the second update's sum by gradient number `by`."""

        def second(grad):
            grads = [grad if i == by else g for i, g in enumerate(self.GRADS)]
            return tx.update(grads[1], tx.update(grads[0], tx.init(grad))[1])[0].sum()

        return np.asarray(jax.jit(jax.grad(second))(self.GRADS[by]))

    @pytest.mark.sweep
    @pytest.mark.parametrize(("name", "by"), [("bfloat16", 0), ("bfloat16", 1), ("int8", 1)])
    def test_they_go_straight_through_the_rounding(self, name, by):
        pairs = [
            (optx.adam(1.0, eps=1.0, state_dtype=name), optax.adam(1.0, eps=1.0)),
            (optx.compact(optax.trace(0.5), trace=name), optax.trace(0.5)),
        ]
        for ours, theirs in pairs:
            assert_close(self.slope(optx.chain(ours), by), self.slope(theirs, by), 0.15)

    @pytest.mark.parametrize(
        "tx", [optx.adam(state_dtype="int8"), optx.compact(optax.trace(0.5), trace="int8")]
    )
    def test_from_step_to_step_int8_refuses_them(self, tx):
        with pytest.raises(TypeError, match="cannot pass from one step to the next through int8"):
            self.slope(optx.chain(tx), 0)

    @pytest.mark.full
    @pytest.mark.parametrize("wire", ["exact", "compact"])
    def test_what_dgc_sends_late_counts_for_the_earlier_gradient(self, wire):
        tx = optx.dgc(momentum=0, sparsity=(0.99,), min_size=1, wire=wire)
        sent = tx.update(self.GRADS[1], tx.update(self.GRADS[0], tx.init(self.GRADS[0]))[1])[0]
        assert self.slope(tx, 0).sum() == 41
        assert (self.slope(tx, 0) == (sent != 0)).all()

    def test_between_workers_dgc_refuses_them(self):
        tx = optx.dgc(sparsity=(0.99,), min_size=1, axis_name=AXIS)
        mapped = jax.jit(jax.vmap(lambda g: first_update(tx, g), axis_name=AXIS))
        with pytest.raises(TypeError, match="dgc: a derivative cannot pass"):
            jax.grad(lambda g: mapped(g).sum())(self.GRADS)
