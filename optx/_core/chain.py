"""The two wrappers that get a guard: `Chain`, and `WholeStep` for `train_step` and the like."""

from typing import Any

from optx._base.trees import Path, Tree
from optx._core import placement
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.stage import Child, Stage, Wrapper
from optx._core.traits import Applies, Passes, Placement
from optx._exchange.workers import Workers


class Chain(Wrapper):
    """The stage behind `optx.chain`. It only runs its stages, and `Guard` does the skipping."""

    name = "chain"
    state_type = tuple

    def __init__(
        self,
        children: tuple[Stage, ...],
        check_updates: bool | None = None,
        shard_axes: tuple[str, ...] | None = None,
    ) -> None:
        self.children, self.check_updates = children, check_updates
        self.placement = Placement(Passes.ALL, shard_axes=shard_axes)

    def init(self, params: Tree, frozen: frozenset[Path]) -> tuple[Any, ...]:
        states = tuple(child.init(params, frozen) for child in self.children)
        placement.check_stateless_before_exchange(self, states)
        placement.check_no_window_beside_an_average(self, states)
        return states

    def split_state(self, state: tuple[Any, ...]) -> list[Child]:
        return [(None, *pair) for pair in zip(self.children, state, strict=True)]

    def step(self, flow: Flow, state: tuple[Any, ...], ctx: Context) -> tuple[Flow, Any]:
        states = []
        for child, old in zip(self.children, state, strict=True):
            flow, new = child.run(flow, old, ctx)
            states.append(new)
            if placement.exchange_in(child):  # From here on, all workers have the same gradients.
                ctx = ctx._replace(workers=Workers())
        return flow, tuple(states)


class WholeStep(Wrapper):
    """Declares that the result of `inner` is the update to add to the parameters.

    The functions that build a step put this around their transform, which gives it a guard even if
    it holds no chain. It adds nothing to the state.
    """

    placement = Placement(Passes.ALL, Applies.FACTOR)

    def __init__(self, inner: Stage) -> None:
        self.name, self.state_type, self.children = inner.name, inner.state_type, (inner,)

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        return self.inner.init(params, frozen)

    def split_state(self, state: Any) -> list[Child]:
        return [(None, self.inner, state)]

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        return self.inner.run(flow, state, ctx)
