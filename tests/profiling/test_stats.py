"""The table of --stats."""

import re
import signal
from pathlib import Path

import pytest
from support.profiles import calls, events, report_of, waited_for
from support.short_jobs import JOIN

PAGE = Path(__file__).parents[2] / "docs" / "profiling.md"

# The late rank sleeps only once the waiting one is inside its next call, however busy the machine.
LATE = """
def be_late(late, waiting):
    import threading
    from ucomm.profiling.wrappers import active_calls
    def tell():
        while not active_calls:
            time.sleep(0.001)
        connect().set(f"late {late}", b"")
    if rank == waiting:
        threading.Thread(target=tell).start()
    if rank == late:
        connect().get(f"late {late}")
        time.sleep(0.2)
"""


@pytest.mark.lengthy
def test_calls_bytes_and_algorithms_are_counted_and_the_late_rank_is_named(launch):
    code = """
comm.set_algorithm("allreduce", "ring")
comm.set_algorithm("bcast", "binomial")
x = np.ones(128)
for _ in range(4):
    comm.allreduce(x, out=x)
try:
    comm.allreduce(x, op="no such op")  # never becomes a collective
except ValueError:
    pass
comm.bcast({"a": x, "b": [x]} if rank == 0 else None)
ucomm.wait_all(iter([comm.irecv(), comm.isend(x[:2], (rank + 1) % 3)]))
pair = comm.split(rank > 0)
pair.barrier()
request = None if rank == 2 else pair.iallgather(1)
be_late(2, waiting=1)
(request or pair.iallgather(1)).wait()
be_late(1, waiting=0)
comm.send(x, 0) if rank == 1 else comm.recv() if rank == 0 else None
"""
    report = report_of(launch(3, JOIN + LATE + code, "--stats"))
    rows = calls(report)
    assert re.search(r"^allreduce +ring +12 +12.0 KiB ", report, re.MULTILINE)
    assert rows["bcast"] == ("binomial", "3", "6.00 KiB")
    assert rows["isend"] == rows["irecv"] == ("-", "3", "48 B")
    assert rows["send"] == rows["recv"] == ("-", "1", "1.00 KiB")
    assert rows["wait_all (irecv, isend)"][1] == rows["wait (iallgather)"][1] == "3"
    assert rows["split"][1] == "3" and "allgather" not in rows
    waited = waited_for(report)
    assert waited[2][0] >= 0.2 and waited[1][1] >= 0.2, report


@pytest.mark.lengthy
def test_an_mpi4py_program_is_counted_by_its_datatypes(launch):
    code = """
import numpy as np
from mpi4py import MPI
comm, other = MPI.COMM_WORLD, 1 - rank
x, y = np.ones(100), np.empty(100)
comm.Bcast([x, 10, MPI.DOUBLE])
comm.Alltoallv([x, [3, 3]], [y, [3, 3]])
MPI.Request.Waitall([comm.Isend(x[:5], other), comm.Irecv(y)])
comm.Send(x[:4], other)
comm.Mprobe().Recv(y)
again = comm.Allreduce_init(x[:6], y[:6])
for _ in range(3):
    again.Start()
    again.Wait()
parts = [comm.Psend_init([x, 3, MPI.DOUBLE], 2, other), comm.Precv_init(y[:6], 1, other)]
MPI.Prequest.Startall(parts), parts[0].Pready_range(0, 1), MPI.Request.Waitall(parts)
window = MPI.Win.Allocate(80, comm=comm)
window.Fence(), window.Put(x[:2], other), window.Fence(), window.Free()
MPI.File.Open(comm, os.devnull, MPI.MODE_WRONLY).Write_at_all(0, x[:3])
be_late(1, waiting=0)
comm.Allreduce(MPI.IN_PLACE, x[:8])
assert x[0] == 2
"""
    report = report_of(launch(2, LATE + code, "--mpi4py", "--stats"))
    sizes = {name: row[2] for name, row in calls(report).items()}
    expected = {"Bcast": "160 B", "Alltoallv": "96 B", "Isend": "80 B", "Irecv": "80 B"}
    expected |= {"Message.Recv": "64 B", "Win.Put": "32 B", "Allreduce": "128 B"}
    expected |= {"Psend_init": "96 B", "Precv_init": "96 B"}
    expected |= {"File.Write_at_all": "48 B"}
    assert {name: sizes[name] for name in expected} == expected
    assert re.search(r"^Allreduce_init +shm_direct +\d +288 B ", report, re.MULTILINE)
    assert calls(report)["Wait (Allreduce_init)"][1] == "6"
    assert waited_for(report)[1][0] >= 0.2, report


@pytest.mark.lengthy
def test_the_manuals_example_has_the_rows_that_it_shows(start, tmp_path):
    code, shown = re.search(
        r"```python\n(.*?)```.*?```text\n(.*?)```", PAGE.read_text(), re.S
    ).groups()
    (tmp_path / "train.py").write_text(code)
    report = report_of(start("-m", "ucomm.run", "-n", 3, "--stats", tmp_path / "train.py"))
    assert calls(report) == calls(shown) != {}


@pytest.mark.lengthy
def test_a_deadlock_is_still_found_and_names_the_programs_line(launch):
    job = launch(2, JOIN + "comm.recv(1 - rank)", "--stats").finish()
    assert job.returncode == 1 and "DeadlockError" in job.err
    assert re.search(r"rank 0 .*script\.py:\d+", job.err), job.err
    assert "recv" in calls(job.err)


def test_a_job_that_is_ended_says_where_each_rank_was(launch, tmp_path, eventually):
    code = """
comm.barrier()
if rank == 0:
    threading.Thread(target=comm.allreduce, args=(1,)).start()
time.sleep(600)
"""
    path = tmp_path / "out.json"
    job = launch(2, "import threading\n" + JOIN + code, "--stats", "--trace", path)
    # A thread gets its track with the first report that finds it in a call.
    eventually(lambda: path.exists() and path.read_text().count("thread_name") == 3)
    eventually(lambda: path.read_text().count("barrier") == 2)
    job.send_signal(signal.SIGTERM)
    report = job.finish().err
    assert "rank 0 ended with no last report; last seen in allreduce" in report
    assert "rank 1 ended with no last report; last seen outside ucomm" in report
    assert waited_for(report)[1][0] > 0, report
    assert [event["name"] for event in events(path, unfinished=True)] == ["allreduce"]


def test_ranks_without_the_launcher_report_once(python, unused_address):
    job = {"UCOMM_STORE": unused_address, "UCOMM_SIZE": "2", "UCOMM_TOKEN": "t", "UCOMM_STATS": "1"}
    ranks = [python(JOIN + "comm.barrier()", env=job | {"UCOMM_RANK": rank}) for rank in "01"]
    assert calls(report_of(ranks[0]))["barrier"][1] == "2"
    assert report_of(ranks[1]) == ""


def test_every_call_that_communicates_is_timed_but_only_on_request(python):
    code = """
        import sys, ucomm
        from ucomm import MPI
        def plain(cls):
            methods = {name: getattr(cls, name) for name in dir(cls) if name[0] != "_"}
            kinds = {name: type(getattr(m, "__func__", m)).__name__ for name, m in methods.items()}
            return [n for n in methods if callable(methods[n]) and "Profiled" not in kinds[n]]
        print(*plain(ucomm.Cart), "|", *plain(ucomm.Window), "|", *plain(ucomm.Request))
        print(*plain(MPI.Cartcomm))
        print(*[name for name in sys.modules if "profil" in name])
    """
    off, on = python(code, env={"UCOMM_STATS": "0"}), python(code, env={"UCOMM_STATS": "1"})
    native, mpi, modules = off.succeed().split("\n")[:3]
    assert "allreduce" in native.split() and "Allreduce" in mpi.split() and modules == ""
    report_of(on)
    native, mpi, _ = on.out.splitlines()
    assert native == (
        "abort algorithms counters free set_algorithm shift | attach detach shared_array | cancel"
    )
    moving = "send|recv|probe|barrier|cast|gather|scatter|toall|reduce|scan|dup|split"
    assert re.findall(moving, mpi.lower()) == [], mpi
