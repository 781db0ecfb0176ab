"""The package's public names and its dependencies."""

import re
import tomllib
from pathlib import Path

import pytest

import ucomm
from ucomm import run

ROOT = Path(__file__).parent.parent

NAMES = """
    ANY BufferRegion Cart ClosedError Comm ConfigError DeadlockError Error Graph Group
    MismatchError RankFailedError Request Status TimeoutError TransportError Window
    alloc init spawn wait_all wait_any world
"""


def with_twins(names):
    return " ".join(f"{name} i{name}" for name in names.split())


COMM = """
    rank size local_rank group probe free abort window allocate_window dynamic_window
    algorithms set_algorithm counters synchronize save load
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
        "-n -np --label --bind --grace --gpus --keep-going --mpi4py --env --stats --trace -h "
        "--help --hosts --hostfile --ssh --python --nnodes --node-rank --store --interface"
    )
    page = (ROOT / "docs" / "launching.md").read_text()
    assert [flag for flag in flags if f"`{flag}" not in page] == []


def test_mpi4py_is_no_runtime_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    assert required == {"numpy", "cloudpickle", "libucx-cu12"}
