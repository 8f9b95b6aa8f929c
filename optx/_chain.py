"""Stages in a row."""

import itertools
from typing import Any

import jax

from optx._entry import as_stage, transformation
from optx._protocol import Context, Flow, GradientTransformation, Stage, Transform
from optx._settings import Check
from optx._trees import Tree


def chain(*stages: Transform, check_updates: bool = False) -> GradientTransformation:
    """Run the stages in order, or skip the step whole.

    A step is bad when the squared norm of its gradients, as received or once unscaled, is not
    finite. Every stage's state then keeps its bits and the updates are -0.0. Only the loss scale
    and the record behind `report` and `explain` move. However chains nest, there is one verdict
    and one record, at the outermost level.

    Args:
        *stages: Transforms of optx, of optax, or your own. A loss scale must be the first.
        check_updates: Also skip when a stage produces a non-finite update, or turns a finite
            value of its state non-finite. The step is then computed twice, first as a trial. If
            any nested chain asks for it, the whole transform is checked. If the mean of an
            `accumulate` is the cause, its micro-batches are dropped.

    Examples:
        >>> tx = optx.chain(optx.clip_by_global_norm(1.0), optx.sgd(1.0))
        >>> state = tx.init(jnp.zeros(2))
        >>> updates, state = tx.update(jnp.array([jnp.inf, 4.0]), state)
        >>> updates.tolist(), int(optx.report(state).skipped)
        ([-0.0, -0.0], 1)
    """
    children = tuple(as_stage("chain", f"stage {i}", tx) for i, tx in enumerate(stages))
    return transformation(_Chain(children, Check("chain").flag("check_updates", check_updates)))


class _Chain(Stage):
    name = "chain"
    state_type = tuple
    guards = True

    def __init__(self, children: tuple[Stage, ...], check_updates: bool) -> None:
        self.children, self.checks_updates = children, check_updates
        for before, after in itertools.pairwise(self.flatten()):
            if after.scaler:
                remedy = "Keep one." if before.scaler else "Earlier ones would see scaled values."
                raise ValueError(
                    f"chain: the loss scale must be the first stage and the only one, but "
                    f"{after.name} comes after {before.name}. {remedy}"
                )
        for before, after in itertools.pairwise(children):
            for held in before.walk():
                if held.final:
                    raise ValueError(f"chain: {after.name} cannot follow {held.name}: {held.final}")
        exchanges = [held for held in self.walk() if held.exchanges]
        if len(exchanges) > 1 and (exchange := self.across_workers()):
            raise ValueError(
                f"chain: with an axis_name, {exchange.name} must appear once, but appears "
                f"{len(exchanges)} times. After the first, all workers hold the same gradients."
            )
        # Our stages declare their state. Anyone else's is seen at init.
        declares = lambda held: not held.children and getattr(held.state_type, "_fields", ())
        self._check_stateless([any(map(declares, child.walk())) for child in children])

    def _check_stateless(self, stateful: list[bool]) -> None:
        """Refuse state that would be fed each worker's own gradient, and so differ among them."""
        for i, child in enumerate(self.children):
            if (exchange := child.across_workers()) and any(stateful[:i]):
                raise ValueError(
                    f"chain: {self.children[stateful.index(True)].name} keeps state, so it cannot "
                    f"come before {exchange.name}(axis_name={exchange.axis_name!r}), where each "
                    f"worker has its own gradient. Move it after {exchange.name}. Only the loss "
                    "scale and stateless stages go before, such as clips and decay at a fixed rate."
                )

    def flatten(self) -> tuple[Stage, ...]:
        return tuple(stage for child in self.children for stage in child.flatten())

    def init(self, params: Tree) -> tuple[Any, ...]:
        states = tuple(child.init(params) for child in self.children)
        self._check_stateless([bool(jax.tree.leaves(state)) for state in states])
        return states

    def step(self, flow: Flow, state: tuple[Any, ...], ctx: Context) -> tuple[Flow, Any]:
        states, stages = [], [(c.name, old) for c, old in zip(self.children, state, strict=True)]
        for i, (child, old) in enumerate(zip(self.children, state, strict=True)):
            flow, new = child.run(flow, old, ctx._replace(later=(*stages[i + 1 :], *ctx.later)))
            states.append(new)
        return flow, tuple(states)
