"""Split a model into trees of arrays, which a compiled step can take, and rebuild it from them.

A model is any pytree. It may hold Flax NNX modules, and leaves that are not arrays, such as the
activation function of an Equinox module. Neither library is imported.
"""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optx._base.boxes import is_nnx_box, is_nnx_module, loaded
from optx._base.trees import Tree, check_alike, find, leaf_name
from optx._core.record import GuardState

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """Wraps a leaf that is not an array, so that JAX treats it as part of the tree's structure."""

    value: Any = dataclasses.field(hash=False)


def with_static(tree: Tree, is_leaf: Any = lambda _: False) -> Tree:
    """`tree`, with `Static` around each leaf that must not be traced.

    Those are all leaves other than arrays and Python numbers. Inside an Equinox module, Python
    numbers are static too, because Equinox keeps settings such as a dropout rate in them, and
    branches on them. Nodes for which `is_leaf` is true are left as they are.
    """
    is_equinox = lambda node: isinstance(node, loaded("equinox", "Module"))

    def marked(node: Any, numbers: tuple[type, ...] = (int, float, complex)) -> Any:
        if is_equinox(node):
            return jax.tree.map(lambda x: marked(x, ()), node)
        return node if isinstance(node, _ARRAYS + numbers) or is_leaf(node) else Static(node)

    return jax.tree.map(marked, tree, is_leaf=lambda node: is_equinox(node) or is_leaf(node))


def without_static(tree: Tree) -> Tree:
    """The inverse of `with_static`."""
    is_static = lambda node: isinstance(node, Static)
    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Everything about a model except its arrays. It is a static argument of the compiled step.

    Attributes:
        structure: The tree structure of the model, with each NNX module as one leaf.
        statics: For each of those leaves, its value if it is static, and otherwise None.
        modules: The positions of the NNX modules among those leaves.
        graph: NNX's graph definition of all the modules together, since they may share variables.
    """

    structure: Any
    statics: tuple[Static | None, ...]
    modules: tuple[int, ...]
    graph: Any = dataclasses.field(hash=False)

    def assembled(self, params: Tree, variables: Tree) -> tuple[Any, list[Any]]:
        """Rebuild the model from its arrays. Returns it, and a list of its new NNX modules."""
        leaves, modules = self.structure.flatten_up_to(params), []
        if self.modules:
            nnx, states = sys.modules["flax.nnx"], (leaves[at] for at in self.modules)
            modules = nnx.merge(self.graph, nnx.State(dict(enumerate(states))), variables)
        return self.with_modules(leaves, modules), modules

    def with_modules(self, leaves: list[Any], modules: list[Any]) -> Any:
        """Rebuild the model from NNX `modules`, and from `leaves` at all other positions."""
        by_position = dict(enumerate(leaves)) | dict(zip(self.modules, modules, strict=True))
        pairs = zip(self.statics, by_position.values(), strict=True)
        return self.structure.unflatten(static.value if static else x for static, x in pairs)


class Parts(NamedTuple):
    """A model, split into arrays and the rest by `taken_apart`.

    Attributes:
        blueprint: Everything except the arrays.
        params: The tree that a transform sees. It has None in place of each leaf that is not an
            array, and `nnx.state(module, nnx.Param)` in place of each NNX module.
        variables: The other variables of those modules, such as BatchNorm's statistics.
        modules: The NNX modules themselves, as the user passed them.
    """

    blueprint: Blueprint
    params: Tree
    variables: Tree
    modules: list[Any]

    def updated_in_place(self, params: Tree, variables: Tree) -> Any:
        """The model with new arrays. Its NNX modules are the original objects, updated in place."""
        olds, news = map(self.blueprint.structure.flatten_up_to, (self.params, params))
        for at in self.blueprint.modules:
            # `self.params` holds the very variables of the module, so setting them updates it.
            # `nnx.update` would do the same, but takes as long as a whole step of a small model.
            boxes = (jax.tree.leaves(state[at], is_nnx_box) for state in (olds, news))
            for old, new in zip(*boxes, strict=True):
                old.set_raw_value(new.get_raw_value())
        if variables:
            sys.modules["flax.nnx"].update(self.modules, variables)
        return self.blueprint.with_modules(news, self.modules)


def taken_apart(model: Any) -> Parts:
    """Split a model into its parameters, its other NNX variables, and a `Blueprint`."""
    is_leaf = lambda node: isinstance(node, Static) or is_nnx_module(node)
    leaves, structure = jax.tree.flatten(with_static(model, is_nnx_module), is_leaf)
    statics = tuple(x if isinstance(x, Static) else None for x in leaves)
    positions = tuple(at for at, x in enumerate(leaves) if is_nnx_module(x))
    modules, graph, variables = [leaves[at] for at in positions], None, None
    if modules:
        graph, trained, variables = _split(modules)
        for i, at in enumerate(positions):
            leaves[at] = trained[i] if i in trained else sys.modules["flax.nnx"].State({})
    params = structure.unflatten(None if isinstance(x, Static) else x for x in leaves)
    return Parts(Blueprint(structure, statics, positions, graph), params, variables, modules)


# The latest fingerprint and `nnx.split` of each live model, by the `id` of its first module.
_SPLITS: dict[int, tuple[Any, Any]] = {}


def _split(modules: list[Any]) -> Any:
    """`nnx.split` of the modules into a graph, parameters and other variables, with a cache.

    `nnx.split` takes a third of the time of a small step. Its result refers to the variables of the
    modules and not to copies, so it stays valid while the modules have the same fingerprint.
    """
    nnx, fingerprint = sys.modules["flax.nnx"], _fingerprint(modules)
    if fingerprint is None:
        return nnx.split(modules, nnx.Param, ...)
    if (key := id(modules[0])) not in _SPLITS:
        weakref.finalize(modules[0], _SPLITS.pop, key, None)
    elif _SPLITS[key][0] == fingerprint:
        return _SPLITS[key][1]
    _SPLITS[key] = fingerprint, nnx.split(modules, nnx.Param, ...)
    return _SPLITS[key][1]


def _fingerprint(modules: list[Any]) -> Any:
    """The tree structure of the modules, with their settings, and the `id` of each variable.

    It is None if the modules hold data whose changes this would not show, such as a bare array or a
    module that is not a pytree.
    """
    nnx, entered, repeats = sys.modules["flax.nnx"], set[int](), list[Any]()

    def is_leaf(node: Any) -> bool:
        if not isinstance(node, nnx.Pytree):
            return isinstance(node, nnx.Variable)
        # A module that was seen before counts as a leaf, so that a cycle does not recurse for ever.
        if is_repeat := id(node) in entered:
            repeats.append(node)
        entered.add(id(node))
        return is_repeat

    leaves, structure = jax.tree.flatten(modules, is_leaf)
    is_complete = sum(isinstance(x, nnx.Variable) for x in leaves) + len(repeats) == len(leaves)
    return (structure, list(map(id, leaves))) if is_complete else None


def variables_after(call: str, modules: list[Any], before: Tree) -> Tree:
    """The variables of NNX modules, other than parameters, after the loss function has run.

    It raises if the loss function has added, removed or reshaped any of those in `before`.
    """
    if not modules:
        return before
    nnx = sys.modules["flax.nnx"]
    after = nnx.state(modules, nnx.Not(nnx.Param))
    try:
        check_alike(call, ("model after loss_fn", "model before it"), after, before)
    except ValueError as error:
        raise ValueError(
            f"{call}: loss_fn has added, removed or reshaped a variable of the model, but a step "
            "must return the model as it came. Take what was sown out again with nnx.pop, and "
            "return it as aux."
        ) from error
    return after


@contextlib.contextmanager
def refusing_changes(call: str, batch: Tree) -> Generator[None]:
    """Refuse a loss that changes NNX state in the batch, since the step does not return that."""
    param = loaded("flax.nnx", "Param")
    nodes = jax.tree.leaves_with_path(batch, is_nnx_box)
    boxes = [
        (at, x, x.get_raw_value()) for at, x in nodes if is_nnx_box(x) and not isinstance(x, param)
    ]
    yield
    for path, box, value in boxes:
        if box.get_raw_value() is not value:
            raise ValueError(
                f"{call}: loss_fn has changed {leaf_name(path)} of the batch, and the change would "
                "be lost. An nnx.Rngs would draw the same numbers on every step. Make it a part of "
                "the model, as in step((model, rngs), state, batch)."
            )


def check_only_parameters(call: str, params: Tree) -> None:
    """Refuse optimizer state or Flax's model state in `params`, where it would be trained."""
    remedy = "would be trained as a parameter."
    if find(params, GuardState):
        raise TypeError(
            f"{call}: got the optimizer's state in place of the parameters. The order is "
            "step(params, state, batch)."
        )
    has_stats = lambda node: isinstance(node, Mapping) and {"params", "batch_stats"} <= node.keys()
    if any(map(has_stats, jax.tree.leaves(params, has_stats))):
        raise ValueError(
            f"{call}: Linen's batch_stats {remedy} Pass variables['params'] as the parameters, and "
            "the other collections as the model's state, with has_state=True."
        )
    for path, node in jax.tree.leaves_with_path(params, is_nnx_box):
        if is_nnx_box(node) and not isinstance(node, loaded("flax.nnx", "Param")):
            raise ValueError(
                f"{call}: {leaf_name(path)} is a {type(node).__name__}, which {remedy} Pass the "
                "NNX module itself in place of its state."
            )
