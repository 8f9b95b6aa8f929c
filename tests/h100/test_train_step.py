"""What `train_step` holds and sends in the program compiled for H100s."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import optx
from benchmarks import train_step as benchmark
from tests.helpers import mostly_full
from tools.hlo import Program

pytestmark = pytest.mark.lenient
CASES = [(kind, axis) for kind in (AxisType.Auto, AxisType.Explicit) for axis in ("data", None)]


@pytest.mark.parametrize("case", mostly_full(CASES, CASES[:1]), ids=str)
def test_replicated_parameters_exchange_their_gradients_once(case):
    exchanges = benchmark.exchanges(*case, batch_weight=lambda x: jnp.sum(x[:, 0] > 0))
    # With ZeRO-1, the new parameters are gathered too, which is half of an exchange.
    assert exchanges == pytest.approx(1.5 if case[1] else 1, abs=0.15)


@pytest.mark.full
@pytest.mark.parametrize("is_scanned", [False, True])
def test_fsdp_moves_the_weights_and_not_the_activations(is_scanned):
    params, batch = benchmark.mlps(4), jax.ShapeDtypeStruct((8 * 1024, 4096), "float32")
    size, spec = benchmark.count_of(params), lambda x: jax.P(*["data"] * (x.ndim > 1))
    if is_scanned:
        params = jax.tree.map(lambda x: x.update(shape=(4, *x.shape)), params[0])
        spec = lambda x: jax.P(None, *["data"] * (x.ndim > 2))
    loss_fn = optx.amp.auto_cast(lambda p, x: benchmark.mlp_loss(p, x, is_scanned=is_scanned))
    compiled = benchmark.on_cards(loss_fn, params, batch, spec, spread_over="data")
    # A gather and a reduce-scatter in bfloat16. A scan gathers again for its backward pass.
    assert Program.of(compiled).received() / size < 1.01 * 7 / 8 * 2 * (2 + is_scanned)
