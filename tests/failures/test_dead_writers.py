"""A rank that dies while writing to a peer's shared-memory queue does not block it for the rest.

A send from the mapping of an empty file faults just there: after it has claimed a slot.
"""

import textwrap

import pytest
from support.clusters import OWN_UCX
from support.networks import Network

PRELUDE = """
import ctypes, mmap, pathlib, resource
import numpy as np, ucomm
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
DATA = np.arange(12_000)
FILE = pathlib.Path(__file__).with_name("data")

def unreadable(path):
    with open(path, "w+b") as file:
        file.truncate(DATA.nbytes)
        memory = mmap.mmap(file.fileno(), DATA.nbytes)
        file.truncate(0)
    return np.frombuffer(memory, DATA.dtype)

def die_writing(comm, dest):
    comm.send(unreadable(f"{FILE}{os.getpid()}"), dest)

def pause_writing(comm, dest):
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGBUS, libc.usleep)
    comm.send(unreadable(FILE), dest)

def resume_writer():
    with FILE.open("r+b") as file:
        file.write(DATA)

def status(pid, name):
    try:
        lines = pathlib.Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return "X"
    return next(line.split()[1] for line in lines if line.startswith(name))

def await_death(pid):
    while status(pid, "State") not in "ZX":
        time.sleep(0.005)

def await_pause(pid):
    while int(status(pid, "SigBlk"), 16) != 1 << signal.SIGBUS - 1:
        time.sleep(0.005)

def acquaint(comm):
    "Connect every pair, and return the ranks' process ids."
    for _ in range(2):  # a first message may wait in its sender for the connection
        for other in range(comm.size):
            comm.send(os.getpid(), other)
        pids = [comm.recv(other) for other in range(comm.size)]
    return pids

def await_failure(comm, source):
    try:
        comm.recv(source, timeout=20)
    except ucomm.RankFailedError as error:
        assert error.ranks == (source,)
    else:
        raise AssertionError("half a message has arrived")
"""

CLUSTER = pytest.mark.cluster
pytestmark = pytest.mark.unsanitized  # which would catch the fault


def inline(code, folder):
    return f"__file__ = {str(folder / 'script.py')!r}{PRELUDE}{textwrap.dedent(code)}"


@pytest.fixture
def survivors(launch):
    """Run a job, and return the sorted lines of its output."""

    def survivors(size, code, env=()):
        job = launch(size, PRELUDE + textwrap.dedent(code), "--keep-going", env=env).finish()
        complaints = [line for line in job.err.splitlines() if "was killed by SIG" not in line]
        assert job.returncode == 0 and job.err and not complaints, job.out + job.err
        return sorted(job.out.splitlines())

    return survivors


@pytest.mark.parametrize(
    ("env", "earlier"),
    [
        pytest.param({"UCX_TLS": "sysv,self"}, 1, id="sysv"),
        pytest.param({"UCX_TLS": "posix,self"}, 80, id="posix, on the second lap"),
        pytest.param(
            {"UCX_MM_FIFO_SIZE": "16", "UCX_MM_FIFO_ELEM_SIZE": "192"}, 3, id="other sizes"
        ),
        pytest.param({"UCOMM_UCX_DIR": str(OWN_UCX)}, 1, id="a cluster's UCX", marks=CLUSTER),
    ],
)
def test_messages_on_both_sides_of_the_gap_arrive(survivors, env, earlier):
    code = f"""
        comm = ucomm.world()
        pids = acquaint(comm)
        if rank == 0:
            for number in range({earlier}):
                comm.send(number, 1)
                comm.recv(1)
            comm.send("last words", 1)
            die_writing(comm, 1)
        if rank == 1:
            for number in range({earlier}):
                comm.send(comm.recv(0), 0)
            print(comm.recv(0))
            await_failure(comm, 0)
            for number in range(100):
                assert np.array_equal(comm.recv(2, timeout=20), DATA + number)
        if rank == 2:
            await_death(pids[0])
            for number in range(100):
                comm.send(DATA + number, 1)
        print(comm.shrink().allgather(rank))
    """
    assert survivors(3, code, env) == ["[1, 2]", "[1, 2]", "last words"]


def test_several_writers_die_in_the_queues_of_all_survivors(survivors):
    code = """
        comm = ucomm.world()
        acquaint(comm)
        if rank >= 2:
            die_writing(comm, rank % 2)
        rest = comm.shrink()
        print(rest.sendrecv(rank, dest=1 - rank, source=1 - rank, timeout=20))
    """
    assert survivors(6, code) == ["0", "1"]


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "die_writing(comm, 1)"])
def test_the_slot_of_a_paused_writer_is_kept_for_it(survivors, death):
    code = f"""
        comm = ucomm.world()
        pids = acquaint(comm)
        if rank == 0:
            await_pause(pids[2])
            comm.send("behind the paused one", 1)
            {death}
        if rank == 1:
            await_death(pids[0])
            time.sleep(0.3)  # ample for taking the slot by mistake
            resume_writer()
            print(np.array_equal(comm.recv(2, timeout=20), DATA))
            print(comm.recv(0))
            await_failure(comm, 0)
        if rank == 2:
            pause_writing(comm, 1)
    """
    assert survivors(3, code) == ["True", "behind the paused one"]


def test_so_is_the_slot_of_a_writer_from_another_job(survivors):
    code = """
        from ucomm import MPI
        parent = MPI.Comm.Get_parent()
        bridge = parent or MPI.COMM_WORLD.Spawn(sys.executable, [__file__], 1, root=1)
        comm = bridge.Merge(bool(parent)).to_ucomm()
        pids = acquaint(comm)
        if parent:
            pause_writing(comm, 1)
        elif rank == 0:
            await_pause(pids[2])
            die_writing(comm, 1)
        else:
            await_death(pids[0])
            time.sleep(0.3)
            resume_writer()
            print(np.array_equal(comm.recv(2, timeout=20), DATA))
            comm.send("thanks", 2)
            print(comm.recv(2, timeout=20))
        if parent:
            comm.send(comm.recv(1), 1)
    """
    assert survivors(2, code) == ["True", "thanks"]


def test_so_is_the_slot_of_a_writer_that_shares_memory_but_no_network(tmp_path):
    """As in containers with the host's IPC. Its silence says nothing about its being dead."""
    code = """
        pids = acquaint(comm)
        if rank == 0:
            await_pause(pids[2])
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            await_death(pids[0])
            time.sleep(0.3)
            resume_writer()
            print(np.array_equal(comm.recv(2, timeout=20), DATA), "bytes.tcp" in comm.counters())
        if rank == 2:
            pause_writing(comm, 1)
    """
    with Network(2, sharing_memory=True) as network:
        _, reader, writer = network.start_job([0, 0, 1], inline(code, tmp_path), limit=30)
        assert (reader.succeed(), writer.succeed()) == ("True False\n", "")


def test_a_death_on_another_host_is_told_despite_a_paused_writer(tmp_path):
    code = """
        pids = acquaint(comm)
        if rank == 2:
            await_pause(pids[1])
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0:
            await_failure(comm, 2)
            resume_writer()
            print(np.array_equal(comm.recv(1, timeout=20), DATA))
        if rank == 1:
            pause_writing(comm, 0)
    """
    with Network(2) as network:
        reader, writer, _ = network.start_job([0, 0, 1], inline(code, tmp_path), limit=30)
        assert (reader.succeed(), writer.succeed()) == ("True\n", "")


def test_a_rank_that_has_finished_can_still_leave(survivors):
    code = """
        comm = ucomm.world()
        pids = acquaint(comm)
        if rank == 0:
            time.sleep(0.3)  # until rank 1 waits for the others' farewells
            die_writing(comm, 1)
        if rank == 2:
            await_death(pids[0])
            await_failure(comm, 1)
            while status(pids[1], "State") not in "ZX":
                comm.probe(2, block=False)  # a rank can leave only once its peers have answered
                time.sleep(0.005)
            print("has left")
    """
    assert survivors(3, code) == ["has left"]


def test_a_queue_works_although_its_first_writer_never_woke_the_reader(survivors):
    """A greeting cannot be made to fault, so this leaves by hand what a kill would."""
    code = """
        comm = ucomm.world()
        if rank == 1:
            from ucomm.core.ucx import fifo_layout
            queues = fifo_layout.new_queues(())
            assert [(queue.stride, queue.size) for queue in queues] == [(128, 64)] * 2
            for queue in queues:
                ctypes.c_int64.from_address(queue.control).value = 1
        meet()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 2:
            comm.send("hello", 1)
        while rank == 1 and comm.probe(block=False) is None:
            time.sleep(0.005)
        if rank == 1:
            print(comm.recv(2))
    """
    assert survivors(3, code) == ["hello"]
