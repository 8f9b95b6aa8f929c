"""Compile a JAX function for an H100 on a machine with no GPU, and count what it would do.

XLA's real GPU compiler runs, so fusion, copies and buffer reuse are what the card would get.
Nothing is executed: these are counts from the compiled program, never timings. The `h100` extra
installs the compiler, which is about 1 GB.

    from tools.h100 import plan
    print(plan(step, params, state, grads, donate_argnums=(0, 1)))

Arguments may be arrays or `jax.ShapeDtypeStruct`s, so a model of any size costs no memory.
`bytes_moved` adds up each kernel's operands and results. That is right for elementwise kernels
and reductions, too high for gathers, scatters and slices, and counts a loop's body once.
"""

import importlib.metadata
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.experimental import topologies

from tools.hlo import Program

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  max_blocks_per_multiprocessor: 32
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
"""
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
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=topology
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
    program: Program | None = field(default=None, repr=False)

    def include(self, other):
        self.kernels += other.kernels
        self.bytes_moved += other.bytes_moved
        self.conditionals += other.conditionals
        self.loops += other.loops


def plan(fn, *args, **jit_options):
    """Compile `fn(*args)` for one H100, and count."""
    compiled = compile_for_h100(fn, *args, **jit_options)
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
            total.include(max(called, key=lambda part: part.bytes_moved))
            total.conditionals += op == "conditional"
            total.loops += op == "while"
        elif op not in _FREE and not op.endswith("-done"):
            read = sum(body[name].bytes for name in set(instruction.operands))
            total.kernels += 1
            total.bytes_moved += read + instruction.bytes
    return total
