"""A rank that fails ends the job and is named, however the job was started."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import ucomm

# Rank 1 fails while the others wait for it in three ways.
WAITING = """
    comm.barrier()
    if rank == 1:
        time.sleep(0.1)
        {}
    [lambda: comm.recv(1), None, comm.barrier, lambda: comm.send(np.ones(10**6), 1)][rank]()
"""
THREAD = "import threading; threading.Thread(target=threading.Event().wait).start()"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
FAILURES = {
    "raises": ("raise KeyError('cause')", 1, "KeyError: 'cause'"),
    "raises beside a thread": (f"{THREAD}; raise KeyError('cause')", 1, "KeyError: 'cause'"),
    "exits": ("sys.exit(3)", 3, "status 3"),
    "is killed": (KILL, -9, "SIGKILL"),
}
each_failure = pytest.mark.parametrize(("code", "status", "text"), FAILURES.values(), ids=FAILURES)


@pytest.mark.lengthy
@each_failure
def test_the_launcher_names_the_cause(ranks, code, status, text):
    job = ranks(4, WAITING.format(code)).finish()
    verdict = job.err.splitlines()[-1]
    assert job.returncode == (status if status > 0 else 128 - status), job.err
    assert verdict.startswith("ucomm.run: rank 1 ") and text in verdict
    assert "UCX " not in job.err


@pytest.mark.lengthy
@each_failure
def test_ranks_started_by_hand_name_the_cause(by_hand, code, status, text):
    first, failing, *others = by_hand(4, WAITING.format(code))
    for waiting in (first, *others):
        error = waiting.finish().err
        assert waiting.returncode == 1 and "UCX " not in error, error
        assert "RankFailedError" in error and "rank 1 " in error.splitlines()[-1], error
    assert failing.finish().returncode == status


def test_a_rank_that_wakes_after_two_failures_names_the_first(python, unused_address):
    code = """
        import os, signal, time, ucomm
        comm = ucomm.world()
        pids = comm.allgather(os.getpid())
        for _ in range(10):
            for step in (1, 2):
                comm.sendrecv(None, dest=(comm.rank + step) % 3, source=(comm.rank - step) % 3)
        if comm.rank == 0:
            comm.recv(1)
        if comm.rank == 1:
            while open(f"/proc/{pids[2]}/stat").read().split()[2] != "T":
                time.sleep(0.005)
            raise KeyError("cause")
        request = comm.ibarrier()
        os.kill(os.getpid(), signal.SIGSTOP)
        request.wait()
    """
    job = {"UCOMM_STORE": unused_address, "UCOMM_SIZE": "3", "UCOMM_TOKEN": "secret"}
    *failing, late = [python(code, env=job | {"UCOMM_RANK": str(rank)}) for rank in range(3)]
    assert [rank.finish().returncode for rank in failing] == [1, 1]
    late.send_signal(signal.SIGCONT)
    assert "barrier: rank 1 has failed" in late.finish().err, late.err


def test_a_rank_that_dies_amid_large_transfers_is_named(by_hand):
    code = """
        x = np.ones(4 * 10**6)
        comm.barrier()
        if rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        while True:
            comm.sendrecv(x, dest=1 - rank, source=1 - rank)
            comm.allreduce(x, "max", out=x)
    """
    survivor = by_hand(2, code)[0].finish()
    assert survivor.returncode == 1 and "UCX " not in survivor.err, survivor.err
    assert "rank 1 has failed" in survivor.err.splitlines()[-1]


@pytest.mark.lengthy
def test_a_rank_that_dies_while_its_queue_is_full_is_named(by_hand):
    code = f"""
        comm.barrier()
        if rank == 1:
            time.sleep(0.3)
            {KILL}
        time.sleep(0.05)
        large = comm.isend(np.ones(10**6), 1)
        for number in range(5000):
            comm.isend(number, 1)
        large.wait(20)
    """
    assert "rank 1 has failed" in by_hand(2, code)[0].finish().err


def test_a_rank_that_waits_to_leave_notices_its_peers_death(by_hand):
    code = f"""
        comm.barrier()
        if rank == 1:
            time.sleep(0.3)
            {KILL}
    """
    by_hand(2, code)[0].succeed()


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("fail", "kind", "text"),
    [
        (lambda comm: (comm.ibarrier(), {}["cause"]), KeyError, "cause"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), ucomm.RankFailedError, "rank 1 was kill"),
    ],
    ids=["raises", "is killed"],
)
def test_spawn_raises_the_cause(transport, monkeypatch, fail, kind, text):
    for name, value in transport.items():
        monkeypatch.setenv(name, value)

    def job(comm):
        if comm.rank == 1:
            time.sleep(0.1)
            fail(comm)
        return comm.recv(1) if comm.rank else comm.send(np.ones(10**6), 1)

    with pytest.raises(kind, match=text):
        ucomm.spawn(job, 3, timeout=60)


@pytest.mark.lengthy
def test_ctrl_c_interrupts_every_kind_of_wait(ranks):
    code = """
        comm.barrier()
        waits = [lambda: comm.recv(3), comm.barrier, lambda: comm.isend(np.ones(10**6), 3).wait()]
        try:
            print("waiting")
            waits[rank]() if rank < 3 else time.sleep(100)
        except KeyboardInterrupt:
            print("interrupted")
            meet()  # so that no rank's end cuts another's wait short
            raise
    """
    job = ranks(4, code)
    job.read_until(b"waiting\n", 4)
    job.send_signal(signal.SIGINT)
    assert (job.finish().returncode, job.out) == (130, "interrupted\n" * 4)


@pytest.mark.parametrize("ending", ["finish", "kill a rank", "kill the launcher"])
def test_no_process_or_segment_outlives_a_job(launch, state, eventually, ending):
    code = """
        import numpy as np, ucomm
        comm = ucomm.world()
        comm.allreduce(np.ones(10**5))
        print(os.getpid())
        comm.bcast(input() if rank == 0 else None)
    """
    job = launch(2, code)
    pids = job.read_until(b"\n", 2).decode().split()
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    files = {line.split()[5] for line in maps.splitlines() if "/dev/shm/" in line}

    def segments():
        rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
        return [row for row in rows if row[4] in pids]

    assert files or segments()
    if ending != "finish":
        os.kill(int(pids[0]) if "rank" in ending else job.pid, signal.SIGKILL)
    job.finish(b"\n")
    eventually(lambda: not any(map(state, pids)) and not segments())
    assert not any(map(os.path.exists, files))
