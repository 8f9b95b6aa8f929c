"""Compile a JAX function for an H100 on a machine with no GPU, and count what it would do.

XLA's real GPU compiler runs, so fusion, copies and buffer reuse are what the card would get.
Nothing is executed: these are counts from the compiled program, never timings. The `h100` extra
installs the compiler, which is about 1 GB.

    from tools.h100 import plan
    print(plan(step, params, state, grads, donate_argnums=(0, 1)))

Arguments may be arrays or `jax.ShapeDtypeStruct`s, so a model of any size costs no memory.
`bytes_moved` adds up each kernel's operands and results. That is right for elementwise kernels
and reductions, too high for gathers, scatters and slices, and counts a loop's body once.

On a card, the autotuner gives each matmul to cuBLAS or to Triton. With no card it goes to Triton,
unless the option `compiler_options=CUBLAS` is given. cuBLAS has a float8 GEMM only from CUDA 12 on,
which is why the target names a runtime version.
"""

import collections
import importlib.metadata
import math
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.experimental import topologies

from tools.hlo import Program

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 minor: 0 patch: 0 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
"""
CUBLAS = {"xla_gpu_enable_triton_gemm": False}
# The cost model: FLOPs a second for a GEMM's operand width in bytes, and bytes a second elsewhere.
FLOP_RATES, BANDWIDTH = {1: 1300e12, 2: 700e12, 4: 350e12}, 3e12
_PACKAGES = "jax-cuda13-plugin", "jax-cuda13-pjrt", "nvidia-cuda-nvcc"
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


def why_unavailable():
    """What keeps this environment from compiling for an H100, or None if nothing does."""
    try:
        plugin, *_ = (importlib.metadata.version(name) for name in _PACKAGES)
    except importlib.metadata.PackageNotFoundError as error:
        return f"{error.name} is missing. On Linux, `python3 run.py --h100 ...` installs it."
    if plugin != jax.__version__:
        return f"jax-cuda13-plugin is version {plugin}, but jax is {jax.__version__}."
    return None


def cards(count):
    """The devices of a host with this many H100s, to build a mesh from."""
    topology, config = f"1x1x{count}", H100
    if jax.__version_info__ >= (0, 11):  # Before that, the field does not exist.
        config = config.replace("core_count", "max_blocks_per_multiprocessor: 32  core_count")
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology=topology
    ).devices


def compile_for_h100(fn, *args, **jit_options):
    on_card = jax.NamedSharding(jax.sharding.Mesh(np.array(cards(1)), ("card",)), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card), args)
    return jax.jit(fn, **jit_options).lower(*shapes).compile()


@dataclass
class Plan:
    """What one call does on the card. Of a conditional, the costliest branch is counted."""

    kernels: int = 0
    bytes_moved: int = 0
    conditionals: int = 0
    loops: int = 0
    temp_bytes: int = 0
    # The next three need a program compiled with `CUBLAS`. They count each turn of a loop, and the
    # times are a model.
    flops: int = 0
    gemm_ms: float = 0
    other_ms: float = 0
    program: Program | None = field(default=None, repr=False)

    def include(self, other, turns):
        self.kernels += other.kernels
        self.bytes_moved += other.bytes_moved
        self.conditionals += other.conditionals
        self.loops += other.loops
        self.flops += turns * other.flops
        self.gemm_ms += turns * other.gemm_ms
        self.other_ms += turns * other.other_ms


def plan(fn, *args, **jit_options):
    """Compile `fn(*args)` for one H100, and count."""
    return counted(compile_for_h100(fn, *args, **jit_options))


def counted(compiled):
    program = Program.of(compiled)
    result = _count(program, program.entry)
    result.temp_bytes, result.program = compiled.memory_analysis().temp_size_in_bytes, program
    return result


def _count(program, computation):
    total, body = Plan(), program.computations[computation]
    for instruction in body.values():
        op = instruction.op
        if op in ("conditional", "while", "call"):
            called = [_count(program, name) for name in program.called_by(instruction)]
            total.include(max(called, key=lambda part: part.bytes_moved), instruction.turns)
            total.conditionals += op == "conditional"
            total.loops += op == "while"
        elif op not in _FREE and not op.endswith("-done"):
            moved = instruction.bytes + sum(body[name].bytes for name in set(instruction.operands))
            total.kernels += 1
            total.bytes_moved += moved
            if instruction.target.startswith("__cublas"):
                (lhs,) = body[instruction.operands[0]].shapes
                total.flops += (flops := _flops(instruction, lhs))
                total.gemm_ms += 1e3 * flops / FLOP_RATES[lhs.bytes // lhs.size]
            else:
                total.other_ms += 1e3 * (moved - _untouched(instruction, program)) / BANDWIDTH
    return total


def _flops(gemm, lhs):
    summed = gemm.gemm_config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
    return 2 * gemm.shapes[0].size * math.prod(lhs.dims[int(axis)] for axis in summed)


def _untouched(instruction, program):
    """The bytes of a kernel's operands and result that its slices, gathers or scatter pass over."""
    if instruction.op != "fusion":
        return 0
    body = program.computations[program.called_by(instruction)[0]]
    share, spared = collections.Counter(), 0  # How much of each array is needed, from 0 to 1.
    size = lambda name: max(sum(shape.size for shape in body[name].shapes), 1)
    for own in reversed(body.values()):
        needed = 1 if own.is_root else min(share[own.name], 1)
        asked = dict.fromkeys(own.operands, needed)
        if own.op in ("slice", "dynamic-slice", "gather"):
            asked[own.operands[0]] *= size(own.name) / size(own.operands[0])
        if own.op == "scatter":  # It works in place.
            needed = asked[own.operands[0]] = min(size(own.operands[2]) / size(own.name), 1)
        share.update(asked)
        spared += (1 - needed) * own.bytes * (own.op in ("parameter", "scatter"))
    return spared
