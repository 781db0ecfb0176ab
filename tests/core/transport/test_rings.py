"""Messages within a host: the rings, single copies, and what happens when either end fails."""

import inspect
import random
import textwrap
import time

import numpy as np
import pytest
from support.jobs import TESTS
from support.ranks import LARGE, PATIENCE, assert_same, eventually, noise, on_ranks

import ucomm

IN_MEMORY = ("shm",)
# Around the limits of a cell, the area, a block, a single copy, an eager send and a copy's piece.
EDGES = [0, 200, 2048, 32768, 32896, 65536, 262144, 2 << 20]


def copied(comm):
    """The bytes that all ranks have moved by single copies."""
    counters = comm.counters()
    return comm.allreduce(counters.get("shm.bytes_read", 0) + counters.get("shm.bytes_written", 0))


PRELUDE = f"""
import contextlib, pathlib, threading
PATIENCE = {PATIENCE}
{inspect.getsource(copied)}
import numpy as np, ucomm
comm = ucomm.world()
"""


@pytest.fixture
def script(launch):
    return lambda size, code, *flags, **env: launch(
        size, PRELUDE + textwrap.dedent(code), *flags, env=env
    )


def random_traffic(comm, count):
    """Every rank sends every other a seeded stream of all sizes, keys and layouts."""
    data = noise(3 << 21)

    def stream(source, dest):
        draw = random.Random(source * 100 + dest)
        for _ in range(count):
            nbytes = max(0, draw.choice(EDGES[: draw.choice([3, 5, 8])]) + draw.randint(-70, 70))
            start, step = draw.randrange(1000), draw.choice([1, 1, 1, 2])
            yield "k" * draw.choice([1, 150, 1024]), data[start : start + nbytes * step : step]

    others = [rank for rank in range(comm.size) if rank != comm.rank]
    sends = [comm.isend(x, dest, key) for dest in others for key, x in stream(comm.rank, dest)]
    status = ucomm.Status()
    for source in others:
        for index, (key, x) in enumerate(stream(source, comm.rank)):
            out = [None, np.empty(x.size, "u1"), np.empty((x.size, 2), "u1")[:, 0]][index % 3]
            assert_same(comm.recv(source, out=out, status=status, timeout=PATIENCE), x)
            assert status.tag == key
    ucomm.wait_all(sends, timeout=PATIENCE)


@pytest.mark.lengthy
@on_ranks(3, IN_MEMORY)
def test_messages_of_every_size_keep_their_order_through_many_laps(comm):
    random_traffic(comm, 600)


def test_order_is_kept_while_both_ranks_connect_at_once(script):
    code = """
        sizes = [1, 5000, 40_000, 1, 300] * 60
        sends = []
        for index, size in enumerate(sizes):
            sends.append(comm.isend(np.full(size, index), 1 - rank))
            if index % 3 == 0:
                comm.probe(block=False)
        for index, size in enumerate(sizes):
            assert np.array_equal(comm.recv(1 - rank), np.full(size, index))
        ucomm.wait_all(sends)
    """
    script(2, code).succeed()


@pytest.mark.lengthy
def test_jobs_with_rings_of_different_sizes_can_talk(script):
    code = """
        from ucomm import MPI
        parent = MPI.Comm.Get_parent()
        bridge = parent or MPI.COMM_WORLD.Spawn(sys.executable, [__file__], 9)
        merged = bridge.Merge(bool(parent)).to_ucomm()  # the parent's 9 inboxes are of 256 KiB
        comm = merged.split(int(merged.rank > 1))
        if merged.rank > 1:
            sys.exit()
        window = comm.window(np.zeros(70_000))
        window.fence()
        window.put(np.arange(140_000.0)[::2], 1 - comm.rank)
        window.fence()
        assert window.array[-1] == 139_998
        for size in [3000, 9000, 17_000, 250_000, 3 << 20] * 40:
            x = np.full(size, size % 251, "u1")
            other = 1 - comm.rank
            assert np.array_equal(comm.sendrecv(x + comm.rank, dest=other, source=other), x + other)
        window.free()
    """
    script(1, code).succeed()


def test_a_first_message_needs_nothing_of_its_receiver(script):
    code = """
        pid = pathlib.Path(__file__).with_name("pid")
        if rank == 1:
            pid.with_suffix(".new").write_text(str(os.getpid()))
            pid.with_suffix(".new").rename(pid)
            os.kill(os.getpid(), signal.SIGSTOP)
            print(comm.recv(0, timeout=PATIENCE).sum())
        else:
            while not pid.exists() or ") T " not in open(f"/proc/{pid.read_text()}/stat").read():
                time.sleep(0.005)
            comm.send(np.ones(10_000), 1, timeout=PATIENCE)
            os.kill(int(pid.read_text()), signal.SIGCONT)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert script(2, code, "--keep-going").finish().out == "10000.0\n"


@on_ranks(2, IN_MEMORY)
def test_no_message_is_missed_as_its_reader_falls_asleep(comm):
    """Only the progress thread receives, which nothing but the message would ever wake."""
    draw, out = random.Random(0), np.zeros(1, int)
    for number in range(1, 300):
        if comm.rank == 0:
            reply, deadline = comm.irecv(1, out=out), time.monotonic() + PATIENCE
            comm.send(np.array([number]), 1)
            while out[0] != number:
                assert time.monotonic() < deadline
                time.sleep(1e-4)
            reply.wait()
        else:
            comm.recv(0, out=out, timeout=PATIENCE)
            time.sleep(draw.uniform(0.8e-3, 2.4e-3))  # around when that thread takes over
            comm.send(out, 0)


@pytest.mark.lengthy
@on_ranks(3, IN_MEMORY)
def test_nor_as_its_inbox_is_left_to_the_doorbell(comm):
    draw = random.Random(comm.rank)
    for number in range(200):
        if comm.rank == 0:
            for other in 1, 2:
                comm.send(number, other)
            assert [comm.recv(other, timeout=PATIENCE) for other in (1, 2)] == [number] * 2
        else:
            assert comm.recv(0, timeout=PATIENCE) == number
            comm.send(number, 0)
        for _ in range(draw.randrange(10_000)):  # each is a round of progress
            comm.probe(tag="none", block=False)


@pytest.mark.lengthy
def test_a_direction_that_cannot_attach_its_ring_goes_through_ucx(script):
    """Rank 1's memfd is out of reach, as that of a process that is not dumpable."""
    code = f"""
        if rank == 1:
            for fd in os.listdir("/proc/self/fd"):
                if "memfd:ucomm" in os.path.realpath(f"/proc/self/fd/{{fd}}"):
                    os.dup2(0, int(fd))
        meet()
        first, x = int(os.environ["FIRST"]), np.arange({LARGE})
        for sent in x, x[:10], x[::2], x:
            if rank == first:
                comm.send(sent, 1 - rank)
            comm.probe()  # which, unlike a receive, leaves it to the first sender to connect
            assert np.array_equal(comm.recv(1 - rank, timeout=PATIENCE), sent)
            if rank != first:
                comm.send(sent, 1 - rank)
        print(rank, *[name for name in comm.counters() if name.startswith("endpoints")])
    """
    settings = {"UCX_TLS": "posix,cma,tcp", "UCOMM_REACHABLE_AT": "127.0.0.1"}
    for first, way_back in ("0", "tcp"), ("1", "shm"):
        lines = sorted(script(2, code, FIRST=first, **settings).succeed().splitlines())
        assert lines == ["0 endpoints.tcp", f"1 endpoints.{way_back}"]


@pytest.mark.lengthy
def test_a_job_keeps_no_inboxes_for_children_that_have_ended(script):
    code = """
        from ucomm import MPI
        def segments():
            return open("/proc/self/maps").read().count("SYSV")
        if parent := MPI.Comm.Get_parent():
            parent.send(parent.recv(source=0), 0)
            parent.Disconnect()
            sys.exit()
        before, deadline = segments(), time.monotonic() + PATIENCE
        for number in range(3):
            child = MPI.COMM_SELF.Spawn(sys.executable, [__file__], 1)
            assert child.sendrecv(number, 0) == number and segments() > before
            child.Disconnect()
        while segments() > before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    """
    script(1, code).succeed()


@on_ranks(2, IN_MEMORY)
def test_eager_sends_that_overflow_the_ring_return_while_the_receiver_is_busy(comm, folder):
    x = np.empty(200_000, "u1")
    if comm.rank == 0:
        eventually((folder / "busy").exists)
        for index in range(20):
            x[:] = index
            comm.send(x, 1, timeout=PATIENCE)
        x[:] = 255
        (folder / "sent").touch()
        eventually((folder / "received").exists)  # the progress thread delivers the rest
    else:
        (folder / "busy").touch()
        eventually((folder / "sent").exists)
        for index in range(20):
            assert (comm.recv(0, out=x, timeout=PATIENCE) == index).all()
        (folder / "received").touch()


@pytest.mark.parametrize(("transports", "copies"), [("all", True), ("^cma", False)])
def test_large_data_takes_a_single_copy_unless_that_is_ruled_out(script, transports, copies):
    code = f"""
        x, other, totals = np.arange({LARGE}), 1 - rank, [0]
        def check(arrived, sent):
            assert np.array_equal(arrived, sent)
            totals.append(copied(comm))
            print(round((totals[-1] - totals[-2]) / x.nbytes, 2))
        check(comm.sendrecv(x, dest=other, source=other), x)
        check(comm.sendrecv(dict(a=x, b=-x), dest=other, source=other)["b"], -x)
        window = comm.window(np.zeros_like(x))
        window.fence()
        window.put(x + rank, other)
        window.fence()
        check(window.array, x + other)
        got = window.get(np.empty_like(x), other)
        window.fence()
        check(got, x + rank)
    """
    printed = script(2, code, UCX_TLS=transports).succeed().split()
    assert sorted(map(float, printed)) == ([2.0] * 6 + [4.0] * 2 if copies else [0.0] * 8)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("call", "blocks"),
    [
        ("comm.bcast(x)", 1),
        ("comm.gather(x)", 1),
        ("ring.neighbor_alltoall([x, x.copy()])", 4),
        ("ring.neighbor_allgather(x)", 0),
        ("comm.allgather(x)", 0),
    ],
)
def test_a_collective_takes_a_single_copy_for_blocks_that_are_read_once(script, call, blocks):
    code = f"""
        ring, x = comm.cart([2], periods=[True]), np.arange({LARGE})
        result = {call}
        assert result is None or (np.reshape(result, (-1, x.size)) == x).all()
        print(copied(comm) // x.nbytes)
    """
    assert script(2, code).succeed().split() == [str(blocks)] * 2


def test_a_single_copy_needs_nothing_of_its_sender(script):
    code = f"""
        pid, x = comm.bcast(os.getpid()), np.arange({LARGE})
        if rank == 0:
            send = comm.isend(x, 1)
            os.kill(pid, signal.SIGSTOP)
            send.wait()
        else:
            while ") T " not in pathlib.Path(f"/proc/{{pid}}/stat").read_text():
                time.sleep(0.005)
            arrived = comm.recv(0, timeout=PATIENCE)
            print(np.array_equal(arrived, x), comm.counters()["shm.bytes_read"])
            os.kill(pid, signal.SIGCONT)
    """
    assert script(2, code).succeed() == f"True {8 * LARGE}\n"


def test_both_routes_are_tried_and_an_idle_sender_writes_part(script):
    code = f"""
        x, count = np.empty({4 * LARGE}, "u1"), 0
        def is_done():
            written = comm.bcast(comm.counters().get("shm.bytes_written", 0))
            return (written or len(cores) < 2) and 0 < copied(comm) < count * x.nbytes
        cores = set().union(*comm.allgather(os.sched_getaffinity(0)))
        while not is_done():
            count += 1
            if rank == 0:
                x[:] = count % 256
                comm.send(x, 1)
            else:
                assert (comm.recv(0, out=x) == count % 256).all()
    """
    script(2, code).succeed()


@pytest.mark.lengthy
def test_a_window_tries_both_routes_for_puts_and_for_gets(script):
    code = f"""
        window, got = comm.window(np.zeros({LARGE}, int)), np.empty({LARGE}, int)
        def put(x):
            window.put(x, 1 - rank)
            window.fence()
            return window.array
        def get(x):
            window.array[:] = x
            window.fence()
            return window.get(got, 1 - rank)
        for access in put, get:
            before = copied(comm)
            for index in range(8):
                x = np.arange({LARGE}) + index
                window.fence()
                arrived = access(x)
                window.fence()
                assert np.array_equal(arrived, x)
            assert 0 < copied(comm) - before < 2 * 8 * x.nbytes
    """
    script(2, code).succeed()


@pytest.mark.lengthy
@pytest.mark.parametrize("transports", ["all", "^cma"])
def test_an_array_that_is_detached_amid_large_accesses_is_left_alone(script, transports):
    code = f"""
        from ucomm import MPI
        win, x = MPI.Win.Create_dynamic(comm=MPI.COMM_WORLD), np.ones({4 * LARGE}, "u1")
        address = comm.bcast(MPI.Get_address(x))
        for number in range(40):
            if rank == 0:
                x[:] = 1
                win.Attach(x)
            comm.barrier()
            if rank == 0:
                time.sleep(number * 5e-5)
                win.Detach(x)
                x[:] = 0
            else:
                win.Lock(0)
                try:
                    while True:
                        x[:: 4096] = 1
                        (win.Put if number % 2 else win.Get)(x, 0, address)
                        win.Flush(0)
                        assert x[:: 4096].all()
                except MPI.Exception as error:
                    assert error.Get_error_class() == MPI.ERR_RMA_RANGE, error
                win.Unlock(0)
            comm.barrier()
            assert rank or not x.any()
        win.Free()
    """
    script(2, code, UCX_TLS=transports).succeed()


@pytest.mark.lengthy
@pytest.mark.parametrize("transports", ["all", "^cma"])
def test_a_put_is_whole_or_fails_if_its_array_is_detached_and_attached_again(script, transports):
    code = f"""
        from ucomm import MPI
        win, x = MPI.Win.Create_dynamic(comm=MPI.COMM_WORLD), np.zeros({32 * LARGE}, "u1")
        address = comm.bcast(MPI.Get_address(x))
        if rank == 0:
            win.Attach(x)
        for number in range(1, 4):
            x[:] = number * rank
            comm.barrier()
            succeeded = None
            if rank == 0:
                while not x[0]:
                    time.sleep(1e-4)
                win.Detach(x)
                win.Attach(x)
            else:
                win.Lock(0)
                with contextlib.suppress(MPI.Exception):
                    win.Put(x, 0, address)
                    win.Flush(0)
                    succeeded = True
                win.Unlock(0)
            assert not comm.bcast(succeeded, 1) or (x == number).all()
        win.Free()
    """
    script(2, code, UCX_TLS=transports).succeed()


def test_both_ends_learn_why_one_cannot_attach_the_others_rings(script):
    code = """
        import resource
        if rank == 1:
            comm.probe(block=False)
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 19), -1))
        meet()
        try:
            if rank == 0:
                comm.send(None, 1)
                comm.recv(1, timeout=PATIENCE)
            else:
                while comm.probe(block=False) is None:
                    time.sleep(0.005)
                comm.send(np.ones(1), 0)
        except MemoryError as error:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            print("address space" in str(error))
        meet()
    """
    assert script(2, code).succeed() == "True\n" * 2


DENIALS = {"reads": (0, 0), "writes": (1, 1), "both": (0, 1)}


@pytest.mark.lengthy
@pytest.mark.parametrize("denied", DENIALS)
def test_the_ring_takes_over_when_the_kernel_starts_to_refuse(script, denied):
    code = f"""
        from support.seccomp import deny_cross_memory
        window = comm.window(np.zeros({LARGE}, int))
        for index in range(12):
            if index == 1:
                deny_cross_memory(*{DENIALS[denied]})
            x = np.arange({LARGE}) + index
            if rank == 0:
                comm.send(x, 1)
            else:
                assert np.array_equal(comm.recv(0), x)
            window.fence()
            window.put(x, 1 - rank)
            window.fence()
            got = window.get(np.empty_like(x), 1 - rank)
            window.fence()
            assert np.array_equal(window.array, x) and np.array_equal(got, x)
    """
    script(2, code, PYTHONPATH=str(TESTS)).succeed()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("transports", ["all", "^cma"])
def test_a_death_in_a_large_transfer_fails_the_other_end_and_gives_no_wrong_data(
    script, victim, transports
):
    code = f"""
        x = np.empty({16 * LARGE}, "u1")
        try:
            for index in range(10**6):
                if rank == {victim} and index == 2:
                    threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGKILL]).start()
                if rank == 0:
                    x[::4096] = index % 256
                    comm.send(x, 1)
                else:
                    assert (comm.recv(0, out=x)[::4096] == index % 256).all()
        except ucomm.RankFailedError as error:
            print(*error.ranks)
    """
    job = script(2, code, "--keep-going", UCX_TLS=transports).finish()
    assert (job.returncode, job.out) == (0, f"{victim}\n"), job.err


def test_ranks_that_have_left_hold_no_shared_memory_or_descriptor(python):
    code = f"""
        import concurrent.futures, contextlib, glob, os, time, numpy as np, ucomm
        from ucomm.bootstrap import Store
        def run(store, rank):
            comm = ucomm.init(store=store.address, rank=rank, size=2, token=store.token)
            while not comm.allreduce(comm.counters().get("shm.bytes_read", 0), "min"):
                comm.sendrecv(np.ones({LARGE}), dest=1 - rank, source=1 - rank)
            comm.free()
        def target_of(link):
            with contextlib.suppress(OSError):  # closed meanwhile
                return os.readlink(link)
            return ""
        def held():
            names = map(target_of, glob.glob("/proc/self/fd/*"))
            text = open("/proc/self/maps").read() + " ".join(names)
            return [kind for kind in ("SYSV", "memfd:ucomm", "pidfd") if kind in text]
        with Store.serve() as store, concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(run, [store] * 2, range(2)))
        deadline = time.monotonic() + {PATIENCE}
        while held():  # they leave in the background
            assert time.monotonic() < deadline, held()
            time.sleep(0.01)
    """
    for transports in "sysv,cma", "posix,cma":
        python(code, env={"UCX_TLS": transports}).succeed()
