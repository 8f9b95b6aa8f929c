"""Cast a `custom_jvp` or `custom_vjp` function together with its derivative rule.

If the interpreter ran only the cast body, JAX would differentiate that body and ignore the custom
rule. So the cast body gets a new rule, which traces the derivative of the original call and runs it
in mixed precision too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from optx.amp._cast.program import Need, Op

Body = Callable[..., list[Any]]
# The type of `Interpreter._run_rule`. It takes a rule, the types to trace it on, the needs of its
# outputs, and its inputs. It returns the rule's outputs and their traced types.
RunRule = Callable[..., tuple[Any, Sequence[Any]]]


def with_jvp_rule(op: Op, body: Body, run_rule: RunRule) -> Body:
    """`body` as a `custom_jvp` function, whose rule is that of `op` in mixed precision."""
    avals: list[Any] = [atom.aval for atom in op.eqn.invars]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        perturbed = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def rule(*xs: Any) -> tuple[list[Any], list[Any]]:
            original = _original_call(op, xs[: len(avals)], perturbed)
            ys, dys = jax.jvp(original, [xs[i] for i in perturbed], list(xs[len(avals) :]))
            return ys, [dys[i] for i in _differentiable_outputs(op)]

        types = avals + [avals[i].to_tangent_aval() for i in perturbed]
        (ys, dys), _ = run_rule(
            rule, types, _output_needs(op), *primals, *(tangents[i] for i in perturbed)
        )
        ys = _as_planned(op, ys)
        out_tangents = [zero_from_primal(y, symbolic_zeros=True) for y in ys]
        for i, dy in zip(_differentiable_outputs(op), dys, strict=True):
            out_tangents[i] = _cast_like(dy, ys[i])
        return ys, out_tangents

    function = jax.custom_jvp(body)
    function.defjvp(jvp, symbolic_zeros=True)
    return function


def with_vjp_rule(op: Op, body: Body, run_rule: RunRule) -> Body:
    """`body` as a `custom_vjp` function, whose rule is that of `op` in mixed precision."""
    differentiable = _differentiable_outputs(op)

    def forward(*primals: Any) -> tuple[list[Any], jax.tree_util.Partial]:
        perturbed = [i for i, primal in enumerate(primals) if primal.perturbed]
        inputs = [primal.value for primal in primals]
        input_dtypes = [jax.typeof(x).dtype for x in inputs]

        def rule(*xs: Any) -> tuple[list[Any], Any]:
            def original(*ws: Any) -> tuple[list[Any], list[Any]]:
                ys = _original_call(op, xs, perturbed)(*ws)
                return [ys[i] for i in differentiable], ys

            _, pull_back, ys = jax.vjp(original, *(xs[i] for i in perturbed), has_aux=True)
            return ys, pull_back

        traced = [atom.aval for atom in op.eqn.invars]
        (ys, pull_back), avals = run_rule(rule, traced, _output_needs(op), *inputs)
        saved, structure = jax.tree.flatten(pull_back)
        types = [*avals[len(ys) :], *(avals[i].to_ct_aval() for i in differentiable)]

        def transposed(*xs: Any) -> tuple[Any, ...]:
            count = structure.num_leaves
            return jax.tree.unflatten(structure, xs[:count])(list(xs[count:]))

        def backward(saved: list[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            given = [cotangents[i] for i in differentiable]
            dense = [_zeros(ct.aval) if isinstance(ct, SymbolicZero) else ct for ct in given]
            gradients: list[Any] = [None] * len(input_dtypes)
            input_cotangents, _ = run_rule(transposed, types, (), *saved, *dense)
            for i, dx in zip(perturbed, input_cotangents, strict=True):
                gradients[i] = jax.lax.convert_element_type(dx, input_dtypes[i])
            return tuple(gradients)

        return _as_planned(op, ys), jax.tree_util.Partial(backward, saved)

    function = jax.custom_vjp(body)
    function.defvjp(forward, lambda backward, cts: backward(cts), symbolic_zeros=True)
    return function


def _original_call(op: Op, inputs: Sequence[Any], perturbed: list[int]) -> Body:
    """The call of `op` without any casts, as a function of the inputs at positions `perturbed`."""

    def call(*changed: Any) -> list[Any]:
        given = dict(enumerate(inputs)) | dict(zip(perturbed, changed, strict=True))
        primitive = op.eqn.primitive
        return list(primitive.bind(*given.values(), **primitive.get_bind_params(op.eqn.params)))

    return call


def _output_needs(op: Op) -> list[Need]:
    """The needs of the outputs of `op`.

    A rule computes those outputs again, and must not round them more than the function itself does.
    """
    return [value.needs for value in op.outputs]


def _differentiable_outputs(op: Op) -> list[int]:
    """The positions of the outputs of `op` that are floating or complex."""
    return [i for i, v in enumerate(op.outputs) if jnp.issubdtype(v.aval.dtype, np.inexact)]


def _as_planned(op: Op, outputs: list[Any]) -> list[Any]:
    """Cast `outputs` to the dtypes that the plan gave the results of `op`."""
    return [
        y if value.kind.dtype is None else jax.lax.convert_element_type(y, value.kind.dtype)
        for y, value in zip(outputs, op.outputs, strict=True)
    ]


def _cast_like(x: Any, other: Any) -> Any:
    return jax.lax.convert_element_type(x, jax.typeof(other).dtype)


def _zeros(aval: Any) -> Any:
    return jax.lax.full_like(aval, 0)
