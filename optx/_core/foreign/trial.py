"""The trial: a first run of the stages, which finds the faults that the gradients do not show.

A stage without a bound on its results, such as another library's, can make an inf or a NaN out of
finite gradients. The verdict must know of that before any stage overwrites its state. So the stages
run twice. The first run is reduced to a few flags and then dropped. The second run has the final
verdict, and so can overwrite the state in place.

The stages know nothing of this. The trial runs a copy of the transform in which a `_Watched` stands
in for each stage.
"""

import copy
from collections.abc import Iterator
from typing import Any

import jax

from optx._base import xla
from optx._base.numerics import all_of, keep, scalar_dtype, straight_through
from optx._base.trees import drop, find, paths
from optx._core.chain import Chain
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.foreign.adapter import Foreign, Step
from optx._core.foreign.faults import Faults
from optx._core.gate import Gate
from optx._core.record import GuardState
from optx._core.stage import Stage, walk, walk_with_states
from optx._core.windows import Accumulator, accumulators_in, without_closed_windows


def stages_to_try(root: Stage, state: Any) -> list[Stage]:
    """The stages whose results must be checked, in the order in which they run."""
    if any(isinstance(stage, Chain) and stage.check_updates for stage in walk(root)):
        acts = lambda s: not (s.children or s.placement.observes or isinstance(s, Gate))
        chosen = set(filter(acts, walk(root)))
    else:
        chosen = set(_unbounded(root))
    # A chain inside a foreign stage has a second guard, whose verdict must always count.
    hides_guard = lambda stage, state: isinstance(stage, Foreign) and find(state, GuardState)
    pairs = walk_with_states(root, state)
    return [stage for stage, state in pairs if stage in chosen or hides_guard(stage, state)]


def _unbounded(stage: Stage) -> Iterator[Stage]:
    """The stages that have no bound, except for those in a chain with `check_updates=False`."""
    if isinstance(stage, Chain) and stage.check_updates is False:
        return
    if not stage.is_bounded:
        yield stage
    for child in stage.children:
        yield from _unbounded(child)


class Trial:
    """The two runs of one step. Making the object does the first, and `finish` does the second.

    Attributes:
        tried: The stages whose results are checked.
        faults: What went wrong in the first run.
        sizes: For each of `tried`, a bound on its results in the first run.
    """

    def __init__(
        self, root: Stage, tried: list[Stage], grads: Flow, state: Any, ctx: Context
    ) -> None:
        self.tried, self.faults = tried, Faults(paths(grads.tree))
        self.sizes: list[jax.Array] = []
        self._root = _Watched(root, self)
        self.is_first_run = True
        _, self._state_after = self._root.run(grads, state, ctx)
        self.is_first_run = False

    def finish(
        self, grads: Flow, state: Any, ctx: Context, blames_window: jax.Array
    ) -> tuple[Flow, Any]:
        """The updates and the new state, under the final verdict in `ctx`."""
        grads, state, params = xla.unmerged((grads, state, ctx.params))
        flow, new = self._root.run(grads, state, ctx._replace(params=params))
        return flow, without_closed_windows(new, self._state_after, blames_window)


class _Watched(Stage):
    """Stands in for one stage in both runs of a trial."""

    def __init__(self, stage: Stage, trial: Trial) -> None:
        self.trial, self.is_tried = trial, stage in trial.tried
        self.name, self.placement = stage.name, stage.placement
        self.children = tuple(_Watched(child, trial) for child in stage.children)
        self.stage = copy.copy(stage)
        self.stage.children = self.children
        self.second_step: Step = self.stage.step

    def frozen(self, params: Any) -> Any:
        return self.stage.frozen(params)

    def run(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        trial, faults = self.trial, self.trial.faults
        if not trial.is_first_run:
            return super().run(flow, state, ctx)
        if len(trial.sizes) == len(trial.tried) and not self.children:
            return flow, state  # No later stage is tried, so nothing would read this one's result.
        had_fault = faults.any_so_far
        out, new = super().run(flow, state, ctx)
        if self.is_tried:
            updates, live = drop(out.values(), ctx.frozen), all_of(ctx.ok, out.live)
            trial.sizes.append(faults.check(updates, new, state, live, scalar_dtype(out.tree)))
        # Check each accumulation window once. One of our wrappers checks only the window that it
        # keeps itself, since its children check theirs. A foreign wrapper checks all that it hides.
        if isinstance(state, Accumulator) if self.children else accumulators_in(state):
            faults.blame_window_unless(had_fault)
        return out, new

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        if not self.trial.is_first_run:
            return self.second_step(flow, state, ctx)
        if isinstance(self.stage, Foreign):
            out, new, repeat = self.stage.trial_step(flow, state, ctx, self.trial.faults)
            self.second_step = repeat or _reusing_all(out, new)
            return out, new
        out, new = self.stage.step(flow, state, ctx)
        if self.placement.exchanges:  # A second exchange would double the traffic.
            self.second_step = _reusing_all(out, new)
        elif self.stage.is_costly:
            self.second_step = _reusing_updates(out, self.stage.step)
        return out, new


def _reusing_all(out: Flow, new: Any) -> Step:
    """A second step that computes nothing, and returns the results of the first run."""
    return lambda flow, state, ctx: (out, keep(ctx.ok, new, state))


def _reusing_updates(out: Flow, step: Step) -> Step:
    """A second step that computes only the state. XLA drops its updates, which nothing reads.

    Derivatives do go through the second step, since only that one knows the final verdict.
    """

    def second_step(flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        again, new = step(flow, state, ctx)
        first = jax.lax.stop_gradient(out.values())
        return Flow(jax.tree.map(straight_through, first, again.values())), new

    return second_step
