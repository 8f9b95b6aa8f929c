"""A stage is one of our transforms as the other transforms see it. A wrapper holds other stages.

To write an optimizer, subclass `transforms._rules.Rule` instead, which keeps the duties below for
you.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from optx._base.checks import Setting
from optx._base.trees import Path, Tree
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.protocol import EmptyState
from optx._core.traits import Placement


class Stage:
    """A subclass sets `name`, and writes `step` and usually `init`. It has two duties.

    It reads the gradients through `flow.values()`, which removes the loss scale. And if `ctx.ok` is
    false, it returns its state unchanged. It should select the new state first, and compute its
    update from what it selected. XLA then updates every buffer in place, whereas a select after the
    finished step would hold the old and the new state side by side.

    Attributes:
        name: The public function that made it, for errors.
        state_type: The class of its state.
        placement: The facts that decide where it may stand.
        settings: Its arguments that may be JAX scalars or schedules, by name. The guard skips a
            step on which one is out of its range. A schedule reads `state.count`.
        reads: The names of the extra arguments of `update` that it reads.
        takes_any: Whether it may read other extra arguments too.
        is_bounded: Whether `size_after` is a true bound. If not, the guard checks the results.
        is_costly: Whether its update costs far more than its new state, as Muon's does.
        children: The stages that it holds, if it is a `Wrapper`.
    """

    name: str
    state_type: type = EmptyState
    placement: Placement = Placement()
    settings: Mapping[str, Setting] = {}
    reads: tuple[str, ...] = ()
    takes_any: bool = False
    is_bounded: bool = True
    is_costly: bool = False
    children: tuple["Stage", ...] = ()

    def init(self, params: Tree, frozen: frozenset[Path]) -> Any:
        """The first state. `frozen` has the leaves that any stage of the transform freezes."""
        return EmptyState()

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        """What the next stage gets, and the new state."""
        raise NotImplementedError

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        """A bound on the entries of the result, or inf if the result or the state could overflow.

        Args:
            size: A bound on the entries of the input.
            values: The present value of each of `settings`.
        """
        return size

    def frozen(self, params: Tree) -> frozenset[Path]:
        """The leaves that this stage, or one that it holds, declares to have no gradient."""
        return frozenset().union(*(child.frozen(params) for child in self.children))

    def run(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        """`step`, with a result of zero for the frozen leaves. Wrappers call this."""
        out, new = self.step(flow, state, ctx)
        return out if out.tree is flow.tree else out.zeroed(ctx.frozen), new


Child = tuple[str | None, Stage, Any]  # The label of its group, if any, the stage, and its state.


class Wrapper(Stage):
    """A stage that runs other stages.

    It must reach them only through `children` or `inner`, since the guard may put others in their
    place in a copy of the wrapper.
    """

    @property
    def inner(self) -> Stage:
        """The stage that it holds, if it holds just one."""
        (only,) = self.children
        return only

    def split_state(self, state: Any) -> list[Child]:
        """Each stage that it holds, with that stage's part of `state`."""
        return [(None, self.inner, state.inner)]


def children_with_states(stage: Stage, state: Any) -> list[Child]:
    """The stages that `stage` holds directly, each with its group's label and its state."""
    return stage.split_state(state) if isinstance(stage, Wrapper) else []


def walk(stage: Stage) -> Iterator[Stage]:
    """`stage` and every stage within it, in the order in which they run."""
    yield stage
    for child in stage.children:
        yield from walk(child)


def walk_with_states(stage: Stage, state: Any) -> Iterator[tuple[Stage, Any]]:
    """As `walk`, with the state of each stage."""
    yield stage, state
    for _, child, child_state in children_with_states(stage, state):
        yield from walk_with_states(child, child_state)
