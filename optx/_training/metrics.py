"""Read what a logger wants from a transform and its state."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optx._base.boxes import without_boxes
from optx._base.trees import find, names
from optx._core.entry import as_stage, is_guarded
from optx._core.local_state import LocalState, local_state
from optx._core.protocol import EmptyState, Passes, Stage
from optx._core.record import GuardState
from optx._core.report import report
from optx._training.local_steps import Rounds
from optx._training.trainer import in_chain, trainer_of
from optx.transforms._accumulate import AccumulateState
from optx.transforms._partition import Freeze
from optx.transforms._record_norms import NormsState

Group = tuple[str, ...]  # The labels of the partitions around a stage, from the outermost in.


def metrics(tx: Any, state: Any) -> dict[str, jax.Array]:
    """A flat dict of scalars for a logger. Works under `jit`.

    | Key | Value |
    |---|---|
    | The fields of `report` | As there, if `tx` holds a chain |
    | `updated` | Whether the last call moved the parameters |
    | `learning_rate` | That of the last update, or of the first if there has been none |
    | `learning_rate/<group>` | The same, for a group of a `partition` |
    | The name of a `record_norms` | Its norm. With `per_leaf`, also `<name>/<path of a leaf>`. |

    If several stages in a row have a learning rate, the value is their product. An optimizer of
    optax's shows its rate only if it is built with `optax.inject_hyperparams`.

    Under `local_steps`, rates and norms are those of `inner`, as means over the workers. There are
    also `missed_rounds`, summed over the workers, and each key of `outer` as `outer/<key>`.

    Args:
        tx: The transform, or the `init` that `data_parallel` or `local_steps` returned.
        state: Its state, or a Flax `TrainState` or `nnx.Optimizer` that holds it.

    Examples:
        >>> tx = optx.chain(optx.accumulate(optx.sgd(0.5), every=2))
        >>> found = optx.metrics(tx, tx.update(1.0, tx.init(0.0))[1])
        >>> int(found["steps"]), bool(found["updated"]), float(found["learning_rate"])
        (1, False, 0.5)
    """
    trainer, local = trainer_of(tx), local_state(state)
    if local and isinstance(trainer, Rounds):
        return _of_rounds(trainer, local)
    if local:
        raise TypeError(
            "metrics: this state is from local_steps, which has two transforms. Pass the init that "
            "it returned: metrics(init, state)."
        )
    stage = as_stage("metrics", "tx", trainer.transform_for(state) if trainer else tx)
    state = inner = without_boxes(getattr(state, "opt_state", state))
    if isinstance(state, GuardState):  # `data_parallel` may have put `tx` in a chain.
        stage = in_chain(stage)
    if is_guarded(stage):
        _check_fits(stage, state, isinstance(state, GuardState))
        inner = state.inner
    rates = list(_learning_rates(stage, inner, ()))

    found = report(state)._asdict() if len(find(state, GuardState)) == 1 else {}
    started = found["finite"] & (found["steps"] > 0) if found else _has_started(state)
    found["updated"] = jnp.logical_and(started, _moved(stage, inner))
    for group, _ in rates:
        in_a_row = [rate for own, rate in rates if own == group[: len(own)]]
        found["/".join(("learning_rate", *group))] = functools.reduce(operator.mul, in_a_row)
    for key, norm in _norms(state):
        if key in found:
            raise ValueError(
                f"metrics: two values have the key {key!r}. Give each record_norms its own name."
            )
        found[key] = norm
    return jax.tree.map(jnp.copy, found)  # The copies outlive a donated state.


@jax.jit(static_argnums=0)
def _of_rounds(rounds: Rounds, state: LocalState) -> dict[str, jax.Array]:
    each = jax.vmap(functools.partial(metrics, rounds.tx))(state.inner)
    found = {key: x.mean() for key, x in each.items()} | report(state)._asdict()
    outer = metrics(rounds.outer, state.outer)
    found["updated"] = outer.pop("updated") & state.took_part.any() & (found["steps"] > 0)
    found["missed_rounds"] = state.missed.sum(dtype=jnp.int32)
    return found | {f"outer/{key}": x for key, x in outer.items()}


def _check_fits(stage: Stage, state: Any, fits: bool) -> None:
    if not fits:
        raise TypeError(
            f"metrics: this is not the state of tx, since it has a {type(state).__name__} that "
            f"does not fit {stage.name}. The order is metrics(tx, state)."
        )


def _learning_rates(stage: Stage, state: Any, group: Group) -> Iterator[tuple[Group, jax.Array]]:
    _check_fits(stage, state, stage.state_type is EmptyState or isinstance(state, stage.state_type))
    try:
        held = list(stage.inner_states(state))
    except (KeyError, ValueError):  # The state has other groups, or another number of stages.
        return _check_fits(stage, state, False)
    if (rate := stage.learning_rate(state)) is not None:
        yield group, rate
    for label, child, own in held:
        yield from _learning_rates(child, own, group if label is None else (*group, label))


def _has_started(state: Any) -> Any:
    """Whether a transform without a guard has been stepped. Without a count, it is taken to be."""
    is_count = lambda path: names(path)[-1:] in (("count",), ("gradient_step",))
    counts = [x for path, x in jax.tree.leaves_with_path(state) if is_count(path)]
    return jnp.array([jnp.any(count > 0) for count in counts]).any() if counts else True


def _moved(stage: Stage, state: Any) -> Any:
    """Whether the last call, if it was not skipped, got through this stage as an update."""
    flags = [_moved(child, own) for _, child, own in stage.inner_states(state)]
    if stage.placement.passes is Passes.SOME_LEAVES:
        return functools.reduce(operator.or_, flags)
    # Another library's stage may hide a window of ours, or keep one as `optax.MultiSteps` does.
    is_window = lambda node: isinstance(node, AccumulateState) or hasattr(node, "mini_step")
    for node in filter(is_window, [state] if flags else jax.tree.leaves(state, is_window)):
        is_ours = isinstance(node, AccumulateState)
        flags.append(
            (node.pending == 0) & ~jnp.signbit(node.weight) if is_ours else node.mini_step == 0
        )
    return functools.reduce(operator.and_, flags, not isinstance(stage, Freeze))


def _norms(state: Any) -> Iterator[tuple[str, jax.Array]]:
    for noted in find(state, NormsState):
        ((name, total),) = noted.total.items()
        yield name, total
        for path, norm in jax.tree.leaves_with_path(noted.leaves):
            if path:  # If the parameters are one array, its norm is the total.
                yield "/".join((name, *names(path))), norm
