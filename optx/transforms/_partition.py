"""Parameter groups, and leaves that do not train."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax

from optx._base.labels import is_function, resolve
from optx._base.optax_habits import refusing_optax_arguments
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, drop, leaf_name, overlay, paths
from optx._core.context import Context
from optx._core.entry import as_stage, transformation
from optx._core.flow import Flow
from optx._core.protocol import GradientTransformation, Transform
from optx._core.stage import Child, Stage, Wrapper
from optx._core.traits import Passes, Placement


@state_class(groups="groups", set_by={"groups": "grouping"})
class PartitionState(NamedTuple):
    """The state of `partition`."""

    groups: dict[str, Any]  # By `str(label)`. A group's trees have None for the others' leaves.


@refusing_optax_arguments("param_labels", "mask_compatible_extra_args")
def partition(transforms: Mapping[Any, Transform], labels: Any) -> GradientTransformation:
    """Use a different transform for each group of parameters.

    Each leaf has a label, which names its group. If any group holds a chain, all groups skip a bad
    step together. A `clip_by_global_norm` inside a group sees only that group.

    Args:
        transforms: A dict from each label to its transform. Use `freeze()` for leaves that must not
            train.
        labels: A tree of labels like the parameters, a prefix of such a tree, a `by_path`, or a
            function from the parameters to such a tree or prefix.

    Returns:
        One transform for all the parameters.

    Examples:
        >>> tx = optx.partition({"on": optx.sgd(0.5), "off": optx.freeze()}, ["on", "off"])
        >>> grads = [jnp.array(1.0), jnp.array(1.0)]
        >>> [float(u) for u in tx.update(grads, tx.init(grads))[0]]
        [-0.5, -0.0]
    """
    if not isinstance(transforms, Mapping) or not transforms:
        raise TypeError(
            f"partition: transforms must be a dict from labels to transforms, got {transforms!r}. "
            "Try partition({'head': optx.adam(), 'body': optx.freeze()}, labels)."
        )
    if len(set(map(str, transforms))) < len(transforms):
        raise ValueError(f"partition: labels must differ as strings too, got {list(transforms)}.")
    groups = {k: as_stage("partition", f"transforms[{k!r}]", tx) for k, tx in transforms.items()}
    return transformation(Partition(groups, labels))


def freeze() -> GradientTransformation:
    """The transform for a group of `partition` whose leaves must not train.

    The gradient of a frozen leaf is ignored by every stage, even by one before the partition. It
    adds nothing to a global norm, and the step is taken even if it holds an inf. Since nothing
    reads that gradient, XLA drops its backward pass.

    Returns:
        A transform without state, whose updates are -0.0.

    Examples:
        >>> tx = optx.chain(optx.partition({0: optx.freeze(), 1: optx.sgd(1.0)}, [0, 1]))
        >>> grads = [jnp.array(jnp.inf), jnp.array(2.0)]
        >>> [float(u) for u in tx.update(grads, tx.init(grads))[0]]
        [-0.0, -2.0]
    """
    return transformation(Freeze())


class Freeze(Stage):
    """The stage behind `freeze`."""

    name = "freeze"

    def frozen(self, params: Tree) -> frozenset[Path]:
        return frozenset(paths(params))

    def step(self, flow: Flow, state: Any, ctx: Context) -> tuple[Flow, Any]:
        return Flow(flow.tree), state  # `entry` has already zeroed the frozen leaves.


class Partition(Wrapper):
    """The stage behind `partition`. Each group runs on trees with None for the other leaves."""

    name = "partition"
    state_type = PartitionState
    placement = Placement(Passes.SOME_LEAVES)

    def __init__(self, groups: dict[Any, Stage], labels: Any) -> None:
        self.keys, self.children, self.labels = tuple(groups), tuple(groups.values()), labels
        if not is_function(labels):
            self._check_known(dict(jax.tree.leaves_with_path(labels)))

    @property
    def groups(self) -> dict[Any, Stage]:
        """The stage of each label."""
        return dict(zip(self.keys, self.children, strict=True))

    def _check_known(self, labels: dict[Path, Any]) -> None:
        for path, label in labels.items():
            if not isinstance(label, Hashable) or label not in self.keys:
                raise ValueError(
                    f"partition: {leaf_name(path)} has the unknown label {label!r}. "
                    f"Use one of {list(self.groups)}, or add a transform for it."
                )

    def _split(self, params: Tree) -> list[tuple[str, Stage, set[Path]]]:
        """Each group's key in the state, its stage, and the leaves of the other groups."""
        labels = resolve(self.name, "labels", self.labels, params)
        self._check_known(labels)
        return [
            (str(key), stage, {path for path, label in labels.items() if label != key})
            for key, stage in self.groups.items()
        ]

    def frozen(self, params: Tree) -> frozenset[Path]:
        groups = self._split(params)
        return frozenset().union(*(s.frozen(drop(params, others)) for _, s, others in groups))

    def init(self, params: Tree, frozen: frozenset[Path]) -> PartitionState:
        groups = self._split(params)
        states = {key: s.init(drop(params, others), frozen - others) for key, s, others in groups}
        return PartitionState(states)

    def split_state(self, state: PartitionState) -> list[Child]:
        return [(str(key), stage, state.groups[str(key)]) for key, stage in self.groups.items()]

    def step(self, flow: Flow, state: PartitionState, ctx: Context) -> tuple[Flow, Any]:
        updates, states = flow.tree, {}
        for key, stage, others in self._split(ctx.given):
            in_group = ctx._replace(params=drop(ctx.params, others), given=drop(ctx.given, others))
            part = Flow(drop(flow.tree, others), flow.factor)
            part, states[key] = stage.run(part, state.groups[key], in_group)
            updates = overlay(updates, part.materialize())
        return Flow(updates), PartitionState(states)
