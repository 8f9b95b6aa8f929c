"""Our transforms inside another library's wrapper, which hides them from the stages around it.

A wrapper such as `optax.inject_hyperparams` calls our public `update`, as a user would. Each such
call is noted here, so that the adapter around the wrapper can tell which features the wrapper has
cut off. A wrong result is then an error, and a feature that only partly works is a warning.
"""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import jax
import numpy as np

from optx._numerics import narrow_leaves
from optx._protocol import Context, Stage
from optx._trees import drop, is_trainable, leaf_name, paths


class Call(NamedTuple):
    stage: Stage
    ctx: Context


_CALLS: ContextVar[list[Call] | None] = ContextVar("optx_hidden_calls", default=None)


def note_call(stage: Stage, ctx: Context) -> None:
    if (calls := _CALLS.get()) is not None:
        calls.append(Call(stage, ctx))


@contextlib.contextmanager
def checking_hidden_calls(wrapper: str, ctx: Context) -> Iterator[None]:
    """Check each of our transforms that the stage named `wrapper` calls within this block."""
    calls: list[Call] = []
    token = _CALLS.set(calls)
    try:
        yield
    finally:
        _CALLS.reset(token)
    for call in calls:
        note_call(*call)  # Wrappers nest, and an outer one hides all that an inner one does.
        _check_frozen(wrapper, call, ctx)
        for stage in call.stage.walk():
            _check_extra(wrapper, stage, call, ctx)
            if stage.needs_half:
                _check_half(wrapper, stage, call, ctx)
            elif stage.final:
                _check_final(wrapper, stage, ctx)


def _check_half(wrapper: str, stage: Stage, call: Call, ctx: Context) -> None:
    ours, theirs = set(paths(ctx.params)), set(paths(drop(call.ctx.given, call.ctx.frozen)))
    # A wrapper may pass on only some leaves. If it renames them too, any leaf may be among them.
    others = ours - theirs if theirs <= ours else set()
    half = narrow_leaves(drop(ctx.params, others | ctx.frozen))
    for path, param in jax.tree.leaves_with_path(half):
        raise ValueError(
            f"{wrapper} hides {stage.name}. Another library's stage is given float32 parameters, "
            f"so {leaf_name(path)}, which is {param.dtype}, would get no master and lose its small "
            f"updates. Put it outermost: {stage.name}(optx.chain(...))."
        )


def _check_final(wrapper: str, stage: Stage, ctx: Context) -> None:
    for later, state in ctx.later:
        message = f"{wrapper} hides {stage.name}, which {later} cannot follow: {stage.final}"
        # A stage with arrays for state would average the zeros in. A clip or a scale does no harm.
        if any(is_trainable(x) and np.ndim(x) for x in jax.tree.leaves(state)):
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)


def _check_extra(wrapper: str, stage: Stage, call: Call, ctx: Context) -> None:
    for name in stage.checked_extras:
        if ctx.extra.get(name) is None:
            continue
        remedy = f"Put {stage.name} around the wrapper instead of inside it."
        if call.ctx.extra.get(name) is None:
            raise ValueError(f"{wrapper} hides {stage.name}, and does not pass {name} on. {remedy}")
        if ctx.ok is not None:
            message = f"{wrapper} hides {stage.name}, so the chain cannot check {name}. {remedy}"
            warnings.warn(message, stacklevel=2)


def _check_frozen(wrapper: str, call: Call, ctx: Context) -> None:
    if unknown := sorted(map(leaf_name, call.ctx.frozen - ctx.frozen)):
        warnings.warn(
            f"{wrapper} hides a freeze, so the stages outside it still treat "
            f"{unknown[0]} as trained: its gradient counts in their norms and can skip "
            "a step. Put partition around the wrapper instead of inside it.",
            stacklevel=2,
        )
