"""Gates: the stages that have a say in whether a step is skipped.

The guard consults each gate before any stage runs, and tells it the verdict afterwards. A gate
costs no pass over the gradients, since it sees only their norm and the extra arguments of `update`.
Its state is the only kind that may change on a skipped step.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from optx._base.trees import Path, Tree
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.protocol import EmptyState
from optx._core.record import Fault, SkipRecord
from optx._core.stage import Stage


class Evidence(NamedTuple):
    """What a gate knows of a step. All fields but `extra` are the same on every worker."""

    norm: jax.Array  # The unscaled global norm. Across workers, the root mean square of theirs.
    fault: jax.Array  # The code of what is wrong with the gradients themselves, if anything is.
    measured: Mapping[str, jax.Array]  # The workers' mean of what the gate's `measure` returned.
    extra: Mapping[str, Any]
    anywhere: Callable[[jax.Array], jax.Array]  # Whether a flag is true on any worker or shard.

    def vetoed_if(self, flag: jax.Array) -> jax.Array:
        """The step's fault: that of the gradients if they have one, or else a veto if `flag`."""
        return self.fault | Fault.VETO.code_if(flag & (self.fault == 0))


class Gate(Stage):
    """The base class of gates. A subclass writes `judge`, and `init` and `advance` for state."""

    def measure(self, norm: jax.Array, extra: Mapping[str, Any]) -> Mapping[str, jax.Array]:
        """Scalars from this worker's norm and arguments, which the guard averages over workers."""
        return {}

    def judge(self, state: Any, evidence: Evidence) -> jax.Array:
        """The code of the step's fault. A gate that has no objection returns `evidence.fault`."""
        return evidence.fault

    def advance(self, state: Any, evidence: Evidence, judged: jax.Array, final: jax.Array) -> Any:
        """The next state, given the fault that `judge` returned and the one that was recorded."""
        return state

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        return flow, state

    def require(self, extra: Mapping[str, Any], name: str) -> Any:
        """The extra argument `name`. It raises an error if `update` did not get that argument."""
        if extra.get(name) is None:
            raise ValueError(
                f"{self.name}: update needs the extra argument {name}, but got "
                f"{sorted(k for k, x in extra.items() if x is not None) or 'none'}. Call "
                f"tx.update(grads, state, params, {name}=...). Flax's TrainState.apply_gradients "
                "passes none on, and optax's wrappers do so only to a "
                "GradientTransformationExtraArgs."
            )
        return extra[name]


class LossScaleGate(Gate):
    """The gate that holds the loss scale, and removes it from the incoming gradients.

    The loss function must read the scale too. So this gate's state is kept in
    `GuardState.loss_scale`, and its place in the state of the chain is empty.
    """

    def first_state(self) -> Any:
        """The initial value of `GuardState.loss_scale`."""
        raise NotImplementedError

    def unscale(self, grads: Tree, state: Any) -> Flow:
        """The gradients as a flow whose pending factor removes the scale."""
        raise NotImplementedError

    def init(self, params: Tree, frozen: frozenset[Path]) -> EmptyState:
        return EmptyState()


class Account(NamedTuple):
    """What `explain` says of the latest skip."""

    causes: tuple[str, ...]  # Each completes the sentence "The step was skipped because ...".
    remedy: str  # This completes "If it goes on, ...".
    # A sentence that replaces the remedy while the run is still skipping.
    outlook: str | None = None


class GateState(abc.ABC):
    """The methods of a gate's state. Each such NamedTuple is registered as a subclass."""

    noun: str  # What errors call the gate.

    @abc.abstractmethod
    def explain_skip(self, record: SkipRecord, so_far: Account) -> Account:
        """The account `so_far` of the latest skip, improved by what this gate knows."""

    @abc.abstractmethod
    def concern(self, record: SkipRecord) -> str | None:
        """A warning for `explain` about a problem that causes no skips, or None."""

    @abc.abstractmethod
    def has_vetoed(self) -> bool:
        """Whether this state shows that the gate has rejected a step with finite gradients."""


def is_stuck(record: SkipRecord) -> bool:
    """Whether so many steps in a row were skipped that the run is unlikely to recover by itself."""
    return bool(record.consecutive_skipped >= 3)
