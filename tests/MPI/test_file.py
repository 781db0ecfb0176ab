"""MPI.File: its views against NumPy, and what mpi4py's own suite does not look at."""

import contextlib
import os
import threading
import time

import numpy as np
import pytest
from support import file_views
from support.ranks import eventually, front, on_ranks


@contextlib.contextmanager
def failing(MPI, name, text=""):
    with pytest.raises(MPI.Exception, match=text or None) as caught:
        yield
    assert caught.value.Get_error_class() == getattr(MPI, f"ERR_{name}"), str(caught.value)


def create(comm, folder, mode="RDWR", **hints):
    MPI, comm = front(comm)
    amode = MPI.MODE_CREATE + sum(getattr(MPI, f"MODE_{each}") for each in mode.split())
    return MPI, MPI.File.Open(comm, folder / "file", amode, MPI.Info.Create(hints))


def set_columns(MPI, file, etype=None, datarep="native"):
    """Deal the file's items out to the ranks in turn."""
    etype = etype or MPI.INT
    column = etype.Create_subarray([file.group_size], [1], [file.group_rank]).Commit()
    file.Set_view(0, etype, column, datarep)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "place", [(1, "shm"), (2, "shm"), (3, "shm"), (3, "tcp"), (4, "shm", "abaa")], ids=str
)
def test_random_views_agree_with_numpy(job, tmp_path, place):
    def body(comm):
        for seed in range(1000 * comm.size, 1000 * comm.size + 100):
            file_views.run_case(*front(comm), seed, tmp_path, True)

    job(*place).run(body)


@on_ranks(3)
def test_overlapping_ranks_do_not_hide_a_gap(comm, folder):
    MPI, file = create(comm, folder, collective_buffering="true")
    file.Write_at_all(0, np.full(300, -1, "i"))
    # Together they write as many bytes as they span, but every third item is nobody's.
    file.Set_view(8 * (comm.rank == 2), MPI.INT, MPI.INT.Create_resized(0, 12).Commit())
    file.Write_all(np.full(100, 7, "i"))
    assert np.fromfile(folder / "file", "i").tolist() == [7, -1, 7] * 100
    file.Close()


@on_ranks(2, ["shm"])
def test_ranks_that_write_alone_leave_each_others_bytes(comm, folder):
    MPI, file = create(comm, folder, "WRONLY")
    set_columns(MPI, file, MPI.UINT8_T)
    for turn in range(20):  # each lengthens the file, within a page that the other is writing
        file.Write(np.full(30_001, 2 * turn + comm.rank, "u1"))
    file.Close()
    expected = np.repeat(np.arange(40).reshape(20, 2), 30_001, 0).ravel()
    assert np.array_equal(np.fromfile(folder / "file", "u1"), expected)


@on_ranks(2, ["shm"])
def test_far_apart_runs_take_no_time_for_what_lies_between(comm, folder):
    MPI, file = create(comm, folder, collective_buffering="true", cb_buffer_size="64")
    file.Set_view(8 * comm.rank, MPI.DOUBLE, MPI.DOUBLE.Create_resized(0, 1 << 33).Commit())
    x, back = np.arange(20.0) + comm.rank, np.zeros(20)
    file.Write_at_all(0, x)
    file.Read_at_all(0, back)
    assert back.tolist() == x.tolist() and file.size == (19 << 33) + 16
    assert file.Get_byte_offset(19) == (19 << 33) + 8 * comm.rank
    file.Set_size(0)
    file.Close()


@on_ranks(2, ["shm"])
def test_the_end_of_the_file(comm, folder):
    MPI, file = create(comm, folder)
    file.Write_at_all(0, np.arange(7, dtype="i"))
    set_columns(MPI, file)
    own, back, status = list(range(comm.rank, 7, 2)), np.full(6, -1, "i"), MPI.Status()
    file.Read(back, status)
    assert back.tolist() == [*own, -1, -1, -1][:6]
    assert status.Get_count(MPI.INT) == file.Get_position() == len(own)
    file.Read_all(back, status)
    assert status.Get_count() == 0 and file.Get_position() == len(own)
    file.Seek(-1, MPI.SEEK_END)
    assert file.Get_position() == len(own) - 1
    with failing(MPI, "ARG", "no view has the offset"):
        file.Seek(-9, MPI.SEEK_CUR)
    with failing(MPI, "ARG", "whence"):
        file.Seek(0, os.SEEK_END)
    file.Close()


@on_ranks(3)
def test_the_shared_pointer_gives_each_access_its_own_place(comm, folder):
    MPI, file = create(comm, folder)
    file.Set_view(0, MPI.INT)

    def write(thread):
        for turn in range(50):
            record = np.full(3, 1000 * comm.rank + 100 * thread + turn, "i")
            file.Iwrite_shared(record).Wait() if turn % 2 else file.Write_shared(record)

    other = threading.Thread(target=write, args=[1])
    other.start()
    write(0)
    other.join()
    file.Write_ordered(np.full(3 * comm.rank, -comm.rank, "i"))
    assert file.Get_position_shared() == 909
    *records, one, two, three = np.fromfile(folder / "file", "i").reshape(-1, 3).tolist()
    numbers = [1000 * r + 100 * t + n for r in range(3) for t in range(2) for n in range(50)]
    assert sorted(records) == [[number] * 3 for number in numbers]
    assert [one, two, three] == [[-1] * 3, [-2] * 3, [-2] * 3]
    file.Seek_shared(-9, MPI.SEEK_END)
    back = np.zeros(3, "i")
    file.Read_ordered(back)
    assert back.tolist() == [one, two, three][comm.rank]
    file.Close()
    assert os.listdir(folder) == ["file"]


@on_ranks(2)
def test_the_shared_pointer_works_while_rank_0_makes_no_call(comm, folder):
    _, file = create(comm, folder)
    if comm.rank:
        file.Write_shared(b"data")
    eventually(lambda: (folder / "file").read_bytes() == b"data")
    file.Close()


@on_ranks(3)
def test_atomic_accesses_are_seen_whole(comm, folder):
    MPI, file = create(comm, folder)
    file.Set_view(0, MPI.INT, MPI.INT.Create_resized(0, 3000).Commit())  # a system call for each
    file.Set_atomicity(True)
    file.Write_at_all(0, np.full(200, comm.rank, "i"))
    back = np.zeros(200, "i")
    for turn in range(30):
        file.Iwrite_at(0, np.full(200, 3 * turn + comm.rank, "i")).Wait()
        file.Read_at(0, back)
        assert len(set(back)) == 1
    file.Close()


@on_ranks(2)
def test_nonblocking_collectives_wait_for_nobody_and_keep_their_order(comm, folder):
    MPI, file = create(comm, folder, collective_buffering="true")
    set_columns(MPI, file)
    if comm.rank:
        comm.recv(0)
    requests = [file.Iwrite_all(np.full(100_000, turn, "i")) for turn in range(3)]
    if comm.rank == 0:
        file.Iwrite_at(300_000, np.full(100_000, 3, "i")).Wait()  # which is not held up by them
        assert not requests[0].Test()
        comm.send(None, 1)
    back, statuses = np.zeros(300_000, "i"), []
    file.Read_at_all(0, back)
    MPI.Request.Waitall(requests, statuses)
    assert np.array_equal(back, np.repeat(range(3), 100_000))
    assert [status.Get_count(MPI.INT) for status in statuses] == [100_000] * 3
    file.Close()


@pytest.mark.slow
def test_a_program_may_end_with_an_access_under_way(launch, tmp_path):
    code = f"""
        from ucomm import MPI
        file = MPI.File.Open(MPI.COMM_WORLD, "{tmp_path}/file", MPI.MODE_CREATE | MPI.MODE_WRONLY)
        time.sleep(0.2 * rank)
        file.Set_view(rank, MPI.BYTE, MPI.BYTE.Create_resized(0, 2).Commit())
        file.Iwrite_all(bytes([rank]) * 500_000)
        full = MPI.File.Open(MPI.COMM_SELF, "/dev/full", MPI.MODE_WRONLY)
        full.Iwrite(bytes(1 << 20))
        full.Iwrite(b"data")
        if rank == 0:
            try:
                full.Close()
            except MPI.Exception:
                print("told")
    """
    finished = launch(2, code).finish()
    assert finished.out == "told\n"
    warning = "never waited for has failed: [Errno 28] Iwrite: No space left on device"
    assert finished.err.count(warning) == len(finished.err.splitlines()) == 2, finished.err
    assert (tmp_path / "file").read_bytes() == b"\0\1" * 500_000


@on_ranks(2, ["shm"])
def test_external32(comm, folder):
    MPI, file = create(comm, folder, collective_buffering="true")
    set_columns(MPI, file, MPI.LONG, "external32")
    assert file.Get_type_extent(MPI.LONG.Create_vector(2, 1, 3)) == 16
    count = 600_000 if comm.rank else 10  # so only one rank needs a second batch
    x, back, status = np.arange(count) * 2 + comm.rank, np.zeros(count + 5, int), MPI.Status()
    file.Write_all(x)
    stored = np.fromfile(folder / "file", ">i4")
    assert stored[:20].tolist() == list(range(20)) and len(stored) == 1_200_000
    file.Read_at_all(0, back, status)
    assert np.array_equal(back[:count], x)
    assert status.Get_count(MPI.LONG) == (count if comm.rank else count + 5)
    with failing(MPI, "CONVERSION", "does not fit"):
        file.Write_at_all(0, np.array([comm.rank << 40]))

    records = np.array([(1, 2.5), (3, 4.5)], np.dtype("i2,f8", align=True))
    record = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.SHORT, MPI.DOUBLE]).Commit()
    file.Set_size(0)
    file.Set_view(datarep="external32")
    file.Write_ordered([records, record])
    assert np.fromfile(folder / "file", ">i2,>f8").tolist() == 2 * records.tolist()
    back = np.zeros_like(records)
    file.Read_at(10, [back, record])
    assert back.tolist() == records[::-1].tolist()
    file.Close()


@on_ranks(2, ["shm"])
def test_a_registered_representation(comm, folder):
    MPI, file = create(comm, folder)

    def write(userbuf, datatype, count, filebuf, position):
        values = np.frombuffer(userbuf, datatype.tocode())[position : position + count]
        if (values < 0).any():
            raise ArithmeticError
        np.frombuffer(filebuf, "f2", count)[:] = values

    def read(userbuf, datatype, count, filebuf, position):
        values = np.frombuffer(filebuf, "f2", count)
        np.frombuffer(userbuf, datatype.tocode())[position : position + count] = values

    name = f"halves in {folder.name}"
    MPI.Register_datarep(name, read, write, lambda datatype: 2)
    set_columns(MPI, file, MPI.DOUBLE, name)
    file.Write_all(np.arange(comm.rank, 10.0, 2))
    assert np.fromfile(folder / "file", "f2").tolist() == list(range(10))
    back = np.zeros(5)
    file.Iread_at(0, back).Wait()
    assert back.tolist() == list(range(comm.rank, 10, 2)) and file.Get_view()[3] == name
    with failing(MPI, "CONVERSION", "ArithmeticError"):
        file.Write_all(np.array([-1.0 * comm.rank]))
    with failing(MPI, "UNSUPPORTED_DATAREP"):
        file.Set_view(datarep="unknown")
    with failing(MPI, "NOT_SAME", "datarep"):
        file.Set_view(datarep=[name, "native"][comm.rank])
    file.Close()


@on_ranks(2, ["shm"])
def test_modes(comm, folder):
    MPI, world = front(comm)
    path = folder / "file"
    for amode in 0, 6, MPI.MODE_RDONLY | MPI.MODE_CREATE, MPI.MODE_RDWR | MPI.MODE_SEQUENTIAL, 520:
        with failing(MPI, "AMODE"):
            MPI.File.Open(world, path, amode)
    with failing(MPI, "NOT_SAME", "amodes"):
        MPI.File.Open(world, path, MPI.MODE_CREATE | [MPI.MODE_RDWR, MPI.MODE_WRONLY][comm.rank])
    _, file = create(comm, folder, "WRONLY EXCL", file_perm="600")
    assert path.stat().st_mode & 0o777 == 0o600
    file.Write_ordered(b"ab"[comm.rank :][:1])
    with failing(MPI, "ACCESS"):
        file.Read_at(0, bytearray(1))
    file.Close()
    with failing(MPI, "FILE_EXISTS"):
        create(comm, folder, "WRONLY EXCL")

    _, file = create(comm, folder, "WRONLY APPEND")
    assert file.Get_position() == file.Get_position_shared() == 2
    file.Close()
    _, file = create(comm, folder, "WRONLY APPEND SEQUENTIAL")
    with failing(MPI, "UNSUPPORTED_OPERATION"):
        file.Write(b"x")
    with failing(MPI, "ARG", "DISPLACEMENT_CURRENT"):
        file.Set_view(0)
    file.Write_ordered(b"c")
    file.Set_view(MPI.DISPLACEMENT_CURRENT)
    assert file.Get_view()[0] == 4
    file.Write_ordered(b"d")
    file.Close()
    assert path.read_bytes() == b"abccdd"

    file = MPI.File.Open(world, path, MPI.MODE_RDONLY | MPI.MODE_DELETE_ON_CLOSE)
    for write in lambda: file.Write_all(b"x"), lambda: file.Set_size(0):
        with failing(MPI, "READ_ONLY"):
            write()
    file.Set_view(0, MPI.BYTE, MPI.BYTE.Create_indexed([2, 2, 1], [1, 2, 0]).Commit())
    back = bytearray(5)
    file.Read_all(back)
    assert back == b"bccca"  # a view for reading may overlap itself
    copy = MPI.File(file)
    file.Close()
    assert not path.exists()
    with failing(MPI, "FILE", "closed"):
        copy.Get_size()
    with failing(MPI, "NO_SUCH_FILE"):
        MPI.File.Delete(path)


@on_ranks(2)
def test_one_ranks_mistake_raises_on_all_and_leaves_the_file_usable(comm, folder):
    MPI, file = create(comm, folder)
    last, x = comm.rank == 1, np.zeros(4, "i")
    backwards = MPI.INT.Create_indexed([1, 1], [1, 0]).Commit()
    for name, text, arguments in [
        ("ARG", "negative", (-1,)),
        ("TYPE", "Commit", (0, MPI.INT, MPI.INT.Create_contiguous(2))),
        ("TYPE", "whole number", (0, MPI.INT, MPI.SHORT)),
        ("TYPE", "backwards", (0, MPI.INT, backwards)),
    ]:
        with failing(MPI, name, text):
            file.Set_view(*arguments * last)
    file.Set_view(0, MPI.INT, MPI.INT.Create_contiguous(0 if last else 1).Commit())
    with failing(MPI, "ARG", "past the view"):
        file.Write_all(x)
    file.Read_all(x)
    file.Set_view(0, MPI.INT)
    with failing(MPI, "ARG", "negative" if last else r"negative \(on rank 1\)"):
        file.Write_at_all(-last, x)
    with failing(MPI, "ARG", "past the view"):
        file.Write_at_all(last << 62, x)
    with failing(MPI, "TYPE", "whole number"):
        file.Iwrite_all(b"odd" if last else x).Wait()
    with pytest.raises(TypeError, match="a buffer must be"):
        file.Write_ordered("text" if last else x)
    with failing(MPI, "NOT_SAME", "size"):
        file.Set_size(comm.rank)
    with pytest.raises(ValueError, match="ambiguous"):
        file.Set_atomicity(x if last else True)
    with failing(MPI, "NOT_SAME", "Sync"):
        file.Sync() if last else file.Read_all(x)
    with failing(MPI, "IO", "Read_all_begin has not"):
        file.Read_all_end(x)
    file.Write_at_all_begin(4 * comm.rank, x + comm.rank)
    with failing(MPI, "IO", "Write_at_all_end must"):
        file.Read_all_begin(x)
    file.Write_at_all_end(x)
    file.Close()
    assert np.fromfile(folder / "file", "i").tolist() == [0] * 4 + [1] * 4


@on_ranks(2, ["shm"])
def test_views_and_hints_are_reported(comm, folder):
    MPI, file = create(comm, folder, cb_nodes="many", cb_buffer_size=str(4096 << comm.rank), a="b")
    assert dict(file.info) == {
        "filename": str(folder / "file"),
        "cb_nodes": "2",
        "cb_buffer_size": "4096",
        "collective_buffering": "automatic",
        "a": "b",
    }
    filetype = MPI.INT.Create_vector(2, 1, 3).Commit()
    file.Set_view(5, MPI.INT, filetype, info=MPI.Info.Create({"cb_nodes": "1"}))
    filetype.Free()
    for _ in range(2):
        disp, etype, filetype, datarep = file.Get_view()
        assert (disp, etype, filetype.extent, datarep) == (5, MPI.INT, 16, "native")
        filetype.Free()
    assert [file.Get_byte_offset(each) for each in range(4)] == [5, 17, 21, 33]
    assert file.info["cb_nodes"] == "1" and MPI.File.f2py(file.py2f()) == file
    file.Close()


@on_ranks(2, ["shm"])
def test_error_handlers(comm, folder):
    MPI, world = front(comm)
    seen = []
    MPI.FILE_NULL.Set_errhandler(MPI.File.Create_errhandler(lambda *each: seen.append(each)))
    try:
        with failing(MPI, "NO_SUCH_FILE"):
            MPI.File.Open(world, folder / "missing")
        file = MPI.File.Open(world, "/dev/full", MPI.MODE_WRONLY)
    finally:
        MPI.FILE_NULL.Set_errhandler(MPI.ERRORS_RETURN)
    request = file.Iwrite(b"data")
    for wait in request.Get_status, request.Wait:
        with failing(MPI, "NO_SPACE", "/dev/full"):
            wait()
    assert seen == [(MPI.FILE_NULL, MPI.ERR_NO_SUCH_FILE), (file, MPI.ERR_NO_SPACE)]
    if comm.rank:
        file.Iwrite(bytes(1 << 20)).Free()
    with failing(MPI, "NO_SPACE"):  # or nobody would hear of it
        file.Close()
    assert not file


@on_ranks(2, ["shm"])
def test_files_leave_nothing_open(comm, folder):
    def held():
        comm.barrier()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")) + sum("rw-s" in line for line in maps)

    def use(count):
        for turn in range(count):
            _, file = create(comm, folder)
            file.Iwrite_all(b"data").Wait()
            if turn % 2:  # the others are dropped
                file.Close()
        time.sleep(0.1)

    use(2)
    before = held()
    use(40)
    assert comm.allreduce(held() - before, "max") < 10
