"""Locks, the other epochs, passive targets, and what happens when ranks fail."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support.ranks import assert_same, eventually, interrupted, on_ranks, on_ranks_at_once
from support.windows import on_windows

import ucomm

BRIEF = 0.05
MAKERS = {"direct": "comm.allocate_window(4, int)", "served": "comm.window(np.zeros(4, int))"}
each_maker = pytest.mark.parametrize("maker", MAKERS.values(), ids=MAKERS)


@on_windows(3)
def test_shared_locks_go_together_and_keep_out_an_exclusive_one(comm, make):
    window = make(np.zeros(1))
    for held, wanted in (True, False), (False, True), (False, False):
        if comm.rank == 0 or (held and comm.rank == 1):
            window.lock(2, shared=held)
        comm.barrier()
        if comm.rank == 2:
            with pytest.raises(ucomm.TimeoutError, match=r"lock\(2\), waiting for rank [01]"):
                window.lock(2, shared=wanted, timeout=BRIEF)
        comm.barrier()
        if comm.rank == 2:
            with window.lock(2, shared=wanted):
                assert window.array[0] == 1 + held
                window.array[0] = 0
        elif comm.rank == 0 or held:
            window.accumulate(1, 2)
            window.unlock(2)
        comm.barrier()


@on_windows(2)
def test_a_lock_all_that_times_out_holds_nothing(comm, make):
    window = make(np.zeros(1))
    if comm.rank == 1:
        window.lock(1)
    comm.barrier()
    if comm.rank == 0:
        with pytest.raises(ucomm.TimeoutError):
            window.lock_all(timeout=BRIEF)
    comm.barrier()
    if comm.rank == 1:
        window.lock(0)
        window.unlock_all()


@on_windows(3)
def test_start_waits_for_the_post_and_wait_for_every_complete(comm, make):
    window = make(np.zeros(3))
    if comm.rank == 0:
        comm.barrier()
        window.array[:] = 10
        window.post(comm.group.exclude([0]))
        with pytest.raises(ucomm.TimeoutError, match="the window's wait from rank"):
            window.wait(timeout=BRIEF)
        comm.barrier()
        window.wait()
        assert window.array.tolist() == [10, 11, 12]
        return
    with pytest.raises(ucomm.TimeoutError, match="the window's start from rank 0"):
        window.start([0], timeout=BRIEF)
    comm.barrier()
    window.start([0])
    window.accumulate(comm.rank, 0, comm.rank)
    with pytest.raises(ValueError, match="no epoch"):
        window.put(1, 3 - comm.rank)
    comm.barrier()
    window.complete()
    with pytest.raises(ValueError, match="no epoch"):
        window.put(1, 0)


@on_windows(1)
def test_calls_out_of_turn_are_refused(comm, make):
    window = make(np.zeros(1))
    for call in lambda: window.unlock(0), window.unlock_all, window.complete, window.wait:
        with pytest.raises(ValueError, match=r"not hold|holds no|no epoch|no post"):
            call()
    with window.lock(0):
        for call in lambda: window.lock(0), window.lock_all, window.fence, window.free:
            with pytest.raises(ValueError, match="holds"):
                call()
    window.post([0])
    window.start([0])
    for call in window.post, window.start:
        with pytest.raises(ValueError, match="has not been ended"):
            call([0])
    window.complete()
    window.wait()


@on_windows(2)
def test_a_target_is_served_while_it_computes_sleeps_holds_the_gil_or_waits(comm, make):
    window, x = make(np.zeros(300_001)), np.arange(300_000.0)
    pipes = comm.allgather(f"/proc/{os.getpid()}/fd/{(pipe := os.pipe())[1]}")
    for turn, stay in enumerate(
        [
            lambda: eventually(lambda: window.array[-1] == 1, pause=0),
            lambda: os.read(pipe[0], 1),
            lambda: ctypes.PyDLL(None).read(pipe[0], ctypes.create_string_buffer(1), 1),
            comm.barrier,
        ]
    ):
        comm.barrier()
        if comm.rank == 0:
            stay()
            continue
        time.sleep(BRIEF)
        with window.lock(0):
            window.put(x + turn, 0)
            assert_same(window.get(np.empty_like(x), 0), x + turn)
            assert window.fetch_and_op(1, 0, 300_000) == turn
        if turn in (1, 2):
            with open(pipes[0], "wb") as file:
                file.write(b".")
        elif turn == 3:
            comm.barrier()
    for end in pipe:
        os.close(end)


@contextlib.contextmanager
def stopped(pid):
    def has_stopped():
        threads = Path(f"/proc/{pid}/task").glob("*/stat")
        return all(path.read_text().rpartition(")")[2].split()[0] == "T" for path in threads)

    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(has_stopped)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@on_ranks(2)
def test_calls_that_give_up_on_a_silent_target_can_be_repeated(comm):
    pid = comm.bcast(os.getpid() if comm.rank else None, root=1)
    with comm.window(np.zeros(1, int)) as window:
        if comm.rank == 0:
            for lock, unlock in [
                (lambda: window.lock(1), lambda **timeout: window.unlock(1, **timeout)),
                (window.lock_all, window.unlock_all),
            ]:
                lock()
                with stopped(pid):
                    window.accumulate(1, 1)
                    with pytest.raises(ucomm.TimeoutError, match="unlock, waiting for rank 1"):
                        unlock(timeout=BRIEF)
                    with interrupted():
                        unlock()
                unlock()
                with pytest.raises(ValueError, match="hold"):
                    unlock()
            with (
                contextlib.ExitStack() as later,
                pytest.raises(ucomm.TimeoutError) as caught,
                window.lock(1),  # whose end must not wait
            ):
                later.enter_context(stopped(pid))
                window.fetch_and_op(1, 1, timeout=BRIEF)
            assert caught.value.request.wait() == 2
            with stopped(pid), pytest.raises(ucomm.TimeoutError):
                window.lock(1, timeout=BRIEF)
        comm.barrier()
        with window.lock(1):
            assert window.fetch_and_op(0, 1) == 3


@on_ranks(2)
def test_a_flush_does_not_wait_for_what_another_thread_starts_later(comm):
    def stream():
        x, previous = np.ones(10**6), window.iput(0.0, 1)
        while not done.is_set():
            latest = window.iaccumulate(x, 1)
            flowing.set()
            previous.wait()
            previous = latest

    flowing, done = threading.Event(), threading.Event()
    with comm.window(np.zeros(10**6)) as window, window.lock(1, shared=True):
        if comm.rank == 0:
            (thread := threading.Thread(target=stream)).start()
            try:
                flowing.wait()
                for _ in range(3):
                    window.flush(timeout=10)
            finally:
                done.set()
                thread.join()


@on_windows(2)
def test_a_window_is_not_freed_under_a_thread_that_waits_for_its_lock(comm, make):
    from ucomm.core.worker import debug_state

    def visit():
        with window.lock(1):
            window.put(1, 1)

    window = make(np.zeros(1))
    if comm.rank == 1:
        window.lock(1)
    comm.barrier()
    if comm.rank == 0:
        (thread := threading.Thread(target=visit)).start()
        eventually(lambda: debug_state.waiter_count(comm._team.worker))
        with pytest.raises(ValueError, match="another thread is waiting for the lock on rank 1"):
            window.free()
    comm.barrier()
    thread.join() if comm.rank == 0 else window.unlock(1)


@pytest.mark.lengthy
@each_maker
def test_waiting_for_a_rank_that_has_finished_with_the_lock_fails(launch, maker):
    code = f"""
        import numpy as np, ucomm
        comm = ucomm.world()
        window = {maker}
        if comm.rank == 0:
            window.lock(1)
        comm.barrier()
        if comm.rank == 1:
            window.lock(1)
    """
    job = launch(2, code).finish()
    assert job.returncode == 1 and "rank 0 is gone while it holds the lock" in job.err, job.err


@pytest.mark.lengthy
@on_ranks_at_once(2)
def test_locks_taken_in_opposite_orders_are_a_deadlock(comm):
    with comm.allocate_window(1) as window, window.lock(comm.rank):
        comm.barrier()
        with pytest.raises(
            ucomm.DeadlockError, match=r"rank 0 is in lock\(1\), waiting for rank 1"
        ):
            window.lock(1 - comm.rank)
        comm.barrier()


@pytest.mark.lengthy
@on_ranks_at_once(3)
def test_a_queue_behind_a_slow_holder_is_no_deadlock(comm):
    """Rank 0 waits for rank 2, which at first was queued behind it."""
    with comm.allocate_window(1) as window:
        if comm.rank == 0:
            window.lock(0)
        comm.barrier()
        time.sleep(0.2 * comm.rank if comm.rank else 0.6)
        if comm.rank == 0:
            window.unlock(0)
            comm.recv(2)
            return
        with window.lock(0):
            time.sleep(2.2 * (comm.rank == 1))
        if comm.rank == 2:
            comm.send(None, 0)


@pytest.mark.lengthy
@each_maker
def test_the_death_of_a_holder_fails_those_who_wait_but_that_of_a_waiter_does_not(ranks, maker):
    code = f"""
        window = {maker}
        if rank < 2:
            window.lock(3 * rank)
        comm.barrier()
        if rank == 1:  # it holds the lock on rank 3, and dies in the queue for rank 0's
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            window.lock(0)
        if rank == 0:
            try:
                comm.recv(1)
            except ucomm.RankFailedError:
                window.unlock(0)
        for target in 3, 0, 1:
            try:
                with window.lock(target):
                    print(target, window.fetch_and_op(1, target) < 3)
            except ucomm.RankFailedError as error:
                print(target, error.ranks, "holds the lock" in str(error))
        comm.shrink()
    """
    job = ranks(4, code, "--keep-going").finish()
    expected = ["0 True", "1 (1,) False", "3 (1,) True"]
    assert sorted(job.out.splitlines()) == sorted(3 * expected), job.err
    assert job.returncode == 0, job.err


@pytest.mark.lengthy
@each_maker
@pytest.mark.parametrize("call", ["put", "get", "accumulate"])
def test_a_target_that_dies_amid_accesses_is_named(by_hand, maker, call):
    code = f"""
        window, x = {maker.replace("4", "10**6")}, np.ones(10**6, int)
        window.fence()
        if rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        while True:
            window.{call}(x, 1 - rank)
            window.flush()
    """
    survivor = by_hand(2, code)[0].finish()
    assert survivor.returncode == 1 and "UCX " not in survivor.err, survivor.err
    assert "rank 1 has failed" in survivor.err.splitlines()[-1]


@pytest.mark.lengthy
def test_a_death_amid_an_atomic_access_fails_those_who_wait_for_a_living_holder(launch):
    code = """
        import ctypes, resource, time, ucomm
        comm = ucomm.world()
        window = comm.allocate_window(2**16, int, shared=True)
        for rank in 2, 0:
            if comm.rank == rank:
                window.lock(0, shared=True)
            comm.barrier()
        try:
            if comm.rank == 0:
                comm.recv(2)
            elif comm.rank == 1:
                window.lock(0)
            else:  # it crashes on touching the item
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                page = window.shared_array(0)[2**15 :].ctypes.data // 2**16 * 2**16
                ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), 2**17, 0)
                time.sleep(0.2)
                window.fetch_and_op(1, 0, 2**15)
        except ucomm.RankFailedError as error:
            print(error.ranks)
        comm.shrink()
    """
    job = launch(3, code, "--keep-going").finish()
    assert job.out.splitlines() == 2 * ["(2,)"], job.err
