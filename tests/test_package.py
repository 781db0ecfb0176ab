"""The package's public names, its layers and its dependencies."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

import ucomm
from ucomm import run

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src"
SOURCE_FILES = sorted(
    path for path in SOURCE.rglob("*") if path.suffix in (".py", ".pyi", ".pyx", ".pxd")
)
LAYERS = ["core", "bootstrap", "collectives", "comm", "aio", "MPI", "integrations", "info"]

NAMES = """
    ANY BufferRegion Cart ClosedError Comm ConfigError DeadlockError Error Graph Group
    MismatchError RankFailedError Request Status TimeoutError TransportError Window
    alloc init spawn wait_all wait_any world
"""


def with_twins(names):
    return " ".join(f"{name} i{name}" for name in names.split())


COMM = """
    rank size local_rank group probe free abort window allocate_window dynamic_window
    algorithms set_algorithm counters synchronize
""" + with_twins("""
    send recv sendrecv barrier bcast allreduce reduce scan exscan reduce_scatter allgather gather
    allgatherv gatherv scatter scatterv alltoall alltoallv alltoallw dup split
    split_by_host create cart graph shrink
""")
GRAPH = f"{COMM} sources destinations " + with_twins("""
    neighbor_allgather neighbor_allgatherv neighbor_alltoall neighbor_alltoallv neighbor_alltoallw
""")
ATTRIBUTES = {
    ucomm.Comm: COMM,
    ucomm.Graph: GRAPH,
    ucomm.Cart: f"{GRAPH} dims periods coords shift sub isub halo_exchange ihalo_exchange",
    ucomm.Window: """
        array base size itemsize nbytes flavor group is_direct shared_array attach detach free
        flush fence lock unlock lock_all unlock_all post start complete wait
    """
    + with_twins("put get accumulate get_accumulate fetch_and_op compare_and_swap"),
    ucomm.BufferRegion: """
        alloc_host alloc_cuda free_host free_cuda populate_ptr populate_cuda_ptr
        is_cuda shape dtype nbytes ptr
    """,
    ucomm.core.MemoryHandle: "nbytes pack close",
    ucomm.core.RemoteKey: "nbytes " + with_twins("put get"),
    ucomm.Request: "wait test cancel",
    ucomm.Group: "size rank union intersection difference include exclude translate compare",
    ucomm.Status: "source tag nbytes",
    ucomm.bootstrap.Store: "serve set get add compare_and_set delete barrier close",
}


def test_the_public_names_are_these():
    assert sorted(ucomm.__all__) == sorted(NAMES.split())
    assert dir(ucomm) == sorted(
        [*NAMES.split(), *["__version__", "MPI", "aio", "bootstrap", "core", "cuda"]]
    )
    assert ucomm.core.__all__ == ["MemoryHandle", "RemoteKey"]
    assert ucomm.bootstrap.__all__ == ["Store"]
    assert ucomm.cuda.__all__ == ["available"]


@pytest.mark.parametrize("kind", ATTRIBUTES, ids=lambda kind: kind.__name__)
def test_the_public_attributes_are_these(kind):
    public = {name for name in dir(kind) if not name.startswith("_")}
    assert public == set(ATTRIBUTES[kind].split())


def test_the_launchers_flags_are_these_and_documented(capsys):
    assert run.main(["--help"]) == 0
    options = capsys.readouterr().out.partition("options:")[2]
    flags = re.findall(r"(?<= )--?[a-z0-9-]+", options)
    assert " ".join(dict.fromkeys(flags)) == (
        "-n --label --bind --grace --gpus --keep-going --mpi4py --env --stats --trace -h --help "
        "--hosts --hostfile --ssh --python --nnodes --node-rank --store --interface"
    )
    page = (ROOT / "docs" / "launching.md").read_text()
    assert [flag for flag in flags if f"`{flag}" not in page] == []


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


def height(parts):
    return LAYERS.index(parts[1]) if parts[1:] and parts[1] in LAYERS else len(LAYERS)


def test_imports_point_only_down_the_layers():
    folders = {path.relative_to(SOURCE).parent.parts[1:2] for path in SOURCE_FILES}
    assert folders == {(), ("dropin",), *zip(LAYERS)}
    edges = [
        (path.relative_to(SOURCE), name)
        for path in SOURCE_FILES
        for name in imports_of(path)
        if name.split(".")[0] == "ucomm"
    ]
    assert {".py", ".pyx", ".pxd"} <= {path.suffix for path, _ in edges}
    assert [edge for edge in edges if height(edge[1].split(".")) > height(edge[0].parts)] == []


def test_bootstrap_loads_only_the_standard_library(python):
    code = """
        import importlib, pkgutil, sys
        before = set(sys.modules)
        import ucomm.run, ucomm.bootstrap as package
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"ucomm.bootstrap.{module.name}")
        assert "ucomm.bootstrap.store.server" in sys.modules
        assert "libuc" not in open("/proc/self/maps").read()
        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    assert python(code).succeed() == "{'ucomm'}\n"


def test_mpi4py_is_no_runtime_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    assert required == {"numpy", "cloudpickle", "libucx-cu12"}
    assert "mpi4py" not in {name.split(".")[0] for f in SOURCE_FILES for name in imports_of(f)}
