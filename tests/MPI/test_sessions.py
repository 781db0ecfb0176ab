"""Sessions, communicators from groups, splits by resource, and MPI 4's hints."""

import os

import numpy as np
import pytest
from support.mpi_objects import refused
from support.ranks import front, on_ranks

import ucomm
from ucomm.bootstrap.launcher import cpu_binding

HARDWARE = "mpi_hw_resource_type"


def test_a_program_needs_no_init_and_may_begin_again(launch):
    code = """
        os.environ["MPI4PY_RC_INITIALIZE"] = "0"
        from concurrent.futures import ThreadPoolExecutor
        from ucomm import MPI
        later = {"_session", "_p2p.partitioned", "_comm.resources"}
        assert later.isdisjoint(name.removeprefix("ucomm.MPI.") for name in sys.modules)

        def library(name):
            session = MPI.Session.Init()
            group = MPI.Group.Create_from_session_pset(session, "mpi://WORLD")
            comm = MPI.Intracomm.Create_from_group(group, name)
            session.Iflush_buffer().Wait()
            names = comm.allgather(name)
            comm.Disconnect()
            session.Finalize()
            return names

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(library, "ab")) == [["a", "a"], ["b", "b"]]
        assert not MPI.Is_initialized()
        MPI.Init()
        MPI.COMM_WORLD.Revoke()
        MPI.Finalize()
        print(*library("c"))
    """
    assert launch(2, code).succeed() == "c c\n" * 2


@on_ranks(1, ["shm"])
def test_a_sessions_errors_go_to_its_handler(native):
    MPI, comm = front(native)
    seen = []
    handler = MPI.Session.Create_errhandler(lambda handle, code: seen.append(code))
    session = MPI.Session.Init(errhandler=handler)
    copy = MPI.Session(session)
    refused(MPI, MPI.ERR_ARG, "only mpi://WORLD, mpi://SELF", session.Create_group, "mpi://ALL")
    session.Attach_buffer(memory := bytearray(9))
    refused(MPI, MPI.ERR_BUFFER, "attached already", session.Attach_buffer, None)
    assert session.Detach_buffer() is memory
    session.free()
    refused(MPI, MPI.ERR_SESSION, "has been finalized", copy.Get_num_psets)
    assert seen == [MPI.ERR_ARG, MPI.ERR_BUFFER, MPI.ERR_SESSION] and not session
    with pytest.raises(TypeError, match=r"expected MPI\.Session, not Intracomm"):
        MPI.Group.Create_from_session_pset(comm, "mpi://SELF")


@on_ranks(2, ["shm"])
def test_hints(native):
    MPI, comm = front(native)
    kinds = "mpi_memory_alloc_kinds"
    session = MPI.Session.Init(MPI.Info.Create({kinds: "rocm,cuda:device"}))
    assert dict(session.Get_info()) == {
        kinds: "cuda:device,mpi,system,cuda",
        "thread_level": "MPI_THREAD_MULTIPLE",
    }
    hinted = comm.Dup(MPI.Info.Create({"mpi_assert_no_any_tag": "true"}))
    assert len(hinted.info) == 2 and dict(hinted.Dup().info) == {kinds: "mpi,system,cuda"}
    aligned = MPI.Info.Create({"mpi_minimum_memory_alignment": "2048"})
    for allocate in MPI.Win.Allocate, MPI.Win.Allocate_shared:
        window = allocate(24, 1, aligned, comm)
        adjoins = comm.rank and window.flavor == MPI.WIN_FLAVOR_SHARED
        assert window.tomemory().address % 2048 == 24 * adjoins and "cuda" in window.info[kinds]
        window.Free()
        window = allocate(24, 1, MPI.Info.Create({"mpi_minimum_memory_alignment": "101"}), comm)
        assert window.tomemory().address % 8 == 0
        window.Free()
    assert MPI.Get_version() == (4, 1) and MPI.Compute_dims(1, 0) == []


@on_ranks(3)
def test_groups_make_communicators_unless_their_members_disagree(native):
    MPI, comm = front(native)
    everyone, rank, seen = comm.group, comm.rank, []
    handler = MPI.Comm.Create_errhandler(lambda handle, code: seen.append(code))
    one, two = MPI.Intracomm.Create_from_group, MPI.Intercomm.Create_from_groups

    def sides(first, second):
        local, remote = (first, second) if rank in first else (second, first)
        return everyone.Incl(local), 0, everyone.Incl(remote), 0

    reordered = everyone.Incl([0, 2, 1]) if rank == 2 else everyone
    refused(MPI, MPI.ERR_NOT_SAME, "ranks 0 and 2", one, reordered, "a", MPI.INFO_NULL, handler)
    refused(MPI, MPI.ERR_NOT_SAME, "different groups", two, *sides([0], [2, 1] if rank else [1, 2]))
    refused(MPI, MPI.ERR_ARG, "256 bytes", one, everyone, "é" * 129)
    refused(MPI, MPI.ERR_RANK, "no rank 3", two, everyone, 3, everyone, 0)
    refused(MPI, MPI.ERR_GROUP, "disjoint", two, everyone, 0, everyone, 0)
    assert not one(MPI.GROUP_EMPTY) and not two(everyone, 0, MPI.GROUP_EMPTY, 0)
    across = two(*sides([1], [2, 0]), "b", MPI.Info.Create({"key": "value"}), handler)
    assert across.allgather(rank) == ([2, 0] if rank == 1 else [1]) and "key" in across.info
    refused(MPI, MPI.ERR_RANK, "dest is 2", across.Send, np.zeros(1), 2)
    assert seen == [MPI.ERR_NOT_SAME, MPI.ERR_RANK]


@pytest.mark.slow
@on_ranks(2, ["shm"])
def test_different_string_tags_are_a_deadlock(native):
    MPI, comm = front(native)
    with pytest.raises(ucomm.DeadlockError, match="Create_from_group tag 1"):
        MPI.Intracomm.Create_from_group(comm.group, f"tag {comm.rank}")


@pytest.mark.slow
def test_all_members_hear_of_a_dead_one_and_the_rest_can_go_on(by_hand):
    code = """
        from ucomm import MPI
        everyone = MPI.Session.Init().Create_group("mpi://WORLD")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            MPI.Intracomm.Create_from_group(everyone)
        except MPI.Exception as error:
            print(MPI.Intracomm.Create_from_group(everyone.Excl(error.ranks)).allgather(rank))
    """
    assert [process.succeed() for process in by_hand(3, code)[::2]] == ["[0, 2]\n"] * 2


def members(comm):
    return comm.allgather(comm.Get_group().Translate_ranks()[comm.rank]) if comm else None


def describe_cpus(folder):
    """Two packages, each with two cores of two threads, one L2 for each core, and no L3."""
    for cpu in range(8):
        core, package = f"{cpu & ~1}-{cpu | 1}", str(cpu // 4)
        files = {
            "topology/physical_package_id": package,
            "topology/thread_siblings_list": core,
            "node0/cpulist": "0-7",
            "cache/index0/level": "1",
            "cache/index0/type": "Instruction",
            "cache/index0/shared_cpu_list": core,
            "cache/index1/level": "2",
            "cache/index1/type": "Unified",
            "cache/index1/shared_cpu_list": core,
        }
        for name, text in files.items():
            path = folder / f"cpu{cpu}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")


def split_a_described_machine(native, folder):
    MPI, comm = front(native)
    rank = comm.rank

    def by(kind, key=HARDWARE, split_type=MPI.COMM_TYPE_RESOURCE_GUIDED):
        return members(comm.Split_type(split_type, -rank, MPI.Info.Create({key: kind})))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_binding, "_CPU_FOLDER", f"{folder}/cpu")
        patch.setattr(os, "sched_getaffinity", lambda _: [{0}, {1}, {4, 6}, {0}][rank])
        on_host = [3] if rank == 3 else [2, 1, 0]
        assert by("mpi_shared_memory") == by("hwloc://NUMANode") == on_host
        assert by("socket", split_type=MPI.COMM_TYPE_HW_GUIDED) == [[1, 0], [1, 0], [2], [3]][rank]
        assert by("hwloc://Core") == by("l2cache") == [[1, 0], [1, 0], None, [3]][rank]
        assert by("L3Cache") is by("L1Cache") is by("app://ocean", "mpi_pset_name") is None
        sets = [
            by(name, "mpi_pset_name") for name in ("mpi://WORLD", "mpi://self", "mpix://SHARED")
        ]
        assert sets == [[3, 2, 1, 0], [rank], on_host]
        known = ["Machine", "Package", "NUMANode", "L2Cache", "Core", "PU"]
        assert MPI.Get_hw_resource_info().items() == [
            (f"hwloc://{kind}", "false" if rank == 2 and kind in known[3:] else "true")
            for kind in known
        ]
        steps, info, part = [], MPI.Info.Create(), comm
        while part := part.Split_type(MPI.COMM_TYPE_HW_UNGUIDED, 0, info):
            assert part.info[HARDWARE] == info[HARDWARE]
            steps.append((info[HARDWARE].removeprefix("hwloc://"), part.size))
        first = [("Machine", 3), ("Package", 2), ("PU", 1)]
        assert steps == [first, first, [first[0], ("Package", 1)], [("Machine", 1)]][rank]
        refused(MPI, MPI.ERR_NOT_SAME, "0 by Core, rank 3 by PU", by, "pu" if rank else "core")


def test_the_launcher_finds_caches_by_their_levels_too(tmp_path, monkeypatch):
    describe_cpus(tmp_path)
    monkeypatch.setattr(cpu_binding, "_CPU_FOLDER", f"{tmp_path}/cpu")
    cores = [[0, 1], [2, 3]]
    assert cpu_binding.group_cpus(cores, "l2cache") == cores


@pytest.mark.slow
def test_splits_follow_the_hardware_that_linux_describes(job, tmp_path):
    describe_cpus(tmp_path)
    job(4, "tcp", [0, 0, 0, 1]).run(split_a_described_machine, tmp_path)


@on_ranks(2, ["shm"])
def test_splits_follow_this_machines_binding(native):
    MPI, comm = front(native)
    allowed = os.sched_getaffinity(0)
    cpus = comm.allgather(sorted(allowed)[-comm.rank])
    os.sched_setaffinity(0, [cpus[comm.rank]])
    try:
        assert set(MPI.Get_hw_resource_info().values()) == {"true"}
        made = comm.Split_type(MPI.COMM_TYPE_HW_GUIDED, 0, MPI.Info.Create({HARDWARE: "hwthread"}))
    finally:
        os.sched_setaffinity(0, allowed)
    assert made.size == cpus.count(cpus[comm.rank])
