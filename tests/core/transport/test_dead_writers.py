"""A process that dies or is paused while it writes to a peer's ring holds up nobody else.

A send from the mapping of an empty file faults just there: in the middle of its copy.
"""

import textwrap

import pytest
from support.networks import Network

PRELUDE = """
import contextlib, ctypes, mmap, pathlib, resource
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
    for other in range(comm.size):
        comm.send(os.getpid(), other)
    return [comm.recv(other) for other in range(comm.size)]

def await_failure(comm, source):
    try:
        comm.recv(source, timeout=20)
    except ucomm.RankFailedError as error:
        assert error.ranks == (source,)
    else:
        raise AssertionError("half a message has arrived")
"""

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


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("env", "earlier"),
    [
        pytest.param({}, 1, id="System V"),
        pytest.param({"UCX_TLS": "posix"}, 600, id="a memfd, on the second lap"),
    ],
)
def test_the_dead_ranks_earlier_messages_and_everybody_elses_arrive(survivors, env, earlier):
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


@pytest.mark.lengthy
def test_several_writers_die_in_the_rings_of_all_survivors(survivors):
    code = """
        comm = ucomm.world()
        acquaint(comm)
        if rank >= 2:
            die_writing(comm, rank % 2)
        rest = comm.shrink()
        print(rest.sendrecv(rank, dest=1 - rank, source=1 - rank, timeout=20))
    """
    assert survivors(6, code) == ["0", "1"]


@pytest.mark.lengthy
@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "die_writing(comm, 1)"])
def test_a_paused_writer_delays_neither_messages_nor_the_news_of_a_death(survivors, death):
    code = f"""
        comm = ucomm.world()
        pids = acquaint(comm)
        if rank == 0:
            await_pause(pids[2])
            comm.send("past the paused one", 1)
            {death}
        if rank == 1:
            print(comm.recv(0, timeout=20))
            await_failure(comm, 0)
            resume_writer()
            print(np.array_equal(comm.recv(2, timeout=20), DATA))
        if rank == 2:
            pause_writing(comm, 1)
    """
    assert survivors(3, code) == ["True", "past the paused one"]


@pytest.mark.lengthy
def test_nor_does_one_from_another_job(survivors):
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
            await_failure(comm, 0)
            resume_writer()
            print(np.array_equal(comm.recv(2, timeout=20), DATA))
            comm.send("thanks", 2)
            print(comm.recv(2, timeout=20))
        if parent:
            comm.send(comm.recv(1), 1)
    """
    assert survivors(2, code) == ["True", "thanks"]


def test_ranks_that_share_memory_but_no_network_use_tcp(tmp_path):
    """As in containers with the host's IPC. One could not wake the other."""
    code = """
        acquaint(comm)
        print(*sorted(name for name in comm.counters() if name.startswith("endpoints")))
    """
    with Network(2, sharing_memory=True) as network:
        first, _, other = network.start_job([0, 0, 1], inline(code, tmp_path), limit=30)
        assert first.succeed() == "endpoints.shm endpoints.tcp\n"
        assert other.succeed() == "endpoints.tcp\n"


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


@pytest.mark.parametrize("mishap", ["die", "pause"])
def test_a_handle_serves_the_others_whatever_befalls_one_user_in_mid_write(launch, mishap):
    code = f"""
        import ucomm.core
        comm = ucomm.world()
        pids, array = acquaint(comm), np.zeros_like(DATA)
        key = ucomm.core.RemoteKey(comm.bcast(ucomm.core.MemoryHandle(array).pack()))
        if rank == 1:
            if {mishap == "pause"}:
                libc = ctypes.CDLL(None)
                libc.signal(signal.SIGBUS, libc.usleep)
            key.put(unreadable(FILE), timeout=20)
        if rank == 2:
            await_{"pause" if mishap == "pause" else "death"}(pids[1])
            for number in range(30):
                key.put(DATA + number, timeout=20)
                assert np.array_equal(key.get(np.empty_like(DATA), timeout=20), DATA + number)
            resume_writer()
            comm.send(None, 0)
        if rank == 0:
            comm.recv(2, timeout=20)
            with contextlib.suppress(ucomm.RankFailedError):
                comm.recv(1, timeout=20)  # until it has ended
            print(array[0])
    """
    job = launch(3, PRELUDE + textwrap.dedent(code), "--keep-going").finish()
    assert (job.returncode, job.out) == (0, f"{0 if mishap == 'pause' else 29}\n"), job.err


@pytest.mark.lengthy
def test_a_handles_threads_do_not_hide_a_deadlock(launch):
    code = """
        import numpy as np, ucomm, ucomm.core
        comm = ucomm.world()
        handle = ucomm.core.MemoryHandle(np.zeros(1))
        ucomm.core.RemoteKey(comm.allgather(handle.pack())[1 - rank]).put(np.ones(1))
        try:
            comm.recv(1 - rank)
        except ucomm.DeadlockError:
            print("found")
    """
    assert launch(2, code).succeed() == "found\n" * 2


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
