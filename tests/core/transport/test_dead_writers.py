"""A rank that dies while writing to a peer's shared-memory queue does not block it for the rest.

A send from the mapping of an empty file faults just there: after it has claimed a slot. Most
tests leave the ranks without rings, since only a queue of UCX's has several writers.
"""

import textwrap

import pytest
from support.clusters import OWN_UCX
from support.networks import Network

PRELUDE = """
import ctypes, mmap, pathlib, resource
import numpy as np, ucomm
ucomm.world  # which loads UCX
from ucomm.runtime.job import Job
if "RINGS" not in os.environ:
    Job._use_rings = lambda *_: None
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
        pytest.param({"RINGS": ""}, 3, id="a ring"),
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
            queues = fifo_layout.new_fifos(())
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


# Memory handles. Their chunks are copied before they are sent, so a gap is made by hand.

HANDLES = """
import ucomm.core
from ucomm.core.ucx import fifo_layout

def own_queue():
    "Returns the handle that opens it too. One kind of shared memory is in use."
    handle = ucomm.core.MemoryHandle(np.zeros_like(DATA))
    (queue,) = fifo_layout.new_fifos(())
    return handle, ctypes.c_int64.from_address(queue.control)

def leave_gap(claimed):
    "As a writer does that is killed once it has claimed a slot. Nobody else may be writing."
    claimed.value = (claimed.value & (1 << 63) - 1) + 1
"""


@pytest.mark.parametrize("blocked", ["the owner's queue", "an unused queue", "the user's queue"])
def test_remote_keys_go_on_after_a_writer_has_died(launch, blocked):
    code = f"""
        handle, claimed = own_queue()
        comm = ucomm.world()
        packed = comm.bcast(handle.pack() if rank == 0 else None)
        if rank == 0 and {blocked == "an unused queue"}:
            leave_gap(claimed)
        comm.barrier()
        if rank == 1:
            key = ucomm.core.RemoteKey(packed)
            key.put(DATA, timeout=20)
        comm.barrier()
        if rank == {int(blocked == "the user's queue")}:
            leave_gap(claimed)
        comm.barrier()
        for number in range(30 * rank):
            key.put(DATA + number, timeout=20)
            assert np.array_equal(key.get(np.empty_like(DATA), timeout=20), DATA + number)
        comm.barrier()
    """
    launch(2, PRELUDE + HANDLES + textwrap.dedent(code), env={"UCX_TLS": "sysv,self"}).succeed()


def test_a_gap_is_kept_for_as_long_as_a_key_user_is_paused(launch):
    code = """
        handle, claimed = own_queue()
        comm = ucomm.world()
        pids = acquaint(comm)
        key = ucomm.core.RemoteKey(comm.bcast(handle.pack() if rank == 0 else None))
        key.put(DATA, timeout=20)
        comm.barrier()
        if rank == 0:
            os.kill(pids[1], signal.SIGSTOP)
            while status(pids[1], "State") != "T":
                time.sleep(0.005)
            leave_gap(claimed)
            request = key.iput(DATA)
            time.sleep(1)  # ample for taking the slot by mistake
            print(request.test())
            os.kill(pids[1], signal.SIGCONT)
            request.wait(20)
        comm.barrier()
    """
    job = launch(2, PRELUDE + HANDLES + textwrap.dedent(code), env={"UCX_TLS": "sysv"})
    assert job.succeed() == "False\n"


def test_a_key_in_another_network_namespace_leaves_shared_memory_alone(tmp_path):
    code = """
        import ucomm.core
        near, far = (ucomm.core.MemoryHandle(DATA, network=each) for each in (False, True))
        near, far = comm.allgather([near.pack(), far.pack()])[1 - rank]
        with raises(ucomm.TransportError, "lacks network=True"):
            ucomm.core.RemoteKey(near).get(np.empty_like(DATA), timeout=20)
        print(np.array_equal(ucomm.core.RemoteKey(far).get(np.empty_like(DATA), timeout=20), DATA))
        comm.barrier()
    """
    with Network(2, sharing_memory=True) as network:
        ranks = network.start_job([0, 1], inline(code, tmp_path), limit=60)
        assert [each.succeed() for each in ranks] == ["True\n"] * 2
