"""Run a planned program: cast the inputs of each op, and bind its primitive again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend import source_info_util

from optx._base.jaxprs import AnyJaxpr, bind
from optx.amp._cast.custom_rules import with_jvp_rule, with_vjp_rule
from optx.amp._cast.plan import BODIES, plan
from optx.amp._cast.policy import ARITHMETIC, FLOAT32, HALVES, REPEATING, WHITE, Policy
from optx.amp._cast.program import Kind, Op, Program, Value, castable, is_jax_function
from optx.amp._cast.recompute import Stretch, stretches
from optx.amp._cast.scopes import mark

Arrays = dict[Value, Any]


class Interpreter:
    """Runs programs under one policy.

    Args:
        policy: What the programs were planned with.
        recompute: Whether to recompute cheap float32 ops in the backward pass. See `recompute`.
        caller: The traceback to give every op, in place of its own.
    """

    def __init__(self, policy: Policy, *, recompute: bool, caller: Any = None) -> None:
        self.policy, self.recompute, self.caller = policy, recompute, caller

    def run(
        self, program: Program, inputs: Sequence[Any], dtypes: Sequence[np.dtype | None] = ()
    ) -> list[Any]:
        """The program's outputs, in `dtypes` if given and otherwise as planned."""
        arrays = dict(zip(program.inputs, inputs, strict=True)) | program.constants
        narrowed: Arrays = {}  # Half-precision copies of activations, shared among matmuls.
        for stretch in stretches(program):
            if self.recompute and stretch.recompute:
                self._run_checkpointed(stretch, arrays, narrowed)
            else:
                self._run_ops(stretch.ops, arrays, narrowed)
        outputs = [arrays[value] for value in program.outputs]
        return list(map(cast, outputs, dtypes)) if dtypes else outputs

    def _run_checkpointed(self, stretch: Stretch, arrays: Arrays, narrowed: Arrays) -> None:
        known = {value: arrays[value] for value in stretch.inputs}
        traced = [value for value in known if isinstance(known[value], Tracer)]
        if not traced:  # Then nothing here is being differentiated.
            return self._run_ops(stretch.ops, arrays, narrowed)

        def recomputed(*inputs: Any) -> tuple[list[Any], list[Any]]:
            local = known | dict(zip(traced, inputs, strict=True))
            self._run_ops(stretch.ops, local, {})
            # Narrow the matmuls' inputs inside the checkpoint. Its barrier forces the cotangents of
            # its outputs into memory, where half precision takes half the space.
            low = [cast(local[value], self.policy.low) for value in stretch.narrowed]
            return [local[value] for value in stretch.outputs], low

        # `prevent_cse` adds that barrier. Without it, XLA would merge the recomputation with the
        # forward pass, and store the float32 values after all.
        outputs, low = jax.checkpoint(recomputed, prevent_cse=True)(*(known[v] for v in traced))
        narrowed.update(zip(stretch.narrowed, low, strict=True))
        arrays.update(zip(stretch.outputs, outputs, strict=True))

    def _run_ops(self, ops: list[Op], arrays: Arrays, narrowed: Arrays) -> None:
        outer = source_info_util.current_name_stack()
        for op in ops:
            stack = outer + op.name_stack
            if op.reason is not None:
                stack = stack.extend(mark(op.reason))
            source = source_info_util.user_context(self.caller or op.traceback, name_stack=stack)
            with source, op.eqn.ctx.manager:
                inputs = [arrays[value] for value in op.inputs]
                if op.bodies:
                    outputs = self._call(op, inputs)
                elif op.dtype is None:
                    outputs = _run_as_traced(op, inputs)
                else:
                    outputs = _run_cast(op, op.dtype, inputs, narrowed)
            arrays.update(zip(op.outputs, outputs, strict=True))

    def _call(self, op: Op, inputs: list[Any]) -> Sequence[Any]:
        """Run an op that has bodies, with the cast bodies in place of its own."""
        params, program = op.eqn.params, op.bodies[-1]
        dtypes = [value.kind.dtype for value in op.outputs]
        if op.name in ("custom_jvp_call", "custom_vjp_call"):
            library = is_jax_function(params["call_jaxpr"].jaxpr)
            caller = self.caller or (op.traceback if library else None)
            inner = Interpreter(self.policy, recompute=False, caller=caller)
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

        # Inside the user's own checkpoint, the user's policy says what is stored.
        recompute = self.recompute and op.name in ("jit", "scan", "cond")
        retrace = Interpreter(self.policy, recompute=recompute)._retrace
        if op.name == "cond":
            bodies = {"branches": tuple(retrace(branch, dtypes) for branch in op.bodies)}
        elif op.name == "while":
            bodies = {"cond_jaxpr": retrace(op.bodies[0]), "body_jaxpr": retrace(program, dtypes)}
        else:
            closed = retrace(program, dtypes)
            (key,) = BODIES[op.name]
            bodies = {key: closed if hasattr(params[key], "consts") else closed.jaxpr}
        # The body takes the last of the inputs. Any before those are the branch index of a `cond`,
        # or the constants of a `while` loop's condition.
        start = len(inputs) - len(program.inputs)
        inputs[start:] = map(cast, inputs[start:], (v.kind.dtype for v in program.inputs))
        return bind(op.eqn, inputs, **bodies)

    def _retrace(self, program: Program, dtypes: Sequence[np.dtype | None] = ()) -> AnyJaxpr:
        """The jaxpr of a body with its casts in place. It is cached on `program`."""
        if (key := (self.recompute, *dtypes)) not in program.retraced:
            avals = [
                v.aval if v.kind.dtype is None else v.aval.update(dtype=v.kind.dtype)
                for v in program.inputs
            ]
            body = lambda *xs: self.run(program, xs, dtypes)
            closed = jax.make_jaxpr(body)(*avals)
            # Constants come from a `jit` that `flatten` inlined. The body of a loop or a
            # conditional cannot hold any, so wrap them in a `jit` again.
            if closed.consts:
                closed = jax.make_jaxpr(jax.jit(body))(*avals)
            program.retraced[key] = closed
        return program.retraced[key]

    def _run_rule(self, rule: Callable[..., Any], avals: Sequence[Any], *inputs: Any) -> Any:
        """Trace a custom derivative rule on `avals`, and run it in mixed precision.

        It is planned at O1 with its float32 inputs marked wide, so that only its white-list ops
        narrow anything. Returns its outputs, and their types as traced.
        """
        held = [castable(jax.typeof(x)) for x in inputs]
        kinds = [Kind(dtype, wide=dtype == FLOAT32) for dtype in held]
        closed, shapes = jax.make_jaxpr(rule, return_shape=True)(*avals)
        outputs = self.run(plan(closed, kinds, self.policy._replace(level="O1")), inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs), closed.out_avals


def cast(x: Any, dtype: np.dtype | None) -> Any:
    """`x` in `dtype`, or as it is for None."""
    if dtype is None or jax.typeof(x).dtype == dtype:
        return x
    if not isinstance(x, jax.Array) and np.ndim(x) == 0:
        return np.asarray(x).astype(dtype)  # A literal stays a literal.
    return lax.convert_element_type(x, dtype)


def _run_as_traced(op: Op, inputs: list[Any]) -> Sequence[Any]:
    if op.name == "convert_element_type" and (dtype := op.outputs[0].kind.dtype) is not None:
        return bind(op.eqn, inputs, new_dtype=dtype)
    return bind(op.eqn, [cast(x, castable(v.aval)) for x, v in zip(inputs, op.inputs, strict=True)])


def _run_cast(op: Op, dtype: np.dtype, inputs: list[Any], narrowed: Arrays) -> Sequence[Any]:
    """Run `op` in `dtype`, and cast its results to their planned dtypes."""
    result = op.outputs[0].aval
    # The backward pass of an op that repeats values is a sum, so such an op works in float32.
    repeats = op.name in REPEATING and op.inputs[0].kind.constant is None
    if op.name == "broadcast_in_dim":
        repeats = repeats and result.shape != () and result.size != op.inputs[0].aval.size
    working = FLOAT32 if repeats else dtype

    def prepare(x: Any, value: Value) -> Any:
        if value.kind.dtype is None:
            return x
        broadcasts = op.name in ARITHMETIC and value.aval.shape != result.shape
        if broadcasts and dtype in HALVES and value.kind.constant is None:
            # Broadcast before narrowing, so that a bias's gradient is summed in float32.
            axes = tuple(range(value.aval.ndim))
            return cast(lax.broadcast_in_dim(cast(x, FLOAT32), result.shape, axes), dtype)
        # Matmuls that read one activation, as in attention, share a half-precision copy of it. A
        # weight is cast for each use, so that the gradients of its uses are summed in float32.
        if op.name in WHITE and dtype in HALVES and (value in narrowed or not value.kind.origin):
            if value not in narrowed:
                narrowed[value] = cast(x, dtype)
            return narrowed[value]
        return cast(x, working)

    changes = {"preferred_element_type": dtype} if op.name in WHITE else {}
    outputs = bind(op.eqn, list(map(prepare, inputs, op.inputs)), **changes)
    return [cast(y, value.kind.dtype) for y, value in zip(outputs, op.outputs, strict=True)]
