"""Parse the text of a program that XLA has compiled, which is called HLO."""

import json
import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(,.*|$)")
_SHAPE = re.compile(r"(\w+)\[([\d,]*)\](?:\{([\d,]*)[^}]*\})?")
_NAME = re.compile(r"%([\w.-]+)")
_COLLECTIVES = {"all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"}


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]
    order: tuple[int, ...] = ()  # The axes as they lie in memory, from major to minor.

    @property
    def size(self):
        return math.prod(self.dims)

    @property
    def bytes(self):
        bits = re.search(r"\d+", self.dtype)  # A `pred` has no width in its name, and takes a byte.
        return self.size * (int(bits[0]) if bits else 8) // 8

    def __str__(self):
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


class Instruction(NamedTuple):
    """One line, which reads `%name = type op(arguments)attributes`."""

    is_root: bool
    name: str
    type: str
    op: str
    arguments: str
    attributes: str

    @property
    def shapes(self):
        """The arrays of the result. There are several if it is a tuple."""
        return [_shape(found) for found in _SHAPE.finditer(self.type)]

    @property
    def bytes(self):
        return sum(shape.bytes for shape in self.shapes)

    @property
    def operands(self):
        return _NAME.findall(self.arguments)

    @property
    def target(self):
        """The library routine that a `custom-call` runs, and "" for any other instruction."""
        found = re.search(r'custom_call_target="([^"]*)"', self.attributes)
        return found[1] if found else ""

    @property
    def turns(self):
        """How often a loop runs its body, if XLA knows that, and otherwise 1."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(found[1]) if found else 1

    @property
    def group_size(self):
        """How many devices take part in a collective. XLA has three ways to write that."""
        groups = self.attributes.partition("replica_groups=")[2]
        if found := re.match(r"mesh\[(.*?)\].*?\{('.*?)\}", groups):
            sizes = dict(re.findall(r"'(\w+)'=(\d+)", found[1]))
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", found[2])
            return math.prod(int(part or sizes[name]) for name, part in axes)
        found = re.match(r"\[\d+,(\d+)\]", groups)
        return int(found[1]) if found else groups.partition("}")[0].count(",") + 1

    @property
    def gemm_config(self):
        """The settings of a cuBLAS call."""
        text = self.attributes.split("backend_config=")[1]
        return json.JSONDecoder().raw_decode(text)[0]["gemm_backend_config"]

    def without_layouts(self):
        return self._replace(type=_SHAPE.sub(lambda found: str(_shape(found)), self.type))

    def __str__(self):
        call = f"{self.op}({self.arguments}){self.attributes}"
        return f"  {'ROOT ' * self.is_root}%{self.name} = {self.type} {call}"


class Program:
    """A module's computations, each of which is a dict of its instructions by name."""

    def __init__(self, text):
        self.computations, self.entry = {}, ""
        body = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                body = self.computations[header[2]] = {}
                self.entry = header[2] if header[1] else self.entry
            elif found := _INSTRUCTION.match(line):
                body[found[2]] = Instruction(bool(found[1]), *found.groups()[1:])
        if not self.entry:
            raise ValueError(f"This text has no ENTRY computation: {text[:200]!r}")

    @classmethod
    def of(cls, compiled):
        """The program of `jax.jit(fn).lower(...).compile()`."""
        return cls(compiled.as_text())

    def instructions(self, within=None):
        """The instructions of the computation named `within`, or of all computations."""
        bodies = [self.computations[within]] if within else self.computations.values()
        return [instruction for body in bodies for instruction in body.values()]

    def count(self, op):
        return sum(instruction.op == op for instruction in self.instructions())

    def called_by(self, instruction):
        """The computations that an instruction names, such as the branches of a conditional."""
        return [n for n in _NAME.findall(instruction.attributes) if n in self.computations]

    def collectives(self, within=None):
        return [i for i in self.instructions(within) if i.op.removesuffix("-start") in _COLLECTIVES]

    def received(self, unit="bytes", within=None):
        """What reaches one device if the devices form a ring, in "bytes" or as a "size"."""
        total, body = 0, self.computations[within := within or self.entry]
        for own in self.collectives(within):
            sent = sum(getattr(s, unit) for name in own.operands for s in body[name].shapes)
            op, n = own.op.removesuffix("-start"), own.group_size
            factors = {"all-reduce": 2 - 2 / n, "all-gather": n - 1, "collective-permute": 1}
            total += sent * factors.get(op, 1 - 1 / n)
        calls = ((own, name) for own in body.values() for name in self.called_by(own))
        return total + sum(own.turns * self.received(unit, name) for own, name in calls)

    def matmul_dtypes(self):
        """The dtypes of the two operands of each matrix product, be it a `dot` or a cuBLAS call."""
        return [
            tuple(body[name].shapes[0].dtype for name in instruction.operands[:2])
            for body in self.computations.values()
            for instruction in body.values()
            if instruction.op == "dot" or instruction.target.startswith("__cublas")
        ]


def _shape(found):
    numbers = lambda text: tuple(int(n) for n in (text or "").split(",") if n)
    return Shape(found[1], numbers(found[2]), numbers(found[3])[::-1])
