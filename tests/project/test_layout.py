"""What each folder of the package may import, and what the core may know."""

import ast
import sys

import pytest

from tests.processes import ROOT

# Each folder, and the others that it may import. docs/architecture.md has the same table.
BELOW_THE_CORE = {"_base", "_storage", "_exchange"}
MAY_IMPORT = {
    "_base": set(),
    "_storage": {"_base"},
    "_exchange": {"_base"},
    "_core": BELOW_THE_CORE,
    "transforms": BELOW_THE_CORE | {"_core"},
    "amp": BELOW_THE_CORE | {"_core"},
    "_inspect": BELOW_THE_CORE | {"_core", "transforms", "amp"},
    "_training": BELOW_THE_CORE | {"_core", "transforms", "amp", "_inspect"},
    "states": {"_base"},
}
# These two only list the public names, wherever those are defined.
PUBLIC = {ROOT / "optx" / "__init__.py", ROOT / "optx" / "amp" / "__init__.py"}
MODULES = sorted(set((ROOT / "optx").rglob("*.py")) - PUBLIC)


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text("utf-8"))))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def folder_of(path):
    return path.relative_to(ROOT / "optx").parts[0].removesuffix(".py")


@pytest.mark.parametrize("folder", sorted(set(map(folder_of, MODULES))))
def test_imports_run_one_way_and_use_only_public_jax(folder):
    ours = {f"optx.{name}." for name in MAY_IMPORT[folder] | {folder}}
    allowed = (*ours, *(f"{name}." for name in ("jax", "numpy", *sys.stdlib_module_names)))
    for path in (path for path in MODULES if folder_of(path) == folder):
        for name in imports(path):
            assert f"{name}.".startswith(allowed), f"{path} imports {name}"
            assert not name.startswith("jax._"), f"{path} imports {name}"


def test_only_the_replay_uses_private_modules_of_jax():
    for folder in ("benchmarks", "examples", "tests", "tools"):
        for path in (ROOT / folder).rglob("*.py"):
            private = any(name.startswith(("jax._", "jaxlib")) for name in imports(path))
            assert private == (path == ROOT / "tools" / "replay.py"), path


def test_only_the_module_of_workarounds_holds_xla_back():
    for path in MODULES:
        used = {node.attr for node in nodes(path) if isinstance(node, ast.Attribute)}
        barriers = used & {"optimization_barrier", "reduce_precision"}
        assert bool(barriers) == (path.name == "xla.py"), path
