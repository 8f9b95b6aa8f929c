"""Constrain a loss's activations to stay split by rows, so that XLA gathers the weights instead.

Under FSDP, the rows of the batch and the weights are split over the same devices, so each layer
must gather one of the two. On an automatic mesh, XLA by default moves the activations in some
layers, which doubles the traffic. The constraints added here change no result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jax.sharding import NamedSharding, PartitionSpec

from optx._base.jaxprs import AnyJaxpr, as_body, bind, evaluated, opened, plain_call


class RowHints(NamedTuple):
    """Says how the rows of a micro-batch are sharded, and adds that constraint to activations."""

    rows: int  # The number of rows in a micro-batch.
    mesh: Any
    axes: tuple[str, ...]  # The automatic mesh axes that split the rows.

    def evaluated(self, closed: AnyJaxpr, inputs: Sequence[Any], has_rows: Sequence[bool]) -> Any:
        """Evaluate a jaxpr, and constrain the results of ops that combine batch and weights.

        `has_rows` says for each input whether it comes from the batch.
        """
        from_batch = {var for var, on in zip(opened(closed).invars, has_rows, strict=True) if on}

        def run(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            is_from_batch = [isinstance(atom, Var) and atom in from_batch for atom in eqn.invars]
            if not any(is_from_batch):
                return bind(eqn, operands)
            from_batch.update(eqn.outvars)
            if body := plain_call(eqn):
                return self.evaluated(body, operands, is_from_batch)
            if eqn.primitive.name in ("scan", "remat2"):
                old = eqn.params["jaxpr"]
                avals = [var.aval for var in opened(old).invars]
                new = as_body(lambda *xs: self.evaluated(old, xs, is_from_batch), avals)
                return bind(eqn, operands, jaxpr=new if hasattr(old, "consts") else new.jaxpr)
            shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
            weights = [shape for shape, mark in zip(shapes, is_from_batch, strict=True) if not mark]
            # A weight matrix is an operand not derived from the batch, with two axes longer than 1.
            if not any(sum(n > 1 for n in shape) > 1 for shape in weights):
                return bind(eqn, operands)
            leading_axes = {
                shape[:1] for shape, mark in zip(shapes, is_from_batch, strict=True) if mark
            }
            return [self._hinted(x, leading_axes) for x in bind(eqn, operands)]

        return evaluated(closed, inputs, run)

    def _hinted(self, x: Any, leading_axes: set[tuple[int, ...]]) -> Any:
        """`x`, constrained to be split along its axis of rows, if it has one.

        That is the first axis whose size is the number of rows. Failing that, it is the leading
        axis, if an operand from the batch has the same one and its size is a multiple of the rows,
        as when rows and tokens were flattened into one axis.
        """
        shape = aval.shape if isinstance(aval := jax.typeof(x), ShapedArray) else ()
        if self.rows in shape:
            axis = shape.index(self.rows)
        elif shape and shape[:1] in leading_axes and shape[0] % self.rows == 0:
            axis = 0
        else:
            return x
        spec = (self.axes if i == axis else PartitionSpec.UNCONSTRAINED for i in range(len(shape)))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(*spec)))
