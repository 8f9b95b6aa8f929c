"""The settings of gradient compression: which leaves, how many entries, and from when."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optx._base.checks import FRACTION, Check
from optx._base.numerics import INT32_MAX
from optx._base.trees import Path, Tree, leaf_name
from optx._exchange.largest_entries import FAST_BY_INDEX, LEAN_BY_INDEX, LargestEntries
from optx._exchange.sparse import check_size
from optx._exchange.wire import WIRES, Wire

# Maps the step count at which each phase begins to its compressor, or to None if it is dense.
Phases = dict[int, LargestEntries | None]


class Compression(NamedTuple):
    """The arguments that `dgc` and `dgc_traffic` share.

    `call` is the name to use in error messages, and `ramp` has the sparsity of each phase.
    """

    call: str
    ramp: tuple[float, ...]
    min_size: int
    wire: Wire

    @classmethod
    def checked(cls, call: str, sparsity: Any, min_size: Any, wire: Any) -> "Compression":
        """Check the arguments as the user gave them. One sparsity is a ramp of one phase."""
        check = Check(call)
        is_sequence = isinstance(sparsity, Sequence) and not isinstance(sparsity, str)
        ramp = sparsity if is_sequence or np.ndim(sparsity) else [sparsity]
        if not len(ramp):
            raise ValueError(
                check.fault("sparsity", "a ramp that is not empty", sparsity, (0.999,))
            )
        if not isinstance(wire, str) or wire not in WIRES:
            raise ValueError(check.fault("wire", "'exact', 'compact' or 'packed'", wire, "'exact'"))
        ramp = tuple(check.plain("sparsity", s, FRACTION, 0.999) for s in ramp)
        return cls(call, ramp, check.integer("min_size", min_size, 0, 16384), WIRES[wire])

    def compressed(self, tree: Tree) -> dict[Path, Any]:
        """The shape and dtype of each leaf to compress."""
        leaves = {}
        for path, x in jax.tree.leaves_with_path(tree):
            if np.size(x) < max(self.min_size, 1):
                continue
            if jnp.iscomplexobj(x):
                raise ValueError(
                    f"{self.call}: {leaf_name(path)} is complex, which cannot be compressed. Hold "
                    f"it as two real leaves, or send it densely with min_size={np.size(x) + 1}."
                )
            check_size(self.call, leaf_name(path), np.size(x))
            leaves[path] = jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x))
        return leaves

    def compressor(self, sparsity: float) -> LargestEntries | None:
        """The compressor for a phase, or None at a sparsity of 0, where the exchange is dense."""
        early = set(self.ramp) - {0, self.ramp[-1]}
        # A compiled step keeps the scratch memory and the code of every phase, even after that
        # phase has ended. So an early phase selects by index only if that takes little memory, and
        # several early phases all select by mask, which lets them share their code.
        if sparsity not in early:
            max_density_by_index = FAST_BY_INDEX
        else:
            max_density_by_index = LEAN_BY_INDEX if len(early) == 1 else 0
        by_mask = 1 - sparsity > max_density_by_index
        return LargestEntries(sparsity, self.wire, by_mask) if sparsity else None

    def phases(self, begin: int, steps: int) -> Phases:
        """Map the step count at which each phase begins to its compressor.

        The updates before `begin` are dense. The phases of the ramp then share `steps` updates
        evenly. If two phases would begin at the same count, the later one is used.
        """
        first_count = lambda i: min(begin - (-i * steps // len(self.ramp)), INT32_MAX)
        return {0: None} | {first_count(i): self.compressor(s) for i, s in enumerate(self.ramp)}
