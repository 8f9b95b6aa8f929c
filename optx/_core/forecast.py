"""Predict from scalars alone whether our stages will stay finite, with no pass over the tree.

One of our stages stays finite if its settings are in range and its input is not too large. So the
guard checks the settings, and follows a bound on the size of the updates from stage to stage.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.sharding import AbstractMesh, use_abstract_mesh

from optx._base.checks import rate_at
from optx._base.numerics import zero_count
from optx._core.record import VALUE_TEST, Fault, fault_of_setting
from optx._core.stage import Stage, children_with_states, walk
from optx._core.traits import Passes
from optx._core.update_size import largest_update


def forecast(
    stage: Stage, state: Any, norm: jax.Array, measured: Callable[[Stage], jax.Array | None]
) -> tuple[jax.Array, jax.Array]:
    """The fault of the first setting that is out of range, and whether the updates could overflow.

    `measured` gives the size of a stage's updates in the trial, or None if it was not tried.
    """
    fault = Fault.NONE.code

    def size_after(stage: Stage, state: Any, size: jax.Array) -> jax.Array:
        nonlocal fault
        values = {}
        for name, (setting, allowed, _) in stage.settings.items():
            count = state.count if callable(setting) else None
            values[name] = rate_at(stage.name, setting, count, norm.dtype)
            if not isinstance(setting, float):
                with jax.named_scope(VALUE_TEST):
                    is_first_fault = (fault == 0) & ~allowed.holds(values[name])
                fault = jnp.where(is_first_fault, fault_of_setting(name, allowed), fault)
        held = [(child, part) for _, child, part in children_with_states(stage, state)]
        if stage.placement.passes is Passes.SOME_LEAVES:
            return functools.reduce(jnp.maximum, [size_after(*pair, size) for pair in held])
        for pair in held:
            size = size_after(*pair, size)
        return stage.size_after(size, values) if (known := measured(stage)) is None else known

    fits = size_after(stage, state, norm) <= largest_update(norm.dtype)
    return fault, ~fits


def check_first_step(stage: Stage) -> None:
    """Refuse a schedule that is not finite at count 0.

    A skipped step does not advance the count, so every step of such a run would be skipped.
    """
    for held in walk(stage):
        for name, (setting, _, _) in held.settings.items():
            if not callable(setting):
                continue
            # The schedule is evaluated now, even if `init` is traced inside a `shard_map`.
            with jax.ensure_compile_time_eval(), use_abstract_mesh(AbstractMesh((), ())):
                first = rate_at(held.name, setting, zero_count(), float)
            if not isinstance(first, Tracer) and not math.isfinite(first):
                raise ValueError(
                    f"{held.name}: the schedule for {name} is {first} at count 0, which is the "
                    "first update. To divide by the count, use count + 1."
                )
