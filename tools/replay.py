"""Run, on the CPU, the program that XLA optimized for an H100.

The GPU compiler rewrites floating-point code in ways that the CPU compiler does not. Above all, it
deletes a cast to half precision that is cast back. A replay shows what that does to a result.

    from tools.replay import replay
    on_h100 = replay(step, params, state, grads)
    params, state = on_h100(params, state, grads)

A replay does not show approximate division, unflushed subnormals, TF32, atomics or autotuning, and
it cannot run collectives or cuDNN calls. This is the only file of the project that may use private
modules of jaxlib. It needs those of jax 0.12.1 or later.
"""

import re

import jax
import numpy as np

from tools import h100
from tools.hlo import Instruction, Program, Shape

_GPU_ONLY = re.compile(
    r", (backend_config|sharding|frontend_attributes|control-predecessors|statistics)=\{.*"
)


def why_unavailable():
    """What keeps this environment from replaying, or None if nothing does."""
    if jax.__version_info__ < (0, 12, 1):
        return f"A replay needs jax 0.12.1 or later, and this is {jax.__version__}."
    return h100.why_unavailable()


def replay(fn, *args):
    """A function with the signature of `fn`, for arguments shaped like `args`."""
    from jaxlib import _hlo, _jax

    compiled = h100.compile_for_h100(fn, *args, keep_unused=True)
    style = _hlo.HloPrintOptions()
    style.print_large_constants = True
    style.print_metadata = style.print_operand_shape = False
    on_gpu = Program(compiled.runtime_executable().hlo_modules()[0].to_string(style))
    module = _hlo.hlo_module_from_text("\n".join(_module_for_cpu(on_gpu)))

    options = _jax.CompileOptions()  # The CPU must add no floating-point rewrites of its own.
    options.env_option_overrides = [
        ("xla_allow_excess_precision", False),
        ("xla_disable_hlo_passes", "algsimp,simplify-fp-conversions"),
    ]
    cpu = jax.devices("cpu")[0]
    code = _jax.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto())
    program = cpu.client.compile_and_load(code, _jax.DeviceList((cpu,)), options)

    def run(*args):
        leaves = [jax.device_put(x, cpu) for x in jax.tree.leaves(args)]
        return compiled.out_tree.unflatten(program.execute(leaves))

    return run


def _module_for_cpu(program):
    yield "HloModule replay"
    yield "%add_s32 { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }"
    for name, body in program.computations.items():
        yield f"{'ENTRY ' * (name == program.entry)}%{name} {{"
        for instruction in body.values():
            yield from map(str, _for_cpu(instruction, body, program))
        yield "}"


def _for_cpu(instruction, body, program):
    """Instructions that a CPU can run, and that compute what this one does on the GPU."""
    if instruction.target.startswith("__cublas"):
        return _gemm(instruction, body)
    if instruction.target == "AllocateBuffer":  # It holds anything, so a read of it must show.
        steps, (shape,) = _Expansion(instruction), instruction.shapes
        steps.filled(shape, "nan" if "f" in shape.dtype else 0)
        return steps.finished()
    if instruction.op == "custom-call":
        raise NotImplementedError(f"A replay cannot run {instruction.target}.")
    if instruction.op == "bitcast":
        return _bitcast(instruction, body)
    if instruction.op == "scan":
        return _cumsum(instruction, program)
    plain = instruction.without_layouts()
    if instruction.op == "fusion-start":  # The fusion is run where its result is awaited.
        return []
    if instruction.op in ("fusion", "fusion-done"):
        start = instruction if instruction.op == "fusion" else body[instruction.operands[0]]
        callee, plain = program.called_by(start)[0], plain._replace(arguments=start.arguments)
        return [plain._replace(op="call", attributes=f", to_apply=%{callee}")]
    return [plain._replace(attributes=_GPU_ONLY.sub("", instruction.attributes))]


class _Expansion(list):
    """The instructions that stand in for one. The last takes over its name."""

    def __init__(self, original):
        self.original = original

    def add(self, shape, op, *operands, attributes=""):
        name = f"{self.original.name}.part{len(self)}"
        self.append(Instruction(False, name, str(shape), op, ", ".join(operands), attributes))
        return f"%{name}"

    def filled(self, shape, value):
        scalar = self.add(Shape(shape.dtype, ()), "constant", str(value))
        return self.add(shape, "broadcast", scalar, attributes=_axes([]))

    def finished(self):
        last = self[-1]._replace(name=self.original.name, is_root=self.original.is_root)
        return [*self[:-1], last]


def _cumsum(instruction, program):
    """A GPU's `scan`, which jaxlib cannot compile for a CPU by this route, as a window's sum."""
    steps, (sums, total) = _Expansion(instruction), instruction.shapes
    ops = {own.op for own in program.instructions(program.called_by(instruction)[0])}
    last_axis = _axes([len(sums.dims) - 1])
    is_sum = ops == {"parameter", "add", "tuple"} and sums.dtype == "s32"
    if not is_sum or last_axis not in instruction.attributes:
        raise NotImplementedError(f"A replay can run a scan only as a cumsum: {instruction}")
    x, zero = f"%{instruction.operands[0]}", steps.add(Shape("s32", ()), "constant", "0")
    rows, length, add = len(total.dims), sums.dims[-1], ", to_apply=%add_s32"
    window = f", window={{size={'1x' * rows}{length} pad={'0_0x' * rows}{length - 1}_0}}"
    running = steps.add(sums, "reduce-window", x, zero, attributes=window + add)
    last = steps.add(total, "reduce", x, zero, attributes=last_axis + add)
    steps.add(instruction.without_layouts().type, "tuple", running, last)
    return steps.finished()


def _bitcast(instruction, body):
    """A change of layout: the same bytes, read in another order."""
    (source,), (new,), steps = instruction.operands, instruction.shapes, _Expansion(instruction)
    (old,) = body[source].shapes
    before, after = (tuple(shape.dims[axis] for axis in shape.order) for shape in (old, new))
    x = steps.add(Shape(old.dtype, before), "transpose", f"%{source}", attributes=_axes(old.order))
    x = steps.add(Shape(old.dtype, after), "reshape", x)
    if old.dtype != new.dtype:
        x = steps.add(Shape(new.dtype, after), "bitcast-convert", x)
    steps.add(new, "transpose", x, attributes=_axes(np.argsort(new.order)))
    return steps.finished()


def _gemm(instruction, body):
    """A cuBLAS call, as a dot that accumulates in float32 and is rounded after its epilogue."""
    config, steps = instruction.gemm_config, _Expansion(instruction)
    epilogue = config["epilogue"]
    if epilogue not in ("DEFAULT", "BIAS", "RELU", "BIAS_RELU") or config["beta"] not in (0, 1):
        raise NotImplementedError(f"A replay cannot run this GEMM: {config}")
    result, *workspace = instruction.shapes
    wide = result._replace(dtype="f32")
    lhs, rhs, *addends = (
        steps.add(body[name].shapes[0]._replace(dtype="f32"), "convert", f"%{name}")
        for name in instruction.operands
    )
    numbers = config["dot_dimension_numbers"]
    axes = "".join(
        _axes(numbers[f"{side}_{kind}_dimensions"], f"{side}_{kind}_dims")
        for side in ("lhs", "rhs")
        for kind in ("batch", "contracting")
    )
    x = steps.add(wide, "dot", lhs, rhs, attributes=axes)
    x = steps.add(wide, "multiply", x, steps.filled(wide, config["alpha_real"]))
    if config["beta"]:
        x = steps.add(wide, "add", x, addends[0])
    if "BIAS" in epilogue:  # The vector runs along the axis that is minor in memory.
        bias = steps.add(wide, "broadcast", addends[-1], attributes=_axes(result.order[-1:]))
        x = steps.add(wide, "add", x, bias)
    if "RELU" in epilogue:
        x = steps.add(wide, "maximum", x, steps.filled(wide, 0))
    x = steps.add(result, "convert", x)
    if workspace:
        steps.add(instruction.without_layouts().type, "tuple", x, steps.filled(workspace[0], 0))
    return steps.finished()


def _axes(numbers, name="dimensions"):
    return f", {name}={{{','.join(map(str, numbers))}}}"
