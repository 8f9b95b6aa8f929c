"""Muon."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.by_path import ByPath
from optx._base.checks import FINITE_POSITIVE, Check
from optx._base.conversion import Conversion
from optx._base.labels import chosen_for_each_leaf
from optx._base.meshes import with_automatic_axes
from optx._base.numerics import cast, increment, scalar_dtype, zero_count
from optx._base.optax_habits import refusing_optax_arguments
from optx._base.trees import leaf_name, paths, refuse_complex
from optx._core.context import Context
from optx._core.flow import Flow
from optx._core.traits import Placement
from optx.transforms._matrices import AxesSpec, View, check_whole, checked_choice, views_of
from optx.transforms._newton_schulz import orthogonalized
from optx.transforms._rules import (
    FRACTION,
    NON_NEGATIVE,
    Coefficients,
    GradientTransformation,
    Moment,
    Path,
    Rate,
    Rule,
    Scalar,
    Setting,
    Tree,
    bias_correction,
    optimizer,
    state_class,
)

Sizes = tuple[int, ...]

_COEFFICIENTS = 3.4445, -4.7750, 2.0315


@state_class(
    Conversion(settings=("ns_coeffs",), defines_rule="ns_coeffs"),
    averages=("mu",),
    count="count",
    set_by={"mu": "state_dtype"},
)
class MuonState(NamedTuple):
    """The state of `muon`."""

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    mu: Tree
    ns_coeffs: jax.Array  # The a, b and c of the iteration, where optax keeps them too.


class _Muon(Rule):
    """The rule for one leaf is the momentum. `step` then orthogonalizes all matrices together."""

    state_type, placement, is_costly = MuonState, Placement(takes_norms=True), True

    def __init__(
        self,
        momentum: Scalar,
        nesterov: bool,
        steps: int,
        eps: Scalar,
        rms: Scalar | None,
        axes: AxesSpec,
        split: Any,
        state_dtype: Any,
    ) -> None:
        super().__init__(
            "muon",
            state_dtype,
            momentum=Setting(momentum, FRACTION, 0.95),
            eps=Setting(eps, NON_NEGATIVE, 1e-8),
        )
        check = Check(self.name)
        self.nesterov = check.flag("nesterov", nesterov)
        self.steps = check.integer("ns_steps", steps, 1, 5)
        self.axes = checked_choice(self.name, "axes", axes)
        self.split = checked_choice(self.name, "split", split)
        self.rms = None
        if rms is not None:
            self.rms = check.scalar("consistent_rms", rms, FINITE_POSITIVE, 0.2)
            self.settings = {**self.settings, "consistent_rms": Setting(self.rms, FINITE_POSITIVE)}

    @staticmethod
    def step_leaf(grad: jax.Array, c: Coefficients, mu: Moment) -> jax.Array:
        m = mu.add(grad, decay=c.momentum, weight=c.one_minus_momentum)
        return c.share_of_m * m + c.share_of_grad * grad if c.nesterov else c.share_of_m * m

    def coefficients(self, state: MuonState, dtype: Any) -> dict[str, Any]:
        beta = self.value("momentum")
        unbias = lambda count: 1 / bias_correction(beta, count, dtype)
        shares = {"share_of_m": unbias(state.count)}
        if self.nesterov:
            shares = {
                "share_of_m": cast(beta, dtype) * unbias(increment(state.count)),
                "share_of_grad": cast(1 - beta, dtype) * unbias(state.count),
            }
        return {
            "momentum": beta,
            "one_minus_momentum": 1 - beta,
            "nesterov": self.nesterov,
        } | shares

    def init(self, params: Tree, frozen: frozenset[Path]) -> MuonState:
        refuse_complex(self.name, params)
        # This refuses a leaf that is no matrix, or that `split` does not fit.
        self._splits(params, views_of(self.name, self.axes, params, frozen))
        coefficients = jnp.array(_COEFFICIENTS, scalar_dtype(params))
        return MuonState(zero_count(), self.zeros(params), coefficients)

    def size_after(self, size: jax.Array, values: Mapping[str, jax.Array]) -> jax.Array:
        # No axis is longer than 2**32, which bounds the factor for the shape.
        bound = 2.0**17 * values.get("consistent_rms", jnp.ones_like(size))
        return jnp.where(jnp.isfinite(4 * size * size), bound, jnp.inf)

    def step(self, flow: Flow, state: MuonState, ctx: Context) -> tuple[Flow, MuonState]:
        views = views_of(self.name, self.axes, ctx.given, ctx.frozen)
        splits = self._splits(ctx.given, views)
        check_whole(self.name, flow.tree, ctx)
        momenta, new = super().step(flow, state, ctx)
        leaves, structure = jax.tree.flatten(momenta.tree)
        matrices = [leaves[i] for i in views]
        iterate = functools.partial(
            self._orthogonalized, list(views.values()), splits, state.ns_coeffs
        )
        # A conditional makes a GPU's host wait. That pays only if most calls skip the iteration.
        if ctx.is_rarely_ok:
            matrices = jax.lax.cond(ctx.ok, iterate, list, matrices)
        else:
            matrices = iterate(matrices)
        directions = dict(enumerate(leaves)) | dict(zip(views, matrices, strict=True))
        return Flow(structure.unflatten(directions.values())), new

    def _orthogonalized(
        self, views: list[View], splits: list[Sizes], coefficients: jax.Array, leaves: list[Any]
    ) -> list[jax.Array]:
        """The direction of each leaf. Each part of a fused weight is a matrix by itself."""
        layouts = [view.layout(x) for x, view in zip(leaves, views, strict=True)]
        owners = [i for i, sizes in enumerate(splits) for _ in sizes]

        def run(coefficients: Any, eps: Any, leaves: list[jax.Array]) -> list[jax.Array]:
            parts = []
            for x, view, sizes in zip(leaves, views, splits, strict=True):
                parts += jax.lax.split(view.as_matrices(x), sizes, view.output_axis)
            done = orthogonalized(
                parts, [layouts[i] for i in owners], eps, coefficients, self.steps
            )
            scaled = [[] for _ in leaves]
            for i, x in zip(owners, done, strict=True):
                scaled[i].append(x * self._shape_factor(x, views[i].output_axis))
            rows = zip(scaled, views, leaves, strict=True)
            return [view.as_leaf(jnp.concatenate(xs, view.output_axis), x) for xs, view, x in rows]

        eps = cast(self.value("eps"), coefficients.dtype)
        return with_automatic_axes(run, coefficients, eps, leaves)

    def _shape_factor(self, matrices: jax.Array, output_axis: int) -> Any:
        """The factor for the shape of a matrix, which the docstring of `muon` calls s."""
        outputs, inputs = matrices.shape[output_axis], matrices.shape[3 - output_axis]
        if self.rms is None:
            return math.sqrt(max(1, outputs / inputs))
        return cast(self.rms, matrices.dtype) * math.sqrt(max(inputs, outputs))

    def _splits(self, params: Tree, views: dict[int, View]) -> list[Sizes]:
        """For each of `views`, the sizes of its parts along the output axis."""
        all_paths = paths(params)
        wanted = {all_paths[i]: view.shape[view.output_axis] for i, view in views.items()}
        chosen = chosen_for_each_leaf(
            self.name, "split", self.split, params, lambda p, _: p in wanted
        )
        return [_checked_sizes(chosen[path], total, path) for path, total in wanted.items()]


def _checked_sizes(sizes: Any, total: int, path: Path) -> Sizes:
    if sizes is None:
        return (total,)
    is_size = lambda n: isinstance(n, int | np.integer) and n > 0
    if not (isinstance(sizes, tuple | list) and all(map(is_size, sizes)) and sum(sizes) == total):
        raise ValueError(
            f"muon: split must be sizes that add up to the {total} outputs of {leaf_name(path)}, "
            f"got {sizes!r}. To split only some leaves, use "
            "split=optx.by_path({'*/qkv/kernel': sizes}, default=None)."
        )
    return tuple(map(int, sizes))


@refusing_optax_arguments(
    "mu_dtype",
    "beta",
    "weight_decay_mask",
    "muon_weight_dimension_numbers",
    "adam_*",
    "ns_coeffs",
    "adaptive",
    "preconditioning",
)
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
    axes: AxesSpec = None,
    split: Sizes | Callable[[Path, Any], Sizes | None] | ByPath | None = None,
    state_dtype: Any = None,
) -> GradientTransformation:
    r"""Muon, which steps each matrix by its orthogonalized momentum, as `optax.contrib.muon` does.

    Give it only the matrices of the hidden layers, and use `partition` to give the rest to `adamw`.
    For the gradient $g$ and the parameter $p$ of update number $t$, the update $u$ is

    $$m \leftarrow \beta m + (1 - \beta) g, \qquad
    x = \frac{\beta m}{1 - \beta^{t+1}} + \frac{(1 - \beta) g}{1 - \beta^t}, \qquad
    u = -\eta \left(s \cdot \mathrm{NS}\left(\frac{x}{\|x\| + \epsilon}\right) + \lambda p\right)$$

    NS is the Newton-Schulz iteration, which brings the singular values near 1. It runs in float16
    on a GPU. On a mesh, the matrices are distributed so that each is worked on by one device.

    Args:
        learning_rate: $\eta \ge 0$: a number, a JAX scalar or a schedule.
        momentum: $\beta$, in [0, 1).
        nesterov: Whether to use Nesterov momentum, as above. If false, $x = m / (1 - \beta^t)$.
        ns_steps: The number of steps of the iteration.
        eps: $\epsilon \ge 0$, which is added to the norm of each matrix.
        weight_decay: $\lambda \ge 0$, which is decoupled.
        mask: The leaves that decay, as for `add_decayed_weights`.
        consistent_rms: Sets the factor $s$, which is $\sqrt{\max(1, outputs / inputs)}$ by default.
            If given, $s$ is this times $\sqrt{\max(inputs, outputs)}$. With 0.2, AdamW's learning
            rate suits Muon too.
        axes: A leaf's `(input, output)` axes, each an axis or a tuple of them. The other axes are
            a batch, as of stacked layers or experts. Give one pair for all leaves, a `by_path`, or
            a function of `(path, leaf)`. The default, None, takes a leaf with two axes as `(0, 1)`,
            and the weights of Equinox's `Linear`, `GRUCell` and `LSTMCell` as `(-1, -2)`. Flax's
            convolutions need `((0, 1, 2), 3)`, and Equinox's `((1, 2, 3), 0)`. Flax's attention
            needs `(0, (1, 2))`, and `((0, 1), 2)` for its output.
        split: For a fused weight, such as query, key and value in one matrix, the sizes of its
            parts along the output axis. Each part is then stepped as if it were a separate matrix.
            It is given in the same ways as `axes`, with None for a leaf that is not fused.
        state_dtype: "bfloat16" or "int8" stores the momentum in 2 bytes or about 1, as for `adam`.

    Returns:
        The optimizer.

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
    direction = _Muon(momentum, nesterov, ns_steps, eps, consistent_rms, axes, split, state_dtype)
    return optimizer(direction, learning_rate, weight_decay, decoupled=True, mask=mask)
