"""Read what a logger wants from a transform and its state."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.boxes import without_boxes
from optx._base.facts import facts_of, having, is_stateless, update_counts
from optx._base.trees import find, names
from optx._core.local_state import LocalState, local_state
from optx._core.protocol import Stage
from optx._core.record import GuardState
from optx._core.report import report
from optx._training.local_steps import Rounds
from optx._training.trainer import staged, state_in, trainer_of
from optx.transforms._partition import Freeze, Partition
from optx.transforms._record_norms import NormsState

# For each partition around a stage, from the outermost in: its `labels`, and the stage's own label.
Group = tuple[tuple[Any, str], ...]


def metrics(tx: Any, state: Any) -> dict[str, jax.Array]:
    """A flat dict of scalars for a logger. Works under `jit`.

    | Key | Value |
    |---|---|
    | The fields of `report` | As there, if `tx` holds a chain |
    | `updated` | Whether the last call moved the parameters |
    | `learning_rate` | That of the last update, or of the first if there has been none |
    | `learning_rate/<group>` | The same, for a group of a `partition` |
    | The name of a `record_norms` | Its norm. With `per_leaf`, also `<name>/<path of a leaf>`. |

    The value includes the rates and factors of later stages. Those in a group of a `partition`
    count for the key of that group alone. An optimizer of optax's shows its rate only if it is
    built with `optax.inject_hyperparams`, and is not masked. Where a stage of another library
    follows the rate, there is no such key, since that stage may change it. `reduce_on_plateau` is
    known.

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
        # On an explicit mesh, a schedule's constants can be batched only within that mesh.
        with jax.sharding.use_abstract_mesh(trainer.team.mesh.abstract_mesh):
            return _of_rounds(trainer, local)
    if local:
        raise TypeError(
            "metrics: this state is from local_steps, which has two transforms. Pass the init that "
            "it returned: metrics(init, state)."
        )
    state = without_boxes(state_in(state))
    stage, inner = staged("metrics", "tx", tx, state)
    found = report(state)._asdict() if len(find(state, GuardState)) == 1 else {}
    counts = [found["steps"]] if found else update_counts(state)
    if any(map(np.ndim, counts)):
        raise ValueError(
            f"metrics: this is a batch of states, of shape {np.shape(counts[0])}. Call metrics "
            "under the same vmap as update, or pick one with jax.tree.map(lambda x: x[i], state)."
        )
    # A transform that keeps no count is taken to have been stepped.
    started = jnp.array([count > 0 for count in counts] or True).any()
    found["updated"] = started & found.get("finite", True) & _moved(stage, inner)
    found |= _rates(stage, inner)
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


def _rates(stage: Stage, state: Any) -> Iterator[tuple[str, jax.Array]]:
    """The key and the rate of each group in which a stage may change the rate."""
    one = jnp.ones((), jnp.float32)
    stages = [x for x in _in_groups(stage, state, ()) if x[1].rate_after(one, x[2]) is not one]
    for group, _, _ in stages:
        rate = None
        for around, held, own in stages:
            parted = [(a[0], b[0]) for a, b in zip(around, group, strict=False) if a != b]
            if not parted and len(around) <= len(group):
                rate = held.rate_after(rate, own)
            elif parted and parted[0][0] != parted[0][1]:
                rate = None  # Another partition may give a factor to some leaves of this group.
        if rate is not None:
            yield "/".join(["learning_rate", *(label for _, label in group)]), rate


def _in_groups(stage: Stage, state: Any, group: Group) -> Iterator[tuple[Group, Stage, Any]]:
    yield group, stage, state
    for label, child, own in stage.inner_states(state):
        step = ((stage.labels, str(label)),) if isinstance(stage, Partition) else ()
        yield from _in_groups(child, own, group + step)


def _moved(stage: Stage, state: Any) -> Any:
    """Whether the last call, if it was not skipped, got through this stage as an update."""
    flags = [_moved(child, own) for _, child, own in stage.inner_states(state)]
    if isinstance(stage, Partition):
        return functools.reduce(operator.or_, flags)
    own = not isinstance(stage, Freeze) and _closed(state, looks_inside=not flags)
    return functools.reduce(operator.and_, flags, own)


def _closed(state: Any, looks_inside: bool = True) -> Any:
    """Whether a state shows that the last call made an update, and did not only fill a window."""
    facts = facts_of(state)
    if facts.groups:  # A group that is one empty state is frozen, as by `optax.set_to_zero`.
        groups = (own for own in getattr(state, facts.groups).values() if not is_stateless(own))
        return functools.reduce(operator.or_, [*map(_closed, groups)] or [True])
    inside = having(tuple(state) if facts.kind else state, "kind") if looks_inside else []
    own = facts.has_closed(state) if facts.has_closed else True
    return functools.reduce(operator.and_, map(_closed, inside), own)


def _norms(state: Any) -> Iterator[tuple[str, jax.Array]]:
    for noted in find(state, NormsState):
        ((name, total),) = noted.total.items()
        yield name, total
        for path, norm in jax.tree.leaves_with_path(noted.leaves):
            if path:  # If the parameters are one array, its norm is the total.
                yield "/".join((name, *names(path))), norm
