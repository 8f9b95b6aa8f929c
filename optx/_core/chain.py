"""The wrapper that runs stages in a row. A transform that holds one is run by the guard."""

from typing import Any

from optx._base.trees import Path, Tree
from optx._core import placement
from optx._core.protocol import Context, Flow, Passes, Placement, Stage
from optx._exchange.workers import Workers


class Chain(Stage):
    name = "chain"
    state_type = tuple

    def __init__(
        self, children: tuple[Stage, ...], checks_updates: bool, shard_axes: tuple[str, ...]
    ) -> None:
        self.children, self.checks_updates = children, checks_updates
        self.placement = Placement(Passes.ALL, shard_axes=shard_axes)

    def init(self, params: Tree, frozen: frozenset[Path]) -> tuple[Any, ...]:
        states = tuple(child.init(params, frozen) for child in self.children)
        placement.check_stateless_before_exchange(self, states)
        return states

    def inner_states(self, state: tuple[Any, ...]) -> list[tuple[None, Stage, Any]]:
        return [(None, *pair) for pair in zip(self.children, state, strict=True)]

    def step(self, flow: Flow, state: tuple[Any, ...], ctx: Context) -> tuple[Flow, Any]:
        states, stages = [], list(zip(self.children, state, strict=True))
        for i, (child, old) in enumerate(stages):
            later = [(c.name, own) for c, own in stages[i + 1 :] if not c.placement.observes]
            flow, new = child.run(flow, old, ctx._replace(later=(*later, *ctx.later)))
            states.append(new)
            if placement.exchange_in(child):
                ctx = ctx._replace(workers=Workers())
        return flow, tuple(states)
