"""Run a planned program, with its loops, conditionals, checkpoints and other calls."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend import source_info_util

from optx._base.jaxprs import AnyJaxpr, as_body, bind, opened
from optx.amp._cast.bodies import CUSTOM_RULES, bodies_of, carried, high_level
from optx.amp._cast.casting import Arrays, cast, run_op
from optx.amp._cast.custom_rules import with_jvp_rule, with_vjp_rule
from optx.amp._cast.plan import plan
from optx.amp._cast.policy import FLOAT32, Policy
from optx.amp._cast.program import Kind, Need, Op, Program, all_ops, castable, is_jax_function
from optx.amp._cast.recompute import Stretch, stretches
from optx.amp._cast.scopes import mark
from optx.amp._cast.source import tracing_for


class Interpreter:
    """Runs planned programs under one policy.

    Args:
        policy: The policy that the programs were planned with.
        recompute: Whether to recompute cheap float32 ops in the backward pass. See `recompute`.
        caller: If given, the traceback that every op gets in place of the one it was traced with.
    """

    def __init__(self, policy: Policy, *, recompute: bool, caller: Any = None) -> None:
        self.policy, self.recompute, self.caller = policy, recompute, caller

    def run(
        self, program: Program, inputs: Sequence[Any], dtypes: Sequence[np.dtype | None] = ()
    ) -> list[Any]:
        """Run `program`. Its outputs are in `dtypes` if given, and otherwise as planned."""
        views = {op.outputs[0]: op for op in program.ops if op.name in ("transpose", "reshape")}
        computed = dict(zip(program.inputs, inputs, strict=True)) | program.constants
        arrays = Arrays(computed, views=views)
        for op in program.ops:
            if op.reason == "float8":
                for value in set(op.inputs):
                    arrays.float8_readers.setdefault(value, []).append(op)
        for stretch in stretches(program):
            if self.recompute and stretch.recompute:
                self._run_checkpointed(stretch, arrays)
            else:
                self._run_ops(stretch.ops, arrays)
        outputs = [computed[value] for value in program.outputs]
        return list(map(cast, outputs, dtypes)) if dtypes else outputs

    def _run_checkpointed(self, stretch: Stretch, arrays: Arrays) -> None:
        """Run a stretch under `jax.checkpoint`, so that the backward pass recomputes its ops."""
        known = {value: arrays.computed[value] for value in stretch.inputs}
        # The checkpoint stores its inputs. An input that the stretch would narrow anyway is
        # narrowed first, so that it is stored in half precision.
        known |= {value: cast(known[value], self.policy.low) for value in stretch.low_inputs}
        traced = [value for value in known if isinstance(known[value], Tracer)]
        if not traced:  # Without a tracer, nothing here is being differentiated.
            return self._run_ops(stretch.ops, arrays)

        def recomputed(*inputs: Any) -> tuple[list[Any], list[Any]]:
            local = known | dict(zip(traced, inputs, strict=True))
            self._run_ops(stretch.ops, Arrays(local))
            # Outputs that a matmul will read are narrowed inside the checkpoint. The checkpoint's
            # barrier forces their cotangents into memory, where half precision takes half the
            # space.
            low = [cast(local[value], self.policy.low) for value in stretch.narrowed]
            return [local[value] for value in stretch.outputs], low

        # `prevent_cse` adds that barrier. Without it, XLA would merge the recomputation with the
        # forward pass, and store the float32 values after all.
        outputs, low = jax.checkpoint(recomputed, prevent_cse=True)(*(known[v] for v in traced))
        arrays.narrowed.update(zip(stretch.narrowed, low, strict=True))
        arrays.computed.update(zip(stretch.outputs, outputs, strict=True))

    def _run_ops(self, ops: list[Op], arrays: Arrays) -> None:
        """Run `ops` in order. Each keeps its source line, and its name scope records its reason."""
        outer = source_info_util.current_name_stack()
        arrays.widened.clear()
        for op in ops:
            stack = outer + op.name_stack
            if op.reason is not None:
                stack = stack.extend(mark(op.reason))
            source = source_info_util.user_context(self.caller or op.traceback, name_stack=stack)
            with source, op.eqn.ctx.manager:
                if op.bodies:
                    outputs = self._run_with_bodies(
                        op, [arrays.computed[value] for value in op.inputs]
                    )
                else:
                    outputs = run_op(op, arrays)
            arrays.computed.update(zip(op.outputs, outputs, strict=True))

    def _run_with_bodies(self, op: Op, inputs: list[Any]) -> Sequence[Any]:
        """Run an op that has bodies, with the planned bodies in place of the original ones."""
        params, program = op.eqn.params, op.bodies[-1]
        dtypes = [value.kind.dtype for value in op.outputs]
        if op.name in CUSTOM_RULES:
            is_from_jax = is_jax_function(opened(bodies_of(op.eqn)[0]))
            caller = self.caller or (op.traceback if is_from_jax else None)
            # The terms of a distance's derivative cancel too. That cannot be seen in the ops of the
            # derivative rule, so the policy tells the rule's plan.
            has_distance = any(inside.reason == "distance" for inside, _ in all_ops(program))
            policy = self.policy._replace(in_distance=self.policy.in_distance or has_distance)
            inner = Interpreter(policy, recompute=False, caller=caller)
            wrap = with_jvp_rule if op.name == "custom_jvp_call" else with_vjp_rule
            return wrap(op, lambda *xs: inner.run(program, xs, dtypes), inner._run_rule)(*inputs)
        if op.name == "shard_map":
            return jax.shard_map(
                lambda *xs: tuple(self.run(program, xs, dtypes)),
                mesh=params["mesh"],
                in_specs=params["in_specs"],
                out_specs=params["out_specs"],
                axis_names=params["newly_manual_axes"],
                check_vma=params["check_vma"],
            )(*inputs)

        # Inside a checkpoint that the user wrote, the user's policy decides what is stored.
        recompute = self.recompute and op.name not in ("remat2", "while")
        inner = Interpreter(self.policy, recompute=recompute)
        if op.name == "Scan3":
            return _scan3(high_level(op.eqn), lambda xs: inner.run(program, xs, dtypes), inputs)
        if primitive := high_level(op.eqn):
            prevent_cse = getattr(primitive, "prevent_cse", True)
            body = lambda *xs: inner.run(program, xs, dtypes)
            return jax.checkpoint(body, policy=primitive.policy, prevent_cse=prevent_cse)(*inputs)
        retrace, n_shared = inner._retrace, 0
        if op.name == "cond":
            bodies = {"branches": tuple(retrace(branch, dtypes) for branch in op.bodies)}
        elif op.name == "while":
            bodies = {"cond_jaxpr": retrace(op.bodies[0]), "body_jaxpr": retrace(program, dtypes)}
        else:
            # The gradient of an input that every step reads is a sum over the steps. So the loop
            # gets it in float32, even if its body was planned for half precision.
            n_shared = carried(op.eqn).start if op.name == "scan" else 0
            closed = retrace(program, dtypes, n_shared)
            bodies = {"jaxpr": closed if hasattr(params["jaxpr"], "consts") else closed.jaxpr}
        # The body takes the last of the inputs. Any before those are the branch index of a `cond`,
        # or the constants of a `while` loop's condition.
        start = len(inputs) - len(program.inputs)
        inputs[start:] = map(cast, inputs[start:], _input_dtypes(program, n_shared))
        return bind(op.eqn, inputs, **bodies)

    def _retrace(
        self, program: Program, dtypes: Sequence[np.dtype | None] = (), n_shared: int = 0
    ) -> AnyJaxpr:
        """The jaxpr of a body with its casts in place. It is cached on `program`.

        The jaxpr takes its first `n_shared` inputs in float32, and returns its outputs in `dtypes`.
        """
        if (key := (self.recompute, n_shared, *dtypes)) not in program.retraced:
            given = zip(program.inputs, _input_dtypes(program, n_shared), strict=True)
            avals = [v.aval if dtype is None else v.aval.update(dtype=dtype) for v, dtype in given]
            body = lambda *xs: self.run(program, [*map(cast, xs, _input_dtypes(program))], dtypes)
            program.retraced[key] = as_body(body, avals)
        return program.retraced[key]

    def _run_rule(
        self, rule: Callable[..., Any], avals: Sequence[Any], needs: Sequence[Need], *inputs: Any
    ) -> Any:
        """Trace a custom derivative rule on `avals`, and run it in mixed precision.

        The rule is planned at level O1 with its float32 inputs marked wide, so that only its
        white-list ops narrow anything. Returns the rule's outputs, and their types as traced.
        """
        dtypes = [castable(jax.typeof(x)) for x in inputs]
        kinds = [Kind(dtype, wide=dtype == FLOAT32) for dtype in dtypes]
        with tracing_for(self.policy.low):
            closed, shapes = jax.make_jaxpr(rule, return_shape=True)(*avals)
        policy = self.policy._replace(level="O1", in_rule=True, written_for_half=False)
        outputs = self.run(plan(closed, kinds, policy, needs), inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs), closed.out_avals


def _scan3(primitive: Any, body: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """Run a `scan` in the form that it has under JAX's flag `jax_scan3`.

    In that form the carries are mutable arrays among the inputs that all steps share.
    """
    stacked = {i: x for i, x in enumerate(inputs) if primitive.extensives[i]}
    # The gradient of a shared input is a sum over the steps, so the loop gets it in float32.
    dtypes = [castable(jax.typeof(x)) for x in inputs]
    shared = {i: cast(x, dtypes[i] and FLOAT32) for i, x in enumerate(inputs) if i not in stacked}
    step = lambda _, xs: (None, body([cast((shared | xs)[i], t) for i, t in enumerate(dtypes)]))
    options = primitive.length, primitive.reverse, primitive.unroll
    return jax.lax.scan(step, None, stacked, *options)[1]


def _input_dtypes(program: Program, n_shared: int = 0) -> list[np.dtype | None]:
    """The planned dtypes of a body's inputs, except that the first `n_shared` are float32."""
    planned = [value.kind.dtype for value in program.inputs]
    return [None if dtype is None else FLOAT32 for dtype in planned[:n_shared]] + planned[n_shared:]
