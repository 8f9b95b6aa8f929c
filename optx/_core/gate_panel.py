"""Ask all the gates of a transform about one step, so that all workers get the same answer."""

from typing import Any

import jax
import jax.numpy as jnp

from optx._base import xla
from optx._base.numerics import cast, safe_sqrt
from optx._base.trees import Tree, find, overlay, replace
from optx._core.context import Context
from optx._core.gate import Evidence, Gate, LossScaleGate
from optx._core.loss_gate import LossGate, losses_in
from optx._core.protocol import EmptyState
from optx._core.record import GRADIENT_TEST, GuardState, fault_of
from optx._core.stage import Stage, walk
from optx._core.weight_gate import WeightGate
from optx._core.windows import accumulators_in


class GatePanel:
    """The gates' judgement of one step. It is made from this worker's sums of squares and norm.

    Attributes:
        leaf_squares: Each leaf's sum of squares, as a mean over the workers.
        norm: The global norm of the gradients. Across workers, the root mean square of theirs.
        fault: The code of the step's fault. If several gates veto the step, the last one's counts.
    """

    def __init__(
        self, root: Stage, state: GuardState, squares: jax.Array, norm: Any, ctx: Context
    ) -> None:
        gates = [stage for stage in walk(root) if isinstance(stage, Gate)]
        self._scale = next((gate for gate in gates if isinstance(gate, LossScaleGate)), None)
        # These are the gates whose states lie in `GuardState.inner`, in the order they have there.
        self._stateful = [gate for gate in gates if gate.state_type is not EmptyState]
        self._state_types = tuple(gate.state_type for gate in self._stateful)
        gates += [LossGate()] if losses_in(ctx.extra) else []
        gates += WeightGate.for_step(ctx.extra, bool(accumulators_in(state.inner)))

        self._old_record = state.record
        self._states: dict[Gate, Any] = dict.fromkeys(gates, EmptyState())
        self._states |= zip(self._stateful, find(state.inner, self._state_types), strict=True)
        if self._scale:
            self._states[self._scale] = state.loss_scale

        self.leaf_squares, shared, self._evidence = _evidence(gates, squares, norm, ctx)
        self._judged = {g: g.judge(self._states[g], self._evidence[g]) for g in gates}
        self.norm, self.fault = shared.norm, shared.fault
        for code in self._judged.values():
            self.fault = jnp.where(code == shared.fault, self.fault, code)

    def advanced(self, state: GuardState, final_fault: jax.Array) -> GuardState:
        """`state`, with the state that each gate has once it knows the final verdict."""
        new = [
            gate.advance(old, self._evidence[gate], self._judged[gate], final_fault)
            for gate, old in self._states.items()
        ]
        old = self._old_record, list(self._states.values())
        record, new = _in_one_kernel((state.record, new), old)
        by_gate = dict(zip(self._states, new, strict=True))
        inner = replace(state.inner, self._state_types, [by_gate[gate] for gate in self._stateful])
        return GuardState(record, self._scale and by_gate[self._scale], inner)


def _evidence(
    gates: list[Gate], squares: jax.Array, norm: jax.Array, ctx: Context
) -> tuple[jax.Array, Evidence, dict[Gate, Evidence]]:
    """Average what the gates need over the workers.

    The result has each leaf's sum of squares, the evidence that all gates share, and each gate's
    evidence, which adds what that gate has measured.
    """
    extra, workers, shards = ctx.extra, ctx.workers, ctx.shards
    square, measured = norm * norm, [gate.measure(norm, extra) for gate in gates]
    if shards.axes:  # An extra argument, such as the loss, may differ between shards.
        measured = jax.tree.map(lambda x: shards.mean(cast(x, squares.dtype)), measured)
    if workers.axis is not None:
        # All values go through one collective. An inf or a NaN on any worker shows in the mean.
        scalars, structure = jax.tree.flatten((square, measured))
        stacked = jnp.stack([cast(x, squares.dtype) for x in scalars])
        squares, means = jnp.split(workers.mean(jnp.append(squares, stacked)), [len(squares)])
        square, measured = structure.unflatten(jnp.unstack(means))
        norm = safe_sqrt(square)
    with jax.named_scope(GRADIENT_TEST):
        fault = fault_of(square)
    shared = Evidence(norm, fault, {}, extra, ctx.anywhere)
    each = (shared._replace(measured=figures) for figures in measured)
    return squares, shared, dict(zip(gates, each, strict=True))


def _in_one_kernel(new: Tree, old: Tree) -> Tree:
    """`new`, with all the scalars that differ from `old` computed together."""
    changed = jax.tree.map(lambda n, o: None if n is o else n, new, old)
    return overlay(new, xla.in_one_kernel(changed))
