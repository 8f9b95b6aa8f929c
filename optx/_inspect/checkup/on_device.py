"""The compiled programs of a checkup. Each runs on the halves of a step, and sums over rows.

A row is a leaf that trains, or one layer of such a leaf if it is a stack. Only these sums reach the
host. What varies between the runs of a program is an argument, so each is compiled once.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr

from optx._base.boxes import leaf_key
from optx._base.fields import fields_of, is_known, windows_in
from optx._base.meshes import on_device, split_like
from optx._base.numerics import abs_square, cast, stacked, widen
from optx._base.trees import Tree, find, is_none, is_record, is_trainable, overlay, paths, replace
from optx._core.apply import apply_updates
from optx._core.report import guard_state
from optx._core.step_parts import Gradient, Halves
from optx._inspect.checkup import programs
from optx._storage.masters import MasterState
from optx._storage.noise import noise, seeds, uniform
from optx.amp._cast.auto_cast import casting_is_off
from optx.amp._loss_scale import LossScaleState
from optx.amp._master import master_params
from optx.amp._scaling import find_scale, unscale


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Outline:
    """What the program of the loss shows. Each tuple has an entry for each leaf that trains."""

    axes: tuple[int | None, ...]  # The axis of the layers, if the leaf is a stack.
    is_cut_off: tuple[bool, ...]  # Whether no gradient can reach the leaf, whatever its value.
    has_auto_cast: bool
    has_float16: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Flags:
    """Bools that a trace has found out, in a form that a compiled program can return."""

    values: tuple[bool, ...]


class Probe(NamedTuple):
    """How to alter the arguments of `update`. The defaults leave them as they are."""

    gradient: float = 1.0  # A factor on the gradients.
    averages: float = 1.0  # A factor on the optimizer's moments. Second moments get its square.
    squares_plus: float = 0.0  # What is added to the second moments.
    has_weights: bool = True  # If false, the parameters are zero, so nothing decays.
    ahead: int = 0  # What is added to the counts of updates.
    back: float = 0.0  # The share that is taken off those counts.


class GradientSums(NamedTuple):
    square: Any
    peak: Any  # The largest magnitude. Unlike the square, it is zero only if all entries are.


class UpdateSums(NamedTuple):
    weight_square: Any
    square: Any
    change_square: Any  # Of what is left of the update once it has been added and rounded.
    along_gradient: Any  # The product with the true gradient, whatever the probe passed.
    along_weights: Any


def gradient(step: Halves, point: Tree) -> tuple[Gradient, list[jax.Array], Outline]:
    """The step's gradient where the leaves that train are `point`, and its `GradientSums`."""
    found, jaxpr = step.gradient(_at(step, point), step.state)
    count = len(jax.tree.leaves(point))
    reached, *_ = programs.sources(jaxpr, count)
    outline = Outline(
        programs.stack_axes(jaxpr, count),
        tuple(not reached >> i & 1 for i in range(count)),
        programs.has_auto_cast(jaxpr),
        programs.has_float16(jaxpr),
    )
    pairs = zip(jax.tree.leaves(unscale(found.grads, step.state)), outline.axes, strict=True)
    return found, [_gradient_sums(*pair) for pair in pairs], outline


def reference(
    step: Halves, point: Tree, as_stepped: Gradient, boost: jax.Array, outline: Outline
) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
    """The loss without `auto_cast`, and the `GradientSums` of its gradient and the step's error.

    A model that casts to float16 by itself goes on doing so. All that can be done for such a model
    is to raise the loss scale, which `boost` multiplies.
    """
    state = step.state
    if scales := find(state, LossScaleState):
        raised = scales[0]._replace(scale=jax.tree.map(lambda x: x * boost, scales[0].scale))
        state = replace(state, LossScaleState, [raised])
    with casting_is_off(True):
        params = _at(step, point)
        wide = lambda x: widen(x) if is_trainable(x) else x
        found, _ = step.gradient(
            jax.tree.map(wide, params) if outline.has_auto_cast else params, state
        )
    exact = jax.tree.leaves(unscale(found.grads, state))
    rounded = jax.tree.leaves(unscale(as_stepped.grads, step.state))
    errors = [a - b for a, b in zip(rounded, exact, strict=True)]
    sums = lambda leaves: [_gradient_sums(*x) for x in zip(leaves, outline.axes, strict=True)]
    return found.loss, sums(exact), sums(errors)


class Updated(NamedTuple):
    sums: list[jax.Array]  # The `UpdateSums` of each leaf.
    fault: jax.Array  # Why the step was skipped, or 0.
    is_waiting: jax.Array  # Whether some stage holds the gradient back in an open window.
    ignores_gradient: Flags  # For each leaf, whether its gradient plays no part in its update.


def update(step: Halves, point: Tree, found: Gradient, probe: Probe, outline: Outline) -> Updated:
    """What `update` does with the gradient at `point`, when `probe` has altered its arguments."""
    return _updated(step, point, found, probe, outline)[1]


def point_after_update(
    step: Halves, point: Tree, found: Gradient, probe: Probe, outline: Outline
) -> Tree:
    """The leaves that train, after the update. `update` saves the memory for them."""
    return _updated(step, point, found, probe, outline)[0]


def _updated(
    step: Halves, point: Tree, found: Gradient, probe: Probe, outline: Outline
) -> tuple[Tree, Updated]:
    # Random rounding would hide a small update, so a half-precision leaf without a master is passed
    # in float32. A leaf with a master is measured by how that moves.
    mastered = {leaf_key(p) for node in find(step.state, MasterState) for p in paths(node.master)}
    widened = lambda path, x: x if leaf_key(path) in mastered else widen(x)
    given = jax.tree.map_with_path(widened, jax.tree.map(on_device, point))
    probed = jax.tree.map(lambda x: jnp.where(probe.has_weights, x, 0), given)
    state = _altered(step.state, probe)

    def with_gradients(grads: Tree) -> tuple[Tree, Any]:
        updates, new = step.update(found._replace(grads=grads), state, _at(step, probed))
        return _only_trained(point, updates), new

    grads = jax.tree.map(lambda g: _times(widen(g), probe.gradient), found.grads)
    jaxpr, shapes = jax.make_jaxpr(with_gradients, return_shape=True)(grads)
    results = eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *jax.tree.leaves(grads))
    updates, new = jax.tree.structure(shapes).unflatten(results)
    count = len(outline.axes)
    sources = programs.sources(jaxpr, count)[:count]

    moved = apply_updates(probed, updates)
    full = lambda state, tree: jax.tree.leaves(
        _only_trained(point, master_params(state, _at(step, tree))) if mastered else tree
    )
    columns = zip(
        paths(point),
        full(step.state, given),
        jax.tree.leaves(unscale(found.grads, step.state)),
        jax.tree.leaves(updates),
        full(state, probed),
        full(new, moved),
        outline.axes,
        strict=True,
    )
    sums = [
        _update_sums(
            w, g, after - before if leaf_key(path) in mastered else u, after - before, axis
        )
        for path, w, g, u, before, after, axis in columns
    ]
    record = guard_state("checkup", new).record
    windows = [getattr(node, str(fields_of(node).window)) for node in windows_in(new)]
    are_open = (jnp.any(x != 0) for x in jax.tree.leaves(windows))
    return jax.tree.map(lambda x, old: x.astype(old.dtype), moved, point), Updated(
        sums,
        jnp.where(record.consecutive_skipped > 0, record.fault, 0),
        functools.reduce(jnp.logical_or, are_open, jnp.zeros((), bool)),
        Flags(tuple(not bits >> i & 1 for i, bits in enumerate(sources))),
    )


def loss_scale(step: Halves) -> jax.Array | None:
    scale = find_scale("checkup", step.state)
    return scale and scale.scale


def frozen_squares(step: Halves, point: Tree) -> Tree:
    """The sum of squares of each floating leaf that does not train, and None at the others."""
    is_frozen = lambda x, trained: trained is None and is_trainable(x)
    square = lambda x, trained: abs_square(_finite(x)).sum() if is_frozen(x, trained) else None
    return jax.tree.map(square, step.params, point)


def nudged(step: Halves, point: Tree, found: Gradient) -> Tree:
    """`point` after a short step against the sign of its gradient, which even bfloat16 can hold."""

    def nudge(x: jax.Array, g: jax.Array) -> jax.Array:
        length = 1e-3 + 1e-2 * jnp.abs(_finite(x))
        return apply_updates(x, -jnp.sign(widen(g)) * split_like(length, g))

    return jax.tree.map(nudge, jax.tree.map(on_device, point), found.grads)


def shaken(step: Halves, point: Tree, sizes: list[jax.Array], outline: Outline) -> Tree:
    """`point` plus uniform noise, which for each row is up to `sizes` times its entries."""
    leaves, structure = jax.tree.flatten(jax.tree.map(on_device, point))

    def shake(x: jax.Array, size: jax.Array, seed: Any, axis: int | None) -> jax.Array:
        size = size.reshape([-1 if i == axis else 1 for i in range(x.ndim)])
        draws = 2 * uniform(noise(x.shape, seed)[0]) - 1
        # The constant lets an entry of zero move too.
        return apply_updates(x, _times(jnp.abs(_finite(x)) + 0.05, size * draws))

    all_seeds = seeds(leaves, jnp.zeros((), jnp.int32), 0, lambda _: None)
    return structure.unflatten(map(shake, leaves, sizes, all_seeds, outline.axes))


def _at(step: Halves, point: Tree) -> Tree:
    return overlay(step.params, jax.tree.map(on_device, point))


def _only_trained(point: Tree, tree: Tree) -> Tree:
    return jax.tree.map(lambda x, y: None if x is None else y, point, tree, is_leaf=is_none)


def _altered(state: Any, probe: Probe) -> Any:
    """`state`, with the moments and the counts that its classes declare changed by `probe`."""

    def scaled(factor: Any, plus: Any, x: Any) -> Any:
        if not is_trainable(x):  # The codes of a compact moment stay, and its scale changes.
            return x
        return (_times(widen(x), factor) + cast(plus, widen(x).dtype)).astype(x.dtype)

    def shifted(count: jax.Array) -> jax.Array:
        back = jnp.ceil(_times(count.astype(jnp.float32), probe.back))
        return count + cast(probe.ahead, count.dtype) - back.astype(count.dtype)

    def alter(node: Any) -> Any:
        if not (is_known(node) and is_record(node)):
            return node
        fields, node = fields_of(node), type(node)(*_altered(tuple(node), probe))
        rules: dict[str, Any] = {fields.count: shifted} if fields.count else {}
        rules |= dict.fromkeys(fields.averages, functools.partial(scaled, probe.averages, 0))
        second = functools.partial(scaled, probe.averages**2, probe.squares_plus)
        rules |= dict.fromkeys(fields.squares, second)
        changed = {name: jax.tree.map(rule, getattr(node, name)) for name, rule in rules.items()}
        return node._replace(**changed)

    return jax.tree.map(alter, state, is_leaf=is_known)


def _times(x: jax.Array, factor: Any) -> jax.Array:
    return x * cast(factor, x.dtype)


def _finite(x: jax.Array) -> jax.Array:
    """`x` in float32 or wider, without the infinite entries that a mask may have."""
    return jnp.where(jnp.isfinite(widen(x)), widen(x), 0)


def _within_rows(x: jax.Array, axis: int | None) -> tuple[int, ...]:
    return tuple(i for i in range(np.ndim(x)) if i != axis)


@jax.jit(static_argnums=1)
def _gradient_sums(g: jax.Array, axis: int | None) -> jax.Array:
    axes = _within_rows(g, axis)
    return stacked(GradientSums(abs_square(g).sum(axes), jnp.abs(g).max(axes, initial=0)))


@jax.jit(static_argnums=4)
def _update_sums(
    weights: jax.Array, g: jax.Array, u: jax.Array, change: jax.Array, axis: int | None
) -> jax.Array:
    # Under a spread state the update is split more finely than the others.
    weights, g, change = (split_like(x, u) for x in (_finite(weights), g, _finite(change)))
    u = _finite(u).astype(weights.dtype)
    squares = abs_square(weights), abs_square(u), abs_square(change)
    terms = UpdateSums(*squares, (g * u).real, (weights.conj() * u).real)
    return stacked(x.sum(_within_rows(u, axis)) for x in terms)
