"""Cast a `custom_jvp` or `custom_vjp` function together with its own derivative rule.

If only the cast body ran, JAX would differentiate that body and ignore the custom rule. So the cast
body gets a new rule, which traces the derivative of the original call and runs it in mixed
precision too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from optx.amp._cast.program import Need, Op

Body = Callable[..., list[Any]]
# (rule, the types to trace it on, the needs of its outputs, *inputs) -> (its outputs, their types)
RunRule = Callable[..., tuple[Any, Sequence[Any]]]


def with_jvp_rule(op: Op, body: Body, run_rule: RunRule) -> Body:
    """`body`, with the forward-mode rule of `op`."""
    avals: list[Any] = [atom.aval for atom in op.eqn.invars]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def rule(*xs: Any) -> tuple[list[Any], list[Any]]:
            original = _original(op, xs[: len(avals)], moving)
            ys, dys = jax.jvp(original, [xs[i] for i in moving], list(xs[len(avals) :]))
            return ys, [dys[i] for i in _differentiable(op)]

        types = avals + [avals[i].to_tangent_aval() for i in moving]
        (ys, dys), _ = run_rule(rule, types, _needs(op), *primals, *(tangents[i] for i in moving))
        ys = _as_planned(op, ys)
        slopes = [zero_from_primal(y, symbolic_zeros=True) for y in ys]
        for i, dy in zip(_differentiable(op), dys, strict=True):
            slopes[i] = _like(dy, ys[i])
        return ys, slopes

    function = jax.custom_jvp(body)
    function.defjvp(jvp, symbolic_zeros=True)
    return function


def with_vjp_rule(op: Op, body: Body, run_rule: RunRule) -> Body:
    """`body`, with the reverse-mode rule of `op`."""
    differentiable = _differentiable(op)

    def forward(*primals: Any) -> tuple[list[Any], jax.tree_util.Partial]:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]
        inputs = [primal.value for primal in primals]
        held = [jax.typeof(x).dtype for x in inputs]

        def rule(*xs: Any) -> tuple[list[Any], Any]:
            def original(*ws: Any) -> tuple[list[Any], list[Any]]:
                ys = _original(op, xs, moving)(*ws)
                return [ys[i] for i in differentiable], ys

            _, pull_back, ys = jax.vjp(original, *(xs[i] for i in moving), has_aux=True)
            return ys, pull_back

        traced = [atom.aval for atom in op.eqn.invars]
        (ys, pull_back), avals = run_rule(rule, traced, _needs(op), *inputs)
        saved, structure = jax.tree.flatten(pull_back)
        types = [*avals[len(ys) :], *(avals[i].to_ct_aval() for i in differentiable)]

        def transposed(*xs: Any) -> tuple[Any, ...]:
            count = structure.num_leaves
            return jax.tree.unflatten(structure, xs[:count])(list(xs[count:]))

        def backward(saved: list[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            given = [cotangents[i] for i in differentiable]
            dense = [_zeros(ct.aval) if isinstance(ct, SymbolicZero) else ct for ct in given]
            gradients: list[Any] = [None] * len(held)
            found, _ = run_rule(transposed, types, (), *saved, *dense)
            for i, dx in zip(moving, found, strict=True):
                gradients[i] = jax.lax.convert_element_type(dx, held[i])
            return tuple(gradients)

        return _as_planned(op, ys), jax.tree_util.Partial(backward, saved)

    function = jax.custom_vjp(body)
    function.defvjp(forward, lambda backward, cts: backward(cts), symbolic_zeros=True)
    return function


def _original(op: Op, inputs: Sequence[Any], moving: list[int]) -> Body:
    """The uncast call, as a function of the inputs at the positions `moving`."""

    def call(*changed: Any) -> list[Any]:
        given = dict(enumerate(inputs)) | dict(zip(moving, changed, strict=True))
        primitive = op.eqn.primitive
        return list(primitive.bind(*given.values(), **primitive.get_bind_params(op.eqn.params)))

    return call


def _needs(op: Op) -> list[Need]:
    """A rule computes the function's results again, and must round them no more than it does."""
    return [value.needs for value in op.outputs]


def _differentiable(op: Op) -> list[int]:
    return [i for i, v in enumerate(op.outputs) if jnp.issubdtype(v.aval.dtype, np.inexact)]


def _as_planned(op: Op, outputs: list[Any]) -> list[Any]:
    return [
        y if value.kind.dtype is None else jax.lax.convert_element_type(y, value.kind.dtype)
        for y, value in zip(outputs, op.outputs, strict=True)
    ]


def _like(x: Any, other: Any) -> Any:
    return jax.lax.convert_element_type(x, jax.typeof(other).dtype)


def _zeros(aval: Any) -> Any:
    return jax.lax.full_like(aval, 0)
