"""Ranks that wait for each other get an error that shows the cycle, and no others do."""

import ctypes
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
from support.ranks import (
    LARGE,
    assert_same,
    eventually,
    line_here,
    logged,
    noise,
    on_ranks_at_once,
)

import ucomm

SLOW = 2.5  # seconds: longer than it takes to find a deadlock


def deadlocked(call, *arguments, **options):
    with pytest.raises(ucomm.DeadlockError) as caught:
        call(*arguments, **options)
    return caught.value


@pytest.mark.lengthy
@on_ranks_at_once(3)
def test_a_ring_of_receives_is_shown_with_its_source_lines(comm):
    after = (comm.rank + 1) % 3
    with pytest.raises(ucomm.DeadlockError) as caught:
        comm.recv(after, "key")
    line = line_here(-1)
    assert "0 -> 1 -> 2 -> 0" in str(caught.value)
    for rank in range(3):
        shown = f"rank {rank} is in recv from rank {(rank + 1) % 3} with tag 'key', at {line}"
        assert shown in str(caught.value).splitlines()[1 + rank]
    assert caught.value.request is None
    assert comm.sendrecv(comm.rank, dest=(comm.rank - 1) % 3, source=after, tag="key") == after


@pytest.mark.lengthy
@on_ranks_at_once(2)
def test_large_sends_to_each_other_can_be_finished_through_the_error(comm):
    error = deadlocked(comm.send, noise(LARGE, comm.rank), 1 - comm.rank)
    assert "rank 1 is in send to rank 0" in str(error)
    assert pickle.loads(pickle.dumps(error)).args == error.args
    assert_same(comm.recv(), noise(LARGE, 1 - comm.rank))
    error.request.wait()


@pytest.mark.lengthy
@on_ranks_at_once(4)
def test_collectives_on_crossed_communicators(comm):
    """Two pairs: one whose communicators have been used, and one whose have not."""
    pair = comm.split(comm.rank // 2)
    both = [pair.dup(), pair.dup()]
    for each in both * (comm.rank < 2):
        each.barrier()
    x = np.arange(5.0)
    error = deadlocked(both[pair.rank].allreduce, x)
    assert "is in allreduce(float64 array of shape (5,), op='sum'), waiting for rank" in str(error)
    assert f"the job's ranks {[0, 1] if comm.rank < 2 else [2, 3]}" in str(error)
    assert_same(both[1 - pair.rank].allreduce(x), 2 * x)
    assert_same(error.request.wait(), 2 * x)


@pytest.mark.lengthy
@on_ranks_at_once(4)
def test_a_cycle_is_found_while_other_ranks_work_and_chatter(comm):
    """Rank 2 is in the doomed barrier too. Rank 3 is busy until the cycle has been found."""
    comm.barrier()
    if comm.rank == 3:
        while comm.probe(0, "found", block=False) is None:
            comm.send(None, 0, "chatter")
            time.sleep(0.05)
        comm.recv(0, "found")
        return comm.barrier()
    error = deadlocked(comm.recv, 1) if comm.rank == 0 else deadlocked(comm.barrier)
    assert "0 -> 1 -> 0" in str(error)
    if comm.rank == 0:
        comm.send(None, 3, "found")
    return comm.barrier() if comm.rank == 0 else error.request.wait()


@pytest.mark.lengthy
@on_ranks_at_once(3)
def test_a_rank_that_only_waits_for_a_cycle_gets_no_error(comm):
    if comm.rank == 2:
        assert comm.recv(0) == "recovered"
        return
    deadlocked(comm.recv, 1 - comm.rank)
    if comm.rank == 0:
        comm.send("recovered", 2)


@pytest.mark.lengthy
@on_ranks_at_once(4)
def test_every_kind_of_wait_can_be_part_of_a_cycle(comm):
    if comm.rank == 0:
        error = deadlocked(comm.recv)
    elif comm.rank == 1:
        error = deadlocked(comm.probe, 2)
    elif comm.rank == 2:
        requests = [comm.irecv(0), comm.irecv(3)]
        error = deadlocked(ucomm.wait_any, requests)
        assert all(request.cancel() for request in requests)
    else:
        request = comm.irecv(1, 7)
        error = deadlocked(ucomm.wait_all, [request])
        assert f"irecv from rank 1 with tag 7 (started at {line_here(-2)})" in str(error)
        assert request.cancel()
    for call in "recv from any rank", "probe from rank 2", "wait_any":
        assert f"is in {call}" in str(error)


@pytest.mark.lengthy
@on_ranks_at_once(2)
def test_threads_that_all_wait_or_join_cannot_break_a_cycle(comm):
    errors = []
    threads = [
        threading.Thread(target=lambda tag=tag: errors.append(deadlocked(comm.recv, tag=tag)))
        for tag in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [str(error).count("is in recv") for error in errors] == [4, 4]


@pytest.mark.lengthy
def test_a_job_of_one_can_wait_for_itself(python):
    error = python("import ucomm; ucomm.world().recv()").finish().err
    assert "DeadlockError" in error and "0 -> 0" in error


@pytest.mark.slow
def test_ranks_that_are_threads_of_one_process(python, unused_address):
    code = f"""
        import threading, ucomm
        def main(rank):
            comm = ucomm.init(store="{unused_address}", rank=rank, size=2)
            try:
                comm.recv(1 - rank)
            except ucomm.DeadlockError as error:
                print("0 -> 1 -> 0" in str(error), end="")
        for rank in range(2):
            threading.Thread(target=main, args=[rank]).start()
    """
    assert python(code).succeed() == "TrueTrue"


@pytest.mark.lengthy
def test_every_rank_of_a_cycle_says_so_before_the_job_ends(launch):
    job = launch(3, "import ucomm; ucomm.world().recv((rank + 1) % size)").finish()
    assert job.returncode == 1 and "RankFailedError" not in job.err
    assert "DeadlockError: ranks wait for each other" in job.err.splitlines()[-1]


@pytest.mark.slow
def test_the_watchdog_outlives_an_exception(python):
    code = """
        import logging, ucomm
        comm = ucomm.world()
        logging.getLogger("ucomm").addFilter(lambda _: 1 / 0)
        for timeout in 2.5, None:
            try:
                comm.recv(timeout=timeout)
            except ucomm.Error as error:
                print(type(error).__name__)
        print(comm.shrink().size)
    """
    process = python(code, env={"UCOMM_SLOW_WAIT": "1"}).finish()
    assert process.out.split() == ["TimeoutError", "DeadlockError", "1"]
    assert process.err.count("ZeroDivisionError") == 1


# No false alarms


@pytest.mark.lengthy
@on_ranks_at_once(2)
def test_a_thread_that_will_yet_send_gives_only_a_warning(comm):
    def rescue():
        eventually(lambda: texts)
        comm.send("rescued", 1)

    with logged() as texts:
        if comm.rank == 1:
            comm.send(comm.recv(0), 0)
            return
        threading.Thread(target=rescue, name="rescuer").start()
        assert comm.recv(1) == "rescued"
    [text] = texts
    assert "possible deadlock" in text and "0 -> 1 -> 0" in text and "'rescuer' may yet" in text


@pytest.mark.lengthy
@on_ranks_at_once(4)
def test_a_timeout_or_an_alarm_may_break_a_cycle(comm):
    if comm.rank == 0:
        with pytest.raises(ucomm.TimeoutError):
            comm.recv(1, timeout=SLOW)
        comm.send("late", 1)
    elif comm.rank == 2:
        previous = signal.signal(signal.SIGALRM, lambda *_: comm.send("late", 3))
        signal.setitimer(signal.ITIMER_REAL, SLOW)
        comm.recv(3)
        signal.signal(signal.SIGALRM, previous)
    else:
        assert comm.recv(comm.rank - 1) == "late"
        comm.send(None, comm.rank - 1)


@pytest.mark.lengthy
@on_ranks_at_once(4)
def test_one_live_alternative_is_enough(comm):
    if comm.rank == 3:
        time.sleep(SLOW)
        comm.send("late", 0)
    elif comm.rank == 0:
        comm.send(comm.recv(), 1)
    elif comm.rank == 1:
        comm.send(ucomm.wait_any([comm.irecv(0), comm.irecv(2)])[1], 2)
    else:
        assert comm.recv(1) == "late"


@pytest.mark.lengthy
@on_ranks_at_once(3)
def test_a_rank_need_not_wait_for_all_in_a_rooted_collective(comm):
    """Rank 2 comes only after rank 1 is through, which needs nothing but the slow root."""
    comm.barrier()
    if comm.rank == 0:
        time.sleep(SLOW)
    if comm.rank == 2:
        comm.recv(1)
    assert comm.bcast(comm.rank) == 0
    if comm.rank == 1:
        comm.send(None, 2)


@pytest.mark.lengthy
@on_ranks_at_once(4)
def test_a_waiting_rank_still_passes_on_a_collective(comm):
    comm.set_algorithm("allreduce", "ring")
    comm.barrier()
    if comm.rank == 3:
        time.sleep(SLOW)
    request = comm.iallreduce(np.ones(100))
    if comm.rank < 2:
        comm.recv(2)
    assert_same(request.wait(), np.full(100, 4.0))
    for rank in range(2 * (comm.rank == 2)):
        comm.send(None, rank)


@pytest.mark.lengthy
@on_ranks_at_once(4)
def test_a_rank_that_is_paused_or_holds_the_gil_is_neither_stuck_nor_dead(comm):
    """Each of ranks 1 and 3 stops in a wait that it has reported, and then its message comes."""
    pids = comm.allgather(os.getpid())
    if comm.rank % 2 == 0:
        time.sleep(1)
        if comm.rank == 0:
            os.kill(pids[1], signal.SIGSTOP)
        else:
            comm.send(None, 3, "hold")
            time.sleep(0.2)
        comm.send("question", comm.rank + 1, "question")
        assert comm.recv(comm.rank + 1) == "answer"
    elif comm.rank == 1:
        comm.recv(0, "question")
        comm.send("answer", 0)
    else:
        comm.recv(2, "hold")
        ctypes.PyDLL(None).usleep(int(SLOW * 1e6))
        os.kill(pids[1], signal.SIGCONT)
        comm.recv(2, "question")
        comm.send("answer", 2)


@pytest.mark.lengthy
@on_ranks_at_once(2)
def test_a_slow_reduction_function_is_no_deadlock(comm):
    def add_slowly(first, second):
        time.sleep(SLOW * comm.rank)
        return first + second

    request = comm.iallreduce(1, add_slowly)
    if comm.rank == 0:
        comm.barrier()
    else:
        comm.ibarrier().wait()
    assert request.wait() == 2


@pytest.mark.slow
def test_a_long_wait_is_logged_once(launch):
    code = """
        import ucomm
        comm = ucomm.world()
        if rank == 1:
            connect().get("logged")
            time.sleep(1.2)
        else:
            import logging
            logging.getLogger("ucomm").addFilter(lambda _: connect().set("logged", b"") or True)
        comm.barrier()
    """
    job = launch(2, code, env={"UCOMM_SLOW_WAIT": "1"}).finish()
    [text] = [line for line in job.err.splitlines() if "joining" not in line]
    assert job.returncode == 0
    assert "rank 0 has waited 1 s in barrier(), waiting for rank 1, at " in text


@pytest.mark.lengthy
def test_a_long_wait_to_join_is_logged(launch):
    code = "import ucomm; rank or input(); ucomm.world()"
    job = launch(2, code, env={"UCOMM_SLOW_WAIT": "1"})
    assert b"rank 1 has spent 1 s joining" in job.read_until(
        b"waiting for rank 0\n", descriptor=job.stderr.fileno()
    )
    assert job.finish(b"\n").returncode == 0
