"""Muon."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optx._base.boxes import without_nnx_boxes
from optx._base.checks import FRACTION, NON_NEGATIVE, Check, Rate, Scalar
from optx._base.meshes import Layout, layout_of
from optx._base.numerics import cast, increment, keep, scalar_dtype, zero_count
from optx._base.state_classes import state_class
from optx._base.trees import Path, Tree, leaf_name, paths, refuse_complex
from optx._core.protocol import Context, Flow, GradientTransformation, Placement
from optx._core.record import SETTINGS
from optx.transforms._averaging import Averaging, Incoming, advance
from optx.transforms._moments import bias_correction
from optx.transforms._newton_schulz import orthogonalized
from optx.transforms._optimizer import optimizer

Axes = tuple[int | tuple[int, ...], int | tuple[int, ...]]

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_OR_AXES = (
    ", or name its (input, output) axes: axes=(-2, -1) for a stack of matrices, or (0, (1, 2)) for "
    "an attention kernel of shape (width, heads, size)"
)


@state_class(
    averages=("mu",),
    count="count",
    settings=("ns_coeffs",),
    defines_rule="ns_coeffs",
    set_by={"mu": "state_dtype"},
)
class MuonState(NamedTuple):
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: Tree
    ns_coeffs: jax.Array  # The a, b and c of the iteration, where optax keeps them too.


def muon(
    learning_rate: Rate,
    *,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    eps: Scalar = 1e-8,
    weight_decay: Rate = 0.0,
    mask: Any = None,
    consistent_rms: Scalar | None = None,
    axes: Axes | Callable[[Path, Any], Axes | None] | None = None,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""Muon, which steps each matrix by its orthogonalized momentum, as `optax.contrib.muon` does.

    $$m \leftarrow \beta m + (1 - \beta) g, \qquad
    x = \frac{\beta m}{1 - \beta^{t+1}} + \frac{(1 - \beta) g}{1 - \beta^t}, \qquad
    u = -\eta \left(s \cdot \mathrm{NS}\left(\frac{x}{\|x\| + \epsilon}\right) + \lambda p\right)$$

    NS is the Newton-Schulz iteration, which brings the singular values near 1. It runs in float16
    on a GPU. On a mesh, the matrices are dealt out so that each is worked on by one device.
    Give it the hidden layers' matrices only, and with `partition` give the rest to `adamw`.

    Args:
        learning_rate: $\eta \ge 0$: a number, a JAX scalar or a schedule.
        momentum: $\beta$, in [0, 1).
        nesterov: If false, $x = m / (1 - \beta^t)$.
        ns_steps: The number of steps of the iteration.
        eps: $\epsilon \ge 0$.
        weight_decay: $\lambda \ge 0$, which is decoupled.
        mask: The leaves that decay, as for `add_decayed_weights`.
        consistent_rms: If given, $s$ is this times $\sqrt{\max(inputs, outputs)}$. With 0.2,
            AdamW's rate suits Muon too. By default $s = \sqrt{\max(1, outputs / inputs)}$.
        axes: A leaf's `(input, output)` axes, each an axis or a tuple of them, or a function of
            `(path, leaf)` that gives that pair. Other axes are a batch, as of stacked layers or
            experts. None means (0, 1) and needs rank 2. Equinox's layers need `(-1, -2)`. Flax's
            attention needs `(0, (1, 2))`, and `((0, 1), 2)` for its output.
        state_dtype: "bfloat16" or "int8" stores the momentum in 2 bytes or about 1, as for `adam`.

    Examples:
        >>> tx, grads = optx.muon(1.0), jnp.array([[300.0, 0.0], [0.0, -100.0]])
        >>> [round(x, 1) for x in tx.update(grads, tx.init(grads))[0].diagonal().tolist()]
        [-0.8, 1.1]
        >>> groups = {"muon": optx.muon(1e-3, consistent_rms=0.2), "adamw": optx.adamw(1e-3)}
        >>> tx = optx.chain(optx.partition(groups, {"embedding": "adamw", "hidden": "muon"}))

    Reference:
        Jordan et al. (2024), https://kellerjordan.github.io/posts/muon. Long matrices use the form
        of Zhang, Amsel, Chen and Dao, "Gram Newton-Schulz".
    """
    direction = _Muon(momentum, nesterov, ns_steps, eps, consistent_rms, axes, state_dtype)
    return optimizer(direction, learning_rate, weight_decay, decoupled=True, mask=mask)


class _View(NamedTuple):
    """How a leaf is seen as a batch of matrices."""

    order: tuple[int, ...]  # Its axes: those of the batch, then the rows, then the columns.
    shape: tuple[int, int, int]
    inputs: int
    outputs: int

    def layout(self, leaf: jax.Array) -> Layout:
        """The explicit mesh axes on the batch's first axis, and then those on each other axis."""
        moved = tuple(layout_of(leaf)[axis] for axis in self.order)
        return moved if self.shape[0] > 1 else ((), *moved)


class _Muon(Averaging):
    state_type, placement = MuonState, Placement(takes_norms=True)

    def __init__(
        self,
        momentum: Scalar,
        nesterov: bool,
        steps: int,
        eps: Scalar,
        rms: Scalar | None,
        axes: Any,
        dtype: Any,
    ) -> None:
        super().__init__("muon", dtype)
        check = Check(self.name)
        self.momentum = check.precise("momentum", momentum, FRACTION, 0.95)
        self.nesterov = check.flag("nesterov", nesterov)
        self.steps = check.integer("ns_steps", steps, 1, 5)
        self.eps = check.precise("eps", eps, NON_NEGATIVE, 1e-8)
        self.axes = check.function("axes", axes, "path", "leaf") if callable(axes) else axes
        self.settings = {"momentum": self.momentum, "eps": self.eps}
        if rms is not None:
            rms = check.scalar("consistent_rms", rms, SETTINGS["consistent_rms"], 0.2)
            self.settings["consistent_rms"] = rms
        self.rms = rms

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        # No axis is longer than 2**32, which bounds the factor for the shape.
        bound = 2.0**17 * values.get("consistent_rms", jnp.ones_like(size))
        return jnp.where(jnp.isfinite(4 * size * size), bound, jnp.inf)

    def init(self, params: Tree, frozen: frozenset[Path]) -> MuonState:
        refuse_complex(self.name, params)
        self._views(params, frozen)
        mu = self.zeros(params, signed=True)
        return MuonState(zero_count(), mu, jnp.array(_COEFFICIENTS, scalar_dtype(params)))

    def _views(self, params: Tree, frozen: frozenset[Path]) -> dict[int, _View]:
        """The view of each leaf that has something to step, by its position."""
        bare = jax.tree.leaves_with_path(without_nnx_boxes(params))
        pairs = zip(paths(params), bare, strict=True)
        views = {i: self._view(*own) for i, (path, own) in enumerate(pairs) if path not in frozen}
        return {i: view for i, view in views.items() if all(view.shape)}

    def _view(self, path: Path, leaf: Any) -> _View:
        shape, axes = np.shape(leaf), self.axes(path, leaf) if callable(self.axes) else self.axes
        if len(shape) < 2 or (axes is None and len(shape) > 2):
            raise ValueError(
                f"muon: {leaf_name(path)} has shape {shape}, which is no matrix. Send it to adamw "
                f"with partition{_OR_AXES if len(shape) > 2 else ''}."
            )
        pair: Any = (0, 1) if axes is None else axes
        try:
            inputs, outputs = (normalize_axis_tuple(x, len(shape)) for x in pair)
            is_valid = inputs and outputs and not set(inputs) & set(outputs)
        except (TypeError, ValueError):
            is_valid = inputs = outputs = ()
        if not is_valid:
            wanted = (
                f"a pair (input, output) of distinct axes of {leaf_name(path)}, of shape {shape}"
            )
            raise ValueError(Check(self.name).fault("axes", wanted, axes, "(-2, -1)"))
        # The iteration commutes with a transpose, so the leaf keeps its own order where it can.
        groups = (
            [axis for axis in range(len(shape)) if axis not in inputs + outputs],
            *sorted(map(sorted, (inputs, outputs))),
        )
        size = lambda group: math.prod(shape[axis] for axis in group)
        batch, rows, columns = map(size, groups)
        order = tuple(axis for group in groups for axis in group)
        return _View(order, (batch, rows, columns), size(inputs), size(outputs))

    def step(self, flow: Flow, state: MuonState, ctx: Context) -> tuple[Flow, MuonState]:
        views = self._views(ctx.given, ctx.frozen)
        for path, grad in jax.tree.leaves_with_path(flow.tree):
            if path not in ctx.frozen and (axes := ctx.shards.splitting(grad)):
                raise ValueError(
                    f"muon: {leaf_name(path)} is split over {axes} by a shard_map, but the "
                    "iteration needs whole matrices. Call update outside the shard_map, under jit."
                )

        def first() -> Any:
            leaves, new = self._averaged(flow, state, ctx)
            chosen = [leaves[i] for i in views]
            iterate = lambda xs: self._directions(xs, list(views.values()), state.ns_coeffs)
            # A GPU's host must wait for a conditional, which is worth it only if it saves much.
            found = (
                jax.lax.cond(ctx.ok, iterate, list, chosen) if ctx.is_seldom else iterate(chosen)
            )
            updates = dict(enumerate(leaves)) | dict(zip(views, found, strict=True))
            out = Flow(jax.tree.structure(flow.tree).unflatten(updates.values()))
            # After a trial only the momentum is stepped again, and the iteration is not repeated.
            return (out, new), lambda *again: (out, self._averaged(*again)[1])

        return ctx.once(first, flow, state)

    def _averaged(self, flow: Flow, state: MuonState, ctx: Context) -> tuple[list[Any], MuonState]:
        """The leaves to orthogonalize, and the new state."""
        count, dtype = increment(state.count), scalar_dtype(flow.tree)
        beta, rest = cast(self.momentum, dtype), cast(1 - self.momentum, dtype)
        corrected = lambda count: 1 / bias_correction(self.momentum, count, dtype)
        weights = corrected(count), None
        if self.nesterov:
            weights = beta * corrected(increment(count)), rest * corrected(count)
        found, mu = self.each_leaf(_rule, flow, [state.mu], count, (beta, rest, *weights), ctx)
        return jax.tree.leaves(found), state._replace(count=keep(ctx.ok, count, state.count), mu=mu)

    def _directions(self, leaves: list[Any], views: list[_View], coefficients: Any) -> list[Any]:
        layouts = [view.layout(x) for x, view in zip(leaves, views, strict=True)]

        def run(leaves: list[jax.Array], coefficients: Any, eps: Any) -> list[Any]:
            moved = [x.transpose(view.order) for x, view in zip(leaves, views, strict=True)]
            batches = [x.reshape(view.shape) for x, view in zip(moved, views, strict=True)]
            done = orthogonalized(batches, layouts, eps, coefficients, self.steps)
            rows = zip(done, moved, views, strict=True)
            return [y.reshape(x.shape).transpose(np.argsort(view.order)) for y, x, view in rows]

        shardings = [jax.typeof(x).sharding for x in leaves]
        on_any_mesh: Any = run
        if shardings and (explicit := shardings[0].mesh.explicit_axes):
            on_any_mesh = jax.sharding.auto_axes(run, axes=explicit, out_sharding=shardings)
        found = on_any_mesh(leaves, coefficients, cast(self.eps, coefficients.dtype))
        return [x * self._factor(view, x.dtype) for x, view in zip(found, views, strict=True)]

    def _factor(self, view: _View, dtype: Any) -> Any:
        if self.rms is None:
            return math.sqrt(max(1, view.outputs / view.inputs))
        return cast(self.rms, dtype) * math.sqrt(max(view.inputs, view.outputs))


def _rule(incoming: Incoming, scalars: Any, mu: Any) -> tuple[jax.Array, Any]:
    """One leaf to orthogonalize, and its new momentum as stored."""
    grad, peak, (bits, _), ok = incoming
    beta, rest, of_momentum, of_grad = jax.tree.map(lambda x: cast(x, grad.dtype), scalars)
    mu, new = advance(lambda m, g: beta * m + rest * g, mu, grad, peak, bits, ok)
    return of_momentum * new if of_grad is None else of_momentum * new + of_grad * grad, mu
