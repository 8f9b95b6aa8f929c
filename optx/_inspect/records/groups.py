"""Describe one optimizer's state, which may hold a record for each of several runs or workers."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optx._base.boxes import without_boxes
from optx._base.fields import update_counts
from optx._base.meshes import fetched
from optx._base.trees import find
from optx._core.gate import GateState
from optx._core.local_state import LocalState
from optx._core.record import GuardState
from optx._core.report import guard_state
from optx._core.windows import accumulators_in
from optx._inspect.records.holders import Holder, Index, run_name
from optx._inspect.records.one_run import MOST_LISTED, Wording, concerns, counts, describe_run

_MISSED = (
    "In those it skipped every step, its parameters turned non-finite, or outer could not take the "
    "step. If only this worker keeps missing on good data, its optimizer's state is not finite, "
    "and convert_state(state, init, params) replaces that. If all workers do, check outer's "
    "schedules."
)


def describe(holder: Holder, is_spoiled: Callable[[Index], bool]) -> list[str]:
    """The lines for one optimizer. `is_spoiled` says whether a run's arrays hold an inf or NaN."""
    windows = accumulators_in(holder.guard)
    calls = "micro-batches" if windows else "steps"
    wording = lambda run: Wording(holder.names, holder.dtypes, calls, not is_spoiled(run))
    if not holder.batch and isinstance(holder.state, GuardState):
        guard = jax.device_get(_small_part(holder.guard))
        # If `accumulate` was added in mid-run, the earlier calls were whole steps.
        if 2 * max(map(int, update_counts(windows)), default=0) > guard.record.steps:
            calls = "steps"
        progress = without_boxes(windows[0]).progress() if len(windows) == 1 else ""
        return describe_run(guard, wording(()), progress)

    state = jax.tree.map(fetched, _small_part(holder.state))
    if not holder.batch:
        return _describe_one(state, wording(()))
    runs = {index: _pick(state, index) for index in np.ndindex(holder.batch)}
    troubled = [index for index, run in runs.items() if _is_troubled(run)]
    troubled.sort(key=lambda index: _urgency(runs[index]), reverse=True)
    described = {run_name(index): _describe_one(runs[index], wording(index)) for index in troubled}
    return [f"{len(runs)} runs: {_total(state, calls)}", *_paragraphs("Run", described)]


def is_skipping(holder: Holder) -> bool:
    """Whether the latest call of any run or worker was skipped."""
    streaks = holder.guard.record.consecutive_skipped
    return bool(np.any(fetched(streaks) if np.ndim(streaks) else streaks))


def _describe_one(state: GuardState | LocalState, wording: Wording) -> list[str]:
    if isinstance(state, LocalState):
        return _describe_workers(state, wording)
    return describe_run(state, wording)


def _describe_workers(state: LocalState, wording: Wording) -> list[str]:
    """The lines for a run of local steps: on each worker in trouble, and then on `outer`."""
    missed, described = state.missed, {}
    workers = [_pick(state.inner, i) for i in range(len(missed))]
    troubled = [i for i, worker in enumerate(workers) if missed[i] or _is_troubled(worker)]
    for i in sorted(troubled, key=lambda i: (-missed[i], -workers[i].record.skipped)):
        described[str(i)] = describe_run(workers[i], wording)
        if missed[i]:
            latest = "" if state.took_part[i] else ", the latest included"
            described[str(i)].append(f"Rounds that it missed: {missed[i]}{latest}. {_MISSED}")
    lines = [f"{len(missed)} workers: {_total(state, wording.calls)}"]
    lines += _paragraphs("Worker", described)
    for outer in state.outer:
        in_rounds = wording._replace(leaves=[], dtypes=set(), calls="rounds")
        lines += headed("Outer optimizer", describe_run(outer, in_rounds))
    return lines


def headed(heading: str, lines: list[str]) -> list[str]:
    """`lines` as a paragraph that starts with `heading`, and is indented from its second line."""
    first, *rest = lines
    return [f"{heading}: {first}", *(f"  {line}" for line in rest)]


def _paragraphs(noun: str, described: dict[str, list[str]]) -> list[str]:
    """A paragraph for each run or worker. Those with equal lines, as replicas have, share one."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, lines in described.items():
        alike.setdefault(tuple(lines), []).append(name)
    paragraphs, groups = [], list(alike.items())
    for lines, names in groups[:MOST_LISTED]:
        more = f" and {len(names) - MOST_LISTED} more" * (len(names) > MOST_LISTED)
        heading = f"{noun}{'s' * (len(names) > 1)} {', '.join(names[:MOST_LISTED])}{more}"
        paragraphs += headed(heading + ", each" * (len(names) > 1), list(lines))
    if others := sum(len(names) for _, names in groups[MOST_LISTED:]):
        paragraphs.append(f"{others} more of the {noun.lower()}s have skipped or are in trouble.")
    return paragraphs


def _small_part(state: Any) -> Any:
    """`state` without the stages' large arrays, which may lie at the end of a slow link."""
    if isinstance(state, LocalState):
        outer = [_small_part(guard) for guard in find(state.outer, GuardState)]
        return without_boxes(state._replace(inner=_small_part(state.inner), outer=outer))
    guard = guard_state("explain", state)
    return without_boxes(guard._replace(inner=find(guard.inner, GateState)))


def _pick(state: Any, index: Index | int) -> Any:
    return jax.tree.map(operator.itemgetter(index), state)


def _total(state: GuardState | LocalState, calls: str) -> str:
    record = (state.inner if isinstance(state, LocalState) else state).record
    return counts(int(record.steps.sum()), int(record.skipped.sum()), calls)


def _is_troubled(state: GuardState | LocalState) -> bool:
    if isinstance(state, LocalState):
        workers = [_pick(state.inner, i) for i in range(len(state.missed))]
        return bool(state.missed.any()) or any(map(_is_troubled, workers + state.outer))
    return bool(state.record.skipped or concerns(state))


def _urgency(state: GuardState | LocalState) -> tuple[int, int]:
    """A key that is larger for a longer streak of skips, and then for more skips."""
    records = [guard.record for guard in find(state, GuardState)]
    streak = max(int(record.consecutive_skipped.max()) for record in records)
    return streak, sum(int(record.skipped.sum()) for record in records)
