"""Run the programs of `on_device`, and bring their sums to the host as vectors over all rows."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import REFUSALS
from optx._base.fields import all_states
from optx._base.meshes import fetched
from optx._base.numerics import real_dtype
from optx._base.trees import Path, Tree, paths
from optx._core.step_parts import DryRun, Gradient
from optx._inspect.checkup import on_device
from optx._inspect.checkup.on_device import GradientSums, Probe, UpdateSums

# A higher loss scale is tried that brings the largest gradient to this, far below float16's limit.
_BOOSTED_PEAK, _MAX_BOOST = 2.0**6, 2.0**24
_LONGEST_WINDOW = 4096


class Reading(NamedTuple):
    """The gradient at one point. The arrays have an entry for each row."""

    point: Tree
    gradient: Gradient
    step_norms: np.ndarray  # As the step computes them. The rest are in float32 where possible.
    loss: float
    norms: np.ndarray
    is_zero: np.ndarray
    errors: np.ndarray  # The norms of the difference between the two gradients.


class Update(NamedTuple):
    """One result of `update`. The arrays have an entry for each row."""

    fault: int  # Why the step was skipped, or 0. If it was, the rest means nothing.
    is_waiting: bool
    weights: np.ndarray  # The norms of the true weights, whatever the probe passed.
    norms: np.ndarray
    changes: np.ndarray  # The norms of what is left after rounding.
    along_gradient: np.ndarray
    along_weights: np.ndarray
    ignores_gradient: np.ndarray


class Meter:
    """Measures one call of a step.

    Attributes:
        here: The gradient at the parameters of the call.
        update: The next update.
        leaves: For each row, the position of its leaf among those that train.
        layers: For each row, its layer, or None if the leaf is no stack.
        sizes: For each row, the number of its entries.
        precision: For each row, the relative gap between the numbers that it is updated in.
        is_cut_off: For each row, whether the loss's program leaves no path for its gradient.
        reference_error: Why the gradient could not be computed in float32, or else "".
    """

    def __init__(self, call: DryRun) -> None:
        self._call, self.paths = call, paths(call.trained)
        gradient, sums, self.outline = call.run(on_device.gradient, call.trained)
        arrays, axes = jax.tree.leaves(call.trained), self.outline.axes
        self._counts = [1 if a is None else x.shape[a] for x, a in zip(arrays, axes, strict=True)]
        self.leaves = self._by_row(range(len(arrays)))
        self.layers = [
            None if axis is None else layer
            for axis, count in zip(axes, self._counts, strict=True)
            for layer in range(count)
        ]
        self.sizes = self._by_row(map(np.size, arrays)) // self._by_row(self._counts)
        self.precision = self._by_row(float(jnp.finfo(real_dtype(x)).eps) for x in arrays)
        self.is_cut_off = self._by_row(self.outline.is_cut_off)

        scale = call.run(on_device.loss_scale)
        self.loss_scale = None if scale is None else float(fetched(scale))
        self.reference_error = ""
        self.loss = float(fetched(gradient.loss))
        self.here = self._reading(call.trained, gradient, sums)
        self.update = self._measured(call, Probe())
        # Another library's window closes only after enough calls, which all get this gradient.
        for _ in range(_LONGEST_WINDOW):
            if self.update.fault or not self.update.is_waiting:
                break
            self._call = self._call.after_update(gradient)
            self.update = self._measured(self._call, Probe())
        self._probed = {Probe(): self.update}

    def at(self, point: Tree) -> Reading:
        """The gradient on the same batch, where the leaves that train are `point`."""
        gradient, sums, _ = self._call.run(on_device.gradient, point)
        return self._reading(point, gradient, sums)

    def probed(self, probe: Probe) -> Update:
        """The next update, with the arguments of `update` altered by `probe`."""
        if probe not in self._probed:
            self._probed[probe] = self._measured(self._call, probe)
        return self._probed[probe]

    def update_after_next(self) -> Update:
        """The update that would follow the next, for the same gradient and weights."""
        return self._measured(self._call.after_update(self.here.gradient), Probe())

    def after_update(self, probe: Probe) -> Reading:
        values = self.here.point, self.here.gradient, probe, self.outline
        return self.at(self._call.run(on_device.point_after_update, *values))

    def nudged(self, start: Reading) -> Reading:
        return self.at(self._call.run(on_device.nudged, start.point, start.gradient))

    def shaken(self, start: Reading, sizes: np.ndarray) -> Reading:
        by_leaf = np.split(sizes.astype(np.float32), np.cumsum(self._counts)[:-1])
        return self.at(self._call.run(on_device.shaken, start.point, by_leaf, self.outline))

    @functools.cached_property
    def elsewhere(self) -> Reading:
        """The gradient at weights of the same size that have lost much of what they learned."""
        far = self.shaken(self.here, np.ones(len(self.sizes)))
        return far._replace(point=None, gradient=None)  # Those two would hold on to memory.

    @property
    def has_converged(self) -> bool:
        """Whether the gradient is small because of what was learned, and not at any weights."""
        return math.hypot(*self.here.norms) <= 1e-3 * math.hypot(*self.elsewhere.norms)

    def states(self) -> list[Any]:
        """The states of the stages, as far as their classes are known."""
        return list(all_states(self._call.state))

    def frozen_norms(self) -> dict[Path, float]:
        if len(self.paths) == len(paths(self._call.params)):
            return {}
        squares = self._call.run(on_device.frozen_squares, self._call.trained)
        return {path: math.sqrt(fetched(x)) for path, x in jax.tree.leaves_with_path(squares)}

    def _measured(self, call: DryRun, probe: Probe) -> Update:
        values = self.here.point, self.here.gradient, probe, self.outline
        sums, fault, is_waiting, ignores = call.run(on_device.update, *values)
        weights, norms, changes, *products = UpdateSums(*self._fetched(sums))
        flags = int(fetched(fault)), bool(fetched(is_waiting))
        lengths = np.sqrt(weights), np.sqrt(norms), np.sqrt(changes)
        return Update(*flags, *lengths, products[0], products[1], self._by_row(ignores.values))

    def _reading(self, point: Tree, gradient: Gradient, sums: list[jax.Array]) -> Reading:
        totals = GradientSums(*self._fetched(sums))
        norms, loss = np.sqrt(totals.square), float(fetched(gradient.loss))
        reading = Reading(
            point, gradient, norms, loss, norms, totals.peak == 0, np.zeros_like(norms)
        )
        is_mixed = self.outline.has_auto_cast or self.outline.has_float16
        if not is_mixed or self.reference_error or not np.isfinite(norms).all():
            return reading
        boost = 1.0
        if self.outline.has_float16 and self.loss_scale:
            peak = totals.peak.max() * self.loss_scale
            boost = float(np.clip(_BOOSTED_PEAK / peak, 1, _MAX_BOOST)) if peak else _MAX_BOOST
        try:
            loss, *both = self._call.run(on_device.reference, point, gradient, boost, self.outline)
            exact, error = (GradientSums(*self._fetched(sums)) for sums in both)
        except REFUSALS as refusal:  # A kernel may take only half precision, or memory may run out.
            self.reference_error = f"{type(refusal).__name__}: {refusal}".splitlines()[0]
            return reading
        if not np.isfinite(exact.square).all():
            return reading
        return reading._replace(
            loss=float(fetched(loss)),
            norms=np.sqrt(exact.square),
            is_zero=reading.is_zero & (exact.peak == 0),
            errors=np.sqrt(error.square),
        )

    def _by_row(self, by_leaf: Any) -> np.ndarray:
        return np.repeat(list(by_leaf), self._counts)

    def _fetched(self, sums: list[jax.Array]) -> np.ndarray:
        return np.hstack([fetched(x).astype(np.float64).reshape(len(x), -1) for x in sums])
