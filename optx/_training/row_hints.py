"""Tell XLA to keep a loss's activations split by rows, so that sharded weights move instead.

Under FSDP the rows of the batch and the weights are split over the same devices, so one of them
must be gathered for each layer. Left to itself on an automatic mesh, XLA moves the activations in
some layers, which doubles the traffic. The hints here change no result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jax.sharding import NamedSharding, PartitionSpec

from optx._base.jaxprs import AnyJaxpr, as_body, bind, evaluated, opened, plain_call


class RowHints(NamedTuple):
    rows: int  # The number of rows in a micro-batch.
    mesh: Any
    axes: tuple[str, ...]  # The automatic axes that split them.

    def evaluated(self, closed: AnyJaxpr, inputs: Sequence[Any], has_rows: Sequence[bool]) -> Any:
        """The results of a jaxpr, with a hint wherever the batch meets a matrix of weights."""
        from_batch = {var for var, on in zip(opened(closed).invars, has_rows, strict=True) if on}

        def run(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            marks = [isinstance(atom, Var) and atom in from_batch for atom in eqn.invars]
            if not any(marks):
                return bind(eqn, operands)
            from_batch.update(eqn.outvars)
            if body := plain_call(eqn):
                return self.evaluated(body, operands, marks)
            if eqn.primitive.name in ("scan", "remat2"):
                old = eqn.params["jaxpr"]
                avals = [var.aval for var in opened(old).invars]
                new = as_body(lambda *xs: self.evaluated(old, xs, marks), avals)
                return bind(eqn, operands, jaxpr=new if hasattr(old, "consts") else new.jaxpr)
            shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
            weights = [shape for shape, mark in zip(shapes, marks, strict=True) if not mark]
            if not any(sum(n > 1 for n in shape) > 1 for shape in weights):
                return bind(eqn, operands)
            firsts = {shape[:1] for shape, mark in zip(shapes, marks, strict=True) if mark}
            return [self._hinted(x, firsts) for x in bind(eqn, operands)]

        return evaluated(closed, inputs, run)

    def _hinted(self, x: Any, firsts: set[tuple[int, ...]]) -> Any:
        """`x` with its rows split, if it has an axis of rows, or a first axis of their tokens."""
        shape = aval.shape if isinstance(aval := jax.typeof(x), ShapedArray) else ()
        if self.rows in shape:
            axis = shape.index(self.rows)
        elif shape and shape[:1] in firsts and shape[0] % self.rows == 0:
            axis = 0
        else:
            return x
        spec = (self.axes if i == axis else PartitionSpec.UNCONSTRAINED for i in range(len(shape)))
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(*spec)))
