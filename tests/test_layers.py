"""The structure of the source: which package may import which, and how large each may be."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src" / "ucomm"
FILES = sorted(path for path in SOURCE.rglob("*") if path.suffix in (".py", ".pyi", ".pyx", ".pxd"))
MOST_MODULES = 20

# From the bottom up. A package may import only those before it. "." stands for the public names.
_LAYERS = """
    errors _util
    bootstrap.monitor bootstrap.store bootstrap.wireup profiling.report bootstrap.launcher
    core.sys core.ucx core.datatype core.transport core.p2p core.fault core.arrays core.buffers
    core.worker core.rma core.cuda core.cuda.nccl
    collectives collectives.algorithms collectives.base collectives.sched collectives.shm
    collectives.tasks collectives.cuda collectives.calls
    runtime.p2p runtime runtime.dpm runtime.rma runtime.io
    comm aio MPI._base MPI._datatype MPI._p2p MPI._coll MPI._comm MPI._rma MPI._io
    profiling MPI _interop . integrations integrations.jax integrations.pytest integrations.torch
    info dropin dropin.site dropin.site.without-flag dropin.mpiexec commands
"""
LAYERS = _LAYERS.split()
EXCEPTIONS = {
    "errors": "errors",
    "_interop": "_interop",
    "": ".",
    "cuda": ".",
    "core": ".",
    "bootstrap": ".",
    "run": "commands",
    "__main__": "commands",
}
# Packages that stand side by side, and the engine, which knows nothing of how a job starts
INDEPENDENT = [("MPI", "comm"), ("MPI", "aio"), ("aio", "comm"), ("core", "bootstrap")]


def module_of(path):
    """Its dotted name below ``ucomm``. A .pyx, its .pxd and its .pyi are one module."""
    return ".".join(
        part for part in path.relative_to(SOURCE).with_suffix("").parts if part != "__init__"
    )


PACKAGE_OF = {module_of(path): ".".join(path.parent.relative_to(SOURCE).parts) for path in FILES}


def imports_of(path):
    """The dotted names that a source file imports or cimports, anywhere in it."""
    if path.suffix in (".py", ".pyi"):
        statements = ast.walk(ast.parse(path.read_text()))
    else:
        pattern = r"^ *((?:from [\w.]+ )?c?import (?:\([^)]*\)|[\w., *]+))"
        found = re.findall(pattern, path.read_text(), re.MULTILINE)
        statements = [ast.parse(text.replace("cimport ", "import ")).body[0] for text in found]
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            assert statement.level == 0, f"{path} has a relative import"
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)


@pytest.fixture(scope="module")
def edges():
    """Each pair of modules of which the first imports the second, also lazily or for types."""
    found, suffixes = set(), set()
    for path in FILES:
        for name in imports_of(path):
            top, _, imported = name.partition(".")
            if top == "ucomm":
                while imported not in PACKAGE_OF:
                    imported = imported.rpartition(".")[0]
                found.add((module_of(path), imported))
                suffixes.add(path.suffix)
    assert suffixes == {".py", ".pyi", ".pyx", ".pxd"}
    return sorted(edge for edge in found if edge[0] != edge[1])


def layer_of(module):
    return EXCEPTIONS.get(module, PACKAGE_OF[module])


def test_each_package_has_a_layer():
    assert sorted({layer_of(module) for module in PACKAGE_OF}) == sorted(LAYERS)


def test_imports_point_only_down_the_layers(edges):
    height = {module: LAYERS.index(layer_of(module)) for module in PACKAGE_OF}
    assert [edge for edge in edges if height[edge[1]] > height[edge[0]]] == []


@pytest.mark.parametrize("pair", INDEPENDENT, ids="-".join)
def test_these_packages_do_not_import_each_other(edges, pair):
    assert [edge for edge in edges if {name.split(".")[0] for name in edge} == set(pair)] == []


def test_there_is_no_import_circle(edges):
    sorter = graphlib.TopologicalSorter()
    for module, imported in edges:
        sorter.add(module, imported)
    sorter.prepare()  # its CycleError names a circle


def test_no_package_has_too_many_modules():
    modules = defaultdict(set)
    for module, package in PACKAGE_OF.items():
        if module != package:
            modules[package].add(module)
    assert {name: len(each) for name, each in modules.items() if len(each) > MOST_MODULES} == {}


def test_nothing_imports_mpi4py():
    assert "mpi4py" not in {name.split(".")[0] for path in FILES for name in imports_of(path)}


def test_bootstrap_loads_only_the_standard_library(python):
    code = """
        import importlib, pkgutil, sys
        before = set(sys.modules)
        import ucomm.run, ucomm.bootstrap as package
        for module in pkgutil.walk_packages(package.__path__, "ucomm.bootstrap."):
            importlib.import_module(module.name)
        assert "ucomm.bootstrap.store.server" in sys.modules
        assert "libuc" not in open("/proc/self/maps").read()
        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    assert python(code).succeed() == "{'ucomm'}\n"
