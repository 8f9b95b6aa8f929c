"""The transform `soap`."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optx._base import xla
from optx._base.boxes import without_boxes
from optx._base.checks import Check
from optx._base.meshes import explicit_axes, with_automatic_axes
from optx._base.numerics import all_of, cast, scalar_dtype, wide_dtype, zero_count
from optx._base.trees import drop, overlay, paths, refuse_complex
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.traits import Placement
from optx._exchange.dealing import axes_over_matrices, dealt_out, made_dealt, with_dealt_state
from optx.transforms._adam import (
    Adam,
    adam_coefficients,
    adam_settings,
    direction_bound,
)
from optx.transforms._matrices import AxesSpec, View, check_whole, checked_choice, views_of
from optx.transforms._rules import (
    Coefficients,
    GradientTransformation,
    Moment,
    Path,
    Rate,
    Rule,
    Scalar,
    Tree,
    optimizer,
)
from optx.transforms._soap import bases
from optx.transforms._soap.state import Member, SoapStack, SoapState


def soap(
    learning_rate: Rate,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: Rate = 0.0,
    mask: Any = None,
    refresh_every: int = 10,
    max_size: int = 8192,
    axes: AxesSpec = None,
) -> GradientTransformation:
    r"""SOAP, which runs Adam on each matrix in the eigenbases of its recent gradients.

    Give it the whole model. Vectors and scalars are stepped by plain Adam. For a matrix with the
    gradient $G$, let $Q_L$ and $Q_R$ hold the eigenvectors of the running averages of $G G^\top$
    and $G^\top G$, which decay by $\beta_2$. Then

    $$u = -\eta \left(Q_L \, \mathrm{Adam}(Q_L^\top G \, Q_R) \, Q_R^\top + \lambda p\right)$$

    A matrix's first gradient only sets its bases, so matrices start to move on the second update.
    From then on, the bases take one step of orthogonal iteration every `refresh_every` updates.
    The first moment is then rotated into the new bases, and the second is reordered with them. A
    gradient joins the averages only after it was used. We add one safeguard to the paper's rule: a
    refresh raises the second moment wherever an entry of Adam's direction would exceed 10.

    A matrix of $m \times n$ needs $2 (mn + m^2 + n^2)$ numbers of state. On a mesh, each matrix's
    state lies on one device, which does all the work for it. A derivative of the update treats the
    bases as constants.

    Args:
        learning_rate: $\eta \ge 0$: a number, a JAX scalar or a schedule. Start from Adam's.
        b1: The decay of the first moment, in [0, 1).
        b2: $\beta_2$, the decay of the second moment and of the two averages, in [0, 1).
        eps: Adam's $\epsilon \ge 0$.
        weight_decay: $\lambda \ge 0$, which is decoupled, as in `adamw`.
        mask: The leaves that decay, as for `add_decayed_weights`.
        refresh_every: The number of updates between two refreshes of the bases.
        max_size: A side of a matrix that is longer than this, such as a vocabulary, is not rotated.
        axes: How to see a leaf with more than two axes as matrices, as for `muon`. It does
            not apply to vectors and scalars.

    Returns:
        The optimizer.

    Examples:
        >>> tx, grads = optx.soap(0.5), jnp.array([[3.0, 0.0], [0.0, -1.0]])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> [round(x, 4) for x in tx.update(grads, state)[0].diagonal().tolist()]
        [-0.5, 0.5]

    Reference:
        Vyas et al. (2024), https://arxiv.org/abs/2409.11321.
    """
    direction = _Soap(b1, b2, eps, refresh_every, max_size, axes)
    return optimizer(direction, learning_rate, weight_decay, decoupled=True, mask=mask)


class _Soap(Rule):
    """`step_leaf` is Adam's rule, for the leaves that are not rotated. `step` does the rest."""

    state_type, placement = SoapState, Placement(takes_norms=True)

    def __init__(
        self, b1: Scalar, b2: Scalar, eps: Scalar, refresh_every: int, max_size: int, axes: AxesSpec
    ) -> None:
        super().__init__("soap", **adam_settings(b1, b2, eps))
        check = Check(self.name)
        self.refresh_every = check.integer("refresh_every", refresh_every, 1, 10)
        self.max_size = check.integer("max_size", max_size, 1, 8192)
        self.axes = checked_choice(self.name, "axes", axes)

    @staticmethod
    def step_leaf(grad: jax.Array, c: Coefficients, mu: Moment, nu: Moment) -> jax.Array:
        return Adam.step_leaf(grad, c, mu, nu, nu_max=None)

    def coefficients(self, state: SoapState, dtype: Any) -> dict[str, Any]:
        return adam_coefficients(self, state.count, dtype)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        # A rotation can gather all entries of a matrix in one, and no matrix has 2**36 entries.
        return 2.0**18 * direction_bound(2.0**18 * size)

    def _views(self, params: Tree, frozen: frozenset[Path]) -> dict[int, View]:
        """The view of each leaf that has a rotated side, by its position among the leaves."""
        views = views_of(self.name, self.axes, params, frozen, takes_vectors=True)
        is_rotated = functools.partial(bases.is_rotated, max_size=self.max_size)
        return {i: view for i, view in views.items() if any(map(is_rotated, view.shape[1:]))}

    def init(self, params: Tree, frozen: frozenset[Path]) -> SoapState:
        leaves, structure = jax.tree.flatten(without_boxes(params))
        views, all_paths = self._views(params, frozen), paths(params)
        rotated = {all_paths[i] for i in views}
        refuse_complex(self.name, drop(params, set(all_paths) - rotated))
        members = {i: _member(view, leaves[i]) for i, view in views.items()}
        stacks = {}
        for name, positions in _positions_by_stack(members).items():
            first, count = positions[0], sum(views[i].shape[0] for i in positions)
            shape, dtype = (count, *views[first].shape[1:]), wide_dtype(leaves[first])
            make = functools.partial(bases.first_stack, shape, dtype, self.max_size)
            stacks[name] = made_dealt(make, leaves)
        plain = drop(params, rotated)
        encoded = [members[i].encoded() if i in members else None for i in range(len(leaves))]
        moments = self.zeros(plain), self.zeros(plain, is_square=True)
        return SoapState(zero_count(), *moments, stacks, structure.unflatten(encoded))

    def step(self, flow: Flow, state: SoapState, ctx: Context) -> tuple[Flow, SoapState]:
        views, all_paths = self._views(ctx.given, ctx.frozen), paths(flow.tree)
        rotated = {all_paths[i] for i in views}
        plain, matrices = drop(flow.tree, rotated), drop(flow.tree, set(all_paths) - rotated)
        check_whole(self.name, matrices, ctx)
        directions, new = super().step(Flow(plain, flow.factor), state, ctx)
        if not views:
            return directions, new

        # The moments of a matrix begin one update late, so their count is the old one.
        dtype = scalar_dtype(matrices)
        numbers = adam_coefficients(self, jnp.maximum(state.count, 1), dtype)
        numbers = jax.tree.map(lambda x: cast(x, dtype), xla.in_one_kernel(numbers))
        grads, structure = jax.tree.flatten(Flow(matrices, flow.factor).values())
        # On an explicit mesh, the state's type shows which axes it is dealt out over.
        unused = {*jax.typeof(grads[0]).sharding.mesh.explicit_axes}
        unused = unused.difference(*map(explicit_axes, jax.tree.leaves(state.stacks)))
        step = functools.partial(self._step_matrices, list(views.values()), unused)
        step = functools.partial(with_automatic_axes, step, numbers, state.count, ctx.ok)
        if ctx.is_rarely_ok and ctx.ok is not None:  # The conditional then saves most of the work.
            grads, stacks = xla.rare_branch(ctx.ok, step, (grads, state.stacks))
        else:
            grads, stacks = step((grads, state.stacks))
        updates = overlay(directions.tree, structure.unflatten(grads))
        return Flow(updates), new._replace(stacks=stacks)

    def _step_matrices(
        self,
        views: list[View],
        unused_axes: set[str],
        numbers: dict[str, jax.Array],
        count: jax.Array,
        ok: jax.Array | None,
        arrays: tuple[list[jax.Array], dict[str, SoapStack]],
    ) -> tuple[list[jax.Array], dict[str, SoapStack]]:
        """The directions and the new stacks. `arrays` has the gradients and the old stacks."""
        (grads, stacks), directions, new = arrays, {}, {}
        members = {i: _member(view, grads[i]) for i, view in enumerate(views)}
        for name, positions in _positions_by_stack(members).items():
            batches = [views[i].as_matrices(grads[i]) for i in positions]
            c = _coefficients(numbers, stacks[name])
            step = functools.partial(bases.stepped, c=c, has_bases=count > 0, ok=ok)
            parts, new[name] = with_dealt_state(step, batches, stacks[name], unused_axes)
            for i, part in zip(positions, parts, strict=True):
                directions[i] = views[i].as_leaf(part, grads[i])

        def with_new_bases(stacks: dict[str, SoapStack]) -> dict[str, SoapStack]:
            def each(fn: Callable[[SoapStack], SoapStack]) -> dict[str, SoapStack]:
                split = lambda stack: axes_over_matrices(stack.mu, unused_axes)
                return {name: dealt_out(fn, stack, split(stack)) for name, stack in stacks.items()}

            refreshed = lambda stack: bases.refreshed(stack, _coefficients(numbers, stack))
            return lax.cond(
                count == 0, lambda: each(bases.with_first_bases), lambda: each(refreshed)
            )

        # A GPU's host must wait for a conditional, so a single one serves all stacks.
        is_due = all_of(ok, count % self.refresh_every == 0)
        assert is_due is not None
        new = xla.rare_branch(is_due, with_new_bases, new)
        return [directions[i] for i in range(len(views))], new


def _member(view: View, leaf: Any) -> Member:
    batch, rows, columns = (tuple(np.shape(leaf)[axis] for axis in axes) for axes in view.groups)
    return Member(batch, rows, columns, 8 * wide_dtype(leaf).itemsize)


def _positions_by_stack(members: Mapping[int, Member]) -> dict[str, list[int]]:
    """The positions of the leaves in each stack."""
    groups = collections.defaultdict(list)
    for i, member in members.items():
        groups[member.stack].append(i)
    return groups


def _coefficients(numbers: Mapping[str, jax.Array], stack: SoapStack) -> Coefficients:
    return Coefficients(**jax.tree.map(lambda x: cast(x, stack.mu.dtype), numbers))
