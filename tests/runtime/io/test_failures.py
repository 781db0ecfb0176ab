"""Full disks, paths that ranks do not share, kills and interrupts, for both APIs."""

import errno
import os
import signal
import textwrap
import time

import numpy as np
import pytest
from support.jobs import TESTS
from support.networks import require_namespaces
from support.ranks import eventually, front, interrupted, on_ranks
from support.short_jobs import JOIN

import ucomm

TOOLS = f"""{JOIN}
import errno, pytest
from ucomm import MPI
CREATE = MPI.MODE_CREATE | MPI.MODE_RDWR
def failing(code, text=None):
    return pytest.raises(MPI.Exception, match=text, check=lambda error: error.error_class == code)
def open_columns(path):
    file = MPI.File.Open(MPI.COMM_WORLD, path, CREATE)
    file.Set_view(8 * rank, MPI.DOUBLE, MPI.DOUBLE.Create_resized(0, 8 * size).Commit())
    return file
"""


def on_tmpfs(folder, size, kind="tmpfs"):
    """The start of a command that alone sees a new file system at a folder."""
    require_namespaces()
    script = f'mount -t {kind} -o size={size} {kind} "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]


@pytest.mark.slow
def test_a_full_disk(launch, tmp_path):
    code = """
        os.chdir(os.environ["FOLDER"])
        large = np.ones(100_000)
        comm.save("old.npy", np.arange(3))
        only_last = np.ones(rank // 2 << 18)
        for part, indices in (large, None), (large, np.s_[rank::3]), (only_last, None):
            with pytest.raises(OSError, match="No space left.*old.npy") as caught:
                comm.save("old.npy", part, indices=indices)
            assert caught.value.errno == errno.ENOSPC
            comm.barrier()
            assert os.listdir() == ["old.npy"] and comm.load("old.npy").tolist() == [0, 1, 2]

        file = open_columns("columns")
        for write in [
            file.Write_at_all,
            file.Write_at,  # by a mapping, where a store of the program's own would be a SIGBUS
            lambda *arguments: file.Iwrite_at_all(*arguments).Wait(),
            lambda *arguments: file.Iwrite_at(*arguments).Wait(),
            lambda _, x: file.Write_ordered(x),
            lambda *_: file.Preallocate(1 << 21),
        ]:
            with failing(MPI.ERR_NO_SPACE, "columns"):
                write(0, large)
            file.Set_size(0)
        file.Set_view()
        with failing(MPI.ERR_NO_SPACE, None if rank == 2 else "on rank 2"):
            file.Write_at_all(0, bytes((rank == 2) << 21))
        file.Set_size(0)
        file.Write_ordered(b"fits")
        file.Close()
    """
    program, before = TOOLS + textwrap.dedent(code), on_tmpfs(tmp_path, "1m")
    launch(3, program, before=before, env={"FOLDER": str(tmp_path)}).succeed()


@pytest.mark.slow
def test_a_folder_that_one_rank_has_to_itself(launch, tmp_path):
    code = f"""
        if rank == 1:  # before any thread starts
            import ctypes
            assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "{tmp_path}"], check=True)
        os.chdir("{tmp_path}")
    """
    checks = """
        with pytest.raises(FileNotFoundError, match="does not lead to it"):
            comm.save("new.npy", np.ones(3))
        with failing(MPI.ERR_NO_SUCH_FILE, "does not lead to it"):
            MPI.File.Open(MPI.COMM_WORLD, "new", CREATE)
        comm.barrier()
        assert os.listdir() == []
        comm.barrier()

        if rank == 0:
            np.save("copy.npy", np.arange(3))
        with pytest.raises(FileNotFoundError, match="copy.npy" if rank == 1 else "on rank 1"):
            comm.barrier()
            comm.load("copy.npy")
        for length, amode in (4, MPI.MODE_RDONLY), (3, CREATE):
            if rank == 1:
                np.save("copy.npy", np.arange(length))
            with failing(MPI.ERR_NOT_SAME, "different files on ranks 0 and 1"):
                MPI.File.Open(MPI.COMM_WORLD, "copy.npy", amode)
        assert comm.load("copy.npy").tolist() == [rank]
    """
    program = textwrap.dedent(code) + TOOLS + textwrap.dedent(checks)
    launch(3, program, before=on_tmpfs(tmp_path, "1m")).succeed()


@on_ranks(2, ["shm"])
def test_paths_that_lead_to_no_file(comm, folder):
    MPI, world = front(comm)
    if comm.rank == 0:
        os.mkfifo(folder / "pipe")
    comm.barrier()
    for name, code, mpi_class in [
        ("missing/file", errno.ENOENT, MPI.ERR_NO_SUCH_FILE),
        ("pipe/file", errno.ENOTDIR, MPI.ERR_BAD_FILE),
        (".", errno.EISDIR, MPI.ERR_BAD_FILE),
        ("pipe", None, MPI.ERR_BAD_FILE),
    ]:
        for call in lambda path: comm.save(path, np.ones(1)), comm.load:
            with pytest.raises(OSError) as caught:
                call(folder / name)
            assert caught.value.filename == str(folder / name) and code in (
                None,
                caught.value.errno,
            )
        for amode in MPI.MODE_RDONLY, MPI.MODE_WRONLY | MPI.MODE_CREATE:
            with pytest.raises(MPI.Exception) as caught:
                MPI.File.Open(world, folder / name, amode)
            assert caught.value.Get_error_class() == mpi_class
    with pytest.raises(IsADirectoryError, match="names a folder"):
        comm.save(f"{folder}/missing/", np.ones(1))
    assert os.listdir(folder) == ["pipe"]


# The kernel kills a process that writes past its limit, and so in the midst of a write.
DIE_AT = """
import resource
def die_at(nbytes):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("api", ["save", "MPI"])
def test_a_rank_that_dies_in_mid_write(launch, tmp_path, transport, victim, api):
    code = f"""
        os.chdir("{tmp_path}")
        comm.save("old.npy", np.arange(3))
        x, file = np.ones(1 << 19), open_columns("columns")
        if rank == {victim}:
            die_at((4 * rank + 2) << 20)
        with pytest.raises(ucomm.RankFailedError) as caught:
            if "{api}" == "save":
                comm.save("old.npy", x, indices=np.s_[rank::3])
            else:
                file.Write_all(x)
        assert caught.value.ranks == ({victim},)
        with failing(MPI.ERR_PROC_FAILED):
            file.Close()
        assert not file
        print(comm.shrink().load("old.npy", indices=...).tolist())
    """
    program = TOOLS + DIE_AT + textwrap.dedent(code)
    finished = launch(3, program, "--keep-going", env=transport).finish()
    assert finished.out.splitlines() == [str([0, 1, 2] * 3)] * 2, finished.err
    assert sorted(os.listdir(tmp_path)) == ["columns", "old.npy"]


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(launch, tmp_path):
    path = tmp_path / "state.npy"
    code = f"""{JOIN}
for step in range(int(os.environ["STEPS"])):
    comm.save("{path}", np.full(200_000, step))
    if step == 0 and rank == 0:
        print(*comm.gather(os.getpid()), flush=True)
    elif step == 0:
        comm.gather(os.getpid())
"""
    for pause in np.random.default_rng(0).uniform(0, 0.05, 6):
        job = launch(2, code, env={"STEPS": "100000"})
        ranks = job.read_until(b"\n").split()
        time.sleep(pause)
        for pid in ranks:
            os.kill(int(pid), signal.SIGSTOP)  # or the first one's end would be the other's
        for pid in ranks:
            os.kill(int(pid), signal.SIGKILL)
        job.finish()
        found = np.load(path)
        assert found.shape == (400_000,) and (found == found[0]).all()
        assert len(list(tmp_path.glob(".*/*"))) <= 1
    launch(2, code, env={"STEPS": "1"}).succeed()
    assert os.listdir(tmp_path) == ["state.npy"]


@on_ranks(2, ["shm"])
def test_a_rank_that_gives_up_ends_the_call_on_the_other(comm, folder):
    for giving_up, timeout in (interrupted(), None), (pytest.raises(ucomm.TimeoutError), 0.01):
        own, flag = comm.dup(), folder / f"flag {timeout}"
        own.barrier()
        if comm.rank == 0:
            with giving_up as caught:
                own.save(folder / "file.npy", np.ones(3), timeout=timeout)
            assert caught.value.request is None
            flag.touch()
        else:
            eventually(flag.exists)
            with pytest.raises(ucomm.ClosedError):
                own.save(folder / "file.npy", np.ones(3))
    assert not list(folder.glob("*file*"))


@on_ranks(2, ["shm"])
def test_an_interrupt_ends_the_call_on_the_other_rank_after_an_earlier_error(comm):
    MPI, world = front(comm)
    file = MPI.File.Open(world, os.devnull, MPI.MODE_WRONLY)
    with pytest.raises(MPI.Exception, match="negative"):
        file.Write_at_all(-1, b"x")
    if comm.rank == 0:
        again = MPI.BYTE.Create_contiguous(1 << 20).Create_resized(0, 0).Commit()
        with interrupted():
            file.Write_all([bytes(1 << 20), 1 << 30, again])
    else:
        with pytest.raises(ucomm.ClosedError):
            file.Write_all(b"")
    comm.barrier()


@pytest.mark.slow
def test_a_file_system_that_is_not_known_to_be_local(launch, tmp_path):
    """It stands in for a network's: nothing is mapped, and short runs are always gathered."""
    code = f"""
        from support import file_views
        for seed in range(60):
            file_views.run_case(MPI, MPI.COMM_WORLD, seed, "{tmp_path}", True)
        file = open_columns("{tmp_path}/columns")
        assert file.info["cb_buffer_size"] == str(4 << 20)
        file.Close()
    """
    before = on_tmpfs(tmp_path, "1m", "ramfs")
    launch(
        3, TOOLS + textwrap.dedent(code), before=before, env={"PYTHONPATH": str(TESTS)}
    ).succeed()


@on_ranks(2, ["shm"])
def test_a_file_that_shrinks_during_a_collective_read(comm, folder):
    MPI, world = front(comm)
    file = MPI.File.Open(world, folder / "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Set_view(8 * comm.rank, MPI.DOUBLE, MPI.DOUBLE.Create_resized(0, 16).Commit())
    file.Write_all(np.ones(200_000))
    back, votes = np.zeros(200_000), file._state.file.ranks.team.calls
    before = sum(votes().values())
    if comm.rank:
        comm.recv(0)
    request = file.Iread_at_all(0, back)
    if comm.rank == 0:
        eventually(lambda: sum(votes().values()) > before)  # it has seen the whole file
        os.truncate(folder / "file", 1000)
        comm.send(None, 1)
    with pytest.raises(MPI.Exception, match="became shorter"):
        request.Wait()
    assert not back.any()
    file.Close()


@on_ranks(2, ["shm"])
def test_short_runs_are_gathered_into_few_writes(comm, folder):
    def writes():
        with open("/proc/self/io") as counters:
            return next(int(line.split()[1]) for line in counters if "syscw" in line)

    MPI, world = front(comm)
    file = MPI.File.Open(world, folder / "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Set_view(
        4096 * comm.rank,
        MPI.BYTE,
        MPI.BYTE.Create_contiguous(4096).Create_resized(0, 8192).Commit(),
    )
    before = writes()
    file.Write_all(bytes(4 << 20))
    assert 16 <= writes() - before < 200  # 16 windows and a few wake-ups, for its 1024 runs
    file.Close()


@pytest.mark.slow
@pytest.mark.unsanitized
def test_memory_does_not_grow_with_the_file(launch, tmp_path):
    code = f"""
        def peak():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

        os.chdir("{tmp_path}")
        cart, memory = comm.cart((1, 2)), np.ones((8 << 20, 2))
        for rows in 1 << 19, len(memory):
            before, part = peak(), memory[:rows, :1]
            spaced = [memory, rows, MPI.DOUBLE.Create_resized(0, 16).Commit()]
            cart.save("tiles.npy", part.view(">f8"))
            cart.load("tiles.npy", out=part)
            file = open_columns("columns")
            for call in file.Write_at_all, file.Read_at_all, file.Write_at, file.Read_at:
                call(0, spaced)
            file.Set_view(*file.Get_view()[:3], "external32")
            file.Write_all(spaced)
            file.Close()
        assert peak() - before < 16 << 20, peak() - before  # of a part's 64 MiB
    """
    launch(2, TOOLS + textwrap.dedent(code)).succeed()
